"""The `[data]` section. Importing it loads no numerical library."""

import codecs
import csv
import os
import re
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fedstas_dp.config.base import Settings
from fedstas_dp.config.table_paths import is_client_folder

Task = Literal["classification", "regression"]
Unit = Literal["record", "person", "client"]

POOLED = "(other)"
"""The client that holds the rows of every client that is not on the list."""
MAX_CLIENTS = 1_000_000
BENCHMARK_RECORDS = {
    "digits": 1437,
    "mnist": 60_000,
    "fashion-mnist": 60_000,
    "cifar10": 50_000,
    "cifar100": 50_000,
}


def _text(value: object) -> object:
    """TOML reads `14` and `true` as a number and a flag; here they are names."""
    return str(value) if isinstance(value, int | float) else value


def _listed(value: object) -> object:
    if isinstance(value, str):
        if value.startswith("[") and value.endswith("]"):
            value = value[1:-1]  # A shell takes the quotes out of ["a","b"].
        return [part.strip() for part in value.split(",")] if value else []
    return [value] if isinstance(value, int | float) else value


def is_names_file(value: object) -> bool:
    """Whether a value of `data.client_names` is a file, and not a list typed as `a,b` or `[a]`."""
    if isinstance(value, str):
        return bool(value) and not value.startswith("[") and ("," not in value or "/" in value)
    return isinstance(value, os.PathLike)


def names_in_file(value: Any) -> object:
    """Read a file of names at once, so that a configuration never holds its path."""
    if not is_names_file(value):
        return value
    try:
        with Path(value).expanduser().open(encoding="utf-8-sig", newline="") as file:
            rows = list(islice(csv.reader(file), MAX_CLIENTS + 1))
    except (OSError, UnicodeError, csv.Error) as error:
        raise ValueError(
            f"data.client_names must be a list, or a UTF-8 file with one name on each line: {error}"
        ) from None
    names = [",".join(row).strip() for row in rows]
    fields = [len(re.findall("[,;|\t]", name)) + 1 for name in names if name]
    if 2 * sum(count > 2 for count in fields) > len(fields):
        raise ValueError(
            f"data.client_names: {value} looks like a table, whose rows a report would publish as "
            "names. Give one name on each line, or a list"
        )
    if not any(names):
        raise ValueError(f"data.client_names: {value} holds no names")
    return list(filter(None, names))


def _increasing(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    if bounds[0] >= bounds[1]:
        raise ValueError("a range is [low, high] with low below high")
    return bounds


Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_listed)]
Range = Annotated[tuple[float, float], BeforeValidator(_listed), AfterValidator(_increasing)]
Dates = Annotated[tuple[date, date], BeforeValidator(_listed), AfterValidator(_increasing)]
Fraction = Annotated[float, Field(gt=0, lt=1)]


class Column(Settings):
    """A declared feature: the range of a number, the first and last date, or the categories."""

    range: Range | None = None
    dates: Dates | None = None
    categories: Annotated[Names, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.range, self.dates, self.categories).count(None) != 2:
            raise ValueError("each entry of data.columns takes one of range, dates and categories")
        return self


class TableFormat(Settings):
    """How a table file is written. A saved encoding remembers it."""

    header: bool = True
    column_names: Names = ()
    missing: Names = ("NA", "N/A", "#N/A", "NaN", "null", "?")
    delimiter: Literal[",", ";", "\t", "|", ":", " "] | None = None
    decimal: Literal[".", ","] | None = None
    skip_rows: int = Field(default=0, ge=0, le=1_000_000)
    text_encoding: str = "utf-8"

    @field_validator("text_encoding")
    @classmethod
    def _known_codec(cls, name: str) -> str:
        try:
            b"\n\n\n\n".decode(name, errors="ignore")
        except LookupError:
            raise ValueError(f"data.text_encoding = {name!r} is not a text encoding") from None
        return codecs.lookup(name).name


# The keys that only some sources read. Setting one for another source is an error.
_READ_BY = {
    **dict.fromkeys(
        (
            *("label_column", "drop_columns", "client_column", "public_path", "columns"),
            *("categorical_columns", "label_range", "label_threshold", "client_names"),
            *("numeric_columns", "hash_width"),
            *TableFormat.model_fields,
        ),
        ("table",),
    ),
    "text_column": ("table",),
    "person_column": ("table", "npz"),
    "id_column": ("table", "npz"),
    "exact_ids": ("table", "npz"),
    "labels": ("table", "npz", "images"),
    "task": ("table", "npz"),
    "public_fraction": ("table", "npz", "images"),
    "test_path": ("table", "images"),
    "image_size": ("images",),
    "token_ids": ("npz",),
}
_PARTITION_KEYS = ("clients", "partition", "dirichlet_alpha", "size_skew")


class DataConfig(TableFormat):
    """Where the records come from, and which client holds each. See docs/data.md."""

    name: Literal[
        "digits", "mnist", "fashion-mnist", "cifar10", "cifar100", "images", "npz", "table"
    ] = "digits"
    path: Path | None = None
    seed: int | None = Field(default=None, ge=0)

    clients: int | None = Field(default=None, ge=1, le=MAX_CLIENTS)
    partition: Literal["iid", "dirichlet", "shards"] | None = None
    dirichlet_alpha: float | None = Field(default=None, gt=0, le=1e12)
    shards_per_client: int = Field(default=2, ge=1, le=100)
    size_skew: float = Field(default=0.0, ge=0, le=100)

    validation_fraction: Fraction | None = None
    public_fraction: Fraction | None = None
    public_path: Path | None = None
    test_path: Path | None = None

    task: Task = "classification"
    label_column: Name | None = None
    labels: Names = ()
    label_threshold: float | None = None
    label_range: Range | None = None

    client_column: Name | None = None
    client_names: Annotated[
        Names, BeforeValidator(names_in_file), Field(max_length=MAX_CLIENTS)
    ] = ()
    person_column: Name | None = None
    id_column: Name | None = None
    exact_ids: bool = False
    text_column: Name | None = None
    drop_columns: Names = ()
    categorical_columns: Names = ()
    numeric_columns: Names = ()
    hash_width: int = Field(default=32, ge=2, le=4096)
    columns: dict[str, Column] = Field(default_factory=dict)

    image_size: int | None = Field(default=None, ge=1, le=1024)
    token_ids: bool = False

    @property
    def scheme(self) -> str:
        """The partition, with its default filled in."""
        return self.partition or ("iid" if self.dirichlet_alpha is None else "dirichlet")

    @property
    def simulated_clients(self) -> int:
        """How many clients to deal the records to when the data brings none of its own."""
        return self.clients or (10 if self.name in ("digits", "table", "npz") else 100)

    def partition_keys(self) -> list[str]:
        """The keys that ask for simulated clients."""
        return [key for key in _PARTITION_KEYS if self._changed(key)]

    def nominal_shape(self) -> tuple[int | None, int | None]:
        """Clients and training records, as far as they are known without reading a file."""
        records = BENCHMARK_RECORDS.get(self.name)
        if records and self.validation_fraction:
            records = round(records * (1 - self.validation_fraction))
        if self.name == "table" and self.path and not self.partition_keys():
            folder = is_client_folder(self.path) if self.path.exists() else not self.path.suffix
            if self.client_column is not None or folder:
                return None, None
        return self.simulated_clients, records

    def publishes_clients(self) -> str | None:
        """Why a client cannot be the unit, unless the data is a public benchmark."""
        for key in ("public_fraction", "validation_fraction"):
            if getattr(self, key):
                return (
                    f'data.{key} publishes rows of every client, so unit = "client" would not '
                    "hold. Give the public rows as a file of their own, or use another unit"
                )
        return None

    def _changed(self, key: str) -> bool:
        return bool(
            getattr(self, key)
            != DataConfig.model_fields[key].get_default(call_default_factory=True)
        )

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        for key, sources in _READ_BY.items():
            if self.name not in sources and self._changed(key):
                raise ValueError(f"data.{key} needs data.name = {' or '.join(map(repr, sources))}")
        if self.name == "digits" and self.path is not None:
            raise ValueError("data.path is set, but digits is built in: set data.name as well")
        if self.path is None and self.name not in ("digits", "mnist", "fashion-mnist"):
            raise ValueError(f"data.path is needed for data.name = {self.name!r}")
        if self.public_fraction and self.public_path:
            raise ValueError("set data.public_fraction or data.public_path, not both")
        return self

    @model_validator(mode="after")
    def _check_partition(self) -> Self:
        if self.scheme == "dirichlet" and self.dirichlet_alpha is None:
            raise ValueError("data.partition = 'dirichlet' needs data.dirichlet_alpha")
        if self.scheme != "dirichlet" and self.dirichlet_alpha is not None:
            raise ValueError(f"data.dirichlet_alpha is not used by partition {self.scheme!r}")
        if self.scheme != "shards" and self._changed("shards_per_client"):
            raise ValueError("data.shards_per_client needs data.partition = 'shards'")
        if self.scheme == "dirichlet" and self.task == "regression":
            raise ValueError("data.dirichlet_alpha needs classes; for regression use shards")
        if self.client_column is not None and (keys := self.partition_keys()):
            raise ValueError(f"data.{keys[0]} simulates clients, but data.client_column names them")
        if self.client_names and (keys := self.partition_keys()):
            raise ValueError(f"data.{keys[0]} simulates clients, but data.client_names lists them")
        return self

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        if self.task == "regression" and (self.labels or self.label_threshold is not None):
            raise ValueError("data.labels and data.label_threshold are not for regression")
        if self.task != "regression" and self.label_range:
            raise ValueError("data.label_range needs data.task = 'regression'")
        if self.labels and self.label_threshold is not None:
            raise ValueError("set data.labels or data.label_threshold, not both")
        if len(self.labels) == 1:
            raise ValueError("data.labels lists the classes, so it needs two or more")
        return self

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        if self.name != "table":
            return self
        if self.label_column is None:
            raise ValueError("data.label_column is needed for a table")
        if self.column_names and self.header:
            raise ValueError("data.column_names is for files with data.header = false")
        return self
