"""What a cell's text means: a number, a date, a category, or a missing value.

The value of a cell depends on that cell and the configuration alone. Other rows can cause a
refusal, never a different value.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedstas_dp.data.raw_table import RawTable
from fedstas_dp.data.spelling import ROUNDED_CODE, as_bit, canonical, tidy
from fedstas_dp.errors import DataError

MISSING, UNKNOWN = -1, -2
LARGEST = 1e100
SPACE = "[ '\u00a0\u202f\u2019]"
NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
DATE = r"^\d{4}-\d\d-\d\d"
_NUMBER_LIKE = "[-+\u2212]?" + rf"[.,]?\d([\d.,]|{SPACE})*([eE][-+]?\d+)?"


def listed(values: Sequence[str], key: str, *, apart: bool = False) -> tuple[str, ...]:
    """The categories that `data.<key>` declares. With `apart`, it may list `2.0` and `2.00`."""
    spellings = tuple(map(canonical, values))
    if apart:
        counts = Counter(spellings)
        spellings = tuple(tidy(v) if counts[canonical(v)] > 1 else canonical(v) for v in values)
    if repeated := [value for value, count in Counter(spellings).items() if count > 1]:
        raise DataError(f"data.{key} lists {repeated[0]!r} twice")
    return spellings


def looks_numeric(text: str) -> bool:
    return re.fullmatch(_NUMBER_LIKE, text) is not None


def order_key(value: str) -> tuple[bool, float, str, str]:
    number = re.fullmatch(NUMBER, value) is not None
    return not number, float(value) if number else 0.0, value.casefold(), value


def in_order(values: Iterable[str]) -> list[str]:
    """Numbers by size, then text. The order owes nothing to the order of the rows."""
    return sorted(set(values), key=order_key)


def distinct(
    table: RawTable, name: str, spell: Callable[[str], str] = canonical
) -> tuple[list[str], np.ndarray]:
    """The spellings in a column, and each row's index among them."""
    coded = table.cells(name).dictionary_encode()
    places = np.asarray(coded.indices)
    # One missing value makes a data frame store all of a column's long codes as floats.
    rounded = _mask(pc.match_substring_regex(coded.dictionary, ROUNDED_CODE))
    table.refuse(rounded[places], name, "is a code that has lost digits. Save the column as text")
    return list(map(spell, coded.dictionary.to_pylist())), places


def markers(table: RawTable) -> set[str]:
    return {"", *(canonical(marker).lower() for marker in table.form.missing)}


def codes(table: RawTable, name: str, categories: Sequence[str]) -> np.ndarray:
    """Each row's index into `categories`, or MISSING or UNKNOWN."""
    apart = {canonical(each) for each in categories if canonical(each) != each}
    values, places = distinct(
        table, name, lambda text: tidy(text) if canonical(text) in apart else canonical(text)
    )
    return match(values, categories, markers(table))[places]


def label_codes(table: RawTable, name: str, labels: Sequence[str]) -> np.ndarray:
    """Like `codes`, but `true` and `false` may stand for the labels 1 and 0, or the reverse."""
    found = codes(table, name, labels)
    if (unknown := np.flatnonzero(found == UNKNOWN)).size:
        values, places = distinct(table.select(unknown), name)
        found[unknown] = match(list(map(as_bit, values)), list(map(as_bit, labels)))[places]
    return found


def match(values: list[str], categories: Sequence[str], absent: Iterable[str] = ()) -> np.ndarray:
    """Each value's index into `categories`, or MISSING if it is in `absent`, or UNKNOWN.

    Letter case matters only between categories that differ in nothing else.
    """
    exact = {category: k for k, category in enumerate(categories)}
    folded: dict[str, int] = {}
    for category, k in exact.items():
        folded[category.casefold()] = UNKNOWN if category.casefold() in folded else k
    folded = dict.fromkeys(absent, MISSING) | folded
    found = [exact.get(value, folded.get(value.casefold(), UNKNOWN)) for value in values]
    return np.array(found, np.int64)


def day(text: str) -> float:
    """Days since 1970 for an ISO 8601 date or time, which is in UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400


def dates(table: RawTable, name: str) -> np.ndarray:
    """A column of dates as days since 1970, with NaN where a value is missing."""
    cells, missing = _present(table, name)
    coded = cells.dictionary_encode()
    days = np.array(list(map(day, coded.dictionary.to_pylist())))[np.asarray(coded.indices)]
    table.refuse(np.isnan(days) & ~missing, name, "is not an ISO 8601 date, such as 2024-03-31")
    return days


def all_dates(table: RawTable, name: str) -> bool:
    """Whether there are values, and every one starts like an ISO 8601 date."""
    cells, missing = _present(table, name)
    return not missing.all() and bool(
        (_mask(pc.match_substring_regex(cells, DATE)) | missing).all()
    )


def numbers(table: RawTable, name: str) -> np.ndarray:
    """A column as float64, with NaN where a value is missing."""
    cells, missing = _present(table, name)
    points = table.form.decimal == "." or not (table.form.decimal or table.decimal_commas)
    values = plain_numbers(cells) if points else None
    if values is None:
        values = _any_notation(table, name, cells)
    table.refuse(
        ~(np.abs(values) <= LARGEST),
        name,
        "is not a finite number. If it marks a missing value, add it to data.missing; if a "
        "feature holds categories, add the column to data.categorical_columns",
    )
    numeric_markers = [float(marker) for marker in markers(table) if re.fullmatch(NUMBER, marker)]
    return np.where(missing | np.isin(values, numeric_markers), np.nan, values)


def all_numeric(table: RawTable, name: str) -> bool:
    """Whether every value that is present looks like a number, in any notation."""
    cells, _ = _present(table, name)
    return bool(_mask(pc.match_substring_regex(cells, f"^{_NUMBER_LIKE}$")).all())


def _present(table: RawTable, name: str) -> tuple[pa.Array, np.ndarray]:
    """A column with 0 in place of each missing value, and the mask of those."""
    cells = table.cells(name)
    missing = _mask(pc.is_in(pc.utf8_lower(cells), pa.array(sorted(markers(table)))))
    return pc.if_else(missing, "0", cells) if missing.any() else cells, missing


def _mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags, bool)


def plain_numbers(cells: pa.Array) -> np.ndarray | None:
    """The quick reading of cells that are all numbers with a decimal point, or else None."""
    try:
        cells[:100].cast(pa.float64())  # A cast that fails is slow, so try a few cells first.
        return np.asarray(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _any_notation(table: RawTable, name: str, cells: pa.Array) -> np.ndarray:
    """Decimal commas, digit groups, and true and false. What is not a number becomes NaN."""
    decimal = table.form.decimal
    cells = pc.replace_substring(cells, "\u2212", "-")
    truth = pc.index_in(pc.utf8_lower(cells), pa.array(["false", "true"]))
    cells = pc.coalesce(truth.cast(cells.type), cells)
    group = {None: SPACE, ".": f"(,|{SPACE})", ",": rf"(\.|{SPACE})"}[decimal]
    grouped = pc.match_substring_regex(
        cells, rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([{decimal or '.,'}]\d*)?$"
    )
    if _mask(grouped).any():
        cells = pc.if_else(grouped, pc.replace_substring_regex(cells, group, ""), cells)
    has = {mark: _mask(pc.match_substring(cells, mark)) for mark in ".,"}
    pointed = pc.replace_substring(cells, ",", ".")
    valid = _mask(pc.match_substring_regex(pointed, NUMBER))

    if decimal is not None:
        other = has["," if decimal == "." else "."]
        table.refuse(other, name, f"is not a number with data.decimal = {decimal!r}")
    else:
        ask = "may hold a thousands separator. Set data.decimal to '.' or ',', the decimal mark"
        table.refuse(
            _mask(pc.match_substring_regex(pointed, r"^[-+]?\d{1,3}(\.\d{3})+\.\d+$")), name, ask
        )
        either = _mask(pc.match_substring_regex(pointed, r"^[-+]?[1-9]\d{0,2}\.\d{3}$"))
        for mark, other_mark in (".,", ",."):
            usual = mark == "." and not table.decimal_commas
            shown = (has[mark] & valid & ~either).any()
            if (has[other_mark] & valid).any() or not (usual or shown):
                table.refuse(has[mark] & either, name, ask)
    return np.asarray(pc.if_else(valid, pointed, "nan").cast(pa.float64()))
