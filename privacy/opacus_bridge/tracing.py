"""Follows the records of a batch through every torch operation, from the loader to the loss.

The loader hands over `Traced` tensors, and whatever is computed from one is `Traced` too. Mixing
records is harmless in a metric, so it is only noted here. It is refused if it reaches a loss.
"""

import math
import sys
import weakref
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from opacus.layers.dp_rnn import RNNLinear
from opacus.utils.module_utils import has_trainable_params
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.operations import Call, Layout, Mixed, Reduced, Rows, layout_after

MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # No batch may be written into these.
VOUCH = "If you know that your code keeps records apart, pass records_kept_apart=True"
WRITTEN = (
    "a private batch would be written into a buffer or parameter of the model, with no noise. Put "
    "the layer that keeps statistics in eval mode, or remove it"
)
_READ = Mixed(
    "values were taken out of the batch (by item, numpy, an `if`, a mask, a gradient or a write "
    "into another tensor) before the loss was complete. Read them afterwards"
)


@dataclass
class Factors:
    """The numbers by which a loop has scaled its tensors, after asking for a batch's size."""

    seen: set[tuple[float, bool]] = field(default_factory=set)
    changing: bool = False  # Whether the last batch to be trained on brought a new one.


@dataclass(eq=False)
class Trace:
    """What has happened to one batch. Every result that follows an `escape` has that layout."""

    records: int
    factors: Factors
    escape: Mixed | None = None
    counted: bool = False  # Whether the loop has asked for the batch's size.
    new_factor: bool = False
    checked: bool = False  # Whether its loss has passed `check_loss`.

    def start(self, batch: Any) -> Any:
        """The same batch, with its tensors traced."""

        def traced(value: Any) -> Any:
            if isinstance(value, Tensor) and value.shape[:1] == (self.records,):
                return _traced(value, self, Rows(0))
            self.escape = Mixed("the batch holds something other than tensors with a row a record")
            return _traced(value, self, self.escape)

        return tree_map(traced, batch)


class Traced(Tensor):
    """A tensor that was computed from a private batch."""

    _trace: Trace
    _layout: Layout

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._DisableTorchDispatch():
            return _run(func, args, kwargs or {})

    def _plain(self, *, escapes: bool = True) -> Tensor:
        if escapes:
            self._trace.escape = self._trace.escape or _READ
        with torch._C._DisableTorchDispatch():
            return self.detach()

    def numpy(self, *, force: bool = False) -> Any:
        return self._plain().numpy(force=force)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def __float__(self) -> float:  # `torch.tensor([a, b])` calls these with dispatch turned off.
        return float(self._plain())

    def __int__(self) -> int:
        return int(self._plain())

    def __index__(self) -> int:
        return self._plain().__index__()

    def __bool__(self) -> bool:
        return bool(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __format__(self, spec: str) -> str:
        return format(self._plain(escapes=bool(spec)), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain(escapes=False))

    def __getattribute__(self, name: str) -> Any:
        if name in ("shape", "size", "numel", "nelement"):
            self._note_count()
        return super().__getattribute__(name)

    def __len__(self) -> int:
        self._note_count()
        return super().shape[0]

    def _note_count(self) -> None:
        """Libraries read sizes only to check them, apart from the means in torch's losses."""
        self._trace.counted |= not _caller(3).startswith(("torch.", "opacus.", "privacy."))


def set_attribute(tensor: Tensor, name: str, value: Any) -> None:
    """`Tensor.__setattr__`. Assigning to `data` replaces the values without a torch operation."""
    if name == "data" and isinstance(tensor, Traced):
        same_batch = isinstance(value, Traced) and value._trace is tensor._trace
        tensor._layout = value._layout if same_batch else _READ
    elif name == "data" and isinstance(value, Traced):
        _refuse_writes([tensor])
        value._trace.escape = value._trace.escape or _READ
    object.__setattr__(tensor, name, value)


def _caller(depth: int) -> str:
    return str(sys._getframe(depth).f_globals.get("__name__"))


def check_loss(loss: Traced, reduction: str | None, *, vouched: bool) -> None:
    """Refuse all but that reduction of one term for each record, or with None the terms alone."""
    layout, trace = loss._layout, loss._trace
    if trace.checked:
        raise UnaccountableLoop(
            "each backward pass needs a fresh batch. Do not repeat one, and add up its losses"
        )
    if trace.records > 1 or isinstance(layout, Mixed):
        trace.factors.changing = trace.new_factor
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
    trace.checked = True


def check_layers(model: nn.Module, loss: Traced, *, batch_first: bool) -> None:
    """Opacus takes row i of each input that it has stored for a layer to be record i's."""
    records, inputs = loss._trace.records, []
    for name, layer in model.named_modules():
        axis = 0 if batch_first or isinstance(layer, RNNLinear) else 1
        for rows, *_ in getattr(layer, "activations", ()) if has_trainable_params(layer) else ():
            inputs.append(rows)
            layout = getattr(rows, "_layout", None) if records > 1 else None
            if rows.shape[axis : axis + 1] != (records,) or (
                isinstance(layout, Rows) and layout != Rows(axis)
            ):
                raise UnaccountableLoop(
                    f"the input of layer {name!r} does not have one row per record: keep tokens "
                    "out of the batch axis, expand shared inputs to it, and check batch_first"
                )
    # Indices, as of a learned prompt, need no trace.
    traced = any(isinstance(rows, Traced) for rows in inputs)
    if records > 1 and not traced and any(rows.is_floating_point() for rows in inputs):
        raise UnaccountableLoop(
            "the model's inputs cannot be followed back to the batch. Give it the loader's "
            f"tensors. {VOUCH}"
        )


def _traced(value: Any, trace: Trace, layout: Layout) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_traced(each, trace, layout) for each in value)
    if not isinstance(value, Tensor):
        return value
    traced = value if isinstance(value, Traced) else Tensor._make_subclass(Traced, value)
    traced._trace, traced._layout = trace, layout
    return traced


@cache
def _signature(func: Any) -> tuple[str, dict[str, Any], list[str], bool]:
    """An operation's name, its arguments' defaults, those that it writes, and its pointwise tag."""
    schema = func._schema
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    defaults = {a.name: a.default_value for a in schema.arguments}
    name = func.overloadpacket.__name__.removesuffix("_")
    return name, defaults, written, torch.Tag.pointwise in func.tags


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, defaults, writes, pointwise = _signature(func)
    named = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    inputs = [
        (key, each)
        for key, value in named.items()
        for each in (value if isinstance(value, list | tuple) else (value,))
        if isinstance(each, Traced)
    ]
    trace = inputs[0][1]._trace
    if torch._C._current_graph_task_id() != -1:  # A backward pass, whose results are not traced.
        trace.escape = trace.escape or _READ
        return func(*args, **kwargs)
    if named.get("training") and "running_mean" in named:  # Its schema does not say so.
        writes = ["running_mean", "running_var"]
    written = tree_leaves([named[key] for key in writes]) if writes else []
    if outside := [each for each in written if not isinstance(each, Traced | None)]:
        _refuse_writes(outside)
    seen: list[tuple[str, Tensor, Any]] = [(key, each, each._layout) for key, each in inputs]
    if torch.Tag.inplace_view in func.tags:  # Its input is about to change shape.
        seen = [(key, each.detach(), layout) for key, each, layout in seen]
    out = func(*args, **kwargs)
    if name.startswith("new_") or name == "is_same_size":  # These read no value.
        return out

    first = out[0] if isinstance(out, list | tuple) and out else out
    sized_by_values = torch.Tag.dynamic_output_shape in func.tags and (
        name != "index" or any(k == "indices" and t.dtype == torch.bool for k, t in inputs)
    )
    if outside or sized_by_values or not isinstance(first, Tensor):
        for _, each in inputs:
            each._trace.escape = each._trace.escape or _READ
    mixed = [layout for *_, layout in seen if isinstance(layout, Mixed)]
    layout: Layout
    if any(each._trace is not trace for _, each in inputs):
        layout = Mixed("it uses a tensor that was computed from another batch")
    elif mixed:
        layout = mixed[0]
    elif trace.records < 2:  # There is nothing to mix, and axes of length 1 cannot be told apart.
        layout = Rows(0)
    elif trace.escape:
        layout = trace.escape
    else:
        layout = layout_after(Call(name, pointwise, named, first, trace.records), seen)
        counted = trace.counted or (layout == Reduced("sum") and _caller(4) == F.__name__)
        if name in ("mul", "div") and len(inputs) == 1 and counted:
            factor = named["other" if inputs[0][0] == "self" else "self"]
            layout = _scaled(layout, trace, factor, divides=name == "div")
    if isinstance(layout, Mixed) and any(
        isinstance(each, Traced) and isinstance(each._layout, Rows) for each in written
    ):
        trace.escape = trace.escape or layout  # Other views of that memory have changed too.
    return out if outside else _traced(out, trace, layout)


def _scaled(layout: Layout, trace: Trace, factor: Any, *, divides: bool) -> Layout:
    """A Python number has no trace, so the batch's size is known by its value, or by changing."""
    if isinstance(factor, Tensor) and (factor.numel() != 1 or factor.requires_grad):
        return layout
    size = abs(complex(factor))
    use = size, layout == Reduced("sum")
    if isinstance(layout, Mixed) or not 0 < size < math.inf or use in trace.factors.seen:
        return layout
    times = max(size, 1 / size) / trace.records
    if math.isclose(times, round(times) if divides else 1, rel_tol=1e-6):  # Tokens may count too.
        shrinks = divides == (size > 1)
        if layout == Reduced("sum" if shrinks else "mean"):
            return Reduced("mean" if shrinks else "sum")
    elif not trace.factors.changing:
        trace.factors.seen.add(use)
        trace.new_factor = True
        return layout
    return Mixed("a term is scaled by a number that follows the size of the batch")


def _refuse_writes(tensors: list[Tensor]) -> None:
    held = (each for model in MODELS for each in (*model.parameters(), *model.buffers()))
    memory = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}
    if any(each.untyped_storage().data_ptr() in memory for each in held):
        raise UnaccountableLoop(WRITTEN)
