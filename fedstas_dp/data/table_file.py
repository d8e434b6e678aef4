"""One table file, read as columns of text.

No cell is given a type here, and no private row decides how another row is read.
"""

import csv
import gzip
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedstas_dp.config.data import DataConfig, TableFormat
from fedstas_dp.config.table_paths import FEATHER, PARQUET, WORKBOOKS, suffix
from fedstas_dp.data import log
from fedstas_dp.data.identity import check_floats
from fedstas_dp.data.spelling import TRUTHS
from fedstas_dp.errors import DataError

DELIMITERS = ("\t", ";", "|", ",")
HEADER_WITHIN_ROWS = 30
_ROWS_COMPARED = 1000
MAX_TEXT_BYTES = 2**31
MAX_CELLS = 2**28
ROW_NUMBERS = r"Unnamed: \d+"  # What pandas calls a column with no name.
HIDDEN_INDEX = r"__index_.*|__null_dask_index__"  # Row numbers that pandas and Dask add.
UNREADABLE = "\0nested"
NAMING_ROLES = ("client_column", "person_column", "id_column")
_NUMBER_OR_DATE = r"\W*\d[\W\detz]*"
_BYTE_ORDER_MARK = "\ufeff"
Known = Mapping[str, Collection[str]]
"""Columns that a model knows to hold numbers, dates or the listed values."""

csv.field_size_limit(max(csv.field_size_limit(), 2**30))


def column_key(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def column_roles(config: DataConfig) -> list[tuple[str, str]]:
    """Each key of the configuration that names a column, with that name."""
    single = [
        (role, getattr(config, role)) for role in ("label_column", "text_column", *NAMING_ROLES)
    ]
    lists = ("drop_columns", "columns", "categorical_columns", "numeric_columns")
    listed = [(role, name) for role in lists for name in getattr(config, role)]
    return [(role, name) for role, name in single + listed if name]


def stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def check_size(path: Path, cells: int, text_bytes: int) -> None:
    if cells > MAX_CELLS or text_bytes > MAX_TEXT_BYTES:
        raise DataError(
            f"{path}: a table may hold at most {MAX_CELLS:,} cells and "
            f"{MAX_TEXT_BYTES >> 30} GiB of text. Save it without the columns that are not needed"
        )


@dataclass(frozen=True)
class Origin:
    """Where a file's rows start. Parquet and Feather files have no delimiter and no lines."""

    path: Path
    delimiter: str | None = None
    skipped_lines: int = 0
    codec: str = "utf-8"
    worksheet: list[list[str]] | None = field(default=None, compare=False, repr=False)

    def rows(self, strict: bool = False) -> Iterator[tuple[int, int, list[str]]]:
        """The first line, last line and cells of each row that is not blank. This is slow.

        Cells lose their padding unless `strict` is set.
        """
        last = self.skipped_lines
        try:
            for lines_read, cells in self._parsed(strict):
                first, last = last + 1, self.skipped_lines + lines_read
                if any(stripped := [cell.strip() for cell in cells]):
                    yield first, last, cells if strict else stripped
        except csv.Error as error:
            raise DataError(
                f"{self.path}, line {last + 1}: a quotation mark is out of place ({error})"
            ) from None
        except UnicodeError:
            raise DataError(
                f"{self.path} is not {self.codec} text. Save it as UTF-8 CSV, or set "
                "data.text_encoding (such as 'cp1252' or 'utf-16')"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{self.path} is not a whole gzip file: {error}") from None

    def _parsed(self, strict: bool) -> Iterator[tuple[int, list[str]]]:
        if self.worksheet is not None:
            yield from enumerate(self.worksheet[self.skipped_lines :], 1)
            return
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rt", encoding=self.codec, newline="") as file:
            # Files that were joined have a mark on a later line, and any line may come first.
            lines = (line.lstrip(_BYTE_ORDER_MARK) for line in file)
            reader = csv.reader(
                islice(lines, self.skipped_lines, None),
                delimiter=self.delimiter or ",",
                skipinitialspace=self.delimiter != " ",
                strict=strict,
            )
            for cells in reader:
                yield reader.line_num, cells


@dataclass(frozen=True)
class QuoteCheck:
    """Tells a cell of several lines from rows that an unclosed quotation mark has swallowed.

    A line could be a row if it has `width` fields, and if the one at `label` is a number, a date
    or among `labels`. It takes one such line in `training`, and three in rows to predict for.
    """

    origin: Origin
    width: int
    label: int | None = None
    labels: Collection[str] = ()
    training: bool = True

    @classmethod
    def of(cls, origin: Origin, names: list[str], form: TableFormat, known: Known) -> "QuoteCheck":
        """The check that goes by the label, or else by the first of `known` that is in `names`."""
        if training := isinstance(form, DataConfig):
            listed = form.labels or form.task == "regression" or form.label_threshold is not None
            known = {form.label_column or "": form.labels} if listed else {}
        keys = list(map(column_key, names))
        for name, values in known.items():
            if (key := column_key(name)) and key in keys:
                labels = {*map(column_key, values), *TRUTHS}
                return cls(origin, len(names), keys.index(key), labels, training)
        return cls(origin, len(names), training=training)

    def refuse_swallowed(self, first: int, last: int, cells: list[str]) -> str | None:
        """Refuse the row on these lines if one of its cells could be several rows.

        Rows to predict for may lack the label that cleared them in training. Where only the
        number of fields speaks against them, the doubt is returned.
        """
        doubt = (
            f"{self.origin.path}, line {first}: a quotation mark opens a cell that runs on to "
            f"line {last}, but those lines could be rows of their own."
        )
        if (self.training or self.label is not None) and self._swallowed(cells):
            raise DataError(
                f"{doubt} Close or remove the mark. If they are one cell's text, "
                f"{'list data.labels or ' * self.training}save the table as Parquet"
            )
        return doubt if not self.training and replace(self, label=None)._swallowed(cells) else None

    def _swallowed(self, cells: list[str]) -> bool:
        return self.width > 1 and any(self._holds_rows(cells, k) for k in range(len(cells)))

    def _holds_rows(self, cells: list[str], place: int) -> bool:
        """Whether most lines of this cell, with the cells before and after it, could be rows."""
        mark, width = self.origin.delimiter or ",", self.width
        opening, *lines = (line.split(mark) for line in re.split("[\r\n]", cells[place]))
        if not lines:
            return False
        opening, lines[-1] = cells[:place] + opening, lines[-1] + cells[place + 1 :]
        rows = [self._is_row(fields) for fields in lines if "".join(fields).strip()]
        if not (self._is_row(opening[:width]) or self._is_row(opening[-width:])):
            rows.append(False)  # The text after the mark may hold delimiters.
        return sum(rows) >= (1 if self.training else 3) and sum(rows) > len(rows) / 2

    def _is_row(self, fields: list[str]) -> bool:
        if len(fields) != self.width or self.label is None:
            return len(fields) == self.width
        text = column_key(fields[self.label])
        plain = column_key(text.replace('"', ""))
        number = re.fullmatch(_NUMBER_OR_DATE, plain)
        return bool(number) or any(each in self.labels for each in (text, plain, f'{plain}"'))


def read_file(
    path: Path, form: TableFormat, anchors: Collection[str], optional: str | None, known: Known
) -> tuple[Origin, list[str], pa.Table]:
    """The file's column names ("" where it gives none) and its cells.

    The header is the first row that holds one of `anchors`. A file with no header may leave
    out the column `optional`.
    """
    if suffix(path) in PARQUET + FEATHER:
        return Origin(path), *read_typed(path, form)
    origins = _origins(path, form)
    origin, names = _find_header(origins, form, anchors) if form.header else _no_header(origins)
    if names and form.column_names:
        given = list(form.column_names)
        if len(given) == len(names) + 1 and optional:
            given = [name for name in given if column_key(name) != column_key(optional)]
        if len(given) != len(names):
            raise DataError(
                f"{path} has {len(names)} columns, but data.column_names lists {len(given)}"
            )
        names = given
    elif not form.header and origin.worksheet is not None:
        _check_width(origin)
    table = _read_text(origin, len(names), QuoteCheck.of(origin, names, form, known))
    if names and form.header and isinstance(form, DataConfig):
        _check_header(origin, names, form, lambda k: table[k][:_ROWS_COMPARED].to_pylist())
    return origin, names, table


def _check_header(
    origin: Origin, names: list[str], config: DataConfig, below: Callable[[int], list[str]]
) -> None:
    """Refuse a header that might be a private row, whose cells would be published as names.

    A configured column name proves that its row is the header, unless a cell could hold it too.
    `below` gives the first cells of a column.
    """
    declared = (value for column in config.columns.values() for value in column.categories or ())
    values = set(map(column_key, (*config.labels, *config.missing, *declared)))
    given = {column_key(name) for _, name in column_roles(config)} - values
    for k, key in enumerate(map(column_key, names)):
        if key not in given or re.fullmatch(_NUMBER_OR_DATE, key):
            continue
        if key not in _keys(config.client_names) and key not in map(column_key, {*below(k)}):
            return
    doubt = f"{origin.path}, line {origin.skipped_lines} may be data, since a row could hold"
    doubt += f" {config.label_column!r} as a value."
    if next(replace(origin, skipped_lines=config.skip_rows).rows())[1] < origin.skipped_lines:
        raise DataError(
            f"{doubt} If it is the header, set data.header = true and skip the lines above it "
            "with data.skip_rows. If the file has none, set data.header = false"
        )
    if "header" not in config.model_fields_set and not _counts_columns(names):
        raise DataError(
            f"{doubt} Set data.header = false, or true if that line names the columns "
            "(for init, --no-header or --header)"
        )


@lru_cache(1)  # A folder may have a file for each of very many clients.
def _keys(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(column_key, names))


def _counts_columns(names: list[str]) -> bool:
    return names in ([str(k + start) for k in range(len(names))] for start in (0, 1))


def _check_width(origin: Origin) -> None:
    """A sheet is as wide as its widest row, so that gives the columns only if all rows reach it."""
    for line, _, cells in origin.rows():
        if not cells[-1]:
            raise DataError(
                f"{origin.path}, line {line} ends before column {len(cells)}, which other rows "
                "fill. The number of columns may not come from some private rows: list them in "
                "data.column_names"
            )


def read_header(path: Path, config: DataConfig) -> list[str]:
    """The names in the first row that holds the label column or, with none, in the first row."""
    if suffix(path) in PARQUET + FEATHER:
        names = read_typed(path, config)[0]
    elif not config.header:
        names = _no_header(_origins(path, config))[1]
    else:
        origins, anchor = _origins(path, config), config.label_column
        firsts = [cell for each in origins for cell in next(each.rows(), (0, 0, []))[2] if cell]
        origin, names = _find_header(origins, config, [anchor] if anchor else firsts)
        rows = [cells for *_, cells in islice(origin.rows(), _ROWS_COMPARED) if cells != names]
        if anchor and names:
            _check_header(origin, names, config, lambda k: [r[k] for r in rows if k < len(r)])
        elif "header" not in config.model_fields_set and _may_be_data(names, rows):
            raise DataError(
                f"{path} may have no header. Give --label-column, --header or --no-header"
            )
    names = [name for name in names if not re.fullmatch(f"|{ROW_NUMBERS}|{HIDDEN_INDEX}", name)]
    if len(names) < 2:
        raise DataError(f"{path} does not start with a header. Under a title, give --label-column")
    return names


def _may_be_data(names: list[str], rows: list[list[str]]) -> bool:
    """Whether a name is a number or a date, or comes again in its column with any digits."""
    value = rf"{_NUMBER_OR_DATE}|[-+.,:/ ]+|[-+]?(nan|inf|infinity)"
    numbers = any(re.fullmatch(value, column_key(name)) for name in names)
    top, *below = ([re.sub(r"\d+", "0", cell) for cell in cells] for cells in (names, *rows))
    pairs = (pair for cells in below for pair in zip(top, cells, strict=False))
    return numbers or any(name and name == cell for name, cell in pairs)


def _origins(path: Path, form: TableFormat) -> list[Origin]:
    """Each way in which a text file or a workbook might be split into cells."""
    if suffix(path) == ".zip":
        raise DataError(f"{path} is an archive. Unpack it, or compress the table with gzip")
    if suffix(path) in WORKBOOKS:
        return [Origin(path, ",", form.skip_rows, worksheet=_worksheet(path, form))]
    marks = (form.delimiter,) if form.delimiter else DELIMITERS
    return [Origin(path, mark, form.skip_rows, form.text_encoding) for mark in marks]


def _no_header(origins: list[Origin]) -> tuple[Origin, list[str]]:
    """The first row is private, so it settles the delimiter only if it holds just one kind.

    Every other row must hold that delimiter too, so no other first row could settle on another.
    """
    firsts = {origin: next(origin.rows(), (0, 0, [])) for origin in origins}
    fitting = [origin for origin, (*_, cells) in firsts.items() if len(cells) > 1]
    line, _, cells = firsts[origin := (fitting or origins)[0]]
    if len(fitting) > 1:
        marks = " or ".join(repr(origin.delimiter) for origin in fitting)
        raise DataError(f"{origin.path}, line {line}: set data.delimiter to {marks}")
    if len(cells) == 1:
        raise DataError(
            f"{origin.path}, line {line}: one field only. Set data.delimiter or data.skip_rows"
        )
    return origin, [str(k + 1) for k in range(len(cells))]


def _find_header(
    origins: list[Origin], form: TableFormat, anchors: Collection[str]
) -> tuple[Origin, list[str]]:
    path = origins[0].path
    keys = {column_key(anchor) for anchor in anchors}
    for depth in (1, HEADER_WITHIN_ROWS):
        tops = {origin: list(islice(origin.rows(), depth)) for origin in origins}
        # Rows of one cell rank last: they are titles, unless nothing wider matches.
        matches = [
            ((sum(map(bool, cells)) == 1, first, -len(cells)), origin, place)
            for origin, rows in tops.items()
            for place, (first, _, cells) in enumerate(rows)
            if keys.intersection(map(column_key, cells))
        ]
        if any(not rank[0] for rank, *_ in matches):
            break
    if not matches:
        widest = max((cells for rows in tops.values() for *_, cells in rows), key=len, default=[])
        if not widest:
            return next(iter(tops)), []
        raise DataError(
            f"{path} has no column {next(iter(anchors))!r}. Its columns seem to be: "
            f"{', '.join(widest)[:300]}. If the file has no header, set data.header = false"
        )
    _, origin, place = min(matches, key=lambda match: match[0])
    *above, (first, last, names) = tops[origin][: place + 1]
    numbers = all(re.fullmatch(r"[-+\d.,]*", name) or name in form.missing for name in names)
    if numbers and not _counts_columns(names):
        raise DataError(f"{path}, line {first} is data, not a header. Set data.header = false")
    for line, _, cells in above:
        if sum(map(bool, cells)) >= sum(map(bool, names)):
            raise DataError(
                f"{path}, line {line} looks like data, but the header is on line {first}. "
                f"If it is not, set data.skip_rows = {first - 1}"
            )
    if last > first:  # Rows that a name has swallowed would be published with it.
        QuoteCheck(origin, len(names)).refuse_swallowed(first, last, names)
    if above:
        log.warning("%s: the lines above the header on line %d were taken as a title", path, first)
    return replace(origin, skipped_lines=last), names


def _read_text(origin: Origin, width: int, check: QuoteCheck) -> pa.Table:
    """Read with Arrow, which is fast, unless the file needs Python's stricter parser.

    Arrow keeps a quotation mark that follows a space, and lets one that is left open swallow the
    rows after it. It keeps a byte-order mark on any line but the first. On all other rows the two
    parsers agree.
    """
    schema = pa.schema({str(k): pa.string() for k in range(width)})
    if not width or next(origin.rows(), None) is None:
        return schema.empty_table()
    if origin.worksheet is None:
        try:
            table = _gathered(origin.path, _fast_batches(origin, schema), schema)
            if not _has_odd_quotes(table) and not may_hold(table[0], _BYTE_ORDER_MARK.encode()):
                return table
        except (pa.ArrowInvalid, UnicodeError, OSError):
            pass  # The strict parser reads the file, or says where it is at fault.
    return _gathered(origin.path, _strict_batches(origin, schema, check), schema)


def _fast_batches(origin: Origin, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    # No `invalid_row_handler`: if Arrow's thread lets go of one as Python exits, it aborts.
    compression = "gzip" if origin.path.suffix.lower() == ".gz" else None
    with pa.input_stream(origin.path, compression) as stream:
        yield from pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(
                column_names=schema.names,
                skip_rows=origin.skipped_lines,
                encoding=origin.codec,
                block_size=1 << 22,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(delimiter=origin.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=schema),
        )


def may_hold(column: pa.ChunkedArray, *marks: bytes) -> bool:
    """A quick search of a text column's bytes, which spares most columns a regular expression."""
    texts = (bytes(chunk.buffers()[2] or b"") for chunk in column.chunks)
    return any(mark in text for text in texts for mark in marks)


def _has_odd_quotes(table: pa.Table) -> bool:
    suspects = (column for column in table.columns if may_hold(column, b'"', b"\n", b"\r"))
    return any(pc.any(pc.match_substring_regex(c, '^ +"|[\r\n]')).as_py() for c in suspects)


def _strict_batches(
    origin: Origin, schema: pa.Schema, check: QuoteCheck
) -> Iterator[pa.RecordBatch]:
    rows, width, warned = origin.rows(strict=True), len(schema), False
    while block := list(islice(rows, 1 + 2**18 // width)):
        for line, last, cells in block:
            if len(cells) != width:
                spanned = f". A quotation mark joins it with the lines up to {last}" * (last > line)
                raise DataError(
                    f"{origin.path}, line {line}: {len(cells)} fields where {width} were "
                    f"expected{spanned}"
                )
            if last > line and (doubt := check.refuse_swallowed(line, last, cells)) and not warned:
                log.warning("%s It was read as one cell, as is any later one like it", doubt)
                warned = True
        stripped = (map(str.strip, cells) for *_, cells in block)
        yield pa.record_batch(list(zip(*stripped, strict=True)), schema=schema)


def _gathered(path: Path, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """Join batches of text, and stop as soon as they pass the limit on a table's size."""
    kept, cells, size = [], 0, 0
    for batch in batches:
        cells, size = cells + len(batch) * len(schema), size + batch.nbytes
        check_size(path, cells, size - 4 * cells)  # Arrow keeps a 4-byte offset for each cell.
        kept.append(batch)
    return pa.Table.from_batches(kept, schema)


def _worksheet(path: Path, form: TableFormat) -> list[list[str]]:
    """The first sheet of a workbook."""
    from python_calamine import CalamineError, CalamineWorkbook

    def text(value: object) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", form.decimal or ".")
        return str(value)

    try:
        workbook = CalamineWorkbook.from_path(str(path))
        first = workbook.get_sheet_by_index(0, load_merged_cells=False)
        rows = first.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(f"{path} cannot be read as a workbook: {error}") from None
    if len(workbook.sheet_names) > 1:
        log.warning("%s: only the first sheet, %r, is read", path, workbook.sheet_names[0])
    return [list(map(text, row)) for row in rows]


def read_typed(
    path: Path, form: TableFormat, table: pa.Table | None = None
) -> tuple[list[str], pa.Table]:
    """A Parquet or Feather file, or else `table`, which messages then call `path`."""
    from pyarrow.feather import read_table
    from pyarrow.parquet import ParquetFile

    try:
        if table is None and suffix(path) in FEATHER:
            table = read_table(path)
        elif table is None:
            with ParquetFile(path) as file:
                check_size(path, file.metadata.num_rows * file.metadata.num_columns, 0)
                table = file.read()
        names = [name.strip() for name in table.column_names]
        naming = {column_key(getattr(form, role, None) or "") for role in NAMING_ROLES} - {""}
        for name, column in zip(names, table.columns, strict=True):
            if column_key(name) in naming and pa.types.is_floating(column.type):
                ids = np.asarray(column)
                check_floats(ids, float(np.finfo(ids.dtype).eps), f"{path}: the ids in {name!r}")
        schema = pa.schema({str(k): pa.string() for k in range(len(names))})
        batches = (
            pa.record_batch([as_text(column, form) for column in batch.columns], schema=schema)
            for batch in table.to_batches(2**16)
        )
        return names, _gathered(path, batches, schema)
    except pa.ArrowException as error:
        raise DataError(f"{path} cannot be read as a {suffix(path)} file: {error}") from None


def as_text(column: pa.Array, form: TableFormat) -> pa.Array:
    """Each value's text, which owes nothing to the precision or time zone of the column's type.

    A data frame takes those from its finest value, or from its first.
    """
    if pa.types.is_dictionary(column.type):
        column = as_text(column.dictionary, form).take(column.indices)
    if pa.types.is_nested(column.type):
        return pc.if_else(column.is_null(), "", UNREADABLE)  # It can be dropped, but is no feature.
    if pa.types.is_duration(column.type):
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[column.type.unit]
        ticks = column.cast(pa.int64()).to_pylist()
        column = pa.array([None if n is None else n / per_second for n in ticks], pa.float64())
    if pa.types.is_timestamp(column.type) and column.type.tz:
        column = column.cast(pa.timestamp(column.type.unit, "UTC"))
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:  # Bytes that are not UTF-8, or a type that Arrow cannot print.
        values = column.to_pylist()
        values = [v.decode(errors="backslashreplace") if type(v) is bytes else v for v in values]
        text = pa.array(["" if value is None else str(value) for value in values], pa.string())
    if pa.types.is_float64(column.type):
        # Arrow prints large whole numbers with an exponent, and they may be ids.
        size = pc.abs(column)
        whole = pc.and_(pc.equal(column, pc.floor(column)), pc.less(size, 2.0**53))
        if pc.any(large := pc.and_(whole, pc.greater(size, 1e9))).as_py():
            digits = column.cast(pa.int64(), safe=False).cast(pa.string())
            text = pc.if_else(large, digits, text)
    if pa.types.is_decimal(column.type) and pc.any(pc.match_substring(text, "E")).as_py():
        plain = [None if value is None else f"{value:f}" for value in column.to_pylist()]
        text = pa.array(plain, pa.string())
    if pa.types.is_decimal(column.type) or pa.types.is_temporal(column.type):
        text = pc.replace_substring_regex(text, r"(?:(\.\d*[1-9])0*|\.0+)(Z?)$", r"\1\2")
        text = pc.replace_substring_regex(text, " 00:00:00$", "")
    numeric = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
    if numeric and form.decimal == ",":
        text = pc.replace_substring(text, ".", ",")
    return pc.fill_null(text, "")
