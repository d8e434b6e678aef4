"""The charge and the noise for each noised step of one optimizer."""

import gc
import math
import weakref
from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from opacus.accountants import IAccountant
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping, DPPerLayerOptimizer
from opacus.optimizers.optimizer import _check_processed_flag, _mark_as_processed
from opacus.schedulers import _GradClipScheduler, _NoiseScheduler
from torch.utils.weak import WeakIdKeyDictionary

from privacy.calibration import affordable_rounds
from privacy.core.budget import Budget
from privacy.core.errors import BudgetExceeded, UnaccountableLoop
from privacy.core.gates import Gate, GateKind, GaussianFilter, PlanGate, Planned
from privacy.core.mechanisms import SubsampledGaussian
from privacy.core.randomness import Streams
from privacy.ledger import Ledger
from privacy.opacus_bridge import clipping, holdings, losses, tracing
from privacy.opacus_bridge.constants import is_declared
from privacy.opacus_bridge.draws import Batch, WatchedSampler
from privacy.opacus_bridge.gradients import replaced
from privacy.opacus_bridge.model import Snapshot, wrapper_of

_OPTIMIZERS = DPOptimizer, DPPerLayerOptimizer, DPOptimizerFastGradientClipping
_SCHEDULERS = _NoiseScheduler, _GradClipScheduler
_BY_HAND = (
    "max_grad_norm was changed by hand, and may follow the records' raw norms. If it follows only "
    "the step or public data, use declare_public(value)"
)
_SUMMING = WeakIdKeyDictionary()  # For each parameter, the batches of the meter that last summed.
_MOST_PLANNED = 10**7  # A longer plan is priced by Renyi divergence, and so gains nothing.


class Payer(NamedTuple):
    """Whose account the steps go to, and the gate to freeze. With None, the first step decides."""

    ledger: Ledger
    client: int
    channel: str
    gate: GateKind | None
    bare: bool  # Whether the ledger was made from a bare budget, and so knows of no earlier step.
    size: tuple[int, int] | None  # A public count of the records, and the batch size.


class Meter:
    """Follows what goes into each noised sum of one optimizer, and charges for it.

    Proof, for k draws at rate q in one sum. The extra record is in at least one with chance
    1 - (1 - q)^k, and then moves the sum by at most k clips. That is a subsampled Gaussian at that
    rate and 1/k of the noise. The pieces into which `BatchMemoryManager` cuts a draw count once,
    provided that all are in the same sum: a record may be in any of them.
    """

    def __init__(self, optimizer: DPOptimizer, sampler: WatchedSampler, payer: Payer) -> None:
        if type(optimizer) not in _OPTIMIZERS:
            raise UnaccountableLoop(
                f"cannot account for {type(optimizer).__name__}: use the optimizer that "
                "make_private returns for flat, per-layer or ghost clipping, in one process"
            )
        _check_optimizer(optimizer)
        if not optimizer.secure_mode and (optimizer.generator or sampler.generator):
            raise UnaccountableLoop(
                "noise and draws that a seed can repeat give no privacy: remove make_private's "
                "noise_generator and the loader's generator"
            )
        if payer.size is not None:
            _check_count_unused(optimizer, sampler)
            _check_delta(payer.ledger.terms.budget.delta, sampler.num_samples, payer.size[0])
            records, batch_size = payer.size  # These are Opacus's own formulas.
            sampler.public_count, sampler.steps = records, math.ceil(records / batch_size)
            sampler.sample_rate = 1 / sampler.steps
            optimizer.expected_batch_size = records // sampler.steps
        wrapper = wrapper_of(optimizer)
        self.model, self.reduction = weakref.ref(wrapper._module), wrapper.loss_reduction
        self.wrapper = weakref.ref(wrapper)
        self.batch_first: bool = wrapper.batch_first
        self.optimizer, self.sampler, self.payer = weakref.ref(optimizer), sampler, payer
        self._summed: list[tuple[Batch, float]] = []  # The open sum's batches, and their clips.
        self._snapshot: Snapshot | None = None
        self._clips: list[float] = []  # Those of the last step.
        self._made_with = list(map(float, _clips_of(optimizer, optimizer.max_grad_norm)))
        self._declared = list(filter(is_declared, self._made_with))
        self._scheduled = False
        self._counted = 0, 0  # The ledger's charges that have been read, and the client's of them.
        self._accountants: dict[IAccountant, Any] = {}  # Opacus's, each with its own `step`.
        self._find_accountants(optimizer)
        sampler.constants.reduction, sampler.constants.model = self.reduction, self.model
        if any(p.summed_grad is not None for p in optimizer.params):
            drop_gradients(optimizer)

    def take_snapshot(self) -> None:
        model = self.model()
        alone = bool((trace := self.sampler.current) and trace.alone)
        self._snapshot = None if model is None else Snapshot(model, untraced=alone)
        weights = (p.untyped_storage() for p in (model.parameters() if model is not None else ()))
        self.sampler.constants.weights = weakref.WeakSet(weights)

    def passes_held(self) -> int:
        """The backward passes whose gradients can still join those of another batch."""
        optimizer = self.optimizer()
        adds = getattr(self.wrapper(), "grad_accumulation_allowed", True)
        return clipping.passes_held(optimizer) if optimizer and adds else 0

    def _check_snapshot(self) -> None:
        if self._snapshot is not None:
            self._snapshot.check()

    def check_loss(self, loss: torch.Tensor, reduction: str | None) -> None:
        """Refuse a loss that may mix records. One with no trace is left for the step to refuse."""
        self._check_snapshot()
        if isinstance(loss, tracing.Traced) and (model := self.model()) is not None:
            losses.check_loss(loss, reduction)
            if reduction:  # A ghost pass never adds two batches' rows.
                losses.check_one_batch(model, loss._trace)
            if reduction or not loss._trace.alone:  # A ghost pass counts the rows that it reaches.
                losses.check_layers(model, loss, batch_first=self.batch_first)

    def note_batches(self, optimizer: DPOptimizer) -> tracing.Trace:
        """Match the gradients that are to join the open sum to their batches, and give the last."""
        self._check_snapshot()
        self._snapshot = None
        if all(p.summed_grad is None for p in optimizer.params):
            self._summed.clear()
        elif any(_SUMMING.get(p, self._summed) is not self._summed for p in optimizer.params):
            raise UnaccountableLoop(
                "another optimizer has left part of its sum in this model. Finish each pass of "
                "BatchMemoryManager before another client's turn, and call zero_grad"
            )
        for p in () if self._summed else (p for g in optimizer.param_groups for p in g["params"]):
            if not (p.requires_grad and hasattr(getattr(p, "summed_grad", None), "_processed")):
                p.summed_grad = None  # It was frozen with part of an earlier sum.
        _SUMMING.update(dict.fromkeys(optimizer.params, self._summed))
        if not clipping.is_unchanged(optimizer, "summed_grad"):
            raise UnaccountableLoop("summed_grad has changed, and may no longer be a clipped sum")
        edited = not clipping.is_unchanged(optimizer, "grad_sample")
        clipping.untrace_samples(optimizer)
        clipped = clipping.clipped_by(optimizer)
        batches = self.sampler.take(clipped.rows)
        if not all(batch.trace.checked for batch in batches):
            raise UnaccountableLoop(
                "these gradients are not from a loss that torch operations computed from the "
                "batch just delivered. Have the loader deliver tensors, at least for the targets. "
                "Start a total from a term or from 0, and not from a tensor that `+=` writes into"
            )
        if edited and not all(batch.trace.alone for batch in batches):
            raise UnaccountableLoop(
                f"grad_sample has changed since the backward pass. {tracing.ONE_BY_ONE}"
            )
        self._check_clip(optimizer, clipped.clip)
        clipping.drop_padding(optimizer, [batch.trace.drawn for batch in batches])
        self._summed += [(batch, clipped.clip) for batch in batches]
        return batches[-1].trace

    def _check_clip(self, optimizer: DPOptimizer, applied: float) -> None:
        """A clip that follows the raw norms shows them in the size of the noise or of the sum."""
        clips = _clips_of(optimizer, applied)
        used = self.sampler.constants.clips  # Also by earlier optimizers of this model.
        if used and not self._clips:
            given = self._made_with[1:] or self._made_with  # The first may follow from the rest.
            if not used.union(self._declared).issuperset(given):
                raise UnaccountableLoop(_BY_HAND)
            self._clips = self._made_with
        for place, (before, clip) in enumerate(zip(self._clips, clips, strict=False)):
            if before != float(clip) and not is_declared(clip):
                self._scheduled = self._scheduled or _has_scheduler(optimizer, _GradClipScheduler)
                if place or not self._scheduled:  # A scheduler sets only the first.
                    raise UnaccountableLoop(_BY_HAND)
        self._clips = list(map(float, clips))
        used.update(self._made_with, self._clips)

    def charge(self, optimizer: DPOptimizer) -> None:
        """Pay for the open sum, which is about to get its noise."""
        _check_optimizer(optimizer)
        summed = self._summed.copy()
        self._summed.clear()
        pieces = Counter(batch.draw for batch, _ in summed)
        if not summed or any(pieces[batch.draw] != batch.pieces for batch, _ in summed):
            raise UnaccountableLoop(
                "this step ends in the middle of a draw, or holds part of one. That follows when "
                "BatchMemoryManager made batches that were never stepped on: finish each pass"
            )
        clipping.check_sum(optimizer, math.fsum(batch.trace.drawn * clip for batch, clip in summed))
        clip = math.fsum(max(c for b, c in summed if b.draw is draw) for draw in pieces)
        rate = max(draw.rate for draw in pieces)
        if len(pieces) > 1 and rate < 1:
            rate = min(-math.expm1(len(pieces) * math.log1p(-rate)) * (1 + 1e-12), 1)
        noise = float(optimizer.noise_multiplier * (optimizer.max_grad_norm / clip))
        step = SubsampledGaussian(noise_multiplier=noise, clip=clip, rate=rate)
        ledger, client, channel, *_ = self.payer
        for accountant in self._accountants:
            steps = sum(count for *_, count in accountant.history)
            charged = vars(accountant).setdefault("_charged", 0)  # In this process, to any ledger.
            if steps > (0 if self.payer.bare else charged) and steps > (own := self._own_charges()):
                raise UnaccountableLoop(
                    f"Opacus's accountant holds {steps} earlier steps, as after load_checkpoint, "
                    f"and the ledger only {own} for this client. From the first job on, pass "
                    "Ledger(budget, path=...), which carries the spend from one job to the next"
                )
        if (gate := ledger.gate) is None:
            self._freeze(optimizer, step)
        elif self.payer.gate is None and gate.price(step, channel) is None:
            raise UnaccountableLoop(
                f"this step (rate {rate:.4g}, noise {noise:.4g}) reveals more than the first, for "
                'which the budget was planned. To let steps differ, attach it with gate="filter"'
            )
        ledger.charge(client, step, channel)
        for accountant, record in self._accountants.items():
            accountant._charged += 1
            record(noise_multiplier=noise, sample_rate=rate)

    def _own_charges(self) -> int:
        ledger, (read, own) = self.payer.ledger, self._counted
        new = ledger.history(start=read)
        self._counted = read + len(new), own + sum(self.payer.client in c.clients for c in new)
        return self._counted[1]

    def without_opacus_count(self, optimizer: DPOptimizer) -> ExitStack:
        """A context for a step, in which only `charge` writes the history of an accountant."""
        self._find_accountants(optimizer)
        stack = ExitStack()
        for accountant in self._accountants:
            stack.enter_context(replaced(accountant, step=lambda **_: None))
        return stack

    def _find_accountants(self, optimizer: DPOptimizer) -> None:
        """That of `make_private`, and any behind the step hook, which the loop may replace."""
        cells = getattr(optimizer.step_hook, "__closure__", None) or ()
        for found in vars(optimizer).get("_accountant"), *(cell.cell_contents for cell in cells):
            if isinstance(found, IAccountant):
                self._accountants[found] = found.step

    def _freeze(self, optimizer: DPOptimizer, step: SubsampledGaussian) -> None:
        """Choose the gate from the first step's public parameters, before anything is released.

        Opacus calibrates by the privacy loss distribution, so only a plan admits all of its steps.
        """
        ledger, client, channel, kind, *_ = self.payer

        def plan(budget: Budget) -> Gate:
            if not (uses := affordable_rounds(budget, step, gate="plan", most=_MOST_PLANNED)):
                raise BudgetExceeded(ledger.name(client), 1, 0, f"planned uses of {channel!r}")
            return PlanGate(releases=(Planned(mechanism=step, uses=uses, channel=channel),))

        if kind == "plan" or (kind is None and not _has_scheduler(optimizer, *_SCHEDULERS)):
            ledger.freeze(plan)
        elif kind == "gaussian":
            ledger.freeze(GaussianFilter.fit)


def add_secret_noise(optimizer: DPOptimizer) -> None:
    """Opacus's `add_noise`, with a cryptographic generator in place of torch's."""
    streams, scale = Streams(), float(optimizer.noise_multiplier * optimizer.max_grad_norm)
    for p in optimizer.params:
        _check_processed_flag(p.summed_grad)
        noised = p.summed_grad.detach().cpu().to(torch.float64, copy=True).reshape(1, -1)
        streams.add_normal(noised.numpy(), scale)
        p.grad = noised.to(p.dtype).to(p.device).view_as(p)
        _mark_as_processed(p.summed_grad)


def drop_gradients(optimizer: DPOptimizer) -> None:
    """Empty the open sum too, which would otherwise join the next step's."""
    optimizer._is_last_step_skipped = False
    optimizer.zero_grad(set_to_none=True)


def _clips_of(optimizer: DPOptimizer, applied: float) -> list[Any]:
    """The clip that sets the noise, and then any that are applied in its place."""
    if isinstance(optimizer, DPOptimizerFastGradientClipping):
        return [optimizer.max_grad_norm, applied]
    return [optimizer.max_grad_norm, *getattr(optimizer, "max_grad_norms", ())]


def _check_count_unused(optimizer: DPOptimizer, sampler: WatchedSampler) -> None:
    """Refuse a public count that may come after the true one has shaped the loop."""
    if "_calibrated" not in vars(optimizer):
        raise UnaccountableLoop(
            "the bridge did not see this optimizer being made, so its noise may follow the true "
            f"number of records. To pass records=, {holdings.IMPORT_FIRST}"
        )
    if optimizer._calibrated:
        raise UnaccountableLoop(
            "make_private_with_epsilon sets the noise by the true number of records, which "
            "records= is to hide. Call make_private with the noise_multiplier from "
            "opacus.accountants.utils.get_noise_multiplier(target_epsilon=..., target_delta=..., "
            "epochs=..., sample_rate=1 / math.ceil(records / batch_size))"
        )
    if holdings.was_length_read(sampler):
        raise UnaccountableLoop(
            "len(loader) has been read while it followed the true number of records, which "
            "records= is to hide, and a schedule may have kept it. Read only the private loader's "
            "length, after attach_budget, or use math.ceil(records / batch_size)"
        )


def _check_delta(delta: float, true: int, public: int) -> None:
    """The guarantee is published, and with it a delta such as `1 / len(data)`."""
    digits = [math.log10(delta) + power * math.log10(true) for power in (1, 1.1, 1.5, 2)]
    follows = any(abs(each - round(each)) < 1e-9 for each in digits)
    if follows and true != public and float(f"{delta:.2g}") != delta:
        raise UnaccountableLoop(
            "delta follows the true number of records, which records= is to hide. Take it from "
            "the public count"
        )


def _check_optimizer(optimizer: DPOptimizer) -> None:
    for name in "clip_and_accumulate", "accumulate", "_get_flat_grad_sample":
        home = getattr(getattr(optimizer, name, None), "__globals__", {}).get("__name__", "")
        if hasattr(optimizer, name) and not home.startswith("opacus."):
            raise UnaccountableLoop(f"the optimizer's {name} has been replaced, and may clip less")
    if any(map(tracing.is_narrow, optimizer.params)):
        raise UnaccountableLoop(
            "in half precision, rounding lets one record move the sum by more than the clip. Keep "
            "the trainable parameters in float32, and use torch.autocast for speed"
        )
    if any(p.is_complex() for p in optimizer.params):
        raise UnaccountableLoop("noise is real, so keep a complex parameter as its two real parts")
    settings = [v for group in optimizer.param_groups for k, v in group.items() if k != "params"]
    if any(map(tracing.is_private, filter(torch.is_tensor, settings))):
        raise UnaccountableLoop("a learning rate or the like follows a batch, with no noise")
    if hasattr(optimizer, "_adjusted_noise_multiplier"):
        raise UnaccountableLoop("cannot account for adaptive clipping, which reads raw norms")
    if not (0 < optimizer.noise_multiplier < math.inf and 0 < optimizer.max_grad_norm < math.inf):
        raise UnaccountableLoop("noise_multiplier and max_grad_norm must be positive and finite")


def _has_scheduler(optimizer: DPOptimizer, *kinds: type) -> bool:
    """Opacus's schedulers leave no mark on their optimizer."""
    schedulers = (found for found in gc.get_objects() if issubclass(type(found), kinds))
    return any(getattr(found, "optimizer", None) is optimizer for found in schedulers)
