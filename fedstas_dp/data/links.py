"""Files that are reached by two paths."""

from collections.abc import Iterable
from pathlib import Path

from fedstas_dp.errors import DataError


def check_read_once(files: Iterable[Path]) -> None:
    """Refuse a link to another of these files, since each of its rows would count as two units.

    Links that only share a target elsewhere are how a content store keeps equal files.
    """
    first: dict[Path, Path] = {}
    for file in files:
        other = first.setdefault(file.resolve(), file)
        if other is not file and not (other.is_symlink() and file.is_symlink()):
            raise DataError(
                f"{other} and {file} are the same file, and its rows may be read only once. "
                "Remove the link, or keep the two apart"
            )
