"""Calibration both ways: the noise for a budget, and the rounds that a noise affords."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, TypeVar, get_args

from privacy.core import gaussian_dp, renyi
from privacy.core.budget import Budget
from privacy.core.costs import FIXED_ONE, fixed_cost
from privacy.core.errors import CalibrationError
from privacy.core.gates import Gate, GateKind, GaussianFilter, PlanGate, Planned, RenyiFilter
from privacy.core.mechanisms import Gaussian, GaussianMechanism, SubsampledGaussian

MOST_ROUNDS = 10**9
_LEAST_NOISE, _MOST_NOISE = 1e-3, 1e11

M = TypeVar("M", Gaussian, SubsampledGaussian)


def epsilon_of(releases: Sequence[Planned], delta: float, gate: GateKind = "plan") -> float:
    """The smallest epsilon under which a gate of this kind admits all these releases."""
    delta = Budget(epsilon=1, delta=delta).delta
    if _checked(gate) == "plan" and releases:
        return PlanGate(releases=tuple(releases)).epsilon(delta)
    if gate == "gaussian":
        squared = sum(gaussian_dp.mu_squared(p.cost()) for p in releases)
        return float(gaussian_dp.epsilon(math.sqrt(squared), delta))
    total = renyi.useful_total([p.cost() for p in releases], delta)
    return float(renyi.best_epsilon(total, delta))


def gate_for(budget: Budget, releases: Sequence[Planned], gate: GateKind = "plan") -> Gate | None:
    """A gate within `budget` that admits all these releases, or None if there is none."""
    releases = tuple(releases)
    if _checked(gate) == "plan":
        plan = PlanGate(releases=releases)
        return plan if plan.epsilon(budget.delta) <= budget.epsilon else None
    fitted: GaussianFilter | RenyiFilter
    if gate == "gaussian":
        fitted = GaussianFilter.fit(budget)
    else:
        shape = renyi.useful_total([p.cost() for p in releases], budget.delta)
        fitted = RenyiFilter.fit(budget, shape)
    shares = max((p.mechanism.shares for p in releases), default=1)
    fitted = fitted.model_copy(update={"shares": shares})
    total = sum(p.uses * fixed_cost(fitted.measure(p.mechanism.cost)) for p in releases)
    return fitted if total <= fitted.accounts[0].limit else None


def calibrate(
    budget: Budget, release: Planned, beside: Sequence[Planned] = (), gate: GateKind = "plan"
) -> tuple[Planned, Gate]:
    """`release` at the least noise that fits `budget` beside the others, and the gate for them."""

    budget, beside = Budget(epsilon=budget.epsilon, delta=budget.delta), tuple(beside)

    def noised(noise: float) -> Planned:
        return release.model_copy(update={"mechanism": release.mechanism.with_noise(noise)})

    def share(kind: GateKind) -> Callable[[float], float]:
        return lambda noise: (
            epsilon_of([*beside, noised(noise)], budget.delta, kind) / budget.epsilon
        )

    if _checked(gate) == "plan":
        guess = 1.0
        with suppress(CalibrationError):  # The Renyi figure is cheap, and about a tenth higher.
            guess = 0.93 * _least_noise(share("filter"), 1.0, 1e-2)
        noise = _least_noise(share("plan"), guess, 1e-4)
    else:
        noise = _least_noise(share(gate), 1.0, 1e-6)
    # Recheck in the ledger's own arithmetic.
    for margin in (0, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1):
        result = noised(noise * (1 + margin))
        if (found := gate_for(budget, [*beside, result], gate)) is not None:
            return result, found
    raise CalibrationError(f"no noise fits so many releases into epsilon {budget.epsilon:g}")


def calibrate_noise(
    budget: Budget,
    *,
    rate: float = 1.0,
    steps: int = 1,
    rounds: int = 1,
    draw: Literal["fresh", "shared"] = "fresh",
    gate: GateKind = "filter",
) -> float:
    """The least noise multiplier at which a client affords `rounds` rounds of `steps` steps.

    The default suits a `Ledger`'s default gate. `gate="plan"` needs less, under a `PlanGate`.
    """
    mechanism = SubsampledGaussian(noise_multiplier=1.0, rate=rate, steps=steps, draw=draw)
    planned, _ = calibrate(budget, Planned(mechanism=mechanism, uses=rounds), gate=gate)
    return planned.mechanism.noise_multiplier


def affordable_rounds(
    budget: Budget,
    mechanism: GaussianMechanism,
    *,
    beside: Sequence[Planned] = (),
    gate: GateKind = "filter",
    most: int = MOST_ROUNDS,
) -> int:
    """How many times, up to `most`, one client can make this release beside the others."""
    beside = tuple(beside)

    def fits(uses: int) -> bool:
        releases = [*beside, Planned(mechanism=mechanism, uses=uses)]
        return gate_for(budget, releases, gate) is not None

    low, high = 0, 1
    while high <= most and fits(high):
        low, high = high, high * 4
    high = min(high, most + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def at_same_price(gate: RenyiFilter, mechanism: M, like: GaussianMechanism) -> M:
    """`mechanism` at the least noise at which the filter charges no more for it than for `like`."""
    allowed = (fixed_cost(gate.measure(like.cost)) - 0.5) / FIXED_ONE

    def share(noise: float) -> float:
        return math.sqrt(renyi.divergence(mechanism.with_noise(noise).cost, gate.order) / allowed)

    guess = like.noise_multiplier * mechanism.cost.rate / like.cost.rate
    return mechanism.with_noise(_least_noise(share, guess, 1e-4))


def _checked(gate: GateKind) -> GateKind:
    if gate not in get_args(GateKind):
        raise ValueError(f"gate must be 'gaussian', 'filter' or 'plan', not {gate!r}")
    return gate


def _least_noise(share: Callable[[float], float], guess: float, tolerance: float) -> float:
    """The least noise, to a relative `tolerance`, at which a falling `share` was seen to be <= 1.

    Secant steps on log share against log noise, which is nearly a line, inside a bracket.
    """
    floor, ceiling = math.log(_LEAST_NOISE), math.log(_MOST_NOISE)
    low, high = -math.inf, math.inf
    x, slope, last = min(max(math.log(guess), floor), ceiling), -1.0, None
    for attempt in range(200):
        y = math.log(max(share(math.exp(x)), 1e-9))
        low, high = (low, x) if y <= 0 else (x, high)
        if -tolerance <= y <= 0 or high - low < tolerance or high == floor:
            break
        if low == ceiling:
            raise CalibrationError("the budget is too small for these releases at any noise")
        if last is not None and x != last[0]:
            slope = min((y - last[1]) / (x - last[0]), -0.01)
        last = x, y
        x = min(max(x - max(-3, min(3, (y + tolerance / 2) / slope)), floor), ceiling)
        if math.isfinite(high - low) and (not low < x < high or attempt > 8):
            x = (low + high) / 2
    if math.isinf(high):
        raise CalibrationError("the budget is too small for these releases at any noise")
    return math.exp(high)
