"""A whole sweep: dry-run every new cell, then carry out the runs that are not finished."""

import hashlib
import inspect
import math
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import fedstas_dp
from fedstas_dp.config.data import TableFormat
from fedstas_dp.config.files import Source, load_config
from fedstas_dp.config.schema import Config
from fedstas_dp.errors import ConfigError, InputError
from fedstas_dp.sweep import worker
from fedstas_dp.sweep.executors import Dispatcher, dispatching
from fedstas_dp.sweep.grid import Base, Changes, Job, dotted, expand, refuse, seed_list
from fedstas_dp.sweep.index import Index, holding, is_finished
from privacy import PrivacyError

_SETTING = {
    "model": "model",
    "loss": "loss",
    "rule": "selection.rule",
    "optimizer": "server.optimizer",
}
"""The setting that each of the caller's objects replaces. A name given there is that setting."""
_FRAME = {"data.name": "table", "data.path": "/the data frame"}


@dataclass
class Outcome:
    """Where a sweep stands. Calling `sweep` again takes up the runs that are not finished."""

    out: Path
    runs: int
    finished: int
    failures: dict[str, str] = field(default_factory=dict)
    """Why each failed run failed, by its name."""

    @property
    def complete(self) -> bool:
        return self.finished == self.runs


def sweep(
    config: Source = None,
    *,
    out: str | os.PathLike[str],
    grid: Mapping[str, Iterable[Any]] | None = None,
    cases: Mapping[str, Changes] | None = None,
    seeds: int | Iterable[int] | None = None,
    settings: Changes | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    seconds: float = math.inf,
    on_run: Callable[[Outcome], object] | None = None,
    **supplied: Any,
) -> Outcome:
    """Run every case at every point of the grid and every seed, or continue doing so.

    Args:
        config: A `Config`, a dictionary of settings or the path of a TOML file.
        out: A new or empty folder, or that of an earlier sweep to continue or extend.
        grid: The values of each key to vary, such as `{"budget.epsilon": [1, 3, 8]}`.
        cases: Named sets of changes, for settings that vary together.
        seeds: The seeds, or how many to take from the configuration's `seed` on. Default 1.
        settings: Changes to `config` for all cells.
        workers: The number of local processes, of one thread each. With 1, the default, the runs
            take place in this process. With `executor` or `scheduler`, it is the most runs to
            hand over at a time, by default 4,096.
        executor: Any `concurrent.futures` executor whose workers share `out`. It is left open.
        scheduler: The address of a Dask scheduler whose workers share `out`.
        seconds: Begin no further run once the runs have taken this long.
        on_run: Called before the first run, and after each.
        **supplied: Your own objects for every run, as `fedstas_dp.run` takes them: `clients`,
            `test`, `table`, `model`, `loss`, `rule`, `optimizer`, `metrics`, `releases` and
            callbacks.

    Raises:
        InputError: If any cell is refused. No run has then started.
    """
    axes = dict(grid or {})
    if "seed" in axes and seeds is not None:
        raise ConfigError("seed: give the seeds in the grid or on their own, not both")
    if (workers is not None and workers < 1) or not seconds > 0:
        raise ConfigError("workers must be at least 1, and seconds more than 0")
    if executor and scheduler:
        raise ConfigError("give an executor or a scheduler, not both")
    seeds = axes.pop("seed", 1 if seeds is None else seeds)
    named = {
        key: supplied.pop(k) for k, key in _SETTING.items() if isinstance(supplied.get(k), str)
    }
    supplied = {name: value for name, value in supplied.items() if value is not None}
    if "table" in supplied:
        if supplied.keys() & {"clients", "test"}:
            raise ConfigError("give `table`, or `clients` and `test`, not both")
        named |= _FRAME
    base, cells = Base(config, dotted({**(settings or {}), **named})), expand(axes, cases or {})
    first = base.configs(cells)[0]
    numbers = [
        load_config(first, {"seed": k}).seed for k in seed_list(seeds, first.seed, len(cells))
    ]
    if isinstance(supplied.get("clients"), Iterator):
        supplied["clients"] = list(supplied["clients"])
    identities = _identities(supplied, {key for cell in cells for key in cell.changes})

    with ExitStack() as stack:
        folder = Path(out).expanduser().absolute()
        before = stack.enter_context(holding(folder))
        after, jobs = before.extended(folder, base, cells, numbers, identities)
        waiting = [job for job in jobs if not is_finished(job.folder)]
        outcome = Outcome(folder, len(jobs), len(jobs) - len(waiting))
        if not waiting:
            return outcome

        shared = {job.config.budget.ledger for job in waiting}
        _check_ledgers(before, folder, {ledger for ledger in shared if ledger})
        places = {folder, *(ledger.resolve().parent for ledger in shared if ledger)}
        locks = [stack.enter_context(worker.probe_lock(place)) for place in places]
        dispatcher = stack.enter_context(dispatching(workers, executor, scheduler, locks, supplied))
        stack.callback(worker.forget_data)
        known = {cell.run_folder(folder, seed) for cell in before.cells for seed in cell.seeds}
        _dry_run(dispatcher, [job for job in waiting if job.folder not in known])
        after.save(folder)

        notify = on_run or (lambda _: None)
        notify(outcome)
        task = partial(worker.carry_out, time.time() + seconds)
        for job, future in dispatcher.map(task, waiting):
            if reason := _failure(future):
                outcome.failures[job.name] = reason
            elif future.result():
                outcome.finished += 1
            else:
                continue
            notify(outcome)
    return outcome


def _check_ledgers(index: Index, out: Path, ledgers: set[Path]) -> None:
    """Each ledger that is to pay for more runs must still hold the charges of the earlier ones."""
    for ledger in ledgers:
        from fedstas_dp.engine.shared_ledger import check_charged

        cells = [cell for cell in index.cells if cell.settings.get("budget.ledger") == str(ledger)]
        check_charged(ledger, [cell.run_folder(out, seed) for cell in cells for seed in cell.seeds])


def _dry_run(dispatcher: Dispatcher, jobs: Sequence[Job]) -> None:
    """Check each cell at its first seed.

    With a shared ledger, check its last seed as well, and that no cell publishes what another
    protects.
    """
    chosen = [*{job.folder.parent: job for job in reversed(jobs)}.values()][::-1]
    chosen += {job.folder.parent: job for job in jobs if job.config.budget.ledger}.values()
    refused: dict[str, str] = {}
    terms: dict[Path, object] = {}
    marked: dict[Path, dict[str, tuple[str, Any]]] = {}
    for job, future in dispatcher.map(worker.dry_run, chosen):
        if reason := _failure(future):
            refused[job.name] = reason
        elif ledger := job.config.budget.ledger:
            records, marks = future.result()
            ours = records, _ledger_terms(job.config)
            if terms.setdefault(ledger, ours) != ours:
                refused[job.name] = (
                    "budget.ledger: the runs that share a ledger must keep each record at one "
                    "client. Set data.seed, and do not vary the data, unit, trust model or total"
                )
            elif marks:
                data = worker.data_key(job.config)
                marked.setdefault(ledger, {}).setdefault(data, (job.name, marks))
    for ledger, cells in marked.items():
        from fedstas_dp.engine.shared_ledger import clashes

        for name, reason in clashes(ledger, dict(cells.values())).items():
            refused[name] = f"budget.ledger: after the sweep's other cells, {reason}"
    refuse(refused)


def _ledger_terms(config: Config) -> tuple[object, ...]:
    """The settings that the first run writes into a shared ledger, and that bind all the others."""
    budget = config.budget
    total = budget.total_epsilon and (budget.total_epsilon, budget.total_delta or budget.delta)
    colluders = config.trust == "distributed" and (config.colluders or config.clients_per_round)
    return total, config.unit, config.person_sites, config.trust, colluders


def _failure(future: Future) -> str | None:
    try:
        future.result()
    except (InputError, PrivacyError, OSError) as error:
        return str(error) or repr(error)
    except (BrokenExecutor, CancelledError):
        return "its worker died or was cut off. If memory ran out, use fewer workers"
    except Exception as error:  # A fault in the user's code or in ours, so show where it is.
        return "".join(traceback.format_exception(error)).rstrip()
    return None


def _identities(supplied: dict[str, Any], varied: set[str]) -> dict[str, str]:
    """Check the caller's objects, and describe each so that a continued sweep can refuse others."""
    if not supplied:
        return {}
    known = inspect.signature(fedstas_dp.run).parameters.keys() - {"resume", "settings"}
    for name in supplied:
        if name not in known:
            raise ConfigError(f"{name}: sweep takes no such argument. A setting goes in `settings`")
        replaced = ("data.",) if name == "clients" else tuple(_FRAME) * (name == "table")
        if clash := [key for key in varied if key.startswith(_SETTING.get(name, replaced))]:
            raise ConfigError(f"{clash[0]}: the sweep varies it, and `{name}` takes its place")
    watchers = "on_round", "callback"
    return {name: _identity(name, v) for name, v in supplied.items() if name not in watchers}


def _identity(name: str, value: Any) -> str:
    from fedstas_dp.data.records import FederatedData, clients_digest, evaluation_digest

    if isinstance(value, FederatedData):
        return value.records.digest() + evaluation_digest(value.public)
    if name in ("clients", "test"):
        return clients_digest(value if name == "clients" else [value])
    if name == "table":
        from fedstas_dp.data.frames import as_arrow
        from fedstas_dp.data.table_file import read_typed

        form = TableFormat()
        names, cells = read_typed(Path("the data frame"), form, as_arrow(value, form))
        state = hashlib.sha256(ascii(names).encode())
        for column in cells.columns:
            state.update(ascii(column.to_pylist()).encode())
        return state.hexdigest()
    if hasattr(value, "modules"):
        layers = [type(layer).__name__ for layer in value.modules()]
        return f"{layers} {[tuple(each.shape) for each in value.parameters()]}"
    if isinstance(value, Mapping | list | tuple):
        return ", ".join(_identity(name, each) for each in value)
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)
