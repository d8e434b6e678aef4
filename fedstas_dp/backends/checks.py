"""Checks of a model's layers and of the records, made before any budget is spent."""

import numpy as np
from torch import Tensor, nn

from fedstas_dp.backends.flat import FlatModel
from fedstas_dp.data.generators import forked
from fedstas_dp.data.lazy import LazyRecords, stacked
from fedstas_dp.errors import DataError, ModelError
from fedstas_dp.terminal import progress

_MOST_WORK, _CALL_WORK = 1 << 28, 1 << 16  # in records times parameters


def describe(name: str, layer: nn.Module) -> str:
    """A layer as an error message names it."""
    kind = type(layer).__name__
    return f"Layer {name!r} ({kind})" if name else f"The model ({kind})"


def check_layer_types(module: nn.Module) -> None:
    """Refuse the stock layers known to mix records or to learn from them outside the gradient."""
    faults = []
    for name, layer in module.named_modules():
        fault = None
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
            width = layer.num_features
            # GroupNorm with a group for each channel would turn a flat input into a constant.
            fault = (
                f"mixes the records of a batch. Replace it with nn.GroupNorm(1, {width}), or "
                f"nn.LayerNorm({width}) after a linear layer. A pretrained one may stay if you "
                "freeze it and call .eval() on it"
            )
        elif getattr(layer, "track_running_stats", False) and layer.training:
            fault = "keeps running statistics of the records. Set track_running_stats=False"
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            if layer.max_norm is not None:
                fault = "rewrites the rows that records look up. Set max_norm=None"
            elif layer.scale_grad_by_freq:
                fault = "counts tokens across the batch. Set scale_grad_by_freq=False"
        if fault:
            faults.append(f"{describe(name, layer)} {fault}.")
    if faults:
        more = [f"{len(faults) - 5} more layers have such faults."] if len(faults) > 5 else []
        raise ModelError("\n".join(faults[:5] + more))


def check_records(model: FlatModel, inputs: Tensor, targets: Tensor) -> None:
    """Raise DataError if the model or loss raises on a record.

    Such a record, with a label or token id out of range for example, would otherwise contribute
    zero to every step. The message is for the data holder alone. Records that are merely not finite
    pass. Of lazy records, or where it would take long, only the most extreme ones are tried.
    """
    if len(inputs) != len(targets):
        raise DataError(f"There are {len(inputs)} records but {len(targets)} targets.")
    weights = model.initial()
    # Stock layers take any floating-point value, so one record's outputs can stand in for all.
    stock = isinstance(inputs, Tensor) and inputs.is_floating_point() and model.stock_layers

    @forked()
    def fault(rows: np.ndarray) -> Exception | None:
        try:
            if isinstance(inputs, LazyRecords):
                batch, labels = stacked([inputs.read(rows[0], secret=False)])
            else:
                batch, labels = inputs[rows[:1] if stock else rows], targets[rows]
            outputs = model.forward_private(weights, batch)
            model.losses(outputs.expand(len(rows), *outputs.shape[1:]), labels.to(model.device))
        except Exception as error:
            return error
        return None

    tried, step = np.arange(len(inputs)), 1024
    if isinstance(inputs, LazyRecords):
        tried, step = np.flatnonzero(inputs.extremes), 1
    elif not stock and len(inputs) * (model.size + model.frozen_size + _CALL_WORK) > _MOST_WORK:
        ends = [(int(t.argmin()), int(t.argmax())) for t in (inputs, targets)]
        tried = np.unique(np.array(ends) // [[inputs[0].numel()], [targets[0].numel()]])
    for start in progress(range(0, len(tried), step), "Checking the records"):
        rows = tried[start : start + step]
        for row in rows if fault(rows) else ():
            if not (error := fault(np.array([row]))):
                continue
            cause = str(error).rstrip(".")
            raise DataError(
                f"The model or loss fails on record {row} (counting from 0): {cause}. "
                "Check that labels and token ids are in the model's range. One output for two "
                "classes needs the loss nn.BCEWithLogitsLoss."
            ) from error
