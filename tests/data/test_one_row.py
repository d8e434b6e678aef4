"""Ways in which one row could change how others are read, or what is public."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from PIL import Image

import fedstas_dp
from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.load import load
from fedstas_dp.errors import ConfigError, DataError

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


def test_an_image_counts_once(tmp_path):
    for k, name in enumerate(["a/0.png", "a/1.png", "b/2.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), k).save(tmp_path / name)
    declared = DataConfig(name="images", path=tmp_path, labels="a,b")
    assert len(load(declared, 0).records.targets) == 3
    (tmp_path / "b/3.png").symlink_to("2.png")
    with pytest.raises(DataError, match="same file"):
        load(declared, 0)


def test_loaded_data_is_checked_and_reported_by_its_own_settings(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text(
            "x,y\n" + "".join(f"{k},{k % 2}\n" for k in range(40))
        )
    plain = DataConfig(**TABLE | {"clients": None}, path=tmp_path)
    split = plain.model_copy(update={"public_fraction": 0.3})
    for unit in ("record", "client"):
        with pytest.raises(ConfigError, match="publishes rows of every client"):
            fedstas_dp.run(clients=load(split, 0, unit=unit), unit="client")
    with pytest.raises(DataError, match="not arranged for unit = 'client'"):
        fedstas_dp.run(clients=load(plain, 0), unit="client")
    settings = fedstas_dp.run(clients=load(split, 0), rounds=1).report.settings
    assert (settings["data.public_fraction"], settings["client_list"]) == (0.3, "file names")
