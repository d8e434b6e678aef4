"""One unit under two spellings, in two files, or on both the private and the public side."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.load import load
from fedstas_dp.data.overlap import KnownRows
from fedstas_dp.data.records import from_clients
from fedstas_dp.errors import DataError

ROWS = pd.DataFrame({"x": np.arange(300) / 7, "y": np.arange(300) % 2})
TABLE = {"name": "table", "label_column": "y", "labels": "0,1"}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_ids(source, ids, public=(), unit="person", **data):
    """Load rows with these ids, and test rows with the ids in `public`."""
    rows, test = ROWS[: len(ids)], ROWS[300 - len(public) :]
    data = data or {"person_column": "who"}
    if source == "table":
        rows.assign(who=ids).to_csv("t.csv", index=False)
        test.assign(who=public).to_csv("test.csv", index=False)
        data |= TABLE | {"path": "t.csv", "test_path": "test.csv" if public else None}
    else:
        held = {"x_test": test[["x"]], "y_test": test.y, "who_test": public} if public else {}
        np.savez("a.npz", x=rows[["x"]], y=rows.y, who=ids, **held)
        data |= {"name": "npz", "path": "a.npz", "labels": "0,1"}
    return load(DataConfig(**data), 0, unit=unit)


@pytest.mark.parametrize("source", ["table", "npz"])
class TestPersonIds:
    def test_a_whole_number_is_one_person_in_any_notation(self, source):
        sevens = ["7", "7.0000", "7e0", "7,00000", f"{7:.18e}"]
        ids = [*sevens, "100000", "1e+05", "0", "0.0000", str(2**60), str(2**60 + 1)]
        assert sorted(np.diff(by_ids(source, ids).records.persons)) == [1, 1, 2, 2, 5]

    @pytest.mark.parametrize(
        "ids", ["12E4 120000", "1.1 1.10", "1e1 10 1f", "1,234 1234", "7.000 7", "7.000 7000"]
    )
    def test_doubtful_twins_are_refused_only_together(self, source, ids):
        first, *others = ids.split()
        by_ids(source, [first, "0e12", "0e34", "1e99999999999999999999", "3"])
        with pytest.raises(DataError, match="may or may not be"):
            by_ids(source, [first, *others])

    def test_a_private_person_has_no_test_rows(self, source):
        by_ids(source, ["0", "7"], ["", "8"])
        with pytest.raises(DataError, match="cannot be protected"):
            by_ids(source, ["0", "7"], ["", "7.0000"])


def test_tensors_do_not_split_a_person():
    x, y = np.zeros((2, 1), np.float32), np.arange(2)
    with pytest.raises(DataError, match="may or may not be"):
        from_clients([(x, y, [7, 8]), (x, y, ["7.0000", "9"])], unit="person")


def test_test_arrays_need_their_persons():
    x, y = ROWS[["x"]], ROWS.y
    np.savez("a.npz", x=x[:9], y=y[:9], who=range(9), x_test=x[9:], y_test=y[9:])
    with pytest.raises(DataError, match="who_test"):
        load(DataConfig(name="npz", path="a.npz", person_column="who"), 0, unit="person")


def test_a_protected_client_has_no_public_rows(tmp_path):
    named = {"unit": "client", "client_column": "who", "client_names": "7,8,9"}
    data = by_ids("table", ["7", "7.0000", "8"], ["9", ""], **named)
    assert np.diff(data.records.offsets).tolist() == [2, 1, 0]
    with pytest.raises(DataError, match="this client cannot be protected"):
        by_ids("table", ["7", "8"], ["7.0000"], **named)
    with pytest.raises(DataError, match=r"data\.client_names"):
        by_ids("table", ["7", "8"], ["9"], **named | {"client_names": ()})
    for folder, rows in ("train", ROWS[:9]), ("test", ROWS[9:]):
        (tmp_path / folder).mkdir()
        rows.to_csv(f"{folder}/north.csv", index=False)
    with pytest.raises(DataError, match="named for a client"):
        load(DataConfig(**TABLE, path="train", test_path="test"), 0, unit="client")


@pytest.mark.parametrize(("size", "taken"), [(4, 4), (300, 300), (300, 40)])
def test_copied_rows_are_refused(tmp_path, size, taken):
    (tmp_path / "f").mkdir()
    rows, copy = ROWS[:size], ROWS[:taken][::-1]
    rows.to_csv("f/visits.csv", index=False)
    copy.to_parquet("f/visits.parquet")
    with pytest.raises(DataError, match="repeats the rows"):
        load(DataConfig(**TABLE, path="f", clients=2), 0)
    for frame in None, rows.assign(notes="none"):
        config = DataConfig(**TABLE, path="f/visits.csv", test_path="f/visits.parquet")
        with pytest.raises(DataError, match="also among the private rows"):
            load(config, 0, table=frame)
    np.savez("a.npz", x=rows[["x"]], y=rows.y, x_test=copy[["x"]], y_test=copy.y)
    with pytest.raises(DataError, match="also among the private rows"):
        load(DataConfig(name="npz", path="a.npz"), 0)


@pytest.mark.parametrize("size", [20, 100, 2000])
@pytest.mark.parametrize("values", [4, 30, 100, 500, 3000, 20_000])
def test_rows_that_are_equal_by_chance_are_accepted(size, values):
    draw = np.random.default_rng(0).integers
    for public in [12, 50, 1000] * 30:
        assert not KnownRows(draw(values, size=size)).hold_most_of(draw(values, size=public))


def test_hard_links_are_refused(tmp_path):
    for k, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2), k).save(f"{name}/0.png")
    (tmp_path / "a/1.png").hardlink_to("a/0.png")
    with pytest.raises(DataError, match="same file"):
        load(DataConfig(name="images", path=tmp_path, labels="a,b"), 0)


def test_the_report_says_that_copies_of_public_rows_are_known():
    ROWS.to_csv("t.csv", index=False)
    data = load(DataConfig(**TABLE, path="t.csv", public_fraction=0.2), 0)
    assert "public copy" in " ".join(data.public.unprotected)
