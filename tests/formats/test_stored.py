"""What a release stored must open whole in every later one. Never regenerate the folders here.

Each `v1-*` folder holds a run interrupted after round 2 of 4, and the report of a finished one.
`reports-v1` holds reports on other sources of data.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.numpy import save_file
from torch import nn

import fedstas_dp
from privacy import Ledger, Report, Scope, audit
from privacy.report import Promise
from privacy.report.page import render

FOLDERS = sorted(Path(__file__).parent.glob("v*"))
INPUTS = (torch.arange(1200) % 17 - 8).view(400, 3) / 8
CLIENTS = list(zip(INPUTS.split(100), (INPUTS[:, 0] > 0).long().split(100), strict=True))

REPORTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("reports-v1/*.json"))}
REPORTS |= {folder.name: folder / "report.json" for folder in FOLDERS}
LEAKS = {
    "folder-public": ["data.public_fraction"],
    "column": ["data.client_column"],
    "simulated-validation": ["data.validation_fraction", "data.clients"],
}


def holds_all(opened, stored):
    """Whether every stored value is still there, in the same place."""
    if isinstance(stored, dict):
        return all(holds_all(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds_all, opened, stored))
    return opened == stored


@pytest.mark.parametrize("name", REPORTS)
def test_a_stored_report_opens_whole_and_keeps_its_promise(name):
    text = REPORTS[name].read_text()
    report = Report.model_validate_json(text)
    stored, opened = json.loads(text), report.model_dump(mode="json")
    assert (stored.pop("version"), opened["migrated_from"]) == (1, 1)
    assert stored["promise"].pop("unit").startswith(f"one {opened['promise']['unit']} ")
    assert holds_all(opened, stored)
    assert Report.model_validate_json(report.model_dump_json()) == report

    verdict, leaks = audit(REPORTS[name]), LEAKS.get(name, [])
    assert verdict.arithmetic_holds and verdict.outcome == audit(report).outcome
    assert verdict.holds == (verdict.guarantee is not None) == (name != "paper" and not leaks)
    assert ("does not hold" in render(report)) == bool(leaks)
    if leaks:
        assert str(verdict).startswith("NOT FOR THE DATA AS GIVEN")
        assert [each.field for each in verdict.findings] == [f"settings.{key}" for key in leaks]


def test_a_stored_report_cannot_take_todays_promise():
    report = Report.model_validate_json(REPORTS["folder"].read_text())
    verdict = audit(report.model_copy(update={"promise": Promise.of(Scope())}))
    assert "promise.neighbours" in [finding.field for finding in verdict.findings]


def test_a_stored_report_does_not_vouch_for_a_model(tmp_path):
    shutil.copy(REPORTS["folder"], tmp_path / "report.json")
    save_file({}, tmp_path / "model.safetensors", {"model": "mlp"})
    assert str(audit(tmp_path)).startswith("HOLDS, FOR THE REPORT ALONE")
    later = {"guarantee": "null", "unit": "record", "trust": "local"}
    save_file({}, tmp_path / "model.safetensors", later)
    assert not audit(tmp_path).holds


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_run_resumes_with_its_charges(folder, tmp_path):
    private = shutil.copytree(folder / "private", tmp_path / "private")
    lines = (private / "ledger.jsonl").read_text().splitlines()
    before = Ledger.open(private / "ledger.jsonl").history()
    assert len(before) == len(lines) - 2  # All but the terms and the gate.

    own = {"model": nn.Linear(3, 2), "clients": CLIENTS, "out": tmp_path, "resume": True}
    with pytest.raises(fedstas_dp.InputError, match="evaluation data"):
        fedstas_dp.run(**own)
    result = fedstas_dp.run(**own, test=[part.clone() for part in CLIENTS[0]])
    assert list(result.report.charges[: len(before)]) == before
    assert len(result.metrics) == 4 and not result.report.lost_charges
    assert audit(result.report).holds
