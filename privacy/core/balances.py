"""Every client's balances under its gate: the arithmetic of a ledger, with no history or file."""

from collections.abc import Iterator, Sequence

import numpy as np

from privacy.core import renyi
from privacy.core.budget import Budget
from privacy.core.costs import (
    FIXED_ONE,
    MOST_FIXED,
    Cost,
    GaussianCost,
    PureCost,
    fixed_cost,
    fixed_limit,
)
from privacy.core.entries import Terms
from privacy.core.errors import LedgerError
from privacy.core.gates import Account, Gate, Price, RenyiFilter
from privacy.core.mechanisms import Mechanism, priceable
from privacy.core.schema import MOST_SHARES, Ints

_OUTSIDE = Account(0, 1, "releases with this channel, rate, noise and steps, which no gate covers")


def _filter_for(budget: Budget, first: Cost | None) -> RenyiFilter:
    """A pure release gets the order that suits a mix, unless it needs a higher one to fit."""
    gate = RenyiFilter.fit(budget, renyi.curve(first) if isinstance(first, GaussianCost) else None)
    if isinstance(first, PureCost) and gate.measure(first) > gate.limit:
        return RenyiFilter.fit(budget, after=renyi.curve(first))
    return gate


class Balances:
    """Account 0 is the share for pure releases. The gate's accounts follow it."""

    def __init__(self, terms: Terms, clients: int) -> None:
        self.budgets = terms.distinct_budgets
        self.pure_epsilon, self._scope = terms.pure_epsilon, terms.scope
        if any(self.pure_epsilon > budget.epsilon for budget in self.budgets):
            raise LedgerError(f"pure_epsilon {self.pure_epsilon:g} is more than the whole budget")
        if terms.scope.sites_per_person > 1 and len(self.budgets) > 1:
            raise LedgerError("clients that may hold the same person need the same budget")
        self.gates: tuple[Gate, ...] | None = None
        self.pure = Account(fixed_limit(self.pure_epsilon), FIXED_ONE, "epsilon of pure releases")
        self.used = np.zeros((1, clients), dtype=np.int64)
        self.group = np.zeros(clients, dtype=np.int32)
        groups = {budget: group for group, budget in enumerate(self.budgets)}
        self.group[list(terms.own_budgets)] = [groups[b] for b in terms.own_budgets.values()]

    def is_gated(self, mechanism: Mechanism) -> bool:
        """Whether a gate prices this release. Pure ones come from their share, if there is one."""
        return not (self.pure_epsilon and isinstance(mechanism.cost, PureCost))

    def gated_budget(self, budget: Budget) -> Budget | None:
        """What the share for pure releases leaves of `budget` for the gate."""
        rest = (fixed_limit(budget.epsilon) - fixed_cost(self.pure_epsilon)) / FIXED_ONE
        if not self.pure_epsilon:
            return budget
        return Budget(epsilon=rest, delta=budget.delta) if rest > 0 else None

    def default_gates(self, first: Mechanism | None) -> tuple[Gate, ...] | None:
        """Filters whose order suits releases like `first`, or None if the share is everything."""
        cost = first.cost if first else None
        rests = [self.gated_budget(budget) for budget in self.budgets]
        shares = {"shares": 1 if self._scope.trust == "local" else MOST_SHARES}
        gates = tuple(_filter_for(r, cost).model_copy(update=shares) for r in rests if r)
        return gates if len(gates) == len(rests) else None

    def freeze(self, gates: Sequence[Gate]) -> None:
        if self.gates is not None or len(gates) != len(self.budgets):
            raise LedgerError("a ledger takes one gate for each budget, once")
        accounts = max(len(gate.accounts) for gate in gates)
        self.used = np.pad(self.used[:1], ((0, accounts), (0, 0)))
        self.gates = tuple(gates)

    def quotes(
        self, ids: Ints, mechanism: Mechanism, channel: str
    ) -> Iterator[tuple[Ints | slice, Price, Account, Ints]]:
        """For each budget among `ids`: their positions, the price, its account and what is left."""
        self._check_scope(mechanism)
        gated = self.is_gated(mechanism)
        gates = self.gates or (self.default_gates(mechanism) if gated else None)
        for group, where in self.groups(ids):
            cost = mechanism.cost
            if not gated and isinstance(cost, PureCost):
                price, account = Price(0, fixed_cost(cost.epsilon)), self.pure
            elif gates and (asked := gates[group].price(mechanism, channel)):
                price = Price(asked.account + 1, asked.amount)
                account = gates[group].accounts[asked.account]
            else:
                yield where, Price(0, 1), _OUTSIDE, np.zeros_like(ids[where])
                continue
            if price.account < len(self.used):
                left = self.used[price.account].take(ids[where])
                np.maximum(np.subtract(account.limit, left, out=left), 0, out=left)
            else:
                left = np.full_like(ids[where], account.limit)
            yield where, price, account, left

    def _check_scope(self, mechanism: Mechanism) -> None:
        priceable(mechanism)
        if mechanism.copies < (sites := self._scope.sites_per_person):
            raise LedgerError(f"a person can be at {sites} clients, so set `copies` to that")
        if self._scope.unit == "client" and mechanism.kind == "geometric":
            raise LedgerError("geometric noise hides one record of a count, and not a whole client")
        if self._scope.trust == "local" and getattr(mechanism, "shares", 1) > 1:
            raise LedgerError("this ledger is for local noise, so it admits no noise in shares")

    def add(self, ids: Ints, mechanism: Mechanism, channel: str) -> None:
        for where, price, account, _ in self.quotes(ids, mechanism, channel):
            if account is _OUTSIDE or price.account >= len(self.used):
                raise LedgerError(f"no frozen gate covers a charge on channel {channel!r}")
            used, payers = self.used[price.account], ids[where]
            used[payers] = np.minimum(used[payers] + price.amount, MOST_FIXED)  # Never wraps round.

    def groups(self, ids: Ints) -> list[tuple[int, Ints | slice]]:
        """The number of each budget among `ids`, and where its clients are in `ids`."""
        if len(self.budgets) == 1 or not len(ids):
            return [(0, slice(None))]
        order = np.argsort(self.group[ids], kind="stable")
        groups, starts = np.unique(self.group[ids][order], return_index=True)
        return list(zip(groups.tolist(), np.split(order, starts[1:]), strict=True))
