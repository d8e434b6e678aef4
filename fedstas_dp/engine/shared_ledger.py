"""The ledger that several runs on the same data share.

It keeps one Renyi filter for each client, so its total holds only while each unit's past spend is
on the client that now holds the unit. Only a public benchmark's rows are known to stay in place. An
edit, a new copy or a new id can move one of a user's rows, and whether it did is private. So runs
on a user's data take turns, and before each one every client takes the largest spend.

An edit could also make a protected row public. The first run's public rows are therefore stored,
and no later run takes any other row as public. Nor may it name anything as public that an earlier
run protected: `LEDGER.protected` holds hashes of those files, rows and units, and of the columns
that they were taken from. A new public table that cannot be compared with them is refused.
"""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from fedstas_dp.config.data import POOLED
from fedstas_dp.config.schema import Config
from fedstas_dp.data.arrays import row_hashes
from fedstas_dp.data.identity import mix
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.data.load import load
from fedstas_dp.data.overlap import CELLS, COLUMNS, CONTENT, ROWS, Marks, is_distinctive, share_rows
from fedstas_dp.data.placement import Placement
from fedstas_dp.data.records import FederatedData
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.files import write_whole
from fedstas_dp.protocol.plan import Plan
from privacy import (
    Budget,
    Charge,
    Gaussian,
    Ledger,
    LedgerError,
    PlanGate,
    RenyiFilter,
    Unprotected,
)
from privacy.core.entries import FrozenGates, Terms
from privacy.core.journal import sync_folder
from privacy.core.scope import Scope

log = logging.getLogger(__name__)
_HASHED = "a simulated partition with hash"
_SEEN = "public table"
_SETS = "protected sets"


class _Stored(BaseModel):
    """A `Placement`, as the ledger's terms hold it, and the file that this one took over from."""

    settings: dict[str, Any]
    public: list[int] = []
    earlier: str | None = None
    carried_charges: int = 0


def placement(config: Config, data: FederatedData) -> str:
    """A description of which rows sit where. Runs can share a ledger if they have the same one."""
    if placed := _placed(config, data):
        stored = _Stored(
            settings=dict(sorted(placed.settings.items())), public=placed.public.tolist()
        )
        return stored.model_dump_json(exclude_defaults=True)
    return f"{_HASHED} {data.records.digest()} (set data.seed to keep it)"


def _placed(config: Config, data: FederatedData) -> Placement | None:
    """The caller's own tensors have no public rows, whatever the unused `data` section says."""
    if data.placement or data.public.simulated:
        return data.placement
    settings = config.data.model_dump(include={"client_column", "person_column"}, exclude_none=True)
    return Placement(settings, np.zeros(0, np.uint64))


def marked_placement(config: Config, data: FederatedData) -> Placement | None:
    """The placement with its marks. The caller's own rows are known by their inputs."""

    def marks(inputs: Any) -> Marks:
        lazy = isinstance(inputs, LazyRecords)
        return {CONTENT: inputs.hashes[:, 0] if lazy else row_hashes(inputs.numpy())}

    placed = _placed(config, data)
    if data.placement or not placed:
        return placed
    published = [marks(data.public.test[0])] if data.public.test else []
    return replace(placed, protected=marks(data.records.inputs), published=published)


def load_for(config: Config, table: Any = None, resume: bool = False) -> FederatedData:
    """A run's data. Rows that its shared ledger has not had as public stay private."""
    path, settings, public = config.budget.ledger, config.data, None
    if path and _is_started(path) and (settings.public_fraction or settings.validation_fraction):
        stored = _stored(Ledger.open(path))
        # `open_shared` refuses other settings, and names them.
        if stored and _splitting(config).items() <= stored.settings.items():
            public = np.array(stored.public, np.uint64)
    return load(settings, config.seed, **units(config, resume), table=table, public_rows=public)


def units(config: Config, resume: bool) -> dict[str, Any]:
    """The unit and its limit, for a reader. A run that has begun keeps to the default limit."""
    sites = config.person_sites if resume else config.sites_per_person
    return {"unit": config.unit, "sites_per_person": sites}


@contextmanager
def sole_use(path: Path, data: FederatedData) -> Iterator[None]:
    """Wait for other runs on this ledger to end, since they may hold a unit at another client."""
    if data.public.benchmark:
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path.resolve()}.turn.lock", mode=0o600)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        log.warning("Waiting for another run on %s to end", path)
        held = lock.acquire()
    with held:
        yield


def open_shared(
    config: Config,
    data: FederatedData,
    scope: Scope | None = None,
    run_ledger_path: Path | None = None,
    dry_run: bool = False,
    plan: Plan | None = None,
) -> Ledger:
    """The ledger that `budget.ledger` names, started or brought up to date for `data`.

    Args:
        config: The run's configuration.
        data: The data that the run will train on.
        scope: The run's unit and trust model.
        run_ledger_path: The ledger of a run that resumes. Its charges must be in the shared one.
        dry_run: Make the checks and write nothing. The ledger that is returned is for reading.
        plan: The plan of a new run, which is refused if the total cannot pay for a first round.
    """
    settings, scope = config.budget, scope or Scope()
    assert settings.ledger is not None
    path = settings.ledger.resolve()
    old = Ledger.open(path) if _is_started(path) else None
    begun = (
        Ledger.open(run_ledger_path) if run_ledger_path and _is_started(run_ledger_path) else None
    )
    if begun is not None:
        _check_holds(old, [begun], path, "this run has made, so resuming")

    if settings.total_epsilon is not None:
        total = Budget(epsilon=settings.total_epsilon, delta=settings.total_delta or settings.delta)
    elif old is None:
        raise ConfigError(f"budget.total_epsilon is needed to start the ledger {path}")
    else:
        total = old.terms.budget
    records, placed = placement(config, data), marked_placement(config, data)
    protected = _protected(path, _earlier_marks(path, old), placed) if placed else None
    if old is not None:
        theirs = old.terms.scope
        # A charge covers `sites_per_person` clients, so charges for another number do not add up.
        if not scope.implies(theirs) or scope.sites_per_person != theirs.sites_per_person:
            raise LedgerError(f"{path} is for {theirs}, and cannot pay for a run with {scope}")
        scope = theirs
        if placed and total == old.terms.budget:
            records = _follow_rows(old, config, data, records, dry_run, begun is not None)
    if dry_run and not (old is not None and records):
        ledger = Ledger(total, data.public.names, scope=scope) if old is None else old
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        ledger = Ledger(total, data.public.names, path=path, records=records, scope=scope)
    if plan is not None:
        _check_affordable(ledger, plan, levelled=not data.public.benchmark)
    if protected and not dry_run:
        write_whole(Path(f"{path}.protected"), save(protected), 0o600)
        sync_folder(path.parent)
    if not (data.public.benchmark or dry_run or _had_last_turn(begun, ledger)):
        _level(ledger)
    return ledger


def check_charged(path: Path, folders: Sequence[Path]) -> None:
    """Refuse to go on with a sweep if this ledger has lost charges of the runs in `folders`."""
    path, own = path.resolve(), (folder / "private" / "ledger.jsonl" for folder in folders)
    shared = Ledger.open(path) if _is_started(path) else None
    runs = map(Ledger.open, filter(_is_started, own))
    _check_holds(shared, runs, path, "this sweep has made, so going on")


def clashes(path: Path, runs: Mapping[str, Placement]) -> dict[str, str]:
    """Why the ledger would refuse some of these runs after the others, by the runs' names.

    They may come in any order, so each is tried after all before it, and after all behind it.
    """
    path, refused = path.resolve(), {}
    for order in (list(runs), list(runs)[::-1]) if len(runs) > 1 else ():
        marks = _earlier_marks(path, Ledger.open(path) if _is_started(path) else None)
        for name in order:
            try:
                marks = _protected(path, marks, runs[name])
            except LedgerError as error:
                refused[name] = str(error)
    return refused


def _earlier_marks(path: Path, old: Ledger | None) -> Marks:
    stored = Path(f"{path}.protected")
    spent = old is not None and old.charges
    if old is not None and spent and _stored(old) and not stored.exists():  # Version 1 had none.
        raise LedgerError(
            f"{stored} is missing, so rows that earlier runs protected could be published. It "
            "must move with the ledger. Restore it"
        )
    try:
        return load_file(stored) if spent and stored.exists() else {}
    except SafetensorError:
        raise LedgerError(f"{stored} is damaged. Restore it") from None


def _protected(path: Path, marks: Marks, placed: Placement) -> Marks:
    """The marks of earlier runs, with this one's. Nothing that they protect may be public now."""
    marks, nothing = dict(marks), np.zeros(0, np.uint64)
    advice = "the total would no longer cover it. Take public or test data from elsewhere"
    files = {mark: file for file in placed.public_files for mark in _marks(file)}
    if both := files.keys() & marks.get("file", nothing).tolist():
        raise LedgerError(
            f"{min(files[mark] for mark in both)} is named as public, but an earlier run on "
            f"{path} protected that file or a copy of it, and {advice}"
        )
    public = [*placed.published, {"file": np.fromiter(files, np.uint64)}]
    pairs = (pair for each in placed.published for pair in each.items() if pair[0] != COLUMNS)
    for kind, found in sorted(pairs, key=lambda pair: pair[0] in ROWS):
        earlier = marks.get(kind, nothing)
        where = f"The public data, against the earlier runs on {path}" if kind == CONTENT else None
        if kind in ROWS:
            equal = _set_mark(kind, found) in marks.get(_SETS, nothing) and is_distinctive(found)
            shared = equal or share_rows(earlier, found, where)
        else:
            shared = bool(np.isin(found, earlier).any())
        if shared:
            what = "rows" if kind in ROWS else f"a {kind}"
            raise LedgerError(
                f"the public or test data holds {what} that an earlier run on {path} protected, "
                f"as the folds of a cross-validation do, and {advice}"
            )
    split = _split_marks(placed)
    known, same = (np.isin(split[kind], marks.get(kind, nothing)).any() for kind in split)
    if known and not same and placed.published:
        raise LedgerError(
            f"an earlier run on {path} had the same rows, split in another way into private and "
            f"public ones, as in a cross-validation, and {advice}"
        )
    own = np.fromiter((mark for file in placed.private_files for mark in _marks(file)), np.uint64)
    rows = {kind: found for kind, found in placed.protected.items() if kind != COLUMNS}
    for kind, found in (rows | split | {"file": own}).items():
        found = found[~np.isin(found, np.concatenate([each.get(kind, nothing) for each in public]))]
        earlier = marks.get(kind, nothing)
        found = found[~np.isin(found, earlier)]  # `share_rows` counts the copies within one run.
        marks[kind] = np.sort(np.append(earlier, found if kind in ROWS else np.unique(found)))
    marks[_SETS] = np.union1d(
        marks.get(_SETS, nothing),
        np.setdiff1d(_set_marks([placed.protected]), _set_marks(placed.published)),
    )
    return marks | _column_marks(path, marks, placed)


def _set_mark(kind: str, rows: np.ndarray) -> np.uint64:
    """A mark of these rows in any order. It knows them again even if each is common."""
    return np.uint64(mix(rows, kind).sum())


def _set_marks(sides: Iterable[Marks]) -> np.ndarray:
    found = [_set_mark(kind, side[kind]) for side in sides for kind in ROWS if kind in side]
    return np.array(found, np.uint64)


def _column_marks(path: Path, earlier: Marks, placed: Placement) -> Marks:
    """This run's columns, and the public tables so far. A new one must compare with each run."""
    own = placed.protected.get(COLUMNS)
    runs = [found for kind, found in earlier.items() if kind.startswith(COLUMNS)]
    seen = earlier.get(_SEEN, np.zeros(0, np.uint64))
    for table in (each for each in placed.published if COLUMNS in each):
        whole = mix(table[CELLS], _SEEN).sum(keepdims=True)
        if whole not in seen and not all(np.isin(table[COLUMNS], run).any() for run in runs):
            raise LedgerError(
                f"the public or test data is new to {path}, and has other columns than an earlier "
                "run on it, so rows that were protected then could be public now unnoticed. Use a "
                "file that the ledger has had as public, or that run's columns, or no public file. "
                "To allow such changes, name the same data.id_column in every run and file"
            )
        seen = np.union1d(seen, whole)
    return {_SEEN: seen} | ({} if own is None else {f"{COLUMNS} {own.sum()}": own})


def _split_marks(placed: Placement) -> Marks:
    """A mark of all the rows, and one of their split. They tell folds even of common rows."""
    sides = [
        mix(side[CONTENT], "split").sum(keepdims=True)
        for side in (placed.protected, *placed.published)
        if CONTENT in side
    ]
    whole = sum(sides, np.zeros(1, np.uint64))
    return {"all rows": whole, "split": mix(whole, sides[0]) if sides else whole}


def _marks(file: Path) -> Iterator[int]:
    """A file is known by its path after an edit, and by its content after a move."""
    yield int.from_bytes(hashlib.sha256(bytes(file.resolve())).digest()[:8])
    with suppress(FileNotFoundError), file.open("rb") as content:  # It may go once it is loaded.
        yield int.from_bytes(hashlib.file_digest(content, "sha256").digest()[:8])


def _had_last_turn(run: Ledger | None, shared: Ledger) -> bool:
    """Whether the shared ledger ends with all of this run's charges, so that no unit has moved."""
    if run is None or not run.charges:
        return False
    last = shared.history(start=max(shared.charges - run.charges, 0))
    return list(_uses(shared, last)) == list(_uses(run, run.history()))


def _level(ledger: Ledger) -> None:
    """Bring every client up to the largest spend, since a unit may now be at any of them."""
    if not isinstance(gate := ledger.gate, RenyiFilter):
        return
    left = ledger.filter_balances()
    # The ledger rounds a charge up, so one that empties an account has to stop just short of that.
    gaps = np.minimum(left - left.min(), left * (1 - 1e-8) - 2e-12)
    if len(behind := np.flatnonzero(gaps > 0)):
        mechanism = Gaussian(noise_multiplier=1.0, copies=ledger.terms.scope.sites_per_person)
        noise = np.sqrt(gate.measure(mechanism.cost) / gaps[behind])
        ledger.pay(behind, mechanism, "carried over", noise_multipliers=noise)


def _check_affordable(total: Ledger, plan: Plan, levelled: bool) -> None:
    """Refuse a new run that would pay for its first releases and then have no round."""
    assert not isinstance(plan.update, Unprotected)
    budget, report = total.terms.budget, plan.initial.size_report
    gate = total.gate or RenyiFilter.fit(budget)
    assert not isinstance(gate, PlanGate)
    first = [
        *([report] if report else []),
        *(each.mechanism for each in plan.releases),
        plan.update,
    ]
    left = total.filter_balances()
    # The real plan follows the released sizes, so a round can cost a little more than this one.
    if 1.1 * sum(gate.measure(each.cost) for each in first) > (
        left.min() if levelled else left.max()
    ):
        raise ConfigError(
            f"budget.ledger: the total of epsilon {budget.epsilon:g} is used up, or too small for "
            "this run: no client can pay for a first round. Lower budget.epsilon"
        )


def _follow_rows(
    old: Ledger,
    config: Config,
    data: FederatedData,
    records: str,
    dry_run: bool = False,
    resuming: bool = False,
) -> str:
    """Carry the spend over to any new clients, and return the `records` to open the file with.

    For data that the file cannot pay for, that is `records` itself, which the ledger refuses. A
    dry run returns "" where it would carry the spend over. A run that is `resuming` cannot take on
    the clients that were added since. They take the largest spend again when they come back.
    """
    placed, names, stored, path = _placed(config, data), data.public.names, _stored(old), old.path
    assert placed is not None and path is not None
    had = _names(old)
    lost = not set(had) <= set(names)
    if stored is None:
        if data.public.simulated:
            same_data = old.terms.records.startswith(_HASHED)
        else:
            same_data = old.terms.records == _version1_settings(config)
        moved = data.public.simulated or "client_column" in placed.settings
        if not same_data or (lost and not moved):
            return records
        if "seed" in placed.settings:
            log.warning(
                "%s was used by an earlier release, which took other rows as public. Its total "
                "does not cover those rows",
                path,
            )
    else:
        if stored.settings != placed.settings:
            raise LedgerError(
                f"{path} was made with other records: its runs split the data by "
                f"{stored.settings}, not {placed.settings}. A run on tensors has no public rows"
            )
        if lost and POOLED not in names and not resuming:
            return records
        if not np.isin(placed.public, np.array(stored.public, np.uint64)).all():
            raise LedgerError(
                f"this data takes rows as public that the earlier runs on {path} did not, and "
                "they may have been protected then. Let the run read the data itself, in place "
                "of `load`: it keeps those rows private"
            )
        if had == names:
            return old.terms.records
    if dry_run:
        return ""
    if not (marks := Path(f"{path}.protected")).exists():  # The run may stop before it writes them.
        write_whole(marks, save({}), 0o600)
    _carry_over(old, names, stored or _Stored.model_validate_json(records))
    return _follow_rows(Ledger.open(path), config, data, records)


def _carry_over(old: Ledger, names: Sequence[str], stored: _Stored) -> None:
    """Give each of these clients the largest spend.

    The file is replaced in one step, so that a crash leaves the old spend or the new.
    """
    path = old.path
    assert path is not None
    with FileLock(f"{path}.lock", mode=0o600):
        content = path.read_bytes()
        found = Terms.model_validate_json(content.partition(b"\n")[0])
        if found.records != old.terms.records:
            return  # Another process has just done it.
        copies = (path.with_name(f"{path.name}.{number}") for number in count(1))
        copy = next(c for c in copies if not c.exists() or content.startswith(c.read_bytes()))
        write_whole(copy, content, 0o600)
        sync_folder(path.parent)
        old = Ledger.open(copy)

        everyone = {"clients": np.arange(len(names)), "released": None}
        largest = old.history(int(old.filter_balances().argmin()))
        charges = [charge.model_copy(update=everyone) for charge in largest]
        stored = stored.model_copy(update={"earlier": copy.name, "carried_charges": len(charges)})
        records = stored.model_dump_json()
        terms = Terms(
            clients=tuple(names), budget=old.terms.budget, records=records, scope=old.terms.scope
        )
        lines = [terms, *([FrozenGates(gates=(old.gate,))] if old.gate else []), *charges]
        text = "".join(f"{line.model_dump_json(exclude_none=True)}\n" for line in lines)
        write_whole(path, text.encode(), 0o600)
        sync_folder(path.parent)
    log.warning(
        "%s now follows this data, and each client has taken the largest spend. The old file is %s",
        *(path, copy.name),
    )


def _check_holds(shared: Ledger | None, runs: Iterable[Ledger], path: Path, whose: str) -> None:
    """Refuse a shared ledger that has lost any of these runs' charges."""
    missing = Counter(use for run in runs for use in _uses(run, run.history()))
    while shared is not None:
        stored = _stored(shared)
        carried = stored.carried_charges if stored else 0
        if shared.charges < carried:
            break
        missing -= Counter(filter(missing.get, _uses(shared, shared.history(start=carried))))
        earlier = path.with_name(stored.earlier) if missing and stored and stored.earlier else None
        shared = Ledger.open(earlier) if earlier and earlier.exists() else None
    if missing:
        raise RunError(
            f"{path} lacks charges that {whose} would refund them. It was moved, replaced or cut "
            "short. Restore the shared ledger"
        )


def _uses(ledger: Ledger, charges: list[Charge]) -> Iterator[tuple[int, str, str, str]]:
    names = _names(ledger)
    for charge in charges:
        release = charge.round, charge.channel, charge.mechanism.model_dump_json()
        yield from ((*release, names[client]) for client in charge.clients.tolist())


def _is_started(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _names(ledger: Ledger) -> tuple[str, ...]:
    return tuple(map(ledger.name, range(len(ledger))))


def _stored(ledger: Ledger) -> _Stored | None:
    try:
        return _Stored.model_validate_json(ledger.terms.records)
    except ValidationError:
        return None


def _version1_settings(config: Config) -> str:
    """How a version 1 ledger describes data that brings its own clients."""
    return json.dumps(_splitting(config), sort_keys=True)


def _splitting(config: Config) -> dict[str, Any]:
    keys = {"client_column", "public_fraction", "validation_fraction"}
    placing = config.data.model_dump(include=keys, exclude_none=True)
    if config.data.public_fraction or config.data.validation_fraction:
        placing["seed"] = config.data.seed or 0
    return placing
