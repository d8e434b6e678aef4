"""Tells a fresh model from one whose weights may come from an earlier run on the same records.

An average of weights has no trace. But it gets into a model by `load_state_dict`, or by a deep copy
of an older model, and it differs from the weights with which the earlier runs started.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from privacy.opacus_bridge.constants import fingerprint
from privacy.opacus_bridge.holdings import record_tensors
from privacy.opacus_bridge.tracing import note_copy
from privacy.subsets import base_rows

_COPIED = WeakIdKeyDictionary()  # The parameters that took their values from elsewhere.
_NEW = WeakIdKeyDictionary()  # Those that were made since the last noised step.
_RUNS = WeakIdKeyDictionary()  # By what holds records: the places in it that each start was for.


class Run(NamedTuple):
    """The weights with which a model starts, and the records that it is to train on."""

    start: frozenset[Hashable]
    copied: frozenset[Hashable]
    places: list[tuple[Any, Any]]

    @classmethod
    def of(cls, model: nn.Module, dataset: Any) -> "Run":
        marks = {p: _sample(p) for p in model.parameters()}
        copied = frozenset(mark for p, mark in marks.items() if p in _COPIED)
        places = []
        for base, runs in base_rows([dataset]):
            rows = np.concatenate(runs)
            # A list cannot be watched, so its first record stands for it.
            holders = tree_leaves(base[:1]) if type(base) in (list, tuple) else [base]
            places += [(each, rows) for each in holders if type(each).__weakrefoffset__]
            for each in record_tensors(base):  # Another data set may be made of the same tensors.
                if len(each) == len(base) and rows.dtype.kind == "i" and not each.is_sparse:
                    first = each.storage_offset()
                    places.append((each.untyped_storage(), first + rows * each.stride(0)))
        return cls(frozenset(marks.values()), copied, places)

    def continues_another(self) -> bool:
        earlier = [
            start
            for holder, places in (self.places if self.copied else ())
            for start, theirs in _RUNS.get(holder, {}).items()
            if np.isin(places, theirs).any()
        ]
        return bool(earlier) and bool(self.copied.difference(*earlier))

    def note_step(self) -> None:
        _NEW.clear()
        while self.places:
            holder, places = self.places.pop()
            runs = _RUNS.setdefault(holder, {})
            runs[self.start] = np.union1d(runs.get(self.start, places), places)


def note_new(_: nn.Module, __: str, parameter: Tensor | None) -> None:
    if type(parameter) is nn.Parameter:
        _NEW[parameter] = None


def deep_copy(parameter: nn.Parameter, original: Callable[[], Any]) -> Any:
    """A fresh model may hold copies of its own new layers."""
    note_copy(parameter, made := original())
    if type(made) is nn.Parameter:
        (_NEW if parameter in _NEW and parameter not in _COPIED else _COPIED)[made] = None
    return made


def note_loaded(parameters: Iterable[Tensor | None]) -> None:
    _COPIED.update({each: None for each in parameters if type(each) is nn.Parameter})


def _sample(parameter: Tensor) -> Hashable:
    """Frozen weights can be too large to read in full."""
    values = parameter.detach().flatten()
    return fingerprint(values[:: len(values) // 256 + 1].clone())
