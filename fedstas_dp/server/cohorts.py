"""Who takes part in a round, with what weight and how much noise."""

from dataclasses import asdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstas_dp.config.schema import Config
from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.plan import Plan
from fedstas_dp.selection import Rule
from fedstas_dp.selection.rules import CHANCES
from fedstas_dp.selection.schedule import Schedule
from fedstas_dp.server.client_statistics import ClientStatistics
from fedstas_dp.server.progress import Progress, Saved
from fedstas_dp.server.shared_total import rounds_in_total
from privacy import Ledger, Unprotected
from privacy.core.gaussian_dp import mu_squared
from privacy.core.schema import Floats, Ints
from privacy.report import SKETCH, UPDATE

_SAVED = "schedule"
_LEAST_FUNDS = 0.25  # of a fair remainder; a client with less would add mostly noise


class Selected(NamedTuple):
    """A round's clients in ascending order, their weights and any noise multipliers."""

    eligible: int
    clients: Ints
    weights: Floats
    noise_multipliers: tuple[float, ...] | None = None


class RuleCohorts:
    """Draws each round afresh by a rule, from the clients that can pay for the planned update."""

    def __init__(
        self, config: Config, plan: Plan, ledger: Ledger, known: ClientStatistics, rule: Rule
    ) -> None:
        self._config, self._plan, self._ledger = config, plan, ledger
        self._known, self._rule = known, rule

    def affordable(self, number: int) -> Ints:
        """How many more rounds each client can take part in, from round `number` on."""
        if isinstance(self._plan.update, Unprotected):
            return self._plan.rounds_per_client - self._known.taken
        rounds = self._ledger.affordable(None, self._plan.update, UPDATE)
        if reserve := self._plan.reserve:
            price = self._plan.gate.measure(self._plan.update.cost)  # type: ignore[union-attr]
            spare = (self._ledger.filter_balances(None) - reserve) / price + 1e-8
            rounds = np.minimum(rounds, spare.clip(0).astype(np.int64))
        if self._plan.initial.holdout and self._ledger.total is not None:
            rounds = np.minimum(rounds, rounds_in_total(self._plan, self._ledger.total))
        return rounds

    def select(
        self, number: int, eligible: Ints, affordable: Ints, present: NDArray[np.bool_]
    ) -> Selected:
        """The cohort of round `number`. `present` marks the clients that can be asked."""
        if self._plan.initial.secret_cohorts:  # The divisor is the expected cohort, which is fixed.
            weight = 1 / (self._plan.initial.clients * self._plan.typical_rate)
            return Selected(len(eligible), eligible, np.full(len(eligible), weight))
        candidates = self._known.candidates(number, eligible, affordable)
        cohort = self._rule(candidates, np.random.default_rng([self._config.seed, number]))
        chosen, first = np.unique(cohort.chosen, return_index=True)
        weights = np.asarray(cohort.weights, dtype=np.float64)
        if not (
            weights.shape == np.shape(cohort.chosen) == chosen.shape
            and 0 < len(chosen) <= candidates.cohort
            and chosen.dtype.kind in "iu"
            and 0 <= chosen[0] <= chosen[-1] < len(eligible)
            and np.isfinite(weights).all()
        ):
            raise ConfigError(
                f"the selection rule must return 1 to {candidates.cohort} distinct positions "
                f"among the {len(eligible)} candidates, and a finite weight for each"
            )
        drawn = eligible[chosen]
        return Selected(len(eligible), drawn, weights[first] * self._known.importance[drawn])


class ScheduledCohorts:
    """Follows a schedule, with each client's noise set so that its turns spend all it has left.

    That noise follows the sketches, which the Gaussian filter allows. The rounds that are left are
    scheduled again after new sketches, or when a client joins, is away or runs short.
    """

    def __init__(
        self,
        config: Config,
        plan: Plan,
        ledger: Ledger,
        known: ClientStatistics,
        progress: Progress,
    ) -> None:
        self._config, self._plan, self._ledger = config, plan, ledger
        self._known, self._progress = known, progress
        assert not isinstance(plan.update, Unprotected)
        self._at_noise_1 = mu_squared(plan.update.with_noise(1.0).cost)
        self._typical = mu_squared(plan.update.cost)
        self._funds = np.zeros(0)

    def affordable(self, number: int) -> Ints:
        """The rounds that are left, for each client with enough budget to be scheduled, or 0."""
        config, plan = self._config, self._plan
        self._funds = self._ledger.filter_balances(None) - plan.reserve
        if not isinstance(sketch := plan.mechanism(SKETCH), Unprotected):
            to_come = plan.sketches - 1 - (number - 1) // (config.sketch.every or config.rounds)
            self._funds -= to_come * (mu_squared(sketch.cost) + 1e-12)
        left = config.rounds - number + 1
        fair = self._typical * min(1, plan.rounds_per_client * left / config.rounds)
        funded = self._funds >= _LEAST_FUNDS * fair
        if saved := self._progress.saved.get(_SAVED):
            funded[saved.arrays["order"]] |= (
                self._funds[saved.arrays["order"]] >= saved.arrays["prices"]
            )
        return left * funded

    def select(
        self, number: int, eligible: Ints, affordable: Ints, present: NDArray[np.bool_]
    ) -> Selected:
        """The cohort of round `number`. `present` marks the clients that can be asked."""
        saved, sketched = self._progress.saved.get(_SAVED), self._known.sketched_in
        if saved and sketched <= saved.round <= number:
            listed = np.zeros(len(present), dtype=bool)
            listed[saved.arrays["order"]] = True
            selected, prices = self._cohort(saved, number)
            ready = present[selected.clients] & (self._funds[selected.clients] >= prices)
            if ready.all() and listed[eligible].all():
                return selected
        self._progress.save(_SAVED, saved := self._schedule(number, eligible, affordable))
        return self._cohort(saved, number)[0]

    def _schedule(self, number: int, eligible: Ints, affordable: Ints) -> Saved:
        candidates = self._known.candidates(number, eligible, affordable)
        chances, stratified = CHANCES[self._config.rule]
        rng = np.random.default_rng([self._config.seed, number])
        strata = candidates.strata * stratified
        schedule = Schedule.draw(chances(candidates), strata, candidates.rounds_left, rng)
        clients = eligible[schedule.order]
        prices = self._funds[clients] * (1 - 1e-9) / np.maximum(schedule.turns, 1)
        return Saved(number, asdict(schedule) | {"order": clients, "prices": prices})

    def _cohort(self, saved: Saved, number: int) -> tuple[Selected, Floats]:
        arrays = dict(saved.arrays)
        prices, schedule = arrays.pop("prices"), Schedule(**arrays)
        at = schedule.members(number - saved.round)
        at = at[np.argsort(schedule.order[at])]
        clients = schedule.order[at]
        # The ledger rounds each charge up to a whole fixed-point unit.
        noise = np.sqrt(self._at_noise_1 / np.maximum(prices[at] * (1 - 1e-9) - 1e-12, 1e-15))
        weights = schedule.weights[at] * self._known.importance[clients]
        return Selected(len(schedule.order), clients, weights, tuple(noise.tolist())), prices[at]
