"""The rows of a file or a folder of files, as text that knows where it came from."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedstas_dp.config.data import TableFormat
from fedstas_dp.config.table_paths import SUFFIXES, suffix
from fedstas_dp.data import log
from fedstas_dp.data.table_file import (
    HIDDEN_INDEX,
    ROW_NUMBERS,
    UNREADABLE,
    Known,
    Origin,
    check_size,
    column_key,
    may_hold,
    read_file,
    read_typed,
)
from fedstas_dp.errors import DataError


@dataclass(frozen=True, eq=False, repr=False)
class RawTable:
    """Some rows of a table, as text.

    Attributes:
        columns: Every row read, blank ones included, with columns named by `column_key`.
        names: Each key's spelling in the file.
        origins: The files.
        starts: The row of `columns` at which each file starts.
        filled: The rows of `columns` that are not blank.
        rows: The rows of `columns` that this table stands for.
        form: How the files are written.
        decimal_commas: Whether the files show signs of a comma as the decimal mark.
        role: What a warning calls these rows, where they are not the ones trained on.
    """

    columns: pa.Table
    names: dict[str, str]
    origins: tuple[Origin, ...]
    starts: np.ndarray
    filled: np.ndarray
    rows: np.ndarray
    form: TableFormat
    decimal_commas: bool
    role: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: np.ndarray) -> "RawTable":
        return replace(self, rows=self.rows[rows])

    def files(self) -> np.ndarray:
        """For each row, its index into `origins`."""
        return np.searchsorted(self.starts, self.rows, side="right") - 1

    def require(self, name: str, asked_by: str) -> None:
        if column_key(name) not in self.names:
            raise DataError(
                f"{self.origins[0].path} has no column {name!r} ({asked_by}). "
                f"It has: {', '.join(self.names.values())[:500]}"
            )

    def text(self, key: str) -> pa.Array:
        """The cells of the column with this key, without padding."""
        if not len(self):
            return pa.array([], pa.string())
        return pc.utf8_trim_whitespace(self.columns[key].chunk(0).take(self.rows))

    def cells(self, name: str) -> pa.Array:
        """The cells of a column that the encoding needs."""
        if len(self):
            self.require(name, "needed by the encoding")
        cells = self.text(column_key(name))
        if pc.any(pc.equal(cells, UNREADABLE)).as_py():
            raise DataError(f"column {name!r} holds lists or other nested values. Drop it")
        return cells

    def place(self, row: int, name: str) -> str:
        """The file, line, column and value of a cell, for a message to the data's holder."""
        file = self.files()[row]
        origin, start, index = self.origins[file], self.starts[file], self.rows[row]
        if origin.delimiter is None:
            where = f"row {index - start + 1}"
        else:
            before, position = np.searchsorted(self.filled, [start, index])
            where = f"line {next(islice(origin.rows(), position - before, None))[0]}"
        value = self.columns[column_key(name)][index].as_py()
        return f"{origin.path}, {where}, column {name!r}: {value[:60]!r}"

    def refuse(self, mask: np.ndarray, name: str, reason: str) -> None:
        """Raise for the row of `mask` that comes first in the files, if there is one."""
        if (rows := np.flatnonzero(mask)).size:
            raise DataError(f"{self.place(rows[self.rows[rows].argmin()], name)} {reason}")

    def warn(self, mask: np.ndarray, name: str, outcome: str) -> None:
        """Tell the data's holder, and nobody else, about the rows of `mask`."""
        if mask.any():
            values = f"{self.role} values".lstrip()
            log.warning("Column %r: %d of %d %s %s", name, mask.sum(), len(mask), values, outcome)


def table_files(path: Path, apart: Collection[Path] = ()) -> dict[Path, dict[str, str]]:
    """The file itself, or the tables in a folder other than those in `apart`.

    With each comes the columns that its `key=value` folders stand for.
    """
    if not path.is_dir():
        return {path: {}}
    _check_unversioned(path.resolve())
    files = _files_in(path, apart, {})
    if not files:
        raise DataError(f"{path} holds no file ending in {', '.join(SUFFIXES)}")
    return files


def _check_unversioned(folder: Path) -> None:
    """Refuse a table, or its folder of data, that keeps the old versions of its files."""
    signs = {"Delta Lake": "_delta_log", "Hudi": ".hoodie*", "Iceberg": "metadata/*.metadata.json*"}
    for kind, pattern in signs.items():
        if any(folder.glob(pattern)):
            raise DataError(
                f"{folder} is a table of {kind}, whose files hold old versions of its rows. "
                "Export the current version as Parquet or CSV, to another folder"
            )
    if "=" in folder.name or folder.name == "data":
        _check_unversioned(folder.parent)


def _files_in(
    folder: Path, apart: Collection[Path], constants: dict[str, str]
) -> dict[Path, dict[str, str]]:
    files: dict[Path, dict[str, str]] = {}
    for entry in sorted(folder.iterdir()):
        hidden = entry.name.startswith((".", "~$", "_SUCCESS", "_metadata", "_common_metadata"))
        notes = entry.stem.upper() in ("README", "LICENSE", "LICENCE")
        if hidden or notes or any(entry.samefile(other) for other in apart):
            continue
        key, equals, value = map(unquote, entry.name.partition("="))
        if equals and entry.is_dir():
            value = value.replace("__HIVE_DEFAULT_PARTITION__", "")
            files |= _files_in(entry, apart, constants | {key: value})
        elif entry.is_file() and suffix(entry) in SUFFIXES:
            files[entry] = constants
        else:
            log.warning("%s was left out: a table ends in %s", entry, ", ".join(SUFFIXES))
    return files


def read_raw_table(
    files: Mapping[Path, Mapping[str, str]],
    form: TableFormat,
    anchors: Collection[str],
    *,
    unused: Collection[str] = (),
    only: Collection[str] = (),
    optional: str | None = None,
    known: Known | None = None,
    frame: pa.Table | None = None,
) -> RawTable:
    """Join files that have the same columns, in any order.

    Columns in `unused` need not match, nor need any outside `only` if that is given. A `frame`
    stands in for the file's content, and keeps its blank rows.
    """
    spare, wanted = set(map(column_key, unused)), set(map(column_key, only))
    names: dict[str, str] = {}
    origins, tables = [], []
    model: tuple[Path, set[str]] | None = None
    cells = size = 0
    for path, constants in files.items():
        if frame is None:
            origin, header, table = read_file(path, form, anchors, optional, known or {})
        else:
            origin, (header, table) = Origin(path), read_typed(path, form, frame)
        shown = [  # A stored encoding may have an index among its features.
            k
            for k, name in enumerate(header)
            if not re.fullmatch(HIDDEN_INDEX, name) or column_key(name) in wanted
        ]
        header, table = [header[k] for k in shown], table.select(shown)
        for name, value in constants.items():
            if header and name not in header:
                header.append(name)
                table = table.append_column(name, pa.repeat(value, len(table)))
        cells, size = cells + len(table) * len(header), size + table.get_total_buffer_size()
        check_size(path, cells, size - 4 * cells)
        for k, name in enumerate(header):
            if re.fullmatch(ROW_NUMBERS, name):
                header[k] = ""
                spare |= {str(k + 1)} if column_key(name) in spare else set()
        if wanted:
            spare |= {column_key(name or str(k + 1)) for k, name in enumerate(header)} - wanted
        spelled, table = _keyed(path, header, table, spare)
        if header:
            model = model or (path, spelled.keys() - spare)
            if odd := sorted(model[1] ^ (spelled.keys() - spare)):
                raise DataError(f"only one of {model[0]} and {path} has the column {odd[0]!r}")
        names |= {key: name for key, name in spelled.items() if key not in names}
        origins.append(origin)
        tables.append(table)
        del table

    starts = np.cumsum([0, *map(len, tables)])[:-1]
    joined = pa.concat_tables(tables, promote_options="default")
    tables.clear()
    for k, key in enumerate(joined.column_names):  # One at a time, so that memory does not double.
        joined = joined.set_column(k, key, pc.fill_null(joined[k].combine_chunks(), ""))
    blank = np.arange(len(joined) if frame is None else 0)
    for column in joined.columns:
        if blank.size:
            blank = blank[_is_empty(column.take(blank))]
    filled = np.delete(np.arange(len(joined)), blank)
    commas = any(origin.delimiter == ";" for origin in origins)
    commas = commas or any(_has_decimal_comma(joined[key]) for key in names.keys() - spare)
    return RawTable(joined, names, tuple(origins), starts, filled, filled, form, commas)


def _has_decimal_comma(column: pa.ChunkedArray) -> bool:
    """Whether a cell is a number whose comma cannot be a thousands separator."""
    if not may_hold(column, b","):
        return False
    number = r"^\s*[-+]?[\d.]*\d,(\d{1,2}|\d{4,})\s*$"
    return bool(pc.any(pc.match_substring_regex(column, number)).as_py())


def _is_empty(column: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""), bool)


def _keyed(
    path: Path, header: list[str], table: pa.Table, spare: set[str]
) -> tuple[dict[str, str], pa.Table]:
    """Name the columns by key.

    An unnamed first column holds row numbers, as pandas and R write them. It is left out even of
    a row's identity, since saving the table again renumbers it.
    """
    spelled: dict[str, str] = {}
    kept = []
    for position, name in enumerate(header):
        if not name:
            number = str(position + 1)
            if number in spare or _is_empty(column := table.column(position)).all():
                continue
            if position:
                raise DataError(
                    f"{path}: column {number} has no name. Name it, or add {number} to "
                    "data.drop_columns"
                )
            if not pc.all(pc.match_substring_regex(column, r"^\s*\d*\s*$")).as_py():
                log.warning("%s: the first column has no name, and was left out", path)
            continue
        key = column_key(name)
        if key in spelled:
            if key in spare:
                continue
            raise DataError(f"{path} has two columns of one name: {spelled[key]!r} and {name!r}")
        spelled[key] = name
        kept.append(position)
    return spelled, table.select(kept).rename_columns(list(spelled))
