"""Judges a traced loss, and the inputs that Opacus has stored on the way to it."""

import itertools
from typing import Any

from opacus.layers.dp_rnn import RNNLinear
from opacus.utils.module_utils import has_trainable_params
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.model import graph_of
from privacy.opacus_bridge.operations import (
    Drawn,
    Mixed,
    Reduced,
    Rows,
    foreign_among,
)
from privacy.opacus_bridge.tracing import ONE_BY_ONE, Trace, Traced, traced

_MISPLACED = Mixed("a trainable layer does not have one row per record on the batch axis")
_CHECKS = itertools.count(1)


def check_sources(tensor: Tensor) -> None:
    """Refuse a tensor that is known to hold other records, even in a batch of one."""
    if isinstance(tensor, Traced) and (found := foreign_among(tensor._layout)):
        raise UnaccountableLoop(
            f"one record could change the gradients of the others: {found.cause}"
        )


def check_loss(loss: Traced, reduction: str | None) -> None:
    """Refuse all but that reduction of one term for each record, or with None the terms alone."""
    trace = loss._trace
    if trace.checked:
        raise UnaccountableLoop(
            "each backward pass needs a fresh batch. Do not repeat one, and add up its losses"
        )
    check_sources(loss)
    if not trace.alone:
        _check_terms(loss, reduction)
    trace.totals.clear()
    trace.constants.note_loss()
    trace.checked = next(_CHECKS)
    trace.constants.begun.add(trace)


def _check_terms(loss: Traced, reduction: str | None) -> None:
    layout, trace = loss._layout, loss._trace
    if isinstance(layout, Reduced) and layout.reduction != reduction:
        raise UnaccountableLoop(
            f"the loss is a {layout.reduction} over the batch, where Opacus expects a "
            f"{reduction or 'loss for each record'}, so the batch's size would rescale every "
            "record. Give the loss and make_private's loss_reduction the same reduction"
        )
    if layout != (Reduced(reduction) if reduction else Rows(0)):
        rows = "it has not been reduced" if reduction else "it does not have one row per record"
        cause = layout.cause if isinstance(layout, Mixed) else rows
        raise UnaccountableLoop(
            f"one record could change the gradients of the others: {cause}. Compute one loss "
            'for each record from its own row (reduction="none"), and then take their plain '
            f"{reduction or 'values'}. {ONE_BY_ONE}"
        )
    if trace.overwritten:
        raise UnaccountableLoop(
            "a tensor of the batch was changed in place by values from other records, and the "
            "backward pass may still need it. Write `x = x - mean`, or do so after the step"
        )
    if trace.branched and {each.grad_fn for each in trace.totals} - {None, *graph_of(loss)}:
        raise UnaccountableLoop(
            "the loop has branched on the batch's values, and left out one of its losses, as "
            "max(a, b) does. One record could then choose the loss of all the others. Choose for "
            "each record, by torch.maximum or torch.where. Compute metrics from detached outputs"
        )


def batch_axis(layer: nn.Module, *, batch_first: bool) -> int:
    """Where Opacus looks for the records in this layer's inputs."""
    return 0 if batch_first or isinstance(layer, RNNLinear) else 1


def check_rows(outputs: Any, source: Any, axis: int) -> None:
    """Mark a trainable layer's outputs as mixed, unless `source` has the records on this axis."""
    layout = source._layout if isinstance(source, Traced) and not source._trace.alone else None
    if isinstance(layout, Rows) and layout != Rows(axis):
        traced(outputs, source._trace, _MISPLACED)


def check_one_batch(model: nn.Module, trace: Trace) -> None:
    """Opacus adds up row i of all the calls that await a backward pass, whatever their batch."""
    if any(hasattr(p, "_current_grad_sample") for p in model.parameters()):
        raise UnaccountableLoop(
            "another backward pass has run since this batch's forward pass, and Opacus would clip "
            "its rows together with these. Take other gradients after the step, or on a copy"
        )
    stored = [
        getattr(each, "activations", ()) for each in model.modules() if has_trainable_params(each)
    ]
    for rows in tree_leaves(stored):
        other = isinstance(rows, Traced) and rows._trace is not trace
        if other and not isinstance(rows._layout, Drawn):
            raise UnaccountableLoop(
                "the model has also run on another batch, whose records Opacus would clip "
                "together with these. Finish each backward pass before the next forward pass, "
                "and run any other under torch.no_grad()"
            )


def check_layers(model: nn.Module, loss: Traced, *, batch_first: bool) -> None:
    """Opacus takes row i of each input that it has stored for a layer to be record i's."""
    records = loss._trace.records
    for name, layer in model.named_modules():
        axis = batch_axis(layer, batch_first=batch_first)
        for rows, *_ in getattr(layer, "activations", ()) if has_trainable_params(layer) else ():
            layout = getattr(rows, "_layout", Rows(axis))
            if rows.shape[axis : axis + 1] != (records,) or (
                records > 1 and not isinstance(layout, Mixed) and layout != Rows(axis)
            ):
                raise UnaccountableLoop(
                    f"the input of layer {name!r} does not have one row per record: keep tokens "
                    "out of the batch axis, expand shared inputs to it, multiply by a mask in "
                    "place of selecting rows, and check batch_first"
                )
