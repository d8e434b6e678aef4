"""A site's side of a run: it checks each message against its own settings, and then answers."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError

from fedstas_dp.client.site import Site
from fedstas_dp.client.task import Task
from fedstas_dp.config.schema import Config
from fedstas_dp.data.encoding import Encoding
from fedstas_dp.data.holdout import held_out
from fedstas_dp.errors import ConfigError, ModelError
from fedstas_dp.flower.client.accounts import (
    RUNS,
    affords,
    note_unprotected,
    run_ledger,
    run_rows,
    total_filter,
    total_ledger,
)
from fedstas_dp.flower.client.alignment import aligned
from fedstas_dp.flower.client.broadcast import BroadcastReader
from fedstas_dp.flower.client.peers import Peers
from fedstas_dp.flower.client.policy import check_request, check_rules, check_run, own_scope
from fedstas_dp.flower.client.results import accept_results
from fedstas_dp.flower.client.settings import check_own_folder, check_settings, own_data
from fedstas_dp.flower.keys import site_name
from fedstas_dp.flower.row_rules import PERSON, RowRules, RuleName
from fedstas_dp.flower.shares import SHARE, pin_share, share_mark
from fedstas_dp.flower.wire import (
    MESSAGE,
    REFUSALS,
    Arrays,
    ExpectedReleases,
    Invitation,
    Message,
    Packet,
    Refusal,
    ReleaseRequest,
    ReplyHeader,
    Results,
    RunTerms,
    is_other_version,
)
from fedstas_dp.protocol.federation import Broadcast
from fedstas_dp.protocol.requests import SizeRequest
from fedstas_dp.protocol.statistic import Statistic
from privacy import Budget, BudgetExceeded, Ledger, Mechanism, PrivacyError
from privacy.auditing.result import printable
from privacy.report import EVALUATION, EVALUATION_RANGE, UPDATE

log = logging.getLogger(__name__)


class _Joined(NamedTuple):
    terms: RunTerms
    encoding: Encoding
    site: Site
    task: Task
    expected: ExpectedReleases
    added_rules: tuple[RuleName, ...]


class Responder:
    """Reads and checks the site's data when it is made, so that no later reply depends on a fault.

    Args:
        config: The site's own settings. See `settings`.
        folder: Where its key, peers and ledgers are.
        statistics: The releases of the set-up phase that it will make, by name.
    """

    def __init__(
        self, config: Config, folder: Path, statistics: Mapping[str, Statistic] | None = None
    ) -> None:
        check_settings(config)
        self.name, self._config, self._folder = site_name(folder), config, folder
        self._statistics = statistics or {}
        self._peers = Peers(folder, required=config.trust == "distributed")
        pinned = (folder / SHARE).exists()
        self._records, self._public = own_data(config, self.name, pinned)
        self._warn_if_empty()
        self._share = share_mark(self._records, self._public)
        if pinned:
            pin_share(folder, self._records)
        else:
            check_own_folder(config, self._public, self.name)
        self._encoding = Encoding.model_validate(self._public.encoding)
        task = self._task(config)
        task.prepare(self._records)
        self._encoder = task.encoder
        budget = Budget(epsilon=config.budget.epsilon, delta=config.budget.delta)
        person = RowRules.of(config.data, PERSON) if config.unit == "person" else None
        repeatable = config.noise_seed is not None
        self.total = total_ledger(folder, budget, own_scope(config), repeatable, person)
        note_unprotected(folder, config.data, self._public)
        self._joined: _Joined | None = None
        self._broadcasts = BroadcastReader()

    def __call__(self, packet: Packet) -> Packet:
        """A release, or a fixed code. The text of an error goes to the site's own log."""
        try:
            return self._answer(MESSAGE.validate_json(packet.header), packet.arrays)
        except Refusal as error:
            refusal = error
        except BudgetExceeded as error:
            refusal = Refusal("budget", str(error))
        except ValidationError as error:
            refusal = Refusal("version" if is_other_version(error) else "request", str(error))
        except ModelError as error:
            refusal = Refusal("model", str(error))
        except (PrivacyError, ConfigError) as error:
            refusal = Refusal("request", str(error))
        except Exception:
            log.exception("A request failed")
            refusal = Refusal("failed")
        log.warning("Refused: %s. %s", REFUSALS[refusal.code], printable(refusal.detail[:1000]))
        return ReplyHeader(refused=refusal.code, column=refusal.column).packet()

    def _answer(self, message: Message, arrays: Arrays) -> Packet:
        if message.site != self.name:
            raise Refusal("name", f"The server calls this site {message.site!r}")
        if isinstance(message, Results):
            return ReplyHeader().packet(accept_results(self._folder, message.terms.run, arrays))
        if isinstance(message, Invitation):
            self._join(message)
            arrays = {}
        else:
            arrays = self._release(message, arrays)
        assert self._joined is not None
        total = self._total_for(self._joined.expected, message.terms)
        header = ReplyHeader(
            can_pay=affords(total, message.next_update, *message.evaluation),
            can_evaluate=bool(message.evaluation) and affords(total, *message.evaluation),
            session=self._peers.session,
            min_cohort=self._config.min_cohort or 1,
            added_rules=self._joined.added_rules,
        )
        return header.packet(arrays)

    def _total_for(self, expected: ExpectedReleases, terms: RunTerms) -> Ledger:
        """The total or, while it has no filter, a stand-in with the one this run would give it."""
        if self.total.gate is not None:
            return self.total
        trial = Ledger(self.total.terms.budget, [self.name], scope=self.total.terms.scope)
        trial.freeze(partial(total_filter, expected, terms, self._config.budget.gate))
        return trial

    def _join(self, invitation: Invitation) -> None:
        terms, encoding = invitation.terms, Encoding.model_validate(invitation.encoding)
        own = self._config
        if self._encoder:  # A run names an encoder by its revision, and never by a path.
            own = own.model_copy(update={"features": self._encoder})
        check_run(own, terms, invitation.expected, self._statistics)
        if invitation.share != self._share:
            raise Refusal("partition", "Use the server's data, seed and settings for the partition")
        added_rules = check_rules(own, invitation.rules)
        if terms.scope.trust == "distributed":
            self._peers.check_pinned(invitation.sites)
        needed: list[Mechanism] = [invitation.next_update, *invitation.evaluation]
        if not (self._folder / RUNS / f"{terms.run}.jsonl").exists():
            later = UPDATE, EVALUATION, EVALUATION_RANGE
            needed += (r.mechanism for r in invitation.expected.releases if r.channel not in later)
        elif invitation.evaluation:
            needed = needed[1:]  # A site that has been in the run comes back for its evaluation.
        if not affords(self._total_for(invitation.expected, terms), *needed):
            raise Refusal("budget")
        if not self._joined or self._joined[:2] != (terms, encoding):
            records = aligned(self._records, self._encoding, encoding)
            chosen = terms.model_dump(include={"model", "loss", "features", "seed"})
            if self._encoder:
                del chosen["features"]
            task = self._task(self._config.model_copy(update=chosen))
            if task.encoder != self._encoder:
                raise Refusal("model", "The encoder's revision has changed since the site started")
            if terms.model_digest not in map(task.fingerprint, (2, 1)):
                raise Refusal("model", "The same settings build other layers or frozen weights")
            if self._share:  # Not sooner, so that a site that was refused can correct its seed.
                pin_share(self._folder, self._records)
            ledger = run_ledger(self._folder, terms, self.total)
            records = held_out(records, terms.holdout, self._config.data.seed)
            site = Site(
                task.prepare(run_rows(self._folder, terms, ledger, records), refuse=False),
                task,
                ledger,
                statistics=self._statistics,
                noise_seed=self._config.noise_seed,
            )
            self._joined = _Joined(terms, encoding, site, task, invitation.expected, added_rules)
            log.info("Joined run %s, of epsilon %g", terms.run, terms.budget.epsilon)
            self._warn_if_empty()

    def _warn_if_empty(self) -> None:
        """Only the holder is told. A site that stayed away would show that it has no rows."""
        if not len(self._records.targets):
            column = self._config.data.client_column
            log.warning(
                "Site %r has no rows%s. It answers with noise alone, and that spends its budget. "
                "If it should have rows, stop it now and correct its name or its data",
                *(self.name, f", since column {column!r} never names it" if column else ""),
            )

    def _release(self, message: ReleaseRequest, arrays: Arrays) -> Arrays:
        request, terms, total = message.request, message.terms, self.total
        if self._joined is None or self._joined.terms != terms:
            raise Refusal("uninvited")
        _, _, site, task, expected, _ = self._joined
        broadcast, masked = Broadcast(torch.zeros(0)), None
        if not isinstance(request, SizeRequest):
            check_request(self._config, terms.scope, request)
            broadcast = self._broadcasts.read(task, message.input_map, arrays)
            if message.gate is None:
                raise Refusal("request", "It names no gate")
            if request.coefficients is not None and terms.scope.trust == "distributed":
                masked = self._peers.masking(message, arrays["weights"])
            site.freeze(message.gate)
        if total.gate is None:
            total.freeze(partial(total_filter, expected, terms, self._config.budget.gate))
        asked: Any = request.mechanism
        if not isinstance(request, SizeRequest) and request.noise_multipliers:
            asked = asked.with_noise(request.noise_multipliers[message.position])
        if message.evaluation and not affords(total, asked, *message.evaluation):
            raise Refusal("budget", "Too little would be left for the private evaluation")

        reply = site.answer(request, message.position, broadcast)
        values = reply.values[:1].reshape(-1)
        log.info(
            "Round %d: sent the %s. Spent %.3g of %g over all runs",
            *(request.round, request.channel, total.spend(), total.terms.budget.epsilon),
        )
        if masked:
            return {"masked": masked(values)}
        return {"values": values} | ({} if reply.index is None else {"index": reply.index[0]})

    def _task(self, config: Config) -> Task:
        if config.training.backend == "opacus":  # Its rounding follows the batch's size.
            training = config.training.model_copy(update={"backend": "reference"})
            config = config.model_copy(update={"training": training})
        return Task(config, self._public, (self._records.inputs, self._records.targets))
