"""The model that a private optimizer trains, and the ways into it that bypass that optimizer."""

import gc
from collections import Counter
from typing import Any

from opacus.grad_sample import gsm_base
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge.operations import nodes_from
from privacy.opacus_bridge.tracing import WRITTEN, Accumulator

WRAPPER = getattr(gsm_base, "AbstractGradSampleHooks", gsm_base.AbstractGradSampleModule)


class Snapshot:
    """A model as it was when a batch was delivered, for writes that no operation shows.

    Where records may be used `untraced`, any write to a parameter could hold them. Frozen ones can
    be too large to copy, so torch's count of their writes stands in for their values.
    """

    def __init__(self, model: nn.Module, *, untraced: bool) -> None:
        self._memory = [(each, each.data) for each in (*model.parameters(), *model.buffers())]
        self._values = [
            (layer, name, buffer, buffer.clone())
            for layer in model.modules()
            for name, buffer in layer.named_buffers(recurse=False)
        ]
        self._versions = [(p, p._version) for p in model.parameters() if untraced]
        self._weights = [
            (p.data, p.data.clone())
            for layer in model.modules()
            for p in layer.parameters(recurse=False)
            if untraced and (p.requires_grad or getattr(layer, "max_norm", None))
        ]

    def check(self) -> None:
        """Undo any change to a buffer or a parameter, and refuse it."""
        if (
            all(each.data_ptr() == data.data_ptr() for each, data in self._memory)
            and all(p._version == version for p, version in self._versions)
            and all(same(*pair) for pair in self._weights)
            and all(
                getattr(layer, name).data_ptr() == buffer.data_ptr() and same(buffer, value)
                for layer, name, buffer, value in self._values
            )
        ):
            return
        for data, value in self._weights:
            data.copy_(value)
        for each, data in self._memory:
            each.data = data
        for layer, name, buffer, value in self._values:
            setattr(layer, name, buffer.copy_(value))
        raise UnaccountableLoop(WRITTEN)


def same(tensor: Tensor, value: Tensor) -> bool:
    return tensor.equal(value) or tensor.allclose(value, 0, 0, equal_nan=True)


def wrapper_of(optimizer: DPOptimizer) -> Any:
    """Opacus's wrapper of the model. Its optimizer keeps no reference to it."""
    if noted := vars(optimizer).get(
        "_wrapper"
    ):  # By `make_private`, once the bridge has wrapped it.
        return noted
    wanted = set(optimizer.params)
    for found in gc.get_objects():
        live = issubclass(type(found), WRAPPER) and getattr(found, "hooks_enabled", True)
        if live and hasattr(found, "_module") and wanted <= set(found._module.parameters()):
            return found
    raise UnaccountableLoop("no model that Opacus has wrapped holds this optimizer's parameters")


def is_wrapped(model: nn.Module | None) -> bool:
    """Opacus removes `grad_sample` when it lets go of a model."""
    return model is not None and any(hasattr(p, "grad_sample") for p in model.parameters())


def uses_batch_statistics(layer: Any) -> bool:
    """Whether this batch or instance norm would now normalise by, or store, a batch's moments."""
    if isinstance(layer, _BatchNorm):
        return layer.training or layer.running_mean is None
    return bool(layer.training and layer.running_mean is not None)


def graph_of(loss: Tensor) -> Counter[Any]:
    """The nodes of this loss's backward pass, and how many others lead to each."""
    return nodes_from(loss.grad_fn)


def plain_leaves(loss: Tensor) -> list[Tensor]:
    """The tensors that get a gradient from this loss, and are neither parameters nor traced."""
    leaves = (getattr(node, "variable", None) for node in graph_of(loss))
    return [leaf for leaf in leaves if type(leaf) in (Tensor, Accumulator)]  # type: ignore[misc]


def parameter_uses(loss: Tensor) -> dict[nn.Parameter, int]:
    """The parameters that this loss's gradient reaches, and by how many operations."""
    leaves = ((getattr(node, "variable", None), count) for node, count in graph_of(loss).items())
    # Expanded weights stand in for the parameters.
    leaves = ((getattr(leaf, "orig_weight", leaf), count) for leaf, count in leaves)
    return {leaf: count for leaf, count in leaves if isinstance(leaf, nn.Parameter)}
