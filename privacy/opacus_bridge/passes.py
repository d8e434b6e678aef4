"""Checks each backward pass that starts from a private batch, and traces what it leaves."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch.utils._pytree import tree_leaves

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import (
    backward_code,
    clipping,
    gradients,
    model,
    tracing,
)
from privacy.opacus_bridge.constants import LOOPS
from privacy.opacus_bridge.following import FOLLOWED, dropped_on_error, followed_in
from privacy.opacus_bridge.meter import Meter

_IN_GHOST_PASS: set[Meter] = set()  # These meters' losses were checked before their reduction.


def backward(losses: Any, original: "partial[None]") -> None:
    """Check a private batch's loss before its gradient reaches a model that has a budget."""
    losses = tree_leaves(losses)
    weights = tree_leaves(original.keywords.get("grad_tensors", (*original.args, None)[1]))
    traced = [each for each in (*losses, *weights) if isinstance(each, tracing.Traced)]
    reached = {p for loss in losses if traced for p in model.parameter_uses(loss)}
    meters = {FOLLOWED[p].meter if p in FOLLOWED else None for p in reached}
    if (meter := next(filter(None, meters), None)) is None:
        original()
        if traced:  # Whatever learns from these gradients is then private.
            leaves = [leaf for loss in losses for leaf in model.plain_leaves(loss)]
            tracing.trace_gradients((*reached, *leaves), traced[0]._trace)
        return _note_other_pass()
    optimizer = meter.optimizer()
    if optimizer is None or not model.is_wrapped(meter.model()):
        raise UnaccountableLoop("this batch is private, and Opacus has let go of the model")
    with dropped_on_error(optimizer):
        leaves = [leaf for loss in losses for leaf in model.plain_leaves(loss)]
        if len(meters) > 1 or any(map(tracing.is_private, leaves)):
            raise UnaccountableLoop(
                "a parameter outside the private model would get a raw gradient. Freeze it, or "
                "put it in the model before make_private"
            )
        terms = [_weighted(*pair) for pair in zip_longest(losses, weights)]
        whole = sum(terms[1:], terms[0])
        if meter not in _IN_GHOST_PASS:
            meter.check_loss(whole, meter.reduction)
    for parameter in (p for p in (*reached, *leaves) if isinstance(p.grad, tracing.Traced)):
        parameter.grad = None
    trace = traced[0]._trace
    own_code = backward_code.checked(losses, trace)
    hooks, own_pass = meter.wrapper(), gradients.replaced(trace, in_own_pass=True)
    with dropped_on_error(optimizer), own_code, own_pass, gradients.mended_samplers(hooks):
        if trace.narrow and meter.reduction == "mean":
            gradients.as_a_sum(hooks, whole, trace.records, original)
        else:
            original()
    for parameter in reached.difference(optimizer.params):  # These would never get noise.
        parameter.grad = None
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in reached):
        trace.note_read()
    clipping.note_samples(optimizer, trace)
    tracing.trace_gradients((*reached, *leaves), trace)
    return None


def grad(outputs: Any, original: Callable[[], Any]) -> Any:
    found = original()
    if torch._C._current_graph_task_id() == -1:  # Opacus takes gradients within a backward pass.
        for each in tree_leaves(outputs):
            if isinstance(each, tracing.Traced):
                return tracing.raw(found, each._trace)
    return found


def _note_other_pass() -> None:
    """A backward pass that no step pays for may have had the records by a way with no trace."""
    for constants in list(LOOPS):
        constants.read = True


def scale(scaler: torch.amp.GradScaler, original: "partial[Any]") -> Any:
    for each in tree_leaves((original.args[1:], original.keywords)) if scaler.is_enabled() else ():
        loss = getattr(each, "loss_per_sample", each)
        if isinstance(loss, tracing.Traced) and any(
            p in FOLLOWED for p in model.parameter_uses(loss)
        ):
            raise UnaccountableLoop(
                "a GradScaler skips steps and sets its scale by the raw gradients, with no noise. "
                "Pass enabled=False, and use torch.autocast with bfloat16, which needs no scaler"
            )
    return original()


def _weighted(loss: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """The loss whose gradient `loss.backward(weight)` computes."""
    if weight is None or (not weight.ndim and tracing.untraced(weight) == 1):
        return loss
    return (loss * weight).sum()


def ghost_backward(loss: DPTensorFastGradientClipping, original: Callable[[], None]) -> None:
    if not (followed := followed_in(loss.optimizer)):
        return original()
    meter = followed[0][1].meter
    with dropped_on_error(loss.optimizer):
        clipping.check_ghost_loss(loss)
        meter.check_loss(loss.loss_per_sample, None)
        trace = getattr(loss.loss_per_sample, "_trace", meter.sampler.current)
        _IN_GHOST_PASS.add(meter)
        try:
            gradients.ghost_backward(loss, trace.drawn if trace else 0)
        finally:
            _IN_GHOST_PASS.discard(meter)
        for parameter in set(loss.module.trainable_parameters).difference(loss.optimizer.params):
            parameter.grad = None
        if isinstance(loss.loss_per_sample, tracing.Traced):
            tracing.trace_gradients(loss.optimizer.params, loss.loss_per_sample._trace)
            norms = loss.module.per_sample_gradient_norms
            loss.module.per_sample_gradient_norms = tracing.raw(norms, loss.loss_per_sample._trace)
        return clipping.note_ghost_pass(loss)
