"""One unit under two spellings, in two files, or on both the private and the public side."""

from itertools import permutations
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from fedstas_dp.config.data import DataConfig
from fedstas_dp.config.table_paths import is_client_folder
from fedstas_dp.data.load import load
from fedstas_dp.data.overlap import copied_parts, repeated_rows, share_rows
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
    if source == "tensors":
        sides = (rows, ids), (test, public)
        own, held = ((r[["x"]].to_numpy(copy=True), r.y.to_numpy(copy=True), w) for r, w in sides)
        return from_clients([own], held if public else None, unit=unit)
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

    def test_codes_are_not_numbers(self, source):
        assert len(by_ids(source, ["9890e2", "0989e3", *"abc"]).records.persons) == 6

    def test_ids_may_be_exact(self, source):
        ids, exact = (
            ["aB", "Ab", "1.1", "1.10", "1", "1.0"],
            {"person_column": "who", "exact_ids": True},
        )
        assert len(by_ids(source, ids, ["ab"], **exact).records.persons) == 7
        with pytest.raises(DataError, match="cannot be protected"):
            by_ids(source, ids, ["1.0"], **exact)

    def test_a_private_person_has_no_test_rows(self, source):
        by_ids(source, ["0", "7"], ["", "8"])
        with pytest.raises(DataError, match="cannot be protected"):
            by_ids(source, ["0", "7"], ["", "7.0000"])


@pytest.mark.parametrize("source", ["table", "npz", "tensors"])
def test_every_reader_spells_ids_alike(source):
    one = ["Jos\xe9 Lee", "Jose\u0301 Lee", "Jos\xe9  Lee", "Jos\xe9\xa0Lee"]
    for ids in one, one if source == "table" else [name.encode() for name in one]:
        assert by_ids(source, ids).records.persons.tolist() == [0, 4]
    with pytest.raises(DataError, match=r"cannot be protected|in the test set"):
        by_ids(source, one[:2], one[3:])
    causes = dict.fromkeys(["NA", "null", "None", "<NA>", " "], "is missing")
    causes |= dict.fromkeys(["\ufeffP1", "P1\u200b", "P\uff11"], "may or may not be")
    for odd, cause in (causes | {"1.2E+15": "lost digits"}).items():
        with pytest.raises(DataError, match=cause):
            by_ids(source, ["P1", odd])


def test_ids_in_a_coarse_type_are_refused_however_they_come():
    ids = 1e8 + 8 * torch.arange(4.0)

    class Items(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, k):
            return torch.arange(4.0)[k, None], k % 2, ids[k]

    class Stream(IterableDataset):
        def __iter__(self):
            return (Items()[k] for k in range(4))

    for source in Items(), Stream(), (torch.eye(4), [0, 1, 0, 1], list(ids.numpy())):
        with pytest.raises(DataError, match="would merge"):
            from_clients([source], unit="person")
    config = DataConfig(**TABLE, path="frame", person_column="who")
    with pytest.raises(DataError, match="would merge"):
        load(config, 0, table=ROWS[:4].assign(who=ids.numpy()))


@pytest.mark.parametrize("source", ["table", "npz"])
def test_an_id_names_one_row(source):
    by_ids(source, ["a", "b"], ["c"], "record", id_column="who")
    with pytest.raises(DataError, match=r"a row id of the private data.*number their own rows"):
        by_ids(source, ["a", "b"], ["b"], "record", id_column="who")
    with pytest.raises(DataError, match=r"id of an earlier row.*data\.person_column"):
        by_ids(source, ["a", "b", "a"], unit="record", id_column="who")
    with pytest.raises(DataError, match="is missing"):
        by_ids(source, ["a", "NA"], unit="record", id_column="who")


def test_a_row_id_is_checked_beside_a_person_unless_each_numbers_its_own():
    config = DataConfig(**TABLE, path="frame", test_path="t.csv", person_column="p", id_column="id")
    ROWS[9:10].assign(p="", id=1).to_csv("t.csv", index=False)
    load(config, 0, unit="person", table=ROWS[:4].assign(p=[*"aabb"], id=[1, 2, 1, 2]))
    with pytest.raises(DataError, match="a row id of the private data"):
        load(config, 0, unit="person", table=ROWS[:4].assign(p=[*"aabb"], id=[1, 2, 3, 4]))


def test_a_dropped_column_hides_no_copy(tmp_path):
    (tmp_path / "f").mkdir()
    for k, rows in enumerate((ROWS, ROWS[:100])):
        rows.assign(split=k, id=rows.index + 1000 * k).to_csv(f"f/{k}.csv", index=False)
    with pytest.raises(DataError, match="also among the private rows"):
        load(DataConfig(**TABLE, path="f/0.csv", test_path="f/1.csv", drop_columns="split,id"), 0)
    with pytest.raises(DataError, match="repeats the rows"):
        load(DataConfig(**TABLE, path="f", drop_columns="split,id"), 0)
    load(DataConfig(**TABLE, path="f", drop_columns="split", id_column="id"), 0)
    panel = DataConfig(**TABLE, path="f", drop_columns="split,id", person_column="who", clients=2)
    for k in range(2):
        ROWS.assign(split=k, id=0, who=ROWS.index).to_csv(f"f/{k}.csv", index=False)
    load(panel, 0, unit="person")


def test_a_dropped_column_shows_a_copy_among_common_rows():
    rows = ROWS.assign(x=ROWS.index % 3, id=ROWS.index)
    rows[:150].to_csv("t.csv", index=False)
    config = DataConfig(**TABLE, path="t.csv", test_path="test.csv", drop_columns="id")
    rows[150:].to_csv("test.csv", index=False)
    load(config, 0)
    rows[100:].to_csv("test.csv", index=False)
    with pytest.raises(DataError, match="also among the private rows"):
        load(config, 0)


def test_a_folder_of_small_files_that_was_written_twice_is_refused():
    config, rows = DataConfig(**TABLE, path="f"), ROWS[:60].assign(day=np.arange(60) % 20)
    for x in rows.x, rows.x + 100:
        rows.assign(x=x).to_parquet("f", partition_cols=["day"], index=False)
    load(config, 0)
    for x in rows.x, rows.x + 100:
        rows.assign(x=x).to_parquet("f", partition_cols=["day"], index=False)
    with pytest.raises(DataError, match="repeats the rows"):
        load(config, 0)


def test_rows_that_repeat_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    for size in [30, 300, 3000] * 10:
        for mean in 0.1, 1, 2, 3, 10:
            rows = rng.integers(size / mean, size=size).astype(np.uint64)
            assert not repeated_rows(rows, np.arange(size)).size


@pytest.mark.parametrize("source", ["table", "npz"])
def test_true_and_false_are_the_labels_one_and_zero(source):
    for y, labels in (ROWS.y == 1, [0, 1]), (ROWS.y, ["false", "true"]):
        np.savez("a.npz", x=ROWS[["x"]], y=y)
        data = TABLE if source == "table" else {"name": "npz"}
        config = DataConfig(**data | {"labels": labels}, path="a.npz", clients=1)
        found = load(config, 0, table=ROWS.assign(y=y) if source == "table" else None)
        assert found.records.targets.tolist() == ROWS.y.tolist()


def test_own_images_under_a_benchmarks_name_are_checked():
    x, y = np.random.default_rng(0).integers(256, size=(80, 28, 28), dtype=np.uint8), ROWS.y[:80]
    np.savez("a.npz", x=x, y=y, x_test=x[:40], y_test=y[:40])
    with pytest.raises(DataError, match="also among the private rows"):
        load(DataConfig(name="mnist", path="a.npz"), 0)
    np.savez("a.npz", x=x[40:], y=y[40:], x_test=x[:40], y_test=y[:40])
    with pytest.raises(DataError, match="publishes rows of every client"):
        load(DataConfig(name="mnist", path="a.npz", validation_fraction=0.2), 0, unit="client")


def test_oversampled_images_are_refused(tmp_path):
    config = DataConfig(name="images", path="f", labels="a,b", image_size=1)
    for folder in "f/a", "f/b", "store":
        (tmp_path / folder).mkdir(parents=True)
    for k in range(200):
        Image.new("L", (1, 1), k).save(f"f/{'ab'[k >= 30]}/{k}.bmp")
    for name in "0f" * 20, "cat.bmp":  # A content store, and then a plain folder.
        Image.new("L", (1, 1), 255).save(f"store/{name}", "BMP")
    for k in range(2):
        (tmp_path / f"f/b/stored{k}.bmp").symlink_to(tmp_path / "store" / ("0f" * 20))
    load(config, 0)
    for k in range(30):
        Image.new("L", (1, 1), k).save(f"f/a/copy{k}.bmp")
    with pytest.raises(DataError, match="many other images come 2 times"):
        load(config, 0)
    for k in range(2):
        (tmp_path / f"f/b/link{k}.bmp").symlink_to(tmp_path / "store/cat.bmp")
    with pytest.raises(DataError, match="same file"):
        load(config, 0)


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
    with pytest.raises(DataError, match="this client cannot be protected"):
        by_ids("table", ["NA", "ZA"], ["NA"], **named | {"client_names": "NA,ZA"})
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
        assert not share_rows(draw(values, size=size), draw(values, size=public), "test")
    assert not copied_parts(list(draw(values, size=(50, size))))


def test_an_overlap_is_refused_in_either_direction_and_a_few_rows_are_counted(caplog):
    rows, common = np.arange(1, 10_001), np.zeros(9000, int)
    for other in rows[:400], rows + 9000, rows[:400].repeat(3), np.append(rows + 9000, common):
        assert share_rows(rows, other, "test") and share_rows(other, rows, "test")
    assert not share_rows(rows, rows + 9950, "test")
    assert "50 of its 10000 rows" in caplog.text


def test_a_part_is_compared_with_all_others():
    parts = list(np.arange(200_000).reshape(2000, 100))
    assert set(copied_parts([np.arange(-900, 0), *parts, parts[7][1:]])) == {8, 2001}
    assert copied_parts([part[k:] for part in parts for k in range(3)])


@pytest.mark.parametrize("sign", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
def test_versioned_tables_are_refused(tmp_path, sign):
    for file in sign, "data/part-0.csv":
        (tmp_path / file).parent.mkdir()
        ROWS.to_csv(file, index=False)
    for path in ".", "data":
        with pytest.raises(DataError, match="Export the current"):
            load(DataConfig(**TABLE, path=path), 0)


@pytest.mark.parametrize(
    "clients", [{"client_column": "y2", "client_names": "0,1"}, {"clients": 2}]
)
def test_a_row_does_not_follow_the_name_of_its_chunk(tmp_path, clients):
    def identities(cut):
        ROWS.assign(y2=0)[:cut].to_csv("data_0.csv", index=False)
        ROWS.assign(y2=0)[cut:].to_csv("data_1.csv", index=False)
        return set(load(DataConfig(**TABLE, path=".", **clients), 0).records.identities)

    assert identities(100) == identities(200)


def test_clients_that_each_number_their_persons_are_refused():
    clients = [(np.ones((n, 1), np.float32), np.arange(n) % 2, np.arange(n)) for n in (900, 30)]
    with pytest.raises(DataError, match=r"numbers its own persons.*set sites_per_person"):
        from_clients(clients, unit="person")
    assert len(from_clients(clients, unit="person", sites_per_person=1).records.targets) == 900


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


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin"])
def test_a_copy_is_found_whatever_its_format_does_to_times_and_floats(zone):
    noise = np.random.default_rng(0).normal(size=(300, 20)) / 1000
    when = pd.date_range("2024-01-01", periods=300, freq="7777s", tz=zone)
    rows = ROWS.assign(when=when, **{f"x{k}": noise[:, k] for k in range(20)})
    rows.to_csv("t.csv", index=False)
    rows[:100].astype({f"x{k}": "float32" for k in range(20)}).to_parquet("test.parquet")
    with pytest.raises(DataError, match="100 of its rows are also among"):
        load(DataConfig(**TABLE, path="t.csv", test_path="test.parquet"), 0)


@pytest.mark.parametrize("label", [{"labels": "0,1"}, {"label_threshold": 0.5}])
def test_an_open_quotation_mark_swallows_no_rows_that_are_true_or_false(label, tmp_path):
    (tmp_path / "t.csv").write_text('x,y,note\n1,True,"dizzy\n2,False,\n3,True,scar 2"\n4,True,\n')
    data = {"name": "table", "path": "t.csv", "label_column": "y", "drop_columns": ["note"]}
    with pytest.raises(DataError, match="a quotation mark opens"):
        load(DataConfig(**data, **label), 0)


def test_a_tables_clients_may_not_be_named_by_their_persons():
    named = {"person_column": "who", "client_column": "who", "client_names": ["a", "b"]}
    with pytest.raises(DataError, match="named by the ids of their persons"):
        by_ids("table", ["a", "b"], **named)


def test_a_readme_does_not_turn_the_parts_of_a_table_into_clients(tmp_path):
    for name in "part-0.csv", "part-1.csv", "README.md":
        (tmp_path / name).touch()
    assert not is_client_folder(tmp_path)


def test_a_table_is_no_list_of_clients():
    ROWS.to_csv("t.csv")
    with pytest.raises(ValueError, match="looks like a table"):
        DataConfig(**TABLE, path="t.csv", client_column="x", client_names="t.csv")


def test_class_folders_that_differ_only_in_case_are_refused(tmp_path):
    for name in "train/cat", "train/dog", "test/Cat":
        (tmp_path / name).mkdir(parents=True)
    with pytest.raises(DataError, match="only in letter case"):
        load(DataConfig(name="images", path=tmp_path), 0)


def test_only_a_test_image_makes_the_class_of_a_single_image_public(tmp_path):
    for k, name in enumerate(["train/a", "train/a", "train/rare", "test/a"]):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), k).save(f"{name}/{k}.png")
    (tmp_path / "test/rare").mkdir()
    config = DataConfig(name="images", path=tmp_path)
    with pytest.raises(DataError, match="single image"):
        load(config, 0)
    Image.new("L", (1, 1), 9).save("test/rare/9.png")
    load(config, 0)


def save_snapshots(folder, *days):
    for day, rows in enumerate(days):
        rows.assign(dt=f"{folder}{day}").to_parquet(folder, partition_cols=["dt"], index=False)


@pytest.mark.parametrize("data", [{}, {"drop_columns": "saved"}, {"client_column": "dt"}])
def test_a_folders_key_hides_no_copy(data):
    saved = ({"saved": day} if "drop_columns" in data else {} for day in range(3))
    save_snapshots("f", *(ROWS[: 200 + 50 * k].assign(**more) for k, more in enumerate(saved)))
    with pytest.raises(DataError, match="repeats the rows"):
        load(DataConfig(**TABLE, path="f", **data), 0)


def test_a_folders_key_hides_no_public_copy():
    save_snapshots("f", ROWS)
    save_snapshots("g", ROWS[:100])
    with pytest.raises(DataError, match="also among the private rows"):
        load(DataConfig(**TABLE, path="f", test_path="g", categorical_columns="dt"), 0)


def test_panels_and_rows_that_are_equal_by_chance_may_lie_in_keyed_folders():
    save_snapshots("f", *[ROWS.assign(who=ROWS.index % 4)] * 3)
    data = TABLE | {"path": "f", "categorical_columns": "dt"}
    load(DataConfig(**data, person_column="who"), 0, unit="person")
    load(DataConfig(**data, client_column="who", client_names="0,1,2,3"), 0, unit="client")
    rng = np.random.default_rng(0)
    for values in 3, 30, 300, 3000:
        days = (ROWS.assign(x=rng.integers(values, size=300)) for _ in range(8))
        save_snapshots(f"g{values}", *days)
        load(DataConfig(**data | {"path": f"g{values}"}), 0)
    pd.concat([ROWS.assign(y=0), ROWS.assign(y=1)]).to_parquet("h", partition_cols="y", index=False)
    load(DataConfig(**TABLE, path="h"), 0)


@pytest.mark.parametrize(("folder", "copies"), [("all", 120), ("all/a", 40), ("b/more", 40)])
def test_another_class_hides_no_copy_of_an_image(tmp_path, folder, copies):
    def save(folder, shades):
        (tmp_path / folder).mkdir(parents=True)
        for k, shade in enumerate(shades):
            Image.new("L", (1, 1), shade).save(f"{folder}/{k}.bmp")

    config = DataConfig(name="images", path=tmp_path, image_size=1)
    save("a", [*range(60), 254, *[255] * 30])
    save("b", [*range(60, 120), 254, *[255] * 30])
    load(config, 0)
    save(folder, range(copies))
    with pytest.raises(DataError, match="repeats"):
        load(config, 0)


UUIDS = [UUID(bytes=np.random.default_rng(0).bytes(14) + end) for end in (b"ab", b" \t", b"\xff\0")]


@pytest.mark.parametrize("source", ["table", "npz"])
@pytest.mark.parametrize("role", ["person_column", "id_column"])
def test_a_uuid_is_found_in_public_data_in_any_form(source, role):
    def read(own, public):
        rows, test = ROWS[:1].assign(who=[own]), ROWS[1:2].assign(who=[public])
        rows.to_parquet("t.parquet"), test.to_parquet("test.parquet")
        np.savez("a.npz", x=[[0]], y=[0], who=[own], x_test=[[1]], y_test=[1], who_test=[public])
        data = {"name": "npz", "path": "a.npz", "labels": "0,1"}
        data = (
            TABLE | {"path": "t.parquet", "test_path": "test.parquet"}
            if source == "table"
            else data
        )
        load(DataConfig(**data, **{role: "who"}), 0, unit="record" if "id" in role else "person")

    read(UUIDS[0].bytes, str(UUIDS[1]))
    for one in UUIDS:
        for pair in permutations([one.bytes, str(one).upper(), one.hex], 2):
            with pytest.raises(DataError, match="cannot be protected"):
                read(*pair)


def test_one_uuid_in_two_forms_is_not_two_units():
    for source in "table", "npz", "tensors":
        by_ids(source, [str(UUIDS[0]), UUIDS[1].hex])
        with pytest.raises(DataError, match="may or may not be"):
            by_ids(source, [str(UUIDS[0]), UUIDS[0].hex])
    with pytest.raises(DataError, match="may or may not be"):
        by_ids("tensors", [UUIDS[1]], [UUIDS[1].bytes])
    config = DataConfig(**TABLE, path="frame", id_column="id")
    with pytest.raises(DataError, match="in another form"):
        load(config, 0, table=ROWS[:2].assign(id=[UUIDS[1].bytes, str(UUIDS[1])]))


def drawn(x, y, clients, size, test=0, form=lambda x: x):
    """Load clients and a test set that are drawn with replacement."""
    rng = np.random.default_rng(1)
    *own, held = (rng.choice(len(x), n) for n in [size] * clients + [test])
    return from_clients(
        [(form(x[k]), y[k]) for k in own], (form(x[held]), y[held]) if test else None
    )


@pytest.mark.parametrize("form", [lambda x: x, lambda x: {"a": x[:, :3], "b": x[:, 3:]}])
@pytest.mark.parametrize("sizes", [(10, 200, 0), (100, 10, 0), (1, 1000, 200)])
def test_varied_rows_may_not_be_drawn_with_replacement(sizes, form):
    x = np.random.default_rng(0).normal(size=(2000, 8))
    with pytest.raises(DataError, match="also among" if sizes[2] else "more than once"):
        drawn(x, (x[:, 0] > 0).astype(int), *sizes, form)


@pytest.mark.parametrize("kind", ["codes", "powers", "one-hot", "sparse", "vectors", "projected"])
def test_rows_that_are_equal_by_chance_load(kind):
    rng, n = np.random.default_rng(0), 200_000
    codes = rng.integers(0, [70, 2, 3, 5], (n, 4))
    x = {
        "codes": lambda: codes,
        "powers": lambda: np.hstack([codes**k for k in range(1, 6)]),
        "one-hot": lambda: np.hstack([np.eye(70, dtype="f")[codes[:, 0]], codes]),
        "sparse": lambda: rng.random((n, 60)) < 0.03,
        "vectors": lambda: rng.normal(size=(70, 20))[codes[:, 0]],
        "projected": lambda: codes @ rng.normal(size=(4, 20)),
    }[kind]()
    y = rng.integers(0, 2, n) if kind == "projected" else (x[:, 0] > 0).astype(int)
    drawn(x.astype("f"), y, 10, 300, 500)


def test_a_few_true_duplicates_load():
    x = np.random.default_rng(0).normal(size=(3000, 20))
    x[1000:1015], x[2000:2009] = x[:15], x[20:29]
    *clients, test = ((part, np.zeros(1000, int)) for part in np.split(x, 3))
    from_clients(clients, test)


def test_a_file_may_not_hold_all_the_others_even_if_its_rows_are_common(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, [9, 2], (3000, 2)), columns=["x", "y"])
    (folder := tmp_path / "sites").mkdir()
    for k in range(3):
        rows[k::3].to_csv(folder / f"{k}.csv", index=False)
    load(config := DataConfig(**TABLE, path=folder), 0)
    rows.to_csv(folder / "all.csv", index=False)
    with pytest.raises(DataError, match=r"all\.csv repeats the rows"):
        load(config, 0)
    for name, part in {"0": [0], "1": [1], "2": [], "all": [0, 1]}.items():
        rows.iloc[part].to_csv(folder / f"{name}.csv", index=False)
    load(config, 0)
