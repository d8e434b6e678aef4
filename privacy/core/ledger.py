"""The ledger's trusted part: a charge passes the gate and reaches the disk, or is refused."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ValidationError

from privacy.core.balances import Balances
from privacy.core.budget import Budget
from privacy.core.client_index import Client, ClientIndex, Clients
from privacy.core.costs import PureCost
from privacy.core.entries import ENTRY, Charge, Entry, FrozenGates, Terms, TotalLink
from privacy.core.errors import BudgetExceeded, LedgerError, PrivacyError
from privacy.core.gates import Gate, RenyiFilter
from privacy.core.journal import Journal
from privacy.core.mechanisms import (
    Gaussian,
    Mechanism,
    SubsampledGaussian,
    SumMechanism,
    Unprotected,
    priceable,
)
from privacy.core.permit import Permit
from privacy.core.schema import Floats, Ints
from privacy.core.scope import Scope


class GatedLedger:
    """The part of `privacy.Ledger` that a guarantee rests on: its terms, gate and charges."""

    def __init__(
        self,
        budget: Budget,
        clients: int | Sequence[str] = 1,
        *,
        budgets: Mapping[Client, Budget] | None = None,
        pure_epsilon: float = 0.0,
        path: str | os.PathLike[str] | None = None,
        total: Self | None = None,
        records: str = "",
        scope: Scope | None = None,
    ) -> None:
        terms = Terms.model_validate(
            {
                "clients": clients,
                "budget": _plain(budget),
                "pure_epsilon": pure_epsilon,
                "records": records,
                "scope": scope or Scope(),
            }
        )
        self._index = ClientIndex(terms.clients)
        budgets = budgets or {}
        own = zip(self._index.distinct_positions(budgets).tolist(), budgets.values(), strict=True)
        self.terms = terms.model_copy(update={"own_budgets": {at: _plain(its) for at, its in own}})
        self._journal = None if path is None else Journal(Path(path), terms.format)
        self._total = None if total is None else self._as_total(total)
        if total is not None and not self._is_for(total.terms.records):
            raise LedgerError("the total ledger was made for other `records`")
        self._lock, self._process = threading.RLock(), os.getpid()
        self._clear()
        self._in_step = False  # Whether memory holds all that has been read from or sent to disk.
        with self._current(writing=True):
            if total is not None and (link := TotalLink(total=str(total.path or ""))) != self._link:
                self._commit(link)

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, total: Self | None = None) -> Self:
        """An existing ledger file, under the terms that it states.

        Charges go on passing the total that the file names. Give `total` if that one has moved.
        """
        with Path(path).expanduser().open("rb") as file:
            terms = read_terms(file.readline(), Path(path))
        return cls(
            terms.budget,
            terms.clients,
            budgets=dict(terms.own_budgets.items()),
            pure_epsilon=terms.pure_epsilon,
            path=path,
            total=total,
            records=terms.records,
            scope=terms.scope,
        )

    @property
    def total(self) -> Self | None:
        """The ledger that every charge must also pass: the one given, or else the file's own."""
        with self._current():
            if self._total is None and (link := self._link) is not None:
                if not Path(link.total).is_file():
                    raise LedgerError(
                        f"{self.path} counts towards a total that is no longer in "
                        f"{link.total or 'memory'}. Pass that ledger as `total`"
                    )
                self._total = self._as_total(self.open(link.total))
            return self._total

    def _is_for(self, records: str) -> bool:
        return len({records, self.terms.records} - {""}) < 2

    def _as_total(self, total: Self) -> Self:
        if total.terms.clients != self.terms.clients:
            raise LedgerError("the total ledger must list the same clients in the same order")
        if not self.terms.scope.implies(total.terms.scope):
            raise LedgerError(
                f"the total ledger is for {total.terms.scope}, "
                f"and a guarantee for {self.terms.scope} does not count towards that"
            )
        if self.path and self.path == total.path:
            raise LedgerError("the total ledger needs a file of its own")
        return total

    def __len__(self) -> int:
        return self._index.size

    @property
    def path(self) -> Path | None:
        """The ledger's file, if it has one."""
        return self._journal.path if self._journal else None

    def name(self, client: int) -> str:
        """The name of the client at this position."""
        return self._index.name(client)

    @property
    def gate(self) -> Gate | None:
        """The frozen gate of the default budget, if there is one yet."""
        with self._current():
            return self._balances.gates[0] if self._balances.gates else None

    def freeze(self, gate: Gate | Callable[[Budget], Gate] = RenyiFilter.fit) -> None:
        """Fix the gate for good, before any release that it prices.

        A function is called with what the pure share leaves of each budget. Without this call the
        first such charge freezes a Renyi filter that suits it. The same gate may be frozen again.
        """
        rests = [self._balances.gated_budget(budget) for budget in self._balances.budgets]
        available = [rest for rest in rests if rest is not None]
        if len(available) < len(rests):
            raise LedgerError("the share for pure releases leaves nothing for a gate")
        entry = FrozenGates(gates=tuple(gate(r) if callable(gate) else gate for r in available))
        for chosen, rest in zip(entry.gates, available, strict=True):
            if not (needed := chosen.epsilon(rest.delta)) <= rest.epsilon:
                raise LedgerError(
                    f"the gate admits epsilon {needed:.6g}, but {rest.epsilon:.6g} is available"
                )
        with self._current(writing=True):
            if self._balances.gates is None:
                self._commit(entry)
            elif self._balances.gates != entry.gates:
                raise LedgerError("this ledger's gate is already frozen, and cannot change")

    def charge(
        self,
        clients: Clients,
        mechanism: Mechanism,
        channel: str = "update",
        *,
        round: int = 0,
        released: ArrayLike | None = None,
    ) -> Charge:
        """Charge each client for one release, or raise `BudgetExceeded` and charge nobody.

        `released` stores reported counts in the same write as their charge, so that after a crash
        they can be sent again at no cost. Hold them back until this returns.
        """
        ids = self._index.positions(clients)
        values = None if released is None else np.atleast_1d(released)
        if values is not None and values.shape != ids.shape:
            raise LedgerError("`released` needs one value for each client")
        entry = Charge(
            round=round, channel=channel, mechanism=mechanism, clients=ids, released=values
        )
        self.charge_together([entry])
        return entry

    def pay(
        self,
        clients: Clients,
        mechanism: SumMechanism,
        channel: str = "update",
        *,
        round: int = 0,
        noise_multipliers: ArrayLike | None = None,
        allow_unprotected: bool = False,
    ) -> Permit:
        """Charge these clients in one write, and return the permit that draws and adds noise.

        Args:
            noise_multipliers: One for each client, in place of the mechanism's.
            allow_unprotected: Whether `Unprotected` gets a permit, at no charge, or is refused.
        """
        ids, trust = self._index.distinct_positions(clients), self.terms.scope.trust
        if isinstance(mechanism, Unprotected):
            if not allow_unprotected:
                raise PrivacyError(f"no budget can pay for a {channel} without noise")
            return Permit(mechanism, np.zeros(len(ids)), trust)
        if not isinstance(priceable(mechanism), Gaussian | SubsampledGaussian):
            raise LedgerError(f"a permit is for noisy sums: use `charge` for {mechanism.kind!r}")
        noise: Floats
        if noise_multipliers is None:
            noise, groups = np.full(len(ids), mechanism.noise_multiplier), [(mechanism, ids)]
        else:
            noise = np.array(noise_multipliers, np.float64).reshape(ids.shape)
            groups = [(mechanism.with_noise(z), ids[noise == z]) for z in np.unique(noise).tolist()]
        self.charge_together(
            [Charge(round=round, channel=channel, mechanism=m, clients=who) for m, who in groups]
        )
        return Permit(mechanism, noise, trust)

    def charge_together(self, charges: Sequence[Charge]) -> None:
        """Make all of these charges in one write, or raise `BudgetExceeded` and make none."""
        with self._current(writing=True):
            balances, entries = self._balances, list[Entry](charges)
            if len(charges) > 1:  # Each must fit after those before it, so try them on a copy.
                balances = copy.copy(balances)
                balances.used = balances.used.copy()
            for charge in charges:
                ids = self._index.distinct_positions(charge.clients)
                self._check(balances, ids, charge.mechanism, charge.channel)
                if balances.gates is None and balances.is_gated(charge.mechanism):
                    gates = balances.default_gates(charge.mechanism) or ()
                    entries.insert(0, FrozenGates(gates=gates))
                    balances = copy.copy(balances)
                    balances.freeze(gates)
                if len(charges) > 1:
                    balances.add(ids, charge.mechanism, charge.channel)
            if (total := self.total) is not None:
                total.charge_together([c.model_copy(update={"released": None}) for c in charges])
            if entries:
                self._commit(*entries)

    def _check(self, balances: Balances, ids: Ints, mechanism: Mechanism, channel: str) -> None:
        for where, price, account, left in balances.quotes(ids, mechanism, channel):
            if len(short := np.flatnonzero(left < price.amount)):
                client, has = int(ids[where][short[0]]), int(left[short[0]])
                asked = price.amount / account.scale
                error = BudgetExceeded(self.name(client), asked, has / account.scale, account.unit)
                if isinstance(mechanism.cost, PureCost) and not balances.pure_epsilon:
                    error.add_note("To count pure releases exactly, give Ledger a `pure_epsilon`.")
                raise error

    @contextmanager
    def _current(self, *, writing: bool = False) -> Iterator[None]:
        """Hold the ledger, with whatever other processes have written applied."""
        with self._lock:
            journal = self._journal
            if journal is None and writing and os.getpid() != self._process:
                raise LedgerError(
                    "this ledger is in the memory of another process, which would not see the "
                    "charge. Give it a `path`"
                )
            if journal is None or (not writing and self._in_step and journal.is_unchanged()):
                yield
                return
            with journal.lock:
                self._catch_up(journal)
                yield

    def _catch_up(self, journal: Journal) -> None:
        """Apply new lines. After an interrupt or a failed write, start again from the first."""
        from_start, self._in_step = not self._in_step, False
        lines = journal.read(everything=from_start)
        if from_start:
            if lines:
                self._match_terms(read_terms(lines.pop(0), journal.path))
            else:
                journal.append(self.terms.model_dump_json().encode())
            self._clear()
        try:
            for line in lines:
                entry = ENTRY.validate_json(line)
                if isinstance(entry, Charge):
                    self._index.distinct_positions(entry.clients)
                self._apply(entry)
        except (ValidationError, LedgerError) as error:
            message = f"{journal.path} is damaged after {len(self._history)} charges"
            raise LedgerError(message) from error
        self._in_step = True

    def _match_terms(self, stored: Terms) -> None:
        for key, ours in self.terms:
            if key != "version" and (theirs := getattr(stored, key)) != ours:
                raise LedgerError(
                    f"{self.path} was made with other {key}: "
                    f"{str(theirs)[:200]}, not {str(ours)[:200]}"
                )

    def _clear(self) -> None:
        self._balances = Balances(self.terms, len(self))
        self._history: list[Charge] = []
        self._link: TotalLink | None = None

    def _commit(self, *entries: Entry) -> None:
        self._in_step = False
        if self._journal is not None:
            self._journal.append(*(e.model_dump_json(exclude_none=True).encode() for e in entries))
        for entry in entries:
            self._apply(entry)
        self._in_step = True

    def _apply(self, entry: Entry) -> None:
        if isinstance(entry, FrozenGates):
            self._balances.freeze(entry.gates)
        elif isinstance(entry, TotalLink):
            self._link = entry
        else:
            self._balances.add(entry.clients, entry.mechanism, entry.channel)
            self._history.append(entry)


def _plain(budget: Budget) -> Budget:
    return Budget(epsilon=budget.epsilon, delta=budget.delta)


def read_terms(line: bytes, path: Path) -> Terms:
    try:
        return Terms.model_validate_json(line)
    except ValidationError as error:
        raise LedgerError(f"{path} is not a ledger of format version 1 or 2") from error
