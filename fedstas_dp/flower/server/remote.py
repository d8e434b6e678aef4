"""Sites on other machines as a `Federation`, with a ledger that never shows less than theirs."""

import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstas_dp.config.schema import Config
from fedstas_dp.errors import RunError
from fedstas_dp.flower.row_rules import FRACTIONS, RowRules
from fedstas_dp.flower.server.messenger import Messenger
from fedstas_dp.flower.server.state import AskedSize, ServerState
from fedstas_dp.flower.wire import Arrays, RunTerms, Transport
from fedstas_dp.protocol.federation import Broadcast, Reply
from fedstas_dp.protocol.masking import MaskError, unmask
from fedstas_dp.protocol.plan import Plan
from fedstas_dp.protocol.requests import Request, SizeRequest, SumRequest
from privacy import Gate, Ledger, Permit, Streams
from privacy.core.schema import Floats
from privacy.report import SIZE

log = logging.getLogger(__name__)


class RemoteSites:
    """A sum is charged before it is asked for, so a silent site stays charged.

    A size is charged when it arrives, with its value. The request is on disk before it goes out,
    and one that no value ever follows is charged without one.

    Args:
        state: The file that holds the `ServerState`.
        plan: Gives the plan or, before there is one, its dry run.
        encoding: The content of `encoding.json`.
        shares: The `share_mark` of each site that is dealt a share, by name.
        timeout: Seconds to wait for a reply, or for enough sites when too many are away.

    Attributes:
        finished: Whether all rounds were done before a restart, so that no site is invited.
    """

    def __init__(
        self,
        config: Config,
        transport: Transport,
        ledger: Ledger,
        state: Path,
        terms: RunTerms,
        plan: Callable[[], Plan],
        encoding: dict[str, Any],
        shares: Mapping[str, str | None],
        timeout: float,
    ) -> None:
        self.ledger, self.finished = ledger, False
        self._config, self._scope, self._timeout = config, terms.scope, timeout
        self._path, self._state = state, ServerState.load(state, ledger)
        self._messenger = Messenger(
            transport,
            ledger,
            terms,
            plan,
            encoding,
            shares,
            RowRules.of(config.data),
            self._note,
            timeout,
        )
        self._availability = self._messenger.availability
        self._settle_sizes(final=False)

    def gather(self, seconds: float, allow_refusals: bool) -> None:
        """Wait for all sites. A run that has spent nothing stops here if one of them refuses."""
        names = [self.ledger.name(site) for site in range(len(self.ledger))]
        log.info("Waiting up to %g s for %d sites", seconds, len(names))
        ready = self._availability.gather(seconds, lambda _: False, to_evaluate=True)
        refusals = self._availability.refusals()
        if not self.ledger.charges:
            if refusals and not allow_refusals:
                raise RunError(
                    "".join(f"site {names[site]!r} {what}. " for site, what in refusals.items())
                    + "Nothing is spent. The site's own log has the details. To train without it, "
                    "pass --allow-refusals"
                )
            if len(ready) < (least := self._least_cohort(ready)):
                few = f"only {len(ready)} of the {least} sites that a sum needs are ready"
                raise RunError(
                    f"{few if ready else 'no site is ready'}, so the run has not started"
                )
        for site in sorted(set(range(len(names))) - set(ready)):
            log.warning("Going on without site %r, which may join later", names[site])

    def charged(self) -> set[int]:
        """The sites that the ledger holds a charge for."""
        return {site for charge in self.ledger.history() for site in charge.clients.tolist()}

    def reachable(self, to_evaluate: bool = False) -> NDArray[np.bool_]:
        def enough(sites: Collection[int]) -> bool:
            return len(sites) >= self._least_cohort(sites)

        ready = np.zeros(len(self.ledger), dtype=bool)
        if not self.finished:
            ready[self._availability.gather(self._timeout, enough, to_evaluate)] = True
        return ready

    def freeze(self, gate: Gate) -> None:
        self.ledger.freeze(gate)

    def ask(self, request: Request, broadcast: Broadcast) -> Iterator[Reply]:
        self._note_rules(request.clients.tolist())
        if isinstance(request, SizeRequest):
            yield self._ask_sizes(request, broadcast)
            return
        clients, joint = request.clients, request.coefficients is not None
        nothing = np.zeros((0, request.width))
        if joint and len(clients) < (least := self._least_cohort(clients.tolist())):
            log.warning("A sum needs %d sites, and only %d can take part", least, len(clients))
            yield Reply(clients[:0], nothing)
            return
        permit = self.ledger.pay(
            clients,
            request.mechanism,
            request.channel,
            round=request.round,
            noise_multipliers=request.noise_multipliers,
        )
        # In the order of the sites, so that a sum does not depend on who was quickest.
        replies = dict(sorted(self._messenger.exchange(request, broadcast)))
        if not joint:
            for site, arrays in replies.items():
                index = arrays["index"][None] if "index" in arrays else None
                yield Reply(np.array([site]), arrays["values"][None], index)
            return
        whole = len(replies) == len(clients)
        total = self._total(request, permit, list(replies.values())) if whole else None
        yield Reply(np.array(list(replies), np.int64), nothing if total is None else total[None])

    def settle(self) -> list[str]:
        """Charge the size reports that never arrived, and return the notes for the report."""
        self._settle_sizes(final=True)
        notes = [
            f"Site {self.ledger.name(site)!r} {what}" + (f", {times} times." if times > 1 else ".")
            for site, failures in sorted(self._state.failures.items())
            for what, times in failures.items()
        ]
        notes += [
            f"Site {self.ledger.name(site)!r} sets data.{name}, which the run does not."
            + " The rows that this takes as public have no protection." * (name in FRACTIONS)
            for site, names in sorted(self._state.added_rules.items())
            for name in sorted(names)
        ]
        absent = sorted(set(range(len(self.ledger))) - self.charged())
        return notes + [f"Site {self.ledger.name(site)!r} took no part." for site in absent]

    def _least_cohort(self, sites: Collection[int]) -> int:
        """The fewest members that the run and all these sites accept in a joint sum."""
        if self._scope.trust == "local":
            return 1
        theirs = (self._availability.headers[site].min_cohort for site in sites)
        return max(self._scope.colluders + 1, self._config.min_cohort or 1, *theirs)

    def _total(self, request: SumRequest, permit: Permit, replies: list[Arrays]) -> Floats | None:
        """The noisy joint sum of a whole cohort's replies, or None if it cannot be unmasked."""
        if self._scope.trust == "distributed":
            try:
                return unmask((arrays["masked"] for arrays in replies), request.width)
            except MaskError:
                for site in request.clients.tolist():
                    self._availability.failed(site, "was in a sum whose masks did not cancel")
                return None
        total = sum((arrays["values"] for arrays in replies), np.zeros(request.width))
        streams, seed = Streams(), self._config.noise_seed
        if seed is not None:  # The label under which the simulator draws this noise.
            label = [seed, self.ledger.name(0), f"{request.channel} joint", request.round]
            streams = Streams.repeatable([json.dumps(label)])
        permit.add_joint_noise(total, streams)
        return total

    def _ask_sizes(self, request: SizeRequest, broadcast: Broadcast) -> Reply:
        mechanism, clients = request.mechanism, request.clients
        self.ledger.check(clients, mechanism, SIZE)
        asked = AskedSize(round=request.round, mechanism=mechanism, since=self.ledger.charges)
        self._state.asked_sizes = dict.fromkeys(clients.tolist(), asked) | self._unpaid_sizes()
        self._state.save(self._path)
        sizes = dict(sorted(self._messenger.exchange(request, broadcast)))
        answered = np.array(list(sizes), np.int64)
        values = np.array([arrays["values"][0] for arrays in sizes.values()], np.int64)
        self._settle_sizes(final=False, but=sizes)
        if sizes:
            self.ledger.charge(answered, mechanism, SIZE, round=request.round, released=values)
        return Reply(answered, values)

    def _unpaid_sizes(self) -> dict[int, AskedSize]:
        return {
            site: asked
            for site, asked in self._state.asked_sizes.items()
            if all(c.channel != SIZE for c in self.ledger.history(site, start=asked.since))
        }

    def _settle_sizes(self, *, final: bool, but: Collection[int] = ()) -> None:
        """A site repeats a geometric report at no cost, so that one may yet arrive."""
        for site, asked in self._unpaid_sizes().items():
            if site not in but and (final or asked.mechanism.kind != "geometric"):
                self.ledger.charge([site], asked.mechanism, SIZE, round=asked.round)

    def _note_rules(self, sites: Collection[int]) -> None:
        known = self._state.added_rules
        for site in sites:
            if new := set(self._availability.headers[site].added_rules) - known.get(site, set()):
                known.setdefault(site, set()).update(new)
                self._state.save(self._path)

    def _note(self, site: int, what: str) -> None:
        failures = self._state.failures.setdefault(site, {})
        failures[what] = failures.get(what, 0) + 1
        self._state.save(self._path)
