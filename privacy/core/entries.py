"""The lines of a ledger file: its terms, then the frozen gates and the charges."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from privacy.core.budget import Budget
from privacy.core.gates import Gate
from privacy.core.mechanisms import Mechanism
from privacy.core.schema import Frozen, FrozenWithArrays, IntArray, NonNegative
from privacy.core.scope import Scope


class Terms(Frozen):
    """The first line: who may spend what. A ledger opens only under the terms it was made with."""

    format: Literal["privacy-ledger"] = "privacy-ledger"
    version: Literal[1, 2] = 2
    clients: Annotated[int, Field(ge=1, le=10**8)] | Annotated[tuple[str, ...], Field(min_length=1)]
    budget: Budget
    own_budgets: dict[int, Budget] = Field(default_factory=dict)
    pure_epsilon: NonNegative = 0.0
    records: str = ""
    scope: Scope = Scope()
    """Version 1 files have none. They are for one record under local noise."""

    @property
    def distinct_budgets(self) -> list[Budget]:
        """The default budget, then each other one in the order of its first client."""
        own = (budget for _, budget in sorted(self.own_budgets.items()))
        return list(dict.fromkeys([self.budget, *own]))


class FrozenGates(Frozen):
    """One gate for each of the terms' distinct budgets."""

    gates: tuple[Gate, ...]


class Charge(FrozenWithArrays):
    """One release by each of `clients`, which are positions in the client list.

    `released` holds the reported counts, where the ledger was asked to remember them.
    """

    round: Annotated[int, Field(ge=0)] = 0
    channel: str
    mechanism: Mechanism
    clients: IntArray
    released: IntArray | None = None


class TotalLink(Frozen):
    """Later charges must also pass the total in this file, or with "" one that is in memory."""

    total: str


Entry = Charge | FrozenGates | TotalLink
ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)
