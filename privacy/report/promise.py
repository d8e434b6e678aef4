"""What a guarantee means: its unit, its neighbouring data sets and its observers."""

import math
from typing import Annotated, Literal, TypeVar

from pydantic import FailFast, Field

from privacy.core.budget import Budget
from privacy.core.gates import Gate
from privacy.core.schema import Frozen
from privacy.core.scope import Scope

T = TypeVar("T")
Many = Annotated[tuple[T, ...], FailFast()]
"""Validation stops at the first bad item, so that a million of them make one error."""


BENCHMARKS = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")
"""The values of the setting `data.name` that name a built-in public benchmark."""

UNITS = {
    "record": "one record (a row, not a person)",
    "person": "all the rows of one person",
    "client": "all the data of one client",
}
GATE_NAMES = {"plan": "a fixed plan", "filter": "a Renyi filter", "gaussian": "a Gaussian filter"}
NOISE_FROM = {
    "local": "each client adds all of its own noise",
    "distributed": "each client adds a share of the noise, and only the sum is unmasked",
    "central": "the server sees each client's part, and is trusted to add the noise",
}
SIMULATED_MASKS = "simulated: one process held every client's data, and no secure aggregation ran"
_OBSERVERS = {
    "local": "the server and every other client, who see every message and every selection",
    "distributed": "the server together with up to {} of each cohort's members",
    "central": "anyone who sees the models and the shareable files, but not the server",
}
OTHER_RUNS = "other runs on the same records, tuning included: they add up"
_TAKING_PART = "whether each site takes part, which one faulty row can decide"
_FAULTY_DATA = "data with a faulty row: its site does not start, and everyone can see that"
_SHARED_RECORD = "a record that is at several sites, at once or in turn: their spends add up"


class Promise(Scope):
    """What an epsilon in this report means."""

    federated: bool = Field(default=False, description="whether each site read its own data")
    neighbours: str
    observer: str
    public: Many[str] = (
        "the configuration",
        "the declared client list",
        "the model's architecture and first weights",
        "the declared label set and feature encoding",
        "any data named as public, such as the evaluation data",
    )
    outside: Many[str] = (
        "timing",
        OTHER_RUNS,
        "floating-point effects: the proof assumes real arithmetic",
    )

    @property
    def assumes(self) -> str:
        """The clause on where a unit is held, if the guarantee needs one."""
        if self.unit == "record" and self.federated:
            return ", if no record is at more than one site"
        most = f"{self.sites_per_person} client{'s' * (self.sites_per_person > 1)}"
        return f", if nobody has rows at more than {most}" * (self.unit == "person")

    @classmethod
    def of(cls, scope: Scope, benchmark: bool = False, federated: bool = False) -> "Promise":
        """The promise for this scope. Only a public benchmark counts from after its partition.

        A `scope` that is itself a federation's promise gives a federation's promise.
        """
        when = "after the public benchmark was dealt to clients" if benchmark else "as it was given"
        promise = cls(
            **{key: getattr(scope, key) for key in Scope.model_fields},
            neighbours=f"data sets that differ by adding or removing {UNITS[scope.unit]}, "
            f"in the data {when}",
            observer=_OBSERVERS[scope.trust].format(scope.colluders),
        )
        if not (federated or (isinstance(scope, Promise) and scope.federated)):
            return promise
        outside = (*promise.outside, _FAULTY_DATA, *[_SHARED_RECORD] * (scope.unit == "record"))
        public = (*promise.public, _TAKING_PART)
        return promise.model_copy(update={"federated": True, "public": public, "outside": outside})


class Observer(Frozen):
    """The guarantee against one observer."""

    name: Literal["outsider", "server", "server_and_colluders", "everyone_else"]
    guarantee: Budget | None = Field(description="null where no finite epsilon holds")

    def title(self, scope: Scope) -> str:
        """Who this observer is, in words."""
        only = "only " * (scope.trust == "distributed")  # A member also knows its share of noise.
        return {
            "outsider": f"anyone who sees {only}the models and the shareable files",
            "server": "the server",
            "server_and_colluders": f"the server and up to {scope.colluders} of a cohort's members",
            "everyone_else": "the server and every other client",
        }[self.name]

    @property
    def stated(self) -> str:
        """The guarantee in words."""
        held = self.guarantee
        return f"epsilon {held.epsilon:.12g}, delta {held.delta:.12g}" if held else "no guarantee"


def observers(budget: Budget, scope: Scope, size_epsilon: float, gate: Gate) -> list[Observer]:
    """What holds against each observer, from the weakest to the strongest, under this gate."""
    if scope.trust == "central":
        held = {"outsider": budget, "server": None, "everyone_else": None}
    elif scope.trust == "local":
        held = dict.fromkeys(("outsider", "server", "everyone_else"), budget)
    else:
        alone = max(size_epsilon + gate.own_share_epsilon(budget.delta), budget.epsilon)
        held = dict.fromkeys(("outsider", "server", "server_and_colluders"), budget)
        held["everyone_else"] = Budget(epsilon=math.ceil(alone * 1e3) / 1e3, delta=budget.delta)
    return [Observer.model_validate({"name": k, "guarantee": v}) for k, v in held.items()]
