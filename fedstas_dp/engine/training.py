"""Runs the server loop on any federation, and keeps what was paid for whatever happens."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedstas_dp import terminal
from fedstas_dp.data.generators import forked
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.records import evaluation_digest
from fedstas_dp.engine.folder import Header, RunFolder
from fedstas_dp.engine.folding import folded
from fedstas_dp.engine.job import Job
from fedstas_dp.engine.report import make_report
from fedstas_dp.engine.results import Metrics, Result, score_columns, write_results
from fedstas_dp.errors import RunError
from fedstas_dp.protocol.federation import Federation
from fedstas_dp.server.evaluation import NOT_FINITE, Evaluation
from fedstas_dp.server.loop import Server
from fedstas_dp.server.progress import Progress
from privacy import Budget, Ledger
from privacy.report import Performance

OnRound = Callable[[Metrics], object]
Callback = Callable[[nn.Module, Metrics], object]
"""`callback(model, metrics)`. If it returns a true value, the run stops."""

log = logging.getLogger(__name__)


@contextmanager
def open_run(
    job: Job,
    out: Path | None,
    resume: bool,
    fingerprints: Callable[[int], dict[str, str]],
    total: Ledger | None = None,
) -> Iterator[tuple[Progress, Ledger]]:
    """The progress and the ledger of a run: in memory, or in `out`, which is locked meanwhile.

    Args:
        fingerprints: Gives hashes of what a resumed run must not change, for a format version.
        total: A ledger that every charge must pass as well.
    """

    def ledger(path: Path | None) -> Ledger:
        budget = Budget(epsilon=job.config.budget.epsilon, delta=job.config.budget.delta)
        terms = {"pure_epsilon": job.initial.size_epsilon, "scope": job.initial.scope}
        return Ledger(budget, job.public.names, path=path, total=total, **terms)  # type: ignore[arg-type]

    def header(version: int) -> Header:
        encoder = {"encoder": job.task.encoder} if job.task.encoder else {}
        evaluation = {"evaluation data": evaluation_digest(job.public)}
        return Header(config=job.config, fingerprints=fingerprints(version) | encoder | evaluation)

    if out is None:
        yield Progress(), ledger(None)
        return
    with RunFolder.hold(out, resume, header) as folder:
        # Version 1 stored no hash of the evaluation data, but its scores show that it had some.
        summaries = (finished.summary for finished in folder.rounds)
        if not job.public.test and any(s.scores or s.accuracy is not None for s in summaries):
            raise RunError("the run started with evaluation data, and cannot resume without it")
        folder.check_ledger(opened := ledger(folder.ledger_path))
        yield folder, opened


@dataclass(frozen=True)
class Training:
    """One run of the server loop.

    Args:
        on_round: Called with each round's metrics.
        callback: Called with each round's model and metrics. It can stop the run.
        settle: Called after the last round. It may add charges, and returns notes for the report.
        real_masks: Whether joint sums use secure aggregation, and not a simulation of it.
    """

    job: Job
    federation: Federation
    progress: Progress
    on_round: OnRound | None = None
    callback: Callback | None = None
    settle: Callable[[], Sequence[str]] = tuple
    real_masks: bool = False

    def run(self) -> Result:
        """Train, and write the results if the progress is kept in a folder.

        After an error or Ctrl-C, the model and report so far are written all the same. The
        exception is raised again, with them as its `result`.
        """
        job, plugins = self.job, self.job.plugins
        with forked():  # Clients seed torch's generator for dropout.
            setting = job.config, job.initial, self.federation, job.facts, self.progress
            server = Server(*setting, plugins.rule, plugins.optimizer)
            try:
                self._rounds(server)
            except BaseException as error:
                self._salvage(server, error)
                raise
        try:
            return self._results(server, interrupted=False)
        except KeyboardInterrupt as error:
            self._salvage(server, error)
            raise

    def _rounds(self, server: Server) -> None:
        rounds = server.rounds(lambda: self._scores(server))
        left = max(1, self.job.config.rounds - len(self.progress.rounds))
        for finished in rounds if self.on_round else terminal.progress(rounds, "Training", left):
            if self.on_round:
                self.on_round(Metrics.of(finished))
            if self.callback:
                model = self.job.task.trained(self._weights(server))
                if self.callback(model, Metrics.of(finished)):
                    server.stop("a callback asked for it")
                    break
        server.evaluate()

    def _salvage(self, server: Server, error: BaseException) -> None:
        # An error's own text could quote a record, so the report does not hold it.
        server.stop("it was interrupted")
        server.stopped = server.stopped or "was interrupted after its last round"
        try:
            result = error.result = self._results(server, interrupted=True)  # type: ignore[attr-defined]
        except Exception as failure:
            error.add_note(f"The model and report so far could not be written: {failure}")
        else:
            place = result.out or "this exception's `result`"
            error.add_note(f"The model and report so far are in {place}")

    def _weights(self, server: Server) -> Tensor:
        return folded(server.optimizer.model, self.job.input_layer, server.setup.input_map)

    def _public(self, server: Server) -> PublicData:
        return self.job.scaled(server.setup.input_map)[0]

    def _evaluation(self, server: Server) -> Evaluation:
        return self.job.scaled(server.setup.input_map)[1]

    def _label(self, server: Server) -> tuple[float, float]:
        """The centre and scale that turn a target into the label's units."""
        target = (self._public(server).encoding or {}).get("target") or {}
        return target.get("center", 0.0), target.get("scale", 1.0)

    def _performance(self, server: Server) -> Performance | None:
        """The scores from the private evaluation if there is one, or else on the public data."""
        if not server.optimizer.model.isfinite().all():
            data: Any = "holdout" if server.holdout else "public"
            return Performance(data=data, units=0, warning=NOT_FINITE)
        if server.holdout:
            return server.holdout.performance(*self._label(server))
        with suppress(Exception):  # `_scores` has told the user.
            return self._evaluation(server).performance(self._weights(server), *self._label(server))
        return None

    def _scores(self, server: Server) -> dict[str, float]:
        try:
            return self._evaluation(server).scores(self._weights(server), *self._label(server))
        except Exception as error:  # The user's model or loss, on public data.
            log.warning("The model could not be evaluated: %s: %s", type(error).__name__, error)
            return {}

    def _results(self, server: Server, interrupted: bool) -> Result:
        job, progress, weights = self.job, self.progress, self._weights(server)
        scores, notes = self._scores(server), self.settle()
        performance = self._performance(server)
        metrics = [Metrics.of(finished) for finished in progress.rounds]
        majority = job.evaluation.majority
        if performance and server.holdout and metrics:
            private = score_columns(performance, "holdout_" * bool(job.public.test))
            scores, metrics[-1] = scores | private, Metrics.of(progress.rounds[-1], private)
            if majority is None and "accuracy" in performance.scores:
                majority = performance.scores["accuracy"].constant
        result = Result(
            model=job.task.trained(weights),
            report=make_report(job, server, notes, self.real_masks, interrupted, performance),
            metrics=metrics,
            scores=scores,
            majority=majority,
            releases={name: mean for name, mean in server.setup.means.items() if mean.size},
            encoding=self._public(server).encoding,
            reading=job.facts.reading,
            columns=job.public.columns,
            out=progress.path if isinstance(progress, RunFolder) else None,
        )
        if result.out is None:
            return result
        return write_results(
            result.out, result, job.task.model.state_dict(weights), self._public(server)
        )
