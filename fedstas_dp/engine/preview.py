"""What a run would spend and buy, worked out without reading any data."""

import math
from collections.abc import Iterator
from typing import Any, Literal, get_args

from fedstas_dp.config.base import Settings
from fedstas_dp.config.data import BENCHMARK_RECORDS
from fedstas_dp.config.features import is_encoder
from fedstas_dp.config.files import Source, load_config
from fedstas_dp.config.schema import Config
from fedstas_dp.engine.disclosure import no_guarantee_because, not_protected
from fedstas_dp.engine.plugins import Plugins
from fedstas_dp.engine.tables import assumed_table, table_layout
from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.plan import InitialPlan, InputLayout, Plan
from fedstas_dp.server.planner import initial_plan, make_plan
from privacy import Budget, RandomizedResponse, Unprotected, epsilon_of
from privacy.core.gates import GateKind
from privacy.core.scope import Trust
from privacy.display import Shown
from privacy.report import SKETCH, Promise

_ASSUMED_SHAPES = {
    **{"digits": (1, 8, 8), "table": (32,), "cifar10": (3, 32, 32), "cifar100": (3, 32, 32)},
    **{"edges": (784,), "scattering": (2401,), "textures": (2956,)},
}
ASSUMED_CLIENTS = 100


class SizeReports(Settings):
    mechanism: str
    epsilon: float
    epsilon_each: float
    expected_total: float
    """The true total of a cohort of assumed clients."""
    estimate_bias: float
    estimate_std: float


class OtherRelease(Settings):
    count: int
    noise_multiplier: float
    epsilon: float
    """What it adds to the cost of the releases before it."""


class Updates(Settings):
    sample_rate: float
    max_rate: float
    steps: int
    clip: float | None
    noise_multiplier: float
    epsilon: float
    """What the updates add to the cost of the statistics and sketches."""
    step_noise: dict[str, float | None]
    """Under each trust model, the noise on one value of the cohort's mean in one step, in clip
    norms. It is None where these settings are refused."""


class PlanSummary(Shown, Settings):
    """The answer of `fedstas-dp plan`. The epsilons add up to at most the budget's.

    `print` gives it in words, and `to_frame()` line by line.
    """

    version: Literal[2] = 2
    budget: Budget
    guarantee: Budget | None
    no_guarantee_because: str | None
    promise: Promise
    rounds: int
    clients: int
    clients_known: bool
    clients_per_round: int
    assumed_client_size: float
    size_reports: SizeReports | None
    statistics: dict[str, OtherRelease]
    sketches: OtherRelease | None
    updates: Updates | None
    gate: GateKind | None
    gate_reason: str
    rounds_per_client: int
    not_covered: tuple[str, ...]

    def _headline(self) -> str:
        held = f"epsilon {self.budget.epsilon:g}" if self.guarantee else "no guarantee"
        return f"{held}, {self.rounds:,} rounds, {self.clients_per_round:,} clients in each"

    def _rows(self) -> Iterator[tuple[str, str]]:
        budget = f"epsilon {self.budget.epsilon:g}, delta {self.budget.delta:g}"
        if self.no_guarantee_because:
            yield from (("Guarantee", self.no_guarantee_because), ("Budget", budget))
        else:
            yield "Guarantee", f"{budget}, for one {self.promise.unit}"
            yield "Against", self.promise.observer
        yield (
            "Assumed",
            (
                f"{self.assumed_client_size:g} records a client (sizes.assumed); "
                f"{self.clients} clients{'' if self.clients_known else ' (--clients)'}. A run "
                "plans again from the released sizes."
            ),
        )
        yield (
            "Rounds",
            (
                f"{self.rounds}, with {self.clients_per_round} clients each; the noise is set for "
                f"{self.rounds_per_client} rounds at a client"
            ),
        )
        if sizes := self.size_reports:
            each = f"{sizes.mechanism}, {sizes.epsilon_each:.4g} each"
            yield "Size reports", f"epsilon {sizes.epsilon:.4g} ({each})"
            error = (
                f"standard deviation {sizes.estimate_std:.4g} and bias {sizes.estimate_bias:.4g}"
            )
            yield "Error of n~", f"{error}, on a true total of {sizes.expected_total:.6g}"
        for name, other in (*self.statistics.items(), ("Sketches", self.sketches)):
            if other:
                noise = f"{other.count} a client, noise multiplier {other.noise_multiplier:.4g}"
                yield name, f"epsilon {other.epsilon:.4g} ({noise})"
        if updates := self.updates:
            clip = "adaptive" if updates.clip is None else f"{updates.clip:g}"
            yield (
                "Updates",
                (
                    f"epsilon {updates.epsilon:.4g} more (noise multiplier "
                    f"{updates.noise_multiplier:.4g}, clip {clip}, sampling rate "
                    f"{updates.sample_rate:.3g}, local steps {updates.steps})"
                ),
            )
            noises = (
                f"{k} {v:.3g}" if v else f"{k} refused" for k, v in updates.step_noise.items()
            )
            yield "Step noise", f"{', '.join(noises)} (on each value of the mean, in clip norms)"
        yield "Gate", f"{self.gate or 'none'}: {self.gate_reason}"
        yield from (("" if i else "Not covered", text) for i, text in enumerate(self.not_covered))


def plan(config: Source = None, *, clients: int | None = None, **settings: Any) -> PlanSummary:
    """Plan a run from its settings alone, with no data.

    Args:
        config: A `Config`, a dictionary of settings or the path of a TOML file.
        clients: The number of clients, where only the data could tell it.
        **settings: Top-level settings, as for `run`.
    """
    config = load_config(config, settings)
    known = clients or config.data.nominal_shape()[0]
    planned = assumed_plan(config, clients)
    initial, budget = (
        planned.initial,
        Budget(epsilon=config.budget.epsilon, delta=config.budget.delta),
    )
    uses, others, spent, updates = planned.rounds_per_client, {}, 0.0, None
    if initial.size_report and config.size_reports == "each_round":
        each = initial.size_report.cost.epsilon
        uses = min(uses, math.floor(initial.size_epsilon / each + 1e-9))
    if planned.gate:
        for count, release in enumerate(planned.releases, 1):
            so_far = epsilon_of(planned.releases[:count], budget.delta, planned.gate.kind)
            noise = release.mechanism.noise_multiplier
            others[release.channel] = OtherRelease(
                count=release.uses, noise_multiplier=noise, epsilon=so_far - spent
            )
            spent = so_far
        typical = planned.update_at(planned.typical_rate)
        assert not isinstance(typical, Unprotected)
        updates = Updates(
            sample_rate=typical.rate,
            max_rate=planned.sampling.max_rate,
            steps=config.steps,
            clip=config.training.clip if config.unit == "client" else config.clip,
            noise_multiplier=typical.noise_multiplier,
            epsilon=planned.gate.epsilon(budget.delta) - spent,
            step_noise={trust: _step_noise(config, trust, clients) for trust in get_args(Trust)},
        )
    promise = Promise.of(initial.scope, config.data.name in BENCHMARK_RECORDS)
    reason, fractions = no_guarantee_because(config), ("public_fraction", "validation_fraction")
    return PlanSummary(
        budget=budget,
        guarantee=None if reason else budget,
        no_guarantee_because=reason,
        promise=promise,
        rounds=config.rounds,
        clients=initial.clients,
        clients_known=bool(known),
        clients_per_round=initial.cohort,
        assumed_client_size=initial.assumed_size,
        size_reports=_size_reports(initial),
        sketches=others.pop(SKETCH, None),
        statistics=others,
        updates=updates,
        gate=planned.gate.kind if planned.gate else None,
        gate_reason=planned.gate_reason,
        rounds_per_client=uses,
        not_covered=(
            *not_protected(config, planned),
            *(f"Rows taken as public by data.{k}." for k in fractions if getattr(config.data, k)),
            f"Taken as public: {'; '.join(promise.public)}.",
            *(f"{text[0].upper()}{text[1:]}." for text in promise.outside),
        ),
    )


def assumed_plan(config: Config, clients: int | None = None) -> Plan:
    """The plan for clients of the assumed size, and of an assumed number if that is not known."""
    known, records = config.data.nominal_shape()
    count = clients or known or max(ASSUMED_CLIENTS, config.clients_per_round or 0)
    plugins = Plugins.resolve(config)
    inputs = None if plugins.reshapes else _assumed_inputs(config)
    table = table_layout(config, assumed_table(config.data), plugins.reshapes)
    initial = initial_plan(config, count, records, inputs, table)
    return make_plan(config, initial, None, list(plugins.releases.values()), plugins.rule is None)


def _assumed_inputs(config: Config) -> InputLayout | None:
    """A dense first layer, as wide as the data set's records or as such records often are."""
    wanted = config.input_statistics
    if wanted is False or config.model == "cnn" or (config.encodes_columns and not wanted):
        return None
    shape = _ASSUMED_SHAPES.get(config.features) or _ASSUMED_SHAPES.get(config.data.name)
    return InputLayout(
        shape=shape or (1, 28, 28),
        pixels=config.features == "none",
        embedded=is_encoder(config.features),
        linear=config.model == "linear",
    )


def _step_noise(config: Config, trust: str, clients: int | None) -> float | None:
    try:
        planned = assumed_plan(load_config(config, {"trust": trust}), clients)
    except ConfigError:
        return None
    return planned.step_noise(config.training.batch_size)


def _size_reports(initial: InitialPlan) -> SizeReports | None:
    if (report := initial.size_report) is None:
        return None
    size = initial.assumed_size
    clamped = min(size, report.max_size - 1) if isinstance(report, RandomizedResponse) else size
    return SizeReports(
        mechanism=report.kind,
        epsilon=initial.size_epsilon,
        epsilon_each=report.epsilon,
        expected_total=initial.cohort * size,
        estimate_bias=initial.cohort * (clamped - size),
        estimate_std=report.std * math.sqrt(initial.cohort),
    )
