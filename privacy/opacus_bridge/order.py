"""Finds rows that change places between a trainable layer and the loss.

Opacus clips row i of every layer together. Code can keep records apart and still give its layers
different orders, as by sorting for one layer and undoing that for the next. Such code reads values,
so the trace cannot follow it. The backward graph shows the moves, and shapes show their axis.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.model import graph_of
from privacy.opacus_bridge.operations import nodes_from
from privacy.opacus_bridge.tracing import untraced

_MOVE = re.compile(r"(Flip|Roll|Sort|Topk|Gather|Scatter\w*|Index(Select|Put|Copy|Add)?)Backward\d")


def check_order(loss: Tensor, records: int) -> None:
    """Refuse a move along the axis of the records, of anything that a trainable layer has made."""
    for node in graph_of(loss) if records > 1 else ():
        move = _MOVE.fullmatch(type(node).__name__)
        # Opacus's hooks leave a custom function's node at each layer, and none before a weight.
        if (
            move
            and _moves_records(node, records)
            and any(isinstance(each, BackwardCFunction) for each in nodes_from(node))
        ):
            raise UnaccountableLoop(
                f"the batch's rows are reordered ({move[1]}) after a trainable layer, so Opacus "
                "could clip one record's gradient together with another's. Sort the whole batch "
                "before the model and keep that order, or pad to a fixed length"
            )


def _moves_records(node: Any, records: int) -> bool:
    shape = list(getattr(node, "_saved_self_sym_sizes", node._input_metadata[0].shape))
    moves, places = list(_moves(node, len(shape))), torch.arange(records)
    for axis, index in moves:
        if shape[axis] != records or any(size % records == 0 for size in shape[:axis]):
            continue
        by_one_list = len(moves) == 1 and index is not None and index.ndim == 1
        if records in shape[axis + 1 :] and not by_one_list:  # As for a flip in time.
            continue
        if index is None or (index.shape[-1] == records and (index.cpu() != places).any()):
            return True
    return False


def _moves(node: Any, ndim: int) -> Iterator[tuple[int, Tensor | None]]:
    """Each axis that this operation works along, with any index, whose last axis runs along it."""
    if isinstance(indices := getattr(node, "_saved_indices", None), tuple):
        for axis, index in enumerate(indices):
            if index is not None and index.dtype.itemsize > 1:  # A mask keeps the order.
                yield axis, untraced(index).flatten()
    elif ndim:
        index = getattr(node, "_saved_index", indices)
        for dim in node._saved_dims if hasattr(node, "_saved_dims") else [node._saved_dim]:
            axis = (dim - 2**64 if dim >= 2**63 else dim) % ndim  # torch gives it with no sign.
            if index is None or index.ndim < 2:
                yield axis, index if index is None else untraced(index).flatten()
            else:
                yield axis, untraced(index).movedim(axis, -1)
