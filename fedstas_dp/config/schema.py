"""The configuration of a run. Every value in it is public. See docs/configuration.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from fedstas_dp.config.base import Settings
from fedstas_dp.config.data import BENCHMARK_RECORDS, DataConfig, Names, Unit
from fedstas_dp.config.features import ENCODER_IMAGE_SIZE, Features, is_encoder
from fedstas_dp.config.plugins import PLUGIN
from fedstas_dp.config.presets import PRESETS

MAX_ROUNDS = 1_000_000
_HOLDOUT = 0.2
_CLIP, _CLIENT_STEPS = 3.0, 5
_AVERAGED_PART = 0.09

T = TypeVar("T")
Auto = Annotated[T | None, BeforeValidator(lambda value: None if value == "auto" else value)]
"""A value that is worked out from public quantities when it is unset or "auto"."""

Epsilon = Annotated[float, Field(ge=1e-3, le=1e6, strict=True)]
Delta = Annotated[float, Field(gt=0, lt=1, strict=True)]
Share = Annotated[float, Field(ge=1e-4, lt=1)]
Scale = Annotated[float, Field(ge=1e-9, le=1e9)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(max_length=2000)]
Rounds = Annotated[int, Field(ge=1, le=MAX_ROUNDS)]


class BudgetConfig(Settings):
    epsilon: Epsilon = 3.0
    delta: Delta = 1e-5
    max_delta: Delta = 1e-3
    covers: Literal["run", "size_reports"] = "run"
    size_share: Share = 0.02
    sketch_share: Share = 0.02
    rounds_per_client: Auto[Rounds] = None
    gate: Literal["auto", "gaussian", "filter", "plan"] = "auto"
    ledger: Path | None = None
    total_epsilon: Epsilon | None = None
    total_delta: Delta | None = None


class SizesConfig(Settings):
    mechanism: Literal["geometric", "randomized_response"] = "geometric"
    epsilon: Auto[Annotated[float, Field(ge=1e-6, le=1e6)]] = None
    max_size: int = Field(default=300, ge=3, le=10**9)
    records_per_round: Auto[Annotated[float, Field(ge=1, le=1e12)]] = None
    sets_rate: bool = True
    assumed: Auto[Annotated[float, Field(ge=1, le=1e9)]] = None


class SketchConfig(Settings):
    of: Literal["output", "gradient"] = "output"
    every: int = Field(default=0, ge=0, le=MAX_ROUNDS)
    centroids: int = Field(default=10, ge=0, le=256)
    clip: Scale = 1.0


class SelectionConfig(Settings):
    rule: str = Field(
        default="fedstas",
        pattern=rf"^(fedstas|uniform|stratified|size|rotation|published|{PLUGIN})$",
    )
    strata: Auto[Annotated[int, Field(ge=1, le=1000)]] = None
    weighting: Literal["size", "client"] = "size"


class TrainingConfig(Settings):
    dp_sgd: bool = True
    steps: Auto[Annotated[int, Field(ge=1, le=100_000)]] = None
    sample_rate: float = Field(default=1.0, ge=1e-6, le=1)
    draw: Literal["fresh", "shared"] = "fresh"
    batch_size: int = Field(default=0, ge=0, le=10**9)
    clip: Auto[Scale] = None
    noise_multiplier: Auto[Annotated[float, Field(ge=1e-3, le=1e9)]] = None
    learning_rate: Auto[Scale] = None
    momentum: Decay = 0.0
    proximal: float = Field(default=0.0, ge=0, le=1e9)
    views: int = Field(default=1, ge=1, le=1024)
    backend: Literal["auto", "fast", "opacus", "reference"] = "auto"


class ServerConfig(Settings):
    optimizer: str = Field(default="momentum", pattern=rf"^(momentum|adam|{PLUGIN})$")
    learning_rate: Auto[Scale] = None
    momentum: Decay = 0.7
    average: Auto[Decay] = None


class EvaluationConfig(Settings):
    holdout: Auto[Annotated[float, Field(ge=0, le=0.5)]] = None
    share: float = Field(default=0.1, ge=1e-3, le=0.5)


class ReportConfig(Settings):
    curator: Text | None = None
    purpose: Text | None = None
    tuning: Text | None = None


class Config(Settings):
    """All settings. Sections may be given as dictionaries, and `budget` as a `privacy.Budget`."""

    preset: str = "default"
    seed: int = Field(default=0, ge=0, lt=2**63)
    rounds: Rounds = 100
    clients_per_round: Auto[Annotated[int, Field(ge=1)]] = None
    model: str = Field(default="linear", pattern=rf"^(linear|mlp|cnn|{PLUGIN})$")
    loss: str | None = None
    features: Features = "none"
    input_statistics: Auto[bool] = None
    device: str = Field(default="cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    evaluate_every: Rounds = 1
    noise_seed: int | None = None
    metrics: Names = ()
    releases: Names = ()

    trust: Literal["local", "distributed", "central"] = "local"
    colluders: Auto[Annotated[int, Field(ge=1, le=10**6)]] = None
    min_cohort: Annotated[int, Field(ge=1, le=10**6)] | None = None
    unit: Unit = "record"
    sites_per_person: Annotated[int, Field(ge=1, le=1000)] | None = None

    budget: BudgetConfig = BudgetConfig()
    data: DataConfig = DataConfig()
    sizes: SizesConfig = SizesConfig()
    sketch: SketchConfig = SketchConfig()
    selection: SelectionConfig = SelectionConfig()
    training: TrainingConfig = TrainingConfig()
    server: ServerConfig = ServerConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    report: ReportConfig = ReportConfig()

    @property
    def size_reports(self) -> Literal["once", "each_round", "never"]:
        """When a client reports its size."""
        if self.unit == "client":
            return "never"
        return "once" if self.sizes.mechanism == "geometric" else "each_round"

    @property
    def rule(self) -> str:
        """The selection rule. With no sizes or sketches to go by, FedSTaS draws uniformly."""
        blind = self.unit == "client" and self.selection.rule == "fedstas"
        return "uniform" if blind else self.selection.rule

    @property
    def uses_sketches(self) -> bool:
        return self.unit != "client" and self.rule not in ("uniform", "size")

    @property
    def steps(self) -> int:
        """The number of local steps in a round."""
        return self.training.steps or (_CLIENT_STEPS if self.unit == "client" else 1)

    @property
    def clip(self) -> float:
        """The clip norm of one record's or person's gradient."""
        return self.training.clip or _CLIP

    @property
    def holdout(self) -> float:
        """The share of the units that clients hold out, for a private evaluation."""
        if self.evaluation.holdout is not None:
            return self.evaluation.holdout
        public = "public_path", "public_fraction", "test_path", "validation_fraction"
        unscored = self.data.name == "table" and not any(getattr(self.data, k) for k in public)
        return _HOLDOUT * unscored

    @property
    def average(self) -> float:
        """The decay of the running average of the weights. By default it spans the last rounds."""
        if self.server.average is None:
            return max(1 - 1 / (_AVERAGED_PART * self.rounds), 0.0)
        return self.server.average

    @property
    def encodes_columns(self) -> bool:
        """Whether the inputs are a table's columns, which its encoding centres and scales."""
        return self.data.name == "table" and self.features == "none"

    @property
    def calibrated(self) -> bool:
        """Whether this is a linear model on a table, with no setting that asks for plain DP-SGD."""
        training, server = self.training, self.server
        chosen = training.clip or training.learning_rate or training.batch_size or self.loss
        plain = chosen or self.steps > 1 or self.input_statistics is not None
        linear = (self.data.name, self.model, self.size_reports) == ("table", "linear", "once")
        return linear and not plain and server.model_dump() == ServerConfig().model_dump()

    @property
    def person_sites(self) -> int:
        """The most clients that one unit can be at."""
        return (self.sites_per_person or 1) if self.unit == "person" else 1

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        name = given.get("preset", "default")
        if not isinstance(name, str) or name not in PRESETS:
            raise ValueError(f"preset: {name!r} is not one of {', '.join(PRESETS)}")
        given = merged(PRESETS[name], given)
        data = given.get("data")
        images = isinstance(data, Mapping) and data.get("name") == "images"
        if images and is_encoder(given.get("features")):
            return merged({"data": {"image_size": ENCODER_IMAGE_SIZE}}, given)
        return given

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        encoder = is_encoder(self.features)
        if self.data.name == "table" and encoder != (self.data.text_column is not None):
            raise ValueError('in a table, data.text_column and features = "hf:NAME" go together')
        if encoder and self.model == "cnn":
            raise ValueError(
                'features: an encoder gives a vector, so use model = "linear" or "mlp"'
            )
        return self

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        budget, training = self.budget, self.training
        for key, delta in ("delta", budget.delta), ("total_delta", budget.total_delta or 0):
            if delta > budget.max_delta:
                raise ValueError(
                    f"budget.{key} = {delta:g} lets that share of the units be published whole. "
                    f"Keep it far below one over their number. The limit is budget.max_delta = "
                    f"{budget.max_delta:g}"
                )
        if not training.dp_sgd and budget.covers == "run":
            raise ValueError(
                "training.dp_sgd = false sends updates without noise, so no budget covers the run. "
                'Set budget.covers = "size_reports" to train with no guarantee'
            )
        if training.dp_sgd and budget.covers != "run":
            raise ValueError(
                'budget.covers = "size_reports" leaves no budget for training.dp_sgd = true. '
                'Set budget.covers = "run"'
            )
        if training.noise_multiplier and not training.dp_sgd:
            raise ValueError("training.noise_multiplier needs training.dp_sgd = true")
        if training.noise_multiplier and budget.rounds_per_client:
            raise ValueError(
                "training.noise_multiplier and budget.rounds_per_client each fix the other: set one"
            )
        if budget.ledger is None and (budget.total_epsilon or budget.total_delta):
            raise ValueError("budget.total_epsilon and budget.total_delta need budget.ledger")
        if budget.ledger and (not training.dp_sgd or self.noise_seed is not None):
            raise ValueError(
                "budget.ledger cannot account for a run with no guarantee "
                "(training.dp_sgd = false, or noise_seed)"
            )
        return self

    @model_validator(mode="after")
    def _check_scope(self) -> Self:
        """Refuse each combination of unit, trust and training that has no proof."""
        training, trust = self.training, f'trust = "{self.trust}"'
        if not training.dp_sgd and (self.trust != "local" or self.unit == "client"):
            raise ValueError(
                'training.dp_sgd = false adds no noise, so it needs trust = "local", and a record '
                "or a person as the unit"
            )
        if (
            self.trust != "local"
            and self.unit != "client"
            and (self.steps > 1 or training.batch_size)
        ):
            raise ValueError(
                f"{trust} covers one noisy step for each sum, because a client's later steps "
                "could undo the noise of its earlier ones. Set training.steps = 1 and "
                'training.batch_size = 0, or trust = "local", or unit = "client"'
            )
        cohort = self.clients_per_round
        if self.trust == "distributed" and cohort and (self.colluders or 1) >= cohort:
            raise ValueError(no_honest_member(self.colluders or 1, cohort))
        if self.trust != "local" and cohort and (self.min_cohort or 1) > cohort:
            raise ValueError(f"min_cohort: no round has so many, at clients_per_round = {cohort}")
        if self.unit != "client":
            return self
        if self.rule in ("stratified", "size", "published"):
            raise ValueError(
                f'selection.rule = "{self.rule}" needs sizes or sketches, which unit = "client" '
                'keeps private. Use "uniform"'
            )
        # Whether a file is the benchmark that it is named as shows only once it is read.
        if self.data.name not in BENCHMARK_RECORDS and (reason := self.data.publishes_clients()):
            raise ValueError(reason)
        return self

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        sizes = self.sizes
        if self.training.batch_size and self.training.draw != "shared":
            raise ValueError(
                'training.batch_size is for training.draw = "shared". With fresh draws, set '
                "training.sample_rate or sizes.records_per_round, and training.batch_size = 0"
            )
        if self.size_reports == "each_round" and self.rule == "size":
            raise ValueError(
                'sizes.mechanism = "randomized_response" gives no usable size for one client: use '
                'a selection.rule other than "size"'
            )
        if sizes.records_per_round and not sizes.sets_rate:
            raise ValueError("sizes.records_per_round is not used when sizes.sets_rate = false")
        if self.features == "dct" and self.model == "cnn":
            raise ValueError('features = "dct" gives a spectrum, which does not suit model = "cnn"')
        return self


def no_honest_member(colluders: int, cohort: int) -> str:
    """Why distributed trust is refused for a cohort this small."""
    return (
        f"colluders: {colluders} leaves no honest member in a cohort of {cohort}. Raise "
        'clients_per_round, lower colluders, or use trust = "local"'
    )


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, BaseModel):
            value = value.model_dump(exclude_unset=True)
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result
