"""Rows that are given twice: in two private files, or as both private and public."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from scipy.special import gammaln, rel_entr

from fedstas_dp.data import log
from fedstas_dp.data.identity import Ids, mix
from fedstas_dp.errors import DataError

Marks = dict[str, np.ndarray]
"""Hashes by what they stand for: "person", "client", "row id", "file", or one of ROWS."""
CONTENT, CELLS, INPUTS = ROWS = "content", "cells", "inputs"
"""A row's inputs and label, all the cells of a table's row, and its inputs alone.

Other columns can hide a copy, as the name of a split does, or show one, as a row number does.
The inputs alone are compared only between runs, whose labels may differ.
"""
COLUMNS = "columns"
"""Beside a table's marks, a hash of each kind and its columns. Only equal ones can be compared."""
_FEW = 20
_HASH = re.compile(r"[0-9a-f]{30}")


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
    surprise = _surprise(across, within, odds)
    few = np.maximum(10, np.minimum(lengths, lengths.sum() - lengths) / 100)
    surprise[across - odds * within < few] = 0
    if surprise[part := int(surprise.argmax())] < 10 + np.log(len(parts)):
        return None
    partners = owners[np.isin(values, values[owners == part]) & (owners != part)]
    return part, int(np.bincount(partners).argmax())


def _surprise(found: np.ndarray, others: np.ndarray, odds: np.ndarray | float) -> np.ndarray:
    """The exponent of the Chernoff bound on so many being `found`, at these odds to `others`."""
    usual = (found + others) / (1 + odds)
    return np.asarray(rel_entr(found, odds * usual) + rel_entr(others, usual))


def repeated_rows(rows: np.ndarray, files: np.ndarray) -> np.ndarray:
    """The places of one row's copies, if most rows were copied to the same number of files.

    However rows are drawn, those that come k times by chance are fewer than those that come k - 1
    or k + 1 times. This needs no file to be large.
    """
    _, values, counts = np.unique(rows, return_inverse=True, return_counts=True)
    spread = np.bincount(values[np.unique(mix(rows, files), return_index=True)[1]]) == counts
    times = np.append(np.bincount(counts, minlength=3), 0)
    found = np.bincount(counts[spread], minlength=len(times))[2:-1]
    others = times[1:-2] + times[3:]
    surprise = np.where(found > 2 * others, _surprise(found, others, 2), 0)
    if surprise.max() < 10:
        return np.zeros(0, np.int64)
    return np.flatnonzero(values == (spread & (counts == surprise.argmax() + 2)).argmax())


def evenly_copied(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The places of one row's copies, if most rows of a class, or of all, come equally often."""
    order = np.argsort(classes, kind="stable")
    for some in *np.split(order, np.flatnonzero(np.diff(classes[order])) + 1), order:
        if len(some) > _FEW and (copies := some[repeated_rows(rows[some], some)]).size:
            return np.asarray(copies)
    return order[:0]


def copied_by_value(
    rows: np.ndarray, again: np.ndarray, side: int, read: Callable[[np.ndarray], np.ndarray]
) -> int | None:
    """The place of a copy, if many of the rows in `again` are too varied to be equal by chance.

    Rows that are equal by chance have neighbours that are nearly equal. So each of a sample is
    scored by how rare its values are where it differs from the nearest other row, which counts
    columns that follow from each other far less than a product over all columns would.

    Args:
        rows: The hash of each private row.
        again: A hash for each time that a row is also at another holder.
        side: The number of rows, of which the copies must be a hundredth.
        read: The rows at some places, as a matrix.
    """
    distinct, first, counts = np.unique(rows, return_index=True, return_counts=True)
    found = distinct.searchsorted(again)
    found = found[counts[found] <= _FEW]  # A more common row may be the vector of a category.
    if len(found) < (least := max(10, side / 100)):
        return None
    rng = np.random.default_rng(0)
    tried = rng.permutation(found)[:64]
    sample = np.union1d(tried, rng.permutation(len(distinct))[:1024])
    values, unlikely = read(first[sample]), []
    for own in sample.searchsorted(tried):
        equal = values == values[own]
        apart = ~equal @ -np.log(equal.mean(0))
        unlikely.append(np.delete(apart, own).min(initial=np.inf) >= 40)
    if np.mean(unlikely) * len(found) < least or len(np.unique(tried[unlikely])) < 5:
        return None
    return int(first[tried[np.argmax(unlikely)]])


def is_distinctive(rows: np.ndarray) -> bool:
    """Whether other rows, however drawn, would hardly be the same ones equally often."""
    counts = np.unique(rows, return_counts=True)[1]
    orders = gammaln(len(rows) + 1) - gammaln(counts + 1).sum()
    return bool(orders + counts @ np.log(counts / len(rows)) < -10)


def check_files_differ(
    rows: np.ndarray, files: np.ndarray, paths: Sequence[Path], stem: Callable[[Path], str] = str
) -> None:
    """Refuse files that repeat or overlap each other. `files` gives each row's, in order."""
    if len(paths) < 2:
        return
    parts = np.split(rows, np.searchsorted(files, range(1, len(paths))))
    sums = np.array([mix(part, "file").sum() for part in parts])
    pair = None
    first: dict[tuple[int, Path | None], int] = {}
    for k, part in enumerate(parts):
        # Files of a few distinct rows can be equal by chance, so they also need the same name.
        name = None if len(np.unique(part)) >= _FEW else paths[k].parent / stem(paths[k])
        other = first.setdefault((int(sums[k]), name), k) if len(part) else k
        if other != k:
            pair = other, k
            break
    held = np.flatnonzero(list(map(len, parts)))
    for k in held[sums[held] == sums.sum() - sums[held]] if len(held) > 2 else ():
        if is_distinctive(parts[k]):  # One file holds all the others.
            pair = int(k), int(held[held != k][0])
    if found := pair or copied_parts(parts) or files[repeated_rows(rows, files)[:2]].tolist():
        earlier, later = (paths[k] for k in sorted(found))
        raise DataError(
            f"{later} repeats the rows of {earlier}, or many of them, so those would count twice, "
            "and have less protection. Keep each row in one file. If equal rows of a table are "
            "different records, name a column that tells them apart as data.id_column"
        )


def share_rows(private: np.ndarray, public: np.ndarray, where: str | None) -> bool:
    """Whether these have more rows in common than chance explains. Fewer are only counted."""
    counted = [np.unique(rows, return_counts=True) for rows in (private, public)]
    common = len(np.intersect1d(counted[0][0], counted[1][0], assume_unique=True))
    # One side may repeat its copies, as a join does, which `copied_parts` takes for common rows.
    for (_, counts), (other, _) in (counted, counted[::-1]):
        if common >= max(30, len(other) / 2) and (counts == 1).sum() >= 0.9 * counts.sum():
            return True
    if common and copied_parts([private, public]):
        return True
    if common and where:
        log.warning(
            "%s: %d of its %d rows equal a private row. That may be chance, but any that were "
            "copied from the private data have no protection",
            *(where, np.isin(public, private).sum(), len(public)),
        )
    return False


def check_not_copied(
    private: np.ndarray, public: np.ndarray, where: str, warn: bool = True, least: int = 0
) -> None:
    """Refuse public rows that are the private ones, or that overlap them.

    Equal sets of fewer than `least` distinct rows are put down to chance.
    """
    same = len(private) == len(public) and np.array_equal(np.sort(private), np.sort(public))
    if (same and len(np.unique(public)) >= least) or share_rows(
        private, public, where if warn else None
    ):
        raise also_private(private, public, where)


def also_private(private: np.ndarray, public: np.ndarray, where: str) -> DataError:
    return DataError(
        f"{where} is public, but {np.isin(public, private).sum():,} of its rows are also among "
        "the private rows, which could then not be protected. Keep each row in one of the two"
    )


def mark_row_ids(protected: Marks, ids: Ids, rows: np.ndarray) -> None:
    """Add these rows' ids, unless they only number the rows of each person or client."""
    own = ids.hashes()[rows][ids.present()[rows]]
    if protected.keys() <= set(ROWS) or len(np.unique(own)) == len(own):
        protected["row id"] = ids.named(rows)


def check_apart(protected: Marks, public: Marks, where: str) -> None:
    """Refuse public data that holds a protected unit, or copies of the private rows."""
    for kind in filter(protected.__contains__, public):
        if kind in (CONTENT, CELLS):
            least = _FEW if kind == CONTENT and CELLS in public else 0
            check_not_copied(protected[kind], public[kind], where, kind == CONTENT, least)
        elif kind not in (INPUTS, COLUMNS) and np.isin(public[kind], protected[kind]).any():
            numbers = (
                ". If the two only number their own rows, a row number is no lasting id: leave "
                "data.id_column unset and drop that column, or take it out of the public data"
            )
            raise DataError(
                f"{where} is public, but it holds a {kind} of the private data, "
                f"which then cannot be protected. Keep each {kind} in one of the two"
                + numbers
                * (kind == "row id")
            )


def check_read_once(files: Iterable[Path]) -> None:
    """Refuse a link to another of these files, since each of its rows would count as two units.

    A content store, such as Hugging Face's or DVC's, keeps equal files as symbolic links to one
    that is named by its hash. Those count as copies.
    """
    first: dict[object, Path] = {}
    for file in files:
        found = file.stat()  # Some file systems number no file.
        other = first.setdefault((found.st_dev, found.st_ino or file.resolve()), file)
        if other is file:
            continue
        if not (other.is_symlink() and file.is_symlink() and _HASH.search(file.resolve().name)):
            raise DataError(
                f"{other} and {file} are the same file, and its rows may be read only once. "
                "Remove the link, or keep the two apart"
            )
