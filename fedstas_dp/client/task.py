"""What a run learns: its model, loss, features and back end."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fedstas_dp.backends import FlatModel, check_records, make_backend
from fedstas_dp.backends.flat import copy_module
from fedstas_dp.backends.precision import full_precision
from fedstas_dp.client.fingerprint import behaviour_hash, layout_hash
from fedstas_dp.client.shapes import padding_remover, synthetic_records, synthetic_sequences
from fedstas_dp.config.schema import Config
from fedstas_dp.data.generators import forked
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.records import Records
from fedstas_dp.errors import ConfigError, ModelError
from fedstas_dp.features import build_features
from fedstas_dp.models import build_model, import_callable, resolve_loss

_LARGE_MODEL = 1 << 22  # parameters
_ENCODED = WeakIdKeyDictionary()
"""The last features of each input tensor, for as long as somebody keeps that tensor."""
log = logging.getLogger(__name__)


class Task:
    """The model, loss and back end that a configuration names, or the caller's own.

    Args:
        like: Inputs and targets whose shapes and types the synthetic records copy. Their values are
            not read.
    """

    def __init__(
        self,
        config: Config,
        public: PublicData,
        like: tuple[Tensor, Tensor],
        module: nn.Module | None = None,
        loss: str | Callable[..., Any] | None = None,
    ) -> None:
        device = torch.device(config.device)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ConfigError(f"device: torch finds no {config.device} on this machine")
        lazy = like[0] if isinstance(like[0], LazyRecords) else None
        shape = public.input_shape if lazy is None else _shared_shape(lazy, config, module)
        self._features = build_features(config.features, shape, config.device)
        self.encoder: str | None = getattr(self._features, "name", None)
        """A pretrained encoder's shareable name, with its revision."""
        self._feature_name = self.encoder or config.features
        self.table = public.table_layout()
        self._plain = isinstance(self._features, nn.Identity)
        self.any_length = False
        """Whether the records are lazy, and the model takes them at any length."""
        if lazy is None or not self._plain:
            inputs, targets = synthetic_records(*(like if lazy is None else lazy[[0]].tensors()))
            inputs, lazy = self.encode(inputs), None
            if self.encoder:  # Random inputs all spell the empty text.
                inputs = synthetic_records(inputs, targets)[0]
            shape = tuple(inputs.shape[1:])
        if module is None:
            if public.outputs is None and ":" not in config.model:
                raise ModelError("with your own tensors, pass a torch.nn.Module as the model")
            with forked(config.seed):
                module = build_model(config.model, shape, public.outputs or 0)
        self.model = FlatModel(module, resolve_loss(loss or config.loss, public.task), device)
        self._module = copy_module(module, module.parameters())
        """The module as it came, which no record ever reaches."""
        if lazy is not None:
            (inputs, targets), self.any_length = synthetic_sequences(lazy, self.model)
        self.backend = make_backend(self.model, inputs, targets, config.training.backend)
        self.backend.views = config.training.views
        if lazy is not None and not lazy.in_memory:  # Reading swaps the process's generators.
            self.backend.thread_safe = False
        self.synthetic = inputs, targets
        """A few random records in the form that the model takes."""
        self.outputs = self.backend.outputs
        """How many values the model gives for one such record."""
        self._unpadded = padding_remover(self.model, inputs, targets)

    def prepare(self, records: Records, refuse: bool = True) -> Records:
        """A holder's records as the model takes them, or an error for the holder's eyes only.

        Args:
            refuse: False where another party would see a failure. The holder's log then has it.
        """
        inputs, targets = self.taken(records.inputs, records.targets)
        try:
            check_records(self.model, inputs, targets)
        except Exception as error:
            if refuse:
                raise
            log.warning("%s Such a record contributes zero, and the server is not told", error)
        return replace(records, inputs=inputs, targets=targets)

    def taken(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """Inputs and targets as the model takes them: encoded, or without their padding."""
        if isinstance(inputs, LazyRecords):
            stackable = isinstance(inputs.like[0], Tensor) and not self.any_length
            if self._plain and not (stackable and inputs.in_memory):
                inputs = inputs.then(self._unpadded) if self._unpadded else inputs
                return inputs, inputs
            inputs, targets = inputs.tensors()
        return self.encode(inputs), targets

    def first_guess(self, weights: Tensor) -> Tensor | None:
        """A large model's outputs for a synthetic record, if they are one vector.

        They stand for every record's outputs in the first sketch, which then needs no pass of the
        model. An untrained head predicts about the same for any record.
        """
        if self.model.size + self.model.frozen_size < _LARGE_MODEL:
            return None
        with forked():
            outputs = self.model.forward_private(weights, self.synthetic[0][:1])
        return outputs if outputs.dim() == 2 and self.synthetic[1].dim() == 1 else None

    def encode(self, inputs: Tensor) -> Tensor:
        """The features of these inputs, computed once for consecutive runs on the same data."""
        if self._plain:
            return inputs
        if _ENCODED.get(inputs, (None,))[0] != self._feature_name:
            with full_precision(inputs.device):
                compute = getattr(self._features, "cached", self._features)
                _ENCODED[inputs] = self._feature_name, compute(inputs)
        return cast(Tensor, _ENCODED[inputs][1])

    def evaluating(self, weights: Tensor) -> FlatModel:
        """A new copy at these weights, which runs private records in evaluation mode."""
        model = FlatModel(self._module, self.model.loss, self.model.device, training=False)
        model.load_private(weights)
        return model

    def trained(self, weights: Tensor) -> nn.Module:
        """A copy of the module at these weights, after its fixed features if it has any."""
        module = copy_module(self._module)
        module.load_state_dict(self.model.state(weights))
        return (module if self._plain else nn.Sequential(self._features, module)).eval()

    def fingerprint(self, version: int = 2) -> str:
        """A hash of the model and loss, apart from the trainable weights.

        Args:
            version: 1 gives the hash that version 1 run folders store, which leaves out the loss
                and the layers' settings.
        """
        if version == 1:
            return layout_hash(self._module, self.model)
        return behaviour_hash(self._module, self.model, *self.synthetic)


def _shared_shape(records: LazyRecords, config: Config, own: nn.Module | None) -> tuple[int, ...]:
    """The shape of lazy records. A model that is built from it makes it public, and so fixed."""
    if isinstance(records.like[0], Tensor) and 0 not in records.ragged:
        return tuple(records.like[0].shape)
    factory = import_callable(config.model) if own is None and ":" in config.model else None
    if factory and "input_shape" in inspect.signature(factory).parameters:
        raise ModelError(
            f"The factory {config.model!r} asks for input_shape, but the records are not single "
            "tensors of one shape. Give it the sizes in its own code."
        )
    return ()
