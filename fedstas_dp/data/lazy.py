"""Records that are read when they are drawn: Datasets, dictionaries, tuples and ragged lists."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from fedstas_dp.data.fields import Fields, as_given, each, label_apart, parts_of
from fedstas_dp.data.generators import ALIKE, secret_rng
from fedstas_dp.data.inert import active_type
from fedstas_dp.data.owners import Trail
from fedstas_dp.data.person_ids import is_of_person
from fedstas_dp.data.reads import LEARNS, REMEDY, EarlierReads, Reader
from fedstas_dp.data.shelf import Shelf
from fedstas_dp.errors import DataError
from fedstas_dp.terminal import progress

Record = tuple[Any, Tensor]
"""One record's inputs, as a tensor or `Fields`, and its target."""

HELD_VALUES = 1 << 22
"""About how many values are read before they are worked on."""
_REREAD = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Columns:
    """Inputs and targets that are in memory, as a sequence of records."""

    inputs: Any
    targets: Any

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        inputs = self.inputs
        if isinstance(inputs, Mapping):
            return {name: column[row] for name, column in inputs.items()}, self.targets[row]
        record = tuple(part[row] for part in inputs) if isinstance(inputs, tuple) else inputs[row]
        return record, self.targets[row]


@dataclass(frozen=True, eq=False, repr=False)
class LazyRecords:
    """Stands for both the inputs and the targets of some records. Indexing it reads nothing.

    Attributes:
        sources: Each holder's Dataset or `Columns`, or the `Shelf` of a test Dataset's items.
        readers: For each source, its reader if it is a Dataset.
        places: For each record, its source and its index there.
        hashes: For each record, a hash of its inputs and one of its target.
        like: A record of zeros, in the first shapes that are not empty. Its lengths may be private.
        ragged: The parts whose first axis differs between records. The target is the last part.
        extremes: A few records, which hold each part's least and greatest integer and length.
        change: Applied to each record after it is read.
        persons: Where the unit is a person, the key of each record's person at the scan.
    """

    sources: Sequence[Any]
    readers: Sequence[Reader | None]
    places: np.ndarray
    hashes: np.ndarray
    like: Record
    ragged: frozenset[int]
    extremes: np.ndarray
    change: Callable[[Any, Tensor], Record] = lambda *record: record
    persons: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> "LazyRecords":
        rows = np.asarray(rows)
        kept = {name: getattr(self, name)[rows] for name in ("places", "hashes", "extremes")}
        return replace(self, **kept, persons=None if self.persons is None else self.persons[rows])

    def to(self, _: torch.device) -> "LazyRecords":
        return self

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self)])

    @property
    def in_memory(self) -> bool:
        """Whether the records are the user's arrays, which are read with no code of theirs."""
        return all(isinstance(source, Columns) for source in self.sources)

    def then(self, change: Callable[[Any, Tensor], Record]) -> "LazyRecords":
        """The same records, with a further change to each."""
        return replace(self, change=lambda *record: change(*self.change(*record)))

    def find_generators(self, rows: Any = slice(None)) -> None:
        """Search these records' sources again, since a callback may have given them new ones."""
        for source in np.unique(self.places[rows, 0]).tolist():
            if reader := self.readers[source]:
                reader.survey()

    def read(self, row: int, secret: bool = True) -> Record | None:
        """One record, or None if reading it fails, which only its holder is told.

        Its random augmentation is fresh and secret, or else the same at every call.
        """
        source, index = self.places[row].tolist()
        try:
            rng = secret_rng() if self.readers[source] and secret else ALIKE
            item = _item(self.sources[source], self.readers[source], index, rng, secret)
            persons = self.persons if self.readers[source] else None
            if persons is not None and not is_of_person(item, persons[row]):
                raise DataError(
                    "its person id has changed since the first reading. The guarantee needs a "
                    "Dataset's order to stay fixed"
                )
            return self.change(*_formed(item, self.like))
        except Exception as error:
            if not secret:
                raise DataError(
                    f"record {row} (counting from 0) cannot be read: {error}"
                ) from error
            log.warning("A record cannot be read, and contributes zero: %s", error)
            return None

    def batches(self, secret: bool = True) -> Iterator[tuple[list[int], Any, Tensor]]:
        """Positions, inputs and targets of records of one shape, until all have been read."""
        self.find_generators()
        records = ((row, self.read(row, secret)) for row in range(len(self)))
        for group in alike((row, [record]) for row, record in records if record):
            yield [row for row, _ in group], *stacked([own[0] for _, own in group])

    def tensors(self) -> Record:
        """All the inputs and targets, in memory. The records must have one shape."""
        if self.ragged or isinstance(self.like[0], Fields):
            raise DataError("fixed features need records that are single tensors of one shape")
        return stacked([self.read(row, secret=False) for row in range(len(self))])

    def targets(self) -> Tensor:
        """All the targets, in memory. They must have one shape."""
        records: Any = (self.read(row, secret=False) for row in range(len(self)))
        return torch.stack([target for _, target in records])

    def labels(self) -> Tensor:
        """The targets of records that are `in_memory` and have one each. No input is read."""
        given = (self.sources[source].targets[index] for source, index in self.places.tolist())
        return torch.tensor([as_tensor(y, "it").item() for y in given], dtype=self.like[1].dtype)


def scanned(
    sources: Mapping[str, Any], earlier: EarlierReads | None
) -> tuple[LazyRecords, list[list[Any]], int, list[Trail | None]]:
    """Read each holder's records once, and check that they differ at most in length.

    Returns them, with each holder's person ids, the number of records that are not finite, and
    each holder's trail.
    `earlier` knows the first state of private sources, and is None for public ones.
    """
    owners, sizes = list(sources), [len(source) for source in sources.values()]
    places = np.column_stack(
        [np.repeat(np.arange(len(sizes)), sizes), np.concatenate(list(map(np.arange, sizes)))]
    )
    private, readers = earlier is not None, list(map(_reader, sources.values()))
    trails = [reader.new_trail() if reader else None for reader in readers]
    hashes, spans = np.empty((len(places), 2), np.uint64), []
    persons: list[list[Any]] = [[] for _ in sizes]
    for row, (holder, index) in enumerate(progress(places.tolist(), "Reading the records")):
        try:
            source, reader = sources[owners[holder]], readers[holder]
            item = _item(source, reader, index, ALIKE, private, trails[holder])
            record = as_record(item)
        except Exception as error:
            raise DataError(f"record {index} of {owners[holder]} is unusable: {error}") from error
        if earlier:
            earlier.note(holder, index)
        if not row:
            like = each(torch.zeros_like, record[0]), torch.zeros_like(record[1])
        like = _fitted(like, record, torch.zeros_like)
        if form(record := _fitted(record, like), 1) != form(like, 1):
            raise DataError(
                f"record {index} of {owners[holder]} is {_described(record)}, but the first is "
                f"{_described(like)}. Records may differ only in the length of their first axis"
            )
        persons[holder] += () if isinstance(item, Mapping) else item[2:]
        hashes[row] = _hashes(arrays := _arrays(record))
        spans.append([(a.size, a.min(initial=0), a.max(initial=0)) for a in arrays])
    table = np.array(spans, np.float64)
    faulty = int((~np.isfinite(table)).any((1, 2)).sum())
    ragged = frozenset(np.flatnonzero(np.ptp(table[:, :, 0], axis=0)).tolist())
    extremes = np.isin(np.arange(len(table)), [table.argmin(0), table.argmax(0)])
    records = LazyRecords(list(sources.values()), readers, places, hashes, like, ragged, extremes)
    if earlier:
        for holder, (owner, reader) in enumerate(zip(owners, readers, strict=True)):
            if reader:
                _check_repeatable(reader, holder, owner, max(2, _REREAD // len(owners)))
        _check_alone(records, earlier, owners)
    elif reader := readers[0]:
        records = replace(records, sources=[_shelved(reader, like, owners[0])], readers=[None])
    return records, persons, faulty, trails


def _shelved(reader: Reader, like: Record, owner: str) -> Shelf:
    """A test Dataset's items, each with its own draws. A later read could show private records."""

    def taken(index: int) -> tuple[Any, Any]:
        try:
            inputs, target = _formed(reader.item(index, np.random.default_rng(index), False), like)
        except Exception as error:
            raise DataError(f"record {index} of {owner} is unusable: {error}") from error
        arrays: Any = Tensor.numpy  # They are stored faster than tensors.
        return as_given(each(arrays, inputs)), target.numpy()

    shelf = Shelf()
    shelf.extend(map(taken, progress(range(len(reader.source)), "Keeping the test set")))
    return shelf


def _formed(item: Any, like: Record) -> Record:
    if form(record := _fitted(as_record(item), like), 1) != form(like, 1):
        raise DataError("its form differs from the other records'")
    return record


def _item(source: Any, reader: Reader | None, index: int, *how: Any) -> Any:
    return source[index] if reader is None else reader.item(index, *how)


def _reader(source: Any) -> Reader | None:
    """A Dataset's reader, which knows any generator that the first read makes."""
    if isinstance(source, Columns) or not len(source):
        return None
    reader = Reader(source)
    with suppress(Exception):  # The scan reports a failure.
        reader.first_item(0)
    return reader


def _check_repeatable(reader: Reader, holder: int, owner: str, reads: int) -> None:
    """Refuse a source whose items, under the same seeds, follow the order of the reads."""

    def read(turn: int) -> list[int] | None:
        try:
            item = reader.item(indices[turn], np.random.default_rng((turn, holder)), private=True)
        except DataError as error:
            raise DataError(f"record {indices[turn]} of {owner} is unusable: {error}") from error
        except Exception:
            return None
        with suppress(DataError):
            return record_hashes(as_record(item))
        return None

    indices = np.linspace(0, len(reader.source) - 1, reads, dtype=int).tolist()
    first = list(map(read, range(reads)))
    for turn in reversed(range(reads)):
        if read(turn) != first[turn]:
            raise DataError(
                f"record {indices[turn]} of {owner} changes between two reads with the same "
                "seeds. It depends on earlier reads, or on a generator that cannot be seeded "
                f"secretly, so one record could change others. {REMEDY}"
            )


def _check_alone(records: LazyRecords, earlier: EarlierReads, owners: list[str]) -> None:
    """Refuse a source whose items depend on what the scan has left in it."""

    def is_same(holder: int, index: int) -> bool:
        scan = records.hashes[np.searchsorted(records.places[:, 0], holder) + index].tolist()
        reader: Any = records.readers[holder]
        # The first read may fill a cache, and so draw more than the scan did.
        return any(record_hashes(as_record(reader.first_item(index))) == scan for _ in range(2))

    if place := earlier.dependent(is_same):
        raise DataError(f"record {place[1]} of {owners[place[0]]} {LEARNS}")


def _fitted(
    record: Record, like: Record, make: Callable[[Tensor], Tensor] = lambda p: p[:0]
) -> Record:
    """An empty list has no type or shape of its own, so it takes those of its part in `like`."""
    own, others = ((*parts_of(inputs), target) for inputs, target in (record, like))
    if len(own) != len(others) or all(part.shape != (0,) for part in own):
        return record
    parts = (
        make(other) if part.shape == (0,) and other.dim() and len(other) else part
        for part, other in zip(own, others, strict=True)
    )
    return each(lambda _: next(parts), record[0]), next(parts)


def _arrays(record: Any) -> list[np.ndarray]:
    return [part.numpy() for part in (*parts_of(record[0]), record[1])]


def record_hashes(record: Record) -> list[int]:
    return _hashes(_arrays(record))


def _hashes(arrays: list[np.ndarray]) -> list[int]:
    contents = [b"%d " % array.size + array.tobytes() for array in arrays]
    return [xxh3_64(b"".join(c)).intdigest() for c in (contents[:-1], contents[-1:])]


def as_record(item: Any) -> Record:
    """A Dataset's item as new tensors, in the types that a run uses."""
    item = label_apart(item)
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise DataError(
            "each item must be an (input, target) pair, with a person id if need be, or a "
            'dictionary with "labels"'
        )
    inputs, target = item[0], _copied(item[1])
    if isinstance(inputs, Mapping):
        names = tuple(sorted(inputs))
        inputs = Fields(tuple(_copied(inputs[name]) for name in names), names)
    elif isinstance(inputs, tuple) and not all(map(np.isscalar, inputs)):
        inputs = Fields(tuple(map(_copied, inputs)))
    elif (inputs := _copied(inputs)).dtype == torch.bool:
        inputs = inputs.float()
    return inputs, target if target.is_floating_point() else target.long()


def _copied(value: Any) -> Tensor:
    """A copy, since a Dataset may fill the same array again for its next record."""
    if type(value) not in (Tensor, int, float) and (kind := active_type(value)):
        raise DataError(
            f"it holds a {kind.__name__}, which may compute its values after the read has ended. "
            "Convert it in the Dataset, as with `np.asarray`"
        )
    tensor = as_tensor(value, "it")
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def as_tensor(value: Any, owner: str) -> Tensor:
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError) as error:
        raise DataError(f"{owner} must hold arrays of numbers: {error}") from None
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise DataError(f"{owner} must hold dense arrays of real numbers")
    return tensor.detach().cpu()


def form(record: Record, first_axis: int = 0) -> tuple[Any, ...]:
    """A record's names and types, and its shapes from this axis on."""
    inputs, target = record
    parts = ((p.dtype, p.dim(), p.shape[first_axis:]) for p in (*parts_of(inputs), target))
    return inputs.names if isinstance(inputs, Fields) else (), *parts


def _described(record: Record) -> str:
    names, *parts = form(record)
    labels = [*(names or ["input"] * (len(parts) - 1)), "target"]
    described = zip(labels, parts, strict=True)
    return ", ".join(f"{name} {dtype} {tuple(shape)}" for name, (dtype, _, shape) in described)


def alike(units: Iterable[tuple[int, list[Record]]]) -> Iterator[list[tuple[int, list[Record]]]]:
    """Groups of numbered units whose first records have one shape. Few are held at a time."""
    groups: dict[Any, list[tuple[int, list[Record]]]] = {}
    held = 0
    for unit in units:
        groups.setdefault(form(unit[1][0]), []).append(unit)
        held += sum(inputs.numel() + target.numel() for inputs, target in unit[1])
        if held > HELD_VALUES:
            yield from groups.values()
            groups, held = {}, 0
    yield from groups.values()


def stacked(records: Sequence[Any]) -> Record:
    """Records of one shape as a batch."""
    inputs, targets = zip(*records, strict=True)
    return each(lambda *parts: torch.stack(parts), *inputs), torch.stack(targets)


def by_batch(
    function: Callable[[Any, Tensor], Tensor],
    width: int,
    inputs: Any,
    targets: Tensor,
    missing: int = 0,
) -> Tensor:
    """`function(inputs, targets)`: `width` values a record, or `missing` if it cannot be read."""
    if not isinstance(inputs, LazyRecords):
        return function(inputs, targets)
    values = torch.full((len(inputs), width), missing, dtype=torch.float64)
    for rows, *batch in inputs.batches():
        values[rows] = function(*batch).detach().to(values)
    return values


def mapped(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """A function of a batch of inputs, applied now or as each record is read."""
    if not isinstance(inputs, LazyRecords):
        return function(inputs)
    return inputs.then(lambda record, target: (function(record[None])[0], target))
