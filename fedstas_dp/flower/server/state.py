"""What the server must remember of its sites across a restart, beside its ledger."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from fedstas_dp.errors import RunError
from fedstas_dp.files import write_whole
from fedstas_dp.flower.row_rules import RuleName
from fedstas_dp.flower.wire import Token, new_token
from privacy import Ledger
from privacy.core.mechanisms import CountMechanism


class AskedSize(BaseModel):
    """A request for a size report, stored before it is sent."""

    round: int
    mechanism: CountMechanism
    since: int
    """The length of the ledger's history when the request went out."""


class ServerState(BaseModel):
    """The content of `private/federation.json`. Sites are positions in the client list."""

    format: Literal["fedstas-dp-federation"] = "fedstas-dp-federation"
    version: Literal[1] = 1
    run: Token = Field(default_factory=new_token)
    asked_sizes: dict[int, AskedSize] = {}
    failures: dict[int, dict[str, int]] = {}
    added_rules: dict[int, set[RuleName]] = {}
    """The `RowRules` that each site has set beyond the run's, at any of its releases."""

    @classmethod
    def load(cls, path: Path, ledger: Ledger) -> Self:
        if not path.exists():
            if ledger.charges:
                raise RunError(f"{path} is missing, so the run cannot be resumed")
            cls().save(path)
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise RunError(f"{path} is damaged, or from a later version") from error

    def save(self, path: Path) -> None:
        write_whole(path, self.model_dump_json().encode(), 0o600)
