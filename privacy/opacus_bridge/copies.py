"""Tells a fresh model from one whose weights may come from an earlier run.

An average of weights has no trace. But it gets into a model by `load_state_dict`, or as a copy of a
model that is older than the last noised step, and it differs from the weights that runs began with.
"""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from privacy.opacus_bridge.constants import fingerprint

Marks = frozenset[Hashable]
_NEW = WeakIdKeyDictionary()  # The parameters that were made since the last noised step.
_COPIED: set[Hashable] = set()


def marks(parameters: Iterable[Tensor | None]) -> Marks:
    """Frozen weights can be too large to read in full, and equal values say nothing."""
    held = (p for p in parameters if type(p) is nn.Parameter and not (p.is_meta or p.is_quantized))
    own = (p.detach().flatten() for p in held if p.layout == torch.strided)
    samples = (values[:: len(values) // 256 + 1].clone() for values in own)
    return frozenset(fingerprint(each) for each in samples if (each != each[:1]).any())


def copied_among(start: Marks) -> Marks:
    return start & _COPIED


def note_new(_: object, __: object, parameter: Tensor | None) -> None:
    if type(parameter) is nn.Parameter:
        _NEW[parameter] = None


def note_copied(parameter: Tensor) -> None:
    """A fresh model may hold copies of its own new layers."""
    if parameter not in _NEW:
        _COPIED.update(marks([parameter]))


def note_loaded(parameters: Iterable[Tensor | None]) -> None:
    _COPIED.update(marks(parameters))


def note_step() -> None:
    _NEW.clear()
