import math

import pytest

from privacy import (
    Budget,
    BudgetExceeded,
    CalibrationError,
    Gaussian,
    Ledger,
    Planned,
    RenyiFilter,
    SubsampledGaussian,
    affordable_rounds,
    at_same_price,
    calibrate,
    calibrate_noise,
    epsilon_of,
)
from privacy.calibration import gate_for

BUDGET = Budget(epsilon=1, delta=1e-5)
both_gates = pytest.mark.parametrize("gate", ["filter", "plan"])


@both_gates
@pytest.mark.parametrize(
    ("epsilon", "delta"), [(0.1, 1e-5), (0.01, 1e-12), (0.01, 0.1), (100, 1e-12), (100, 0.1)]
)
def test_the_noise_meets_the_target_and_less_would_not(gate, epsilon, delta):
    noise = calibrate_noise(Budget(epsilon=epsilon, delta=delta), rate=0.01, steps=100, gate=gate)

    def cost(noise):
        mechanism = SubsampledGaussian(noise_multiplier=noise, rate=0.01, steps=100)
        return epsilon_of([Planned(mechanism=mechanism)], delta, gate)

    assert cost(noise) <= epsilon < cost(noise * 0.995)


@both_gates
def test_the_gate_stops_a_run_twenty_times_too_long(gate):
    update = Planned(mechanism=SubsampledGaussian(noise_multiplier=1, rate=0.1, steps=5), uses=10)
    planned, chosen = calibrate(BUDGET, update, gate=gate)
    ledger = Ledger(BUDGET)
    ledger.freeze(chosen)
    with pytest.raises(BudgetExceeded):
        for _ in range(200):
            ledger.charge(0, planned.mechanism)
    assert ledger.charges == 10 == affordable_rounds(BUDGET, planned.mechanism, gate=gate)
    assert 0.999 < ledger.spend() <= 1


@pytest.mark.parametrize("draw", ["fresh", "shared"])
@pytest.mark.parametrize(("rate", "rounds"), [(1.0, 1), (0.3, 7), (0.004, 5000)])
def test_the_default_noise_suits_the_default_ledger(rate, rounds, draw):
    noise = calibrate_noise(BUDGET, rate=rate, steps=3, rounds=rounds, draw=draw)
    mechanism = SubsampledGaussian(noise_multiplier=noise, rate=rate, steps=3, draw=draw)
    assert rounds <= Ledger(BUDGET).affordable(0, mechanism)[0] <= rounds * 1.001


def test_a_plan_needs_less_noise_and_a_sketch_beside_it_needs_more():
    update = Planned(mechanism=SubsampledGaussian(noise_multiplier=1, rate=0.1), uses=50)
    sketch = Planned(mechanism=Gaussian(noise_multiplier=10), channel="sketch")
    alone, filtered, beside = (
        calibrate(BUDGET, update, others, gate)[0].mechanism.noise_multiplier
        for others, gate in (([], "plan"), ([], "filter"), ([sketch], "plan"))
    )
    assert alone < filtered and alone < beside


@both_gates
def test_a_budget_already_used_up_is_refused(gate):
    sketch = Planned(mechanism=Gaussian(noise_multiplier=1), channel="sketch")
    update = SubsampledGaussian(noise_multiplier=1, rate=0.1)
    with pytest.raises(CalibrationError):
        calibrate(BUDGET, Planned(mechanism=update), [sketch], gate)
    assert affordable_rounds(BUDGET, update, beside=[sketch], gate=gate) == 0


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.9])
def test_another_rate_at_the_same_price(rate):
    gate, like = RenyiFilter.fit(BUDGET), SubsampledGaussian(noise_multiplier=6, rate=0.1, steps=5)
    other = at_same_price(gate, like.model_copy(update={"rate": rate}), like)
    assert 0.99 < gate.price(other, "").amount / gate.price(like, "").amount <= 1


@both_gates
def test_bad_requests_are_refused(gate):
    with pytest.raises(ValueError, match="epsilon"):
        calibrate_noise(Budget.model_construct(epsilon=math.nan, delta=1e-5), gate=gate)
    with pytest.raises(ValueError, match="'filter' or 'plan'"):
        calibrate_noise(BUDGET, gate=gate.upper())
    assert epsilon_of([], 1e-5, gate) == 0


def test_releases_may_come_from_an_iterator():
    budget, release = Budget(epsilon=3, delta=1e-5), Gaussian(noise_multiplier=9)
    beside = [Planned(mechanism=release, uses=20, channel="other")]
    assert gate_for(Budget(epsilon=0.5, delta=1e-5), iter(beside), "filter") is None
    counts = {affordable_rounds(budget, release, beside=given) for given in (beside, iter(beside))}
    assert len(counts) == 1
