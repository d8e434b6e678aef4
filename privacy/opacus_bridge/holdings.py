"""Which records a private loader draws from: whose they are, and the tensors that hold them."""

import gc
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from opacus.data_loader import DPDataLoader
from opacus.utils.batch_memory_manager import BatchSplittingSampler
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils import data
from torch.utils._pytree import tree_leaves

from privacy.core.errors import UnaccountableLoop
from privacy.ledger import Ledger
from privacy.opacus_bridge.generators import reachable
from privacy.subsets import base_rows

_FROM_DATA_LOADER = DPDataLoader.from_data_loader.__func__
_Claims = dict[int, tuple[object, dict[int, Any]]]  # By a data set's id: each client's rows of it.
_CLAIMS: "weakref.WeakKeyDictionary[Ledger, _Claims]" = weakref.WeakKeyDictionary()
_FILES: dict[Path | None, _Claims] = {}  # For a ledger that is opened again.


def from_data_loader(cls: Any, data_loader: Any, *args: Any, **options: Any) -> Any:
    """Opacus's own drops the loader's sampler, and draws from the whole data set."""
    made, source = _FROM_DATA_LOADER(cls, data_loader, *args, **options), data_loader.batch_sampler
    made.batch_sampler._source = getattr(source, "_source", source)
    return made


def check_source(sampler: Any, dataset: Any) -> None:
    """Refuse draws of records which the loader that was given to `make_private` left out."""
    if hasattr(sampler, "_source"):
        sources = [sampler._source]
    else:  # It was made before the bridge was imported, from a loader that may still be there.
        loaders = (each for each in gc.get_objects() if type(each) is data.DataLoader)
        sources = [each.batch_sampler for each in loaders if each.dataset is dataset]
    if sources and not any(_covers(each, len(dataset)) for each in sources):
        raise UnaccountableLoop(
            "the loader given to make_private has a sampler that leaves records out. Opacus "
            "ignores it, and would train on them too. Give it Subset(data, rows) and no sampler"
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
    if ledger not in _CLAIMS:
        continued = ledger.path and ledger.charges
        _CLAIMS[ledger] = _FILES.get(ledger.path, {}) if continued else {}
        if ledger.path:
            _FILES[ledger.path] = _CLAIMS[ledger]
    claims, mine = _CLAIMS[ledger], [(d, np.concatenate(runs)) for d, runs in base_rows([dataset])]
    for base, rows in mine:
        for other, theirs in claims.get(id(base), (None, {}))[1].items():
            if other != client and np.isin(rows, theirs).any():
                raise UnaccountableLoop(
                    f"clients {ledger.name(other)!r} and {ledger.name(client)!r} would train on "
                    "the same records, and each would pay for only a part of their use. Give each "
                    "client a Subset of its own rows, or charge all steps to one client"
                )
    if ledger.total is not None:
        claim(ledger.total, client, dataset)
    for base, rows in mine:
        if id(base) not in claims:
            try:
                claims[id(base)] = weakref.finalize(base, claims.pop, id(base)), {}
            except TypeError:  # A list cannot be watched. While it is held, no other gets its id.
                claims[id(base)] = base, {}
        held = claims[id(base)][1]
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
