"""Follows the records of a batch through every torch operation, from the loader to the loss.

The loader hands over `Traced` tensors, and whatever is computed from one is `Traced` too. Mixing
records is harmless in a metric, so it is only noted here. It is refused if it reaches a loss.
"""

import copy
import copyreg
import itertools
import math
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from opacus.layers.dp_rnn import RNNLinear
from opacus.utils.module_utils import has_trainable_params
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import Dataset

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import generators
from privacy.opacus_bridge.constants import BY_POSITION, FROM_DATA, Constants, common_row
from privacy.opacus_bridge.operations import (
    BATCH_STATISTICS,
    READING_ATTRIBUTES,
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
    proven_mixing,
    readings,
    row_axes,
    takes_batch_statistics,
)

_CHECKS = itertools.count(1)
MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # No batch may be written into these.
RERUNS: list[nn.Module] = []  # The layer whose per-record gradients are being computed just now.
MET = "privacy"  # Under this key, a node lists the untraced values that it has joined to weights.
VOUCH = (
    "If you know that no record's loss depends on its batch's other records, and that no untraced "
    "value comes from an earlier batch, pass records_kept_apart=True"
)
WRITTEN = (
    "a private batch would be written into a buffer or parameter of the model, with no noise. Put "
    "the layer that keeps statistics in eval mode, or remove it"
)
NARROW_MEAN = (
    "a mean in half precision rounds every record's gradient by the size of the batch. Compute "
    "the loss from `outputs.float()`"
)
_READ = Mixed(
    "values were taken out of the batch (by item, numpy, printing, an `if`, a mask, a gradient, a "
    "write into another tensor or an unknown operation) before the loss was complete. Read them "
    "afterwards"
)
_OVERWRITTEN = Mixed("it uses memory that the batch was written into, as by `rows[i] = ...`")
_ANOTHER = Mixed(
    "it uses a tensor that was computed from another batch, such as a running mean or the weights "
    "of a model that learns from the batches with no noise",
    foreign=True,
)


@dataclass(eq=False)
class Trace:
    """What has happened to one batch. Every result that follows an `escape` has that layout."""

    records: int
    drawn: int  # How many of those rows count. The rest are padding.
    constants: Constants
    telling: bool = False  # Whether a number that equals its size is unlikely to be a constant.
    vouched: bool = False  # The caller's statement that their code keeps records apart.
    opened: bool = False  # Whether the loop may hold untraced values of this batch.
    escape: Mixed | None = None
    counted: bool = False  # Whether the loop has asked for the batch's size.
    counted_at: tuple[str, int] | None = None  # Where it did, if no operation has followed.
    used: bool = False  # Whether anything has been computed from it.
    checked: int = 0  # Its place among the losses that have passed `check_loss`, from 1.
    in_backward_code: bool = False  # Whether a hook or custom backward is being followed.
    in_own_pass: bool = False  # Whether the backward pass that a step pays for is running.
    square: bool = False  # Whether its records may be on a later axis, which has the same size.
    narrow: bool = False  # Whether anything has been computed from it in half precision.

    def note_read(self, cause: Mixed = _READ, *, opens: bool = True) -> None:
        """Values have left the trace, and may come back in any number or tensor."""
        self.escape = foreign_among(self.escape, cause) or self.escape or cause
        self.constants.read, self.opened = True, self.opened or opens

    def note_results(self, values: Iterable[Any]) -> None:
        """These are on their way to being read. If they are from training, a step has to follow."""
        begun = self.constants.begun
        if not (self.checked or self in begun) and any(map(self.constants.is_training, values)):
            begun.add(self)

    def start(self, batch: Any) -> Any:
        """The same batch, with its tensors traced."""

        other = Mixed("the batch holds something other than tensors with a row a record")

        def marked(value: Tensor) -> Any:
            self.square |= self.records in value.shape[1:]
            return traced(value, self, Rows(0) if has_rows(value) else other)

        def has_rows(value: Any) -> bool:
            if isinstance(value, Mapping):
                return all(map(has_rows, tree_leaves(list(value.values()))))
            return isinstance(value, Tensor) and value.shape[:1] == (self.records,)

        if not all(map(has_rows, tree_leaves(batch))):
            self.escape = other
        widths = self.constants.widths  # If they differ, masks and positions follow each batch's.
        if len(widths) < 2:
            widths.add(tuple(getattr(each, "shape", ())[1:] for each in tree_leaves(batch)))
        self.opened = bool(self.escape) or len(widths) > 1
        return with_tensors(marked, batch, {})


def with_tensors(change: Callable[[Tensor], Tensor], value: Any, done: dict[int, Any]) -> Any:
    """The value with its tensors changed. What holds one is copied, as the data set may own it."""
    if isinstance(value, Tensor):
        return change(value)
    if id(value) in done or isinstance(value, type | ModuleType | nn.Module | Dataset):
        return done.get(id(value), value)
    done[id(value)] = value

    def changed(parts: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        found = ((key, part, with_tensors(change, part, done)) for key, part in parts)
        return {key: new for key, part, new in found if new is not part}

    items = changed(value.items()) if isinstance(value, dict) else {}
    if isinstance(value, list | tuple | deque):
        items = changed(enumerate(value))
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    attributes, result = changed(state.items()), value
    if items and isinstance(value, tuple):
        parts = [items.get(place, part) for place, part in enumerate(value)]
        result = getattr(type(value), "_make", type(value))(parts)
    elif items or attributes:
        result = copy.copy(value)
        for key, item in items.items():
            result[key] = item
    for name, attribute in attributes.items():
        object.__setattr__(result, name, attribute)
    done[id(value)] = result
    return result


class _Write(NamedTuple):
    """The batch that was last written into some memory, and the layout of what that now holds."""

    trace: Trace
    layout: Mixed


class Traced(Tensor):
    """A tensor that was computed from a private batch."""

    _trace: Trace
    _made_as: Layout
    _write: _Write | None  # The last write to its memory that `_made_as` takes into account.
    _is_gradient = False

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._DisableTorchDispatch():
            return _run(func, args, kwargs or {})

    @property
    def _layout(self) -> Layout:
        if (write := _last_write(self)) is None or write is self._write:
            return self._made_as
        return foreign_among(self._made_as) or _written(self, self._trace)

    def _plain(self, *, escapes: bool = True) -> Tensor:
        if escapes and not isinstance(self._layout, Drawn):
            self._trace.note_results([self])
            self._trace.note_read()
        with torch._C._DisableTorchDispatch():
            return self.detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __getattribute__(self, name: str) -> Any:
        if name in ("shape", "size", "numel", "nelement"):
            self._note_count()
        elif name in READING_ATTRIBUTES and not _caller(2)[0].startswith(__package__):
            self._plain()
        elif name in ("grad", "_grad") and (gradient := super().__getattribute__(name)) is not None:
            self._plain()
            return gradient if gradient.is_sparse else traced(gradient, self._trace, _READ)
        return super().__getattribute__(name)

    def __len__(self) -> int:
        self._note_count()
        return super().shape[0]

    def _note_count(self) -> None:
        """Libraries read sizes only to check them, apart from the means in torch's losses."""
        if not (place := _caller(3))[0].startswith(("torch.", "opacus.", "privacy.")):
            self._trace.counted, self._trace.counted_at = True, place


def _reading(name: str) -> Any:
    return lambda tensor, *args, **kwargs: getattr(tensor._plain(), name)(*args, **kwargs)


# These reach the values with no dispatch, as in `torch.tensor([a, b])`, or fail for a subclass.
for _name in "float", "int", "index", "bool", "complex", "reduce_ex", "format", "repr", "dlpack":
    setattr(Traced, f"__{_name}__", _reading(f"__{_name}__"))
for _name in "numpy", "tolist":
    setattr(Traced, _name, _reading(_name))


class Accumulator(Tensor):
    """A tensor of the loop's own that a batch was written into. What follows from it is traced."""

    _trace: Trace

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name in _SETTERS or (name.endswith("_") and not name.endswith("__"))

        def stand_in(each: Accumulator) -> Tensor:
            if name in vars(Traced) or name == "__array__":  # These give no tensor to trace.
                return each.as_subclass(Tensor)
            if each.requires_grad or (in_place and each is args[0]):
                return each
            return traced(each.detach(), each._trace, _written(each, each._trace))

        with torch._C.DisableTorchFunctionSubclass():
            given, named = tree_map_only(Accumulator, stand_in, (args, kwargs or {}))
            return func(*given, **named)


_SETTERS = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def is_private(tensor: Tensor) -> bool:
    """Whether this tensor was computed from a batch, or shares memory that one was written into."""
    return isinstance(tensor, Traced | Accumulator) or _last_write(tensor) is not None


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize < 4


def _last_write(tensor: Tensor) -> _Write | None:
    """The mark is on the storage, where every view of that memory finds it."""
    with torch._C.DisableTorchFunction():
        if not torch._C._has_storage(tensor):
            return None
        return getattr(tensor.untyped_storage(), "_private_write", None)


def _written(tensor: Tensor, trace: Trace) -> Mixed:
    """The layout, for this batch, of memory that it or another has been written into."""
    write = _last_write(tensor)
    return write.layout if write and write.trace is trace else _ANOTHER


def _note_write(tensor: Tensor, trace: Trace, layout: Layout) -> None:
    write = _Write(trace, foreign_among(layout) or _OVERWRITTEN)
    with torch._C.DisableTorchFunction():
        if torch._C._has_storage(tensor):
            tensor.untyped_storage()._private_write = write  # type: ignore[attr-defined]
        for each in tensor, tensor._base:
            if type(each) is Tensor:
                each.__class__, each._trace = Accumulator, trace  # type: ignore[attr-defined]


def note_copy(source: Tensor, made: Tensor) -> None:
    if write := _last_write(source):
        _note_write(made, *write)


def set_attribute(tensor: Tensor, name: str, value: Any) -> None:
    """`Tensor.__setattr__`. Assigning to `data` replaces the values without a torch operation."""
    if name != "data" or not (
        isinstance(tensor, Traced) or isinstance(value, Traced | Accumulator)
    ):
        return object.__setattr__(tensor, name, value)
    if isinstance(tensor, Traced):
        layout = _layout_for(value, tensor._trace)
        object.__setattr__(tensor, name, value)
        traced(tensor, tensor._trace, layout)
    else:
        _refuse_writes([tensor])
        value._trace.note_read()
        object.__setattr__(tensor, name, value)
        _note_write(tensor, value._trace, _layout_for(value, value._trace))
    return None


def _layout_for(value: Tensor, trace: Trace) -> Layout:
    if isinstance(value, Traced):
        return value._layout if value._trace is trace else _ANOTHER
    return _written(value, trace) if is_private(value) else _READ


def check_sources(tensor: Tensor) -> None:
    """Refuse a tensor that is known to hold other records, whatever the caller has stated."""
    if isinstance(tensor, Traced) and (found := foreign_among(tensor._layout)):
        raise UnaccountableLoop(
            f"one record could change the gradients of the others: {found.cause}"
        )


def _caller(depth: int) -> tuple[str, int]:
    frame = sys._getframe(depth)
    if frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back or frame
    return str(frame.f_globals.get("__name__")), frame.f_lineno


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
                    "out of the batch axis, expand shared inputs to it, and check batch_first"
                )


def joined(tensor: Tensor, trace: Trace, layout: Layout) -> Tensor:
    """A tensor that has met no record, now checked and traced as having that layout."""
    return tensor + traced(tensor.new_zeros(tensor.shape), trace, layout)


def traced(value: Any, trace: Trace, layout: Layout, *, is_gradient: bool = False) -> Any:
    """The tensors in this value, as results of that batch."""
    if isinstance(value, list | tuple):
        return type(value)(traced(each, trace, layout, is_gradient=is_gradient) for each in value)
    if not isinstance(value, Tensor):
        return value
    result = value if isinstance(value, Traced) else Tensor._make_subclass(Traced, value)
    write = _last_write(result)
    vars(result).update(_trace=trace, _made_as=layout, _write=write, _is_gradient=is_gradient)
    return result


def untraced(tensor: Tensor) -> Tensor:
    """The same memory as a plain tensor, for the bridge's own use."""
    return tensor._plain(escapes=False) if isinstance(tensor, Traced) else tensor


def trace_gradients(parameters: Iterable[Tensor], trace: Trace) -> None:
    """A gradient is private until it has noise, and so is whatever is updated from it."""
    for p in parameters:
        p.grad = raw(p.grad, trace)


def raw(gradients: Any, trace: Trace) -> Any:
    """These gradients, as results of that batch unless they are already traced."""

    def each(gradient: Tensor) -> Any:
        kept = isinstance(gradient, Traced) or gradient.is_sparse or gradient.requires_grad
        return gradient if kept else traced(gradient, trace, _READ)

    return tree_map_only(Tensor, each, gradients)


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
    return _READ if name == "_local_scalar_dense" else Mixed(f"at `{name}`, {_READ.cause}")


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
        trace.escape = trace.escape or _READ  # The results of a backward pass are not traced.
        if private and not trace.in_own_pass:
            trace.note_read()
        return func(*args, **kwargs)
    if named.get("training") and "running_mean" in named:  # Its schema does not say so.
        writes = ["running_mean", "running_var"]
    written = [each for key, each in values if key in writes]
    if outside := [each for each in written if not isinstance(each, Traced)]:
        if not private:
            return func(*args, **kwargs)
        _refuse_writes(outside)
    seen: list[tuple[str, Tensor, Any]] = [(key, each, each._layout) for key, each in inputs]
    if torch.Tag.inplace_view in tags and name != "set":  # Its input changes only in shape.
        seen, written = [(key, each.detach(), layout) for key, each, layout in seen], []
    if torch.Tag.nondeterministic_seeded in tags:
        generators.keep_secret()
        kwargs = kwargs | {"generator": None} if "generator" in kwargs else kwargs
    out = func(*args, **kwargs)
    if name.startswith("new_") or name == "is_same_size":  # These read no value.
        like = seen[0][2]
        if name == "new_empty" and isinstance(like, Rows) and out.ndim == args[0].ndim:
            same_rows = out.shape[like.axis :][:1] == args[0].shape[like.axis :][:1]
            return traced(out, trace, like) if same_rows else out  # As for a channel's dropout.
        return out

    first = out[0] if isinstance(out, list | tuple) and out else out
    call = Call(name, torch.Tag.pointwise in tags, named, first, trace.records)
    floating = isinstance(first, Tensor) and first.is_floating_point()
    if name == "detach" or outside or not (floating and torch.is_grad_enabled()):
        trace.note_results(each for _, each in values)
    if outside or not hides_values(call):
        opens = bool(outside or tags & _OPENING) or not isinstance(first, Tensor)
        for each in private:
            each._trace.note_read(_read_by(name), opens=opens)
    mixed = [layout for *_, layout in seen if isinstance(layout, Mixed)]
    constants = [(key, each) for key, each in values if not isinstance(each, Traced)]
    mixed += [_written(v, trace) for _, v in constants if isinstance(v, Tensor) and is_private(v)]
    given = [(k, v) for k, v in constants if isinstance(v, Tensor) or v != defaults[k]]
    layout: Layout
    if any(each._trace is not trace for each in private):
        layout = _ANOTHER
    elif any(trace.constants.is_data(each) for _, each in constants):
        layout = FROM_DATA
    elif mixed or trace.escape or not isinstance(first, Tensor):
        layout = foreign_among(*mixed, trace.escape) or (*mixed, trace.escape or _READ)[0]
    else:
        stale = {id(each) for _, each in inputs if each._trace is not trace}
        seen = [(key, each, Drawn(()) if id(each) in stale else was) for key, each, was in seen]
        own = private or any(getattr(each, "requires_grad", False) for _, each in values)
        if trace.records < 2:  # There is nothing to mix, and axes of length 1 cannot be told apart.
            layout = Rows(0) if own else Drawn(())
            for _, value in given + [each[:2] for each in seen if id(each[1]) in stale]:
                layout = _admitted(call, trace, layout, value, counted=False)
        else:
            ways = [seen] if len(private) == len(seen) else readings(call, seen)
            place = _caller(4)
            found = [_layout_with(call, trace, way, given, place) for way in ways]
            if own:
                layout = min(found, key=lambda each: isinstance(each, Mixed), default=BY_POSITION)
            else:
                axes = tuple(each for each in found if isinstance(each, Rows))
                layout = (not axes and foreign_among(*found)) or Drawn(axes)
    if statistics := takes_batch_statistics(call, seen):
        layout = BATCH_STATISTICS
    if trace.vouched and isinstance(layout, Mixed) and not layout.foreign:
        if trace.records > 1 and not trace.square:
            layout = proven_mixing(call, seen, layout)
        layout = _with_any(call, trace, layout, [value for _, value in given])
    if isinstance(first, Tensor) and is_narrow(first):
        trace.narrow = True
        layout = Mixed(NARROW_MEAN) if layout == Reduced("mean") else layout
    trace.counted_at, trace.used = None, trace.used or name != "_to_copy"
    gradients = [key for key, each in inputs if each._is_gradient]
    if gradients and not is_linear(name, gradients, len(inputs)):
        layout = Mixed(f"`{name}` is not linear in the gradient")
    for each in written:
        # Other views of that memory stay right only if each record has stayed in its place.
        if not isinstance(each, Traced) or isinstance(layout, Mixed) or each._layout != layout:
            _note_write(each, trace, layout)
    if outside and not statistics:
        return out
    return traced(out, trace, layout, is_gradient=bool(gradients))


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
    return _admitted(call, trace, layout, value, counted=counted)


def _admitted(
    call: Call, trace: Trace, layout: Layout, value: Any, *, counted: bool, sized: bool = False
) -> Layout:
    """The layout of a result that takes a value which is the same for all of the batch's rows."""
    adds = call.name in ("add", "sub") and not isinstance(layout, Rows)  # As a penalty does.
    if isinstance(value, Tensor) and value.grad_fn and not (adds and value.numel() == 1):
        met = [
            each
            for node in nodes_from(value.grad_fn)
            if node
            for each in node.metadata.get(MET, ())
        ]
        layout = _with_any(call, trace, layout, met)
    opened = sized or (trace.vouched and trace.opened)
    return trace.constants.admit(call.name, layout, value, counted=counted, opened=opened)


def _with_any(call: Call, trace: Trace, layout: Layout, values: list[Any]) -> Layout:
    """The same for values whose rows cannot be matched with the records, if they have any."""
    for value in values:
        if isinstance(value, Tensor) and is_private(value):
            layout = foreign_among(layout) or _written(value, trace)
        else:
            sized = _has_size(value, trace.records)
            layout = _admitted(call, trace, layout, value, counted=False, sized=sized)
    return layout


def _has_size(value: Any, records: int) -> bool:
    """Whether an untraced value may follow the batch's size, in code that cannot be followed."""
    if isinstance(value, Tensor) and value.numel() != 1:
        return records > 1 and any(size % records == 0 for size in value.shape)
    size = abs(complex(value.detach() if isinstance(value, Tensor) else value))
    times = max(size, 1 / size) / records if 0 < size < math.inf else 1
    return records > 1 and math.isclose(times, round(times), rel_tol=1e-6)


def _first_index(call: Call, source: Any) -> Any:
    return next(iter(call.args["indices"][source[2].axis :]), None)


def _refuse_writes(tensors: list[Tensor]) -> None:
    held = (each for model in MODELS for each in (*model.parameters(), *model.buffers()))
    memory = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}
    if any(each.untyped_storage().data_ptr() in memory for each in held):
        refuse_write()


def refuse_write() -> NoReturn:
    generators.reseed()
    raise UnaccountableLoop(WRITTEN)
