"""Runs the simulator's server loop over sites that a transport reaches."""

import hashlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from fedstas_dp.config.files import load_config
from fedstas_dp.config.schema import Config
from fedstas_dp.data.public import PublicData
from fedstas_dp.engine.folder import stored_header
from fedstas_dp.engine.job import Job
from fedstas_dp.engine.results import Result
from fedstas_dp.engine.training import OnRound, Training, open_run
from fedstas_dp.engine.version1 import Handover
from fedstas_dp.errors import ConfigError
from fedstas_dp.files import write_whole
from fedstas_dp.flower.encoding import encoding_digest
from fedstas_dp.flower.public import ServerData
from fedstas_dp.flower.server.remote import RemoteSites
from fedstas_dp.flower.server.results import deliver_results
from fedstas_dp.flower.server.state import ServerState
from fedstas_dp.flower.wire import (
    MAX_STEPS,
    MODEL,
    REPORT,
    RUN_KEY,
    RunTerms,
    Transport,
    check_unit,
)
from fedstas_dp.protocol.plan import Plan
from fedstas_dp.server.holdout import released_counts
from fedstas_dp.server.planner import initial_plan, make_plan
from privacy import Budget, GaussianFilter, Report
from privacy.core.costs import PureCost
from privacy.report import EVALUATION

WAIT_SECONDS = TIMEOUT_SECONDS = 600.0
_REWRITTEN = {MODEL, REPORT, "report.html"}

Connect = Callable[[Path], AbstractContextManager[Transport]]
"""From the run's private folder to a transport, which is closed when the run ends."""


def coordinate(
    config: Config,
    data: ServerData,
    connect: Connect,
    out: Path,
    *,
    resume: bool = False,
    wait: float = WAIT_SECONDS,
    timeout: float = TIMEOUT_SECONDS,
    allow_refusals: bool = False,
    on_round: OnRound | None = None,
    void_because: str | None = None,
    data_digest: str | None = None,
) -> Result:
    """Train with the sites that `data.public` names, and send them the results.

    Args:
        wait: Seconds to wait for all sites, before starting with those that are ready.
        timeout: Seconds to wait for a reply.
        allow_refusals: Start even if some sites refuse the run.
        void_because: Why a stored run has no guarantee. It then only gives up its model so far.
        data_digest: A hash of the sites' records, where this machine dealt them.
    """
    if not (wait > 0 and timeout > 0):
        raise ConfigError("the wait and the timeout must be more than 0 seconds")
    _check(config)
    config, public = _with_filter(config, data.public), data.public
    job = Job(config, public, (data.records.inputs, data.records.targets))
    job.void_because = void_because

    def fingerprints(version: int) -> dict[str, str]:
        return {
            "model": job.task.fingerprint(version),
            "encoding": encoding_digest(public),
            "list of sites": hashlib.sha256(json.dumps(public.names).encode()).hexdigest(),
        } | ({"data": data_digest} if data_digest else {})

    with open_run(job, out, resume, fingerprints) as (progress, ledger):
        state, header = out / "private" / "federation.json", stored_header(out)
        assert header is not None
        terms = RunTerms(
            run=ServerState.load(state, ledger).run,
            repeatable_noise=config.noise_seed is not None,
            model_digest=header.fingerprints["model"],
            encoding_digest=header.fingerprints["encoding"],
            budget=ledger.terms.budget,
            size_epsilon=ledger.terms.pure_epsilon,
            scope=ledger.terms.scope,
            features=job.task.encoder or config.features,
            holdout=config.holdout,
            **config.model_dump(include={"model", "loss", "seed"}),
        )
        job.supplied[RUN_KEY] = terms.run

        def plan() -> Plan:
            return progress.plan or job.dry_run

        with connect(out / "private") as transport:
            sites = RemoteSites(
                config,
                transport,
                ledger,
                state,
                terms,
                plan,
                public.encoding or {},
                data.shares,
                timeout,
            )
            evaluated = not config.holdout or EVALUATION in released_counts(progress)
            sites.finished = len(progress.rounds) == config.rounds and evaluated
            sites.finished |= bool(void_because)
            if void_because:
                return Handover(job, sites, progress, settle=sites.settle).run()
            if not sites.finished:
                sites.gather(wait, allow_refusals)
            training = Training(
                job, sites, progress, on_round, settle=sites.settle, real_masks=True
            )
            result = _rerun(training, out) if sites.finished else training.run()
            wait = wait if sites.finished else 0
            deliver_results(transport, public.names, sites.charged(), terms, out, wait, timeout)
            return result


def _rerun(training: Training, out: Path) -> Result:
    """Gather the results of a finished run, and keep the files that sites may have signed.

    Written again, the report would have another date, and the model's metadata another order.
    """
    signed = {name: (out / name).read_bytes() for name in _REWRITTEN if (out / name).exists()}
    result = training.run()
    if signed.keys() == _REWRITTEN:
        report, unstable = Report.model_validate_json(signed[REPORT]), {"date", "files", "versions"}
        same = report.model_dump_json(exclude=unstable) == result.report.model_dump_json(
            exclude=unstable
        )
        if same and report.files[MODEL] == hashlib.sha256(signed[MODEL]).hexdigest():
            for name, content in signed.items():
                write_whole(out / name, content)
            return replace(result, report=report)
    return result


def _check(config: Config) -> None:
    """Refuse what no site would answer."""
    check_unit(config)
    if not config.training.dp_sgd:
        raise ConfigError("training.dp_sgd = false: a site sends nothing without noise")
    if config.budget.ledger:
        raise ConfigError("budget.ledger: in a federation each site keeps its own total")
    if config.steps > MAX_STEPS:
        raise ConfigError(f"training.steps: a site takes at most {MAX_STEPS:,} a round")


def _with_filter(config: Config, public: PublicData) -> Config:
    """Replace the gate "auto" by a filter under which a site budget equal to the run's will do.

    A site's total is a filter that prices the size reports as well.
    """
    if config.budget.gate != "auto":
        return config
    initial = initial_plan(config, len(public.names), public.nominal_records)
    gate, kind = make_plan(config, initial).gate, "filter"
    if isinstance(gate, GaussianFilter):
        whole = GaussianFilter.fit(Budget(epsilon=config.budget.epsilon, delta=config.budget.delta))
        sizes = initial.size_epsilon and whole.measure(PureCost(epsilon=initial.size_epsilon))
        kind = "gaussian" if gate.limit + sizes <= whole.limit else kind
    return load_config(config, {"budget.gate": kind})
