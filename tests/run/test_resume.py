import csv
import errno
import os
import shutil
import stat
from functools import partial

import pytest
import torch

import fedstas_dp
from fedstas_dp.cli import main
from fedstas_dp.errors import RunError
from fedstas_dp.server.evaluation import Evaluation
from privacy import Ledger, audit


def stop_after(number):
    def on_round(metrics):
        if metrics.round == number:
            raise KeyboardInterrupt

    return on_round


@pytest.fixture
def interrupted(small_run, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        small_run(out=tmp_path / "run", on_round=stop_after(3))
    return tmp_path / "run"


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"sketch.every": 2},
        {"preset": "paper"},
        {"server.optimizer": "adam"},
        {"trust": "distributed"},
        {"unit": "client"},
    ],
)
def test_a_resumed_run_ends_as_an_unbroken_one(small_run, tmp_path, more):
    settings = {"noise_seed": 1, **more}
    with pytest.raises(KeyboardInterrupt):
        small_run(settings, out=tmp_path, on_round=stop_after(3))
    resumed, unbroken = small_run(settings, out=tmp_path, resume=True), small_run(settings)
    assert torch.equal(resumed.model.weight, unbroken.model.weight)
    assert resumed.report.model_copy(update={"files": {}}) == unbroken.report


@pytest.mark.parametrize("more", [{}, {"sketch.every": 1, "budget.gate": "filter"}])
def test_a_full_disk_at_any_write_loses_no_charge(small_run, tmp_path, monkeypatch, more):
    settings, fsync = {"rounds": 2, **more}, os.fsync
    for failing in range(100):
        writes = iter(range(1000))

        def failing_fsync(descriptor, failing=failing, writes=writes):
            if next(writes) == failing:
                size = os.fstat(descriptor)
                if failing % 2 and stat.S_ISREG(size.st_mode):
                    os.ftruncate(descriptor, size.st_size - 5)
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        out = tmp_path / str(failing)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing_fsync)
            try:
                small_run(settings, out=out)
                break
            except OSError:
                pass
        report = small_run(settings, out=out, resume=True).report
        assert audit(out / "report.json").holds and len(report.rounds) == 2
        assert list(report.charges) == Ledger.open(out / "private/ledger.jsonl").history()
    assert 10 < failing < 99


def test_an_older_checkpoint_refunds_nothing(small_run, tmp_path):
    interrupted, settings = tmp_path / "run", {"budget.rounds_per_client": 6}
    small_run = partial(small_run, settings)
    with pytest.raises(KeyboardInterrupt):
        small_run(out=interrupted, on_round=stop_after(3))
    checkpoint = interrupted / "private/checkpoint-0.safetensors"  # Of round 2.
    shutil.copy(checkpoint, tmp_path / "old")
    first = small_run(out=interrupted, resume=True)
    shutil.copy(tmp_path / "old", checkpoint)
    second = small_run(out=interrupted, resume=True)
    assert all(a <= b for a, b in zip(first.report.spends, second.report.spends, strict=True))
    assert sum(second.report.spends) > sum(first.report.spends)
    assert len(second.report.lost_charges) == 4 and audit(second.report).holds
    assert not torch.equal(first.model.weight, second.model.weight)


def test_resuming_a_finished_run_spends_nothing(small_run, tmp_path):
    first, again = small_run(out=tmp_path), small_run(out=tmp_path, resume=True)
    assert first.report.model_copy(update={"files": again.report.files}) == again.report
    assert torch.equal(first.model.weight, again.model.weight) and audit(tmp_path).holds


@pytest.mark.parametrize("keep", [0, 3])
def test_a_missing_or_older_ledger_is_refused(small_run, interrupted, keep):
    ledger = interrupted / "private/ledger.jsonl"
    ledger.write_bytes(b"".join(ledger.read_bytes().splitlines(keepends=True)[:keep]))
    if not keep:
        ledger.unlink()
    with pytest.raises(RunError, match="refund"):
        small_run(out=interrupted, resume=True)


def test_changed_settings_data_or_model_are_refused(small_run, interrupted, blobs):
    clients = blobs([100] * 8)
    clients[5][0][7, 0] += 1
    for changes, named in [
        ({"budget": {"epsilon": 4}}, "budget.epsilon"),
        ({"training": {"clip": 3}}, "training.clip"),
        ({"clients": clients}, "data has changed"),
        ({"model": torch.nn.Linear(4, 3)}, "its loss has changed"),
        ({"loss": torch.nn.CrossEntropyLoss(label_smoothing=0.2)}, "has changed"),
        ({"optimizer": lambda weights, update, state: weights + update}, "optimizer has changed"),
    ]:
        with pytest.raises(RunError, match=named):
            small_run(out=interrupted, resume=True, **changes)
    assert len(small_run(out=interrupted, resume=True, evaluate_every=2).metrics) == 6


def test_a_damaged_checkpoint_is_explained(small_run, interrupted):
    (interrupted / "private/checkpoint-1.safetensors").write_bytes(b"\x80\x04not tensors")
    with pytest.raises(RunError, match="damaged"):
        small_run(out=interrupted, resume=True)


def test_a_checkpoint_with_zeroed_bytes_is_refused(small_run, interrupted):
    path = interrupted / "private/checkpoint-1.safetensors"
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    with pytest.raises(RunError, match="checksum"):
        small_run(out=interrupted, resume=True)


def test_a_run_that_stored_no_settings_is_not_resumed_as_another(tmp_path, monkeypatch, capsys):
    def full_disk(descriptor):
        os.ftruncate(descriptor, 20)
        raise OSError(errno.ENOSPC, "No space left on device")

    command = ["run", "--out", str(tmp_path), "--set", "rounds=2", "budget.epsilon=1"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert main(command) == 1 and "--resume" not in capsys.readouterr().err
    assert main(["run", "--resume", "--out", str(tmp_path)]) == 2
    assert "spent nothing" in capsys.readouterr().err
    assert main(command) == 0 and audit(tmp_path).guarantee.epsilon == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("written", [False, True])
def test_a_failure_after_a_charge_keeps_the_model_and_report(small_run, tmp_path, error, written):
    def fail(metrics):
        if metrics.round == 4:
            raise error("a private detail")

    with pytest.raises(error) as caught:
        small_run(out=tmp_path if written else None, on_round=fail)
    result = caught.value.result
    assert result.accuracy > 0.8 and len(result.report.rounds) == 4 and result.report.interrupted
    assert audit(tmp_path if written else result.report).holds
    assert "private detail" not in result.report.model_dump_json()


def test_an_evaluation_that_fails_later_costs_only_its_scores(small_run, monkeypatch):
    def break_evaluation(_):
        monkeypatch.setattr(Evaluation, "outputs", lambda *_: 1 / 0)

    result = small_run(on_round=break_evaluation)
    assert [row.accuracy is None for row in result.metrics] == [False] + [True] * 5
    assert result.accuracy is None and audit(result.report).holds


def test_a_users_metrics_file_holds_no_time(small_run, tmp_path):
    result = small_run(out=tmp_path / "own")
    fedstas_dp.run(rounds=2, out=tmp_path / "digits")
    for name, timed in ("own", False), ("digits", True):
        rows = csv.DictReader((tmp_path / name / "metrics.csv").read_text().splitlines())
        assert {bool(row["seconds"]) for row in rows} == {timed}
    assert all(row.seconds > 0 for row in result.metrics)


def test_a_second_run_in_the_same_folder_is_refused(small_run, tmp_path):
    def intrude(_):
        with pytest.raises(RunError, match="another process"):
            small_run(out=tmp_path, resume=True)

    assert len(small_run({"rounds": 1}, out=tmp_path, on_round=intrude).metrics) == 1


def test_private_state_is_apart_and_for_its_owner_only(small_run, tmp_path):
    small_run(out=tmp_path)
    private = tmp_path / "private"
    assert all(not path.stat().st_mode & 0o077 for path in (private, *private.iterdir()))
    shared = {path.name for path in tmp_path.iterdir() if path != private}
    assert shared == {"report.json", "report.html", "metrics.csv", "model.safetensors"}
    assert str(tmp_path) not in (tmp_path / "report.json").read_text()


def test_a_run_resumes_only_with_its_evaluation_data(tmp_path):
    inputs, targets = torch.linspace(-1, 1, 80).view(40, 2), torch.arange(40) % 2
    own = {"clients": [(inputs, targets)], "model": torch.nn.Linear(2, 2), "out": tmp_path}
    run, test = partial(fedstas_dp.run, rounds=2, **own), (inputs[:9] / 2, targets[:9])
    with pytest.raises(KeyboardInterrupt):
        run(test=test, on_round=stop_after(1))
    for other in (None, (inputs[:9] / 3, targets[:9])):
        with pytest.raises(RunError, match="evaluation data"):
            run(test=other, resume=True)
    assert len(run(test=test, resume=True).metrics) == 2
