"""The methods of torch and Opacus that the bridge wraps, for want of hooks.

Those that run before `attach_budget` are wrapped on import, and the rest by its first call. The
wrappers do nothing to a model or a data set that has no budget.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.data_loader import DPDataLoader
from opacus.grad_sample import grad_sample_module
from opacus.utils.batch_memory_manager import BatchSplittingSampler
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader
from torch.utils.hooks import BackwardHook

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import (
    backward_code,
    copies,
    draws,
    following,
    generators,
    gradients,
    holdings,
    model,
    passes,
    random_rows,
    saving,
    tracing,
)
from privacy.opacus_bridge.constants import is_declared, running_layers
from privacy.opacus_bridge.following import FOLLOWED, followed_in
from privacy.opacus_bridge.losses import batch_axis, check_rows
from privacy.opacus_bridge.operations import Drawn, Rows


def install() -> None:
    _wrap_all()
    if checks := sys.modules.get("transformers.utils.import_utils"):
        _skip_shortcuts(checks)


@cache
def _wrap_all() -> None:
    _wrap(DPTensorFastGradientClipping, "backward", passes.ghost_backward)
    _wrap(DataLoader, "__iter__", draws.iterate)
    _wrap(BatchSplittingSampler, "__iter__", draws.split)
    _wrap(BatchSplittingSampler, "__len__", draws.split_length)
    _wrap(torch.autograd, "backward", passes.backward)
    _wrap(torch.autograd, "grad", passes.grad)
    _wrap(torch.amp.GradScaler, "scale", passes.scale)
    _wrap(torch.nn.Parameter, "__deepcopy__", _deep_copy)
    _wrap(torch.nn.Module, "_load_from_state_dict", _load)
    _wrap(torch.nn.Module, "__setattr__", _assign)
    _wrap(_BatchNorm, "forward", _normalise)
    _wrap(_InstanceNorm, "forward", _normalise)
    _wrap(grad_sample_module, "ft_compute_per_sample_gradient", _rerun)
    for owner in torch.nn.Module, torch.nn.Parameter, model.WRAPPER:
        _wrap(owner, "__reduce_ex__", _reduce)
    _wrap(model.WRAPPER, "cleanup" if hasattr(model.WRAPPER, "cleanup") else "_close", _let_go)
    _wrap(torch.jit._recursive, "create_script_module", _script)
    _wrap(torch.jit, "trace", _trace)
    _wrap(torch.export.ExportedProgram, "__init__", _export)
    torch.Tensor.__setattr__ = tracing.set_attribute  # type: ignore[assignment]
    tracing.Traced.register_hook = backward_code.register_hook  # type: ignore[method-assign, assignment]
    torch.get_rng_state = _secret_state
    _wrap(BackwardHook, "__init__", _note_layer_hooks)
    _wrap(BackwardHook, "setup_input_hook", _trace_layer_inputs)
    _wrap(BackwardHook, "setup_output_hook", _pair_with_input)
    _wrap(torch.distributions.Distribution, "__init__", _skip_validation)
    _wrap(ReduceLROnPlateau, "step", _plateau_step)
    register_module_buffer_registration_hook(_refuse_private_state)
    register_module_parameter_registration_hook(_refuse_private_state)
    register_module_parameter_registration_hook(copies.note_new)
    register_optimizer_step_pre_hook(following.refuse_unpaid_step)
    register_optimizer_step_post_hook(following.use_up_payment)


@cache
def _skip_shortcuts(checks: Any) -> None:
    """Unless transformers takes itself to be compiled, it asks whether a mask is all ones."""
    compiling = checks.is_torchdynamo_compiling
    checks.is_torchdynamo_compiling = lambda: compiling() or random_rows.is_open()


def _make_private(engine: PrivacyEngine, original: Callable[[], Any]) -> Any:
    made = following.make_private(engine, original)
    if made[0] in FOLLOWED:  # An adapter may have brought transformers since the last call.
        install()
    return made


def _skip_validation(distribution: Any, original: Callable[[], None]) -> None:
    """By default, a distribution reads its arguments' values to check them."""
    if random_rows.is_open():
        distribution._validate_args = False
    original()


def _wrap(owner: Any, name: str, around: Callable[[Any, Any], Any]) -> None:
    original = getattr(owner, name)

    first = next(iter(inspect.signature(original).parameters))

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        args = (kwargs.pop(first),) if first in kwargs and not args else args
        try:
            return around(args[0], partial(original, *args, **kwargs))
        except UnaccountableLoop:
            generators.reseed()
            raise

    setattr(owner, name, method)


def _load(layer: torch.nn.Module, original: "partial[None]") -> None:
    given = dict(zip(("self", "state_dict", "prefix"), original.args, strict=False))
    given |= original.keywords
    state, prefix = given["state_dict"], given["prefix"]
    for name in *layer._parameters, *layer._buffers:
        _refuse_private_state(layer, name, state.get(prefix + name))
    original()
    copies.note_loaded(p for name, p in layer._parameters.items() if prefix + name in state)


def _is_shareable(part: Any) -> bool:
    """Whether a layer or parameter is meant to hold nothing of the records but by noised steps."""
    return part in FOLLOWED or (isinstance(part, torch.nn.Module) and is_declared(part))


def _assign(layer: torch.nn.Module, original: "partial[None]") -> None:
    if _is_shareable(layer) and (name := original.args[1]) != "max_batch_len":
        # The mode ends with the step or the batch's iterator, and the model may run after that.
        followed = FOLLOWED.get(layer)
        running = bool(followed and running_layers() and model.is_wrapped(followed.meter.model()))
        saving.note_assignment(layer, name, in_batch=random_rows.is_open() or running)
    original()


def _deep_copy(parameter: torch.nn.Parameter, original: Callable[[], Any]) -> Any:
    tracing.note_copy(parameter, made := original())
    copies.note_copied(parameter)
    return made


def _to_dlpack(data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return _TO_DLPACK(tracing.read_copy(data), *args, **kwargs)


def _secret_state() -> torch.Tensor:
    """A checkpoint saves the generators' state, to draw the same masks in the backward pass."""
    if random_rows.is_open():
        generators.keep_secret()
    return torch.random.get_rng_state()


def _let_go(wrapper: Any, original: Callable[[], None]) -> None:
    if wrapper in FOLLOWED:
        saving.clear(wrapper._module)
    original()


def _script(module: torch.nn.Module, original: Callable[[], Any]) -> Any:
    """A model may have run on a private batch since Opacus let go, or be scripted before that."""
    if any(map(_is_shareable, module.modules())):
        saving.clear(module)
    return original()


def _export(program: Any, original: Callable[[], None]) -> None:
    """An exported program keeps its example inputs, with all the memory that they are views of."""

    def zeros(tensor: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(tracing.untraced(tensor))

    original()
    if any(value in FOLLOWED for value in program.state_dict.values()):
        _refuse_example(program._example_inputs)
        program._example_inputs = tree_map_only(torch.Tensor, zeros, program._example_inputs)


def _trace(traced: Any, original: "partial[Any]") -> Any:
    if isinstance(traced, torch.nn.Module) and any(map(_is_shareable, traced.modules())):
        _refuse_example((original.args, original.keywords))
    return original()


def _refuse_example(inputs: Any) -> None:
    if any(isinstance(each, tracing.Traced) for each in tree_leaves(inputs)):
        raise UnaccountableLoop(
            "the file would hold the size of this private batch, with no noise. Give an example "
            "input of a shape that you choose, such as torch.zeros(1, *x.shape[1:])"
        )


def _reduce(owner: Any, original: Callable[[], Any]) -> Any:
    if isinstance(owner, torch.nn.Parameter):
        copies.note_copied(owner)
    return saving.without_records(owner, original()) if _is_shareable(owner) else original()


def _normalise(layer: torch.nn.Module, original: Callable[[], Any]) -> Any:
    followed = FOLLOWED.get(layer)
    if followed and model.uses_batch_statistics(layer) and model.is_wrapped(followed.meter.model()):
        raise UnaccountableLoop(
            f"{layer} would take statistics of the batch with no noise, even if it is frozen. "
            "Call eval() on it after each model.train(), or replace it with GroupNorm"
        )
    return original()


def _rerun(layer: torch.nn.Module, original: "partial[Any]") -> Any:
    return gradients.alone(original.func, *original.args) if layer in FOLLOWED else original()


def _note_layer_hooks(hooks: Any, original: Callable[[], None]) -> None:
    original()
    if hooks.module in FOLLOWED:
        hooks.earlier_calls = len(vars(hooks.module).get("activations", ()))
    hooks.user_hooks = list(map(backward_code.reading_only, hooks.user_hooks))
    hooks.user_pre_hooks = list(map(backward_code.reading_only, hooks.user_pre_hooks))


def _pair_with_input(hooks: Any, original: Callable[[], Any]) -> Any:
    """Opacus gives a gradient the layer's last stored input, which may be another call's."""
    if followed := FOLLOWED.get(hooks.module):
        stored = vars(hooks.module).get("activations", [])[hooks.earlier_calls :]
        pair = partial(_bring_forward, followed.meter.wrapper, stored[-1:])
        hooks.user_hooks = [pair, *hooks.user_hooks]
    outputs = original()
    if followed and stored:
        axis = batch_axis(hooks.module, batch_first=followed.meter.batch_first)
        first = tree_leaves(outputs)[0]
        check_rows(first, first, axis)
    return outputs


def _bring_forward(wrapper: Callable[[], Any], own: list[Any], layer: Any, *_: Any) -> None:
    stored = vars(layer).get("activations")
    if stored and getattr(wrapper(), "hooks_enabled", False):
        inputs = own.pop() if own else None  # The graph may outlive its need of them.
        stored.sort(key=lambda each: each is inputs)
        if stored[-1] is not inputs:
            raise UnaccountableLoop(
                f"the loss uses a call of {type(layer).__name__} whose input Opacus has not kept. "
                "Call the model in training mode, once the batch has been delivered"
            )


def _trace_layer_inputs(hooks: Any, original: "partial[Any]") -> Any:
    """Opacus gives row i of a layer to record i, even if the input is the same for all records."""
    followed, layer = FOLLOWED.get(hooks.module), hooks.module
    trains = followed and layer.training and torch.is_grad_enabled()
    if not trains or not (trace := followed.meter.sampler.current):
        return original()
    if not random_rows.is_open() and any(
        getattr(each, "_trace", None) is trace for each in original.args[1]
    ):
        # It ended with its iterator, as in `next(iter(loader))`. The backward graph holds `hooks`.
        weakref.finalize(hooks, random_rows.RandomRows(trace).end)
    if trace.alone and trace.opened:
        return original()
    axis = batch_axis(layer, batch_first=followed.meter.batch_first)

    def joined(each: Any) -> Any:
        private = isinstance(each, tracing.Traced) and not isinstance(each._layout, Drawn)
        untraced = isinstance(each, torch.Tensor) and not private
        has_rows = untraced and each.shape[axis:][:1] == (trace.records,)
        return tracing.joined(each, trace, Rows(axis)) if has_rows else each

    return original.func(hooks, tuple(map(joined, original.args[1])))


def _plateau_step(scheduler: ReduceLROnPlateau, original: "partial[Any]") -> None:
    metric = original.keywords.get("metrics", (*original.args, None)[1])
    for _, followed in followed_in(scheduler.optimizer)[:1]:
        read = followed.meter.sampler.constants.read or isinstance(metric, tracing.Traced)
        if read and model.is_wrapped(followed.meter.model()) and not is_declared(metric):
            raise UnaccountableLoop(
                "the learning rate would follow a metric that may be computed from private "
                "records with no noise. For one from other data, step with declare_public(metric)"
            )
    original()


def _refuse_private_state(layer: torch.nn.Module, _: str, value: Any) -> None:
    if layer in FOLLOWED and isinstance(value, torch.Tensor) and tracing.is_private(value):
        tracing.refuse_write()


_wrap(PrivacyEngine, "make_private", _make_private)
_wrap(DataLoader, "__len__", draws.length)
_TO_DLPACK = torch.utils.dlpack.to_dlpack
torch.to_dlpack = torch.utils.dlpack.to_dlpack = _to_dlpack
DPDataLoader.from_data_loader = classmethod(holdings.from_data_loader)
