"""Private evaluation: who is held out, what is charged, and whether the stated errors are true."""

import csv
import json

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn import metrics
from torch import nn

import fedstas_dp
import privacy
from fedstas_dp.client.site import Site
from fedstas_dp.client.task import Task
from fedstas_dp.data.holdout import held_out
from fedstas_dp.data.records import from_clients
from fedstas_dp.protocol.federation import Broadcast
from fedstas_dp.protocol.requests import EvaluationRequest, count_weights
from fedstas_dp.server import holdout, scores
from fedstas_dp.server.planner import initial_plan, make_plan
from fedstas_dp.server.progress import Progress
from privacy import Budget, Gaussian, Ledger, Scope, Unprotected

HOLDOUT = {"evaluation": {"holdout": 0.25}}
IDENTITY = Broadcast(torch.ones(1))


def site_of(clients, fraction=0.25, module=None, unit="record", **options):
    """A site whose model passes on its one input, and its records."""
    data = from_clients(clients, unit=unit)
    records = held_out(data.records, fraction, 0)
    loss = None if records.targets.is_floating_point() or module else nn.BCEWithLogitsLoss()
    like, module = (records.inputs, records.targets), module or nn.Linear(1, 1, bias=False)
    task = Task(fedstas_dp.Config(), data.public, like, module, loss)
    ledger = Ledger(Budget(epsilon=1e6, delta=1e-5), len(clients), scope=Scope(unit=unit))
    return Site(records, task, ledger, allow_unprotected=True, **options), records


def exact_counts(site, channel, knots, reading="logits", outputs=1, state=IDENTITY, clip=None):
    weights = np.array(count_weights(channel, reading, outputs, len(knots)))
    request = EvaluationRequest(
        round=1,
        clients=[0],
        channel=channel,
        mechanism=Gaussian(noise_multiplier=0.01, clip=clip) if clip else Unprotected(),
        width=len(weights),
        reading=reading,
        knots=tuple(knots),
    )
    return next(site.ask(request, state)).values[0].astype(float) / (1 if clip else weights)


def rare_outcome(rows, spread, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(-3 - spread**2 / 3, spread, rows)
    return logits[:, None].astype(np.float32), (rng.random(rows) < expit(logits)).astype(int)


def covered(spread, noise, understated=1.0, trials=120):
    """How often the AUC's interval holds the exact one, with the server's own choice of knots."""
    site, records = site_of([rare_outcome(20_000, spread)])
    held = records.held_out
    true = metrics.roc_auc_score(records.targets[held], records.inputs[held, 0])
    config = fedstas_dp.load_config(HOLDOUT)
    progress, rng = Progress(), np.random.default_rng(1)
    server = holdout.Holdout(
        make_plan(config, initial_plan(config, 1, None)), progress, "logits", 1
    )
    histogram, counted, hits = exact_counts(site, "evaluation_range", server._grid), {}, 0
    for _ in range(trials):
        noisy = histogram + rng.normal(0, 2 * noise, len(histogram))
        arrays = {"evaluation_range": np.stack([noisy, 0 * noisy + 2 * noise])}
        progress.save("evaluation", holdout.Saved(0, arrays))
        if (knots := tuple(server._knots())) not in counted:
            counted[knots] = exact_counts(site, "evaluation", knots)
        counts = counted[knots] + rng.normal(0, noise, 2 * len(knots))
        found = scores.of_classes(scores.with_copies(counts, noise * understated), np.array(knots))
        low, high = found.scores["auc"].interval
        hits += low <= true <= high
    return hits / trials


@pytest.mark.parametrize(("spread", "noise"), [(0.7, 10), (0.3, 5), (2, 5), (1, 0.1)])
def test_the_aucs_interval_covers_the_exact_one_at_its_stated_rate(spread, noise):
    # At a true rate of 95%, 120 trials fall under 89% about once in 300 seeds.
    assert covered(spread, noise) >= 0.89


def test_an_interval_from_half_the_noise_fails_that_test():
    assert covered(0.7, 10, understated=0.5) < 0.85


def test_noiseless_counts_give_scikit_learns_scores():
    site, records = site_of([rare_outcome(20_000, 2)])
    held = records.held_out
    logits, labels = records.inputs[held, 0].numpy(), records.targets[held].numpy()
    knots = holdout._even(-13, 5, 64)
    found = scores.of_classes(exact_counts(site, "evaluation", knots)[None], knots)
    assert {name: score.value for name, score in found.scores.items()} == pytest.approx(
        {
            "auc": metrics.roc_auc_score(labels, logits),
            "accuracy": metrics.accuracy_score(labels, logits > 0),
            "log_loss": metrics.log_loss(labels, expit(logits)),
            "mean_prediction": float(expit(logits).mean()),
            "mean_outcome": float(labels.mean()),
        },
        abs=1e-3,
    )
    assert all(abs(p.predicted - p.observed.value) < 0.03 for p in found.calibration)


@pytest.mark.parametrize("true", [0, 1e-4, 0.01, 0.2])
def test_noise_never_makes_a_regression_look_exact(true):
    counts, noise = 1000 * np.array([1, 0, 0, 2 * 0.3 - 1, 2 * true - 1]), np.full(5, 15.0)
    draws = np.random.default_rng(1).normal(0, noise, (200, 5))
    draws[0, -1], hits = -60 * noise[-1], 0
    for draw in draws:
        found = scores.of_values(scores.with_copies(counts + draw, noise), np.array([-2.0, 2]))
        rmse, r2 = found.scores["rmse"], found.scores["r2"]
        assert rmse.interval[0] < rmse.value < rmse.interval[1] and rmse.error > 0
        assert r2.interval[0] < r2.value < 1 and r2.error > 0
        hits += rmse.interval[0] <= 2 * true**0.5 <= rmse.interval[1]
    assert hits >= 0.91 * len(draws)


def test_noise_never_makes_a_classifier_look_exact():
    counts = scores.with_copies(np.array([500.0, -30, -30, 500]), np.full(4, 5.0))
    found = scores.of_classes(counts, np.array([-9.0, 9])).scores
    assert found["accuracy"].interval[0] < found["accuracy"].value < 1
    assert found["auc"].value < 1 and found["log_loss"].value > 0


def test_a_regression_is_scored_in_the_labels_units(small_run):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(24_000, 4)).astype(np.float32)
    targets = (3 + inputs[:, 0] + rng.normal(size=24_000)).astype(np.float32)
    clients = [(inputs[k::2], targets[k::2]) for k in range(2)]
    held = held_out(from_clients(clients).records, 0.25, 0)
    test = held.inputs[held.held_out] + 1e-5, held.targets[held.held_out]  # Copies are refused.
    settings = {**HOLDOUT, "clients_per_round": 2, "rounds": 20, "noise_seed": 0}
    result = small_run(settings, model=nn.Linear(4, 1), clients=clients, test=test)
    predicted = result.predict(test[0])["prediction"]
    assert result.scores["r2"] == pytest.approx(metrics.r2_score(test[1], predicted))
    assert result.scores["rmse"] == pytest.approx(
        metrics.root_mean_squared_error(test[1], predicted)
    )
    for name, score in result.report.performance.scores.items():
        assert abs(score.value - result.scores[name]) < 4 * score.error < 0.25, name


@pytest.mark.parametrize("unit", ["record", "person", "client"])
@pytest.mark.parametrize("outputs", [1, 2, 5])
def test_one_unit_moves_the_counts_by_at_most_the_clip(unit, outputs):
    rng, module = np.random.default_rng(0), nn.Linear(1, outputs, bias=False)
    inputs = rng.choice([0.5, -2, 40, np.nan], (24, 1)).astype(np.float32)  # Many exact copies.
    targets = rng.choice([0.0, 1, -9] if outputs == 1 else [0, 1], 24)
    columns = (inputs, targets, np.arange(24) // 3)[: 2 + (unit == "person")]
    reading, state = "logits" if outputs > 1 else "value", Broadcast(torch.arange(1.0, outputs + 1))

    def counts(rows):
        clients = [tuple(c[rows] for c in columns), tuple(c[:0] for c in columns)]
        site, _ = site_of(clients, 0.5, module, unit, noise_seed=0)
        return exact_counts(site, "evaluation", [-3, 0, 3], reading, outputs, state, clip=1.0)

    size, rows = {"record": 1, "person": 3, "client": 24}[unit], np.arange(24)
    whole = counts(rows)
    moved = [np.linalg.norm(counts(rows // size != k) - whole) for k in range(min(24 // size, 8))]
    assert 0.2 < max(moved) <= 1 + 1e-5


def test_counts_come_from_one_record_at_a_time_and_without_dropout():
    class Mixing(nn.Linear):
        def forward(self, inputs):
            mixed = inputs if self.training else inputs + 9 * (inputs - inputs.mean())
            return super().forward(nn.functional.dropout(mixed, 0.5, self.training))

    clients, state = [rare_outcome(200, 1)], Broadcast(torch.tensor([0.0, 1]))
    sites = (site_of(clients, module=layer(1, 2, bias=False))[0] for layer in (Mixing, nn.Linear))
    assert np.allclose(
        *(exact_counts(s, "evaluation", [-6, -3, 0], outputs=2, state=state) for s in sites)
    )


def test_a_label_between_0_and_1_counts_in_part_for_each_class():
    def counts(label):
        site, _ = site_of([(torch.zeros(40, 1), torch.full((40,), label))], 0.5, noise_seed=0)
        return exact_counts(site, "evaluation", [-3, 0, 3])

    assert np.allclose(counts(0.25), 0.75 * counts(0.0) + 0.25 * counts(1.0), atol=1e-3)
    assert counts(0.25).sum() > 1


def test_removing_a_unit_moves_no_other_in_or_out_of_the_holdout():
    rng = np.random.default_rng(0)
    inputs, labels, persons = rng.integers(6, size=(3, 300))
    whole = [
        (inputs[own, None], labels[own], persons[own] * 9 + labels[own])
        for own in np.split(np.arange(300), 2)
    ]

    def held(clients, unit):
        records = held_out(from_clients(clients, unit=unit, sites_per_person=2).records, 0.3, 0)
        owners = np.arange(len(records.targets)) >= records.offsets[1]
        rows = np.column_stack([owners, records.inputs, records.targets, records.held_out])
        return np.bincount(rows @ [72, 12, 2, 1], minlength=144)

    for row in range(40):
        less = [tuple(np.delete(column, row, 0) for column in whole[0]), whole[1]]
        assert np.abs(held(whole, "record") - held(less, "record")).sum() == 1
    less = [tuple(column[ids != 10] for column in (x, y, ids)) for x, y, ids in whole]
    gone = held(whole, "person") - held(less, "person")
    assert gone.min() == 0 and len({at % 2 for at in np.flatnonzero(gone)}) == 1


def test_held_out_rows_are_not_trained_on(small_run, blobs):
    def weights(flipped):
        data = from_clients(blobs([100] * 8))
        rows = held_out(data.records, 0.25, 0).held_out == flipped
        data.records.targets[rows] = 1 - data.records.targets[rows]
        return small_run({**HOLDOUT, "noise_seed": 0}, clients=data, test=None).model.weight

    plain = small_run({**HOLDOUT, "noise_seed": 0}).model.weight
    assert torch.equal(weights(True), plain) and not torch.equal(weights(False), plain)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trust": "distributed"},
        {"trust": "central", "unit": "client"},
        {"selection": {"rule": "rotation"}, "rounds": 16},
        {"budget": {"gate": "filter", "rounds_per_client": 2}, "rounds": 30},
        {"budget": {"gate": "plan"}, "training": {"sample_rate": 0.3}},
    ],
)
def test_every_client_can_pay_for_the_evaluation_once(small_run, tmp_path, settings):
    result = small_run({**HOLDOUT, **settings}, test=None, out=tmp_path)
    final = [charge for charge in result.report.charges if "evaluation" in charge.channel]
    assert [len(charge.clients) for charge in final] == [8, 8] and not result.report.lost_charges
    assert {c.name for c in result.report.channels if c.summed and c.asked == "final"} == (
        {"evaluation", "evaluation_range"} if "trust" in settings else set()
    )
    assert privacy.audit(tmp_path).holds
    again = small_run({**HOLDOUT, **settings}, test=None, out=tmp_path, resume=True)
    assert again.report.charges == result.report.charges
    assert again.report.performance == result.report.performance


def test_the_scores_reach_the_summary_the_table_and_the_page(small_run, blobs, tmp_path):
    result = small_run(HOLDOUT, clients=blobs([2000] * 4), test=None, out=tmp_path)
    last = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))[-1]
    auc = result.report.performance.scores["auc"]
    assert (float(last["auc"]), float(last["auc_error"])) == (auc.value, auc.error)
    assert auc.value > 0.85 and result.accuracy > 0.85 and 0.45 < result.majority < 0.6
    assert auc.text(".3f") in str(result)
    assert auc.text(".3f") in (tmp_path / "report.html").read_text()

    report = json.loads((tmp_path / "report.json").read_text())
    report["charges"][-1]["round"] = 2
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert not privacy.audit(tmp_path).holds


@pytest.mark.parametrize("channel", ["evaluation_range", "evaluation"])
def test_counts_that_were_paid_for_and_lost_are_not_asked_again(
    small_run, tmp_path, monkeypatch, channel
):
    def crash(self, request, broadcast, ask=Site.ask):
        replies = list(ask(self, request, broadcast))
        if request.channel == channel:
            raise KeyboardInterrupt
        return replies

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Site, "ask", crash)
        small_run(HOLDOUT, out=tmp_path)
    assert privacy.audit(tmp_path).holds
    report = small_run(HOLDOUT, out=tmp_path, resume=True).report
    assert [c.channel for c in report.charges[-2:]] == ["evaluation_range", "evaluation"]
    assert [report.charges[at].channel for at in report.lost_charges] == [channel]
    assert ("did not arrive" in str(report)) == (channel == "evaluation")
    assert privacy.audit(tmp_path).holds


def test_the_evaluation_of_an_earlier_model_is_not_shown_for_a_later_one(small_run, tmp_path):
    stopped = small_run(HOLDOUT, out=tmp_path, callback=lambda _, row: row.round == 2)
    assert stopped.report.performance.units > 0 and privacy.audit(tmp_path).holds
    report = small_run(HOLDOUT, out=tmp_path, resume=True).report
    assert len(report.rounds) == 6 and privacy.audit(tmp_path).holds
    assert report.performance != stopped.report.performance and len(report.lost_charges) == 2


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    ("factor", "words"),
    [(None, "None"), (-0.02, "no better"), (-9, "diverged"), (np.nan, "finite")],
)
def test_a_bad_model_says_so(small_run, blobs, private, factor, words):
    good = torch.tensor([-1.0] * 4 + [1.0] * 4 + [0, 0])
    settings = {"evaluation": {"holdout": 0.5 * private}, "server": {"average": 0}, "noise_seed": 0}
    result = small_run(
        {**settings, "rounds": 1},
        clients=blobs([3000] * 3),
        optimizer=lambda *_: good * (factor or 1),
    )
    assert words in str(result.report.performance.warning)


def test_public_scores_are_scikit_learns(small_run, blobs):
    result, (inputs, labels) = small_run(), blobs([400], 1)[0]
    chances = result.predict(inputs)["p_1"]
    assert result.scores["auc"] == pytest.approx(metrics.roc_auc_score(labels, chances))
    assert result.scores["log_loss"] == pytest.approx(metrics.log_loss(labels, chances), rel=1e-5)


def test_a_holdout_is_the_default_only_for_a_table_with_nothing_to_score_on():
    table = {
        "name": "table",
        "path": "a.csv",
        "label_column": "y",
        "columns": {"x": {"range": [0, 1]}},
    }
    sections = table, table | {"test_path": "b.csv"}, {}
    assert [fedstas_dp.Config(data=data).holdout for data in sections] == [0.2, 0, 0]


def test_a_holdout_is_refused_for_labels_that_it_cannot_count(small_run):
    clients = [(torch.zeros(5, 4), torch.zeros(5, 2)) for _ in range(3)]
    with pytest.raises(fedstas_dp.InputError, match="one class or one number"):
        small_run(HOLDOUT, clients=clients, test=None)
