"""`fedstas-dp epsilon`: what a run of DP-SGD guarantees, from its noise, rate and steps."""

import argparse
import json
import math
from collections import defaultdict
from decimal import ROUND_CEILING, Context
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedstas_dp.cli.options import Commands
from fedstas_dp.errors import InputError

if TYPE_CHECKING:
    from privacy.core.costs import GaussianCost

_FALSE_POSITIVE_RATES = 0.001, 0.01, 0.05, 0.1
_MOST_BYTES = 50_000_000
_MOST_KINDS = 100
_SAVE = "json.dump(engine.accountant.history, file)"


def add_parser(commands: Commands) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        "epsilon",
        help="give the epsilon, mu and attack risk of DP-SGD with Poisson sampling",
        epilog="The figures are upper bounds for adding or removing one record. They hold if the "
        "noise, rate and number of steps were fixed before training.",
    )
    parser.add_argument("--noise", type=float, metavar="S", help="the noise multiplier")
    parser.add_argument("--rate", type=float, metavar="Q", help="the Poisson sampling rate")
    parser.add_argument("--steps", type=int, metavar="T", help="the number of noisy steps")
    parser.add_argument(
        "--history",
        type=Path,
        metavar="FILE",
        help=f"in place of those three, an Opacus accountant's history, saved by {_SAVE}",
    )
    parser.add_argument("--delta", type=float, metavar="D", required=True, help="such as 1e-5")
    parser.add_argument("--json", action="store_true", help="print the same as JSON")
    return parser


def main(arguments: argparse.Namespace) -> int:
    from privacy import tradeoff
    from privacy.core import pld

    if not 0 < arguments.delta < 1:
        raise InputError(f"--delta must lie between 0 and 1, not {arguments.delta}")
    stated = [arguments.noise, arguments.rate, arguments.steps]
    if stated.count(None) != (3 if arguments.history else 0):
        raise InputError("give either all of --noise, --rate and --steps, or --history")
    if arguments.history:
        entries = enumerate(_read_history(arguments.history), 1)
        costs = _grouped(
            [_cost(entry, f"{arguments.history}, entry {n}: ") for n, entry in entries]
        )
    else:
        costs = (_cost(stated, "--"),)
    curve = tradeoff.of_costs(costs)
    figures = {
        "epsilon": pld.epsilon(costs, arguments.delta),
        "delta": arguments.delta,
        "mu": curve.mu,
        "mu_least_error_rate": tradeoff.LEAST_ERROR_RATE,
        "regret": curve.regret,
        "advantage": curve.advantage,
        "accuracy": curve.accuracy,
        "true_positive_rates": {
            str(rate): float(curve.true_positive_rate(rate)) for rate in _FALSE_POSITIVE_RATES
        },
    }
    print(json.dumps(figures, indent=2) if arguments.json else _summary(figures))
    return 0


def _read_history(path: Path) -> list[Any]:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {_MOST_BYTES // 10**6} MB")
    try:
        saved = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not JSON ({error}). Checkpoints are never read: save it by {_SAVE}"
        ) from None
    history = saved.get("history") if isinstance(saved, dict) else saved  # or a state_dict()
    if not isinstance(history, list):
        raise InputError(f"{path} holds no list of [noise, rate, steps]: save it by {_SAVE}")
    if not history:
        raise InputError(
            f"{path} holds no step. If the model was trained, the accountant missed its steps, "
            "as it does once attach_step_hook has replaced its hook"
        )
    return history


def _cost(entry: Any, where: str) -> "GaussianCost":
    from pydantic import ValidationError

    from privacy import SubsampledGaussian

    if not isinstance(entry, list) or len(entry) != 3:
        raise InputError(f"{where}expected [noise, rate, steps]")
    try:
        return SubsampledGaussian(noise_multiplier=entry[0], rate=entry[1], steps=entry[2]).cost
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]).removesuffix("_multiplier")
        raise InputError(f"{where}{name}: {first['msg']}, not {first['input']!r:.40}") from None


def _grouped(costs: list["GaussianCost"]) -> tuple["GaussianCost", ...]:
    """A bounded number of costs. Close ones are merged at their least noise and largest rate."""
    from privacy.core.costs import GaussianCost

    logs = [(math.log(cost.rate), math.log(cost.noise_multiplier)) for cost in costs]
    width = 1e-4
    while len(set(cells := [(q // width, s // width) for q, s in logs])) > _MOST_KINDS:
        width *= 1.5
    groups = defaultdict(list)
    for cell, cost in zip(cells, costs, strict=True):
        groups[cell].append(cost)
    return tuple(
        GaussianCost(
            rate=max(cost.rate for cost in group),
            noise_multiplier=min(cost.noise_multiplier for cost in group),
            count=sum(cost.count for cost in group),
        )
        for group in groups.values()
    )


def _summary(figures: dict[str, Any]) -> str:
    lines = [f"Epsilon  {_up(figures['epsilon'], 4)} at delta {figures['delta']:g}"]
    if figures["mu"] is None:
        lines.append("Mu       none: a membership test may be almost always right")
    else:
        fit = "" if figures["regret"] < 0.01 else ", so mu overstates the risk"
        mu = f"{_up(figures['mu'], 4)} for error rates above {figures['mu_least_error_rate']:g}"
        lines.append(f"Mu       {mu}, regret {_up(figures['regret'], 2)}{fit}")
    lines.append(
        f"Guessing whether a record was used is right at most {_share(figures['accuracy'])}"
    )
    lines[-1] += " of the time."
    lines += [
        f"At {float(rate):.1%} false positives, a test finds at most {_share(found)} of members."
        for rate, found in figures["true_positive_rates"].items()
    ]
    return "\n".join(lines)


def _share(value: float) -> str:
    return f"{_up(100 * value, 3)}%"


def _up(value: float, digits: int) -> str:
    """An upper bound to so many significant digits."""
    return f"{float(Context(digits, ROUND_CEILING).create_decimal(repr(value))):g}"
