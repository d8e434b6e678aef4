"""The torch calls for which the fast path has a better way than vmap's own.

A rule has the signature of its call, after the tape and the call itself. It returns
NotImplemented for a form that it does not cover, and the call then runs under vmap.
"""

import math
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedstas_dp.backends.fast.chunks import suits_kernels
from fedstas_dp.backends.fast.layers import Convolution, Embedding, Linear, Product
from fedstas_dp.backends.fast.recurrent import CELLS, STEPS, run_layers
from fedstas_dp.backends.fast.substitutes import BY_IMAGE, LAYOUTS, fixed_linear
from fedstas_dp.backends.fast.tape import Handlers, Tape
from fedstas_dp.backends.flat import Slot


def _own_bias(tape: Tape, bias: Tensor | None, outputs: int) -> tuple[Slot | None, Tensor | None]:
    """The slot and weights of a bias that its layer can add: a trainable vector."""
    slot = tape.slot(bias)
    return (slot, tape.weights(slot)) if slot and slot.shape == (outputs,) else (None, None)


def _folded(tape: Tape, function: Callable[..., Tensor], *images: Tensor) -> Tensor:
    """Run a function that treats each image alone on the images of all records."""

    def joined(*parts: Tensor) -> Tensor:
        return function(*(part.flatten(0, 1) for part in parts)).unflatten(0, parts[0].shape[:2])

    return tape.across(joined, *images)


def _product(tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None, flip: bool) -> Any:
    slot = tape.slot(weight)
    if weight.dim() != 2 or not input.dim() or not input.numel():
        return NotImplemented
    if slot is None:
        vector = bias is None or bias.dim() == 1  # More axes could meet the records' axis.
        if not (vector and tape.is_constant(weight) and tape.is_constant(bias)):
            return NotImplemented
        matrix = weight.T if flip else weight
        return tape.across(lambda x: fixed_linear(x, matrix, bias), tape.spread(input))
    biases = _own_bias(tape, bias, weight.shape[flip])
    use = Linear(tape.chunk, slot, tape.weights(slot), *biases, tape.is_transposed(weight) != flip)
    outputs = tape.across(lambda x: tape.record(use, x, use.bias_slot), tape.spread(input))
    return outputs if bias is None or use.bias_slot else outputs + tape.spread(bias)


def _linear(tape: Tape, _: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(tape, input, weight, bias, flip=False)


def _matmul(tape: Tape, _: Any, input: Tensor, other: Tensor) -> Any:
    if other.dim() == 2:
        return _product(tape, input, other, None, flip=True)
    stacks = input.dim() == other.dim() in (3, 4) and input.shape[:-2] == other.shape[:-2]
    if not (stacks and suits_kernels(input, input.shape[-2:].numel() * other.shape[-1])):
        return NotImplemented
    return _folded(tape, Product.apply, *tape.spread((input, other)))


def _addmm(tape: Tape, _: Any, input: Tensor, mat1: Tensor, mat2: Tensor, **others: Any) -> Any:
    return NotImplemented if others else _product(tape, mat1, mat2, input, flip=True)


def _dropout(tape: Tape, _: Any, input: Tensor, p: float, training: bool, inplace: bool) -> Any:
    """Uniform draws are several times faster than the Bernoulli draws of torch's own."""
    if inplace or not training or not 0 < p < 0.9 or input.dtype != torch.float32:
        return NotImplemented
    return tape.across(lambda x: x * torch.rand_like(x).ge_(p).div_(1 - p), tape.spread(input))


def _transpose(tape: Tape, _: Any, input: Tensor) -> Any:
    plain = tape.slot(input) and input.dim() == 2 and not tape.is_transposed(input)
    return tape.transpose(input) if plain else NotImplemented


def _convolution(
    tape: Tape,
    func: Any,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    slot, axes = tape.slot(weight), weight.dim() - 2
    if slot is None or input.dim() != weight.dim():
        arguments = tape.spread((input, weight, bias))
        return LAYOUTS.get(func, func)(*arguments, stride, padding, dilation, groups)

    def per_axis(value: Any) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (axes // len(values))

    input, stride, dilation = tape.spread(input), per_axis(stride), per_axis(dilation)
    if padding == "same":
        spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            input = functional.pad(input, [n for span in spans[::-1] for n in (0, span % 2)])
    padding = per_axis(0 if padding == "valid" else padding)
    biases = _own_bias(tape, bias, len(weight))
    use = Convolution(
        tape.chunk, slot, tape.weights(slot), *biases, stride, padding, dilation, groups
    )
    outputs = _folded(tape, lambda x: tape.record(use, x, use.bias_slot), input)
    if bias is None or use.bias_slot:
        return outputs
    return outputs + tape.spread(bias).view(-1, *[1] * axes)


def _in_range(tape: Tape, ids: Tensor, table: Tensor) -> Tensor:
    """The records' tables lie end to end, so an id out of range would reach another record's."""

    def checked(values: Tensor) -> Tensor:
        if values.numel() and not 0 <= values.min() <= values.max() < len(table):
            raise IndexError(f"an id is outside a table of {len(table)} rows")
        return values

    return tape.across(checked, ids)


def _embedding(
    tape: Tape,
    _: Any,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq:
        raise ValueError("an embedding has max_norm or scale_grad_by_freq.")
    slot, ids = tape.slot(weight), _in_range(tape, input, weight)
    if slot is None or tape.is_transposed(weight):
        return NotImplemented
    use = Embedding(tape.chunk, slot, tape.weights(slot), padding_idx)
    return tape.across(lambda x: tape.record(use, x), ids)


def _refuse(tape: Tape, func: Any, *_: Any, **__: Any) -> Any:
    raise ValueError(f"it calls {func.__name__}.")


def _embedding_bag(
    tape: Tape, func: Any, input: Tensor, weight: Tensor, *, mode: str, **settings: Any
) -> Any:
    others = [settings[name] for name in ("offsets", "per_sample_weights", "max_norm")]
    if mode == "max" or settings["scale_grad_by_freq"] or any(v is not None for v in others):
        _refuse(tape, func)  # vmap would loop, with a copy of the table for each record.
    counted = torch.ones_like(input, dtype=torch.bool)
    if settings["padding_idx"] is not None:
        counted = input != settings["padding_idx"] % len(weight)
    with tape:
        sums = functional.embedding(input, weight).masked_fill(~counted[..., None], 0).sum(1)
    return sums if mode == "sum" else sums / counted.sum(1, keepdim=True).clamp(min=1)


def _affine(tape: Tape, values: Tensor, weight: Any, bias: Any, trailing: int = 0) -> Tensor:
    axes = (..., *[None] * trailing)
    if weight is None:
        return values if bias is None else values + tape.spread(bias)[axes]
    values = values * tape.spread(weight)[axes]
    return values if bias is None else values + tape.spread(bias)[axes]


def _layer_norm(
    tape: Tape, func: Any, input: Tensor, shape: Any, weight: Any, bias: Any, eps: float
) -> Any:
    return _affine(tape, func(tape.spread(input), shape, eps=eps), weight, bias)


def _group_norm(
    tape: Tape, func: Any, input: Tensor, groups: int, weight: Any, bias: Any, eps: float
) -> Any:
    normalised = _folded(tape, lambda x: func(x, groups, eps=eps), tape.spread(input))
    return _affine(tape, normalised, weight, bias, input.dim() - 2)


def _instance_norm(tape: Tape, _: Any, input: Tensor, **settings: Any) -> Any:
    """torch's own has a wrong backward pass for a single image with a channels-last gradient."""
    if not settings["use_input_stats"]:
        return NotImplemented
    rest = (settings[name] for name in ("weight", "bias", "eps"))
    return _group_norm(tape, functional.group_norm, input, input.shape[1], *rest)


def _attention(
    tape: Tape,
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """vmap would run the fused kernel once for each record."""
    if enable_gqa:
        return NotImplemented
    with tape:
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        mask, blind = attn_mask, None
        if is_causal:
            mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if mask is not None:
            mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            blind = mask.isneginf().all(-1, keepdim=True)  # torch gives such a query zeros.
            scores = scores + mask.masked_fill(blind, 0)
        mixed = functional.dropout(scores.softmax(-1), dropout_p) @ value
    return mixed if blind is None else mixed.masked_fill(blind, 0)


def _look_inside(tape: Tape, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply the rules to the calls that a Python function of torch's makes."""
    with tape:
        return _without_dispatch(func)(*args, **kwargs)


@cache
def _without_dispatch(func: FunctionType) -> FunctionType:
    """A copy of the function that does not begin by handing itself to the tape again."""
    names = func.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(func.__code__, names, argdefs=func.__defaults__)


def _recurrent(tape: Tape, func: Any, *args: Any) -> Any:
    if not isinstance(args[3], bool):
        raise ValueError("it packs its sequences.")
    with tape:
        return run_layers(CELLS[func], *args)


def _one_step(tape: Tape, func: Any, input: Tensor, state: Any, *parameters: Tensor) -> Any:
    state = (state,) if isinstance(state, Tensor) else tuple(state)
    with tape:
        given = functional.linear(input, *parameters[::2])
        state = STEPS[func](given, functional.linear(state[0], *parameters[1::2]), state)
    return state if len(state) > 1 else state[0]


def _weight_norm(tape: Tape, _: Any, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    v, g = tape.spread((v, g))
    axes = [axis for axis in range(v.dim()) if axis != dim]
    return v * (g / (v.square().sum(axes, keepdim=True).sqrt() if axes else v.abs()))


def _in_any_layout(tape: Tape, func: Any, *args: Any, **kwargs: Any) -> Any:
    return LAYOUTS[func](*tape.spread(args), **kwargs)


def _by_image(tape: Tape, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.dim() != 4:
        return NotImplemented
    return _folded(tape, lambda x: BY_IMAGE[func](x, *args, **kwargs), tape.spread(input))


def _by_value(tape: Tape, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """An elementwise function with no other tensor, which vmap refuses or would loop over."""
    return tape.across(lambda x: func(x, *args, **kwargs), tape.spread(input))


RULES: Handlers = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.dropout: _dropout,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.t, Tensor.t, Tensor.T.__get__, Tensor.mT.__get__), _transpose),  # type: ignore[attr-defined]
    **dict.fromkeys((functional.conv1d, functional.conv2d, functional.conv3d), _convolution),
    functional.embedding: _embedding,
    torch.embedding: _refuse,
    functional.embedding_bag: _embedding_bag,
    functional.layer_norm: _layer_norm,
    functional.group_norm: _group_norm,
    functional.instance_norm: _instance_norm,
    functional.multi_head_attention_forward: _look_inside,
    functional.scaled_dot_product_attention: _attention,
    **dict.fromkeys(CELLS, _recurrent),
    functional.rrelu: _by_value,
    **dict.fromkeys(STEPS, _one_step),
    torch._weight_norm: _weight_norm,
    Tensor.view: _in_any_layout,
    **dict.fromkeys(BY_IMAGE, _by_image),
}
