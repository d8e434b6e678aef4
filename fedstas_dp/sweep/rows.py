"""The results of a sweep as values: a row for each cell, with means and intervals over seeds."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fedstas_dp.errors import ConfigError
from fedstas_dp.sweep.grid import describe, identity, text
from privacy import Budget

EPSILON = "budget.epsilon"


class Estimate(NamedTuple):
    mean: float
    margin: float | None
    """Half the width of the 95% Student's t interval. One value gives none."""
    seeds: int

    def text(self, scale: float = 1, form: str = ".1f") -> str:
        margin = "" if self.margin is None else f" ± {self.margin * scale:{form.lstrip('+')}}"
        return format(self.mean * scale, form) + margin


def estimate(values: Iterable[float]) -> Estimate | None:
    """The mean and its interval, or None for no values."""
    from scipy.special import stdtrit

    listed = list(values)
    if len(listed) < 2:
        return Estimate(listed[0], None, 1) if listed else None
    error = statistics.stdev(listed) / math.sqrt(len(listed))
    margin = float(stdtrit(len(listed) - 1, 0.975)) * error
    return Estimate(statistics.fmean(listed), margin, len(listed))


def paired(first: Mapping[int, float], second: Mapping[int, float]) -> Estimate | None:
    """`first` minus `second`, seed by seed. A seed fixes the partition and the first weights."""
    return estimate(value - second[seed] for seed, value in first.items() if seed in second)


@dataclass(frozen=True, eq=False)
class Row:
    """One cell's finished runs."""

    labels: dict[str, Any]
    curves: dict[int, dict[int, float]]
    """For each seed, the metric at each round that was evaluated."""
    guarantee: Budget | None
    """Each run's own. It does not cover the sweep."""
    trust: str = "local"
    unit: str = "record"
    lower_is_better: bool = False
    stopped: int = 0
    """How many of the runs ended early."""
    unfinished: int = 0
    ledger: str | None = None
    """The shared ledger that the runs were charged to."""
    total: Budget | None = None
    """That ledger's total, if it is known."""
    public_data: str = ""
    """Equal for rows whose runs took the same records as public."""

    @property
    def paid(self) -> bool:
        return self.ledger is not None

    @property
    def finals(self) -> dict[int, float]:
        """Each seed's last evaluation."""
        return {seed: curve[max(curve)] for seed, curve in self.curves.items() if curve}

    @property
    def final(self) -> Estimate | None:
        return estimate(self.finals.values())

    def by_round(self) -> dict[int, Estimate]:
        """The metric in the rounds at which every seed with a result was evaluated."""
        curves = [curve for curve in self.curves.values() if curve]
        shared = sorted(set.intersection(*map(set, curves))) if curves else []
        return {k: found for k in shared if (found := estimate(curve[k] for curve in curves))}

    def reached(self, target: float) -> dict[int, int]:
        """For each seed that met the target, the first evaluated round in which it did."""
        sign = -1 if self.lower_is_better else 1
        return {
            seed: min(rounds)
            for seed, curve in self.curves.items()
            if (rounds := [k for k, value in curve.items() if sign * value >= sign * target])
        }

    def rounds_to(self, target: float) -> Estimate | None:
        """None unless every seed met the target, since a mean of the others would be too low."""
        reached = self.reached(target)
        return estimate(reached.values()) if len(reached) == len(self.curves) else None


@dataclass(frozen=True, eq=False)
class Rows:
    """All the rows of a sweep, by one metric. Tables and figures are made from this."""

    rows: list[Row]
    metric: str
    target: float
    against: dict[str, Any]

    def row(self, labels: dict[str, Any]) -> Row:
        """The row with exactly these labels."""
        for row in self.rows:
            if row.labels == labels:
                return row
        raise ConfigError(f"the sweep has no cell [{describe(labels)}]")

    def differences(self) -> list[Estimate | None]:
        """Each row minus the row that differs from it only by the labels in `against`."""
        by_labels = {identity(row.labels): row for row in self.rows}
        others = (by_labels.get(identity(row.labels | self.against), row) for row in self.rows)
        return [
            None if other is row else paired(row.finals, other.finals)
            for row, other in zip(self.rows, others, strict=True)
        ]

    @property
    def scale(self) -> int:
        return 100 if self.metric == "accuracy" else 1

    @property
    def measure(self) -> str:
        return "accuracy (%)" if self.metric == "accuracy" else text(self.metric)

    @property
    def goal(self) -> str:
        if self.metric == "accuracy":
            return f"rounds to {100 * self.target:g}%"
        return f"rounds to {self.target:g} or {'less' if self.rows[0].lower_is_better else 'more'}"

    def terms(self, row: Row) -> dict[str, str]:
        """What a row's epsilon means, as far as its labels do not say so."""
        if not row.guarantee:
            return {}
        terms = {"delta": f"{row.guarantee.delta:g}", "trust": row.trust, "unit": row.unit}
        return {k: text(v) for k, v in terms.items() if not {k, f"budget.{k}"} & row.labels.keys()}

    def common_terms(self) -> dict[str, str]:
        """The terms that all rows share. The notes state these, and each row states the rest."""
        each = [set(self.terms(row).items()) for row in self.rows if row.guarantee]
        return dict(sorted(set.intersection(*each))) if each else {}

    def notes(self) -> list[str]:
        """What a reader must know before trusting the figures. Every caption carries these."""
        rows, common = self.rows, self.common_terms()
        paid = all(row.paid for row in rows)
        totals = dict.fromkeys(row.ledger for row in rows) | {
            r.ledger: r.total for r in rows if r.total
        }
        sizes = "; ".join(
            f"epsilon {total.epsilon:g} at delta {total.delta:g}" if total else "not stated here"
            for total in totals.values()
        )
        charged = f"a shared ledger, whose total ({sizes}) covers them together"
        folds = len({row.public_data for row in rows}) > 1
        same = "records that no run takes as public" if folds else "the same records"
        if len(totals) > 1:
            charged = f"{len(totals)} ledgers, whose totals ({sizes}) add up on {same}"
        stopped, unfinished = sum(r.stopped for r in rows), sum(r.unfinished for r in rows)
        unscored = sum(len(row.curves) - len(row.finals) for row in rows)
        notes = {
            f"Each epsilon is for {describe(common)}.": common,
            f"Each epsilon holds for one run alone. The runs were charged to {charged}.": paid,
            "Tuning was not paid for: each epsilon holds for one run alone, and runs on "
            f"{same} add up.": not paid,
            "The cells differ in their public or test data. A record that is public in any run "
            "has no protection, and in a cross-validation that is every record.": folds,
            "Runs marked as having no guarantee are not private.": any(
                row.curves and not row.guarantee for row in rows
            ),
            f"{stopped} runs stopped early, and count with their last evaluation.": stopped,
            f"{unscored} runs with no finite final {text(self.metric)} are left out.": unscored,
            f"{unfinished} runs are not finished, and are left out.": unfinished,
        }
        return [note for note, applies in notes.items() if applies]
