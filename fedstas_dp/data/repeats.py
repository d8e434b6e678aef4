"""Refuses a record that the caller gives twice, by index or by the memory that its inputs share."""

from collections.abc import Mapping, Sized
from operator import length_hint
from typing import Any

import numpy as np
from torch.utils.data import Dataset, TensorDataset

from fedstas_dp.config.data import Unit
from fedstas_dp.data.fields import parts_of
from fedstas_dp.data.forms import is_several
from fedstas_dp.data.generators import forked
from fedstas_dp.data.identity import hashes, mix
from fedstas_dp.data.lazy import LazyRecords, record_hashes
from fedstas_dp.data.origins import ODD, address, at_index, places_in, rows_overlap, span
from fedstas_dp.data.overlap import check_not_copied, copied_parts, evenly_copied
from fedstas_dp.data.reach import named, reached
from fedstas_dp.errors import DataError
from privacy.subsets import base_rows, identity

_NOWHERE = np.zeros(0, np.uint64)
_MANY, _OFTEN = 20, 5
_COPIES = "If they are separate records that share an input, pass copies as tensors"


def check_once(clients: Mapping[str, Any], test: Any, unit: Unit, inputs: Any, held: Any) -> None:
    """Refuse a record that would count as several units, or be public as well.

    `inputs` and `held` are the clients' inputs and the test set, as they were gathered.
    """
    alive: list[Any] = []  # Or a later array could get the address of one that was made here.
    known: dict[int, int] = {}
    places = [_places(source, alive, known) for source in (*clients.values(), test)]
    _check_places(list(clients), places, unit)
    for owner, source in clients.items() if unit == "record" else ():
        parts = source.tensors if type(source) is TensorDataset else source
        if isinstance(parts, tuple | list) and parts and rows_overlap(parts[0]):
            raise DataError(
                f"the inputs of {owner} overlap in memory, as sliding windows do, so one value is "
                "in several records. Give the windows of one series one person id, with unit = "
                "'person'. To protect only one window at a time, pass a copy"
            )
    if isinstance(inputs, LazyRecords):
        found = _reached([inputs, held[0]] if held else [inputs])
        _check_places(list(clients), [found.get(k, own) for k, own in enumerate(places)], unit)
        if unit != "person":
            _check_items(list(clients), inputs, unit)
    if held:
        check_not_copied(_contents(inputs), _contents(held[0]), "the test set")


def _check_items(owners: list[str], records: LazyRecords, unit: Unit) -> None:
    """Refuse Datasets that give equal items more often than chance explains.

    The scan reads every item with the same seeds, so a random transform hides no copy.
    """
    holders, targets = records.places[:, 0], records.hashes[:, 1]
    rows = np.flatnonzero(np.array(list(map(bool, records.readers)))[holders])
    contents = mix(records.hashes[:, 0], targets)
    parts = np.split(rows, np.flatnonzero(np.diff(holders[rows])) + 1)
    if len(parts) > 1 and (pair := copied_parts([contents[part] for part in parts])):
        raise _given_again([owners[holders[parts[k][0]]] for k in sorted(pair)])
    if unit == "record" and len(rows):
        # These ignore their index. One that stores nothing only makes up random items.
        for k in (holders[p[0]] for p in parts if len(p) >= _MANY and not np.ptp(contents[p])):
            if _stores_records(records.sources[k]):
                raise _given_again([owners[k]])
        for part in parts:
            row, source = _oversampled(contents[part]), records.sources[holders[part[0]]]
            if row is not None and _is_no_chance(records, part[row]) and _stores_records(source):
                raise _given_again([owners[holders[part[0]]]])
        classes = np.unique(targets[rows], return_inverse=True)[1]
        if copies := evenly_copied(contents[rows], classes).tolist():
            raise _given_again([owners[k] for k in np.unique(holders[rows[copies]])[:2]])


def _oversampled(contents: np.ndarray) -> int | None:
    """The place of an item that comes often, if far too few come rarely for that to be chance."""
    _, first, counts = np.unique(contents, return_index=True, return_counts=True)
    often, rarely = (counts >= _OFTEN).sum(), ((counts > 1) & (counts < _OFTEN)).sum()
    return int(first[counts.argmax()]) if len(counts) > 1 and often > 2 * rarely else None


def _is_no_chance(records: LazyRecords, row: int) -> bool:
    """Whether an item is drawn at random, or has too many different values to be merely common."""
    with forked(seed=0):
        reads = [record for _ in range(_OFTEN) if (record := records.read(row))]
    parts = (part for record in reads[:1] for part in parts_of(record[0]))
    reals = (part for part in parts if part.is_floating_point() or part.itemsize == 1)
    varies = len({tuple(record_hashes(record)) for record in reads}) > 1
    return varies or any(len(part.unique()) >= _MANY for part in reals)


def _stores_records(source: Any) -> bool:
    found = reached(source, named)
    stores = (v for v in found if isinstance(v, list | tuple) or hasattr(type(v), "shape"))
    return any(length_hint(store) >= _MANY for store in stores)


def _given_again(owners: list[str]) -> DataError:
    return DataError(
        f"a record is given more than once, at {' and '.join(owners)}, so its guarantee would not "
        "hold. Give each row to one client, once. To oversample a class, weight its loss by a "
        "public constant, never by private counts. To augment a record in several ways, use random "
        f"transforms and training.views. {_COPIES}"
    )


def _contents(inputs: Any) -> np.ndarray:
    if isinstance(inputs, LazyRecords):
        return inputs.hashes[:, 0]
    rows = inputs.reshape(len(inputs), inputs.shape[1:].numel())
    return hashes(np.ascontiguousarray(rows.numpy()))


def _reached(scans: list[LazyRecords]) -> dict[int, np.ndarray]:
    """By holder, the places of what the scan's reads reached, through wrappers of any class."""
    readers = [reader for scan in scans for reader in scan.readers]
    holders = np.repeat(range(len(readers)), [len(s) for scan in scans for s in scan.sources])
    targets = np.concatenate([scan.hashes[:, 1] for scan in scans])
    places, by_dataset = np.zeros(len(holders), np.uint64), dict[int, list[Any]]()
    for holder, reader in enumerate(readers):
        if reader:
            for row, origin in enumerate(reader.origins, int(np.searchsorted(holders, holder))):
                if origin:
                    by_dataset.setdefault(id(origin.data), []).append((row, origin))
            reader.origins = []
    for reads in by_dataset.values():
        rows, origins = map(list, zip(*reads, strict=True))
        # An item that serves records with different targets is an entry of a lookup table.
        pairs = set(zip((origin.row for origin in origins), targets[rows].tolist(), strict=True))
        if len(pairs) == len(dict(pairs)):
            places[rows] = places_in(origins)
    own = np.split(places, np.searchsorted(holders, range(1, len(readers))))
    return {k: found[found != 0] for k, found in enumerate(own) if found.any()}


def _check_places(owners: list[str], given: list[np.ndarray], unit: Unit) -> None:
    *own, public = given
    places = np.concatenate(own)
    order = np.argsort(places, kind="stable")  # Quick, since the addresses come in runs.
    places, holders = places[order], np.repeat(np.arange(len(own)), list(map(len, own)))[order]
    again = (places[1:] == places[:-1]) & (unit == "record" or holders[1:] != holders[:-1])
    if unit != "person" and again.any():
        raise _given_again([owners[k] for k in np.unique(holders[again.argmax() :][:2])])
    if (shared := np.isin(places, public)).any():
        raise DataError(
            f"some records are both at {owners[holders[shared.argmax()]]} and in the test set, "
            "which is public, so their guarantee would not hold. Give the test set other rows. "
            f"{_COPIES}"
        )


def _places(source: Any, alive: list[Any], known: dict[int, int]) -> np.ndarray:
    """A number for each record that has a place. It is equal where all the inputs' places are."""
    if isinstance(source, Dataset):  # A stream of unknown length has one place.
        bases = base_rows([source]) if isinstance(source, Sized) else [(source, [np.arange(1)])]
        runs = (_in_dataset(data, rows, known) for data, taken in bases for rows in taken)
        places = np.concatenate([_NOWHERE, *runs])
    elif not source:
        return _NOWHERE
    else:
        places, *others = map(_addresses, _columns(source[0], source[1], alive))
        for addresses in others:
            places = places * ODD + addresses
    return places[places != 0]


def _in_dataset(data: Any, rows: np.ndarray, known: dict[int, int]) -> np.ndarray:
    """`known` keeps each Dataset's identity, since many clients may share one."""
    if not len(rows):
        return _NOWHERE
    if rows.dtype.kind not in "iu":  # The keys of a Dataset that takes names.
        rows = np.array([hash(str(key)) for key in rows.tolist()])
    start, step = span(data.tensors[0]) if type(data) is TensorDataset else (0, 0)
    if step:
        return start + rows.astype(np.uint64) * step
    if id(data) not in known:
        known[id(data)] = identity(data)
    return at_index(known[id(data)], rows)


def _columns(inputs: Any, targets: Any, alive: list[Any]) -> list[Any]:
    if hasattr(inputs, "columns"):
        import narwhals as nw

        frame = nw.from_native(inputs, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            ends = (end(frame.columns, key=str) for end in (min, max))
            alive += (frame.get_column(name).to_numpy() for name in ends)
            return alive[-2:]
    if isinstance(inputs, Mapping):
        return [inputs[name] for name in sorted(inputs)] or [()]
    return list(inputs) if is_several(inputs, targets) else [inputs]


def _addresses(column: Any) -> np.ndarray:
    """Where each row starts, or 0 for one that is empty, a plain number or a broadcast constant."""
    if isinstance(column, list | tuple):
        return np.fromiter(map(address, column), np.uint64, len(column))
    start, step = span(column)
    if not step:
        return np.zeros(len(column), np.uint64)
    return np.arange(start, start + step * len(column), step, dtype=np.int64).view(np.uint64)
