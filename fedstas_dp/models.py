"""The built-in models and losses, and the user's own by name."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fedstas_dp.config.plugins import import_object
from fedstas_dp.data.fields import parts_of
from fedstas_dp.errors import ModelError

Loss = Callable[[Tensor, Tensor], Tensor]
"""`loss(outputs, targets)`, with one value for each record."""


def build_model(name: str, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build `linear`, `mlp`, `cnn` or `package.module:factory` for records of `input_shape`.

    First weights come from torch's global generator.
    """
    features = math.prod(input_shape)
    if name == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(features, outputs))
    if name == "mlp":
        return nn.Sequential(
            nn.Flatten(), nn.Linear(features, 50), nn.ReLU(), nn.Linear(50, outputs)
        )
    if name == "cnn":
        return _cnn(input_shape, outputs)
    if ":" not in name:
        raise ModelError(
            f"Unknown model {name!r}. Use linear, mlp, cnn or 'package.module:factory'."
        )
    factory = import_callable(name)
    if isinstance(factory, nn.Module):
        raise ModelError(f"{name!r} is a model. Name a function or class that builds one.")
    offered = {"input_shape": tuple(input_shape), "outputs": outputs}
    if not outputs:  # The caller's own tensors, whose private targets may not decide it.
        del offered["outputs"]
    try:
        wanted = inspect.signature(factory).parameters
        module = factory(**{key: value for key, value in offered.items() if key in wanted})
    except Exception as error:
        raise ModelError(
            f"The model factory {name!r} failed: {error}. It is called with no arguments "
            f"other than {' and '.join(offered)}, if its signature asks."
        ) from error
    if not isinstance(module, nn.Module):
        raise ModelError(f"{name!r} returned {type(module).__name__}, not a torch.nn.Module.")
    return module


def _cnn(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise ModelError(
            "The cnn model needs images of shape (channels, height, width), at least 4 pixels a "
            f"side, but a record has shape {tuple(input_shape)}. For a table use linear or mlp."
        )
    channels, *sides = input_shape
    # Kernel, stride and padding. The strided pair would leave nothing of a small image.
    first, second = ((8, 2, 3), (4, 2, 0)) if min(sides) >= 14 else ((3, 1, 1), (3, 1, 1))
    for kernel, stride, padding in (first, second):
        # The pooling takes back the convolution's "+ 1".
        sides = [(side + 2 * padding - kernel) // stride for side in sides]
    return nn.Sequential(
        nn.Conv2d(channels, 16, *first),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Conv2d(16, 32, *second),
        nn.Tanh(),
        nn.MaxPool2d(2, 1),
        nn.Flatten(),
        nn.Linear(32 * math.prod(sides), 32),
        nn.Tanh(),
        nn.Linear(32, outputs),
    )


def import_callable(name: str) -> Callable[..., Any]:
    """The function or class that `package.module:name` stands for."""
    found = import_object(name)
    if not callable(found):
        raise ModelError(f"{name!r} is {type(found).__name__}, which cannot be called.")
    return found


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each record's cross-entropy from logits, averaged over its labels that are not -100."""
    if outputs.dim() == 2 and outputs.shape[1] <= 32 and targets.shape == outputs.shape[:1]:
        # With few classes, the softmax is several times faster when records are the inner axis.
        # Padding them to whole vectors keeps a record's rounding independent of its position.
        padded = [nn.functional.pad(t, (0, -len(targets) % 64))[None] for t in (outputs.T, targets)]
        return nn.functional.cross_entropy(padded[0], padded[1], reduction="none")[
            0, : len(targets)
        ]
    return _CROSS_ENTROPY.forward(outputs, targets)


def next_token(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each record's mean cross-entropy for predicting the token after each of its own.

    Outputs are `(records, tokens, vocabulary)`. Targets are the ids themselves, not shifted, with
    -100 for padding.
    """
    if outputs.shape[:-1] != targets.shape or targets.dim() != 2:
        raise ModelError("next_token needs one target and one row of outputs for each token.")
    following = nn.functional.pad(targets[:, 1:], (0, 1), value=-100)
    flat = nn.functional.cross_entropy(outputs.flatten(0, 1), following.flatten(), reduction="none")
    return flat.view_as(following).sum(1) / (following != -100).sum(1).clamp(min=1)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Each record's squared error, averaged over its outputs."""
    return _mean_by_record((outputs - _shaped_like(outputs, targets)).square())


def _class_axes(outputs: Tensor, targets: Tensor) -> list[int]:
    """Those of axis 1 and the last axis that can hold the classes of these labels."""
    shape = outputs.shape
    fits = {1: shape[2:], -1: shape[1:-1]}
    return [axis for axis, rest in fits.items() if len(shape) > 2 and rest == targets.shape[1:]]


def _mean_by_record(losses: Tensor) -> Tensor:
    return losses.flatten(1).mean(1) if losses.dim() > 1 else losses


def _shaped_like(outputs: Tensor, targets: Tensor) -> Tensor:
    """Broadcasting (n, 1) against (n,) would compare each output with every record's target."""
    if outputs.numel() != targets.numel():
        raise ModelError(
            f"The loss needs one target for each output, but a record's outputs have shape "
            f"{tuple(outputs.shape[1:])} and its targets {tuple(targets.shape[1:])}."
        )
    return targets.reshape(outputs.shape).to(outputs.dtype)


_ELEMENTWISE_LOSSES = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.HingeEmbeddingLoss,
    nn.HuberLoss,
    nn.KLDivLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.MultiLabelSoftMarginLoss,
    nn.PoissonNLLLoss,
    nn.SmoothL1Loss,
    nn.SoftMarginLoss,
)
_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_MARGIN_LOSSES = (nn.MultiLabelMarginLoss, nn.MultiMarginLoss)


class _PerRecord(nn.Module):
    """A stock loss, reduced within each record instead of over the batch."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.averages = loss.reduction in ("mean", "none")
        if isinstance(loss, _CLASS_LOSSES) and loss.weight is not None and loss.reduction == "mean":
            raise ModelError(
                f"{type(loss).__name__} with class weights divides by the total weight of the "
                "batch, which mixes records. Pass reduction='none' to weight each record alone."
            )
        self.loss = copy.deepcopy(loss)
        self.loss.reduction = "none"
        self.classes_last = False
        """Where the classes are if the shapes allow both axis 1 and the last axis."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if isinstance(self.loss, _ELEMENTWISE_LOSSES):
            # An axis after the records keeps the loss's own weights, and its means, off theirs.
            outputs, targets = outputs[:, None], _shaped_like(outputs, targets)[:, None]
            if any(weights.dim() >= outputs.dim() for weights in self.loss.buffers()):
                raise ModelError("The loss's weights have more axes than a record's outputs.")
        elif outputs.dim() < 2:  # torch would take the records for the classes of one record.
            raise ModelError(f"{type(self.loss).__name__} needs an output for each class.")
        elif -1 in (axes := _class_axes(outputs, targets)) and (self.classes_last or 1 not in axes):
            outputs = outputs.movedim(-1, 1)
        losses = self.loss.forward(outputs, targets)
        if losses.dim() <= 1:
            return losses.reshape(-1)
        losses = losses.flatten(1)
        if not self.averages:
            return losses.sum(1)
        if isinstance(self.loss, _CLASS_LOSSES) and not targets.is_floating_point():
            counted = (targets != self.loss.ignore_index).flatten(1).sum(1)
            return losses.sum(1) / counted.clamp(min=1)
        return losses.mean(1)


_CROSS_ENTROPY = _PerRecord(nn.CrossEntropyLoss())


def settle_class_axis(
    loss: Loss, module: Callable[[Tensor], Tensor], inputs: Tensor, outputs: Tensor, targets: Tensor
) -> Loss:
    """Tell a stock loss where the classes are, for records with as many tokens as classes.

    If the synthetic records are such, the model is given one that is a token shorter. The axis
    that keeps its size holds the classes.
    """
    stock = _CROSS_ENTROPY if loss is cross_entropy else loss
    by_class = type(stock) is _PerRecord and isinstance(stock.loss, _CLASS_LOSSES)
    if not by_class or -1 not in (axes := _class_axes(outputs, targets)):
        return loss
    settled: Any = copy.deepcopy(stock)
    if axes == [-1]:  # A record of another length may have as many tokens as classes.
        settled.classes_last = True
        return settled
    size = outputs.shape[1]
    shape = parts_of(inputs)[0].shape
    for axis in (axis for axis in range(1, len(shape)) if shape[axis] == size):
        with contextlib.suppress(Exception):  # The model may take one length only.
            shorter = module(inputs[:1][(slice(None),) * axis + (slice(size - 1),)].clone()).shape
            if (shorter[1] == size) != (shorter[-1] == size):
                settled.classes_last = shorter[-1] == size
                return settled
    if loss is cross_entropy:
        raise ModelError(
            f"A record's outputs have shape {tuple(outputs.shape[1:])}, so the classes could be on "
            "either axis. Put them on axis 1, and pass loss=nn.CrossEntropyLoss()."
        )
    return loss


def is_unmodified(layer: nn.Module) -> bool:
    """Whether a call of this layer runs its class's `forward`, with no hooks."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    hooked = any(
        getattr(layer, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}")
        for kind in kinds
    )
    return not hooked and not any(map(callable, vars(layer).values()))


def is_stock_loss(loss: Loss) -> bool:
    """Whether this is one of the losses above, which are known to keep a batch's records apart."""
    return type(loss) is _PerRecord or any(loss is named for named in _NAMED_LOSSES.values())


_NAMED_LOSSES: dict[str, Loss] = {
    loss.__name__: loss for loss in (cross_entropy, next_token, squared_error)
}
_DEFAULT_LOSSES = {"classification": "cross_entropy", "regression": "squared_error"}


def resolve_loss(loss: str | Callable[..., Any] | None, task: str) -> Loss:
    """Turn a name, a callable or None (the task's default) into a per-record loss."""
    if loss is None:
        if task not in _DEFAULT_LOSSES:
            raise ModelError(f"Unknown task {task!r}. Use classification or regression.")
        loss = _DEFAULT_LOSSES[task]
    if isinstance(loss, str):
        if loss in _NAMED_LOSSES:
            return _NAMED_LOSSES[loss]
        if ":" not in loss:
            raise ModelError(
                f"Unknown loss {loss!r}. Use {', '.join(_NAMED_LOSSES)} or "
                "'package.module:function'."
            )
        loss = import_callable(loss)
    if isinstance(loss, type):
        try:
            loss = loss()
        except TypeError as error:
            raise ModelError(f"Cannot build the loss with no arguments: {error}") from error
    if isinstance(loss, nn.Module) and type(loss) in (
        *_ELEMENTWISE_LOSSES,
        *_CLASS_LOSSES,
        *_MARGIN_LOSSES,
    ):
        return _PerRecord(loss) if is_unmodified(loss) else loss
    if type(loss).__module__ == nn.MSELoss.__module__ or not callable(loss):
        raise ModelError(
            f"{type(loss).__name__} cannot be used as the loss. Write a function "
            "loss(outputs, targets) that returns one value for each record."
        )
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        raise ModelError("The loss has trainable parameters. Move them into the model.")
    return loss
