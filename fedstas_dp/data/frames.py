"""Data frames (pandas, Polars, Arrow) given in place of arrays. Columns are matched by name."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from fedstas_dp.config.data import TableFormat
from fedstas_dp.data.table_file import UNREADABLE, as_text, column_key
from fedstas_dp.errors import DataError


def matched(values: Mapping[str, Any], *, floats: bool) -> dict[str, Any]:
    """Each holder's frame as an array, with its columns in the order of the first frame.

    With `floats`, whole numbers become floats too. One missing value makes pandas store a column
    of whole numbers as floats, so the stored type may not decide what the model is given.
    """
    wrapped = {
        owner: nw.from_native(value, eager_only=True, pass_through=True)
        for owner, value in values.items()
    }
    frames = {owner: frame for owner, frame in wrapped.items() if isinstance(frame, nw.DataFrame)}
    if not frames:
        return dict(values)
    first_owner, first = next(iter(frames.items()))
    unnamed = [owner for owner, value in values.items() if owner not in frames and len(value)]
    arrays = {}
    for owner, frame in frames.items():
        if odd := set(frame.columns) ^ set(first.columns):
            column = min(odd, key=str)
            raise DataError(f"only one of {first_owner} and {owner} has the column {column!r}")
        if unnamed and frame.columns != first.columns:
            raise DataError(
                f"{first_owner} and {owner} have their columns in different orders, so the order "
                f"meant for {unnamed[0]} is unknown. Give that as a data frame too"
            )
        columns = [_numbers(frame.get_column(name), owner, floats) for name in first.columns]
        arrays[owner] = np.column_stack(columns)
    return {**values, **arrays}


def as_arrow(source: Any, form: TableFormat, names: Collection[str] = ()) -> pa.Table:
    """A frame's columns or, given names, those that have one of them in any spelling."""
    keys = set(map(column_key, names))
    try:
        frame = nw.from_native(source, eager_only=True)
        kept = [name for name in frame.columns if not keys or column_key(str(name)) in keys]
        return pa.table({str(name): _arrow(frame.get_column(name), form) for name in kept})
    except (TypeError, ValueError) as error:
        raise DataError(f"cannot read this as a data frame: {error}") from None


def _arrow(column: "nw.Series[Any]", form: TableFormat) -> pa.Array:
    """Python objects become text one kind at a time: Arrow would force one type on them all."""
    native = column.to_native()
    stored = getattr(native, "dtype", None)
    stored = getattr(getattr(stored, "categories", None), "dtype", stored)
    if column.dtype != nw.Object and str(stored) != "object":
        return column.to_arrow()
    values, kinds = column.to_list(), defaultdict(list)
    for row, value in enumerate(values):
        kinds[type(value), getattr(value, "tzinfo", None) is None].append(row)
    text = np.empty(len(values), object)
    for rows in kinds.values():
        text[rows] = _texts([values[row] for row in rows], form)
    return pa.array(text, pa.string())


def _texts(values: list[Any], form: TableFormat) -> list[str]:
    """The text of values of one type."""
    if isinstance(values[0], list | tuple | set | dict | np.ndarray):
        return [UNREADABLE] * len(values)
    try:
        return list(as_text(pa.array(values, from_pandas=True), form).to_pylist())
    except (pa.ArrowException, OverflowError, TypeError):  # One of them has no Arrow type.
        if len(values) == 1:
            return [str(values[0])]
        return [_texts([value], form)[0] for value in values]


def _numbers(column: "nw.Series[Any]", owner: str, floats: bool) -> np.ndarray:
    if len(column) and not (column.dtype.is_numeric() or column.dtype == nw.Boolean):
        raise DataError(
            f"column {column.name!r} of {owner} holds {column.dtype}, not numbers. Encode it with "
            "public categories, or save the table and read it through the data section"
        )
    return np.asarray((column.cast(nw.Float32) if floats else column).to_numpy())
