"""Everything that a run needs but the records, built and checked before any budget is spent."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedstas_dp.client.releases.statistic import statistic_shape
from fedstas_dp.client.task import Task
from fedstas_dp.config.schema import Config
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.data.public import PublicData
from fedstas_dp.engine.disclosure import remarks
from fedstas_dp.engine.folding import first_weights, input_layer
from fedstas_dp.engine.magnitudes import public_centring
from fedstas_dp.engine.plugins import Plugins, supplied_name
from fedstas_dp.engine.tables import table_layout, with_scales
from fedstas_dp.errors import ConfigError
from fedstas_dp.models import next_token
from fedstas_dp.protocol.input_map import InputMap
from fedstas_dp.protocol.input_statistics import COUNT, Count, input_statistics
from fedstas_dp.protocol.plan import InputLayout
from fedstas_dp.protocol.statistic import Statistic
from fedstas_dp.protocol.table_statistics import table_statistics
from fedstas_dp.server.evaluation import Evaluation
from fedstas_dp.server.planner import initial_plan, make_plan
from fedstas_dp.server.setup import ModelFacts
from fedstas_dp.server.token_evaluation import TokenEvaluation

_MOST_SKETCH_VALUES = 1 << 28
_MOST_STATISTIC_VALUES = 1 << 26
_NEEDS = "needs a model whose inputs reach one trainable layer through reshaping alone. It must be"
log = logging.getLogger(__name__)


class Job:
    """The public side of a run: its settings, task, plug-ins and a dry run of its plan.

    Args:
        like: Inputs and targets that give the shape and type of a record. They may have no rows.
        module: The user's own model, in place of the one that the configuration names.
        loss: The user's own loss, likewise.

    Attributes:
        supplied: What the report shows in place of settings, such as the name of the user's model.
        dry_run: The plan for clients of the assumed size.
        void_because: Why the run has no guarantee, whatever its settings are.
    """

    void_because: str | None = None

    def __init__(
        self,
        config: Config,
        public: PublicData,
        like: tuple[Tensor, Tensor],
        module: nn.Module | None = None,
        loss: str | Callable[..., Any] | None = None,
        plugins: Plugins | None = None,
    ) -> None:
        self.config, self.public = config, public
        _check_clients_are_real(config, public)
        self.plugins = plugins or Plugins.resolve(config)
        self.task = task = Task(config, public, like, module, loss)
        own = {"model": module, "loss": loss}
        self.supplied = {key: supplied_name(value) for key, value in own.items() if callable(value)}
        self.supplied |= self.plugins.supplied
        if task.encoder:
            self.supplied["features"] = task.encoder

        weights, record = task.model.initial(), task.synthetic[0][0]
        self.evaluation = self._evaluation(public)
        self._scaled = InputMap.identity(0).columns, public, self.evaluation
        table = table_layout(
            config,
            task.table,
            any(map(callable, own.values()))
            or bool(self.plugins.optimizer or self.plugins.reshapes),
        )
        reading = self.evaluation.reading
        if config.holdout and not reading:
            raise ConfigError(
                "evaluation.holdout needs a model that predicts one class or one number for each "
                "record. Set it to 0"
            )
        self.input_layer = None if task.any_length else input_layer(task.model, record)
        layout = self._layout(record)
        built_in = input_statistics(layout.shape, layout.linear) if layout else {}
        built_in |= table_statistics(table)
        if config.size_reports == "each_round":
            built_in[COUNT] = Count()
        shapes = {name: statistic_shape(statistic, task) for name, statistic in built_in.items()}
        shapes |= {name: self._shape(own) for name, own in self.plugins.releases.items()}
        statistics = self.plugins.releases | built_in
        if self.input_layer and (not layout or layout.regression):  # Its head stays as it is.
            self.input_layer = replace(self.input_layer, head=None)
        raw = layout and layout.centred and not layout.scaled
        self.facts = ModelFacts(
            weights,
            record.numel(),
            task.outputs,
            statistics,
            shapes,
            reading,
            partial(first_weights, weights, self.input_layer),
            public_centring(public.test[0]) if raw and public.test else None,
        )

        self.initial = initial_plan(
            config, len(public.names), public.nominal_records, layout, table
        )
        self.dry_run = make_plan(
            config, self.initial, None, self.facts.own_statistics, self.plugins.rule is None
        )
        values = len(public.names) * len(weights)
        if (
            self.dry_run.sketches
            and config.sketch.of == "gradient"
            and values > _MOST_SKETCH_VALUES
        ):
            raise ConfigError(
                f'sketch.of = "gradient" would hold {values:,} values for all clients, and the '
                f'limit is {_MOST_SKETCH_VALUES:,}. Use sketch.of = "output"'
            )
        for remark in remarks(config):
            log.warning(remark)

    def _layout(self, record: Tensor) -> InputLayout | None:
        """What the input statistics may do, or None if the inputs are to stay as they are."""
        layer, wanted = self.input_layer, self.config.input_statistics
        if wanted and not layer:
            raise ConfigError(
                f"input_statistics = true {_NEEDS} linear, convolutional or recurrent"
            )
        if not layer or wanted is False or self.plugins.reshapes:
            return None
        encoded = self.public.encoding is not None and self.config.data.name != "npz"
        # Trained weights expect the inputs that they were trained on.
        if not wanted and (not layer.untrained or (encoded and self.config.encodes_columns)):
            return None
        return InputLayout(
            shape=tuple(record.shape),
            dense=layer.dense,
            centred=layer.bias is not None,
            scaled=encoded or self.config.features != "none",
            pixels=layer.dense and self.config.features == "none",
            embedded=bool(self.task.encoder),
            linear=layer.dense and len(self.task.model.slots) == 1 + (layer.bias is not None),
            regression=self.public.task == "regression",
        )

    def scaled(self, input_map: InputMap | None) -> tuple[PublicData, Evaluation]:
        """The public facts and their evaluation, with the scales that a table has been given."""
        if input_map and not np.array_equal(input_map.columns, self._scaled[0]):
            public = with_scales(self.public, input_map)
            self._scaled = input_map.columns, public, self._evaluation(public)
        return self._scaled[1:]

    def _evaluation(self, public: PublicData) -> Evaluation:
        model, metrics = self.task.model, self.plugins.metrics
        weights, losses = model.initial(), partial(model.losses, public=True)
        test = public.test and self.task.taken(*public.test)
        lazy, language = test and isinstance(test[0], LazyRecords), model.loss is next_token
        if test and (
            language or (lazy and self.task.synthetic[1].dim() > 1 and self.task.any_length)
        ):
            if metrics:
                raise ConfigError("Metrics of your own cannot score next_token or lazy sequences.")
            return TokenEvaluation(lambda w: model.batches(w, *test), losses, weights, language)
        return Evaluation(
            model.forward,
            losses,
            (test[0], test[0].targets()) if test and lazy else test,
            weights,
            classification=public.task == "classification",
            metrics=metrics,
            like=self.task.synthetic,
        )

    def _shape(self, statistic: Statistic) -> tuple[int, ...]:
        shape = statistic_shape(statistic, self.task)
        if shape[0] * (shape[-1] if len(shape) > 1 else 1) > _MOST_STATISTIC_VALUES:
            raise ConfigError(
                f"releases: {statistic.name!r} has over {_MOST_STATISTIC_VALUES:,} values"
            )
        if statistic.reshapes and not (self.input_layer and self.input_layer.bias):
            raise ConfigError(
                f"releases: {statistic.name!r} reshapes the inputs, which {_NEEDS} an nn.Linear "
                "with a bias"
            )
        return shape


def _check_clients_are_real(config: Config, public: PublicData) -> None:
    """Refuse to protect simulated clients where a reader would take them for real holders."""
    path, dealt = config.data.path, public.simulated and not public.benchmark
    folder_of_tables = config.data.name == "table" and path is not None and path.is_dir()
    if config.unit == "client" and dealt and (folder_of_tables or config.data.clients is None):
        raise ConfigError(
            'unit = "client" would protect simulated clients, and no real holder of this data. '
            "Give the real clients, by data.client_column or as one file for each with no "
            "partition keys. To study simulated ones, use a single file and set data.clients"
        )
