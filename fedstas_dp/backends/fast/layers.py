"""Layers that run with each client's own weights and yield per-record gradients.

A `Use` is one call of a layer on one chunk. Weights come as `[C, *shape]`, or as `[1, *shape]`
when the clients share them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedstas_dp.backends.fast.chunks import Chunk, patch_products, stacked_products, suits_kernels
from fedstas_dp.backends.fast.gradients import (
    Dense,
    Gradients,
    Lookups,
    Outer,
    RankOne,
    as_weights,
    is_compact,
)
from fedstas_dp.backends.fast.substitutes import channels_last
from fedstas_dp.backends.flat import Slot
from fedstas_dp.backends.switches import TURNED_OFF

_SHORT_RUN = 32
_MANY_CHANNELS = 16  # with fewer, copying a patch pixel by pixel is slow
_PATCH_VALUES = 1 << 19  # patches are made this many at a time, so that they stay in cache


@dataclass
class Use:
    chunk: Chunk
    slot: Slot
    weights: Tensor

    def forward(self, inputs: Any) -> Tensor:
        raise NotImplementedError

    def input_gradient(self, backprops: Tensor, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def gradients(self, backprops: Tensor, inputs: Any) -> Iterator[tuple[Slot, Gradients]]:
        raise NotImplementedError

    def _by_record(self, values: Tensor) -> Tensor:
        """`[N, T, D]` from values with records first and features last."""
        return values.reshape(len(self.chunk.rows), -1, values.shape[-1])


@dataclass
class Spread(Use):
    """A copy of a parameter for each record. Its ordinary gradient is then per record."""

    def forward(self, inputs: None) -> Tensor:
        # Never a view: a model that writes to it would change the weights that the server keeps.
        return self.weights.index_select(0, self.chunk.owners % len(self.weights))

    def gradients(self, backprops: Tensor, inputs: None) -> Iterator[tuple[Slot, Gradients]]:
        yield self.slot, Dense(backprops)


@dataclass
class Embedding(Use):
    padding_idx: int | None

    def forward(self, inputs: Tensor) -> Tensor:
        if len(self.weights) == 1:
            return nn.functional.embedding(inputs, self.weights[0])
        ids = inputs.reshape(len(self.chunk.rows), -1)
        return self.weights[self.chunk.owners[:, None], ids].view(*inputs.shape, -1)

    def gradients(self, backprops: Tensor, inputs: Tensor) -> Iterator[tuple[Slot, Gradients]]:
        ids = inputs.reshape(len(self.chunk.rows), -1).long()
        values = self._by_record(backprops)
        if self.padding_idx is not None:
            padding = ids == self.padding_idx % self.slot.shape[0]
            values = values.masked_fill(padding[:, :, None], 0)
        yield self.slot, Lookups(ids, values, self.slot.shape)


@dataclass
class _Biased(Use):
    bias_slot: Slot | None
    biases: Tensor | None

    def _bias_gradients(self, backprops: Tensor) -> Iterator[tuple[Slot, Gradients]]:
        if self.bias_slot is not None:
            yield self.bias_slot, Dense(backprops.sum(1))


@dataclass
class Linear(_Biased):
    transposed: bool
    """Whether the parameter is stored as (inputs, outputs)."""

    def forward(self, inputs: Tensor) -> Tensor:
        matrices = self.weights if self.transposed else self.weights.mT
        return self.chunk.multiply(inputs, matrices, self.biases)

    def input_gradient(self, backprops: Tensor, inputs: Tensor) -> Tensor:
        return self.chunk.multiply(backprops, self.weights.mT if self.transposed else self.weights)

    def gradients(self, backprops: Tensor, inputs: Tensor) -> Iterator[tuple[Slot, Gradients]]:
        backprops = backprops.contiguous()
        left, right = (1, 0) if self.transposed else (0, 1)
        records = len(self.chunk.rows)
        if inputs.shape[:-1].numel() == records:
            sides = Dense(backprops.view(records, -1)), Dense(inputs.reshape(records, -1))
            yield self.slot, RankOne(sides[left], sides[right], self.slot.shape)
            if self.bias_slot is not None:
                yield self.bias_slot, sides[0]
        else:
            terms = self._by_record(backprops), self._by_record(inputs)
            yield self.slot, Outer(terms[left], terms[right], self.slot.shape)
            yield from self._bias_gradients(terms[0])


@dataclass
class Convolution(_Biased):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups

    def _by_client(self, *values: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each client that has rows, its weights and its part of each of `values`."""
        shared = len(self.weights) == 1
        parts = [values] if shared else zip(*map(self.chunk.split, values), strict=True)
        weights = channels_last(self.weights.flatten(0, 1)).split(self.slot.shape[0])
        for client, part in enumerate(parts):
            if len(part[0]):
                yield client, weights[client], *part

    def forward(self, inputs: Tensor) -> Tensor:
        parts = []
        for client, weight, part in self._by_client(channels_last(inputs)):
            bias = None if self.biases is None else self.biases[client % len(self.biases)]
            parts.append(torch.convolution(part, weight, bias, *self._settings))
        return _joined(parts)

    def input_gradient(self, backprops: Tensor, inputs: Tensor) -> Tensor:
        backward = torch.ops.aten.convolution_backward.default
        only_inputs = (True, False, False)
        return _joined(
            [
                backward(outer, inner, weight, None, *self._settings, only_inputs)[0]
                for _, weight, outer, inner in self._by_client(backprops, inputs)
            ]
        )

    def _patches(self, inputs: Tensor) -> Tensor:
        """A view `[M, *positions, *kernel, channels]` of the input under the kernel."""
        patches = inputs.movedim(1, -1)
        if any(self.padding):
            sides = [side for side in reversed(self.padding) for _ in range(2)]
            patches = nn.functional.pad(patches, [0, 0, *sides])
        patches = patches.contiguous()
        axes = len(self.stride)
        for axis in range(axes, 0, -1):
            step = self.dilation[axis - 1]
            span = (self.slot.shape[axis + 1] - 1) * step + 1
            windows = patches.unfold(axis, span, self.stride[axis - 1])[..., ::step]
            patches = windows.movedim(-1, axes + 1)
            if axis == 2 and patches.shape[axes + 1 :].numel() < _SHORT_RUN:
                # Copying short runs is slow. With columns outermost, a patch becomes one long run.
                patches = patches.transpose(1, 2).contiguous().transpose(1, 2)
        return patches

    def _written_out(self, left: Tensor, inputs: Tensor) -> Tensor:
        (records, terms, outputs), width = left.shape, self.slot.shape[1:].numel()
        gradients, channels = left.new_empty(records, outputs, width), inputs.shape[1]
        wide = channels >= _MANY_CHANNELS and "patches" not in TURNED_OFF
        if wide and suits_kernels(left, terms * outputs * width):
            images = inputs.movedim(1, -1).reshape(records, -1, channels)
            # The patches of an image whose pixels count from 1 say which pixel goes where.
            numbered = torch.arange(1, images.shape[1] + 1).view(-1, 1, *inputs.shape[2:])
            patch_products(left, images, self._patches(numbered).reshape(terms, -1) - 1, gradients)
        else:
            step = max(2, _PATCH_VALUES // (terms * width))
            parts = (
                left.split(step),
                inputs.split(step * len(inputs) // records),
                gradients.split(step),
            )
            for outer, inner, out in zip(*parts, strict=True):
                stacked_products(outer.mT, self._patches(inner).reshape(-1, terms, width), out)
        return as_weights(gradients, self.slot.shape)

    def _grouped_gradients(self, backprops: Tensor, inputs: Tensor) -> Tensor:
        """With the records side by side as further groups, a weight gradient is per record."""
        count, (outputs, *rest) = len(inputs), self.slot.shape
        gradients = torch.ops.aten.convolution_backward(
            backprops.reshape(1, -1, *backprops.shape[2:]),
            inputs.reshape(1, -1, *inputs.shape[2:]),
            inputs.new_empty(count * outputs, *rest),
            None,
            *self._settings[:-1],
            self.groups * count,
            (False, True, False),
        )[1]
        return gradients.reshape(len(self.chunk.rows), -1, *self.slot.shape).sum(1)

    def gradients(self, backprops: Tensor, inputs: Tensor) -> Iterator[tuple[Slot, Gradients]]:
        left = self._by_record(backprops.movedim(1, -1))
        if self.groups > 1:
            yield self.slot, Dense(self._grouped_gradients(backprops, inputs))
        elif is_compact(left, self.slot.shape):
            right = self._patches(inputs).reshape(*left.shape[:2], -1)
            yield self.slot, Outer(left, right, self.slot.shape)
        else:
            yield self.slot, Dense(self._written_out(left, inputs))
        yield from self._bias_gradients(left)


class Product(torch.autograd.Function):
    """`left @ right` for stacks of small matrices, such as the heads of attention.

    Each gradient has its factor's memory layout, so heads are split and joined without copies.
    """

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        alike = left.shape[-2] == left.shape[-1] and right.stride(-1) == 1
        return stacked_products(left, right, torch.empty_like(right) if alike else None)

    @staticmethod
    def backward(ctx: Any, backprops: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        terms = (backprops, right.mT, left), (left.mT, backprops, right)
        return tuple(
            stacked_products(one, other, torch.empty_like(factor)) if wanted else None
            for (one, other, factor), wanted in zip(terms, ctx.needs_input_grad, strict=True)
        )


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
