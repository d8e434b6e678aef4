"""The sketch: a client's mean gradient, reduced, clipped for each unit, noised and compressed."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.client.contributions import gradients, of_labels, vectors
from fedstas_dp.client.releases.base import Release, Values
from fedstas_dp.client.sums import Sums
from fedstas_dp.protocol.requests import MAX_SKETCH_WIDTH, SketchRequest
from fedstas_dp.selection import squeeze


class SketchRelease(Release[SketchRequest]):
    """The gradient of all weights, or at the outputs, which is the gradient of an output bias."""

    def prepare(self) -> None:
        task = self.task
        if self.request.of == "gradient":
            self.width, self.contribution = task.model.size, gradients(task.backend, self.weights)
            self.work = task.backend.record_values
        else:
            self.width = min(task.outputs, MAX_SKETCH_WIDTH)
            self._guess = task.first_guess(self.weights) if self.request.round == 1 else None
            self.contribution = vectors(self._at_outputs, self.width, working=task.outputs)
            if self._guess is not None:
                self.contribution = of_labels(self.contribution)

    def reply(self, sums: Sums) -> Values:
        total, divisors = sums.next(self.contribution)
        means = total.cpu().numpy()
        means /= divisors[:, None].astype(np.float32)
        if not 0 < self.request.centroids < self.width:
            return means, None
        return squeeze(np.nan_to_num(means, copy=False), self.request.centroids)

    def _at_outputs(self, inputs: Tensor, targets: Tensor) -> Tensor:
        values = self.task.backend.output_gradients(
            self.weights, inputs, targets, self._guess
        ).cpu()
        if values.shape[1] == self.width:
            return values
        buckets, signs = _projection(values.shape[1])
        return values.new_zeros(len(values), self.width).index_add_(1, buckets, values * signs)


@lru_cache(maxsize=1)
def _projection(outputs: int) -> tuple[Tensor, Tensor]:
    """A public count sketch: each output goes to one bucket, with a sign."""
    rng = np.random.default_rng(0)
    signs = rng.choice(np.array([-1, 1], np.float32), outputs)
    return torch.from_numpy(rng.integers(MAX_SKETCH_WIDTH, size=outputs)), torch.from_numpy(signs)
