"""Rows that are given twice: in two private files, or as both private and public."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedstas_dp.errors import DataError

Marks = dict[str, np.ndarray]
"""Hashes by what they stand for: "person", "client", "row id", "file", or each row's CONTENT."""
CONTENT = "content"


class KnownRows:
    """Tells rows that were copied from these from rows that equal some of them by chance.

    A fresh row from the same source is new about as often as a known row has no copy among the
    others (the Good-Turing estimate). A table of a few categories has no such rows, so it proves
    nothing.
    """

    def __init__(self, contents: np.ndarray) -> None:
        self._distinct, counts = np.unique(contents, return_counts=True)
        self._size = len(contents) + 10  # A small table gets the benefit of the doubt.
        self._new = np.count_nonzero(counts == 1) / self._size

    def hold_most_of(self, contents: np.ndarray) -> bool:
        """Whether fewer than half as many of these rows are new as chance would have it."""
        rows = np.unique(contents)
        ends = np.searchsorted(self._distinct, rows, side="right")
        known = np.count_nonzero(ends > np.searchsorted(self._distinct, rows))
        expected = len(rows) * self._new
        spread = np.sqrt(expected * (1 - self._new) * (1 + len(rows) / self._size))
        return bool(known >= 10 and len(rows) - known < expected / 2 - 3 * spread)


def check_not_copied(private: np.ndarray, public: np.ndarray, where: str) -> None:
    """Refuse public rows that are the private ones, or were mostly taken from them."""
    same = len(private) == len(public) and np.array_equal(np.sort(private), np.sort(public))
    if same or KnownRows(private).hold_most_of(public):
        raise DataError(
            f"{where} is public, but most of its rows are also among the private rows, which "
            "could then not be protected. Keep each row in one of the two"
        )


def check_read_once(files: Iterable[Path]) -> None:
    """Refuse a link to another of these files, since each of its rows would count as two units.

    Symbolic links that only share a target elsewhere are how a content store keeps equal files.
    """
    first: dict[object, Path] = {}
    for file in files:
        found = file.stat()  # Some file systems number no file.
        other = first.setdefault((found.st_dev, found.st_ino or file.resolve()), file)
        if other is not file and not (other.is_symlink() and file.is_symlink()):
            raise DataError(
                f"{other} and {file} are the same file, and its rows may be read only once. "
                "Remove the link, or keep the two apart"
            )
