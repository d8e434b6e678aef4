"""Images in class folders: `path/CLASS/*.png`, or the same under `path/train` and `path/test`."""

import os
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedstas_dp.config.data import DataConfig, Unit
from fedstas_dp.data import log
from fedstas_dp.data.arrays import array_encoding
from fedstas_dp.data.benchmarks import is_benchmark
from fedstas_dp.data.dataset import Dataset
from fedstas_dp.data.identity import Split, hashes, mix, numbered, split_note
from fedstas_dp.data.overlap import CONTENT, check_read_once, copied_parts, evenly_copied
from fedstas_dp.errors import DataError

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm"),
)
DEFAULT_SIZE = 32
FROM_FOLDERS = "The names of the class folders are taken as public."
MAX_VALUES = 2**30
_SPLIT_LIKE = re.compile(
    r"(?<![a-z])(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?|holdout)"
    r"(set|data|images)?(?![a-z])",
    re.IGNORECASE,
)


def read_folders(config: DataConfig, path: Path, unit: Unit, split: Split) -> Dataset:
    """Every image becomes RGB at one configured size, so no image decides another's shape."""
    test_folder = config.test_path
    if train := training_folder(path, config.labels):
        test_folder = test_folder or _split_folder(path, "test")
        for other in () if test_folder else _entries(path, folders=True):
            if other != train:
                log.warning("%s was left out. If it is public, name it as data.test_path", other)
        path = train
    if test_folder and test_folder.resolve().is_relative_to(path.resolve()):
        raise DataError("data.test_path is public, so it may not be data.path or lie inside it")
    if not config.labels:
        _check_classes(_entries(path, folders=True))
    roots = filter(None, (path, test_folder))
    named = {folder.name for root in roots for folder in _entries(root, folders=True)}
    labels = list(config.labels) or sorted(named)
    if len({label.casefold() for label in labels}) < len(set(labels)) and not config.labels:
        raise DataError(
            f"{path}: some class folders differ only in letter case. Give each class one name, or "
            "list both in data.labels"
        )
    if len(labels) < 2 or len(set(labels)) < len(labels):
        raise DataError(f"{path} must hold a folder of images for each of two or more classes")
    classes = {"cifar10": 10, "cifar100": 100}.get(config.name, len(labels))
    if len(labels) != classes:
        raise DataError(f"{path} has {len(labels)} class folders; {config.name} has {classes}")

    size = config.image_size or DEFAULT_SIZE
    files, test_files = _listed(path, labels), _listed(test_folder, labels) if test_folder else []
    for folder, found in (path, files or config.labels), (test_folder, test_files):
        if folder and not found:
            raise DataError(f"{folder} holds no images in class folders")
    check_read_once(file for file, _ in files + test_files)
    images, targets, contents = _read(files, size)
    few = np.bincount(targets, minlength=len(labels)) <= 1
    few[[label for _, label in test_files]] = False
    for label in np.flatnonzero(few) if not config.labels else ():
        if any((path / labels[label]).glob("[!.]*")):
            raise DataError(
                f"{path / labels[label]} holds a single image or none that can be read, so its "
                "name could show that one image is in the data. List the classes in data.labels"
            )
    if unit == "record":
        _check_not_copied([file for file, _ in files], contents, targets)
    identities = numbered(contents, None if unit == "client" else mix(contents, targets))
    keys = mix(identities, hashes(map(os.fsencode, labels))[targets])
    chosen, rest = split(identities, config, "public_fraction", keys)
    notes = [] if config.labels else [FROM_FOLDERS]
    test, published = None, {}
    if test_folder:
        if config.public_fraction:
            raise DataError(f"data.public_fraction is not needed: {test_folder} is the test set")
        test_images, test_targets, test_contents = _read(test_files, size)
        published[str(test_folder)] = {CONTENT: test_contents}
        test = test_images, test_targets
        notes.append("The test images are taken as public.")
    elif config.public_fraction:
        test = images[chosen], targets[chosen]
        notes.append(split_note(config, "public_fraction", "serve as test images"))
    public = config.name != "images" and is_benchmark(config.name, images, targets)
    return Dataset(
        inputs=lambda rows: images[rest[rows]],
        targets=targets[rest],
        identities=None if public else identities[rest],
        test=test,
        outputs=len(labels),
        encoding=array_encoding(images.shape[1:], labels, 255),
        unprotected=tuple(notes),
        row_keys=keys[rest],
        public_keys=keys[chosen],
        private_files=[file for file, _ in files],
        public_files=[file for file, _ in test_files],
        protected={CONTENT: contents[rest]},
        published=published,
    )


def _check_not_copied(files: list[Path], contents: np.ndarray, targets: np.ndarray) -> None:
    """Refuse images that were copied equally often, or to another class. Only pixels count."""
    if (copies := evenly_copied(contents, targets)).size:
        raise DataError(
            f"{files[copies[1]]} repeats {files[copies[0]]}, and many other images come "
            f"{len(copies)} times too, so each would count as that many records, and have less "
            "protection. Keep one copy. To oversample a class, weight its loss by a public constant"
        )
    classes = [np.flatnonzero(targets == label) for label in np.unique(targets)]
    if len(classes) > 1 and (pair := copied_parts([contents[rows] for rows in classes])):
        one, other = (classes[k] for k in sorted(pair))
        _, first, second = np.intersect1d(contents[one], contents[other], return_indices=True)
        raise DataError(
            f"{files[other[second[0]]]} repeats {files[one[first[0]]]}, and these classes share "
            "other images too, so each would count twice, and have less protection. Keep each "
            "image in one class folder"
        )


def training_folder(path: Path, labels: tuple[str, ...]) -> Path | None:
    """The folder in `path` that holds the training split's class folders, if there is one."""
    train = _split_folder(path, "train") if path.is_dir() else None
    inner = {folder.name for folder in _entries(train, folders=True)} if train else set()
    is_class = train and train.name in labels and inner.isdisjoint(labels)
    return train if (inner or labels) and not is_class else None


def _split_folder(path: Path, split: str) -> Path | None:
    names = split, f"{split}ing"
    found = [folder for folder in _entries(path, folders=True) if folder.name.lower() in names]
    if len(found) > 1:
        raise DataError(f"either of {found[0]} and {found[1]} could be the {split} set. Keep one")
    return found[0] if found else None


def _check_classes(folders: list[Path]) -> None:
    """Refuse to take splits for classes. One class among others may well be a train."""
    splits = [folder for folder in folders if _SPLIT_LIKE.search(folder.name)]
    for folder in splits:
        if splits == folders or _entries(folder, folders=True):
            raise DataError(
                f"{folder} looks like a split of the data, and not a class. Set data.path to the "
                "folder of the training classes, and data.test_path to any public one. If it is "
                "a class, list the classes in data.labels"
            )


def _entries(folder: Path, *, folders: bool) -> list[Path]:
    shown = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(entry for entry in shown if entry.is_dir() == folders)


def files_in(folder: Path) -> list[Path]:
    found = []
    for file in _entries(folder, folders=False):
        if file.suffix.lower() in SUFFIXES:
            found.append(file)
        else:
            log.warning("%s was left out: an image ends in %s", file, ", ".join(SUFFIXES))
    return found + [file for inner in _entries(folder, folders=True) for file in files_in(inner)]


def _listed(root: Path, labels: list[str]) -> list[tuple[Path, int]]:
    """Each image's file and class."""
    if stray := [file for file in _entries(root, folders=False) if file.suffix.lower() in SUFFIXES]:
        raise DataError(f"{stray[0]} is in no class folder")
    files: list[tuple[Path, int]] = []
    for folder in _entries(root, folders=True):
        if folder.name not in labels:
            raise DataError(f"{folder} is not among the classes in data.labels")
        label = labels.index(folder.name)
        files += [(file, label) for file in files_in(folder)]
    return files


def _read(files: list[tuple[Path, int]], size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The images, their classes, and a hash of each one's pixels at its own size."""
    if len(files) * 3 * size**2 > MAX_VALUES:
        raise DataError(
            f"{len(files):,} images of side {size} pass the limit of {MAX_VALUES:,} values. "
            "Lower data.image_size"
        )
    images = np.empty((len(files), 3, size, size), np.uint8)
    contents = np.empty(len(files), np.uint64)
    for k, (file, _) in enumerate(files):
        image = upright_rgb(file)
        images[k] = np.asarray(ImageOps.fit(image, (size, size))).transpose(2, 0, 1)
        contents[k] = hashes([str(image.size).encode() + image.tobytes()])[0]
    return images, np.array([label for _, label in files], np.int64), contents


def upright_rgb(file: Path) -> Image.Image:
    try:
        with Image.open(file, formats=FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # converting would cut it off at 255
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                raise ValueError("32-bit pixels have no set range; use 8 or 16 bits")
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{file} cannot be read as an image: {error}") from None
