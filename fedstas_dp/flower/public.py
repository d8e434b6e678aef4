"""The data that the server reads: declared columns and public rows."""

from dataclasses import replace

import torch

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.cells import canonical
from fedstas_dp.data.identity import plain_id
from fedstas_dp.data.load import load
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.raw_table import read_raw_table, table_files
from fedstas_dp.data.records import FederatedData, Records, offsets_of
from fedstas_dp.data.schema import fit_encoding
from fedstas_dp.data.table import feature_columns
from fedstas_dp.errors import ConfigError, DataError


def without_records(data: FederatedData, names: tuple[str, ...]) -> FederatedData:
    """The public facts under this client list, and the shape and type of a record."""
    inputs, targets = data.records.inputs[:0].clone(), data.records.targets[:0].clone()
    records = Records(inputs, targets, offsets_of([0] * len(names)))
    return FederatedData(records, replace(data.public, names=names))


def server_data(config: DataConfig, seed: int, names: tuple[str, ...]) -> FederatedData:
    """Of a table, only `public_path` and `test_path`. Of other sources, only the test part."""
    for key in ("public_fraction", "validation_fraction"):
        if getattr(config, key):
            raise ConfigError(
                f"data.{key} takes rows from the sites' data, which the server does not have. "
                "Give it a file of public rows, or declare the columns"
            )
    spelt: dict[str, str] = {}
    for name in names:  # A site finds its rows in a client column by its name, in any spelling.
        if (twin := spelt.setdefault(plain_id(canonical(name)), name)) != name:
            raise ConfigError(
                f"the sites {twin!r} and {name!r} could take the same rows; rename one"
            )
    data = without_records(_table(config) if config.name == "table" else load(config, seed), names)
    # The sites' own files are private, even where the server's test set is a benchmark's.
    public = replace(data.public, simulated=False, benchmark=False, client_list="declared")
    return replace(data, public=public)


def _table(config: DataConfig) -> FederatedData:
    tables, notes = {}, ["The table's column names are taken as public."]
    for key in ("public_path", "test_path"):
        if path := getattr(config, key):
            if not path.exists():
                raise DataError(f"data.{key}: {path} does not exist")
            tables[key] = read_raw_table(table_files(path), config, [config.label_column or ""])
            if not len(tables[key]):
                raise DataError(f"data.{key}: {path} has no rows")
            notes.append(f"data.{key}: its rows have no protection.")
    learned = tables.get("public_path")
    columns = feature_columns(config, learned) if learned else []
    encoding = fit_encoding(config, columns, learned)
    test = None
    if held := tables.get("test_path", learned):
        test = torch.from_numpy(encoding.inputs(held)), torch.from_numpy(encoding.targets(held))
    public = PublicData(
        names=(),
        input_shape=encoding.input_shape,
        outputs=len(encoding.labels) or 1,
        task=config.task,
        test=test,
        encoding=encoding.model_dump(mode="json"),
        unprotected=tuple(notes),
    )
    targets = torch.zeros(0, dtype=torch.float32 if encoding.target else torch.int64)
    return FederatedData(
        Records(torch.zeros(0, *public.input_shape), targets, offsets_of([0])), public
    )
