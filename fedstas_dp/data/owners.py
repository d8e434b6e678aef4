"""Gives each record of an inner Dataset to one unit, so that no other unit's item can serve it."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedstas_dp.data.origins import Origin
from fedstas_dp.errors import DataError

Entry = tuple[Any, type, int]
"""A Dataset, the class whose `__getitem__` answered for it, and the index."""
_MANY, _TURNS = 20, 4


class ForeignRecord(DataError):
    """A read has reached a record that belongs to another unit."""

    def __init__(self, reader: str = "it") -> None:
        super().__init__(
            f"{reader} reads a record of an inner Dataset that another item serves, as mixup and "
            "class balancing do, so that record would count more than once. Augment each record "
            "alone, and weight a class's loss by a public constant"
        )


class Trail:
    """What the scan's reads of one Dataset reached.

    Attributes:
        arrays: Those that the Dataset held before the scan. They keep their memory from other use.
        origins: That of each item.
        stores: By id and class, each inner Dataset, and pairs of an item's index and one there.
    """

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.origins: list[Origin | None] = []
        self.stores: dict[tuple[int, type], tuple[Any, array[int]]] = {}

    def add(self, origin: Origin | None, entries: Iterable[Entry]) -> None:
        for data, kind, row in entries:
            pairs = self.stores.setdefault((id(data), kind), (data, array("q")))[1]
            pairs.extend((len(self.origins), row))
        self.origins.append(origin)


class Owners:
    """Each store is a Dataset, a class, indices in order, and the unit that owns each index."""

    def __init__(self, stores: list[tuple[Any, type, np.ndarray, np.ndarray]]) -> None:
        self._stores = stores
        self._by_id = {(id(data), kind): owned for data, kind, *owned in stores}

    def __reduce__(self) -> tuple[Any, ...]:
        return Owners, (self._stores,)

    def check(self, entries: Iterable[Entry], unit: int) -> None:
        for data, kind, row in entries:
            if owned := self._by_id.get((id(data), kind)):
                rows, units = owned
                at = rows.searchsorted(row)
                if at < len(rows) and rows[at] == row and units[at] != unit:
                    raise ForeignRecord


def find_owners(trails: Sequence[Trail | None], units: np.ndarray, holders: np.ndarray) -> Owners:
    """Each unit owns what its items reached. A Dataset whose entries they share is a lookup table.

    `units` and `holders` number each item's unit and its trail.
    """
    stores: dict[tuple[int, type], tuple[Any, list[np.ndarray]]] = {}
    for holder, trail in enumerate(trails):
        for key, (data, pairs) in trail.stores.items() if trail else ():
            own = np.array(pairs).reshape(-1, 2) + np.array([holders.searchsorted(holder), 0])
            stores.setdefault(key, (data, []))[1].append(own)
    owned = []
    for (_, kind), (data, parts) in stores.items():
        items, rows = np.concatenate(parts).T
        if found := _owned(rows, units[items]):
            owned.append((data, kind, *found))
        elif _holds_records(items, rows, units[items]):
            raise ForeignRecord("an item of a client's Dataset")
    return Owners(owned)


def _owned(rows: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The distinct rows and the unit of each, unless two units share one."""
    distinct, first, places = np.unique(rows, return_index=True, return_inverse=True)
    return (distinct, units[first]) if np.array_equal(units[first][places], units) else None


def _holds_records(items: np.ndarray, rows: np.ndarray, units: np.ndarray) -> bool:
    """Whether most entries are some unit's own, which its items read at the same turn."""
    turns = np.arange(len(items)) - items.searchsorted(items)
    least = max(_MANY, 0.75 * len(np.unique(rows)))
    found = (_owned(rows[turns == turn], units[turns == turn]) for turn in range(_TURNS))
    return any(own and len(own[0]) >= least for own in found)
