"""Ways in which one row could change how others are read, or what is public."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import fedstas_dp
from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.load import load
from fedstas_dp.data.records import from_clients
from fedstas_dp.data.table import read_rows
from fedstas_dp.data.table_file import read_header
from fedstas_dp.errors import ConfigError, DataError, RunError

TABLE = {"name": "table", "label_column": "y", "labels": "0,1", "clients": 1}


def read(path, table=None, **settings):
    return load(DataConfig(**TABLE | settings, path=path), 0, table=table)


@pytest.mark.parametrize("mark", [",", "\t"])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("between", [0, 1, 50])
@pytest.mark.parametrize("labels", [{}, {"labels": (), "public_fraction": 0.5}])
def test_an_open_quotation_mark_swallows_no_row(tmp_path, mark, place, between, labels):
    def line(note, x="1", y="0"):
        cells = [x, y]
        return mark.join([*cells[:place], note, *cells[place:]]) + "\n"

    stray = line('"dizzy, she said') + line("ok") * between + line("5'10\"")
    (path := tmp_path / "t.csv").write_text(line("note", "x", "y") + line("ok") + stray)
    with pytest.raises(DataError, match=f"line 3: a quotation mark .* line {4 + between}"):
        read(path, drop_columns="note", **labels)


def test_real_line_breaks_do_not_hide_a_swallowed_row(tmp_path):
    (path := tmp_path / "t.csv").write_text('x,y,a,b\n0,1,"open,ok\n1,1,5\'10","c\nd\ne"\n')
    with pytest.raises(DataError, match="line 2: a quotation mark"):
        read(path, drop_columns="a,b")


def test_a_column_name_swallows_no_row(tmp_path):
    (path := tmp_path / "t.csv").write_text('y,x,"size\n0,1,2\n1,2,3"\n0,1,2\n')
    with pytest.raises(DataError, match="line 1: a quotation mark"):
        read(path)


@pytest.mark.parametrize("layout", ["{note},{x},{y}", "{y},{x},{note}", "{x},{note},{y}"])
def test_text_of_several_lines_is_read(tmp_path, layout):
    notes = ['"a\nb"', '"well, or so, it seems\nfine, thanks, bye"', '"a\r\n\r\nb, c, d\ne, ""f"""']
    rows = [layout.format(note=note, x=k, y=1) for k, note in enumerate(notes)]
    header = layout.format(note="note", x='"x\n(kg)"', y="y")
    (path := tmp_path / "t.csv").write_text("\n".join([header, *rows]))
    assert read(path, drop_columns="note").records.inputs[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("cell", ["a", '"a"'])
def test_a_byte_order_mark_is_dropped_from_any_line(tmp_path, cell):
    def last_row(*lines):
        (path := tmp_path / "t.csv").write_text("\n".join(lines), encoding="utf-8")
        data = read(path, header=False, label_column=2, categorical_columns=1)
        return data.records.inputs[-1].tolist(), data.records.identities[-1]

    assert last_row("b,0", f"\ufeff{cell},1") == last_row(f"\ufeff{cell},1") == last_row("a,1")


def test_the_widest_row_of_a_workbook_sets_no_columns(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in [[0, 1], [1, 2]]:
        book.active.append(row)
    book.save(path)
    assert read(path, header=False, label_column=1).public.input_shape == (2,)
    book.active.append([1, 2, 3])
    book.save(path)
    with pytest.raises(DataError, match=r"data\.column_names"):
        read(path, header=False, label_column=1)
    assert read(path, header=False, column_names="y,a,b").public.input_shape == (4,)


NOON = datetime(2024, 1, 1, 12)


@pytest.mark.parametrize(
    ("values", "types", "other"),
    [
        ([Decimal("1.5"), Decimal(0), Decimal(100)], (None, None), Decimal("0.123456789")),
        ([NOON], (pa.timestamp("s"), pa.timestamp("us")), NOON.replace(microsecond=5)),
        (
            [NOON.replace(tzinfo=UTC)],
            (None, None),
            NOON.replace(tzinfo=timezone(timedelta(hours=2))),
        ),
        ([timedelta(days=2)], (pa.duration("s"), pa.duration("us")), timedelta(microseconds=5)),
        ([date(2024, 1, 1)], (pa.date32(), pa.timestamp("s")), None),
    ],
)
def test_one_value_of_a_frame_respells_no_other(values, types, other):
    def rows(column):
        frame = pa.table({"c": column, "y": [0] * len(column)})
        records = read("frame", frame, categorical_columns="c").records
        return records.inputs[-len(values) :].tolist(), records.identities[-len(values) :].tolist()

    assert rows(pa.array(values).cast(types[0]) if types[0] else pa.array(values)) == rows(
        pa.array([other, *values]).cast(types[1]) if types[1] else pa.array([other, *values])
    )


def test_codes_that_became_floats_are_refused():
    frame = pa.table({"c": [float(2**60 + 1), None], "y": [0, 1]})
    with pytest.raises(DataError, match="lost digits"):
        read("frame", frame, categorical_columns="c")


def test_a_file_is_not_read_twice_through_a_link(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,0\n2,1\n")
    (tmp_path / "latest.csv").symlink_to("a.csv")
    with pytest.raises(DataError, match="same file"):
        read(tmp_path, clients=None)


def test_an_image_names_no_class_and_counts_once(tmp_path):
    for k, name in enumerate(["a/0.png", "a/1.png", "b/2.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), k).save(tmp_path / name)
    with pytest.raises(DataError, match=r"single image.*data\.labels"):
        load(DataConfig(name="images", path=tmp_path), 0)
    declared = DataConfig(name="images", path=tmp_path, labels="a,b")
    assert len(load(declared, 0).records.targets) == 3
    (tmp_path / "b/3.png").symlink_to("2.png")
    with pytest.raises(DataError, match="same file"):
        load(declared, 0)


def test_loaded_data_is_checked_and_reported_by_its_own_settings(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text(
            "x,y\n" + "".join(f"{ord(name)}{k},{k % 2}\n" for k in range(40))
        )
    plain = DataConfig(**TABLE | {"clients": None}, path=tmp_path)
    split = plain.model_copy(update={"public_fraction": 0.3})
    for unit, error in ("record", ConfigError), ("client", DataError):
        with pytest.raises(error, match="publishes rows of every client"):
            fedstas_dp.run(clients=load(split, 0, unit=unit), unit="client")
    with pytest.raises(DataError, match="not arranged for unit = 'client'"):
        fedstas_dp.run(clients=load(plain, 0), unit="client")
    settings = fedstas_dp.run(clients=load(split, 0), rounds=1).report.settings
    assert (settings["data.public_fraction"], settings["client_list"]) == (0.3, "file names")


def pictures(root, *folders):
    for k, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (k, 0, 0)).save(root / folder / f"{k}.png")


def test_validation_images_are_public_only_if_they_are_named(tmp_path, caplog):
    pictures(tmp_path, *["train/a", "train/b"] * 2, "val/a")
    assert load(DataConfig(name="images", path=tmp_path), 0).public.test is None
    assert "name it as data.test_path" in caplog.text
    named = DataConfig(name="images", path=tmp_path, test_path=tmp_path / "val")
    assert len(load(named, 0).public.test[1]) == 1


def test_a_class_of_the_test_images_needs_no_private_image(tmp_path):
    pictures(tmp_path, "train/a", "train/c", "train/c", "test/a", "test/b")
    assert load(DataConfig(name="images", path=tmp_path), 0).public.encoding["labels"] == [*"abc"]


def test_no_file_of_a_folder_spells_the_published_names(tmp_path):
    (tmp_path / "a.csv").write_text("AGE,Blood Pressure,y\n1,2,0\n")
    (tmp_path / "b.csv").write_text("blood_pressure,age,y\n1,2,0\n")
    encoding = read(tmp_path, numeric_columns="Age").public.encoding
    assert [each["name"] for each in encoding["features"]] == ["Age", "blood_pressure"]


def test_an_empty_first_client_leaves_the_order_of_columns_to_no_other():
    frame = pd.DataFrame({"u": [1.0], "v": [2.0]})
    other = frame[["v", "u"]], [0]
    assert from_clients([(frame[:0], []), other]).public.columns == ("u", "v")
    with pytest.raises(DataError, match="a frame with no rows"):
        from_clients([(), other])


def test_a_cell_of_python_objects_is_read_by_itself():
    config, moment = DataConfig(**TABLE, path="frame"), datetime(2024, 3, 4, 5)
    values = [None, pd.NA, 20, 2**70, 0.5, np.float32(0.1), True, "1.50", b"\xff", [1], {"a": 1}]
    values += [moment, moment.replace(tzinfo=UTC), moment.date(), timedelta(1), Decimal("1.50")]

    def texts(cells, dtype=object):
        frame = pd.DataFrame({"v": pd.Series(cells, dtype=dtype), "y": 0})
        return read_rows(config, config.path, frame=frame).text("v").to_pylist()

    alone = [texts([value])[0] for value in values]
    assert alone[:5] == ["", "", "20", str(2**70), "0.5"]
    for first, text in zip(values, alone, strict=True):
        assert texts([first, *values]) == [text, *alone]
    assert texts([moment, 20], "category")[1] == "20"


@pytest.mark.parametrize("name", ["table", "npz"])
def test_copies_of_a_row_share_a_client_that_is_the_unit(tmp_path, name):
    x = np.arange(200) % 20
    np.savez(tmp_path / "t.npz", x=x[:, None], y=x % 2)
    pd.DataFrame({"x": x, "y": x % 2}).to_csv(tmp_path / "t.csv", index=False)
    source = TABLE if name == "table" else {"name": name, "labels": "0,1"}
    path = tmp_path / ("t.csv" if name == "table" else "t.npz")
    records = load(DataConfig(**source | {"clients": 5}, path=path), 0, unit="client").records
    shares = np.split(records.inputs[:, 0].numpy(), records.offsets[1:-1])
    assert sum(len(set(share)) for share in shares) == 20


@pytest.mark.parametrize("key", ["public_fraction", "validation_fraction"])
@pytest.mark.parametrize("ids", [{"id_column": "visit"}, {"drop_columns": "visit"}])
def test_a_ledger_keeps_new_and_moved_rows_of_public_persons_private(key, ids):
    config = DataConfig(**TABLE | ids | {key: 0.3}, path="frame", person_column="person")
    first = pd.DataFrame({"visit": range(1, 101), "person": np.arange(100) // 2 + 1, "y": 0})
    first["x"] = first.visit
    before = load(config, 0, table=first)
    moved = first.visit % 2 == 1
    later = first.assign(person=first.person.where(~moved, first.person % 50 + 1))
    later = pd.concat([later, first.assign(visit=first.visit + 100)])
    after = load(config, 0, table=later, public_rows=before.placement.public)
    assert 2 * len(after.public.test[1]) == len(before.public.test[1])


def test_a_ledger_refuses_a_new_row_with_a_public_id():
    config = DataConfig(**TABLE, path="frame", id_column="id", public_fraction=0.3)
    config = config.model_copy(update={"person_column": "id"})
    read = partial(load, config, 0, unit="person")
    first = pd.DataFrame({"id": np.arange(100) // 2 + 1, "x": range(100), "y": 0})
    public = read(table=first).placement.public
    assert (read(table=first, public_rows=public).placement.public == public).all()
    with pytest.raises(DataError, match="the id of a public row"):
        read(table=pd.concat([first.assign(x=-1), first]), public_rows=public)


def test_a_ledger_keeps_equal_inputs_with_another_label_private(tmp_path):
    config = DataConfig(name="npz", path=tmp_path / "a.npz", labels="0,1", public_fraction=0.3)
    x = np.arange(100)[:, None]
    np.savez(config.path, x=x, y=np.zeros(100, int))
    public = load(config, 0).placement.public
    np.savez(config.path, x=np.r_[x, x], y=np.arange(200) // 100)
    assert load(config, 0, public_rows=public).public.test[1].tolist() == [0] * len(public)


def test_a_run_does_not_resume_with_other_held_out_rows(tmp_path):
    frame = pd.DataFrame({"x": np.arange(200), "y": np.arange(200) % 2, "exported": "monday"})
    settings = {"data": TABLE | {"drop_columns": "exported"}, "rounds": 2, "out": tmp_path}
    fedstas_dp.run(table=frame, **settings)
    with pytest.raises(RunError, match="held-out rows has changed"):
        fedstas_dp.run(table=frame.assign(exported="friday"), resume=True, **settings)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("1,female,52\n0,male,40", {"label_column": 1}),
        ("1,3e-05,52\n0,1e-05,40", {"label_column": 1}),
        ("ill,female\nwell,male", {"label_column": "ill", "labels": "ill,well"}),
        ("north,0\nsouth,1", {"label_column": "north", "clients": None, "client_names": "north,"}),
        ("flu,female\ncold,male\nflu,male", {"label_column": "flu"}),
        (",y,sex\n0,1,female\n2,0,male", {"label_column": 1, "header": True}),
    ],
)
def test_a_row_is_not_the_header_for_holding_the_labels_name(tmp_path, text, settings):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(DataError, match=r"may be data.*data\.header = false"):
        read(path, **settings)


@pytest.mark.parametrize("proof", [{"header": True}, {"numeric_columns": "age"}])
def test_a_label_column_may_share_its_name_with_a_class(tmp_path, proof):
    (path := tmp_path / "t.csv").write_text("age,y\n52,y\n40,n")
    assert read(path, labels="n,y", **proof).records.targets.tolist() == [1, 0]


@pytest.mark.parametrize("key", ["test_path", "public_path"])
def test_a_public_file_must_show_whose_rows_it_holds(tmp_path, key):
    (path := tmp_path / "t.csv").write_text("p,x,y\na,1,0\nb,2,1")
    (public := tmp_path / "public.csv").write_text("x,y\n1,0\n2,1")
    config = DataConfig(**TABLE, path=path, person_column="p", **{key: public})
    with pytest.raises(DataError, match=f"{key} has no column 'p'"):
        load(config, 0, unit="person")
    public.write_text("p,x,y\n,1,0\nc,2,1")
    assert len(load(config, 0, unit="person").public.test[1]) == 2


@pytest.mark.parametrize("name", ["__null_dask_index__", "__index_level_0__"])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_stored_index_is_no_part_of_a_row(tmp_path, name, kind):
    rows, path = (
        pd.DataFrame({"x": np.arange(40) / 7, "y": np.arange(40) % 2}),
        tmp_path / f"t.{kind}",
    )
    plain = read(path, rows).records
    getattr(rows.assign(**{name: rows.index}), f"to_{kind}")(path, index=False)
    for dropped in [], [name]:
        found = read(path, drop_columns=dropped).records
        assert found.digest() == plain.digest() and (found.identities == plain.identities).all()
    assert read_header(path, DataConfig(**TABLE, path=path)) == ["x", "y"]


def test_a_column_that_counts_the_rows_is_named_where_it_can_move_them(tmp_path, caplog):
    rows = pd.DataFrame({"x": np.arange(60) / 7, "y": np.arange(60) % 2}).reset_index()
    rows[50:].to_csv(test := tmp_path / "test.csv", index=False)

    def warned(**settings):
        caplog.clear()
        read("frame", rows[:50], **settings)
        return "'index' counts the rows" in caplog.text and "out of the file" in caplog.text

    assert warned() and warned(drop_columns="index")
    assert warned(drop_columns="index", test_path=test, clients=2)
    assert not warned(drop_columns="index", test_path=test) and not warned(id_column="index")
