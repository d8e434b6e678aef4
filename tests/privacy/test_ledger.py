import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from privacy import (
    Budget,
    BudgetExceeded,
    Gaussian,
    Geometric,
    Ledger,
    LedgerError,
    PlanGate,
    Planned,
    RandomizedResponse,
    RenyiFilter,
    SubsampledGaussian,
)
from privacy.core import renyi

BUDGET = Budget(epsilon=3, delta=1e-5)
STEP = SubsampledGaussian(noise_multiplier=2, rate=0.1, steps=10)
SKETCH = Gaussian(noise_multiplier=3)

gaussians = st.builds(
    SubsampledGaussian,
    noise_multiplier=st.floats(1, 20),
    rate=st.floats(1e-4, 1),
    steps=st.integers(1, 30),
    draw=st.sampled_from(["fresh", "shared"]),
)
mechanisms = (
    gaussians
    | st.builds(Gaussian, noise_multiplier=st.floats(1, 20))
    | st.builds(Geometric, epsilon=st.floats(0.01, 1))
    | st.builds(RandomizedResponse, epsilon=st.floats(0.01, 1), max_size=st.just(300))
)


def state(ledger):
    clients = range(len(ledger))
    return ledger.history(), ledger.spends().tolist(), [ledger.remaining(c) for c in clients]


def test_each_client_has_its_own_spend():
    ledger = Ledger(Budget(epsilon=20, delta=1e-5), ["A", "B", "C"])
    for number in range(50):
        ledger.charge(["A", "B"] if number == 7 else "A", STEP.with_noise(1), round=number)
    assert ledger.spends() == pytest.approx([18.0, 3.44, 0], abs=0.02)
    assert ledger.largest_spend() == ledger.spend("A")
    assert [charge.round for charge in ledger.history("B")] == [7]
    assert ledger.history("C") == []


def test_a_refusal_says_what_is_left_and_charges_nobody():
    ledger = Ledger(BUDGET, ["rich", "poor"])
    while ledger.can_pay("poor", STEP):
        ledger.charge("poor", STEP)
    before = state(ledger)
    for attempt in (ledger.charge, ledger.check):
        with pytest.raises(BudgetExceeded, match="'poor' cannot pay: asked") as refusal:
            attempt(["rich", "poor"], STEP)
    error = refusal.value
    assert error.asked > error.left == ledger.remaining("poor")[error.unit]
    assert state(ledger) == before


def test_a_refused_first_charge_freezes_nothing():
    ledger = Ledger(BUDGET)
    with pytest.raises(BudgetExceeded):
        ledger.charge(0, STEP.with_noise(0.01))
    assert ledger.gate is None and ledger.can_pay(0, STEP)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sets(st.integers(0, 2)), mechanisms), min_size=4, max_size=20),
    st.sampled_from([0.0, 0.4]),
)
def test_no_sequence_of_charges_lowers_a_spend_or_passes_a_limit(requests, share):
    ledger = Ledger(BUDGET, 3, budgets={1: Budget(epsilon=1, delta=1e-7)}, pure_epsilon=share)
    before = ledger.spends()
    for clients, mechanism in requests:
        allowed, charges = ledger.can_pay(clients, mechanism), ledger.charges
        with contextlib.suppress(BudgetExceeded):
            ledger.charge(clients, mechanism)
        assert ledger.charges == charges + allowed
        after = ledger.spends()
        assert (before <= after).all() and (after <= [3, 1, 3]).all()
        assert ledger.largest_spend() == pytest.approx(after.max())
        before = after
    for client, limit, delta in ((0, 3, 1e-5), (1, 1, 1e-7)):  # Again, from the history alone.
        costs = [charge.mechanism.cost for charge in ledger.history(client)]
        pure = [cost for cost in costs if share and hasattr(cost, "epsilon")]
        gated = renyi.total([cost for cost in costs if cost not in pure])
        assert sum(cost.epsilon for cost in pure) <= share + 1e-12
        assert renyi.best_epsilon(gated, delta) <= limit - share


@settings(max_examples=12)
@given(gaussians, st.integers(2, 8))
def test_repeated_equals_listed(mechanism, times):
    once = mechanism.model_copy(update={"draw": "fresh"})
    repeated = once.model_copy(update={"steps": once.steps * times})
    ledger = Ledger(Budget(epsilon=1000, delta=1e-5), 2)
    ledger.charge(0, repeated)
    for _ in range(times):
        ledger.charge(1, once)
    assert ledger.spend(0) == pytest.approx(ledger.spend(1), rel=1e-8)
    listed = PlanGate(releases=[Planned(mechanism=once, channel=str(i)) for i in range(times)])
    together = PlanGate(releases=[Planned(mechanism=once, uses=times)])
    assert listed.epsilon(1e-5) == pytest.approx(together.epsilon(1e-5), rel=1e-4)


def test_every_size_report_is_charged_in_full():
    ledger, report = (
        Ledger(Budget(epsilon=30, delta=1e-5), pure_epsilon=30),
        RandomizedResponse(epsilon=3, max_size=300),
    )
    for _ in range(10):
        ledger.charge(0, report, "size")
    assert ledger.spend() == 30
    assert not ledger.can_pay(0, Geometric(epsilon=1e-9)) and not ledger.can_pay(0, STEP)


def test_the_pure_share_is_kept_from_the_gate_even_if_unused():
    ledger = Ledger(BUDGET, pure_epsilon=0.3)
    with pytest.raises(LedgerError, match=r"2\.7 is available"):
        ledger.freeze(RenyiFilter.fit(BUDGET))
    ledger.charge(0, STEP)
    assert ledger.gate.epsilon(1e-5) == pytest.approx(2.7)
    assert ledger.affordable(0, Geometric(epsilon=0.1))[0] == 3


def planned_ledger(update=STEP, uses=4):
    ledger = Ledger(BUDGET, 2)
    releases = Planned(mechanism=update, uses=uses), Planned(mechanism=SKETCH, channel="sketch")
    ledger.freeze(PlanGate(releases=releases))
    return ledger


@pytest.mark.parametrize(
    ("change", "admitted"),
    [
        ({"rate": 0.05, "noise_multiplier": 3, "steps": 9, "clip": 7}, True),
        ({"rate": 0.1000001}, False),
        ({"noise_multiplier": 1.9999}, False),
        ({"steps": 11}, False),
        ({"draw": "shared"}, False),
    ],
)
def test_a_plan_admits_nothing_worse_than_planned(change, admitted):
    assert planned_ledger().affordable(0, STEP.model_copy(update=change))[0] == 4 * admitted


def test_a_plan_refuses_other_channels_and_cannot_be_replaced():
    ledger = planned_ledger()
    for mechanism, channel in ((STEP, "other"), (Geometric(epsilon=1e-6), "update")):
        with pytest.raises(BudgetExceeded, match="no gate covers"):
            ledger.charge(0, mechanism, channel)
    ledger.freeze(ledger.gate)
    with pytest.raises(LedgerError, match="already frozen"):
        ledger.freeze()


def test_spend_under_a_plan_never_falls_when_one_channel_dwarfs_the_other():
    slight = SubsampledGaussian(noise_multiplier=20, rate=0.01)
    ledger = planned_ledger(slight, uses=70)
    ledger.charge(0, SKETCH, "sketch")
    spends = [ledger.spend()]
    for _ in range(70):
        ledger.charge(0, slight)
        spends.append(ledger.spend())
    assert spends == sorted(spends)
    assert spends[-1] == ledger.gate.epsilon(1e-5) and ledger.spend(1) == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf, 0.0, -1.0])
def test_bad_numbers_are_refused_however_they_are_made(bad):
    ledger = Ledger(BUDGET)
    ledger.charge(0, STEP)
    before = state(ledger)
    forged = SubsampledGaussian.model_construct(noise_multiplier=bad, rate=0.1)
    for attempt in (
        lambda: Budget(epsilon=bad, delta=1e-5),
        lambda: Budget(epsilon=1, delta=bad),
        lambda: Ledger(BUDGET.model_copy(update={"delta": bad})),
        lambda: Ledger(BUDGET, budgets={0: BUDGET.model_copy(update={"epsilon": bad})}),
        lambda: STEP.model_copy(update={"noise_multiplier": bad}),
        lambda: ledger.charge(0, forged),
        lambda: ledger.can_pay(0, forged),
        lambda: ledger.charge(0, Gaussian.model_construct(noise_multiplier=9.0, clip=bad)),
        lambda: ledger.charge(0, Geometric.model_construct(epsilon=bad)),
        lambda: Ledger(BUDGET).freeze(RenyiFilter.model_construct(order=bad, limit=1e3)),
        lambda: Ledger(BUDGET).freeze(RenyiFilter.model_construct(order=5.0, limit=bad)),
    ):
        with pytest.raises(ValueError, match="validation error"):
            attempt()
    assert state(ledger) == before


@pytest.mark.parametrize(
    "clients", [-1, 2, "c", ["a", 0], [0.0], 1.0, np.array([True, False]), [[0]]]
)
def test_unclear_clients_are_refused(clients):
    ledger = Ledger(BUDGET, ["a", "b"])
    for attempt in (ledger.charge, ledger.check, ledger.can_pay):
        with pytest.raises(LedgerError):
            attempt(clients, STEP)
    assert ledger.charges == 0


def test_clients_from_a_generator_are_charged():
    ledger = Ledger(BUDGET, ["a", "b"])
    ledger.charge((name for name in "ab"), STEP)
    assert ledger.spends().all()


def test_one_client_cannot_have_two_budgets():
    with pytest.raises(LedgerError, match="twice"):
        Ledger(BUDGET, ["a"], budgets={"a": BUDGET, 0: Budget(epsilon=9, delta=1e-5)})


def test_runs_together_stay_within_the_total():
    total = Ledger(BUDGET, 2)
    runs = [Ledger(BUDGET, 2, total=total) for _ in range(3)]
    allowed = total.affordable(0, STEP)[0]
    for number in range(allowed):
        runs[number % 3].charge(0, STEP)
    before = state(runs[0])
    with pytest.raises(BudgetExceeded):
        runs[0].charge([0, 1], STEP)
    assert state(runs[0]) == before and runs[0].affordable(None, STEP).tolist() == [0, allowed]

    small = Ledger(Budget(epsilon=0.1, delta=1e-5), 2, total=total)
    with pytest.raises(BudgetExceeded):
        small.charge(1, STEP)
    assert total.spend(1) == 0


def test_threads_cannot_overspend():
    ledger, step = Ledger(BUDGET), STEP.with_noise(8)
    allowed = ledger.affordable(0, step)[0]
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(ledger.charge, 0, step) for _ in range(2 * allowed)]
    assert sum(attempt.exception() is None for attempt in attempts) == allowed == ledger.charges


def test_spends_of_many_clients_match_those_of_one():
    ledger, some = Ledger(BUDGET, 70_000), [69_999, 0, 32_768, 32_767]
    ledger.charge(some, STEP)
    ledger.charge(some[:2], STEP)
    spends = ledger.spends()
    assert spends[some].tolist() == [ledger.spend(client) for client in some]
    assert np.count_nonzero(spends) == 4 and ledger.largest_spend() == spends[0] > spends[32_768]


@pytest.mark.parametrize("epsilon", [2, 2.9])
def test_a_large_first_pure_release_gets_a_filter_that_admits_it(epsilon):
    ledger = Ledger(BUDGET)
    ledger.charge(0, Geometric(epsilon=epsilon))
    assert ledger.gate.epsilon(BUDGET.delta) <= BUDGET.epsilon
    assert ledger.can_pay(0, Gaussian(noise_multiplier=100))
    with pytest.raises(BudgetExceeded, match="pure_epsilon"):
        ledger.charge(0, Geometric(epsilon=3.001 - epsilon))
