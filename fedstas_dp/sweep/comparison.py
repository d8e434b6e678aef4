"""Read a sweep's results from the shareable files of its runs, and write tables and figures."""

import csv
import json
import math
import os
import re
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.sweep import tables
from fedstas_dp.sweep.grid import describe, text
from fedstas_dp.sweep.index import Entry, Index, is_finished
from fedstas_dp.sweep.rows import Row, Rows
from privacy import Budget, LedgerError
from privacy.core.ledger import read_terms

_NOT_SCORES = {"round", "epsilon", "seconds", "eligible", "drawn", "rate"}
_LOWER_IS_BETTER = re.compile(r"loss|error|brier|perplexity|(^|[\W_])(r?mse|mae|ece|nll)($|[\W_])")


class Comparison(Rows):
    """A row for each cell. `str` gives the table."""

    def __str__(self) -> str:
        return tables.as_text(self)

    def markdown(self) -> str:
        """The table in Markdown, with its caption."""
        return tables.as_markdown(self)

    def latex(self) -> str:
        """The table as a LaTeX float with its caption. It needs the booktabs package."""
        return tables.as_latex(self)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the table and the figures in every format, and return their paths."""
        from fedstas_dp.sweep import plots

        texts = {
            "table.txt": f"{self}\n",
            "table.csv": tables.as_csv(self),
            "table.md": self.markdown(),
            "table.tex": self.latex(),
        }
        files = {name: content.encode() for name, content in texts.items()} | plots.files(self)
        (folder := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return [Path(folder, name) for name in files]


def compare(
    out: str | os.PathLike[str],
    *,
    metric: str | None = None,
    better: Literal["higher", "lower"] | None = None,
    target: float | None = None,
    against: dict[str, Any] | None = None,
) -> Comparison:
    """Compare the finished runs of a sweep.

    Args:
        out: The sweep's folder.
        metric: Any score in the runs' `metrics.csv`. Default: accuracy, or else loss.
        better: Which way the metric improves. Default: lower for names such as loss, error or
            rmse, and otherwise higher.
        target: The value to count rounds to. Default: the median row's final value.
        against: Labels, such as `{"case": "fedavg"}`, of the rows to take differences from.
    """
    cells = Index.read(out := Path(out).expanduser()).cells
    folders = [{seed: cell.run_folder(out, seed) for seed in cell.seeds} for cell in cells]
    runs = [{seed: _read(f) for seed, f in each.items() if is_finished(f)} for each in folders]
    if not any(runs):
        raise RunError(f"no run of the sweep in {out} is finished")
    scores = sorted({name for each in runs for run in each.values() for name in run.curves})
    if not scores:
        raise RunError(f"no run in {out} ended with a score, so there is nothing to compare")
    metric = metric or next(name for name in ("accuracy", "loss", "r2", *scores) if name in scores)
    if metric not in scores:
        raise ConfigError(f"metric: the runs have {', '.join(map(text, scores))}, not {metric!r}")
    if better not in (None, "higher", "lower"):
        raise ConfigError(f"better: should be higher or lower, not {better!r}")
    lower = better == "lower" if better else bool(_LOWER_IS_BETTER.search(metric.lower()))
    rows = [_row(cell, each, metric, lower) for cell, each in zip(cells, runs, strict=True)]
    if target is None:
        target = float(f"{statistics.median(f.mean for row in rows if (f := row.final)):.3g}")
    if not math.isfinite(target) or (metric == "accuracy" and not 0 <= target <= 1):
        raise ConfigError(f"target: should be finite, and from 0 to 1 for accuracy, not {target}")
    if against and not any(row.labels | against == row.labels for row in rows):
        raise ConfigError(f"against: the sweep has no cell with [{describe(against)}]")
    return Comparison(rows, metric, target, against or {})


class _Run(NamedTuple):
    curves: dict[str, dict[int, float]]
    terms: tuple[Budget | None, str, str]
    stopped: bool


def _read(folder: Path) -> _Run:
    try:
        report = json.loads((folder / "report.json").read_bytes())
        with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
            lines = list(csv.DictReader(file))
        curves = {}
        for name in lines[0].keys() - _NOT_SCORES if lines else ():
            values = {int(line["round"]): float(line[name] or "nan") for line in lines}
            curve = {k: value for k, value in values.items() if math.isfinite(value)}
            # A full run is evaluated in its last round. With no score there, it has diverged.
            if curve and (report["stopped"] or max(curve) == max(values)):
                curves[name] = curve
        given, settings = report["guarantee"], report["settings"]
        budget = given and Budget(epsilon=given["epsilon"], delta=given["delta"])
        terms = budget, settings.get("trust", "local"), settings.get("unit", "record")
        return _Run(curves, terms, bool(report["stopped"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"the results in {folder} are damaged or incomplete") from error


def _row(cell: Entry, runs: dict[int, _Run], metric: str, lower_is_better: bool) -> Row:
    terms = {run.terms for run in runs.values()}
    return Row(
        cell.labels,
        {seed: run.curves.get(metric, {}) for seed, run in runs.items()},
        *(terms.pop() if len(terms) == 1 else (None, "", "")),
        lower_is_better=lower_is_better,
        stopped=sum(run.stopped for run in runs.values()),
        unfinished=len(cell.seeds) - len(runs),
        ledger=cell.settings.get("budget.ledger"),
        total=_total(cell.settings),
        public_data=_public_data(cell.settings),
    )


def _public_data(settings: dict[str, Any]) -> str:
    """The settings that say which of a user's records are public."""
    if not settings.get("data.path"):  # A built-in benchmark, or the caller's own tensors.
        return ""
    keys = ["public_path", "test_path", "public_fraction", "validation_fraction"]
    if any(settings.get(f"data.{key}") for key in keys[2:]):
        keys += ["path", "seed", "person_column", "id_column", "exact_ids", "token_ids"]
        if Path(settings["data.path"]).is_dir():  # Where files are clients, their names count too.
            keys += ["client_column", "clients", "partition", "dirichlet_alpha", "size_skew"]
    elif settings.get("data.name") != "table":  # Its test set may be in there.
        keys.append("path")
    return json.dumps([settings.get(f"data.{key}") or None for key in keys])


def _total(settings: dict[str, Any]) -> Budget | None:
    """The shared ledger's total. Only the run that starts a ledger has to state it."""
    if not (path := settings.get("budget.ledger")):
        return None
    if epsilon := settings.get("budget.total_epsilon"):
        delta = settings.get("budget.total_delta") or settings["budget.delta"]
        return Budget(epsilon=epsilon, delta=delta)
    with suppress(OSError, LedgerError), Path(path).open("rb") as file:
        return read_terms(file.readline(), Path(path)).budget
    return None
