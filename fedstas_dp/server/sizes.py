"""Collects the clients' size reports."""

import numpy as np

from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.federation import Broadcast, Federation
from fedstas_dp.protocol.requests import SizeRequest
from privacy.core.mechanisms import CountMechanism
from privacy.core.schema import Floats, Ints
from privacy.report import SIZE

_NOBODY = np.arange(0)


class SizeReports:
    """Asks for size reports. Each method returns who answered, and their estimated sizes."""

    def __init__(self, federation: Federation, mechanism: CountMechanism, state: Broadcast) -> None:
        self._federation, self._mechanism, self._state = federation, mechanism, state

    def first(self) -> tuple[Ints, Floats]:
        """The reports that are in the ledger, and one from each other client that can make it."""
        history = self._federation.ledger.history()
        reported = [c for c in history if c.channel == SIZE and c.released is not None]
        clients = np.concatenate([_NOBODY, *(charge.clients for charge in reported)])
        values = np.concatenate([np.zeros(0), *(np.asarray(c.released) for c in reported)])
        waiting = np.ones(len(self._federation.ledger), dtype=bool)
        waiting[clients] = False
        fresh, estimates = self.from_any_of(0, waiting)
        if not len(clients) + len(fresh):
            raise ConfigError(
                "no client could pay for a size report, or no report arrived, so there is nothing "
                "to plan. If replies were lost, resume the run"
            )
        return np.concatenate([clients, fresh]), np.concatenate([values, estimates])

    def from_any_of(self, number: int, waiting: np.ndarray) -> tuple[Ints, Floats]:
        """Ask the clients in this mask that are reachable and can pay."""
        clients = np.flatnonzero(waiting & self._federation.reachable())
        return self.ask(number, clients[self.affordable()[clients] > 0])

    def affordable(self) -> Ints:
        """How many more reports each client can pay for."""
        return self._federation.ledger.affordable(None, self._mechanism, SIZE)

    def ask(self, number: int, clients: Ints) -> tuple[Ints, Floats]:
        """Ask these clients, in round `number`."""
        request = SizeRequest(round=number, clients=clients, mechanism=self._mechanism)
        replies = list(self._federation.ask(request, self._state)) if len(clients) else []
        return (
            np.concatenate([_NOBODY, *(reply.clients for reply in replies)]),
            self._mechanism.estimate(np.concatenate([_NOBODY, *(r.values for r in replies)])),
        )
