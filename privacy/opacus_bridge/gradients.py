"""Per-record gradients in which row i depends on record i alone, and ghost clipping built on them.

Opacus's ghost clipping measures norms in one backward pass and takes the sum from a second, so any
error in a norm lets a gradient through unclipped. Here the norms and the sum come from the same
inputs and output gradients of each layer, and so describe the same vectors.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient
from opacus.utils.module_utils import has_trainable_params
from torch import Tensor, nn
from torch.nn import functional as F

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.dispatch import NARROW_MEAN, RERUNS
from privacy.opacus_bridge.tracing import is_narrow, untraced

UNEVEN = "some layers or losses do not have one row per record: keep tokens out of the batch axis"
Sampler = Callable[[Any, list[Tensor], Tensor], dict[nn.Parameter, Tensor]]

# A norm counts as at least this share of its terms' norms, so that where the terms cancel, their
# rounding errors in float32 stay far below the clip.
_LEAST_SHARE = 2.0**-10


class _Call(NamedTuple):
    layer: Any
    inputs: list[Tensor]
    backprops: Tensor


class _Gradient(NamedTuple):
    """One parameter's per-record gradients: their norms, and their sum under given factors."""

    parameter: Tensor
    norms: Callable[[], Tensor]
    total: Callable[[Tensor], Tensor]


@contextmanager
def replaced(hooks: Any, **values: Any) -> Iterator[None]:
    """A context in which an object has these attributes."""
    before = {key: vars(hooks)[key] for key in values if key in vars(hooks)}
    vars(hooks).update(values)
    try:
        yield
    finally:
        for key in values:
            del vars(hooks)[key]
        vars(hooks).update(before)


def mended_samplers(hooks: Any) -> Any:
    """A context in which Opacus's wrapper uses samplers that keep records apart."""
    samplers = dict(getattr(hooks, "GRAD_SAMPLERS", {}))
    for kind, sampler in samplers.items():
        if not getattr(sampler, "__module__", "").startswith("opacus."):
            samplers[kind] = partial(alone, partial(_one_by_one, sampler))
        elif kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
            samplers[kind] = partial(_convolution, sampler)
    return replaced(hooks, GRAD_SAMPLERS=samplers)


def forget_passes(model: nn.Module) -> None:
    """Drop what Opacus keeps for the layer calls that no backward pass has reached.

    It would take them for part of the next batch, and undo that batch's mean by their size.
    """
    for layer in model.modules():
        # Any other layer has no hooks, and may use these names for itself.
        if any(hasattr(p, "_forward_counter") for p in layer.parameters(recurse=False)):
            vars(layer).pop("max_batch_len", None)
            vars(layer).get("activations", []).clear()
    for p in model.parameters():
        vars(p).pop("_current_grad_sample", None)
        if "_forward_counter" in vars(p):
            vars(p)["_forward_counter"] = 0


def as_a_sum(hooks: Any, loss: Tensor, records: int, backward: "partial[None]") -> None:
    """Run the backward pass of a mean loss with no factor that follows the size of the batch.

    In half precision, dividing by that size and multiplying again would round each record's
    gradient in another way once the batch has one more record.
    """
    if is_narrow(loss):
        raise UnaccountableLoop(NARROW_MEAN)
    if (rearrange := getattr(hooks, "rearrange_grad_samples", None)) is None:
        raise UnaccountableLoop('half precision needs a grad_sample_mode other than "ew"')
    options = {key: value for key, value in backward.keywords.items() if key != "grad_tensors"}
    unscaled = {"loss_reduction": "sum"}
    with replaced(hooks, rearrange_grad_samples=lambda **given: rearrange(**given | unscaled)):
        backward.func(loss, loss.new_full(loss.shape, records), *backward.args[2:], **options)


def _convolution(sampler: Sampler, layer: Any, inputs: list[Tensor], backprops: Tensor) -> Any:
    """Opacus's sampler always pads with zeros, and reads memory as if it were contiguous."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padded = F.pad(inputs[0], layer._reversed_padding_repeated_twice, mode)
    unpadded = copy.copy(layer)
    unpadded.padding = (0,) * len(layer.kernel_size)
    return sampler(unpadded, [padded.flatten().view(padded.shape)], backprops)


def alone(sampler: Sampler, layer: Any, inputs: list[Tensor], backprops: Tensor) -> Any:
    """Run a layer's own code, which may reach no tensor of a batch but those that it is given."""
    inputs, backprops = list(map(untraced, inputs)), untraced(backprops)
    RERUNS.append(layer)
    try:
        return sampler(layer, inputs, backprops)
    finally:
        RERUNS.pop()


def _one_by_one(sampler: Sampler, layer: Any, inputs: list[Tensor], backprops: Tensor) -> Any:
    """A sampler that the user has registered sees one record at a time."""
    each = [
        sampler(layer, [t[i : i + 1].clone() for t in inputs], backprops[i : i + 1].clone())
        for i in range(len(backprops))
    ]
    return {p: torch.cat([one[p] for one in each]) for p in each[0]}


def ghost_backward(loss: Any, drawn: int) -> None:
    """Leave the sum of the first `drawn` rows' clipped gradients in each parameter's `grad`."""
    hooks, losses, calls = loss.module, loss.loss_per_sample, list[_Call]()

    def keep(*call: Any) -> dict[nn.Parameter, Tensor]:
        calls.append(_Call(*call))
        return {}

    for layer in hooks._module.modules():
        if has_trainable_params(layer):  # Opacus would undo the mean by its longest stored input.
            vars(layer)["max_batch_len"] = len(losses)
    samplers = dict.fromkeys(map(type, hooks._module.modules()), keep)
    with replaced(hooks, NORM_SAMPLERS=samplers, use_ghost_clipping=True):
        (_wide(losses).mean() if hooks.loss_reduction == "mean" else losses.sum()).backward()
    loss.optimizer.zero_grad()
    forget_passes(hooks._module)
    for p in hooks.trainable_parameters:
        p.grad = torch.zeros_like(p)
    if any(len(call.backprops) != len(losses) for call in calls):
        raise UnaccountableLoop(UNEVEN)
    with mended_samplers(hooks), torch.no_grad(), torch.autocast(losses.device.type, enabled=False):
        squares = [each.norms().cpu().double() ** 2 for each in _gradients(hooks, calls)]
        norms = torch.stack(squares).sum(0).sqrt()
        factors = (hooks.max_grad_norm / (norms + 1e-6)).clamp(max=1).nan_to_num(0).float()
        factors = factors * (torch.arange(len(losses)) < drawn)
        for each in _gradients(hooks, calls):
            each.parameter.grad += each.total(factors.to(each.parameter.device))  # type: ignore[operator]
    hooks.per_sample_gradient_norms = norms.float().to(losses.device)


def _gradients(hooks: Any, calls: list[_Call]) -> Iterator[_Gradient]:
    """Each parameter's gradients in turn, so that they are never all in memory."""

    def trained(layer: nn.Module) -> list[nn.Parameter]:
        return [p for p in layer.parameters() if p.requires_grad]

    uses = Counter(p for call in calls for p in trained(call.layer))
    partial_sums: dict[nn.Parameter, Tensor] = {}
    for layer, inputs, backprops in calls:
        shortcut = _SHORTCUTS.get(type(layer))
        if shortcut and all(uses[p] == 1 and p not in partial_sums for p in trained(layer)):
            found = shortcut(layer, inputs[0], _wide(backprops))
            yield from (each for each in found if each.parameter.requires_grad)
            continue
        sampler = hooks.GRAD_SAMPLERS.get(
            type(layer), partial(alone, ft_compute_per_sample_gradient)
        )
        for p, rows in sampler(layer, inputs, backprops).items():
            if p.requires_grad:
                partial_sums[p] = _wide(rows) + partial_sums.get(p, 0)
                uses[p] -= 1
                if not uses[p]:
                    yield _explicit(p, partial_sums.pop(p))


def _explicit(parameter: nn.Parameter, rows: Tensor) -> _Gradient:
    return _Gradient(
        parameter,
        lambda: rows.reshape(len(rows), -1).norm(dim=1),
        lambda factors: _scaled(rows, factors).sum(0),
    )


def _linear(layer: nn.Linear, inputs: Tensor, backprops: Tensor) -> Iterator[_Gradient]:
    """A record's weight gradient is the sum over its tokens of an outer product."""
    a = inputs.to(backprops.dtype).reshape(len(inputs), -1, layer.in_features)
    b = backprops.reshape(len(inputs), -1, layer.out_features)

    def norms() -> Tensor:
        x, y = (t.to("cpu" if t.is_mps else t.device).double() for t in (a, b))
        exact = ((x @ x.mT) * (y @ y.mT)).sum((1, 2)).clamp(min=0).sqrt()
        return exact.maximum(_LEAST_SHARE * (x.norm(dim=2) * y.norm(dim=2)).sum(1))

    yield _Gradient(
        layer.weight,
        norms,
        lambda factors: _scaled(b, factors).flatten(0, 1).T @ a.nan_to_num(0, 0, 0).flatten(0, 1),
    )
    if layer.bias is not None:
        yield _explicit(layer.bias, b.sum(1))


def _embedding(layer: nn.Embedding, tokens: Tensor, backprops: Tensor) -> Iterator[_Gradient]:
    """A record's gradient has one row for each distinct token that it holds."""
    records, size = len(tokens), layer.num_embeddings
    first = size * torch.arange(records, device=tokens.device)[:, None]
    pairs, places = (first + tokens.reshape(records, -1)).flatten().unique(return_inverse=True)
    rows = backprops.new_zeros(len(pairs), layer.embedding_dim)
    rows.index_add_(0, places, backprops.reshape(-1, layer.embedding_dim))
    record, token = pairs // size, pairs % size
    if layer.padding_idx is not None:
        rows[token == layer.padding_idx] = 0
    yield _Gradient(
        layer.weight,
        lambda: rows.new_zeros(records).index_add_(0, record, rows.square().sum(1)).sqrt(),
        lambda factors: rows.new_zeros(layer.weight.shape).index_add_(
            0, token, _scaled(rows, factors[record])
        ),
    )


_SHORTCUTS: dict[type, Any] = {nn.Linear: _linear, nn.Embedding: _embedding}


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    """A record that is not finite has a factor of zero."""
    return rows.nan_to_num(0, 0, 0) * factors.view(-1, *[1] * (rows.ndim - 1))
