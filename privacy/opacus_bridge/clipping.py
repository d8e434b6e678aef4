"""What Opacus clipped in one step, in each of its modes, and to what length."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping, DPPerLayerOptimizer
from opacus.optimizers.optimizer import _mark_as_processed
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.gradients import UNEVEN
from privacy.opacus_bridge.losses import check_sources
from privacy.opacus_bridge.model import parameter_uses
from privacy.opacus_bridge.tracing import Trace, raw, stamp, untraced

_GHOST_PASSES = WeakIdKeyDictionary()  # For each gradient tensor, the pass that made it.
_STAMPS = WeakIdKeyDictionary()  # For each `grad_sample` and `summed_grad`, as it was made.


class Clipped(NamedTuple):
    """The number of clipped gradients in each backward pass, and the longest that one can be."""

    rows: list[int]
    clip: float


class _GhostPass(NamedTuple):
    rows: int
    clip: float
    stamp: object


def clipped_by(optimizer: DPOptimizer) -> Clipped:
    """What the coming step will add to its sum."""
    if isinstance(optimizer, DPOptimizerFastGradientClipping):
        return _ghost_clipped(optimizer)
    _ = optimizer.accumulated_iterations  # Opacus's own error, for a parameter with no gradient.
    samples = [p.grad_sample for p in optimizer.params]
    passes = [each if isinstance(each, list) else [each] for each in samples]
    rows = {tuple(map(len, each)) for each in passes}
    if len(rows) > 1:
        raise UnaccountableLoop(UNEVEN)
    for gradients in zip(*passes, strict=True):
        _zero_if_not_finite(gradients)
    if isinstance(optimizer, DPPerLayerOptimizer):
        return Clipped(list(rows.pop()), math.hypot(*optimizer.max_grad_norms))
    return Clipped(list(rows.pop()), float(optimizer.max_grad_norm))


def drop_padding(optimizer: DPOptimizer, drawn: list[int]) -> None:
    """Keep so many rows of each backward pass, in full precision. A ghost pass does so itself."""
    if not isinstance(optimizer, DPOptimizerFastGradientClipping):
        for p in optimizer.params:
            passes = tree_leaves(p.grad_sample)
            for place, kept in enumerate(drawn):
                rows = passes[place] = passes[place].to(p.dtype)
                if kept < len(rows):  # Its rows may share their memory.
                    passes[place] = torch.cat([rows[:kept], torch.zeros_like(rows[kept:])])
            p.grad_sample = passes if isinstance(p.grad_sample, list) else passes[0]


def check_sum(optimizer: DPOptimizer, bound: float) -> None:
    """Refuse a sum that is longer than its records' clipped gradients can make it."""
    sums = [p.summed_grad for p in optimizer.params]
    length = math.hypot(*(float(torch.linalg.vector_norm(s.detach().float())) for s in sums))
    if not length <= bound * (1 + 1e-3 + 8 * max(torch.finfo(s.dtype).eps for s in sums)):
        raise UnaccountableLoop(
            "the summed gradient is not finite, or is longer than clipping allows: some of it "
            "did not pass through Opacus's clipping"
        )


def check_ghost_loss(loss: DPTensorFastGradientClipping) -> None:
    """Refuse a loss whose gradient would be more than the one that ghost clipping measures."""
    if loss.loss_per_sample.ndim != 1:
        raise UnaccountableLoop(
            "ghost clipping needs one loss per record, not losses of shape "
            f"{tuple(loss.loss_per_sample.shape)}: squeeze the outputs and targets"
        )
    uses, hooks = parameter_uses(loss.loss_per_sample), loss.module
    for layer in hooks._module.modules():
        inputs = getattr(layer, "activations", ()) if type(layer) is torch.nn.Linear else ()
        if inputs and inputs[-1][0].shape[0 if hooks.batch_first else 1] != len(
            loss.loss_per_sample
        ):
            raise UnaccountableLoop(UNEVEN)
        # A stock layer uses each parameter once in each call, and Opacus counts its calls.
        if type(layer) in hooks.GRAD_SAMPLERS and any(
            uses.get(p, 0) > getattr(p, "_forward_counter", 0)
            for p in layer.parameters(recurse=False)
        ):
            raise UnaccountableLoop(
                "the loss uses a parameter outside its layer, where ghost clipping does not "
                "measure it. For a penalty on the weights, use weight_decay"
            )


def note_ghost_pass(loss: DPTensorFastGradientClipping) -> None:
    """Mark the gradients that this loss's backward pass has just left."""
    rows, clip = len(loss.loss_per_sample), loss.module.max_grad_norm
    for p in loss.optimizer.params:
        _GHOST_PASSES[p.grad] = _GhostPass(rows, clip, stamp(p.grad))


def note_samples(optimizer: DPOptimizer, trace: Trace) -> None:
    """Trace the per-record gradients and their sum, which have no noise, and mark those it made."""

    def marked(old: torch.Tensor) -> torch.Tensor:
        if (new := raw(old, trace)) is not old:
            _STAMPS[new] = stamp(new)
        return new

    _replace_raw(optimizer, marked)


def untrace_samples(optimizer: DPOptimizer) -> None:
    """Hand them back to Opacus for its step."""
    for rows in _samples(optimizer):
        check_sources(rows)
    _replace_raw(optimizer, untraced)


def _replace_raw(optimizer: DPOptimizer, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def changed(old: torch.Tensor) -> torch.Tensor:
        new = change(old)
        if hasattr(old, "_processed"):
            _mark_as_processed(new)
        return new

    for p in optimizer.params:
        for name in vars(p).keys() & {"grad_sample", "summed_grad"}:
            vars(p)[name] = tree_map_only(torch.Tensor, changed, vars(p)[name])


def passes_held(optimizer: DPOptimizer) -> int:
    """How many backward passes have left per-record gradients that no step has used."""
    unused = sum(not hasattr(rows, "_processed") for rows in _samples(optimizer))
    return unused // max(len(optimizer.params), 1)


def is_unchanged(optimizer: DPOptimizer, name: str) -> bool:
    """Whether this attribute of the parameters is as it was marked. An edit may mix records."""
    return all(_STAMPS.get(each) == stamp(each) for each in _samples(optimizer, name))


def _samples(optimizer: DPOptimizer, name: str = "grad_sample") -> list[torch.Tensor]:
    found = tree_leaves([getattr(p, name, None) for p in optimizer.params])
    return [rows for rows in found if rows is not None]


def _ghost_clipped(optimizer: DPOptimizer) -> Clipped:
    """In ghost mode the loss clips, and the optimizer adds up whatever is in `grad`."""
    for p in optimizer.params:
        noted: Any = None if p.grad is None else _GHOST_PASSES.pop(p.grad, None)
        if noted is None or noted.stamp != stamp(p.grad):
            raise UnaccountableLoop(
                "these gradients were not clipped, or have changed since. In ghost mode, call "
                "backward on the criterion that make_private returns, and then step"
            )
        p.grad = untraced(p.grad)
    return Clipped([noted.rows], float(noted.clip))


def _zero_if_not_finite(gradients: tuple[torch.Tensor, ...]) -> None:
    """Opacus would let one record's NaN fill the whole sum."""
    # A row's sum is not finite if any of its values is not.
    finite = [g[..., None].sum(tuple(range(1, g.ndim + 1))).isfinite() for g in gradients]
    bad = ~torch.stack([rows.to(finite[0].device) for rows in finite]).all(0)
    if bad.any():
        for gradient in gradients:  # Not in place, since its rows may share their memory.
            rows = bad.to(gradient.device).view(-1, *[1] * (gradient.ndim - 1))
            gradient.data = gradient.masked_fill(rows, 0)
