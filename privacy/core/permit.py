"""The permit that a ledger returns for a charge. In a run, it is the only source of noise."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from privacy.core.errors import PrivacyError
from privacy.core.mechanisms import SumMechanism, Unprotected
from privacy.core.randomness import Streams
from privacy.core.schema import Floats, Ints
from privacy.core.scope import Trust

Sums = NDArray[np.floating[Any]]


def largest_coefficients(mechanism: SumMechanism, noise_multipliers: ArrayLike) -> Floats:
    """The most by which members with these noise multipliers scale their part of a joint sum.

    A joint sum is counted in standard deviations of one share, so each member adds N(0, 1).

    Proof. The h members that are relied on add N(0, h) together. A unit can be at c clients, so
    split that noise into c independent parts of variance h / c, one for each of them. The joint
    sum is then a function of c separate releases. At this coefficient, each has at least the noise
    multiplier that its client was charged for.
    """
    assert not isinstance(mechanism, Unprotected)
    part = math.sqrt(mechanism.shares / mechanism.copies)
    return part / (np.asarray(noise_multipliers, np.float64) * mechanism.clip)


class Permit:
    """The draws and the noise for one release by some clients, who have paid for it.

    It noises each client's sum at most `mechanism.steps` times. Only `Ledger.pay` makes one.
    """

    def __init__(self, mechanism: SumMechanism, noise_multipliers: Floats, trust: Trust) -> None:
        self.mechanism = mechanism
        self._noise_multipliers, self._trust = noise_multipliers, trust
        self._sums_left = np.full(len(noise_multipliers), mechanism.steps)

    def draws(self, units: Ints, streams: Streams) -> Iterator[NDArray[np.bool_]]:
        """For each step, a secret mask over the units of clients that have so many, end to end."""
        return self.mechanism.masks(units, streams)

    def add_noise(self, at: Ints, sums: Sums, streams: Streams) -> None:
        """Add each client's own full noise, in place, to its row of clipped sums.

        `at` holds the clients' positions among those who paid.
        """
        if isinstance(self.mechanism, Unprotected):
            return
        if self.mechanism.shares > 1:
            raise PrivacyError("this release was charged as a share of a joint sum")
        self._use(at, len(sums))
        streams.add_normal(sums, self._noise_multipliers[at] * self.mechanism.clip)

    def coefficients(self, at: Ints, asked: Floats) -> Floats:
        """The coefficients for these clients' parts of a joint sum, cut to what they paid for."""
        self._check_joint()
        most = largest_coefficients(self.mechanism, self._noise_multipliers[at])
        return np.clip(asked, -most, most)

    def member_parts(self, at: Ints, sums: Sums, asked: Floats, streams: Streams) -> Floats:
        """Each client's part of a joint sum: scaled and, under `distributed`, with its share.

        The result is protected only once the whole cohort's parts are added up.
        """
        parts = sums * self.coefficients(at, asked)[:, None]
        self._use(at, len(parts))
        if self._trust == "distributed":
            streams.add_normal(parts, 1.0)
        return np.asarray(parts)

    def add_joint_noise(self, total: Floats, streams: Streams) -> None:
        """Add all the noise of a joint sum in place, for a party that sees every member's part.

        That is the server under `central`. In a simulation of `distributed`, one draw stands in
        for all the members' shares, which has the same distribution.
        """
        self._check_joint()
        members = len(self._sums_left)
        self._use(np.arange(members), members)
        assert not isinstance(self.mechanism, Unprotected)
        variance = max(members if self._trust == "distributed" else 1, self.mechanism.shares)
        streams.add_normal(total[None], math.sqrt(variance))

    def _check_joint(self) -> None:
        if self._trust == "local" or self.mechanism.steps > 1:
            raise PrivacyError("a joint sum needs distributed or central trust, and a single step")

    def _use(self, at: Ints, rows: int) -> None:
        if np.shape(at) != (rows,):
            raise PrivacyError(f"{rows} sums need as many positions, not {np.size(at)}")
        np.subtract.at(self._sums_left, at, 1)
        if self._sums_left[at].min(initial=0) < 0:
            raise PrivacyError("more noisy sums were asked for than were paid for")
