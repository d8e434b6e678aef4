"""Which records a private loader draws from: whose they are, and what has been done with them."""

import gc
import weakref
from collections.abc import Sized
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from opacus.data_loader import DPDataLoader
from opacus.utils.batch_memory_manager import BatchSplittingSampler
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils import data
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core.errors import UnaccountableLoop
from privacy.ledger import Ledger
from privacy.opacus_bridge import copies
from privacy.opacus_bridge.constants import Constants
from privacy.opacus_bridge.generators import reachable
from privacy.subsets import base_rows, identity

_FROM_DATA_LOADER = DPDataLoader.from_data_loader.__func__
_ACCOUNTS: "weakref.WeakKeyDictionary[Ledger, Account]" = weakref.WeakKeyDictionary()
_FILES: dict[Path | None, "Account"] = {}  # For a ledger that is opened again.
_TRAINED = WeakIdKeyDictionary()  # By what holds records: the places in it, for each start.
_LENGTH_READ = WeakIdKeyDictionary()  # The batch samplers whose true length the program has had.
IMPORT_FIRST = "import privacy.opacus_bridge before you call make_private"


@dataclass
class Account:
    """What this process knows of one ledger.

    By a data set's `identity`, `claims` has each client's rows of it. `loops` has each client's
    latest.
    """

    claims: dict[int, tuple[object, dict[int, Any]]] = field(default_factory=dict)
    loops: dict[int, Constants] = field(default_factory=dict)

    @classmethod
    def of(cls, ledger: Ledger) -> "Account":
        if ledger not in _ACCOUNTS:
            continued = ledger.path and ledger.charges
            _ACCOUNTS[ledger] = _FILES.get(ledger.path, cls()) if continued else cls()
            if ledger.path:
                _FILES[ledger.path] = _ACCOUNTS[ledger]
        return _ACCOUNTS[ledger]


class Records:
    """The records of a data set, known by their places in the objects and memory that hold them."""

    def __init__(self, dataset: Any) -> None:
        self._start: copies.Marks = frozenset()
        self._places: list[tuple[Any, Any]] = []
        for base, runs in base_rows([dataset]):
            rows = np.concatenate(runs)
            # A list cannot be watched, so its first record stands for it.
            holders = tree_leaves(base[:1]) if type(base) in (list, tuple) else [base]
            self._places += [(each, rows) for each in holders if type(each).__weakrefoffset__]
            for each in record_tensors(base):  # Another data set may be made of the same tensors.
                if len(each) == len(base) and rows.dtype.kind == "i" and not each.is_sparse:
                    first = each.storage_offset()
                    self._places.append((each.untyped_storage(), first + rows * each.stride(0)))

    def begin(self, model: Any, *, afresh: bool) -> None:
        """Mark the weights before the first step, which may have been loaded until then.

        A run that starts `afresh` may not have weights that an earlier one took from these records.
        """
        if not self._places:
            return
        self._start = copies.marks(model.parameters())
        copied = copies.copied_among(self._start) if afresh else frozenset()
        earlier = [
            start
            for holder, places in (self._places if copied else ())
            for start, theirs in _TRAINED.get(holder, {}).items()
            if np.isin(places, theirs).any()
        ]
        if earlier and copied.difference(*earlier):
            raise UnaccountableLoop(
                "these records have been trained on under another budget, and this model's weights "
                "were copied or loaded, so they may hold that run's spend. Attach one and the "
                "same Ledger(budget) in every round. To keep a separate account, pass a new Ledger"
            )

    def note_step(self) -> None:
        copies.note_step()
        while self._places:
            holder, places = self._places.pop()
            runs = _TRAINED.setdefault(holder, {})
            runs[self._start] = np.union1d(runs.get(self._start, places), places)


def from_data_loader(cls: Any, data_loader: Any, *args: Any, **options: Any) -> Any:
    """Opacus's own drops the loader's sampler, and draws from the whole data set."""
    made, source = _FROM_DATA_LOADER(cls, data_loader, *args, **options), data_loader.batch_sampler
    made.batch_sampler._source = getattr(source, "_source", source)
    if was_length_read(source):
        note_length_read(made.batch_sampler)
    return made


def note_length_read(sampler: Any) -> None:
    if type(sampler).__weakrefoffset__:
        _LENGTH_READ[sampler] = None


def was_length_read(sampler: Any) -> bool:
    """Whether the program has had the true length of this sampler, or of the one it replaces."""
    return sampler in _LENGTH_READ or getattr(sampler, "_source", None) in _LENGTH_READ


def check_source(sampler: Any, dataset: Any) -> None:
    """Refuse draws of records which the loader that was given to `make_private` left out."""
    if hasattr(sampler, "_source"):
        sources = [sampler._source]
    else:  # It was made before the bridge was imported, from a loader that may still be there.
        loaders = (each for each in gc.get_objects() if type(each) is data.DataLoader)
        sources = [each.batch_sampler for each in loaders if each.dataset is dataset]
        steps = round(1 / sampler.sample_rate)  # Any loader of this length may have been the one.
        sources = [each for each in sources if isinstance(each, Sized) and len(each) == steps]
    if not all(_covers(each, len(dataset)) for each in sources):
        raise UnaccountableLoop(
            "the loader given to make_private has a sampler that leaves records out. Opacus "
            "ignores it, and would train on them too. Give it Subset(data, rows) and no sampler"
            + (
                ""
                if hasattr(sampler, "_source")
                else f". If that is another loader, {IMPORT_FIRST}"
            )
        )


def _covers(batches: Any, size: int) -> bool:
    sampler: Any = batches.sampler if type(batches) is data.BatchSampler else batches
    if sampler is None or isinstance(
        sampler, UniformWithReplacementSampler | BatchSplittingSampler
    ):
        return True
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return len(sampler.data_source) >= size
    if type(sampler) is data.WeightedRandomSampler:
        return int(sampler.weights.count_nonzero()) >= size
    return len({int(row) for rows in sampler for row in np.ravel(rows)}) >= size


def claim(ledger: Ledger, client: int, dataset: Any) -> None:
    """Note that this client pays for these records, or refuse if another client does."""
    if len(ledger) == 1:
        return
    claims = Account.of(ledger).claims
    mine = [(base, identity(base), np.concatenate(runs)) for base, runs in base_rows([dataset])]
    for _, key, rows in mine:
        for other, theirs in claims.get(key, (None, {}))[1].items():
            if other != client and np.isin(rows, theirs).any():
                raise UnaccountableLoop(
                    f"clients {ledger.name(other)!r} and {ledger.name(client)!r} would train on "
                    "the same records, and each would pay for only a part of their use. Give each "
                    "client a Subset of its own rows, or charge all steps to one client"
                )
    if ledger.total is not None:
        claim(ledger.total, client, dataset)
    for base, key, rows in mine:
        if key == id(base) and key not in claims:
            try:
                claims[key] = weakref.finalize(base, claims.pop, key), {}
            except TypeError:  # A list cannot be watched. While it is held, no other gets its id.
                claims[key] = base, {}
        held = claims.setdefault(key, (None, {}))[1]
        held[client] = np.union1d(held.get(client, rows), rows)


def record_tensors(dataset: Any) -> list[torch.Tensor]:
    """The tensors in a data set that have a row for each of its items, or of a data set in it."""
    bases = [base for base, _ in base_rows([dataset])]
    firsts = [base[:1] for base in bases if isinstance(base, list | tuple)]
    found = reachable(*bases, *tree_leaves(firsts))
    inner = (each for each in found if issubclass(type(each), data.Dataset))
    lengths = set()
    for each in *bases, *inner:
        with suppress(TypeError, NotImplementedError):
            lengths.add(len(each))
    tensors = [each for each in found if type(each) is torch.Tensor]
    whole = [each if each.ndim and len(each) in lengths else each._base for each in tensors]
    return [each for each in whole if each is not None and each.ndim and len(each) in lengths]
