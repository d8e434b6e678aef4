"""Permits, scopes and the Gaussian filter."""

import math

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from privacy import (
    Budget,
    BudgetExceeded,
    Gaussian,
    GaussianFilter,
    Geometric,
    Ledger,
    LedgerError,
    PlanGate,
    Planned,
    PrivacyError,
    RenyiFilter,
    Scope,
    Streams,
    SubsampledGaussian,
    Unprotected,
    epsilon_of,
    tradeoff,
)
from privacy.core import gaussian_dp
from privacy.core.costs import PureCost

BUDGET, WIDTH = Budget(epsilon=8, delta=1e-5), 20_000
SUM = Gaussian(noise_multiplier=4, clip=0.5)
DISTRIBUTED, CENTRAL = Scope(trust="distributed", colluders=2), Scope(trust="central")


def seeded(count):
    return Streams.repeatable(f"permit {i}" for i in range(count))


def test_each_client_gets_the_noise_that_it_paid_for_and_no_more_sums(tmp_path):
    total = Ledger(BUDGET, 3)
    ledger = Ledger(BUDGET, 3, path=tmp_path / "ledger", total=total)
    mechanism = SubsampledGaussian(noise_multiplier=1, clip=0.5, rate=0.1, steps=2)
    permit = ledger.pay([2, 0], mechanism, noise_multipliers=[6, 3])
    for paid in Ledger.open(ledger.path), total:
        assert [paid.history(c)[0].mechanism.noise_multiplier for c in (2, 0)] == [6, 3]
    for _ in range(2):
        permit.add_noise(np.array([1, 0]), sums := np.zeros((2, WIDTH)), seeded(2))
        np.testing.assert_allclose(sums.std(axis=1), [1.5, 3], rtol=0.02)
    with pytest.raises(PrivacyError, match="more noisy sums"):
        permit.add_noise(np.array([0]), sums[:1], seeded(1))


def test_a_permit_noises_one_sum_for_each_position():
    permit = Ledger(BUDGET).pay(0, SubsampledGaussian(noise_multiplier=5, rate=0.1))
    with pytest.raises(PrivacyError, match="5 sums"):
        permit.add_noise(np.array([0]), np.zeros((5, 3)), seeded(5))


def test_nobody_pays_if_one_client_cannot():
    ledger = Ledger(BUDGET, 2)
    for noise, refusal in ([5, 0.1], BudgetExceeded), ([5, math.nan], ValueError):
        with pytest.raises(refusal):
            ledger.pay(None, SUM, noise_multipliers=noise)
    ledger.pay([], SUM, noise_multipliers=[])
    assert ledger.charges == 0 and ledger.gate is None


def test_sums_with_no_noise_have_no_price():
    ledger = Ledger(BUDGET)
    for ask in ledger.pay, ledger.charge, ledger.can_pay:
        with pytest.raises(PrivacyError):
            ask(0, Unprotected())
    with pytest.raises(LedgerError, match="use `charge`"):
        ledger.pay(0, Geometric(epsilon=1))


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("scope", [DISTRIBUTED, CENTRAL], ids=["distributed", "central"])
def test_a_joint_sum_hides_a_unit_as_well_as_was_charged(scope, copies):
    """The server asks for vast coefficients, and the colluders take their own noise out."""
    members = 7
    scope = scope.model_copy(update={"unit": "person", "sites_per_person": copies})
    ledger, everyone = Ledger(BUDGET, members, scope=scope), np.arange(members)
    mechanism = SUM.model_copy(update={"shares": scope.shares(members), "copies": copies})
    sums = np.zeros((members, WIDTH))
    sums[:copies] = mechanism.clip  # Each column is a trial, with the unit at `copies` clients.
    parts = ledger.pay(None, mechanism).member_parts(
        everyone, sums, np.full(members, 1e9), seeded(members)
    )
    seen = parts[: members - scope.colluders].sum(axis=0)
    if scope.trust == "central":
        Ledger(BUDGET, members, scope=scope).pay(None, mechanism).add_joint_noise(seen, seeded(1))
    charged = math.sqrt(gaussian_dp.mu_squared(ledger.history(0)[0].mechanism.cost))
    assert seen.mean() / seen.std() == pytest.approx(charged, rel=0.08)


def test_a_share_is_never_sent_alone_and_a_joint_sum_takes_one_step():
    at, sums, share = np.array([0]), np.zeros((1, 4)), SUM.model_copy(update={"shares": 3})
    with pytest.raises(LedgerError, match="local noise"):
        Ledger(BUDGET).pay(0, share)
    with pytest.raises(PrivacyError, match="share of a joint sum"):
        Ledger(BUDGET, scope=DISTRIBUTED).pay(0, share).add_noise(at, sums, seeded(1))
    two_steps = SubsampledGaussian(noise_multiplier=4, rate=0.5, steps=2)
    for scope, mechanism in (Scope(), SUM), (DISTRIBUTED, two_steps):
        permit = Ledger(BUDGET, scope=scope).pay(0, mechanism)
        with pytest.raises(PrivacyError, match="joint sum needs"):
            permit.member_parts(at, sums, np.ones(1), seeded(1))
        with pytest.raises(PrivacyError, match="joint sum needs"):
            permit.add_joint_noise(sums[0], seeded(1))


@pytest.mark.parametrize("rate", [1.0, 0.3])
@pytest.mark.parametrize("kind", ["filter", "gaussian", "plan"])
def test_the_figure_for_a_lone_share_covers_what_the_gate_admits(kind, rate):
    mechanism = SubsampledGaussian(noise_multiplier=4, rate=rate, shares=4)
    gate = {
        "filter": RenyiFilter.fit(BUDGET).model_copy(update={"shares": 4}),
        "gaussian": GaussianFilter.fit(BUDGET).model_copy(update={"shares": 4}),
        "plan": PlanGate(releases=(Planned(mechanism=mechanism, uses=20),)),
    }[kind]
    ledger = Ledger(BUDGET, scope=DISTRIBUTED)
    ledger.freeze(gate)
    assert not ledger.can_pay(0, mechanism.model_copy(update={"shares": 5}))
    alone = SubsampledGaussian(noise_multiplier=2, rate=rate)
    uses = int(ledger.affordable(0, mechanism)[0])
    truth = epsilon_of([Planned(mechanism=alone, uses=uses)], 1e-5)
    assert gate.own_share_epsilon(1e-5) >= truth * 0.999 > 0


def test_a_scope_is_part_of_the_terms(tmp_path):
    person = Scope(unit="person", sites_per_person=2)
    ledger = Ledger(BUDGET, 2, scope=person, path=tmp_path / "ledger")
    assert Ledger.open(ledger.path).terms.scope == person
    with pytest.raises(LedgerError, match="other scope"):
        Ledger(BUDGET, 2, path=ledger.path)
    with pytest.raises(LedgerError, match="copies"):
        ledger.charge(0, SUM)
    with pytest.raises(LedgerError, match="same budget"):
        Ledger(BUDGET, 2, scope=person, budgets={1: Budget(epsilon=1, delta=1e-5)})


def test_a_total_takes_only_runs_whose_guarantee_is_as_strong():
    rising = [Scope(trust="distributed", colluders=1), DISTRIBUTED, Scope()]
    for i, run in enumerate(rising):
        assert [run.implies(total) for total in rising] == [j <= i for j in range(3)]
        assert run.implies(CENTRAL) == (run.trust == "local") and not CENTRAL.implies(run)
    assert CENTRAL.implies(CENTRAL)
    for scope in CENTRAL, Scope(unit="person"):
        with pytest.raises(LedgerError, match="does not count"):
            Ledger(BUDGET, scope=scope, total=Ledger(BUDGET))


@settings(max_examples=80)
@given(st.floats(-5, 5), st.floats(-100, -1))
def test_gaussian_epsilon_is_just_above_mpmath(log_mu, log_delta):
    @mp.workdps(60)
    def exact(epsilon):
        m, e = mp.mpf(mu), mp.mpf(epsilon)
        return mp.ncdf(m / 2 - e / m) - mp.exp(e) * mp.ncdf(-m / 2 - e / m)

    mu, delta = 10**log_mu, 10**log_delta
    ours = float(gaussian_dp.epsilon(mu, delta))
    assert exact(ours) <= delta and (ours == 0 or exact(ours) > 0.999 * delta)


@pytest.mark.parametrize("epsilon", [1e-3, 0.1, 3.0, 15.0])
def test_the_gaussian_price_of_a_pure_release_covers_its_curve(epsilon):
    cost = PureCost(epsilon=epsilon)
    assert 1 <= math.sqrt(gaussian_dp.mu_squared(cost)) / tradeoff.of_costs([cost]).mu < 1.0001


def test_the_gaussian_filter_adds_up_mu_squared_and_gives_no_credit_for_sampling():
    ledger = Ledger(BUDGET, 2)
    ledger.freeze(GaussianFilter.fit)
    limit = ledger.gate.limit
    ledger.charge(0, SubsampledGaussian(noise_multiplier=2, rate=0.01, steps=3))
    np.testing.assert_allclose(ledger.filter_balances(), [limit - 0.75, limit])
    rest = (limit - 0.75) ** -0.5
    assert not ledger.can_pay(0, Gaussian(noise_multiplier=rest * 0.999999))
    ledger.charge(0, Gaussian(noise_multiplier=rest * 1.000001))
    assert 7.999 < ledger.spend(0) <= 8


def test_a_plan_has_no_filter_balance():
    ledger = Ledger(BUDGET)
    ledger.freeze(PlanGate(releases=(Planned(mechanism=SUM),)))
    with pytest.raises(LedgerError, match="not a filter"):
        ledger.filter_balances()


def test_a_count_with_geometric_noise_does_not_hide_a_client():
    ledger = Ledger(Budget(epsilon=1, delta=1e-5), pure_epsilon=0.5, scope=Scope(unit="client"))
    with pytest.raises(LedgerError, match="not a whole client"):
        ledger.charge(0, Geometric(epsilon=0.5), "size")


def test_a_ledger_in_memory_takes_no_charge_from_a_forked_process(monkeypatch):
    ledger = Ledger(Budget(epsilon=1, delta=1e-5))
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(LedgerError, match="another process"):
        ledger.charge(0, Gaussian(noise_multiplier=9))


def test_a_sum_of_any_shape_and_layout_gets_its_noise():
    sums = np.zeros((3, 4, 5)).transpose(2, 0, 1)
    Gaussian(noise_multiplier=1).add_noise(sums)
    assert len(np.unique(sums)) == sums.size


def test_a_spend_with_no_client_is_the_largest():
    ledger = Ledger(Budget(epsilon=1, delta=1e-5), ["north", "south"])
    ledger.charge("south", Gaussian(noise_multiplier=9))
    assert ledger.spend() == ledger.spend("south") > ledger.spend("north")
    assert ledger.remaining() == ledger.remaining("south") != ledger.remaining("north")


def test_a_total_takes_no_ledger_for_other_records():
    budget = Budget(epsilon=1, delta=1e-5)
    with pytest.raises(LedgerError, match="other `records`"):
        Ledger(budget, total=Ledger(budget, records="split 0"), records="split 1")


def test_complex_sums_and_spent_iterators_are_refused():
    with pytest.raises(ValueError, match="two real parts"):
        Gaussian(noise_multiplier=1).add_noise(np.zeros((1, 3), complex))
    ledger, clients = Ledger(Budget(epsilon=1, delta=1e-5)), iter([0])
    release = Gaussian(noise_multiplier=9)
    assert ledger.can_pay(clients, release)
    with pytest.raises(LedgerError, match="used up"):
        ledger.charge(clients, release)


@pytest.mark.parametrize("mu", [9e4, 1.1e5, 9e7, 2e8, 1e30])
def test_epsilon_is_an_upper_bound_at_almost_no_noise(mu):
    found = float(gaussian_dp.epsilon(mu, 1e-5))
    with mp.workdps(90):
        shift, bound = mp.mpf(mu), mp.mpf(found)
        tail = mp.exp(bound) * mp.ncdf(-shift / 2 - bound / shift)
        assert mp.ncdf(shift / 2 - bound / shift) - tail <= 1e-5
    assert found < 1.001 * mu**2 / 2
