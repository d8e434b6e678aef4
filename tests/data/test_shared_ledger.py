"""A shared ledger follows each row's spend as the data grows."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image

import fedstas_dp
from fedstas_dp.data.load import load
from fedstas_dp.data.records import from_clients
from fedstas_dp.engine.shared_ledger import load_for, open_shared, placement, sole_use
from fedstas_dp.errors import ConfigError, DataError, RunError
from privacy import Gaussian, Ledger, LedgerError, Scope

ROWS = [f"{k},s{k % 3},{k * 7 % 11},{k % 2}" for k in range(200)]
NAMED = {"client_column": "site", "drop_columns": "id"}
RELEASE = Gaussian(noise_multiplier=5, clip=1)


@pytest.fixture
def shared(tmp_path):
    def shared(rows=ROWS, header="id,site,x,y", unit="record", **data):
        (tmp_path / "rows.csv").write_text("\n".join([header, *rows]))
        source = {"name": "table", "path": tmp_path / "rows.csv", "label_column": "y"}
        source |= {"public_fraction": 0.2, "drop_columns": "id,site"} | data
        budget = {"ledger": tmp_path / "total.jsonl", "total_epsilon": 9}
        config = fedstas_dp.load_config({"data": source, "budget": budget, "unit": unit})
        shared.config, shared.data = config, load_for(config)
        return open_shared(config, shared.data, Scope(unit=unit))

    return shared


@pytest.mark.parametrize("deal", [NAMED, {}, {"dirichlet_alpha": 0.1}, {"id_column": "id"}])
def test_a_table_may_gain_rows_and_keeps_its_public_ones(shared, deal, tmp_path):
    public = set()
    for runs in range(6):
        ledger = shared(ROWS[: 150 + 10 * runs], **deal)
        assert ledger.spends().min() == pytest.approx(ledger.spends().max())
        ledger.charge([0], RELEASE)
        public.add(tuple(shared.data.placement.public))
    assert len(public) == 1 and not (tmp_path / "total.jsonl.1").exists()


def test_a_ledger_keeps_to_one_person_column(shared):
    rows = [f"{row},{k // 6 * 3 + k % 3}" for k, row in enumerate(ROWS)]
    data = {"client_column": "site", "client_names": "s0,s1,s2", "public_fraction": None}
    data |= {"header": "id,site,x,y,patient", "labels": "0,1", "unit": "person"}
    shared(rows, **data, person_column="id", drop_columns="patient")
    with pytest.raises(LedgerError):
        shared(rows, **data, person_column="patient", drop_columns="id")


def test_a_ledger_needs_its_protected_marks(shared, tmp_path):
    shared().charge([0], RELEASE)
    (tmp_path / "total.jsonl.protected").unlink()
    with pytest.raises(LedgerError, match="must move with the ledger"):
        shared()


def test_an_edit_makes_no_protected_row_public(shared):
    def public(data):
        return set(data.public.test[0][:, 0].tolist())

    settings = {"columns": {"id": {"range": [-2, 200]}}, "drop_columns": "site"}
    shared(**settings)
    before = public(shared.data)
    shared([row.replace("s1", "south") for row in ROWS], **settings)
    assert set() < public(shared.data) < before
    unrestricted = load(shared.config.data, 0)
    assert public(unrestricted) - before
    with pytest.raises(LedgerError, match="may have been protected"):
        open_shared(shared.config, unrestricted)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"dirichlet_alpha": 1}, {"labels": [0, 1, 2]}),
        ({"public_fraction": None, "labels": "0,1"}, {"rows": ROWS * 2}),
        ({"id_column": "id"}, {}),
        (NAMED, {"rows": [row.replace("s1", "s2") for row in ROWS[:9]] + ROWS[9:]}),
        (NAMED | {"client_names": "s0,s1"}, {"client_names": "s0,s1,S1"}),
        (NAMED | {"client_names": "s0,s1"}, {"client_names": ["s0"]}),
        (NAMED | {"person_column": "id", "unit": "person"}, {"rows": [*ROWS, *["9,s1,1,1"] * 2]}),
    ],
)
def test_each_client_takes_the_largest_spend_before_a_run(shared, first, then):
    ledger = shared(**first)
    ledger.charge([1], RELEASE)
    spend = ledger.spend(1)
    spends = shared(**first | then).spends()
    assert spend <= spends.min() <= spends.max() <= spend * (1 + 1e-9)


def test_tensors_that_are_dealt_anew_stay_within_the_total(tmp_path):
    inputs, targets = torch.randn(240, 2), torch.arange(240) % 2
    budget = {"epsilon": 1, "total_epsilon": 5, "ledger": tmp_path / "total.jsonl"}
    costs = []
    for seed in range(2):
        rows = torch.randperm(240).view(6, -1)
        clients = [(inputs[own], targets[own]) for own in rows]
        settings = {"rounds": 2, "clients_per_round": 1, "seed": seed, "budget": budget}
        report = fedstas_dp.run(clients=clients, model=torch.nn.Linear(2, 2), **settings).report
        total, cost = Ledger.open(budget["ledger"]), np.zeros(6)
        for charge in report.charges:
            cost[charge.clients] += total.gate.measure(charge.mechanism.cost)
        costs.append(cost)
    assert costs[0].min() < costs[0].max()
    assert (total.gate.limit - total.filter_balances() >= costs[0].max() + costs[1] - 1e-9).all()


def test_runs_on_a_users_data_take_turns(shared, tmp_path):
    shared()
    path, started = tmp_path / "total.jsonl", threading.Event()

    def second():
        with sole_use(path, shared.data):
            started.set()

    with sole_use(path, shared.data):
        (thread := threading.Thread(target=second)).start()
        assert not started.wait(0.2)
    thread.join()
    assert started.is_set()


def test_a_resumed_run_is_levelled_only_after_another_run(shared, tmp_path):
    total, own = shared(), tmp_path / "run.jsonl"
    Ledger(total.terms.budget, total.terms.clients, path=own, total=total).charge([0], RELEASE)
    assert open_shared(shared.config, shared.data, run_ledger_path=own).spend(2) == 0
    total.charge([1], RELEASE)
    assert open_shared(shared.config, shared.data, run_ledger_path=own).spend(2) > 0


def test_a_total_that_stops_a_run_keeps_enough_for_its_evaluation(shared):
    shared(public_fraction=None, labels="0,1", clients=2)
    budget = {"epsilon": 9, "total_epsilon": 9}
    report = fedstas_dp.run(shared.config, rounds=30, budget=budget).report
    assert "shared ledger" in report.stopped and report.charges[-1].channel == "evaluation"
    assert report.charges[-1].clients.tolist() == [0, 1]


def test_a_run_that_the_total_cannot_pay_for_leaves_it_unchanged(shared):
    ledger = shared()
    ledger.charge([0], RELEASE)
    for _ in range(ledger.affordable([0], RELEASE)[0]):
        ledger.charge([0], RELEASE)
    before = ledger.path.read_bytes()
    with pytest.raises(ConfigError, match="used up"):
        fedstas_dp.run(shared.config, rounds=1)
    assert ledger.path.read_bytes() == before


def test_rows_that_are_no_longer_recognised_are_refused(shared):
    shared()
    with pytest.raises(DataError, match=r"data\.id_column"):
        shared([f"{row},1" for row in ROWS], "id,site,x,y,new")


def test_another_unit_is_refused(shared):
    shared(person_column="id")
    with pytest.raises(LedgerError, match="cannot pay for a run with unit='person'"):
        shared(person_column="id", unit="person")


def test_the_ledger_holds_nothing_of_the_private_rows(shared):
    def described(rows):
        shared(rows, **NAMED)
        return len(shared.data.public.test[0]), placement(shared.config, shared.data)

    whole = described(ROWS)
    private = [
        found for k in range(8) if (found := described(ROWS[:k] + ROWS[k + 1 :]))[0] == whole[0]
    ]
    assert set(private) == {whole}


@pytest.mark.parametrize("damage", ["moved", "cut", "started again"])
def test_resuming_is_refused_when_the_shared_ledger_lost_charges(shared, damage, tmp_path):
    path, own = tmp_path / "total.jsonl", tmp_path / "run.jsonl"
    total = shared(client_names=["s0"], **NAMED)
    run = Ledger(total.terms.budget, total.terms.clients, path=own, total=total)
    for number in range(3):
        run.charge([0], RELEASE, round=number)
    shared(client_names=["s0", "s1"], **NAMED)  # The charges are now in the earlier file.
    assert open_shared(shared.config, shared.data, run_ledger_path=own).charges == 3

    if damage == "cut":
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    else:
        path.unlink()
    if damage == "started again":
        shared(client_names=["s0", "s1"], **NAMED)
    with pytest.raises(RunError, match="lacks charges"):
        open_shared(shared.config, shared.data, run_ledger_path=own)
    assert path.exists() == (damage != "moved")


def test_rows_that_were_protected_as_tensors_do_not_become_public(shared, tmp_path):
    shared(**NAMED, client_names=["s0"])
    config, names = shared.config, shared.data.public.names
    (tmp_path / "total.jsonl").unlink()
    tensors = from_clients({name: (torch.zeros(2, 1), torch.arange(2)) for name in names})
    open_shared(config, tensors).charge([0], RELEASE)
    with pytest.raises(LedgerError, match="public_fraction"):
        shared(**NAMED, client_names=["s0"])
    assert shared(**NAMED, client_names=["s0"], public_fraction=None, labels="0,1").spend(1) > 0


@pytest.mark.parametrize("key", ["public_path", "test_path"])
@pytest.mark.parametrize("change", ["edited", "moved"])
def test_a_file_that_was_protected_cannot_be_named_as_public(shared, tmp_path, key, change):
    first, other, new = (tmp_path / f"{name}.csv" for name in ("rows", "other", "new"))
    for path, rows in ((other, ROWS[100:150]), (new, ROWS[150:])):
        path.write_text("\n".join(["id,site,x,y", *rows]))
    data = {"public_fraction": None, "labels": "0,1"}
    shared(ROWS[:100], **data, **{key: other}).charge([0], RELEASE)
    shared(ROWS[:100], **data, **{key: new})
    if change == "moved":
        first = first.rename(tmp_path / "moved.csv")
    with pytest.raises(LedgerError, match="protected that file"):
        shared(ROWS[:99], **data, path=other, **{key: first})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"unit": "person", "person_column": "id", "drop_columns": "site"}, "a person"),
        ({"unit": "client", "client_names": "s0,s1,s2", **NAMED}, "a client"),
        ({"id_column": "id", "drop_columns": "site"}, "a row id"),
        ({}, "rows"),
    ],
)
def test_a_fold_cannot_publish_what_an_earlier_fold_protected(shared, tmp_path, data, cause):
    def fold(k, name):
        (tmp_path / name).write_text("\n".join(["id,site,x,y", *ROWS[k::3]]))
        rows = [row for row in ROWS if f"s{k}" not in row]
        return shared(rows, **data, public_fraction=None, labels="0,1", test_path=tmp_path / name)

    fold(0, "first.csv").charge([0], RELEASE)
    fold(0, "again.csv")
    with pytest.raises(LedgerError, match=f"holds {cause} that an earlier run"):
        fold(1, "second.csv")


def test_folds_of_a_survey_whose_rows_all_have_copies_cannot_share_a_ledger(tmp_path):
    answers = np.random.default_rng(0).integers(3, size=(700, 3)).astype(np.float32)
    config = fedstas_dp.load_config({"budget": {"ledger": tmp_path / "l", "total_epsilon": 9}})

    def opened(own, held):
        private, test = ((answers[rows], np.zeros(len(rows), int)) for rows in (own, held))
        return open_shared(config, from_clients([private], test))

    opened(np.r_[:400], np.r_[400:600]).charge([0], RELEASE)
    opened(np.r_[:400], np.r_[400:600])
    opened(np.r_[:400], np.r_[600:700])
    with pytest.raises(LedgerError, match="split in another way"):
        opened(np.r_[200:600], np.r_[:200])


@pytest.mark.parametrize("source", ["table", "npz", "mnist", "images", "tensors"])
def test_folds_of_any_source_cannot_share_a_ledger(tmp_path, source):
    x = np.random.default_rng(0).integers(256, size=(80, 28, 28), dtype=np.uint8)
    y, budget = np.arange(80) // 2 % 2, {"ledger": tmp_path / "total.jsonl", "total_epsilon": 9}

    def fold(k):
        own, held = np.arange(k, 80, 2), np.arange(1 - k, 80, 2)
        data = {"name": source, "path": tmp_path / f"{k}.npz", "clients": 2}
        np.savez(data["path"], x=x[own], y=y[own], x_test=x[held], y_test=y[held])
        if source == "table":  # The test file lacks the column that the run drops.
            data |= {"path": tmp_path / f"{k}.csv", "test_path": tmp_path / f"test{k}.csv"}
            data |= {"label_column": "y", "labels": "0,1", "drop_columns": "note"}
            data["path"].write_text("x,y,note\n" + "".join(f"{r},{y[r]},n\n" for r in own))
            data["test_path"].write_text("x,y\n" + "".join(f"{r},{y[r]}\n" for r in held))
        for row in range(80) if source == "images" else ():
            data["path"] = tmp_path / str(k)
            folder = data["path"] / ("train" if row in own else "test") / str(y[row])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(x[row]).save(folder / f"{row}.{('png', 'bmp')[k]}")
        if source == "tensors":
            clients = from_clients([(x[own] / 255, y[own])], (x[held] / 255, y[held]))
            return open_shared(fedstas_dp.load_config({"budget": budget}), clients)
        config = fedstas_dp.load_config({"data": data, "budget": budget})
        return open_shared(config, load_for(config))

    fold(0).charge([0], RELEASE)
    fold(0)
    with pytest.raises(LedgerError, match="holds rows that an earlier run"):
        fold(1)


def test_a_run_resumes_after_another_has_added_a_client(shared, tmp_path):
    data = NAMED | {"unit": "client", "public_fraction": None, "labels": "0,1"}
    total, own = shared(**data, client_names="s0,s1"), tmp_path / "run.jsonl"
    Ledger(
        total.terms.budget, total.terms.clients, path=own, total=total, scope=total.terms.scope
    ).charge([0], RELEASE)
    first = shared.config, shared.data
    (grown := shared(**data, client_names="s0,s1,s2")).charge([2], RELEASE)
    spend = grown.spend(2)
    with pytest.raises(LedgerError, match="other clients"):
        open_shared(*first, total.terms.scope)
    resumed = open_shared(*first, total.terms.scope, own)
    assert resumed.spends().min() >= spend
    resumed.charge([1], RELEASE)
    spend = resumed.spend(1)
    assert spend <= shared(**data, client_names="s0,s1,s2").spends().min()


@pytest.fixture
def with_test(shared, tmp_path):
    def with_test(rows, public, header="id,site,x,y", test_header=None, **data):
        def lines(rows, header):
            return [",".join(f"{row},1".split(",")[: header.count(",") + 1]) for row in rows]

        path, test_header = tmp_path / "test.csv", test_header or header
        path.write_text("\n".join([test_header, *lines(public, test_header)]))
        data |= {"public_fraction": None, "labels": "0,1", "client_names": "s0,s1,s2"}
        ledger = shared(lines(rows, header), header, test_path=path, **NAMED | data)
        ledger.charge([0], RELEASE)

    return with_test


@pytest.mark.parametrize("header", ["id,site,x,y,z", "id,site,w,y"])
@pytest.mark.parametrize("ids", [(None, None), ("id", None), (None, "id")])
def test_new_public_rows_that_cannot_be_compared_are_refused(with_test, header, ids):
    with_test(ROWS[:100], ROWS[150:], id_column=ids[0])
    with pytest.raises(LedgerError, match="other columns than an earlier run"):
        with_test(ROWS[50:100], ROWS[:50], header, id_column=ids[1])


def test_columns_may_change_under_one_id_column(with_test):
    with_test(ROWS[:100], ROWS[150:], id_column="id")
    with_test(ROWS[:100], ROWS[140:], "id,site,x,y,z", id_column="id")
    with pytest.raises(LedgerError, match="holds a row id"):
        with_test(ROWS[50:100], ROWS[:50], "id,site,w,y", id_column="id")


def test_a_public_table_serves_again_with_other_features(with_test):
    header = "id,site,x,y,z"
    with_test(ROWS[:100], ROWS[150:], test_header=header)
    with_test(ROWS[:100], ROWS[150:][::-1], header)
    with pytest.raises(LedgerError, match="other columns than an earlier run"):
        with_test(ROWS[:100], ROWS[140:], header)


@pytest.mark.parametrize("source", ["table", "npz"])
def test_another_label_does_not_hide_protected_rows(tmp_path, source):
    x = np.random.default_rng(0).normal(size=(400, 2))

    def start(number, rows, labels):
        y, path = np.array(labels)[np.arange(400) % 2], tmp_path / f"{number}.npz"
        data = {"name": source, "labels": labels}
        if source == "npz":
            np.savez(path, x_train=x[rows], y_train=y[rows], x_test=x[~rows], y_test=y[~rows])
            data["path"] = path
        for key, side in (("path", rows), ("test_path", ~rows)) if source == "table" else ():
            data |= {key: tmp_path / f"{key}{number}.csv", "label_column": "y"}
            lines = (f"{a},{b},{c}\n" for (a, b), c in zip(x[side], y[side], strict=True))
            data[key].write_text("a,b,y\n" + "".join(lines))
        budget = {"ledger": tmp_path / "total.jsonl", "total_epsilon": 9}
        config = fedstas_dp.load_config({"data": data, "budget": budget})
        open_shared(config, load_for(config)).charge([0], RELEASE)

    start(1, np.arange(400) < 300, ["no", "yes"])
    start(2, np.arange(400) < 300, ["well", "ill"])
    with pytest.raises(LedgerError, match="holds rows that an earlier run"):
        start(3, np.arange(400) >= 100, ["off", "on"])


def test_an_earlier_runs_rows_are_known_again_even_if_they_are_common(with_test):
    drawn = np.random.default_rng(0).integers(0, [9, 2], (4, 500, 2))
    first, second, test, other = ([f"0,s,{x},{y}" for x, y in rows] for rows in drawn)
    with_test(first, test)
    with_test(second, other)
    with pytest.raises(LedgerError, match="holds rows that an earlier run"):
        with_test(second, first[::-1])
