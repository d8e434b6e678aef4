"""A model whose trainable parameters are one flat vector."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from fedstas_dp.backends.precision import full_precision
from fedstas_dp.backends.separate import by_record
from fedstas_dp.data.fields import call
from fedstas_dp.data.generators import forked
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.data.reach import copied, is_stock_layer, named, reached
from fedstas_dp.data.state import Isolated
from fedstas_dp.errors import ModelError
from fedstas_dp.models import Loss, is_stock_loss

_SHARED_VALUES = 1 << 16  # a frozen parameter of this size is not copied


@dataclass(frozen=True, eq=False)
class Slot:
    """Where one trainable parameter lies in the flat vector."""

    name: str
    shape: torch.Size
    start: int
    stop: int

    def of(self, flat: Tensor) -> Tensor:
        """This parameter's part of `[P]` or `[C, P]`, as a view in its own shape."""
        part = flat.narrow(-1, self.start, self.stop - self.start)
        return part if len(self.shape) == 1 else part.view((*flat.shape[:-1], *self.shape))


def copy_module(module: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy, apart from the `shared` tensors, without the wrappers of `torch.compile`.

    Its hooks and lambdas act on the copy, where the original's act on the original.
    """
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for layer in reversed(list(module.modules())):
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # as weight_norm keeps
                memo[id(value)] = value.detach().clone()
    for layer in reversed(list(module.modules())):
        if (inner := layer._modules.get("_orig_mod")) is not None:
            memo[id(layer)] = copied(inner, memo)
    return copied(module, memo)


def bytes_of(values: Tensor) -> Any:
    """A tensor's contents, for a hash."""
    return values.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _trained_parts(module: nn.Module) -> list[tuple[str, Any]]:
    """The trainable parameters and the layers that hold any, by their names in a copy."""
    parts: list[tuple[str, Any]] = [*module.named_modules(), *module.named_parameters()]
    return [
        (".".join(step for step in name.split(".") if step != "_orig_mod"), part)
        for name, part in parts
        if any(p.requires_grad for p in ([part] if isinstance(part, Tensor) else part.parameters()))
    ]


def _large_and_frozen(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters() if not p.requires_grad and p.numel() >= _SHARED_VALUES]


class _WithSlope(torch.autograd.Function):
    """A loss whose gradient at the outputs is known."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, loss: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, backprop: Tensor) -> tuple[Tensor | None, ...]:
        return backprop * ctx.slope, None, None


class FlatModel:
    """A private float32 copy of a module, with its per-record loss.

    The flat vector holds the trainable parameters in the order of `named_parameters`, tied ones
    once. Private records go through a second copy, so they leave no trace in the one that is saved.
    Large frozen parameters are held once for all copies, and nothing is saved if one has changed.
    Methods that take weights load them into a copy, so call them from one thread.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        device: str | torch.device = "cpu",
        training: bool = True,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise ModelError(f"The model must be a torch.nn.Module, not {type(module).__name__}.")
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
            raise ModelError(
                "TorchScript hides a model's layers. Pass it as it was before scripting."
            )
        for name, parameter in module.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise ModelError(
                    f"Parameter {name!r} is lazy and has no shape yet. Call the model once on "
                    "synthetic input, or give the layer its sizes."
                )
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                raise ModelError(
                    f"Parameter {name!r} has a gradient hook, which a run would not call. To mask "
                    "or scale its gradient, do so to the parameter in `forward`."
                )
            if parameter.is_complex() or not _is_finite(parameter.detach()):
                raise ModelError(f"Parameter {name!r} must hold finite real numbers.")
        self.device, self.original = torch.device(device), module
        try:
            usable = torch.empty(0, device=self.device).device, torch.float32
            shared = [p for p in _large_and_frozen(module) if (p.device, p.dtype) == usable]
            self._module = module = copy_module(module, shared)
        except Exception as error:
            raise ModelError(f"The model cannot be copied with copy.deepcopy: {error}") from error
        self._fixed_statistics = [
            name
            for name, layer in module.named_modules()
            if getattr(layer, "track_running_stats", False)
            and not layer.training
            and not any(p.requires_grad for p in layer.parameters())
        ]
        self._module.float().to(self.device).eval()
        self._shared = _large_and_frozen(module)
        self._shared_hashes = self._hashes()
        self.frozen_size = sum(p.numel() for p in module.parameters() if not p.requires_grad)
        self.pass_values = 1 << 18
        """How many input values go into one forward pass. The back end may lower it."""
        self.loss = loss
        self.stock_layers = all(map(is_stock_layer, module.modules()))
        """Whether the model runs no code of the user's own."""
        self.slots: list[Slot] = []
        self.size = 0
        for name, parameter in self._module.named_parameters():
            if parameter.requires_grad:
                stop = self.size + parameter.numel()
                self.slots.append(Slot(name, parameter.shape, self.size, stop))
                self.size = stop
        if not self.size:
            raise ModelError("The model has no trainable parameters.")
        self._parameters = self.parameters(self._module)
        self._initial = torch.cat([p.detach().flatten() for p in self._parameters])
        self._private = self.training_copy() if training else self.training_copy().eval()
        self.private_parameters = self.parameters(self._private)
        self.private_state = Isolated(self._private)
        self._loaded: list[tuple[Tensor, Tensor]] = []
        pairs = zip(self._private.parameters(), module.parameters(), strict=True)
        self._frozen = [
            (own, first)
            for own, first in (pairs if self.private_state.runs_own_code else ())
            if own is not first and not own.requires_grad
        ]
        self.load_private(self._initial)
        self.takes_batches = True
        """Whether public records may be scored in batches. If not, they go one at a time."""
        self.evaluation_mode: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Entered around a batch of public records. The fast back end puts its kernels here."""

    @property
    def loss(self) -> Loss:
        """A copy of the loss, for synthetic records. Only a stock loss is given any others."""
        return self._loss

    @loss.setter
    def loss(self, loss: Loss) -> None:
        try:
            self._pristine_loss = self._bound(loss, self._module)
            self._loss = self.loss_on(self._module)
        except Exception as error:
            raise ModelError(f"The loss cannot be copied with copy.deepcopy: {error}") from error
        trained = {id(part) for _, part in _trained_parts(self._module)}
        self.loss_reads_weights = any(id(value) in trained for value in reached(self._loss, named))
        """Whether the loss leads to trainable parameters, as a weight penalty does."""
        self._threads = threading.local()

    def loss_on(self, module: nn.Module) -> Loss:
        """A new copy of the loss that reads this copy of the model, if it reads the model."""
        return self._bound(self._pristine_loss, module)

    def _bound(self, loss: Loss, new: nn.Module) -> Loss:
        parts = {} if is_stock_loss(loss) else dict(_trained_parts(new))
        before = _trained_parts(self.original) + _trained_parts(self._module) if parts else []
        loss = copied(loss, {id(part): parts[name] for name, part in before})
        return loss.to(self.device) if isinstance(loss, nn.Module) else loss

    def _isolated_loss(self, public: bool = False) -> Isolated:
        """This thread's copy of the loss, for public or for private records."""
        if public not in (copies := vars(self._threads).setdefault("copies", {})):
            module = self._module if public else self._private
            apart = set(map(id, module.modules()))
            copies[public] = Isolated(self.loss_on(module), apart, trained=False)
        return cast(Isolated, copies[public])

    def initial(self) -> Tensor:
        """The weights that the module came with."""
        return self._initial.clone()

    def forward(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """The outputs in evaluation mode, for public records."""
        if isinstance(inputs, LazyRecords):
            rows, parts = [], []
            for own, batch, _ in inputs.batches(secret=False):
                rows += own
                parts.append(self.forward(weights, batch))
            return torch.cat(parts)[torch.tensor(rows).argsort()]
        return torch.cat(list(self._public_outputs(weights, inputs)))

    def batches(
        self, weights: Tensor, inputs: Any, targets: Any
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """As `forward`, a few records at a time and in any order, each with its target."""
        lazy = isinstance(inputs, LazyRecords)
        for _, batch, own in inputs.batches(secret=False) if lazy else [(0, inputs, targets)]:
            for outputs in self._public_outputs(weights, batch):
                yield outputs, own[: len(outputs)].to(self.device)
                own = own[len(outputs) :]

    def _public_outputs(self, weights: Tensor, inputs: Tensor) -> Iterator[Tensor]:
        def outputs(part: Tensor) -> Tensor:
            if not self.takes_batches:
                return by_record(lambda record: call(self._module, record[None])[0], part)
            with self.evaluation_mode():
                return call(self._module, part.clone())

        self.load(self._parameters, weights)
        return self._in_parts(outputs, inputs)

    def forward_private(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """The outputs in training mode, with each record computed alone."""
        self.load_private(weights)
        parts = self._in_parts(lambda part: by_record(self.record_outputs, part), inputs)
        try:
            return torch.cat(list(parts))
        finally:
            self.private_state.reset()  # Or a loss that names the model could read the last record.

    def _in_parts(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Iterator[Tensor]:
        rows = max(1, self.pass_values // max(1, inputs[:1].numel()))
        for start in range(0, max(1, len(inputs)), rows):
            with torch.no_grad(), full_precision(self.device):
                outputs = function(inputs[start : start + rows].to(self.device))
            yield outputs

    def load_private(self, weights: Tensor) -> None:
        """Set the weights that `record_outputs` uses."""
        self.load(self.private_parameters, weights)
        if self.private_state.runs_own_code:
            self._loaded = [(p, p.detach().clone()) for p in self.private_parameters]

    def record_outputs(self, record: Tensor) -> Tensor:
        """One record's outputs in training mode. Nothing carries over from the last record."""
        with torch.no_grad():
            for parameter, value in (*self._loaded, *self._frozen):
                parameter.copy_(value)
        return call(cast(nn.Module, self.private_state), record[None])[0]

    def record_loss(self, outputs: Tensor, target: Tensor, public: bool = False) -> Tensor:
        """One record's loss, from a batch that holds it alone and with nothing carried over."""
        loss = self._isolated_loss(public)(outputs[None], target[None])
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise ModelError(f"it must return one value for each record, but returned {got}.")
        return loss.reshape(())

    def loss_pass(self) -> AbstractContextManager[None]:
        """Make one record's loss and its backward pass count as one call, which leaves no trace."""
        return self._isolated_loss().record()

    def _whole_loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """`record_loss`, with any backward code of the user's already run. vmap admits none."""
        if not (outputs.requires_grad and torch.is_grad_enabled()):
            return self.record_loss(outputs, target)
        own = outputs.detach().requires_grad_()
        with self.loss_pass():
            loss = self.record_loss(own.clone(), target)
            if not loss.requires_grad:
                return loss
            (slope,) = torch.autograd.grad(loss, own, materialize_grads=True)
        return _WithSlope.apply(outputs, loss.detach(), slope)

    def fitting_targets(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Synthetic targets, rounded if the loss refuses them, as Poisson's likelihood does."""
        try:
            self.record_loss(outputs[0].clone(), targets[0].clone())
        except Exception:
            return targets.round()
        return targets

    def state(self, weights: Tensor) -> dict[str, Tensor]:
        """The whole model at `weights`, as tensors that must not be changed or kept."""
        if self._hashes() != self._shared_hashes:
            raise ModelError("A frozen parameter has changed, and no noise would cover the change.")
        self.load(self._parameters, weights)
        return self._module.state_dict()

    def state_dict(self, weights: Tensor) -> dict[str, Tensor]:
        """What a run saves, as contiguous CPU tensors that share no memory.

        That is the whole model, or only the trained weights of one with PEFT adapters.
        """
        state = self.state(weights)
        if any(hasattr(layer, "peft_config") for layer in self._module.modules()):
            state = {slot.name: slot.of(weights) for slot in self.slots}
        return {name: value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def _hashes(self) -> list[int]:
        return [xxh3_64_intdigest(bytes_of(parameter)) for parameter in self._shared]

    def training_copy(self) -> nn.Module:
        """A new copy of the module in training mode, at its first weights.

        A norm layer that came frozen and in evaluation mode stays so: with its running statistics
        fixed, it is a function of each record alone.
        """
        module = copy_module(self._module, self._shared).train()
        self.load(self.parameters(module), self._initial)
        for name in self._fixed_statistics:
            module.get_submodule(name).eval()
        return module

    def parameters(self, module: nn.Module) -> list[nn.Parameter]:
        """The trainable parameters of a copy of the module, in the order of `slots`."""
        return [module.get_parameter(slot.name) for slot in self.slots]

    def load(self, parameters: list[nn.Parameter], weights: Tensor) -> None:
        """Write flat weights into the trainable parameters of a copy of the module."""
        if weights.shape != (self.size,):
            raise ValueError(f"Expected {self.size} weights, got shape {tuple(weights.shape)}.")
        with torch.no_grad():
            for slot, parameter in zip(self.slots, parameters, strict=True):
                parameter.copy_(slot.of(weights))

    def losses(self, outputs: Tensor, targets: Tensor, public: bool = False) -> Tensor:
        """Each record's loss, computed alone unless the loss is a stock one.

        It is NaN where the outputs hold a NaN. The loss itself never sees that NaN, since some
        (binary cross-entropy) raise on one. Public records get a copy of the loss of their own.
        """
        if math.isnan(outputs.detach().sum()) and (broken := outputs.isnan()).any():
            losses = self.losses(outputs.masked_fill(broken, 0.5), targets, public)
            return losses.masked_fill(broken.reshape(len(outputs), -1).any(1), torch.nan)
        if is_stock_loss(self.loss):
            return self.loss(outputs, targets)
        if not public:
            return by_record(self._whole_loss, outputs, targets)
        with forked():
            losses = by_record(partial(self.record_loss, public=True), outputs, targets)
        return losses if outputs.requires_grad else losses.detach()


def _is_finite(values: Tensor) -> bool:
    return not values.numel() or all(map(math.isfinite, values.aminmax()))
