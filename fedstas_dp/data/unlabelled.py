"""New records to predict on, as a trained model takes them."""

import os
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from fedstas_dp.data import arrays, frames, images
from fedstas_dp.data.encoding import Encoding
from fedstas_dp.errors import DataError


def read_inputs(
    source: Any,
    encoding: Encoding | None,
    columns: tuple[str, ...],
    token_ids: bool,
    form: dict[str, Any],
) -> tuple[Tensor, list[str]]:
    """The inputs, and each one's file if they are images.

    Args:
        encoding: None for a model that was trained on the user's own arrays or frames.
        columns: The columns of those frames.
        form: How a table file is written, where it differs from the training files.
    """
    if encoding and encoding.kind == "table":
        return encoding.transform(source, **form), []
    files: list[str] = []
    where = Path("the array")
    if isinstance(source, str | os.PathLike):
        if not (where := Path(source).expanduser()).exists():
            raise DataError(f"{where} does not exist")
        source, files = _from_path(where, encoding)
    elif isinstance(frame := nw.from_native(source, pass_through=True), nw.DataFrame):
        found = {str(name): name for name in frame.columns}
        if absent := [name for name in columns if name not in found]:
            raise DataError(f"the data frame has no column {absent[0]!r}")
        chosen = frame.select(*(nw.col(found[name]) for name in columns)) if columns else frame
        source = frames.matched({"the data frame": chosen}, floats=True)["the data frame"]
    values = np.asarray(source)
    if values.dtype.kind not in "biuf" or not values.ndim:
        raise DataError(f"{where} must hold a row of numbers for each record")
    if encoding is None:
        return torch.tensor(values).to(
            torch.int64 if token_ids and values.dtype.kind in "iu" else torch.float32
        ), []
    if encoding.divide_by == 255 and values.dtype != np.uint8:
        raise DataError(f"this model takes pixels from 0 to 255 as uint8, not {values.dtype}")
    values, shape = arrays.as_inputs(values, token_ids, where), encoding.input_shape
    if [size for size in values.shape[1:] if size > 1] != [size for size in shape if size > 1]:
        raise DataError(f"this model takes records of shape {shape}, not {values.shape[1:]}")
    inputs = torch.tensor(values.reshape(-1, *shape))
    return inputs if token_ids else inputs / encoding.divide_by, files


def _from_path(path: Path, encoding: Encoding | None) -> tuple[np.ndarray, list[str]]:
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path, allow_pickle=False), []
        except (ValueError, EOFError) as error:
            raise DataError(f"{path} is damaged or holds pickled objects: {error}") from None
    if path.suffix.lower() == ".npz":
        found = arrays.read_archive(path)
        if not (
            names := [*found] if len(found) == 1 else [k for k in ("x_test", "x") if k in found]
        ):
            raise DataError(f"{path} must hold one array, or x, or x_test")
        return found[names[0]], []
    shape = encoding.input_shape if encoding and encoding.divide_by == 255 else ()
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise DataError(f"this model takes arrays, so {path} must be an .npy or .npz file")
    files = images.files_in(path) if path.is_dir() else [path]
    if len(files) * np.prod(shape) > images.MAX_VALUES:
        raise DataError(f"{len(files):,} images pass the limit of {images.MAX_VALUES:,} values")
    pixels = np.empty((len(files), *shape), np.uint8)
    mode = "L" if shape[0] == 1 else "RGB"
    for k, file in enumerate(files):
        image = ImageOps.fit(images.upright_rgb(file), (shape[2], shape[1]))
        pixels[k] = np.atleast_3d(np.asarray(image.convert(mode))).transpose(2, 0, 1)
    return pixels, [str(file.relative_to(path) if path.is_dir() else file.name) for file in files]
