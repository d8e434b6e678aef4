"""The built-in statistics, which centre, scale and whiten a model's inputs.

Each is an ordinary `Statistic`, so the site bounds it and adds its noise. The bins, the projection
and the clip norms are fixed in advance. docs/method.md describes the sequence.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.fft import dct
from scipy.special import ndtri

from fedstas_dp.protocol.input_map import InputMap
from fedstas_dp.protocol.statistic import Statistic
from privacy.core.schema import Floats

if TYPE_CHECKING:
    from torch import Tensor

INPUT_STATISTICS = COUNT, SCALE, COLUMNS, MEAN, SPREADS, SPECTRUM, ROUGH_MOMENT, MOMENT, LENGTH = (
    "input-count",
    "input-scale",
    "input-columns",
    "input-mean",
    "input-spreads",
    "input-spectrum",
    "input-rough-moment",
    "input-moment",
    "input-length",
)
"""Their channels, in the order of release. A run takes `SCALE` or `COLUMNS`, not both."""

_VALUE_SCALE, _LONGEST = 0.6, 16.0
_BINS, _LOWEST = 72, -30  # Bin b stands for a magnitude of 2^(b + _LOWEST).
_FALSE_ALARM = 1e-4  # the chance that noise alone fills any bin of a histogram
_LEAST_MASS = 0.005  # of the fullest bin; rarer magnitudes are outliers
_MOST_COLUMNS = 256
_RAREST_SPIKE = 0.01  # the usual size in a standardised column with one spike in 10,000 rows
_PROBES, _LEAST_PROBES, _MOST_MOMENT_VALUES = 128, 16, 1 << 20
_LEAST_SIDE, _WIDEST_IMAGE, _MOST_WAVES = 8, 1 << 14, 192
_WHITENING = 0.6  # the power of its variance that a direction is divided by
_LEAST_VARIANCE = 0.025  # of the total; a network gains nothing from shrinking smaller directions


def input_statistics(shape: tuple[int, ...], linear: bool = False) -> dict[str, Statistic]:
    """Those that can be released for records of this shape, by name and in order.

    `linear` says that the model has one layer. It changes the map, and nothing that a site sends.
    """
    width = math.prod(shape)
    found: list[Statistic] = [_Scale(SCALE), _Columns(), _Mean(width), _Spreads()]
    if width > _MOST_COLUMNS:
        found = found[::2]
    if len(shape) in (2, 3) and min(shape[-2:]) >= _LEAST_SIDE and width <= _WIDEST_IMAGE:
        found.append(_Spectrum(shape))
    if probes(width):
        least = 0.0 if linear else _LEAST_VARIANCE
        found += [_Moment(name, width, least) for name in (ROUGH_MOMENT, MOMENT)]
    return {statistic.name: statistic for statistic in (*found, _Length(LENGTH))}


def mapped_length(width: int) -> float:
    """The root mean square length of a record after the map for a dense first layer."""
    return min(_VALUE_SCALE * math.sqrt(width), _LONGEST)


def probes(width: int) -> int:
    """The number of directions that the second moment is multiplied by. 0 if it is too wide."""
    count = min(width, max(_PROBES, width // 10), _MOST_MOMENT_VALUES // width)
    return count if count >= min(width, _LEAST_PROBES) and width > 1 else 0


def noise_edge(width: int, noise: float) -> float:
    """About the largest singular value of the second moment's noise."""
    return noise * (math.sqrt(width) + math.sqrt(probes(width)))


class _InputStatistic(Statistic):
    published = False  # The saved weights hold what it found.


class Count(_InputStatistic):
    """The number of units, to divide the other statistics by where no size report gives it."""

    name, kept = COUNT, True

    def contribution(self, inputs: "Tensor", target: "Tensor") -> "Tensor":
        return target.new_ones(1)


class _Scale(_InputStatistic):
    """A histogram of the records' root mean square values, which sets one scale for all inputs."""

    def __init__(self, name: str) -> None:
        self.name = name

    def contribution(self, inputs: "Tensor", target: "Tensor") -> "Tensor":
        return _binned(inputs.square().mean().reshape(1))

    def reshape_inputs(self, mean: Floats, noise: float, current: InputMap) -> InputMap:
        (found,) = _magnitudes(mean, noise)
        if not found:
            return current
        return replace(current, scale=current.scale * self._wanted(len(current.scale)) / found)

    def _wanted(self, width: int) -> float:
        return _VALUE_SCALE


class _Length(_Scale):
    """The same histogram after centring and whitening, which sets the records' final length."""

    def _wanted(self, width: int) -> float:
        return mapped_length(width) / math.sqrt(width)


class _Columns(_InputStatistic):
    """A histogram of each column's magnitudes, which gives each column a scale of its own."""

    name = COLUMNS

    def contribution(self, inputs: "Tensor", target: "Tensor") -> "Tensor":
        return _binned(inputs.flatten().square()) / math.sqrt(inputs.numel())

    def reshape_inputs(self, mean: Floats, noise: float, current: InputMap) -> InputMap:
        found = _magnitudes(mean, noise)
        if not found.any():
            return current
        # A column that is nearly always zero takes the largest scale, so that it cannot dominate.
        found[found == 0] = found.max()
        # Among standardised columns, one that looks small has rare large values under the noise.
        if np.mean((found > 0.7) & (found < 1.4)) > 0.5:
            found[(found > _RAREST_SPIKE) & (found < 1)] = 1
        return replace(current, scale=current.scale * _VALUE_SCALE / found)


class _Spreads(_Columns):
    """The same histograms after centring, for columns that lie far from zero, such as years."""

    name = SPREADS

    def reshape_inputs(self, mean: Floats, noise: float, current: InputMap) -> InputMap:
        found = _magnitudes(mean, noise)
        offset = (found > 0) & (np.abs(current.centre * current.scale) > 2 * found)
        factors = _VALUE_SCALE / 2 / np.where(offset, found, _VALUE_SCALE / 2)
        return replace(current, scale=current.scale * factors)


class _Mean(_InputStatistic):
    """The mean of the inputs.

    A constant last value is clipped with each record. Dividing by its mean gives a weighted mean,
    which neither clipping nor an error in the released sizes pulls towards zero.
    """

    name = MEAN
    _CONSTANT = 0.4

    def __init__(self, width: int) -> None:
        self._bound = 1.1 * _VALUE_SCALE * math.sqrt(width)

    def contribution(self, inputs: "Tensor", target: "Tensor") -> "Tensor":
        import torch

        return torch.cat([inputs.flatten() / self._bound, inputs.new_full((1,), self._CONSTANT)])

    def reshape_inputs(self, mean: Floats, noise: float, current: InputMap) -> InputMap:
        values, weight = mean[:-1], mean[-1]
        # James-Stein shrinkage leaves inputs alone that are already centred.
        signal = 1 - len(values) * noise**2 / max(float(values @ values), 1e-300)
        if signal <= 0 or weight <= 3 * noise:
            return current
        shift = values * (signal * self._bound * self._CONSTANT / weight)
        return replace(current, centre=current.centre + shift / current.scale)


class _Spectrum(_InputStatistic):
    """The mean magnitude of each cosine wave in an image of unit length.

    It costs far less than a second moment, so it can tell which directions hold too little variance
    to be learned through the noise. Those are damped, and the strongest waves are whitened.
    """

    name = SPECTRUM
    _WEAK, _STRONG, _LEAST_GAIN = 0.005, 0.0055, 0.02

    def __init__(self, shape: tuple[int, ...]) -> None:
        # An orthonormal cosine transform for each axis. Along colours, its first wave is grey.
        self._waves = [dct(np.eye(side), axis=0, norm="ortho") for side in shape]

    def contribution(self, inputs: "Tensor", target: "Tensor") -> "Tensor":
        from torch.nn.functional import normalize

        for waves in self._waves:
            inputs = inputs.movedim(0, -1) @ inputs.new_tensor(waves.T)
        return normalize(inputs.flatten().abs(), dim=0)

    def reshape_inputs(self, mean: Floats, noise: float, current: InputMap) -> InputMap:
        variances = np.maximum(mean, 0) ** 2 + 1e-30
        variances /= variances.sum()
        gains = variances / (variances + self._WEAK * noise**0.25)
        gains /= np.maximum(variances / max(self._STRONG, 2 / len(mean)), 1) ** 0.5
        gains = np.maximum(gains / gains.max(), self._LEAST_GAIN)
        kept, rest = np.split(np.argsort(-variances), [min(_MOST_WAVES, len(mean) - 1)])
        common = math.sqrt(np.average(gains[rest] ** 2, weights=variances[rest]))
        basis = np.ones((len(kept), 1))
        places = np.unravel_index(kept, [len(waves) for waves in self._waves])
        for waves, index in zip(self._waves, places, strict=True):
            basis = (basis[:, :, None] * waves[index, None]).reshape(len(kept), -1)
        return current.followed_by(basis.T, gains[kept] / common)


class _Moment(_InputStatistic):
    """The second moment of the records' directions, times a fixed projection.

    Its left singular vectors are close to the moment's leading eigenvectors. Only those that stand
    above the noise are shrunk. That lengthens the others, so a second release finds more of them.
    """

    def __init__(self, name: str, width: int, least_variance: float) -> None:
        self.name, self._least_variance = name, least_variance
        self._width, self._probes = width, probes(width)
        # The legacy generator's stream is the same in every version, and so at every site.
        self._signs = np.random.RandomState(0).choice([-1.0, 1.0], width)

    def contribution(self, inputs: "Tensor", target: "Tensor") -> "tuple[Tensor, Tensor]":
        from torch.nn.functional import normalize, pad

        direction = normalize(inputs.flatten(), dim=0)
        signed = pad(direction * inputs.new_tensor(self._signs), (0, -self._width % self._probes))
        return direction, normalize(signed.view(-1, self._probes).sum(0), dim=0)

    def reshape_inputs(self, mean: Floats, noise: float, current: InputMap) -> InputMap:
        basis, variances, _ = np.linalg.svd(mean, full_matrices=False)
        # Without noise there is no clipping either, and only flatter curvature keeps steps stable.
        least = self._least_variance if noise else self._least_variance / 2
        floor = max(noise_edge(self._width, noise), least, 1 / self._width)
        large = variances > floor
        factors = (floor / variances[large]) ** _WHITENING
        return current.followed_by(basis[:, large], factors)


def _binned(squares: "Tensor") -> "Tensor":
    """A row of bins for each value, given its square. Zero is in no bin.

    A value is shared between the two nearest bins so that their mean square is its own square.
    """
    ratios = squares[:, None] / squares.new_tensor(_bin_squares())
    return ((4 * ratios - 1) / 3).minimum((4 - ratios) / 3).clamp(min=0)


def _bin_squares() -> Floats:
    return 4 ** np.arange(_LOWEST, _LOWEST + _BINS, dtype=np.float64)


def _magnitudes(histograms: Floats, noise: float) -> Floats:
    """Each histogram's root mean square, over the bins that stand out and those beside them.

    It is 0 where no bin stands out from the noise.
    """
    masses = histograms.reshape(-1, _BINS)
    # Each bin above the fullest would do four times the harm, so its false alarms are that rarer.
    above = np.maximum(np.arange(_BINS) - masses.argmax(1)[:, None], 0)
    thresholds = -ndtri(_FALSE_ALARM / masses.size / 4.0**above) * noise
    least = max(_LEAST_MASS * masses.max(), 0)
    clear = np.pad(masses > np.maximum(thresholds, least), ((0, 0), (1, 1)))
    beside = (clear[:, :-2] | clear[:, 2:]) & (masses > noise)
    masses = masses * (clear[:, 1:-1] | beside)
    return np.asarray(np.sqrt(masses @ _bin_squares() / np.maximum(masses.sum(1), 1e-300)))
