"""The ways to turn private records into clipped sums. Only these read a record.

Each function here returns a `Contribution`. Adding or removing one unit changes one row of its
result, by a vector of length at most `clip`. A unit on which the function raises contributes zero,
since an error would show that the secret draw held it.
"""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.backends import Backend
from fedstas_dp.data.lazy import LazyRecords, by_batch
from fedstas_dp.terminal import progress
from privacy import Streams
from privacy.core.schema import Ints

_CHUNK_VALUES = 1 << 19  # Small enough to stay in the cache.


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """The drawn rows of some clients, client after client and unit after unit.

    Attributes:
        rows: Positions in `inputs` and `targets`.
        counts: How many of the rows each client has.
        lengths: How many of the rows each unit has, or None if each row is a unit.
        pooled: Whether to return one sum over all the clients, and not one for each.
    """

    inputs: Tensor
    targets: Tensor
    rows: Ints
    counts: Ints
    lengths: Ints | None
    streams: Streams
    pooled: bool = False

    @property
    def summed_counts(self) -> Ints:
        """How many of the rows go into each sum."""
        return self.counts.sum(keepdims=True) if self.pooled else self.counts


Contribution = Callable[[Batch, float | None], Tensor]
"""From a batch and a clip norm (None for no clipping) to the sums, one row for each."""


def gradients(backend: Backend, weights: Tensor) -> Contribution:
    """A unit contributes its mean gradient at `weights`, which may have a row for each client."""

    def sums(batch: Batch, clip: float | None) -> Tensor:
        drawn = batch.inputs, batch.targets, batch.rows, batch.summed_counts
        return backend.clipped_sums(weights, *drawn, clip, batch.lengths)

    return sums


def vectors(
    function: Callable[[Tensor, Tensor], Tensor], left: int, right: int = 0, working: int = 0
) -> Contribution:
    """A unit contributes the mean of its records' clipped vectors.

    Args:
        function: Gives a row of `left + right` values for each record, from that record alone.
        right: If above 0, a row stands for the outer product of its two parts.
        working: About how many values the function holds for one record.
    """

    def sums(batch: Batch, clip: float | None) -> Tensor:
        owners, parts = _owners_and_parts(batch)
        total = torch.zeros(len(batch.summed_counts), left, max(right, 1), dtype=torch.float64)
        step = max(1, _CHUNK_VALUES // max(left + right, working, batch.inputs.shape[1:].numel()))
        for start in progress(range(0, len(owners), step), "Summing over the records"):
            chunk = slice(start, start + step)
            rows = torch.from_numpy(batch.rows[chunk])
            values = _of_records(function, batch, rows, left + right, 0)
            first, second = values.split([left, right], 1)
            norms = first.norm(dim=1) * (second.norm(dim=1) if right else 1)
            factors = _clip_factors(norms, clip) * parts[chunk]
            first = first.nan_to_num(0, 0, 0).mul_(factors[:, None])
            if not right:
                total[:, :, 0].index_add_(0, owners[chunk], first)
                continue
            clients, sizes = (part.tolist() for part in owners[chunk].unique(return_counts=True))
            sides = first.split(sizes), second.nan_to_num(0, 0, 0).split(sizes)
            for client, ours, theirs in zip(clients, *sides, strict=True):
                total[client].addmm_(ours.T, theirs)
        return total.flatten(1)

    return sums


def of_labels(contribution: Contribution) -> Contribution:
    """The same contribution, faster, if its function takes only one label from each record."""

    def sums(batch: Batch, clip: float | None) -> Tensor:
        if isinstance(batch.inputs, LazyRecords) and batch.inputs.in_memory and len(batch.rows):
            labels = batch.inputs[batch.rows].labels()
            batch = replace(batch, inputs=labels, targets=labels, rows=np.arange(len(labels)))
        return contribution(batch, clip)

    return sums


def histograms(function: Callable[[Tensor, Tensor], Tensor], count: int, bins: int) -> Contribution:
    """A record adds `clip / sqrt(count)` to one bin of each histogram, and a unit their mean.

    `function` gives `count` bin numbers for each record, from that record alone. A number that
    names no bin adds nothing.
    """

    def sums(batch: Batch, clip: float | None) -> Tensor:
        owners, parts = _owners_and_parts(batch)
        total = torch.zeros(len(batch.summed_counts) * count * bins, dtype=torch.float64)
        step = max(1, _CHUNK_VALUES // max(count, batch.inputs.shape[1:].numel()))
        for start in range(0, len(owners), step):
            chunk = slice(start, start + step)
            rows = torch.from_numpy(batch.rows[chunk])
            chosen = _of_records(function, batch, rows, count, -1)
            valid = (chosen >= 0) & (chosen < bins)
            starts = (owners[chunk, None] * count + torch.arange(count)) * bins
            places = starts + chosen.where(valid, 0).long()
            total.index_add_(0, places.flatten(), (parts[chunk, None] * valid).flatten())
        return total.view(-1, count * bins).mul_((clip or 1) * (1 - 1e-9) / math.sqrt(count))

    return sums


def whole_clients(function: Callable[[Batch, Ints], Tensor], width: int) -> Contribution:
    """A client is one unit, and contributes one clipped vector.

    `function` is given the batch and the positions of consecutive clients among those that have
    rows in it. It returns a row for each of them, from that client's rows alone.
    """

    def sums(batch: Batch, clip: float | None) -> Tensor:
        present = np.flatnonzero(batch.counts)
        if batch.lengths is None or len(batch.lengths) != len(present):
            raise ValueError("a client's whole update is bounded only where a client is one unit")
        total = torch.zeros(len(batch.summed_counts), width, dtype=torch.float64)
        if len(present):
            values = _or_missing(lambda own: function(batch, own), present, width, 0)
            values = values.nan_to_num(0, 0, 0) * _clip_factors(values.norm(dim=1), clip)[:, None]
            total.index_add_(0, torch.from_numpy(present * (not batch.pooled)), values)
        return total

    return sums


def _of_records(
    function: Callable[[Tensor, Tensor], Tensor],
    batch: Batch,
    rows: Tensor,
    width: int,
    missing: int,
) -> Tensor:
    def of(own: Tensor) -> Tensor:
        return by_batch(function, width, batch.inputs[own], batch.targets[own], missing)

    return _or_missing(of, rows, width, missing)


def _or_missing(function: Callable[[Any], Tensor], items: Any, width: int, missing: int) -> Tensor:
    """A float64 row of the function's for each item, or of `missing` where it raises."""
    try:
        return function(items).detach().cpu().double().reshape(len(items), width)
    except Exception as error:
        if len(items) == 1:
            with suppress(Warning):  # Under `-W error` too.
                warnings.warn(f"A unit contributes zero, after this error: {error}", stacklevel=1)
            return torch.full((1, width), missing, dtype=torch.float64)
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return torch.cat([_or_missing(function, half, width, missing) for half in halves])


def _owners_and_parts(batch: Batch) -> tuple[Tensor, Tensor]:
    """For each row, the sum that it goes into, and its part of its unit."""
    counts, lengths = batch.summed_counts, batch.lengths
    parts = np.ones(len(batch.rows)) if lengths is None else np.repeat(1 / lengths, lengths)
    return torch.from_numpy(np.repeat(np.arange(len(counts)), counts)), torch.from_numpy(parts)


def _clip_factors(norms: Tensor, clip: float | None) -> Tensor:
    """What brings float64 vectors of these norms within `clip`. It is 0 if a norm is not finite."""
    factors = torch.ones_like(norms) if clip is None else (clip * (1 - 1e-9) / norms).clamp_(max=1)
    return factors.where(norms.isfinite(), 0)
