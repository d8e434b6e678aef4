"""Inputs made of several tensors, and how a model is called on any inputs."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import register_pytree_node


@dataclass(frozen=True, eq=False, repr=False)
class Fields:
    """A dictionary or tuple of tensors, which stands where one input tensor would.

    Each method does to every tensor what the tensor's own method does. A tuple has no `names`.
    """

    parts: tuple[Tensor, ...]
    names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, index: Any) -> Any:
        return each(lambda part: part[index], self)

    def clone(self) -> Any:
        return each(Tensor.clone, self)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return each(lambda part: part.to(*args, **kwargs), self)

    def numel(self) -> int:
        return sum(map(Tensor.numel, self.parts))

    def is_floating_point(self) -> bool:
        return False

    @property
    def device(self) -> torch.device:
        return self.parts[0].device


register_pytree_node(
    Fields,
    lambda fields: (list(fields.parts), fields.names),
    lambda parts, names: Fields(tuple(parts), names),
)


def parts_of(inputs: Tensor | Fields) -> tuple[Tensor, ...]:
    """The tensors that the inputs consist of."""
    return inputs.parts if isinstance(inputs, Fields) else (inputs,)


def each(function: Callable[..., Tensor], *inputs: Any) -> Any:
    """Apply a function to tensors, or to the matching parts of `Fields`."""
    if not isinstance(inputs[0], Fields):
        return function(*inputs)
    return Fields(tuple(map(function, *map(parts_of, inputs))), inputs[0].names)


def as_given(inputs: Tensor | Fields) -> Any:
    """The tensor, dictionary or tuple that the user's code expects."""
    if not isinstance(inputs, Fields):
        return inputs
    return dict(zip(inputs.names, inputs.parts, strict=True)) if inputs.names else inputs.parts


def label_apart(item: Any) -> Any:
    """A Dataset's dictionary that holds a label as (inputs, target), and any other item as is."""
    if isinstance(item, Mapping) and (label := {"label", "labels"} & set(item)):
        return {key: item[key] for key in item if key not in label}, item[max(label)]
    return item


def call(module: nn.Module, inputs: Tensor | Fields) -> Tensor:
    """The module's outputs, or their `logits` if they have names.

    A dictionary or tuple becomes the arguments of `forward` if it fits them, and is otherwise
    passed whole.
    """
    given = as_given(inputs)
    args, kwargs = (given,), {}
    if given is not inputs:
        spread: Any = ((), given) if isinstance(given, dict) else (given, {})
        try:
            inspect.signature(module.forward).bind(*spread[0], **spread[1])
            args, kwargs = spread
        except TypeError:
            pass
    outputs: Any = module(*args, **kwargs)
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits", outputs)
    return getattr(outputs, "logits", outputs)
