import hashlib
import json
import shutil

import pytest

from fedstas_dp import Config, load_config
from fedstas_dp.cli import main
from privacy import Budget, Ledger, LedgerError, audit

MODEL = "model.safetensors"


@pytest.fixture
def folder(small_run, tmp_path):
    return small_run(rounds=1, out=tmp_path / "private run").out


@pytest.fixture
def plain_model(small_run, tmp_path):
    settings = {"training.dp_sgd": False, "budget.covers": "size_reports"}
    return small_run(settings, rounds=1, out=tmp_path / "plain run").out / MODEL


def list_files(folder, files):
    report = json.loads((folder / "report.json").read_text())
    (folder / "report.json").write_text(json.dumps(report | {"files": files}))


def assert_fails(folder, words):
    for path in (folder, folder / "report.json"):
        verdict = audit(path)
        assert str(verdict).startswith("DOES NOT HOLD") and words in str(verdict)
        assert verdict.guarantee is None and main(["audit", str(path)]) == 1


def test_a_runs_own_files_pass_and_the_verdict_names_them(folder):
    for path in (folder, str(folder), folder / "report.json"):
        verdict = audit(path)
        assert verdict.holds and MODEL in verdict.checked[0] and not verdict.not_checked


def test_a_plain_model_beside_a_private_report_fails(folder, plain_model):
    shutil.copy(plain_model, folder)
    assert_fails(folder, "SHA-256 differs")
    list_files(folder, {MODEL: hashlib.sha256(plain_model.read_bytes()).hexdigest()})
    assert_fails(folder, "which is not the report's")
    list_files(folder, {})
    assert_fails(folder, "does not list it")


def test_a_model_that_is_not_safetensors_fails(folder):
    (folder / MODEL).write_bytes(b"text")
    list_files(folder, {MODEL: hashlib.sha256(b"text").hexdigest()})
    assert_fails(folder, "states no guarantee")


def test_an_encoding_from_another_run_fails(folder):
    (folder / "encoding.json").write_text("{}")
    assert_fails(folder, "'encoding.json' lies beside the report")


def test_a_missing_file_fails_a_folder_and_is_named_for_a_lone_report(folder):
    (folder / MODEL).unlink()
    assert main(["audit", str(folder)]) == 1
    alone = audit(folder / "report.json")
    assert alone.holds and not alone.checked and MODEL in alone.not_checked[0]


@pytest.mark.parametrize("name", ["../plain run/model.safetensors", "..", "", "x" * 5000, "a\0b"])
def test_a_listed_name_is_only_ever_a_file_in_the_folder(folder, plain_model, name):
    files = json.loads((folder / "report.json").read_text())["files"]
    list_files(folder, files | {name: hashlib.sha256(plain_model.read_bytes()).hexdigest()})
    assert main(["audit", str(folder)]) == 1
    assert main(["audit", str(folder / "report.json")]) in (0, 1)  # It gets a verdict.


def test_paths_from_python_may_start_at_the_home_folder(small_run, tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert small_run(rounds=1, out="~/run").out == tmp_path / "run"
    assert audit("~/run").holds
    config = Config.model_validate({"budget": {"ledger": "~/total.jsonl"}})
    assert load_config(config).budget.ledger == tmp_path / "total.jsonl"
    budget = Budget(epsilon=1, delta=1e-5)
    Ledger(budget, path=tmp_path / "~" / "old.jsonl")
    with pytest.raises(LedgerError, match="Move it"):
        Ledger(budget, path="~/old.jsonl")
