"""A site's own settings, which are a few keys of a run's configuration, and the rows they name."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedstas_dp.config.data import POOLED
from fedstas_dp.config.schema import Config
from fedstas_dp.data.load import load
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.records import FederatedData, Records, offsets_of
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.files import write_whole
from fedstas_dp.flower.wire import check_unit

SHARE = "share.sha256"
SITE_KEYS = (
    "budget.epsilon",
    "budget.delta",
    "budget.max_delta",
    "budget.gate",
    "training.backend",
)
SITE_SECTIONS = (
    *("trust", "colluders", "min_cohort", "unit", "sites_per_person", "releases"),
    *("data", "model", "loss", "features", "device", "seed", "noise_seed"),
)


def check_settings(config: Config) -> None:
    given = set()
    for key, value in config.model_dump(exclude_unset=True).items():
        if key not in SITE_SECTIONS:
            given |= {f"{key}.{name}" for name in value} if isinstance(value, dict) else {key}
    if other := sorted(given - set(SITE_KEYS)):
        raise ConfigError(
            f"{other[0]}: the server sets this. A site sets {', '.join(SITE_KEYS + SITE_SECTIONS)}"
        )
    if "budget.epsilon" not in given:
        raise ConfigError("budget.epsilon: a site must state its own budget, for all its runs")
    if "name" not in config.data.model_fields_set:
        raise ConfigError("data.name: a site must say where its records are")
    if config.budget.gate == "plan":
        raise ConfigError('budget.gate: a site\'s total is a "filter", a "gaussian" one, or "auto"')
    check_unit(config)


def own_data(config: Config, name: str) -> tuple[Records, PublicData]:
    """All the rows or, where the settings deal them to several clients, those of this one."""

    def read(**changes: Any) -> FederatedData:
        settings = config.data.model_copy(update=changes)
        return load(settings, config.seed, unit=config.unit, sites_per_person=config.person_sites)

    picked = config.data.client_column is not None and not config.data.client_names
    data = read(client_names=(name,)) if picked else read()
    whole = data.public.simulated and not config.data.partition_keys()
    if whole and data.records.persons is not None:  # A partition could split a person's rows.
        data = read(clients=1)
    names, records = data.public.names, data.records
    if whole or (data.public.simulated and len(names) == 1):
        return replace(records, offsets=offsets_of([len(records.targets)])), data.public
    if name not in names:
        raise ConfigError(
            f"data: its clients are {', '.join(names):.200}, and this is {name!r}. "
            "If every file in the folder is this site's own, set data.clients = 1"
        )
    return share_of(records, names.index(name)), data.public


def share_of(records: Records, client: int) -> Records:
    """A copy of one client's rows."""
    start, stop = records.offsets[client : client + 2]
    inputs, targets = (part[start:stop].clone() for part in (records.inputs, records.targets))
    if (persons := records.persons) is not None:
        persons = persons[(start <= persons) & (persons <= stop)] - start
    identities = None if records.identities is None else records.identities[start:stop]
    return Records(inputs, targets, offsets_of([stop - start]), persons, identities)


def pin_share(folder: Path, share: Records) -> None:
    """Tie a site's ledgers to the rows that it was dealt, or refuse other rows than those.

    Dealt again, a row could reach a second site, which would spend a whole budget on it too.
    """
    path, rows = folder / SHARE, share.identities
    digest = share.digest() if rows is None else hashlib.sha256(np.sort(rows).data).hexdigest()
    if not path.exists():
        write_whole(path, digest.encode(), 0o600)
    elif path.read_text() != digest:
        raise RunError(
            f"the site in {folder} would hold other rows than it was first dealt, and other sites "
            "may have spent their budget on them. Use the data and its settings as they were"
        )


def site_settings(config: Config, names: Sequence[str]) -> dict[str, Any]:
    """The settings of a site that holds its share of this run's data, on this run's terms."""
    own = config.model_dump(mode="json", exclude_none=True, include={*SITE_SECTIONS} - {"data"})
    data = config.data.model_dump(mode="json", exclude_defaults=True, exclude_none=True)
    data |= config.data.model_dump(include={"header"} & config.data.model_fields_set)
    data["name"] = config.data.name
    if config.data.nominal_shape()[0] is not None:
        data["clients"] = len(names)
    elif config.data.client_column is not None:
        data["client_names"] = [name for name in names if name != POOLED]
    budget = config.budget.model_dump(include={"epsilon", "delta", "max_delta"})
    return own | {"data": data, "budget": budget, "training": {"backend": config.training.backend}}
