"""Removing one unit from a user's files changes one term, and nothing public."""

import csv
import gzip
import io
import shutil
from collections import Counter
from dataclasses import fields

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data import arrays, table_identity
from fedstas_dp.data.identity import mix
from fedstas_dp.data.load import load


def generate(seed, size=70):
    """Rows with exact copies, clients of one row, a rare category and persons at several sites."""
    rng = np.random.default_rng(seed)
    rows = [
        {
            "site": f"s{rng.integers(3)}" if k % 8 else f"only{k}",
            "patient": f"secret-{rng.integers(45)}",
            "dose": [0.5, 1.234, 1234.0, 22.3, None, float(k)][rng.integers(6)],
            "ward": "rare" if k == 5 else ["a, b", "c"][rng.integers(2)],
            "seen": f"2024-01-{rng.integers(1, 29):02}",
            "y": int(rng.integers(3)),
        }
        for k in range(size)
    ]
    rows += [rows[k] for k in rng.integers(6, size=size // 3)]
    return [rows[k] for k in rng.permutation(len(rows))]


def as_text(rows, delimiter=",", header=True):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerows([list(rows[0])] * header + [row.values() for row in rows])
    return text.getvalue()


def write_table(kind, rows, folder):
    path = folder / f"rows.{kind}"
    if kind == "csv":
        path.write_text(as_text(rows))
    elif kind == "csv.gz":
        path.write_bytes(gzip.compress(as_text(rows).encode()))
    elif kind == "txt":  # Semicolons, decimal commas, another column order, and row numbers.
        turned = [{"": k} | dict(reversed(row.items())) for k, row in enumerate(rows)]
        path.write_text(as_text(turned, ";").replace(".", ","))
        return {"path": path, "decimal": ","}
    elif kind == "data":
        path.write_text(as_text(rows, header=False))
        return {"path": path, "header": False, "column_names": list(rows[0])}
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(list(rows[0]))
        for row in rows:
            book.active.append(list((row | {"seen": np.datetime64(row["seen"]).item()}).values()))
        book.save(path)
    elif kind == "folder":
        path = folder
        for site in ("s0", "s1", "s2"):
            own = [row | {"site": "x"} for row in rows if row["site"] == site]
            own += [row | {"site": "x"} for row in rows if site == "s0" and row["site"][0] == "o"]
            (folder / f"{site}.csv").write_text(as_text(own))
    else:
        table = pa.Table.from_pylist(rows)
        table = table.set_column(4, "seen", table["seen"].cast(pa.timestamp("us")))
        if kind == "partitioned":
            pyarrow.parquet.write_to_dataset(table, path, partition_cols=["ward", "y"])
        else:
            write = pyarrow.parquet.write_table if kind == "pq" else pyarrow.feather.write_feather
            write(table, path)
    return {"path": path}


def write(kind, rows, folder):
    """Save the rows as a source of this kind, and return the settings that read it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    if kind in TABLES:
        settings = {"name": "table", "label_column": "y", "drop_columns": ["patient", "site"]}
        return settings | write_table(kind, rows, folder)
    values = [[row["dose"] or 0, int(row["seen"][-2:]), len(row["ward"])] for row in rows]
    x, y = np.array(values), np.array([row["y"] for row in rows])
    if kind == "npz":
        np.savez(folder / "a.npz", x=x, y=y, patient=[row["patient"] for row in rows])
        return {"name": "npz", "path": folder / "a.npz", "person_column": "patient"}
    pixels = (x * 9 % 256).astype(np.uint8)
    if kind == "plain npz":
        np.savez(folder / "a.npz", x=x, y=y)
        return {"name": "npz", "path": folder / "a.npz"}
    if kind == "own mnist":
        images = np.tile(pixels, 262)[:, :784]
        np.savez(folder / "a.npz", x_train=images, y_train=y, x_test=images[:1] * 0, y_test=[0])
        return {"name": "mnist", "path": folder / "a.npz", "public_fraction": None}
    for k, label in enumerate(y):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels[k][None, None]).save(folder / str(label) / f"{k}.bmp")
    return {"name": "images", "path": folder, "image_size": 1}


TABLES = ["csv", "csv.gz", "txt", "data", "xlsx", "pq", "feather", "partitioned", "folder"]
SOURCES = [*TABLES, "npz", "plain npz", "own mnist", "images"]
DEALS = [
    {"clients": 5, "size_skew": 1},
    {"clients": 5, "dirichlet_alpha": 0.3, "validation_fraction": 0.2},
    {"clients": 4, "partition": "shards", "validation_fraction": 0.1},
]
NAMED = {"client_column": "site"}


def read(kind, rows, folder, settings, **options):
    settings = {"public_fraction": 0.3} | write(kind, rows, folder / "rows") | settings
    return load(DataConfig(**settings), 0, **options)


def public_values(data):
    values = {field.name: getattr(data.public, field.name) for field in fields(data.public)}
    return values | {"test": [part.tolist() for part in data.public.test or np.zeros((2, 0))]}


def terms(data):
    """Each unit's client and encoded rows."""
    records = data.records
    bounds = getattr(records, "persons", None)
    bounds = np.arange(len(records.targets) + 1) if bounds is None else bounds
    assert set(records.offsets) <= set(bounds)
    clients = np.searchsorted(records.offsets, bounds[:-1], side="right") - 1
    return Counter(
        (client, records.inputs[a:b].numpy().tobytes(), records.targets[a:b].numpy().tobytes())
        for client, a, b in zip(clients, bounds[:-1], bounds[1:], strict=True)
    )


def check_removals(kind, folder, settings, seed, removals=4, **options):
    """Remove units one at a time, until enough of them have been private ones."""
    rows = generate(seed)
    before = read(kind, rows, folder, settings, **options)
    for k in range(20):
        if options.get("unit") == "person":
            rest = [row for row in rows if row["patient"] != rows[k]["patient"]]
        else:
            rest = rows[:k] + rows[k + 1 :]
        after = read(kind, rest, folder, settings, **options)
        if lost := len(public_values(before)["test"][1]) - len(public_values(after)["test"][1]):
            assert lost == len(rows) - len(rest)  # The unit itself was public.
        elif "validation_fraction" in settings and terms(before).total() == terms(after).total():
            continue  # It was public too, but only the validation rows are kept to be seen.
        else:
            assert public_values(before) == public_values(after)
            assert not terms(after) - terms(before)
            gone = (terms(before) - terms(after)).total()
            assert 1 <= gone <= options.get("sites_per_person", 1)
            if not (removals := removals - 1):
                return
    raise AssertionError("too few private units were removed")


@pytest.mark.parametrize("kind", SOURCES)
def test_removing_a_row_moves_no_other(kind, tmp_path):
    deals = DEALS + [{}] * (kind == "folder") + [NAMED] * (kind in TABLES[:-1])
    for seed, settings in enumerate(deals):
        check_removals(kind, tmp_path, settings, seed, 8 if kind == "csv" else 2)


@pytest.mark.parametrize("kind", TABLES)
def test_with_no_public_rows_nothing_public_depends_on_any_row(kind, tmp_path):
    settings = {"public_fraction": None, "categorical_columns": "ward"}
    settings |= {} if kind == "folder" else NAMED | {"client_names": ["s0", "s1"]}
    check_removals(kind, tmp_path, settings | {"labels": [0, 1, 2]}, 0, 2)
    check_removals(kind, tmp_path, settings | {"task": "regression"}, 1, 1)

    # Nor does it depend on all rows together: other values, no rare category, and no missing dose.
    rows = [row | {"dose": 7.0, "ward": "c"} for row in generate(2)]
    first, second = (
        public_values(read(kind, each, tmp_path, settings | {"labels": [0, 1, 2]}))
        for each in (generate(0), rows)
    )
    assert first == second


@pytest.mark.parametrize("unit", ["record", "person"])
@pytest.mark.parametrize("kind", ["csv", "partitioned", "folder", "npz"])
def test_removing_a_person_or_one_of_their_rows_moves_no_other(kind, unit, tmp_path):
    regression = {"task": "regression", "partition": "shards"}
    deals = [*DEALS, regression, {} if kind in ("folder", "npz") else NAMED]
    for seed, settings in enumerate(deals):
        if (kind, unit) == ("folder", "person") and not settings:
            settings = settings | {"client_names": ["s0", "s1", "s2"]}
        sites = {"sites_per_person": 2} if unit == "person" and "clients" not in settings else {}
        settings = settings | {"person_column": "patient"}
        check_removals(kind, tmp_path, settings, seed, 2, unit=unit, **sites)


@pytest.mark.parametrize("kind", ["csv", "plain npz"])
def test_the_check_catches_a_split_by_position(kind, tmp_path, monkeypatch):
    def by_position(contents, copies):
        return mix(np.arange(len(contents), dtype=np.uint64), "position")

    for module in (table_identity, arrays):
        monkeypatch.setattr(module, "numbered", by_position)
    with pytest.raises(AssertionError, match=r"==|not Counter"):
        check_removals(kind, tmp_path, DEALS[0], 0)


def test_the_same_rows_are_public_however_the_table_is_saved(tmp_path):
    rows = generate(0)
    expected = read("csv", rows, tmp_path, DEALS[0])
    for kind in TABLES[:-1]:
        data = read(kind, rows[::-1], tmp_path, DEALS[0])
        assert public_values(data)["test"] == public_values(expected)["test"], kind
        assert terms(data) == terms(expected), kind


def test_the_same_rows_are_public_whatever_is_dropped_or_predicted(tmp_path):
    def public_dates(**settings):
        data = read("csv", generate(0), tmp_path, settings)
        start = 0
        for feature in data.public.encoding["features"]:
            if feature["name"] == "seen":
                return data.public.test[0][:, start].tolist()
            start += len(feature.get("categories", [0])) + feature.get("flag_missing", 0)

    expected = public_dates()
    assert len(expected) > 15
    assert public_dates(drop_columns=["patient", "site", "dose"]) == expected
    assert public_dates(label_column="ward", labels=["a, b", "c", "rare"]) == expected
    assert public_dates(missing=["0.5"], **NAMED) == expected


def test_rows_that_differ_only_in_spelling_do_not_renumber_each_other(tmp_path):
    def places(codes):
        (tmp_path / "t.csv").write_text("code,y\n" + "".join(f"{code},1\n" for code in codes))
        settings = {"columns": {"code": {"categories": ["2.1", "2.10"]}}, "labels": [0, 1]}
        path = tmp_path / "t.csv"
        return terms(load(DataConfig(name="table", path=path, label_column="y", **settings), 0))

    codes = ["2.1", "2.10"] * 20
    assert (places(codes) - places(codes[1:])).total() == 1


def test_the_choice_of_public_rows_is_the_same_in_every_release(tmp_path):
    """Shared ledgers rely on it: another choice would make protected rows public."""
    pinned = {
        kind: np.diff(read(kind, generate(0), tmp_path, DEALS[1]).records.offsets).tolist()
        for kind in ("csv", "folder", "npz", "plain npz", "images")
    }
    assert pinned == {
        "csv": [12, 26, 4, 7, 11],
        "folder": [5, 23, 6, 3, 7],
        "images": [6, 18, 6, 10, 9],
        "npz": [3, 16, 10, 4, 9],
        "plain npz": [6, 20, 4, 5, 9],
    }
