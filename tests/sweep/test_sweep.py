import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from torch import nn

import fedstas_dp
from fedstas_dp import features
from fedstas_dp.cli import main
from fedstas_dp.cli.sweep import parse_axis
from fedstas_dp.config.presets import PRESETS
from fedstas_dp.data.load import load
from fedstas_dp.engine.folder import RunFolder
from fedstas_dp.errors import InputError
from fedstas_dp.sweep import compare, sweep
from privacy import Ledger


def reports(out):
    return [json.loads(path.read_text()) for path in sorted(out.rglob("report.json"))]


def contents(out):
    return {path: path.read_bytes() for path in (out / "runs").rglob("*") if path.is_file()}


def test_each_cell_runs_at_each_seed_under_its_own_settings(small, out):
    cases = {"even": {"selection": {"rule": "uniform"}}, "ours": {}}
    grid = {"budget.epsilon": np.array([1.0, 3.0])}
    assert sweep(small, out=out, grid=grid, cases=cases, seeds=2, settings={"seed": 7}).complete
    found = [
        (r["guarantee"]["epsilon"], r["settings"]["selection.rule"], r["settings"]["seed"])
        for r in reports(out)
    ]
    assert found == [
        (e, rule, s) for e in (1, 3) for rule in ("uniform", "fedstas") for s in (7, 8)
    ]


def test_reused_data_and_features_give_what_separate_runs_give(small, out, monkeypatch):
    small |= {"noise_seed": 0}
    sizes, forward = [], features.Edges.forward
    monkeypatch.setattr(
        features.Edges, "forward", lambda s, x: sizes.append(len(x)) or forward(s, x)
    )
    grid = {"training.clip": [1, 2], "features": ["edges", "dct"]}
    sweep(small, out=out, grid=grid, seeds=2)
    assert sizes.count(400) == 3  # Once for the dry run, and once for each seed's partition.
    for row in compare(out).rows:
        for seed, curve in row.curves.items():
            alone = fedstas_dp.run({**small, **row.labels, "seed": seed})
            assert curve == {each.round: each.accuracy for each in alone.metrics}


def test_every_preset_goes_through_the_one_loop(small, out):
    sweep(small, out=out, grid={"preset": list(PRESETS)}, settings={"training.steps": 1})
    by_name = {r["settings"]["preset"]: r for r in reports(out)}
    assert [name for name, r in by_name.items() if not r["guarantee"]] == ["paper"]
    assert [name for name, r in by_name.items() if r["settings"]["features"] != "none"] == ["best"]
    assert len(by_name) == len(PRESETS)


def test_the_paper_preset_keeps_half_of_the_records_that_it_counts():
    preview = fedstas_dp.plan({"preset": "paper", "data.name": "mnist"}).size_reports
    counted = preview.expected_total + preview.estimate_bias
    assert fedstas_dp.load_config({"preset": "paper"}).sizes.records_per_round == counted / 2


@pytest.mark.parametrize(
    ("varied", "message"),
    [
        ({"grid": {"budget.epsilon": [1, -1]}}, r"\[budget.epsilon=-1\] budget.epsilon"),
        ({"grid": {"budget.epsilom": [1]}}, "Did you mean budget.epsilon"),
        ({"grid": {"clients_per_round": [2, 5]}}, "cannot draw 5 of 4"),
        ({"grid": {"model": ["linear", "nowhere:net"]}}, "Cannot import"),
        ({"cases": {"a": {}, "b": {"data.path": "absent.npz"}}}, "does not exist"),
        ({"grid": {"training.noise_multiplier": [50, 0.01]}}, "one round costs more"),
        ({"grid": {"rounds": []}}, "no value"),
        ({"grid": {"rounds": 3}}, "list of values"),
        ({"grid": {"training.clip": [1, 1.0]}}, "twice"),
        ({"grid": {"rounds": [2]}, "cases": {"a": {"rounds": 3}}}, "case 'a' sets it"),
        ({"grid": {"rounds": range(1, 999), "seed": range(999)}}, "100,000 runs"),
        ({"seeds": 10**12}, "100,000 runs"),
        ({"seeds": 0}, "at least one"),
        ({"seeds": [1, -1]}, "seed"),
        ({"workers": 0}, "workers"),
    ],
)
def test_a_bad_cell_is_refused_before_any_run(small, out, varied, message):
    with pytest.raises(InputError, match=message):
        sweep(small, out=out, **varied)
    assert not out.exists()


def test_an_interrupted_run_resumes_and_pays_only_for_the_lost_round(small, out, monkeypatch):
    small |= {"budget.rounds_per_client": 4}
    save = RunFolder.save_round

    def interrupt(folder, finished, optimizer):
        if folder.path.name == "seed-1" and finished.summary.round == 3:
            raise KeyboardInterrupt
        save(folder, finished, optimizer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save_round", interrupt)
        sweep(small, out=out, seeds=3)
    first = {path: text for path, text in contents(out).items() if "seed-0" in path.parts}
    assert "2 runs are not finished" in str(compare(out))

    assert sweep(small, out=out, seeds=3).complete
    assert first.items() <= contents(out).items()
    paid = [[c["round"] for c in r["charges"] if c["channel"] == "update"] for r in reports(out)]
    assert paid == [[1, 2, 3, 4], [1, 2, 3, 3, 4], [1, 2, 3, 4]]


def test_a_sweep_may_grow_and_may_not_change(small, out):
    assert not sweep(small, out=out, grid={"training.clip": [1]}, seconds=1e-9).finished
    sweep(small, out=out, grid={"training.clip": [1]})
    before = contents(out)
    sweep(small, out=out, grid={"training.clip": [2, 1.0]}, seeds=2)
    assert before.items() <= contents(out).items()
    assert [len(row.curves) for row in compare(out).rows] == [2, 2]

    with pytest.raises(InputError, match=r"rounds: .* joined this sweep with 4"):
        sweep(small | {"rounds": 5}, out=out, grid={"training.clip": [3]})
    with pytest.raises(InputError, match=r"varies training\.clip, not rounds"):
        sweep(small, out=out, grid={"rounds": [4]})
    with FileLock(out / ".sweep.lock"), pytest.raises(InputError, match="another sweep"):
        sweep(small, out=out, grid={"training.clip": [3]})
    with pytest.raises(InputError, match="overwrites nothing"):
        sweep(small, out=out.parent)


def test_a_shared_ledger_pays_for_every_run_until_it_is_used_up(small, out, tmp_path):
    ledger = tmp_path / "total.jsonl"
    small |= {"budget": {"epsilon": 3, "ledger": ledger, "total_epsilon": 5}}
    with pytest.raises(InputError, match=r"Set data\.seed"):
        sweep(small, out=out, seeds=2)
    with pytest.raises(InputError, match="trust model"):
        sweep(small, out=out, grid={"trust": ["local", "central"]}, settings={"data.seed": 0})
    assert not ledger.exists()

    outcome = sweep(small, out=out, seeds=8, settings={"data.seed": 0})
    assert 1 < outcome.finished < 8
    assert all("used up" in reason for reason in outcome.failures.values())
    total = Ledger.open(ledger)
    made = [charge for charge in total.history() if charge.channel != "carried over"]
    assert len(made) == sum(len(r["charges"]) for r in reports(out))
    assert 3 < total.largest_spend() <= 5
    caption = " ".join(compare(out).notes())
    assert "not paid for" not in caption and "one run alone" in caption
    assert "total (epsilon 5 at delta 1e-05)" in caption


def test_the_commands_run_and_compare(small, out, capsys):
    data = small.pop("data")
    pairs = [*small.items(), *((f"data.{key}", value) for key, value in data.items())]
    command = ["sweep", "--out", str(out), "--grid", "preset=fedavg,default", "--workers", "1"]
    assert main([*command, "--set", *(f"{key}={value}" for key, value in pairs)]) == 0
    assert "Tuning was not paid for" in capsys.readouterr().out
    assert all(main(["audit", str(path)]) == 0 for path in out.rglob("report.json"))
    options = ["--against", "preset=fedavg", "--metric", "loss", "--target", "0.5"]
    assert main(["compare", str(out), *options]) == 0
    assert "rounds to 0.5 or less  against preset=fedavg" in capsys.readouterr().out
    assert "loss" in (out / "comparison" / "table.tex").read_text()
    assert main(["compare", str(out.parent)]) == 2


def test_every_refused_cell_is_reported_at_once(small, out):
    with pytest.raises(InputError) as refusal:
        sweep(small, out=out, grid={"clients_per_round": [2, 5, 6], "training.clip": [1, 2]})
    lines = str(refusal.value).splitlines()
    assert [line.count("[clients_per_round=") for line in lines] == [2, 2, 0]
    assert "nothing was spent" in lines[-1] and not out.exists()


def test_a_sweep_stored_by_version_1_opens_and_continues(out):
    """Of its three runs, one is finished, one was interrupted in round 3, and one never began."""
    shutil.copytree(Path(__file__).parent / "v1", out)
    assert [row.finals for row in compare(out).rows] == [{0: pytest.approx(0.572222)}, {}, {}]
    settings = {"rounds": 4, "clients_per_round": 2, "data.clients": 4}
    settings |= {"budget.gate": "filter", "budget.rounds_per_client": 4}
    grid = {"training.clip": [1, 2, 4]}
    with pytest.raises(InputError, match="joined this sweep with 4"):
        sweep(settings | {"rounds": 5}, out=out, grid=grid)

    assert sweep(settings, out=out, grid=grid).complete
    paid = [[c["round"] for c in r["charges"] if c["channel"] == "update"] for r in reports(out)]
    assert paid == [[1, 2, 3, 4], [1, 2, 3, 3, 4], [1, 2, 3, 4]]
    assert [{c["channel"] for c in r["charges"]} for r in reports(out)[1:]] == 2 * [
        {c["channel"] for c in reports(out)[0]["charges"]}
    ]
    assert [len(row.finals) for row in compare(out).rows] == [1, 1, 1]


def test_a_sweep_of_your_own_objects_gives_what_separate_runs_give(own, out):
    settings = {"rounds": 3, "clients_per_round": 2, "noise_seed": 0, "budget.gate": "filter"}
    assert sweep(settings, out=out, grid={"training.clip": [1, 2]}, **own).complete
    for row in compare(out, metric="loss").rows:
        alone = fedstas_dp.run(settings | row.labels, **own)
        assert row.curves[0] == {each.round: each.loss for each in alone.metrics}

    for name, other in ("clients", own["clients"][1:]), ("model", nn.Linear(3, 4)), ("loss", None):
        with pytest.raises(InputError, match=f"other objects for {name}"):
            sweep(settings, out=out, grid={"training.clip": [3]}, **own | {name: other})
    with pytest.raises(InputError, match="`model` takes its place"):
        sweep(settings, out=out, grid={"model": ["linear", "mlp"]}, **own)
    with pytest.raises(InputError, match="goes in `settings`"):
        sweep(out=out, rounds=3)


def test_a_case_name_cannot_leave_the_folder(small, out, monkeypatch):
    folders = []
    monkeypatch.setattr(fedstas_dp, "run", lambda config, out, **_: folders.append(out))
    sweep(small, out=out, cases={"../../up": {}, "/root": {}, "..": {}, "é" * 999: {}})
    assert len({folder.resolve() for folder in folders}) == 4
    assert all(folder.resolve().parent.parent == out.resolve() / "runs" for folder in folders)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("budget.epsilon=1,0.5", [1, 0.5]),
        ("selection.strata=auto, 5", ["auto", 5]),
        ('data.drop_columns=["a","b"],[]', [["a", "b"], []]),
        ("data.path=2024,2025", ["2024", "2025"]),
    ],
)
def test_grid_values_are_read_as_settings_are(text, values):
    assert parse_axis(text)[1] == values


def test_trust_by_unit_by_epsilon_gives_one_line_for_each_trust_and_unit(own, out):
    own["clients"] = [
        (x, y, torch.arange(100) // 4 + 25 * k) for k, (x, y) in enumerate(own["clients"])
    ]
    own = {name: own[name] for name in ("clients", "test", "model")}
    own["metrics"] = {"margin": lambda outputs, _: float(outputs.std())}
    grid = {"trust": ["local", "central"], "unit": ["person", "client"], "budget.epsilon": [1, 3]}
    settings = {"rounds": 2, "clients_per_round": 4}
    with pytest.raises(InputError, match=r"^\[trust=central, unit=person, .*one noisy step"):
        sweep(settings | {"training.steps": 2}, out=out, grid=grid, **own)
    assert not out.exists()

    assert sweep(settings, out=out, grid=grid, **own).complete
    assert [(r["settings"]["trust"], r["settings"]["unit"]) for r in reports(out)[::2]] == [
        (trust, unit) for trust in grid["trust"] for unit in grid["unit"]
    ]
    lines = compare(out, metric="margin").markdown().splitlines()
    assert lines[0] == "| trust | unit | ε = 1 | ε = 3 |"
    assert lines[5].startswith("| central | client | ") and not lines[6]


def test_settings_that_let_no_run_begin_can_be_corrected_in_the_same_folder(small, out, tmp_path):
    small |= {"budget.ledger": tmp_path / "total.jsonl"}
    with suppress(InputError):
        assert not sweep(small, out=out).finished
    assert sweep(small | {"budget.total_epsilon": 9}, out=out).complete


def test_a_sweep_does_not_grow_on_a_changed_file(out, tmp_path):
    rows, path = pd.DataFrame({"x": np.arange(40) / 7, "y": np.arange(40) % 2}), tmp_path / "t.csv"
    data = {"name": "table", "path": path, "label_column": "y", "public_fraction": 0.5}
    settings = {"rounds": 1, "data": data | {"clients": 2}}
    rows.to_csv(path)
    sweep(settings, out=out, workers=1)
    rows.assign(z=1).to_csv(path)
    with pytest.raises(InputError, match="has changed since it joined"):
        sweep(settings, out=out, seeds=2)


@pytest.mark.parametrize("damage", ["moved", "cut"])
def test_a_sweep_does_not_grow_once_its_ledger_has_lost_charges(small, out, tmp_path, damage):
    ledger = tmp_path / "total.jsonl"
    small |= {"budget": {"ledger": ledger, "total_epsilon": 9}, "data.seed": 0, "rounds": 1}
    sweep(small, out=out)
    whole = ledger.read_text()
    ledger.unlink()
    if damage == "cut":
        ledger.write_text("".join(whole.splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="lacks charges"):
        sweep(small, out=out, seeds=2)
    ledger.write_text(whole)
    assert sweep(small, out=out, seeds=2).complete


def test_a_sweep_takes_loaded_data(small, out):
    config = fedstas_dp.load_config(small, {"rounds": 1})
    assert sweep(config, out=out, clients=load(config.data, 0)).complete
    with pytest.raises(InputError, match="other objects for clients"):
        sweep(config, out=out, clients=load(config.data, 1))


def test_a_sweep_takes_a_frame_and_says_when_its_cells_publish_other_rows(out):
    frame = pd.DataFrame({"x": np.arange(60) / 7, "y": np.arange(60) % 2})
    config = {"rounds": 1, "data": {"label_column": "y", "public_fraction": 0.5, "clients": 2}}
    for seeds, folds in ([0], False), ([0, 1], True):
        assert sweep(config, out=out, grid={"data.seed": seeds}, table=frame).complete
        caption = " ".join(compare(out).notes())
        assert ("public in any run" in caption) == ("same records" not in caption) == folds
    with pytest.raises(InputError, match="other objects for table"):
        sweep(config, out=out, grid={"data.seed": [0]}, table=frame[1:])


def test_cells_that_publish_what_others_protect_spend_nothing(out, tmp_path):
    rows, ledger = pd.DataFrame({"x": np.arange(180) / 7, "y": np.arange(180) % 2}), tmp_path / "l"
    for k in range(3):
        rows[k::3].to_csv(tmp_path / f"{k}.csv", index=False)
    config = {"rounds": 1, "budget": {"epsilon": 1, "ledger": ledger, "total_epsilon": 9}}
    config["data"] = {"name": "table", "label_column": "y", "labels": "0,1", "seed": 0}

    def cells(*pairs):
        keys = "data.path", "data.test_path"
        paths = ([str(tmp_path / f"{k}.csv") for k in pair] for pair in pairs)
        return {f"c{k}": dict(zip(keys, each, strict=True)) for k, each in enumerate(paths)}

    for pairs in ("01", "10"), ("01", "12"), ("10", "21"):
        with pytest.raises(InputError, match=r"(?s)other cells.*protected.*nothing was spent"):
            sweep(config, out=out, cases=cells(*pairs))
    assert not ledger.exists()
    assert sweep(config, out=out, cases=cells("02", "12")).complete
