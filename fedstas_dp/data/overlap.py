"""Rows that are given twice: in two private files, or as both private and public."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.special import rel_entr

from fedstas_dp.data import log
from fedstas_dp.errors import DataError

Marks = dict[str, np.ndarray]
"""Hashes by what they stand for: "person", "client", "row id", "file", or each row's CONTENT."""
CONTENT = "content"


def copied_parts(parts: Sequence[np.ndarray]) -> tuple[int, int] | None:
    """A part that shares far more rows with the rest than chance explains, and its main partner.

    Rows that are equal by chance fall into one part or into two in a ratio that the parts' sizes
    fix, whereas copying adds only the second kind. A row that comes more often than there are
    parts is merely common, so a table of a few categories proves nothing.
    """
    lengths = np.array(list(map(len, parts)))
    owners = np.repeat(np.arange(len(parts)), lengths)
    _, values, counts = np.unique(np.concatenate(parts), return_inverse=True, return_counts=True)
    rare = counts[values] <= len(parts)
    sizes = np.bincount(owners[rare], minlength=len(parts)).astype(float)
    repeated = rare & (counts[values] > 1)
    owners, values = owners[repeated], values[repeated]
    _, places, own = np.unique(values * len(parts) + owners, False, True, True)
    near = (own[places] - 1) / (counts[values] - 1)  # The share of a row's equals in its own part.
    within, across = near.sum() / 2, np.bincount(owners, 1 - near, len(parts))

    # The Chernoff bound on `across`, at twice its odds, since real splits are not quite random.
    odds = 4 * sizes * (sizes.sum() - sizes) / max((sizes * (sizes - 1)).sum(), 1)
    usual = (across + within) / (1 + odds)
    surprise = rel_entr(across, odds * usual) + rel_entr(within, usual)
    few = np.maximum(10, np.minimum(lengths, lengths.sum() - lengths) / 100)
    surprise[across - odds * within < few] = 0
    if surprise[part := int(surprise.argmax())] < 10 + np.log(len(parts)):
        return None
    partners = owners[np.isin(values, values[owners == part]) & (owners != part)]
    return part, int(np.bincount(partners).argmax())


def share_rows(private: np.ndarray, public: np.ndarray, where: str) -> bool:
    """Whether these have more rows in common than chance explains. Fewer are only counted."""
    counted = [np.unique(rows, return_counts=True) for rows in (private, public)]
    common = len(np.intersect1d(counted[0][0], counted[1][0], assume_unique=True))
    # One side may repeat its copies, as a join does, which `copied_parts` takes for common rows.
    for (_, counts), (other, _) in (counted, counted[::-1]):
        if common >= max(30, len(other) / 2) and (counts == 1).sum() >= 0.9 * counts.sum():
            return True
    if common and copied_parts([private, public]):
        return True
    if common:
        log.warning(
            "%s: %d of its %d rows equal a private row. That may be chance, but any that were "
            "copied from the private data have no protection",
            *(where, np.isin(public, private).sum(), len(public)),
        )
    return False


def check_not_copied(private: np.ndarray, public: np.ndarray, where: str) -> None:
    """Refuse public rows that are the private ones, or that overlap them."""
    same = len(private) == len(public) and np.array_equal(np.sort(private), np.sort(public))
    if same or share_rows(private, public, where):
        raise DataError(
            f"{where} is public, but {np.isin(public, private).sum():,} of its rows are also among "
            "the private rows, which could then not be protected. Keep each row in one of the two"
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
