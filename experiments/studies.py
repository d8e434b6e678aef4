"""What the accuracy studies share: their options, their data and their Markdown tables."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedstas_dp.sweep import Estimate, Row, compare, sweep

Settings = dict[str, Any]

CONFIGS = Path(__file__).parent / "configs"


class Study:
    """Sweeps in one folder. Seeds from 100 on are for tuning, and results use those from 10."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.fashion: Settings = {"data.path": arguments.fashion}
        self.mnist: Settings = {"data.name": "mnist", "data.path": arguments.mnist}

    def run(
        self,
        name: str,
        cases: Mapping[str, Settings],
        settings: Settings | None = None,
        config: str = "fashion",
        **more: Any,
    ) -> list[Row]:
        """A row for each case. A sweep that was cut short goes on where it stopped."""
        out = self.arguments.out / name
        outcome = sweep(
            CONFIGS / f"{config}.toml",
            out=out,
            cases=cases,
            settings={"evaluate_every": 100, **self.fashion, **(settings or {})},
            workers=self.arguments.workers,
            **{"seeds": range(10, 10 + self.arguments.seeds), **more},
        )
        if not outcome.complete:
            sys.exit(f"{name}: {outcome.finished} of {outcome.runs} runs. {outcome.failures}")
        return compare(out).rows


def main(description: str | None, tables: Sequence[Callable[[Study], None]]) -> None:
    """Print the tables that the command line names, or all of them."""
    named = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(named)}; default: all")
    parser.add_argument("--out", type=Path, default=Path("runs", "studies"))
    parser.add_argument("--mnist", type=Path, help="a copy of MNIST; default: download it")
    parser.add_argument("--fashion", type=Path, help="likewise, of Fashion-MNIST")
    parser.add_argument("--cifar", type=Path, help="a copy of CIFAR-10")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(named):
        parser.error(f"no table is named {unknown.pop()}")
    for name in arguments.tables or named:
        named[name](Study(arguments))


def points(found: Estimate | None, signed: bool = False) -> str:
    """An accuracy, or a difference of two, in percentage points."""
    return found.text(100, "+.1f" if signed else ".1f") if found else ""


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    print()
    for line in (header, ["---"] * len(header), *lines):
        print("|", " | ".join(map(str, line)), "|", flush=True)
