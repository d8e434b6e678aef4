"""Who is connected and willing, and how long the server waits for a reply."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fedstas_dp.flower.wire import REFUSALS, Arrays, Packet, ReplyHeader, Transport

POLL_SECONDS = 0.1
SILENT, MALFORMED = "did not answer", "sent a malformed reply"
_CANNOT_PAY = f"refused ({REFUSALS['budget']})"
log = logging.getLogger(__name__)


class _Sent(NamedTuple):
    site: int
    connection: str
    invitation: bool


class Availability:
    """A site is ready once it has accepted an invitation on its present connection.

    One that misses a reply is invited again. A node takes messages in order, so it is not drawn
    until it has caught up. One that refuses is left alone until it connects anew. One that
    cannot pay for another round stays ready for the evaluation alone.

    Args:
        invitation: Makes the invitation for a site.
        note: Told of each failure, with the site and what it did.
        columns: The names of the server's feature columns.
        timeout: Seconds to wait for a reply.

    Attributes:
        headers: The header of each site's last reply, other than a refusal.
    """

    def __init__(
        self,
        transport: Transport,
        names: Sequence[str],
        invitation: Callable[[int], Packet],
        note: Callable[[int, str], None],
        columns: Sequence[str],
        timeout: float,
    ) -> None:
        self._columns, self._timeout = columns, timeout
        self.headers: dict[int, ReplyHeader] = {}
        self._last_failure: dict[int, str] = {}
        self._transport, self._names = transport, names
        self._invitation, self._note = invitation, note
        self._online: Mapping[int, str] = {}
        self._ready: dict[int, str] = {}  # Each of these three maps a site to a connection.
        self._invited: dict[int, str] = {}
        self._barred: dict[int, str] = {}
        self._sent: dict[str, _Sent] = {}

    def gather(
        self, seconds: float, enough: Callable[[list[int]], bool], to_evaluate: bool
    ) -> list[int]:
        """Wait until `enough` holds for the ready sites, or every site is ready or has refused."""
        deadline = time.monotonic() + seconds
        while True:
            self._poll()
            ready = self._current(self._ready)
            decided = len(ready) + len(self._current(self._barred)) == len(self._names)
            ready = [site for site in ready if to_evaluate or self.headers[site].can_pay]
            if decided or enough(ready) or time.monotonic() >= deadline:
                return ready
            time.sleep(POLL_SECONDS)

    def refusals(self) -> dict[int, str]:
        """The connected sites that will not take part, and why."""
        barred = self._current(self._barred)
        return {site: self._last_failure.get(site, _CANNOT_PAY) for site in barred}

    def exchange(self, packets: Mapping[int, Packet]) -> Iterator[tuple[int, Arrays]]:
        """Send the packets, and yield the arrays of each reply that comes in time."""
        tickets = self._send({k: p for k, p in packets.items() if k in self._ready}, False)
        for site in packets.keys() - tickets.keys():
            self.failed(site, "was charged but not asked, having dropped out earlier in the round")
        waiting = {ticket: self._sent[ticket] for ticket in tickets.values()}
        deadline = time.monotonic() + self._timeout
        while waiting:
            late = time.monotonic() >= deadline
            replies = self._poll()
            for ticket, sent in list(waiting.items()):
                if ticket in replies or late or self._online.get(sent.site) != sent.connection:
                    del waiting[ticket]
                    if (arrays := self._read(sent, replies.get(ticket))) is not None:
                        yield sent.site, arrays
            if waiting:
                time.sleep(POLL_SECONDS)

    def failed(self, site: int, what: str) -> None:
        """Record a failure. The site must accept a new invitation before it is asked again."""
        self._ready.pop(site, None)
        self.record(site, what)

    def record(self, site: int, what: str) -> None:
        """Record what a site did, for the log and the report."""
        self._last_failure[site] = what
        self._note(site, what)
        log.warning("Site %r %s", self._names[site], what)

    def _current(self, connections: Mapping[int, str]) -> list[int]:
        return sorted(
            site for site, label in self._online.items() if connections.get(site) == label
        )

    def _send(self, packets: Mapping[int, Packet], invitation: bool) -> Mapping[int, str]:
        tickets = self._transport.send(packets, self._timeout) if packets else {}
        connections = self._invited if invitation else self._ready
        for site, ticket in tickets.items():
            self._sent[ticket] = _Sent(site, connections[site], invitation)
        return tickets

    def _poll(self) -> dict[str, Packet | None]:
        """Invite newcomers, take in the replies to invitations, and return the other replies."""
        self._online = self._transport.online()  # First, so that a reply sent on leaving counts.
        known = {
            k for held in (self._ready, self._invited, self._barred) for k in self._current(held)
        }
        newcomers = {site: label for site, label in self._online.items() if site not in known}
        self._invited |= newcomers
        invitations = {site: self._invitation(site) for site in newcomers}
        for site in newcomers.keys() - self._send(invitations, True).keys():
            del self._invited[site]

        replies = {}
        for ticket, packet in (self._transport.receive(self._sent) if self._sent else {}).items():
            sent = self._sent.pop(ticket)
            if not sent.invitation:
                replies[ticket] = packet
            elif self._invited.get(sent.site) == sent.connection:
                del self._invited[sent.site]
                if packet is None:  # It expired unread, so the next poll sends another.
                    continue
                if self._read(sent, packet) is not None and sent.site not in self._barred:
                    self._ready[sent.site] = sent.connection
                    log.info("Site %r is ready", self._names[sent.site])
                else:
                    self._barred[sent.site] = sent.connection
        return replies

    def _read(self, sent: _Sent, packet: Packet | None) -> Arrays | None:
        """A reply's arrays, or None once its failure is recorded."""
        site = sent.site
        if packet is None:
            self.failed(site, SILENT)
            return None
        if (header := ReplyHeader.read(packet)) is None:
            self.failed(site, MALFORMED)
            return None
        self._barred.pop(site, None)
        if header.refused == "budget" and not sent.invitation and self.headers[site].can_evaluate:
            self.headers[site] = self.headers[site].model_copy(update={"can_pay": False})
            self.record(site, _CANNOT_PAY)
            return None
        if header.refused or not (header.can_pay or header.can_evaluate):
            self._ready.pop(site, None)
            self._barred[site] = sent.connection
        if header.refused:
            cause = REFUSALS[header.refused]
            if header.column is not None and header.column < len(self._columns):
                cause += f": see column {self._columns[header.column]!r}"
            self.failed(site, f"refused ({cause})")
            return None
        self.headers[site] = header
        return packet.arrays
