"""Each row's identity, and the seeded choices that follow from it.

Whether a row is public, held out or dealt to a simulated client depends only on the seed and the
row's identity, a 64-bit hash. The identity is that of its person or id if the data has such a
column. Otherwise it is that of its content and its number among exact copies of it. Exact copies
are interchangeable, so removing any one of m copies removes number m - 1 and moves no other row.
Where the unit is a simulated client, copies are not numbered, so that they share one client.

Several rows can share an identity, so a shared ledger knows a public row by its key. That is its
identity mixed with what tells such rows apart: the row's id or content, or an array's label.

Rows with the same identity go to the same place, so a collision of hashes costs no privacy. Shared
ledgers rely on these hashes, and a change to one would make protected rows public.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from fedstas_dp.config.data import DataConfig, Unit
from fedstas_dp.data import log
from fedstas_dp.data.spelling import as_binary
from fedstas_dp.errors import DataError

RESPELL = (
    "Spell each person's id one way, and different persons' ids differently. If a file's ids "
    "are already so, set data.exact_ids = true"
)
_CODE = re.compile(r"\d\d+e\d+")  # No program writes a number so.
_NUMBER = re.compile(r"([-+]?)(?=[.,]?\d)(\d*)(?:[.,](\d*))?(?:e([-+]\d{1,3}|\d\d?))?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u2019]\d{3})+")
_EXPORTED = re.compile(r"-?(0|[1-9]\d*)([.,]0*)?|-?\d([.,]\d+)?[eE]\+?\d\d?\d?")


class Split(Protocol):
    """The type of `split`. Readers take it as an argument, so that earlier runs can restrict it."""

    def __call__(
        self, identities: np.ndarray, config: DataConfig, key: str, row_keys: Any, /
    ) -> tuple[np.ndarray, np.ndarray]: ...


def hashes(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64)


def mix(values: np.ndarray, key: str | np.ndarray) -> np.ndarray:
    """Hash each 64-bit value with a key, by the output function of SplitMix64."""
    if isinstance(key, str):
        key = hashes([key.encode(errors="backslashreplace")])
    state = values + key.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(state ^ state >> 31)


def numbered(contents: np.ndarray, copies: np.ndarray | None) -> np.ndarray:
    """Identities from hashes of the rows' contents. `copies` is equal for exact copies alone.

    With None, every row has the number 0.
    """
    if copies is None:
        return mix(contents, np.zeros(len(contents), np.int64))
    order = np.argsort(copies, kind="stable")
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.arange(len(order)) - np.searchsorted(copies[order], copies[order])
    return mix(contents, numbers)


def uniform(identities: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A number in [0, 1) for each identity. Those for different purposes are unrelated."""
    return np.asarray((mix(identities, f"{purpose} {seed}") >> 11) * 2.0**-53)


def split(
    identities: np.ndarray, config: DataConfig, key: str, row_keys: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `public_fraction` or `validation_fraction` gives up, and the other rows.

    The rows given up are ordered by identity, since their places in the file depend on private
    rows. They follow `data.seed` alone: if they followed the run's seed, a few runs would leave no
    row protected.
    """
    fraction = getattr(config, key) or 0
    mask = uniform(identities, config.seed or 0, key) < fraction
    if fraction and not mask.any():
        raise DataError(f"data.{key} = {fraction} chose none of the {len(mask)} rows; raise it")
    chosen = np.flatnonzero(mask)
    return chosen[np.argsort(identities[chosen], kind="stable")], np.flatnonzero(~mask)


def split_among(allowed: np.ndarray) -> Split:
    """Like `split`, but a row stays private unless its key, once numbered, is in `allowed`."""

    def restricted(
        identities: np.ndarray, config: DataConfig, key: str, row_keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        chosen, rest = split(identities, config, key)
        keys = row_keys[chosen]
        known = np.isin(numbered(keys, keys), allowed)
        if np.isin(keys[~known], keys[known]).any():
            raise DataError(
                f"data.{key}: a row that is new since the shared ledger's first run has the id of "
                "a public row, or nearly the same cells, and would be published with it. Give it "
                "an id of its own, or leave it out"
            )
        if chosen.size and not known.any():
            raise DataError(
                f"data.{key}: none of the rows that the shared ledger has as public is in this "
                "data. A row is known by its id, or else by all its cells, so a new column hides "
                "them all. Use the data and its settings as they were. To allow such changes, "
                "name a lasting data.id_column from the first run on"
            )
        if not known.all():
            log.warning(
                "data.%s: %d of the %d rows that it chose are new or edited since the shared "
                "ledger's first run, and stay private",
                *(key, (~known).sum(), len(known)),
            )
        return chosen[known], np.sort(np.append(rest, chosen[~known]))

    return restricted


def split_note(config: DataConfig, key: str, use: str) -> str:
    """What the report says about the rows that `split` gives up."""
    what = "person" if config.person_column else "row"
    note = (
        f"data.{key}: each {what} was taken as public with probability {getattr(config, key):g}, "
        f"by the public seed. Those rows have no protection. They {use}, and are not trained on."
    )
    if not (config.person_column or config.id_column):
        note += (
            " Exact copies of a row are chosen one by one, so if a private row has a public copy, "
            "its content is known, and the number of public copies hints at how many there are."
        )
    return note


def plain_id(spelling: str, *, codes: bool = True) -> str:
    """What all spellings of an id have in common. That of a number is its exact value.

    With `codes`, `12e4` is not a number.
    """
    if not spelling.isascii():  # Such as full-width digits, and characters that are not shown.
        shown = (c for c in spelling if unicodedata.category(c) != "Cf")
        spelling = unicodedata.normalize("NFKC", "".join(shown)).strip()
    text = spelling.casefold()
    if text.isdigit() or (codes and _CODE.fullmatch(text)):
        return text.lstrip("0") or "0"
    if _GROUPED.fullmatch(text) and not re.fullmatch(r"\d+[.,]000", text):
        return re.sub(r"\D", "", text)
    if number := _NUMBER.fullmatch(text):
        sign, whole, decimals, exponent = number.groups("")
        digits, power = (whole + decimals).lstrip("0"), int(exponent or 0)
        if significant := digits.rstrip("0"):
            power += len(digits) - len(significant) - len(decimals)
            return sign.strip("+") + significant + (f"e{power}" if power < 0 else "0" * power)
        if not power:  # `0e12` and `0e34` are codes.
            return "0"
    return text.lstrip("0")


def whole_number(spelling: str) -> str | None:
    """The digits of a whole number as programs write one: 7, 7.0000 or 7e+00.

    Not so `007` and `12E4`, which may be codes, nor `7.000`, which may be seven thousand.
    """
    if spelling.isascii() and spelling.isdigit() and spelling[0] != "0":
        return spelling
    if not _EXPORTED.fullmatch(spelling) or _GROUPED.fullmatch(spelling):
        return None
    return None if "e" in (digits := plain_id(spelling)) else digits


def id_hashes(ids: Iterable[str], exact: bool = False) -> np.ndarray:
    keys = ids if exact else map(plain_id, ids)
    return hashes(key.encode(errors="backslashreplace") for key in keys)


def id_marks(ids: Iterable[str], exact: bool = False) -> np.ndarray:
    """Hashes for finding these ids elsewhere. All forms of a UUID share that of its bytes."""
    return id_hashes((form for each in ids for form in (each, *as_binary(each, exact))), exact)


def uuid_twins(ids: Collection[str]) -> Iterator[tuple[int, str, str]]:
    """Like `twins`, for one UUID as text and as bytes, or with and without hyphens."""
    lengths = set(map(len, ids))
    if len(lengths) < 2 or max(lengths) < 32:
        return
    first: dict[str, str] = {}
    for place, value in enumerate(ids):
        for form in as_binary(value) or [value]:
            if (twin := first.setdefault(form, value)).casefold() != value.casefold():
                yield place, twin, value


def twins(ids: Collection[str], *, merged: bool = True) -> Iterator[tuple[int, str, str]]:
    """Each id that may or may not respell another: its place, and the two spellings.

    `merged` says that the ids are matched by `id_hashes`. Where they are all whole numbers, two
    spellings of one value then leave no doubt. Among other ids, `1.1` and `1.10` may well differ.
    `12e4` is in doubt beside `120000` only where most ids are numbers.
    """
    if merged and all(map(whole_number, ids)):
        return
    yield from uuid_twins(ids)
    numbers = sum(bool(_NUMBER.fullmatch(value.casefold())) for value in ids)
    for codes in (True, False) if numbers >= len(ids) / 2 else (True,):
        first: dict[str, str] = {}
        for place, value in enumerate(ids):
            if (twin := first.setdefault(plain_id(value, codes=codes), value)) != value:
                yield place, twin, value
    for place, value in enumerate(ids):
        if value[-4:] in (".000", ",000") and _GROUPED.fullmatch(value):
            twin = first.get(re.sub(r"\D", "", value), value)
            if twin.isdigit():
                yield place, twin, value


def check_floats(ids: Any, epsilon: float, where: str) -> None:
    """Refuse ids in a floating type of this precision that cannot tell them from the next ones."""
    if (np.abs(np.asarray(ids, np.float64)) >= 2 / float(epsilon)).any():
        raise DataError(
            f"{where} are too large for their floating-point type, so different ids would merge: "
            "use integers"
        )


class Ids(NamedTuple):
    """A column of ids in any kind of file.

    Attributes:
        spellings: The `id_text` of its values.
        places: Each row's index among them.
        refuse: Raises for the first row of a mask, with a reason.
        absent: The values that name nobody, in lower case.
        exact: Whether `data.exact_ids` covers them.
    """

    spellings: list[str]
    places: np.ndarray
    refuse: Callable[[np.ndarray, str], None]
    absent: set[str]
    exact: bool

    def hashes(self) -> np.ndarray:
        return id_hashes(self.spellings, self.exact)[self.places]

    def present(self) -> np.ndarray:
        named = [value.casefold() not in self.absent for value in self.spellings]
        return np.array(named, bool)[self.places]

    def named(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The `id_marks` of these rows' ids, but for the missing ones."""
        places = self.places[rows][self.present()[rows]]
        return id_marks((self.spellings[k] for k in np.unique(places).tolist()), self.exact)


def by_ids(persons: Ids | None, rows: Ids | None, unit: Unit) -> np.ndarray:
    """Identities from a person column, or else an id column, which must keep each unit as one."""
    ids = persons or rows
    assert ids is not None
    ids.refuse(~ids.present(), "is missing, and every row needs an id")
    for k, twin, _ in twins(ids.spellings) if unit == "person" and not ids.exact else ():
        ids.refuse(ids.places == k, f"may or may not be the person {twin!r}. {RESPELL}")
    identities = ids.hashes()
    if rows and unit == "record":
        for k, twin, _ in () if rows.exact else uuid_twins(rows.spellings):
            rows.refuse(rows.places == k, f"is the UUID {twin!r} in another form. Use one form")
        again = rows.present()
        again[np.unique(rows.hashes() if persons else identities, return_index=True)[1]] = False
        rows.refuse(
            again,
            "is also the id of an earlier row, so one record would count twice. Keep one row for "
            "each id. If the column names who or what several rows are about, make it "
            "data.person_column, and set unit = 'person' to protect those rows together. If ids "
            "differ only in letter case or notation, set data.exact_ids = true",
        )
    return identities
