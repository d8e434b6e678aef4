"""Runs each torch operation on a traced tensor, and works out the layout of its result."""

import re
import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import generators
from privacy.opacus_bridge.constants import BY_POSITION, FROM_DATA, common_row, weights_in
from privacy.opacus_bridge.operations import (
    BATCH_STATISTICS,
    Call,
    Drawn,
    Layout,
    Mixed,
    Reduced,
    Rows,
    foreign_among,
    hides_values,
    is_alias,
    is_linear,
    layout_after,
    nodes_from,
    readings,
    row_axes,
    takes_batch_statistics,
)
from privacy.opacus_bridge.tracing import (
    ANOTHER,
    ONE_BY_ONE,
    READ,
    Trace,
    Traced,
    caller,
    count_write,
    is_narrow,
    is_private,
    note_write,
    refuse_writes,
    traced,
    written_layout,
)

RERUNS: list[nn.Module] = []  # The layer whose per-record gradients are being computed just now.
MET = "privacy"  # Under this key, a node lists the untraced values that it has joined to weights.
NARROW_MEAN = (
    "a mean in half precision rounds every record's gradient by the size of the batch. Compute "
    "the loss from `outputs.float()`"
)
_PENALTY = "Opacus drops the gradient of a penalty that is added to the loss. Use weight_decay"
_OPENING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _Signature(NamedTuple):
    name: str
    defaults: dict[str, Any]
    writes: list[str]
    operands: list[str]  # The arguments that hold values, and not sizes, axes or options.
    tags: frozenset[torch.Tag]


@cache
def _signature(func: Any) -> _Signature:
    arguments = func._schema.arguments
    return _Signature(
        func.overloadpacket.__name__.removesuffix("_"),
        {a.name: a.default_value for a in arguments},
        [a.name for a in arguments if a.alias_info and a.alias_info.is_write],
        [a.name for a in arguments if re.search("Tensor|number|float", str(a.type))],
        frozenset(func.tags),
    )


def _read_by(name: str) -> Mixed:
    if torch.is_inference_mode_enabled():  # There, torch does not break layers into their parts.
        return Mixed(
            f"`{name}` cannot be followed under torch.inference_mode(). Use torch.no_grad() instead"
        )
    return READ if name == "_local_scalar_dense" else Mixed(f"at `{name}`, {READ.cause}")


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if RERUNS:
        raise UnaccountableLoop(
            f"{type(RERUNS[-1]).__name__} has parameters and uses a tensor of the batch that is "
            "not its input, so Opacus would give each record all of its rows. Join that tensor to "
            "the input, or use it outside the layer"
        )
    name, defaults, writes, operands, tags = _signature(func)
    named = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    if name == "as_strided" and is_alias(named):
        name = "alias"
    values = [
        (key, each)
        for key in operands
        for each in (named[key] if isinstance(named[key], list | tuple) else (named[key],))
        if each is not None
    ]
    inputs = [(key, each) for key, each in values if isinstance(each, Traced)]
    private = [each for _, each in inputs if not isinstance(each._layout, Drawn)]
    trace = (private or [inputs[0][1]])[0]._trace
    if torch._C._current_graph_task_id() != -1 and not trace.in_backward_code:
        if trace.in_own_pass and not trace.alone:
            _check_saved(private)
        trace.escape = trace.escape or READ  # The results of a backward pass are not traced.
        if private and not trace.in_own_pass:
            trace.note_read()
        return func(*args, **kwargs)
    if named.get("training") and "running_mean" in named:  # Its schema does not say so.
        writes = ["running_mean", "running_var"]
    written = [each for key, each in values if key in writes]
    if outside := [each for each in written if not isinstance(each, Traced)]:
        if not private:
            return func(*args, **kwargs)
        refuse_writes(outside)
    seen: list[tuple[str, Tensor, Any]] = [(key, each, each._layout) for key, each in inputs]
    if torch.Tag.inplace_view in tags and name != "set":  # Its input changes only in shape.
        seen, written = [(key, each.detach(), layout) for key, each, layout in seen], []
    if torch.Tag.nondeterministic_seeded in tags:
        generators.keep_secret()
        kwargs = kwargs | {"generator": None} if "generator" in kwargs else kwargs
    out = func(*args, **kwargs)
    if name == "ones_like" and isinstance(seen[0][2], Reduced):  # A backward pass starts with it.
        return out
    if name.startswith("new_") or name == "is_same_size":  # These read no value.
        like = seen[0][2]
        if name == "new_empty" and isinstance(like, Rows) and out.ndim == args[0].ndim:
            same_rows = out.shape[like.axis :][:1] == args[0].shape[like.axis :][:1]
            return traced(out, trace, like) if same_rows else out  # As for a channel's dropout.
        return out

    first = out[0] if isinstance(out, list | tuple) and out else out
    call = Call(name, torch.Tag.pointwise in tags, named, first, trace.records)
    floating = isinstance(first, Tensor) and first.is_floating_point()
    learns = any(getattr(each, "requires_grad", False) for _, each in values)
    from_model = learns or any(each._from_model for each in private)
    if name == "detach" or outside or not (floating and torch.is_grad_enabled()):
        trace.note_results(each for _, each in values)
    if outside or not hides_values(call):
        opens = bool(outside or tags & _OPENING) or not isinstance(first, Tensor)
        for each in private:
            each._trace.note_read(_read_by(name), opens=opens and not from_model)
            if opens:
                each._note_choice()
    mixed = [layout for *_, layout in seen if isinstance(layout, Mixed)]
    constants = [(key, each) for key, each in values if not isinstance(each, Traced)]
    mixed += [
        written_layout(v, trace) for _, v in constants if isinstance(v, Tensor) and is_private(v)
    ]
    given = [(k, v) for k, v in constants if isinstance(v, Tensor) or v != defaults[k]]
    layout: Layout
    if any(each._trace is not trace for each in private):
        layout = ANOTHER
    elif any(trace.constants.is_data(each) for _, each in constants):
        layout = FROM_DATA
    elif foreign := foreign_among(*mixed, trace.escape):
        layout = foreign
    elif not isinstance(first, Tensor) or (not trace.alone and (mixed or trace.escape)):
        layout = (*mixed, trace.escape or READ)[0]
    else:
        stale = {id(each) for _, each in inputs if each._trace is not trace}
        seen = [(key, each, Drawn(()) if id(each) in stale else was) for key, each, was in seen]
        if trace.alone:  # There is nothing to mix, and axes of length 1 cannot be told apart.
            others = [each[1] for each in given + [s for s in seen if id(s[1]) in stale]]
            layout = _with_any(call, trace, Rows(0) if private or learns else Drawn(()), others)
        else:
            ways = [seen] if len(private) == len(seen) else readings(call, seen)
            place = caller(4)
            found = [_layout_with(call, trace, way, given, place) for way in ways]
            if private or learns:
                layout = min(found, key=lambda each: isinstance(each, Mixed), default=BY_POSITION)
            else:
                axes = tuple(each for each in found if isinstance(each, Rows))
                layout = (not axes and foreign_among(*found)) or Drawn(axes)
    if statistics := takes_batch_statistics(call, seen):
        layout = BATCH_STATISTICS
    if isinstance(first, Tensor) and is_narrow(first):
        trace.narrow = True
        layout = Mixed(NARROW_MEAN) if layout == Reduced("mean") else layout
    trace.counted_at, trace.used = None, trace.used or name != "_to_copy"
    gradients = [key for key, each in inputs if each._is_gradient]
    addends = sum(key != "alpha" for key, _ in given) * (name in ("add", "sub", "rsub"))
    if gradients and not is_linear(name, gradients, len(inputs) + addends):
        layout = foreign_among(layout) or Mixed(f"`{name}` is not linear in the gradient")
    for each in written:
        count_write(each)
        if isinstance(layout, Mixed) and isinstance(getattr(each, "_layout", None), Rows):
            trace.overwritten = True
        # Other views of that memory stay right only if each record has stayed in its place.
        if not isinstance(each, Traced) or isinstance(layout, Mixed) or each._layout != layout:
            note_write(each, trace, layout)
    if outside and not statistics:
        return out
    result = traced(out, trace, layout, is_gradient=bool(gradients), from_model=from_model)
    if isinstance(layout, Reduced) and learns and torch.is_grad_enabled() and not trace.checked:
        trace.totals.append(result if isinstance(result, Tensor) else result[0])
    return result


def _check_saved(tensors: list[Traced]) -> None:
    """The forward pass saved no mixed values for a loss that passed, unless a hook changed them."""
    if any(isinstance(each._layout, Mixed) for each in tensors):
        raise UnaccountableLoop(
            "the backward pass uses values that depend on several records, as when a saved-tensor "
            f"hook scales by the batch's largest. {ONE_BY_ONE}"
        )


def _layout_with(
    call: Call, trace: Trace, inputs: list[Any], constants: list[Any], place: tuple[str, int]
) -> Layout:
    """The layout of a result. Inputs that have no layout count among the constants."""
    sources = [each for each in inputs if each[2]]
    layout = layout_after(call, sources)
    # torch's losses take their own means.
    in_loss = layout == Reduced("sum") and place[0] == F.__name__ and call.name == "div"
    counted = trace.counted or in_loss
    certain = place == trace.counted_at or in_loss
    for key, value in constants + [each[:2] for each in inputs if not each[2]]:
        if isinstance(layout, Mixed):
            break
        scales = counted and call.name in ("mul", "div")
        layout = (
            scales
            and trace.constants.by_size(
                call.name, layout, value, call.records, certain=certain, telling=trace.telling
            )
        ) or _with_constant(call, trace, sources[0], layout, key, value, counted=counted)
    return layout


def _with_constant(
    call: Call, trace: Trace, source: Any, layout: Layout, key: str, value: Any, *, counted: bool
) -> Layout:
    """The layout of a result that takes this untraced value, as well as a traced `source`."""
    if isinstance(value, Tensor):
        for rows in row_axes(call, key, value, source) if isinstance(source[2], Rows) else ():
            if call.name == "index" and source[0] == "self" and value is _first_index(call, source):
                return layout  # `rows[arange(n), labels]`, whose order has been checked.
            if (row := common_row(value, rows, call.records)) is None:
                return BY_POSITION
            value = value if value.requires_grad else row
            break
        else:  # In "ew" mode, no hook shows that a layer has run on rows that are not the batch's.
            if any(hasattr(each, "orig_weight") for each in weights_in(value)):
                return BY_POSITION
    return _admitted(call, trace, layout, value, counted=counted)


def _admitted(call: Call, trace: Trace, layout: Layout, value: Any, *, counted: bool) -> Layout:
    """The layout of a result that takes a value which is the same for all of the batch's rows."""
    adds = call.name in ("add", "sub") and not isinstance(layout, Rows)  # As a penalty does.
    if isinstance(value, Tensor) and value.grad_fn and adds and value.numel() == 1:
        warnings.warn(_PENALTY, stacklevel=1)
    elif isinstance(value, Tensor) and value.grad_fn:
        met = [
            each
            for node in nodes_from(value.grad_fn)
            if node
            for each in node.metadata.get(MET, ())
        ]
        layout = _with_any(call, trace, layout, met)
    opened = trace.alone and trace.opened
    return trace.constants.admit(call.name, layout, value, counted=counted, opened=opened)


def _with_any(call: Call, trace: Trace, layout: Layout, values: list[Any]) -> Layout:
    """The same for values whose rows cannot be matched with the records, if they have any."""
    for value in values:
        if isinstance(value, Tensor) and not isinstance(value, Traced) and is_private(value):
            layout = foreign_among(layout) or written_layout(value, trace)
        else:
            layout = _admitted(call, trace, layout, value, counted=False)
    return layout


def _first_index(call: Call, source: Any) -> Any:
    first, *others = call.args["indices"][source[2].axis :] or [None]
    return None if any(each is first for each in others) else first


@torch.compiler.disable
def _dispatch(_: Any, func: Any, __: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch._C._DisableTorchDispatch():
        return _run(func, args, kwargs or {})


Traced.__torch_dispatch__ = classmethod(_dispatch)  # type: ignore[assignment]
