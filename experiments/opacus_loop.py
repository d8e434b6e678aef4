"""The peer in the speed benchmark: DP federated averaging written by hand on Opacus.

Its noise is torch's, and it keeps no ledger. `usual` calls `make_private` for each client, as
tutorials do. `hooks` and `ghost` wrap one model once and index batches straight from tensors.
"""

import copy
import itertools
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fedstas_dp import Config
from fedstas_dp.data.load import load
from fedstas_dp.models import build_model

STYLES = ("usual", "hooks", "ghost")
Call = Callable[..., Tensor]


class _Private:
    """The model under Opacus, with its optimizer, loss and Poisson loader."""

    def __init__(self, model: nn.Module, data: TensorDataset, rate: float, mode: str) -> None:
        criterion = nn.CrossEntropyLoss()
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        parts: tuple[Any, ...] = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(self.trained, lr=0.1),
            data_loader=DataLoader(data, batch_size=max(1, round(rate * len(data)))),
            criterion=criterion,
            noise_multiplier=2.0,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        self.model, self.optimizer, self.loader = parts[0], parts[1], parts[-1]
        self.criterion = parts[2] if mode == "ghost" else criterion

    def train(self, start: list[Tensor], batches: Iterable[Any], call: Call) -> list[Tensor]:
        weights = [parameter.data for parameter in self.trained]
        torch._foreach_copy_(weights, start)
        for *inputs, labels in batches:
            if len(labels):
                self.optimizer.zero_grad()
                self.criterion(call(self.model, *inputs), labels).backward()
                self.optimizer.step()
        return weights


def round_seconds(config: Config, style: str) -> list[float]:
    """Seconds of each round but the first, for the model, clients and steps that `config` names."""
    data = load(config.data, config.seed)
    cuts = data.records.offsets[1:-1].tolist()
    pairs = zip(
        *(t.tensor_split(cuts) for t in (data.records.inputs, data.records.targets)), strict=True
    )
    clients = [TensorDataset(*pair) for pair in pairs]
    model = build_model(config.model, data.public.input_shape, data.public.outputs or 0)
    return timed(config, style, ModuleValidator.fix(model), clients, lambda model, x: model(x))


def timed(
    config: Config, style: str, model: nn.Module, clients: list[TensorDataset], call: Call
) -> list[float]:
    """As `round_seconds`, for a given model and clients. `call(model, *inputs)` gives logits."""
    warnings.simplefilter("ignore")
    device = torch.device(config.device)
    model.to(device)
    clients = [TensorDataset(*(part.to(device) for part in own.tensors)) for own in clients]
    weights = [
        parameter.data.clone() for parameter in model.parameters() if parameter.requires_grad
    ]
    steps, rate = config.training.steps or 1, config.training.sample_rate
    cohort = config.clients_per_round or len(clients)
    if style != "usual":
        private = _Private(model, clients[0], rate, style)

    seconds = []
    for _ in range(config.rounds - 1):
        began = time.perf_counter()
        average = [torch.zeros_like(weight) for weight in weights]
        for client in torch.randperm(len(clients))[:cohort].tolist():
            batches: Iterable[Any]
            if style == "usual":
                private = _Private(copy.deepcopy(model), clients[client], rate, "hooks")
                batches = itertools.islice(private.loader, steps)
            else:
                draws = torch.rand(steps, len(clients[client]), device=device) < rate
                batches = (clients[client][kept] for kept in draws)
            torch._foreach_add_(average, private.train(weights, batches, call), alpha=1 / cohort)
        torch._foreach_copy_(weights, average)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return seconds[1:]
