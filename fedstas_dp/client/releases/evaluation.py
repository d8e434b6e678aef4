"""The counts from which the server scores the final model."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedstas_dp.backends.precision import full_precision
from fedstas_dp.backends.separate import by_record_or_zero
from fedstas_dp.client.contributions import vectors
from fedstas_dp.client.releases.base import Release
from fedstas_dp.protocol.outputs import log_probabilities
from fedstas_dp.protocol.requests import MOST_LOG_LOSS, EvaluationRequest, count_weights
from privacy.report import EVALUATION


class EvaluationRelease(Release[EvaluationRequest]):
    """Runs the model in evaluation mode on one record at a time, and counts its outcome."""

    def prepare(self) -> None:
        request, self._model = self.request, self.task.evaluating(self.weights)
        self.held_out = request.channel == EVALUATION
        self._knots = torch.tensor(request.knots, dtype=torch.float64)
        layout = request.channel, request.reading, self.task.outputs, len(request.knots)
        self._weights = torch.tensor(count_weights(*layout), dtype=torch.float64)
        self.width = len(self._weights)
        self.contribution = vectors(self._counts, self.width, working=self.task.outputs)

    def _counts(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """A row for each record. It is not finite, and so counts as zero, if the model fails."""
        with torch.no_grad(), full_precision(inputs.device):
            rows = by_record_or_zero(self._outputs, self.task.outputs + 1, inputs).cpu().double()
        outputs, targets = rows[:, 1:], targets.cpu().reshape(len(rows))
        count = self._deviations if self.request.reading == "value" else self._outcomes
        usable = (rows[:, 0] == 1) & rows.isfinite().all(1) & targets.isfinite()
        return torch.where(usable[:, None], count(outputs, targets) * self._weights, torch.nan)

    def _outputs(self, record: Tensor) -> Tensor:
        """A 1, which marks a record that did not raise, and then the record's outputs."""
        outputs = self._model.record_outputs(record).reshape(self.task.outputs).float()
        return torch.cat([outputs.new_ones(1), outputs])

    def _deviations(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self.held_out:
            return _spread(targets.double(), self._knots)
        centre, radius = self._knots.mean(), (self._knots[-1] - self._knots[0]) / 2
        target, predicted = (
            ((values - centre) / radius).clamp(-1, 1)
            for values in (targets.double(), outputs[:, 0])
        )
        error = (predicted - target).clamp(-1, 1)
        parts = torch.ones_like(error), target, predicted, 2 * target**2 - 1, 2 * error**2 - 1
        return torch.stack(parts, 1)

    def _outcomes(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logs = log_probabilities(outputs, self.request.reading)
        classes = logs.shape[1]
        labels = targets.nan_to_num().long().clamp(0, classes - 1)
        if classes == 2:  # A label between 0 and 1 counts in part for each class.
            chances, happened = logs[:, 1].exp(), targets.double()
            known = (targets >= 0) & (targets <= 1)
        else:
            chances, happened = logs.amax(1).exp(), (logs.argmax(1) == labels).double()
            known = labels == targets
        counts = _spread(chances, self._knots.sigmoid())
        if not self.held_out:
            return counts
        parts = [counts * (1 - happened[:, None]), counts * happened[:, None]]
        if classes > 2:
            losses = -logs.gather(1, labels[:, None]) / MOST_LOG_LOSS
            parts += [one_hot(labels, classes), losses.clamp(0, 1)]
        return torch.cat(parts, 1) * known[:, None]


def _spread(values: Tensor, knots: Tensor) -> Tensor:
    """Split each value's count of 1 between the knots on either side, keeping its mean."""
    values = values.nan_to_num().clamp(knots[0], knots[-1])
    upper = torch.bucketize(values, knots).clamp(1, len(knots) - 1)[:, None]
    part = (values[:, None] - knots[upper - 1]) / (knots[upper] - knots[upper - 1])
    counts = values.new_zeros(len(values), len(knots))
    return counts.scatter_(1, upper, part).scatter_(1, upper - 1, 1 - part)
