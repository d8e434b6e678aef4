"""Predictions and coefficients from a trained model. Nothing here is charged or protected."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import narwhals as nw
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedstas_dp.backends.flat import copy_module
from fedstas_dp.config.features import is_encoder
from fedstas_dp.data.encoding import Categories, Encoding, Hashed, Number
from fedstas_dp.data.generators import forked
from fedstas_dp.data.table_file import column_key
from fedstas_dp.data.unlabelled import read_inputs
from fedstas_dp.engine.results import Result
from fedstas_dp.errors import ConfigError, DataError, ModelError
from fedstas_dp.features import build_features
from fedstas_dp.models import build_model
from fedstas_dp.protocol.outputs import log_probabilities

Run = Result | str | os.PathLike[str]
Folder = str | os.PathLike[str] | None
Columns = dict[str, Any]
Named = Mapping[str, Sequence[Any]] | None

_BUILT_IN = ("linear", "mlp", "cnn")
_PASS_VALUES = 1 << 20
_MOST_INPUTS = 1 << 22


def predict(
    run: Run, data: Any, *, model: nn.Module | str | None = None, encoder: Folder = None
) -> Any:
    """Apply a run's model to new rows, which stay in their order.

    Args:
        run: A `Result`, or a run's folder.
        data: A data frame (pandas, Polars or Arrow) or a table's path, with the feature columns.
            For a model of images or arrays, an array or the path of images or of a NumPy file.
        model: For a folder whose model is not built in, an untrained module of the same
            architecture, or its factory's name. A factory that only the folder names is not run.
        encoder: For a folder whose run took its encoder from a local folder, a copy of that one.

    Returns:
        A data frame of the same library as `data`, or else of pandas. It has `prediction` and, for
        a classifier, `p_LABEL` for each class.
    """
    columns = Predictor.of(run, model, encoder).predict(data)
    if isinstance(frame := nw.from_native(data, eager_only=True, pass_through=True), nw.DataFrame):
        if not frame.implementation.is_pandas():
            return nw.from_dict(columns, backend=frame.implementation).to_native()
        return _pandas(columns, data.index)
    return _pandas(columns)


def coefficients(
    run: Run, categories: Named = None, *, model: nn.Module | str | None = None
) -> Any:
    """A linear model's coefficients in the columns' own units, as a pandas data frame.

    A number's coefficient is for one more unit, and a date's for one more day. A category is
    compared with its column's first, and a class with the first class.

    Args:
        run: A `Result`, or a run's folder.
        categories: The categories to show for each hashed column, which a run never learns by
            name. List them from your own knowledge, and not from private rows.
        model: As for `predict`.
    """
    return _pandas(Predictor.of(run, model).coefficients(categories))


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model that takes encoded rows, with what is needed to feed it and to read its outputs."""

    module: nn.Module
    encoding: Encoding | None
    reading: str
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: Run, model: nn.Module | str | None = None, encoder: Folder = None) -> Self:
        """The model of a `Result`, or of a folder. Only JSON and safetensors are read."""
        if isinstance(run, Result):
            encoding = Encoding.model_validate(run.encoding) if run.encoding else None
            module = copy_module(run.model).cpu().float().eval()
            return cls(module, encoding, run.reading or "", run.columns)
        run = Path(run).expanduser()
        path = Path(run, "model.safetensors")
        try:
            with safe_open(path, "pt") as file:
                stated, names = file.metadata() or {}, file.keys()
                weights = {name: file.get_tensor(name) for name in names}
        except (OSError, SafetensorError) as error:
            raise DataError(f"{run} holds no model that can be read: {error}") from None
        encoding = Encoding.load(Path(run)) if Path(run, "encoding.json").exists() else None
        reading = stated.get("reading", "logits" if encoding and encoding.labels else "value")
        columns = tuple(filter(None, stated.get("columns", "").split("\n")))
        return cls(_rebuilt(stated, weights, encoding, model, encoder), encoding, reading, columns)

    def predict(self, data: Any, **form: Any) -> Columns:
        """The columns of the predictions. `form` holds keys such as `header`, for a table file."""
        tokens = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.module.modules())
        inputs, files = read_inputs(data, self.encoding, self.columns, tokens, form)
        if not len(inputs):
            raise DataError("there are no rows to predict")
        rows = max(1, _PASS_VALUES // max(1, inputs.shape[1:].numel()))
        if is_encoder(getattr(next(self.module.children(), None), "name", None)):
            rows = len(inputs)  # An encoder makes its own batches, and shows its progress.
        try:
            with torch.no_grad():
                outputs = torch.cat([self.module(part.clone()) for part in inputs.split(rows)])
        except Exception as error:
            shape = tuple(inputs.shape[1:])
            raise ModelError(f"The model fails on records of shape {shape}: {error}") from error
        if outputs.dim() > 2:
            raise ModelError("The model gives more than one row of outputs for each record.")
        if broken := (~outputs.reshape(len(inputs), -1).isfinite().all(1)).nonzero().tolist():
            raise DataError(
                f"the model's output for row {broken[0][0] + 1} is not finite. That row holds a "
                "missing or infinite value, or the run diverged"
            )
        return ({"file": files} if files else {}) | self._decoded(outputs.reshape(len(inputs), -1))

    def coefficients(self, named: Named = None) -> Columns:
        """The columns of the table of coefficients."""
        leaves = [m for m in self.module.modules() if type(m) not in (nn.Sequential, nn.Flatten)]
        if len(leaves) != 1 or type(layer := leaves[0]) is not nn.Linear:
            raise ModelError("Only a linear model with no fixed features has coefficients.")
        weights = layer.weight.detach().double().numpy()
        bias = np.zeros(len(weights)) if layer.bias is None else layer.bias.detach().numpy()
        origin, terms = np.zeros(weights.shape[1]), []
        for column, category, start, step, zero in self._terms(len(origin), self._hashed(named)):
            origin[start : start + len(step)] += zero
            terms.append((column, category, weights[:, start : start + len(step)] @ step))
        names, categories, rows = zip(
            ("(intercept)", "", bias + weights @ origin), *terms, strict=True
        )
        values, labels = np.array(rows).T, self._labels(len(weights))
        if labels and len(values) > 1:
            values = values[1:] - values[0]
        elif target := self.encoding and self.encoding.target:
            values = values * target.scale
            values[:, 0] += target.center
        table: Columns = {"column": names * len(values), "category": categories * len(values)}
        table["coefficient"] = values.flatten()
        if not labels:
            outputs = np.repeat(np.arange(len(values)), len(names))
            return ({"output": outputs} if len(values) > 1 else {}) | table
        with np.errstate(over="ignore"):
            odds = {"odds_ratio": np.exp(values.flatten())} if self.reading != "probability" else {}
        return {"class": np.repeat(labels[1:], len(names))} | table | odds

    def _hashed(self, named: Named) -> dict[str, list[str]]:
        """The declared categories by column. No table is read, since its rows may be private."""
        if not isinstance(named, Mapping | None):
            raise ConfigError("categories: give a list for each column, as {'ward': ['a', 'b']}")
        features = self.encoding.features if self.encoding else ()
        hashed = {column_key(each.name): each.name for each in features if type(each) is Hashed}
        found = {}
        for column, values in (named or {}).items():
            if (key := column_key(str(column))) not in hashed:
                raise ConfigError(
                    f"categories: {column!r} is not among the hashed columns {[*hashed.values()]}"
                )
            if not isinstance(values, list | tuple | range) or not values:
                raise ConfigError(f"categories: {column!r} needs a list of one or more names")
            found[hashed[key]] = list(dict.fromkeys(str(value).strip() for value in values))
        return found

    def _terms(
        self, width: int, named: dict[str, list[str]]
    ) -> Iterator[tuple[str, str, int, np.ndarray, np.ndarray | float]]:
        """Each term's names, its first input, its step, and its part of the intercept's inputs."""
        encoding, one, start = self.encoding, np.ones(1), 0
        if not (encoding and encoding.features):
            step = one / (encoding.divide_by if encoding else 1)
            yield from (
                (c, "", k, step, 0) for k, c in enumerate(self.columns or map(str, range(width)))
            )
            return
        for feature in encoding.features:
            if isinstance(feature, Number):
                slope, zero = feature.line()
                yield feature.name, "", start, one * slope, zero
                if feature.flag_missing:
                    yield feature.name, "(missing)", start + 1, one, 0
            elif not (isinstance(feature, Categories) or feature.name in named):
                for k in range(feature.width):
                    yield feature.name, f"(hash {k})", start + k, one, 0
            else:
                if isinstance(feature, Categories):
                    values, vectors = list(feature.categories), np.eye(feature.width)
                else:
                    values = named[feature.name]
                    vectors = feature.vectors(values)  # type: ignore[union-attr]
                for k, (value, vector) in enumerate(zip(values, vectors, strict=True)):
                    yield feature.name, value, start, vector - vectors[0], vector * (k == 0)
            start += feature.width

    def _labels(self, outputs: int) -> list[Any]:
        """The classes, or none for a regression."""
        classes = max(outputs, 2)
        if not (self.encoding and self.encoding.labels):
            return list(range(classes)) if self.reading in ("logits", "probability") else []
        if len(labels := list(self.encoding.labels)) != classes:
            raise ModelError(f"The model has {outputs} outputs, for {len(labels)} labels.")
        return labels

    def _decoded(self, outputs: Tensor) -> Columns:
        if labels := self._labels(outputs.shape[1]):
            logs = log_probabilities(
                outputs, "probability" if self.reading == "probability" else "logits"
            )
            chances = {f"p_{c}": p.numpy() for c, p in zip(labels, logs.exp().T, strict=True)}
            return {"prediction": np.array(labels)[logs.argmax(1).numpy()]} | chances
        values = outputs.double().numpy()
        if target := self.encoding and self.encoding.target:
            values = values * target.scale + target.center
        if values.shape[1] == 1:
            return {"prediction": values[:, 0]}
        return {f"prediction_{k}": column for k, column in enumerate(values.T)}


def _rebuilt(
    stated: dict[str, str],
    weights: dict[str, Tensor],
    encoding: Encoding | None,
    given: nn.Module | str | None,
    encoder: Folder,
) -> nn.Module:
    """The saved model, after its fixed features. No code that only the folder names is run."""
    name, shape = stated.get("model", ""), encoding.input_shape if encoding else ()
    if given is None and (name not in _BUILT_IN or not encoding):
        raise ModelError(
            f"This run's model is {name[:200]!r}, which is not built in. Loading it runs its code, "
            "so name it yourself if you trust it: --model package.module:factory, or `model=`."
        )
    if not (math.prod(shape) <= _MOST_INPUTS and min(shape, default=1) > 0):
        raise DataError(f"the encoding has records of shape {shape}, which no run takes")
    trained_on = stated.get("features", "none")
    features = build_features(
        f"hf:{Path(encoder).expanduser().absolute()}" if encoder else trained_on, shape
    )
    if encoder and features.name != trained_on:
        raise ModelError(f"This run's features are {trained_on}, but {encoder} is {features.name}.")
    if isinstance(given, nn.Module):
        module = copy_module(given).cpu().float()
    else:
        outputs = len(encoding.labels) or 1 if encoding else 0
        if weights and (given or name) in _BUILT_IN:  # Its last layer has the highest number.
            outputs = len(weights[max(weights, key=lambda key: key.partition(".")[0].zfill(9))])
        with forked():
            module = build_model(given or name, features(torch.zeros(1, *shape)).shape[1:], outputs)
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise ModelError(f"The saved weights do not fit the model: {error}") from None
    return (module if isinstance(features, nn.Identity) else nn.Sequential(features, module)).eval()


def _pandas(columns: Columns, index: Any = None) -> Any:
    import pandas

    return pandas.DataFrame(columns, index=index)
