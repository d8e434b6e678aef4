"""Where a record lies: at an address in memory, or at an index of the Dataset that it came from."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

ODD = np.uint64(0x9E37_79B9_7F4A_7C15)


class Origin(NamedTuple):
    """The innermost Dataset and index that a read reached, and where that item's parts start."""

    data: Any
    row: int
    addresses: tuple[int, ...]
    """Those of the inputs, and then the target's."""


def origin_of(data: Any, row: int, item: Any) -> Origin | None:
    """None for an item that is no record, such as a word of a vocabulary."""
    if isinstance(item, Mapping) and (label := {"label", "labels"} & item.keys()):
        item = {key: item[key] for key in item if key not in label}, item[max(label)]
    if not isinstance(item, tuple | list) or len(item) < 2:
        return None
    inputs = item[0]
    if isinstance(inputs, Mapping):
        inputs = tuple(inputs[name] for name in sorted(inputs, key=str))
    parts = inputs if isinstance(inputs, tuple) and inputs else (inputs,)
    target = item[1][None] if isinstance(item[1], Tensor) else item[1]
    return Origin(data, row, (*map(address, parts), address(target)))


def at_index(data: Any, rows: np.ndarray) -> np.ndarray:
    return np.full(len(rows), id(data), np.uint64) * ODD + rows.astype(np.uint64)


def places_in(origins: list[Origin]) -> np.ndarray:
    """The places of one Dataset's items: their addresses if they are rows of what it holds.

    A row must have the item's index, or that of its target's row. A buffer that is filled again,
    a constant and a row of a lookup table have neither.
    """
    data, rows = origins[0].data, np.array([origin.row for origin in origins])
    size = len(data) if isinstance(data, Sized) else 0
    rows = np.where(rows < 0, rows + size, rows)
    if len({len(origin.addresses) for origin in origins}) > 1:
        return at_index(data, rows)
    *inputs, targets = np.array([origin.addresses for origin in origins], np.int64).T
    held = [part for value in getattr(data, "__dict__", {}).values() for part in _stores(value)]
    indexings = [(size, rows)] if rows.min() >= 0 and rows.max() < size else []
    for store in held:
        start, step = span(store)
        if step and not any(np.array_equal(targets, addresses) for addresses in inputs):
            own, rest = np.divmod(targets - start, step)
            if not rest.any() and own.min() >= 0 and own.max() < len(store):
                indexings.append((len(store), own))
    places = np.zeros(len(rows), np.uint64)
    for found in inputs:
        stores = ((s, own) for length, own in indexings for s in held if len(s) == length)
        if not found.all() or not any(np.array_equal(_starts(*s), found) for s in stores):
            return at_index(data, rows)
        places = places * ODD + found.view(np.uint64)
    return places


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
