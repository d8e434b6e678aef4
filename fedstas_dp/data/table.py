"""A table's rows split into public and private, encoded, and assigned to their clients."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from fedstas_dp.config.data import DataConfig, Unit
from fedstas_dp.config.table_paths import is_client_folder
from fedstas_dp.data import client_list, table_identity
from fedstas_dp.data.dataset import Dataset
from fedstas_dp.data.frames import as_arrow
from fedstas_dp.data.identity import Split, by_ids, hashes, id_hashes, id_marks, mix, split_note
from fedstas_dp.data.overlap import (
    CELLS,
    COLUMNS,
    CONTENT,
    INPUTS,
    Marks,
    check_files_differ,
    check_not_copied,
    check_read_once,
    mark_row_ids,
)
from fedstas_dp.data.raw_table import RawTable, read_raw_table, table_files
from fedstas_dp.data.schema import fit_encoding
from fedstas_dp.data.spelling import canonical
from fedstas_dp.data.table_file import (
    HIDDEN_INDEX,
    NAMING_ROLES,
    ROW_NUMBERS,
    column_key,
    column_roles,
    stem,
)
from fedstas_dp.data.table_identity import ids_in, named_in, row_contents
from fedstas_dp.errors import DataError

_FEATURE_ROLES = (None, "columns", "categorical_columns", "numeric_columns")


def read_table(
    config: DataConfig, path: Path, unit: Unit, split: Split, frame: Any = None
) -> Dataset:
    """The table at `path`, or else `frame`, which messages then call `path`."""
    given = {key: file for key in ("public_path", "test_path") if (file := getattr(config, key))}
    for key, file in given.items():
        if frame is None and (file.samefile(path) or file.samefile(path.parent)):
            raise DataError(f"data.{key} holds the private rows of data.path, and is public")
    whole = read_rows(config, path, *given.values(), frame=frame)
    if not len(whole) and config.public_fraction:
        raise DataError(f"data.path: {path} has no rows")
    if whole.names:
        for role, name in column_roles(config):
            unnamed = re.fullmatch(rf"\d+|{ROW_NUMBERS}|{HIDDEN_INDEX}", name)
            if role != "drop_columns" or not unnamed:
                whole.require(name, f"data.{role}")
    columns = feature_columns(config, whole)
    tables = {key: read_rows(config, file) for key, file in given.items()}
    for key, table in tables.items():
        if not len(table):
            raise DataError(f"data.{key}: {given[key]} has no rows")
    public, test = tables.get("public_path"), tables.get("test_path")
    columns = feature_columns(config, public) if public and not whole.names else columns
    private_files = [origin.path for origin in whole.origins] if frame is None else []
    for beside in [table.origins for table in tables.values()] or [()]:
        check_read_once([*private_files, *(origin.path for origin in beside)])
    used = set(map(column_key, (*columns, config.label_column or "")))
    used |= {column_key(config.text_column)} if config.text_column else set()
    naming = {column_key(name) for role, name in column_roles(config) if role in NAMING_ROLES}
    label = {column_key(config.label_column or "")}
    inputs = row_contents(whole, used - label)
    learnt = inputs + row_contents(whole, label)
    kept = learnt + row_contents(whole, naming - used)
    contents = kept + row_contents(whole, whole.names.keys() - used - naming)
    # Rows that name their unit are clipped together, so a panel may repeat them in every wave.
    grouped = unit == "person" or (unit == "client" and config.client_column)
    compared = [(contents, set(whole.names))]
    compared += [(kept, used | naming)] if config.drop_columns and not grouped else []
    by_folder = set() if grouped else _folder_columns(config, whole)
    for rows, seen in compared:
        check_files_differ(rows, whole.files(), private_files, stem)
        if hiding := by_folder & seen:
            rows = rows - row_contents(whole, hiding)
            check_files_differ(rows, whole.files(), private_files, stem)

    by_file = is_client_folder(path) and not (config.client_column or config.partition_keys())
    files = [stem(origin.path) for origin in whole.origins] if by_file else []
    own_clients = config.client_column is not None or bool(files)
    if config.client_names and not own_clients:
        raise DataError("data.client_names needs data.client_column, or one file for each client")
    person_ids, row_ids = ids_in(whole, config.person_column), ids_in(whole, config.id_column)
    if person_ids or row_ids:
        identities = by_ids(person_ids, row_ids, unit)
        for key, table in tables.items() if config.person_column else ():
            _check_apart(
                whole,
                table,
                key,
                config.person_column or "",
                "person" if unit == "person" else None,
            )
    else:
        apart = own_clients or unit != "client"
        identities = table_identity.by_content(whole, contents, files, number_copies=apart)
        dealt = not own_clients and config.simulated_clients > 1
        # With no public file, a fraction or else the holdout of the evaluation splits the rows.
        if dealt or not tables or config.public_fraction or config.validation_fraction:
            checked = columns if public or config.public_fraction else ()  # By `fit_encoding`.
            table_identity.warn_of_counters(whole, [config.label_column or "", *checked])
    keys = identities
    if config.person_column and (config.public_fraction or config.validation_fraction):
        if row_ids:
            keys = mix(keys, row_ids.hashes())
        else:
            keys = mix(keys, table_identity.by_content(whole, contents, files))
    chosen, rest = split(identities, config, "public_fraction", keys)
    private, identities = whole.select(rest), identities[rest]

    notes = ["The table's column names are taken as public."]
    if frame is not None:
        notes.append(
            "The guarantee is for the data frame as given. It does not cover preparation that "
            "looked at other rows, such as column types that a file's reader guessed."
        )
    use = "give whatever the configuration leaves open of the scaling, categories and label set"
    use += "" if test else ", serve as evaluation data"
    if config.public_fraction:
        public = whole.select(chosen)
        notes.append(split_note(config, "public_fraction", use))
    elif public:
        notes.append(f"data.public_path: its rows have no protection. They {use}.")
    if test:
        notes.append("data.test_path: its rows have no protection. They are the evaluation data.")

    clients = None
    if config.client_column is not None:
        validation = private.select(split(identities, config, "validation_fraction", keys[rest])[0])
        sources = [table for table in (public, test, validation) if table]
        clients = client_list.by_column(config, private, sources, unit)
    elif files:
        clients = client_list.by_file(config, private, files, unit)
    notes += [clients.note] if clients else []
    if clients and (of_units := {"person": person_ids, "record": row_ids}.get(unit)):
        own = of_units.hashes()[rest] if row_ids and person_ids else identities
        client_list.check_not_ids(clients, own, config.exact_ids, unit)

    protected: Marks = {CONTENT: learnt[rest], CELLS: contents[rest], INPUTS: inputs[rest]}
    if unit == "person" and person_ids:
        protected["person"] = person_ids.named(rest)
    elif unit == "client" and clients:
        holding = np.unique(clients.owners[clients.owners >= 0])
        protected["client"] = id_marks(clients.names[k] for k in holding)
        if column := config.client_column:
            listed = private.select(np.flatnonzero(clients.owners >= 0))
            for key, table in tables.items():
                _check_apart(listed, table, key, column, "client")
    if row_ids:
        mark_row_ids(protected, row_ids, rest[clients.owners >= 0] if clients else rest)
    protected[COLUMNS] = _columns_behind(protected, config, whole, used)
    published = {
        f"data.{key}": _published(config, key, table, private, protected, used)
        for key, table in tables.items()
    }

    if frame is None and path.is_dir():  # Any one file's spelling would show that it is there.
        spelled = {key: name for table in tables.values() for key, name in table.names.items()}
        columns = [spelled.get(key, key.replace(" ", "_")) for key in map(column_key, columns)]
    encoding = fit_encoding(config, columns, public)
    encoding.check_size(len(whole))
    held = test or public
    held = replace(held, role="evaluation") if held else None
    return Dataset(
        inputs=lambda rows: encoding.inputs(private.select(rows)),
        targets=encoding.targets(private),
        identities=identities,
        test=(encoding.inputs(held), encoding.targets(held)) if held else None,
        outputs=len(encoding.labels) or 1,
        encoding=encoding.model_dump(mode="json"),
        unprotected=tuple(notes),
        row_keys=keys[rest],
        public_keys=keys[chosen],
        persons=np.unique(identities, return_inverse=True)[1] if unit == "person" else None,
        names=clients.names if clients else (),
        owners=clients.owners if clients else None,
        homes=clients.homes if clients else None,
        client_list=clients.source if clients else "simulated",
        private_files=private_files,
        protected=protected,
        published=published,
        public_files=[origin.path for table in tables.values() for origin in table.origins],
    )


def feature_columns(config: DataConfig, table: RawTable) -> list[str]:
    """The table's columns that the configuration gives no other role."""
    roles: dict[str, str] = {}
    for role, name in column_roles(config):
        first = roles.setdefault(column_key(name), role)
        if first != role and (first not in NAMING_ROLES or role in _FEATURE_ROLES):
            raise DataError(f"column {name!r} is in both data.{first} and data.{role}")
    return [name for key, name in table.names.items() if roles.get(key) in _FEATURE_ROLES]


def read_rows(config: DataConfig, path: Path, *apart: Path, frame: Any = None) -> RawTable:
    """The table at `path`. In a folder, the files in `apart` are left out."""
    needed = {column_key(name) for role, name in column_roles(config) if role != "drop_columns"}
    unused = [name for name in config.drop_columns if column_key(name) not in needed]
    files, frame = table_files(path, apart), None if frame is None else as_arrow(frame, config)
    return read_raw_table(files, config, [config.label_column or ""], unused=unused, frame=frame)


def _folder_columns(config: DataConfig, table: RawTable) -> set[str]:
    """The columns of `key=value` folders, which can make copies differ. A label or id cannot."""
    folders = {part for origin in table.origins for part in origin.path.parent.parts if "=" in part}
    keys = {column_key(unquote(folder.partition("=")[0])) for folder in folders}
    own = config.label_column, config.person_column, config.id_column
    return (keys & table.names.keys()) - {column_key(name) for name in own if name}


def _published(
    config: DataConfig,
    key: str,
    public: RawTable,
    private: RawTable,
    protected: Marks,
    used: set[str],
) -> Marks:
    """The marks of a public table, of the kinds in `protected`. `used` are the columns' keys."""
    label = {column_key(config.label_column or "")}
    marks = {INPUTS: row_contents(public, used - label)}
    marks[CONTENT] = marks[INPUTS] + row_contents(public, label)
    marks[CELLS] = marks[CONTENT] + row_contents(public, public.names.keys() - used)
    columns = {
        "person": config.person_column,
        "client": config.client_column,
        "row id": config.id_column,
    }
    for kind in protected.keys() & columns:
        if column := columns[kind]:
            marks[kind] = named_in(public, column)
            continue
        marks[kind] = id_hashes(canonical(stem(origin.path)) for origin in public.origins)
        for k in np.flatnonzero(np.isin(marks[kind], protected[kind])):
            raise DataError(
                f"data.{key}: {public.origins[k].path} is public, but is named for a client of "
                "data.path, which then cannot be protected. Keep each client in one of the two"
            )
    common = public.names.keys() & private.names.keys()
    by_folder = common & (_folder_columns(config, private) | _folder_columns(config, public))
    compared = [common] if public.names.keys() != private.names.keys() else []
    for keys in [*compared, common - by_folder] if by_folder else compared:
        ours, theirs = (row_contents(table, keys) for table in (private, public))
        check_not_copied(ours, theirs, f"data.{key}", warn=False)
    return marks | {COLUMNS: _columns_behind(marks, config, public, used)}


def _columns_behind(
    marks: Marks, config: DataConfig, table: RawTable, used: set[str]
) -> np.ndarray:
    """The value of COLUMNS. A ledger's runs all have the same columns for persons and clients."""
    keys: dict[str, Any] = {CONTENT: used, CELLS: table.names, "person": (), "client": ()}
    if len(marks.get("row id", ())):
        keys["row id"] = [column_key(config.id_column or "")]
    return hashes(ascii((kind, sorted(keys[kind]))).encode() for kind in keys if kind in marks)


def _check_apart(
    private: RawTable, public: RawTable, key: str, column: str, unit: str | None
) -> None:
    """Look for ids in both a public file and the private rows. Refuse those that name a `unit`."""
    if unit and column_key(column) not in public.names:
        raise DataError(
            f"data.{key} has no column {column!r}, so a protected {unit}'s rows could be public "
            f"there unnoticed. Add the column, and leave it empty only for {unit}s who cannot be "
            "in the private data"
        )
    ids = ids_in(private, column)
    assert ids is not None
    shared = np.isin(ids.hashes(), named_in(public, column))
    if unit:
        reason = f"is also in data.{key}, which is public, so this {unit} cannot be protected"
        private.refuse(shared, column, f"{reason}. Keep each {unit} in one of the two")
    private.warn(shared, column, f"are also in data.{key}, whose rows have no protection")
