"""The data that the server reads: declared columns and public rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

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
from fedstas_dp.flower.shares import deals, own_data_is_not_dealt, share_mark, share_of


@dataclass(frozen=True, eq=False)
class ServerData(FederatedData):
    """The public facts, the shape and type of a record, and the `share_mark` of each dealt site."""

    shares: Mapping[str, str | None] = field(default_factory=dict)


def without_records(data: FederatedData, names: tuple[str, ...]) -> ServerData:
    """What the server keeps of the data, for these sites."""
    inputs, targets = data.records.inputs[:0].clone(), data.records.targets[:0].clone()
    records = Records(inputs, targets, offsets_of([0] * len(names)))
    shares = {
        name: share_mark(share_of(data.records, k), data.public)
        for k, name in enumerate(data.public.names)
        if name in names
    }
    return ServerData(records, replace(data.public, names=names), shares=shares)


def server_data(config: DataConfig, seed: int, names: tuple[str, ...]) -> ServerData:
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
    data = _table(config) if config.name == "table" else load(config, seed)
    if not deals(config):  # The sites' own files are private, even beside a benchmark's test set.
        public = replace(data.public, simulated=False, benchmark=False, client_list="declared")
        return without_records(replace(data, public=public), names)
    if not data.public.benchmark:
        raise own_data_is_not_dealt(config)
    if strangers := [name for name in names if name not in data.public.names]:
        raise ConfigError(
            f"data.{config.partition_keys()[0]} deals the benchmark to "
            f"{', '.join(data.public.names):.200}, and the site {strangers[0]!r} is none of them. "
            "Leave it out if the sites have their own data"
        )
    return without_records(data, names)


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
