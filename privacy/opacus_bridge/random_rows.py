"""Traces the random tensors that a loop draws with one row for each record, as by `torch.randn`.

Other untraced tensors may not differ from row to row. These may, since their rows are independent,
alike in distribution and secret. The same mode traces what a loop computes from the data set's own
tensors, which would otherwise pass for constants.
"""

import atexit
import sys
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils._expanded_weights import ExpandedWeight
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from privacy.opacus_bridge import generators
from privacy.opacus_bridge.constants import FROM_DATA
from privacy.opacus_bridge.dispatch import MET
from privacy.opacus_bridge.losses import check_rows
from privacy.opacus_bridge.operations import READING_ATTRIBUTES, Drawn, Mixed, Rows
from privacy.opacus_bridge.tracing import Trace, Traced, joined, traced

# The first kind reads at most the shape of a tensor that it is given.
_FILLS = {torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like}
_FILLS |= {Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.exponential_, Tensor.random_}
_READS = {torch.normal, torch.bernoulli, torch.multinomial, Tensor.bernoulli, Tensor.multinomial}
_READS |= {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}
# These give a plain tensor the size of a traced one, with no call that shows it.
_SIZED = {Tensor.expand_as, Tensor.view_as, Tensor.reshape_as, Tensor.resize_as_}
_SIZED |= {torch.broadcast_tensors}
_PLAIN = Tensor, torch.nn.Parameter


class RandomRows(TorchFunctionMode):
    """In force from a batch's delivery until its step, or until the loop leaves its pass."""

    def __init__(self, trace: Trace) -> None:
        self.trace: Trace | None = trace
        close()
        _push_mode(self)

    def is_open(self) -> bool:
        return self in _get_current_function_mode_stack()

    def end(self) -> None:
        self.trace = None
        if self.is_open():
            close()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, trace = kwargs or {}, self.trace
        if func is torch.numel and isinstance(sized := (*args, *kwargs.values())[0], Traced):
            sized._note_count()
        if trace and _takes_data(trace, (*args, *kwargs.values())) and not _in_a_loader():
            name = getattr(func, "__name__", "")
            if name in READING_ATTRIBUTES or name in ("__array__", *vars(Traced)):
                if name != "__len__":
                    trace.note_read(FROM_DATA)
                return func(*args, **kwargs)
            args, kwargs = tree_map_only(
                trace.constants.is_data, lambda t: traced(t, trace, FROM_DATA), (args, kwargs)
            )
        if trace is None:
            return func(*args, **kwargs)
        if not (func in _FILLS or func in _READS):
            if func in _SIZED and any(isinstance(each, Traced) for each in args):
                trace.counted = True
            out = func(*args, **kwargs)
            for each in (*args[1:], *kwargs.values()):  # In "ew" mode, layers have no hooks.
                if isinstance(each, ExpandedWeight) and args:
                    check_rows(out, args[0], 0 if each.batch_first else 1)
            return _noting_operands(out, args, kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if any(isinstance(each, Traced) for each in tensors):
            return func(*args, **kwargs)
        generators.keep_secret()
        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        if tensors and func in _READS:
            args, kwargs = tree_map_only(Tensor, lambda t: _joined(t, trace), (args, kwargs))
            return func(*args, **kwargs)
        out = func(*args, **kwargs)
        if trace.records not in out.shape or out.requires_grad or len(tensors) > 1:
            return out
        layout = _drawn(out, trace)
        for number in (each for each in (*args, *kwargs.values()) if isinstance(each, float)):
            verdict = trace.constants.admit(func.__name__, layout, number, counted=trace.counted)
            if isinstance(verdict, Mixed):
                return out
        return traced(out, trace, layout)


def close() -> None:
    """End the mode, and leave any that the loop has entered since."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for mode in reversed(modes):
        if not isinstance(mode, RandomRows):
            _push_mode(mode)


def is_open() -> bool:
    return any(isinstance(mode, RandomRows) for mode in _get_current_function_mode_stack())


def _noting_operands(out: Any, args: Any, kwargs: Any) -> Any:
    """What meets a weight before the weight meets the batch, as in `x @ (w * c)`, counts too."""
    if type(out) is Tensor and out.grad_fn is not None:
        node: Any = out.grad_fn
        node.metadata.setdefault(MET, []).extend(
            each
            for each in tree_leaves((args, kwargs))
            if isinstance(each, float) or (type(each) in _PLAIN and not each.requires_grad)
        )
    return out


def _takes_data(trace: Trace, values: Any) -> bool:
    for each in values:
        if type(each) is Tensor and trace.constants.is_data(each):
            return True
        if type(each) in (list, tuple) and _takes_data(trace, each):
            return True
    return False


def _in_a_loader() -> bool:
    """Another loader may be fetching other rows of the same tensors, as for validation."""
    frames = traceback.walk_stack(sys._getframe())
    return any(f.f_globals.get("__name__") == "torch.utils.data._utils.fetch" for f, _ in frames)


def _drawn(tensor: Tensor, trace: Trace) -> Drawn:
    return Drawn(tuple(Rows(i) for i, size in enumerate(tensor.shape) if size == trace.records))


def _joined(tensor: Tensor, trace: Trace) -> Tensor:
    return joined(tensor, trace, _drawn(tensor, trace)) if trace.records in tensor.shape else tensor


atexit.register(close)
