import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

import fedstas_dp
import privacy
from fedstas_dp.cli import main
from fedstas_dp.data.text import text_inputs

pytestmark = pytest.mark.hf


def assert_no_path(out):
    for file in filter(lambda path: path.is_file(), out.iterdir()):
        assert b"secret-project" not in file.read_bytes(), file.name


def test_a_run_on_text_names_its_encoder_and_no_path(settings, tmp_path):
    result = fedstas_dp.run(settings, out=tmp_path / "run")
    assert result.accuracy > 0.9
    outputs = result.model(text_inputs(["card lost stolen card my", "euro rate money euro the"]))
    assert outputs.argmax(1).tolist() == [0, 1]
    name = result.report.settings["features"]
    assert name.startswith("hf:(local folder)@")
    assert any(name in s and "outside the guarantee" in s for s in result.report.not_protected)
    assert privacy.audit(tmp_path / "run").holds
    assert_no_path(tmp_path / "run")


def test_predictions_on_raw_text(settings, save_text_encoder, tmp_path):
    result = fedstas_dp.run(settings, out=(out := tmp_path / "run"))
    frame = pd.DataFrame({"message": ["card lost card stolen my", "euro rate euro money is", None]})
    found = fedstas_dp.predict(result, frame)
    assert found.prediction.tolist()[:2] == ["card", "fx"]
    assert len(found) == 3
    frame.assign(row=[1, 2, 3]).to_csv(tmp_path / "new.csv", index=False)
    folder, other = (
        name[3:] for name in (settings["features"], save_text_encoder(tmp_path / "b", 1))
    )
    command = [
        "predict",
        out,
        tmp_path / "new.csv",
        "--out",
        tmp_path / "p.csv",
        "--encoder",
        folder,
    ]
    assert main(list(map(str, command))) == 0
    assert pd.read_csv(tmp_path / "p.csv").p_fx.tolist() == pytest.approx(found.p_fx.tolist())
    with pytest.raises(fedstas_dp.InputError, match="--encoder"):
        fedstas_dp.predict(out, frame)
    with pytest.raises(fedstas_dp.InputError, match="This run's features are"):
        fedstas_dp.predict(out, frame, encoder=other)


def test_other_columns_are_used_beside_the_text(settings, tmp_path):
    rows = [f"my card,{k % 2 * 10},{['card', 'fx'][k % 2]}" for k in range(400)]
    for name, own in (("messages.csv", rows), ("test.csv", rows[:100])):
        (tmp_path / name).write_text("\n".join(["message,sum,topic", *own]))
    assert fedstas_dp.run(settings | {"data.columns": {"sum": {"range": [0, 10]}}}).accuracy == 1


def test_a_run_on_image_folders(image_encoder, tmp_path):
    rng = np.random.default_rng(0)
    for k in range(160):
        folder = tmp_path / "images" / ("train" if k < 140 else "test") / ["red", "green"][k % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(60, size=(9, 9, 3), dtype=np.uint8)
        pixels[..., k % 2] += 190
        Image.fromarray(pixels).save(folder / f"{k}.png")
    data = {"name": "images", "path": tmp_path / "images", "clients": 2, "image_size": 9}
    result = fedstas_dp.run(
        features=image_encoder, data=data, budget={"epsilon": 20.0}, rounds=10, out=tmp_path / "run"
    )
    assert result.accuracy > 0.9
    assert_no_path(tmp_path / "run")
    found = fedstas_dp.predict(
        tmp_path / "run", data["path"] / "test" / "red", encoder=image_encoder[3:]
    )
    assert found.prediction.tolist() == ["red"] * 10


def test_a_dataset_is_encoded_like_its_tensors(image_encoder):
    images, labels = torch.rand(30, 3, 9, 9), torch.arange(30) % 2
    head, found = torch.nn.Linear(32, 2), []
    pairs = [(images, labels), (1 - images, labels)]
    for clients in pairs, [Subset(TensorDataset(*pair), range(30)) for pair in pairs]:
        settings = {"features": image_encoder, "rounds": 2, "noise_seed": 0}
        found.append(fedstas_dp.run(settings, model=head, clients=clients).model(images))
    assert torch.equal(*found)


def test_a_run_resumes_with_its_own_revision_only(settings, save_text_encoder, tmp_path):
    def stop(metrics):
        raise KeyboardInterrupt

    settings["features"], out = save_text_encoder(tmp_path / "first"), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        fedstas_dp.run(settings, out=out, on_round=stop)
    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    save_text_encoder(tmp_path / "first", seed=1)
    with pytest.raises(fedstas_dp.InputError, match=r"features: the run started with .*@"):
        fedstas_dp.run(out=out, resume=True)
    result = fedstas_dp.run(out=out, resume=True, features=f"hf:{tmp_path / 'moved'}")
    assert len(result.metrics) == 10
