"""A site's own settings, which are a few keys of a run's configuration, and the rows they name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedstas_dp.config.data import POOLED, DataConfig
from fedstas_dp.config.schema import Config
from fedstas_dp.config.table_paths import SUFFIXES, suffix
from fedstas_dp.data.images import FROM_FOLDERS
from fedstas_dp.data.load import load
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.records import FederatedData, Records, offsets_of
from fedstas_dp.data.table_file import stem
from fedstas_dp.errors import ConfigError
from fedstas_dp.flower.shares import deals, own_data_is_not_dealt, share_of
from fedstas_dp.flower.wire import check_unit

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


def own_data(config: Config, name: str, pinned: bool = False) -> tuple[Records, PublicData]:
    """All the rows or, where the data has several clients, those of this one.

    `pinned` says that the rows will be checked against a share that was dealt beforehand.
    """
    source = config.data
    if source.client_column is not None and not source.client_names:
        source = source.model_copy(update={"client_names": (name,)})
    if source.name == "table" and _is_empty_folder(source):
        with TemporaryDirectory() as stand_in:  # It is then read, and reported on, like any other.
            Path(stand_in, f"{name}.csv").touch()
            source = source.model_copy(update={"path": Path(stand_in)})
            return own_data(config.model_copy(update={"data": source}), name, pinned)

    def read(**changes: Any) -> FederatedData:
        return load(
            source.model_copy(update=changes),
            config.seed,
            unit=config.unit,
            sites_per_person=config.person_sites,
            unpooled=not pinned,
        )

    data = read()
    if FROM_FOLDERS in data.public.unprotected and not (data.public.benchmark or pinned):
        raise ConfigError(
            "data.labels: a site must list the classes, with data.name = 'images'. Taken from its "
            "folders, they would show the server which classes it has images of"
        )
    if data.public.simulated and not deals(config.data):
        if data.records.persons is not None:  # A partition could split a person's rows.
            data = read(clients=1)
        whole = replace(data.records, offsets=offsets_of([len(data.records.targets)]))
        return whole, replace(data.public, names=(name,))
    if data.public.simulated and not (data.public.benchmark or pinned):
        raise own_data_is_not_dealt(config.data)
    names, records = data.public.names, data.records
    if name not in names:
        raise ConfigError(
            f"data: its clients are {', '.join(names):.200}, and this is {name!r}. "
            "If every file in the folder is this site's own, set data.clients = 1"
        )
    return share_of(records, names.index(name)), data.public


def check_own_folder(config: Config, public: PublicData, name: str) -> None:
    """Refuse to take as a whole a folder that has a file for each site.

    It goes by this site's name alone. The server could use names of its own to ask for a file.
    """
    path = config.data.path
    if config.data.name != "table" or not (path and path.is_dir() and public.simulated):
        return
    named = [each.resolve() for each in (config.data.public_path, config.data.test_path) if each]
    files = (f for f in path.glob("[!._]*") if suffix(f) in SUFFIXES and f.resolve() not in named)
    stems = {stem(file).casefold() for file in files}
    if name.casefold() in stems and len(stems) > 1:
        raise ConfigError(
            f"data.path has a file named for the site {name!r} beside others, which may be other "
            "sites' and would then count twice. Leave data.clients unset to take only that file. "
            "If all the files are this site's, rename it"
        )


def _is_empty_folder(source: DataConfig) -> bool:
    """Whether `data.path` is a folder that holds no file but those that are named as public."""
    if not (source.path and source.path.is_dir()):
        return False
    public = {path.resolve() for path in (source.public_path, source.test_path) if path}
    return all(
        file.is_dir() or not public.isdisjoint(_within(file, source.path))
        for file in source.path.rglob("[!.]*")
    )


def _within(file: Path, folder: Path) -> list[Path]:
    """The file, and each folder between it and `folder`."""
    return [part.resolve() for part in (file, *file.parents) if folder in part.parents]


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
