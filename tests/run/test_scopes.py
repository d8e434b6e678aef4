"""Whole runs under each trust model and unit."""

import numpy as np
import pytest
import torch

import fedstas_dp
from fedstas_dp.client.site import Site
from fedstas_dp.engine import simulate
from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.federation import Reply
from privacy import Ledger, LedgerError, audit

TRUST = ["local", "distributed", "central"]


def with_persons(clients, rows=2):
    return [
        (x, y, [f"patient-{k}-{i // rows}" for i in range(len(y))])
        for k, (x, y) in enumerate(clients)
    ]


@pytest.mark.parametrize("trust", TRUST)
@pytest.mark.parametrize("unit", ["record", "person", "client"])
@pytest.mark.parametrize("gate", ["auto", "filter"])
def test_each_combination_learns_and_passes_its_audit(
    small_run, blobs, tmp_path, trust, unit, gate
):
    clients = blobs([40] * 300)
    settings = {"trust": trust, "unit": unit, "clients_per_round": 150, "budget.gate": gate}
    clients = with_persons(clients) if unit == "person" else clients
    result = small_run(settings, clients=clients, out=tmp_path)
    promise, held = result.report.promise, {o.name: o.guarantee for o in result.report.observers}
    assert audit(tmp_path).holds and (promise.unit, promise.trust) == (unit, trust)
    assert result.accuracy > 0.85
    assert result.report.masks == ("simulated" if trust == "distributed" else None)
    assert (held["server"] is None) == (trust == "central")
    assert (held["everyone_else"] == result.report.guarantee) == (trust == "local")
    assert not any(b"patient" in path.read_bytes() for path in tmp_path.glob("*.*"))


@pytest.mark.parametrize("weighting", ["size", "client"])
def test_a_joint_sum_weighs_clients_as_separate_replies_do(small_run, blobs, weighting):
    settings = {"budget.epsilon": 1e6, "selection.weighting": weighting, "noise_seed": 1}
    clients = blobs([30, 60, 100, 200, 400, 50, 70, 90])
    settings |= {"training.learning_rate": 1, "selection.rule": "size"}
    local, *joint = (small_run(settings, clients=clients, trust=t).model.weight for t in TRUST)
    for weight in joint:
        torch.testing.assert_close(weight, local, atol=2e-3, rtol=0)


def test_a_person_at_several_sites_is_paid_for_at_each(small_run, blobs):
    clients = with_persons(blobs([100] * 8))
    settings = {"unit": "person", "clients_per_round": 8, "sizes.sets_rate": False}
    settings["input_statistics"] = False
    one, three = (small_run(settings, clients=clients, sites_per_person=k).report for k in (1, 3))
    sizes, updates = ([r.charges[at].mechanism for r in (one, three)] for at in (0, -1))
    assert sizes[1].epsilon == pytest.approx(sizes[0].epsilon / 3)
    assert updates[1].noise_multiplier == pytest.approx(
        updates[0].noise_multiplier * 3**0.5, rel=1e-3
    )
    assert abs(one.charges[0].released.mean() - 50) < 45  # Persons, not rows.


def test_secret_cohorts_earn_credit_and_show_nobody(small_run, blobs):
    settings = {"unit": "client", "rounds": 20, "clients_per_round": 10, "input_statistics": False}
    central, local = (
        small_run(settings, clients=blobs([5] * 100), trust=t) for t in ("central", "local")
    )
    assert {len(each.drawn) for each in central.report.rounds} == {100}
    assert {charge.mechanism.rate for charge in central.report.charges} == {0.1}
    assert {charge.mechanism.rate for charge in local.report.charges} == {1.0}
    assert {c.channel for r in (central, local) for c in r.report.charges} == {"update"}


def test_the_clip_of_a_client_update_moves_to_the_median(small_run, blobs, monkeypatch):
    bounds = []

    class Watched(Site):
        def ask(self, request, broadcast):
            bounds.append(request.bound)
            return super().ask(request, broadcast)

    monkeypatch.setattr(simulate, "Site", Watched)
    settings = {"unit": "client", "trust": "central", "rounds": 40, "clients_per_round": 50}
    settings["input_statistics"] = False
    settings |= {"budget.epsilon": 50, "training": {"steps": 1, "learning_rate": 0.01}}
    small_run({**settings, "server.learning_rate": 1e-9}, clients=(clients := blobs([20] * 50)))
    lengths = []
    for inputs, labels in clients:
        residual = 0.5 - torch.nn.functional.one_hot(labels, 2)
        gradient = residual.T @ torch.cat([inputs, torch.ones(20, 1)], 1) / 20
        lengths.append(0.01 * float(gradient.norm()))
    assert bounds[0] > 20 * np.median(lengths)
    assert bounds[-1] == pytest.approx(np.median(lengths), rel=0.2)


@pytest.mark.parametrize("gate", ["auto", "filter", "plan"])
def test_a_failed_member_abandons_the_attempt_which_stays_charged(small_run, monkeypatch, gate):
    failed = []

    class Failing(Site):
        def ask(self, request, broadcast):
            for reply in super().ask(request, broadcast):
                if request.channel == "update" and request.round == 2 and not failed:
                    failed.extend(request.clients.tolist())
                    reply = Reply(request.clients[1:], reply.values[:0])
                yield reply

    monkeypatch.setattr(simulate, "Site", Failing)
    report = small_run({"trust": "distributed", "budget.gate": gate}).report
    lost = [report.charges[at] for at in report.lost_charges]
    assert sorted(k for charge in lost for k in charge.clients) == failed
    assert failed[0] not in report.rounds[1].drawn and len(report.rounds) == 6
    assert audit(report).holds


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"trust": "distributed", "training.steps": 2}, "training.steps = 1"),
        ({"trust": "central", "training.steps": 2}, 'trust = "local"'),
        ({"trust": "central", "preset": "paper"}, 'trust = "local"'),
        ({"unit": "client", "selection.rule": "size"}, '"uniform"'),
        ({"unit": "client", "data.public_fraction": 0.2}, "another unit"),
        ({"trust": "distributed", "clients_per_round": 3, "colluders": 3}, "lower colluders"),
        ({"unit": "person"}, "data.person_column"),
    ],
)
def test_a_combination_with_no_proof_is_refused_before_any_data_is_read(tmp_path, settings, advice):
    data = {"name": "npz", "path": tmp_path / "absent.npz"}
    with pytest.raises(fedstas_dp.InputError, match=advice):
        fedstas_dp.run({"data": data, **settings})


def test_a_shared_ledger_holds_one_unit_and_no_weaker_trust(small_run, tmp_path):
    settings = {"budget": {"ledger": tmp_path / "total.jsonl", "total_epsilon": 30}}
    small_run(settings, trust="distributed")
    small_run(settings, trust="local")
    for weaker in {"trust": "central"}, {"unit": "client"}:
        with pytest.raises((LedgerError, ConfigError), match=r"unit|trust"):
            small_run(settings, **weaker)


def test_a_shared_ledger_levels_persons_whatever_their_rows(small_run, blobs, tmp_path):
    """A person at two clients is cut back to one. No later run may show that they were there."""
    left = []
    for shared in (False, True):
        clients, path = with_persons(blobs([100] * 8)), tmp_path / f"{shared}.jsonl"
        clients[1][2][0] = clients[0][2][0] if shared else "somebody else"
        budget = {"ledger": path, "total_epsilon": 9, "rounds_per_client": 3, "gate": "gaussian"}
        settings = {"unit": "person", "preset": "fedavg", "rounds": 1, "budget": budget}
        small_run(settings, clients=clients)
        first = Ledger.open(path).filter_balances()
        small_run(settings, clients=clients)
        left.append(Ledger.open(path).filter_balances())
        assert first.max() > first.min() and left[-1].max() < first.min()
    np.testing.assert_allclose(*left, rtol=0.05)


def test_units_that_the_files_would_not_keep_are_refused(tmp_path):
    for name in "abc":
        rows = (f"{name}{k // 2},{k % 7},{k % 2}" for k in range(40))
        (tmp_path / f"{name}.csv").write_text("\n".join(["id,x,y", *rows]))
    data = {"name": "table", "path": tmp_path, "label_column": "y", "labels": [0, 1]}
    data |= {"person_column": "id", "columns": {"x": {"range": [0, 7]}}}
    with pytest.raises(fedstas_dp.InputError, match=r"data\.client_names"):
        fedstas_dp.run({"data": data}, unit="person")
    for more in {"clients": 5}, {"path": tmp_path / "a.csv"}:
        with pytest.raises(ConfigError, match="no real holder"):
            fedstas_dp.run({"data": data | more}, unit="client")
    simulated = data | {"path": tmp_path / "a.csv", "clients": 5}
    report = fedstas_dp.run({"data": simulated}, unit="client", rounds=1).report
    assert "clients are simulated" in report.not_protected[-1]


def test_a_person_who_is_also_in_the_test_set_is_refused(small_run, blobs):
    clients = with_persons(blobs([10] * 8))
    with pytest.raises(fedstas_dp.InputError, match="Split the data by person"):
        small_run(clients=clients, test=clients[3], unit="person")


def test_a_missing_label_does_not_change_the_task(small_run, blobs):
    clients = [(inputs, labels.float()) for inputs, labels in blobs([10] * 8)]
    clients[0][1][0] = torch.nan
    with pytest.raises(fedstas_dp.InputError, match="missing label"):
        small_run(clients=clients, test=None)


def test_a_dataset_of_ones_own_gets_input_statistics(small_run, blobs):
    class Rows(torch.utils.data.Dataset):
        def __init__(self, inputs, labels):
            self.rows = list(zip(inputs * 255, labels, strict=True))

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, at):
            return self.rows[at]

    *clients, test = (Rows(*pair) for pair in blobs([200] * 4))
    result = small_run({"input_statistics": True}, clients=clients, test=test)
    assert result.accuracy > 0.85 and "taken as given" in result.report.not_protected[0]


def test_a_new_column_with_gaps_makes_no_other_row_public(tmp_path, caplog):
    data = {"name": "table", "path": tmp_path / "rows.csv", "label_column": "y"}
    budget = {"ledger": tmp_path / "total.jsonl", "total_epsilon": 9}
    settings = {"rounds": 1, "data": data | {"public_fraction": 0.2}, "budget": budget}
    data["path"].write_text("\n".join(["x,y", *(f"{k / 7},{k % 2}" for k in range(300))]))
    before = fedstas_dp.run(settings).report.performance.units
    rows = (f"{k / 7},{k % 2},{'' if k % 3 else k / 9}" for k in range(300))
    data["path"].write_text("\n".join(["x,y,z", *rows]))
    settings["data"]["drop_columns"] = "z"
    assert fedstas_dp.run(settings).report.performance.units < 0.8 * before
    assert "stay private" in caplog.text
