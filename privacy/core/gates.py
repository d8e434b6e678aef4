"""The gates, which stay valid when rates, noise and participation adapt to earlier releases.

A gate is a few accounts, each with a limit, and a price for each release. A ledger keeps the
balances, in whole numbers.
"""

import math
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from privacy.core import gaussian_dp, pld, renyi
from privacy.core.budget import Budget
from privacy.core.costs import FIXED_ONE, Cost, GaussianCost, fixed_cost, fixed_limit
from privacy.core.errors import CalibrationError
from privacy.core.mechanisms import GaussianMechanism, Mechanism
from privacy.core.schema import Checked, Count, Floats, Ints, Multiple, Positive


class Account(NamedTuple):
    """A limit in whole numbers, of which `scale` make one `unit`."""

    limit: int
    scale: int
    unit: str


class Price(NamedTuple):
    """What a release takes from which account."""

    account: int
    amount: int


class Planned(Checked):
    """One kind of release at its worst (largest rate, least noise), and its most uses a client."""

    mechanism: GaussianMechanism
    uses: Count = 1
    channel: str = "update"

    def cost(self, uses: int | None = None) -> GaussianCost:
        """The cost of all its uses, or of so many."""
        once = self.mechanism.cost
        count = once.count * (self.uses if uses is None else uses)
        return once.model_copy(update={"count": count})


class _Filter(Checked):
    """A privacy filter: costs add up against one limit, and may follow earlier releases.

    It admits noise in at most `shares` parts.
    """

    limit: Positive
    shares: Multiple = 1

    def price(self, mechanism: Mechanism, channel: str) -> Price | None:
        """What the release takes from the limit, or None if its noise is in too many shares."""
        cost = mechanism.cost
        if isinstance(cost, GaussianCost) and cost.shares > self.shares:
            return None
        return Price(0, fixed_cost(self.measure(cost)))

    def measure(self, cost: Cost) -> float:
        """The cost in the filter's own measure."""
        raise NotImplementedError

    def own_share_epsilon(self, delta: float) -> float:
        """The epsilon that still holds when only each client's own share of the noise is secret."""
        return self.model_copy(update={"limit": self.limit * self.shares}).epsilon(delta)

    def epsilon(self, delta: float) -> float:
        """The epsilon that this gate guarantees."""
        raise NotImplementedError


class GaussianFilter(_Filter):
    """A limit on the sum of mu squared. It is exact for Gaussian noise, and ignores sampling.

    Proof (Smith and Thakurta). If each release is mu_i-GDP given the earlier ones, and the squares
    of the mu_i never add up to more than `limit`, the whole transcript is sqrt(limit)-GDP, however
    the mu_i were chosen.
    """

    kind: Literal["gaussian"] = "gaussian"

    @classmethod
    def fit(cls, budget: Budget) -> Self:
        """The widest such filter within `budget`."""
        if not (mu := gaussian_dp.largest_mu(budget.epsilon, budget.delta)):
            raise _too_small(budget)
        return cls(limit=mu**2)

    @property
    def accounts(self) -> list[Account]:
        return [Account(fixed_limit(self.limit), FIXED_ONE, "mu squared")]

    def measure(self, cost: Cost) -> float:
        return gaussian_dp.mu_squared(cost)

    def epsilon(self, delta: float) -> float:
        return float(gaussian_dp.epsilon(math.sqrt(self.limit), delta))

    def spends(self, used: Ints, delta: float) -> Floats:
        """An upper bound on epsilon for each row of balances."""
        return gaussian_dp.epsilon(np.sqrt(used[:, 0] / FIXED_ONE), delta)


def _too_small(budget: Budget) -> CalibrationError:
    return CalibrationError(
        f"epsilon {budget.epsilon:g} is too small to account for at delta {budget.delta:g}"
    )


class RenyiFilter(_Filter):
    """One Renyi order and one limit, fixed in advance. Any mechanism may be chosen on the way.

    Proof (Feldman and Zrnic). At order a, exp((a - 1) * (privacy loss - costs so far)) is a
    supermartingale however each mechanism is chosen. The costs never pass `limit`, so the
    divergence of the whole transcript is at most `limit`, which converts to (epsilon, delta).
    """

    kind: Literal["filter"] = "filter"
    order: Annotated[float, Field(ge=1.01, le=renyi.MAX_ORDER, strict=True)]

    @classmethod
    def fit(cls, budget: Budget, shape: Floats | None = None, after: Floats | float = 0) -> Self:
        """The filter for `budget` that admits the most of `shape`, a curve over `renyi.ORDERS`.

        The default shape is a Gaussian's, which suits a mix of releases. `after` is the curve of
        what must fit first. Both only choose the order, and every order gives a valid filter.
        """
        orders = np.array(renyi.ORDERS)
        limits = budget.epsilon * (1 - 1e-10) - renyi.conversion(orders, budget.delta) - 1e-12
        best = np.argmax((limits - after) / (orders if shape is None else shape.clip(1e-100)))
        if limits[best] <= 0:
            raise _too_small(budget)
        return cls(order=float(orders[best]), limit=float(limits[best]))

    @property
    def accounts(self) -> list[Account]:
        return [
            Account(fixed_limit(self.limit), FIXED_ONE, f"Renyi divergence of order {self.order:g}")
        ]

    def measure(self, cost: Cost) -> float:
        return renyi.divergence(cost, self.order)

    def epsilon(self, delta: float) -> float:
        return max(0.0, self.limit + float(renyi.conversion(self.order, delta)))

    def spends(self, used: Ints, delta: float) -> Floats:
        """An upper bound on epsilon for each row of balances."""
        converted = used[:, 0] / FIXED_ONE + renyi.conversion(self.order, delta)
        return np.where(used[:, 0] > 0, np.maximum(converted, 0), 0)


class PlanGate(Checked):
    """The worst case of each kind of release, fixed in advance. Who makes them when may adapt.

    Proof. A release that the gate admits is a post-processing of its planned worst case, and a
    skipped one is too. So a client's transcript interleaves one fixed list of mechanisms, and
    concurrent composition (Vadhan and Zhang) bounds it by that list's loss distribution.
    """

    kind: Literal["plan"] = "plan"
    releases: Annotated[tuple[Planned, ...], Field(min_length=1, max_length=64)]

    @model_validator(mode="after")
    def _one_kind_a_channel(self) -> Self:
        if len({planned.channel for planned in self.releases}) < len(self.releases):
            raise ValueError("each planned release needs a channel of its own")
        return self

    @property
    def accounts(self) -> list[Account]:
        return [Account(p.uses, 1, f"planned uses of {p.channel!r}") for p in self.releases]

    def price(self, mechanism: Mechanism, channel: str) -> Price | None:
        """One use, or None for a release that the plan does not cover."""
        cost = mechanism.cost
        for account, planned in enumerate(self.releases):
            if planned.channel == channel and isinstance(cost, GaussianCost):
                return Price(account, 1) if planned.mechanism.cost.covers(cost) else None
        return None

    def epsilon(self, delta: float) -> float:
        """The epsilon that this gate guarantees."""
        return pld.epsilon(tuple(planned.cost().whole() for planned in self.releases), delta)

    def own_share_epsilon(self, delta: float) -> float:
        """The epsilon that still holds when only each client's own share of the noise is secret."""
        return pld.epsilon(tuple(planned.cost().own_share() for planned in self.releases), delta)

    def spends(self, used: Ints, delta: float) -> Floats:
        """An upper bound on epsilon for each row of balances, at the planned worst case."""
        rows = list(zip(*used.T[: len(self.releases)].tolist(), strict=True))
        spends = {row: _spend(self, row, delta) for row in set(rows)}
        return np.array([spends[row] for row in rows])


@lru_cache(maxsize=4096)
def _spend(gate: PlanGate, uses: tuple[int, ...], delta: float) -> float:
    pairs = zip(gate.releases, uses, strict=True)
    part = tuple(p.cost(min(_coarse(n), p.uses)).whole() for p, n in pairs if n)
    whole = tuple(planned.cost().whole() for planned in gate.releases)
    return gate.epsilon(delta) if part == whole else pld.epsilon_of_part(part, whole, delta)


def _coarse(uses: int) -> int:
    """Round up to six binary digits (at most 3%), so that a long run needs few distributions."""
    step = 1 << max(0, uses.bit_length() - 6)
    return math.ceil(uses / step) * step


Gate = Annotated[RenyiFilter | GaussianFilter | PlanGate, Field(discriminator="kind")]
GateKind = Literal["filter", "gaussian", "plan"]
