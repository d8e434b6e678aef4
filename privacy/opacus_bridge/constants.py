"""The numbers and untraced tensors that meet a batch on the way to its loss.

They carry no trace, so they are judged by their values. One may not differ from row to row, and
once the loop has read private values, it may not differ from step to step. The weights of
any model but the budgeted one may never do so, since they may have been trained on the records.
"""

import math
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from privacy.opacus_bridge.operations import Layout, Mixed, Reduced, Rows, nodes_from

T = TypeVar("T", float, Tensor, nn.Module)

_DECLARED: deque[Hashable] = deque(maxlen=256)
_PUBLIC = WeakIdKeyDictionary()  # The layers and parameters that have been declared for good.
_CALL = nn.Module._call_impl.__code__
LOOPS: "weakref.WeakSet[Constants]" = weakref.WeakSet()
_DECLARE = "If it follows only the step, chance or public data, wrap it in declare_public"
_NORMS = "native_batch_norm", "cudnn_batch_norm"  # Instance norm repeats its vectors per record.
BY_POSITION = Mixed(
    "a tensor that is not from the batch differs from row to row, so a record's place would decide "
    "what it gets. Return it from the data set, or draw it with torch.rand_like or the like"
)
FROM_DATA = Mixed(
    "it uses a tensor of the data set itself, and so all of its records. Take them only from the "
    "batch, and constants from public data",
    foreign=True,
)
_OTHER_WEIGHTS = Mixed(
    "it uses weights outside the private model that are new since the first step, and may have "
    "been trained on the records. If their module learns only from public data and the noised "
    "weights, as an EMA or a GAN's generator does, call declare_public(module) once",
    foreign=True,
)


def declare_public(value: T) -> T:
    """State that a number, tensor or module does not depend on private records, and return it.

    A loop needs this for a value that changes during training, such as an annealed weight. If the
    statement is wrong, so is epsilon.

    Args:
        value: The value just as it meets the batch: `declare_public(1 - beta) * loss`. For a
            module, the statement lasts, and covers all that it uses apart from the batch.
    """
    if isinstance(value, nn.Module):
        _PUBLIC.update(dict.fromkeys((*value.modules(), *value.parameters())))
    else:
        _DECLARED.append(fingerprint(value))
    return value


@dataclass(eq=False)
class Constants:
    """The constants that one model's loop has used, and whether it may bring new ones."""

    seen: set[Hashable] = field(default_factory=set)
    reduction: str = "mean"  # The one that Opacus was told of.
    read: bool = False  # Whether any value has been taken out of the private records.
    failed: bool = False  # Whether a draw was lost to an error in reading it, after a step.
    trained: bool = False  # Whether a loss has been accepted, with its constants.
    changing: bool = False  # Whether the last batch to be trained on brought a new one.
    brought: bool = False  # The same for the current batch.
    size_to_come: bool = False  # Whether a constant may have been taken for its size.
    # The records' bytes, by storage.
    data: MutableMapping[Any, list[range]] = field(default_factory=weakref.WeakKeyDictionary)
    model: Callable[[], nn.Module | None] = lambda: None  # A weak reference.
    weights: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)  # Their storages.
    clips: set[float] = field(default_factory=set)  # Those that steps have used.
    begun: set[Any] = field(default_factory=set)  # The traces that were trained on, with no step.
    widths: set[Hashable] = field(default_factory=set)  # The first two shapes of a batch's rows.

    def __post_init__(self) -> None:
        LOOPS.add(self)

    def inherit(self, earlier: "Constants") -> None:
        """What the loop has read or done, it still knows."""
        for name in "read", "failed", "trained", "changing", "seen", "clips", "begun", "widths":
            setattr(self, name, getattr(self, name) | getattr(earlier, name))

    def is_weight(self, tensor: Tensor) -> bool:
        """The model's own weights change with the noised steps, and no batch may write to them."""
        tensor = getattr(tensor, "orig_weight", tensor)
        return torch._C._has_storage(tensor) and tensor.untyped_storage() in self.weights

    def is_training(self, value: Any) -> bool:
        """Whether this is a result of the model in training mode, which a backward pass can use."""
        if not (getattr(value, "grad_fn", None) and getattr(self.model(), "training", False)):
            return False
        return any(map(self.is_weight, weights_in(value)))

    def note_data(self, tensors: list[Tensor]) -> None:
        self.data.clear()
        for tensor in filter(torch._C._has_storage, tensors):
            self.data.setdefault(tensor.untyped_storage(), []).append(_extent(tensor))

    def is_data(self, value: Any) -> bool:
        """Whether this is an untraced tensor that shares memory with the data set's records."""
        if type(value) is not Tensor or not torch._C._has_storage(value):
            return False
        if not (held := self.data.get(value.untyped_storage())):
            return False
        own = _extent(value)
        return any(max(own.start, each.start) < min(own.stop, each.stop) for each in held)

    def admit(
        self, use: str, layout: Layout, value: Any, *, counted: bool, opened: bool = False
    ) -> Layout:
        """The layout of a result that used this value, in a loop that may know the batch's size.

        If a batch of one record has been `opened`, a new value is taken to be that record's own.
        """
        weights = False
        if isinstance(value, Tensor):
            if self.is_weight(value):
                return layout
            leaves = weights_in(value)
            others = [each for each in leaves if not (self.is_weight(each) or each in _PUBLIC)]
            if leaves and not others:
                return layout
            weights = any(isinstance(each, nn.Parameter) for each in others)
        if opened and self.trained and not weights:
            return layout
        # A public module's weights may meet the batch as copies, as under autocast.
        if _PUBLIC and any(layer in _PUBLIC for layer in running_layers()):
            return layout
        key = (
            use,
            fingerprint(value.unique() if use in _NORMS and torch.is_tensor(value) else value),
        )
        if key in self.seen or key[-1] in _DECLARED:
            return layout
        if weights and self.trained:
            return _OTHER_WEIGHTS
        if self.read and self.trained:
            return Mixed(
                f"`{use}` takes a number or tensor that is new since the loop read values of "
                f"private records, and may have been computed from them. {_DECLARE}",
                foreign=True,
            )
        if counted and self.changing:
            return Mixed(f"`{use}` takes a value that follows the size of the batch. {_DECLARE}")
        self.seen.add(key)
        self.brought |= counted and not weights
        return layout

    def by_size(
        self, use: str, layout: Layout, factor: Any, records: int, *, certain: bool, telling: bool
    ) -> Layout | None:
        """The layout after a product or quotient, if its factor is taken for the batch's size.

        A constant may equal the size by chance. So a factor that would spoil the loss passes as a
        constant in the first step, unless the code makes it `certain` that it is the size, or the
        size is a `telling` one.
        """
        if isinstance(factor, Tensor) and (factor.numel() != 1 or factor.requires_grad):
            return None
        size, divides, key = abs(complex(factor)), use == "div", (use, fingerprint(factor))
        if key[1] in _DECLARED or not 0 < size < math.inf:
            return None
        known, times = key in self.seen, max(size, 1 / size) / records
        if not math.isclose(times, round(times) if divides else 1, rel_tol=1e-6):  # Tokens count.
            return None
        before, after = ("sum", "mean") if divides == (size > 1) else ("mean", "sum")
        if layout == Reduced(before) and after == self.reduction:
            if self.trained and round(times) > 1 and ("tokens", round(times)) not in self.seen:
                return Mixed("the loss is divided by a changing multiple of the batch's size")
            self.seen.add(("tokens", round(times)))
            if not certain and (known or not self.trained):  # If a constant, the size comes next.
                self.seen.add(key)
                self.size_to_come = True
            return Reduced(after)
        if self.size_to_come and layout == Reduced(after) == Reduced(self.reduction):
            if not self.trained:  # Both factors may be the size, which a change in it will show.
                self.seen.add(key)
                self.brought = True
            return layout
        if known or not (certain or telling or self.trained):
            return None
        if layout == Reduced(before):
            return Reduced(after)
        return Mixed("a term is scaled by a number that follows the size of the batch")

    def note_loss(self) -> None:
        self.trained, self.changing, self.brought = True, self.brought, False
        self.size_to_come = False


def weights_in(tensor: Tensor) -> list[Tensor]:
    """The trainable tensors that this one is, is a view of, or passes its gradient to."""
    if tensor.grad_fn is not None:
        return [node.variable for node in nodes_from(tensor.grad_fn) if hasattr(node, "variable")]
    whole = tensor if tensor._base is None else tensor._base
    return [whole] if isinstance(whole, nn.Parameter) or whole.requires_grad else []


def running_layers() -> list[nn.Module]:
    """The modules whose calls are under way."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is _CALL]


def _extent(tensor: Tensor) -> range:
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def is_declared(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return value in _PUBLIC
    return fingerprint(value) in _DECLARED


def fingerprint(value: Any) -> Hashable:
    """Equal for equal values, whatever their shape."""
    if not isinstance(value, Tensor):
        return value if value == value else "nan"
    if value.numel() == 1:
        return fingerprint(value.item())
    values = value.detach().to_dense().cpu().flatten().contiguous()
    return value.dtype, hash(values.view(torch.uint8).numpy().tobytes())


def common_row(tensor: Tensor, rows: Rows, records: int) -> Tensor | None:
    """What each record gets of this tensor, if all get the same to within rounding."""
    split = tensor.detach().unflatten(rows.axis, (-1, records, rows.run))
    first = split.narrow(rows.axis + 1, 0, 1)
    if split.equal(first.expand_as(split)):
        return first
    if not tensor.is_floating_point():
        return None
    rounding = max(2 * torch.finfo(tensor.dtype).eps, 1e-5) * first.nan_to_num(0, 0, 0).abs().max()
    return first if split.allclose(first, 0, float(rounding), equal_nan=True) else None
