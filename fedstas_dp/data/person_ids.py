"""Matches the person ids that come with a user's own tensors and Datasets."""

import re
import sys
from collections.abc import Sequence
from copy import deepcopy
from datetime import date
from decimal import Decimal
from operator import length_hint
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.data.identity import RESPELL, check_floats, hashes, plain_id, twins
from fedstas_dp.data.spelling import ROUNDED_CODE, id_text, missing_ids
from fedstas_dp.errors import DataError

_MISSING = missing_ids()


def numbered_persons(
    given: list[Any], sizes: list[int], owners: list[str], public_ids: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A number for each row's person, the same at every client, and each one's identity and key."""
    numbers: dict[Any, int] = {}
    found = []
    for ids, size, owner in zip(given, sizes, owners, strict=True):
        found += [numbers.setdefault(key, len(numbers)) for key in _keys(ids, owner, size)]
    public = set(_keys(public_ids, "the test set", len(public_ids)))
    if not public.isdisjoint(numbers):
        raise DataError(
            "some persons are both at a client and in the test set, which is public, so their "
            "guarantee would not hold. Split the data by person"
        )
    keys = [*numbers, *public]
    if len(kinds := set(map(type, keys))) > 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise DataError(f"person ids of the kinds {names} cannot be matched. Use one kind")
    for _, one, other in twins([key for key in keys if isinstance(key, str)], merged=False):
        raise DataError(f"the ids {one!r} and {other!r} may or may not be one person. {RESPELL}")
    first: dict[Any, Any] = {}
    for key in keys if tuple in kinds else ():
        if (twin := first.setdefault(_plain(key), key)) != key:
            raise DataError(f"the ids {twin!r} and {key!r} may or may not be one person. {RESPELL}")
    identities = hashes(ascii(key).encode() for key in numbers)
    return np.array(found, np.int64), identities, np.fromiter(numbers, object, len(numbers))


def check_unused(given: list[Any], owners: list[str]) -> None:
    """Refuse person ids where no unit is stated, since the default would not protect persons."""
    for ids, owner in zip(given, owners, strict=True):
        if length_hint(ids, 1):
            raise DataError(
                f"{owner} gives a third element beside its inputs and targets, which would be "
                "ignored. If it holds person ids, set unit = 'person' to protect each person's "
                "rows together. To protect single rows, leave it out or set unit = 'record'. "
                "Sample weights are not used"
            )


def is_of_person(item: Any, key: Any) -> bool:
    """Whether a Dataset's item has this person's id."""
    return isinstance(item, tuple | list) and len(item) == 3 and bool(_key(item[2]) == key)


def _plain(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    return plain_id(key) if isinstance(key, str) else key


def check_names(names: list[Any], given: list[Any]) -> None:
    """Refuse clients that are named by their persons' ids, since a report lists the names.

    Numbers can match by chance, so they count only if most clients hold just the person of their
    number, and if they do not merely count the clients.
    """
    held = {
        _name_key(name): set(_keys(ids, "a client", len(ids)))
        for name, ids in zip(names, given, strict=True)
    }
    numbers = sorted(int(name) for name in held if isinstance(name, str) and name.isdecimal())
    counting = numbers in (list(range(len(held))), list(range(1, len(held) + 1)))
    alone = sum(ids == {name} for name, ids in held.items())
    if any(name in ids and not str(name).isdecimal() for name, ids in held.items()) or (
        not counting and 2 * alone > sum(map(bool, held.values()))
    ):
        raise DataError(
            "the clients are named by their persons' ids, and a report makes the names public. "
            "Pass the clients as a list, or name them by their sites"
        )


def _name_key(name: Any) -> Any:
    try:
        return _key(name) if name else str(name)
    except TypeError:  # No person has such an id.
        return str(name)


def _keys(ids: Any, owner: str, size: int) -> list[Any]:
    try:
        keys = list(map(_key, ids if isinstance(ids, Sequence) else _plain_values(ids)))
    except TypeError as error:
        raise DataError(f"each person id of {owner} must be one value: {error}") from None
    if len(keys) != size:
        raise DataError(
            f"unit = 'person' needs (inputs, targets, person_ids) with one id for each row, "
            f"but {owner} has {len(keys)} ids for {size} rows"
        )
    return keys


def _plain_values(ids: Any) -> Any:
    """An array's values as Python's own, which no longer show how precise their type was."""
    if isinstance(ids, Tensor):
        if ids.is_floating_point():
            check_floats(ids.tolist(), torch.finfo(ids.dtype).eps, "the person ids")
        return ids.tolist()
    if (ids := np.asarray(ids)).dtype.kind == "f":
        check_floats(ids, float(np.finfo(ids.dtype).eps), "the person ids")
    return ids.tolist()


def _key(value: Any) -> Any:
    """One key for a person, whether a client writes 7, 7.0, "7", b"7" or tensor(7)."""
    if isinstance(value, Tensor | np.generic):  # A tensor hashes by its address.
        value = _plain_values(value)
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if value is None or value != value:
        raise TypeError("one is missing")
    if isinstance(value, float) and abs(value) >= 2**53:
        check_floats(value, sys.float_info.epsilon, "the person ids")
    if isinstance(value, float | Decimal) and float(value).is_integer() and value == int(value):
        value = int(value)
    if not isinstance(value, str | bytes | int | float | Decimal | UUID | PurePath | date):
        if deepcopy(value) not in {value}:
            raise TypeError(
                f"a {type(value).__name__} does not equal its own copy, so each row could count "
                "as another person. Use a number or text"
            )
        return value
    text = id_text(value if isinstance(value, bytes) else str(value))
    if text.casefold() in _MISSING:
        raise TypeError(f"one is missing ({text!r})")
    if "+" in text and re.match(ROUNDED_CODE, text):
        raise TypeError(f"{text!r} has lost digits")
    return text
