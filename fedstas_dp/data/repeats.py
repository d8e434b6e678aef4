"""Refuses a record that the caller gives twice, by index or by the memory that its inputs share."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from fedstas_dp.config.data import Unit
from fedstas_dp.data.forms import is_several
from fedstas_dp.errors import DataError
from privacy.subsets import base_rows

_ODD = np.uint64(0x9E37_79B9_7F4A_7C15)
_NOWHERE = np.zeros(0, np.uint64)
_COPIES = "If they are separate records that share an input, pass copies"


def check_once(clients: Mapping[str, Any], test: Any, unit: Unit) -> None:
    """Refuse a record that would count as several units, or be public as well."""
    alive: list[Any] = []  # Or a later array could get the address of one that was made here.
    *own, public = (_places(source, alive) for source in (*clients.values(), test))
    places = np.concatenate(own)
    order = np.argsort(places, kind="stable")  # Quick, since the addresses come in runs.
    places, holders = places[order], np.repeat(np.arange(len(own)), list(map(len, own)))[order]
    again = (places[1:] == places[:-1]) & (unit == "record" or holders[1:] != holders[:-1])
    owners = list(clients)
    if unit != "person" and again.any():
        named = " and ".join(owners[k] for k in np.unique(holders[again.argmax() :][:2]))
        raise DataError(
            f"a record is given more than once, at {named}, so its guarantee would not hold. Give "
            f"each row to one client, once. To oversample a class, weight its loss. {_COPIES}"
        )
    if (shared := np.isin(places, public)).any():
        raise DataError(
            f"some records are both at {owners[holders[shared.argmax()]]} and in the test set, "
            "which is public, so their guarantee would not hold. Give the test set other rows. "
            f"{_COPIES}"
        )


def _places(source: Any, alive: list[Any]) -> np.ndarray:
    """A number for each record that has a place. It is equal where all the inputs' places are."""
    if isinstance(source, Dataset):  # A stream of unknown length has one place.
        bases = base_rows([source]) if isinstance(source, Sized) else [(source, [np.arange(1)])]
        runs = (_in_dataset(data, rows) for data, taken in bases for rows in taken)
        places = np.concatenate([_NOWHERE, *runs])
    elif not source:
        return _NOWHERE
    else:
        places, *others = map(_addresses, _columns(source[0], source[1], alive))
        for addresses in others:
            places = places * _ODD + addresses
    return places[places != 0]


def _in_dataset(data: Any, rows: np.ndarray) -> np.ndarray:
    if not len(rows):
        return _NOWHERE
    if rows.dtype.kind not in "iu":  # The keys of a Dataset that takes names.
        rows = np.array([hash(str(key)) for key in rows.tolist()])
    start, step = _span(data.tensors[0]) if type(data) is TensorDataset else (0, 0)
    rows = rows.astype(np.uint64)
    return start + rows * step if step else np.full_like(rows, id(data)) * _ODD + rows


def _columns(inputs: Any, targets: Any, alive: list[Any]) -> list[Any]:
    if hasattr(inputs, "columns"):
        import narwhals as nw

        frame = nw.from_native(inputs, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            ends = (end(frame.columns, key=str) for end in (min, max))
            alive += (frame.get_column(name).to_numpy() for name in ends)
            return alive[-2:]
    if isinstance(inputs, Mapping):
        return [inputs[name] for name in sorted(inputs)] or [()]
    return list(inputs) if is_several(inputs, targets) else [inputs]


def _addresses(column: Any) -> np.ndarray:
    """Where each row starts, or 0 for one that is empty, a plain number or a broadcast constant."""
    if isinstance(column, list | tuple):
        return np.fromiter(map(_address, column), np.uint64, len(column))
    start, step = _span(column)
    if not step:
        return np.zeros(len(column), np.uint64)
    return np.arange(start, start + step * len(column), step, dtype=np.int64).view(np.uint64)


def _address(row: Any) -> int:
    if isinstance(row, list | tuple):
        return id(row) if row else 0
    return _span(row)[0]


def _span(array: Any) -> tuple[int, int]:
    """The address of an array's first row, and the bytes from one row to the next."""
    if isinstance(array, Tensor) and array.layout == torch.strided and array.ndim and array.numel():
        return array.data_ptr(), array.stride(0) * array.element_size()
    if isinstance(array, np.ndarray) and array.ndim and array.size:
        # A new axis has a stride of 0, and its one row is no constant.
        return array.__array_interface__["data"][0], array.strides[0] or len(array) == 1
    return 0, 0
