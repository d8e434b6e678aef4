"""Notices a Dataset whose item for one record depends on another record."""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset

from fedstas_dp.data.generators import ALIKE, generators_among, reseed, seeded
from fedstas_dp.data.inert import IMMUTABLE
from fedstas_dp.data.origins import Origin, is_pair, origin_of
from fedstas_dp.data.owners import Entry, Owners, Trail
from fedstas_dp.data.reach import CONTAINERS, is_users, named, reached
from fedstas_dp.data.state import Snapshot, changeable, no_exit
from fedstas_dp.errors import DataError

REMEDY = (
    "Draw from the global generator of torch, NumPy or Python, or from one that __init__ makes. "
    "Those are seeded secretly for each read"
)
OWN_SEED = (
    "it makes or seeds a random generator as it is read. Such draws can follow a record's "
    f"position, so that removing one record changes all later ones. {REMEDY}"
)
LEARNS = (
    "depends on the records that were read before it, as with `ids.setdefault(name, len(ids))` or "
    "a cache that several Datasets share, so one record could change others. Take ids and scales "
    "from public constants, and give each Dataset its own cache"
)
_SECOND_RECORD = (
    "it reads another index in its place, as in `return self[index + 1]`, so that the other record "
    "would count more than once. Leave out the unreadable records when you make the Dataset"
)
_GROWTHS, _SPREAD = 3, 4
_END = object()


class Reader:
    """Reads a Dataset's items, with every generator seeded for that read alone.

    Attributes:
        owners: Those of the inner records, once the scan has shown them.
        units: Then, the unit of each item.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.owners: Owners | None = None
        self.units = np.zeros(0, np.int64)
        self.survey()
        self._forget()

    def survey(self) -> None:
        """Find the generators, and the classes that give items, that the source leads to now."""
        found = list(reached(self.source, named))
        self._generators = generators_among(found)
        self._wrapped = {id(inner) for value in found for inner in _wrapped_by(value)}
        self._datasets = {id(value): value for value in found if Dataset in type(value).__mro__}
        kinds = {type(value) for value in found if id(value) in self._wrapped}
        kinds.update(filter(_gives_items, set(map(type, found))))
        self._stores = {id(value) for value in found if type(value) in kinds}
        bases = {base for kind in kinds for base in kind.__mro__ if not base.__flags__ & IMMUTABLE}
        methods: dict[Any, Any] = {kind: vars(kind).get("__getitem__") for kind in bases}
        self._methods = {kind: m for kind, m in methods.items() if hasattr(m, "__get__")}

    @property
    def is_nested(self) -> bool:
        """Whether a read could reach an inner Dataset, or a parent class's item."""
        return len(self._stores) > 1 or len(self._methods.keys() - {Dataset}) > 1

    def new_trail(self) -> Trail:
        return Trail([v for v in reached(self.source, named) if isinstance(v, Tensor | np.ndarray)])

    def item(
        self, index: int, rng: np.random.Generator, private: bool, trail: Trail | None = None
    ) -> Any:
        """A private item is refused if it seeds a generator, or if it reads another's record."""
        entries: list[Entry] = []
        with (
            seeded(self._generators, rng) as watch,
            self._detours(entries, trail) as detours,
            no_exit(),
        ):
            item = self.source[index]
        if private and (watch.seeded or detours):
            raise DataError(_SECOND_RECORD if detours else OWN_SEED)
        if self.owners:
            self.owners.check(entries, self.units[index])
        return item

    def streamed(self, trail: Trail) -> Iterator[Any]:
        """A stream's items. The trail gets the inner records that it is sure to have kept.

        A stream may read records and skip them, so only a step that reads one entry of a Dataset
        counts. The last such step does not, since it may go on to empty a buffer.
        """
        items, steps = iter(self.source), list[tuple[Origin | None, list[Entry]]]()
        while True:
            with self._detours(entries := list[Entry](), step := Trail([])):
                item = next(items, _END)
            if item is _END:
                break
            reads = Counter((id(data), kind) for data, kind, *_ in entries)
            alone = [entry for entry in entries if reads[id(entry[0]), entry[1]] == 1]
            steps.append((step.origins[0], alone))
            yield item
        last = {(id(entry[0]), entry[1]): entry for _, alone in steps for entry in alone}
        for origin, alone in steps:
            kept = [entry for entry in alone if entry is not last[id(entry[0]), entry[1]]]
            sure = origin and any(entry[0] is origin.data for entry in kept)
            trail.add(origin if sure else None, kept)

    def first_item(self, index: int) -> Any:
        """An item whose read may make a generator, which must then keep no trace of the record."""
        known = self._generators
        try:
            return self.item(index, ALIKE, private=False)
        finally:
            self.survey()
            reseed([g for g in self._generators if g not in known], ALIKE)

    def _forget(self) -> None:
        """Empty any cache on `__getitem__`, which could repeat another record's item unseen."""
        for method in self._methods.values():
            getattr(method, "cache_clear", int)()

    @contextmanager
    def _detours(self, entries: list[Entry], trail: Trail | None) -> Iterator[list[int]]:
        """Lists each index that a Dataset is asked for while its read of another has no item.

        The records that the read reaches are added to `entries`, and to any trail.
        """
        thread, detours, unanswered = threading.get_ident(), list[int](), dict[Any, int]()
        inner: list[list[Origin]] = [[]]  # For each open read, the records that it has read.

        def watched(kind: type, method: Any) -> Callable[..., Any]:
            @wraps(method)
            def read(data: Any, index: Any, *args: Any, **kwargs: Any) -> Any:
                key, number, item = (id(data), id(method)), _number(index), None
                watching = number is not None and threading.get_ident() == thread
                if watching and unanswered.setdefault(key, number) != number:
                    detours.append(number)
                if traced := trail and watching and id(data) in self._datasets:
                    inner.append([])
                try:
                    return (item := method.__get__(data, type(data))(index, *args, **kwargs))
                finally:  # Any other sequence, such as a vocabulary, may lack an entry.
                    of_records = isinstance(data, Dataset) or id(data) in self._wrapped
                    if watching and (item is not None or not of_records):
                        unanswered.pop(key, None)
                    gave = item is not None and (of_records or not np.isscalar(item))
                    if watching and gave and id(data) in self._stores:
                        back = len(data) if number < 0 and isinstance(data, Sized) else 0
                        entries.append((data, kind, hash(number + back), is_pair(item)))
                    if traced:
                        below = inner.pop()
                        origin = below[0] if len(below) == 1 else origin_of(data, number, item)
                        inner[-1] += [origin] if origin else []

            return read

        with ExitStack() as stack:
            stack.callback(lambda: self._forget() if detours else None)
            for kind in self._methods:
                stack.callback(setattr, kind, "__getitem__", method := vars(kind)["__getitem__"])
                kind.__getitem__ = watched(kind, method)
            yield detours
        if trail:
            trail.add(inner[0][0] if inner[0] else None, entries)


def _wrapped_by(value: Any) -> Sequence[Any]:
    """What one of torch's wrappers takes for Datasets, whatever their class."""
    if Subset in (bases := type(value).__mro__):
        return [getattr(value, "dataset", None)]
    return getattr(value, "datasets", ()) if ConcatDataset in bases else ()


def _gives_items(kind: type) -> bool:
    is_sequence = is_users(kind) and hasattr(kind, "__len__") and not issubclass(kind, Mapping)
    return Dataset in kind.__mro__ or is_sequence


def _number(index: Any) -> Any:
    try:
        return operator.index(index)
    except TypeError:
        return None


class EarlierReads:
    """Finds the items that would differ if their Dataset had read nothing before them.

    Make it before the first read. Putting the state back after every read would hide the fault:
    each record would then get the first id.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        self._sizes = list(map(len, sources))
        same: dict[Any, Any] = {}  # One object for each variable, however many sources name it.
        self._parts = [
            [same.setdefault((id(p[0]), p[1]), p) if type(p) is tuple else p for p in parts]
            for parts in map(changeable, sources)
        ]
        self._first = Snapshot([part for parts in self._parts for part in parts])
        self._stores = [[p for p in parts if isinstance(p, CONTAINERS)] for parts in self._parts]
        self._lengths: tuple[int, list[int]] = -1, []
        self._growths, self._suspects = Counter[int](), set[tuple[int, int]]()

    def note(self, holder: int, index: int) -> None:
        """Call it after each read. The first few that add to a container will be repeated."""
        stores, (last, before) = self._stores[holder], self._lengths
        self._lengths = holder, (now := list(map(len, stores)))
        if last == holder and now != before:
            for k in np.flatnonzero(np.not_equal(now, before)):
                self._growths[id(stores[k])] += 1
                if self._growths[id(stores[k])] <= _GROWTHS:
                    self._suspects.add((holder, index))

    def dependent(self, is_same: Callable[[int, int], bool]) -> tuple[int, int] | None:
        """A holder and an index whose item is not the same from the first state."""
        changed = self._first.changed()
        for holder, (parts, size) in enumerate(zip(self._parts, self._sizes, strict=True)):
            if size and not changed.isdisjoint(map(id, parts)):
                spread = np.linspace(0, size - 1, _SPREAD, dtype=int).tolist()
                self._suspects.update((holder, index) for index in spread)
        for place in sorted(self._suspects):
            last = Snapshot(parts := self._parts[place[0]])
            self._first.restore(parts)
            try:
                if not is_same(*place):
                    self._first.restore()  # Or a second try would start from what this one left.
                    return place
            except Exception:  # The first state may hold a file that is closed by now.
                last.restore()
        return None
