"""Client lists, persons and data frames."""

import json

import numpy as np
import pytest
import torch

import fedstas_dp
from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.identity import hashes
from fedstas_dp.data.load import load
from fedstas_dp.data.partition import partition
from fedstas_dp.data.records import from_clients
from fedstas_dp.errors import DataError

SCHEMA = {
    "name": "table",
    "label_column": "y",
    "labels": "0,1",
    "columns": {"x": {"range": [-2, 2]}},
}
VISITS = (
    "who,site,x,y\nann,a,0,0\nbob,A,1,1\nann,b,2,0\ncy,c,-1,1\nann,b,-2,1\ndi,d,0.5,1\nbob,a,0,1\n"
)


@pytest.fixture
def read(tmp_path):
    def read(text=VISITS, unit="record", sites=1, **settings):
        (tmp_path / "t.csv").write_text(text)
        named = {"client_column": "site", "client_names": "b,a,e", "person_column": "who"}
        config = DataConfig(path=tmp_path / "t.csv", **SCHEMA | named | settings)
        return load(config, 0, unit=unit, sites_per_person=sites)

    return read


def test_unlisted_clients_are_pooled_unless_the_unit_is_a_client(read, caplog):
    data = read()
    assert data.public.names == ("a", "b", "e", "(other)")
    assert np.diff(data.records.offsets).tolist() == [3, 2, 0, 2]
    assert "2 of 7 rows belong to clients that are not on the list" in caplog.text
    data = read(unit="client")
    assert (data.public.names, np.diff(data.records.offsets).tolist()) == (
        ("a", "b", "e"),
        [3, 2, 0],
    )
    with pytest.raises(DataError, match=r"data\.client_names"):
        read(client_names=())


def test_spellings_of_a_client_in_public_rows_are_one_client(read):
    rows = "".join(f"{k},{['north', 'North', 'North', 'East'][k % 4]},0,1\n" for k in range(200))
    data = read("who,site,x,y\n" + rows, client_names=(), public_fraction=0.3)
    assert data.public.names == ("East", "North", "(other)")
    assert data.records.offsets[-1] == data.records.offsets[-2]


def test_a_person_is_kept_where_most_of_their_rows_are(read, caplog):
    records = read(unit="person").records
    assert records.inputs[:, 0].tolist() == [1, 0, 2, -2, -1, 0.5]
    assert (records.offsets.tolist(), records.persons.tolist()) == (
        [0, 2, 4, 4, 6],
        [0, 2, 4, 5, 6],
    )
    assert "more clients than sites_per_person" in caplog.text
    assert read(unit="person", sites=2).records.persons.tolist() == [0, 1, 3, 5, 6, 7]


@pytest.mark.parametrize(
    ("row", "message"), [(",a,0,0", "needs an id"), ("Ann,a,0,0", "may or may not be the person")]
)
def test_a_doubtful_person_is_refused(read, row, message):
    with pytest.raises(DataError, match=f"line 9.*{message}"):
        read(VISITS + row, unit="person")


def test_a_person_in_a_public_file_is_refused(read, tmp_path):
    (tmp_path / "test.csv").write_text("who,x,y\ncy,0,1\n")
    with pytest.raises(DataError, match=r"line 5.*also in data\.test_path"):
        read(unit="person", test_path=tmp_path / "test.csv")


def test_ids_and_the_path_of_a_client_list_reach_no_shareable_file(tmp_path):
    rows = "".join(f"secret{k % 50},private{k},s{k % 2},{k % 3},{k % 2}\n" for k in range(200))
    (tmp_path / "t.csv").write_text("who,id,site,x,y\n" + rows)
    (tmp_path / "hidden.txt").write_text("\ufeffs0\r\n\r\ns1\r\n")
    data = {"name": "table", "path": "t.csv", "label_column": "y", "client_names": "hidden.txt"}
    data |= {"client_column": "site", "person_column": "who", "id_column": "id"}
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in data.items())
    (tmp_path / "run.toml").write_text(f"[data]\npublic_fraction = 0.3\n{keys}")
    result = fedstas_dp.run(tmp_path / "run.toml", model="linear", rounds=1, out=tmp_path / "out")
    assert result.report.clients == ("s0", "s1", "(other)")
    shared = b"".join(file.read_bytes() for file in (tmp_path / "out").glob("*.*"))
    assert not any(word in shared for word in (b"secret1", b"private1", b"hidden.txt"))


def test_person_ids_of_any_kind_meet_across_clients():
    x, y = torch.arange(3.0)[:, None], [0, 1, 0]
    clients = [(x, y, torch.tensor([7, 8, 7])), [], (x + 10, y, ["8", 8.0, b"a"])]
    records = from_clients(clients, unit="person").records
    assert records.inputs.ravel().tolist() == [0, 2, 10, 11, 12]
    assert (records.offsets.tolist(), records.persons.tolist()) == ([0, 2, 2, 5], [0, 2, 4, 5])
    assert from_clients(clients, unit="record").records.persons is None
    for faulty in [(x, y), (x, y, [1, 2]), (x, y, [1, None, 2]), (x, y, np.array([1, np.nan, 2]))]:
        with pytest.raises(DataError, match="person"):
            from_clients([faulty], unit="person")


def test_one_target_cannot_change_the_task():
    with pytest.raises(DataError, match="mix integers"):
        from_clients([(torch.zeros(3, 1), [0, 1, 0.5])])


def test_data_frames_are_matched_by_name():
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    first, turned = {"age": [30], "dose": [0.5]}, {"dose": [2], "age": [60]}
    clients = [
        (pd.DataFrame(first), pd.Series([0])),
        (pl.DataFrame(turned), pl.Series([1])),
        (pa.table(turned), pa.array([1])),
    ]
    data = from_clients(clients, (pd.DataFrame(turned), [1]))
    assert data.records.inputs.tolist() == [[30, 0.5], [60, 2], [60, 2]]
    assert (data.public.test[0].tolist(), data.public.task) == ([[60, 2]], "classification")
    for other, message in [
        (pd.DataFrame({"age": [1], "mass": [1]}), "has the column 'dose'"),
        (pd.DataFrame({"age": [1], "dose": ["high"]}), "'dose'.*not numbers"),
        (np.ones((1, 2)), "different orders"),
    ]:
        with pytest.raises(DataError, match=message):
            from_clients([*clients, (other, [0])])


def counts(**settings):
    labels, config = np.arange(60_000) % 10, DataConfig(clients=100, **settings)
    owners = partition(hashes(b"%d" % k for k in range(60_000)), labels, 10, config, 0)
    return np.bincount(owners * 10 + labels, minlength=1000).reshape(100, 10)


def test_a_partition_by_identity_has_the_requested_shape():
    assert counts().sum(axis=1).std() == pytest.approx(600**0.5, rel=0.2)
    assert np.log(counts(size_skew=1).sum(axis=1)).std() == pytest.approx(1, abs=0.2)
    assert (counts(partition="shards") > 0).sum(axis=1).max() == 2
    for alpha, low, high in [
        (1e-300, 0.99, 1),
        (0.01, 0.88, 0.98),
        (1, 0.25, 0.37),
        (1e4, 0, 0.13),
    ]:
        assert low < counts(dirichlet_alpha=alpha).max(axis=1).sum() / 60_000 <= high


@pytest.mark.parametrize(
    ("arranged", "settings"),
    [
        ({}, {"unit": "client"}),
        ({}, {"unit": "person"}),
        ({"unit": "person"}, {}),
        ({"unit": "person", "sites": 2}, {"unit": "person"}),
    ],
)
def test_data_that_was_arranged_for_another_unit_is_refused(read, arranged, settings):
    with pytest.raises(DataError, match="not arranged for unit"):
        fedstas_dp.run(clients=read(**arranged), model="linear", **settings)
