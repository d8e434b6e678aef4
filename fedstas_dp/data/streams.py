"""Reads an IterableDataset into memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from fedstas_dp.data.fields import as_given
from fedstas_dp.data.generators import held_generators, seeded
from fedstas_dp.data.lazy import as_record, record_hashes
from fedstas_dp.data.owners import Trail
from fedstas_dp.data.reads import LEARNS, OWN_SEED, Reader
from fedstas_dp.data.state import Snapshot, changeable
from fedstas_dp.errors import DataError

_MOST_TABLES = 64


def listed(source: Iterable[Any], owner: str, private: bool, trail: Trail) -> list[Any]:
    """Copies of a stream's items. Its draws follow each item's position, so they must be secret."""
    seed, generators = np.random.SeedSequence(), held_generators(source)
    reader = Reader(source)
    parts = changeable(source) if private else []
    first = Snapshot(parts)
    tables = sorted((p for p in parts if isinstance(p, dict)), key=len)[:_MOST_TABLES]
    known = lengths = list(map(len, tables))
    items, growths = list[Any](), Counter[int]()
    with seeded(generators, np.random.default_rng(seed)) as watch:
        for item in reader.streamed(trail):
            try:
                items.append(_kept(item))
            except DataError as error:
                raise DataError(f"record {len(items)} of {owner} is unusable: {error}") from error
            if (now := list(map(len, tables))) != lengths:
                growths.update(np.flatnonzero(np.greater(now, lengths)).tolist())
                lengths = now
    if private and watch.seeded:
        raise DataError(f"{owner} is unusable: {OWN_SEED}")

    def differs() -> bool:
        with suppress(Exception), seeded(generators, np.random.default_rng(seed)):
            again = [record_hashes(as_record(item)) for item in islice(source, len(items) + 1)]
            before = [record_hashes(as_record(item)) for item in items]
            return len(again) == len(before) and again != before
        return False

    for k, count in growths.items():
        if count > 1 and _learns(tables[k], known[k], first, parts, differs):
            raise DataError(f"a record of {owner} {LEARNS}")
    return items


def _kept(item: Any) -> tuple[Any, ...]:
    """A copy, since a stream may fill the same array or dictionary again for its next record."""
    inputs, target = as_record(item)
    ids = () if isinstance(item, Mapping) else item[2:]
    return as_given(inputs), target, *map(_kept_id, ids)


def _kept_id(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_kept_id, value))
    if isinstance(value, Tensor):  # A floating type is kept, since it may be too coarse for ids.
        return value.clone() if value.is_floating_point() else value.tolist()
    return value


def _learns(
    table: dict[Any, Any],
    known: int,
    first: Snapshot,
    parts: list[Any],
    differs: Callable[[], bool],
) -> bool:
    """Whether a dictionary numbered its new keys in turn, and the items follow those numbers.

    The stream is read again as if its last new key had come first, which a cache does not notice.
    """
    numbers = list(table.values())[known:]
    if set(map(type, numbers)) != {int} or (np.diff(numbers) != 1).any():
        return False
    key, last = list(table)[-1], Snapshot(parts)
    first.restore()
    table[key] = numbers[-1]
    learns = differs()
    (first if learns else last).restore()  # Or a second try would start with the numbers given.
    return learns
