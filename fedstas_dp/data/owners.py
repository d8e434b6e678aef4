"""Gives each record of an inner Dataset to one unit, so that no other unit's item can serve it."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedstas_dp.data.origins import Origin
from fedstas_dp.errors import DataError

Entry = tuple[Any, type, int, bool]
"""A Dataset, the class whose `__getitem__` answered, the index, and whether it gave a pair."""
_MANY, _TURNS, _SERVED = 20, 4, 4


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
        unpaired: The stores that gave something other than an (input, target) pair.
    """

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.origins: list[Origin | None] = []
        self.stores: dict[tuple[int, type], tuple[Any, array[int]]] = {}
        self.unpaired: set[tuple[int, type]] = set()

    def add(self, origin: Origin | None, entries: Iterable[Entry]) -> None:
        for data, kind, row, paired in entries:
            if not paired:
                self.unpaired.add((id(data), kind))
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
        for data, kind, row, _ in entries:
            if owned := self._by_id.get((id(data), kind)):
                rows, units = owned
                at = rows.searchsorted(row)
                if at < len(rows) and rows[at] == row and units[at] != unit:
                    raise ForeignRecord


class Reads(NamedTuple):
    """Each read of one store: the item that made it, counted over all trails, and the row read."""

    data: Any
    kind: type
    items: np.ndarray
    rows: np.ndarray
    paired: bool


def reads_by_store(
    trails: Sequence[Trail | None], holders: np.ndarray, name: Callable[[Any], int] = id
) -> Iterator[Reads]:
    """`holders` numbers each item's trail. Datasets with the same `name` are one store."""
    stores: dict[tuple[int, type], list[Any]] = {}
    names: dict[int, int] = {}
    for holder, trail in enumerate(trails):
        for key, (data, pairs) in trail.stores.items() if trail else ():
            own = np.array(pairs).reshape(-1, 2) + np.array([holders.searchsorted(holder), 0])
            names[id(data)] = names.get(id(data)) or name(data)
            paired = trail and key not in trail.unpaired
            stores.setdefault((names[id(data)], key[1]), []).append((data, own, paired))
    for (_, kind), found in stores.items():
        datasets, parts, kinds = zip(*found, strict=True)
        items, rows = np.concatenate(parts).T
        yield Reads(datasets[0], kind, items, rows, all(kinds))


def is_lookup(reads: Reads, holders: np.ndarray, labels: np.ndarray | None) -> bool:
    """Whether a store is a table that items may share. `labels` stand for one-number targets."""
    if reads.paired:
        return False
    items, rows = np.unique(np.column_stack([reads.items, reads.rows]), axis=0).T
    entries = len(np.unique(rows))
    if entries < _MANY or np.bincount(items).max() > _TURNS:
        return True
    if labels is not None and serve_other_labels(rows, labels[items]):
        return True
    # However many holders repeat them, one that reads most entries, each once, reads records.
    parts = np.split(rows, np.flatnonzero(np.diff(holders[items])) + 1)
    whole = any(0.75 * entries <= len(part) == len(np.unique(part)) for part in parts)
    return len(rows) > _SERVED * entries and not whole


def serve_other_labels(entries: np.ndarray, labels: np.ndarray) -> bool:
    """Whether equal entries often go with different labels, as those of a lookup table do."""
    distinct = len(np.unique(entries))
    pairs = len(np.unique(np.column_stack([entries.astype(np.uint64), labels]), axis=0))
    return 10 * (pairs - distinct) > len(entries) - distinct


def find_owners(trails: Sequence[Trail | None], units: np.ndarray, holders: np.ndarray) -> Owners:
    """Each unit owns what its items reached. A Dataset whose entries they share is a lookup table.

    `units` and `holders` number each item's unit and its trail.
    """
    owned = []
    for data, kind, items, rows, _ in reads_by_store(trails, holders):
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
