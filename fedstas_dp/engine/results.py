"""What a run returns, and the shareable files that it writes."""

import csv
import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

import fedstas_dp
from fedstas_dp.data.public import PublicData
from fedstas_dp.files import write_whole
from fedstas_dp.protocol.outputs import Reading
from fedstas_dp.server.progress import Finished
from privacy import Report
from privacy.core.schema import Floats
from privacy.display import Shown
from privacy.report import Performance
from privacy.report.page import render


class _Columns(NamedTuple):
    round: int
    accuracy: float | None
    loss: float | None
    epsilon: float
    seconds: float
    eligible: int
    drawn: int
    rate: float


class Metrics(_Columns):
    """One row of `metrics.csv`. `epsilon` is the largest spend so far, not the guarantee.

    `seconds` depends on the private records, so do not share it.
    """

    scores: dict[str, float]
    """Every score of the round by name, your own metrics included."""

    @classmethod
    def of(cls, finished: Finished, private: dict[str, float] | None = None) -> "Metrics":
        summary = finished.summary
        accuracy = {} if summary.accuracy is None else {"accuracy": summary.accuracy}
        scores = accuracy | summary.scores | (private or {})
        metrics = cls(
            round=summary.round,
            accuracy=scores.get("accuracy"),
            loss=summary.scores.get("loss"),
            epsilon=summary.epsilon,
            seconds=finished.seconds,
            eligible=summary.eligible,
            drawn=len(summary.drawn),
            rate=summary.rate,
        )
        metrics.scores = scores
        return metrics


def score_columns(performance: Performance, prefix: str) -> dict[str, float]:
    """Each score of a private evaluation, and the standard deviation of its noise."""
    return {
        prefix + column: value
        for name, score in performance.scores.items()
        for column, value in ((name, score.value), (f"{name}_error", score.error))
    }


@dataclass(frozen=True, eq=False, repr=False)
class Result(Shown):
    """What a run made. If it ended early, `report.stopped` says why.

    `print` gives a summary, and `to_frame()` a row of metrics for each round.

    Attributes:
        model: A trained copy of the module. It takes raw inputs.
        report: The privacy report.
        metrics: One entry for each round.
        scores: The returned model's scores by name, on public data or from a private evaluation.
            `report.performance` has their intervals and the calibration curve.
        majority: The accuracy there of always guessing the most common class.
        releases: The noisy mean of each of your own statistics, by name.
        encoding: The contents of `encoding.json`, where the data came from files.
        reading: What the model's outputs stand for, if they are one prediction for each record.
        columns: The names of the model's inputs, where the clients gave data frames.
        out: The run's folder, if it has one.
    """

    model: nn.Module
    report: Report
    metrics: list[Metrics]
    scores: dict[str, float]
    majority: float | None
    releases: dict[str, Floats]
    encoding: dict[str, Any] | None
    reading: Reading | None
    columns: tuple[str, ...]
    out: Path | None

    @property
    def accuracy(self) -> float | None:
        """The returned model's accuracy on the evaluation data."""
        return self.scores.get("accuracy")

    @property
    def loss(self) -> float | None:
        """The returned model's mean loss on the evaluation data."""
        return self.scores.get("loss")

    def predict(self, data: Any) -> Any:
        """The model's predictions for new rows, as `fedstas_dp.predict` gives them."""
        return fedstas_dp.predict(self, data)

    def coefficients(self, categories: Any = None) -> Any:
        """A linear model's coefficients, as `fedstas_dp.coefficients` gives them."""
        return fedstas_dp.coefficients(self, categories)

    def _headline(self) -> str:
        names = "perplexity", "auc", "accuracy", "r2", "loss"
        shown = [name for name in names if name in self.scores][:1]
        scores = (f"{name} {self.scores[name]:.4g}" for name in shown)
        return ", ".join([*scores, self.report._headline()])

    def _rows(self) -> Iterator[tuple[str, str]]:
        rounds, scores = f"after {len(self.report.rounds)} rounds", []
        if "perplexity" in self.scores:
            scores.append(("Perplexity", f"{self.scores['perplexity']:.4g} {rounds}"))
        elif self.accuracy is not None and self.majority is None:
            scores.append(("Accuracy", f"{self.accuracy:.1%} {rounds}"))
        elif self.accuracy is not None:
            majority = f"the commonest class alone gives {self.majority:.1%}"
            scores.append(("Accuracy", f"{self.accuracy:.1%} {rounds} ({majority})"))
        elif self.loss is not None:
            scores.append(("Loss", f"{self.loss:.4g} {rounds}"))
        yield from self.report._rows(scores)
        if self.out:
            yield "Results", str(self.out)

    def _records(self) -> list[dict[str, Any]]:
        return [row._asdict() | row.scores for row in self.metrics]


def write_results(
    out: Path, result: Result, weights: dict[str, Tensor], public: PublicData
) -> Result:
    """Write the shareable files, and return the result with their hashes in its report."""
    report, guarantee = result.report, result.report.guarantee
    described = {key: str(report.settings[key]) for key in ("model", "features", "unit", "trust")}
    described["reading"] = result.reading or ""
    described["columns"] = "\n".join(result.columns)
    described["guarantee"] = guarantee.model_dump_json() if guarantee else "null"
    files = {"model.safetensors": safetensors.torch.save(weights, described)}
    if public.encoding is not None:
        files["encoding.json"] = json.dumps(public.encoding, indent=1).encode()
    if result.releases:
        means = {name: mean.tolist() for name, mean in result.releases.items()}
        files["releases.json"] = json.dumps(means).encode()
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    report = report.model_copy(update={"files": hashes})
    files["metrics.csv"] = _table(result.metrics, times=public.benchmark).encode()
    files["report.json"] = report.model_dump_json().encode()
    for name, content in files.items():
        write_whole(out / name, content)
    write_whole(out / "report.html", render(report).encode())
    return replace(result, report=report)


def _table(rows: list[Metrics], times: bool) -> str:
    """A round's time follows the private records, so it is given only for a public benchmark."""
    names = list(dict.fromkeys([*Metrics._fields, *(name for row in rows for name in row.scores)]))
    table = io.StringIO()
    writer = csv.DictWriter(table, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        row._asdict() | row.scores | ({} if times else {"seconds": None}) for row in rows
    )
    return table.getvalue()
