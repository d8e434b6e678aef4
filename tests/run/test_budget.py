"""The budget gates every round, and the report says what happened."""

import json
import subprocess
import sys

import dp_accounting
import numpy as np
import pytest
import torch
from opacus.accountants import RDPAccountant

import fedstas_dp
from fedstas_dp.client.site import Site
from fedstas_dp.engine import simulate as runner
from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.federation import Reply
from fedstas_dp.selection import Cohort
from privacy import Budget, Ledger, LedgerError, audit

SAMPLED = {"training.sample_rate": 0.5}


def gaussian_charges(report, client):
    for charge in report.charges:
        if client in charge.clients and charge.channel != "size":
            mechanism = charge.mechanism
            rate, steps = getattr(mechanism, "rate", 1.0), getattr(mechanism, "steps", 1)
            yield mechanism.noise_multiplier, rate, steps


def peer_epsilon(accountant, charges):
    for noise, rate, steps in charges:
        gaussian = dp_accounting.GaussianDpEvent(noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, gaussian), steps)
    return accountant.get_epsilon(1e-5)


def test_the_spend_agrees_with_dp_accounting_and_opacus(small_run):
    report = small_run(
        {"budget.gate": "filter", "training": {"steps": 4, "sample_rate": 0.5}}
    ).report
    for client in (np.argmin(report.spends), np.argmax(report.spends)):
        charges = list(gaussian_charges(report, client))
        opacus = RDPAccountant()
        opacus.history = charges
        ours = report.spends[client] - report.size_epsilon
        assert ours == pytest.approx(opacus.get_epsilon(1e-5), rel=0.01)
        google = peer_epsilon(dp_accounting.rdp.RdpAccountant(), charges)
        assert ours == pytest.approx(google, rel=0.01)


def test_the_plan_gate_bounds_the_realised_loss_distribution(small_run):
    settings = {"budget.gate": "plan", "rounds": 3, "clients_per_round": 8, **SAMPLED}
    report = small_run(settings).report
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    realised = report.size_epsilon + peer_epsilon(accountant, gaussian_charges(report, 0))
    assert 2.99 < realised <= 3 and report.spends[0] == pytest.approx(realised, rel=0.003)


@pytest.mark.parametrize("more", [{}, {"sketch.every": 4}, {"preset": "fedavg"}])
def test_a_schedule_spends_each_budget_to_its_end(small_run, blobs, more):
    clients = blobs([50, 50, 100, 100, 200, 400, 800, 1600])
    report = small_run({"rounds": 12, **more}, clients=clients).report
    assert report.noise_by_turns and audit(report).holds
    # A small client can take all its turns before new sketches, and is then not scheduled again.
    retired = 8 - min(each.eligible for each in report.rounds)
    assert len(report.notes) == bool(retired) and (not retired or "sketch.every" in more)
    top = int(np.argmax(report.spends))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    unsampled = [(noise, 1.0, steps) for noise, _, steps in gaussian_charges(report, top)]
    assert report.size_epsilon + peer_epsilon(accountant, unsampled) == pytest.approx(3, abs=1e-3)
    assert max(report.spends) <= 3 and (min(report.spends) > 2.999 or "sketch.every" in more)


@pytest.mark.parametrize("gate", ["filter", "gaussian", "plan"])
@pytest.mark.parametrize(
    "limit", [{"budget.rounds_per_client": 3}, {"training.noise_multiplier": 8}]
)
def test_a_run_far_past_its_budget_stops_and_keeps_the_model(small_run, gate, limit):
    result = small_run({"rounds": 160, "budget.epsilon": 1, "budget.gate": gate, **limit})
    report = result.report
    assert "no client can pay" in report.stopped and 0 < len(report.rounds) < 40
    assert 0.7 < max(report.spends) <= 1 and report.guarantee == Budget(epsilon=1, delta=1e-5)
    assert result.model.weight.abs().sum() > 0
    assert f"From round {next(r.round for r in report.rounds if r.eligible < 8)}" in report.notes[0]
    assert all(len(each.drawn) == min(3, each.eligible) for each in report.rounds)


def test_the_gate_that_buys_less_noise_is_chosen(small_run, blobs):
    settings = {"training.sample_rate": 0.2}
    even = small_run(settings, clients=blobs([2000] * 8)).report
    skewed = small_run(settings, clients=blobs([30] * 6 + [4000] * 2)).report
    assert (even.gate.kind, skewed.gate.kind) == ("plan", "filter")
    assert small_run().report.gate.kind == "gaussian"
    assert "less noise" in even.gate_reason


def test_skewed_sizes_shorten_the_step(small_run, blobs):
    even, skewed = (
        small_run(
            {"budget.epsilon": 100, "selection.rule": "uniform"}, clients=blobs(sizes)
        ).report.settings
        for sizes in ([500] * 8, [10] * 7 + [3930])
    )
    assert skewed["training.learning_rate"] < even["training.learning_rate"] / 4


def test_each_rate_follows_from_the_released_sizes(small_run, blobs):
    settings = {"budget.gate": "filter", "sizes.records_per_round": 60, "training.steps": 2}
    report = small_run(settings, clients=blobs([0, 1, 3, 50, 100, 200, 400, 800])).report
    sizes = report.charges[0].released
    charged = [charge.mechanism.rate for charge in report.charges if charge.channel == "update"]
    assert charged == [min(1, 60 / (2 * max(sizes[r.drawn].sum(), 1))) for r in report.rounds]


@pytest.mark.parametrize("weighting", ["size", "client"])
def test_a_federation_of_nearly_empty_clients_runs(small_run, blobs, weighting):
    settings = {"budget.epsilon": 0.1, "selection.weighting": weighting}
    result = small_run(settings, clients=blobs([0, 0, 1, 3, 0, 1, 0, 0]))
    assert len(result.metrics) == 6 and result.model.weight.isfinite().all()


def test_a_record_that_is_not_finite_does_no_harm(small_run, blobs):
    clients = blobs([300] * 8)
    clients[0][0][0], clients[1][0][0] = torch.nan, torch.inf
    result = small_run(clients=clients, clients_per_round=8)
    assert result.accuracy > 0.9 and not any(len(each.missing) for each in result.report.rounds)


def test_the_server_is_handed_released_values_only(small_run, blobs, monkeypatch):
    """Given the same replies, a run on quite other records ends the same to the last bit."""
    transcript = []

    class Relay:
        __slots__ = ("ask", "freeze", "ledger", "reachable")

        def __init__(self, *arguments, **options):
            site, replay = Site(*arguments, **options), iter(list(transcript))
            self.ledger, self.freeze, self.reachable = site.ledger, site.freeze, site.reachable

            def ask(request, broadcast):
                if (replies := next(replay, None)) is None:
                    transcript.append(replies := list(site.ask(request, broadcast)))
                elif request.channel == "size":
                    paid = request.clients, request.mechanism, request.channel
                    self.ledger.charge(*paid, released=replies[0].values)
                else:
                    paid = request.clients, request.mechanism, request.channel
                    noise = request.noise_multipliers
                    self.ledger.pay(*paid, round=request.round, noise_multipliers=noise)
                return (Reply(reply.clients, reply.values, reply.index) for reply in replies)

            self.ask = ask

    monkeypatch.setattr(runner, "Site", Relay)
    first = small_run()
    second = small_run(clients=blobs([7, 0, 900, 31, 2, 64, 5, 11], seed=9))
    assert torch.equal(first.model.weight, second.model.weight)
    assert first.report.model_dump_json() == second.report.model_dump_json()


def test_an_update_that_is_not_finite_is_left_out(small_run, monkeypatch):
    class Faulty(Site):
        def ask(self, request, broadcast):
            for reply in super().ask(request, broadcast):
                if request.channel == "update":
                    reply.values[reply.clients == 2] = np.nan
                yield reply

    monkeypatch.setattr(runner, "Site", Faulty)
    result = small_run(clients_per_round=8)
    assert [each.missing.tolist() for each in result.report.rounds] == [[2]] * 6
    assert result.accuracy > 0.85 and "did not arrive" in result.report.notes[0]


def test_weighting_by_size_gives_the_gradient_of_the_pooled_records(small_run, blobs):
    clients = blobs([5, 20, 300, 75])
    settings = {
        "rounds": 1,
        "clients_per_round": 4,
        "budget": {"epsilon": 1e6, "size_share": 0.001},
        "training": {"sample_rate": 1, "clip": 10, "learning_rate": 1},
        "server": {"momentum": 0, "average": 0},
        "input_statistics": False,
    }
    ours = small_run(settings, clients=clients).model.weight
    weight = torch.zeros(2, 4, requires_grad=True)
    inputs, labels = (torch.cat(part) for part in zip(*clients, strict=True))
    torch.nn.functional.cross_entropy(inputs @ weight.T, labels).backward()
    torch.testing.assert_close(ours, -weight.grad, atol=1e-3, rtol=0)


def test_plain_sgd_and_repeatable_noise_give_no_guarantee(small_run):
    plain = small_run({"training.dp_sgd": False, "budget.covers": "size_reports"}).report
    assert plain.guarantee is None and "plain SGD" in plain.no_guarantee_because
    assert {charge.channel for charge in plain.charges} == {"size"} and plain.strata is None
    assert any("updates" in text for text in plain.not_protected)

    first, second = (small_run({"noise_seed": 987654321}) for _ in range(2))
    assert torch.equal(first.model.weight, second.model.weight)
    assert first.report.guarantee is None and first.report.budget.epsilon == 3
    assert "987654321" not in first.report.model_dump_json()


def test_the_paper_preset_charges_every_size_report(small_run):
    report = small_run({"preset": "paper", "budget.epsilon": 7, "rounds": 20}).report
    taken = np.bincount(np.concatenate([each.drawn for each in report.rounds]))
    assert report.guarantee is None and "no client can pay" in report.stopped
    assert taken.tolist() == [2] * 8 and report.spends == (6,) * 8
    assert all(len(each.sketched) == each.eligible for each in report.rounds)
    assert {charge.mechanism.kind for charge in report.charges} == {"randomized_response"}


def test_the_published_steps_also_run_with_everything_charged(small_run):
    settings = {"preset": "paper", "budget": {"epsilon": 3, "covers": "run"}}
    report = small_run({**settings, "training.dp_sgd": True, "sizes.epsilon": "auto"}).report
    assert [charge.channel for charge in report.charges] == ["sketch", "size", "update"] * 6
    assert report.guarantee.epsilon == 3 and max(report.spends) <= 3


def test_a_rule_of_ones_own_is_charged_and_gated(small_run):
    def first_only(candidates, rng):
        return Cohort(np.array([0]), np.array([1.0]))

    report = small_run({"budget.rounds_per_client": 2}, rule=first_only).report
    assert [each.drawn.tolist() for each in report.rounds] == [[0], [0], [1], [1], [2], [2]]
    with pytest.raises(ConfigError, match="distinct"):
        small_run(rule=lambda *_: Cohort(np.array([0, 0]), np.ones(2)))


def test_runs_on_a_shared_ledger_stop_at_its_total(small_run, tmp_path):
    path = tmp_path / "total.jsonl"
    settings = {"clients_per_round": 8, "budget": {"ledger": path, "total_epsilon": 4}}
    assert small_run(settings).report.stopped is None
    assert "shared ledger" in small_run(settings).report.stopped
    charges = Ledger.open(path).charges
    with pytest.raises(ConfigError, match="used up"):
        small_run(settings)
    assert Ledger.open(path).charges == charges and 3.5 < Ledger.open(path).spend(0) <= 4


def test_a_total_too_small_for_one_round_is_refused_before_any_charge(small_run, tmp_path):
    path = tmp_path / "total.jsonl"
    with pytest.raises(ConfigError, match="too small"):
        small_run({"budget": {"ledger": path, "total_epsilon": 0.5}})
    assert Ledger.open(path).charges == 0


def test_a_delta_that_protects_nobody_is_refused(small_run):
    with pytest.raises(ConfigError, match=r"budget\.max_delta"):
        small_run({"budget.delta": 0.99})
    assert small_run({"budget": {"delta": 0.01, "max_delta": 0.01}}).report.guarantee.delta == 0.01


@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_randomized_response_sizes_give_a_useful_model(rate):
    settings = {"sizes.mechanism": "randomized_response", "training.sample_rate": rate}
    result = fedstas_dp.run(settings)
    assert result.accuracy > 0.7 and audit(result.report).holds
    assert min(each.rate for each in result.report.rounds) > rate / 2


def test_a_proximal_term_with_one_step_says_that_it_does_nothing(small_run, caplog):
    assert "proximal has no effect" in small_run({"training.proximal": 1}).report.notes[0]
    assert "proximal has no effect" in caplog.text
    assert not small_run({"training": {"proximal": 1, "steps": 2}}).report.notes


def test_sketches_too_large_to_hold_are_refused(small_run):
    clients = [(torch.ones(1, 4), torch.zeros(1).long()) for _ in range(5000)]
    with pytest.raises(ConfigError, match=r"sketch\.of"):
        small_run({"sketch.of": "gradient"}, model=torch.nn.Linear(4, 20_000), clients=clients)


def test_a_shared_ledger_refuses_another_partition(tmp_path):
    settings = {"rounds": 1, "budget": {"ledger": tmp_path / "total.jsonl", "total_epsilon": 9}}
    fedstas_dp.run(settings)
    fedstas_dp.run({**settings, "data.seed": 0}, seed=1)
    with pytest.raises(LedgerError, match="seed"):
        fedstas_dp.run(settings, seed=1)


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ({}, {"seed": 1}),
        ({"data.dirichlet_alpha": 0.1}, {"data.label_column": "b", "data.drop_columns": "y,site"}),
        ({"data.client_column": "site", "data.drop_columns": "b"}, {"data.seed": 1}),
    ],
)
def test_a_shared_ledger_refuses_tables_whose_rows_moved(tmp_path, first, change):
    rows = [f"{k % 7},{k % 3 % 2},{k % 2},s{k % 5}" for k in range(300)]
    (tmp_path / "rows.dat").write_text("\n".join(["a,b,y,site", *rows]))
    data = {"name": "table", "path": tmp_path / "rows.dat", "public_fraction": 0.2}
    settings = {
        "rounds": 1,
        "data": {**data, "label_column": "y", "drop_columns": "b,site"},
        "budget": {"ledger": tmp_path / "total.jsonl", "total_epsilon": 9},
        **first,
    }
    fedstas_dp.run(settings)
    fedstas_dp.run(settings, model="mlp")
    with pytest.raises(LedgerError, match="other records"):
        fedstas_dp.run(settings, **change)


def test_a_shared_total_retires_clients_one_by_one(small_run, blobs, tmp_path):
    budget = {"gate": "filter", "ledger": tmp_path / "total.jsonl", "total_epsilon": 1}
    clients = blobs([300, 400, 500, 600, 800, 1000, 1200, 1500])
    report = small_run(
        {"rounds": 60, "budget": budget, "input_statistics": False}, clients=clients
    ).report
    assert "no client can pay" in report.stopped and audit(report).holds


def test_plan_reads_no_data_and_loads_no_torch():
    script = """
import sys
from fedstas_dp.cli import main
main(["plan", "--json", "--set", "data.name=mnist", "input_statistics=false",
      "data.path=/no/such/folder"])
assert "torch" not in sys.modules and "sklearn" not in sys.modules
"""
    plan = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    parts = [plan["size_reports"], *plan["statistics"].values(), plan["sketches"], plan["updates"]]
    split, noise = [part["epsilon"] for part in parts], plan["updates"]["step_noise"]
    assert noise["local"] / noise["central"] == pytest.approx(np.sqrt(10), rel=0.01)
    assert noise["distributed"] / noise["central"] == pytest.approx(np.sqrt(10 / 9), rel=0.01)
    assert 2.99 < sum(split) <= 3 and plan["assumed_client_size"] == 600
    assert plan["size_reports"]["estimate_std"] == pytest.approx(np.sqrt(10 * 2) / 0.06, rel=0.01)
