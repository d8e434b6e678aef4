"""The identities of a table's rows, which do not depend on how the table was saved.

A row's content is the sum of a hash for each named column, so the order of the columns does not
matter. Dropped columns and the label count like any other. A cell's hash depends on that cell
alone, and on no setting.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedstas_dp.config.data import DataConfig, TableFormat
from fedstas_dp.data import cells, log
from fedstas_dp.data.identity import Ids, hashes, mix, numbered
from fedstas_dp.data.raw_table import RawTable
from fedstas_dp.data.spelling import TRUTHS, canonical, id_text, missing_ids
from fedstas_dp.data.table_file import column_key

ROW_NUMBER_ADVICE = (
    "If each export numbers the rows anew, take the column out of the file: in "
    "data.drop_columns or as data.id_column, it would still let one removed row move all later "
    "ones. If each number stays with its row for good, name it as data.id_column"
)
_MISSING = pa.array(["", *map(str.lower, TableFormat().missing)])
_THOUSANDS = np.array([float(f"1e{power}") for power in range(-300, 301, 3)])


def row_contents(table: RawTable, keys: Iterable[str] | None = None) -> np.ndarray:
    """A hash of each row's cells, in all columns or in those with these keys."""
    contents = np.zeros(len(table), np.uint64)
    for key in table.names if keys is None else table.names.keys() & keys:
        values = _cell_hashes(table.text(key))
        contents += np.where(values, mix(values, key), 0)
    return contents


def by_content(
    table: RawTable, contents: np.ndarray, files: list[str], *, number_copies: bool = True
) -> np.ndarray:
    """Identities from content. `files` names the client of each file, where files are clients."""
    groups = np.zeros(len(table), np.int64)
    if files:
        groups = table.files()
        contents = mix(contents, hashes(name.encode(errors="replace") for name in files)[groups])
    if not number_copies:
        return numbered(contents, None)

    # Only rows with the very same text are numbered as copies. `1.5` and `1.50` hash alike but
    # may be different categories, and removing one of them must not renumber the other.
    _, places, counts = np.unique(contents, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[places] > 1)
    alike, groups = table.select(repeated), groups[repeated]
    for key in table.names:
        spellings = np.asarray(alike.text(key).dictionary_encode().indices)
        groups = np.asarray(pa.array(groups * len(alike) + spellings).dictionary_encode().indices)
        groups = groups.astype(np.int64)
    copies = -1 - np.arange(len(table))
    copies[repeated] = groups
    return numbered(contents, copies)


def warn_of_counters(table: RawTable, but: Iterable[str]) -> None:
    """Point out the columns, other than these, that count the first rows of each file.

    They stay in the identities, since one row can decide whether a column seems to count.
    """
    first = table.select(np.arange(min(len(table), 1000)))
    within = np.diff(first.files()) == 0
    for key in sorted(table.names.keys() - map(column_key, but)) if within.sum() >= 20 else ():
        numbers = cells.plain_numbers(first.text(key))
        if numbers is not None and (numbers[1:] == numbers[:-1] + 1)[within].all():
            log.warning(
                "Column %r counts the rows, and so helps to decide which are public, held out or "
                "dealt to a client. %s",
                *(table.names[key], ROW_NUMBER_ADVICE),
            )


def ids_in(table: RawTable, name: str | None) -> Ids | None:
    """A column of ids, if the table has it."""
    config = table.form
    assert isinstance(config, DataConfig)
    if not name or (table.names and column_key(name) not in table.names):
        return None
    is_id = name in (config.person_column, config.id_column)  # A client may be called None.
    clients = {canonical(client).casefold() for client in config.client_names}
    absent = missing_ids(config.missing) if is_id else cells.markers(table) - clients
    exact = config.exact_ids and is_id
    spellings, places = cells.distinct(table, name, partial(id_text, exact=exact))
    return Ids(spellings, places, lambda rows, why: table.refuse(rows, name, why), absent, exact)


def named_in(table: RawTable, name: str | None) -> np.ndarray:
    """The marks of the ids in a column, if the table has it. An empty cell names nobody."""
    return ids.named() if (ids := ids_in(table, name)) else np.zeros(0, np.uint64)


def _cell_hashes(text: pa.Array) -> np.ndarray:
    """A hash of each cell's value, or 0 where it is missing."""
    text = pc.replace_substring(pc.utf8_lower(text), ",", ".")
    missing = pc.is_in(text, _MISSING)
    values = cells.plain_numbers(pc.if_else(missing, "0", text))
    if values is not None and np.isfinite(values).all():
        found = _number_hashes(values)
    else:
        coded = text.dictionary_encode()
        found = _mixed_hashes(coded.dictionary)[np.asarray(coded.indices)]
    return np.where(np.asarray(missing, bool), 0, found)


def _mixed_hashes(text: pa.Array) -> np.ndarray:
    signed = pc.replace_substring(text, "\u2212", "-")
    for word, bit in TRUTHS.items():
        signed = pc.if_else(pc.equal(signed, word), bit, signed)
    ungrouped = pc.replace_substring_regex(signed, rf"(?:\.|{cells.SPACE})(\d{{3}})\b", r"\1")
    number = pc.if_else(pc.match_substring_regex(signed, cells.NUMBER), signed, ungrouped)
    values = np.asarray(
        pc.if_else(pc.match_substring_regex(number, cells.NUMBER), number, "nan").cast(pa.float64())
    )
    found = hashes(pc.utf8_normalize(text, "NFC").cast(pa.binary()).to_pylist())
    dated = np.flatnonzero(np.asarray(pc.match_substring_regex(text, cells.DATE), bool))
    days = np.array(list(map(cells.day, pc.utf8_upper(text.take(dated)).to_pylist())), np.float64)
    found[dated[~np.isnan(days)]] = mix(days[~np.isnan(days)].view(np.uint64), "day")
    finite = np.isfinite(values)
    found[finite] = _number_hashes(values[finite])
    return found


def _number_hashes(values: np.ndarray) -> np.ndarray:
    """Hash a float32, less any power of 1,000: `1.234`, `1,234` and `1234` are then alike."""
    fits = (np.abs(values) > 1e-30) & (np.abs(values) < 1e30)
    values = np.where(fits, (values * fits).astype(np.float32), values)
    powers = np.searchsorted(_THOUSANDS, np.abs(values), side="right") - 1
    digits = (values / _THOUSANDS[powers.clip(0)]).astype(np.float32) + np.float32(0)
    return digits.view(np.uint32).astype(np.uint64) + 1
