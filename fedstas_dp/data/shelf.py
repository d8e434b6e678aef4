"""Holds a public test set's items as they were first read."""

import pickle
import threading
import weakref
from collections.abc import Iterable
from tempfile import SpooledTemporaryFile
from typing import Any

from fedstas_dp.errors import DataError

MOST_IN_MEMORY = 1 << 28  # bytes


class Shelf:
    """A list that is kept in memory, or in a temporary file with no name once it is large."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(MOST_IN_MEMORY)  # noqa: SIM115
        self._starts, self._lock = [0], threading.Lock()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            self._file.seek(self._starts[index])
            return pickle.loads(self._file.read(self._starts[index + 1] - self._starts[index]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (), None, map(self.__getitem__, range(len(self)))

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        try:
            self._file.seek(self._starts[-1])
            for item in items:
                self._starts.append(self._starts[-1] + self._file.write(pickle.dumps(item)))
            self._file.flush()
        except OSError as error:
            raise DataError(
                f"the test set cannot be kept in a temporary file: {error}. Set TMPDIR to a folder "
                "with room for it"
            ) from error
