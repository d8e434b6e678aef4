"""Secret Poisson draws, and which of them each batch came from as it is handed to the loop.

A sampler runs ahead of the loop when workers prefetch, so its own position says nothing.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from opacus.utils.batch_memory_manager import BatchSplittingSampler
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import DataLoader, default_collate

from privacy.core.errors import UnaccountableLoop
from privacy.core.randomness import Streams
from privacy.opacus_bridge import generators, random_rows
from privacy.opacus_bridge.constants import Constants
from privacy.opacus_bridge.tracing import VOUCH, Trace

T = TypeVar("T")

_SAMPLERS: "weakref.WeakSet[WatchedSampler]" = weakref.WeakSet()


@dataclass(eq=False)
class Draw:
    """One Poisson sample of the records."""

    rate: float


@dataclass(eq=False)
class _Epoch:
    """One pass over a loader. `coming` holds the batches that are drawn but not yet handed over."""

    most_rows: int | None
    coming: deque["Batch"] = field(default_factory=deque)
    trained: bool = False
    skipped: bool = False
    ended: bool = False


class Batch(NamedTuple):
    """A draw, or one of the `pieces` into which `BatchMemoryManager` cut it."""

    epoch: _Epoch
    draw: Draw
    rows: int
    pieces: int
    trace: Trace


class WatchedSampler(UniformWithReplacementSampler):
    """Opacus's Poisson sampler, with the batches that await a step."""

    sample_rate: float
    dataset: object
    vouched: bool
    on_delivery: Callable[[], None]
    _waiting: list[Batch]
    _epoch: _Epoch | None = None  # The pass whose iterator is asking for draws just now.
    _stepped = False
    _chose = False  # Whether the loop has dropped a batch for what it held.
    constants: Constants

    @classmethod
    def of(cls, loader: DataLoader[Any], *, vouched: bool) -> "WatchedSampler":
        """Start watching this loader's sampler, or refuse a loader that has no Poisson draws."""
        sampler = _inner_sampler(loader)
        if type(sampler) not in (UniformWithReplacementSampler, cls):
            raise UnaccountableLoop(
                "the loader does not make Poisson draws in one process: pass the one that "
                "make_private returns with poisson_sampling=True"
            )
        _check_collate(loader, vouched=vouched)
        if sampler not in _SAMPLERS:
            sampler.__class__ = cls  # A loader does not let its sampler be replaced.
            sampler.dataset, sampler._waiting, sampler.constants = loader.dataset, [], Constants()
            loader._iterator = None  # Persistent workers that have started are not watched.
            _SAMPLERS.add(sampler)
        sampler.vouched = vouched
        return sampler

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(len(self)):
            draw = Draw(min(float(self.sample_rate), 1))
            coins = Streams().bernoulli(draw.rate, np.array([self.num_samples]))
            rows = np.flatnonzero(coins).tolist()
            if (epoch := self._epoch) is not None:
                count = max(1, math.ceil(len(rows) / (epoch.most_rows or math.inf)))
                for size in map(len, np.array_split(rows, count)):
                    trace = Trace(size, self.constants)
                    epoch.coming.append(Batch(epoch, draw, size, count, trace))
            yield rows

    @property
    def current(self) -> Trace | None:
        """The trace of the latest batch, until its loss has been checked."""
        return next((b.trace for b in self._waiting[-1:] if not b.trace.checked), None)

    def take(self, rows: Sequence[int]) -> list[Batch]:
        """The latest batches, which must have so many rows. No other step can use them.

        Looking at a batch without training is harmless. Training on only some batches of a pass is
        not, since the choice may follow what they hold, and then the draws are not Poisson.
        """
        waiting, self._waiting = self._waiting, []
        if len(waiting) < len(rows):
            raise UnaccountableLoop(
                "each backward pass needs a fresh batch, just delivered by the loader that "
                "make_private returned. Do not repeat or store batches, or use another loader"
            )
        passed_over, taken = waiting[: -len(rows)], waiting[-len(rows) :]
        self.pass_over(passed_over)
        chose, self._chose = self._chose, False
        if chose or any(b.epoch.skipped for b in taken):
            raise UnaccountableLoop(
                "a batch was delivered and never stepped on. Step on every batch of a pass, "
                "small and empty ones too, before fetching the next. To break off a pass, do so "
                "after a step or before looking at the batch"
            )
        for batch, found in zip(taken, rows, strict=True):
            if batch.rows != found:
                raise UnaccountableLoop(
                    f"{found} gradients were clipped for a batch of {batch.rows} records. Train on "
                    "the whole batch just delivered, with one row per record: keep tokens out of "
                    "the batch axis, check batch_first, and split only by BatchMemoryManager"
                )
            batch.epoch.trained = self._stepped = True
        return taken

    def pass_over(self, batches: list[Batch]) -> None:
        """Note batches that will never be stepped on, and whether the loop may have chosen them."""
        for epoch, _, rows, _, trace in batches:
            epoch.skipped = True
            if epoch.trained:  # A loop may break off with a batch in hand that it has not seen.
                self._chose |= epoch.ended or trace.counted or trace.escape is not None
            else:  # It may look at a batch, but not draw again in place of one of the wrong size.
                only_counted = self._stepped and trace.counted and not (trace.used or trace.escape)
                self._chose |= epoch.ended or only_counted or not rows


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
        try:
            batch = self._drawing(self._batches.__next__)
        except StopIteration:
            epoch.ended = True
            if not epoch.trained:  # The pass was for something else, such as evaluation.
                sampler._waiting = [b for b in sampler._waiting if b.epoch is not epoch]
            raise
        except BaseException:
            epoch.skipped = True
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
            self._random_rows.end()

    def _drawing(self, action: Callable[[], T]) -> T:
        random_rows.close()
        generators.reseed()
        self._sampler._epoch = self._epoch
        try:
            return action()
        finally:
            self._sampler._epoch = None


def iterate(loader: DataLoader[Any], start: Callable[[], Any]) -> Any:
    """The iterator that `start` makes for `loader`, watched if its sampler is."""
    sampler = _inner_sampler(loader)
    if type(sampler) is WatchedSampler and sampler in _SAMPLERS:
        _check_collate(loader, vouched=sampler.vouched)  # A new loader may share the sampler.
        epoch = _Epoch(getattr(loader.batch_sampler, "max_batch_size", None))
        return _Deliveries(sampler, epoch, partial(_start_secretly, loader, start, sampler.vouched))
    for watched in list(_SAMPLERS):
        if watched.dataset is loader.dataset:  # These batches are private too, and not traced.
            watched.constants.read = True
            if not isinstance(sampler, UniformWithReplacementSampler):
                watched.pass_over(watched._waiting)
                watched._waiting = []  # The next batch may not be a Poisson draw.
    return start()


def _check_collate(loader: DataLoader[Any], *, vouched: bool) -> None:
    if getattr(loader.collate_fn, "rand_on_empty", False):
        raise UnaccountableLoop("rand_on_empty adds a random record to empty draws: turn it off")
    collate: Any = loader.collate_fn
    while inner := getattr(collate, "wrapped_collator_fn", None) or getattr(
        collate, "keywords", {}
    ).get("collate_fn"):  # Opacus's wrapper for empty draws is a partial before version 1.6.
        collate = inner
    if collate is not default_collate and not vouched:
        raise UnaccountableLoop(
            "a collate_fn sees the whole batch, and padding to its longest record lets that "
            "record change the others. Pad each record to a fixed length in the data set, and "
            f"use the default collate_fn. {VOUCH}"
        )


def _start_secretly(loader: DataLoader[Any], start: Callable[[], Any], vouched: bool) -> Any:
    """An iterator that makes each batch by `generators.fetch`, here or in its workers."""
    init = loader.worker_init_fn
    loader.worker_init_fn = partial(generators.start_worker, init, vouched)
    try:
        batches = start()
    finally:
        loader.worker_init_fn = init
    if (fetcher := getattr(batches, "_dataset_fetcher", None)) is not None:
        fetcher.fetch = partial(generators.fetch, fetcher, vouched)
    return batches


def _inner_sampler(loader: DataLoader[Any]) -> Any:
    sampler: Any = getattr(loader, "batch_sampler", None)
    return sampler.sampler if type(sampler) is BatchSplittingSampler else sampler
