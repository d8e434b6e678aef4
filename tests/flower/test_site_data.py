"""No record may sit at two sites: each would spend a whole budget on it."""

from contextlib import contextmanager

import pytest

from fedstas_dp import load_config
from fedstas_dp.client.site import Site
from fedstas_dp.data.load import load
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.flower import keys
from fedstas_dp.flower.client.responder import Responder
from fedstas_dp.flower.client.settings import own_data, site_settings
from fedstas_dp.flower.public import server_data

SCHEMA = {
    "name": "table",
    "label_column": "y",
    "labels": "0,1",
    "columns": {"x": {"range": [0, 99]}},
}


@pytest.fixture
def folder(tmp_path):
    for name, rows in (("a.csv", range(10)), ("b.csv", range(10, 30)), ("c.csv", range(30, 60))):
        (tmp_path / name).write_text("x,y\n" + "".join(f"{k},{k % 2}\n" for k in rows))
    (tmp_path / ".all.dat").write_text((tmp_path / "c.csv").read_text())
    for parts in (".t.csv/x", ".parts/part-", ".hive/a=1/x"):
        for k, name in enumerate(("a.csv", "b.csv")):
            (path := tmp_path / f"{parts}{k}.csv").parent.mkdir(parents=True, exist_ok=True)
            path.write_text((tmp_path / name).read_text())
    return tmp_path


class Started(Exception):
    """The sites have read their data."""


@pytest.fixture
def start(folder, monkeypatch):
    """Runs `federation local` until its sites are up, and gives the rows of each."""

    def start(path, meanwhile=lambda: None, **options):
        @contextmanager
        def local_sites(config, names, private):
            meanwhile()
            site = load_config(site_settings(config, names))
            sites = [Responder(site, private / f"site-{k}") for k in range(len(names))]
            raise Started([each._records.inputs[:, -2].tolist() for each in sites])
            yield

        pytest.importorskip("flwr")
        from fedstas_dp.flower import launch

        monkeypatch.setattr(launch, "local_sites", local_sites)
        config = load_config({"data": {**SCHEMA, "path": folder / path}})
        with pytest.raises(Started) as started:
            launch.run_local(config, folder / ".run", **options)
        return started.value.args[0]

    return start


@pytest.mark.parametrize("path", [".", "c.csv", ".t.csv", ".parts", ".hive"])
def test_a_local_federation_holds_each_row_once(start, path):
    rows = [row for site in start(path) for row in site]
    assert len(rows) == len(set(rows)) == (60 if path == "." else 30)


@pytest.mark.parametrize("when", ["before the sites start", "before resuming"])
def test_a_local_federation_refuses_changed_data(start, folder, when):
    def change():
        (folder / "c.csv").write_text((folder / "b.csv").read_text())

    if when == "before resuming":
        assert start("c.csv") == start("c.csv", resume=True)
        change()
        with pytest.raises(RunError, match="data has changed"):
            start("c.csv", resume=True)
    else:
        with pytest.raises(RunError, match="other rows than it was first dealt"):
            start("c.csv", change)


def test_a_site_keeps_its_share_of_a_simulated_partition(wires, folder):
    settings = {"data": {**SCHEMA, "path": folder / "c.csv"}, "rounds": 1}
    federation = wires(settings, folder / ".sites", own={0: {"seed": 1}})
    federation.own = {}  # It has joined no run, so it may still change.
    federation.restart(0)
    federation.train()
    federation.restart(0)
    federation.own = {0: {"seed": 1}}
    with pytest.raises(RunError, match="other rows"):
        federation.restart(0)


@pytest.mark.parametrize("own", [{"seed": 1}, {"data.clients": 4}])
def test_a_site_that_deals_the_rows_differently_stops_the_run(wires, own):
    federation = wires(own={1: own})
    with pytest.raises(RunError, match=r"'client-1'.*deals simulated clients.*Nothing is spent"):
        federation.train()


def test_a_site_can_spend_its_whole_budget_in_one_round(wires):
    federation = wires({"rounds": 1, "input_statistics": False, "evaluation.holdout": 0})
    federation.checked(federation.train())
    assert all(
        site.total.spend() > 0.9 * federation.config.budget.epsilon
        for site in federation.sites.values()
    )


def test_sites_whose_names_match_the_same_rows_are_refused(folder):
    config = load_config({"data": {**SCHEMA, "path": folder}})
    with pytest.raises(ConfigError, match="same rows"):
        server_data(config.data, 0, ("North", "north"))


@pytest.mark.parametrize("path", [".", "c.csv", ".all.dat", ".t.csv", ".parts", ".hive"])
def test_local_sites_share_out_the_rows(folder, path):
    config = load_config({"data": {**SCHEMA, "path": folder / path}})
    whole = load(config.data, config.seed)
    site = load_config(site_settings(config, whole.public.names))
    held = [row for name in whole.public.names for row in own_data(site, name)[0].inputs.tolist()]
    assert held == whole.records.inputs.tolist()


def test_a_site_takes_a_whole_folder_only_when_told_to(folder):
    config = load_config({"data": {**SCHEMA, "path": folder}})
    with pytest.raises(ConfigError, match=r"data\.clients = 1"):
        own_data(config, "north")
    assert own_data(load_config(config, {"data.clients": 1}), "north")[0].offsets.tolist() == [
        0,
        60,
    ]
    alone = load_config(config, {"data.path": folder / "b.csv"})
    assert own_data(alone, "north")[0].offsets.tolist() == [0, 20]


def test_a_benchmark_at_the_server_makes_no_site_public():
    assert not server_data(load_config({}).data, 0, ("a", "b")).public.benchmark


def test_a_site_with_a_changed_file_scores_no_row_that_it_trained_on(wires, tmp_path, monkeypatch):
    held, path = [], tmp_path / "t.csv"

    def site(records, *rest, **options):
        held.append(set(records.inputs[records.held_out, 0].tolist()))
        return Site(records, *rest, **options)

    def stop(metrics):
        raise KeyboardInterrupt

    monkeypatch.setattr("fedstas_dp.flower.client.responder.Site", site)
    path.write_text("x,y,day\n" + "".join(f"{k},{k % 2},monday\n" for k in range(99)))
    data = {**SCHEMA, "path": path, "drop_columns": "day", "clients": 1}
    settings = {f"data.{key}": value for key, value in data.items()}
    federation = wires(settings | {"evaluation.holdout": 0.3}, names=("a",))
    with pytest.raises(KeyboardInterrupt):
        federation.train(on_round=stop)
    path.write_text(path.read_text().replace("monday", "friday"))
    federation.restart(0)
    federation.train(resume=True)
    assert held[-1] < held[0]


@pytest.mark.parametrize("unit", ["record", "client"])
def test_a_site_that_no_row_names_serves_and_warns_its_holder(tmp_path, caplog, unit):
    (path := tmp_path / "rows.csv").write_text("age,y,site\n3,a,south\n")
    data = {"name": "table", "path": path, "label_column": "y", "labels": "a,b"}
    data |= {"client_column": "site", "columns": {"age": {"range": [0, 99]}}}
    keys.make_site(tmp_path / "north", "north")
    Responder(load_config({"data": data, "unit": unit, "budget.epsilon": 1.0}), tmp_path / "north")
    assert "'north' has no rows, since column 'site' never names it" in caplog.text
