"""The ledger as users see it: the trusted core, and read-only questions about its state."""

import numpy as np

from privacy.core.client_index import Client, Clients
from privacy.core.costs import FIXED_ONE
from privacy.core.entries import Charge
from privacy.core.errors import LedgerError
from privacy.core.gates import PlanGate
from privacy.core.ledger import GatedLedger
from privacy.core.mechanisms import Mechanism
from privacy.core.schema import Floats, Ints
from privacy.spends import Spends


class Ledger(GatedLedger):
    """Per-client accounts behind a gate. A charge that would overspend is refused whole.

    Args:
        budget: What each client may spend.
        clients: Their names, or their number.
        budgets: Other budgets for some of them.
        pure_epsilon: A share of epsilon set aside for pure releases, such as size reports. The
            gate gets the rest. With no share, a Renyi filter prices pure releases too.
        path: A file that each charge reaches before `charge` returns. An existing file is
            continued, and other processes may use it at the same time.
        total: A ledger over the same clients that every charge must also pass, such as one file
            shared by all runs on these records. A ledger file remembers its total.
        records: A description of which records sit where. A file made for another is refused.
        scope: The unit and the trust model. The default is one record, under local noise.
    """

    def positions(self, clients: Clients) -> Ints:
        """The positions of these clients in the client list."""
        return self._index.positions(clients)

    def affordable(self, clients: Clients, mechanism: Mechanism, channel: str = "update") -> Ints:
        """How many more times each client could make this release."""
        ids = self._index.positions(clients)
        times = np.empty(len(ids), dtype=np.int64)
        with self._current():
            for where, price, _, left in self._balances.quotes(ids, mechanism, channel):
                times[where] = left // price.amount
        if self.total is not None:
            np.minimum(times, self.total.affordable(ids, mechanism, channel), out=times)
        return times

    def can_pay(self, clients: Clients, mechanism: Mechanism, channel: str = "update") -> bool:
        """Whether `charge` would accept this."""
        ids = self._index.distinct_positions(clients)
        return bool(self.affordable(ids, mechanism, channel).all())

    def check(self, clients: Clients, mechanism: Mechanism, channel: str = "update") -> None:
        """Raise `BudgetExceeded` if `charge` would. Changes nothing."""
        ids = self._index.distinct_positions(clients)
        with self._current():
            self._check(self._balances, ids, mechanism, channel)
        if self.total is not None:
            self.total.check(ids, mechanism, channel)

    def filter_balances(self, clients: Clients = None) -> Floats:
        """What is left of each client's filter: mu squared, or Renyi divergence."""
        with self._current():
            ids, balances = self._index.positions(clients), self._balances
            gates = balances.gates or balances.default_gates(None)
            if not gates or any(isinstance(gate, PlanGate) for gate in gates):
                raise LedgerError("this ledger's gate is not a filter")
            limits = np.array([gate.accounts[0].limit for gate in gates])[balances.group[ids]]
            return np.asarray(limits - (balances.used[1, ids] if balances.gates else 0)) / FIXED_ONE

    def remaining(self, client: Client | None = None) -> dict[str, float]:
        """What is left in each account, by its unit, of this client or the one that spent most."""
        client = int(self.spends().argmax()) if client is None else client
        with self._current():
            at, balances = self._index.position(client), self._balances
            gates = balances.gates or balances.default_gates(None)
            accounts = [balances.pure, *(gates[balances.group[at]].accounts if gates else [])]
            return {
                account.unit: max(account.limit - spent, 0) / account.scale
                for account, spent in zip(
                    accounts, [*balances.used[:, at].tolist(), 0], strict=False
                )
                if account.limit
            }

    def history(self, client: Client | None = None, *, start: int = 0) -> list[Charge]:
        """The charges from number `start` on, oldest first: all, or those that one client is in."""
        with self._current():
            charges = self._history[start:]
        if client is None:
            return charges
        position = self._index.position(client)
        return [charge for charge in charges if position in charge.clients]

    @property
    def charges(self) -> int:
        """The length of the history."""
        with self._current():
            return len(self._history)

    def spend(self, client: Client | None = None) -> float:
        """This client's epsilon so far, or the largest. The guarantee is the budget, not this."""
        return self.largest_spend() if client is None else float(self.spends([client])[0])

    def spends(self, clients: Clients = None) -> Floats:
        """`spend` for many clients."""
        with self._current():
            return self._spends.of(self._index.positions(clients))

    def largest_spend(self) -> float:
        """The largest spend of any client. Cheap to call after every round."""
        with self._current():
            return self._spends.largest()

    def _clear(self) -> None:
        super()._clear()
        self._spends = Spends(self._balances, self._history, len(self))
