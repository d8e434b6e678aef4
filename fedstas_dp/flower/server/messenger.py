"""The server's messages to its sites, and their well-formed replies."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fedstas_dp.flower.keys import key_digest
from fedstas_dp.flower.row_rules import RowRules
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
from fedstas_dp.protocol.requests import EvaluationRequest, Request, SizeRequest
from privacy import GaussianFilter, Ledger, Mechanism, Planned, RenyiFilter, SubsampledGaussian
from privacy.report import EVALUATION, EVALUATION_RANGE, UPDATE


class Messenger:
    """Invites the sites, and carries requests to them. It charges nothing.

    Args:
        plan: Gives the plan or, before there is one, its dry run.
        encoding: The content of `encoding.json`.
        shares: The `share_mark` of each site that is dealt a share, by name.
        rules: What the run's settings say of the sites' rows.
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
        shares: Mapping[str, str | None],
        rules: RowRules,
        note: Callable[[int, str], None],
        timeout: float,
    ) -> None:
        self._ledger, self._terms, self._plan, self._encoding = ledger, terms, plan, encoding
        self._names = [ledger.name(site) for site in range(len(ledger))]
        self._keys = [key_digest(key) for key in transport.keys]
        self._input_maps: dict[str, str | None] = {}  # The one that each session is known to hold.
        self._last_updates: dict[int, Mechanism] = {}
        self._evaluated: dict[int, set[str]] = {}  # The channels since each site's last update.
        self._charges_read, self._shares, self._rules = 0, shares, rules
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
            spent = not (sites.headers[site].can_pay or isinstance(request, EvaluationRequest))
            if spent and self._run_can_pay(site):
                sites.record(site, f"used up its own budget in round {request.round}")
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
            share=self._shares.get(self._names[site]),
            rules=self._rules,
            sites=dict(zip(self._names, self._keys, strict=True)),
        ).packet()

    def _about(self, site: int) -> dict[str, Any]:
        for charge in self._ledger.history(start=self._charges_read):
            self._charges_read += 1
            for client in charge.clients.tolist():
                if charge.channel == UPDATE:
                    self._last_updates[client], self._evaluated[client] = charge.mechanism, set()
                self._evaluated.setdefault(client, set()).add(charge.channel)
        to_come = {EVALUATION_RANGE, EVALUATION} - self._evaluated.get(site, set())
        return {
            "site": self._names[site],
            "terms": self._terms,
            "next_update": self._next_update(site),
            "evaluation": [r.mechanism for r in self._plan().releases if r.channel in to_come],
        }

    def _run_can_pay(self, site: int) -> bool:
        """Whether the run's own budget has room for another update, before the evaluation."""
        plan, update = self._plan(), self._next_update(site)
        if not self._ledger.can_pay(site, update):
            return False
        if not isinstance(gate := self._ledger.gate, RenyiFilter | GaussianFilter):
            return True
        return bool(
            gate.measure(update.cost) + plan.reserve <= self._ledger.filter_balances(site)[0]
        )

    def _next_update(self, site: int) -> Any:
        """The likely mechanism of the site's next update. Under a schedule, each has its own."""
        plan = self._plan()
        return (
            self._last_updates.get(site, plan.update) if plan.noise == "by_turns" else plan.update
        )
