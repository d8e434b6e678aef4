"""`fedstas-dp init`, and the tutorial that starts with it."""

import re
import shlex
import tomllib
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import fedstas_dp
from fedstas_dp.cli import main

NAMES = ["y", 'a "b" \\', "x\n[budget]\nepsilon = 99", "é\x1b[31m\x7f\u2028!", "# c"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_column_names_stay_text():
    pyarrow.parquet.write_table(pa.table({name: [1] for name in NAMES}), "t.parquet")
    assert main(["init", "t.parquet", "--label-column", "Y", "--regression"]) == 0
    config = fedstas_dp.load_config("t.toml")
    assert config.data.numeric_columns == tuple(NAMES[1:]) and config.budget.epsilon == 3
    assert all(map(str.isprintable, Path("t.toml").read_text("utf-8").split("\n")))


@pytest.mark.parametrize(
    "text", ["a,b\n", "a,b\n1,secret\n", '\ufeff;"a";b\r\n0;1,5;2\r\n', "a\tb\t\n1\t2\t\n"]
)
def test_only_the_header_counts(text):
    Path("t.csv").write_text(text, "utf-8")
    assert main(["init", "t.csv"]) == 0
    written = Path("t.toml").read_text()
    assert tomllib.loads(written)["data"]["numeric_columns"] == ["a", "b"]
    assert "secret" not in written


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Ann,52,ill\n", [], "no header"),
        ("1.25e-01,-1.3E+00\n", [], "no header"),
        ("Ann,2024-03-31T09:00Z\n", [], "no header"),
        ("Ann,$5\n", [], "no header"),
        ("Ann,P17\nBo,P204\n", [], "no header"),
        ("Ann,north,ill\nBo,south,well\nCy,east,ill\n", [], "no header"),
        ("1,Ann,52\n", ["--label-column", "1"], "--no-header"),
        ("ill,Ann\n", ["--label-column", "ill", "--labels", "ill,well"], "--no-header"),
        ("", [], "does not start with a header"),
        ("Visits\na,b\n", [], "--label-column"),
        ("a,b\n", ["--drop-columns", "c"], "'c' is named twice, or is not among"),
        ("a,b\n", ["--out", "t.csv"], "t.csv exists"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(text, options, message, capsys):
    Path("t.csv").write_text(text)
    assert main(["init", "t.csv", *options]) == 2
    assert message in capsys.readouterr().err
    assert Path("t.csv").read_text() == text and not Path("t.toml").exists()


@pytest.mark.parametrize(("option", "column"), [("--header", "age"), ("--no-header", "2")])
def test_a_header_can_be_stated(option, column):
    Path("t.csv").write_text("1,age\n0,52\n")
    assert main(["init", "t.csv", "--label-column", "1", option]) == 0
    data = tomllib.loads(Path("t.toml").read_text())["data"]
    assert (data["header"], data["numeric_columns"]) == (option == "--header", [column])


def test_the_tutorial_runs_as_written(capsys):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", page, re.M | re.S):
        if language == "python":
            exec(code, {})
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "fedstas-dp" and main(arguments) == 0, line
    assert "HOLDS" in capsys.readouterr().out
    assert fedstas_dp.load_config("visits.toml").unit == "person"
    assert pd.read_csv("risks.csv").p_yes.tolist() == pytest.approx([0.04, 0.38], abs=0.12)


def test_no_file_of_a_folder_gives_its_spelling_or_order():
    Path("sites").mkdir()
    Path("sites/east.csv").write_text("y,Pulse,Blood Pressure\n0,1,2\n")
    Path("sites/west.csv").write_text("blood_pressure,pulse,y\n3,4,1\n")
    assert main(["init", "sites", "--label-column", "y"]) == 0
    assert fedstas_dp.load_config("sites.toml").data.numeric_columns == ("blood_pressure", "pulse")
