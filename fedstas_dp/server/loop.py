"""The server loop. It is handed a `Federation`, so it sees released values and nothing else."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from fedstas_dp.config.schema import Config
from fedstas_dp.protocol.federation import Broadcast, Federation
from fedstas_dp.protocol.plan import InitialPlan, Plan
from fedstas_dp.protocol.requests import MAX_SKETCH_WIDTH, SketchRequest
from fedstas_dp.selection import RULES, Rule, restore
from fedstas_dp.server.client_statistics import ClientStatistics
from fedstas_dp.server.cohorts import RuleCohorts, ScheduledCohorts
from fedstas_dp.server.holdout import Holdout
from fedstas_dp.server.linear import LinearFit
from fedstas_dp.server.optimizer import Optimizer, ServerOptimizer, adam_rate
from fedstas_dp.server.planner import make_plan
from fedstas_dp.server.progress import Finished, Progress, Saved
from fedstas_dp.server.setup import ModelFacts, Setup
from fedstas_dp.server.shared_total import payers
from fedstas_dp.server.sizes import SizeReports
from fedstas_dp.server.updates import Updates
from privacy import BudgetExceeded
from privacy.core.schema import Ints
from privacy.report import SKETCH, Round

_NOBODY = np.arange(0)
_SKETCHES = "sketches"


class _Stop(Exception):
    """The run cannot go on, for the reason given."""


class Server:
    """Collects the sizes and freezes the gate when it is made, then runs rounds on request.

    Args:
        rule: The user's own selection rule, if any.
        optimizer: The user's own server optimizer, if any.
    """

    def __init__(
        self,
        config: Config,
        initial: InitialPlan,
        federation: Federation,
        facts: ModelFacts,
        progress: Progress,
        rule: Rule | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.config, self.progress, self.ledger = config, progress, federation.ledger
        self._federation, self._facts = federation, facts
        self.optimizer = ServerOptimizer(config, facts.weights, optimizer)
        for name, saved in (progress.checkpoint or {}).items():
            self.optimizer.state[name] = saved.to(facts.weights.device, copy=True)
        self.stopped: str | None = None

        self._sizes = initial.size_report and SizeReports(
            federation, initial.size_report, Broadcast(facts.weights)
        )
        sized, estimates = _NOBODY, np.zeros(0)
        if self._sizes and config.size_reports == "once":
            sized, estimates = self._sizes.first()
        # If fewer clients than a cohort have reported, the absent ones are taken to be like them.
        sizes = np.resize(estimates, max(len(sized), initial.cohort)) if len(sized) else None
        self.plan: Plan = progress.plan or make_plan(
            config, initial, sizes, facts.own_statistics, schedulable=rule is None
        )
        if progress.plan is None:
            progress.save_plan(self.plan)
        if self.plan.gate:
            federation.freeze(self.plan.gate)

        self.optimizer.adam_rate = adam_rate(self.plan)
        self.known = ClientStatistics(config, self.plan, len(facts.weights))
        self.known.set_sizes(sized, estimates)
        if sketches := progress.saved.get(_SKETCHES):
            arrays = sketches.arrays
            self.known.set_sketches(sketches.round, arrays["clients"], arrays["sketches"])
        for finished in progress.rounds:
            self.known.taken[finished.summary.drawn] += 1
        self.setup = Setup(self.plan, facts, progress)
        self.holdout = None
        if self.plan.initial.holdout and facts.reading:
            self.holdout = Holdout(self.plan, progress, facts.reading, facts.outputs)
        setting, state = (config, self.plan, federation), self.optimizer.state
        self._updates: Updates | LinearFit = Updates(*setting, state)
        if self.plan.initial.calibrated:
            self._updates = self.optimizer = LinearFit(*setting, self.setup, state)
        self._cohorts = (
            ScheduledCohorts(config, self.plan, self.ledger, self.known, progress)
            if self.plan.noise == "by_turns"
            else RuleCohorts(config, self.plan, self.ledger, self.known, rule or RULES[config.rule])
        )

    def rounds(self, evaluate: Callable[[], dict[str, float]]) -> Iterator[Finished]:
        """Run the set-up phase and the rounds that are left. If it ends early, `stopped` says why.

        `evaluate` gives the scores of the model so far.
        """
        config, saving = self.config, 0.0
        for number in range(len(self.progress.rounds) + 1, config.rounds + 1):
            start = time.perf_counter()
            try:
                self._set_up()
                summary = self._round(number)
            except (_Stop, BudgetExceeded) as reason:  # The latter: a shared total was taken.
                self.stop(str(reason))
                return
            seconds = time.perf_counter() - start + saving
            try:
                if number % config.evaluate_every == 0 or number == config.rounds:
                    scores = evaluate()
                    update = {"accuracy": scores.pop("accuracy", None), "scores": scores}
                    summary = summary.model_copy(update=update)
            finally:  # The round is paid for, so it is saved even if scoring it is interrupted.
                start = time.perf_counter()
                finished = Finished(summary=summary, seconds=seconds, charges=self.ledger.charges)
                self.progress.save_round(finished, self.optimizer.state)
                saving = time.perf_counter() - start  # It counts in the next round's time.
            yield finished

    def evaluate(self) -> None:
        """Ask for the private evaluation of the model so far, if the plan has one."""
        if self.holdout and self.progress.rounds and self.optimizer.model.isfinite().all():
            state = Broadcast(self.optimizer.model, self.setup.input_map)
            self.holdout.run(self._federation, self.known, state)

    def stop(self, reason: str) -> None:
        """Record why the run ends, unless all its rounds are done."""
        if (done := len(self.progress.rounds)) < self.config.rounds:
            self.stopped = f"stopped before round {done + 1} of {self.config.rounds}: {reason}"

    def _set_up(self) -> None:
        """Release the statistics that are left, and start from the weights that suit their map."""
        try:
            self.setup.run(self._federation, self.known)
        finally:  # The map so far is folded into the model that an interrupted run saves.
            start = self._facts.first_weights
            if start and self.setup.input_map and not self.progress.rounds:
                self.optimizer.weights.copy_(start(self.setup.input_map))
                self.optimizer.model.copy_(self.optimizer.weights)

    def _round(self, number: int) -> Round:
        known, sizes, once = self.known, self._sizes, self.config.size_reports == "once"
        if sizes and not known.sized.all():  # A client that was away joins once it has a size.
            known.set_sizes(*sizes.from_any_of(number, ~known.sized))
        state = Broadcast(self.optimizer.weights, self.setup.input_map)
        failed = np.zeros(len(known.sized), dtype=bool)
        sketched = self._refresh_sketches(number, state, failed)
        while True:  # A joint sum that misses a member stays charged, and is tried without it.
            cohort = self._cohorts.select(number, *self._eligible(number, failed))
            estimates = known.estimates[cohort.clients]
            size_estimate = float(
                (sizes.ask(number, cohort.clients)[1] if sizes and not once else estimates).sum()
            )
            rate = self.plan.sampling.rate(size_estimate)
            total = self._updates.average(number, rate, cohort, estimates, state)
            if total.values is not None:
                break
            failed[total.missing] = True
        self.optimizer.step(torch.from_numpy(total.values).to(state.weights), number)
        known.taken[cohort.clients] += 1
        return Round(
            round=number,
            eligible=cohort.eligible,
            sketched=sketched,
            drawn=cohort.clients,
            missing=total.missing,
            size_estimate=size_estimate,
            rate=rate,
            epsilon=self.ledger.largest_spend(),
        )

    def _eligible(
        self, number: int, failed: NDArray[np.bool_]
    ) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """Who can take part, how many rounds each client can pay for, and who can be asked."""
        affordable = self._cohorts.affordable(number)
        if self._sizes and self.config.size_reports == "each_round":
            affordable = np.minimum(affordable, self._sizes.affordable())
        payers = (affordable > 0) & self.known.sized
        if not payers.any():
            shared = " or the shared ledger's total" if self.ledger.total else ""
            raise _Stop(f"no client can pay for another round within its budget{shared}")
        present = self._federation.reachable() & ~failed
        if not len(eligible := np.flatnonzero(payers & present)):
            raise _Stop("no client that can pay is reachable")
        return eligible, affordable, present

    def _refresh_sketches(self, number: int, state: Broadcast, failed: NDArray[np.bool_]) -> Ints:
        """Ask for sketches if they are due, and say who was asked."""
        config, plan, known = self.config, self.plan, self.known
        if not plan.sketches or (number - 1) % (config.sketch.every or config.rounds):
            return _NOBODY
        if (last := self.progress.saved.get(_SKETCHES)) and last.round == number:
            return last.arrays["asked"]  # Paid for and saved just before an interruption.
        asked = payers(plan, self.ledger, self._eligible(number, failed)[0], SKETCH)
        if not len(asked):
            return _NOBODY
        at_outputs = min(self._facts.outputs, MAX_SKETCH_WIDTH)
        request = SketchRequest(
            round=number,
            clients=asked,
            mechanism=plan.mechanism(SKETCH),
            width=at_outputs if config.sketch.of == "output" else len(state.weights),
            of=config.sketch.of,
            centroids=config.sketch.centroids,
            least_size=plan.least_size,
        )
        if replies := list(self._federation.ask(request, state)):
            parts = [r.values if r.index is None else restore(r.values, r.index) for r in replies]
            sketches = np.nan_to_num(np.concatenate(parts), copy=False)
            known.set_sketches(number, np.concatenate([r.clients for r in replies]), sketches)
        if known.sketches is not None and config.sketch.every != 1:
            clients = np.flatnonzero(known.sketched)
            arrays = {"asked": asked, "clients": clients, "sketches": known.sketches[clients]}
            self.progress.save(_SKETCHES, Saved(number, arrays))
        return asked
