"""Stand-ins for torch calls that give the same results, faster or in any memory layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedstas_dp.backends.switches import TURNED_OFF

_LARGE, _LARGE_PRODUCT = 1 << 15, 1 << 23
_MINUS_ONE = torch.tensor(-1.0)
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and "onednn" not in TURNED_OFF


def channels_last(values: Tensor) -> Tensor:
    """Images with channels innermost in memory, where convolution and pooling are fastest.

    `contiguous(memory_format=...)` would leave a one-channel image as it is, and the layers
    after it would then stay in the slow layout.
    """
    if values.dim() != 4:
        return values
    moved = values.movedim(1, -1)
    return moved.reshape(-1).view(moved.shape).movedim(-1, 1)


def _conv2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return functional.conv2d(channels_last(input), *args, **kwargs)


def _view(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Our convolutions answer in channels-last, which `view` cannot always flatten."""
    try:
        return values.view(*args, **kwargs)
    except RuntimeError:
        return values.contiguous().view(*args, **kwargs)


class _Tanh(torch.autograd.Function):
    """tanh as 2 sigmoid(2x) - 1, to within 2e-7. On AMD processors torch's own is far slower."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        result = (values * 2).sigmoid_()
        ctx.save_for_backward(torch.add(_MINUS_ONE, result, alpha=2, out=result))
        return result

    @staticmethod
    def backward(ctx: Any, backprops: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(backprops, *ctx.saved_tensors)


def _tanh(input: Tensor, **kwargs: Any) -> Tensor:
    plain = input.is_cpu and input.dtype == torch.float32 and not kwargs
    return _Tanh.apply(input) if plain and input.numel() >= _LARGE else torch.tanh(input, **kwargs)


def _avg_pool2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A flattened result's gradient has another layout, which torch would convert to and back."""
    pooled = functional.avg_pool2d(input, *args, **kwargs)
    if pooled.requires_grad and input.dim() == 4 and input.stride(1) == 1:
        pooled.register_hook(channels_last)
    return pooled


def suits_onednn(values: Tensor, matrix: Tensor) -> bool:
    """Whether a product is large enough to repay oneDNN's set-up."""
    plain = values.is_cpu and values.dtype == matrix.dtype == torch.float32 and matrix.dim() == 2
    return plain and _HAS_ONEDNN and values.numel() * len(matrix) >= _LARGE_PRODUCT


class _FixedLinear(torch.autograd.Function):
    """A linear layer that is not trained, in oneDNN. On AMD it is twice as fast as torch's BLAS."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        rows = values.reshape(-1, values.shape[-1])
        # oneDNN keeps memory for each shape that it has seen, so it is given only a few.
        spare = -len(rows) % (1 << max(4, len(rows).bit_length() - 4))
        padded = torch.cat([rows, rows.new_zeros(spare, rows.shape[1])]) if spare else rows
        product = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
        return product[: len(rows)].view(*values.shape[:-1], len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, backprops: Tensor) -> tuple[Tensor | None, ...]:
        return _FixedLinear.apply(backprops, ctx.weight.T, None), None, None


def fixed_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, where no gradient is wanted for the weight or the bias."""
    packed = weight.is_contiguous() or weight.t().is_contiguous()
    vector = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == weight.dtype)
    if suits_onednn(input, weight) and packed and vector and input.shape[-1] == weight.shape[1]:
        return _FixedLinear.apply(input, weight, bias)
    return functional.linear(input, weight, bias)


Table = dict[Callable[..., Any], Callable[..., Any]]
LAYOUTS: Table = {functional.conv2d: _conv2d, Tensor.view: _view}
"""Made of ordinary torch calls, so that vmap can run them."""
BY_IMAGE: Table = {Tensor.tanh: _tanh, torch.tanh: _tanh, functional.avg_pool2d: _avg_pool2d}
"""Kernels that treat each entry of the first axis alone."""
_ALL = LAYOUTS | BY_IMAGE | {functional.linear: fixed_linear}


class Substituted(TorchFunctionMode):
    """Runs a model that is not trained with the stand-ins."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ALL.get(func, func)(*args, **(kwargs or {}))
