"""An append-only file of lines that survives a crash and that several processes can share."""

import json
import os
import sys
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from privacy.core.errors import LedgerError


class Journal:
    """JSON lines that are on disk when `append` returns, readable by their owner only.

    Hold `lock`, then `read`, then `append`. A last line that is not whole JSON is a write that
    never finished, so nothing was released on the strength of it, and the next `append` writes
    over it. One that lacks only its newline counts.
    """

    def __init__(self, path: Path, format: str) -> None:
        """`format` is the value of the first key of the first line. Another file is refused."""
        self.path, self._format = path.expanduser().resolve(), format
        if path.exists() and path.resolve() != self.path:  # As version 0.1.0 read a `~`.
            raise LedgerError(f"{path.resolve()} holds this ledger's spend. Move it to {self.path}")
        self._locks: dict[int, FileLock] = {}
        self._seen = 0, b""  # How far the file is known, and its last bytes up to there.
        self._stamp: tuple[int, ...] | None = None

    @property
    def lock(self) -> FileLock:
        """This process's lock on the file. A forked process cannot use its parent's."""
        if (process := os.getpid()) not in self._locks:
            self._locks = {process: FileLock(f"{self.path}.lock", mode=0o600)}
        return self._locks[process]

    def is_unchanged(self) -> bool:
        """Whether the file is as this object last left it. Needs no lock, so it is quick."""
        return self._stamp is not None and self._stamp == self._current_stamp()

    def read(self, *, everything: bool = False) -> list[bytes]:
        """The lines not yet read or written through this object, or all of them."""
        end, last = self._seen
        start = 0 if everything else end - len(last)
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                data = file.read() if start else self._read_from_start(file)
        except FileNotFoundError:
            data = b""
        known = end - start
        if data[known - len(last) : known] != last:
            raise LedgerError(f"{self.path} was removed, cut short or replaced while in use")
        whole = max(data.rfind(b"\n") + 1, known)
        if whole < len(data) and _is_json(data[whole:]):
            whole = len(data)
        self._seen = start + whole, data[max(whole - 256, 0) : whole]
        self._stamp = self._current_stamp()
        return [line for line in data[0 if everything else known : whole].splitlines() if line]

    def append(self, *lines: bytes) -> None:
        """Write these lines durably."""
        end, last = self._seen
        line = b"\n".join([*lines, b""])
        if last and not last.endswith(b"\n"):
            line = b"\n" + line
        with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            if file.seek(0, os.SEEK_END) > end:
                file.truncate(end)
            file.seek(end)
            file.write(line)
            file.flush()
            sync(file.fileno())
        if not end:
            sync_folder(self.path.parent)
        self._seen = end + len(line), (last + line)[-256:]
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, ...] | None:
        """What identifies the file's state, unless it is gone or holds more than has been seen."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return (status.st_ino, status.st_mtime_ns) if status.st_size == self._seen[0] else None

    def _read_from_start(self, file: BinaryIO) -> bytes:
        start = f'{{"format":"{self._format}"'.encode()
        if not start.startswith(head := file.read(len(start))):
            raise LedgerError(f"{self.path} is not a {self._format.rpartition('-')[2]}")
        return head + file.read()


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def sync(descriptor: int) -> None:
    """Put a file's content on the disk. On macOS, `fsync` leaves it in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make a new or renamed file's name durable. Windows has no such call and needs none."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
