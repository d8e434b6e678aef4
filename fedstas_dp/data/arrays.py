"""A user's arrays in an .npz file."""

import math
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedstas_dp.config.data import DataConfig, Unit
from fedstas_dp.data.dataset import Arrays, Dataset
from fedstas_dp.data.identity import (
    Ids,
    Split,
    by_ids,
    hashes,
    mix,
    numbered,
    split_note,
)
from fedstas_dp.data.overlap import CONTENT, INPUTS, Marks, mark_row_ids
from fedstas_dp.data.spelling import ROUNDED_CODE, as_bit, id_text, missing_ids
from fedstas_dp.errors import DataError

_AS_GIVEN = (
    "The arrays are taken as given, and their row shape and types are public. The guarantee does "
    "not cover preparation that looked at other records, such as padding to the longest, one-hot "
    "columns for the values seen, scaling by the mean, mixing records, or splitting by position."
)


def array_encoding(shape: Sequence[int], labels: Sequence[str], divisor: int) -> dict[str, Any]:
    """How to feed the model and read its outputs, for data that is not a table."""
    return {
        "version": 1,
        "kind": "array",
        "input_shape": list(shape),
        "divide_by": divisor,
        "labels": list(labels),
    }


def array_identities(inputs: np.ndarray, targets: np.ndarray, unit: Unit = "record") -> np.ndarray:
    """Identities from the inputs alone, so that other labels leave the same rows public."""
    contents = row_hashes(inputs)
    return numbered(contents, None if unit == "client" else mix(contents, row_hashes(targets)))


def row_hashes(array: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return hashes(rows.reshape(len(rows), math.prod(rows.shape[1:])))


def read_archive(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise DataError(f"{path} is not an .npz file, as numpy.savez writes")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {name.lower(): archive[name] for name in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{path} is damaged or holds pickled objects, which are never loaded: {error}"
        ) from None


def read_splits(
    found: dict[str, np.ndarray], path: Path, extra: Collection[str] = ()
) -> tuple[Arrays, Arrays | None]:
    """`x_train` and `y_train` (or `x` and `y`), and `x_test` and `y_test` if they are there."""
    suffix = "_train" if "x_train" in found else ""
    parts = [suffix, *(["_test"] if found.keys() & {"x_test", "y_test"} else [])]
    if found.keys() - extra != {axis + part for part in parts for axis in "xy"}:
        raise DataError(
            f"{path} must hold x_train and y_train, and may hold x_test and y_test. "
            f"It holds {', '.join(found) or 'nothing'}"
        )
    splits = [(np.asarray(found[f"x{part}"]), np.asarray(found[f"y{part}"])) for part in parts]
    if len(splits) > 1 and all(array.shape[:1] == (0,) for array in splits[0]):
        splits[0] = splits[1][0][:0], splits[1][1][:0]  # Empty lists have no type or row shape.
    for part, (x, y) in zip(parts, splits, strict=True):
        filled = x.size if part == "_test" else math.prod(x.shape[1:])
        if x.dtype.kind not in "biuf" or x.ndim < 2 or not filled or y.shape[:1] != x.shape[:1]:
            raise DataError(
                f"{path}: x{part} must hold a row of numbers for each entry of y{part}, but is "
                f"{x.dtype} of shape {x.shape} against {y.shape}"
            )
    if len({(x.shape[1:], x.dtype == np.uint8, y.shape[1:]) for x, y in splits}) > 1:
        raise DataError(f"{path}: the training and test arrays differ in type or in row shape")
    return splits[0], splits[1] if len(splits) > 1 else None


def from_arrays(
    found: dict[str, np.ndarray], config: DataConfig, path: Path, unit: Unit, split: Split
) -> Dataset:
    """The arrays of an .npz file, or of any other that is read into the same names."""
    id_arrays = [name.lower() for name in (config.person_column, config.id_column) if name]
    (x, y), test = read_splits(found, path, [*id_arrays, *(f"{n}_test" for n in id_arrays)])
    x = as_inputs(x, config.token_ids, path)
    test = (as_inputs(test[0], config.token_ids, path), test[1]) if test else None
    person_ids, row_ids = (
        _ids(found, name, len(y), config, path) if name else None
        for name in (config.person_column, config.id_column)
    )
    if person_ids or row_ids:
        identities = by_ids(person_ids, row_ids, unit)
    else:
        identities = array_identities(x, y, unit)
    if config.public_fraction and test:
        raise DataError(f"data.public_fraction is not needed: {path} has test arrays")
    notes = [_AS_GIVEN, *(["The test arrays are taken as public."] if test else [])]
    keys = identities
    if config.public_fraction or config.validation_fraction:
        if row_ids:
            keys = mix(keys, row_ids.hashes())
        else:
            keys = mix(mix(keys, array_identities(x, y)), _label_hashes(y))
    chosen, rest = split(identities, config, "public_fraction", keys)

    protected: Marks = {}
    published: Marks = {}
    if unit == "person" and person_ids:
        protected["person"] = person_ids.named(rest)
    if row_ids:
        mark_row_ids(protected, row_ids, rest)
    for kind in protected:
        name = f"{config.person_column if kind == 'person' else config.id_column}_test"
        if test and (kind == "person" or name.lower() in found):
            published[kind] = _ids(found, name, len(test[1]), config, path).named()
    if config.public_fraction:
        test = x[chosen], y[chosen]
        use = "give the evaluation data and any undeclared label set"
        notes.append(split_note(config, "public_fraction", use))

    labels: tuple[str, ...] = ()
    if config.task == "classification":
        if not (config.labels or test):
            raise DataError(
                "the label set may not come from private rows: list it in data.labels, add "
                f"x_test and y_test to {path}, or set data.public_fraction"
            )
        labels = config.labels or tuple(_distinct(test[1], path)[0] if test else ())
        if len(labels) < 2 or len(set(labels)) < len(labels):
            raise DataError("data.labels must list two or more classes, each once")
    elif y.dtype.kind not in "biuf" or y.ndim > 2:
        raise DataError(f"{path}: a regression target must be a number or a row of numbers")

    def targets(y: np.ndarray) -> np.ndarray:
        return _classes(y, labels, path) if labels else _finite(y, path)

    def contents(hashed: np.ndarray, targets: np.ndarray) -> np.ndarray:
        names = hashes(ascii(as_bit(label)).encode() for label in labels)
        return mix(hashed, names[targets] if labels else row_hashes(targets))

    y_private, test = targets(y[rest]), (test[0], targets(test[1])) if test else None
    protected[INPUTS] = row_hashes(x)[rest]
    protected[CONTENT] = contents(protected[INPUTS], y_private)
    if test and not config.public_fraction:
        published[INPUTS] = row_hashes(test[0])
        published[CONTENT] = contents(published[INPUTS], test[1])
    return Dataset(
        inputs=lambda rows: x[rest[rows]],
        targets=y_private,
        identities=identities[rest],
        test=test,
        outputs=len(labels) or math.prod(y.shape[1:]),
        encoding=array_encoding(x.shape[1:], labels, 255 if x.dtype == np.uint8 else 1),
        unprotected=tuple(notes),
        row_keys=keys[rest],
        public_keys=keys[chosen],
        persons=np.unique(identities[rest], return_inverse=True)[1] if unit == "person" else None,
        protected=protected,
        published={f"{path}: the test set": published},
    )


def _label_hashes(y: np.ndarray) -> np.ndarray:
    """Hashes that owe nothing to the array's type, such as the length of its longest string."""
    if y.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            return row_hashes(y.astype(np.float32))
    return hashes(ascii(label).encode() for label in y.astype(str).tolist())


def _ids(found: dict[str, np.ndarray], name: str, rows: int, config: DataConfig, path: Path) -> Ids:
    given = found.get(name.lower())
    if given is None or given.shape != (rows,) or (rows and given.dtype.kind not in "iuSU"):
        raise DataError(
            f"{path}: {name!r} must be an array with an integer or a string for each row"
        )
    values, places = np.unique(given, return_inverse=True)
    texts = values if given.dtype.kind == "S" else values.astype(str)
    spellings = [id_text(text, config.exact_ids) for text in texts.tolist()]

    def refuse(mask: np.ndarray, reason: str) -> None:
        for row in np.flatnonzero(mask):
            raise DataError(f"{path}, {name}[{row}]: {spellings[places[row]][:60]!r} {reason}")

    rounded = np.array([bool(re.match(ROUNDED_CODE, text)) for text in spellings], bool)
    refuse(rounded[places], "is a code that has lost digits")
    return Ids(spellings, places, refuse, missing_ids(), config.exact_ids)


def as_inputs(x: np.ndarray, token_ids: bool, path: Path) -> np.ndarray:
    if token_ids:
        if x.dtype.kind not in "iu":
            raise DataError(f"data.token_ids needs whole numbers, but {path} holds {x.dtype}")
        return x.astype(np.int64)
    if x.dtype != np.uint8 or x.ndim not in (3, 4):
        return _finite(x, path)
    if x.ndim == 3:
        return x[:, None]
    channels_last = x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3, 4)
    return x.transpose(0, 3, 1, 2) if channels_last else x


def _finite(values: np.ndarray, path: Path) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise DataError(f"{path} holds a value that is NaN, infinite or too large for float32")
    return values


def _distinct(y: np.ndarray, path: Path) -> tuple[list[str], np.ndarray]:
    """The labels that occur, as text in their natural order, and each row's place among them."""
    if y.size != len(y):
        raise DataError(f"{path}: give one label for each row, not rows of shape {y.shape[1:]}")
    values, places = np.unique(y.ravel(), return_inverse=True)
    if y.dtype.kind == "f":
        if not np.isfinite(values).all() or (values % 1).any():
            raise DataError(f"{path}: labels are not whole numbers; is data.task 'regression'?")
        values = values.astype(np.int64)
    return values.astype(str).tolist(), places


def _classes(y: np.ndarray, labels: tuple[str, ...], path: Path) -> np.ndarray:
    values, places = _distinct(y, path)
    bits = {as_bit(label): k for k, label in enumerate(labels)}
    index = {value: bits[as_bit(value)] for value in values if as_bit(value) in bits}
    index |= {label: k for k, label in enumerate(labels)}
    if unknown := [value for value in values if value not in index]:
        raise DataError(
            f"{path}: the label {unknown[0]!r} is not in the public label set. "
            "List every class in data.labels"
        )
    return np.array([index[value] for value in values], np.int64)[places]
