"""Private evaluation: after the last round, clients release noisy counts about the model."""

import numpy as np

from fedstas_dp.protocol.federation import Broadcast, Federation
from fedstas_dp.protocol.outputs import Reading
from fedstas_dp.protocol.plan import Plan
from fedstas_dp.protocol.requests import EvaluationRequest, count_weights
from fedstas_dp.server import scores
from fedstas_dp.server.aggregation import weighted_total
from fedstas_dp.server.client_statistics import ClientStatistics
from fedstas_dp.server.progress import Progress, Saved
from privacy import Unprotected
from privacy.core.schema import Floats
from privacy.report import EVALUATION, EVALUATION_RANGE
from privacy.report.performance import Performance

_LOGITS = np.linspace(-10, 10, 101)
_VALUES = 0.05 * np.sinh(np.linspace(-24, 24, 145))  # Far from 0, each is 1.4 times the last.
_CLEAR = 4  # standard deviations, above which a count is taken to hold records
_LOST = (
    "There is no private evaluation: the run was cut short, the counts did not arrive, or no "
    "client could pay for them."
)


def released_counts(progress: Progress) -> dict[str, Floats]:
    """What has been released about the present model. An empty array marks a failure."""
    saved = progress.saved.get(EVALUATION)
    return saved.arrays if saved and saved.round == len(progress.rounds) else {}


class Holdout:
    """Asks where the scores lie, then for counts over that range, and keeps the answers.

    Args:
        outputs: The number of output values for one record.
    """

    def __init__(self, plan: Plan, progress: Progress, reading: Reading, outputs: int) -> None:
        self._plan, self._progress = plan, progress
        self._reading, self._outputs = reading, outputs

    def run(self, federation: Federation, known: ClientStatistics, state: Broadcast) -> None:
        """Make the releases that are left. No client is asked twice about one model."""
        done = len(self._progress.rounds)
        for channel in (EVALUATION_RANGE, EVALUATION):
            if channel in released_counts(self._progress):
                continue
            willing = known.sized & federation.reachable(to_evaluate=True)
            mechanism = self._plan.mechanism(channel)
            if not willing.any():
                return  # A resumed run may yet reach them.
            if not isinstance(mechanism, Unprotected):
                willing &= federation.ledger.affordable(None, mechanism, channel) > 0
            for charge in federation.ledger.history():
                willing[charge.clients] &= (charge.channel, charge.round) != (channel, done + 1)
            knots = self._grid if channel == EVALUATION_RANGE else self._knots()
            weights = np.array(count_weights(channel, self._reading, self._outputs, len(knots)))
            arrays = {channel: np.zeros(0)}
            if willing.any():
                request = EvaluationRequest(
                    round=done + 1,
                    clients=np.flatnonzero(willing),
                    channel=channel,  # type: ignore[arg-type]
                    mechanism=mechanism,
                    width=len(weights),
                    reading=self._reading,
                    knots=tuple(knots.tolist()),
                )
                total = weighted_total(federation, request, np.ones(willing.sum()), state)
                if total.values is not None and len(total.missing) < willing.sum():
                    counts = np.stack([total.values / weights, total.noise / weights])
                    arrays = {channel: counts, "knots": knots}
            self._progress.save(EVALUATION, Saved(done, released_counts(self._progress) | arrays))

    def performance(self, centre: float, scale: float) -> Performance:
        """The scores. `centre` and `scale` turn a target into the label's units."""
        if not (released := released_counts(self._progress).get(EVALUATION, np.zeros(0))).size:
            return Performance(data="holdout", units=0, remarks=(_LOST,))
        counts, knots = scores.with_copies(*released), released_counts(self._progress)["knots"]
        if self._reading == "value":
            return scores.of_values(counts, centre + scale * knots)
        return scores.of_classes(counts, knots)

    @property
    def _grid(self) -> Floats:
        return _VALUES if self._reading == "value" else _LOGITS

    def _knots(self) -> Floats:
        """Where to count: over the range in which the released histogram shows records."""
        grid, histogram = self._grid, released_counts(self._progress)[EVALUATION_RANGE]
        counts, noise = (histogram[0], histogram[1, 0]) if histogram.size else (0 * grid, 1.0)
        bound = _CLEAR * noise
        # A thin tail shows in its sum, though no single count stands out.
        tails = bound * np.sqrt(np.arange(1, len(grid) + 1))
        ends = [np.flatnonzero((c > bound) | (c.cumsum() > tails)) for c in (counts, counts[::-1])]
        if not (ends[0].size and ends[1].size):
            return np.array([-4.0, 4.0]) if self._reading == "value" else _even(-4, 4, 8)
        first, last = sorted((ends[0][0], len(grid) - 1 - ends[1][0]))
        margin = 1 if self._reading == "value" else 1 + (last - first) // 6
        inside = slice(max(first - margin, 0), last + margin + 1)
        grid, counts = grid[inside], counts[inside].clip(0)
        if self._reading == "value":
            centre = np.average(grid, weights=counts + 1e-9)
            radius = max(grid[-1] - centre, centre - grid[0])
            return np.array([centre - radius, centre + radius])
        # More knots lose less of the order, and add more noise. This keeps the first the smaller.
        share = self._plan.initial.holdout
        chance = np.average(1 / (1 + np.exp(-grid)), weights=counts + 1e-9)
        rarer = min(chance, 1 - chance) * counts.sum() * share / (1 - share)
        count = np.clip(3 * (rarer / max(noise, 1e-9)) ** 0.4, 8, 64)
        return _even(grid[0], grid[-1], int(count))


def _even(low: float, high: float, count: int) -> Floats:
    """Evenly spaced knots. If they span 0, two lie there, so that no count crosses it."""
    knots = np.linspace(low, high, count)
    if not low < 0 < high:
        return knots
    apart = np.abs(knots) > (knots[1] - knots[0]) / 2
    return np.sort([*knots[apart], 0, 1e-9])
