"""Handing over a version 1 run whose split of the data depended on private rows.

Version 1 chose public rows by position, dealt rows to simulated clients by their counts, and took
the client list from private rows. Such a run has no guarantee for a row of the user's file, so it
may not train further. Its old split is made once more here, only to recover the encoding that its
model was trained with. The run's stored hash of the data confirms that it is the same.
"""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedstas_dp.config.data import DataConfig
from fedstas_dp.config.schema import Config
from fedstas_dp.data.load import deal, read
from fedstas_dp.data.records import FederatedData
from fedstas_dp.engine.folder import stored_header
from fedstas_dp.engine.results import Result
from fedstas_dp.engine.training import Training
from fedstas_dp.errors import RunError
from fedstas_dp.server.loop import Server

_PUBLIC_STREAM = 103
log = logging.getLogger(__name__)


def leaking_split(folder: Path, config: Config) -> tuple[FederatedData, str] | None:
    """The data as the run in `folder` split it and why it has no guarantee, or None if it has."""
    header, settings = stored_header(folder), config.data
    if header is None or header.version > 1 or not (faults := _faults(header.config.data)):
        return None
    if settings.client_column is not None and settings.path and settings.path.exists():
        settings = settings.model_copy(update={"client_names": _every_client(settings)})
    dataset = read(settings, "client", _by_position)  # This unit has no pooled client.
    if dataset.identities is None:
        return None  # A public benchmark.
    data = deal(replace(dataset, identities=None), settings, config.seed)
    reason = f"an earlier release started it, and {' and '.join(faults)}"
    report = folder / "report.json"
    if report.exists() and json.loads(report.read_bytes()).get("version") == 1:
        raise RunError(
            f"the run in {folder} is finished. Do not rely on its guarantee: {reason}. Start a "
            "new run to get one"
        )
    exposed = tuple(note for note in data.public.unprotected if "is declared" not in note)
    exposed += ("The list of clients is public.",)
    public = replace(data.public, benchmark=False, nominal_records=None, unprotected=exposed)
    return FederatedData(data.records, public), reason


@dataclass(frozen=True)
class Handover(Training):
    """Writes the model and report so far, and releases nothing."""

    def run(self) -> Result:
        if not self.progress.rounds:
            raise RunError(
                f"this run has no model yet, and cannot go on: {self.job.void_because}. "
                "Start a new run"
            )
        return super().run()

    def _rounds(self, server: Server) -> None:
        reason = f"{self.job.void_because}. Start a new run to get a guarantee"
        log.warning("This run cannot go on, and its model so far has no guarantee: %s", reason)
        server.stop(reason)


def _faults(config: DataConfig) -> list[str]:
    if config.path is None:
        return []
    faults = []
    if config.public_fraction or config.validation_fraction:
        faults.append("its public rows were chosen by their position among the private ones")
    if config.client_column is not None:
        faults.append("its list of clients came from private rows")
    elif config.simulated_clients > 1 and not _has_client_files(config):
        faults.append("one private row could move others between its simulated clients")
    return faults


def _has_client_files(config: DataConfig) -> bool:
    return config.name == "table" and config.nominal_shape()[0] is None


def _by_position(
    rows: np.ndarray, config: DataConfig, key: str, _: object
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([config.seed or 0, _PUBLIC_STREAM])
    public = rng.random(len(rows)) < (getattr(config, key) or 0)
    return np.flatnonzero(public), np.flatnonzero(~public)


def _every_client(config: DataConfig) -> tuple[str, ...]:
    from fedstas_dp.data import cells
    from fedstas_dp.data.table import read_rows

    assert config.path is not None and config.client_column is not None
    apart = [path for path in (config.public_path, config.test_path) if path]
    table = read_rows(config, config.path, *apart)
    return tuple(set(cells.distinct(table, config.client_column)[0]))
