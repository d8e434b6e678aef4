"""The clients of a table. Their list never depends on a private row."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedstas_dp.config.data import POOLED, DataConfig, Unit
from fedstas_dp.data import cells, log
from fedstas_dp.data.identity import id_hashes, plain_id, whole_number
from fedstas_dp.data.public import ClientList
from fedstas_dp.data.raw_table import RawTable
from fedstas_dp.data.spelling import canonical
from fedstas_dp.data.table_file import column_key
from fedstas_dp.errors import DataError

_SOURCES = {"declared": "is declared", "public rows": "comes from public rows"}


class Clients(NamedTuple):
    """The names, each row's index among them (or -1 to leave it out), and what the report says.

    `homes` numbers the client that each row itself names, whether it is on the list or not.
    """

    names: tuple[str, ...]
    owners: np.ndarray
    source: ClientList
    note: str
    homes: np.ndarray


def by_column(
    config: DataConfig, private: RawTable, public: Sequence[RawTable], unit: Unit
) -> Clients:
    """Clients from `client_column`. They are the declared ones, or else those of public rows."""
    column = config.client_column or ""
    if unit == "client" and not config.client_names:
        raise DataError(
            "with unit = 'client', no protected client may have public rows, so those cannot give "
            "the list of clients. List the clients in data.client_names"
        )
    names = _declared(config) or _in_public_rows(public, column)
    values, places = cells.distinct(private, column)
    owners = _matched(values, names, cells.markers(private))[places]
    absent = "is missing, and every row needs a client. If it is a name, change data.missing"
    private.refuse(owners == cells.MISSING, column, absent)
    source: ClientList = "declared" if config.client_names else "public rows"
    return _with_unlisted(names, owners, _numbered(values)[places], unit, source)


def by_file(config: DataConfig, private: RawTable, files: list[str], unit: Unit) -> Clients:
    """Clients from the names of a folder's files, unless a list is declared."""
    if unit == "person" and not config.client_names:
        raise DataError(
            "a file can be one person's, and its name would then show that they are in the data. "
            "With unit = 'person', list the clients in data.client_names"
        )
    files = list(map(canonical, files)) if config.client_names else files
    name, count = Counter(files).most_common(1)[0]
    if count > 1:
        raise DataError(f"data.path has {count} files for the client {name!r}; keep one")
    names = _declared(config) or cells.in_order(files)
    owners, homes = _matched(files, names)[private.files()], _numbered(files)[private.files()]
    if config.client_names:
        return _with_unlisted(names, owners, homes, unit, "declared")
    note = "The list of clients, from the names of their files, is public."
    return Clients(tuple(names), owners, "file names", note, homes)


def check_not_ids(clients: Clients, ids: np.ndarray, exact: bool, unit: Unit) -> None:
    """Refuse clients that are named by the units that they hold. `ids` has each row's hash."""
    own = clients.owners[id_hashes(clients.names, exact)[clients.owners] == ids]
    if 2 * len(own) > len(ids) and len(np.unique(own)) > 1:
        raise DataError(
            f"the clients are named by the ids of their {unit}s, and a report makes the names "
            "public. Name them by their sites, or set data.clients to simulate some"
        )


def _numbered(values: list[str]) -> np.ndarray:
    """A number for each value, the same in any spelling, and in an order that needs no list."""
    keys = [plain_id(canonical(value)) for value in values]
    return cells.match(keys, cells.in_order(keys))


def _matched(values: list[str], names: list[str], absent: Iterable[str] = ()) -> np.ndarray:
    """Like `cells.match`, but a whole number that is not on the list is tried as its digits."""
    found = cells.match(values, names, absent)
    digits = cells.match(list(map(_digits, values)), names)
    return np.where(found == cells.UNKNOWN, digits, found)


def _digits(name: str) -> str:
    """`7.0000` and `1e+05` are numbers, but `1e5` may be a name."""
    return name if name.isalnum() else whole_number(name) or name


def _declared(config: DataConfig) -> list[str]:
    names = cells.listed(config.client_names, "client_names")
    if POOLED in names:
        raise DataError(f"data.client_names: {POOLED!r} is kept for the rows of unlisted clients")
    return cells.in_order(names)


def _in_public_rows(tables: Sequence[RawTable], column: str) -> list[str]:
    """The names in the first public rows that have any, each in its commonest letter case."""
    for table in tables:
        if column_key(column) not in table.names:
            continue
        values, places = cells.distinct(table, column)
        counts: Counter[str] = Counter()
        for value, count in zip(values, np.bincount(places).tolist(), strict=True):
            counts[_digits(value)] += count
        rarest_first = sorted(counts, key=lambda value: (-counts[value], value), reverse=True)
        spellings = {value.casefold(): value for value in rarest_first}
        if keys := spellings.keys() - {POOLED, *cells.markers(table)}:
            return cells.in_order(spellings[key] for key in keys)
    raise DataError(
        f"the list of clients may not come from the private rows of column {column!r}, since a "
        "client's name can show that one row is there. List the clients in data.client_names"
    )


def _with_unlisted(
    names: list[str], owners: np.ndarray, homes: np.ndarray, unit: Unit, source: ClientList
) -> Clients:
    """Pool the rows of unlisted clients, or leave them out where the unit is a client.

    A pooled client's update would be clipped as a whole. Removing one of the real clients in it
    could then move that update by twice the clip norm.
    """
    unlisted = owners < 0
    outcome = "are left out" if unit == "client" else f"are pooled in the client {POOLED!r}"
    if unlisted.any():
        log.warning(
            "%d of %d rows belong to clients that are not on the list, and %s. The list %s; "
            "name every client in data.client_names to keep them apart",
            unlisted.sum(),
            len(owners),
            outcome,
            _SOURCES[source],
        )
    note = f"The list of clients {_SOURCES[source]}, and is public. "
    note += f"Rows of any other client {outcome}."
    if unit == "client":
        return Clients(tuple(names), np.where(unlisted, -1, owners), source, note, homes)
    return Clients((*names, POOLED), np.where(unlisted, len(names), owners), source, note, homes)
