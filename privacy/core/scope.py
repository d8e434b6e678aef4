"""The scope of a guarantee: what it protects, and from whom."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from privacy.core.schema import Frozen

PrivacyUnit = Literal["record", "person", "client"]
Trust = Literal["local", "distributed", "central"]


class Scope(Frozen):
    """The privacy unit and the trust model. They are part of a ledger's terms.

    Args:
        unit: What two neighbouring data sets differ by.
        trust: Who adds the noise to a sum over clients: each client in full (`local`), each client
            in part (`distributed`), or the server (`central`).
        sites_per_person: The most clients that hold rows of one person.
        colluders: Under `distributed`, how many members of a cohort may side with the server.
    """

    unit: PrivacyUnit = "record"
    trust: Trust = "local"
    sites_per_person: Annotated[int, Field(ge=1, le=1000)] = 1
    colluders: Annotated[int, Field(ge=0, le=10**8)] = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sites_per_person > 1 and self.unit != "person":
            raise ValueError('sites_per_person needs unit = "person"')
        if (self.trust == "distributed") != (self.colluders > 0):
            raise ValueError('colluders is at least 1 under trust = "distributed", and else 0')
        return self

    def shares(self, members: int) -> int:
        """How many members of a cohort of this size are relied on to add a share of the noise."""
        return max(1, members - self.colluders) if self.trust == "distributed" else 1

    def implies(self, other: "Scope") -> bool:
        """Whether a guarantee in this scope is also one in `other`."""
        # Central noise holds against any number of members, and shares of noise hold against the
        # server. So neither of those two models implies the other.
        alike = self.trust == other.trust and self.colluders >= other.colluders
        return (
            self.unit == other.unit
            and self.sites_per_person >= other.sites_per_person
            and (alike or self.trust == "local")
        )
