"""The privacy report of a run: everything an auditor needs, and nothing that is secret."""

import datetime
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import metadata
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from privacy.core.budget import Budget
from privacy.core.entries import Charge
from privacy.core.gates import Gate
from privacy.core.schema import (
    Count,
    Frozen,
    FrozenWithArrays,
    IntArray,
    NonNegative,
    Positive,
    Rate,
)
from privacy.display import Shown
from privacy.report.migration import migrated
from privacy.report.performance import Performance
from privacy.report.promise import Many, Observer, Promise, observers

__all__ = [
    "EVALUATION",
    "EVALUATION_RANGE",
    "MAX_DELTA",
    "SIZE",
    "SKETCH",
    "UPDATE",
    "Channel",
    "Covers",
    "Observer",
    "Performance",
    "Promise",
    "Report",
    "Round",
    "Sampling",
    "json_schema",
    "library_versions",
    "observers",
]

SIZE, SKETCH, UPDATE = "size", "sketch", "update"
"""The channels of the method itself. A run can have others, for statistics."""

EVALUATION_RANGE, EVALUATION = "evaluation_range", "evaluation"
"""The channels of a private evaluation."""

MAX_DELTA = 1e-3
"""The largest delta that a run or an audit's policy accepts, unless it is told otherwise."""

Covers = Literal["run", "size_reports"]


class Channel(Frozen):
    """One kind of release that a run can ask of its clients."""

    name: str = Field(description="the `channel` of its charges")
    title: str
    kind: str = Field(description="the kind of its mechanism, or 'unprotected'")
    asked: Literal["once", "setup", "sketched", "drawn", "final"] = Field(
        description="who is asked: each client once, before its other releases; clients in the "
        "set-up phase, which is round 0; those in a round's list of that name; or clients after "
        "the last round, with the number of the next"
    )
    summed: bool = Field(description="whether the server sees only the sum over the cohort")

    @property
    def reports_sizes(self) -> bool:
        return self.kind in ("geometric", "randomized_response")


class Sampling(Frozen):
    """How each round's record sampling rate follows from the released sizes."""

    records_per_round: Positive | None = Field(description="n*; null if the rate is fixed")
    steps: Count
    draw: Literal["fresh", "shared"]
    max_rate: Rate
    min_rate: Annotated[float, Field(ge=0, le=1)] = 0.0
    sizes: Literal["once", "each_round", "never"] = Field(
        description="whether all clients report before the first round, or drawn ones every round"
    )

    def rate(self, size_estimate: float) -> float:
        """The rate for a cohort whose released sizes add up to `size_estimate` (n~)."""
        if self.records_per_round is None:
            return self.max_rate
        draws = self.steps if self.draw == "fresh" else 1
        wanted = self.records_per_round / (draws * max(size_estimate, 1.0))
        return min(self.max_rate, max(wanted, self.min_rate))


class Round(FrozenWithArrays):
    """Who took part in one round, and the released values that set its parameters."""

    round: Count
    eligible: Annotated[int, Field(ge=0)] = Field(description="clients that could pay")
    sketched: IntArray = Field(description="clients asked for a sketch")
    drawn: IntArray = Field(description="clients asked for an update")
    missing: IntArray = Field(description="drawn clients whose update did not arrive")
    size_estimate: float = Field(description="n~: the sum of the drawn clients' size estimates")
    rate: Rate
    epsilon: NonNegative = Field(description="the largest spend so far, which is bookkeeping")
    accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    scores: dict[str, float] = Field(
        default_factory=dict, description="the loss and any other scores on the evaluation data"
    )


class ReportFields(FrozenWithArrays):
    """The fields of the current format. The audit validates them strictly, after any migration."""

    format: Literal["privacy-report"] = "privacy-report"
    version: Literal[2] = 2
    migrated_from: Literal[1] | None = Field(
        default=None, description="the older format version that the run wrote, if any"
    )
    date: datetime.date | None = Field(default=None, description="the day on which the run ended")
    guarantee: Budget | None = Field(
        description="the budget that the gate enforced over the whole run; null where none holds"
    )
    no_guarantee_because: str | None = None
    promise: Promise
    observers: Many[Observer] = Field(description="the guarantee against each observer, if any")
    masks: Literal["real", "simulated"] | None = Field(
        description="under distributed trust, whether secure aggregation ran or was simulated"
    )
    not_protected: Many[str] = Field(description="what this run used or sent without noise")

    budget: Budget = Field(description="what was accounted, whether or not it is a guarantee")
    covers: Covers
    repeatable_noise: bool = Field(description="true for a simulation, whose noise is not secret")
    size_epsilon: NonNegative = Field(description="the share of epsilon set aside for size reports")
    gate: Gate | None = Field(description="the one gate for all but the size reports")
    gate_reason: str
    sampling: Sampling
    channels: Many[Channel]
    noise_by_turns: bool = Field(
        description="whether each client's noise is set for its own number of rounds"
    )

    backend: str | None = Field(description="the back end that computed the clipped sums")
    files: dict[str, str] = Field(description="the SHA-256 of each result file, by name")
    interrupted: bool = Field(description="whether an error or Ctrl-C cut the run short")
    stopped: str | None = Field(description="why the run ended early, if it did")
    notes: Many[str] = ()
    versions: dict[str, str]
    settings: dict[str, Any] = Field(description="the configuration, without paths")

    clients: Many[str] = Field(description="names; elsewhere a client is its position here")
    spends: Many[NonNegative] = Field(
        description="each client's epsilon so far, which is bookkeeping and not a guarantee"
    )
    strata: IntArray | None = Field(description="each client's last stratum, from its sketch")
    rounds: Many[Round]
    performance: Performance | None = Field(default=None, description="the final model's scores")
    charges: Many[Charge]
    lost_charges: Many[int] = Field(
        description="positions in `charges` that were paid for and that no finished round used"
    )


class Report(Shown, ReportFields):
    """The privacy report of a run. It holds public settings and released values only.

    A report in format version 1 is migrated as it is read, and keeps the promise that it made.
    `print` gives a summary, and `to_frame()` a row for each client, with its spend and rounds.
    """

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, document: Any) -> Any:
        return migrated(document) if isinstance(document, dict) else document

    @property
    def context(self) -> dict[str, str]:
        """The curator, purpose and tuning history, as far as the run's settings state them."""
        stated = {
            key: self.settings.get(f"report.{key}") for key in ("curator", "purpose", "tuning")
        }
        return {key: str(text) for key, text in stated.items() if text}

    def _headline(self) -> str:
        held = f"epsilon {self.guarantee.epsilon:g}" if self.guarantee else "no guarantee"
        return f"{held}, {len(self.rounds):,} rounds, {len(self.clients):,} clients"

    def _rows(self, scores: Iterable[tuple[str, str]] = ()) -> Iterator[tuple[str, str]]:
        """`scores` are shown unless the report has an AUC, an RMSE or a private evaluation."""
        if self.stopped:
            yield "Stopped", f"The run {self.stopped}. The model so far is kept."
        yield "Data", f"{self.settings.get('data.name', 'your own')}, {len(self.clients)} clients"
        found = self.performance or Performance(data="public", units=0)
        yield from found.rows() if found.detailed else scores
        if found.warning:
            yield "Warning", found.warning
        if held := self.guarantee:
            scope = f"for one {self.promise.unit} under {self.promise.trust} trust"
            scope += self.promise.assumes
            yield "Guarantee", f"epsilon {held.epsilon:g}, delta {held.delta:g}, {scope}"
        else:
            yield "Guarantee", f"none. {self.no_guarantee_because}"
        yield "Spend", f"{max(self.spends):.4g} at the client that spent most (bookkeeping)"
        yield from (("Note", note) for note in (*found.remarks, *self.notes))

    def _records(self) -> Iterator[dict[str, Any]]:
        taken = Counter(client for each in self.rounds for client in each.drawn.tolist())
        for at, (name, spend) in enumerate(zip(self.clients, self.spends, strict=True)):
            yield {"client": name, "spend": spend, "rounds": taken[at]}


def json_schema() -> dict[str, Any]:
    """The JSON Schema of a report, which the package ships as `report.schema.json`."""
    dialect = "https://json-schema.org/draft/2020-12/schema"
    schema = Report.model_json_schema()
    schema["required"] = ["format", "version", *schema["required"]]
    for definition in schema["$defs"].values():
        definition["description"] = definition.get("description", "").partition("\n")[0]
        if "const" in definition["properties"].get("kind", {}):
            definition["required"].append("kind")
    return {"$schema": dialect, **schema}


def library_versions() -> dict[str, str]:
    """The installed versions of the libraries that a figure in a report can depend on."""
    names = "fedstas-dp cryptography dp-accounting numpy opacus pydantic scikit-learn scipy torch"
    return {
        name: found.version
        for name in names.split()
        for found in list(metadata.distributions(name=name))[:1]
    }
