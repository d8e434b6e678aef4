"""A site against a server that asks for what it should not."""

import json
import stat

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedstas_dp import load_config
from fedstas_dp.config.schema import merged
from fedstas_dp.errors import ConfigError, DataError, RunError
from fedstas_dp.flower.client.report import site_report
from fedstas_dp.flower.client.responder import Responder
from fedstas_dp.flower.keys import make_site
from fedstas_dp.flower.wire import Packet
from privacy import LedgerError


class Caller:
    """One site with budget to spare, and the orders of a real run to edit and send again."""

    def __init__(self, federation):
        federation.train()
        self.federation, self.folder = federation, federation.folders[0]
        packets = [packet for site, packet in federation.sent if site == 0]
        self.orders = dict(zip(("invitation", "size", "sketch", "update"), packets, strict=False))

    def __call__(self, kind, changes=None, arrays=None, run="a" * 32):
        if kind != "invitation":
            self("invitation", {"terms": (changes or {}).get("terms", {})}, run=run)
        return self.uninvited(kind, changes, arrays, run)

    def uninvited(self, kind, changes=None, arrays=None, run="a" * 32):
        order = self.orders[kind]
        header = merged(merged(json.loads(order.header), {"terms": {"run": run}}), changes or {})
        packet = Packet(json.dumps(header), order.arrays if arrays is None else arrays)
        header, arrays = self.federation.sites[0](packet)
        return json.loads(header)["refused"], arrays

    @property
    def charges(self):
        return self.federation.sites[0].total.charges


@pytest.fixture
def call(wires):
    settings = {"data.clients": 1, "input_statistics": False}
    caller = Caller(wires(settings, own={0: {"budget.epsilon": 8.0}}, names=("north",)))
    caller.federation.sites[0] = Responder(
        load_config({"data.name": "digits", "budget.epsilon": 8.0}), caller.folder
    )
    return caller


def test_bad_orders_get_a_code_and_cost_nothing(call):
    plain = {"kind": "unprotected", "rate": 0.5, "steps": 1, "draw": "fresh"}
    update = json.loads(call.orders["update"].header)
    assert call("invitation") == (None, {})
    before = call.charges
    cases = [
        ("request", "sketch", {"request": {"mechanism": None}}),
        ("request", "update", {"position": 1}),
        ("request", "update", {"request": {"width": 1}}),
        ("request", "update", {"input_map": "0" * 64}),
        ("cohort", "update", {"request": {"coefficients": [1.0], "mechanism": {"shares": 2}}}),
        ("request", "update", {"request": {"coefficients": [1.0]}}),
        ("request", "update", {"request": {"mechanism": {"shares": 2}}}),
        ("simulation", "invitation", {"terms": {"repeatable_noise": True}}),
        ("name", "size", {"site": "south"}),
        ("encoding", "invitation", {"encoding": {"divide_by": 7}}),
        ("uninvited", "size", {"terms": {"model": "torch.nn:Identity"}}),
        ("model", "invitation", {"terms": {"model_digest": "0" * 64}}),
        ("model", "invitation", {"terms": {"model": "torch.nn:Identity"}}),
        ("model", "invitation", {"terms": {"loss": "torch.nn:CrossEntropyLoss"}}),
        ("request", "size", {"terms": {"run": "../" + "a" * 29}}),
        ("request", "size", {"terms": {"run": "a" * 32 + "\n"}}),
        ("request", "invitation", {"terms": {"budget": {"epsilon": 4.0}}}),
        ("version", "size", {"version": 1}),
        ("request", "size", {"request": {"round": -1}}),
        ("request", "update", {"gate": None}),
        ("request", "update", {"gate": {"limit": 100.0}}),
        ("request", "update", {"request": {"mechanism": {"steps": 10**9}}}),
        ("request", "update", {"request": {"noise_multipliers": [0.0]}}),
        ("budget", "update", {"request": {"noise_multipliers": [0.01]}}),
        ("budget", "size", {"request": {"mechanism": {"epsilon": 50.0}}}),
    ]
    for code, kind, changes in cases:
        assert call(kind, changes) == (code, {}), changes
    for weights in (np.zeros(649, np.float32), np.zeros(650), np.full(650, np.nan, np.float32)):
        assert call("update", arrays={"weights": weights}) == ("request", {})
    assert call("update", arrays={}) == ("request", {})
    update["request"]["mechanism"], update["terms"]["run"] = plain, "a" * 32
    reply = call.federation.sites[0](Packet(json.dumps(update), call.orders["update"].arrays))
    assert (json.loads(reply.header)["refused"], reply.arrays) == ("unprotected", {})
    assert call.charges == before


def test_a_repeat_is_the_stored_answer_or_is_charged_again(call):
    before, size = call.charges, call("size")[1]["values"]
    call.federation.restart(0)
    assert call("size", {"request": {"round": 9}})[1]["values"] == size
    assert call.charges == before + 1
    first, second = (call("update")[1]["values"] for _ in range(2))
    assert (first != second).all()
    assert call.charges == before + 3


def test_new_runs_with_large_budgets_cannot_pass_the_sites_own(call):
    roomy = {"terms": {"budget": {"epsilon": 1000.0}}}
    codes = [call("update", roomy, run=f"{number:032x}")[0] for number in range(40)]
    answered = codes.count(None)
    assert 0 < answered < 40 and set(codes[answered:]) <= {"budget", "uninvited"}
    call.federation.restart(0)
    assert call("invitation", roomy)[0] == "budget"
    assert 7 < site_report(call.folder).spend <= 8


def test_no_reply_shows_that_a_record_fails_its_check(call, monkeypatch, caplog):
    def fail(*_):
        raise DataError("The model or loss fails on record 7.")

    monkeypatch.setattr("fedstas_dp.client.task.check_records", fail)
    assert call("invitation") == (None, {}) and "fails on record 7" in caplog.text
    assert call("update")[0] is None


def test_error_text_stays_at_the_site(call, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("row 7 is Ada's")

    monkeypatch.setattr("fedstas_dp.client.releases.update.local_steps", fail)
    assert call("update") == ("failed", {})
    assert "Ada" in caplog.text


JSON = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_value_leaves_without_a_charge(call, data):
    kind = data.draw(st.sampled_from(["sketch", "update"]))
    path, part = [], json.loads(call.orders[kind].header)
    while isinstance(part, dict):
        path.append(data.draw(st.sampled_from(sorted(part))))
        part = part[path[-1]]
    changes = data.draw(JSON)
    for key in reversed(path):
        changes = {key: changes}
    before = call.charges
    code, arrays = call(kind, changes, run=data.draw(st.uuids()).hex)
    assert call.charges - before >= bool(arrays)
    assert not (code and arrays)


def test_private_files_are_owner_only(call):
    for path in (call.folder, *call.folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_site_does_not_start_on_a_ledger_that_would_refund(call):
    federation, total = call.federation, call.folder / "total.jsonl"
    for change in ({"budget.epsilon": 9.0}, {"budget.epsilon": 8.0, "noise_seed": 1}):
        federation.own[0] = change
        with pytest.raises(LedgerError, match="was made with other"):
            federation.restart(0)
    federation.own[0] = {"budget.epsilon": 8.0}
    total.write_text("".join(total.read_text().splitlines(True)[:-1]))
    with pytest.raises(RunError, match="lacks charges"):
        federation.restart(0)
    total.unlink()
    with pytest.raises(RunError, match="is missing"):
        federation.restart(0)


def test_a_site_that_names_a_model_trains_no_other(wires):
    federation = wires({"model": "mlp"}, own={1: {"model": "linear"}})
    assert federation.train(allow_refusals=True).report.spends[1] == 0


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"data.name": "digits"}, "budget.epsilon"),
        ({"budget.epsilon": 1.0}, "data.name"),
        ({"data.name": "digits", "budget.epsilon": 1.0, "training.clip": 2}, "the server sets"),
        ({"data.name": "digits", "budget.epsilon": 1.0, "data.clients": 2}, "this is 'north'"),
    ],
)
def test_site_settings_are_checked(tmp_path, given, words):
    make_site(tmp_path, "north")
    with pytest.raises(ConfigError, match=words):
        Responder(load_config(given), tmp_path)


def test_bad_rows_stop_a_site_before_it_connects(tmp_path):
    make_site(tmp_path, "north")
    (tmp_path / "rows.csv").write_text("age,outcome\n40,well\n50,neither\n")
    data = {
        "name": "table",
        "path": tmp_path / "rows.csv",
        "label_column": "outcome",
        "labels": ["well", "ill"],
        "columns": {"age": {"range": [18, 100]}},
    }
    with pytest.raises(DataError, match="label set"):
        Responder(load_config({"data": data, "budget.epsilon": 1.0}), tmp_path)
