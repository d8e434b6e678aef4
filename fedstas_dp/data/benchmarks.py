"""The public image benchmarks: digits, MNIST, Fashion-MNIST and CIFAR.

Files count as a benchmark only if they hold its very training set. Any others may be private, and
are treated like the rest of a user's data.
"""

import gzip
import math
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedstas_dp.config.data import BENCHMARK_RECORDS, DataConfig, Unit
from fedstas_dp.data import arrays, log
from fedstas_dp.data.dataset import Arrays, Dataset
from fedstas_dp.data.download import Remote, cache_folder, fetch
from fedstas_dp.data.identity import Split, mix
from fedstas_dp.data.overlap import CONTENT, check_files_differ, check_read_once
from fedstas_dp.errors import DataError

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_FASHION_HOST = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
DOWNLOADS = {
    "mnist": (
        Remote(
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
            11_490_434,
            "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
        ),
    ),
    "fashion-mnist": (
        Remote(
            f"{_FASHION_HOST}/train-images-idx3-ubyte.gz",
            26_421_880,
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        ),
        Remote(
            f"{_FASHION_HOST}/train-labels-idx1-ubyte.gz",
            29_515,
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        ),
        Remote(
            f"{_FASHION_HOST}/t10k-images-idx3-ubyte.gz",
            4_422_102,
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        ),
        Remote(
            f"{_FASHION_HOST}/t10k-labels-idx1-ubyte.gz",
            5_148,
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
    ),
}
FASHION_LABELS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
CHECKSUMS = {
    "mnist": 0x7D5000AC0BC459D2,
    "fashion-mnist": 0x0A1F35FBC6AEFCD4,
    "cifar10": 0xF7FD4A0F26A8240B,
    "cifar100": 0xFDDAB75DF4FEDADB,
}
"""The `checksum` of each training set."""


def checksum(images: np.ndarray, labels: np.ndarray) -> int:
    """A hash of labelled images that does not depend on their order."""
    return int(mix(arrays.row_hashes(images), labels).sum())


def is_benchmark(name: str, images: np.ndarray, labels: np.ndarray) -> bool:
    if checksum(images, labels) == CHECKSUMS.get(name):
        return True
    log.warning(
        "data.path is not known to be the public %s training set, so its images are treated as "
        "private: simulated clients have the requested sizes only on average",
        name,
    )
    return False


def read_digits() -> Dataset:
    """scikit-learn's 8x8 digits. The test images are the same whatever the seed."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    order = np.random.default_rng(0).permutation(len(labels))
    train, test = np.split(order, [BENCHMARK_RECORDS["digits"]])
    return _benchmark((images[train], labels[train]), (images[test], labels[test]), _digits(10), 16)


def read_mnist(config: DataConfig, unit: Unit, split: Split) -> Dataset:
    """MNIST or Fashion-MNIST, from a folder of IDX files or an .npz in the Keras layout."""
    path = config.path or _default_copy(config.name)
    if path.is_dir() and (path / f"{config.name}.npz").is_file():
        path /= f"{config.name}.npz"
    if path.is_dir():
        train, test = (
            (_idx(path, f"{part}-images", 3), _idx(path, f"{part}-labels", 1))
            for part in ("train", "t10k")
        )
    else:
        train, stored = arrays.read_splits(arrays.read_archive(path), path)
        if stored is None:
            raise DataError(f"{path} has no x_test and y_test")
        test = stored
    labels = FASHION_LABELS if config.name == "fashion-mnist" else _digits(10)
    return _dataset(_grey(train, path), _grey(test, path), labels, config, path, unit, split)


def read_cifar(config: DataConfig, path: Path, unit: Unit, split: Split) -> Dataset:
    """The binary version: a row is its label bytes, then a red, a green and a blue plane."""
    classes = 10 if config.name == "cifar10" else 100
    if classes == 10:
        inner, meta = "cifar-10-batches-bin", "batches.meta.txt"
        train, test = [f"data_batch_{k}.bin" for k in range(1, 6)], "test_batch.bin"
    else:
        inner, meta = "cifar-100-binary", "fine_label_names.txt"
        train, test = ["train.bin"], "test.bin"
    folder = path / inner if (path / inner).is_dir() else path
    if missing := [name for name in (*train, test) if not (folder / name).is_file()]:
        raise DataError(
            f"{path} has no {missing[0]}. data.path must be the unpacked binary version of "
            f"CIFAR-{classes} ({inner}), or class folders under train and test. The Python "
            "version is never read: it is a pickle, and loading a pickle can run any code"
        )
    labels = _digits(classes)
    if (folder / meta).is_file():
        labels = tuple((folder / meta).read_text("utf-8", errors="replace").split())
        if len(labels) != classes:
            raise DataError(f"{folder / meta} must name {classes} classes")

    label_bytes = 1 if classes == 10 else 2
    width = label_bytes + 3 * 32 * 32

    def rows(names: list[str]) -> Arrays:
        for name in names:
            size = (folder / name).stat().st_size
            if size % width or (name == test and not size):
                raise DataError(f"{folder / name} is cut short: a record takes {width} bytes")
        raw = np.concatenate([np.fromfile(folder / name, np.uint8) for name in names])
        raw = raw.reshape(-1, width)
        return raw[:, label_bytes:].reshape(-1, 3, 32, 32), raw[:, label_bytes - 1]

    dataset = _dataset(rows(train), rows([test]), labels, config, path, unit, split)
    if dataset.protected:
        paths = [folder / name for name in train]
        check_read_once([*paths, folder / test])
        files = np.repeat(range(len(paths)), [file.stat().st_size // width for file in paths])
        check_files_differ(dataset.protected[CONTENT], files, paths)
    return dataset


def _digits(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _dataset(
    train: Arrays,
    test: Arrays,
    labels: tuple[str, ...],
    config: DataConfig,
    path: Path,
    unit: Unit,
    split: Split,
) -> Dataset:
    for _, targets in (train, test):
        if not np.isin(targets, range(len(labels))).all():
            raise DataError(f"data.path holds labels outside 0 to {len(labels) - 1}")
    train, test = ((images, targets.astype(np.int64)) for images, targets in (train, test))
    if is_benchmark(config.name, *train):
        return _benchmark(train, test, labels, 255)
    found = {"x": train[0], "y": train[1], "x_test": test[0], "y_test": test[1]}
    config = config.model_copy(update={"labels": _digits(len(labels))})
    own = arrays.from_arrays(found, config, path, unit, split)
    return replace(own, encoding=own.encoding | {"labels": list(labels)})


def _benchmark(train: Arrays, test: Arrays, labels: tuple[str, ...], divisor: int) -> Dataset:
    images, targets = train[0], train[1].astype(np.int64)
    return Dataset(
        inputs=images.__getitem__,
        targets=targets,
        identities=None,
        row_keys=targets,
        test=(test[0], test[1].astype(np.int64)),
        outputs=len(labels),
        encoding=arrays.array_encoding(images.shape[1:], labels, divisor),
        unprotected=("The benchmark's test images are public.",),
    )


def _default_copy(name: str) -> Path:
    if name == "fashion-mnist" and DEBIAN_FASHION.is_dir():
        return DEBIAN_FASHION
    folder = cache_folder(name)
    for remote in DOWNLOADS[name]:
        fetch(remote, folder)
    return folder


def _grey(split: Arrays, path: Path) -> Arrays:
    images, labels = split
    if images.dtype != np.uint8 or math.prod(images.shape[1:]) != 28 * 28:
        raise DataError(
            f"{path} must hold 28x28 images of type uint8, not {images.dtype} of shape "
            f"{images.shape[1:]}. For other arrays set data.name = 'npz'"
        )
    if labels.size != len(images):
        raise DataError(f"{path} has {len(images)} images but {labels.size} labels")
    return images.reshape(-1, 1, 28, 28), labels.ravel()


def _idx(folder: Path, stem: str, rank: int) -> np.ndarray:
    """An IDX file of bytes: 0, 0, 8, the rank, big-endian dimensions, then the values."""
    names = [f"{stem}{dash}idx{rank}-ubyte{gz}" for gz in ("", ".gz") for dash in "-."]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise DataError(f"{folder} has no {names[0]} or {names[0]}.gz")
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{rank + 1}I", raw)
        if magic != 0x800 + rank:
            raise ValueError("wrong magic number")
        return np.frombuffer(raw, np.uint8, offset=4 * (rank + 1)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DataError(f"{path} is not a whole IDX file: {error}") from None
