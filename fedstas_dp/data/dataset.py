"""A data set as a reader returns it, before it is dealt to clients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedstas_dp.data.overlap import Marks
from fedstas_dp.data.public import ClientList

Arrays = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The rows that the reader did not take as public, and the public facts about them.

    Attributes:
        inputs: Gives the inputs of the rows with these indices, so that a table is encoded once
            and in its final order. Inputs of type uint8 are pixels.
        targets: Each row's class index or regression target.
        identities: Each row's identity (see `identity.py`), or None for a public benchmark.
        row_keys: Each row's key for a shared ledger, where it has an identity.
        test: Public inputs and targets to evaluate on.
        outputs: The number of classes or of regression targets.
        encoding: The contents of `encoding.json`.
        unprotected: Sentences for the report that say what was taken as public.
        public_keys: The keys of the rows that `public_fraction` gave up.
        persons: A number for each row's person, where the unit is a person.
        names: The clients, where the data brings its own.
        owners: Each row's index into `names`. A row with -1 is left out.
        homes: A number for the client that each row itself names, on the list or not.
        client_list: Where `names` came from.
        private_files: The files of a table or of images that hold private rows.
        public_files: The files that the user named as public.
        protected: The marks of the private rows and of their units.
        published: The marks of each set of rows that the user named as public, by its name.
    """

    inputs: Callable[[np.ndarray], np.ndarray]
    targets: np.ndarray
    identities: np.ndarray | None
    row_keys: np.ndarray
    test: Arrays | None
    outputs: int
    encoding: dict[str, Any]
    unprotected: tuple[str, ...] = ()
    public_keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    persons: np.ndarray | None = None
    names: tuple[str, ...] = ()
    owners: np.ndarray | None = None
    homes: np.ndarray | None = None
    client_list: ClientList = "simulated"
    private_files: Sequence[Path] = ()
    public_files: Sequence[Path] = ()
    protected: Marks = field(default_factory=dict)
    published: dict[str, Marks] = field(default_factory=dict)
