"""A whole simulated run: check everything, then spend, then write the results."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from fedstas_dp.client.site import Site
from fedstas_dp.config.files import Source, load_config
from fedstas_dp.config.schema import Config
from fedstas_dp.data.holdout import held_out
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.data.placement import Placement
from fedstas_dp.data.records import FederatedData, Records, from_clients
from fedstas_dp.data.state import Snapshot, changeable
from fedstas_dp.engine.folder import check_usable, resumed_config
from fedstas_dp.engine.job import Job
from fedstas_dp.engine.magnitudes import check_magnitudes
from fedstas_dp.engine.plugins import Metrics, Plugins
from fedstas_dp.engine.progress_bar import progress_bar
from fedstas_dp.engine.results import Result
from fedstas_dp.engine.shared_ledger import (
    load_for,
    marked_placement,
    open_shared,
    placement,
    sole_use,
    units,
)
from fedstas_dp.engine.training import Callback, OnRound, Training, open_run
from fedstas_dp.engine.version1 import Handover, leaking_split
from fedstas_dp.errors import ConfigError
from fedstas_dp.models import import_callable
from fedstas_dp.protocol.statistic import Statistic
from fedstas_dp.selection import Rule
from fedstas_dp.server.optimizer import Optimizer

Clients = Sequence[Any] | Mapping[Any, Any] | FederatedData

log = logging.getLogger(__name__)


def run(
    config: Source = None,
    *,
    model: nn.Module | str | None = None,
    clients: Clients | None = None,
    test: Any = None,
    table: Any = None,
    loss: str | Callable[..., Any] | None = None,
    rule: Rule | str | None = None,
    optimizer: Optimizer | str | None = None,
    metrics: Metrics | None = None,
    releases: Sequence[Statistic | str] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_round: OnRound | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Train a model by simulated federated learning, under a budget that gates every round.

    Args:
        config: A `Config`, a dictionary of settings or the path of a TOML file.
        model: Your own module, which is copied and left as it is, or a model's name.
        clients: Each client's `(inputs, targets)` or `Dataset`, in a list or by name. Where the
            unit is a person, `(inputs, targets, person_ids)`. It replaces the `data` section.
        test: Public evaluation data for `clients`, as `(inputs, targets)` or a `Dataset`.
        table: A pandas, Polars or Arrow data frame, which the `data` section then describes in
            place of a file.
        loss: `loss(outputs, targets)` with one value for each record, or a loss's name.
        rule: A selection rule of your own, `rule(candidates, rng)`.
        optimizer: A server optimizer of your own, `optimizer(weights, update, state)`.
        metrics: More scores on the evaluation data, each `metric(outputs, targets)`, in a list or
            by name.
        releases: Statistics of your own, which are released and charged before the first round.
        out: A new or empty folder for the results and the state that resuming needs. With none,
            nothing is written.
        resume: Continue the run in `out`. Settings that are not given keep their stored values.
        on_round: Called with each round's metrics.
        callback: Called with each round's model and metrics. Return True to stop the run.
        progress: Show a progress bar on standard error.
        **settings: Top-level settings, such as `rounds=50` or `budget=Budget(...)`.

    Raises:
        InputError: A setting, the data or the model cannot be used. No budget has been spent,
            unless a plug-in failed during the run. The error then has the `result` so far.
    """
    folder = None if out is None else Path(out).expanduser().absolute()
    if folder:
        check_usable(folder, resume)
    elif resume:
        raise ConfigError("resume needs `out`, the folder of the run to continue")
    settings |= _named(model, loss, rule, optimizer)
    if table is not None:
        if clients is not None:
            raise ConfigError("give `table` or `clients`, not both")
        settings |= {"data.name": "table", "data.path": "/the data frame"}
    if folder and resume:
        config = resumed_config(folder, config, settings, repeated=clients is not None)
    else:
        config = load_config(config, settings)
    void_because = None
    if table is not None:
        clients = load_for(config, table, resume)
    config = _describing(config, clients)
    from_files = clients is None or isinstance(clients, FederatedData)
    if folder and resume and from_files and (old := leaking_split(folder, config)):
        clients, void_because = old
    job, data, prepared = _prepare(
        config, resume, model, clients, test, loss, rule, optimizer, metrics, releases
    )
    if not resume:
        check_magnitudes(job, prepared)
    job.void_because = void_because
    digest = data.records.digest() if folder else ""
    held = {}
    if folder and prepared.held_out is not None:  # It also follows columns that are no input.
        held["set of held-out rows"] = hashlib.sha256(prepared.held_out.tobytes()).hexdigest()
    lazy = data.records if isinstance(data.records.inputs, LazyRecords) else None

    def fingerprints(version: int) -> dict[str, str]:
        contents = lazy.in_memory().digest() if lazy and version == 1 else digest
        model = job.task.fingerprint(version)
        return {"data": contents, "model": model} | held | job.plugins.supplied

    bar = progress_bar(config, on_round) if progress else nullcontext(on_round)
    with ExitStack() as stack:
        total = None
        if config.budget.ledger and not void_because:
            stack.enter_context(sole_use(config.budget.ledger, data))
            own_ledger = folder / "private" / "ledger.jsonl" if folder and resume else None
            plan = None if own_ledger and own_ledger.exists() else job.dry_run
            total = open_shared(config, data, job.initial.scope, own_ledger, plan=plan)
        del data
        state, ledger = stack.enter_context(open_run(job, folder, resume, fingerprints, total))
        show = stack.enter_context(bar)
        site = Site(
            prepared,
            job.task,
            ledger,
            statistics=job.facts.statistics,
            noise_seed=config.noise_seed,
            allow_unprotected=not config.training.dp_sgd,
        )
        del prepared  # With a holdout, the site has a copy in another order.
        result = (Handover if void_because else Training)(job, site, state, show, callback).run()
    if (performance := result.report.performance) and performance.warning:
        log.warning(performance.warning)
    return result


def check(
    config: Source = None, *, resume: bool = False, **arguments: Any
) -> tuple[str, Placement | None] | None:
    """Make the checks that `run` makes with these arguments, and spend and write nothing.

    Returns:
        With `budget.ledger`, the description of where the records sit, which all runs on that
        ledger must share, and the marks of what this one protects and publishes. Otherwise None.
    """
    names = "model", "clients", "test", "loss", "rule", "optimizer", "metrics", "releases"
    own = {name: arguments.pop(name, None) for name in (*names, "on_round", "callback", "progress")}
    named = _named(own["model"], own["loss"], own["rule"], own["optimizer"])
    config = _describing(load_config(config, arguments | named), own["clients"])
    job, data, prepared = _prepare(config, resume, *(own[name] for name in names))
    if not resume:
        check_magnitudes(job, prepared)
    if not config.budget.ledger:
        return None
    if not resume:  # A run that has begun has already paid for its first releases.
        open_shared(config, data, job.initial.scope, dry_run=True, plan=job.dry_run)
    return placement(config, data), marked_placement(config, data)


def _named(*given: object) -> dict[str, object]:
    """The settings for a model, loss, rule and optimizer, where those are given by name."""
    keys = "model", "loss", "selection.rule", "server.optimizer"
    return {key: value for key, value in zip(keys, given, strict=True) if isinstance(value, str)}


def _describing(config: Config, clients: Clients | None) -> Config:
    """The settings with the `data` section that loaded `clients`, checked as a whole."""
    source = clients.source if isinstance(clients, FederatedData) else None
    if source is None or source == config.data:
        return config
    return load_config(config.model_dump(exclude_unset=True) | {"data": source.model_dump()})


def _prepare(
    config: Config,
    resume: bool,
    model: Any,
    clients: Clients | None,
    test: Any,
    loss: Any,
    *plugins: Any,
) -> tuple[Job, FederatedData, Records]:
    """The checked job, its data, and the records as the model takes them."""
    resolved = Plugins.resolve(config, *(None if isinstance(p, str) else p for p in plugins))
    if isinstance(clients, FederatedData):
        if test is not None:
            raise ConfigError("loaded data has its own test set; give `test` to `from_clients`")
        data = clients
        data.check_unit(config.unit, config.person_sites)
    elif clients is not None:
        own = (
            import_callable(config.model) if ":" in config.model and not callable(model) else model
        )
        before = Snapshot(changeable((own, loss)))  # A Dataset may run the model on its records.
        unstated = {} if "unit" in config.model_fields_set else {"unit": None}
        try:
            data = from_clients(clients, test, **units(config, resume) | unstated)
        finally:
            before.restore()
    elif test is not None:
        raise ConfigError("`test` goes with `clients`; for files, use the data section")
    else:
        data = load_for(config, resume=resume)
    like, module = (data.records.inputs, data.records.targets), model
    job = Job(config, data.public, like, None if isinstance(model, str) else module, loss, resolved)
    if clients is not None and not isinstance(clients, FederatedData):
        job.supplied["data"] = "supplied by the caller"
    prepared = job.task.prepare(held_out(data.records, config.holdout, config.data.seed))
    return job, data, prepared
