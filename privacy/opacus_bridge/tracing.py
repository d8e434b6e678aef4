"""Follows the records of a batch through every torch operation, from the loader to the loss.

The loader hands over `Traced` tensors, and whatever is computed from one is `Traced` too. Mixing
records is harmless in a metric, so it is only noted here. It is refused if it reaches a loss.
"""

import copy
import copyreg
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import Dataset

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import generators
from privacy.opacus_bridge.constants import Constants
from privacy.opacus_bridge.operations import (
    READING_ATTRIBUTES,
    Drawn,
    Layout,
    Mixed,
    Rows,
    foreign_among,
)

MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # No batch may be written into these.
ONE_BY_ONE = (
    "If the code is meant to treat each record alone, wrap the loader in Opacus's "
    "BatchMemoryManager with max_physical_batch_size=1, which is slower but mixes no records"
)
WRITTEN = (
    "a private batch would be written into a buffer or parameter of the model, with no noise. Put "
    "the layer that keeps statistics in eval mode, or remove it"
)
READ = Mixed(
    "values were taken out of the batch (by item, numpy, printing, an `if`, a mask, a gradient, a "
    "write into another tensor or an unknown operation) before the loss was complete. Read them "
    "afterwards"
)
_OVERWRITTEN = Mixed("it uses memory that the batch was written into, as by `rows[i] = ...`")
ANOTHER = Mixed(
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
    opened: bool = False  # Whether the loop may hold untraced values of this batch's inputs.
    branched: bool = False  # Whether the loop has read a value that could pick a loss.
    totals: list[Tensor] = field(default_factory=list)  # Its sums and means that could be losses.
    escape: Mixed | None = None
    counted: bool = False  # Whether the loop has asked for the batch's size.
    counted_at: tuple[str, int] | None = None  # Where it did, if no operation has followed.
    overwritten: bool = False  # Whether mixed values have been written over its rows.
    used: bool = False  # Whether anything has been computed from it.
    checked: int = 0  # Its place among the losses that have passed `check_loss`, from 1.
    in_backward_code: bool = False  # Whether a hook or custom backward is being followed.
    in_own_pass: bool = False  # Whether the backward pass that a step pays for is running.
    narrow: bool = False  # Whether anything has been computed from it in half precision.

    @property
    def alone(self) -> bool:
        """Whether it is one record, which no operation can mix with another of its batch."""
        return self.records == 1

    def note_read(self, cause: Mixed = READ, *, opens: bool = False) -> None:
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
            return traced(value, self, Rows(0) if has_rows(value) else other, from_model=False)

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
    """A tensor that was computed from a private batch. `dispatch` runs its operations."""

    _trace: Trace
    _made_as: Layout
    _write: _Write | None  # The last write to its memory that `_made_as` takes into account.
    _is_gradient = False
    _from_model = True  # Whether trainable weights may have had a part in it.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def _layout(self) -> Layout:
        if (write := _last_write(self)) is None or write is self._write:
            return self._made_as
        return foreign_among(self._made_as) or written_layout(self, self._trace)

    def _plain(self, *, escapes: bool = True) -> Tensor:
        if escapes and not isinstance(self._layout, Drawn):
            self._trace.note_results([self])
            self._trace.note_read(opens=not self._from_model)
            self._note_choice()
        with torch._C._DisableTorchDispatch():
            return self.detach()

    def _note_choice(self) -> None:
        """Its value has been read. A truth value or a place among totals can pick a loss."""
        whole = not self.is_floating_point() and isinstance(self._layout, Mixed)
        self._trace.branched |= whole and super().numel() == 1

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __getattribute__(self, name: str) -> Any:
        if name in ("shape", "size", "numel", "nelement"):
            self._note_count()
        elif name in READING_ATTRIBUTES and not caller(2)[0].startswith(__package__):
            self._plain()
        elif name in ("grad", "_grad") and (gradient := super().__getattribute__(name)) is not None:
            self._plain()
            return gradient if gradient.is_sparse else traced(gradient, self._trace, READ)
        return super().__getattribute__(name)

    def __len__(self) -> int:
        self._note_count()
        return super().shape[0]

    def _note_count(self) -> None:
        """Libraries read sizes only to check them, apart from the means in torch's losses."""
        if not (place := caller(3))[0].startswith(("torch.", "opacus.", "privacy.")):
            self._trace.counted, self._trace.counted_at = True, place


def read_copy(tensor: Tensor) -> Tensor:
    """A write to shared memory would reach the tensors that the backward pass needs, unseen."""
    return tensor._plain().clone() if isinstance(tensor, Traced) else tensor


def _reading(name: str) -> Any:
    return lambda tensor, *args, **kwargs: getattr(read_copy(tensor), name)(*args, **kwargs)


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
            return traced(each.detach(), each._trace, written_layout(each, each._trace))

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


def stamp(tensor: Tensor) -> tuple[int, int, int]:
    """Changes with each write to a traced tensor. torch's own count misses those by `data`."""
    memory = untraced(tensor).untyped_storage()
    return tensor._version, memory.data_ptr(), getattr(memory, "_writes", 0)


def count_write(tensor: Tensor) -> None:
    if torch._C._has_storage(tensor):
        memory: Any = untraced(tensor).untyped_storage()
        memory._writes = getattr(memory, "_writes", 0) + 1


def written_layout(tensor: Tensor, trace: Trace) -> Mixed:
    """The layout, for this batch, of memory that it or another has been written into."""
    write = _last_write(tensor)
    return write.layout if write and write.trace is trace else ANOTHER


def note_write(tensor: Tensor, trace: Trace, layout: Layout) -> None:
    write = _Write(trace, foreign_among(layout) or _OVERWRITTEN)
    with torch._C.DisableTorchFunction():
        if torch._C._has_storage(tensor):
            tensor.untyped_storage()._private_write = write  # type: ignore[attr-defined]
        for each in tensor, tensor._base:
            if type(each) is Tensor:
                each.__class__, each._trace = Accumulator, trace  # type: ignore[attr-defined]


def note_copy(source: Tensor, made: Tensor) -> None:
    if write := _last_write(source):
        note_write(made, *write)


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
        refuse_writes([tensor])
        value._trace.note_read()
        object.__setattr__(tensor, name, value)
        note_write(tensor, value._trace, _layout_for(value, value._trace))
    return None


def _layout_for(value: Tensor, trace: Trace) -> Layout:
    if isinstance(value, Traced):
        return value._layout if value._trace is trace else ANOTHER
    return written_layout(value, trace) if is_private(value) else READ


def caller(depth: int) -> tuple[str, int]:
    frame = sys._getframe(depth)
    if frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back or frame
    return str(frame.f_globals.get("__name__")), frame.f_lineno


def joined(tensor: Tensor, trace: Trace, layout: Layout) -> Tensor:
    """A tensor that has met no record, now checked and traced as having that layout."""
    return tensor + traced(tensor.new_zeros(tensor.shape), trace, layout)


def traced(
    value: Any, trace: Trace, layout: Layout, *, is_gradient: bool = False, from_model: bool = True
) -> Any:
    """The tensors in this value, as results of that batch."""
    if isinstance(value, list | tuple):
        marks = {"is_gradient": is_gradient, "from_model": from_model}
        return type(value)(traced(each, trace, layout, **marks) for each in value)
    if not isinstance(value, Tensor):
        return value
    result = value if isinstance(value, Traced) else Tensor._make_subclass(Traced, value)
    write = _last_write(result)
    vars(result).update(_trace=trace, _made_as=layout, _write=write)
    vars(result).update(_is_gradient=is_gradient, _from_model=from_model)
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
        return gradient if kept else traced(gradient, trace, READ)

    return tree_map_only(Tensor, each, gradients)


def refuse_writes(tensors: list[Tensor]) -> None:
    held = (each for model in MODELS for each in (*model.parameters(), *model.buffers()))
    memory = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}
    if any(each.untyped_storage().data_ptr() in memory for each in held):
        refuse_write()


def refuse_write() -> NoReturn:
    generators.reseed()
    raise UnaccountableLoop(WRITTEN)
