"""What a shared ledger needs to know about how a user's data was split."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.overlap import Marks


@dataclass(frozen=True, eq=False, repr=False)
class Placement:
    """How one load split the data.

    Attributes:
        settings: The settings that choose the public rows, and each row's client and person.
        public: The numbered keys of the rows that were taken as public, in ascending order.
        private_files: The files of a table or of images that hold private rows.
        public_files: The files that the user named as public.
        protected: The marks of the private rows and of their units.
        published: The marks of each set of rows that the user named as public.
    """

    settings: dict[str, Any]
    public: np.ndarray
    private_files: Sequence[Path] = ()
    public_files: Sequence[Path] = ()
    protected: Marks = field(default_factory=dict)
    published: Sequence[Marks] = ()


def placing_settings(config: DataConfig, seed: int, simulated: bool) -> dict[str, Any]:
    keys = {"client_column", "person_column", "exact_ids", "public_fraction", "validation_fraction"}
    settings: dict[str, Any] = {}
    if config.public_fraction or config.validation_fraction:
        settings["seed"] = config.seed or 0
    if simulated or settings:
        keys.add("id_column")
    if simulated:
        keys |= {"size_skew", "dirichlet_alpha", "shards_per_client"}
        settings |= {"partition": config.scheme, "partition seed": seed}
        settings["clients"] = config.simulated_clients
        if config.scheme != "iid":
            keys |= {"task", "label_column", "label_threshold"}
    return settings | config.model_dump(include=keys, exclude_defaults=True)
