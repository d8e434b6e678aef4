"""Finds records that data sets deliver more than once, under any `Subset` and `ConcatDataset`."""

import os
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

_SAMPLE, _DISTINCT = 40, 20
_INDEX = 4  # So few whole numbers may only say where a record lies.


def size_of(data: Any) -> int | None:
    """None if it has no length. A `ChainDataset` of such streams raises when it is asked."""
    try:
        return len(data)
    except TypeError:
        return None


def base_rows(datasets: Iterable[Any]) -> list[tuple[Any, list[Any]]]:
    """Each data set under any `Subset` and `ConcatDataset`, and the runs of rows taken from it."""
    found: dict[int, tuple[Any, list[Any]]] = {}
    queue: list[Any] = [(d, np.arange(len(d))) for d in datasets if size_of(d) is not None]
    for data, rows in queue:
        if isinstance(data, Sized) and rows.dtype.kind == "i":
            rows = np.where(rows < 0, rows + len(data), rows)
        if isinstance(data, Subset):
            queue += [(data.dataset, np.asarray(data.indices)[rows])] if len(rows) else []
        elif isinstance(data, ConcatDataset):
            ends = data.cumulative_sizes
            for part, start, end in zip(data.datasets, [0, *ends], ends, strict=False):
                queue.append((part, rows[(start <= rows) & (rows < end)] - start))
        else:
            found.setdefault(id(data), (data, []))[1].append(rows)
    return list(found.values())


def repeats(datasets: Iterable[Any]) -> int:
    """How many items of these data sets are an earlier one again."""
    taken: dict[int, list[Any]] = {}
    for data, runs in (bases := base_rows(datasets)):
        if (inner := _wrapped(data)) is not None:
            bases += base_rows([Subset(inner, np.concatenate(runs).tolist())])
        else:
            taken.setdefault(identity(data), []).extend(runs)
    return sum(len(rows) - len(np.unique(rows)) for rows in map(np.concatenate, taken.values()))


def _wrapped(data: Any) -> Any:
    """The one data set of its own length that this one holds, if it stores no rows of its own."""
    held = getattr(data, "__dict__", {}).values()
    inner = [each for each in held if isinstance(each, Dataset) and each is not data]
    alone = len(inner) == 1 and all(_length(each) != len(data) for each in held)
    return inner[0] if alone and size_of(inner[0]) == len(data) else None


def identity(data: Any) -> int:
    """A number that is equal for data sets over the same stored records, whatever their transforms.

    It follows a sample of the rows of each array, list or data frame that has one for each item,
    and the paths that the data set holds. One with no such store equals only itself.
    """
    size = size_of(data) or 0
    values = getattr(data, "__dict__", {}).values()
    held = [part for value in values for part in (value if type(value) is tuple else [value])]
    stores = [each for each in held if size >= _DISTINCT and _length(each) == size]
    rows = np.linspace(0, size - 1, min(size, _SAMPLE) * bool(stores), dtype=int).tolist()
    sample = [_content([getattr(each, "iloc", each)[row] for each in stores]) for row in rows]
    if len({tuple(part for part in row if type(part) is not int) for row in sample}) < _DISTINCT:
        return id(data)
    paths = (each for each in held if isinstance(each, str | os.PathLike) and os.access(each, 0))
    return hash((size, *sample, *map(os.path.realpath, paths))) % 2**63


def _length(store: Any) -> int | None:
    is_array = isinstance(store, Tensor | np.ndarray) or hasattr(type(store), "iloc")
    return len(store) if isinstance(store, list) or (is_array and store.ndim) else None


def _content(row: Any) -> tuple[Any, ...]:
    """The values of a stored row, with an `int` for each that may be just a label or an index."""
    if isinstance(row, dict):
        row = list(row.values())
    if isinstance(row, Tensor | np.ndarray | np.generic) or hasattr(type(row), "iloc"):
        row = row.to_dense() if isinstance(row, Tensor) else np.asarray(row)
        row = row.ravel()[:: max(1, len(row.ravel()) // 64) | 1].tolist()
    if not isinstance(row, list | tuple):
        is_value = isinstance(row, str | bytes | float | os.PathLike)
        return (repr(row) if is_value else row if type(row) is int else id(row),)
    if len(row) > _INDEX and all(type(part) is int for part in row):
        return (repr(row),)
    return tuple(value for part in row for value in _content(part))
