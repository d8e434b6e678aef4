"""Hashes the rows that a Dataset stores for its items, which no transform has changed."""

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

_FEW, _SAMPLE, _WORDS = 4, 256, 4


def stored_hashes(data: Any, rows: np.ndarray) -> np.ndarray:
    """A hash of each of these rows, over the arrays, lists and frames that have one for each item.

    It is 0 where they hold only what different records may share: labels, indices and mere names.
    """
    values = getattr(data, "__dict__", {}).values()
    held = [part for value in values for part in (value, *_members(value))]
    folders = list(filter(os.path.isdir, (v for v in held if isinstance(v, str | os.PathLike))))
    size, found = len(data) if isinstance(data, Sized) else 0, np.zeros(len(rows), np.uint64)
    inside = (-size <= rows) & (rows < size)
    for store in {id(each): each for each in held if _is_store(each, size)}.values():
        own = (_hash(row, [*folders, ""]) for row in _rows(store, rows[inside].tolist()))
        found[inside] += np.fromiter(own, np.uint64)
    return found


def _members(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if type(value) is tuple else ()


def _is_frame(value: Any) -> bool:
    return (
        hasattr(kind := type(value), "to_numpy")
        and hasattr(kind, "head")
        and hasattr(kind, "sample")
    )


def _is_store(value: Any, size: int) -> bool:
    if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_nested):
        return False
    if isinstance(value, Tensor | np.ndarray) or _is_frame(value):
        return tuple(value.shape[:1]) == (size,)
    return isinstance(value, list) and len(value) == size


def _rows(store: Any, rows: list[int]) -> Iterator[Any]:
    if hasattr(type(store), "iloc"):
        return iter(store.iloc[rows].to_numpy())
    return map((np.asarray(store) if _is_frame(store) else store).__getitem__, rows)


def _hash(row: Any, folders: Sequence[Any]) -> int:
    numbers, texts, telling = [np.zeros(0)], [], False
    for value in _values(row):
        if isinstance(value, np.ndarray):
            numbers.append(np.asarray(value).ravel())
        elif isinstance(value, str | os.PathLike):
            paths = (Path(folder, value) for folder in folders)
            path = next(filter(os.path.isfile, paths), None)
            texts.append(os.path.realpath(path) if path else value)
            telling |= bool(path) or len(str(value).split(maxsplit=_WORDS)) >= _WORDS
        else:
            texts.append(value)
    array = np.concatenate(numbers, dtype=np.float64)
    some = [value for value in array[:: len(array) // _SAMPLE | 1].tolist() if value == value]
    if len(set(some)) > 2:  # A one-hot label has two values.
        telling |= len(some) > _FEW or not all(map(float.is_integer, some))
    return xxh3_64_intdigest(array.tobytes() + ascii(texts).encode()) if telling else 0


def _values(row: Any) -> Iterator[Any]:
    """A row's numbers as arrays, and its other values."""
    if isinstance(row, Tensor) and row.layout == torch.strided and not row.is_meta:
        row = (row.double() if row.is_floating_point() else row).numpy(force=True)
    if isinstance(row, int | float | np.number) or (
        isinstance(row, list | tuple) and set(map(type, row)) <= {int, float}
    ):
        row = np.asarray(row)
    if isinstance(row, np.ndarray) and row.dtype.kind in "biuf":
        yield row
    elif isinstance(row, np.ndarray) and row.dtype.hasobject and row.ndim:
        yield from (value for part in row.flat for value in _values(part))
    elif isinstance(row, np.ndarray | np.generic):
        yield from _values(plain) if isinstance(plain := row.tolist(), list | tuple) else [plain]
    elif isinstance(row, list | tuple | Mapping):
        for part in row.values() if isinstance(row, Mapping) else row:
            yield from _values(part)
    else:
        yield row
