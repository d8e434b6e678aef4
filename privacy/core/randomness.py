"""Secret randomness: AES in counter mode, with one key a stream from the operating system."""

import hashlib
import os
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any, Self
from weakref import WeakSet

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from privacy.core.schema import Floats, Ints

_KEY_BYTES = 16
# GCM's keystream is counter mode, and OpenSSL makes it twice as fast as it makes plain CTR. A key
# is used for one stream only, so the nonce may be fixed.
_COUNTER = modes.GCM(bytes(12))
_REKEY_AFTER = 1 << 30  # normals from one key; GCM ends a stream at eight times as many
_BLOCK = 1 << 17  # Normals made at a time: the working arrays stay in the processor's cache.
_ZEROS = memoryview(bytes(8 * _BLOCK))

Spread = Callable[[Callable[[int, int], None], int, float], object]


def _keystream(key: bytes) -> CipherContext:
    return Cipher(algorithms.AES(key), _COUNTER).encryptor()


class Streams:
    """Independent random streams, one for each client in a release.

    The keys live inside the cipher objects only, which cannot be pickled or copied. A forked
    process takes new keys, or it would repeat its parent's noise.
    """

    def __init__(self, count: int = 1) -> None:
        keys = os.urandom(count * _KEY_BYTES)
        starts = range(0, len(keys), _KEY_BYTES)
        self._streams = [_keystream(keys[start : start + _KEY_BYTES]) for start in starts]
        self._normals = 0
        self.spread: Spread = lambda work, count, values: work(0, count)
        """`spread(work, count, values)` calls `work(begin, end)` on ranges that cover the streams,
        on several threads if it likes. The whole takes about as long as moving `values` numbers.
        """
        _SECRET.add(self)

    @classmethod
    def repeatable(cls, labels: Iterable[str]) -> Self:
        """Streams that anyone who knows `labels` can reproduce. They give no privacy."""
        streams = cls(0)
        _SECRET.discard(streams)
        streams._streams = [
            _keystream(hashlib.sha256(label.encode()).digest()[:_KEY_BYTES]) for label in labels
        ]
        return streams

    def __len__(self) -> int:
        return len(self._streams)

    def bernoulli(self, rate: float | Floats, counts: Ints) -> NDArray[np.bool_]:
        """`counts[i]` coins from stream i, end to end. Heads have chance `rate`, rounded down."""
        raw = b"".join(
            stream.update(bytes(4 * count))
            for stream, count in zip(self._streams, counts.tolist(), strict=True)
        )
        return np.frombuffer(raw, "<u4") < np.floor(np.multiply(rate, 2.0**32))

    def below(self, stream: int, bound: int) -> int:
        """An exactly uniform integer in `range(bound)`, by rejection."""
        bits = (bound - 1).bit_length()
        zeros, mask, update = (
            _ZEROS[: (bits + 7) // 8],
            (1 << bits) - 1,
            self._streams[stream].update,
        )
        while (value := int.from_bytes(update(zeros)) & mask) >= bound:
            pass
        return value

    def two_sided_geometric(self, stream: int, epsilon: Fraction) -> int:
        """An integer z with chance exactly proportional to exp(-epsilon * |z|).

        With epsilon = s/t, `x = fine + t * coarse` has chance proportional to exp(-x/t), so
        `x // s` is geometric with ratio exp(-epsilon). Turning down a negative zero makes the
        signed value symmetric (the method of Canonne, Kamath and Steinke).
        """
        s, t = epsilon.numerator, epsilon.denominator
        while True:
            fine = self.below(stream, t)
            if not self._exponential_coin(stream, fine, t):
                continue
            coarse = 0
            while self._exponential_coin(stream, 1, 1):
                coarse += 1
            size, negative = (fine + t * coarse) // s, self.below(stream, 2)
            if size or not negative:
                return -size if negative else size

    def _exponential_coin(self, stream: int, top: int, bottom: int) -> bool:
        """True with chance exp(-g) for g = top/bottom <= 1: a run of k heads has chance g^k/k!."""
        flips = 1
        while self.below(stream, bottom * flips) < top:
            flips += 1
        return flips % 2 == 1

    def add_normal(self, values: NDArray[np.floating[Any]], scale: float | Floats) -> None:
        """Add N(0, scale^2) to row i of `values` from stream i, in float64, then cast in place.

        `scale` is one number, or one for each row.
        """
        rows, width = values.shape
        if rows != len(self):
            raise ValueError(f"{rows} rows need as many streams, not {len(self)}")
        if values.dtype.kind == "c":
            raise ValueError("noise is real, so give complex values as their two real parts")
        if self._normals > _REKEY_AFTER:
            self._streams = [_keystream(s.update(bytes(_KEY_BYTES))) for s in self._streams]
            self._normals = 0
        self._normals += width
        noised, scales = np.zeros(rows, dtype=bool), np.full(rows, scale, np.float64)

        def add(begin: int, end: int) -> None:
            _add_normal(values[begin:end], self._streams[begin:end], scales[begin:end])
            noised[begin:end] = True

        self.spread(add, rows, 4 * values.size)
        if not noised.all():
            raise RuntimeError("some rows were left without noise")


def _add_normal(
    values: NDArray[np.floating[Any]], streams: list[CipherContext], scales: Floats
) -> None:
    from privacy.core.box_muller import add_normals  # Numba is slow to load, and audits need none.

    rows, width = values.shape
    columns = min(max(width + width % 2, 2), _BLOCK)
    height = max(1, min(rows, _BLOCK // columns))
    buffer = np.empty(height * columns, "<i8")
    for top in range(0, rows, height):
        for left in range(0, width, columns):
            block = values[top : top + height, left : left + columns]
            even = block.shape[1] + block.shape[1] % 2
            words, zeros = buffer[: len(block) * even].reshape(-1, even), _ZEROS[: 8 * even]
            for stream, row in zip(streams[top : top + height], words.view(np.uint8), strict=True):
                stream.update_into(zeros, row.data)
            add_normals(block, words, scales[top : top + height])


_SECRET: WeakSet[Streams] = WeakSet()


def _take_new_keys() -> None:
    for streams in list(_SECRET):
        streams._streams = Streams(len(streams))._streams


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_take_new_keys)
