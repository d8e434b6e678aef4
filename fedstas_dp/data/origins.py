"""Where a record lies: at an address in memory, or at an index of the Dataset that it came from."""

import math
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.data.extents import Run, runs_of
from fedstas_dp.data.fields import label_apart
from privacy.subsets import identity

ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


class Origin(NamedTuple):
    """The innermost Dataset and index that a read reached, and where that item's parts start."""

    data: Any
    row: int
    addresses: tuple[int, ...]
    """Those of the inputs, and then the target's."""
    label: float
    """The target if it is one number, and otherwise NaN."""
    runs: tuple[Run, ...]
    """Those of the inputs."""


def is_pair(item: Any) -> bool:
    """Whether an item has an input and a target, and is not just two or three numbers."""
    item = label_apart(item)
    fits = isinstance(item, tuple | list) and len(item) in (2, 3)
    return fits and not isinstance(item[0], int | float | np.number)


def origin_of(data: Any, row: int, item: Any) -> Origin | None:
    """None for an item that is no record, such as a word of a vocabulary."""
    item = label_apart(item)
    if not isinstance(item, tuple | list) or len(item) < 2:
        return None
    inputs = item[0]
    if isinstance(inputs, Mapping):
        inputs = tuple(inputs[name] for name in sorted(inputs, key=str))
    parts = inputs if isinstance(inputs, tuple) and inputs else (inputs,)
    target = item[1][None] if isinstance(item[1], Tensor) else item[1]
    runs = tuple(run for part in parts for run in runs_of(part))
    return Origin(data, row, (*map(address, parts), address(target)), _label(item[1]), runs)


def _label(target: Any) -> float:
    if isinstance(target, Tensor | np.ndarray | np.generic) and math.prod(target.shape) == 1:
        target = target.item()
    return float(target) if isinstance(target, int | float) else math.nan


def at_index(dataset: int, rows: np.ndarray) -> np.ndarray:
    """The places of these rows, in the Dataset that has this `identity`."""
    return np.full(len(rows), dataset, np.uint64) * ODD + rows.astype(np.uint64)


def places_in(origins: list[Origin]) -> np.ndarray:
    """The places of one Dataset's items: their addresses if they are rows of what it holds.

    A row must have the item's index, or that of its target's row or value among held labels. A
    buffer that is filled again, a constant and a row of a lookup table have neither.
    """
    data, rows = origins[0].data, np.array([origin.row for origin in origins])
    size = len(data) if isinstance(data, Sized) else 0
    rows = np.where(rows < 0, rows + size, rows)
    if len({len(origin.addresses) for origin in origins}) > 1:
        return at_index(identity(data), rows)
    *inputs, targets = np.array([origin.addresses for origin in origins], np.int64).T
    held = [part for value in getattr(data, "__dict__", {}).values() for part in _stores(value)]
    indexings = [(size, rows)] if rows.min() >= 0 and rows.max() < size else []
    apart = not any(np.array_equal(targets, addresses) for addresses in inputs)
    for store in held:
        if apart and (own := _rows_at(store, targets)) is not None:
            indexings.append((len(store), own))
        elif (own := _rows_at(store, inputs[0])) is not None:
            labels = (other for other in held if other is not store and len(other) == len(store))
            if any(_has_labels(other, own, origins) for other in labels):
                indexings.append((len(store), own))
    places = np.zeros(len(rows), np.uint64)
    for found in inputs:
        stores = ((s, own) for length, own in indexings for s in held if len(s) == length)
        if not found.all() or not any(np.array_equal(_starts(*s), found) for s in stores):
            return at_index(identity(data), rows)
        places = places * ODD + found.view(np.uint64)
    return places


def _rows_at(store: Any, addresses: np.ndarray) -> np.ndarray | None:
    """The rows of an array that start at these addresses, if each address has one."""
    start, step = span(store)
    if not step:
        return None
    rows, rest = np.divmod(addresses - start, step)
    return None if rest.any() or rows.min() < 0 or rows.max() >= len(store) else rows


def _has_labels(store: Any, rows: np.ndarray, origins: list[Origin]) -> bool:
    """Whether the items' targets are the values in these rows, up to a change of type."""
    pairs = zip(rows.tolist(), origins, strict=True)
    return all(math.isclose(_label(store[row]), item.label, rel_tol=1e-6) for row, item in pairs)


def _stores(value: Any) -> list[Any]:
    """The arrays and lists that an attribute is, or holds as a tuple or dictionary."""
    parts = value.values() if isinstance(value, dict) else value if type(value) is tuple else ()
    return [part for part in (value, *parts) if isinstance(part, list) or span(part)[1]]


def _starts(store: Any, rows: np.ndarray) -> Any:
    start, step = span(store)
    return start + rows * step if step else [address(store[row]) for row in rows.tolist()]


def address(row: Any) -> int:
    if isinstance(row, list | tuple):
        return id(row) if row else 0
    return span(row)[0]


def span(array: Any) -> tuple[int, int]:
    """The address of an array's first row, and the bytes from one row to the next."""
    if isinstance(array, Tensor) and array.layout == torch.strided and array.ndim and array.numel():
        return array.data_ptr(), array.stride(0) * array.element_size()
    if isinstance(array, np.ndarray) and array.ndim and array.size:
        # A new axis has a stride of 0, and its one row is no constant.
        return array.__array_interface__["data"][0], array.strides[0] or len(array) == 1
    return 0, 0
