"""Synthetic records whose shapes say nothing of private lengths, and the removal of padding."""

from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import Any, cast

import torch
from torch import Tensor

from fedstas_dp.backends import FlatModel
from fedstas_dp.data.fields import Fields, as_given, call, each, parts_of
from fedstas_dp.data.generators import forked
from fedstas_dp.data.lazy import LazyRecords, Record
from fedstas_dp.errors import DataError

_RECORDS = 8
_LENGTHS = ((11, 12), (3, 4), (511, 512))
"""A model takes any length if it runs on both of a pair."""
_STEPS = (8, 16, 32, 60, 64, 128, 256, 840, 1024, 4096, 9600, 16000)
"""Each is tried with its double, for a model that needs a multiple or a long record."""
_MOST_VALUES = 1 << 21
_MOST_SEQUENCES = 6
_TOKEN_FIELDS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_IGNORED, _LENGTH_STEP = -100, 4


def synthetic_records(inputs: Any, targets: Tensor) -> Record:
    """Random numbers in [0, 1) where records hold reals, ids 0 and 1 as inputs, and class 0."""
    generator = torch.Generator().manual_seed(0)

    def made(like: Tensor, ids: bool = True) -> Tensor:
        values = torch.rand((_RECORDS, *like.shape[1:]), generator=generator)
        if ids and not like.is_floating_point():
            values = values.round()
            if like.dim() > 1:  # Either id may be padding, and a model may need one real token.
                values[..., -1], values[..., 0] = 0, 1
                values = values.sort(descending=True).values
            elif isinstance(inputs, Fields):  # It may be a sequence's length.
                values.fill_(1)
        return values.to(like.dtype)

    return each(made, inputs), made(targets, ids=False)


def synthetic_sequences(records: LazyRecords, model: FlatModel) -> tuple[Record, bool]:
    """Synthetic records, and whether the model takes records of any length.

    If it does, they have a fixed length. Any other size is one that all the records share.
    """
    like = [*parts_of(records.like[0]), records.like[1]]

    def made(free: tuple[int, ...], length: int) -> Record:
        parts = (
            part.new_empty(0, *((length, *part.shape[1:]) if k in free else part.shape))
            for k, part in enumerate(like)
        )
        return synthetic_records(each(lambda _: next(parts), records.like[0]), next(parts))

    def runs(inputs: Any, targets: Tensor) -> bool:
        with suppress(Exception), forked():
            outputs = model.forward_private(model.initial(), inputs[:1])
            targets = model.fitting_targets(outputs, targets.to(model.device))
            model.record_loss(outputs[0], targets[0])
            return True
        return False

    def is_one_record(inputs: Any) -> bool:
        """A model that starts with `x.view(-1, size)` takes a multiple for several records."""
        with torch.no_grad(), forked():
            return len(call(cast(Any, model.private_state), inputs[:1].to(model.device))) == 1

    sequences = [k for k, part in enumerate(like) if part.dim()]
    sizes = range(len(sequences), 0, -1)
    sets = (free for size in sizes for free in combinations(sequences, size))
    for free, _ in zip(sets, range(1 << _MOST_SEQUENCES), strict=False):
        width = sum(like[k].shape[1:].numel() for k in free)
        steps = ((step, 2 * step) for step in _STEPS if 2 * step * width <= _MOST_VALUES)
        for short, long in (*_LENGTHS, *steps):
            if runs(*made(free, short)) and runs(*(found := made(free, long))):
                if not is_one_record(found[0]):
                    break
                if records.ragged <= set(free):
                    return found, True
                raise _one_length()
    if records.ragged and runs(*made((), 0)):
        raise _one_length()
    if records.ragged:  # The probe says why the model fails.
        return made(tuple(records.ragged), _LENGTHS[0][1]), True
    return made((), 0), False


def _one_length() -> DataError:
    return DataError(
        "The records differ in a length that the model or loss needs to be fixed. Pad or cut them "
        "to a public length."
    )


def padding_remover(
    model: FlatModel, inputs: Any, targets: Tensor
) -> Callable[[Any, Tensor], Record] | None:
    """A function that cuts one record's masked padding, if that leaves synthetic losses unchanged.

    The length that is left depends on that record alone.
    """
    names = set(getattr(inputs, "names", None) or ())
    if not {"attention_mask"} < names <= _TOKEN_FIELDS:
        return None
    with suppress(Exception):
        mask = torch.arange(as_given(inputs)["attention_mask"].shape[1]) < 3
        record = each(lambda part: part * mask, inputs[0])
        as_given(record)["attention_mask"].copy_(mask)
        tagged = targets.shape[1:] == mask.shape
        whole = record, targets[0].masked_fill(~mask, _IGNORED) if tagged else targets[0]
        noise = torch.rand(model.size, generator=torch.Generator().manual_seed(0)) - 0.5
        weights = model.initial() + 0.04 * noise.to(model.device)
        before, after = (
            model.losses(model.forward(weights, x[None]), y[None].to(model.device))
            for x, y in (whole, _unpadded(*whole, tagged))
        )
        if torch.allclose(before, after, rtol=2e-6, atol=0):
            return lambda inputs, target: _unpadded(inputs, target, tagged)
    return None


def _unpadded(inputs: Fields, target: Tensor, tagged: bool) -> Record:
    """A little padding stays, so that records of about one length can share a pass."""
    used = as_given(inputs)["attention_mask"].numpy() != 0
    if tagged := tagged and target.shape == used.shape:
        used |= target.numpy() != _IGNORED
    length = -(-int(used.nonzero()[0].max(initial=0) + 1) // _LENGTH_STEP) * _LENGTH_STEP
    return inputs[:length], target[:length] if tagged else target
