"""Deciding a table's encoding. This module sees declarations and public rows, nothing else."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedstas_dp.config.data import Column, DataConfig, TableFormat
from fedstas_dp.data import cells, log
from fedstas_dp.data.encoding import (
    RANGE_LIMIT,
    UNSCALED,
    Categories,
    Date,
    Encoding,
    Feature,
    Hashed,
    Number,
    NumberOrDate,
)
from fedstas_dp.data.raw_table import RawTable
from fedstas_dp.data.spelling import canonical
from fedstas_dp.data.table_file import column_key
from fedstas_dp.data.table_identity import ROW_NUMBER_ADVICE
from fedstas_dp.data.text import Text
from fedstas_dp.errors import DataError

MAX_CATEGORIES = 1000
MAX_NUMERIC_CODES = 12
"""A column that mixes text with more distinct numbers than this is a number with a fault."""
DEVIATIONS = 5.0
TARGET_LIMIT = 1e6
_AS_IT_IS: dict[str, Any] = {"center": 0.0, "scale": 1.0, "limit": UNSCALED}
_AMOUNT = r"\W*\d[\d.,]*(\W*| \w{1,3})"  # $5, (5), 5%, 5 kg
_OTHER_DATE = r"\d\d?[-/.]\d\d?[-/.]\d{4}.*|\d{4}[/.]\d\d?[/.]\d\d?.*|\d\d?/\d\d?/\d\d"


def fit_encoding(config: DataConfig, columns: Sequence[str], public: RawTable | None) -> Encoding:
    """Features are ordered by name, so sites agree whatever the order of their columns."""
    features: list[Feature] = [_declared(name, column) for name, column in config.columns.items()]
    declared = set(map(column_key, config.columns))
    categorical = set(map(column_key, config.categorical_columns))
    named = (*columns, *config.numeric_columns, *config.categorical_columns)  # The last one spells.
    for key, name in {column_key(name): name for name in named}.items():
        if key in declared:
            continue
        if public is not None:
            features.append(_learned(public, name, key in categorical))
        elif key in categorical:
            features.append(Hashed(name=name, width=config.hash_width))
        else:
            features.append(NumberOrDate(name=name, flag_missing=True, **_AS_IT_IS))
    features.sort(key=lambda feature: cells.order_key(column_key(feature.name)))
    features += [Text(name=config.text_column)] if config.text_column else []
    if not features:
        raise DataError(
            "no column is left to serve as a feature. A federation's server reads no private "
            "file, so list the columns in data.numeric_columns and data.categorical_columns"
        )
    regression = config.task == "regression"
    labels = () if regression else _labels(config, public)
    lists = [labels, *(each.categories for each in features if isinstance(each, Categories))]
    plain = all(canonical(value) == value for values in lists for value in values)
    return Encoding(
        version=1 if plain and all(type(each) in (Number, Categories) for each in features) else 2,
        input_shape=(sum(feature.width for feature in features),),
        features=tuple(features),
        labels=labels,
        target=_target(config, public) if regression else None,
        label_column=config.label_column,
        label_threshold=config.label_threshold,
        format=TableFormat(**config.model_dump(include=set(TableFormat.model_fields))),
    )


def _ranged(name: str, bounds: tuple[float, float], limit: float, flag: bool) -> Number:
    low, high = (bound / 2 for bound in bounds)
    scale = (high - low) / RANGE_LIMIT
    return Number(name=name, center=low + high, scale=scale, limit=limit, flag_missing=flag)


def _as_date(days: Number) -> Date:
    return Date(**days.model_dump(exclude={"kind"}))


def _declared(name: str, column: Column) -> Number | Categories:
    if column.range:
        return _ranged(name, column.range, RANGE_LIMIT, flag=True)
    if column.dates:
        first, last = (cells.day(bound.isoformat()) for bound in column.dates)
        return _as_date(_ranged(name, (first, last + 1), RANGE_LIMIT, flag=True))
    categories = cells.listed(column.categories or (), f"columns.{name}", apart=True)
    return Categories(name=name, categories=categories, declared=True)


def _standardised(name: str, values: np.ndarray, limit: float) -> Number:
    """Mean and deviation with the outer 1% pulled in, so one wild value flattens no column."""
    present = np.sort(values[~np.isnan(values)])
    if not present.size:
        raise DataError(
            f"column {name!r} is missing in every public row. Declare it in data.columns, or "
            "add it to data.drop_columns"
        )
    tail = -(-present.size // 100) if present.size >= 10 else 0
    tamed = present.clip(present[tail], present[-1 - tail])
    basis = tamed if tamed[0] < tamed[-1] else present
    return Number(
        name=name,
        center=float(basis.mean()),
        scale=float(basis.std() if basis[0] < basis[-1] else abs(basis[0])) or 1.0,
        limit=limit,
        flag_missing=present.size < values.size,
    )


def _seen(public: RawTable, name: str) -> list[str]:
    absent = cells.markers(public)
    return list({value for value in cells.distinct(public, name)[0] if value.lower() not in absent})


def _categories(name: str, values: list[str], key: str) -> tuple[str, ...]:
    ordered = cells.in_order(values)
    spellings: dict[str, str] = {}
    for value in ordered:
        if (twin := spellings.setdefault(value.casefold(), value)) != value:
            raise DataError(
                f"column {name!r} has both {twin!r} and {value!r}. List its values in data.{key}: "
                "one spelling to merge the two, or both to keep them apart"
            )
    return tuple(ordered)


def _learned(public: RawTable, name: str, categorical: bool) -> Number | Categories:
    if not categorical and cells.all_dates(public, name):
        return _as_date(_standardised(name, cells.dates(public, name), DEVIATIONS))
    first = min(filter(None, public.cells(name)[:100].to_pylist()), default="")
    if not categorical and re.fullmatch(_OTHER_DATE, first):
        raise DataError(
            f"column {name!r} holds dates such as {first!r}, but only ISO dates (2024-03-31) "
            "are read. Write them so, or add the column to data.drop_columns or "
            "data.categorical_columns"
        )
    if not categorical and cells.all_numeric(public, name):
        numbers = cells.numbers(public, name)
        in_file_order = numbers[np.argsort(public.rows)]
        if len(numbers) >= 20 and (np.diff(in_file_order) > 0).all() and not (numbers % 1).any():
            log.warning(
                "Column %r looks like a row number, and is used as a feature. %s",
                *(name, ROW_NUMBER_ADVICE),
            )
        return _standardised(name, numbers, DEVIATIONS)
    values = _seen(public, name)
    numeric = sum(map(cells.looks_numeric, values))
    if not values or (not categorical and numeric > min(MAX_NUMERIC_CODES, len(values) - 1)):
        return _standardised(name, cells.numbers(public, name), DEVIATIONS)

    if len(values) > MAX_CATEGORIES:
        raise DataError(
            f"column {name!r} has over {MAX_CATEGORIES:,} distinct values. Add it to "
            "data.drop_columns, or declare its categories in data.columns"
        )
    if not categorical:
        # Amounts with units, dates and identifiers would each become a category of their own.
        amounts = sorted(v for v in values if re.fullmatch(_AMOUNT, v) and not v.isdigit())
        with_digits = sum(any(map(str.isdigit, value)) for value in values)
        many = len(values) > max(30, len(public) // 2) or with_digits > 2 * MAX_NUMERIC_CODES
        if many or len(amounts) > 3:
            odd = [value for value in amounts if not cells.looks_numeric(value)]
            example = min(odd or (value for value in values if not cells.looks_numeric(value)))
            row = int((cells.codes(public, name, [example]) == 0).argmax())
            raise DataError(
                f"{public.place(row, name)} is not a plain number, and the column's "
                f"{len(values)} distinct values do not look like categories. Write them as "
                "numbers or ISO dates, or add the column to data.drop_columns or "
                "data.categorical_columns"
            )
    categories = _categories(name, values, f"columns.{name}.categories")
    if not categorical and any(any(map(str.isdigit, value)) for value in values):
        log.warning("Column %r was read as categories: %s", name, ", ".join(categories)[:200])
    return Categories(name=name, categories=categories)


def _labels(config: DataConfig, public: RawTable | None) -> tuple[str, ...]:
    name = config.label_column or ""
    if config.label_threshold is not None:
        return f"at most {config.label_threshold:g}", f"above {config.label_threshold:g}"
    if config.labels:
        return cells.listed(config.labels, "labels", apart=True)
    if public is None:
        raise DataError("the label set may not come from private rows: list it in data.labels")
    values = _seen(public, name)
    if len(values) < 2:
        raise DataError("the public rows hold fewer than two classes: list them in data.labels")
    fractional = all(map(cells.looks_numeric, values)) and not all(
        value.lstrip("-").isdigit() for value in values
    )
    if len(values) > (20 if fractional else min(MAX_CATEGORIES, max(30, len(public) // 2))):
        raise DataError(
            f"column {name!r} has {len(values)} distinct values, too many to be classes. Set "
            "data.task = 'regression', data.label_threshold or data.labels"
        )
    labels = _categories(name, values, "labels")
    if len(labels) > 2 and all(map(cells.looks_numeric, labels)):
        log.warning(
            "Label %r was read as %d classes: %s. If it is a quantity, set data.label_threshold "
            "or data.task = 'regression'",
            name,
            len(labels),
            ", ".join(labels)[:200],
        )
    return labels


def _target(config: DataConfig, public: RawTable | None) -> Number:
    name = config.label_column or ""
    if config.label_range:
        return _ranged(name, config.label_range, TARGET_LIMIT, flag=False)
    if public is None and config.scheme == "shards":
        raise DataError("shards of a regression label need its scale: set data.label_range")
    if public is None:
        return Number(name=name, **_AS_IT_IS)
    return _standardised(name, cells.numbers(public, name), TARGET_LIMIT)
