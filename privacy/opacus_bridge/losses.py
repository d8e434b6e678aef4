"""Judges a traced loss, and the inputs that Opacus has stored on the way to it."""

import itertools

from opacus.layers.dp_rnn import RNNLinear
from opacus.utils.module_utils import has_trainable_params
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.operations import (
    Drawn,
    Mixed,
    Reduced,
    Rows,
    foreign_among,
)
from privacy.opacus_bridge.tracing import VOUCH, Trace, Traced

_CHECKS = itertools.count(1)


def check_sources(tensor: Tensor) -> None:
    """Refuse a tensor that is known to hold other records, whatever the caller has stated."""
    if isinstance(tensor, Traced) and (found := foreign_among(tensor._layout)):
        raise UnaccountableLoop(
            f"one record could change the gradients of the others: {found.cause}"
        )


def check_loss(loss: Traced, reduction: str | None, *, vouched: bool) -> None:
    """Refuse all but that reduction of one term for each record, or with None the terms alone."""
    layout, trace = loss._layout, loss._trace
    if trace.checked:
        raise UnaccountableLoop(
            "each backward pass needs a fresh batch. Do not repeat one, and add up its losses"
        )
    check_sources(loss)
    if trace.records > 1 or isinstance(layout, Mixed):
        if isinstance(layout, Reduced) and layout.reduction != reduction:
            raise UnaccountableLoop(
                f"the loss is a {layout.reduction} over the batch, where Opacus expects a "
                f"{reduction or 'loss for each record'}, so the batch's size would rescale every "
                "record. Give the loss and make_private's loss_reduction the same reduction"
            )
        if not vouched and layout != (Reduced(reduction) if reduction else Rows(0)):
            cause = layout.cause if isinstance(layout, Mixed) else "it has not been reduced"
            raise UnaccountableLoop(
                f"one record could change the gradients of the others: {cause}. Compute one loss "
                'for each record from its own row (reduction="none"), and then take their plain '
                f"{reduction or 'values'}. {VOUCH}"
            )
    if trace.overwritten and trace.records > 1 and not vouched:
        raise UnaccountableLoop(
            "a tensor of the batch was changed in place by values from other records, and the "
            "backward pass may still need it. Write `x = x - mean`, or do so after the step"
        )
    trace.constants.note_loss()
    trace.checked = next(_CHECKS)
    trace.constants.begun.add(trace)


def batch_axis(layer: nn.Module, *, batch_first: bool) -> int:
    """Where Opacus looks for the records in this layer's inputs."""
    return 0 if batch_first or isinstance(layer, RNNLinear) else 1


def check_one_batch(model: nn.Module, trace: Trace) -> None:
    """Opacus adds up row i of all the calls that await a backward pass, whatever their batch."""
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


def check_layers(model: nn.Module, loss: Traced, *, batch_first: bool, vouched: bool) -> None:
    """Opacus takes row i of each input that it has stored for a layer to be record i's.

    In `vouched` code, a sorted packed sequence may give a recurrent layer just the first rows.
    """
    records = loss._trace.records
    for name, layer in model.named_modules():
        if vouched and isinstance(layer, RNNLinear):
            continue
        axis = batch_axis(layer, batch_first=batch_first)
        for rows, *_ in getattr(layer, "activations", ()) if has_trainable_params(layer) else ():
            layout = Rows(axis) if vouched else getattr(rows, "_layout", Rows(axis))
            if rows.shape[axis : axis + 1] != (records,) or (
                records > 1 and not isinstance(layout, Mixed) and layout != Rows(axis)
            ):
                raise UnaccountableLoop(
                    f"the input of layer {name!r} does not have one row per record: keep tokens "
                    "out of the batch axis, expand shared inputs to it, multiply by a mask in "
                    "place of selecting rows, and check batch_first"
                )
