"""The server's step, and the learning rates that are worked out from the noise."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fedstas_dp.config.schema import Config
from fedstas_dp.errors import ConfigError
from fedstas_dp.protocol.input_statistics import LENGTH, MEAN, MOMENT, mapped_length
from fedstas_dp.protocol.plan import Plan

_PLAIN_RATE, _PLAIN_RATE_WHITENED = 0.2, 1.5
_WALK, _OUTPUT_WALK = 0.25, 2.2
_LONGEST_STEP, _LONGEST_STEP_ON_FEATURES = 6.0, 16.0
_MAPPED_STEP, _LINEAR_STEP = 1.5, 0.4  # the longest step, over the inputs' length or its square
_ADAM_RATE, _ADAM_DECAY, _ADAM_LENGTH = 0.02, 0.99, 4.0
_OWN = "own."

Optimizer = Callable[[Tensor, Tensor, dict[str, Tensor]], Tensor]
"""`optimizer(weights, update, state)` returns the next flat weights.

`update` is the cohort's average change. Tensors that it keeps in `state` are checkpointed.
"""


def local_learning_rate(config: Config, plan: Plan) -> float:
    """The configured rate, or one from public quantities alone.

    Over a run, noise walks each weight about rate * noise * sqrt(steps) away. The rate holds that
    walk to a fixed length, and levels off where the noise is so low that curvature limits it.
    """
    training, inputs = config.training, plan.initial.inputs
    if training.learning_rate:
        return training.learning_rate
    if config.unit == "client":
        return _PLAIN_RATE
    if not training.dp_sgd:
        whitened = inputs and MOMENT in plan.statistics and not inputs.regression
        return max(_PLAIN_RATE_WHITENED / config.steps, _PLAIN_RATE) if whitened else _PLAIN_RATE
    walk, longest = _WALK, _LONGEST_STEP if config.features == "none" else _LONGEST_STEP_ON_FEATURES
    if inputs and LENGTH in plan.statistics:
        length = mapped_length(inputs.width)
        walk = min(walk, _OUTPUT_WALK / length)
        if inputs.regression:  # A squared error does not flatten, so its steps must be stable.
            longest = config.clip
        elif MEAN in plan.statistics:
            gain = max(_LINEAR_STEP * length * inputs.linear, _MAPPED_STEP)
            longest = max(gain * length, _LONGEST_STEP)
    if plan.noise != "by_turns" or config.rule not in ("fedstas", "size"):
        longest /= plan.unevenness  # A large client is drawn too seldom, and then moves far.
    spread = plan.step_noise(training.batch_size) * math.sqrt(config.rounds * config.steps)
    rate = 1 / math.hypot(spread / walk, math.sqrt(config.steps) / longest)
    return rate * (1 - training.momentum) / config.clip


def adam_rate(plan: Plan) -> float:
    """Adam's default rate. It is larger for short mapped inputs, which need large weights."""
    if (inputs := plan.initial.inputs) and LENGTH in plan.statistics:
        return _ADAM_RATE * max(_ADAM_LENGTH / mapped_length(inputs.width), 1)
    return _ADAM_RATE


def client_step_scale(config: Config, plan: Plan, bound: float) -> float:
    """What DP-FedAvg's average is multiplied by, to hold the noise's walk to a fixed length."""
    return 1 / math.hypot(1, bound * plan.step_noise() * math.sqrt(config.rounds) / _WALK)


class ServerOptimizer:
    """Applies each round's average update, and keeps the running average that a run returns."""

    def __init__(self, config: Config, weights: Tensor, own: Optimizer | None = None) -> None:
        self._config, self._average, self._own = config.server, config.average, own
        self.adam_rate = _ADAM_RATE
        self.state = {"weights": weights.clone()}
        if config.server.momentum and not own:
            self.state["velocity"] = torch.zeros_like(weights)
        if config.server.optimizer == "adam":
            self.state["squares"] = torch.zeros_like(weights)
        if config.average:
            self.state["average"] = weights.clone()

    @property
    def weights(self) -> Tensor:
        """What the next round trains from."""
        return self.state["weights"]

    @property
    def model(self) -> Tensor:
        """What is evaluated and saved."""
        return self.state.get("average", self.weights)

    def step(self, update: Tensor, number: int) -> None:
        """Take step `number`, counting from 1."""
        if self._own:
            self._own_step(self._own, update)
        else:
            self._built_in_step(update, number)
        if average := self._average:
            # A short memory at first, so that the untrained weights are soon forgotten.
            self.model.lerp_(self.weights, 1 - min(average, number / (number + 4)))

    def _own_step(self, optimizer: Optimizer, update: Tensor) -> None:
        kept = [name for name in self.state if name.startswith(_OWN)]
        state = {name.removeprefix(_OWN): self.state[name] for name in kept}
        weights = optimizer(self.weights.clone(), update, state)
        tensors = all(isinstance(value, Tensor) for value in (weights, *state.values()))
        if not tensors or weights.shape != update.shape:
            raise ConfigError(
                "server.optimizer must return a tensor in the shape of the weights, and keep only "
                "tensors in its state"
            )
        self.weights.copy_(weights.detach())
        for name in kept:
            del self.state[name]
        self.state.update({_OWN + name: value.detach() for name, value in state.items()})

    def _built_in_step(self, update: Tensor, number: int) -> None:
        config, state, direction = self._config, self.state, update
        if config.momentum:
            direction = state["velocity"].lerp_(update, 1 - config.momentum)
        if config.optimizer == "adam":
            squares = state["squares"].lerp_(update.square(), 1 - _ADAM_DECAY)
            scale = (squares / (1 - _ADAM_DECAY**number)).sqrt_().add_(1e-12)
            direction = direction / (1 - config.momentum**number) / scale
            self.weights.add_(direction, alpha=config.learning_rate or self.adam_rate)
        else:
            nesterov = torch.lerp(update, direction, config.momentum)
            self.weights.add_(nesterov, alpha=config.learning_rate or 1.0)
