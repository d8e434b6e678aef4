"""What every mechanism in the `Mechanism` union must do. A new one fails until it has a case."""

import math
from collections.abc import Callable
from typing import NamedTuple, get_args

import dp_accounting as dp
import numpy as np
import pytest
import torch
from pydantic import TypeAdapter, ValidationError
from scipy import stats

from privacy import (
    Budget,
    BudgetExceeded,
    Declared,
    Gaussian,
    Geometric,
    Ledger,
    LedgerError,
    Mechanism,
    RandomizedResponse,
    Streams,
    SubsampledGaussian,
    from_dp_event,
    to_dp_event,
    tradeoff,
)

TRIALS, LEVEL = 6000, 1e-4
BUDGET = Budget(epsilon=30, delta=1e-5)


def seeded(count=TRIALS):
    return Streams.repeatable(f"contract {i}" for i in range(count))


def noisy_sums(mechanism, present):
    """The first step of many clients that each hold one very long record, or none."""
    streams = seeded()
    kept = next(mechanism.draws([1] * TRIALS, streams)) & present
    sums = mechanism.clipped(1e3 * kept[:, None])
    mechanism.add_noise(sums, streams)
    return sums[:, 0] / mechanism.clip


def sums_fit(mechanism, off):
    """The outputs are the pair that the cost names: N(0, s^2), and its mixture with N(1, s^2)."""
    rate, noise = mechanism.cost.rate, stats.norm(0, mechanism.cost.noise_multiplier * off)

    def mixture(x):
        return (1 - rate) * noise.cdf(x) + rate * noise.cdf(x - 1)

    without = stats.kstest(noisy_sums(mechanism, False), noise.cdf)
    return min(without.pvalue, stats.kstest(noisy_sums(mechanism, True), mixture).pvalue)


def odds_fit(telling):
    """Reports that point to a count of 5 are exp(epsilon) times as likely from 5 as from 4."""

    def p_value(mechanism, off):
        streams = seeded()
        low, high = (telling(mechanism.release([n] * TRIALS, streams)).sum() for n in (4, 5))
        share = 1 / (1 + math.exp(-mechanism.cost.epsilon / off))
        return stats.binomtest(int(high), int(low + high), share).pvalue

    return p_value


class Case(NamedTuple):
    mechanism: Mechanism
    event: dp.DpEvent
    """The same mechanism, described by hand."""
    noise_fits: Callable | None
    """The p-value of its outputs, if the noise were `off` times what the cost states."""


CASES = {
    Gaussian: Case(Gaussian(noise_multiplier=2.0, clip=3.0), dp.GaussianDpEvent(2.0), sums_fit),
    SubsampledGaussian: Case(
        SubsampledGaussian(noise_multiplier=1.0, clip=0.5, rate=0.3, steps=4),
        dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(0.3, dp.GaussianDpEvent(1.0)), 4),
        sums_fit,
    ),
    Geometric: Case(
        Geometric(epsilon=1.5),
        dp.dp_event.DiscreteLaplaceDpEvent(1.5, 1),
        odds_fit(lambda reports: reports >= 5),
    ),
    RandomizedResponse: Case(
        RandomizedResponse(epsilon=2.0, max_size=7),
        dp.RandomizedResponseDpEvent(6 / (math.exp(2) + 5), 6),
        odds_fit(lambda reports: reports == 5),
    ),
    Declared: Case(Declared(epsilon=0.5), dp.LaplaceDpEvent(2.0), None),
}


@pytest.fixture(params=get_args(get_args(Mechanism)[0]), ids=lambda kind: kind.__name__)
def case(request):
    return CASES[request.param]


def by_dp_accounting(event, relation=dp.NeighboringRelation.ADD_OR_REMOVE_ONE):
    if isinstance(event, dp.RandomizedResponseDpEvent):
        relation = dp.NeighboringRelation.REPLACE_ONE
    return dp.pld.PLDAccountant(relation, 1e-3).compose(event).get_epsilon(1e-5)


def test_the_measured_noise_is_what_the_cost_states(case):
    if case.noise_fits is None:
        assert not hasattr(case.mechanism, "release")
    else:
        right, less, more = (case.noise_fits(case.mechanism, off) for off in (1, 0.7, 1.3))
        assert max(less, more) < LEVEL < right


def test_the_cost_agrees_with_dp_accounting(case):
    theirs = by_dp_accounting(case.event)
    assert by_dp_accounting(to_dp_event(case.mechanism)) == pytest.approx(theirs, abs=2e-3)
    curve = tradeoff.of_costs([case.mechanism.cost])
    delta = (curve.true_positives - math.exp(theirs + 0.02) * curve.false_positives).max()
    assert (
        delta
        < 1e-5
        < (curve.true_positives - math.exp(theirs - 0.02) * curve.false_positives).max()
    )
    [back] = from_dp_event(case.event)
    assert dict(back.cost) == pytest.approx(dict(case.mechanism.cost))


def test_json_and_a_ledger_file_give_back_the_same_mechanism(case, tmp_path):
    for mechanism in case.mechanism, case.mechanism.model_copy(update={"copies": 2}):
        assert TypeAdapter(Mechanism).validate_json(mechanism.model_dump_json()) == mechanism
        Ledger(BUDGET, path=tmp_path / "ledger").charge(0, mechanism)
        assert Ledger.open(tmp_path / "ledger").history()[-1].mechanism == mechanism


@pytest.mark.parametrize("bad", [math.nan, math.inf, 0, -1])
def test_no_number_can_be_nan_or_out_of_range(case, bad):
    ledger, fields = Ledger(BUDGET), dict(case.mechanism)
    for name in (name for name, value in fields.items() if not isinstance(value, str)):
        with pytest.raises(ValidationError):
            case.mechanism.model_copy(update={name: bad})
        with pytest.raises(ValidationError):
            ledger.charge(0, type(case.mechanism).model_construct(**{**fields, name: bad}))
    assert ledger.charges == 0


def test_repeats_compose_until_the_gate_refuses(case):
    ledger = Ledger(Budget(epsilon=9, delta=1e-5))
    times = int(ledger.affordable(0, case.mechanism)[0])
    for _ in range(times):
        ledger.charge(0, case.mechanism)
    with pytest.raises(BudgetExceeded):
        ledger.charge(0, case.mechanism)
    theirs = by_dp_accounting(dp.SelfComposedDpEvent(to_dp_event(case.mechanism), times))
    assert times > 1 and theirs - 1e-3 * times < ledger.spend() < min(1.3 * theirs, 9)


def test_copies_cost_at_least_as_many_releases(case):
    once, thrice = Ledger(BUDGET), Ledger(BUDGET)
    once.charge(0, case.mechanism.model_copy(update={"copies": 3}))
    for _ in range(3):
        thrice.charge(0, case.mechanism)
    assert once.spend() >= thrice.spend() * (1 - 1e-9)


def test_a_subclass_is_never_priced_as_its_parent(case):
    own = type("Own", (type(case.mechanism),), {"__module__": __name__})(**dict(case.mechanism))
    ledger = Ledger(BUDGET)
    for ask in ledger.charge, ledger.can_pay, ledger.check, ledger.pay:
        with pytest.raises(LedgerError, match="Own has no known cost"):
            ask(0, own)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_tensor_gives_what_an_array_does(case, dtype):
    mechanism = case.mechanism
    if hasattr(mechanism, "clip"):
        rows = torch.tensor([[3, 4], [0, 1]], dtype=dtype, requires_grad=dtype.is_floating_point)
        next(mechanism.draws([2, 2]))
        found = mechanism.release(rows, seeded(1))
        expected = torch.from_numpy(mechanism.release([[3, 4], [0, 1]], seeded(1)))
        assert found.is_floating_point() and not found.requires_grad
        assert torch.equal(found, expected.to(found.dtype))
        mechanism.add_noise(sums := torch.ones(2, 3, dtype=found.dtype), seeded(2))
        mechanism.add_noise(doubles := np.ones((2, 3)), seeded(2))
        assert torch.equal(sums, torch.from_numpy(doubles).to(sums.dtype))
    elif hasattr(mechanism, "release"):
        found = mechanism.release(torch.tensor([4, 5]), seeded(2))
        assert found.tolist() == mechanism.release([4, 5], seeded(2)).tolist()
