"""From a `[data]` section to a federation's records."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.config.data import DataConfig, Unit
from fedstas_dp.data import arrays, benchmark_partition, benchmarks
from fedstas_dp.data.dataset import Dataset
from fedstas_dp.data.identity import Split, numbered, split, split_among, split_note
from fedstas_dp.data.overlap import check_apart
from fedstas_dp.data.partition import one_label_each, partition
from fedstas_dp.data.placement import Placement, placing_settings
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.records import FederatedData, Records, arrange, numbered_clients
from fedstas_dp.errors import DataError


def load(
    config: DataConfig,
    seed: int,
    *,
    unit: Unit = "record",
    sites_per_person: int | None = None,
    table: Any = None,
    public_rows: np.ndarray | None = None,
    unpooled: bool = False,
) -> FederatedData:
    """Read and encode the data, and give each row to its client.

    Args:
        config: The `data` section of a configuration.
        seed: The run's seed, which drives a simulated partition unless `data.seed` is set.
        unit: What the guarantee protects. "person" needs `data.person_column`.
        sites_per_person: The most clients at which one person's rows are kept. If unset it is 1,
            and data that would lose many rows is refused.
        table: A data frame to read in place of the file at `data.path`.
        public_rows: The only rows that may be taken as public, as in `Placement.public`. A run
            gives those of its shared ledger.
        unpooled: Whether `sites_per_person` counts each unlisted client on its own. Sites that read
            one table then agree on where a person stays, whichever clients they list.
    """
    if unit == "person" and config.person_column is None:
        raise DataError("unit = 'person' needs data.person_column, in a table or an .npz file")
    choose = split if public_rows is None else split_among(public_rows)
    try:
        dataset = _checked(read(config, unit, choose, table), config, unit)
        dataset = _limited(dataset, sites_per_person) if unpooled else dataset
        data = deal(dataset, config, seed, unit, sites_per_person, choose)
        del dataset
    except MemoryError:
        raise DataError("the data does not fit in this machine's memory") from None
    if config.name == "table":
        import pyarrow

        pyarrow.default_memory_pool().release_unused()  # The table's text is no longer needed.
    return data


def read(config: DataConfig, unit: Unit, split: Split = split, table: Any = None) -> Dataset:
    """Read the source that `config` names, and take its public rows out."""
    try:
        return _read(config, unit, split, table)
    except OSError as error:
        raise DataError(f"cannot read the data: {error}") from None


def _checked(dataset: Dataset, config: DataConfig, unit: Unit) -> Dataset:
    """Refuse a user's data, from any reader, if some of what it protects is public too."""
    if dataset.identities is not None:
        if unit == "client" and (reason := config.publishes_clients()):
            raise DataError(reason)
        for where, marks in dataset.published.items():
            check_apart(dataset.protected, marks, where)
    return dataset


def _limited(dataset: Dataset, sites_per_person: int | None) -> Dataset:
    """Leave out a person's rows beyond the limit, among the clients that those rows name."""
    homes, owners = dataset.homes, dataset.owners
    if homes is None or owners is None or dataset.persons is None:
        return dataset
    kept = arrange(homes, int(homes.max(initial=0)) + 1, dataset.persons, sites_per_person)[0]
    return replace(dataset, owners=np.where(np.isin(np.arange(len(homes)), kept), owners, -1))


def _read(config: DataConfig, unit: Unit, split: Split, table: Any) -> Dataset:
    for key in ["path"] * (table is None) + ["public_path", "test_path"]:
        if (given := getattr(config, key)) and not given.exists():
            raise DataError(f"data.{key}: {given} does not exist")
    if config.name == "digits":
        return benchmarks.read_digits()
    path = config.path
    if path is None or config.name in ("mnist", "fashion-mnist"):
        return benchmarks.read_mnist(config, unit, split)
    if config.name == "npz":
        return arrays.from_arrays(arrays.read_archive(path), config, path, unit, split)
    if config.name == "table":
        from fedstas_dp.data.table import read_table

        return read_table(config, path, unit, split, table)
    from fedstas_dp.data.images import read_folders, training_folder

    if config.name == "images" or training_folder(path, config.labels):
        return read_folders(config, path, unit, split)
    return benchmarks.read_cifar(config, path, unit, split)


def deal(
    dataset: Dataset,
    config: DataConfig,
    seed: int,
    unit: Unit = "record",
    sites_per_person: int | None = None,
    split: Split = split,
) -> FederatedData:
    """Hold out the validation rows, and give each other row to its client."""
    seed = seed if config.seed is None else config.seed
    identities, test, unprotected = dataset.identities, dataset.test, dataset.unprotected
    if identities is None:
        held, rows = benchmark_partition.validation_split(len(dataset.targets), config)
    else:
        held, rows = split(identities, config, "validation_fraction", dataset.row_keys)
    if config.validation_fraction:
        test = dataset.inputs(held), dataset.targets[held]
        use = "replace any other evaluation data"
        unprotected += (split_note(config, "validation_fraction", use),)

    names = dataset.names or numbered_clients(config.simulated_clients)
    if dataset.owners is not None:
        rows = rows[dataset.owners[rows] >= 0]
        owners = dataset.owners[rows]
    elif identities is None:
        owners = benchmark_partition.exact_partition(_first_target(dataset)[rows], config, seed)
    else:
        labels = _partition_labels(dataset, config)
        if dataset.persons is not None:
            labels = one_label_each(identities, labels, dataset.persons)
        owners = partition(identities[rows], labels[rows], dataset.outputs, config, seed)

    persons = None if dataset.persons is None else dataset.persons[rows]
    order, offsets, runs = arrange(owners, len(names), persons, sites_per_person)
    rows = rows[order]
    pair = _tensor(dataset.inputs(rows)), _tensor(dataset.targets[rows])
    records = Records(*pair, offsets, runs, None if identities is None else identities[rows])
    public = PublicData(
        names=names,
        input_shape=tuple(records.inputs.shape[1:]),
        outputs=dataset.outputs,
        task=config.task,
        test=(_tensor(test[0]), _tensor(test[1])) if test else None,
        encoding=dataset.encoding,
        unprotected=unprotected,
        nominal_records=config.nominal_shape()[1] if identities is None else None,
        simulated=dataset.owners is None,
        benchmark=identities is None,
        client_list=dataset.client_list,
    )
    placement = None
    if identities is not None:
        keys = np.append(dataset.public_keys, dataset.row_keys[held])
        given_up = np.sort(numbered(keys, keys))
        settings = placing_settings(config, seed, public.simulated)
        files = dataset.private_files, dataset.public_files
        marks = dataset.protected, list(dataset.published.values())
        placement = Placement(settings, given_up, *files, *marks)
    return FederatedData(records, public, placement, sites_per_person or 1, unit, config)


def _first_target(dataset: Dataset) -> np.ndarray:
    return dataset.targets if dataset.targets.ndim == 1 else dataset.targets[:, 0]


def _partition_labels(dataset: Dataset, config: DataConfig) -> np.ndarray:
    """One label for each row. The targets of an .npz are standardised by its public ones."""
    labels = _first_target(dataset)
    if (config.name, config.task, config.scheme) != ("npz", "regression", "shards"):
        return labels
    if dataset.test is None:
        raise DataError(
            "shards of a regression target are cut by public targets. Add x_test and y_test to "
            "the file, or set data.public_fraction"
        )
    public = dataset.test[1].reshape(len(dataset.test[1]), -1)[:, 0].astype(np.float64)
    return np.asarray((labels - public.mean()) / (public.std() or 1))


def _tensor(array: np.ndarray) -> Tensor:
    if array.dtype == np.uint8:
        array = np.divide(array, 255, dtype=np.float32, order="C")
    return torch.from_numpy(np.ascontiguousarray(array))
