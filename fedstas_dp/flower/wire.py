"""What crosses the wire, and the interface of a transport."""

import hashlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError, model_validator

from fedstas_dp.config.base import Settings
from fedstas_dp.config.features import Features
from fedstas_dp.config.schema import Config
from fedstas_dp.errors import ConfigError
from fedstas_dp.flower.row_rules import RULES, RowRules, RuleName
from fedstas_dp.protocol.input_map import InputMap
from fedstas_dp.protocol.requests import Request
from privacy import Budget, Gate, Gaussian, Planned, Scope, SubsampledGaussian
from privacy.core.schema import Count, NonNegative

MAX_STEPS = 10_000
"""The most local steps that a site takes for one request."""

RUN_KEY = "federation.run"
"""Where a server's report names its run, among its settings."""
REPORT, MODEL = "report.json", "model.safetensors"
RESULT_FILES = (MODEL, "encoding.json", "releases.json", REPORT)
"""What a site receives at the end of a run."""

Arrays = dict[str, NDArray[Any]]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
REFUSALS = {
    "budget": "its own budget cannot pay",
    "unprotected": "the request named no noise",
    "simulation": "only one side has a noise_seed",
    "name": "it has another name",
    "encoding": "its features or labels are encoded differently",
    "partition": "it does not hold just its own share of the data, or has another client_column",
    "model": "its settings do not allow this model, or it builds another",
    "unit": (
        "it protects another unit, has another person_column, id_column or exact_ids, or needs a "
        "larger sites_per_person"
    ),
    "trust": "it needs another trust model, or more colluders",
    "cohort": "the cohort is too small for it",
    "peers": "it has not pinned the key of every other site",
    "replay": "it has answered this masked request before, or has restarted since",
    "release": "its settings do not list a release that the run asks for",
    "request": "the request was malformed or out of range",
    "uninvited": "it has restarted since it was invited",
    "results": "the results disagree with its ledger",
    "version": "it runs another version of fedstas-dp",
    "failed": "it failed, and only its own log says why",
}
"""The codes by which a site refuses, with their meanings. No other text leaves a site."""


def new_token() -> str:
    return secrets.token_hex(16)


class Refusal(Exception):
    """A site will not answer. Only `code` and `column` are sent: `detail` is for its own log."""

    def __init__(self, code: str, detail: str = "", column: int | None = None) -> None:
        self.code, self.detail, self.column = code, detail, column


class Packet(NamedTuple):
    """A JSON header and named arrays."""

    header: str
    arrays: Arrays


class RunTerms(Settings):
    """The public facts of a run that a site needs. They never change within it."""

    run: Token
    budget: Budget
    size_epsilon: NonNegative
    repeatable_noise: bool
    model: Annotated[str, Field(max_length=1000)]
    loss: Annotated[str, Field(max_length=1000)] | None
    features: Features
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    model_digest: Digest
    encoding_digest: Digest
    scope: Scope = Scope()
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0


class ExpectedReleases(Settings):
    """What a run expects to ask of a site. It guides the site's choices, and gates nothing."""

    cohort: Count
    releases: Annotated[tuple[Planned, ...], Field(min_length=1, max_length=64)]


class Member(Settings):
    """A member of a masked sum: the digest of its public key, and its present session."""

    key: Digest
    session: Token


class _Header(Settings):
    version: Literal[2] = 2

    def packet(self, arrays: Arrays | None = None) -> Packet:
        return Packet(self.model_dump_json(), arrays or {})


class _ToSite(_Header):
    nonce: Token = Field(default_factory=new_token)
    """Flower names a message by its hash, and takes a reply from whoever knows that name."""
    site: str
    terms: RunTerms


class _InRun(_ToSite):
    next_update: SubsampledGaussian
    """The site says in its reply whether its own budget could pay for this."""
    evaluation: Annotated[tuple[Gaussian, ...], Field(max_length=2)]
    """The releases of the private evaluation that follow. The site keeps budget back for them."""


class Invitation(_InRun):
    """Asks whether a site will take part. It costs nothing, and precedes any request."""

    kind: Literal["invitation"] = "invitation"
    expected: ExpectedReleases
    encoding: dict[str, Any]
    sites: dict[str, Digest]
    """The digest of each site's public key, by name."""
    share: str | None
    """The `share_mark` of the rows that the server deals to this site."""
    rules: RowRules
    """What the run's report will say of the sites' rows."""


class ReleaseRequest(_InRun):
    """Asks for one release.

    The model's weights travel in the array `weights`. The arrays of the input map travel too,
    until the site has them.
    """

    kind: Literal["release"] = "release"
    attempt: Token
    """The same for all members of the cohort, and new for each request."""
    gate: Gate | None
    request: Request
    input_map: Digest | None
    members: tuple[Member, ...] = ()
    """For a masked sum, one for each of the request's clients."""
    position: Annotated[int, Field(ge=0)]
    """This site's place among the request's clients."""

    @model_validator(mode="after")
    def _is_member(self) -> Self:
        if self.position >= len(self.request.clients):
            raise ValueError("the site is not in the cohort")
        return self

    def common_part(self) -> bytes:
        """All that the members of a cohort must have been told alike. Their masks depend on it."""
        own = {"nonce", "site", "next_update", "evaluation", "position"}
        return self.model_dump_json(exclude=own).encode()


class Results(_ToSite):
    """Brings the bytes of each of `RESULT_FILES` as an array, and asks for a signature."""

    kind: Literal["results"] = "results"


Message = Invitation | ReleaseRequest | Results
MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


class ReplyHeader(_Header):
    """The header of a site's reply. It depends on the messages so far, and on no record."""

    refused: Annotated[str, Field(pattern=f"^({'|'.join(REFUSALS)})$")] | None = None
    column: Annotated[int, Field(ge=0)] | None = None
    """With the code `encoding`, which of the server's columns the site encodes differently."""
    can_pay: bool = False
    """Whether the site's own budget affords the message's `next_update` and `evaluation`."""
    can_evaluate: bool = False
    """Whether the message has an `evaluation`, and that budget affords it."""
    session: Token = "0" * 32
    """Drawn anew at each start of the site."""
    min_cohort: Count = 1
    added_rules: Annotated[tuple[RuleName, ...], Field(max_length=len(RULES))] = ()
    """The names of the `RowRules` that the site sets and the run does not."""

    @classmethod
    def read(cls, packet: Packet) -> Self | None:
        """The header of a reply, or None if it is malformed."""
        try:
            return cls.model_validate_json(packet.header)
        except ValidationError as error:
            return cls(refused="version") if is_other_version(error) else None


def input_map_digest(input_map: InputMap) -> str:
    arrays = input_map.arrays().values()
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def check_unit(config: Config) -> None:
    """Refuse the settings of a server or a site that leave out what a person's guarantee needs."""
    if config.unit == "person" and config.sites_per_person is None:
        raise ConfigError(
            "sites_per_person: state the most sites that can hold rows of one person. Sites "
            "cannot see whom they share, so a federation has no default"
        )
    if config.unit == "person" and not config.data.person_column:
        raise ConfigError(
            "data.person_column: name the column that says who a row is about. The server and "
            "every site must name the same one"
        )


def is_other_version(error: ValidationError) -> bool:
    return any(each["loc"][-1:] == ("version",) for each in error.errors())


class Transport(Protocol):
    """Delivery to sites, which are positions in the client list."""

    @property
    def keys(self) -> Sequence[EllipticCurvePublicKey]:
        """The key by which each site is known."""
        ...

    def online(self) -> Mapping[int, str]:
        """The connected sites, each with a label that changes when it connects anew."""
        ...

    def send(self, packets: Mapping[int, Packet], seconds: float) -> Mapping[int, str]:
        """Queue packets that live at least `seconds`, and return a ticket for each one queued."""
        ...

    def receive(self, tickets: Collection[str]) -> Mapping[str, Packet | None]:
        """The replies that have come since the last call. None stands for one that never will."""
        ...
