import json
import shutil
from importlib import resources

import jsonschema
import numpy as np
import pytest

from fedstas_dp.client.site import Site
from privacy import audit
from privacy.report import json_schema

EACH_ROUND = {"sizes.mechanism": "randomized_response", "selection.weighting": "client"}
VARIANTS = [
    {"budget.gate": "plan", "training.sample_rate": 0.5},
    {"budget.gate": "filter", "sketch.every": 2},
    EACH_ROUND,
    {"training.dp_sgd": False, "budget.covers": "size_reports"},
    {"budget.gate": "gaussian"},
]
SHIPPED = json.loads((resources.files("privacy") / "report.schema.json").read_text())


def assert_sound(report):
    verdict = audit(report)
    assert verdict.arithmetic_holds, verdict
    assert verdict.holds == (report.guarantee is not None)


def test_every_kind_of_run_passes(document, audited, any_run):
    report = document(any_run)
    verdict = audited(report)
    assert verdict.arithmetic_holds, verdict
    assert verdict.holds == (any_run not in ("paper", "plain", "seeded"))
    assert verdict.figures.largest_spend == pytest.approx(max(report["spends"]), rel=1e-8)
    jsonschema.validate(report, SHIPPED)


def test_the_shipped_schema_is_the_models():
    """After a change to a model, write `json.dumps(json_schema(), indent=1)` to the file."""
    assert json_schema() == SHIPPED


def test_the_schema_refuses_what_the_model_does(document):
    report = document()
    report["charges"][-1]["mechanism"]["rate"] = 1.5
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, SHIPPED)


@pytest.mark.parametrize(
    ("name", "covered"), [("paper", "size reports only"), ("seeded", "every release")]
)
def test_a_report_with_no_guarantee_says_what_it_covers(document, audited, name, covered):
    verdict = audited(document(name))
    headline = str(verdict).splitlines()[0]
    assert headline.startswith("NO GUARANTEE: the arithmetic holds") and covered in headline
    assert verdict.guarantee is None and [f.field for f in verdict.findings] == ["guarantee"]


def test_a_run_that_stopped_early_is_among_them(document):
    assert document("worn out")["stopped"] and document("fixed noise")["stopped"]


def interrupt(monkeypatch, channel, number):
    """Crash once, after this round's charge and before the server has used it."""
    ask, pending = Site.ask, [True]

    def crashing(self, request, broadcast):
        yield from ask(self, request, broadcast)
        if (request.channel, request.round) == (channel, number) and pending and pending.pop():
            raise KeyboardInterrupt

    monkeypatch.setattr(Site, "ask", crashing)


@pytest.mark.parametrize("settings", VARIANTS[:3])
@pytest.mark.parametrize(("channel", "number"), [("sketch", 1), ("update", 3)])
def test_a_resumed_run_passes(small_run, tmp_path, monkeypatch, settings, channel, number):
    interrupt(monkeypatch, channel, number)
    with pytest.raises(KeyboardInterrupt):
        small_run(settings, out=tmp_path)
    report = small_run(settings, out=tmp_path, resume=True).report
    assert report.lost_charges
    assert_sound(report)


@pytest.mark.parametrize("name", ["statistic", "distributed"])
@pytest.mark.parametrize(("channel", "number"), [("mean_input", 0), ("update", 1), ("update", 3)])
def test_an_interrupted_run_passes_before_and_after_it_resumes(
    small_run, runs, tmp_path, monkeypatch, name, channel, number
):
    interrupt(monkeypatch, channel, number)
    with pytest.raises(KeyboardInterrupt):
        small_run(runs[name], out=tmp_path)
    verdict = audit(tmp_path)
    assert verdict.holds and verdict.figures.rounds == max(number - 1, 0), verdict
    report = small_run(runs[name], out=tmp_path, resume=True).report
    assert {report.charges[at].channel for at in report.lost_charges} == {channel}
    assert audit(tmp_path).holds


@pytest.mark.parametrize("name", ["distributed", "distributed, plan", "distributed, filter"])
def test_a_sum_that_is_tried_again_passes(small_run, runs, monkeypatch, name):
    """Client 0 never takes part in a sum, so each attempt with it is lost."""
    ask = Site.ask

    def failing(self, request, broadcast):
        for reply in ask(self, request, broadcast):
            fails = request.channel not in ("size", "sketch") and 0 in request.clients
            yield type(reply)(request.clients[1:], reply.values[:0]) if fails else reply

    monkeypatch.setattr(Site, "ask", failing)
    report = small_run(runs[name]).report
    assert report.lost_charges and report.rounds
    assert_sound(report)


def test_a_last_cohort_with_fewer_shares_passes(small_run, runs):
    settings = {"budget.epsilon": 1000.0, "budget.rounds_per_client": 1, "clients_per_round": 3}
    report = small_run(runs["distributed, filter"] | settings).report
    assert report.charges[-1].mechanism.shares < report.gate.shares
    assert_sound(report)


def test_a_run_resumed_from_before_its_last_sketch_passes(small_run, tmp_path):
    out, settings = tmp_path / "run", {"sketch.every": 2}

    def on_round(metrics):
        if metrics.round == 1:
            shutil.copy(out / "private/checkpoint-1.safetensors", tmp_path / "old")
        if metrics.round == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        small_run(settings, out=out, on_round=on_round)
    shutil.copy(tmp_path / "old", out / "private/checkpoint-1.safetensors")
    report = small_run(settings, out=out, resume=True).report
    assert {report.charges[at].round for at in report.lost_charges} == {2, 3}
    assert_sound(report)


@pytest.mark.parametrize("settings", VARIANTS)
@pytest.mark.parametrize("crash", [False, True])
def test_late_and_silent_clients_pass(small_run, tmp_path, monkeypatch, settings, crash):
    """Two clients join after round 2, and client 0 never answers a request for an update."""
    ask, finished = Site.ask, []

    def patchy(self, request, broadcast):
        if request.channel == "size" and settings is EACH_ROUND:
            request = request.model_copy(update={"clients": request.clients[1:]})
        for reply in ask(self, request, broadcast):
            keep = (reply.clients != 0) | (request.channel != "update")
            index = None if reply.index is None else reply.index[keep]
            yield type(reply)(reply.clients[keep], reply.values[keep], index)

    monkeypatch.setattr(Site, "ask", patchy)
    monkeypatch.setattr(Site, "reachable", lambda self: np.arange(8) < 6 + 2 * (len(finished) > 1))
    arguments = {"out": tmp_path, "on_round": finished.append, "clients_per_round": 6}
    if crash:
        interrupt(monkeypatch, "update", 3)
        with pytest.raises(KeyboardInterrupt):
            small_run(settings, **arguments)
    report = small_run(settings, resume=crash, **arguments).report
    assert any(len(each.missing) for each in report.rounds)
    assert any(charge.channel == "size" and charge.round for charge in report.charges)
    assert_sound(report)


@pytest.mark.parametrize("settings", VARIANTS[:2])
def test_a_run_with_no_rounds_passes(small_run, monkeypatch, settings):
    calls = []
    monkeypatch.setattr(
        Site, "reachable", lambda _: np.full(8, not calls.append(0) and calls == [0])
    )
    report = small_run(settings).report
    assert not report.rounds
    assert_sound(report)


def test_runs_on_a_shared_total_pass(small_run, tmp_path):
    settings = {"budget.ledger": str(tmp_path / "total"), "budget.total_epsilon": 3.7, "rounds": 20}
    first, second = small_run(settings).report, small_run(settings).report
    assert sum(second.spends) < sum(first.spends)
    assert_sound(first)
    assert_sound(second)


def test_spends_from_slightly_other_numerics_pass(document, audited):
    report = document()
    report["spends"] = [spend * 1.001 for spend in report["spends"]]
    assert audited(report).holds
