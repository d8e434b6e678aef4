"""Tells stored values from objects that run the user's code when they are read as arrays."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from fedstas_dp.data.reach import home

IMMUTABLE = 1 << 8
"""The flag of a type whose methods cannot be replaced."""
_STORAGE = (
    *("collections", "enum", "fractions", "numbers", "numpy", "scipy", "sklearn.utils", "PIL"),
    *("torch", "torchvision.tv_tensors", "monai.data.meta_tensor", "jax", "jaxlib", "cupy"),
    *("tensorflow.python", "pandas", "geopandas", "polars", "pyarrow", "narwhals", "xarray"),
    *("h5py", "zarr", "datasets.arrow_dataset", "transformers"),
)
_READS = frozenset(
    f"__{name}__"
    for name in (
        *("getitem", "iter", "getattr", "getattribute", "float", "int", "index", "buffer"),
        *("array", "array_interface", "array_struct", "torch_function"),
    )
)
_WHOLE = Number, str, bytes, range, memoryview, np.generic, Tensor


def active_type(value: Any, deep: bool = True) -> type | None:
    """The type of this value, or if `deep` of one within it, that computes what it gives."""
    waiting, seen = [value], {}
    while waiting:
        kind: type = type(value := waiting.pop())
        if not _is_inert(kind) or _has_transform(value):
            return kind
        if deep and id(value) not in seen and (members := _members(value)):
            seen[id(value)] = value
            kinds = set(map(type, members))
            nested = {k for k in kinds if not (_is_inert(k) and issubclass(k, _WHOLE))}
            waiting += (member for member in members if type(member) in nested) if nested else ()
    return None


@lru_cache(maxsize=256)
def _is_inert(kind: type) -> bool:
    """Whether only compiled code, or a library that stores arrays, takes part in reading it."""

    def is_known(base: type) -> bool:
        stores = any(f"{home(base)}.".startswith(f"{name}.") for name in _STORAGE)
        return bool(base.__flags__ & IMMUTABLE) or stores or _READS.isdisjoint(vars(base))

    return Dataset not in kind.__mro__ and all(map(is_known, kind.__mro__))


def _has_transform(value: Any) -> bool:
    """Whether it is a Hugging Face data set, or a column of one, under `set_transform`."""
    if home(type(value)) != "datasets.arrow_dataset":
        return False
    if hasattr(value, "source"):
        return _has_transform(value.source)
    return bool(value.format["type"] == "custom")


def _members(value: Any) -> Sequence[Any]:
    """The Python objects that an inert value holds."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.hasobject else ()
    if isinstance(value, Mapping):
        return list(value.values())
    library = home(type(value)).partition(".")[0]
    if isinstance(value, _WHOLE) or library == "datasets" or not isinstance(value, Iterable):
        return ()
    if library == "xarray":  # It may hold a computation that has not run yet.
        return [getattr(value, "data", None)]
    holds_objects = str(getattr(value, "dtype", "")).lower() in ("object", "category")
    return list(value) if holds_objects or isinstance(value, Sequence) else ()
