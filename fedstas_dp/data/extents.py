"""The bytes that a record's inputs take up, which show windows that slide over one series.

A run is a start, a step and an end, in bytes. An array has one along each axis from its first
value. Rows of a column-major array lie between each other's steps, and so do not meet.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

Run = tuple[int, int, int]


def runs_of(array: Any) -> list[Run]:
    """Those of one record's array. Anything else has none."""
    if not (layout := _layout(array)):
        return []
    return [(layout[0] + low, step, layout[0] + high) for low, step, high in _runs(*layout[1:])]


def runs_by_row(column: Any, rows: np.ndarray) -> np.ndarray:
    """The runs of these rows of an array or list, as `numbered_runs` gives them."""
    if isinstance(column, list | tuple):
        return numbered_runs(runs_of(column[row]) for row in rows.tolist())
    found = [numbered_runs([])]
    if layout := _layout(column):
        start, shape, steps = layout
        numbers, starts = np.arange(len(rows)), start + rows * steps[0]
        for low, step, high in _runs(shape[1:], steps[1:]):
            parts = numbers, starts + low, np.full(len(rows), step), starts + high
            found.append(np.stack(parts))
    return np.concatenate(found, axis=1)


def numbered_runs(records: Iterable[Sequence[Run]]) -> np.ndarray:
    """A column for each run: its record's number, and then the run."""
    runs = ((number, *run) for number, own in enumerate(records) for run in own)
    return np.fromiter(runs, np.dtype((np.int64, 4))).T


def inside(arrays: Sequence[Any], runs: np.ndarray, known: dict[int, Any]) -> np.ndarray:
    """The runs that lie in these arrays. Any other memory may have been freed and used again.

    `known` keeps each array's first and last address, since many clients may share one.
    """
    for array in arrays:
        if id(array) not in known:
            own = runs_of(array) or [(0, 0, 0)]
            known[id(array)] = own[0][0], own[0][0] + sum(end - step - a for a, step, end in own)
    firsts, lasts = np.array(sorted([(0, 0), *map(known.__getitem__, map(id, arrays))])).T
    reach = np.maximum.accumulate(lasts)[np.searchsorted(firsts, runs[1], "right") - 1]
    return runs[:, runs[1] <= reach]


def staggered(runs: np.ndarray) -> np.ndarray:
    """The numbers of two runs that share values, if they differ and any do.

    Runs that start or end together may be cut from one constant, such as a mask.
    """
    numbers, starts, steps, ends = runs
    order = np.lexsort((starts, phases := starts % steps, steps))
    numbers, starts, ends = numbers[order], starts[order], ends[order]
    meet = (starts[1:] < ends[:-1]) & (starts[1:] != starts[:-1]) & (ends[1:] != ends[:-1])
    meet &= (np.diff(steps[order]) == 0) & (np.diff(phases[order]) == 0) & (np.diff(numbers) != 0)
    return np.asarray(numbers[meet.argmax() :][:2] if meet.any() else numbers[:0])


def _layout(array: Any) -> tuple[int, tuple[int, ...], tuple[int, ...]] | None:
    """An array's address, its shape and its strides in bytes."""
    if isinstance(array, np.ndarray) and array.ndim and array.size:
        return array.__array_interface__["data"][0], array.shape, array.strides
    plain = type(array) is Tensor and array.layout == torch.strided and not array.is_nested
    if plain and array.ndim and array.numel() and array.data_ptr():
        size = array.element_size()
        return array.data_ptr(), array.shape, tuple(step * size for step in array.stride())
    return None


@lru_cache(1024)
def _runs(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Run]:
    """The runs of an array at address 0. An axis that continues another makes its run longer."""
    axes = [(step, size) for step, size in zip(strides, shape, strict=True) if step and size > 1]
    low, runs = sum(min(step, 0) * (size - 1) for step, size in axes), list[Run]()
    for step, size in sorted((abs(step), size) for step, size in axes):
        first = runs.pop()[1] if runs and runs[-1][2] == low + step else step
        runs.append((low, first, low + step * size))
    return runs
