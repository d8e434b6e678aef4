"""Tries a model and its loss on synthetic records, to give good errors before any spend.

No guarantee rests on these trials: the back ends keep records apart whatever the code does.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from xxhash import xxh3_64_intdigest

from fedstas_dp.backends.base import Backend
from fedstas_dp.backends.checks import check_layer_types, describe
from fedstas_dp.backends.flat import FlatModel, bytes_of
from fedstas_dp.backends.reference import ReferenceBackend
from fedstas_dp.data.fields import call, parts_of
from fedstas_dp.data.generators import forked, held_generators, renew_seeds
from fedstas_dp.errors import ModelError
from fedstas_dp.models import is_stock_loss, settle_class_axis

_RECORDS, _CALLS = 7, 12
_CLASSES, _CLASS_BATCHES, _BATCH_VALUES = 1024, 32, 1 << 20
_MIXES = (
    "The model mixes the records of a batch: one record's output depends on the others. Private "
    "training gives it one record at a time. Work within each record, as nn.LayerNorm and "
    "nn.GroupNorm do, and keep records on the first axis."
)
_DOUBLES = (
    ". A run holds records as float32, but torch's default type is float64. Call "
    "torch.set_default_dtype(torch.float32) before you make the model."
)
_DRAWS = {"bernoulli", "exponential", "normal", "uniform"}
_DRAWS |= {"rand", "rand_like", "randn", "randn_like"}


class _FixedDraws(TorchDispatchMode):
    """Replaces random draws by constants, so that dropout keeps every unit in any batch."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        if name == "rrelu_with_noise":  # args[1] takes the slopes, for the backward pass.
            scaled = args[0] * args[1].copy_(torch.where(args[0] > 0, 1, 0.25))
            return args[0].copy_(scaled) if func.overloadpacket.__name__.endswith("_") else scaled
        result = func(*args, **(kwargs or {}))
        if name == "native_dropout":
            return args[0] / (1 - args[1]), result[1].fill_(True)
        if name in _DRAWS and (kwargs or {}).get("generator") is None:
            result.fill_(1 if name == "bernoulli" else 0.99)
        return result


class Probe:
    """Raises ModelError for a model or loss that fails, or makes no sense on one record."""

    def __init__(self, model: FlatModel, inputs: Tensor, targets: Tensor) -> None:
        if not len(inputs) or len(inputs) != len(targets):
            raise ValueError("The probe needs at least one synthetic record, each with a target.")
        self._model, self._module = model, model.training_copy()
        check_layer_types(self._module)
        self._generator = torch.Generator().manual_seed(0)
        rows = torch.arange(_RECORDS) % len(inputs)
        self.inputs, self.targets = inputs[rows].to(model.device), targets[rows].to(model.device)
        if inputs.is_floating_point():
            # Identical records would hide any mixing. Values stay in the range that was given.
            low, high = self.inputs.min().item(), self.inputs.max().item()
            spread = low + ((high - low) or 1) * self._uniform(self.inputs.shape)
            whole = (self.inputs == self.inputs.round()).all() and high > 1
            self.inputs = spread.round() if whole else (self.inputs + spread) / 2
        renew_seeds()  # Otherwise the first call would, and look like a draw.
        draws = torch.get_rng_state()
        outputs, self.activations = self._first_pass()
        """About how many values one record's forward pass keeps."""
        model.loss = settle_class_axis(model.loss, self._call, self.inputs, outputs, self.targets)
        self.reference = ReferenceBackend(model, self.inputs, self.activations)
        if not is_stock_loss(model.loss):
            self.targets = model.fitting_targets(outputs, self.targets)
            self._check_side_channel()
        with _failing_as("The loss fails on one record", outputs=outputs, targets=self.targets):
            model.record_loss(outputs[0].clone(), self.targets[0].clone())
        self._random = model.device.type != "cpu" or not draws.equal(torch.get_rng_state())
        # Away from the first weights, where a layer that starts at zero hides those before it.
        self._weights = model.initial() + 0.04 * (self._uniform((2, model.size)) - 0.5)
        self._check_gradient()
        if model.private_state.generators or held_generators(model.loss):
            model.takes_batches = False  # Its draws cannot be repeated, so nothing is compared.
            return
        self._check_cross_gradients()
        with self._repeatable():
            self._check_loss(self._check_model())
            self._check_memory()

    def _call(self, inputs: Tensor) -> Tensor:
        return call(self._module, inputs)

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self._model.device)

    def _repeatable(self) -> contextlib.AbstractContextManager[Any]:
        return _FixedDraws() if self._random else contextlib.nullcontext()

    def _state(self) -> dict[str, int]:
        tensors = (*self._module.named_parameters(), *self._module.named_buffers())
        return {name: xxh3_64_intdigest(bytes_of(value)) for name, value in tensors}

    def _first_pass(self) -> tuple[Tensor, int]:
        """One record's outputs and its number of activations."""
        before, record = self._state(), self.inputs[:1].clone()
        sizes = [record.numel()]

        def count(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            parts = output if isinstance(output, tuple) else [output]
            sizes.extend(part.numel() for part in parts if isinstance(part, Tensor))

        with contextlib.ExitStack() as stack:
            for layer in self._module.modules():
                stack.enter_context(layer.register_forward_hook(count))
            with _failing_as("The model fails on a batch of one record", inputs=record):
                outputs = self._call(record)
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != (1,):
            got = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            remedy = "If it calls squeeze(), name the axis."
            if isinstance(outputs, tuple | list):
                remedy = "Concatenate the outputs with torch.cat, and split them in the loss."
            raise ModelError(
                "The model must return one tensor with a row for each record, or an output with "
                f"such `logits`, but for one record it returned {got}. {remedy}"
            )
        for name, value in self._state().items():
            if value != before.get(name):
                owner = name.rpartition(".")[0]
                raise ModelError(
                    f"{describe(owner, self._module.get_submodule(owner))} changes {name!r} in its "
                    "forward pass, which no noise would cover. Make it constant, or use a layer "
                    "without state such as nn.LayerNorm or nn.GroupNorm."
                )
        return outputs.detach(), sum(sizes)

    def _check_gradient(self) -> None:
        """Refuse code whose gradient fails, or would leave out a term that the user meant."""
        model, record, target = self._model, self.inputs[0], self.targets[0]
        with _failing_as("The gradient of the loss cannot be computed"):
            self.reference.gradient(record, target)
        originals = [p for p in model.original.parameters() if p.requires_grad]
        with model.private_state.record():
            loss = model.record_loss(model.record_outputs(record.clone()), target.clone())
            found = torch.autograd.grad(loss, originals, allow_unused=True)
        if any(part is not None for part in found):
            raise ModelError(
                "The model or loss uses the weights of the module that you passed, but a run "
                "trains a copy. In a model, reach them through `self`. Write a loss as a function "
                "that names the model, as in `sum(p.square().sum() for p in net.parameters())`."
            )

    def _check_side_channel(self) -> None:
        """Sketches and scores give the loss a record's outputs and target, and nothing else."""
        model, record, target = self._model, self.inputs[0], self.targets[0]

        def loss() -> Tensor | None:
            with contextlib.suppress(Exception), forked(seed=0):
                return model.record_loss(outputs.clone(), target.clone()).detach().nan_to_num()
            return None

        with _failing_as("The model fails on one record"):
            with model.private_state.record():
                outputs = model.record_outputs(record.clone()).detach()
                after = loss()
            model.private_state.reset()
        if after is not None and ((alone := loss()) is None or not _close(alone, after, 1e-6, 0)):
            raise ModelError(
                "The loss reads a value that the forward pass leaves behind, such as an activation "
                "that a hook stores, but it is given only outputs and targets. Return that value "
                "among the model's outputs."
            )

    def _check_cross_gradients(self) -> None:
        """One record's outputs must have no gradient at another's inputs, in any of some calls."""
        reals = self.inputs.is_floating_point()
        for _ in range(_CALLS if reals and not self._model.stock_layers else 0):
            try:
                pair = self.inputs[:2].clone().requires_grad_()
                (slopes,) = torch.autograd.grad(self._call(pair * 1)[0].square().sum(), pair)
            except Exception:  # A model for one record only.
                return
            if slopes[1].abs().sum() > 0:
                raise ModelError(_MIXES)

    @torch.no_grad()
    def _check_model(self) -> Tensor:
        """Refuse arithmetic across a batch. Returns each record's outputs, computed alone."""
        module, inputs = self._call, self.inputs
        self._model.load(self._model.parameters(self._module), self._weights[0])
        with _failing_as("The model fails on a batch of one record", inputs=inputs[:1]):
            alone = torch.cat([module(inputs[[row]]) for row in range(_RECORDS)])
        self._model.takes_batches = mixes = False
        with contextlib.suppress(Exception):  # A model may be written for one record only.
            together = module(inputs.clone())
            self._model.takes_batches = _close(together, alone)
            if not self._model.takes_batches:
                # This raises for a model that branches on its data, which makes sense alone.
                torch.func.vmap(module, randomness="different")(inputs[:, None].clone())
                mixes = not _close(module(inputs[[0] * _RECORDS])[0], together[0])
        if mixes:
            raise ModelError(_MIXES)
        return alone

    @torch.no_grad()
    def _check_loss(self, outputs: Tensor) -> None:
        """A batch's loss must be its records' own losses, or their sum or mean."""
        given, finite = self.targets, False
        self._model.load_private(self._weights[0])
        binary = [self._uniform(given.shape).lt(share).to(given.dtype) for share in (0.3, 0.7)]
        for trial, targets in enumerate((given, *binary, *self._class_batches(outputs))):
            rows = torch.arange(len(targets)) % _RECORDS
            try:
                alone = self._model.losses(outputs[rows], targets)
                if trial <= len(binary) and alone.isfinite().all():
                    self.targets, finite = targets, True
                loss = self._model.loss_on(self._module)
                together = loss(outputs[rows], targets.clone()).flatten()
            except Exception:  # These may be no targets of this loss, or it takes one record only.
                continue
            counted = int(alone.nan_to_num().count_nonzero())  # A mean may leave a class out.
            alone = alone.nansum(0, keepdim=True) if len(together) == 1 else alone
            if together.isfinite().all() and not any(
                _close(together * scale, alone) for scale in (1, len(rows), counted or 1)
            ):
                raise ModelError(
                    "The loss mixes the records of a batch: a record's loss alone is not its loss "
                    "among others. Private training gives it one record at a time, where a partial "
                    "likelihood, a ranking or contrastive loss, or a class weight taken from the "
                    "batch has no meaning, and class weights cancel in a weighted mean. Return one "
                    "value for each record, from its own row, as with reduction='none'."
                )
        if not finite:
            raise ModelError("The loss is not finite on a synthetic record alone.")

    def _class_batches(self, outputs: Tensor) -> Iterator[Tensor]:
        """Targets that set class 0 beside each other class, or beside a spread of very many."""
        given = self.targets
        if given.is_floating_point() or is_stock_loss(self._model.loss):
            return
        for classes in {*outputs.shape[1:2], *outputs.shape[1:][-1:]} - {0, 1, 2}:
            most = _CLASS_BATCHES * max(_RECORDS - 1, _BATCH_VALUES // outputs[0].numel())
            tried = np.linspace(1, classes - 1, min(classes - 1, _CLASSES, most)).round()
            for some in np.array_split(
                tried, min(_CLASS_BATCHES, -(-len(tried) // (_RECORDS - 1)))
            ):
                labels = torch.from_numpy(np.resize([0, *some], max(_RECORDS, len(some) + 1)))
                labels = labels.to(given).view(-1, *[1] * (given.dim() - 1))
                yield labels.expand(-1, *given.shape[1:]).contiguous()

    def _check_memory(self) -> None:
        """State in a closure or a global variable cannot be put back between records."""

        @forked(seed=0)
        def loss(row: int) -> float:
            return self.reference.gradient(self.inputs[row], self.targets[row])[0]

        first, _, again = map(loss, (0, 1, 0))
        rounding = 1e-6 if self.inputs.device.type == "cpu" else 1e-5  # A GPU reorders sums.
        if abs(first - again) > rounding * abs(first):
            raise ModelError(
                "The model or loss gives another value for the same record after seeing others, so "
                "it keeps state in a closure or a global variable, which no noise would cover. "
                "Make that state constant."
            )

    def check_backend(self, backend: Backend) -> None:
        """Raise ModelError unless the back end's sums are those of the reference back end."""
        with self._repeatable():
            clip = max(
                0.5 * self.reference.gradient(self.inputs[0], self.targets[0])[1].norm(), 1e-6
            )
            for weights, counts in ((self._weights, [3, 2]), (self._weights[0], [2])):
                call = self.inputs, self.targets, np.arange(sum(counts)), np.array(counts)
                sums, expected = (
                    each.clipped_sums(weights, *call, float(clip))
                    for each in (backend, self.reference)
                )
                for slot in self._model.slots:
                    if not _close(slot.of(sums), slot.of(expected), 2e-2, 1e-4 * float(clip)):
                        raise ModelError(f"its gradient for {slot.name!r} differs from autograd's.")


@contextlib.contextmanager
def _failing_as(what: str, **given: Tensor) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        shapes = "".join(
            f", with {name} of shape {tuple(part.shape[1:])} and type {part.dtype}"
            for name, values in given.items()
            for part in parts_of(values)
        )
        doubles = torch.get_default_dtype() == torch.float64 and "Double" in str(error)
        raise ModelError(f"{what}{shapes}: {error}{_DOUBLES * doubles}") from error


def _close(value: Tensor, expected: Tensor, tolerance: float = 1e-3, floor: float = 1e-6) -> bool:
    if value.shape != expected.shape:
        return False
    same = value == expected  # Equal infinities, as in masked logits.
    error = (value.double() - expected.double()).masked_fill(same, 0).norm()
    return bool(error <= tolerance * expected.double().nan_to_num(0, 0, 0).norm() + floor)
