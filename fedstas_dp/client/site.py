"""The holder of records. It charges its ledger, and only then releases anything."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedstas_dp.backends.precision import full_precision
from fedstas_dp.backends.threads import spread
from fedstas_dp.client.dropout import seed_dropout
from fedstas_dp.client.releases import RELEASES, Release
from fedstas_dp.client.sums import Holdings, Sums, ranges
from fedstas_dp.client.task import Task
from fedstas_dp.client.workers import in_parts
from fedstas_dp.data.holdout import separated
from fedstas_dp.data.lazy import mapped
from fedstas_dp.data.records import Records
from fedstas_dp.protocol.federation import Broadcast, Reply
from fedstas_dp.protocol.input_map import InputMap
from fedstas_dp.protocol.requests import ClientUpdateRequest, Request, SizeRequest, SumRequest
from fedstas_dp.protocol.statistic import Statistic
from privacy import Gate, Ledger, Permit, PrivacyError, Streams
from privacy.core.schema import Floats, Ints

_FIRST = np.zeros(1, np.int64)


class Site:
    """One or more clients with their records and ledger: a whole simulation, or one hospital.

    Args:
        records: The clients' rows, in the order of the ledger's clients. Those that are
            marked as held out serve the evaluation alone.
        ledger: Its scope decides the unit and the trust model.
        statistics: The releases of the set-up phase that this site will make, by name.
        noise_seed: Makes the noise repeatable, and so useless for privacy.
        allow_unprotected: Whether to answer requests for sums without noise.
    """

    def __init__(
        self,
        records: Records,
        task: Task,
        ledger: Ledger,
        *,
        statistics: Mapping[str, Statistic] | None = None,
        noise_seed: int | None = None,
        allow_unprotected: bool = False,
    ) -> None:
        self.ledger, self._scope, self._task = ledger, ledger.terms.scope, task
        self._statistics = statistics or {}
        self._noise_seed, self._allow_unprotected = noise_seed, allow_unprotected
        records = separated(records)  # Client k's held-out rows are at place k + len(ledger).
        self._raw_inputs = self._inputs = records.inputs.to(task.model.device)
        self._raw_targets = self._targets = records.targets.to(task.model.device)
        self._input_map: InputMap | None = None

        # The row offsets of the units, and each client's offset among those units.
        self._units: Ints | None = None
        if self._scope.unit == "client":
            self._units = np.unique(records.offsets)
        elif self._scope.unit == "person":
            if records.persons is None:
                raise PrivacyError("the unit is a person, and the records name no persons")
            self._units = records.persons
        offsets = records.offsets
        self._offsets = offsets if self._units is None else np.searchsorted(self._units, offsets)
        self._sizes = np.diff(self._offsets)

        self._reported = np.zeros(len(ledger), dtype=bool)
        self._released_sizes = np.zeros(len(ledger), dtype=np.int64)
        for charge in ledger.history():
            if charge.mechanism.kind == "geometric" and charge.released is not None:
                self._remember(charge.clients, charge.released)

    def reachable(self, to_evaluate: bool = False) -> NDArray[np.bool_]:
        return np.ones(len(self.ledger), dtype=bool)

    def freeze(self, gate: Gate) -> None:
        self.ledger.freeze(gate)

    def ask(self, request: Request, broadcast: Broadcast) -> Iterator[Reply]:
        """Answer for a whole simulated cohort, a few clients at a time."""
        clients = request.clients
        if isinstance(request, SizeRequest):
            yield self._report_sizes(request, clients)
            return
        release, permit = self._pay(request, broadcast, clients, slice(None))
        with self._secret_dropout(request):
            if request.coefficients is None:
                yield from self._replies(release, permit, clients)
            else:
                yield Reply(clients, self._joint_sum(release, permit)[None])

    def answer(self, request: Request, member: int, broadcast: Broadcast) -> Reply:
        """Answer as the site's only client, which is at place `member` in the request's cohort.

        For a joint sum, the reply is this client's part, in float64. Under `distributed` it holds
        only a share of the noise, so it must be masked before it leaves.
        """
        if isinstance(request, SizeRequest):
            return self._report_sizes(request, _FIRST)
        self._task.backend.check_weights(broadcast.weights.to(self._task.model.device))
        release, permit = self._pay(request, broadcast, _FIRST, slice(member, member + 1))
        release.check = self._task.backend.check_weights
        with self._secret_dropout(request):
            if request.coefficients is None:
                return next(self._replies(release, permit, _FIRST))
            own = np.array(request.coefficients[member : member + 1])
            return Reply(_FIRST, self._member_parts(release, permit, _FIRST, _FIRST, own))

    @contextmanager
    def _secret_dropout(self, request: SumRequest) -> Iterator[None]:
        """Seed torch secretly, and again afterwards, since how far it has moved counts records."""
        device = self._task.model.device
        seed_dropout(self._streams(request, _FIRST, " dropout"), device)
        try:
            yield
        finally:
            seed_dropout(self._streams(request, _FIRST, " after dropout"), device)

    def _pay(
        self, request: SumRequest, broadcast: Broadcast, clients: Ints, members: slice
    ) -> tuple[Release[Any], Permit]:
        """Check the request against public values, and charge these clients in one write."""
        device, mechanism = self._task.model.device, request.mechanism
        kind = RELEASES[request.kind]  # type: ignore[attr-defined]
        release = kind(request, self._task, broadcast.weights.to(device), self._statistics)
        joint = request.coefficients is not None
        if release.width != request.width:
            raise PrivacyError(f"a {request.channel} has {release.width} values here")
        if isinstance(request, ClientUpdateRequest) and self._scope.unit != "client":
            raise PrivacyError("a clipped client update protects nothing but a whole client")
        if joint and (self._scope.trust == "local" or mechanism.steps > 1 or not mechanism.clip):
            raise PrivacyError("a joint sum needs distributed or central trust, and one noisy step")
        if getattr(mechanism, "shares", 1) > self._scope.shares(len(request.clients) * joint):
            raise PrivacyError("the noise is split into more shares than honest members would add")
        self._use(broadcast.input_map)
        own_noise = request.noise_multipliers
        permit = self.ledger.pay(
            clients,
            mechanism,
            request.channel,
            round=request.round,
            noise_multipliers=None if own_noise is None else own_noise[members],
            allow_unprotected=self._allow_unprotected,
        )
        return release, permit

    def _replies(self, release: Release[Any], permit: Permit, clients: Ints) -> Iterator[Reply]:
        def reply(at: Ints) -> Reply:
            return Reply(clients[at], *release.reply(self._sums(release, permit, clients, at)))

        work = self._work(release, clients)
        return in_parts(reply, np.arange(len(clients)), release.width, work)

    def _joint_sum(self, release: Release[Any], permit: Permit) -> Floats:
        """What the server would learn, with no masks, since every member is here."""
        request, clients = release.request, release.request.clients
        everyone, asked = np.arange(len(clients)), np.array(request.coefficients)
        # Repeatable noise must match a real federation's, so each member then adds its own share.
        by_member = self._noise_seed is not None and self._scope.trust == "distributed"
        coefficients = permit.coefficients(everyone, asked)
        pooled = not by_member and bool((coefficients == coefficients[0]).all())

        def total_of(at: Ints) -> Floats:
            if by_member:
                return np.asarray(
                    self._member_parts(release, permit, clients, at, asked[at]).sum(0)
                )
            sums = self._sums(release, permit, clients, at).clipped(release.contribution, 0, pooled)
            rows = sums[0].cpu().numpy()
            # einsum, because a BLAS call would wake threads that compete with torch's.
            return np.asarray(np.einsum("c,cp->p", coefficients[at[: len(rows)]], rows))

        held = release.width  # The values that are in memory for each client.
        if pooled:
            whole = isinstance(request, ClientUpdateRequest)
            held = math.ceil(held * request.mechanism.rate) if whole else 1
        parts = in_parts(total_of, everyone, held, self._work(release, clients))
        total = sum(parts, np.zeros(release.width))
        if not by_member:
            permit.add_joint_noise(total, self._streams(request, _FIRST, " joint"))
        return total

    def _member_parts(
        self, release: Release[Any], permit: Permit, clients: Ints, at: Ints, asked: Floats
    ) -> Floats:
        sums = self._sums(release, permit, clients, at).clipped(release.contribution)[0]
        streams = self._streams(release.request, clients[at], " share")
        return permit.member_parts(at, sums.cpu().numpy(), asked, streams)

    def _sums(self, release: Release[Any], permit: Permit, clients: Ints, at: Ints) -> Sums:
        """The sums of the clients at these places among those who paid."""
        request, own = release.request, clients[at]
        part = own + len(self.ledger) * release.held_out
        starts, lengths = ranges(self._offsets[part], self._sizes[part]), None
        if self._units is not None:
            starts, lengths = self._units[starts], self._units[starts + 1] - self._units[starts]
        holdings = Holdings(self._inputs, self._targets, starts, lengths, self._sizes[part])
        sizes = np.maximum(self._released_sizes[own], request.least_size)
        streams = self._streams(request, own)
        return Sums(holdings, permit.mechanism, sizes, streams, partial(permit.add_noise, at))

    def _work(self, release: Release[Any], clients: Ints) -> float:
        """How many values one step touches, by public sizes. It is 0 if threads would not help."""
        request, task = release.request, self._task
        if not (release.work and task.backend.thread_safe and task.model.device.type == "cpu"):
            return 0
        sizes = np.maximum(self._released_sizes[clients], request.least_size)
        return float(
            len(clients) * release.width + sizes.sum() * request.mechanism.rate * release.work
        )

    def _use(self, input_map: InputMap | None) -> None:
        """Map the inputs, once for as long as the map stays the same object."""
        if input_map is not self._input_map:
            self._inputs, self._targets, self._input_map = self._raw_inputs, self._raw_targets, None
            if input_map is not None:
                self._targets = input_map.targets(self._raw_targets)
                with full_precision(self._task.model.device):
                    self._inputs = mapped(input_map.apply, self._raw_inputs)
                self._input_map = input_map

    def _report_sizes(self, request: SizeRequest, clients: Ints) -> Reply:
        """The values are held back until they are on disk, in the same write as their charge."""
        mechanism, remembered = request.mechanism, request.mechanism.kind == "geometric"
        fresh = clients[~self._reported[clients]] if remembered else clients
        if len(fresh):
            self.ledger.check(fresh, mechanism, request.channel)
            values = mechanism.release(self._sizes[fresh], self._streams(request, fresh))
            self.ledger.charge(
                fresh, mechanism, request.channel, round=request.round, released=values
            )
            if not remembered:
                return Reply(clients, values)
            self._remember(fresh, values)
        return Reply(clients, self._released_sizes[clients])

    def _remember(self, clients: Ints, values: Ints) -> None:
        self._reported[clients] = True
        self._released_sizes[clients] = values

    def _streams(self, request: SizeRequest | SumRequest, clients: Ints, use: str = "") -> Streams:
        """A fresh key for each client and each release."""
        if self._noise_seed is None:
            streams = Streams(len(clients))
        else:
            purpose = request.channel + use, request.round
            names = map(self.ledger.name, clients.tolist())
            streams = Streams.repeatable(json.dumps([self._noise_seed, n, *purpose]) for n in names)
        streams.spread = spread
        return streams
