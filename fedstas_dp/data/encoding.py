"""The public map from a table's rows to a model's inputs. It is saved beside the model."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, ValidationError
from torch import Tensor

from fedstas_dp.config.base import Settings
from fedstas_dp.config.data import TableFormat
from fedstas_dp.data import cells, log
from fedstas_dp.data.frames import as_arrow
from fedstas_dp.data.raw_table import RawTable, read_raw_table, table_files
from fedstas_dp.data.spelling import canonical
from fedstas_dp.data.text import Text
from fedstas_dp.errors import DataError
from fedstas_dp.protocol.input_map import LABEL, LIMIT
from fedstas_dp.protocol.plan import TableLayout

MAX_VALUES = 2**30
RANGE_LIMIT = 2.0
"""A declared range is mapped to plus and minus this."""
UNSCALED = 1e30
"""The limit of a number that has no scale until a run releases one. It only keeps it finite."""


class Number(Settings):
    """`(value - center) / scale`, cut to `[-limit, limit]`. A missing value gives 0."""

    kind: Literal["number"] = "number"
    name: str
    center: float
    scale: float = Field(gt=0)
    limit: float = Field(gt=0)
    flag_missing: bool = False
    """Whether a second input says that the value was missing."""
    range: tuple[float, float] | None = Field(default=None, exclude_if=lambda value: not value)
    """A declared range that the value is cut to first, where the scale is a released one."""

    @property
    def width(self) -> int:
        return 1 + self.flag_missing

    def scaled(self, table: RawTable, values: np.ndarray) -> np.ndarray:
        values = values.clip(*self.range) if self.range else values
        scores = (values - self.center) / self.scale
        low, high = (self.center + sign * self.limit * self.scale for sign in (-1, 1))
        wild = np.abs(scores) > self.limit * (1 + 1e-9)
        table.warn(wild, self.name, f"lie outside {low:.4g} to {high:.4g} and were moved to it")
        return scores.clip(-self.limit, self.limit)

    def line(self) -> tuple[float, float]:
        """What one more unit adds to the input, and the input that this slope gives at 0.

        An indicator, such as 0 or 1, is known by its variance. Its rarer value can lie past the
        limit, so its line goes through its two values as they are cut.
        """
        low, share = divmod(self.center, 1)
        if not np.isclose(self.scale**2, share * (1 - share), rtol=1e-6, atol=0):
            return 1 / self.scale, -self.center / self.scale
        first, second = (np.array([-share, 1 - share]) / self.scale).clip(-self.limit, self.limit)
        return second - first, first - low * (second - first)

    def rescaled(self, centre: float, scale: float, limit: float) -> Self:
        """This number with a centre and scale that were released in its present units."""
        fields = {"center": self.center + self.scale * centre, "scale": self.scale * scale}
        ends = self.center - self.scale * self.limit, self.center + self.scale * self.limit
        declared = {"range": ends} if self.limit == RANGE_LIMIT else {}
        return self.model_copy(update=fields | declared | {"limit": limit})

    def values(self, table: RawTable) -> np.ndarray:
        return cells.numbers(table, self.name)

    def write(self, table: RawTable, out: np.ndarray) -> None:
        values = self.values(table)
        missing = np.isnan(values)
        out[:, 0] = np.where(missing, 0, self.scaled(table, values))
        if self.flag_missing:
            out[:, 1] = missing
        else:
            table.warn(missing, self.name, f"are missing and were taken as {self.center:.4g}")


class Date(Number):
    """An ISO 8601 date or time, as a number of days since 1970."""

    kind: Literal["date"] = "date"  # type: ignore[assignment]

    def values(self, table: RawTable) -> np.ndarray:
        return cells.dates(table, self.name)


class NumberOrDate(Number):
    """An undeclared column. One that mixes the two is refused, so a cell has only one reading."""

    kind: Literal["number or date"] = "number or date"  # type: ignore[assignment]

    def values(self, table: RawTable) -> np.ndarray:
        try:
            return cells.numbers(table, self.name)
        except DataError:
            if not cells.all_dates(table, self.name):
                raise
        return cells.dates(table, self.name)


class Hashed(Settings):
    """Categories that nobody has listed. Each gives a fixed vector of length 1, by its hash.

    Unlike buckets, two vectors almost never collide. A missing value gives zeros.
    """

    kind: Literal["hashed"] = "hashed"
    name: str
    width: int = Field(gt=0)

    def vectors(self, values: Sequence[str]) -> np.ndarray:
        """The inputs for each of these categories. Letter case does not count."""
        keys = (canonical(value).casefold().encode() for value in values)
        digests = b"".join(hashlib.shake_128(key).digest(self.width) for key in keys)
        bits = np.frombuffer(digests, np.uint8).reshape(-1, self.width) & 1
        return (2 * bits.astype(np.float32) - 1) / math.sqrt(self.width)

    def write(self, table: RawTable, out: np.ndarray) -> None:
        values, places = cells.distinct(table, self.name)
        present = cells.match(values, (), cells.markers(table)) != cells.MISSING
        out[:] = (self.vectors(values) * present[:, None])[places]


class Categories(Settings):
    """One input for each category. A missing or unseen value gives zeros."""

    kind: Literal["categories"] = "categories"
    name: str
    categories: tuple[str, ...]
    declared: bool = False
    """A declared list is complete, so a value outside it is an error."""

    @property
    def width(self) -> int:
        return len(self.categories)

    def write(self, table: RawTable, out: np.ndarray) -> None:
        codes = cells.codes(table, self.name, self.categories)
        unknown = codes == cells.UNKNOWN
        if self.declared:
            table.refuse(unknown, self.name, "is not among the categories in data.columns")
        table.warn(unknown, self.name, "are in no public row and were encoded as missing")
        rows = np.flatnonzero(codes >= 0)
        out[rows, codes[rows]] = 1


Feature = Number | Date | NumberOrDate | Categories | Hashed | Text


class Encoding(Settings):
    """How a saved model reads rows, and what its outputs mean.

    For images and arrays (`kind = "array"`) the inputs are the raw values over `divide_by`. Format
    version 2 added dates, hashed categories and released scales. An encoding that needs nothing new
    is still written as version 1.
    """

    version: Literal[1, 2] = 1
    kind: Literal["table", "array"] = "table"
    input_shape: tuple[int, ...]
    labels: tuple[str, ...] = ()
    divide_by: int = 1
    features: tuple[Feature, ...] = ()
    label_column: str | None = None
    label_threshold: float | None = None
    target: Number | None = None
    format: TableFormat = TableFormat()

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read `encoding.json`, given the file or the run's folder."""
        path = Path(path).expanduser()
        path = path / "encoding.json" if path.is_dir() else path
        try:
            stored = json.loads(path.read_bytes())
            if not isinstance(stored, dict) or stored.get("version") not in (1, 2):
                raise ValueError("its format version is not 1 or 2")
            return cls.model_validate(stored)
        except (OSError, ValueError) as error:
            raise DataError(f"{path} cannot be read as an encoding: {error}") from None

    def transform(self, path: Any, **format: Any) -> Tensor:
        """The model's inputs for the rows of a table, which needs only the feature columns.

        Args:
            path: A table file, a folder of them, or a data frame.
            **format: Keys such as `header` or `delimiter`, where the file is written differently
                from the training files.
        """
        return torch.from_numpy(self.inputs(self.read(path, **format)))

    def read(self, path: Any, **format: Any) -> RawTable:
        """The table's feature columns, as text. The arguments are those of `transform`."""
        if self.kind != "table":
            raise DataError(
                f"this model takes arrays of shape {self.input_shape}, divided by "
                f"{self.divide_by}, not the rows of a table"
            )
        names, frame = [feature.name for feature in self.features], None
        try:
            reset = {"column_names": ()} if format.get("header") else {}
            form = TableFormat.model_validate(self.format.model_dump() | reset | format)
            if not isinstance(path, str | os.PathLike):
                path, frame = "the data frame", as_arrow(path, form, names)
            files = table_files(Path(path).expanduser()) if frame is None else {Path(path): {}}
            label = self.label_column
            numbers = {each.name: () for each in self.features if isinstance(each, Number)}
            known = {label or "": self.labels, **numbers}
            table = read_raw_table(
                files, form, names, only=names, optional=label, known=known, frame=frame
            )
        except (OSError, ValidationError) as error:
            raise DataError(f"cannot read {path}: {error}") from None
        if not form.header and "skip_rows" not in format:
            self._check_skipped(table)
        for name in names if table.names or frame is not None else ():
            table.require(name, "needed by the encoding")
        if len(table) and (blank := table.rows[-1] + 1 - len(table)):
            log.warning("%s: %d rows with no value at all were left out", path, blank)
        return table

    def _check_skipped(self, table: RawTable) -> None:
        """The training files' `skip_rows` may drop a title or column names, but never a row."""
        skip, absent = table.form.skip_rows, cells.markers(table)
        numeric = any(isinstance(feature, Number) for feature in self.features)
        for origin in (each for each in table.origins if each.skipped_lines):
            first = next(origin.rows(), (0, 0, []))[2]
            numbers = [k for k, cell in enumerate(first) if numeric and cells.looks_numeric(cell)]
            lines = replace(origin, skipped_lines=0).rows()
            for line, _, row in takewhile(lambda each: each[0] <= skip, lines):
                if first and len(row) != len(first):
                    continue
                titled = len(row) > 2 and not any(row[1:])
                named = any(row[k].lower() not in absent for k in numbers)
                if not (titled or named) or any(map(cells.looks_numeric, row)):
                    raise DataError(
                        f"{origin.path}, line {line} may be a row, but the training files had "
                        f"skip_rows = {skip}. State it for this file, as in --set skip_rows=0, "
                        "or give a data frame"
                    )

    def decode(self, outputs: Tensor) -> list[Any]:
        """A model's outputs as label names, or as numbers in the label's own units.

        With two labels, a single output for each row is the logit of the second.
        """
        if len(self.labels) == 2 and outputs.shape[1:] in ((), (1,)):
            return [self.labels[above] for above in (outputs > 0).reshape(-1).tolist()]
        if self.labels:
            if outputs.shape[1:] != (len(self.labels),):
                raise DataError(
                    f"outputs of shape {tuple(outputs.shape)} do not fit {len(self.labels)} labels"
                )
            return [self.labels[k] for k in outputs.argmax(dim=1).tolist()]
        values = outputs.detach().double()
        if self.target:
            values = values.reshape(-1) * self.target.scale + self.target.center
        return list(values.tolist())

    def layout(self) -> TableLayout:
        """What a run needs to know of these inputs, before it has released any scale."""
        numbers = {span.start: each for each, span in self._spans() if isinstance(each, Number)}
        limits = {place: number.limit for place, number in numbers.items()}
        return TableLayout(
            features=tuple(feature.width for feature in self.features),
            numbers=tuple(at for at, limit in limits.items() if limit in (RANGE_LIMIT, UNSCALED)),
            classes=len(self.labels),
            unscaled=UNSCALED in (*limits.values(), self.target and self.target.limit),
        )

    def with_scales(self, columns: np.ndarray) -> Self:
        """The encoding that gives what this one does after `InputMap.columns`."""
        found = {place: (centre, scale) for place, centre, scale in columns.tolist()}
        features = tuple(
            each.rescaled(*found[at.start], LIMIT)
            if isinstance(each, Number) and at.start in found
            else each
            for each, at in self._spans()
        )
        target = self.target
        if target and LABEL in found:
            target = target.rescaled(*found[LABEL], UNSCALED)
        return self.model_copy(update={"version": 2, "features": features, "target": target})

    def check_size(self, rows: int) -> None:
        if rows * self.input_shape[0] > MAX_VALUES:
            raise DataError(
                f"{rows:,} rows of {self.input_shape[0]:,} inputs pass the limit of "
                f"{MAX_VALUES:,} values. Drop a column that has many categories, or lower "
                "data.hash_width"
            )

    def inputs(self, table: RawTable) -> np.ndarray:
        self.check_size(len(table))
        out = np.zeros((len(table), *self.input_shape), np.float32)
        if len(table):
            for feature, columns in self._spans():
                feature.write(table, out[:, columns])
        return out

    def targets(self, table: RawTable) -> np.ndarray:
        name, absent = self.label_column or "", "is missing, and every row needs a label"
        if not len(table):
            return np.zeros(0, np.float32 if self.target else np.int64)
        if self.target is None and self.label_threshold is None:
            codes = cells.label_codes(table, name, self.labels)
            table.refuse(codes == cells.MISSING, name, absent)
            table.refuse(
                codes == cells.UNKNOWN,
                name,
                f"is not in the public label set ({', '.join(self.labels)[:200]}). "
                "List every class in data.labels",
            )
            return codes
        values = cells.numbers(table, name)
        table.refuse(np.isnan(values), name, absent)
        if self.target:
            return self.target.scaled(table, values).astype(np.float32)
        return np.asarray(values > self.label_threshold, np.int64)

    def _spans(self) -> Iterator[tuple[Feature, slice]]:
        start = 0
        for feature in self.features:
            yield feature, slice(start, start + feature.width)
            start += feature.width
