"""One parameter's per-record gradients, kept in whichever form is cheapest to clip and sum.

`write_sums` fills `out[C, *shape]`. It scales each record by its row of `factors[N, 1]`, and
leaves out those in the mask `drop`. `averaged` gives the gradients of G persons: person g's is the
sum over l of `shares[g, l]` times that of row `rows[g, l]`.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedstas_dp.backends.clipping import ROUNDOFF, TINY, check_float32, squared_norms
from fedstas_dp.backends.fast.chunks import Chunk, stacked_products


@dataclass
class Dense:
    """The gradients written out, `[N, *shape]`, with the axes in any order in memory."""

    values: Tensor
    _norms: Tensor | None = None

    def dense(self) -> Tensor:
        return self.values

    def size(self) -> int:
        return self.values.numel()

    def squared_norms(self) -> Tensor:
        if self._norms is None:  # not a cached_property, whose lock all threads share in 3.11
            self._norms = squared_norms(self._flat())
        return self._norms

    def averaged(self, rows: Tensor, shares: Tensor, drop: Tensor | None) -> "Gradients":
        return Dense((_without(self._flat(), drop)[rows] * shares[:, :, None]).sum(1))

    def _flat(self) -> Tensor:
        values = self._in_memory_order(self.values)
        return values if values.dim() == 2 else values.reshape(len(values), -1)

    def _in_memory_order(self, like: Tensor) -> Tensor:
        if like.dim() <= 2:
            return like
        return like.permute(0, *sorted(range(1, like.dim()), key=self.values.stride, reverse=True))

    def write_sums(self, out: Tensor, chunk: Chunk, factors: Tensor, drop: Tensor | None) -> None:
        chunk.outer_sums(factors, _without(self._flat(), drop), self._in_memory_order(out))


@dataclass
class RankOne:
    """Record n's gradient is the outer product of `left[n]` and `right[n]`.

    One of the two is also the gradient of the layer's bias, whose norms are then found once.
    """

    left: Dense
    right: Dense
    shape: torch.Size

    def as_outer(self) -> "Outer":
        return Outer(self.left.values[:, None], self.right.values[:, None], self.shape)

    def dense(self) -> Tensor:
        return self.as_outer().dense()

    def size(self) -> int:
        return self.left.size() + self.right.size()

    def squared_norms(self) -> Tensor:
        return self.left.squared_norms() * self.right.squared_norms()

    def averaged(self, rows: Tensor, shares: Tensor, drop: Tensor | None) -> "Gradients":
        return self.as_outer().averaged(rows, shares, drop)

    def write_sums(self, out: Tensor, chunk: Chunk, factors: Tensor, drop: Tensor | None) -> None:
        chunk.outer_sums(*_scaled(self.left.values, self.right.values, factors, drop), out)


@dataclass
class Outer:
    """Record n's gradient is the sum over t of the outer product of `left[n, t]`, `right[n, t]`.

    For a convolution's weight, `right` runs over the kernel's positions and then the channels.
    """

    left: Tensor
    right: Tensor
    shape: torch.Size

    def dense(self) -> Tensor:
        return as_weights(stacked_products(self.left.mT, self.right), self.shape)

    def size(self) -> int:
        records, terms, _ = self.left.shape
        return self.left.numel() + self.right.numel() + 4 * records * terms**2

    def squared_norms(self) -> Tensor:
        if self.left.shape[1] == 1:  # Nothing can cancel, so no allowance is due.
            return squared_norms(self.left[:, 0]).mul_(squared_norms(self.right[:, 0]))
        left, left_error = _gram(self.left)
        right, right_error = _gram(self.right)
        # Terms can cancel, leaving less than their rounding errors. Adding the worst case of
        # those errors keeps this an upper bound.
        bound = left * right
        bound.addcmul_(left.abs_().add_(left_error), right_error).addcmul_(right.abs_(), left_error)
        return bound.sum((1, 2))

    def averaged(self, rows: Tensor, shares: Tensor, drop: Tensor | None) -> "Gradients":
        left = _without(self.left, drop)[rows] * shares[:, :, None, None]
        right = _without(self.right, drop)[rows]
        return combine([Outer(left.flatten(1, 2), right.flatten(1, 2), self.shape)])

    def write_sums(self, out: Tensor, chunk: Chunk, factors: Tensor, drop: Tensor | None) -> None:
        left, right = _scaled(self.left, self.right, factors[:, None], drop)
        chunk.outer_sums(left.flatten(0, 1), right.flatten(0, 1), out.movedim(2, -1))


def _scaled(
    left: Tensor, right: Tensor, factors: Tensor, drop: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The two sides of a product without the dropped records, and the narrower one scaled."""
    left, right = _without(left, drop), _without(right, drop)
    return (left * factors, right) if left.shape[-1] <= right.shape[-1] else (left, right * factors)


def as_weights(matrices: Tensor, shape: torch.Size) -> Tensor:
    """A view of a stack of an `Outer`'s products in the shape of their parameter."""
    outputs, channels, *kernel = shape
    return matrices.view(-1, outputs, *kernel, channels).movedim(-1, 2)


def is_compact(left: Tensor, shape: torch.Size) -> bool:
    """Whether an `Outer`'s norms are cheaper from its factors than by writing it out."""
    terms, rows, columns = left.shape[1], shape[0], shape[1:].numel()
    return terms == 1 or terms**2 * (rows + columns + 512) < 24 * rows * columns


def _gram(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Each record's inner products in float64, and a bound on the error of each."""
    check_float32(vectors)
    length = vectors.shape[2]
    gram = torch.bmm(vectors, vectors.mT).double()
    # A float32 dot product is off by at most gamma |u| |v|, and by TINY for each underflow. The
    # lengths here are themselves short by at most gamma, hence the 2 in the divisor.
    gamma = (length + 2) * ROUNDOFF / max(1 - 2 * (length + 2) * ROUNDOFF, ROUNDOFF)
    lengths = (gram.diagonal(dim1=1, dim2=2) + length * TINY).mul_(gamma).sqrt_()
    return gram, (lengths[:, :, None] * lengths[:, None, :]).add_(length * TINY)


@dataclass
class Lookups:
    """Record n's gradient adds `values[n, t]` to row `ids[n, t]` of an embedding table."""

    ids: Tensor
    values: Tensor
    shape: torch.Size

    @cached_property
    def _merged(self) -> tuple[Tensor, Tensor, Tensor]:
        """Record, id and gradient of every row that a record touches. Repeats are summed."""
        records = torch.arange(len(self.ids), device=self.ids.device)[:, None]
        return _merge(records, self.ids, self.values.flatten(0, 1), self.shape[0])

    def dense(self) -> Tensor:
        records, ids, values = self._merged
        return values.new_zeros(len(self.ids), *self.shape).index_put_((records, ids), values)

    def size(self) -> int:
        return 3 * self.values.numel()

    def squared_norms(self) -> Tensor:
        records, _, values = self._merged
        squared = squared_norms(values)
        return squared.new_zeros(len(self.ids)).index_add_(0, records, squared)

    def averaged(self, rows: Tensor, shares: Tensor, drop: Tensor | None) -> "Gradients":
        values = _without(self.values, drop)[rows] * shares[:, :, None, None]
        return Lookups(self.ids[rows].flatten(1), values.flatten(1, 2), self.shape)

    def write_sums(self, out: Tensor, chunk: Chunk, factors: Tensor, drop: Tensor | None) -> None:
        records, ids, values = self._merged
        values = _without(values, None if drop is None else drop[records]) * factors[records]
        clients, ids, values = _merge(chunk.owners[records], ids, values.to(out), self.shape[0])
        out.zero_().index_put_((clients, ids), values)


def _merge(
    groups: Tensor, ids: Tensor, values: Tensor, table: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum the rows of `values` that have the same group and id."""
    keys, places = (groups * table + ids).flatten().unique(return_inverse=True)
    merged = values.new_zeros(len(keys), values.shape[1]).index_add_(0, places, values)
    return keys // table, keys % table, merged


Gradients = Dense | RankOne | Outer | Lookups


def combine(uses: list[Gradients]) -> Gradients:
    """The gradients of a parameter over all its uses, which must be added before any norm."""
    total = uses[0]
    if len(uses) > 1:
        uses = [use.as_outer() if isinstance(use, RankOne) else use for use in uses]
        outers = [use for use in uses if isinstance(use, Outer)]
        lookups = [use for use in uses if isinstance(use, Lookups)]
        if len(outers) == len(uses):
            left = torch.cat([use.left for use in outers], 1)
            total = Outer(left, torch.cat([use.right for use in outers], 1), outers[0].shape)
        elif len(lookups) == len(uses):
            ids = torch.cat([use.ids for use in lookups], 1)
            total = Lookups(ids, torch.cat([use.values for use in lookups], 1), lookups[0].shape)
        else:
            total = Dense(sum((use.dense() for use in uses[1:]), total.dense()))
    if isinstance(total, Outer) and not is_compact(total.left, total.shape):
        return Dense(total.dense())
    return total


def _without(values: Tensor, drop: Tensor | None) -> Tensor:
    if drop is None:
        return values
    return values.masked_fill(drop.view(-1, *[1] * (values.dim() - 1)), 0)
