"""Keeps a budget with a model's parameters, whichever optimizer or loader comes to use them."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.optimizers import DPOptimizer
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from privacy.core.errors import UnaccountableLoop
from privacy.opacus_bridge import (
    clipping,
    draws,
    generators,
    gradients,
    holdings,
    model,
    random_rows,
    tracing,
)
from privacy.opacus_bridge.meter import Meter, Payer, add_secret_noise, drop_gradients


@dataclass
class _Followed:
    """The meter that last held a parameter or layer, and whether its gradient has been paid for."""

    meter: Meter
    paid: bool = False


FOLLOWED = WeakIdKeyDictionary()
_PAYING = WeakIdKeyDictionary()  # The last ledger that paid for each data set.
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
    parts = [parameter for parameter, _ in followed_in(optimizer)]
    if not parts and isinstance(optimizer, DPOptimizer):
        with suppress(UnaccountableLoop):
            module = model.wrapper_of(optimizer)._module
            # Unrelated models may share a layer that has no parameters.
            layers = (each for each in module.modules() if list(each.parameters()))
            parts = [*module.parameters(), *layers]
    return next((FOLLOWED[part].meter for part in parts if part in FOLLOWED), None)


def follow(
    optimizer: DPOptimizer, loader: DataLoader[Any], payer: Payer, *, inherited: bool = False
) -> None:
    """Charge this optimizer's steps. An `inherited` payer may still be replaced by the user's."""
    unmetered = vars(optimizer).get("_unmetered")
    if "pre_step" in vars(optimizer) and not unmetered:
        raise UnaccountableLoop("this optimizer already has a budget, or a replaced pre_step")
    sampler = draws.WatchedSampler.of(loader)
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
    with suppress(TypeError):  # A list cannot be watched.
        _PAYING[loader.dataset] = payer.ledger
    if payer.size and hasattr(loader, "sample_rate"):
        loader.sample_rate = meter.sampler.sample_rate
    opacus_pre_step = unmetered or optimizer.pre_step
    tracing.MODELS.add(module)
    sampler.on_delivery, sampler.held = partial(_deliver, meter), meter.passes_held
    for part in (*module.parameters(), *module.modules(), meter.wrapper()):
        FOLLOWED[part] = _Followed(meter)

    trace: Any = None  # Of the last batch in the sum.
    records = holdings.Records(loader.dataset)

    def pre_step(closure: Any = None) -> Any:
        nonlocal trace
        random_rows.close()
        generators.reseed()
        with dropped_on_error(optimizer):
            trace = meter.note_batches(optimizer)
        with meter.without_opacus_count(optimizer), torch._C._DisableAutocast():
            if not (noised := opacus_pre_step(closure)):
                clipping.note_samples(optimizer, trace)
                tracing.trace_gradients(optimizer.params, trace)
        return noised

    def add_noise() -> None:  # Opacus's own step hook runs only after the noise.
        with dropped_on_error(optimizer):
            records.begin(
                meter.model(), afresh=payer.bare and not (inherited or payer.ledger.charges)
            )
            meter.charge(optimizer)
        add_secret_noise(optimizer)
        clipping.note_samples(optimizer, trace)
        records.note_step()
        loops[payer.client] = sampler.constants
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if not parameter.requires_grad:  # Opacus gives it no noise.
                parameter.grad = None
            FOLLOWED[parameter] = _Followed(meter, paid=True)

    vars(optimizer).update(
        pre_step=pre_step, add_noise=add_noise, _unmetered=inherited and opacus_pre_step
    )


def _paying(dataset: Any) -> Any:
    return _PAYING.get(dataset) if type(dataset).__weakrefoffset__ else None


def _deliver(meter: Meter) -> None:
    """Before a batch reaches the model, extend the budget to any part that it has gained."""
    if (module := meter.model()) is not None:
        if len(meter.sampler._waiting) == 1:  # No earlier batch may yet have its backward pass.
            gradients.forget_passes(module)
        for part in (*module.parameters(), *module.modules()):
            if part not in FOLLOWED:
                FOLLOWED[part] = _Followed(meter)
    meter.take_snapshot()


def followed_in(optimizer: Optimizer) -> list[tuple[Any, _Followed]]:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return [(p, FOLLOWED[p]) for p in parameters if p in FOLLOWED]


@contextmanager
def dropped_on_error(optimizer: DPOptimizer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        drop_gradients(optimizer)
        generators.reseed()
        raise


def make_private(engine: PrivacyEngine, original: Callable[[], Any]) -> Any:
    _, optimizer, *_, loader = made = original()
    optimizer._wrapper, optimizer._accountant = made[0], engine.accountant
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    optimizer._calibrated = "make_private_with_epsilon" in callers
    if meter := _earlier_meter(optimizer):
        # Other records may be another client's. Their steps are refused until the user says whose.
        ledger = meter.payer.ledger
        alone = len(ledger) == 1 and _paying(loader.dataset) in (None, ledger)
        if alone or meter.sampler.dataset is loader.dataset:
            follow(optimizer, loader, meter.payer, inherited=True)
            return made
        for parameter in optimizer.params:
            FOLLOWED.setdefault(parameter, _Followed(meter))
    if meter or vars(engine.accountant).get("_charged"):  # The engine may go on with a copy.
        unmetered = optimizer.pre_step
        vars(optimizer).update(pre_step=partial(_unnamed_step, optimizer), _unmetered=unmetered)
    return made


def _unnamed_step(optimizer: DPOptimizer, closure: Any = None) -> None:
    """Refuse the step before Opacus's accountant counts it."""
    with dropped_on_error(optimizer):
        raise UnaccountableLoop(_UNPAID)


def refuse_unpaid_step(optimizer: Optimizer, *_: Any) -> None:
    """torch calls this before the step of any optimizer, such as the one that Opacus wraps."""
    if isinstance(optimizer, DPOptimizer):
        return
    followed = followed_in(optimizer)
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


def use_up_payment(optimizer: Optimizer, *_: Any) -> None:
    for _, followed in followed_in(optimizer):
        followed.paid = False
