"""A sweep's folder. `sweep.json` lists the cells, and each run's own folder holds its progress."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError

from fedstas_dp.config.base import Settings
from fedstas_dp.config.files import flattened, load_config
from fedstas_dp.config.presets import PRESETS
from fedstas_dp.config.schema import Config
from fedstas_dp.engine.migration import upgraded_header
from fedstas_dp.errors import RunError
from fedstas_dp.files import write_whole
from fedstas_dp.sweep.grid import Base, Cell, Job, describe, dotted, identity, text

_INDEX, _LOCK = "sweep.json", ".sweep.lock"


class Entry(Settings):
    """A cell, with its settings as they were when it joined the sweep."""

    folder: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    labels: dict[str, Any]
    changes: dict[str, Any]
    settings: dict[str, Any]
    seeds: list[int]
    files: str = ""
    """A hash of its data's files, where they could be read. It is private."""

    def run_folder(self, out: Path, seed: int) -> Path:
        return out / "runs" / self.folder / f"seed-{seed}"

    def version1_config(self) -> Config:
        """The stored settings, with each newer key set so that they keep their meaning."""
        nested: dict[str, Any] = {}
        for key, value in self.settings.items():
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        upgraded = upgraded_header({"version": 1, "config": nested})["config"]
        return load_config(upgraded, self.settings)


class Index(Settings):
    format: Literal["fedstas-dp-sweep"] = "fedstas-dp-sweep"
    version: Literal[1, 2] = 2
    cells: list[Entry] = Field(default_factory=list)
    supplied: dict[str, str] = Field(default_factory=dict)
    """What identifies the caller's own objects. It can hold a hash of private data."""

    @classmethod
    def read(cls, out: Path) -> "Index":
        try:
            return cls.model_validate_json((out / _INDEX).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(f"{out} holds no sweep") from None
        except ValidationError:
            raise RunError(f"{out / _INDEX} is damaged, or from a later version") from None

    def save(self, out: Path) -> None:
        write_whole(out / _INDEX, self.model_dump_json().encode(), 0o600)

    def extended(
        self, out: Path, base: Base, cells: list[Cell], seeds: list[int], supplied: dict[str, str]
    ) -> tuple["Index", list[Job]]:
        """The index with these cells and seeds, and their jobs. No earlier cell may change."""
        if self.cells and set(self.cells[0].labels) != set(cells[0].labels):
            was, now = (", ".join(c[0].labels) or "only the seed" for c in (self.cells, cells))
            raise RunError(f"the sweep in {out} varies {was}, not {now}. Choose another folder")
        if self.cells and (changed := dict(supplied.items() ^ self.supplied.items())):
            raise RunError(
                f"the sweep in {out} began with other objects for {', '.join(sorted(changed))}. "
                "Choose another folder"
            )
        given = {identity(cell.labels): cell for cell in cells}
        entries = {identity(entry.labels): entry for entry in self.cells}
        digest = cache(partial(_digest, out))

        def files(config: Config) -> str:
            data = config.data
            return "".join(digest(p) for p in (data.path, data.public_path, data.test_path) if p)

        # Defaults have changed since version 1. Its cells keep the values that they stored.
        keep_stored = self.version == 1 and given.keys() <= entries.keys()
        for key, entry in entries.items():
            config = base.config(given.get(key, Cell(entry.labels, entry.changes)), seed=0)
            stored = flattened(entry.version1_config()) if self.version == 1 else entry.settings
            _check_same(entry, stored, config, keep_stored)
            if entry.files and files(config) not in ("", entry.files):
                raise RunError(
                    f"the data of [{describe(entry.labels)}] has changed since it joined this "
                    "sweep, so its runs could not be compared. Choose another folder"
                )
        jobs = []
        for key, cell in given.items():
            entry = entries.get(key) or Entry(
                folder=_folder_name(len(entries), cell),
                labels=cell.labels,
                changes=cell.changes,
                settings=flattened(base.config(cell, seed=0)),
                seeds=[],
                files=files(base.config(cell)),
            )
            config = entry.version1_config() if keep_stored else base.config(cell)
            for seed in seeds:
                name, folder = describe({**cell.labels, "seed": seed}), entry.run_folder(out, seed)
                jobs.append(Job(name, config.model_copy(update={"seed": seed}), folder))
            entries[key] = entry.model_copy(update={"seeds": sorted({*entry.seeds, *seeds})})
        return self.model_copy(update={"cells": [*entries.values()], "supplied": supplied}), jobs


def is_finished(run_folder: Path) -> bool:
    try:
        return not json.loads((run_folder / "report.json").read_bytes()).get("interrupted")
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (ValueError, AttributeError):
        raise RunError(f"the report in {run_folder} is damaged") from None


@contextmanager
def holding(out: Path) -> Iterator[Index]:
    """Lock the folder, and give its index. A folder made here is removed if no sweep is saved."""
    index, is_new = out / _INDEX, not out.exists()
    foreign = not is_new and (not out.is_dir() or any(out.glob("[!.]*")))
    if foreign and not index.is_file():
        raise RunError(f"{out} is neither empty nor a sweep, and a sweep overwrites nothing")
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RunError(f"another sweep is running in {out}") from None
    try:
        # Until a run has begun, there is nothing for other settings to disagree with.
        yield Index.read(out) if index.is_file() and (out / "runs").is_dir() else Index()
    finally:
        lock.release()
        if not index.exists():
            (out / _LOCK).unlink(missing_ok=True)
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _check_same(entry: Entry, stored: dict[str, Any], config: Config, only_stated: bool) -> None:
    now, preset = flattened(config), dotted(PRESETS[config.preset])
    for key, value in stored.items():
        section, _, name = key.rpartition(".")
        given = name in (getattr(config, section) if section else config).model_fields_set
        stated = given and (key, now[key]) not in preset.items()
        if now.get(key, value) != value and (stated or not only_stated):
            raise RunError(
                f"{key}: [{describe(entry.labels)}] joined this sweep with {json.dumps(value)}, "
                f"and would now have {json.dumps(now[key])}. Choose another folder"
            )


def _digest(out: Path, path: Path) -> str:
    """A hash of a file, or of those in a folder, or "" if this machine has none."""
    found = [path] if path.is_file() else sorted(path.rglob("[!.]*"))
    state = hashlib.sha256()
    for file in (each for each in found if each.is_file() and out not in each.absolute().parents):
        with file.open("rb") as content:
            state.update(hashlib.file_digest(content, "sha256").digest())
    return state.hexdigest() if found else ""


def _folder_name(number: int, cell: Cell) -> str:
    words = re.findall(r"[A-Za-z0-9.]+", " ".join(map(text, cell.labels.values())))
    return "-".join([f"{number:03d}", *words])[:60].rstrip(".-")
