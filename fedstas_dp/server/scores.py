"""Scores from counts, and the error that noise on the counts gives them. See docs/evaluation.md.

Each function of counts takes a row for the released counts, followed by any rows of noisy copies.
"""

import numpy as np
from scipy.special import expit, log_ndtr, ndtri_exp, xlogy

from fedstas_dp.protocol.requests import MOST_LOG_LOSS
from privacy.core.schema import Floats
from privacy.report.performance import CalibrationPoint, Performance, Score

_COPIES = 2000
_TINY = 1e-9
_LEAST_COUNT = 3  # in standard deviations of its noise, for a count to be divided by
_MOST_POINTS = 10
_LEVELS = np.array([0.025, 0.1587, 0.5, 0.8413, 0.975])
_UNKNOWN = "The noise leaves it open whether the model is better than a constant."


def with_copies(counts: Floats, noise: Floats) -> Floats:
    """The counts, and below them copies that have been given the same noise once more."""
    draws = np.random.default_rng(0).standard_normal((_COPIES, len(counts)))
    return np.vstack([counts, counts + draws * noise])


def of_classes(counts: Floats, knots: Floats) -> Performance:
    """The scores of a classifier, from counts in the layout of `count_weights`."""
    no, yes, rest = np.split(counts, [len(knots), 2 * len(knots)], axis=1)
    negatives, positives = no.sum(1), yes.sum(1)
    if not _is_clear(units := negatives + positives):
        return _too_few(units)
    scores, remarks = {}, []
    if rest.size:
        shares = rest[:, :-1] / rest[:, :-1].sum(1, keepdims=True)
        accuracy, loss = positives / units, rest[:, -1] * MOST_LOG_LOSS / units
    else:
        shares = np.column_stack([negatives, positives]) / units[:, None]
        accuracy = np.where(knots > 0, yes, no).sum(1) / units
        loss = (no @ np.logaddexp(0, knots) + yes @ np.logaddexp(0, -knots)) / units
        if _is_clear(positives) and _is_clear(negatives):
            pairs = positives * negatives
            auc = (yes * (no.cumsum(1) - no / 2)).sum(1) / pairs
            # The order of two records at one knot is lost, and the interval allows for that.
            tied = np.clip((yes[0] * no[0]).sum() / pairs[0], 0, 1)
            scores["auc"] = _score(auc, 0, 1, 0.5, slack=tied**2 / 2)
        else:
            remarks.append("One class has too few held-out rows, beside the noise, for an AUC.")
    shares = shares.clip(_TINY, 1)
    entropy = -xlogy(shares, shares).sum(1)
    scores["accuracy"] = _score(accuracy, 0, 1, shares[0].max())
    # Moving a record to the knots on either side raises its loss by about this much at most.
    rounding = (no + yes)[0] @ (expit(knots) * expit(-knots)) * np.diff(knots).max() ** 2 / 8
    slack = 0 if rest.size else abs(rounding) / units[0]
    scores["log_loss"] = _score(loss, 0, np.inf, entropy[0], slack)
    if not rest.size:
        scores["mean_prediction"] = _score((no + yes) @ expit(knots) / units, 0, 1)
        scores["mean_outcome"] = _score(positives / units, 0, 1)
    verdict = warning(loss, entropy, accuracy - shares.max(1))
    ranks = "auc" in scores and (scores["auc"].interval or (0,))[0] > 0.5
    return Performance(
        data="holdout",
        units=units[0],
        scores=scores,
        calibration=calibration(no + yes, yes, (no + yes) * expit(knots)),
        remarks=tuple(remarks),
        warning=None if ranks and verdict == _UNKNOWN else verdict,
    )


def of_values(counts: Floats, knots: Floats) -> Performance:
    """The scores of a regression, from counts in the layout of `count_weights`."""
    if not _is_clear(units := counts[:, 0]):
        return _too_few(units)
    centre, radius = knots.mean(), (knots[-1] - knots[0]) / 2
    target, predicted, squares, errors = (counts[:, 1:] / units[:, None]).T
    variance, errors = (squares + 1) / 2 - target**2, (errors + 1) / 2
    rmse, spread = (radius * np.sqrt(_quantiles(values, 0, 1)) for values in (errors, variance))
    scores = {"rmse": _stated(rmse, spread[2], noisy=len(counts) > 1)}
    remarks = [
        f"For these scores, labels and predictions are cut to the range from {knots[0]:.4g} to "
        f"{knots[-1]:.4g}, and errors to {radius:.4g}. A few extreme labels can make the "
        "uncut RMSE larger than its interval, and the uncut R2 smaller."
    ]
    if _is_clear(variance):
        scores["r2"] = _score(1 - errors / variance.clip(_TINY), -np.inf, 1, 0.0)
    else:
        remarks.append("The label's variance is too small, beside the noise, for an R2.")
    scores["mean_prediction"] = _score(centre + radius * predicted, knots[0], knots[-1])
    scores["mean_outcome"] = _score(centre + radius * target, knots[0], knots[-1])
    return Performance(
        data="holdout",
        units=units[0],
        scores=scores,
        remarks=tuple(remarks),
        warning=warning(errors, variance),
    )


def calibration(units: Floats, happened: Floats, predicted: Floats) -> tuple[CalibrationPoint, ...]:
    """A calibration curve from sums by bin. Neighbours are joined until a group is large enough."""
    least, points, start = units[0].sum() / _MOST_POINTS * (1 - _TINY), [], 0

    def is_enough(group: slice) -> bool:
        size = units[:, group].sum(1)
        return bool(size[0] >= least and size[0] > 2 * _LEAST_COUNT * size.std())

    for stop in range(1, units.shape[1] + 1):
        if stop == units.shape[1] or (is_enough(np.s_[start:stop]) and is_enough(np.s_[stop:])):
            size, true, chance = (s[:, start:stop].sum(1) for s in (units, happened, predicted))
            mean, observed = np.clip(chance[0] / size[0], 0, 1), _score(true / size, 0, 1)
            points.append(CalibrationPoint(predicted=mean, observed=observed, units=size[0]))
            start = stop
    return tuple(points)


def warning(loss: Floats, constant: Floats, lead: Floats | float = 0.0) -> str | None:
    """What to say of a model with this loss, beside the best constant's.

    `lead` is how far its accuracy is above the majority's.
    """
    if np.quantile(lead, 0.025) > 0.01:
        return None
    if np.quantile(loss - 2 * constant, 0.025) > 0:
        return "The run diverged: the model's loss is more than twice that of a constant."
    low, high = np.quantile(constant - loss, [0.025, 0.975])
    return (
        "The model is no better than a constant." if high <= 0 else _UNKNOWN if low <= 0 else None
    )


def _score(
    values: Floats, least: float, most: float, constant: float | None = None, slack: float = 0.0
) -> Score:
    return _stated(_quantiles(values, least, most, slack), constant, noisy=len(values) > 1)


def _stated(quantiles: Floats, constant: float | None, noisy: bool) -> Score:
    low, below, value, above, high = quantiles.tolist()
    if not noisy:
        return Score(value=value, constant=constant)
    return Score(value=value, error=(above - below) / 2, interval=(low, high), constant=constant)


def _quantiles(values: Floats, least: float, most: float, slack: float = 0.0) -> Floats:
    """A figure at `_LEVELS` of its noise's normal law, restricted to the values that are possible.

    Cutting an estimate off at a limit would state a perfect score with no error. The outer two
    also span the copies' own interval, so that they cover a figure which does lie at the limit.
    """
    low, below, _, above, high = np.quantile(values[1:] if len(values) > 1 else values, _LEVELS)
    found = np.full(len(_LEVELS), values[0])
    if (error := (above - below) / 2) > 0:
        ends = (np.array([least, most]) - values[0]) / error
        sign = -1 if ends.sum() > 0 else 1  # Only the lower tail keeps its precision.
        first, last = log_ndtr(sign * ends)
        shares = np.logaddexp(first + np.log1p(-_LEVELS), last + np.log(_LEVELS))
        found += sign * error * ndtri_exp(shares)
    found[[0, -1]] = min(found[0], low) - slack, max(found[-1], high) + slack
    return found.clip(least, most)


def _is_clear(count: Floats) -> bool:
    return bool(count[0] > _LEAST_COUNT * count.std())


def _too_few(units: Floats) -> Performance:
    remark = "Too few rows were held out, beside the noise, to give any score."
    return Performance(data="holdout", units=max(units[0], 0), remarks=(remark,), warning=_UNKNOWN)
