"""Cuts a cohort's draw into chunks of bounded size, and multiplies within each client."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.backends.base import Indices
from fedstas_dp.backends.fast import kernels
from fedstas_dp.backends.fast.substitutes import fixed_linear, suits_onednn
from fedstas_dp.backends.switches import TURNED_OFF
from fedstas_dp.backends.threads import spread

LARGE_PRODUCT = 1 << 26  # from this many multiplications a matrix, BLAS is at its best
_NOMINAL_ROWS = 64
_WORK_A_VALUE = 16  # this many multiplications take about as long as moving one value
_KERNEL_ROWS = 4096  # in a larger sum, rounding in the kernels' float32 runs could pass the margin
_NO_BIASES = np.empty((1, 0), np.float32)


@dataclass(frozen=True)
class Chunk:
    """Records of consecutive clients that go through the model together."""

    first: int
    """The first client's place in the cohort."""
    rows: Indices
    counts: list[int]
    device: torch.device
    continues: bool = False
    """Whether an earlier chunk holds some of this client's records."""
    lengths: Indices | None = None
    """The number of rows of each person, where persons are the unit."""
    whole: int = 0
    """The most rows that one of its clients has, in all chunks."""

    @cached_property
    def owners(self) -> Tensor:
        """Each row's client, counted from `first`."""
        owners = np.repeat(np.arange(len(self.counts)), self.counts)
        return torch.from_numpy(owners).to(self.device)

    @cached_property
    def _record_edges(self) -> Indices:
        return np.array([0, *self.counts]).cumsum()

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        """Each client's part of `values`, whose first axis has equally many entries a record."""
        each = len(values) // len(self.rows)
        return values.split([count * each for count in self.counts])

    def multiply(self, values: Tensor, matrices: Tensor, biases: Tensor | None = None) -> Tensor:
        """`values[M, ..., i]` times its owner's matrix in `[C or 1, i, o]`, plus `[C or 1, o]`."""
        if values.dim() > 2:
            product = self.multiply(values.flatten(0, -2), matrices, biases)
            return product.view(*values.shape[:-1], product.shape[1])
        (length, inputs), (clients, height, outputs) = values.shape, matrices.shape
        if inputs != height or clients not in (1, len(self.counts)):
            raise ValueError(f"cannot multiply {tuple(values.shape)} by {tuple(matrices.shape)}")
        edges = self._edges(length) if clients > 1 else np.array([0, length])
        product, work = values.new_empty(length, outputs), length * inputs * outputs
        # The kernel rounds a row alike in any batch, as BLAS does not. So the choice between them
        # must not depend on the number of rows.
        if suits_kernels(values, inputs * outputs * _NOMINAL_ROWS):
            added = _NO_BIASES if biases is None else _read(biases)
            arrays = _read(values.contiguous()), _read(matrices), added, edges, product.numpy()
            spread(partial(kernels.multiply, *arrays), length, work / _WORK_A_VALUE)
        else:
            for client, (first, stop) in enumerate(pairwise(edges)):
                bias = None if biases is None else biases[client % len(biases)]
                part, matrix, out = values[first:stop], matrices[client], product[first:stop]
                if suits_onednn(part, matrix.T):
                    out.copy_(fixed_linear(part, matrix.T, bias))
                elif bias is None:
                    torch.mm(part, matrix, out=out)
                else:
                    torch.addmm(bias, part, matrix, out=out)
        return product

    def outer_sums(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        """For each client, `left[M, o]` transposed times `right[M, i]` over its rows.

        `out` is `[C, ...]`, and takes each client's `o * i` values in the order of its axes.
        """
        (length, height), (others, width) = left.shape, right.shape
        if others != length:
            raise ValueError(f"cannot pair {tuple(left.shape)} with {tuple(right.shape)}")
        shape, direct = (len(self.counts), height, width), out[0].is_contiguous()
        sums = out.view(shape) if direct else out.new_empty(shape)
        edges, work = self._edges(length), length * max(height, 4) * width
        if self.whole <= _KERNEL_ROWS and suits_kernels(left, work / shape[0]):
            arrays = _read(left), _read(right.contiguous()), edges, sums.numpy()
            spread(partial(kernels.outer_sums, *arrays), length + shape[0], work / _WORK_A_VALUE)
        else:
            for part, (first, stop) in zip(sums, pairwise(edges), strict=True):
                torch.mm(left[first:stop].to(out).T, right[first:stop].to(out), out=part)
        if not direct:
            out.copy_(sums.view(out.shape))

    def _edges(self, length: int) -> Indices:
        """Where each client starts on a first axis of this length, and then the length."""
        each, left_over = divmod(length, len(self.rows))
        if left_over:
            raise ValueError(f"{len(self.rows)} records cannot share {length} entries equally")
        return self._record_edges if each == 1 else self._record_edges * each


def _read(values: Tensor) -> kernels.Values:
    """`force` also serves the zeros and negations that torch has not yet written out."""
    return values.numpy(force=True)


def suits_kernels(values: Tensor, work: float) -> bool:
    """Whether our loops beat BLAS at this many multiplications a matrix."""
    plain = values.is_cpu and values.dtype == torch.float32
    return plain and work < LARGE_PRODUCT and "products" not in TURNED_OFF


def stacked_products(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right` for stacks of matrices with equal leading axes, in any memory layout."""
    *lead, height, length = left.shape
    shape = (*lead, height, right.shape[-1])
    out = left.new_empty(shape) if out is None else out
    if right.shape[:-1] != (*lead, length) or out.shape != shape:
        raise ValueError(f"cannot multiply {tuple(left.shape)} by {tuple(right.shape)}")
    fits = suits_kernels(left, height * length * shape[-1]) and left.dtype == right.dtype
    if not (fits and 1 <= len(lead) <= 2 and 1 in out.stride()[-2:]):
        return (
            torch.matmul(left, right, out=out) if out.is_contiguous() else out.copy_(left @ right)
        )
    sides = (left, right, out) if out.stride(-1) == 1 else (right.mT, left.mT, out.mT)
    a, b, c = (_read(side if len(lead) == 2 else side[:, None]) for side in sides)
    spread(partial(kernels.stacks, a, b, c), len(out), length * out.numel() / _WORK_A_VALUE)
    return out


def patch_products(left: Tensor, images: Tensor, pixels: Tensor, out: Tensor) -> None:
    """Fill `out[N, o, k * c]` from `left[N, T, o]`, `images[N, p, c]` and `pixels[T, k]`.

    See `kernels.patch_products`. For the CPU only.
    """
    (records, _, channels), (terms, places) = images.shape, pixels.shape
    outputs = left.shape[2]
    if left.shape[:2] != (records, terms) or out.shape != (records, outputs, places * channels):
        raise ValueError(f"cannot pair {tuple(left.shape)} with {tuple(pixels.shape)} patches")
    arrays = _read(left), _read(images.contiguous()), pixels.contiguous().numpy(), out.numpy()
    spread(partial(kernels.patch_products, *arrays), records, terms * out.numel() / _WORK_A_VALUE)


def cut(
    rows: Indices,
    counts: Indices,
    lengths: Indices | None,
    limit: int,
    device: torch.device,
    most: int = 0,
) -> Iterator[Chunk]:
    """Chunks that cover every client in order, empty ones included, and split no person.

    A chunk has at most `limit` rows, unless it is a single person. No `whole` is below `most`.
    """
    ends = counts.cumsum()
    persons = None if lengths is None else np.append(0, lengths.cumsum())

    def chunk(first: int, start: int, stop: int, sizes: list[int], continues: bool) -> Chunk:
        own, whole = None, max(most, counts[first], *sizes)
        if persons is not None:
            own = np.diff(persons[persons.searchsorted(start) : persons.searchsorted(stop) + 1])
        return Chunk(first, rows[start:stop], sizes, device, continues, own, whole)

    first = start = 0
    while first < len(counts):
        if counts[first] > limit:
            pieces = -(-counts[first] // limit)
            cuts = start + np.arange(pieces + 1) * counts[first] // pieces
            if persons is not None:  # A person who lies across a cut becomes a chunk.
                before = persons[persons.searchsorted(cuts, side="right") - 1]
                cuts = np.union1d(before, persons[persons.searchsorted(cuts)])
            for begin, end in pairwise(cuts.tolist()):
                yield chunk(first, begin, end, [end - begin], begin > start)
            stop = first + 1
        else:
            stop = int(ends.searchsorted(start + limit, side="right"))
            yield chunk(first, start, ends[stop - 1], counts[first:stop].tolist(), False)
        first, start = stop, int(ends[stop - 1])
