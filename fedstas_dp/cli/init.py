"""`fedstas-dp init`."""

import argparse
import json
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedstas_dp.cli.options import Commands
from fedstas_dp.errors import ConfigError, DataError

_LISTS = ("labels", "client_names", "categorical_columns", "drop_columns")
_KEYS = {
    "label_column": "The column to predict.",
    "labels": 'Every class of that column. For a quantity, write task = "regression" instead.',
    "client_column": "The column that says who holds each row. Without it, a folder has a client "
    "for each file, and the rows of one file are dealt to simulated clients.",
    "client_names": "The clients, from your own knowledge and not from the rows. Rows of any other "
    "client are pooled.",
    "person_column": 'If a person can have several rows, name their id and set unit = "person".',
    "categorical_columns": "Move the columns that hold categories or codes here.",
    "drop_columns": "Move lasting identifiers here, and whatever is not known at the time of a "
    "prediction. Take a row number that each export assigns anew out of the file itself: even a "
    "dropped column helps to decide which rows are held out, and one removed row would move "
    "all later ones.",
    "numeric_columns": "Numbers and ISO dates. Their scales are found privately.",
}
_TEMPLATE = """\
# Written from the table's header alone. Everything in this file is taken as public.
model = "linear"
# "distributed" gives a better model, if few clients collude with the server.
trust = "local"
# What the guarantee protects: a "record" or a "person".
unit = "{unit}"

[budget]
epsilon = 3.0
delta = 1e-5

[data]
name = "table"
"""


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser("init", help="write a configuration from a table's header")
    parser.add_argument("file", type=Path, help="a table, or a folder of them")
    parser.add_argument("--out", type=Path, help="a new file (default: the table's name + .toml)")
    for key in list(_KEYS)[:-1]:
        metavar = "A,B" if key in _LISTS else "NAME"
        parser.add_argument(f"--{key.replace('_', '-')}", metavar=metavar, help=f"sets data.{key}")
    parser.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="sets data.header, if in doubt"
    )
    parser.add_argument("--regression", action="store_true", help="the label is a quantity")
    return parser


def main(arguments: argparse.Namespace) -> int:
    from fedstas_dp.config.data import DataConfig, is_names_file, names_in_file
    from fedstas_dp.data.cells import in_order
    from fedstas_dp.data.raw_table import table_files
    from fedstas_dp.data.table_file import column_key, column_roles, read_header, stem
    from fedstas_dp.terminal import tell

    if not arguments.file.exists():
        raise DataError(f"{arguments.file} does not exist")
    given: dict[str, Any] = {} if arguments.header is None else {"header": arguments.header}
    for key in _KEYS:
        if value := getattr(arguments, key, None):
            given[key] = tuple(map(str.strip, value.split(","))) if key in _LISTS else value
    if is_names_file(names := arguments.client_names) and Path(names).is_file():
        given["client_names"] = names_in_file(names)
    files = table_files(arguments.file).items()
    first, constants = min(files, key=lambda found: not found[0].stat().st_size)
    header = [*read_header(first, stated := DataConfig.model_construct(**given)), *constants]
    columns = {column_key(name): name for name in header}
    for key, name in column_roles(stated):
        if columns.pop(column_key(name), None) is None:
            raise ConfigError(f"{key}: {name!r} is named twice, or is not among {header}")
    given["numeric_columns"] = list(columns.values())
    if arguments.file.is_dir():  # Any one file's spelling or order would show that it is there.
        given["numeric_columns"] = in_order(key.replace(" ", "_") for key in columns)

    out = arguments.out or Path(f"{stem(arguments.file.absolute())}.toml")
    lines = [_TEMPLATE.format(unit="person" if "person_column" in given else "record")]
    lines.append(f"path = {_toml(os.path.relpath(arguments.file, out.parent))}\n")
    lines += [f"header = {json.dumps(arguments.header)}\n"] * ("header" in given)
    for key, comment in _KEYS.items():
        line = f"{key} = {_toml(given.get(key, [] if key in _LISTS else ''))}"
        if key == "labels" and arguments.regression:
            line = 'task = "regression"'
        elif key not in (*given, *_LISTS):
            line = f"# {line}"
        lines += ["\n", textwrap.fill(comment, 100, initial_indent="# ", subsequent_indent="# ")]
        lines.append(f"\n{line}\n")
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write("".join(lines))
    except FileExistsError:
        raise ConfigError(f"{out} exists. Name another file with --out") from None
    tell(f"Wrote {out}. Check each column's role in it, then train with `fedstas-dp run`.")
    return 0


def _toml(value: str | Sequence[str]) -> str:
    """A TOML value in which every character that is not printable is escaped."""
    if not isinstance(value, str):
        return "[" + "".join(f"\n    {_toml(each)}," for each in value) + "\n" * bool(value) + "]"
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)
