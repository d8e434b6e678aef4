"""Keeps a budget with a model's parameters, whichever optimizer or loader comes to use them.

There is no hook for a second `make_private`, a delivered batch, a backward pass, a layer's
statistics, pickling or an assignment to a tensor's `data`. The first `follow` in a process wraps
those methods, except `make_private`, which runs before it and so is wrapped on import. The wrappers
do nothing to a model or a data set that has no budget.
"""

import inspect
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from itertools import zip_longest
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.data_loader import DPDataLoader
from opacus.grad_sample import grad_sample_module
from opacus.layers.dp_rnn import DPRNNBase
from opacus.optimizers import DPOptimizer
from opacus.utils.batch_memory_manager import BatchSplittingSampler
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from torch.utils.hooks import BackwardHook
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import (
    backward_code,
    clipping,
    draws,
    generators,
    gradients,
    holdings,
    model,
    random_rows,
    saving,
    tracing,
)
from privacy.opacus_bridge.constants import LOOPS, is_declared
from privacy.opacus_bridge.meter import Meter, Payer, add_secret_noise, drop_gradients
from privacy.opacus_bridge.operations import Drawn, Rows


@dataclass
class _Followed:
    """The meter that last held a parameter or layer, and whether its gradient has been paid for."""

    meter: Meter
    paid: bool = False


_FOLLOWED = WeakIdKeyDictionary()
_IN_GHOST_PASS: set[Meter] = set()  # These meters' losses were checked before their reduction.
_UNPAID = (
    "this model has a budget, and this step was not charged to it. Step the optimizer that "
    "make_private returned, after attach_budget, and give it all the parameters that you train. "
    "To train on public data, first take the model from Opacus with to_standard_module()"
)


def payer_of(optimizer: Optimizer) -> Payer | None:
    """Who pays for training this optimizer's model, if any part of it has a budget."""
    return meter.payer if (meter := _earlier_meter(optimizer)) else None


def _earlier_meter(optimizer: Optimizer) -> Meter | None:
    """The optimizer's own parameters may all be new, as with a new head or an adapter."""
    parts = [parameter for parameter, _ in _followed(optimizer)]
    if not parts and isinstance(optimizer, DPOptimizer):
        with suppress(UnaccountableLoop):
            module = model.wrapper_of(optimizer)._module
            # Unrelated models may share a layer that has no parameters.
            layers = (each for each in module.modules() if list(each.parameters()))
            parts = [*module.parameters(), *layers]
    return next((_FOLLOWED[part].meter for part in parts if part in _FOLLOWED), None)


def follow(
    optimizer: DPOptimizer, loader: DataLoader[Any], payer: Payer, *, inherited: bool = False
) -> None:
    """Charge this optimizer's steps. An `inherited` payer may still be replaced by the user's."""
    unmetered = vars(optimizer).get("_unmetered")
    if "pre_step" in vars(optimizer) and not unmetered:
        raise UnaccountableLoop("this optimizer already has a budget, or a replaced pre_step")
    sampler = draws.WatchedSampler.of(loader, vouched=payer.vouched)
    records = holdings.Records(loader.dataset)

    def check_account() -> None:
        if payer.bare and not payer.ledger.charges:
            records.check_untrained()

    if not inherited:
        check_account()
    holdings.claim(payer.ledger, payer.client, loader.dataset)
    meter = Meter(optimizer, sampler, payer)
    module: Any = meter.model()
    if any(map(tracing.is_private, module.parameters())):
        raise UnaccountableLoop("this model has learned from private batches with no noise")
    if earlier := _earlier_meter(optimizer):
        sampler.constants.inherit(earlier.sampler.constants)
    loops = holdings.Account.of(payer.ledger).loops
    sampler.constants.inherit(loops.get(payer.client, sampler.constants))
    loops[payer.client] = sampler.constants
    if payer.size and hasattr(loader, "sample_rate"):
        loader.sample_rate = meter.sampler.sample_rate
    opacus_pre_step = unmetered or optimizer.pre_step
    _install()
    if checks := sys.modules.get("transformers.utils.import_utils"):
        _skip_shortcuts(checks)
    tracing.MODELS.add(module)
    sampler.on_delivery, sampler.held = partial(_deliver, meter), meter.passes_held
    for part in (*module.parameters(), *module.modules(), meter.wrapper()):
        _FOLLOWED[part] = _Followed(meter)

    trace: Any = None  # Of the last batch in the sum.

    def pre_step(closure: Any = None) -> Any:
        nonlocal trace
        random_rows.close()
        generators.reseed()
        with _dropped_on_error(optimizer):
            trace = meter.note_batches(optimizer)
        with meter.without_opacus_count(optimizer), torch._C._DisableAutocast():
            if not (noised := opacus_pre_step(closure)):
                clipping.note_samples(optimizer, trace)
                tracing.trace_gradients(optimizer.params, trace)
        return noised

    def add_noise() -> None:  # Opacus's own step hook runs only after the noise.
        with _dropped_on_error(optimizer):
            check_account()
            meter.charge(optimizer)
        add_secret_noise(optimizer)
        clipping.note_samples(optimizer, trace)
        records.note_step()
        loops[payer.client] = sampler.constants
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if not parameter.requires_grad:  # Opacus gives it no noise.
                parameter.grad = None
            _FOLLOWED[parameter] = _Followed(meter, paid=True)

    vars(optimizer).update(
        pre_step=pre_step, add_noise=add_noise, _unmetered=inherited and opacus_pre_step
    )


def _deliver(meter: Meter) -> None:
    """Before a batch reaches the model, extend the budget to any part that it has gained."""
    if (module := meter.model()) is not None:
        if len(meter.sampler._waiting) == 1:  # No earlier batch may yet have its backward pass.
            gradients.forget_passes(module)
        for part in (*module.parameters(), *module.modules()):
            if part not in _FOLLOWED:
                _FOLLOWED[part] = _Followed(meter)
    meter.take_snapshot()


def _followed(optimizer: Optimizer) -> list[tuple[Any, _Followed]]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [(p, _FOLLOWED[p]) for p in parameters if p in _FOLLOWED]


@contextmanager
def _dropped_on_error(optimizer: DPOptimizer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        drop_gradients(optimizer)
        generators.reseed()
        raise


@cache
def _install() -> None:
    _wrap(DPTensorFastGradientClipping, "backward", _ghost_backward)
    _wrap(DataLoader, "__iter__", draws.iterate)
    _wrap(BatchSplittingSampler, "__iter__", draws.split)
    _wrap(BatchSplittingSampler, "__len__", draws.split_length)
    _wrap(torch.autograd, "backward", _backward)
    _wrap(torch.autograd, "grad", _grad)
    _wrap(torch.amp.GradScaler, "scale", _scale)
    _wrap(torch.nn.Parameter, "__deepcopy__", _deep_copy)
    _wrap(torch.nn.Module, "_load_from_state_dict", _load)
    _wrap(_BatchNorm, "forward", _normalise)
    _wrap(_InstanceNorm, "forward", _normalise)
    _wrap(grad_sample_module, "ft_compute_per_sample_gradient", _rerun)
    _wrap(DPRNNBase, "forward", _recur)
    for owner in torch.nn.Module, torch.nn.Parameter, model.WRAPPER:
        _wrap(owner, "__reduce_ex__", _reduce)
    _wrap(model.WRAPPER, "cleanup" if hasattr(model.WRAPPER, "cleanup") else "_close", _let_go)
    _wrap(torch.jit._recursive, "create_script_module", _script)
    torch.Tensor.__setattr__ = tracing.set_attribute  # type: ignore[assignment]
    tracing.Traced.register_hook = backward_code.register_hook  # type: ignore[method-assign, assignment]
    _wrap(BackwardHook, "__init__", _note_layer_hooks)
    _wrap(BackwardHook, "setup_input_hook", _trace_layer_inputs)
    _wrap(BackwardHook, "setup_output_hook", _pair_with_input)
    _wrap(torch.distributions.Distribution, "__init__", _skip_validation)
    _wrap(ReduceLROnPlateau, "step", _plateau_step)
    register_module_buffer_registration_hook(_refuse_private_state)
    register_module_parameter_registration_hook(_refuse_private_state)
    register_optimizer_step_pre_hook(_refuse_unpaid_step)
    register_optimizer_step_post_hook(_use_up_payment)


@cache
def _skip_shortcuts(checks: Any) -> None:
    """Unless transformers takes itself to be compiled, it asks whether a mask is all ones."""
    compiling = checks.is_torchdynamo_compiling
    checks.is_torchdynamo_compiling = lambda: compiling() or random_rows.is_open()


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


def _make_private(engine: PrivacyEngine, original: Callable[[], Any]) -> Any:
    _, optimizer, *_, loader = made = original()
    optimizer._wrapper, optimizer._accountant = made[0], engine.accountant
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    optimizer._calibrated = "make_private_with_epsilon" in callers
    if meter := _earlier_meter(optimizer):
        # Other records may be another client's. Their steps are refused until the user says whose.
        if len(meter.payer.ledger) == 1 or meter.sampler.dataset is loader.dataset:
            follow(optimizer, loader, meter.payer, inherited=True)
        else:
            unmetered = optimizer.pre_step
            vars(optimizer).update(pre_step=partial(_unnamed_step, optimizer), _unmetered=unmetered)
            for parameter in optimizer.params:
                _FOLLOWED.setdefault(parameter, _Followed(meter))
    return made


def _unnamed_step(optimizer: DPOptimizer, closure: Any = None) -> None:
    """Refuse the step before Opacus's accountant counts it."""
    with _dropped_on_error(optimizer):
        raise UnaccountableLoop(_UNPAID)


def _backward(losses: Any, original: "partial[None]") -> None:
    """Check a private batch's loss before its gradient reaches a model that has a budget."""
    losses = tree_leaves(losses)
    weights = tree_leaves(original.keywords.get("grad_tensors", (*original.args, None)[1]))
    traced = [each for each in (*losses, *weights) if isinstance(each, tracing.Traced)]
    reached = {p for loss in losses if traced for p in model.parameter_uses(loss)}
    meters = {_FOLLOWED[p].meter if p in _FOLLOWED else None for p in reached}
    if (meter := next(filter(None, meters), None)) is None:
        original()
        if traced:  # Whatever learns from these gradients is then private.
            leaves = [leaf for loss in losses for leaf in model.plain_leaves(loss)]
            tracing.trace_gradients((*reached, *leaves), traced[0]._trace)
        return _note_other_pass()
    optimizer = meter.optimizer()
    if optimizer is None or not model.is_wrapped(meter.model()):
        raise UnaccountableLoop("this batch is private, and Opacus has let go of the model")
    with _dropped_on_error(optimizer):
        leaves = [leaf for loss in losses for leaf in model.plain_leaves(loss)]
        if len(meters) > 1 or any(map(tracing.is_private, leaves)):
            raise UnaccountableLoop(
                "a parameter outside the private model would get a raw gradient. Freeze it, or "
                "put it in the model before make_private"
            )
        terms = [_weighted(*pair) for pair in zip_longest(losses, weights)]
        whole = sum(terms[1:], terms[0])
        if meter not in _IN_GHOST_PASS:
            meter.check_loss(whole, meter.reduction)
    for parameter in (p for p in (*reached, *leaves) if isinstance(p.grad, tracing.Traced)):
        parameter.grad = None
    trace = traced[0]._trace
    own_code = nullcontext() if meter.payer.vouched else backward_code.checked(losses, trace)
    hooks, own_pass = meter.wrapper(), gradients.replaced(trace, in_own_pass=True)
    with _dropped_on_error(optimizer), own_code, own_pass, gradients.mended_samplers(hooks):
        if trace.narrow and meter.reduction == "mean":
            gradients.as_a_sum(hooks, whole, trace.records, original)
        else:
            original()
    for parameter in reached.difference(optimizer.params):  # These would never get noise.
        parameter.grad = None
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in reached):
        trace.note_read()
    clipping.note_samples(optimizer, trace)
    tracing.trace_gradients((*reached, *leaves), trace)
    return None


def _grad(outputs: Any, original: Callable[[], Any]) -> Any:
    found = original()
    if torch._C._current_graph_task_id() == -1:  # Opacus takes gradients within a backward pass.
        for each in tree_leaves(outputs):
            if isinstance(each, tracing.Traced):
                return tracing.raw(found, each._trace)
    return found


def _note_other_pass() -> None:
    """A backward pass that no step pays for may have had the records by a way with no trace."""
    for constants in list(LOOPS):
        constants.read = True


def _scale(scaler: torch.amp.GradScaler, original: "partial[Any]") -> Any:
    for each in tree_leaves((original.args[1:], original.keywords)) if scaler.is_enabled() else ():
        loss = getattr(each, "loss_per_sample", each)
        if isinstance(loss, tracing.Traced) and any(
            p in _FOLLOWED for p in model.parameter_uses(loss)
        ):
            raise UnaccountableLoop(
                "a GradScaler skips steps and sets its scale by the raw gradients, with no noise. "
                "Pass enabled=False, and use torch.autocast with bfloat16, which needs no scaler"
            )
    return original()


def _load(layer: torch.nn.Module, original: "partial[None]") -> None:
    given = dict(zip(("self", "state_dict", "prefix"), original.args, strict=False))
    given |= original.keywords
    state, prefix = given["state_dict"], given["prefix"]
    for name in *layer._parameters, *layer._buffers:
        _refuse_private_state(layer, name, state.get(prefix + name))
    original()


def _deep_copy(parameter: torch.nn.Parameter, original: Callable[[], Any]) -> Any:
    tracing.note_copy(parameter, made := original())
    return made


def _let_go(wrapper: Any, original: Callable[[], None]) -> None:
    if wrapper in _FOLLOWED:
        saving.clear(wrapper._module)
    original()


def _script(module: torch.nn.Module, original: Callable[[], Any]) -> Any:
    """A model may have run on a private batch since Opacus let go, or be scripted before that."""
    if any(layer in _FOLLOWED for layer in module.modules()):
        saving.clear(module)
    return original()


def _weighted(loss: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """The loss whose gradient `loss.backward(weight)` computes."""
    if weight is None or (not weight.ndim and tracing.untraced(weight) == 1):
        return loss
    return (loss * weight).sum()


def _ghost_backward(loss: DPTensorFastGradientClipping, original: Callable[[], None]) -> None:
    if not (followed := _followed(loss.optimizer)):
        return original()
    meter = followed[0][1].meter
    with _dropped_on_error(loss.optimizer):
        clipping.check_ghost_loss(loss)
        meter.check_loss(loss.loss_per_sample, None)
        trace = getattr(loss.loss_per_sample, "_trace", meter.sampler.current)
        _IN_GHOST_PASS.add(meter)
        try:
            gradients.ghost_backward(loss, trace.drawn if trace else 0)
        finally:
            _IN_GHOST_PASS.discard(meter)
        for parameter in set(loss.module.trainable_parameters).difference(loss.optimizer.params):
            parameter.grad = None
        if isinstance(loss.loss_per_sample, tracing.Traced):
            tracing.trace_gradients(loss.optimizer.params, loss.loss_per_sample._trace)
            norms = loss.module.per_sample_gradient_norms
            loss.module.per_sample_gradient_norms = tracing.raw(norms, loss.loss_per_sample._trace)
        return clipping.note_ghost_pass(loss)


def _reduce(owner: Any, original: Callable[[], Any]) -> Any:
    return saving.without_records(owner, original()) if owner in _FOLLOWED else original()


def _normalise(layer: torch.nn.Module, original: Callable[[], Any]) -> Any:
    followed = _FOLLOWED.get(layer)
    if followed and model.uses_batch_statistics(layer) and model.is_wrapped(followed.meter.model()):
        raise UnaccountableLoop(
            f"{layer} would take statistics of the batch with no noise, even if it is frozen. "
            "Call eval() on it after each model.train(), or replace it with GroupNorm"
        )
    return original()


def _recur(layer: torch.nn.Module, original: "partial[Any]") -> Any:
    inputs = (*original.args, *original.keywords.values())
    reordered = any(getattr(each, "sorted_indices", None) is not None for each in inputs)
    if reordered and layer in _FOLLOWED and torch.is_grad_enabled() and model.is_wrapped(layer):
        raise UnaccountableLoop(
            "with enforce_sorted=False, Opacus clips one record's recurrent gradient together with "
            "another's other layers. Pad to a fixed length, or sort the batch in its collate_fn"
        )
    return original()


def _rerun(layer: torch.nn.Module, original: "partial[Any]") -> Any:
    return gradients.alone(original.func, *original.args) if layer in _FOLLOWED else original()


def _note_layer_hooks(hooks: Any, original: Callable[[], None]) -> None:
    original()
    if hooks.module in _FOLLOWED:
        hooks.earlier_calls = len(vars(hooks.module).get("activations", ()))
        hooks.user_hooks = list(map(backward_code.reading_only, hooks.user_hooks))
        hooks.user_pre_hooks = list(map(backward_code.reading_only, hooks.user_pre_hooks))


def _pair_with_input(hooks: Any, original: Callable[[], Any]) -> Any:
    """Opacus gives a gradient the layer's last stored input, which may be another call's."""
    if followed := _FOLLOWED.get(hooks.module):
        stored = vars(hooks.module).get("activations", [])[hooks.earlier_calls :]
        pair = partial(_bring_forward, followed.meter.wrapper, stored[-1:])
        hooks.user_hooks = [pair, *hooks.user_hooks]
    return original()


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
    followed, layer = _FOLLOWED.get(hooks.module), hooks.module
    trains = followed and layer.training and torch.is_grad_enabled()
    if not trains or not (trace := followed.meter.sampler.current):
        return original()
    if not random_rows.is_open() and any(
        getattr(each, "_trace", None) is trace for each in original.args[1]
    ):
        # It ended with its iterator, as in `next(iter(loader))`. The backward graph holds `hooks`.
        weakref.finalize(hooks, random_rows.RandomRows(trace).end)
    if followed.meter.payer.vouched:
        return original()
    axis = tracing.batch_axis(layer, batch_first=followed.meter.batch_first)

    def joined(each: Any) -> Any:
        private = isinstance(each, tracing.Traced) and not isinstance(each._layout, Drawn)
        untraced = isinstance(each, torch.Tensor) and not private
        has_rows = untraced and each.shape[axis:][:1] == (trace.records,)
        return tracing.joined(each, trace, Rows(axis)) if has_rows else each

    return original.func(hooks, tuple(map(joined, original.args[1])))


def _plateau_step(scheduler: ReduceLROnPlateau, original: "partial[Any]") -> None:
    metric = original.keywords.get("metrics", (*original.args, None)[1])
    for _, followed in _followed(scheduler.optimizer)[:1]:
        read = followed.meter.sampler.constants.read or isinstance(metric, tracing.Traced)
        if read and model.is_wrapped(followed.meter.model()) and not is_declared(metric):
            raise UnaccountableLoop(
                "the learning rate would follow a metric that may be computed from private "
                "records with no noise. For one from other data, step with declare_public(metric)"
            )
    original()


def _refuse_private_state(layer: torch.nn.Module, _: str, value: Any) -> None:
    if layer in _FOLLOWED and isinstance(value, torch.Tensor) and tracing.is_private(value):
        tracing.refuse_write()


def _refuse_unpaid_step(optimizer: Optimizer, *_: Any) -> None:
    """torch calls this before the step of any optimizer, such as the one that Opacus wraps."""
    if isinstance(optimizer, DPOptimizer):
        return
    followed = _followed(optimizer)
    wrapped = {its.meter for _, its in followed if not its.paid}
    wrapped = {meter for meter in wrapped if model.is_wrapped(meter.model())}
    unpaid = [p for p, its in followed if not its.paid and its.meter in wrapped]
    if unpaid:
        for parameter in unpaid:
            parameter.grad = parameter.summed_grad = None
            if hasattr(parameter, "grad_sample"):
                parameter.grad_sample = None
        generators.reseed()
        raise UnaccountableLoop(_UNPAID)


def _use_up_payment(optimizer: Optimizer, *_: Any) -> None:
    for _, followed in _followed(optimizer):
        followed.paid = False


_wrap(PrivacyEngine, "make_private", _make_private)
_wrap(DataLoader, "__len__", draws.length)
DPDataLoader.from_data_loader = classmethod(holdings.from_data_loader)
