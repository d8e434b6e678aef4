import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedstas_dp
from fedstas_dp.cli import main
from fedstas_dp.config.files import KEYS, load_config
from fedstas_dp.data.load import load
from privacy import Budget

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_default_run_learns_digits_and_writes_its_results(capsys):
    assert main(["run"]) == 0
    (out,) = Path("runs").iterdir()
    with (out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    report = json.loads((out / "report.json").read_text())
    assert report["guarantee"] == {"epsilon": 3, "delta": 1e-5}
    assert [int(row["round"]) for row in rows] == list(range(1, len(report["rounds"]) + 1))
    spends = [float(row["epsilon"]) for row in rows]
    assert spends == sorted(spends) and spends[-1] <= 3 and float(rows[0]["seconds"]) > 0

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model.load_state_dict(safetensors.torch.load_file(out / "model.safetensors"))
    inputs, labels = load(load_config().data, 0).public.test
    accuracy = (model(inputs).argmax(1) == labels).float().mean().item()
    assert accuracy == pytest.approx(float(rows[-1]["accuracy"])) and accuracy > 0.75
    assert "accuracy" in capsys.readouterr().err


def test_a_run_overwrites_nothing(capsys):
    assert main(["run", "--set", "rounds=1"]) == main(["run", "--set", "rounds=1"]) == 0
    first, _ = Path("runs").iterdir()
    before = (first / "report.json").read_bytes()
    assert main(["run", "--out", str(first)]) == 2
    assert (first / "report.json").read_bytes() == before
    assert "--resume" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["budget.epsilom=1"], "Did you mean budget.epsilon"),
        (["epsilon=1"], "Did you mean budget.epsilon"),
        (["Rounds=1"], "Did you mean rounds"),
        (["budget.epsilon=nan"], "budget.epsilon"),
        (["budget.epsilon=inf"], "budget.epsilon"),
        (["budget.epsilon=true"], "budget.epsilon"),
        (["budget.delta=1"], "budget.delta"),
        (["budget=3"], "budget: is a section"),
        (["training.clip=nan"], "training.clip"),
        (["rounds=0"], "rounds"),
        (["rounds"], "KEY=VALUE"),
        (["model=resnet"], "model: should be linear"),
        (["preset=fast"], "preset"),
        (["training.dp_sgd=false"], "budget.covers"),
        (["budget.covers=size_reports"], "training.dp_sgd"),
        (["clients_per_round=11"], "clients_per_round"),
        (["training.noise_multiplier=0.01"], "training.noise_multiplier"),
        (["sizes.epsilon=3"], "sizes.epsilon"),
        (["training.batch_size=8"], "training.batch_size"),
        (["budget.ledger=total.jsonl"], "budget.total_epsilon"),
        (["device=cuda:99"], "device"),
        (["data.name=mnist", "data.path=nowhere"], "data.path"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(settings, named, capsys):
    assert main(["run", "--set", *settings]) == 2
    message = capsys.readouterr().err
    assert named in message and len(message) < 300
    assert list(Path().iterdir()) == []


def test_a_file_sets_paths_from_its_own_folder_and_set_overrides_it():
    Path("configs").mkdir()
    text = "preset = 'paper'\r\nrounds = 7\r\n[data]\r\nname = 'mnist'\r\npath = 'images'\r\n"
    Path("configs/run.toml").write_text(text, encoding="utf-8-sig")
    config = load_config("configs/run.toml", {"training.steps": 2})
    assert config.data.path == Path.cwd() / "configs" / "images"
    assert (config.rounds, config.training.steps, config.training.batch_size) == (7, 2, 64)
    assert load_config(config) == config


def test_changing_the_preset_keeps_only_what_the_user_set():
    best = load_config({"preset": "best", "training.clip": 3})
    expected = load_config({"preset": "fedavg", "training.clip": 3})
    assert load_config(best, {"preset": "fedavg"}) == expected


@pytest.mark.parametrize(("content", "named"), [(b"rounds = ", "TOML"), (b"\xff\xfe", "UTF-8")])
def test_an_unreadable_file_is_explained(content, named, capsys):
    Path("run.toml").write_bytes(content)
    assert main(["plan", "run.toml"]) == 2 and named in capsys.readouterr().err


def test_help_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fedstas_dp", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "plan" in done.stdout and "torch" not in done.stderr


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/configs/*.toml")), ids=lambda p: p.stem
)
def test_every_shipped_configuration_is_valid(path):
    assert load_config(path).rounds > 0


def test_the_manual_names_every_key():
    manual = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in manual and not key.startswith("data.")] == []


def test_own_module_and_datasets_from_python(blobs):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2))
    before, state = model[0].weight.clone(), torch.get_rng_state()
    *pairs, test = blobs([300] * 4 + [500])
    clients = {f"site {k}": TensorDataset(*pair) for k, pair in enumerate(pairs)}
    budget = Budget(epsilon=2, delta=1e-6)
    result = fedstas_dp.run(model=model, clients=clients, test=test, budget=budget, rounds=20)
    assert result.accuracy > 0.9 and result.report.guarantee == budget
    assert torch.equal(model[0].weight, before) and torch.equal(state, torch.get_rng_state())
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_regression_with_a_loss_of_ones_own(small_run, blobs, optimizer):
    *clients, test = [(x, x @ torch.tensor([1.0, -1, 0.5, 0])) for x, _ in blobs([500] * 9)]
    result = small_run(
        {"rounds": 80, "server.optimizer": optimizer, "evaluate_every": 40},
        model=nn.Linear(4, 1),
        clients=clients,
        test=test,
        loss=lambda outputs, targets: (outputs[:, 0] - targets).abs(),
    )
    assert result.accuracy is None and result.loss < 0.25 * test[1].abs().mean()
    assert [row.round for row in result.metrics if row.loss is not None] == [40, 80]


@pytest.mark.parametrize(
    ("last", "loss", "kind"),
    [
        (nn.Sigmoid(), nn.BCELoss(), torch.long),
        (nn.Identity(), nn.BCEWithLogitsLoss(), torch.float),
    ],
)
def test_one_output_is_scored_as_its_loss_reads_it(small_run, blobs, last, loss, kind):
    *clients, test = [(inputs, labels.to(kind)) for inputs, labels in blobs([500] * 6)]
    model = nn.Sequential(nn.Linear(4, 1), last)
    result = small_run({"rounds": 20}, model=model, clients=clients, test=test, loss=loss)
    assert result.accuracy > 0.9 and result.majority == pytest.approx(0.5, abs=0.06)


def test_resume_takes_the_folder_with_or_without_out():
    assert main(["run", "--set", "rounds=1", "--out", "first"]) == 0
    assert main(["run", "--resume", "first"]) == main(["run", "--resume", "--out", "first"]) == 0
    assert main(["run", "--out", "first/report.json/inside"]) == 2


def test_a_number_may_be_typed_without_its_leading_zero():
    from fedstas_dp.config.files import parse_setting

    assert parse_setting("budget.epsilon=.5") == ("budget.epsilon", 0.5)
    assert parse_setting("data.path=.5") == ("data.path", ".5")
