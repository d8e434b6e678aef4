"""`fedstas-dp predict`."""

import argparse
import re
from pathlib import Path
from typing import Any

from fedstas_dp.cli.options import Commands, add_set_option
from fedstas_dp.errors import ConfigError

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(?=\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r\n])")


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser("predict", help="apply a run's model to new rows")
    parser.add_argument("run", type=Path, metavar="DIR", help="a run's folder")
    parser.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="a table, images, or a NumPy file"
    )
    parser.add_argument("--out", type=Path, metavar="CSV", required=True, help="a new file")
    parser.add_argument(
        "--coefficients", action="store_true", help="write a linear model's coefficients"
    )
    parser.add_argument(
        "--categories",
        action="append",
        default=[],
        metavar="COLUMN=A,B",
        help="with --coefficients, the categories to show for a hashed column; may be repeated",
    )
    parser.add_argument(
        "--model", metavar="MODULE:FACTORY", help="your own model's factory, which is run"
    )
    parser.add_argument("--encoder", metavar="FOLDER", help="the run's encoder, if it was a folder")
    add_set_option(
        parser, "how FILE is written, if not like the training files, as in --set header=true"
    )
    return parser


def main(arguments: argparse.Namespace) -> int:
    out = arguments.out
    if out.exists() or out.is_symlink():
        raise ConfigError(f"{out} exists, and predict overwrites nothing. Choose another --out")
    if arguments.file is None and not arguments.coefficients:
        raise ConfigError("name the FILE to predict on, or ask for --coefficients")
    if arguments.coefficients and (arguments.file or arguments.set):
        raise ConfigError(
            "--coefficients reads no FILE, whose rows may be private. Name a hashed column's "
            "categories with --categories COLUMN=A,B"
        )
    named = {}
    for column, _, values in (text.partition("=") for text in arguments.categories):
        if not (values and arguments.coefficients):
            raise ConfigError("--categories takes COLUMN=A,B and goes with --coefficients")
        named[column] = values.split(",")

    import pyarrow as pa
    import pyarrow.csv

    from fedstas_dp.config.files import parse_setting
    from fedstas_dp.engine.prediction import Predictor
    from fedstas_dp.terminal import tell

    form = {key.removeprefix("data."): value for key, value in map(parse_setting, arguments.set)}
    predictor = Predictor.of(arguments.run, arguments.model, arguments.encoder)
    if arguments.coefficients:
        columns = predictor.coefficients(named)
    else:
        columns = predictor.predict(arguments.file, **form)
    table = pa.table({name: _inert(values) for name, values in columns.items()})
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("xb") as file:
        try:
            pyarrow.csv.write_csv(table, file)
            file.flush()
        except BaseException:
            out.unlink()
            raise
    tell(f"Wrote {len(table):,} rows to {out}")
    return 0


def _inert(values: Any) -> Any:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if not isinstance(values[0], str):
        return values
    texts = list(map(str, values))
    safe = {
        text: "'" * bool(_FORMULA.match(text)) + text.encode(errors="backslashreplace").decode()
        for text in set(texts)
    }
    return [safe[text] for text in texts]
