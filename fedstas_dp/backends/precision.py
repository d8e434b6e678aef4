"""Settings of torch that hold while a back end works."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_AUTOGRAD: Any = torch._C._autograd
_BACKENDS: Any = torch.backends
_PRODUCTS = [_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn]
_PRODUCTS += [_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn]


class _Override:
    """While any thread is in, sets an attribute to `values[0]` unless it is among `values`."""

    def __init__(self, owners: list[Any], name: str, values: tuple[Any, ...]) -> None:
        self._owners, self._name, self._values = owners, name, values
        self._lock, self._inside = threading.Lock(), 0
        self._chosen: dict[Any, Any] = {}

    def __enter__(self) -> None:
        with self._lock:
            for owner in self._owners if not self._inside else ():
                if (chosen := getattr(owner, self._name)) not in self._values:
                    self._chosen[owner] = chosen
                    setattr(owner, self._name, self._values[0])
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            while self._chosen and not self._inside:
                owner, chosen = self._chosen.popitem()
                setattr(owner, self._name, chosen)


_EXACT_PRODUCTS = _Override(_PRODUCTS, "fp32_precision", ("ieee", "none"))
"""Turns off TF32 and bfloat16 products, since the bounds in clipping assume float32."""
AS_IF_COMPILING = _Override([torch.compiler], "_is_compiling_flag", (True,))
"""Libraries such as transformers then skip shortcuts that branch on data, which vmap refuses."""


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Set aside the caller's autocast, reduced precision and hooks on saved tensors."""
    with _EXACT_PRODUCTS, ExitStack() as stack:
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        while hooks := _AUTOGRAD._top_saved_tensors_default_hooks(True):
            _AUTOGRAD._pop_saved_tensors_default_hooks()
            stack.callback(_AUTOGRAD._push_saved_tensors_default_hooks, *hooks)
        yield
