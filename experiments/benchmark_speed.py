"""Time a round of fedstas-dp and of an Opacus loop in alternation, and print the ratios.

Run it on an idle machine: python experiments/benchmark_speed.py [--set data.path=mnist.npz]
With --kernels, it times a round with and without each hand-written kernel instead.
"""

import argparse
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import lora
import opacus_loop
from measuring import CONFIGS, isolated, round_seconds

from fedstas_dp import Config, load_config
from fedstas_dp.config.files import parse_setting

Settings = dict[str, object]

# name: configuration file, model, rounds timed, and the styles of Opacus loop that can be fastest
WORKLOADS: dict[str, tuple[str, str | None, int, tuple[str, ...]]] = {
    "silo-mlp": ("silo-mlp", None, 30, ("hooks", "ghost")),
    "device-linear": ("device-linear", None, 15, ("hooks", "ghost")),
    "silo-cnn": ("silo-cnn", None, 8, ("hooks", "ghost")),
    "residual-cnn": ("silo-mlp", "other_models:ResidualCnn", 5, ("hooks", "ghost")),
    "transformer": ("silo-mlp", "other_models:RowTransformer", 4, ("hooks", "ghost")),
    "lstm": ("silo-mlp", "other_models:RowLstm", 4, ("hooks",)),
    "lora": ("", None, 2, ("hooks",)),
    "wide-mlp": ("silo-mlp", "other_models:wide_mlp", 4, ("hooks", "ghost")),
    "gated-mlp": ("silo-mlp", "other_models:GatedMlp", 8, ("hooks", "ghost")),
    "row-cnn": ("silo-mlp", "other_models:row_cnn", 8, ("hooks", "ghost")),
}
USUAL = list(WORKLOADS)[:7]
# A hand-written kernel, and a workload that it is meant for.
KERNELS = {
    "products": "silo-mlp",
    "threads": "silo-mlp",
    "patches": "residual-cnn",
    "onednn": "lora",
}


def workload(name: str, settings: Settings) -> Config:
    file, model, rounds, _ = WORKLOADS[name]
    timed: Settings = {"rounds": rounds + 2, "evaluate_every": rounds + 2}
    return load_config(
        CONFIGS / f"{file}.toml", timed | ({"model": model} if model else {}) | settings
    )


def seconds_of(name: str, contender: str, settings: Settings, sentences: Path) -> list[float]:
    if name == "lora":
        device = str(settings.get("device", "cpu"))
        timed, start = lora.seconds(sentences, contender, WORKLOADS[name][2], device)
        if start:
            print(f"lora: {start:.1f} s pass before our first round", file=sys.stderr)
        return timed
    if contender in opacus_loop.STYLES:
        return opacus_loop.round_seconds(workload(name, settings), contender)
    return round_seconds(workload(name, settings))


def against_opacus(names: list[str], turns: int, every_style: bool, *given: object) -> None:
    columns = ("ours", *opacus_loop.STYLES)
    print("Median ms a round (peak MB).\n")
    print("| workload |", " | ".join(columns), "| best Opacus loop / ours |")
    print("|---" * (len(columns) + 2) + "|")
    for name in names:
        styles = opacus_loop.STYLES if every_style else WORKLOADS[name][3]
        seconds: dict[str, list[float]] = defaultdict(list)
        peaks: dict[str, float] = defaultdict(float)
        for contender in ("ours", *styles) * turns:
            try:
                timed, peak = isolated(seconds_of, name, contender, *given)
            except Exception as error:
                if contender == "ours":
                    raise
                print(f"{name}: {contender} fails: {error}", file=sys.stderr)
                continue
            seconds[contender] += timed
            peaks[contender] = max(peaks[contender], peak)
        median = {each: 1000 * statistics.median(timed) for each, timed in seconds.items()}
        cells = [f"{median[c]:.1f} ({peaks[c]:.0f})" if c in median else "" for c in columns]
        ratio = min(median[style] for style in styles if style in median) / median["ours"]
        print(f"| {name} | {' | '.join(cells)} | {ratio:.1f}x |", flush=True)


def kernels(names: list[str], turns: int, *given: object) -> None:
    print("| kernel | workload | ms with | ms without | share of a round saved |")
    print("|---" * 5 + "|")
    for kernel, name in KERNELS.items():
        if name not in names:
            continue
        seconds: dict[str, list[float]] = defaultdict(list)
        for without in ("", kernel) * turns:
            os.environ["FEDSTAS_DP_WITHOUT"] = without  # The new process reads it.
            seconds[without] += isolated(seconds_of, name, "ours", *given)[0]
        on, off = (1000 * statistics.median(seconds[without]) for without in ("", kernel))
        print(f"| {kernel} | {name} | {on:.1f} | {off:.1f} | {1 - on / off:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=USUAL, help=", ".join(WORKLOADS))
    parser.add_argument("--kernels", action="store_true", help="time the hand-written kernels")
    parser.add_argument("--every-style", action="store_true", help="time the slower peers too")
    parser.add_argument("--turns", type=int, default=1, help="how often each contender runs")
    parser.add_argument(
        "--sentences",
        type=Path,
        default=CONFIGS / "banking77" / "train.csv",
        help="Banking77's train.csv",
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if "lora" in arguments.workloads and not arguments.sentences.is_file():
        parser.error(f"the lora workload needs Banking77, and {arguments.sentences} is missing")
    given = dict(map(parse_setting, arguments.set)), arguments.sentences
    if arguments.kernels:
        kernels(arguments.workloads, arguments.turns, *given)
    else:
        against_opacus(arguments.workloads, arguments.turns, arguments.every_style, *given)


if __name__ == "__main__":
    main()
