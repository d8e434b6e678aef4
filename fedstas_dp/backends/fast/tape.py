"""Runs the user's forward pass under vmap, and takes over each use of a trainable parameter.

Under vmap the code sees a batch of one record. It cannot reach the axis that the records lie on,
and it raises if it branches on their values. Only `Tape.across` sees that axis, and it is given
nothing but this package's own layers.

The module's parameters serve only as names. A torch function mode sees them go into a call, and
runs the call with the clients' weights instead. Modes and vmap's state are local to a thread.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch

from fedstas_dp.backends.fast.chunks import Chunk
from fedstas_dp.backends.fast.gradients import Gradients, combine
from fedstas_dp.backends.fast.layers import Spread, Use
from fedstas_dp.backends.flat import Slot
from fedstas_dp.backends.separate import PLAIN_TENSORS, Unshared, under_vmap
from fedstas_dp.data.fields import call, each
from fedstas_dp.errors import ModelError

Handlers = dict[Callable[..., Any], Callable[..., Any]]

_METADATA = {"__get__", "__len__", "dim", "is_floating_point", "numel", "size"}


class _Node(torch.autograd.Function):
    """Puts a `Use` into autograd's graph, and keeps its gradients in the backward pass."""

    @staticmethod
    def forward(ctx: Any, use: Use, inputs: Any, anchor: Tensor, found: Any) -> Tensor:
        ctx.use, ctx.found = use, found
        ctx.save_for_backward(inputs)
        return use.forward(inputs).detach()  # not a view, so that it may be changed in place

    @staticmethod
    def backward(ctx: Any, backprops: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            inputs = inputs.detach()  # or `found` and the graph would keep each other alive
        for slot, gradients in ctx.use.gradients(backprops, inputs):
            ctx.found.add(slot, gradients)
        onward = ctx.use.input_gradient(backprops, inputs) if ctx.needs_input_grad[1] else None
        return None, onward, None, None


class _Found:
    """Gradients by parameter. A parameter's uses are combined as soon as the last one is in."""

    def __init__(self) -> None:
        self.pending: dict[Slot, int] = {}
        self.uses: dict[Slot, list[Gradients]] = {}

    def add(self, slot: Slot, gradients: Gradients) -> None:
        uses = self.uses.setdefault(slot, [])
        uses.append(gradients)
        if len(uses) == self.pending.get(slot):
            uses[:] = [combine(uses)]
            del self.pending[slot]


class Tape(Unshared):
    """One forward and backward pass over one chunk."""

    def __init__(
        self, handlers: Handlers, slots: dict[int, Slot], chunk: Chunk, weights: Tensor
    ) -> None:
        """`slots` is keyed by the id of a parameter. `weights` is `[C or 1, P]`."""
        self.chunk = chunk
        self._handlers = handlers
        self._slots = dict(slots)
        self._weights = weights
        self._transposes: dict[int, Tensor] = {}
        self._copies: dict[tuple[Slot, bool], Tensor] = {}
        self._anchor = torch.zeros((), device=weights.device, requires_grad=True)
        self._found = _Found()
        self._level = 0

    def forward(self, module: nn.Module, inputs: Tensor) -> Tensor:
        """The outputs for `inputs[N, ...]`, each computed as a batch of one."""
        # These are the steps of `torch.func.vmap`. `across` needs the level that they give.
        self._level = _functorch._vmap_increment_nesting(len(inputs), "different")
        try:
            record = each(
                lambda x: _functorch._add_batch_dim(x.unsqueeze(1), 0, self._level), inputs
            )
            with under_vmap(), self:
                outputs = call(module, record)
            return _functorch._remove_batch_dim(outputs, self._level, len(inputs), 0).squeeze(1)
        finally:
            _functorch._vmap_decrement_nesting()

    def across(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """Run a function that keeps records apart, with the records as an added first axis."""
        if _functorch.current_level() != self._level:
            raise ModelError("it uses a transform from torch.func.")
        count = len(self.chunk.rows)
        unwrapped = [_functorch._remove_batch_dim(part, self._level, count, 0) for part in values]
        layer = _functorch.pop_dynamic_layer_stack()
        try:
            result = function(*unwrapped)
        finally:
            _functorch.push_dynamic_layer_stack(layer)
        return _functorch._add_batch_dim(result, 0, self._level)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if handler := self._handlers.get(func):
            result = handler(self, func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if not (self._has_slot(args) or self._has_slot(kwargs.values())):
            return func(*args, **kwargs)
        if func.__name__ in _METADATA and not isinstance(result := func(*args, **kwargs), Tensor):
            return result
        return func(*self.spread(args), **{key: self.spread(v) for key, v in kwargs.items()})

    def _has_slot(self, values: Iterable[Any]) -> bool:
        for value in values:
            if self._has_slot(value) if type(value) in (list, tuple) else id(value) in self._slots:
                return True
        return False

    def slot(self, value: Any) -> Slot | None:
        """The slot of a trainable parameter, or None for anything else."""
        return self._slots.get(id(value))

    def is_constant(self, value: Tensor | None) -> bool:
        """Whether a value is the same for all records, and leads to no training or user's code."""
        if value is None:
            return True
        plain = type(value) in PLAIN_TENSORS
        return plain and not (_functorch.is_batchedtensor(value) or value.requires_grad)

    def weights(self, slot: Slot) -> Tensor:
        return slot.of(self._weights)

    def transpose(self, parameter: Tensor) -> Tensor:
        """A name for the transpose of a trainable matrix."""
        transposed = parameter.t()
        self._slots[id(transposed)] = self._slots[id(parameter)]
        self._transposes[id(transposed)] = transposed
        return transposed

    def is_transposed(self, value: Any) -> bool:
        return id(value) in self._transposes

    def record(self, use: Use, inputs: Tensor | None, *others: Slot | None) -> Tensor:
        """Run a layer, inside `across`. `others` are the slots that it uses besides `use.slot`."""
        for slot in filter(None, (use.slot, *others)):
            self._found.pending[slot] = self._found.pending.get(slot, 0) + 1
        return _Node.apply(use, inputs, self._anchor, self._found)

    def spread(self, value: Any) -> Any:
        """Replace each trainable parameter in `value` by the record's own copy of it.

        Any torch call may take such a copy, and the copy's gradient is the record's gradient.
        """
        if type(value) in (list, tuple):
            return type(value)(map(self.spread, value))
        slot = self.slot(value)
        if slot is None:
            return value
        key = slot, torch.is_grad_enabled()
        if key not in self._copies:
            use = Spread(self.chunk, slot, self.weights(slot))
            self._copies[key] = self.across(lambda: self.record(use, None))
        return self._copies[key].t() if self.is_transposed(value) else self._copies[key]

    def gradients(self, losses: Tensor) -> dict[Slot, Gradients]:
        """Run the backward pass. Parameters that the losses do not depend on are left out."""
        if losses.requires_grad:
            torch.autograd.grad(losses.sum(), self._anchor, allow_unused=True)
        found = self._found
        return {
            slot: combine(uses) if slot in found.pending else uses[0]
            for slot, uses in found.uses.items()
        }
