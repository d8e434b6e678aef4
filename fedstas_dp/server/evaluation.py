"""Scores a model on public data."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.errors import ConfigError, DataError
from fedstas_dp.protocol.outputs import Reading, log_probabilities
from fedstas_dp.server.scores import calibration, warning
from privacy.report.performance import CalibrationPoint, Performance, Score

NOT_FINITE = "The run diverged: the model's weights or outputs are not finite."

Metric = Callable[[Tensor, Tensor], float]
"""`metric(outputs, targets)`, on the whole evaluation set."""

log = logging.getLogger(__name__)


class Evaluation:
    """The loss, the scores that suit the task and the user's own metrics, on public data.

    The constructor scores the first weights, so that a bad set, loss or metric fails before any
    budget is spent.

    Args:
        forward: `forward(weights, inputs)` gives the model's outputs in evaluation mode.
        losses: `losses(outputs, targets)` gives one value for each record.
        test: Inputs as the model takes them, and targets. With None, there are no scores.
        weights: The first weights.
        classification: Whether integer targets are classes.
        metrics: Further scores by name. Each is given the outputs and targets on the CPU.
        like: Synthetic records, which show what the outputs stand for if there is no `test`.

    Attributes:
        reading: What the outputs stand for, if they are one prediction for each record.
    """

    def __init__(
        self,
        forward: Callable[[Tensor, Tensor], Tensor],
        losses: Callable[[Tensor, Tensor], Tensor],
        test: tuple[Tensor, Tensor] | None,
        weights: Tensor,
        *,
        classification: bool = True,
        metrics: Mapping[str, Metric] | None = None,
        like: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self._forward, self._losses, self._metrics = forward, losses, dict(metrics or {})
        self.majority: float | None = None
        """The accuracy of always guessing the most common class, where there is an accuracy."""
        if taken := {"accuracy", "loss"} & set(self._metrics):
            raise ConfigError(f"The metric name {taken.pop()!r} is built in. Choose another.")
        self._inputs = None
        self.reading: Reading | None = None
        if test is None:
            with suppress(Exception):  # A model need not work in evaluation mode to be trained.
                if like:
                    outputs = forward(weights, like[0])
                    self.reading = self._reading(
                        outputs, like[1].to(outputs.device), classification
                    )
            if self._metrics:
                raise ConfigError("Metrics need public evaluation data, and this run has none.")
            return
        self._inputs, targets = test
        if not 0 < len(targets) == len(self._inputs):
            raise DataError(
                f"The evaluation data has {len(self._inputs)} records and {len(targets)} targets."
            )
        try:
            outputs = self.outputs(weights)
            self._targets = targets.to(outputs.device)
            self._counted = torch.ones_like(self._targets, dtype=torch.bool)
            losses(outputs.clone(), self._targets)
            self._predict = self._decision_rule(outputs, classification)
            self.reading = self._reading(outputs, self._targets, bool(self._predict))
            if self.reading != "value" and not self._predict:
                self.reading = None  # The targets are soft labels.
        except Exception as error:
            raise DataError(
                f"The model or loss fails in evaluation mode, on the evaluation data: {error}"
            ) from error
        if not self._counted.any():
            raise DataError("Every label of the evaluation data is padding.")
        if self._predict:
            labels = self._targets[self._counted]
            self.majority = int(labels.unique(return_counts=True)[1].max()) / len(labels)
        for name in self._metrics:
            try:
                self._measure(name, outputs)
            except Exception as error:
                raise ConfigError(
                    f"The metric {name!r} must take (outputs, targets) and return one number, but "
                    f"it fails on the evaluation data: {error}"
                ) from error

    def outputs(self, weights: Tensor) -> Tensor:
        """The model's outputs for the evaluation data."""
        if self._inputs is None:
            raise ConfigError("This run has no public evaluation data.")
        return self._forward(weights, self._inputs)

    def scores(self, weights: Tensor, centre: float = 0, scale: float = 1) -> dict[str, float]:
        """Each score that applies. One that is not finite, or a metric that raises, is left out.

        "accuracy" is over all labels that are not padding. "loss" is the mean over the records that
        have such a label. `centre` and `scale` turn a target into the label's units.
        """
        if self._inputs is None:
            return {}
        outputs, counted, scores = self.outputs(weights), self._counted, {}
        if self._predict:
            right = (self._predict(outputs) == self._targets) & counted
            scores["accuracy"] = int(right.sum()) / int(counted.sum())
        losses = self._losses(outputs.clone(), self._targets)
        scores["loss"] = float(losses[counted.reshape(len(losses), -1).any(1)].double().mean())
        if self.reading and outputs.shape[1:].numel() <= 2:
            named = self._task_scores(outputs, centre, scale)[0]
            scores |= {name: value for name, (value, _) in named.items()}
        for name in self._metrics:
            try:
                scores[name] = self._measure(name, outputs)
            except Exception as error:
                log.warning("The metric %r failed, and is left out: %s", name, error)
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    def performance(self, weights: Tensor, centre: float, scale: float) -> Performance | None:
        """The scores that a private evaluation gives, computed exactly, if they apply."""
        if self._inputs is None or self.reading is None:
            return None
        outputs, units = self.outputs(weights), int(self._counted.sum())
        named, curve = self._task_scores(outputs, centre, scale)
        if not np.isfinite([value for value, _ in named.values()]).all():
            return Performance(data="public", units=units, warning=NOT_FINITE)
        points: tuple[CalibrationPoint, ...] = ()
        loss, constant = np.array(named.get("log_loss") or named["rmse"])[:, None]
        if curve is None:
            verdict = warning(loss**2, constant**2)
        else:
            accuracy = self.scores(weights)["accuracy"]
            named["accuracy"], lead = (accuracy, self.majority), accuracy - (self.majority or 0)
            verdict = warning(loss, constant, lead)
            chances, happened = (values.cpu().double().numpy() for values in curve)
            bins = np.searchsorted(np.quantile(chances, np.arange(1, 100) / 100), chances)
            parts = np.ones(len(bins)), happened, chances
            points = calibration(*np.array([[np.bincount(bins, part)] for part in parts], float))
        scores = {name: Score(value=v, constant=constant) for name, (v, constant) in named.items()}
        return Performance(
            data="public", units=units, scores=scores, calibration=points, warning=verdict
        )

    def _task_scores(
        self, outputs: Tensor, centre: float, scale: float
    ) -> tuple[dict[str, tuple[float, float | None]], tuple[Tensor, Tensor] | None]:
        """Scores beside the best constant's and, for classes, each chance and what happened."""
        assert self.reading
        counted, targets = self._counted.flatten(), self._targets.flatten()
        if not counted.all():
            outputs, targets = outputs[counted], targets[counted]
        named: dict[str, tuple[float, float | None]] = {}
        if self.reading == "value":
            predicted, true, curve = outputs.flatten().double(), targets.double(), None
            error, variance = float((predicted - true).square().mean()), float(true.var(False))
            named["rmse"] = scale * math.sqrt(error), scale * math.sqrt(variance)
            if variance:
                named["r2"] = 1 - error / variance, 0.0
        else:
            logs, labels = log_probabilities(outputs, self.reading), targets.long()
            entropy = float(torch.special.entr(labels.bincount().double() / len(labels)).sum())
            loss = -float(logs.gather(1, labels[:, None]).mean())
            if logs.shape[1] > 2:
                best, likeliest = logs.max(1)
                return {"log_loss": (loss, entropy)}, (best.exp(), likeliest == labels)
            curve = predicted, true = logs[:, 1].exp(), labels.double()
            if entropy:
                margins = (logs[:, 1] - logs[:, 0]).cpu().numpy()
                named["auc"] = _auc(margins, (labels == 1).cpu().numpy()), 0.5
            named["log_loss"] = loss, entropy
        for name, values in (("mean_prediction", predicted), ("mean_outcome", true)):
            named[name] = centre + scale * float(values.mean()), None
        return named, curve

    def _reading(self, outputs: Tensor, targets: Tensor, classes: bool) -> Reading | None:
        """Ask the loss what a single output stands for, from what it costs against a target of 0.

        A probability or value of 0 costs nothing, and a logit of 0 costs a lot. Class weights scale
        both losses alike, so they do not change the answer.
        """
        if targets.numel() != len(targets):
            return None
        if outputs.numel() != len(outputs):
            return self._class_reading(outputs, targets) if classes and outputs.dim() == 2 else None
        at_zero, at_half = (
            float(self._losses(torch.full_like(outputs[:1], value), torch.zeros_like(targets[:1])))
            for value in (0.0, 0.5)
        )
        if classes:
            return "logits" if 0.01 * at_half < at_zero < at_half else "probability"
        if at_zero == 0:
            return "value"
        logistic = math.isclose(at_half / at_zero, math.log2(1 + math.exp(0.5)), rel_tol=1e-3)
        return "logits" if logistic else None

    def _class_reading(self, outputs: Tensor, targets: Tensor) -> Reading:
        """Outputs that add up to 1 are probabilities, unless the loss ignores a shift of them."""
        if (outputs < 0).any() or not ((outputs.sum(1) - 1).abs() < 1e-3).all():
            return "logits"
        with suppress(Exception):  # A loss may refuse a probability above 1.
            plain, shifted = (self._losses(outputs + shift, targets) for shift in (0, 1))
            if torch.allclose(plain, shifted, rtol=1e-4):
                return "logits"
        return "probability"

    def _measure(self, name: str, outputs: Tensor) -> float:
        copies = (values.to("cpu", copy=True) for values in (outputs, self._targets))
        return float(self._metrics[name](*copies))

    def _decision_rule(
        self, outputs: Tensor, classification: bool
    ) -> Callable[[Tensor], Tensor] | None:
        """The function from outputs to classes, or None where the outputs stand for no classes."""
        targets = self._targets
        if outputs.numel() == targets.numel() == len(targets):
            if not ((targets == 0) | (targets == 1)).all():
                return None
            threshold = 0.5 * (self._reading(outputs, targets, True) == "probability")
            return lambda values: (values > threshold).reshape(targets.shape)
        if not classification:
            return None
        if outputs.dim() == 2 and targets.numel() == len(targets):
            self._counted = targets >= 0
            return lambda values: values.argmax(1).reshape(targets.shape)
        return self._token_rule(outputs) if outputs.dim() == targets.dim() + 1 else None

    def _token_rule(self, outputs: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Ask the loss where the classes lie, and which labels are padding.

        At equal outputs, its gradient is least at each label's class, and zero along the class
        axis of a label that it ignores.
        """
        with torch.enable_grad():
            equal = torch.full_like(outputs, 0.5, requires_grad=True)
            (slopes,) = torch.autograd.grad(self._losses(equal.clone(), self._targets).sum(), equal)
        for axis in (1, -1):
            if slopes.select(axis, 0).shape == self._targets.shape:
                counted = slopes.ne(0).any(axis)
                if (slopes.argmin(axis) == self._targets)[counted].all():
                    self._counted = counted
                    return lambda values: values.argmax(axis)
        return None


def _auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive record scores above a negative one. A tie counts as half."""
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / (2 * len(negatives)))
