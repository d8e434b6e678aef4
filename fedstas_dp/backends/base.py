"""What every back end does. None lets a model or loss mix one record with another."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedstas_dp.backends.flat import FlatModel
from fedstas_dp.backends.precision import full_precision
from fedstas_dp.data.lazy import LazyRecords, Record, alike, form, stacked
from fedstas_dp.errors import ModelError

Indices = NDArray[np.int64]

CHUNK_VALUES = 3 << 22
"""About how many float32 values a back end works on at once, whatever the batch."""
MARGIN = 1e-4
"""Gradients are clipped this much of the clip norm below it, to leave room for rounding."""
FLOAT32_ROWS = 128
"""Rounding in a float32 sum of more rows than this could use up the margin."""
LARGEST_SQUARE = torch.finfo(torch.float32).max
_CLIP_RANGE = (1e-12, 1e12)
_WEIGHT_GROWTH = 1000

log = logging.getLogger(__name__)


class Backend:
    """Computes per-record gradients and their clipped sums. It draws nothing and adds no noise."""

    name: str
    thread_safe = False
    """Whether several threads may use it at once."""
    views = 1
    """How many times each row is read. Its gradients are averaged before they are clipped."""

    def __init__(self, model: FlatModel, inputs: Tensor, activations: int) -> None:
        """`inputs` are synthetic, and one's forward pass keeps about `activations` values."""
        self._model = model
        self.outputs = model.forward_private(model.initial(), inputs[:1]).numel()
        """How many outputs the model gives for one record."""
        self.record_values = 2 * activations + model.size
        """About how many values one record's forward and backward passes keep."""
        self._input_values = max(1, inputs[:1].numel())
        room = max(CHUNK_VALUES // 4, 2 * (model.size + model.frozen_size))
        model.pass_values = self._input_values * max(1, room // activations)
        self._weight_limit = _WEIGHT_GROWTH * max(1.0, float(model.initial().abs().max()))
        self._warned = False

    def clipped_sums(
        self,
        weights: Tensor,
        inputs: Tensor,
        targets: Tensor,
        rows: Indices,
        counts: Indices,
        clip: float | None,
        lengths: Indices | None = None,
    ) -> Tensor:
        """Each client's sum of clipped gradients, as a new contiguous `[C, P]`.

        A row's gradient counts as zero if its input, loss or gradient is not finite, if its squared
        norm overflows float32, or if reading it, the model or the loss raises.

        The result is float32, or float64 if a client has more than `FLOAT32_ROWS` rows. The type
        thus depends on private data: add the noise first, and then cast to a fixed type.

        Args:
            weights: `[P]`, shared by the clients, or `[C, P]`.
            inputs: Records on the first axis, or `LazyRecords`.
            targets: Their targets.
            rows: Indexes `inputs` and `targets`, client after client.
            counts: How many of `rows` belong to each client.
            clip: The most that a record or person adds, in L2 norm. None gives plain sums.
            lengths: Splits `rows` into persons. A person's gradients are averaged, and the average
                is clipped.
        """
        size = self._model.size
        if weights.shape not in ((size,), (len(counts), size)):
            raise ValueError(f"weights must have shape ({size},) or ({len(counts)}, {size}).")
        if counts.sum() != len(rows) or counts.min(initial=0) < 0:
            raise ValueError("counts must be non-negative and add up to the number of rows.")
        if clip is not None and not _CLIP_RANGE[0] <= clip <= _CLIP_RANGE[1]:
            raise ValueError(f"clip must lie in {_CLIP_RANGE}, not {clip}.")
        if lengths is not None:
            whole = np.isin(counts.cumsum(), np.append(0, lengths.cumsum())).all()
            if not whole or lengths.sum() != len(rows) or lengths.min(initial=1) < 1:
                raise ValueError("lengths must be positive and add up to each client's count.")
        if self.views > 1:
            lengths = self.views * (np.ones_like(rows) if lengths is None else lengths)
            rows, counts = rows.repeat(self.views), counts * self.views
        dtype = torch.float64 if counts.max(initial=0) > FLOAT32_ROWS else torch.float32
        sums = torch.empty(len(counts), size, dtype=dtype, device=self._model.device)
        with full_precision(sums.device):
            weights = weights.detach().float().view(-1, size)
            if isinstance(inputs, LazyRecords):
                units = _read_units(inputs, rows, counts, lengths)
                self._add_units(sums.zero_(), weights, units, clip, counts.max(initial=0))
            else:
                self._fill(sums, weights, (inputs, targets), rows, counts, clip, lengths)
        return sums

    def rounds_alike(self, rows: Indices) -> NDArray[np.bool_]:
        """Which clients, of so many rows, can share a call with no change even to the rounding."""
        return np.zeros(len(rows), bool)

    def _add_units(
        self,
        sums: Tensor,
        weights: Tensor,
        units: Iterable[tuple[int, list[Record | None]]],
        clip: float | None,
        whole: int,
    ) -> None:
        """Add each unit's clipped mean gradient to its client's sum. Like shapes share a pass."""

        def uniform() -> Iterator[tuple[int, list[Record]]]:
            for client, records in units:
                usable = [record for record in records if record]
                if len(usable) == len(records) and len(set(map(form, usable))) == 1:
                    yield client, usable
                elif usable:  # A person whose rows cannot be stacked.
                    total = sums.new_zeros(1, sums.shape[1], dtype=torch.float64)
                    own = weights[client % len(weights)][None]
                    self._add_units(total, own, ((0, [r]) for r in usable), None, len(usable))
                    sums[client] += clipped(total[0] / len(records), clip)

        for group in alike(uniform()):
            inputs, targets = stacked([record for _, records in group for record in records])
            lengths = np.array([len(records) for _, records in group])
            owners = np.repeat([client for client, _ in group], lengths)
            clients, counts = np.unique(owners, return_counts=True)
            part, at = sums.new_empty(len(clients), sums.shape[1]), torch.from_numpy(clients)
            own = weights if len(weights) == 1 else weights[at]
            data, rows = (inputs.to(sums.device), targets.to(sums.device)), np.arange(len(owners))
            persons = lengths if lengths.max() > 1 else None
            self._fill(part, own, data, rows, counts, clip, persons, whole)
            sums.index_add_(0, at.to(sums.device), part)

    def _fill(
        self,
        sums: Tensor,
        weights: Tensor,
        data: tuple[Tensor, Tensor],
        rows: Indices,
        counts: Indices,
        clip: float | None,
        lengths: Indices | None,
        whole: int = 0,
    ) -> None:
        """Overwrite `sums`, from checked arguments. `weights` is `[C or 1, P]`.

        If these sums are parts of larger ones, `whole` is the most rows in one of those.
        """
        raise NotImplementedError

    def output_gradients(
        self, weights: Tensor, inputs: Tensor, targets: Tensor, guess: Tensor | None = None
    ) -> Tensor:
        """Each record's gradient of its loss at the model's outputs, as `[N, outputs]`.

        It is zero where it or the loss is not finite, or where the model or loss raises. Records
        of other lengths than the synthetic ones are wrapped round to that width. With `guess`,
        those outputs stand for every record's, and the model is not run.
        """
        device = self._model.device
        result = torch.zeros(len(inputs), self.outputs, device=device)
        step = max(1, self._model.pass_values // max(1, inputs[:1].numel()))
        step = step if guess is None else max(1, len(inputs))
        waiting = [(start, min(start + step, len(inputs))) for start in range(0, len(inputs), step)]
        while waiting:
            start, stop = waiting.pop()
            try:
                with full_precision(device), torch.enable_grad():
                    if guess is None:
                        outputs = self._outputs(weights, inputs[start:stop]).requires_grad_()
                    else:
                        outputs = guess.repeat(stop - start, 1).requires_grad_()
                    losses = self._model.losses(outputs.clone(), targets[start:stop].to(device))
                    part = torch.autograd.grad(losses.sum(), outputs)[0].reshape(stop - start, -1)
                kept = losses.isfinite() & part.isfinite().all(1)
                if part.shape[1] != self.outputs:
                    part = torch.nn.functional.pad(part, (0, -part.shape[1] % self.outputs))
                    part = part.view(len(part), -1, self.outputs).sum(1)
                result[start:stop] = part.masked_fill(~kept[:, None], 0)
            except Exception as error:
                if stop - start == 1:
                    self._warn(error)
                else:
                    waiting += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
        return result

    def _outputs(self, weights: Tensor, inputs: Tensor) -> Tensor:
        return self._model.forward_private(weights, inputs)

    def check_weights(self, weights: Tensor) -> None:
        """Raise ModelError for weights that a site should not accept. It reads no record.

        Products are rounded differently in batches of different sizes. Huge weights magnify that,
        until adding one record changes the gradients of the others.
        """
        if not weights.abs().max() <= self._weight_limit:
            raise ModelError(
                f"A weight is not finite, or beyond {self._weight_limit:g}, where rounding could "
                "break the bound on a record's influence. Scale the data or lower the learning "
                "rate."
            )

    def _warn(self, error: Exception) -> None:
        """Tell the data holder. Raising would reveal that a secret draw held this record."""
        if not self._warned:
            log.warning("The model or loss fails on a record, which contributes zero: %s", error)
        self._warned = True


def _read_units(
    records: LazyRecords, rows: Indices, counts: Indices, lengths: Indices | None
) -> Iterator[tuple[int, list[Record | None]]]:
    """Each unit's client, and its records as they are read."""
    records.find_generators(rows)
    sizes = np.ones_like(rows) if lengths is None else lengths
    owners = np.repeat(np.arange(len(counts)), counts).tolist()
    for stop, size in zip(sizes.cumsum().tolist(), sizes.tolist(), strict=True):
        yield owners[stop - 1], [records.read(row) for row in rows[stop - size : stop]]


def clipped(gradient: Tensor, clip: float | None) -> Tensor:
    """A float64 vector, scaled down if its norm is over the clip norm less the margin."""
    if clip is None:
        return gradient
    bound = clip * (1 - MARGIN)
    return gradient * (bound / max(bound, float(gradient.norm())))
