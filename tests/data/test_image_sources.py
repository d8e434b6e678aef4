import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from PIL import Image

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data import benchmarks
from fedstas_dp.data.download import Remote
from fedstas_dp.data.encoding import Encoding
from fedstas_dp.data.load import load
from fedstas_dp.errors import DataError

PIXELS = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8)
LABELS = (np.arange(20) % 10).astype(np.uint8)
KERAS = {"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS[:10], "y_test": LABELS[:10]}


def read(**settings):
    return load(DataConfig(clients=1, **settings), seed=0)


def rows(inputs, targets):
    return {(x.numpy().tobytes(), int(y)) for x, y in zip(inputs, targets, strict=True)}


def test_digits_are_split_without_overlap():
    data, tuned = load(DataConfig(), 0), load(DataConfig(validation_fraction=0.2), 1)
    train = rows(data.records.inputs, data.records.targets)
    assert (len(train), len(train | rows(*data.public.test))) == (1437, 1797)
    assert (data.public.input_shape, data.records.inputs.max()) == ((1, 8, 8), 1)
    kept, held = rows(tuned.records.inputs, tuned.records.targets), rows(*tuned.public.test)
    assert kept | held == train and not kept & held
    assert "validation_fraction" in tuned.public.unprotected[-1]
    assert Encoding(**data.public.encoding).decode(torch.eye(10)[[7]]) == ["7"]


def test_the_data_seed_replaces_the_run_seed():
    def digest(run_seed, **settings):
        return load(DataConfig(**settings), run_seed).records.digest()

    assert digest(5) == digest(0, seed=5) != digest(0)


def write_idx(folder):
    folder.mkdir()
    for part, split in (("train", "train"), ("t10k", "test")):
        for kind, array in (("images", KERAS[f"x_{split}"]), ("labels", KERAS[f"y_{split}"])):
            head = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            name = f"{part}-{kind}-idx{array.ndim}-ubyte.gz"
            (folder / name).write_bytes(gzip.compress(head + array.tobytes()))
    return folder


def test_idx_and_npz_give_the_same_records(tmp_path):
    np.savez(tmp_path / "m.npz", **KERAS)
    idx = read(name="mnist", path=write_idx(tmp_path / "idx"))
    for name in ("mnist", "npz"):
        assert read(name=name, path=tmp_path / "m.npz").records.digest() == idx.records.digest()
    assert np.allclose(idx.records.inputs[:, 0], PIXELS / 255)


def test_a_truncated_idx_file_is_named(tmp_path):
    file = write_idx(tmp_path / "idx") / "train-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(DataError, match=r"train-images.* not a whole IDX file"):
        read(name="mnist", path=file.parent)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (KERAS | {"y_train": LABELS.astype(object)}, "pickled"),
        ({"x": PIXELS, "y": LABELS}, "may not come from private rows"),
        (KERAS | {"y_train": LABELS + 1}, "'10' is not in the public label set"),
        (KERAS | {"y_train": LABELS[:3]}, "for each entry"),
        (KERAS | {"x_train": PIXELS * np.nan, "x_test": PIXELS[:10] / 1}, "NaN"),
        ({"images": PIXELS}, "It holds images"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, stored, message):
    np.savez(tmp_path / "a.npz", **stored)
    with pytest.raises(DataError, match=message):
        read(name="npz", path=tmp_path / "a.npz")


def test_npz_text_labels_tokens_and_regression(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=np.eye(3, dtype=int), y=["dog", "cat", "dog"])
    data = read(name="npz", path=path, labels="dog,cat,eel", token_ids=True)
    assert (data.records.targets.tolist(), data.public.outputs) == ([0, 1, 0], 3)
    assert (data.records.inputs.dtype, data.public.test) == (torch.int64, None)
    np.savez(path, x=np.eye(3, dtype=int), y=np.ones((3, 2)))
    data = read(name="npz", path=path, task="regression")
    assert (data.records.inputs.dtype, data.public.outputs) == (torch.float32, 2)


@pytest.mark.parametrize(
    ("name", "label_bytes", "files"),
    [
        ("cifar10", [7], [*(f"data_batch_{k}" for k in range(1, 6)), "test_batch"]),
        ("cifar100", [3, 77], ["train", "test"]),
    ],
)
def test_cifar_binary(tmp_path, name, label_bytes, files):
    for file in files:
        (tmp_path / file).write_bytes(b"a pickle would be here")
    with pytest.raises(DataError, match="pickle"):
        read(name=name, path=tmp_path)
    for file in files:
        planes = [255] * 1024 + [file.startswith("test")] * 2048
        (tmp_path / f"{file}.bin").write_bytes(bytes(label_bytes + planes))
    data = read(name=name, path=tmp_path)
    assert data.records.inputs.mean((0, 2, 3)).tolist() == [1, 0, 0]
    assert data.records.targets.tolist() == label_bytes[-1:] * (len(files) - 1)


def test_class_folders(tmp_path):
    images = {
        "train/red/a.PNG": Image.new("RGB", (9, 5), "red"),
        "train/grey/b.png": Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)),
        "test/red/c.bmp": Image.new("RGB", (3, 3), "red"),
        "test/grey/d.bmp": Image.new("L", (3, 3), 99),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True)
        image.save(tmp_path / name)
    data = read(name="images", path=tmp_path, image_size=4)
    assert (data.public.encoding["labels"], data.public.input_shape) == (["grey", "red"], (3, 4, 4))
    assert np.allclose(data.records.inputs.mean((2, 3)), [[0.2] * 3, [1, 0, 0]])
    assert data.public.test[1].tolist() == [0, 1]
    (tmp_path / "train/red/broken.jpg").write_text("no image")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        read(name="images", path=tmp_path)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The one file of a stand-in MNIST, on a loopback server."""
    file = tmp_path / "mnist.npz"
    np.savez(file, **KERAS)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/mnist.npz"
    remote = Remote(url, file.stat().st_size, hashlib.sha256(file.read_bytes()).hexdigest())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(benchmarks, "DOWNLOADS", {"mnist": (remote,)})
    monkeypatch.setattr(benchmarks, "cache_folder", lambda name: tmp_path / "cache")
    yield file
    server.shutdown()
    server.server_close()


def test_a_download_happens_once_and_mends_a_damaged_cache(served):
    first = read(name="mnist").records.digest()
    (served.parent / "cache/mnist.npz").write_bytes(b"cut")
    assert read(name="mnist").records.digest() == first
    served.unlink()
    assert read(name="mnist").records.digest() == first


def test_a_wrong_download_is_not_kept(served):
    served.write_bytes(served.read_bytes()[:-1] + b"x")
    with pytest.raises(DataError, match=r"checksum.*data\.path"):
        read(name="mnist")
    assert not list((served.parent / "cache").iterdir())


def test_only_the_true_training_set_counts_as_a_benchmark(tmp_path, monkeypatch):
    monkeypatch.setitem(benchmarks.CHECKSUMS, "mnist", benchmarks.checksum(PIXELS, LABELS))
    for kept, public in ((slice(None, None, -1), True), (slice(1, None), False)):
        np.savez(tmp_path / "m.npz", **KERAS | {"x_train": PIXELS[kept], "y_train": LABELS[kept]})
        assert read(name="mnist", path=tmp_path / "m.npz").public.benchmark is public


def test_a_benchmark_is_dealt_as_in_the_first_release():
    config = DataConfig(dirichlet_alpha=0.1, size_skew=1, validation_fraction=0.2)
    assert load(config, 3).records.digest().startswith("cb84f0873883")


def test_declared_classes_need_no_folder(tmp_path):
    (tmp_path / "red").mkdir()
    Image.new("RGB", (2, 2), "red").save(tmp_path / "red/a.png")
    data = read(name="images", path=tmp_path, labels="rare,red")
    assert (data.public.outputs, data.records.targets.tolist()) == (2, [1])


def folders(root, *names):
    for k, name in enumerate(names * 2):
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), k).save(root / name / f"{k}.png")
    return {"name": "images", "path": root}


@pytest.mark.parametrize(("train", "test"), [("Train", "TEST"), ("Training", "Testing")])
def test_splits_have_several_spellings(tmp_path, train, test):
    public = read(**folders(tmp_path, f"{train}/a", f"{train}/b", f"{test}/a")).public
    assert (public.encoding["labels"], len(public.test[1])) == (["a", "b"], 2)


@pytest.mark.parametrize("names", [("seg_train/a", "seg_pred/a"), ("Train", "Val")])
def test_a_split_is_no_class_unless_it_is_declared(tmp_path, names):
    with pytest.raises(DataError, match="looks like a split"):
        read(**folders(tmp_path, *names))
    labels = [name.partition("/")[0] for name in names]
    assert read(**folders(tmp_path, *names), labels=labels).public.outputs == 2


def test_a_train_may_be_a_class(tmp_path):
    assert read(**folders(tmp_path, "car", "train")).public.outputs == 2
    assert read(**folders(tmp_path, "train/steam"), labels="car,train").records.targets.sum() == 4


def test_arrays_are_said_to_be_taken_as_given(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=LABELS % 2)
    notes = read(name="npz", path=tmp_path / "a.npz", labels="0,1").public.unprotected
    assert "taken as given" in notes[0] and "padding" in notes[0]
