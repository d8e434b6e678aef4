"""Runs under each trust model and unit, between the real server and real sites."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import fedstas_dp
from fedstas_dp.data.encoding import Encoding
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.flower.client.report import site_report
from fedstas_dp.flower.wire import Packet
from fedstas_dp.protocol.masking import STEPS

DISTRIBUTED = {"trust": "distributed"}


class Centre(fedstas_dp.Statistic):
    name, share, clip = "own-centre", 0.1, 8.0

    def contribution(self, inputs, target):
        return inputs

    def reshape_inputs(self, mean, noise, current):
        return replace(current, centre=current.centre + mean.reshape(-1) / current.scale)


@pytest.fixture
def patients(tmp_path):
    """Three hospitals of 40 patients, who have from one to three rows each."""
    rows = [
        f"{20 + k % 60},p{k},{'abc'[k % 3]},{k % 60 > 30:d}"
        for k in range(120)
        for _ in range(1 + k // 40)
    ]
    (path := tmp_path / "rows.csv").write_text("\n".join(["age,patient,site,y", *rows]))
    roles = {"label_column": "y", "person_column": "patient", "client_column": "site"}
    data = {"name": "table", "path": path, "labels": "0,1", "columns": {"age": {"range": [0, 99]}}}
    return {"data": data | roles | {"client_names": ["a", "b"]}, "unit": "person"}


def same_as_simulated(federation, grid):
    result, simulated = federation.train(), fedstas_dp.run(federation.config)
    assert len(result.report.rounds) == 3 and result.report.charges == simulated.report.charges
    assert federation.checked(result) == [0, 0, 0]
    ours, theirs = (
        torch.nn.utils.parameters_to_vector(r.model.parameters()) for r in (result, simulated)
    )
    # The yardstick is what the noise does to the model. A share is rounded by 1/2 step at most.
    other = fedstas_dp.run(federation.config, noise_seed=6).model.parameters()
    noise = (theirs - torch.nn.utils.parameters_to_vector(other)).norm()
    assert (ours - theirs).norm() < noise * (0.5 / STEPS if grid else 1e-4)
    return result.report


@pytest.mark.parametrize(
    "settings",
    [
        DISTRIBUTED | {"data.size_skew": 1.0},
        DISTRIBUTED | {"unit": "client", "budget.epsilon": 30.0},
        DISTRIBUTED | {"training.sample_rate": 0.2, "budget.gate": "filter"},
        {"trust": "central"},
        {"trust": "central", "unit": "client", "clients_per_round": 2, "budget.gate": "filter"},
        {"unit": "client", "budget.epsilon": 30.0},
    ],
    ids=str,
)
def test_a_run_matches_the_simulator_to_the_grid(wires, settings):
    federation = wires({"noise_seed": 5, "budget.gate": "gaussian", **settings})
    masked = settings.get("trust") == "distributed"
    assert same_as_simulated(federation, masked).masks == ("real" if masked else None)


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_persons_match_the_simulator(wires, patients, trust):
    settings = patients | {"data.clients": None, "trust": trust, "sites_per_person": 2}
    settings |= {"noise_seed": 5, "budget.gate": "gaussian"}
    if trust == "distributed":  # The bound on rounding is for steps that are linear in the sums.
        settings["training.clip"] = 2.0
    federation = wires(settings, names=("a", "b", "(other)"))
    same_as_simulated(federation, trust == "distributed")
    assert site_report(federation.folders[0]).runs[0].terms.scope.sites_per_person == 2


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_a_server_with_only_column_names_fits_a_table(wires, tmp_path, trust):
    rng = np.random.default_rng(0)
    years, wards = rng.integers(2015, 2024, 3000), rng.integers(2, size=3000)
    rows = [
        f"{'abc'[k % 3]},{year},{'xy'[ward]},{9000 + 500 * (year - 2019) + 2000 * ward}"
        for k, (year, ward) in enumerate(zip(years, wards, strict=True))
    ]
    (path := tmp_path / "rows.csv").write_text("\n".join(["site,year,ward,cost", *rows]))
    data = {"name": "table", "path": path, "label_column": "cost", "task": "regression"}
    data |= {"numeric_columns": "year", "categorical_columns": "ward"}
    data |= {"client_column": "site", "client_names": ["a", "b"], "clients": None}
    settings = {"data": data, "trust": trust, "rounds": 10, "clients_per_round": None}
    federation = wires(settings | {"noise_seed": 5}, names=("a", "b", "(other)"))
    result = federation.train()
    assert federation.checked(result) == [0, 0, 0]
    encoding = Encoding.load(federation.out)
    predicted = encoding.decode(result.model(encoding.transform(path)))
    assert np.abs(predicted - (9000 + 500 * (years - 2019) + 2000 * wards)).mean() < 200


def test_a_person_needs_a_stated_number_of_sites(wires, patients, tmp_path):
    settings, names = patients | {"data.clients": None}, ("a", "b", "(other)")
    with pytest.raises(ConfigError, match="sites_per_person: state"):
        wires(settings, folder=tmp_path / "site", names=names)
    federation = wires(settings, own={k: {"sites_per_person": 1} for k in range(3)}, names=names)
    with pytest.raises(ConfigError, match="sites_per_person: state"):
        federation.train()


def test_a_statistic_shapes_the_inputs_and_its_map_is_sent_once(wires, monkeypatch):
    monkeypatch.setattr(fedstas_dp, "Centre", Centre, raising=False)
    settings = {"releases": ["fedstas_dp:Centre"], "noise_seed": 5, "budget.gate": "gaussian"}
    federation = wires(settings | DISTRIBUTED, own={2: {"releases": []}})
    with pytest.raises(RunError, match=r"'client-2' refused \(its settings do not list a release"):
        federation.train()
    shutil.rmtree(federation.out)
    federation.own = {}
    federation.restart(2)
    same_as_simulated(federation, grid=True)
    sent = [packet for site, packet in federation.sent if site == 0]
    named = [json.loads(p.header).get("input_map") for p in sent]
    assert (
        sum("centre" in p.arrays for p in sent) == len(set(named) - {None}) < sum(map(bool, named))
    )


@pytest.mark.parametrize("trust", ["distributed", "central"])
def test_a_sum_that_loses_a_member_stays_charged_and_is_tried_without_it(wires, trust):
    federation = wires({"trust": trust})
    federation.once(1, "update", 2, lambda answer: answer() and None)
    result = federation.train()
    report = result.report
    assert [each.drawn.tolist() for each in report.rounds] == [[0, 1, 2], [0, 2], [0, 1, 2]]
    lost = [report.charges[k] for k in report.lost_charges]
    assert sorted(k for charge in lost for k in charge.clients.tolist()) == [0, 1, 2]
    retry = [c for c in report.charges if c.round == 2 and c not in lost]
    assert {charge.mechanism.shares for charge in retry} == {1}
    assert federation.checked(result) == [0, 0, 0]


def test_masks_that_do_not_cancel_never_reach_the_model(wires):
    federation = wires(DISTRIBUTED)

    def spoil(answer):
        header, arrays = answer()
        return Packet(header, {"masked": np.roll(arrays["masked"], 1)})

    federation.once(1, "update", 2, spoil)
    result = federation.train()
    assert len(result.report.rounds) == 1 and result.loss < 3
    assert "masks did not cancel" in " ".join(result.report.notes)


def test_too_few_sites_are_not_charged_for_a_sum_that_they_would_refuse(wires):
    federation = wires(DISTRIBUTED, own={0: {"min_cohort": 3}})
    del federation.connections[2]
    with pytest.raises(RunError, match="only 2 of the 3 sites"):
        federation.train()
    federation.restart(2)
    result = federation.train(resume=True, on_round=lambda _: federation.connections.pop(2))
    assert len(result.report.rounds) == 1 and not result.report.lost_charges
    federation.restart(2)
    assert len(federation.train(resume=True).report.rounds) == 3


@pytest.mark.parametrize(
    ("run", "own", "words"),
    [
        (DISTRIBUTED, {"trust": "local"}, "another trust model"),
        (DISTRIBUTED, {"trust": "central"}, "another trust model"),
        ({"trust": "central"}, DISTRIBUTED, "another trust model"),
        (DISTRIBUTED, {"colluders": 2}, "more colluders"),
        (DISTRIBUTED, {"min_cohort": 4}, "cohort is too small"),
        ({}, {"unit": "client"}, "another unit"),
    ],
)
def test_a_site_refuses_a_run_that_is_weaker_than_its_own_file(wires, run, own, words):
    federation = wires(run, own={1: own})
    with pytest.raises(RunError, match=f"^site 'client-1' refused .*{words}"):
        federation.train()


def test_each_site_needs_the_keys_of_the_others(wires, caplog):
    federation = wires(DISTRIBUTED)
    (federation.folders[0] / "peers" / "client-2.pub").unlink()
    federation.restart(0)
    with pytest.raises(RunError, match=r"'client-0' refused \(it has not pinned"):
        federation.train()
    assert "peers/ lacks the server's keys for ['client-2']" in caplog.text
    (federation.folders[0] / "peers" / "client-1.pub").unlink()
    with pytest.raises(ConfigError, match=r"each other site's NAME\.pub"):
        federation.restart(0)


def test_a_site_that_opts_in_later_keeps_its_spend(wires):
    roomy = {site: {"budget.epsilon": 9.0} for site in range(3)}
    federation = wires(own=roomy)
    federation.train()
    first, before = federation.config, site_report(federation.folders[0])
    federation.config = fedstas_dp.load_config(first, DISTRIBUTED)
    federation.out = federation.out.with_name("second")
    for site in range(3):
        federation.restart(site)
    assert site_report(federation.folders[0]).spend == before.spend
    assert federation.checked(federation.train()) == [0, 0, 0]

    federation.config = first
    federation.restart(0)
    after = site_report(federation.folders[0])
    assert (before.promise.trust, after.promise.trust) == ("local", "distributed")
    assert after.spend > before.spend
    roomy[0]["unit"] = "client"
    with pytest.raises(ConfigError, match="counts spend for"):
        federation.restart(0)


def test_spend_under_shares_of_noise_never_counts_as_central(wires):
    federation = wires(DISTRIBUTED | {"rounds": 1})
    federation.train()
    federation.own = {0: {"trust": "central"}}
    with pytest.raises(ConfigError, match="counts spend for"):
        federation.restart(0)


def test_a_run_draws_at_least_its_own_min_cohort():
    settings = {"trust": "distributed", "min_cohort": 7, "data.clients": 8, "rounds": 1}
    assert fedstas_dp.run(settings).metrics[0].drawn == 7
    with pytest.raises(ConfigError, match="min_cohort"):
        fedstas_dp.load_config(settings | {"clients_per_round": 6})


def test_a_site_does_not_pay_for_statistics_that_leave_it_no_round(wires):
    # One round in 20 costs less than this budget, and the statistics cost more.
    federation = wires({"rounds": 20}, own={0: {"budget.epsilon": 0.9}})
    with pytest.raises(RunError, match="Nothing is spent"):
        federation.train()
    assert federation.sites[0].total.charges == 0
