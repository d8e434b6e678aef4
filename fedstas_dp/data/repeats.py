"""Refuses a record that the caller gives twice, by index or by the memory that its inputs share."""

from collections.abc import Mapping
from functools import partial
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data import ChainDataset, Dataset, TensorDataset

from fedstas_dp.config.data import Unit
from fedstas_dp.data.arrays import row_hashes
from fedstas_dp.data.extents import inside, numbered_runs, runs_by_row, staggered
from fedstas_dp.data.fields import parts_of
from fedstas_dp.data.forms import Gathered, is_several, stored_tensors
from fedstas_dp.data.generators import forked
from fedstas_dp.data.identity import mix
from fedstas_dp.data.lazy import Columns, LazyRecords, record_hashes
from fedstas_dp.data.origins import ODD, address, at_index, places_in, span
from fedstas_dp.data.overlap import (
    also_private,
    check_not_copied,
    copied_by_value,
    copied_parts,
    evenly_copied,
    repeated_rows,
)
from fedstas_dp.data.owners import (
    ForeignRecord,
    Trail,
    find_owners,
    is_lookup,
    reads_by_store,
    serve_other_labels,
)
from fedstas_dp.data.person_ids import is_of_person
from fedstas_dp.data.reach import named, reached
from fedstas_dp.data.stores import stored_hashes
from fedstas_dp.errors import DataError
from privacy.subsets import base_rows, identity, size_of

_NOWHERE = np.zeros(0, np.uint64)
_MANY, _OFTEN, _REREAD = 20, 5, 128
_WIDEST = 512
_COPIES = "If they are separate records that share an input, pass copies as tensors"
_TABLES = "If the inner Dataset is a public lookup table, hold it as a tensor, list or dictionary"
_OWN_IDS = "If equal rows are different records, give each its own person id, with unit = 'person'"


def check_once(
    clients: Mapping[str, Any], test: Any, found: Gathered, unit: Unit, units: np.ndarray
) -> None:
    """Refuse a record that would count as several units, or be public as well.

    `units` numbers the unit of each of the clients' rows. From now on, a read that reaches another
    unit's record fails.
    """
    owners, sources = list(clients), [*clients.values(), test]
    holders = np.repeat(np.arange(len(owners)), found.sizes)
    alive: list[Any] = []  # Or a later array could get the address of one that was made here.
    known: dict[int, int] = {}
    places = [_places(source, alive, known) for source in sources]
    _check_places(owners, places, unit)
    _check_windows(owners, sources, found.trails, holders, units)
    if isinstance(records := found.inputs, LazyRecords):
        scans = [records, found.held[0]] if found.held else [records]
        reach = _reached(scans, found.trails)
        _check_places(owners, [reach.get(k, own) for k, own in enumerate(places)], unit)
        _claim_records(owners, records, found.trails[:-1], units)
        _check_inner(owners, scans, found.trails, unit, units)
    compared = unit != "person" and np.count_nonzero(found.sizes) > 1
    contents = _contents(records, 0) if compared or found.held else _NOWHERE
    ordered = np.sort(contents)
    if compared and not np.diff(ordered).all():
        labels = _contents(found.targets, 1)
        _check_clients(owners, mix(contents, labels), holders)
        if _is_array(records) and not serve_other_labels(contents, labels):
            _check_values(owners, records, contents, labels, holders)
    if unit == "record" and isinstance(records, LazyRecords):
        _check_items(owners, records)
    if found.held:
        public = _contents(found.held[0], 0)
        check_not_copied(contents, public, "the test set")
        shared = ordered.searchsorted(public) < ordered.searchsorted(public, "right")
        if shared.any() and _is_array(records):
            _check_test_values(found, contents, public, shared)
    if isinstance(records, LazyRecords) and any(found.trails):
        _check_stores(owners, scans, found.trails, unit)


def _check_inner(
    owners: list[str],
    scans: list[LazyRecords],
    trails: list[Trail | None],
    unit: Unit,
    units: np.ndarray,
) -> None:
    """Refuse an inner Dataset's record that two units reach, or a unit and the test set."""
    holders, labels = _holders(scans), _labels(scans)
    for reads in reads_by_store(trails, holders, identity):
        if len(np.unique(reads.rows)) == len(reads.rows) or is_lookup(reads, holders, labels):
            continue
        private = reads.items < len(units)
        items, rows = reads.items[private], reads.rows[private]
        once = np.unique(np.column_stack([units[items], rows]), axis=0, return_index=True)[1]
        items, rows = items[once := np.sort(once)], rows[once]
        places = np.split(rows, holders[items].searchsorted(range(1, len(owners))))
        _check_places(owners, [*places, reads.rows[~private]], unit, f"{_COPIES}. {_TABLES}")


def _holders(scans: list[LazyRecords]) -> np.ndarray:
    """The holder of each item. The test set is the last."""
    sizes = [len(source) for scan in scans for source in scan.sources]
    return np.repeat(range(len(sizes)), sizes)


def _labels(scans: list[LazyRecords]) -> np.ndarray | None:
    """A hash of each item's target if it is one number. A transform may change a larger one."""
    single = scans[0].like[1].numel() == 1
    return np.concatenate([scan.hashes[:, 1] for scan in scans]) if single else None


def _check_stores(
    owners: list[str], scans: list[LazyRecords], trails: list[Trail | None], unit: Unit
) -> None:
    """Refuse Datasets that store equal rows for their items, which a transform would hide."""
    sources = [source for scan in scans for source in scan.sources]
    holders = _holders(scans)
    # Each row of a Dataset is taken once, since `_check_places` compares those with each other.
    taken: dict[int, tuple[Any, dict[int, int]]] = {}
    for holder, (source, trail) in enumerate(zip(sources, trails, strict=False)):
        plain = ((source, row) for row in range(len(source) if isinstance(source, Columns) else 0))
        origins: Any = trail.origins if trail else plain
        for item, origin in enumerate(origins, int(holders.searchsorted(holder))):
            if origin:
                taken.setdefault(id(origin[0]), (origin[0], {}))[1].setdefault(origin[1], item)
    if len(taken) < 2:
        return
    stored, datasets = np.zeros(len(holders), np.uint64), np.zeros(len(holders), np.int64)
    for number, (data, items) in enumerate(taken.values()):
        stored[own := list(items.values())] = stored_hashes(data, np.array(list(items)))
        datasets[own] = number
    kept = np.flatnonzero(stored)
    stored, datasets, holders = stored[kept], datasets[kept], holders[kept]
    if (labels := _labels(scans)) is not None and serve_other_labels(stored, labels[kept]):
        return
    private = holders < len(owners)
    if private.any() and not private.all():
        hidden = not np.isin(scans[1].hashes[:, 0], scans[0].hashes[:, 0]).any()  # Warn once.
        check_not_copied(stored[private], stored[~private], "the test set", hidden, _MANY)
    parts = holders * len(taken) + datasets * (unit == "record")
    kinds, parts = np.unique(parts[private], return_inverse=True)
    if unit != "person" and len(kinds) > 1:
        order, names = np.argsort(parts, kind="stable"), [owners[k] for k in kinds // len(taken)]
        _check_clients(names, stored[private][order], parts[order])


def _check_windows(
    owners: list[str],
    sources: list[Any],
    trails: list[Trail | None],
    holders: np.ndarray,
    units: np.ndarray,
) -> None:
    """Refuse inputs that overlap in memory, unless they are one unit's or both are public."""
    known: dict[int, Any] = {}
    parts = [_runs(source, trail, known) for source, trail in zip(sources, trails, strict=True)]
    for holder, own in enumerate(parts):
        own[0] = units[own[0] + holders.searchsorted(holder)] if holder < len(owners) else -1
    if len(pair := staggered(np.concatenate(parts, axis=1))):
        places = (owners[holders[units == k][0]] if k >= 0 else "the test set" for k in pair)
        raise DataError(
            f"the inputs of {' and '.join(dict.fromkeys(places))} overlap in memory, as sliding "
            "windows do, so one value is in several records. Give the windows of one series one "
            "person id, with unit = 'person', and test on other series. To protect only one "
            "window at a time, or if the series is public, pass copies"
        )


def _runs(source: Any, trail: Trail | None, known: dict[int, Any]) -> np.ndarray:
    """The runs of one holder's inputs, numbered by row."""
    if trail:
        own = numbered_runs(origin.runs if origin else () for origin in trail.origins)
        return inside(trail.arrays, own, known)
    parts, rows = stored_tensors(source) if isinstance(source, Dataset) else (source, None)
    runs = [numbered_runs([])]
    for column in _inputs(*parts[:2]) if parts else ():
        runs.append(runs_by_row(column, np.arange(len(column)) if rows is None else rows.numpy()))
    return np.concatenate(runs, axis=1)


def _claim_records(
    owners: list[str], records: LazyRecords, trails: list[Trail | None], units: np.ndarray
) -> None:
    """Keep each reader to its units' records, and refuse one that other seeds lead astray."""
    holders = records.places[:, 0]
    claims = find_owners(trails, units, holders)
    for holder, reader in enumerate(records.readers):
        if not reader:
            continue
        reader.owners, first = claims, holders.searchsorted(holder)
        reader.units = units[first : first + len(reader.source)]
        rng = np.random.default_rng(holder)
        persons = records.persons
        reads = max(2, _REREAD // len(owners)) if reader.is_nested or persons is not None else 0
        for index in rng.integers(len(reader.source), size=reads).tolist():
            try:
                item = reader.item(index, rng, private=False)
                moved = persons is not None and not is_of_person(item, persons[first + index])
            except ForeignRecord:
                raise ForeignRecord(f"record {index} of {owners[holder]}") from None
            except Exception:  # In training, such a read contributes zero.
                continue
            if moved:
                raise DataError(
                    f"record {index} of {owners[holder]} has another person id at a second read, "
                    "as when a Dataset draws its row at random. Each index must always give the "
                    "same person's record. A run draws its own batches. To balance classes, "
                    "weight the loss by public constants"
                )


def _check_clients(owners: list[str], contents: np.ndarray, holders: np.ndarray) -> None:
    """Refuse clients that have equal records more often than chance explains.

    The scan reads every item with the same seeds, so a random transform hides no copy.
    """
    parts = np.split(contents, holders.searchsorted(range(1, len(owners))))
    if pair := copied_parts(parts) or holders[repeated_rows(contents, holders)[:2]].tolist():
        raise _given_again([*dict.fromkeys(owners[k] for k in sorted(pair))], _OWN_IDS)


def _check_values(
    owners: list[str], inputs: Any, contents: np.ndarray, labels: np.ndarray, holders: np.ndarray
) -> None:
    """Refuse varied rows at several clients, even if each client repeats its own as often."""
    records = mix(contents, labels)
    once = np.unique(mix(records, holders), return_index=True)[1]
    again = np.delete(once, np.unique(records[once], return_index=True)[1])
    row = copied_by_value(contents, contents[again], len(contents), partial(_values, inputs))
    if row is not None:
        at = np.unique(holders[contents == contents[row]])
        raise _given_again([owners[k] for k in at[:2]], _OWN_IDS)


def _check_test_values(
    found: Gathered, private: np.ndarray, public: np.ndarray, shared: np.ndarray
) -> None:
    """Refuse varied rows that are also in the test set, even if each side repeats its own."""
    side, read = min(len(private), len(public)), partial(_values, found.inputs)
    if copied_by_value(private, public[shared], side, read) is not None:
        labels = np.append(_contents(found.targets, 1), _contents(found.held[1], 1))
        if not serve_other_labels(np.append(private, public), labels):
            raise also_private(private, public, "the test set")


def _is_array(inputs: Any) -> bool:
    """Whether these are stored floats of one shape. Different people do write the same tokens."""
    if not isinstance(inputs, LazyRecords):
        return bool(inputs.is_floating_point())
    floats = any(part.is_floating_point() for part in parts_of(inputs.like[0]))
    return floats and inputs.in_memory and not inputs.ragged


def _values(inputs: Any, rows: np.ndarray) -> np.ndarray:
    """A sample of these rows' columns, as bits, so that missing values are equal."""

    def flat(row: int) -> torch.Tensor:
        lazy = isinstance(inputs, LazyRecords)
        parts = parts_of(inputs.read(row, secret=False)[0]) if lazy else [inputs[row]]
        return torch.cat([part.flatten() for part in parts])

    columns = torch.from_numpy(np.random.default_rng(0).permutation(len(flat(0)))[:_WIDEST])
    return torch.stack([flat(row)[columns] for row in rows.tolist()]).double().numpy().view("i8")


def _check_items(owners: list[str], records: LazyRecords) -> None:
    """Refuse Datasets that repeat their items. In an array, copies are separate records."""
    holders, targets = records.places[:, 0], records.hashes[:, 1]
    rows = np.flatnonzero(np.array(list(map(bool, records.readers)))[holders])
    if not len(rows):
        return
    contents = mix(records.hashes[:, 0], targets)
    for part in np.split(rows, np.flatnonzero(np.diff(holders[rows])) + 1):
        # A Dataset that stores nothing only makes up random items.
        holder = holders[part[0]]
        if _is_oversampled(records, part, contents) and _stores_records(records.sources[holder]):
            raise _given_again([owners[holder]])
    classes = np.unique(targets[rows], return_inverse=True)[1]
    if copies := evenly_copied(contents[rows], classes).tolist():
        raise _given_again([owners[k] for k in np.unique(holders[rows[copies]])[:2]])


def _is_oversampled(records: LazyRecords, rows: np.ndarray, contents: np.ndarray) -> bool:
    """Whether an item comes often, and far too few come rarely for that to be chance."""
    _, first, counts = np.unique(contents[rows], return_index=True, return_counts=True)
    if len(counts) == 1:  # The Dataset ignores its index.
        return len(rows) >= _MANY
    often, rarely = (counts >= _OFTEN).sum(), ((counts > 1) & (counts < _OFTEN)).sum()
    return bool(often > 2 * rarely) and _is_no_chance(records, rows[first[counts.argmax()]])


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


def _given_again(owners: list[str], otherwise: str = _COPIES) -> DataError:
    return DataError(
        f"a record is given more than once, at {' and '.join(owners)}, so its guarantee would not "
        "hold. Give each row to one client, once. To oversample a class, weight its loss by a "
        "public constant, never by private counts. To augment a record in several ways, use random "
        f"transforms and training.views. {otherwise}"
    )


def _contents(values: Any, part: int) -> np.ndarray:
    """A hash of each record's inputs (part 0) or target (part 1)."""
    return values.hashes[:, part] if isinstance(values, LazyRecords) else row_hashes(values.numpy())


def _reached(scans: list[LazyRecords], trails: list[Trail | None]) -> dict[int, np.ndarray]:
    """By holder, the places of what the scan's reads reached, through wrappers of any class."""
    holders = _holders(scans)
    targets = np.concatenate([scan.hashes[:, 1] for scan in scans])
    places, by_dataset = np.zeros(len(holders), np.uint64), dict[int, list[Any]]()
    for holder, trail in enumerate(trails):
        first = int(holders.searchsorted(holder))
        for row, origin in enumerate(trail.origins if trail else (), first):
            if origin:
                by_dataset.setdefault(id(origin.data), []).append((row, origin))
    for reads in by_dataset.values():
        rows, origins = map(list, zip(*reads, strict=True))
        # An item that serves records with different targets is an entry of a lookup table.
        pairs = set(zip((origin.row for origin in origins), targets[rows].tolist(), strict=True))
        if len(pairs) == len(dict(pairs)):
            places[rows] = places_in(origins)
    own = np.split(places, np.searchsorted(holders, range(1, len(trails))))
    return {k: found[found != 0] for k, found in enumerate(own) if found.any()}


def _check_places(
    owners: list[str], given: list[np.ndarray], unit: Unit, otherwise: str = _COPIES
) -> None:
    *own, public = given
    places = np.concatenate(own)
    order = np.argsort(places, kind="stable")  # Quick, since the addresses come in runs.
    places, holders = places[order], np.repeat(np.arange(len(own)), list(map(len, own)))[order]
    again = (places[1:] == places[:-1]) & (unit == "record" or holders[1:] != holders[:-1])
    if unit != "person" and again.any():
        raise _given_again([owners[k] for k in np.unique(holders[again.argmax() :][:2])], otherwise)
    if (shared := np.isin(places, public)).any():
        raise DataError(
            f"some records are both at {owners[holders[shared.argmax()]]} and in the test set, "
            "which is public, so their guarantee would not hold. Give the test set other rows. "
            f"{otherwise}"
        )


def _places(source: Any, alive: list[Any], known: dict[int, int]) -> np.ndarray:
    """A number for each record that has a place. It is equal where all the inputs' places are."""
    if isinstance(source, ChainDataset):
        return np.concatenate(
            [_NOWHERE, *(_places(part, alive, known) for part in source.datasets)]
        )
    if isinstance(source, Dataset):  # A stream of unknown length has one place.
        bases = base_rows([source]) if size_of(source) is not None else [(source, [np.arange(1)])]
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
    return _inputs(inputs, targets)


def _inputs(inputs: Any, targets: Any) -> list[Any]:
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
