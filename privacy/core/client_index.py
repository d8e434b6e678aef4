"""The client list of a ledger: names and positions."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from privacy.core.errors import LedgerError
from privacy.core.schema import Ints

Client = int | str
Clients = Client | Iterable[Client] | NDArray[np.integer] | None
"""One client or several, by name or position. None means all."""


class ClientIndex:
    """Clients that have names, or only a number."""

    def __init__(self, clients: int | tuple[str, ...]) -> None:
        self._names = () if isinstance(clients, int) else clients
        self.size = clients if isinstance(clients, int) else len(clients)
        self._positions = {name: position for position, name in enumerate(self._names)}
        if len(self._positions) < len(self._names):
            raise LedgerError("two clients have the same name")

    def name(self, position: int) -> str:
        return self._names[position] if self._names else str(position)

    def position(self, client: Client) -> int:
        return int(self.positions([client])[0])

    def positions(self, clients: Clients) -> Ints:
        if clients is None:
            return np.arange(self.size)
        listed = [clients] if isinstance(clients, str) or not np.iterable(clients) else clients
        if not isinstance(listed, np.ndarray) or listed.dtype.kind in "UO":
            listed = [self._look_up(client) for client in listed]
        ids = np.asarray(listed)
        if not ids.size and isinstance(clients, Iterator):
            raise LedgerError("this iterator of clients may have been used up. Pass a list")
        if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
            raise LedgerError("clients must be names or whole-number positions")
        if ids.size and not 0 <= ids.min() <= ids.max() < self.size:
            raise LedgerError(f"client positions run from 0 to {self.size - 1}")
        return ids.astype(np.int64, copy=False)

    def distinct_positions(self, clients: Clients) -> Ints:
        ids = self.positions(clients)
        if not np.diff(np.sort(ids)).all():
            raise LedgerError("a client is listed twice")
        return ids

    def _look_up(self, client: Client) -> int:
        if isinstance(client, str) and client not in self._positions:
            raise LedgerError(f"the ledger has no client {client!r}")
        return self._positions[client] if isinstance(client, str) else client
