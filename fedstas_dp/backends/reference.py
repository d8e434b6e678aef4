"""The reference back end: plain autograd on one record at a time, summed in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.backends.base import LARGEST_SQUARE, Backend, Indices, clipped
from fedstas_dp.data.fields import parts_of
from fedstas_dp.data.state import KnownDrawError
from fedstas_dp.errors import ModelError


class ReferenceBackend(Backend):
    """Takes any model and loss, since neither ever sees two records at once."""

    name = "reference"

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
        sizes = iter(np.ones_like(rows) if lengths is None else lengths)
        start = 0
        for client, end in enumerate(counts.cumsum()):
            self._model.load_private(weights[client % len(weights)])
            total = sums.new_zeros(self._model.size, dtype=torch.float64)
            while start < end:
                person = rows[start : start + next(sizes)]
                mean = torch.zeros_like(total)
                for row in person:
                    mean += self._usable_gradient(data[0][row], data[1][row])
                total += clipped(mean / len(person), clip)
                start += len(person)
            sums[client] = total

    def _usable_gradient(self, record: Tensor, target: Tensor) -> Tensor | float:
        try:
            loss, gradient = self.gradient(record, target)
        except Exception as error:
            self._warn(error)
            return 0.0
        finite = math.isfinite(loss) and all(part.isfinite().all() for part in parts_of(record))
        return gradient if finite and gradient.dot(gradient) <= LARGEST_SQUARE else 0.0

    def gradient(self, record: Tensor, target: Tensor) -> tuple[float, Tensor]:
        """One record's loss and float64 gradient, at the weights that were loaded last."""
        try:
            return self._gradient(record, target)
        except KnownDrawError:  # Once could be an import, or another thread.
            return self._gradient(record, target)

    def _gradient(self, record: Tensor, target: Tensor) -> tuple[float, Tensor]:
        model = self._model
        with torch.enable_grad(), model.private_state.record():
            outputs = model.record_outputs(record.clone())
            with model.loss_pass():
                loss = model.record_loss(outputs, target.clone())
                parts = torch.autograd.grad(loss, model.private_parameters, materialize_grads=True)
        if any(part.shape != slot.shape for part, slot in zip(parts, model.slots, strict=True)):
            raise ModelError("it changes the shape of a trainable parameter.")
        return loss.item(), torch.cat([part.to_dense().flatten() for part in parts]).double()
