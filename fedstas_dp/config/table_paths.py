"""What the name of a table's file or folder says about it."""

import re
from pathlib import Path

TEXT = (".csv", ".tsv", ".tab", ".txt", ".data")
PARQUET = (".parquet", ".pq")
FEATHER = (".feather", ".arrow", ".ipc")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*TEXT, *PARQUET, *FEATHER, *WORKBOOKS)


def suffix(path: Path) -> str:
    """The ending that says a file's format: `.csv` for `a.CSV` and for `a.csv.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_client_folder(path: Path) -> bool:
    """Whether `path` holds one file for each client, and is not one table saved in parts."""
    if not path.is_dir() or suffix(path) in SUFFIXES:
        return False
    shown = [entry for entry in path.iterdir() if not entry.name.startswith((".", "_"))]
    partitioned = any("=" in entry.name and entry.is_dir() for entry in shown)
    tables = [entry for entry in shown if suffix(entry) in SUFFIXES]
    in_parts = tables and all(re.match(r"part[-.]\d", entry.name) for entry in tables)
    return not (partitioned or in_parts)
