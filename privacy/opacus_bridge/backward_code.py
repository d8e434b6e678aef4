"""Follows the loop's own code in a backward pass: gradient hooks and custom autograd functions.

Such code must leave each record's gradient in its row. It must also be linear in the gradient,
which under a mean loss is already divided by the size of the batch. Neither matters in a batch of
one record.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.model import graph_of, same
from privacy.opacus_bridge.operations import Layout, Mixed, Reduced, Rows, foreign_among
from privacy.opacus_bridge.tracing import ONE_BY_ONE, READ, Trace, Traced, traced, untraced

_REFUSAL = (
    "a gradient hook or custom backward may only scale or mask each record's own gradient, as in "
    f"gradient reversal, and a layer's backward hook may only read. {ONE_BY_ONE}"
)
_CHECKED: list[Trace] = []  # The batch whose backward pass is running.


@contextmanager
def checked(losses: list[Tensor], trace: Trace) -> Iterator[None]:
    """A context for the backward pass of this batch's losses."""
    with ExitStack() as stack:
        stack.callback(_CHECKED.clear)
        stack.callback(setattr, trace, "in_backward_code", False)
        _CHECKED.append(trace)
        for node in {node for loss in losses for node in graph_of(loss)}:
            if getattr(node, "_forward_cls", None) is CheckpointFunction:
                raise UnaccountableLoop(
                    "a reentrant checkpoint runs its block again where the bridge cannot follow. "
                    "Pass use_reentrant=False"
                )
            if node is not None:
                _watch_hooks(node, stack)
            if isinstance(node, BackwardCFunction) and not _is_stock(node._forward_cls):  # type: ignore[attr-defined]
                stack.enter_context(node.register_prehook(partial(_before_function, trace)))
                stack.enter_context(node.register_hook(partial(_after_function, trace, node)))
        yield


def _watch_hooks(node: Any, stack: ExitStack) -> None:
    """Let a node's own hooks only read. torch shows them through the handle of one more."""
    for register in node.register_prehook, node.register_hook:
        with register(print) as handle:
            hooks = handle.hooks_dict_ref()
        if hooks:
            stack.callback(hooks.update, dict(hooks))
            hooks.update({key: reading_only(hook) for key, hook in hooks.items()})


def register_hook(tensor: Traced, hook: Callable[[Tensor], Any]) -> Any:
    """`Tensor.register_hook`, for a tensor that was computed from a batch."""
    trace, layout = tensor._trace, tensor._layout

    def followed(gradient: Tensor) -> Any:
        if trace not in _CHECKED:
            return hook(gradient)
        given = _enter(trace, gradient, layout)
        result = hook(given)
        trace.in_backward_code = False
        _check_result(trace, result := given if result is None else result, layout)
        return untraced(result)

    return Tensor.register_hook(tensor, followed)


def reading_only(hook: Callable[..., Any]) -> Callable[..., Any]:
    """A layer's or node's hook, refused if it changes the gradients of several records."""

    def followed(*args: Any) -> Any:
        if not _CHECKED:
            return hook(*args)
        trace = _CHECKED[0]
        given = tree_map_only(Tensor, lambda each: _enter(trace, each, READ), args)
        result = hook(*given)
        trace.in_backward_code = False
        trace.note_read()
        pairs = zip(tree_leaves(args), tree_leaves(given), strict=True)
        edited = not all(old is new or same(old, untraced(new)) for old, new in pairs)
        if edited or (result is not None and not trace.alone):
            raise UnaccountableLoop(_REFUSAL)
        for gradient in filter(torch.is_tensor, tree_leaves(result)):
            _check_result(trace, gradient, READ)
        return tree_map_only(Tensor, untraced, result)

    return hook if _is_stock(getattr(hook, "func", hook)) else followed


def _check_result(trace: Trace, gradient: Tensor, wanted: Layout) -> None:
    layout = getattr(gradient, "_layout", None)
    apart = layout == wanted and not isinstance(layout, Mixed)
    if foreign_among(layout) if trace.alone else not (apart and vars(gradient)["_is_gradient"]):
        raise UnaccountableLoop(_REFUSAL)


def _is_stock(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(("torch.", "opacus."))


def _enter(trace: Trace, gradient: Tensor, layout: Layout) -> Any:
    trace.in_backward_code, trace.escape = True, None
    return traced(gradient.clone(), trace, layout, is_gradient=True)


def _layout_by_shape(trace: Trace, tensor: Tensor) -> Layout:
    """A function's node does not say where its records are, so they must be on the first axis."""
    if trace.alone:
        return Rows(0)
    if not tensor.ndim:
        return Reduced("gradient")
    run, rest = divmod(len(tensor), trace.records)
    return Mixed(_REFUSAL) if rest or not run else Rows(0, run)


def _before_function(trace: Trace, gradients: Any) -> Any:
    return tuple(
        g if g is None else _enter(trace, g, _layout_by_shape(trace, g)) for g in gradients
    )


def _after_function(trace: Trace, node: Any, gradients: Any, _: Any) -> Any:
    trace.in_backward_code = False
    for gradient, (following, _) in zip(gradients, node.next_functions, strict=True):
        to_weights = following is None or hasattr(following, "variable")  # Opacus drops these.
        if gradient is not None and not to_weights:
            _check_result(trace, gradient, _layout_by_shape(trace, gradient))
    return tuple(g if g is None else untraced(g) for g in gradients)
