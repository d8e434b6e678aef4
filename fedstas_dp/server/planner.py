"""From a configuration and released sizes to every privacy parameter of a run. Loads no torch.

The planner is not trusted: a ledger checks the gate against the budget again, and each release
against the gate.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from fedstas_dp.config.schema import Config, no_honest_member
from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.input_statistics import COUNT, Count
from fedstas_dp.protocol.plan import InitialPlan, InputLayout, Plan, TableLayout
from fedstas_dp.protocol.statistic import Statistic
from fedstas_dp.protocol.table_statistics import table_shares
from fedstas_dp.selection.rules import CHANCES
from fedstas_dp.server.input_budget import input_shares
from privacy import (
    Budget,
    CalibrationError,
    Gate,
    Gaussian,
    GaussianFilter,
    Geometric,
    Planned,
    RandomizedResponse,
    Scope,
    SubsampledGaussian,
    Unprotected,
    affordable_rounds,
    calibrate,
    gate_for,
)
from privacy.core.costs import equal_part
from privacy.core.gates import GateKind
from privacy.core.mechanisms import CountMechanism
from privacy.core.schema import Floats
from privacy.report import EVALUATION, EVALUATION_RANGE, SKETCH, UPDATE, Sampling

DEFAULT_CLIENT_SIZE = 500.0
_HEADROOM = 1.5  # the rounds that a client can afford, over its even share of the draws
_CAPPED_ROUNDS = 0.2  # the part of the rounds in which a plan's largest rate may bind
_RATE_BAND = 1.25  # how far sizes that are mostly noise may move the rate, as a factor
_MOST_FOR_OTHERS = 0.9  # of the budget, for sketches and statistics together
_EVALUATION_PARTS = {EVALUATION_RANGE: 0.2, EVALUATION: 0.8}
_SIMULATED_COHORTS = 400
_LINEAR_COHORT, _LINEAR_RECORDS = 200, 20_000  # in a round of a table's linear model, by default
_GATES: dict[GateKind, str] = {
    "gaussian": "the Gaussian filter",
    "plan": "the plan gate",
    "filter": "the Renyi filter",
}


def initial_plan(
    config: Config,
    clients: int,
    records: int | None,
    inputs: InputLayout | None = None,
    table: TableLayout | None = None,
) -> InitialPlan:
    """Fix the scope, the cohort and the share for size reports.

    `records` is the number of records in all, where that is public.
    """
    cohort = config.clients_per_round or max(min(clients, 5), round(clients / 10))
    if table and table.linear and not config.clients_per_round:
        # A joint sum has least noise over all clients. Apart, a sample of them is cheaper to run.
        cohort = max(cohort, min(clients, _LINEAR_COHORT)) if config.trust == "local" else clients
    if config.trust != "local" and not config.clients_per_round:
        cohort = max(cohort, min(clients, config.min_cohort or 1))
    if cohort > clients:
        raise ConfigError(f"clients_per_round: cannot draw {cohort} of {clients} clients")
    scope = _scope(config, cohort)
    headroom = 1 if config.rule == "rotation" else _HEADROOM
    uses = math.ceil(headroom * config.rounds * cohort / clients)
    if not config.training.dp_sgd or (scope.unit, scope.trust) == ("client", "central"):
        uses = config.rounds
    uses = min(config.budget.rounds_per_client or uses, config.rounds)
    share, report = (0.0, None) if scope.unit == "client" else _size_reports(config, scope, uses)
    mean = max(records * (1 - config.holdout) / clients, 1) if records else DEFAULT_CLIENT_SIZE
    return InitialPlan(
        scope=scope,
        clients=clients,
        cohort=cohort,
        rounds_per_client=uses,
        assumed_size=config.sizes.assumed or mean,
        holdout=config.holdout,
        size_epsilon=share,
        size_report=report,
        inputs=inputs,
        table=table,
    )


def _scope(config: Config, cohort: int) -> Scope:
    colluders = config.colluders or math.ceil(cohort / 10) if config.trust == "distributed" else 0
    if colluders >= cohort:
        raise ConfigError(no_honest_member(colluders, cohort))
    sites = config.person_sites
    return Scope(unit=config.unit, trust=config.trust, sites_per_person=sites, colluders=colluders)


def _size_reports(config: Config, scope: Scope, rounds: int) -> tuple[float, CountMechanism]:
    """The share of epsilon for size reports, and the mechanism of one report."""
    budget, sizes, copies = config.budget, config.sizes, scope.sites_per_person
    reports = copies * (rounds if config.size_reports == "each_round" else 1)
    if budget.covers == "size_reports":
        share, needed = budget.epsilon, copies * (sizes.epsilon or 0)
    else:
        needed = reports * sizes.epsilon if sizes.epsilon else budget.size_share * budget.epsilon
        share = needed = round(needed, 12)
    if needed > budget.epsilon or (needed == budget.epsilon and budget.covers == "run"):
        raise ConfigError(
            f"sizes.epsilon: size reports would take {needed:g}, "
            f"and budget.epsilon is {budget.epsilon:g}"
        )
    each = sizes.epsilon or equal_part(share, reports)
    if each < 1e-9:
        raise ConfigError(f"budget.size_share: too little to share among {reports} size reports")
    if config.size_reports == "each_round":
        return share, RandomizedResponse(epsilon=each, max_size=sizes.max_size, copies=copies)
    return share, Geometric(epsilon=min(each, share), copies=copies)


def make_plan(
    config: Config,
    initial: InitialPlan,
    released: Floats | None = None,
    statistics: Sequence[Statistic] = (),
    schedulable: bool = True,
) -> Plan:
    """Plan for these released sizes or, with none, for clients of the assumed size.

    Args:
        statistics: The user's own, which the set-up phase may release before the built-in ones.
        schedulable: False if the user's own rule draws the cohorts, one round at a time.
    """
    size_noise = initial.size_report.std if initial.size_report else 0.0
    mean = least = initial.assumed_size
    unevenness = 1.0
    if released is not None:
        # A mean lost in its own noise would make every divisor tiny.
        mean = max(float(released.mean()), size_noise / math.sqrt(len(released)), 1)
        least = mean if config.selection.weighting == "size" else max(size_noise, 1)
        if config.selection.weighting == "size":
            spread = max(float(released.var()) - size_noise**2, 0) / mean**2
            unevenness += spread * (1 - initial.cohort / initial.clients)
    totals = _cohort_totals(initial, released)
    sampling = _sampling(config, initial, mean, totals)
    rates = np.sort([sampling.rate(total) for total in totals])
    typical = float(rates[len(rates) // 2])
    refreshes = math.ceil(config.rounds / (config.sketch.every or config.rounds))
    plan = Plan(
        initial=initial,
        mean_size=mean,
        least_size=least,
        unevenness=unevenness,
        sampling=sampling,
        typical_rate=typical,
        sketches=refreshes * config.uses_sketches,
        update=Unprotected(rate=typical, steps=sampling.steps, draw=sampling.draw),
        rounds_per_client=initial.rounds_per_client,
    )
    if not config.training.dp_sgd:
        own = (statistic.name for statistic in statistics if statistic.is_worthwhile(0.0))
        names = (*table_shares(initial.table, 0.0), *own, *input_shares(initial.inputs, 0.0))
        counted = (COUNT,) if names and config.size_reports == "each_round" else ()
        return plan.model_copy(update={"statistics": (*counted, *names)})
    rest = math.floor((config.budget.epsilon - initial.size_epsilon) * 1e11 - 0.5) / 1e11
    budget = Budget(epsilon=rest, delta=config.budget.delta)
    try:
        plan = _with_other_releases(config, plan, budget, statistics)
        return _with_gate(config, plan, budget, rates, schedulable)
    except CalibrationError as error:
        raise ConfigError(f"budget.epsilon: {error}") from None


def _sampling(config: Config, initial: InitialPlan, mean: float, totals: Floats) -> Sampling:
    """How a round's rate follows from n~, of which `totals` are likely values."""
    training, report = config.training, initial.size_report
    if report is None:
        rate = initial.cohort / initial.clients if initial.secret_cohorts else 1.0
        return Sampling(records_per_round=None, steps=1, draw="fresh", max_rate=rate, sizes="never")
    draws, usual = config.steps if training.draw == "fresh" else 1, initial.cohort * mean
    wanted, least, most = None, 0.0, training.sample_rate
    if config.sizes.sets_rate:
        # At rate 1, only a cohort that is larger than any likely one is thinned.
        cohort = max(usual, float(totals.max())) if training.sample_rate == 1 else usual
        wanted, most = config.sizes.records_per_round or training.sample_rate * draws * cohort, 1.0
        credited = config.budget.gate != "gaussian" and not config.sizes.records_per_round
        if initial.calibrated and credited and usual > 4 * _LINEAR_RECORDS:
            wanted = min(wanted, _LINEAR_RECORDS)
        if training.dp_sgd and report.std * math.sqrt(initial.cohort) > usual / 2:
            # The noise is divided by the rate, so a wild n~ must not drive the rate to nothing.
            nominal = min(wanted / (draws * usual), 1.0)
            least, most = nominal / _RATE_BAND, min(nominal * _RATE_BAND, 1.0)
    return Sampling(
        records_per_round=wanted,
        steps=config.steps,
        draw=training.draw,
        min_rate=least,
        max_rate=most,
        sizes=config.size_reports,
    )


def _cohort_totals(initial: InitialPlan, released: Floats | None) -> Floats:
    """n~ for many cohorts drawn at random. It only guides the plan, which the gate enforces."""
    rng, report = np.random.default_rng(0), initial.size_report
    count, cohort = _SIMULATED_COHORTS, initial.cohort
    if released is not None:
        center, spread = float(released.mean()), float(released.std())
        if cohort < 100:
            return np.array([rng.choice(released, cohort, False).sum() for _ in range(count)])
    else:
        center, spread = initial.assumed_size, report.std if report else 0.0
    if isinstance(report, RandomizedResponse):
        center = min(center, report.max_size - 1)
    else:
        spread *= math.sqrt(1 - cohort / initial.clients)
    return rng.normal(cohort * center, spread * math.sqrt(cohort), count)


def _with_other_releases(
    config: Config, plan: Plan, budget: Budget, statistics: Sequence[Statistic]
) -> Plan:
    """Give the statistics and the sketches their shares of mu squared, which is what adds up."""
    initial, scope = plan.initial, plan.initial.scope
    whole, copies = GaussianFilter.fit(budget).limit, scope.sites_per_person
    units = initial.clients * (1 if scope.unit == "client" else plan.mean_size)
    releases, taken = [], 0.0

    def planned(channel: str, share: float, clip: float, uses: int, shares: int) -> Planned:
        noise = math.sqrt(uses * copies / (share * whole))
        mechanism = Gaussian(noise_multiplier=noise, clip=clip, shares=shares, copies=copies)
        return Planned(mechanism=mechanism, uses=uses, channel=channel)

    noise = math.sqrt(copies / whole) * initial.noise_on_total(initial.clients) / units
    wanted = [(name, share, 1.0) for name, share in table_shares(initial.table, noise).items()]
    wanted += [
        (own.name, own.share, float(own.clip))
        for own in statistics
        if own.is_worthwhile(noise / math.sqrt(own.share))
    ]
    wanted += [(name, share, 1.0) for name, share in input_shares(initial.inputs, noise).items()]
    if wanted and config.size_reports == "each_round":
        wanted.insert(0, (COUNT, Count.share, Count.clip))
    for name, share, clip in wanted:
        releases.append(planned(name, share, clip, 1, scope.shares(initial.clients)))
        taken += share
    names = tuple(release.channel for release in releases)
    if plan.sketches:
        share = config.budget.sketch_share
        releases.append(planned(SKETCH, share, config.sketch.clip, plan.sketches, 1))
        taken += share
    for channel, part in _EVALUATION_PARTS.items() if initial.holdout else ():
        share = part * config.evaluation.share
        releases.append(planned(channel, share, 1.0, 1, scope.shares(initial.clients)))
        taken += share
    if names and taken > _MOST_FOR_OTHERS:
        raise ConfigError(
            f"releases: with sketches and evaluation they take {taken:.0%} of the budget"
        )
    return plan.model_copy(update={"statistics": names, "releases": tuple(releases)})


class _Option(NamedTuple):
    kind: GateKind
    plan: Plan
    rounds: int
    """How many rounds a client affords, if the noise is fixed by the user."""
    noise: float
    """The noise multiplier over the rate, as a root mean square over the likely rates."""


def _with_gate(
    config: Config, plan: Plan, budget: Budget, rates: Floats, schedulable: bool
) -> Plan:
    """The plan under whichever gate buys the least noise or, at a fixed noise, the most rounds."""
    kinds: list[GateKind] = list(_GATES) if config.budget.gate == "auto" else [config.budget.gate]
    # With nothing to credit, a plan is the Gaussian filter made rigid. A table that is large enough
    # to be sampled has little noise, and a plan's seconds of calibration would not repay it.
    large = plan.initial.calibrated and plan.sampling.records_per_round == _LINEAR_RECORDS
    if (rates[0] > 0.95 or large) and len(kinds) > 1:
        kinds.remove("plan")
    options = [_option(config, plan, budget, rates, kind, schedulable) for kind in kinds]
    chosen, *others = sorted(options, key=lambda option: (-option.rounds, option.noise))
    if math.isinf(chosen.noise):
        raise ConfigError(
            f"training.noise_multiplier: at {config.training.noise_multiplier:g}, one round costs "
            f"more than budget.epsilon = {config.budget.epsilon:g}"
        )
    reason = "set by budget.gate"
    if others and config.training.noise_multiplier:
        reason = f"a client affords {chosen.rounds} rounds, against {others[0].rounds}"
        reason += f" under {_GATES[others[0].kind]}"
    elif others:
        saving = 1 - chosen.noise / others[0].noise
        reason = f"{saving:.1%} less noise than under {_GATES[others[0].kind]}"
    return chosen.plan.model_copy(update={"gate_reason": reason})


def _option(
    config: Config, plan: Plan, budget: Budget, rates: Floats, kind: GateKind, schedulable: bool
) -> _Option:
    initial, fixed = plan.initial, config.training.noise_multiplier
    noise = _noise_rule(config, initial, kind, schedulable)
    uses = plan.rounds_per_client
    if noise == "by_turns":
        uses = math.ceil(config.rounds * initial.cohort / initial.clients)
    top = float(rates[int(len(rates) * (1 - _CAPPED_ROUNDS))])
    mechanism = SubsampledGaussian(
        noise_multiplier=fixed or 1.0,
        clip=1.0 if config.unit == "client" else config.clip,
        rate=top if noise == "fixed" else plan.typical_rate,
        steps=plan.sampling.steps,
        draw=plan.sampling.draw,
        shares=initial.scope.shares(initial.cohort),
        copies=initial.scope.sites_per_person,
    )
    beside = list(plan.releases)
    if fixed:
        uses = affordable_rounds(budget, mechanism, beside=beside, gate=kind, most=config.rounds)
    if not uses:
        return _Option(kind, plan, 0, math.inf)
    updates = Planned(mechanism=mechanism, uses=uses, channel=UPDATE)
    gate: Gate | None
    if fixed:
        gate = gate_for(budget, [*beside, updates], kind)
    else:
        updates, gate = calibrate(budget, updates, beside, kind)
    sampling = plan.sampling.model_copy(update={"max_rate": top} if noise == "fixed" else {})
    plan = plan.model_copy(
        update={
            "sampling": sampling,
            "update": updates.mechanism,
            "rounds_per_client": uses,
            "noise": noise,
            "gate": gate,
        }
    )
    likely = np.minimum(rates[len(rates) // 20 :: len(rates) // 10], sampling.max_rate).tolist()
    ratios = [getattr(m, "noise_multiplier", 0) / m.rate for m in map(plan.update_at, likely)]
    return _Option(kind, plan, uses * bool(fixed), math.sqrt(float(np.mean(np.square(ratios)))))


def _noise_rule(
    config: Config, initial: InitialPlan, kind: GateKind, schedulable: bool
) -> Literal["fixed", "by_rate", "by_turns"]:
    # Rounds of one price under the run's filter would differ in price under a shared total's.
    if kind == "plan" or config.training.noise_multiplier or config.budget.ledger:
        return "fixed"
    if kind == "filter":
        return "by_rate"
    free = not config.budget.rounds_per_client and config.size_reports != "each_round"
    scheduled = free and schedulable and config.rule in CHANCES and not initial.secret_cohorts
    return "by_turns" if scheduled else "fixed"
