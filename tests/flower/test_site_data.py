"""No record may sit at two sites: each would spend a whole budget on it."""

from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from fedstas_dp import load_config
from fedstas_dp.cli import main
from fedstas_dp.client.site import Site
from fedstas_dp.data.load import load
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.flower import keys
from fedstas_dp.flower.client.report import compare, site_report
from fedstas_dp.flower.client.responder import Responder
from fedstas_dp.flower.client.settings import own_data, site_settings
from fedstas_dp.flower.public import server_data
from privacy import Scope, audit
from privacy.report import Promise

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


def test_a_site_keeps_its_share_of_a_simulated_partition(wires):
    federation = wires({"rounds": 1}, own={0: {"seed": 1}})
    federation.own = {}  # It has joined no run, so it may still change.
    federation.restart(0)
    federation.train()
    federation.restart(0)
    federation.own = {0: {"seed": 1}}
    with pytest.raises(RunError, match="other rows"):
        federation.restart(0)


@pytest.mark.parametrize("own", [{"seed": 1}, {"data.clients": 4}, {"data.clients": None}])
def test_a_site_that_deals_the_rows_differently_stops_the_run(wires, own):
    federation = wires(own={1: own})
    with pytest.raises(RunError, match=r"'client-1'.*just its own share.*Nothing is spent"):
        federation.train()


def test_a_users_own_rows_are_not_dealt_across_machines(folder):
    data = {**SCHEMA, "path": folder / "c.csv", "clients": 3}
    config = load_config({"data": data, "budget.epsilon": 1.0})
    keys.make_site(folder / ".site", "client-0")
    with pytest.raises(ConfigError, match="could hold the same row"):
        Responder(config, folder / ".site")
    with pytest.raises(ConfigError, match="could hold the same row"):
        server_data(config.data, 0, ("client-0", "client-1"))


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("limit", [1, 2])
def test_sites_that_read_one_table_agree_on_where_a_person_stays(tmp_path, limit, listed):
    names, rng = ("north", "south", "west"), np.random.default_rng(0)
    rows = [f"{k},0,{k},{rng.choice([*names, 'North'])}\n" for k in rng.integers(40, size=160)]
    (path := tmp_path / "rows.csv").write_text("x,y,patient,site\n" + "".join(rows))
    data = {**SCHEMA, "path": path, "person_column": "patient", "client_column": "site"}
    config = load_config({"data": data, "unit": "person", "sites_per_person": limit})
    own = [
        load_config(config, {"data.client_names": [name, "west"] * (listed and name != "west")})
        for name in names
    ]
    held = [np.unique(own_data(*site)[0].identities) for site in zip(own, names, strict=True)]
    counts = np.unique(np.concatenate(held), return_counts=True)[1]
    assert counts.max() == limit and len(counts) == len({row.split(",")[0] for row in rows})


def test_a_sites_report_speaks_only_for_a_persons_rows_at_that_site(tmp_path, capsys):
    (path := tmp_path / "rows.csv").write_text("x,y,patient\n1,0,p\n")
    settings = {"data": {**SCHEMA, "path": path, "person_column": "patient"}, "budget.epsilon": 1.0}
    keys.make_site(site := tmp_path / "north", "north")
    Responder(load_config(settings | {"unit": "person", "sites_per_person": 2}), site)
    main(["federation", "report", str(site)])
    assert "Protects   one person's rows at this site\n" in capsys.readouterr().out
    promise = site_report(site).promise
    assert promise.sites_per_person == 1 and "other sites" in promise.outside[-1]


@pytest.mark.parametrize("kind", ["npz", "images", "table"])
def test_the_server_sees_the_same_whatever_rows_a_site_has(wires, tmp_path, kind):
    pixels = np.random.default_rng(0).integers(255, size=(9, 8, 8, 3), dtype=np.uint8)
    paths = [tmp_path / f"{rows}.{kind}" for rows in (0, 1, 6)]
    for path, rows in zip(paths, (0, 1, 6), strict=True):
        if kind == "npz":
            test = {"x_test": pixels[-2:], "y_test": [0, 1]}
            np.savez(path, x_train=list(pixels[:rows]), y_train=[0] * rows, **test)
            continue
        (path / "train").mkdir(parents=True)
        for k in range(rows):
            if kind == "table":
                (path / f"{k}.csv").write_text(f"x,y\n{k},0\n")
                continue
            (path / "train/0").mkdir(exist_ok=True)
            Image.fromarray(pixels[k]).save(path / f"train/0/{k}.png")
    data = {"name": kind, "path": paths[-1], "labels": "0,1", "clients": 1}
    data |= SCHEMA if kind == "table" else {}
    own = {k: {"data.path": path, "data.clients": 1} for k, path in enumerate(paths)}
    federation = wires({"data": data, "rounds": 1, "unit": "client"}, own=own)
    result = federation.train()
    assert federation.checked(result) == [0, 0, 0] and len(set(result.report.spends)) == 1
    assert not [note for note in result.report.notes if note.startswith("Site")]
    if kind == "images":
        (paths[-1] / "train/1").mkdir()
        with pytest.raises(ConfigError, match="must list the classes"):
            own_data(load_config(federation.config, {"data.labels": []}), "north")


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
    held = [
        row for name in whole.public.names for row in own_data(site, name, True)[0].inputs.tolist()
    ]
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
    dealt = server_data(load_config({"data.clients": 2}).data, 0, ("client-0", "client-1")).public
    assert dealt.benchmark and dealt.client_list == "simulated"


@pytest.mark.parametrize("changed", ["file", "seed"])
def test_a_restarted_site_scores_no_row_that_it_trained_on(wires, tmp_path, monkeypatch, changed):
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
    if changed == "file":
        path.write_text(path.read_text().replace("monday", "friday", 50))
    else:
        federation.own = {0: {"data.seed": 1}}
    federation.restart(0)
    federation.train(resume=True)
    assert set() < held[-1] < held[0]


@pytest.mark.parametrize("unit", ["record", "client"])
def test_a_site_that_no_row_names_serves_and_warns_its_holder(tmp_path, caplog, unit):
    (path := tmp_path / "rows.csv").write_text("age,y,site\n3,a,south\n")
    data = {"name": "table", "path": path, "label_column": "y", "labels": "a,b"}
    data |= {"client_column": "site", "columns": {"age": {"range": [0, 99]}}}
    keys.make_site(tmp_path / "north", "north")
    Responder(load_config({"data": data, "unit": unit, "budget.epsilon": 1.0}), tmp_path / "north")
    assert "'north' has no rows, since column 'site' never names it" in caplog.text


def test_no_site_takes_a_folder_that_holds_another_sites_file(wires, folder):
    data = {**SCHEMA, "path": folder, "clients": 1}
    with pytest.raises(ConfigError, match="named for the site 'a' beside others"):
        wires({"data": data}, own={k: {"data.clients": 1} for k in range(2)}, names=("a", "b"))


def test_no_reply_shows_that_a_file_has_a_name_which_the_server_chose(wires, tmp_path):
    (own := tmp_path / "patients").mkdir()
    for patient in 11, 12:
        (own / f"{patient}.csv").write_text(f"x,y\n{patient},0\n")
    settings = {k: {"data.clients": 1} for k in range(2)}
    settings[1]["data.path"] = own / "11.csv"
    federation = wires(
        {"data": {**SCHEMA, "path": own, "clients": 1}}, own=settings, names=("north", "12")
    )
    assert not any("refused" in note for note in federation.train().report.notes)


def test_a_site_may_not_drop_the_column_that_divides_the_table(wires, tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y,h\n1,0,a\n2,1,b\n")
    data = {**SCHEMA, "path": path, "client_column": "h"}
    own = {1: {"data.client_column": None, "data.client_names": [], "data.drop_columns": ["h"]}}
    with pytest.raises(RunError, match=r"'b' refused.*just its own share"):
        wires({"data": data}, own=own, names=("a", "b")).train()


def test_sites_may_not_divide_one_table_by_different_columns(wires, tmp_path, caplog):
    (path := tmp_path / "t.csv").write_text("x,y,h,g\n1,0,a,b\n2,1,b,a\n")
    data = {**SCHEMA, "path": path, "client_column": "h"}
    own = {
        site: {"data.client_column": column, "data.drop_columns": [other], "data.clients": None}
        for site, (column, other) in enumerate(["hg", "gh"])
    }
    with pytest.raises(RunError, match=r"'b' refused.*another client_column"):
        wires({"data": data}, own=own, names=("a", "b")).train()
    assert "'g' here and 'h' at the server" in caplog.text


@pytest.mark.parametrize(
    ("roles", "unit"),
    [
        ({"id_column": "id", "drop_columns": "who"}, "record"),
        ({"drop_columns": "id,who"}, "record"),
        ({"person_column": "who", "drop_columns": "id"}, "record"),
        ({"person_column": "who", "drop_columns": "id"}, "person"),
        ({"drop_columns": "id,who"}, "client"),
    ],
    ids=str,
)
def test_a_row_that_moves_during_a_run_is_used_at_one_site(wires, tmp_path, caplog, roles, unit):
    def write(moved):  # The moved rows are of a person whom "b" has, and of one it has not.
        rows = [f"{k},{k % 2},{'ab'[k % 2]},{k},p{k % 20}\n" for k in range(40)]
        rows[5:5] = [f"98,0,{moved},98,p1\n", f"99,0,{moved},99,p99\n"]
        path.write_text("x,y,h,id,who\n" + "".join(rows))

    def held():
        site = federation.sites[1]._joined.site
        return sorted(site._raw_inputs[:, 0].tolist()), site._sizes.tolist()

    def move(metrics):
        if metrics.round == 1:
            before.append(held())
            write("b")
            federation.restart(1)

    path, before = tmp_path / "t.csv", []
    write("a")
    settings = {"data": {**SCHEMA, "path": path, "client_column": "h", **roles}, "unit": unit}
    settings |= {"sites_per_person": 2} if unit == "person" else {}
    roomy = {site: {"budget.epsilon": 30.0} for site in range(2)}
    federation = wires(settings, own=roomy, names=("a", "b"))
    assert federation.checked(federation.train(on_round=move)) == [0, 0]
    assert [held()] == before and "2 of 22 rows are new or changed" in caplog.text
    federation.out = tmp_path / "next run"
    federation.train()
    assert len(held()[0]) == 22


def test_a_site_may_correct_its_file_until_its_first_release(wires, tmp_path):
    (path := tmp_path / "t.csv").write_text("x,y,h\n1,0,aa\n2,1,b\n")
    data = {**SCHEMA, "path": path, "client_column": "h"}
    federation = wires({"data": data}, own={1: {"unit": "client"}}, names=("a", "b"))
    with pytest.raises(RunError, match="Nothing is spent"):
        federation.train()
    path.write_text("x,y,h\n1,0,a\n2,1,b\n")
    federation.own = {}
    for site in range(2):
        federation.restart(site)
    federation.train(resume=True)
    assert len(federation.sites[0]._joined.site._raw_inputs) == 1


def test_reports_say_what_a_federation_assumes_and_shows(wires, tmp_path, capsys):
    federation = wires({"rounds": 1})
    del federation.connections[2]  # As if a faulty row had kept it from starting.
    report, site = federation.train().report, federation.folders[0]
    main(["federation", "report", str(site)])
    shown, verdict = capsys.readouterr().out, audit(federation.out)
    assert verdict.holds and "faulty row" in shown
    for text in (str(report), str(verdict), shown, (federation.out / "report.html").read_text()):
        assert "if no record is at more than one site" in " ".join(text.split())
    for promise in (report.promise, site_report(site).promise):
        assert "takes part, which one faulty row can decide" in promise.public[-1]

    def stating(promise):
        return report.model_copy(update={"promise": promise})

    simulated = Promise.of(Scope(), benchmark=True)
    assert not simulated.assumes and compare(site_report(site), stating(simulated)).faults
    assert not audit(stating(report.promise.model_copy(update={"public": simulated.public}))).holds


@pytest.mark.parametrize("key", ["public_fraction", "validation_fraction"])
def test_a_sites_report_lists_every_row_that_it_ever_took_as_public(folder, capsys, key):
    keys.make_site(site := folder / ".site", "north")
    for split in ({key: 0.3}, {key: 0.3, "seed": 7}, {}):
        data = {**SCHEMA, "path": folder / "c.csv", **split}
        Responder(load_config({"data": data, "budget.epsilon": 1.0}), site)
    main(["federation", "report", str(site)])
    shown = capsys.readouterr().out
    assert shown.count(f"data.{key}: each row was taken as public with probability 0.3") == 1
    assert "data.seed = 0" in shown and "data.seed = 7" in shown


@pytest.mark.parametrize("declared", [{}, {"x": {"range": [0, 99]}}])
@pytest.mark.parametrize("whole", [None, 1])
def test_an_empty_site_takes_its_columns_from_the_public_rows(wires, tmp_path, declared, whole):
    names, text = ("full", "no file", "no bytes", "only public"), "x,z,y\n1,a,0\n2,b,1\n"
    for name in names:
        (tmp_path / "data" / name).mkdir(parents=True)
    (public := tmp_path / "data/only public/public.csv").write_text(text)
    (tmp_path / "data/full/full.csv").write_text("x,z,y\n7,a,1\n")
    (tmp_path / "data/no bytes/no bytes.csv").touch()
    data = {**SCHEMA, "path": "unread.csv", "public_path": public, "columns": declared}
    own = {
        site: {"data.path": tmp_path / "data" / name, "data.clients": whole}
        for site, name in enumerate(names)
    }
    federation = wires({"data": data, "rounds": 1, "noise_seed": 1}, own=own, names=names)
    assert federation.checked(federation.train()) == [0] * 4
    assert len({site_report(folder).promise for folder in federation.folders}) == 1
