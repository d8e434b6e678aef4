"""Mechanisms: frozen objects that make a release and state its cost from the same fields.

Neighbouring data sets differ by adding or removing one unit, which is a record unless a ledger's
scope names another. Making a release charges nothing: charge the same object to a `Ledger` first.
"""

import math
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, BeforeValidator, Field

from privacy.core.costs import GaussianCost, PureCost
from privacy.core.errors import LedgerError
from privacy.core.randomness import Streams
from privacy.core.schema import Checked, Count, Floats, Ints, Multiple, Rate

NoiseMultiplier = Annotated[float, Field(ge=1e-6, le=1e12, strict=True)]
Draw = Literal["fresh", "shared"]
PureEpsilon = Annotated[float, Field(ge=1e-9, le=1e6, strict=True)]
_DRAWN = Counter[float]()  # For each rate, the draws that have not had their noise.


def _is_tensor(values: object) -> bool:
    return hasattr(values, "new_tensor")  # This package does not import torch.


def _numpy(values: Any) -> Any:
    """A torch tensor as an array, with its floats as doubles. Anything else is left as it is."""
    if not _is_tensor(values):
        return values
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


class _Sampled:
    """`steps` sums over Poisson draws at `rate`: a fresh draw for each, or one that they share."""

    def draws(
        self: Any, sizes: ArrayLike, streams: Streams | None = None
    ) -> Iterator[NDArray[np.bool_]]:
        """For each step, a secret mask over the records of clients of these sizes, end to end."""
        for mask in self.masks(sizes, streams):
            _DRAWN[self.rate] += np.size(_numpy(sizes))
            yield mask

    def masks(self: Any, sizes: ArrayLike, streams: Streams | None) -> Iterator[NDArray[np.bool_]]:
        """The same as `draws`, for sums that get their noise from a permit."""
        counts = np.atleast_1d(np.asarray(_numpy(sizes), dtype=np.int64))
        streams = Streams(len(counts)) if streams is None else streams
        for step in range(self.steps):
            if self.rate == 1:
                mask = np.ones(counts.sum(), dtype=bool)
            elif step == 0 or self.draw == "fresh":
                mask = streams.bernoulli(self.rate, counts)
            yield mask


class _Priced(Checked):
    """A mechanism with a finite cost.

    If one unit can be at `copies` clients, each of them is charged for that many releases. Any
    `copies` clients together then stay within one budget.
    """

    copies: Multiple = 1


class _GaussianSum(_Priced, _Sampled):
    """A sum of per-unit vectors of length at most `clip`, plus Gaussian noise.

    In a joint sum over clients, the noise is made of `shares` equal parts. See `Permit`.
    """

    noise_multiplier: NoiseMultiplier
    clip: Annotated[float, Field(ge=1e-12, le=1e12, strict=True)] = 1.0
    shares: Multiple = 1

    @property
    def cost(self: Any) -> GaussianCost:
        noise, count = self.noise_multiplier, self.steps
        if self.draw == "shared":
            noise, count = math.nextafter(noise / math.sqrt(count), 0), 1
        return GaussianCost(
            rate=self.rate, noise_multiplier=noise, count=count * self.copies, shares=self.shares
        )

    @property
    def std(self) -> float:
        """The standard deviation of the noise on each coordinate of the sum."""
        return self.noise_multiplier * self.clip

    def with_noise(self, noise_multiplier: float) -> Self:
        """The same mechanism at another noise multiplier."""
        return self.model_copy(update={"noise_multiplier": noise_multiplier})

    def clipped(self, records: ArrayLike) -> Floats:
        """Each row scaled to length at most `clip`. A row that is not finite becomes zero."""
        rows = np.asarray(_numpy(records), dtype=np.float64)
        if rows.shape == (0,):
            raise ValueError(
                "an empty draw needs noise too, but an empty list does not say how long the sum "
                "is. Give every draw a shape, as by np.reshape(rows, (-1, length))"
            )
        if rows.ndim != 2:
            raise ValueError(f"records must have one row a record, not the shape {rows.shape}")
        with np.errstate(over="ignore", invalid="ignore"):
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            return np.where(
                np.isfinite(norms), rows * (self.clip / np.maximum(norms, self.clip)), 0
            )

    def add_noise(self: Any, sums: Any, streams: Streams | None = None) -> None:
        """Noise, in place, sums that the caller has clipped.

        They may have any shape, so do not reshape them: that can make a copy. With `streams`, the
        first axis has an entry for each client.
        """
        values = _numpy(sums)
        rows = values.reshape(1 if streams is None else len(values), -1)
        _DRAWN[self.rate] = max(_DRAWN[self.rate] - len(rows), 0)
        (Streams() if streams is None else streams).add_normal(rows, self.std)
        if not np.may_share_memory(rows, values):
            values[...] = rows.reshape(values.shape)
        if _is_tensor(sums):
            sums.detach().copy_(sums.new_tensor(values))

    def release(self: Any, records: Any, streams: Streams | None = None) -> Any:
        """The noisy sum of one client's clipped rows. With no rows it is noise alone.

        A torch tensor gives a tensor on the same device, and anything else an array of doubles.
        """
        total = self.clipped(records).sum(axis=0, keepdims=True)
        if self.rate < 1 and not _DRAWN[self.rate]:
            raise ValueError(
                "release sums all the rows that it is given, and its cost assumes a secret "
                "sample. Write `for mask in m.draws(len(rows)): m.release(rows[mask])`"
            )
        self.add_noise(total, streams)
        # The product has the records' float type, or torch's default one if they are integers.
        return (records[:0] * 1.0).new_tensor(total[0]) if _is_tensor(records) else total[0]


class Gaussian(_GaussianSum):
    """One noisy sum over all of a client's records.

    Proof. One record moves the clipped sum by at most `clip`. Along that direction, and in units
    of `clip`, the two outputs are at worst N(0, s^2) and N(1, s^2), for noise multiplier s; the
    other directions are the same under both. The cost is that pair's.
    """

    kind: Literal["gaussian"] = "gaussian"
    rate: ClassVar[float] = 1.0
    steps: ClassVar[int] = 1
    draw: ClassVar[Draw] = "fresh"


class SubsampledGaussian(_GaussianSum):
    """`steps` noisy sums over Poisson draws of the records: one round of DP-SGD.

    Call `release` (or `add_noise`) once for each draw that `draws` yields, empty ones too.

    Proof, fresh draws. The extra record is in a step's draw with chance q, so that step's outputs
    are at worst N(0, s^2) and (1 - q) N(0, s^2) + q N(1, s^2). Draws and noise are secret and
    independent, so the steps compose, even though each depends on those before.

    Proof, shared draw. With chance 1 - q the record is in no step. Otherwise it may be in all K,
    and K adaptive Gaussian releases at noise s are together no worse than one at s / sqrt(K).
    That is the pair above, once, at noise s / sqrt(K). Thinning the shared draw further at each
    step only lowers the loss, and gets no credit.
    """

    kind: Literal["subsampled_gaussian"] = "subsampled_gaussian"
    rate: Rate
    steps: Count = 1
    draw: Draw = "fresh"


class Unprotected(Checked, _Sampled):
    """Sums that are sent with no clipping or noise. No budget can pay for this."""

    kind: Literal["unprotected"] = "unprotected"
    rate: Rate = 1.0
    steps: Count = 1
    draw: Draw = "fresh"
    clip: ClassVar[None] = None


class _Pure(_Priced):
    """An epsilon-DP release."""

    epsilon: PureEpsilon

    @property
    def cost(self) -> PureCost:
        # Exact in decimal, as a ledger counts, where a float product could overshoot a share.
        return PureCost(epsilon=float(Fraction(repr(self.epsilon)) * self.copies))


class Declared(_Pure):
    """An epsilon-DP mechanism that the caller runs. Its cost is the caller's word."""

    kind: Literal["declared"] = "declared"


class _CountReport(_Pure):
    """An epsilon-DP report of how many records a client holds."""

    def release(self, counts: ArrayLike, streams: Streams | None = None) -> Ints:
        """One report for each client's count, in the shape of `counts`."""
        true = np.asarray(_numpy(counts))
        if true.dtype.kind not in "iu":
            raise ValueError(f"counts must be integers, not {true.dtype}")
        streams = Streams(true.size) if streams is None else streams
        reports = [self._report(count, streams, i) for i, count in enumerate(true.ravel().tolist())]
        return np.array(reports, dtype=np.int64).reshape(true.shape)

    def _report(self, count: int, streams: Streams, stream: int) -> int:
        raise NotImplementedError


class Geometric(_CountReport):
    """A count plus two-sided geometric noise. It hides one record, not the whole count.

    Proof. The noise z has chance proportional to exp(-epsilon * |z|). One record moves the count
    by 1, which moves |z| for any given report by 1, and so its chance by a factor exp(epsilon).
    The sampler works in integers on the decimal value of `epsilon`, which is what a ledger counts.
    """

    kind: Literal["geometric"] = "geometric"

    @property
    def std(self) -> float:
        """The standard deviation of one report."""
        return math.sqrt(2 * math.exp(-self.epsilon)) / -math.expm1(-self.epsilon)

    def estimate(self, reports: ArrayLike) -> Floats:
        """An unbiased estimate of each count."""
        return np.asarray(reports, dtype=np.float64)

    def _report(self, count: int, streams: Streams, stream: int) -> int:
        return count + streams.two_sided_geometric(stream, Fraction(repr(self.epsilon)))


class RandomizedResponse(_CountReport):
    """The count clamped to 1..M-1 with chance a, else a uniform value in 1..M-1 (M = `max_size`).

    Proof. Any report has chance at least (1 - a) / (M - 1) and at most a more than that. With
    a = (e^epsilon - 1) / (e^epsilon + M - 2) their ratio is e^epsilon, for any two counts at all.
    """

    kind: Literal["randomized_response"] = "randomized_response"
    max_size: Annotated[int, Field(ge=3, le=10**9)]

    @property
    def truth_chance(self) -> float:
        """The chance a, rounded down."""
        kept = -math.expm1(-self.epsilon)
        return kept / (1 + (self.max_size - 2) * math.exp(-self.epsilon)) * (1 - 1e-14)

    @property
    def std(self) -> float:
        """The standard deviation of one client's estimate, for a count at either clamp."""
        a, top = self.truth_chance, self.max_size
        return math.sqrt((1 - a) * (top * (top - 2) / 12 + a * (top / 2 - 1) ** 2)) / a

    def estimate(self, reports: ArrayLike) -> Floats:
        """An unbiased estimate of each clamped count. Their sum is the published estimator."""
        a = self.truth_chance
        return (np.asarray(reports, dtype=np.float64) - (1 - a) * self.max_size / 2) / a

    def _report(self, count: int, streams: Streams, stream: int) -> int:
        if streams.below(stream, 2**128) < math.floor(self.truth_chance * 2.0**128):
            return min(max(count, 1), self.max_size - 1)
        return 1 + streams.below(stream, self.max_size - 1)


def priceable(value: object) -> object:
    """Refuse any object but this module's own. A subclass would be priced as its parent."""
    known = Gaussian, SubsampledGaussian, Geometric, RandomizedResponse, Declared
    if isinstance(value, BaseModel) and type(value) not in known:
        names = ", ".join(kind.__name__ for kind in known)
        raise LedgerError(f"{type(value).__name__} has no known cost. Use exactly one of {names}")
    return value


_BY_KIND, _EXACT = Field(discriminator="kind"), BeforeValidator(priceable)
GaussianMechanism = Annotated[Gaussian | SubsampledGaussian, _BY_KIND, _EXACT]
CountMechanism = Annotated[Geometric | RandomizedResponse, _BY_KIND, _EXACT]
Mechanism = Annotated[
    Gaussian | SubsampledGaussian | Geometric | RandomizedResponse | Declared, _BY_KIND, _EXACT
]
SumMechanism = Annotated[Gaussian | SubsampledGaussian | Unprotected, _BY_KIND]
