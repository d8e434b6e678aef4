import gzip
import json
import re

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.encoding import Encoding
from fedstas_dp.data.identity import hashes, uniform
from fedstas_dp.data.load import load
from fedstas_dp.errors import DataError

HEADER = "id,site,body mass,kids,sick"
ROWS = [
    f"{k},{k % 3 * 5 + 2},{'NA' if k % 7 == 0 else 50 + k / 8},{['0', '1', '2+'][k // 2 % 3]},"
    f"{['no', 'yes'][k % 2]}"
    for k in range(60)
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
PUBLIC = uniform(hashes(str(k).encode() for k in range(60)), 0, "public_fraction") < 0.5
PRIVATE = np.flatnonzero(~PUBLIC)
SCHEMA = {
    "public_fraction": None,
    "labels": "no,yes",
    "client_names": [2, 7, 12],
    "columns": {"body mass": {"range": [40, 60]}, "kids": {"categories": [0, 1, "2+"]}},
}
SITE = SCHEMA | {"client_column": None, "client_names": (), "clients": 1, "id_column": None}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(content=CLEAN, **settings):
        path = tmp_path_factory.getbasetemp() / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        defaults = {"path": path, "label_column": "sick", "client_column": "site"}
        defaults |= {"id_column": "id", "public_fraction": 0.5}
        return load(DataConfig(name="table", **defaults | settings), seed=0)

    return read


def edited(row, column, value):
    cells = [line.split(",") for line in ROWS]
    cells[row][column] = value
    return "\n".join([HEADER, *map(",".join, cells)]) + "\n"


def test_a_declared_schema_gives_exact_inputs(read):
    data = read("sick,kids,body mass\nYES,2+,55\nno,1.0,?\nno,,1e9\n", **SITE)
    assert data.records.inputs.tolist() == [[1, 0, 0, 0, 1], [0, 1, 0, 1, 0], [2, 0, 0, 0, 0]]
    assert (data.records.targets.tolist(), data.public.test) == ([1, 0, 0], None)


@pytest.mark.parametrize("content", ["", "sick,kids,body mass", "sick,kids,body mass\n\n"])
def test_a_site_may_have_no_rows(read, content):
    data = read(content, **SITE)
    assert (data.records.inputs.shape, data.records.offsets.tolist()) == ((0, 5), [0, 0])


def test_public_rows_are_listed_and_not_trained_on(read):
    data = read()
    assert data.public.names == ("2", "7", "12", "(other)")
    assert np.diff(data.records.offsets).tolist() == [*np.bincount(PRIVATE % 3), 0]
    assert len(data.public.test[0]) == PUBLIC.sum()
    assert [f["name"] for f in data.public.encoding["features"]] == ["body mass", "kids"]
    assert any("probability 0.5" in note for note in data.public.unprotected)


@settings(max_examples=30)
@given(
    row=st.sampled_from(PRIVATE.tolist()),
    edit=st.tuples(st.just(2), st.floats(-1e30, 1e30).map(str) | st.just(""))
    | st.tuples(st.just(3), st.text("abc1+", max_size=3)),
)
def test_a_private_row_changes_nothing_but_itself(read, row, edit):
    before, after = read(), read(edited(row, *edit))
    for field in ("names", "encoding", "unprotected", "outputs", "input_shape"):
        assert getattr(before.public, field) == getattr(after.public, field)
    assert torch.equal(before.public.test[0], after.public.test[0])
    assert (before.records.inputs != after.records.inputs).any(dim=1).sum() <= 1
    assert after.records.inputs.abs().max() <= 5


def test_a_public_row_does_change_the_encoding(read):
    assert read(edited(int(PUBLIC.argmax()), 3, "new")).public.encoding != read().public.encoding


def test_one_wild_public_value_does_not_flatten_its_column(read):
    assert read(edited(int(PUBLIC.argmax()), 2, "1e12")).records.inputs[:, 0].std() > 0.5


def test_an_unseen_category_is_reported_locally(read, caplog):
    data = read(edited(PRIVATE[0], 3, "many"))
    assert (data.records.inputs[:, 2:].sum(dim=1) == 0).sum() == 1
    assert re.search("'kids': 1 of .* no public row", caplog.text)


def test_a_row_number_left_in_is_pointed_out(read, caplog):
    read()
    assert "row number" not in caplog.text
    read(id_column=None)
    assert re.findall("'(.*)' looks like a row number", caplog.text) == ["id"]


def test_numeric_classes_are_listed_unless_the_user_chose_them(read, caplog):
    graded = CLEAN.replace("2+", "2")
    read(graded, label_column="kids", labels="0,1,2")
    read(graded, label_column="kids", label_threshold=0)
    assert "classes" not in caplog.text
    read(graded, label_column="kids")
    assert "3 classes: 0, 1, 2" in caplog.text


def test_a_warning_says_when_it_counts_evaluation_rows(read, caplog):
    read(edited(np.flatnonzero(PUBLIC)[0], 2, "9000"))
    assert f"1 of {PUBLIC.sum()} evaluation values" in caplog.text


def test_a_list_survives_a_shell_that_took_its_quotes(read):
    assert read(drop_columns="[id,kids]").public.input_shape == (2,)


def test_one_logit_decodes_to_either_of_two_labels(read):
    encoding = Encoding.model_validate(read().public.encoding)
    logits = torch.tensor([3.0, -3.0])
    assert encoding.decode(logits) == encoding.decode(logits[:, None]) == ["yes", "no"]
    with pytest.raises(DataError, match="do not fit 2 labels"):
        encoding.decode(torch.zeros(2, 3))


VARIANTS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n,,\n"),
    "title": '\ufeff"Who is\nsick",,,,\nsick\n\n' + CLEAN,
    "names": CLEAN.replace(HEADER, " ID ,Site,Body_Mass ,KIDS, Sick"),
    "padding": CLEAN.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "space before quotes": re.sub(r"[^,\n]+", r' "\g<0>"', CLEAN),
    "unnamed index": "".join(f"{k or ''},{line}\n" for k, line in enumerate([HEADER, *ROWS])),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "column order": "\n".join(",".join(line.split(",")[::-1]) for line in [HEADER, *ROWS]),
    "line break in a cell": edited(4, 0, '"4\n"'),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_ordinary_variations_give_the_same_data(read, variant):
    assert read(VARIANTS[variant]).records.digest() == read().records.digest()


def test_other_layouts_give_the_same_data(read, tmp_path):
    expected = read().records.digest()
    parquet = tmp_path / "t.parquet"
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(pyarrow.py_buffer(CLEAN.encode())), parquet)
    layouts = [
        read(path=parquet),
        read(path=parquet, decimal=","),
        read(CLEAN.encode("utf-16"), text_encoding="utf-16"),
        read("title\n" + "\n".join(ROWS), header=False, column_names=HEADER, skip_rows=1),
        read("\n".join(ROWS), header=False, label_column=5, client_column=2, id_column=1),
    ]
    assert [data.records.digest() for data in layouts] == [expected] * 5


def test_one_file_a_client(read, tmp_path):
    (tmp_path / "b.csv").write_text("sick,kids,body mass\nyes,0,55\nno,1,45\n")
    (tmp_path / "a.tsv").write_text("Body Mass\tsick\tkids\n60\tyes\t2+\n")
    (tmp_path / "c.csv").touch()
    (tmp_path / "README.txt").write_text("Three clinics")
    folder = SITE | {"path": tmp_path, "clients": None}
    data = read(**folder)
    assert (data.public.names, data.records.offsets.tolist()) == (("a", "b", "c"), [0, 1, 3, 3])
    assert data.records.inputs[:, 0].tolist() == [2, 1, -1]
    assert data.public.client_list == "file names"
    (tmp_path / "c.csv").write_text("sick,kids,body mass\n\nno,1,heavy\n")
    with pytest.raises(DataError, match=r"c\.csv, line 3, column 'body mass'"):
        read(**folder)
    (tmp_path / "c.csv").write_text("sick,kids\nno,1\n")
    with pytest.raises(DataError, match="only one of"):
        read(**folder)


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1,234", "2,5"], None, [1.234, 2.5]),
        (["1.234", "2.5"], None, [1.234, 2.5]),
        (["1 234,5", "\u22122"], None, [1234.5, -2]),
        (["1,234", "1,234.5"], ".", [1234, 1234.5]),
        (["1.234", "1,234"], ",", [1234, 1.234]),
        (["1,234", "2"], None, None),
        (["1.234", "2"], None, None),
        (["1.234", "2,5"], None, None),
        (["1.234,5"], None, None),
        (["1.5"], ",", None),
    ],
)
def test_decimal_marks_are_never_guessed(read, cells, decimal, expected):
    text = "x;sick\n" + "".join(f"{cell};no\n" for cell in cells)
    settings = SITE | {"columns": {"x": {"range": [-2000, 2000]}}, "decimal": decimal}
    if expected is None:
        with pytest.raises(DataError, match=r"line 2, column 'x'.*data\.decimal"):
            read(text, **settings)
    else:
        assert (read(text, **settings).records.inputs[:, 0] * 1000).tolist() == pytest.approx(
            expected
        )


ROW, LINE = PRIVATE[3], f"line {PRIVATE[3] + 2}"


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (edited(ROW, 2, "heavy"), {}, f"{LINE}, column 'body mass': 'heavy'"),
        ("T\n" + edited(ROW, 2, "inf").replace("\n", "\n,,\n", 1), {}, f"line {ROW + 4}, col"),
        (edited(int(PUBLIC.argmax()), 2, "5O"), {}, "'5O' is not a finite number"),
        (edited(ROW, 4, "maybe"), {}, f"{LINE}.*data.labels"),
        (edited(ROW, 4, ""), {}, f"{LINE}.*needs a label"),
        (edited(ROW, 1, ""), {}, f"{LINE}.*needs a client"),
        (edited(ROW, 3, "7"), SCHEMA, f"{LINE}.*not among the categories"),
        (edited(ROW, 4, "no,more"), {}, f"{LINE}: 6 fields where 5"),
        (edited(ROW, 4, '"no'), {}, f"{LINE}: a quotation mark"),
        (edited(int(PUBLIC.argmax()), 4, "Yes"), {}, "both 'Yes' and 'yes'"),
        (re.sub(r",(5\d\.)", r",$\1", CLEAN), {}, r"'\$5.*not a plain number"),
        (edited(59, 3, "é").encode("cp1252"), {}, "data.text_encoding"),
        (CLEAN.replace("kids", "Body mass"), {}, "two columns of one name"),
        (CLEAN.replace("kids", ""), {}, "column 4 has no name"),
        (f"{ROWS[1]}\n{CLEAN}", {}, "line 1 looks like data"),
        ("\n".join(ROWS), {}, "data.header = false"),
        (CLEAN, {"drop_columns": "idd"}, r"no column 'idd' \(data.drop_columns\)"),
        (CLEAN, {"categorical_columns": "site"}, "in both data.client_column"),
        (CLEAN, SCHEMA | {"columns": {}}, "not a finite number.*data.categorical_columns"),
        (CLEAN, SCHEMA | {"labels": ()}, "data.labels"),
        (CLEAN, {"label_column": "body mass"}, "regression"),
        (CLEAN, {"path": "absent.csv"}, "does not exist"),
        ("", {}, "no rows"),
        ("1,5;no\n", SITE | {"header": False}, "set data.delimiter to ';' or ','"),
        (re.sub(r",(\d)\+?,([ny])", r",0\1/02/2024,\2", CLEAN), {}, "only ISO dates"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_faults_are_placed_and_named(read, content, settings, message):
    with pytest.raises(DataError, match=message):
        read(content, **settings)


def test_public_and_test_files(read, tmp_path):
    public, test = tmp_path / "public.csv", tmp_path / "test.csv"
    public.write_text("body mass,kids,sick\n40,none,no\n60,2+,yes\n")
    test.write_text("body mass,kids,sick\n70,2+,yes\n")
    data = read(public_fraction=None, public_path=public, test_path=test, client_names=[2])
    assert (len(data.records.inputs), data.public.test[0].tolist()) == (60, [[2, 1, 0]])
    assert str(tmp_path) not in json.dumps([data.public.unprotected, data.public.encoding])
    with pytest.raises(DataError, match="private rows"):
        read(path=public, public_fraction=None, public_path=public)


def test_a_threshold_and_a_numeric_missing_marker(read):
    settings = SITE | {"labels": (), "label_threshold": 0, "missing": -9}
    data = read("sick,kids,body mass\n0,-9,-9.0\n3,1,50\n", **settings)
    assert data.records.targets.tolist() == [0, 1]
    assert data.records.inputs.tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, 1, 0]]


def test_regression_targets_decode_to_their_units(read):
    data = read(edited(0, 2, "50").replace("NA", "50"), task="regression", label_column="body mass")
    decoded = Encoding(**data.public.encoding).decode(data.public.test[1][:, None])
    masses = [50 + k / 8 if k % 7 else 50 for k in np.flatnonzero(PUBLIC)]
    assert sorted(decoded) == pytest.approx(sorted(masses), abs=1e-4)
    assert data.public.outputs == 1


def test_a_saved_encoding_reads_new_rows(read, tmp_path):
    data = read("\n".join(ROWS), header=False, column_names=HEADER)
    saved, new = tmp_path / "encoding.json", tmp_path / "new.csv"
    saved.write_text(json.dumps(data.public.encoding))
    encoding = Encoding.load(tmp_path)
    rows = [ROWS[k].split(",") for k in np.flatnonzero(PUBLIC)]
    new.write_text("\n".join(",".join(row[:-1]) for row in rows))
    assert sorted(encoding.transform(new).tolist()) == sorted(data.public.test[0].tolist())
    new.write_text(",Kids,body mass\n" + "\n".join(f"x,{row[3]},{row[2]}" for row in rows))
    assert sorted(encoding.transform(new, header=True).tolist()) == sorted(
        data.public.test[0].tolist()
    )
    assert encoding.decode(torch.tensor([[0.0, 1.0]])) == ["yes"]
    saved.write_text(json.dumps(data.public.encoding | {"version": 3}))
    with pytest.raises(DataError, match="version"):
        Encoding.load(saved)


def test_grouped_thousands_beside_decimal_commas_are_not_misread(read):
    text = "income\tbmi\tsick\n202\t22,3\tno\n39.519\t19,6\tyes\n"
    settings = SITE | {"columns": {"income": {"range": [-1e5, 1e5]}, "bmi": {"range": [0, 50]}}}
    with pytest.raises(DataError, match=r"line 3, column 'income'.*data\.decimal"):
        read(text, **settings)
    assert read(text, decimal=",", **settings).records.inputs[1, 2] == pytest.approx(0.79038)


@pytest.mark.parametrize("cell", ["x" * 200_000, '"a,\n' + "x" * 5_000_000 + '"'], ids=len)
def test_a_long_cell_is_read(read, cell):
    data = read(f"note,sick,kids,body mass\n{cell},yes,0,55\n", **SITE, drop_columns="note")
    assert data.records.inputs.tolist() == [[1, 0, 1, 0, 0]]


def test_iso_dates_are_numbers_of_days(read, tmp_path):
    text = "seen,sick\n2024-01-01,no\n2024-01-02T13:00+01:00,no\n2024-01-04 00:00:00,no\n,yes\n"
    settings = SITE | {"columns": {"seen": {"dates": ["2024-01-01", "2024-01-04"]}}}
    data = read(text, **settings)
    assert data.records.inputs.tolist() == [[-2, 0], [-0.5, 0], [1, 0], [0, 1]]
    (tmp_path / "encoding.json").write_text(json.dumps(data.public.encoding))
    (tmp_path / "new.csv").write_text(text)
    assert torch.equal(Encoding.load(tmp_path).transform(tmp_path / "new.csv"), data.records.inputs)
    with pytest.raises(DataError, match=r"line 6.*ISO 8601"):
        read(text + "2024-02-30,no", **settings)


def test_escape_codes_are_shown_as_text(read, caplog):
    with pytest.raises(DataError, match=r"ki\\x1b\[2Jds") as raised:
        read(CLEAN.replace("kids", "ki\x1b[2Jds"), drop_columns="absent")
    read(CLEAN.replace("2+", "2\x1b[2J"))
    assert "2\\x1b[2J" in caplog.messages[0]
    assert "\x1b" not in str(raised.value) + "".join(caplog.messages)


def test_a_table_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("fedstas_dp.data.table_file.MAX_CELLS", 299)
    with pytest.raises(DataError, match="at most 299 cells"):
        read()


@pytest.mark.parametrize("name", ["t.csv.gz", "t.xlsx", "t.feather", "t.parquet"])
def test_a_damaged_file_is_named(read, tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(CLEAN.encode())[:-30])
    with pytest.raises(DataError, match=name):
        read(path=tmp_path / name)


def test_ordinary_columns_are_read(read):
    text = 'sick,Unnamed: 0,asked,code,flag,gravity\nno,5,"1,2",250.00,True,1.005\n'
    settings = {"columns": {"code": {"categories": ["250", "250.0", "250.00"]}}}
    data = read(text, **SITE | settings, drop_columns=["Unnamed: 0", "asked"])
    assert data.records.inputs[0].tolist() == pytest.approx([0, 0, 1, 1, 0, 1.005, 0])


def test_an_inherited_skip_drops_no_row(read, tmp_path):
    form = {"header": False, "skip_rows": 1, "column_names": "a,b,sick", "columns": {}}
    encoding = Encoding.model_validate(read("Title\n1,2,no\n", **SITE | form).public.encoding)
    for top in "Title", "a,b":
        (tmp_path / "new.csv").write_text(f"{top}\n1,2\n3,4\n")
        assert len(encoding.transform(tmp_path / "new.csv")) == 2
    (tmp_path / "new.csv").write_text("1,2\n3,4\n")
    with pytest.raises(DataError, match="line 1 may be a row"):
        encoding.transform(tmp_path / "new.csv")
    assert len(encoding.transform(tmp_path / "new.csv", skip_rows=0)) == 2
