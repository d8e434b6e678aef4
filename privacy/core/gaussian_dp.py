"""Conversion between Gaussian differential privacy (mu-GDP) and (epsilon, delta).

A mu-GDP release is as hard to tell apart as N(0, 1) and N(mu, 1). Its delta at each epsilon is
Phi(mu/2 - epsilon/mu) - exp(epsilon) Phi(-mu/2 - epsilon/mu), where Phi is the normal distribution
function (Dong, Roth and Su).
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, ndtri_exp

from privacy.core.costs import Cost, PureCost
from privacy.core.schema import Floats

_SLACK = 1e-6  # taken off log delta; it is ten times the largest rounding error
_LEAST_MU = 1e-6
_MOST_MU = 1e5  # Beyond it, rounding would spoil the steps, and the tail bound is close enough.


def epsilon(mu: ArrayLike, delta: float) -> Floats:
    """An upper bound on epsilon for each mu, tight to about six digits.

    Log delta is concave and falling in epsilon. Newton's method starts here from a tail bound that
    lies above the root, so every iterate is an upper bound.
    """
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie between 0 and 1, not {delta}")
    given, wanted = np.asarray(mu, float), math.log(delta) - _SLACK
    shift = given.clip(_LEAST_MU, _MOST_MU)
    bound, tail = (each * (each / 2 + math.sqrt(-2 * wanted)) for each in (shift, given))
    for _ in range(7):
        first = log_ndtr(shift / 2 - bound / shift)
        second = bound + log_ndtr(-shift / 2 - bound / shift)
        log_delta = first + np.log(-np.expm1(second - first))
        bound = np.maximum(bound + (log_delta - wanted) * np.exp(log_delta - second), 0)
    return np.where((given == 0) | (given > _MOST_MU), tail * (1 + 1e-12), bound)


def largest_mu(most_epsilon: float, delta: float) -> float:
    """The largest mu whose `epsilon` is at most `most_epsilon`, or 0 if there is none."""
    low, high = 0.0, math.sqrt(2 * most_epsilon) + 20
    for _ in range(7):  # Each pass narrows the bracket 64-fold.
        tried = np.linspace(low, high, 65)
        fits = int(np.argmax(epsilon(tried, delta) > most_epsilon * (1 - 1e-10))) - 1
        low, high = tried[fits : fits + 2].tolist()
    return low


def mu_squared(cost: Cost) -> float:
    """An upper bound on the square of mu for this cost. Sampling earns no credit."""
    if isinstance(cost, PureCost):
        # The Gaussian trade-off curve through the corner of pure DP's lies below all of it.
        mu = -2 * float(ndtri_exp(-np.logaddexp(0, cost.epsilon)))
        return mu**2 * (1 + 1e-6)
    return cost.count / cost.noise_multiplier**2 * (1 + 1e-12)
