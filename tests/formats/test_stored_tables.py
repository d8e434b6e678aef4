"""Version 1 files that the first release made from synthetic tables. Never regenerate them.

`named`, `simulated` and `folder` are runs interrupted after round 3 of 6. Each `*-total.jsonl` is
the shared ledger of another run with the same data settings.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedstas_dp
from fedstas_dp.data.encoding import Encoding
from fedstas_dp.data.load import load
from fedstas_dp.engine import shared_ledger
from fedstas_dp.errors import RunError
from privacy import Ledger, LedgerError, audit

STORED = Path(__file__).parent / "tables-v1"
SCHEMA = {
    "labels": ["ill", "well"],
    "columns": {"age": {"range": [18, 100]}, "smoker": {"categories": ["no", "yes"]}},
}
DATA = {
    "named": {"path": "rows.csv", "client_column": "site", "public_fraction": 0.2},
    "simulated": {"path": "rows.csv", "drop_columns": ["site"], "clients": 3, **SCHEMA},
    "folder": {"path": "sites", **SCHEMA},
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def open_shared(kind, **changes):
    data = {"name": "table", "label_column": "outcome"} | DATA[kind] | changes
    config = fedstas_dp.load_config({"data": data, "budget.ledger": f"{kind}-total.jsonl"})
    return shared_ledger.open_shared(config, load(config.data, 0))


def test_a_stored_encoding_reads_rows_as_it_did():
    assert Encoding.load("encoding.json").transform("rows.csv")[:3].tolist() == [
        [-0.058099668473005295, 0, 1],
        [-1.3483129739761353, 0, 1],
        [-1.0678318738937378, 1, 0],
    ]


@pytest.mark.parametrize(
    ("kind", "spends"),
    [("named", [2.797] * 4), ("simulated", [1.939] * 3), ("folder", [2.340] * 3)],
)
def test_a_stored_shared_ledger_keeps_its_spend(kind, spends):
    name = f"{kind}-total.jsonl"
    assert open_shared(kind).spends().tolist() == pytest.approx(spends, abs=0.001)
    assert Path(f"{name}.1").read_bytes() == (STORED / name).read_bytes()
    migrated = Path(name).read_bytes()
    open_shared(kind)
    assert Path(name).read_bytes() == migrated


def test_a_stored_shared_ledger_still_refuses_another_split():
    with pytest.raises(LedgerError, match="made with other"):
        open_shared("named", seed=1)
    assert Path("named-total.jsonl").read_bytes() == (STORED / "named-total.jsonl").read_bytes()


@pytest.mark.parametrize("writes", [0, 1])
def test_a_crash_in_the_migration_refunds_nothing(writes, monkeypatch):
    write_whole, before = shared_ledger.write_whole, Ledger.open("named-total.jsonl").spends()
    allowed = iter(range(writes))

    def failing(*arguments):
        if next(allowed, None) is None:
            raise OSError("the disk is full")
        write_whole(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(shared_ledger, "write_whole", failing)
        open_shared("named")
    assert Ledger.open("named-total.jsonl").spends().tolist() == before.tolist()
    assert open_shared("named").spends().tolist() == [before.max()] * 4


@pytest.mark.parametrize(("kind", "cause"), [("named", "position"), ("simulated", "move others")])
def test_a_run_with_a_leaking_split_hands_over_and_trains_no_further(kind, cause, caplog):
    for _ in range(2):
        result = fedstas_dp.run(out=kind, resume=True)
    report = result.report
    assert report.guarantee is None and cause in report.no_guarantee_because
    assert "before round 4 of 6" in report.stopped and "cannot go on" in caplog.text
    assert (audit(kind).outcome, audit(kind).arithmetic_holds) == ("no guarantee", True)
    for name in ("ledger.jsonl", "run.jsonl"):
        private = Path(kind, "private", name)
        assert private.read_bytes() == (STORED / private).read_bytes()
    weights = torch.cat([value.flatten() for value in result.model.parameters()])
    assert torch.equal(weights, load_file(f"{kind}/private/checkpoint-1.safetensors")["average"])
    if kind == "named":
        assert report.clients == ("east", "north", "south")
        encodings = [json.loads(Path(at, "encoding.json").read_text()) for at in (kind, ".")]
        assert encodings[0] == encodings[1]


def test_no_encoding_is_handed_over_for_data_that_has_changed():
    with Path("rows.csv").open("a") as file:
        file.write("east,30,no,well\n")
    with pytest.raises(RunError, match="data has changed"):
        fedstas_dp.run(out="named", resume=True)


def test_a_finished_run_keeps_its_stored_report():
    shutil.copy(STORED.parent / "v1-plan" / "report.json", "named")
    with pytest.raises(RunError, match="is finished"):
        fedstas_dp.run(out="named", resume=True)


def test_a_run_on_one_file_for_each_client_goes_on():
    result = fedstas_dp.run(out="folder", resume=True)
    assert len(result.metrics) == 6 and result.report.guarantee and audit("folder").holds
