"""Predictions and coefficients, from a result and from a folder."""

import shutil
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from PIL import Image
from scipy.special import logit
from torch import nn

import fedstas_dp
import privacy
from fedstas_dp.cli import main
from fedstas_dp.engine.simulate import check

COLUMNS = {"age": {"range": [20, 80]}, "ward": {"categories": ["a", "b", "@c"]}}
NEW = pd.DataFrame({"Ward": ["a", "a", "b", None], "age": [50, 51, 50, None]}, index=[9, 3, 5, 1])


def table_run(folder, **data):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.uniform(20, 80, 900), "ward": rng.choice(["a", "b"], 900)})
    rows["sick"], rows["cost"] = np.where(rows.age > 50, "=1+1", "-1"), 100 * rows.age
    rows.to_csv(folder / "rows.csv", index=False)
    other = "sick" if data["label_column"] == "cost" else "cost"
    data |= {"name": "table", "path": folder / "rows.csv", "columns": COLUMNS, "clients": 2}
    data["drop_columns"] = [other]
    return fedstas_dp.run(data=data, rounds=15, out=folder / "run", noise_seed=0)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return table_run(tmp_path_factory.mktemp("table"), label_column="sick", labels=["-1", "=1+1"])


def command(*words):
    return main(["predict", *map(str, words)])


def test_every_source_gives_the_same_rows_in_the_same_order(classifier, tmp_path):
    expected = classifier.predict(NEW)
    assert list(expected) == ["prediction", "p_-1", "p_=1+1"] and list(expected.index) == [
        9,
        3,
        5,
        1,
    ]
    for frame in (pl.DataFrame(pa.table(NEW)), pa.table(NEW)):
        found = fedstas_dp.predict(classifier.out, frame)
        assert type(found) is type(frame) and np.allclose(found["p_-1"], expected["p_-1"])
    NEW.assign(other=1).to_csv(tmp_path / "new.csv", index=False)
    assert np.allclose(classifier.predict(tmp_path / "new.csv")["p_-1"], expected["p_-1"])
    with pytest.raises(fedstas_dp.InputError, match="no column 'age'"):
        classifier.predict(NEW[["Ward"]])


def test_the_command_writes_text_that_stays_text_and_overwrites_nothing(classifier, tmp_path):
    (new := tmp_path / "new.csv").write_text("age,ward\n79,a\n21,b\n")
    out = tmp_path / "out.csv"
    assert command(classifier.out, new, "--out", out) == 0
    assert pd.read_csv(out)["prediction"].tolist() == ["'=1+1", "-1"]
    before = out.read_bytes()
    assert command(classifier.out, new, "--out", out) == 2 and out.read_bytes() == before
    assert command(classifier.out, "--coefficients", "--out", tmp_path / "odds.csv") == 0
    assert "'@c" in pd.read_csv(tmp_path / "odds.csv")["category"].tolist()


@pytest.mark.parametrize("regression", [False, True])
def test_coefficients_are_the_changes_in_the_prediction(classifier, tmp_path, regression):
    if regression:
        result = table_run(tmp_path, label_column="cost", task="regression", label_range=[0, 9000])
        values = result.predict(NEW)["prediction"].to_numpy()
        assert 4000 < values[0] < 6000
    else:
        result, values = classifier, logit(classifier.predict(NEW)["p_=1+1"].to_numpy())
    found = result.coefficients().set_index(["column", "category"])["coefficient"]
    age, ward, intercept = found["age", ""], found["ward", "b"], found["(intercept)", ""]
    assert [age, ward, intercept + 50 * age] == pytest.approx(
        [*(values[1:3] - values[0]), values[0]], rel=1e-3, abs=1e-3
    )


@pytest.mark.parametrize(("low", "share"), [(0, 0.015), (0, 0.985), (1, 0.015), (0, 0.4)])
def test_an_indicator_has_the_odds_ratio_of_its_two_values(tmp_path, low, share):
    rng = np.random.default_rng(0)
    flags = rng.random(6000) < share
    rows = pd.DataFrame({"flag": low + flags, "sick": rng.random(6000) < 0.2 + 0.5 * flags})
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    data = {"name": "table", "path": path, "label_column": "sick", "public_fraction": 0.5}
    result = fedstas_dp.run(data=data | {"clients": 2}, rounds=10, noise_seed=0)
    first, second = logit(result.predict(pd.DataFrame({"flag": [low, low + 1]})).iloc[:, -1])
    intercept, flag = result.coefficients()["coefficient"]
    assert [intercept + low * flag, flag] == pytest.approx([first, second - first], abs=1e-3)


def test_a_factory_that_only_the_folder_names_is_not_imported(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "stranger.py").write_text(
        "from fedstas_dp.models import build_model\n"
        "def make(input_shape, outputs): return build_model('linear', input_shape, outputs)\n"
    )
    path = shutil.copytree(classifier.out, tmp_path / "run") / "model.safetensors"
    # Metadata as version 1 wrote it.
    stated = {"model": "stranger:make", "features": "none"}
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), stated))
    with pytest.raises(fedstas_dp.InputError, match="name it yourself"):
        fedstas_dp.predict("run", NEW)
    assert "stranger" not in sys.modules
    assert fedstas_dp.predict("run", NEW, model="stranger:make").equals(classifier.predict(NEW))


def test_a_model_of_the_clients_own_frames_matches_columns_by_name(small_run, blobs, tmp_path):
    clients = [(pd.DataFrame(x.numpy(), columns=[*"abcd"]), y) for x, y in blobs([100] * 8)]
    result, frame = small_run(clients=clients, test=None, out=tmp_path), clients[0][0]
    expected = result.model(torch.tensor(frame.to_numpy())).softmax(1)[:, 1].detach()
    found = fedstas_dp.predict(tmp_path, frame[[*"dcba"]], model=nn.Linear(4, 2))
    assert np.allclose(found["p_1"], expected, atol=1e-6)
    assert result.coefficients()["column"].tolist() == ["(intercept)", *"abcd"]


def test_images_and_arrays_are_read_as_in_training(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "x.npz", x=pixels, y=np.arange(40) % 3)
    data = {"name": "npz", "path": tmp_path / "x.npz", "labels": [0, 1, 2]}
    result = fedstas_dp.run(data=data, features="dct", rounds=2, out=tmp_path / "run")
    expected = result.model(torch.tensor(pixels[:, None]) / 255).softmax(1)[:, 2].detach()
    (tmp_path / "images").mkdir()
    for k in range(3):
        Image.fromarray(pixels[k]).save(tmp_path / "images" / f"{k}.png")
    for source in (pixels, tmp_path / "x.npz", tmp_path / "images"):
        found = fedstas_dp.predict(result.out, source)
        assert np.allclose(found["p_2"], expected[: len(found)], atol=1e-6)
    assert found["file"].tolist() == ["0.png", "1.png", "2.png"]
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for source, cause in (pixels / 255, "uint8"), (tmp_path / "objects.npy", "pickled"):
        with pytest.raises(fedstas_dp.InputError, match=cause):
            result.predict(source)


def test_results_are_short_at_a_prompt_and_inert_in_a_notebook(classifier):
    report = classifier.report.model_copy(update={"notes": ("<script>\x1b",)})
    for shown in (classifier, report, fedstas_dp.plan(), privacy.audit(classifier.out)):
        assert len(repr(shown)) < 220 and "<table" in shown._repr_html_() and len(shown.to_frame())
    assert "&lt;script&gt;\\x1b" in report._repr_html_() and "\x1b" not in str(report)
    assert classifier.to_frame()["round"].tolist() == list(range(1, 16))
    assert report.to_frame()["spend"].tolist() == list(report.spends)


@pytest.mark.parametrize("progress", [False, True])
def test_a_bar_is_shown_on_request(small_run, capsys, progress):
    seen = []
    small_run(progress=progress, on_round=seen.append)
    assert ("6/6" in capsys.readouterr().err) == progress and len(seen) == 6


def test_a_check_refuses_what_a_shared_ledger_would_and_writes_nothing(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.iterdir()}

    budget = {"ledger": tmp_path / "total.jsonl", "total_epsilon": 3.5}
    for changes, cause in ({"total_epsilon": None}, "needed"), ({"total_epsilon": 0.1}, "small"):
        with pytest.raises(fedstas_dp.InputError, match=cause):
            check(budget=budget | changes)
    assert check(budget=budget, rounds=10) and not files()
    fedstas_dp.run(budget=budget, rounds=10)
    before = files()
    assert check(budget=budget | {"epsilon": 0.5})
    for changes in ({"seed": 1}, {"trust": "central"}):
        with pytest.raises(privacy.LedgerError):
            check(budget=budget, **changes)
    assert files() == before


def test_coefficients_name_only_declared_categories(tmp_path):
    (path := tmp_path / "rows.csv").write_text("ward,y\n" + "a,0\nb,1\n" * 200 + "rare,1")
    data = {"name": "table", "path": path, "label_column": "y", "labels": [0, 1], "clients": 2}
    data |= {"categorical_columns": "ward", "hash_width": 4}
    result = fedstas_dp.run(data=data, rounds=3, noise_seed=0, out=tmp_path / "run")
    assert result.coefficients().category.tolist() == ["", *(f"(hash {k})" for k in range(4))]
    for table in (path, pd.read_csv(path), {"ward": pd.read_csv(path).ward}):
        with pytest.raises(fedstas_dp.InputError, match="categories"):
            result.coefficients(table)
    options = "--coefficients", "--out", tmp_path / "odds.csv"
    assert command(result.out, path, *options) == 2
    assert command(result.out, *options, "--categories", "Ward=b,a") == 0
    found = pd.read_csv(tmp_path / "odds.csv")[1:].set_index("category").coefficient
    b, a = logit(result.predict(pd.DataFrame({"ward": ["b", "a"]})).p_1)
    assert found.to_dict() == pytest.approx({"b": 0, "a": a - b}, abs=1e-4)


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_model_that_ends_in_softmax_is_read_as_probabilities(holdout):
    inputs = torch.randn(3000, 3, generator=torch.Generator().manual_seed(0))
    targets = inputs.argmax(1)
    result = fedstas_dp.run(
        model=nn.Sequential(nn.Linear(3, 3), nn.Softmax(1)),
        loss=lambda chances, y: -chances.gather(1, y[:, None])[:, 0].log(),
        clients=[(inputs[:2700], targets[:2700])],
        test=(inputs[2700:], targets[2700:]),
        rounds=20,
        evaluation={"holdout": holdout},
        noise_seed=0,
    )
    chances = result.model(inputs[2700:]).detach()
    predicted = fedstas_dp.predict(result, inputs[2700:])
    assert list(predicted.p_2) == pytest.approx(chances[:, 2].tolist(), abs=1e-5)
    log_loss = result.report.performance.scores["log_loss"].value
    assert log_loss == pytest.approx(result.scores["loss"], abs=0.2 if holdout else 1e-4)
    assert result.scores["loss"] < 0.35  # A softmax of probabilities costs at least 0.55.


def test_text_of_several_lines_is_told_from_swallowed_rows(classifier, tmp_path, caplog):
    letter, path = (
        "Hello,\nMy card is lost, please help.\nThanks,\nRegards,\nAnn",
        tmp_path / "t.csv",
    )
    rows = pd.DataFrame({"note": [letter, *["ok"] * 99], "y": ["no", "yes"] * 50, "id": "a"})
    rows[["note", "y"]].to_csv(path, index=False)
    data = {"name": "table", "path": path, "label_column": "y", "labels": "no,yes"}
    result = fedstas_dp.run(data=data | {"categorical_columns": "note"}, rounds=1, noise_seed=0)
    for other in "y", "id":
        rows[["note", other]].to_csv(path, index=False)
        assert result.predict(path).equals(result.predict(rows))
    assert "read as one cell" in caplog.text
    for model, header, cell in (result, "note,y", "yes"), (classifier, "ward,age", 50):
        path.write_text(f'{header}\n"a,{cell}\n' + f"b,{cell}\n" * 3 + f'a",{cell}\n')
        with pytest.raises(fedstas_dp.InputError, match="line 2: a quotation mark"):
            model.predict(path)
