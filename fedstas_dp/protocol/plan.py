"""The plan of a run: every privacy parameter, fixed in two stages. It loads no torch."""

import math
from typing import Literal

from fedstas_dp.config.base import Settings
from privacy import (
    Gate,
    Gaussian,
    PlanGate,
    Planned,
    RenyiFilter,
    Scope,
    SubsampledGaussian,
    Unprotected,
    at_same_price,
)
from privacy.core.mechanisms import CountMechanism
from privacy.report import EVALUATION, EVALUATION_RANGE, Sampling


class InputLayout(Settings):
    """What the input statistics may do to a run's inputs. All of it is public."""

    shape: tuple[int, ...]
    """The shape of one record's inputs."""
    dense: bool = True
    """Whether any linear map can be folded into the first layer, and not only one scale."""
    centred: bool = True
    """Whether a shift can be folded into it as well."""
    scaled: bool = True
    """Whether an encoding or fixed features have brought the inputs to about unit scale."""
    pixels: bool = False
    """Whether the values may be an image, as given."""
    embedded: bool = False
    """Whether they are a pretrained encoder's, which lose by whitening under noise."""
    linear: bool = False
    """Whether the first layer is all that is trained."""
    regression: bool = False

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class TableLayout(Settings):
    """What the statistics of a table need to know of its encoding."""

    features: tuple[int, ...]
    """How many inputs each column has."""
    numbers: tuple[int, ...]
    """The inputs that are to be given a centre and scale. The next input marks a missing value."""
    classes: int
    """0 for regression, where the label's centre and scale are released too."""
    unscaled: bool = False
    """Whether a number has no public scale at all."""
    linear: bool = False
    """Whether the model is trained as in `server/linear.py`."""

    @property
    def width(self) -> int:
        return sum(self.features)

    @property
    def histograms(self) -> tuple[int, ...]:
        """The input that each histogram counts. The label, -1, has several, for less noise."""
        return self.numbers + (-1,) * (0 if self.classes else 1 + len(self.numbers) // 2)

    @property
    def constant(self) -> float:
        """The input that stands for the intercept. It grows so as to keep its share of a record."""
        return math.sqrt(max(1, len(self.features) / 6))

    @property
    def length(self) -> float:
        """About the length of a record's scaled inputs, with the constant."""
        return math.sqrt(len(self.features) + self.constant**2)


class InitialPlan(Settings):
    """What is fixed before any client reports its size."""

    scope: Scope = Scope()
    clients: int
    cohort: int
    rounds_per_client: int
    assumed_size: float
    holdout: float = 0.0
    """The share of the units that are held out, for a private evaluation."""
    table: TableLayout | None = None
    """None unless the inputs are a table's columns, and the run releases statistics of them."""
    size_epsilon: float
    size_report: CountMechanism | None
    """None where the unit is a client, since a client's size is then private."""
    inputs: InputLayout | None = None
    """None if the inputs stay as they are."""

    @property
    def calibrated(self) -> bool:
        """Whether the model is a table's linear one, which `server/linear.py` trains."""
        return bool(self.table and self.table.linear)

    @property
    def summed(self) -> bool:
        """Whether updates and statistics are joint sums."""
        return self.scope.trust != "local"

    @property
    def secret_cohorts(self) -> bool:
        """Whether every client is asked in each round, and a secret draw picks among them."""
        return (self.scope.unit, self.scope.trust) == ("client", "central")

    def noise_on_total(self, members: int) -> float:
        """The noise on a total over this many clients, relative to one client's full noise."""
        if not self.summed:
            return math.sqrt(members)
        adding = members if self.scope.trust == "distributed" else 1
        return math.sqrt(self.scope.sites_per_person * adding / self.scope.shares(members))


class Plan(Settings):
    """What is fixed once the sizes are in, and before anything else is released."""

    initial: InitialPlan
    mean_size: float
    least_size: float
    """A client's released size counts as at least this in its divisor and its weight."""
    unevenness: float
    """1 + (1 - m/N) * variance / mean^2 of the sizes. A round that draws a large client moves
    further than others, so the step is shortened by this factor."""
    sampling: Sampling
    typical_rate: float
    sketches: int = 0
    statistics: tuple[str, ...] = ()
    """The channels of the set-up phase, in order."""
    releases: tuple[Planned, ...] = ()
    """The sketches, statistics and evaluation counts that have noise."""
    update: SubsampledGaussian | Unprotected
    """The most expensive update that a round can ask for or, with noise by turns, a typical one."""
    rounds_per_client: int
    noise: Literal["fixed", "by_rate", "by_turns"] = "fixed"
    """Whether an update's noise is constant, follows the round's rate so that all rounds cost the
    same, or is set for each client so that its scheduled rounds spend its whole budget."""
    gate: Gate | None = None
    gate_reason: str = "sketches and updates are not protected, so there is no gate for them"

    def mechanism(self, channel: str) -> Gaussian | Unprotected:
        """The mechanism for a sketch, a statistic or the evaluation."""
        for planned in self.releases:
            if planned.channel == channel and isinstance(planned.mechanism, Gaussian):
                return planned.mechanism
        return Unprotected()

    @property
    def reserve(self) -> float:
        """What a filter must have left for the evaluation, in its own measure."""
        if self.gate is None or isinstance(self.gate, PlanGate):
            return 0.0
        final = (each for each in self.releases if each.channel in (EVALUATION_RANGE, EVALUATION))
        return sum(self.gate.measure(each.mechanism.cost) + 1e-11 for each in final)

    def update_at(self, rate: float) -> SubsampledGaussian | Unprotected:
        """The mechanism for a round at this rate. It costs no more than `update`."""
        if rate == self.update.rate:
            return self.update
        mechanism = self.update.model_copy(update={"rate": rate})
        if self.noise == "by_rate":
            assert isinstance(self.gate, RenyiFilter) and isinstance(mechanism, SubsampledGaussian)
            assert isinstance(self.update, SubsampledGaussian)
            return at_same_price(self.gate, mechanism, self.update)
        return mechanism

    def step_noise(self, batch_size: int = 0) -> float:
        """The noise on a coordinate of the cohort's mean gradient in one step, in clip norms."""
        mechanism, initial = self.update_at(self.typical_rate), self.initial
        if isinstance(mechanism, Unprotected):
            return 0.0
        batch = min(self.typical_rate * self.mean_size, batch_size or math.inf)
        batch = 1.0 if initial.scope.unit == "client" else batch
        on_total = mechanism.noise_multiplier * initial.noise_on_total(initial.cohort)
        return on_total / (initial.cohort * batch)
