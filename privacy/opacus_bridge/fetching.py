"""Makes each private batch from records that were read and collated one at a time.

`__getitems__` or a `collate_fn` could otherwise pad to the longest record, or mix records.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from opacus import data_loader
from torch import Tensor
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import collate
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import generators
from privacy.opacus_bridge.tracing import ONE_BY_ONE


def start(loader: DataLoader[Any], iterate: Callable[[], Any]) -> Any:
    """An iterator that makes each batch by `_fetch`, here or in its workers."""
    init = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, init)
    try:
        batches = iterate()
    finally:
        loader.worker_init_fn = init
    if (fetcher := getattr(batches, "_dataset_fetcher", None)) is not None:
        fetcher.fetch = partial(_fetch, fetcher)
    return batches


def _start_worker(init: Callable[[int], None] | None, worker: int) -> None:
    if init is not None:
        init(worker)
    _MapDatasetFetcher.fetch = _fetch  # type: ignore[method-assign]


def _fetch(fetcher: Any, rows: Any) -> Any:
    """A batch, made with secret seeds in all the generators that the data set reaches."""
    several = getattr(fetcher.dataset, "__getitems__", None)
    for _ in range(2):  # A data set may make its generator when it is first used.
        generators.find(fetcher)
        generators.reseed()
        try:
            items = [several([row])[0] if several else fetcher.dataset[row] for row in rows]
            batch = _collated(fetcher.collate_fn, items)
        finally:
            more = generators.find(fetcher)
        if not more:
            break
    return batch


def _collated(function: Any, items: list[Any]) -> Any:
    while getattr(getattr(function, "func", function), "__module__", "") == data_loader.__name__:
        keywords = getattr(function, "keywords", None)  # Opacus's wrapper is a partial before 1.6.
        function = keywords["collate_fn"] if keywords else function.wrapped_collator_fn
    if function is default_collate or len(items) == 1:
        return function(items)
    batches = [function([item]) for item in items]
    try:
        return collate(batches, collate_fn_map={(Tensor, str, bytes): _joined})
    except (TypeError, RuntimeError) as error:
        raise UnaccountableLoop(
            "the collate_fn gets one record at a time, since padding to the longest would let that "
            "record change the others. Its results must be tensors of one shape, with one row, in "
            f"a tuple, list or mapping. Pad to a fixed length. {ONE_BY_ONE}"
        ) from error


def _joined(parts: list[Any], **_: Any) -> Tensor:
    if not all(isinstance(part, Tensor) and part.shape[:1] == (1,) for part in parts):
        raise TypeError("a part is not a tensor with one row")
    return torch.cat(parts)
