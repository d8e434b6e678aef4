"""Secret Poisson draws, and which of them each batch came from as it is handed to the loop.

A sampler runs ahead of the loop when workers prefetch, so its own position says nothing.

How many batches a draw gives is public, and none is empty. A batch that is too short is padded with
rows whose gradients are dropped.
"""

import math
import sys
import warnings
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from opacus.utils.batch_memory_manager import BatchSplittingSampler
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from scipy.stats import binom
from torch.utils.data import DataLoader

from privacy.core.errors import UnaccountableLoop
from privacy.core.randomness import Streams
from privacy.opacus_bridge import fetching, generators, holdings, random_rows
from privacy.opacus_bridge.constants import Constants
from privacy.opacus_bridge.tracing import Trace
from privacy.subsets import base_rows, repeats

T = TypeVar("T")

_SAMPLERS: "weakref.WeakSet[WatchedSampler]" = weakref.WeakSet()
_MARGIN = 1.1  # The pieces of a draw have room for so many times the public count of the records.
_OVERFLOW = 1e-20  # The most chance that a draw does not fit in them.
_SHUFFLED = (
    "the data set is a shuffled Subset, as from random_split. Epsilon covers its items, but not "
    "the data before the split, where one more record moves many others. Split by each record's id"
)


@dataclass(eq=False)
class Draw:
    """One Poisson sample of the records."""

    rate: float


@dataclass(eq=False)
class _Epoch:
    """One pass over a loader. `coming` holds the batches that are drawn but not yet handed over."""

    coming: deque["Batch"] = field(default_factory=deque)
    trained: bool = False
    skipped: bool = False
    ended: bool = False


class Batch(NamedTuple):
    """A draw, or one of the `pieces` into which `BatchMemoryManager` cut it."""

    epoch: _Epoch
    draw: Draw
    pieces: int
    trace: Trace


class WatchedSampler(UniformWithReplacementSampler):
    """Opacus's Poisson sampler, with the batches that await a step."""

    sample_rate: float
    dataset: object
    public_count: int | None = None
    on_delivery: Callable[[], None]
    held: Callable[[], int]  # How many backward passes have gradients that await the next one's.
    _waiting: list[Batch]
    _epoch: _Epoch | None = None  # The pass whose iterator is asking for draws just now.
    _stepped = False
    _chose = False  # Whether the loop has dropped a batch for what it held.
    constants: Constants

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "WatchedSampler":
        """Start watching this loader's sampler, or refuse a loader that has no Poisson draws."""
        sampler = _inner_sampler(loader)
        if type(sampler) not in (UniformWithReplacementSampler, cls):
            raise UnaccountableLoop(
                "the loader does not make Poisson draws in one process: pass the one that "
                "make_private returns with poisson_sampling=True"
            )
        _check_loader(loader)
        if sampler not in _SAMPLERS:
            holdings.check_source(sampler, loader.dataset)
            parts = (rows for _, parts in base_rows([loader.dataset]) for rows in parts)
            if any((rows[1:] < rows[:-1]).any() for rows in parts):
                warnings.warn(_SHUFFLED, stacklevel=4)
            sampler.__class__ = cls  # A loader does not let its sampler be replaced.
            sampler.dataset, sampler._waiting, sampler.constants = loader.dataset, [], Constants()
            loader._iterator = None  # Persistent workers that have started are not watched.
            _SAMPLERS.add(sampler)
        return sampler

    def __iter__(self) -> Iterator[list[int]]:
        return (rows for (rows,) in self.draws(None))

    def pieces(self, most: int) -> int:
        """The public number of pieces in each draw, if one may have at `most` so many rows."""
        count = math.ceil(_MARGIN * self.public_count) if self.public_count else self.num_samples
        return max(1, math.ceil(self._longest_draw(count) / most))

    def _longest_draw(self, records: int) -> int:
        """By bisection, because SciPy's `isf` gives up below a chance of 1e-16."""
        longer = binom(records, min(self.sample_rate, 1)).sf
        return bisect_left(range(records), True, key=lambda rows: longer(rows) <= _OVERFLOW)

    def draws(self, most: int | None) -> Iterator[list[list[int]]]:
        """The rows of each piece of each draw. With no limit on their size, there is one piece."""
        count = self.pieces(most) if most else 1
        if most and self._longest_draw(self.num_samples) > count * most:
            raise UnaccountableLoop(
                f"the data set is too far above records={self.public_count} for its draws to fit "
                "in BatchMemoryManager's batches. Pass a public count that is not too low"
            )
        for _ in range(len(self)):
            draw, streams = Draw(min(float(self.sample_rate), 1)), Streams()
            rows = np.flatnonzero(streams.bernoulli(draw.rate, np.array([self.num_samples])))
            pieces = _dealt(rows.tolist(), count, most, streams) if most else [rows.tolist()]
            if (epoch := self._epoch) is not None:
                for piece in pieces:
                    trace = self._pad(piece, most or math.inf, streams, whole=count == 1)
                    epoch.coming.append(Batch(epoch, draw, count, trace))
            yield pieces

    def _pad(self, rows: list[int], most: float, streams: Streams, *, whole: bool) -> Trace:
        """Lengthen a batch that a model might not take, and return its trace.

        A number that follows the size is found out when the size changes. That of a full batch
        never would, so it gets one more row after a step that brought new numbers.
        """
        drawn = len(rows)
        full = whole and self.sample_rate >= 1 and bool(self.public_count)
        size = min(max(2, drawn + (full and self.constants.changing)), most)
        rows += [rows[-1] if rows else streams.below(0, self.num_samples)] * int(size - drawn)
        telling = full and drawn != self.public_count
        return Trace(len(rows), drawn, self.constants, telling)

    @property
    def current(self) -> Trace | None:
        """The trace of the latest batch, until its loss has been checked."""
        return next((b.trace for b in self._waiting[-1:] if not b.trace.checked), None)

    def check_begun(self, held: int) -> None:
        """Refuse a loop that has trained on a batch, or seen its loss, and then left out the step.

        Whether it does so can follow the records, even if the batch is the only one of its pass.
        """
        begun = self.constants.begun
        passes = sum(bool(trace.checked) for trace in begun)
        if passes > held or any(trace.escape and not trace.checked for trace in begun):
            begun.clear()
            raise UnaccountableLoop(
                "a batch was trained on and never stepped on, which may follow its values. Step on "
                "every batch, even if its loss is not finite: such records contribute zero. Run "
                "any forward pass that is not for a step under torch.no_grad()"
            )

    def take(self, rows: Sequence[int]) -> list[Batch]:
        """The latest batches, which must have so many rows. No other step can use them.

        Looking at a batch without training is harmless. Training on only some batches of a pass is
        not, since the choice may follow what they hold, and then the draws are not Poisson.
        """
        waiting, self._waiting = self._waiting, []
        if self.constants.failed:
            raise UnaccountableLoop(
                "a batch failed to load, so the number of steps would show a faulty record. Mend "
                "the data set or leave that record out, and start again with a new model"
            )
        if len(waiting) < len(rows):
            raise UnaccountableLoop(
                "each backward pass needs a fresh batch, just delivered by the loader that "
                "make_private returned. Do not repeat or store batches, or use another loader"
            )
        passed_over, taken = waiting[: -len(rows)], waiting[-len(rows) :]
        taken.sort(key=lambda batch: batch.trace.checked)  # The order of their gradients.
        self.constants.begun -= {batch.trace for batch in taken}
        self.check_begun(0)
        self.constants.begun.clear()
        self.pass_over(passed_over)
        chose, self._chose = self._chose, False
        if chose or any(b.epoch.skipped for b in taken):
            raise UnaccountableLoop(
                "a batch was delivered and never stepped on. Step on every batch of a pass, "
                "small ones too, before fetching the next. To break off a pass, do so "
                "after a step or before looking at the batch"
            )
        for batch, found in zip(taken, rows, strict=True):
            if batch.trace.records != found:
                raise UnaccountableLoop(
                    f"{found} gradients were clipped for a batch of {batch.trace.records}. Train "
                    "on the whole batch just delivered, with one row per record: keep tokens out "
                    "of the batch axis, check batch_first, and split only by BatchMemoryManager"
                )
            batch.epoch.trained = self._stepped = True
        return taken

    def pass_over(self, batches: list[Batch]) -> None:
        """Note batches that will never be stepped on, and whether the loop may have chosen them."""
        for epoch, *_, trace in batches:
            epoch.skipped = True
            if epoch.trained:  # A loop may break off with a batch in hand that it has not seen.
                self._chose |= epoch.ended or trace.counted or trace.escape is not None
            else:  # It may look at a batch, but not draw again in place of one of the wrong size.
                only_counted = self._stepped and trace.counted and not (trace.used or trace.escape)
                self._chose |= epoch.ended or only_counted


def _dealt(rows: list[int], count: int, most: int, streams: Streams) -> list[list[int]]:
    """Give each record a secret, uniformly random free slot in `count` pieces of `most` slots.

    The law of the others' slots is the same with or without one more record. So whatever the loop
    does once for each piece, that record changes only its own term.
    """
    pieces, taken = [list[int]() for _ in range(count)], set[int]()
    for row in rows:
        while (slot := streams.below(0, max(count * most, len(rows)))) in taken:
            pass
        taken.add(slot)
        pieces[slot % count].append(row)
    return pieces


def split(manager: BatchSplittingSampler, original: Callable[[], Any]) -> Iterator[list[int]]:
    """The batches of a `BatchMemoryManager`, each announced to its optimizer."""
    if not _is_watched(manager.sampler):
        yield from original()
        return
    for pieces in manager.sampler.draws(manager.max_batch_size):
        for place, rows in enumerate(pieces, 1):
            manager.optimizer.signal_skip_step(do_skip=place < len(pieces))
            yield rows


def split_length(manager: BatchSplittingSampler, original: Callable[[], int]) -> Any:
    if not _is_watched(sampler := manager.sampler):
        return original()
    return len(sampler) * sampler.pieces(manager.max_batch_size)


class _Deliveries:
    """A loader's iterator that tells its sampler of each batch it hands over."""

    _random_rows: random_rows.RandomRows | None = None

    def __init__(self, sampler: WatchedSampler, epoch: _Epoch, start: Callable[[], Any]) -> None:
        self._sampler, self._epoch = sampler, epoch
        self._batches = self._drawing(start)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        sampler, epoch = self._sampler, self._epoch
        if sampler.constants.begun:
            generators.reseed()
            sampler.check_begun(sampler.held())
        try:
            batch = self._drawing(self._batches.__next__)
        except StopIteration:
            epoch.ended = True
            if not epoch.trained:  # The pass was for something else, such as evaluation.
                sampler._waiting = [b for b in sampler._waiting if b.epoch is not epoch]
            raise
        except BaseException as error:
            epoch.skipped = True
            sampler.constants.failed |= sampler.constants.trained and isinstance(error, Exception)
            raise
        if epoch.coming:
            sampler._waiting.append(epoch.coming.popleft())
            sampler.on_delivery()
            trace = sampler._waiting[-1].trace
            batch = trace.start(batch)
            self._random_rows = random_rows.RandomRows(trace)
        return batch

    def __del__(self) -> None:
        if self._random_rows is not None:
            if self._random_rows.is_open():  # The loop has left a batch with no step.
                generators.reseed()
            self._random_rows.end()

    def _drawing(self, action: Callable[[], T]) -> T:
        random_rows.close()
        self._sampler._epoch = self._epoch
        try:
            return action()
        finally:
            self._sampler._epoch = None
            generators.reseed()


def iterate(loader: DataLoader[Any], start: Callable[[], Any]) -> Any:
    """The iterator that `start` makes for `loader`, watched if its sampler is."""
    sampler = _inner_sampler(loader)
    if _is_watched(sampler):
        random_rows.close()  # These checks read records, which is no use of an earlier batch.
        _check_loader(loader)  # A new loader may share the sampler.
        sampler.constants.note_data(holdings.record_tensors(loader.dataset))
        return _Deliveries(sampler, _Epoch(), partial(fetching.start, loader, start))
    for watched in list(_SAMPLERS):
        if watched.dataset is loader.dataset:  # These batches are private too, and not traced.
            watched.constants.read = True
            if not isinstance(sampler, UniformWithReplacementSampler):
                watched.pass_over(watched._waiting)
                watched._waiting = []  # The next batch may not be a Poisson draw.
    return start()


def length(loader: DataLoader[Any], original: Callable[[], int]) -> int:
    """`len(loader)`, which follows the true number of records until there is a public count."""
    sampler, caller = _inner_sampler(loader), str(sys._getframe(2).f_globals.get("__name__"))
    if not (caller.startswith("opacus.") or getattr(sampler, "public_count", None)):
        holdings.note_length_read(sampler)
    return original()


def _is_watched(sampler: Any) -> bool:
    return type(sampler) is WatchedSampler and sampler in _SAMPLERS


def _check_loader(loader: DataLoader[Any]) -> None:
    if repeats([loader.dataset]):
        raise UnaccountableLoop(
            "a Subset or ConcatDataset holds a record more than once, and each copy would be "
            "clipped apart. Keep one copy, and make more passes or weight its loss by a public "
            "constant"
        )


def _inner_sampler(loader: DataLoader[Any]) -> Any:
    sampler: Any = getattr(loader, "batch_sampler", None)
    return sampler.sampler if type(sampler) is BatchSplittingSampler else sampler
