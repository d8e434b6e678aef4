"""The contract that every release keeps, for every unit and every way of summing."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import stats

import fedstas_dp
from fedstas_dp.client.releases import RELEASES
from fedstas_dp.protocol.federation import Broadcast
from fedstas_dp.protocol.requests import (
    ClientUpdateRequest,
    EvaluationRequest,
    LinearUpdateRequest,
    LocalSgd,
    SketchRequest,
    StatisticRequest,
    UpdateRequest,
)
from privacy import (
    BudgetExceeded,
    Gaussian,
    PrivacyError,
    Scope,
    Streams,
    SubsampledGaussian,
    Unprotected,
)

INPUTS, OUTPUTS, CLIP = 30, 100, 0.5
WEIGHTS = Broadcast(torch.linspace(-0.1, 0.1, INPUTS * OUTPUTS))
SGD = LocalSgd(learning_rate=1)


class Stretched(fedstas_dp.Statistic):
    name = "stretched"

    def contribution(self, inputs, target):
        return inputs.repeat(OUTPUTS) * (1 + target)


class Moments(fedstas_dp.Statistic):
    name = "moments"

    def contribution(self, inputs, target):
        return inputs, inputs[0] * torch.ones(OUTPUTS)


class Signs(fedstas_dp.Statistic):
    name, bins = "signs", OUTPUTS

    def contribution(self, inputs, target):
        return inputs.sign() + 1 + target  # NaN, and 99 + 1 or more, name no bin.


STATISTICS = {each.name: each() for each in (Stretched, Moments, Signs)}
LINEAR = {"residual_scale": CLIP, "input_scale": 1.0, "constant": 1.0}
SIZE = INPUTS * OUTPUTS
LOCAL = {"local_steps": Unprotected(steps=3), "sgd": SGD, "bound": 1e-3}
COUNTS = {"reading": "logits", "knots": tuple(np.linspace(-9, 9, 200))}
CASES = {
    "vector": (StatisticRequest, {"channel": "stretched", "width": SIZE}),
    "outer product": (StatisticRequest, {"channel": "moments", "width": SIZE}),
    "histograms": (StatisticRequest, {"channel": "signs", "width": SIZE}),
    "linear update": (LinearUpdateRequest, {**LINEAR, "width": SIZE + OUTPUTS}),
    "output sketch": (SketchRequest, {"of": "output", "centroids": 0, "width": OUTPUTS}),
    "gradient sketch": (SketchRequest, {"of": "gradient", "centroids": 0, "width": SIZE}),
    "update": (UpdateRequest, {"sgd": SGD, "width": SIZE}),
    "evaluation": (EvaluationRequest, {**COUNTS, "channel": "evaluation_range", "width": 200}),
    "client update": (ClientUpdateRequest, {**LOCAL, "width": SIZE}),
    "client update with a vote": (ClientUpdateRequest, {**LOCAL, "vote": 0.5, "width": SIZE + 1}),
}
every_release = pytest.mark.parametrize("case", CASES)


def request(case, clients, noise=2.0, shares=1, **more):
    kind, fields = CASES[case]
    mechanism = SubsampledGaussian if "update" in case else Gaussian
    rate = {"rate": 1.0} if "update" in case else {}
    chosen = mechanism(noise_multiplier=noise, clip=CLIP, shares=shares, **rate)
    return kind(round=1, clients=np.arange(clients), mechanism=chosen, **fields, **more)


def scope(case, unit="record", trust="local"):
    unit = "client" if "client" in case else unit
    return Scope(unit=unit, trust=trust, colluders=int(trust == "distributed"))


def values(site, asked):
    return np.concatenate([reply.values for reply in site.ask(asked, WEIGHTS)]).astype(float)


def empty(count):
    return [(torch.zeros(0, INPUTS), torch.zeros(0).long())] * count


def has_scale(noise, scale):
    return 1e-9 < stats.chi2.cdf(np.square(noise / scale).sum(), noise.size) < 1 - 1e-9


def assert_scale(noise, scale):
    assert [has_scale(noise, scale * off) for off in (1, 1.3, 1 / 1.3)] == [True, False, False]


@pytest.fixture
def site_for(make_site):
    return lambda clients, scope, **options: make_site(
        clients, OUTPUTS, scope=scope, statistics=STATISTICS, **options
    )[0]


def test_a_record_that_fails_counts_in_no_bin(make_site):
    class Failing(Signs):
        def contribution(self, inputs, target):
            return torch.full_like(inputs, (1, 2)[target])

    clients = [(torch.ones(3, INPUTS), torch.tensor([0, 1, 5]))]
    site, _ = make_site(clients, OUTPUTS, statistics={"signs": Failing()}, noise_seed=0)
    sent = values(site, request("histograms", 1, noise=0.01)).reshape(INPUTS, OUTPUTS)
    assert (sent[:, :3].mean(0) * INPUTS**0.5 / CLIP).round().tolist() == [0, 1, 1]


def test_every_kind_of_release_has_a_case():
    assert {request(case, 1).kind for case in CASES} == set(RELEASES)


@every_release
def test_empty_clients_answer_with_the_noise_that_each_was_charged_for(site_for, case):
    site, noise = site_for(empty(40), scope(case)), (2.0, 5.0) * 20
    sent = values(site, request(case, 40, noise_multipliers=noise))
    for charge in site.ledger.history():
        assert len(charge.clients) == 20
        assert_scale(sent[charge.clients], charge.mechanism.std)


@every_release
@pytest.mark.parametrize("unit", ["record", "person", "client"])
@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**32 - 1))
def test_one_unit_moves_one_clients_reply_by_at_most_the_clip(site_for, case, unit, seed):
    rng, within = np.random.default_rng(seed), scope(case, unit)
    inputs = torch.tensor(rng.normal(size=(12, INPUTS)) * 10.0 ** rng.integers(-1, 4, (12, 1)))
    inputs[8:12] = inputs[8] * 100  # The rows of the unit agree, so they add up.
    inputs[2, 0], labels = np.nan, torch.tensor([*rng.integers(OUTPUTS, size=8), 7, 7, 7, 7])
    persons = np.array([0, 0, 1, 2, 3, 3, 4, 5, 6, 6, 6, 6])
    without = {"record": slice(4, 11), "person": slice(4, 8), "client": slice(0)}[within.unit]

    def replies(rows):
        columns = (inputs, labels, persons)[: 2 + (within.unit == "person")]
        clients = [tuple(column[own] for column in columns) for own in (slice(4), rows)]
        return values(site_for(clients, within, noise_seed=seed), request(case, 2))

    other, moved = np.linalg.norm(replies(slice(4, 12)) - replies(without), axis=1)
    assert other < 1e-4 and moved <= CLIP * (1 + 1e-4)
    assert moved > 0.99 * CLIP or within.unit == "client" or case == "output sketch"


@every_release
def test_nothing_is_computed_before_it_is_paid_for(site_for, case, monkeypatch):
    site = site_for(empty(2), scope(case))
    monkeypatch.setattr(Streams, "__init__", lambda *_: pytest.fail("the release began"))
    with pytest.raises(BudgetExceeded):
        values(site, request(case, 2, noise=1e-5))
    assert site.ledger.history() == []


@every_release
@pytest.mark.parametrize(("trust", "variance"), [("distributed", 40), ("central", 1)])
@pytest.mark.parametrize("seed", [None, 3])
def test_a_joint_sum_has_all_its_noise(site_for, case, trust, variance, seed):
    site = site_for(empty(40), within := scope(case, trust=trust), noise_seed=seed)
    asked = request(case, 40, shares=within.shares(40), coefficients=(1.0,) * 40)
    totals = [
        values(site, asked.model_copy(update={"round": k})) for k in range(SIZE // asked.width + 1)
    ]
    assert_scale(np.concatenate(totals), np.sqrt(variance))


@every_release
def test_no_coefficient_exposes_a_member_more_than_it_paid_for(site_for, case):
    def total(rows):
        clients = [(torch.full((rows, INPUTS), 100.0), torch.zeros(rows).long()), *empty(4)]
        site = site_for(clients, scope(case, trust="distributed"), noise_seed=1)
        return values(site, request(case, 5, shares=4, coefficients=(1e6,) * 5))

    # Four honest shares have a standard deviation of 2, and the noise multiplier is 2.
    assert np.linalg.norm(total(1) - total(0)) == pytest.approx(1, rel=1e-3)


@every_release
@pytest.mark.parametrize(
    ("trust", "changes"),
    [
        ("local", {"coefficients": (1.0,) * 3}),
        ("distributed", {"shares": 3, "coefficients": (1.0,) * 3}),
        ("distributed", {"shares": 2}),
        ("central", {"shares": 2, "coefficients": (1.0,) * 3}),
    ],
)
def test_a_request_for_less_noise_than_the_scope_allows_is_refused(site_for, case, trust, changes):
    site = site_for(empty(3), scope(case, trust=trust))
    with pytest.raises(PrivacyError):
        values(site, request(case, 3, **changes))
    assert site.ledger.history() == []


def test_a_clipped_client_update_is_refused_where_the_unit_is_a_record(site_for):
    with pytest.raises(PrivacyError, match="whole client"):
        values(site_for(empty(1), Scope()), request("client update", 1))


def test_a_real_site_refuses_later_steps_at_huge_weights(site_for):
    steps = SubsampledGaussian(noise_multiplier=1, rate=1, steps=2)
    fields = {"round": 1, "clients": [0], "mechanism": steps, "width": SIZE}
    site = site_for(empty(1), Scope())
    site.answer(UpdateRequest(**fields, sgd=SGD), 0, WEIGHTS)
    with pytest.raises(fedstas_dp.InputError, match="rounding"):
        site.answer(UpdateRequest(**fields, sgd=LocalSgd(learning_rate=1e9)), 0, WEIGHTS)


@pytest.mark.filterwarnings("ignore:A unit contributes zero")
def test_settings_that_make_training_fail_do_not_show_who_has_data(site_for):
    asked = request("client update", 3, noise=0.01).model_copy(
        update={"sgd": LocalSgd(learning_rate=1, proximal=1e300)}
    )
    held = [(torch.ones(2, INPUTS), torch.zeros(2).long()) for _ in range(2)]
    with_data, without = (
        values(site_for([*clients, *empty(1)], Scope(unit="client"), noise_seed=1), asked)
        for clients in (held, empty(2))
    )
    assert_scale(with_data, 0.01 * CLIP)
    assert_scale(without, 0.01 * CLIP)


@pytest.mark.parametrize("rank", range(1, 13))
def test_an_input_map_rounds_a_row_alike_at_every_place(rank):
    rng = np.random.default_rng(rank)
    basis = np.linalg.qr(rng.normal(size=(64, rank)))[0]
    input_map = replace(fedstas_dp.InputMap.identity(64), basis=basis, factors=np.full(rank, 0.1))
    row = rng.normal(size=64).astype(np.float32)
    mapped = input_map.apply(torch.tensor(row).repeat(500, 1))
    assert len(mapped.unique(dim=0)) == 1 and mapped[0].equal(
        input_map.apply(torch.tensor(row[None]))[0]
    )
    np.testing.assert_allclose(mapped[0], row - 0.9 * basis @ (basis.T @ row), atol=1e-5)
