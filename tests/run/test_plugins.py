"""Rules, optimizers, metrics, releases and callbacks of the user's own."""

import csv
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedstas_dp
from fedstas_dp.cli import main
from fedstas_dp.errors import ConfigError
from privacy import audit

PLUGINS = """
import numpy as np
import torch
import fedstas_dp
from fedstas_dp.selection import Cohort

def first(candidates, rng):
    return Cohort(np.arange(candidates.cohort), np.full(candidates.cohort, 1 / candidates.cohort))

def heavy_ball(weights, update, state):
    state["velocity"] = 0.5 * state.get("velocity", 0) + update
    return weights + state["velocity"]

def top_two(outputs, targets):
    return (outputs.topk(2).indices == targets[:, None]).any(1).float().mean()

class LabelShares(fedstas_dp.Statistic):
    name, share = "label_shares", 0.2

    def contribution(self, inputs, target):
        return torch.arange(10) == target
"""


class Mean(fedstas_dp.Statistic):
    name, share, clip = "mean", 0.2, 10.0

    def contribution(self, inputs, target):
        return inputs


class Centring(Mean):
    name, clip = "centring", 250.0

    def reshape_inputs(self, mean, noise, current):
        basis = np.full((4, 1), 0.5)
        centre = current.centre + mean / current.scale
        return replace(current, centre=centre, scale=np.full(4, 0.5), basis=basis, factors=[0.8])


def heavy_ball(weights, update, state):
    state["velocity"] = 0.5 * state.get("velocity", 0) + update
    return weights + state["velocity"]


def test_plugins_named_in_a_configuration_run_and_are_audited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_plugins.py").write_text(PLUGINS)
    settings = ["selection.rule=own_plugins:first", "server.optimizer=own_plugins:heavy_ball"]
    settings += ["metrics=own_plugins:top_two", "releases=own_plugins:LabelShares", "rounds=20"]
    assert main(["run", "--out", "run", "--set", *settings]) == 0
    assert main(["audit", "run"]) == 0 and main(["plan", "--set", *settings]) == 0
    last = list(csv.DictReader((tmp_path / "run/metrics.csv").read_text().splitlines()))[-1]
    assert 0.5 < float(last["accuracy"]) < float(last["top_two"])
    shares = json.loads((tmp_path / "run/releases.json").read_text())["label_shares"]
    assert shares == pytest.approx([0.1] * 10, abs=0.06)
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["rounds"][0]["drawn"] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("trust", ["local", "distributed", "central"])
@pytest.mark.parametrize("gate", ["gaussian", "filter", "plan"])
def test_a_release_is_charged_within_the_budget(small_run, blobs, trust, gate):
    clients = [(inputs + 1, labels) for inputs, labels in blobs([1000] * 8)]
    result = small_run({"trust": trust, "budget.gate": gate}, clients=clients, releases=[Mean])
    (charge,) = (charge for charge in result.report.charges if charge.channel == "mean")
    assert len(charge.clients) == 8 and audit(result.report).holds
    assert result.releases["mean"] == pytest.approx([1] * 4, abs=0.15)


def test_a_release_that_shapes_the_inputs_is_folded_into_the_saved_model(
    small_run, blobs, tmp_path
):
    *clients, (inputs, labels) = ((x + 100, y) for x, y in blobs([3000] * 9))
    options = {"clients": clients, "test": (inputs, labels), "budget": {"epsilon": 30}}
    result = small_run(releases=[Centring()], out=tmp_path, **options)
    model = nn.Linear(4, 2)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert (model(inputs).argmax(1) == labels).float().mean() == pytest.approx(result.accuracy)
    assert result.accuracy > 0.9
    with pytest.raises(ConfigError, match="Linear with a bias"):
        small_run(releases=[Centring()], model=nn.Sequential(nn.Tanh(), nn.Linear(4, 2)))


def test_a_resumed_run_keeps_its_releases_and_its_optimizers_state(small_run, tmp_path):
    options = {"releases": [Centring()], "optimizer": heavy_ball, "noise_seed": 1}
    stopped = small_run(out=tmp_path, callback=lambda model, row: row.round == 3, **options)
    assert "callback" in stopped.report.stopped and len(stopped.metrics) == 3
    resumed, unbroken = small_run(out=tmp_path, resume=True, **options), small_run(**options)
    assert torch.equal(resumed.model.weight, unbroken.model.weight)
    assert resumed.report.charges == unbroken.report.charges


def test_a_mean_under_randomized_response_does_not_follow_the_assumed_size(small_run, blobs):
    clients = [(inputs + 3, labels) for inputs, labels in blobs([100] * 8)]
    settings = {"sizes.mechanism": "randomized_response", "budget.epsilon": 8, "noise_seed": 0}
    result = small_run(settings, clients=clients, releases=[Mean()])
    assert np.allclose(result.releases["mean"], 3, atol=0.5)


def test_a_callback_sees_a_copy_of_the_released_model(small_run):
    seen = []

    def vandal(model, metrics):
        seen.append(model.weight.detach().clone())
        nn.init.zeros_(model.weight)

    assert torch.equal(small_run(callback=vandal).model.weight, seen[-1]) and len(seen) == 6


class Picky(Mean):
    def contribution(self, inputs, target):
        if inputs[0] > 1.5:
            raise ValueError("a private value")
        return inputs if inputs[0] > -1.5 else inputs[:2]


def test_a_release_that_fails_on_some_records_does_not_stop_the_run(small_run):
    result = small_run(releases=[Picky()])
    assert result.report.stopped is None and np.isfinite(result.releases["mean"]).all()


def drawing(_, inputs, target):
    return inputs * random.random()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rule": lambda candidates: None}, "selection.rule"),
        ({"optimizer": "absent_module:step"}, "Cannot import"),
        ({"metrics": {"=1+1": lambda outputs, targets: 0}}, "name"),
        ({"metrics": {"wrong": lambda outputs, targets: outputs}}, "wrong"),
        ({"releases": [Mean(), Mean()]}, "name of its own"),
        ({"releases": [type("Greedy", (Mean,), {"share": 0.95})]}, "of the budget"),
        ({"releases": [type("Drawn", (Mean,), {"contribution": drawing})]}, "global random"),
        ({"releases": [type("Text", (Mean,), {"contribution": lambda *_: "a"})]}, "tensor"),
    ],
)
def test_a_bad_plugin_is_refused_before_any_spend(small_run, tmp_path, options, cause):
    with pytest.raises(fedstas_dp.InputError, match=cause):
        small_run(out=tmp_path, **options)
    assert not list(tmp_path.iterdir())
