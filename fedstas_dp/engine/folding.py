"""Folds an input map into a model's first layer, so that the saved model takes raw inputs.

The layer is found by tracing the model symbolically, so the result holds for every input.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from fedstas_dp.backends import FlatModel
from fedstas_dp.backends.flat import Slot
from fedstas_dp.data.generators import forked
from fedstas_dp.protocol.input_map import InputMap

_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM)
_LINEAR_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_RECURRENT)
_RESHAPING_LAYERS = (nn.Flatten, nn.Unflatten, nn.Identity)
_RESHAPING = (
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "float"),
    *(torch.flatten, torch.reshape, torch.squeeze, torch.unsqueeze),
)
_LAYOUT = ("size", "dim", "shape", "ndim", "device")
_CLEARLY_RANDOM = 500  # With fewer weights, a trained layer can pass for an untrained one.
_HEAD_GAIN = math.sqrt(6)  # from torch's initialisation to He's
_SATURATED, _SATURATED_UNTRAINED = 50.0, 5.0  # the length of a row of weights on mapped inputs


@dataclass(frozen=True)
class InputLayer:
    """The only layer that reads a model's inputs.

    Attributes:
        weights: The parameters that multiply the inputs.
        bias: Its bias, if a shift of the inputs can be folded into that.
        dense: Whether it is a matrix that acts on a whole record. Any linear map can be folded into
            such a layer, and only one common scale into any other.
        untrained: Whether its weights look like torch's own initialisation.
        head: The last matrix of a network that starts with a dense layer, if it looks so as well.
    """

    weights: tuple[Slot, ...]
    bias: Slot | None
    dense: bool
    untrained: bool
    head: Slot | None


def input_layer(model: FlatModel, record: Tensor) -> InputLayer | None:
    """The trainable linear layer that sees such a record through nothing but reshaping, if any."""
    module = model.training_copy()
    if not record.is_floating_point() or any(
        layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
        for layer in module.modules()
    ):
        return None
    slots = dict(zip(map(id, model.parameters(module)), model.slots, strict=True))
    uses = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    try:
        with forked():
            (layer,) = {_reader(nn.Sequential(module).train(mode)) for mode in (True, False)}
    except Exception:  # The modes differ, or the user's code fails on symbolic values.
        return None
    if layer is None:
        return None
    own = {name: slots.get(id(p)) for name, p in layer.named_parameters() if uses[id(p)] == 1}
    names = ["weight_ih_l0" if isinstance(layer, _RECURRENT) else "weight"]
    names += ["weight_ih_l0_reverse"] * getattr(layer, "bidirectional", False)
    weights = tuple(slot for name in names if (slot := own.get(name)))
    if len(weights) < len(names):
        return None
    dense = isinstance(layer, nn.Linear) and layer.in_features == record.numel()
    fan = layer.hidden_size if isinstance(layer, _RECURRENT) else weights[0].shape[1:].numel()
    values = torch.cat([layer.get_parameter(name).detach().flatten() for name in names])
    untrained = _is_uniform(values * math.sqrt(fan)) or not values.any()
    *_, last = (each for each in module.modules() if type(each) in _LINEAR_LAYERS)
    head = None
    if dense and last is not layer and isinstance(last, nn.Linear):
        drawn = last.weight.detach().flatten() * math.sqrt(last.in_features)
        head = slots.get(id(last.weight)) if _is_uniform(drawn) else None
    return InputLayer(weights, own.get("bias") if dense else None, dense, untrained, head)


def folded(weights: Tensor, layer: InputLayer | None, input_map: InputMap | None) -> Tensor:
    """The weights that do to raw inputs what these do to mapped ones."""
    if input_map is None or layer is None:
        return weights
    return _rewritten(weights, layer, input_map.fold, float(input_map.scale[0]))


def first_weights(weights: Tensor, layer: InputLayer | None, input_map: InputMap) -> Tensor:
    """The weights that training on mapped inputs starts from, given the model's own.

    Weights that may have been trained keep their function, unless that is saturated, as it is for
    random weights on inputs in dollars. Others act on the mapped inputs as they are. An untrained
    head is widened, so that more of each clipped gradient goes to the layers below it.
    """
    if layer is None:
        return weights
    if layer.untrained and sum(slot.stop - slot.start for slot in layer.weights) >= _CLEARLY_RANDOM:
        weights = weights.clone()
        if layer.head:
            layer.head.of(weights).mul_(_HEAD_GAIN)
        return weights
    same = _rewritten(weights, layer, input_map.unfold, 1 / float(input_map.scale[0]))
    slots = (*layer.weights, *filter(None, [layer.bias]))
    squares = sum(slot.of(same).square().sum() / slot.shape[0] for slot in slots)
    return (
        same
        if squares <= (_SATURATED_UNTRAINED if layer.untrained else _SATURATED) ** 2
        else weights
    )


def _rewritten(
    weights: Tensor,
    layer: InputLayer,
    dense: Callable[[Tensor], tuple[Tensor, Tensor]],
    scale: float,
) -> Tensor:
    """A copy in which the layer has been through `dense` or, if it is not dense, is scaled."""
    weights = weights.clone()
    for slot in layer.weights:
        matrix = slot.of(weights)
        changed, shift = dense(matrix) if layer.dense else (matrix * scale, 0.0)
        matrix.copy_(changed)
        if layer.bias:
            layer.bias.of(weights).add_(shift)
    return weights


def _reader(model: nn.Module) -> nn.Module | None:
    """The linear layer that the input reaches, if nothing else uses the input or that layer."""
    nodes = list(fx.Tracer().trace(model).nodes)
    node = nodes[0]
    while True:
        users = [user for user in node.users if not _reads_layout(user)]
        if len(users) != 1 or users[0].args[:1] != (node,):
            return None
        node = users[0]
        if node.op != "call_module":
            casts = any(isinstance(a, torch.dtype) for a in (*node.args, *node.kwargs.values()))
            if node.target not in _RESHAPING or casts:
                return None
        elif type(layer := model.get_submodule(str(node.target))) not in _RESHAPING_LAYERS:
            # A call of a layer around this one, or a direct read, would use its parameters too.
            paths = [f"{n.target}." for n in nodes if n.op in ("call_module", "get_attr")]
            path = f"{node.target}."
            uses = sum(other.startswith(path) or path.startswith(other) for other in paths)
            return layer if type(layer) in _LINEAR_LAYERS and uses == 1 else None


def _reads_layout(node: fx.Node) -> bool:
    return (node.args[1] if node.target is getattr else node.target) in _LAYOUT


def _is_uniform(values: Tensor) -> bool:
    """Whether the values could be uniform on [-1, 1]. The test wrongly refuses one in a million."""
    count, values = len(values), values.cpu().double().sort().values
    gap = ((values + 1) / 2 - (torch.arange(count, dtype=torch.float64) + 0.5) / count).abs().max()
    return bool(values.abs().max() <= 1 + 1e-6 and gap <= math.sqrt(math.log(2e6) / (2 * count)))
