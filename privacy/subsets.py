"""Finds records that torch's `Subset` and `ConcatDataset` deliver more than once."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset


def base_rows(datasets: Iterable[Any]) -> list[tuple[Any, list[Any]]]:
    """Each data set under any `Subset` and `ConcatDataset`, and the runs of rows taken from it."""
    found: dict[int, tuple[Any, list[Any]]] = {}
    queue: list[Any] = [(d, np.arange(len(d))) for d in datasets if isinstance(d, Sized)]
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
    """How many items of these data sets are an earlier one again. Copies of values do not count."""
    taken = (np.concatenate(runs) for _, runs in base_rows(datasets))
    return sum(len(rows) - len(np.unique(rows)) for rows in taken)
