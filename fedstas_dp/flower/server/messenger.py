"""The server's messages to its sites, and their well-formed replies."""

from collections.abc import Callable, Iterator
from typing import Any

from fedstas_dp.flower.keys import key_digest
from fedstas_dp.flower.server.availability import MALFORMED, Availability
from fedstas_dp.flower.server.replies import is_well_formed
from fedstas_dp.flower.wire import (
    Arrays,
    ExpectedReleases,
    Invitation,
    Member,
    Packet,
    ReleaseRequest,
    RunTerms,
    Transport,
    input_map_digest,
    new_token,
)
from fedstas_dp.protocol.federation import Broadcast
from fedstas_dp.protocol.plan import Plan
from fedstas_dp.protocol.requests import Request, SizeRequest
from privacy import Ledger, Mechanism, Planned, SubsampledGaussian
from privacy.report import EVALUATION_RANGE, UPDATE


class Messenger:
    """Invites the sites, and carries requests to them. It charges nothing.

    Args:
        plan: Gives the plan or, before there is one, its dry run.
        encoding: The content of `encoding.json`.
        partition: The run's `partition_terms`.
        note: Told of each failure, with the site and what it did.
        timeout: Seconds to wait for a reply.
    """

    def __init__(
        self,
        transport: Transport,
        ledger: Ledger,
        terms: RunTerms,
        plan: Callable[[], Plan],
        encoding: dict[str, Any],
        partition: dict[str, Any],
        note: Callable[[int, str], None],
        timeout: float,
    ) -> None:
        self._ledger, self._terms, self._plan, self._encoding = ledger, terms, plan, encoding
        self._names = [ledger.name(site) for site in range(len(ledger))]
        self._keys = [key_digest(key) for key in transport.keys]
        self._input_maps: dict[str, str | None] = {}  # The one that each session is known to hold.
        self._last_updates: dict[int, Mechanism] = {}
        self._charges_read, self._partition = 0, partition
        columns = [feature["name"] for feature in encoding.get("features", ())]
        self.availability = Availability(
            transport, self._names, self._invitation, note, columns, timeout
        )

    def exchange(self, request: Request, broadcast: Broadcast) -> Iterator[tuple[int, Arrays]]:
        """Send every member the same request, and yield each good reply as it comes."""
        sites, trust = self.availability, self._terms.scope.trust
        clients, arrays, input_map = request.clients.tolist(), {}, None
        sessions = {site: sites.headers[site].session for site in clients}
        common: dict[str, Any] = {"attempt": new_token(), "gate": self._ledger.gate}
        if not isinstance(request, SizeRequest):
            arrays, input_map = {"weights": broadcast.weights.cpu().numpy()}, broadcast.input_map
            if request.coefficients is not None and trust == "distributed":
                common["members"] = [
                    Member(key=self._keys[k], session=sessions[k]) for k in clients
                ]
        digest = input_map_digest(input_map) if input_map else None
        with_map = arrays | input_map.arrays() if input_map else arrays
        packets = {}
        for position, site in enumerate(clients):
            header = ReleaseRequest(
                **self._about(site), **common, request=request, position=position, input_map=digest
            )
            holds_map = self._input_maps.get(sessions[site]) == digest
            packets[site] = header.packet(arrays if holds_map else with_map)
        for site, reply in sites.exchange(packets):
            if not is_well_formed(reply, request, trust):
                sites.failed(site, MALFORMED)
                continue
            if digest:
                self._input_maps[sessions[site]] = digest
            if sites.withdrawn(site) and self._ledger.can_pay(site, self._next_update(site)):
                sites.failed(site, f"used up its own budget in round {request.round}")
            yield site, reply

    def _invitation(self, site: int) -> Packet:
        plan = self._plan()
        assert isinstance(plan.update, SubsampledGaussian)
        updates = Planned(mechanism=plan.update, uses=plan.rounds_per_client, channel=UPDATE)
        return Invitation(
            **self._about(site),
            expected=ExpectedReleases(
                cohort=plan.initial.cohort, releases=(*plan.releases, updates)
            ),
            encoding=self._encoding,
            partition=self._partition,
            sites=dict(zip(self._names, self._keys, strict=True)),
        ).packet()

    def _about(self, site: int) -> dict[str, Any]:
        return {
            "site": self._names[site],
            "terms": self._terms,
            "next_update": self._next_update(site),
        }

    def _next_update(self, site: int) -> Any:
        """The likely mechanism of the site's next update. Under a schedule, each has its own."""
        for charge in self._ledger.history(start=self._charges_read):
            self._charges_read += 1
            if charge.channel == UPDATE:
                self._last_updates |= dict.fromkeys(charge.clients.tolist(), charge.mechanism)
        plan = self._plan()
        update: Any = plan.update
        if plan.noise == "by_turns":
            update = self._last_updates.get(site, update)
        if plan.initial.holdout and self._ledger.gate and not self._ledger.can_pay(site, update):
            # Only the evaluation is left, and the site must stay for it.
            final = plan.mechanism(EVALUATION_RANGE).model_dump(exclude={"kind"})
            return SubsampledGaussian(rate=1.0, **final)
        return update
