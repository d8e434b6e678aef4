"""`fedstas-dp sweep`."""

import argparse
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedstas_dp.cli.compare import show
from fedstas_dp.cli.options import Commands, add_config_options
from fedstas_dp.cli.run import new_folder
from fedstas_dp.errors import ConfigError, RunError

if TYPE_CHECKING:
    from fedstas_dp.sweep import Outcome

_MOST_WORKERS = 4  # by default, because each holds its own copy of the data


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser("sweep", help="run a grid of settings over several seeds")
    add_config_options(parser)
    parser.add_argument(
        "--grid",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=A,B",
        help="vary settings, as in --grid preset=fedavg,default budget.epsilon=1,3,8",
    )
    parser.add_argument(
        "--cases", type=Path, metavar="FILE", help="a TOML file with a table of changes a case"
    )
    parser.add_argument("--seeds", type=int, metavar="N", help="N seeds from `seed` on; default 1")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new folder, or that of the sweep to continue"
    )
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help=f"runs at a time; default: one per core up to {_MOST_WORKERS}, or a whole cluster",
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="run on this Dask cluster, which must share DIR"
    )
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="begin no further run after this long"
    )
    return parser


def main(arguments: argparse.Namespace) -> int:
    from fedstas_dp.config.files import parse_setting, read_toml
    from fedstas_dp.sweep import sweep
    from fedstas_dp.sweep.grid import by_reason
    from fedstas_dp.terminal import tell

    grid = dict(map(parse_axis, arguments.grid))
    if len(grid) < len(arguments.grid):
        raise ConfigError("--grid names a key twice")
    out, workers = arguments.out or new_folder(), arguments.workers
    if workers is None and not arguments.scheduler:
        workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    again = f"To continue, give the same command with --out {out}"
    try:
        outcome = sweep(
            arguments.config,
            out=out,
            grid=grid,
            cases=read_toml(arguments.cases) if arguments.cases else None,
            seeds=arguments.seeds,
            settings=dict(map(parse_setting, arguments.set)),
            workers=workers,
            scheduler=arguments.scheduler,
            seconds=arguments.seconds,
            on_run=_progress,
        )
    except KeyboardInterrupt as error:
        if out.is_dir():
            error.add_note(again)
        raise
    for message in by_reason(outcome.failures):
        tell(f"fedstas-dp: failed: {message}")
    if outcome.finished:
        try:
            show(out)
        except RunError as error:  # The runs are no less finished for having no score.
            tell(f"fedstas-dp: {error}")
    if not outcome.complete:
        tell(again)
    return 0 if outcome.complete else 1


def parse_axis(text: str) -> tuple[str, list[Any]]:
    """Split KEY=A,B. The values are read as a TOML array, or else one by one as `--set` does."""
    from fedstas_dp.config.files import PATH_KEYS, parse_setting

    key, equals, values = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise ConfigError(f"--grid takes KEY=A,B, not {text!r}")
    whole = parse_setting(f"values=[{values}]")[1]
    if isinstance(whole, list) and key not in PATH_KEYS:
        return key, whole
    return key, [parse_setting(f"{key}={value}")[1] for value in values.split(",")]


def _progress(outcome: "Outcome") -> None:
    failed = f", {len(outcome.failures)} failed" * bool(outcome.failures)
    more = sys.stderr.isatty() and outcome.finished + len(outcome.failures) < outcome.runs
    line = f"{outcome.finished} of {outcome.runs} runs finished{failed}"
    print(line, end="\r" if more else "\n", file=sys.stderr, flush=True)
