"""Whole runs between the real server and real sites, over a transport that can be made to fail."""

import itertools
import json

import numpy as np
import pytest
import torch

import fedstas_dp
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.flower.client.report import compare, site_report
from fedstas_dp.flower.wire import Packet, ReplyHeader
from privacy import Ledger, Streams
from privacy.auditing import audit

EACH_ROUND = {
    "sizes.mechanism": "randomized_response",
    "selection.weighting": "client",
    "budget.size_share": 0.5,
}


class Killed(BaseException):
    pass


def lose_reply(answer):
    answer()


def kill_server(answer):
    answer()
    raise Killed


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 3, "data.size_skew": 1.0, "clients_per_round": 2, "sketch.centroids": 4},
        {"model": "mlp", "features": "dct", "training.steps": 2, "sketch.of": "gradient"},
        EACH_ROUND,
    ],
)
def test_repeatable_noise_gives_the_simulators_model(wires, settings):
    federation = wires({"noise_seed": 5, "budget.gate": "filter", **settings})
    result, simulated = federation.train(), fedstas_dp.run(federation.config)
    torch.testing.assert_close(result.model.state_dict(), simulated.model.state_dict())
    assert result.report.charges == simulated.report.charges
    assert federation.checked(result) == [0, 0, 0]
    assert result.report.guarantee is site_report(federation.folders[0]).guarantee is None
    assert not any("noise_seed" in packet.header for _, packet in federation.sent)


@pytest.mark.parametrize(
    "settings",
    [
        {"budget.epsilon": 0.5, "data.size_skew": 1.0},
        {"budget.size_share": 0.5, "budget.sketch_share": 0.3},
        {"budget.epsilon": 8.0, "training.steps": 10, "training.sample_rate": 0.02},
        {"rounds": 12, "clients_per_round": 1, "data.size_skew": 1.5, "selection.rule": "rotation"},
    ],
)
def test_a_site_budget_equal_to_the_runs_affords_the_run(wires, settings):
    federation = wires(settings)
    report = federation.train().report
    assert report.stopped is None
    assert not [note for note in report.notes if note.startswith("Site")]
    assert min(report.spends) > 0.9 * report.budget.epsilon


def test_spend_carries_over_to_the_next_run(wires, monkeypatch):
    labels = map(str, itertools.count())  # The noisy sizes set the price of a round.
    monkeypatch.setattr(
        "fedstas_dp.client.site.Streams",
        lambda clients: Streams.repeatable(itertools.islice(labels, clients)),
    )
    federation = wires(own={0: {"budget.epsilon": 10.0}, 1: {"budget.epsilon": 3.6}})
    federation.train()
    federation.out = federation.out.with_name("second")
    for site in range(3):
        federation.restart(site)
    with pytest.raises(RunError, match=r"'client-2' refused \(its own budget"):
        federation.train()
    report = federation.train(resume=True, allow_refusals=True).report
    assert [each.drawn.tolist() for each in report.rounds] == [[0, 1], [0], [0]]
    assert "Site 'client-1' used up its own budget in round 1." in report.notes
    assert "Site 'client-2' refused (its own budget cannot pay), 2 times." in report.notes
    assert report.spends[2] == 0
    own = [site_report(folder) for folder in federation.folders]
    assert [len(each.runs) for each in own] == [2, 2, 1]
    assert own[0].spend > 4 and all(each.spend <= each.budget.epsilon for each in own)
    assert not audit(federation.out / "report.json").findings


@pytest.mark.parametrize(("act", "unanswered"), [(lose_reply, 0), (lambda answer: None, 1)])
def test_a_silent_site_stays_charged_and_comes_back(wires, act, unanswered):
    federation = wires()
    federation.once(1, "update", 2, act)
    result = federation.train()
    assert [each.missing.tolist() for each in result.report.rounds] == [[], [1], []]
    assert "Site 'client-1' did not answer." in result.report.notes
    assert federation.checked(result) == [0, unanswered, 0]


def test_a_site_that_stays_silent_is_not_drawn_again(wires):
    federation = wires()

    def fall_silent(metrics):
        federation.meddle = lambda site, order, answer: None if site == 2 else answer()

    result = federation.train(on_round=fall_silent)
    assert [each.drawn.tolist() for each in result.report.rounds] == [[0, 1, 2], [0, 1, 2], [0, 1]]


def test_a_site_that_refuses_is_drawn_only_after_it_connects_anew(wires):
    federation = wires({"rounds": 4})
    federation.once(0, "update", 1, lambda answer: ReplyHeader(refused="failed").packet())
    result = federation.train(on_round=lambda metrics: metrics.round == 3 and federation.restart(0))
    assert [len(each.drawn) for each in result.report.rounds] == [3, 2, 2, 3]
    assert federation.checked(result) == [1, 0, 0]


def test_a_site_that_is_away_at_the_start_joins_later(wires):
    federation = wires()
    del federation.connections[2]
    result = federation.train(on_round=lambda metrics: federation.restart(2))
    assert [len(each.drawn) for each in result.report.rounds] == [2, 3, 3]
    assert federation.checked(result) == [0, 0, 0]


def test_a_lost_size_is_sent_again_at_no_cost(wires):
    federation = wires()
    federation.once(0, "size", 0, lose_reply)
    result = federation.train()
    assert len(result.report.rounds[0].drawn) == 3
    assert federation.checked(result) == [0, 0, 0]


@pytest.mark.parametrize("settings", [{}, EACH_ROUND])
def test_a_size_that_never_arrives_is_charged(wires, settings):
    federation = wires(settings)

    def meddle(site, order, answer):
        return lose_reply(answer) if (site, order["channel"]) == (0, "size") else answer()

    federation.meddle = meddle
    result = federation.train()
    assert result.report.spends[0] > 0
    assert federation.checked(result) == [3 if settings else 0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "channel", "number"),
    [({}, "size", 0), ({}, "sketch", 1), ({}, "update", 2), (EACH_ROUND, "size", 2)],
)
def test_a_killed_server_resumes_and_shows_all_that_sites_spent(wires, settings, channel, number):
    federation = wires(settings)
    federation.once(1, channel, number, kill_server)
    with pytest.raises(Killed):
        federation.train()
    federation.restart(1)
    result = federation.train(resume=True)
    assert len(result.report.rounds) >= 2
    assert federation.checked(result)[:2] == [0, 0]
    assert [len(site_report(folder).runs) for folder in federation.folders] == [1, 1, 1]


def test_a_size_sent_as_the_server_died_is_charged_though_the_site_never_returns(wires):
    federation = wires()
    federation.once(0, "size", 0, kill_server)
    with pytest.raises(Killed):
        federation.train()
    del federation.connections[0]
    result = federation.train(resume=True)
    assert result.report.spends[0] > 0
    assert federation.checked(result) == [0, 0, 0]


SPOILED = [
    ("size", 0, {"values": np.array([2**62])}),
    ("size", 0, {"values": np.array([1.5])}),
    ("sketch", 1, {"index": np.full(10, 4, np.uint8)}),
    ("sketch", 1, {"index": np.zeros(10, np.int64)}),
    ("sketch", 1, {"values": np.full(4, np.inf, np.float32)}),
    ("update", 1, {"values": np.full(650, np.nan, np.float32)}),
    ("update", 2, {"values": np.full(650, 3e38, np.float32)}),
    ("update", 3, {"values": np.zeros((1, 650), np.float32)}),
    ("update", 4, {"values": np.zeros(650, np.float64)}),
    ("update", 5, {"index": np.zeros(650, np.uint8)}),
]


@pytest.mark.parametrize("cases", [SPOILED[::2], SPOILED[1::2], SPOILED[3:4]])
def test_malformed_replies_are_rejected(wires, cases):
    federation = wires({"rounds": 5, "sketch.centroids": 4})
    pending = {(at % 3, *case[:2]): case[2] for at, case in enumerate(cases)}

    def meddle(site, order, answer):
        header, arrays = answer()
        return Packet(header, arrays | pending.pop((site, order["channel"], order["round"]), {}))

    federation.meddle = meddle
    result = federation.train()
    failures = json.loads((federation.out / "private" / "federation.json").read_text())["failures"]
    assert sum(each["sent a malformed reply"] for each in failures.values()) == len(cases)
    assert all(weight.abs().max() < 1e3 for weight in result.model.parameters())
    assert federation.checked(result) == [0, 0, 0]


def test_text_from_a_site_reaches_no_report(wires):
    federation = wires()
    federation.once(0, "update", 1, lambda answer: Packet('{"refused": "<b>row 7"}', {}))
    assert federation.train().report.rounds[0].missing.tolist() == [0]
    assert "row 7" not in (federation.out / "report.json").read_text()


def test_a_run_with_no_site_spends_nothing(wires):
    federation = wires()
    federation.connections.clear()
    with pytest.raises(RunError, match="no site is ready"):
        federation.train()
    assert Ledger.open(federation.out / "private" / "ledger.jsonl").charges == 0


def test_a_run_that_loses_every_site_keeps_its_model_and_can_go_on(wires):
    federation = wires()
    report = federation.train(on_round=lambda metrics: federation.connections.clear()).report
    assert len(report.rounds) == 1 and "reachable" in report.stopped
    for site in range(3):
        federation.restart(site)
    assert len(federation.train(resume=True).report.rounds) == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"training.dp_sgd": False, "budget.covers": "size_reports"},
        {"training.steps": 10_001},
        {"budget.ledger": "total.jsonl"},
        {"data.validation_fraction": 0.2},
    ],
)
def test_the_server_refuses_what_sites_cannot_serve(wires, settings):
    federation = wires(settings)
    with pytest.raises(ConfigError, match=next(iter(settings))):
        federation.train()
    assert not federation.out.exists()


def test_a_site_catches_an_edited_report(wires):
    federation = wires()
    report, own = federation.train().report, site_report(federation.folders[1])
    size, *rest = report.charges
    noisier = rest[-1].model_copy(update={"mechanism": rest[-1].mechanism.with_noise(99.0)})
    edits = {
        "leaves out 1": {"charges": report.charges[:-1]},
        "leaves out": {"charges": (*report.charges[:-1], noisier)},
        "never sent": {"charges": (size.model_copy(update={"released": size.released + 1}), *rest)},
        "spend is": {"spends": (3.0, 2.9, 3.0)},
        "guarantee": {"guarantee": report.budget.model_copy(update={"epsilon": 1.0})},
        "gate": {"gate": report.gate.model_copy(update={"limit": 0.1})},
        "no ledger": {"settings": {}},
        "no spend": {"clients": ("a", "b", "c")},
    }
    for words, edit in edits.items():
        (fault,) = compare(own, report.model_copy(update=edit)).faults
        assert words in fault


@pytest.mark.parametrize("declared", [True, False])
def test_sites_with_their_own_tables(wires, tmp_path, declared):
    rng = np.random.default_rng(0)

    def table(name, header="age,smoker,outcome", delimiter=","):
        ages = rng.integers(20, 90, 400)
        rows = [f"{a},{rng.choice(['no', 'yes'])},{'ill' if a > 55 else 'well'}" for a in ages]
        (tmp_path / name).write_text("\n".join([header, *rows]).replace(",", delimiter))
        return tmp_path / name

    data = {"name": "table", "path": tmp_path / "absent.csv", "label_column": "outcome"}
    if declared:
        columns = {"age": {"range": [18, 100]}, "smoker": {"categories": ["no", "yes"]}}
        data |= {"labels": ["well", "ill"], "columns": columns, "test_path": table("test.csv")}
    else:
        data |= {"public_path": table("public.csv")}
    own = {
        0: {"data.path": table("north.csv")},
        1: {"data.path": table("south.csv", "Age,Smoker,Outcome", ";")},
        2: {"data.path": table("west.csv"), "data.labels": ["ill", "well", "unknown"]},
    }
    own = {site: {"data.clients": None, **changes} for site, changes in own.items()}
    federation = wires({"data": data, "rounds": 8}, own=own, names=("north", "south", "west"))
    result = federation.train(allow_refusals=True)
    assert result.accuracy > 0.85
    assert result.report.spends[2] == 0 < min(result.report.spends[:2])
    assert "encoded differently" in " ".join(result.report.notes)
