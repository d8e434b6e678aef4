"""How a category, a label or an id is spelt, whichever reader found it."""

import re
import unicodedata
from collections.abc import Iterable

from fedstas_dp.config.data import TableFormat

TRUTHS = {"false": "0", "true": "1"}
ROUNDED_CODE = r"^-?\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d)$"
_UUID = re.compile(r"(?:urn:uuid:|\{)?([\da-f]{8}(?:-?[\da-f]{4}){3}-?[\da-f]{12})\}?", re.I | re.A)


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def canonical(text: str) -> str:
    """One spelling for a category: `2`, `2.0` and `2,0` are the same code, but `02` is not."""
    text = tidy(text)
    whole = re.fullmatch(r"(-?\d+)[.,]0{1,2}", text)
    return whole[1] if whole else text


def as_bit(label: str) -> str:
    """`true` and `false` as 1 and 0."""
    return TRUTHS.get(label.lower(), label)


def id_text(value: str | bytes, exact: bool = False) -> str:
    """An id as it is compared. One that is declared exact loses only its padding."""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
    return text.strip() if exact else canonical(text)


def as_binary(spelling: str, exact: bool = False) -> set[str]:
    """The `id_text` that a UUID has when it is stored as 16 bytes. Other ids have none."""
    if not (found := _UUID.fullmatch(spelling)):
        return set()
    raw = bytes.fromhex(found[1].replace("-", ""))
    return {id_text(each, exact) for each in {raw, raw.rstrip(b"\0")}}  # NumPy drops final zeros.


def missing_ids(markers: Iterable[str] = TableFormat().missing) -> set[str]:
    """The ids that name nobody, in lower case. They include what Python prints for no value."""
    return {"", "none", "<na>", *(canonical(marker).casefold() for marker in markers)}
