"""Keeps what has no noise out of a saved or copied model.

Opacus leaves per-record gradients and their sum on the parameters, and inputs on the layers. A
model may also keep a tensor of its last batch. `pickle` and `copy` would take all of these along,
and TorchScript reads a layer's attributes with neither.
"""

import copy
import gc
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from privacy.opacus_bridge.gradients import forget_passes
from privacy.opacus_bridge.model import WRAPPER
from privacy.opacus_bridge.tracing import is_private, with_tensors

_SAVED_APART = nn.Module, WRAPPER, type, FunctionType, ModuleType
_EARLIER = WeakIdKeyDictionary()
_TORCH_KEEPS = frozenset(vars(nn.Module()))
_OPACUS_KEEPS: dict[str, type] = {"activations": list, "_per_sample_gradient_norms": type(None)}


def note_assignment(layer: nn.Module, name: str, *, in_batch: bool) -> None:
    """What a layer stores during a batch may follow its size, so the earlier value is saved."""
    if not in_batch:
        _EARLIER.get(layer, {}).pop(name, None)
    elif name not in _TORCH_KEEPS and name not in _OPACUS_KEEPS:
        _EARLIER.setdefault(layer, {}).setdefault(name, vars(layer).get(name))


def _as_before(layer: Any) -> dict[str, Any]:
    state = vars(layer)
    return {name: old for name, old in _EARLIER.get(layer, {}).items() if name in state}


def clear(model: nn.Module) -> None:
    """Empty each tensor of a batch that a layer keeps. TorchScript needs it to stay a tensor."""

    def emptied(tensor: Tensor) -> Tensor:
        if not is_private(tensor):
            return tensor
        return torch.zeros((0,) * tensor.ndim, dtype=tensor.dtype, device=tensor.device)

    forget_passes(model)
    for layer in model.modules():
        (state := vars(layer)).update(_as_before(layer))
        for key in state.keys() - _TORCH_KEEPS:
            if _reaches_private(state[key]):
                state[key] = with_tensors(emptied, state[key], {})


def without_records(owner: Any, reduced: Any) -> Any:
    """The result of `owner.__reduce_ex__`, with None for each tensor that may hold records."""
    if isinstance(owner, nn.Parameter):
        state = {k: None if _holds_tensors(v) else v for k, v in vars(owner).items()}
        state.pop("_current_grad_sample", None)
        if "_forward_counter" in state:
            state["_forward_counter"] = 0
        if not state:
            return reduced
        return torch._utils._rebuild_parameter_with_state, (*reduced[1][:3], state)
    given = reduced[2] | {k: v for k, v in _as_before(owner).items() if k in reduced[2]}
    state = {key: _public(value) for key, value in given.items() if key != "max_batch_len"}
    for key, empty in _OPACUS_KEEPS.items():
        if _holds_tensors(vars(owner).get(key)):
            state[key] = empty()
    return (*reduced[:2], state, *reduced[3:])


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensors, value))
    return isinstance(value, Tensor)


def _reaches_private(value: Any) -> bool:
    queue, seen = [value], {id(value)}
    for each in queue:
        if issubclass(type(each), Tensor):
            if is_private(each):
                return True
        elif not issubclass(type(each), _SAVED_APART):
            parts = {id(part): part for part in gc.get_referents(each) if id(part) not in seen}
            seen.update(parts)
            queue += parts.values()
    return False


def _public(value: Any) -> Any:
    """The value itself, or a copy of it that lacks its private tensors."""
    if not _reaches_private(value):
        return value
    if not isinstance(value, dict | list | tuple):
        return None
    items = dict(value.items() if isinstance(value, dict) else enumerate(value))
    kept = {key: _public(item) for key, item in items.items()}
    if isinstance(value, dict):
        value = copy.copy(value)
        value.update(kept)
        return value
    return (list if isinstance(value, list) else tuple)(kept.values())
