"""The torch operations that are known to keep records apart, and where each leaves the records.

The names are those of ATen, to which every layer and loss comes down. An operation that is not
listed, or that works along the axis of the records, gives a result that is `Mixed`. One that is
not listed also counts as reading values, since the shape of its result may follow them.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Place i along `axis` depends on one record only: number `i // run`, modulo their count."""

    axis: int
    run: int = 1


class Drawn(NamedTuple):
    """Random values that have met no record. A shape does not say which axis is the records'.

    They may serve as independent rows along any of these `axes`, and otherwise as a constant.
    """

    axes: tuple[Rows, ...]


class Reduced(NamedTuple):
    """The "sum" or "mean" of one term for each record, or the "count" of those terms."""

    reduction: str


class Mixed(NamedTuple):
    """Anything else that depends on the records."""

    cause: str
    foreign: bool = False  # Whether it is known to hold other records, even in a batch of one.


Layout = Rows | Drawn | Reduced | Mixed
BATCH_STATISTICS = Mixed(
    "batch normalisation takes statistics of the batch, even if it is frozen or outside the "
    "private model. Call eval() on it, or replace it with GroupNorm",
    foreign=True,
)


def foreign_among(*layouts: Layout | None) -> Mixed | None:
    return next((each for each in layouts if isinstance(each, Mixed) and each.foreign), None)


def nodes_from(first: Any) -> Counter[Any]:
    """The nodes of the backward pass that starts at this one, and how many others lead to each."""
    uses, unseen = Counter[Any]([first]), [first]
    while unseen:
        for node, _ in getattr(unseen.pop(), "next_functions", ()):
            uses[node] += 1
            if uses[node] == 1:
                unseen.append(node)
    return uses


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPIES = _names("_to_copy alias clone detach")
_RESHAPES = _names("view _unsafe_view _reshape_alias squeeze unsqueeze")
_LOSSES = _names("""mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits""")
_CLASS_LOSSES = _names("""nll_loss_forward nll_loss2d_forward multi_margin_loss
    multilabel_margin_loss_forward""")
# Those that torch does not tag as pointwise, in place or otherwise.
_ELEMENTWISE = _COPIES.union(
    _names("""expand repeat copy fill zero masked_fill where floor_divide rsub eq ne lt le gt ge abs
    empty_like zeros_like ones_like full_like rand_like randn_like bernoulli normal uniform
    exponential randint_like native_dropout
    _prelu_kernel gelu elu celu mish hardswish hardsigmoid hardtanh leaky_relu
    threshold log_sigmoid_forward rrelu_with_noise""")
)
_ALONG_DIM = _names("""sum mean prod amax amin max min argmax argmin any all var std var_mean
    std_mean logsumexp linalg_vector_norm _softmax _safe_softmax _log_softmax cumsum cumprod sort
    topk glu flip roll select slice split split_with_sizes unsafe_split unbind cat gather scatter
    scatter_add index_select norm _fft_r2c _fft_c2c _fft_c2r""")
# These treat each index of the first axis on its own. Each name also stands for its variants.
_BATCHED = tuple(
    _names("""convolution native_group_norm max_pool avg_pool _adaptive_avg_pool adaptive_max_pool
    upsample_ _upsample_ reflection_pad replication_pad pixel_shuffle pixel_unshuffle im2col
    _scaled_dot_product_ _native_multi_head_attention _transformer_encoder_layer_fwd""")
)
# For each product, its left and right factor.
_PRODUCTS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "mv": ("self", "vec")}
_PRODUCTS |= {"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
_LINEAR = _COPIES | _RESHAPES | _names("sum mean neg add sub rsub stack")
# The shape of these results follows the inputs' shapes. The last line is for metrics, and mixes.
_KNOWN = _ELEMENTWISE.union(_RESHAPES, _LOSSES, _CLASS_LOSSES, _ALONG_DIM, _PRODUCTS).union(
    _names("""permute t transpose multinomial stack index take index_put embedding constant_pad_nd
    native_batch_norm cudnn_batch_norm native_layer_norm _fused_rms_norm tril triu unfold
    median nanmedian nansum kthvalue mode count_nonzero histc isin dot trace diagonal""")
)
# The attributes of a tensor, other than ATen's operations, that give metadata or a traced result.
_METADATA = _names("""shape ndim ndimension nelement dim_order dtype device layout name names
    itemsize nbytes element_size requires_grad grad grad_fn grad_dtype _grad _base _backward_hooks
    _is_view _fix_weakref backward register_hook H T type new new_tensor as_subclass cpu cuda xpu
    bool byte char short int long half bfloat16 float double cfloat cdouble""")
_ATEN = {re.split("::|[.]", name)[1] for name in torch._C._dispatch_get_all_op_names()}
READING_ATTRIBUTES = frozenset(
    name for name in set(dir(Tensor)) - _ATEN - _METADATA if not name.startswith(("__", "is_"))
)


class Call(NamedTuple):
    """An operation that has run on a batch of so many `records`, with its first result."""

    name: str
    pointwise: bool
    args: dict[str, Any]
    out: Tensor
    records: int


def is_alias(args: dict[str, Any]) -> bool:
    """Whether `as_strided` leaves each value in its place: an axis of length 1 has any stride."""
    tensor = args["self"]
    if tuple(args["size"]) != tensor.shape or len(args["stride"]) != tensor.ndim:
        return False
    axes = zip(tensor.shape, tensor.stride(), args["stride"], strict=True)
    same_start = args["storage_offset"] in (None, tensor.storage_offset())
    return same_start and all(size == 1 or old == new for size, old, new in axes)


def hides_values(call: Call) -> bool:
    """Whether the result is known to be a dense tensor whose shape follows its inputs' shapes."""
    if not isinstance(call.out, Tensor) or call.out.layout != torch.strided:
        return False
    if call.name == "index":  # A mask of the loop's own is as public as a shape.
        masks = (i for i in call.args["indices"] if i is not None and i.dtype.itemsize == 1)
        return all(type(mask) is Tensor for mask in masks)
    return call.pointwise or call.name in _KNOWN or call.name.startswith(_BATCHED)


def layout_after(call: Call, inputs: list[tuple[str, Tensor, Rows | Reduced]]) -> Layout:
    """The layout of the result, from the name, value and layout of each input that has records."""
    found = {
        _from_rows(call, key, tensor, layout)
        if isinstance(layout, Rows)
        else _from_reduced(call, key, layout)
        for key, tensor, layout in inputs
    }
    if call.name in ("mul", "div") and len(inputs) > 1:
        if [layout for *_, layout in inputs] == [Reduced("sum"), Reduced("count")]:
            found = {Reduced("mean") if call.name == "div" else None}
        elif any(isinstance(layout, Reduced) for layout in found):
            found = {None}
    if len(found) == 1 and (layout := found.pop()) is not None:
        return _reduced_loss(call) if call.args.get("reduction") else layout
    return Mixed(f"`{call.name}` combines records, or is not known to keep them apart")


def takes_batch_statistics(call: Call, inputs: list[Any]) -> bool:
    """Instance norm is a batch norm too, of a single row that has the records on axis 1."""
    return bool("batch_norm" in call.name and call.args.get("training")) and any(
        layout.axis != 1 if isinstance(layout, Rows) else tensor.shape[0] > 1
        for key, tensor, layout in inputs
        if key == "input" and call.records > 1 and not isinstance(layout, Drawn)
    )


def readings(call: Call, inputs: list[Any]) -> Iterator[list[Any]]:
    """Each way to give the drawn inputs an axis that fits the others, or None where none does."""
    fits = [
        {
            _from_rows(call, key, tensor, rows): rows
            for rows in (layout.axes if isinstance(layout, Drawn) else [layout])
            if isinstance(rows, Rows)
        }
        for key, tensor, layout in inputs
    ]
    pairs = list(zip(inputs, fits, strict=True))
    private = [next(iter(fit), None) for each, fit in pairs if not isinstance(each[2], Drawn)]
    for target in private[:1] or dict.fromkeys(each for fit in fits for each in fit if each):
        yield [
            (key, tensor, target and fit.get(target))
            if isinstance(was, Drawn)
            else (key, tensor, was)
            for (key, tensor, was), fit in pairs
        ]


def is_linear(name: str, keys: list[str], inputs: int) -> bool:
    """Whether an operation on so many traced `inputs` is linear in those that have these names."""
    if name in ("mul", "where", "masked_fill", "index_put", "div") or name in _PRODUCTS:
        return len(keys) == 1 and (name != "div" or keys == ["self"])
    moves = name in ("t", "transpose", "permute", "expand", "slice", "select", "cat", "zeros_like")
    return (moves or name in _LINEAR) and len(keys) == inputs


def row_axes(
    call: Call, key: str, tensor: Tensor, source: tuple[str, Tensor, Rows]
) -> Iterator[Rows]:
    """The axes of an untraced input whose places are matched with the records of a traced one."""
    target = _from_rows(call, *source)
    for axis, size in enumerate(tensor.shape):
        rows = Rows(axis, source[2].run)
        whole = size and size % (rows.run * call.records) == 0
        if whole and _from_rows(call, key, tensor, rows) == target:
            yield rows


def _from_reduced(call: Call, key: str, layout: Reduced) -> Layout | None:
    scaled = call.name == "mul" or (call.name == "div" and key == "self")
    if layout.reduction == "count":
        return layout if call.name in _COPIES else None
    return layout if scaled or call.name in _LINEAR else None


def _from_rows(call: Call, key: str, tensor: Tensor, rows: Rows) -> Layout | None:
    name, args, out = call.name, call.args, call.out
    if name in _RESHAPES:
        stride = rows.run * math.prod(tensor.shape[rows.axis + 1 :])
        for axis, size in enumerate(out.shape if out.numel() == tensor.numel() > 0 else ()):
            run, rest = divmod(stride, math.prod(out.shape[axis + 1 :]))
            if not rest and size % (run * call.records) == 0:
                return Rows(axis, run)
        return None
    if name in ("sum", "mean") and rows.axis in _dims(args, tensor.ndim):
        counts = name == "sum" and tensor.dtype == torch.bool and bool(tensor.all())
        return Reduced("count" if counts else name)
    if name in _CLASS_LOSSES:  # Both give the layout of the terms, before any reduction.
        return rows if rows.axis == 0 and key != "weight" and args["self"].ndim > 1 else None
    if name in _LOSSES:
        return Rows(rows.axis + args["self"].ndim - tensor.ndim, rows.run)
    moved = _axis_after(call, key, tensor.ndim, rows.axis)
    if moved is None or out.shape[moved : moved + 1] != (tensor.shape[rows.axis],):
        return None
    return Rows(moved, rows.run)


def _reduced_loss(call: Call) -> Layout:
    args = call.args
    if args["reduction"] == 2:
        return Reduced("sum")
    if "ignore_index" in args and (
        args["weight"] is not None or (args["target"] == args["ignore_index"]).any()
    ):
        return Mixed(
            "the loss divides by the batch's class weights, or its unpadded targets. Use "
            'reduction="none", reduce within each record, and take the plain mean',
            foreign=True,
        )
    return Reduced("mean")


def _axis_after(call: Call, key: str, ndim: int, axis: int) -> int | None:
    """Where the axis of the records goes, in an operation that does not work along it."""
    name, args = call.name, call.args
    broadcast = axis + call.out.ndim - ndim
    if name in _PRODUCTS:
        left, right = _PRODUCTS[name]
        summed = {left: ndim - 1, right: max(ndim - 2, 0)}
        return broadcast if key not in summed else None if axis == summed[key] else axis
    if call.pointwise or name in _ELEMENTWISE:
        return broadcast
    if name == "permute":
        return [dim % ndim for dim in args["dims"]].index(axis)
    if name in ("t", "transpose"):
        first, second = args.get("dim0", 0) % ndim, args.get("dim1", -1) % ndim
        return {first: second, second: first}.get(axis, axis)
    if name == "multinomial":
        return axis if (axis, ndim) == (0, 2) else None
    if name == "stack":
        return axis + int(args["dim"] % (ndim + 1) <= axis)
    if name == "index":
        return _indexed(call, key, ndim, axis)
    if key == "index" and (name == "take" or (name == "gather" and ndim == 1)):
        return axis
    if name == "index_select" and key == "index":
        return int(args["dim"] % call.out.ndim)
    if name in _ALONG_DIM:
        dims = _dims(args, ndim)
        if name == "slice" and call.out.shape == args["self"].shape:
            return axis
        if name.startswith(("gather", "scatter")) and args["index"].ndim == ndim:
            tensors = (args.get(each) for each in ("self", "index", "src"))
            if len({each.shape[axis] for each in tensors if isinstance(each, Tensor)}) > 1:
                return None  # These do not broadcast, so a record's place would decide its result.
        dropped = sum(dim < axis for dim in dims) if call.out.ndim < ndim else 0
        return None if axis in dims else axis - dropped
    if name == "index_put":  # Only `rows[mask] = number`.
        mask, *more = args["indices"]
        masks = not more and mask.dtype == torch.bool and args["values"].ndim == 0
        kept = masks and key != "values"
    elif name == "embedding":
        kept = key == "indices" and not args["scale_grad_by_freq"]
    elif name in ("native_batch_norm", "cudnn_batch_norm"):  # Instance norm has records on axis 1.
        kept = key == "input" and (axis == 1 or not args["training"])
    elif "normalized_shape" in args:
        kept = key == "input" and axis < ndim - len(args["normalized_shape"])
    elif name in ("tril", "triu"):
        kept = axis < ndim - 2
    elif name == "unfold":
        kept = axis != args["dimension"] % ndim
    elif name == "constant_pad_nd":
        kept = axis < ndim - len(args["pad"]) // 2
    else:
        kept = name.startswith(_BATCHED) and axis == broadcast == 0 and key != "weight"
    return axis if kept else None


def _indexed(call: Call, key: str, ndim: int, axis: int) -> int | None:
    """`table[labels]`, `rows[:, columns]` and `rows[arange(n), labels]`."""
    indices = call.args["indices"]
    used = [place for place, index in enumerate(indices) if index is not None]
    if used[-1] - used[0] >= len(used):  # torch moves the axes of scattered indices to the front.
        return None
    first, depth = indices[used[0]], max(indices[place].ndim for place in used)
    if key == "indices":
        return used[0] + axis + depth - ndim
    if axis < used[0]:
        return axis
    if axis != used[0] or first.ndim != depth or type(first) is not Tensor:  # Read no traced index.
        return None
    return axis if len(first) > 1 and first.flatten().tolist() == list(range(len(first))) else None


def _dims(args: dict[str, Any], ndim: int) -> list[int]:
    dims = args.get("dim", args.get("dims"))
    return [dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))]
