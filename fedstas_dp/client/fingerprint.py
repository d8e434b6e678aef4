"""Hashes that tell whether two processes train the same model under the same loss.

Trainable weights are left out, because a resumed run or a site is sent them.
"""

import contextlib
import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedstas_dp.backends import FlatModel
from fedstas_dp.backends.flat import bytes_of
from fedstas_dp.data.fields import call, parts_of
from fedstas_dp.data.generators import forked
from fedstas_dp.models import is_stock_loss


def layout_hash(module: nn.Module, model: FlatModel) -> str:
    """Version 1: the layers' types, the trainable shapes and the frozen values."""
    layout = [(slot.name, tuple(slot.shape)) for slot in model.slots]
    layers = [type(layer).__name__ for layer in module.modules()]
    digest = hashlib.sha256(repr((layout, layers)).encode())
    for value in model.state(torch.zeros(model.size)).values():
        digest.update(bytes_of(value))
    return digest.hexdigest()


def behaviour_hash(module: nn.Module, model: FlatModel, inputs: Tensor, targets: Tensor) -> str:
    """Version 2: also each layer's settings, and the torch calls made on one synthetic record.

    The calls show constants that are written into a `forward` or a loss function. Unlike source
    text or bytecode, they do not vary with comments or the version of Python. No computed value
    is hashed, since rounding varies between machines.
    """
    copy = model.training_copy()
    seen: list[Any] = [layout_hash(module, model), _settings(copy)]
    model.load(model.parameters(copy.eval()), torch.zeros(model.size))
    inputs, targets = (part[:1].to(model.device, copy=True) for part in (inputs, targets))
    with forked(), contextlib.suppress(Exception):
        targets = model.fitting_targets(model.forward_private(model.initial(), inputs), targets)
    calls = _Calls(seen, [*parts_of(inputs), targets, *copy.parameters(), *copy.buffers()])
    loss = model.loss_on(copy)
    stock = is_stock_loss(loss)
    if isinstance(loss, nn.Module):
        seen += [_settings(loss), calls.describe(list(loss.buffers()))]
    elif stock:
        seen.append(loss.__name__)
    # Code that raises at zero weights is known by the calls that it made until then.
    with forked(seed=0), torch.no_grad(), contextlib.suppress(Exception), calls:
        outputs = call(copy, inputs)
        if not stock:
            loss(outputs, targets)
    return hashlib.sha256(repr(seen).encode()).hexdigest()


def _settings(module: nn.Module) -> list[Any]:
    return [
        (type(layer).__name__, key, value)
        for layer in module.modules()
        for key, value in sorted(vars(layer).items())
        if isinstance(value, int | float) and not key.startswith("_")
    ]


class _Calls(TorchFunctionMode):
    """Lists each call that gives a tensor, with its settings and constant tensors."""

    def __init__(self, seen: list[Any], given: list[Tensor]) -> None:
        self._seen = seen
        self._numbered = {id(value): (number, value) for number, value in enumerate(given)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = self.describe([args, sorted((kwargs or {}).items())])
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else [result]:
            if isinstance(value, Tensor):
                self._numbered.setdefault(id(value), (len(self._numbered), value))
                self._seen.append((func.__name__, arguments))
        return result

    def describe(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.describe(part) for part in value]
        if isinstance(value, Tensor):
            known = self._numbered.get(id(value))
            return f"tensor {known[0]}" if known else hashlib.sha256(bytes_of(value)).hexdigest()
        return value if isinstance(value, int | float | str | slice) else None
