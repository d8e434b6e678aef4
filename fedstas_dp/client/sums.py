"""The one path of every sum that leaves a client: draw, clip, add up, and add noise."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedstas_dp.client.contributions import Batch, Contribution
from privacy import Streams, Unprotected
from privacy.core.mechanisms import SumMechanism
from privacy.core.schema import Floats, Ints


@dataclass(frozen=True, eq=False, repr=False)
class Holdings:
    """The private units of some clients, client after client.

    Attributes:
        starts: The first row of each unit.
        lengths: The number of rows in each unit, or None if each unit is one row.
        counts: The number of units at each client.
    """

    inputs: Tensor
    targets: Tensor
    starts: Ints
    lengths: Ints | None
    counts: Ints


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The whole numbers of each range, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


class Sums:
    """The sums of one release, step by step. A release sees its records through this alone.

    Args:
        sizes: Each client's size as released. With noise, only these may set a divisor.
        add_noise: Adds the noise that was paid for, in place.
    """

    def __init__(
        self,
        holdings: Holdings,
        mechanism: SumMechanism,
        sizes: Floats,
        streams: Streams,
        add_noise: Callable[[NDArray[np.floating], Streams], None],
    ) -> None:
        self._holdings, self._mechanism, self._sizes = holdings, mechanism, sizes
        self._streams, self._add_noise = streams, add_noise
        self._owners = np.repeat(np.arange(len(holdings.counts)), holdings.counts)
        self._draws = mechanism.masks(holdings.counts, streams)
        self.steps = mechanism.steps

    def next(self, contribution: Contribution, batch_size: int = 0) -> tuple[Tensor, Floats]:
        """The next step's noisy float32 sums, and the divisors that turn them into means.

        A step always happens, even where the draw is empty. `batch_size` thins the draw further.
        """
        sums, divisors = self.clipped(contribution, batch_size)
        noised = sums.cpu()
        self._add_noise(noised.numpy(), self._streams)
        # Always float32, since the type of the clipped sums can follow the number of rows.
        return noised.to(sums.device, torch.float32), divisors

    def clipped(
        self, contribution: Contribution, batch_size: int = 0, pooled: bool = False
    ) -> tuple[Tensor, Floats]:
        """As `next`, but with no noise yet. Only the site calls this, for a joint sum."""
        held, kept = self._holdings, next(self._draws)
        plain = isinstance(self._mechanism, Unprotected)
        divisors = self._mechanism.rate * self._sizes
        if batch_size and plain:
            kept = self._at_most(batch_size, kept)
        elif batch_size:
            chances = np.minimum(batch_size / divisors, 1)
            kept = kept & self._streams.bernoulli(chances[self._owners], held.counts)
            divisors = np.minimum(divisors, batch_size)
        rows, owners, lengths = held.starts[kept], self._owners[kept], None
        counts = units = np.bincount(owners, minlength=len(held.counts))
        if held.lengths is not None:
            lengths = held.lengths[kept]
            rows = ranges(rows, lengths)
            counts = np.bincount(owners, lengths, len(units)).astype(np.int64)
        batch = Batch(held.inputs, held.targets, rows, counts, lengths, self._streams, pooled)
        sums = contribution(batch, self._mechanism.clip)
        return sums, np.maximum(units, 1) if plain else divisors

    def _at_most(self, size: int, kept: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """A fixed number of each client's kept units, picked by that client's own stream."""
        batch, ends = np.zeros_like(kept), self._holdings.counts.cumsum()
        drawn = np.flatnonzero(kept)
        for client, own in enumerate(np.split(drawn, np.searchsorted(drawn, ends[:-1]))):
            rng = np.random.default_rng(self._streams.below(client, 2**64))
            batch[rng.permutation(own)[:size]] = True
        return batch
