"""What a worker does with one job: check its view of the file system, then dry-run or run it."""

import copy
import os
import pickle
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import fedstas_dp
from fedstas_dp.config.schema import Config
from fedstas_dp.errors import RunError
from fedstas_dp.sweep.grid import Job
from fedstas_dp.sweep.index import is_finished
from fedstas_dp.terminal import escaped_warnings

Locks = Sequence[os.PathLike[str]]
Supplied = dict[str, Any] | bytes
"""The caller's own keywords for `run`, pickled by the sweep if they go to another process."""

_ONE_RUN = threading.Lock()  # Runs seed torch's global generator, so threads must take turns.
_loaded: dict[str, Any] = {}  # The last data. The features of a run are kept for as long.


@contextmanager
def probe_lock(folder: Path) -> Iterator[Path]:
    """Hold a new lock in `folder`, for workers to test with `check_locks`."""
    path = folder / f".sweep-{secrets.token_hex(8)}.lock"
    lock = FileLock(path, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise RunError(f"cannot hold a file lock in {folder}: {error.strerror}") from None
    try:
        yield path
    finally:
        lock.release()
        path.unlink(missing_ok=True)


def check_locks(locks: Locks) -> None:
    """Refuse to work unless this process sees each folder and is excluded by the sweep's lock.

    Without working locks, two workers could write over each other's charges in a ledger.
    """
    for path in map(Path, locks):
        if not path.exists():
            raise RunError(f"a worker does not share the folder {path.parent} with this machine")
        try:
            with FileLock(path, timeout=0, fallback_to_soft=False):
                problem = "its locks there do not exclude other machines"
        except Timeout:
            continue
        except OSError as error:
            problem = str(error.strerror)
        raise RunError(f"a worker cannot keep a ledger safely in {path.parent}: {problem}")


def dry_run(job: Job, locks: Locks, supplied: Supplied) -> tuple[str, Any] | None:
    """Make every check of a run and spend nothing. Returns what its shared ledger must match."""
    from fedstas_dp.engine.simulate import check

    with _keywords(job, locks, supplied) as keywords:
        return check(job.config, resume=(job.folder / "private").is_dir(), **keywords)


def carry_out(deadline: float, job: Job, locks: Locks, supplied: Supplied) -> bool:
    """Start or resume the run unless the deadline has passed. Returns whether it is finished."""
    if time.time() < deadline and not is_finished(job.folder):
        with _keywords(job, locks, supplied) as keywords:
            resume = (job.folder / "private").is_dir()
            fedstas_dp.run(job.config, out=job.folder, resume=resume, **keywords)
    return is_finished(job.folder)


def data_key(config: Config) -> str:
    """Equal for runs that load the same data."""
    seed = config.seed if config.data.seed is None else config.data.seed
    return f"{config.data.model_dump_json()} {seed} {config.unit} {config.sites_per_person}"


def forget_data() -> None:
    _loaded.clear()


@contextmanager
def _keywords(job: Job, locks: Locks, supplied: Supplied) -> Iterator[dict[str, Any]]:
    from fedstas_dp.engine.shared_ledger import load_for

    with _ONE_RUN, escaped_warnings():
        check_locks(locks)
        keywords = pickle.loads(supplied) if isinstance(supplied, bytes) else dict(supplied)
        for name in keywords.keys() & {"rule", "optimizer", "releases"}:
            keywords[name] = copy.deepcopy(keywords[name])  # No state may pass between runs.
        if not keywords.keys() & {"clients", "test"}:
            config, key = job.config, f"{locks} {data_key(job.config)}"  # Locks name the sweep.
            table = keywords.pop("table", None)
            if key not in _loaded:
                forget_data()
                _loaded[key] = load_for(config, table, resume=(job.folder / "private").is_dir())
            keywords["clients"] = _loaded[key]
        yield keywords
