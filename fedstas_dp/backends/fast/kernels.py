"""Small float32 matrix products for many clients in one call, on the CPU.

BLAS repacks both matrices for each product, which a client's few rows do not repay, and its
batched form needs clients of one size. These loops read the matrices where they lie. Nothing here
checks a shape, and the rows of each `out` must be contiguous.

`edges` holds each client's first row, and then the number of rows.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fedstas_dp.backends.base import Indices
from fedstas_dp.backends.fast.tiles import LANES, MOST_VECTORS, tile
from privacy.core.compiling import compiled

Values = NDArray[np.float32]
Four = tuple[Any, Any, Any, Any]

_LONG = 128  # a matrix with contiguous columns this long is not worth transposing
_RUN = 32  # terms that are added in float32 before they join a float64 sum
_ZERO = np.float32(0)
# Sums may be reordered, but NaN and infinity must spread as usual.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc"}}
_WHOLE = tile(4, MOST_VECTORS, whole=True)
_ONE, _TWO, _THREE, _FOUR = tile(8, 1), tile(4, 2), tile(4, 3), tile(4, 4)


@njit(inline="always")
def _rows(matrix: Values, first: int, left: int, right: int) -> Four:
    """Columns `left:right` of four rows. Past the matrix's end, its last row stands in."""
    last = len(matrix) - 1
    return (
        matrix[first, left:right],
        matrix[min(first + 1, last), left:right],
        matrix[min(first + 2, last), left:right],
        matrix[min(first + 3, last), left:right],
    )


@njit(inline="always")
def _aligned(height: int, width: int) -> Values:
    """An empty matrix that starts on a cache line."""
    room = np.empty(height * width + 16, np.float32)
    return room[-np.int64(room.ctypes.data) % 64 // 4 :][: height * width].reshape(height, width)


@njit(inline="always")
def _column(rows: Four, at: int) -> Four:
    return rows[0][at], rows[1][at], rows[2][at], rows[3][at]


@njit(inline="always")
def _add_scaled(sums: Four, a: Any, b: Four) -> Four:
    return sums[0] + a * b[0], sums[1] + a * b[1], sums[2] + a * b[2], sums[3] + a * b[3]


@compiled("(f4[:, ::1], f4[:, ::1], f4[:, ::1])", **_OPTIONS)
def _times_transpose(left: Values, right: Values, out: Values) -> None:
    """`out = left @ right.T`."""
    length = left.shape[1]
    for i in range(0, len(left), 4):
        ours = _rows(left, i, 0, length)
        for j in range(0, len(right), 4):
            theirs = _rows(right, j, 0, length)
            a = b = c = d = (_ZERO, _ZERO, _ZERO, _ZERO)
            for k in range(length):
                p, q = _column(ours, k), _column(theirs, k)
                a, b = _add_scaled(a, p[0], q), _add_scaled(b, p[1], q)
                c, d = _add_scaled(c, p[2], q), _add_scaled(d, p[3], q)
            for row in range(min(4, len(left) - i)):
                for column in range(min(4, len(right) - j)):
                    out[i + row, j + column] = (a, b, c, d)[row][column]


@compiled([f"(f4[:, :], f4[:, :], f4[:], {out}[:, :])" for out in ("f4", "f8")])
def _times(left: Values, right: Values, bias: Values, out: Values) -> None:
    """`out = left @ right + bias`. The rows of `right` are contiguous, and `bias` may be empty."""
    (height, width), length = out.shape, len(right)
    run = max(1, length)
    if out.itemsize == 8:
        out[:], run = 0, _RUN
    for first in range(0, max(1, length), run):
        stop, j = min(first + run, length), 0
        while j < width:
            vectors = -((j - width) // LANES)
            passes = -(-vectors // MOST_VECTORS)
            vectors = -(-vectors // passes)  # Narrow tiles are slow, so the passes share evenly.
            for i in range(0, height, 8 if vectors == 1 else 4):
                if vectors == 1:
                    _ONE(left, right, bias, out, i, j, first, stop)
                elif vectors == 2:
                    _TWO(left, right, bias, out, i, j, first, stop)
                elif vectors == MOST_VECTORS and j + vectors * LANES <= width:
                    _WHOLE(left, right, bias, out, i, j, first, stop)
                elif vectors == 3:
                    _THREE(left, right, bias, out, i, j, first, stop)
                else:
                    _FOUR(left, right, bias, out, i, j, first, stop)
            j += vectors * LANES


@compiled("f4[:, :](f4[:, :], f4[:, ::1])")
def _by_rows(matrix: Values, room: Values) -> Values:
    """The matrix if its rows are contiguous, and otherwise a copy in `room`."""
    if matrix.strides[1] == 4:
        return matrix
    for i in range(len(matrix)):
        for j in range(matrix.shape[1]):
            room[i, j] = matrix[i, j]
    return room


@compiled("(f4[:, :, :, :], f4[:, :, :, :], f4[:, :, :, :], i8, i8)")
def stacks(left: Values, right: Values, out: Values, begin: int, end: int) -> None:
    """`out = left @ right` over two leading axes, for `begin:end` of the first."""
    room, no_bias = _aligned(right.shape[2], right.shape[3]), np.empty(0, np.float32)
    for n in range(begin, end):
        for m in range(out.shape[1]):
            _times(left[n, m], _by_rows(right[n, m], room), no_bias, out[n, m])


@compiled("(f4[:, ::1], f4[:, :, :], f4[:, :], i8[::1], f4[:, ::1], i8, i8)", **_OPTIONS)
def multiply(
    values: Values,
    matrices: Values,
    biases: Values,
    edges: Indices,
    out: Values,
    begin: int,
    end: int,
) -> None:
    """Rows `begin:end` of `values`, each times its owner's matrix, plus its bias unless empty."""
    room = _aligned(matrices.shape[1], matrices.shape[2])
    for client, matrix in enumerate(matrices):
        first, stop = max(edges[client], begin), min(edges[client + 1], end)
        if first >= stop:
            continue
        bias = np.ascontiguousarray(biases[client % len(biases)])
        if matrix.strides[0] < matrix.strides[1] and len(matrix) >= _LONG:
            _times_transpose(values[first:stop], np.ascontiguousarray(matrix.T), out[first:stop])
            for row in out[first:stop]:
                for j in range(len(bias)):
                    row[j] += bias[j]
        else:
            _times(values[first:stop], _by_rows(matrix, room), bias, out[first:stop])


@compiled(
    [f"(f4[:, :], f4[:, ::1], i8[::1], {out}[:, :, :], i8, i8)" for out in ("f4", "f8")], **_OPTIONS
)
def outer_sums(
    left: Values, right: Values, edges: Indices, out: Values, begin: int, end: int
) -> None:
    """Each client's rows of `left`, transposed, times its rows of `right`.

    `begin:end` is a share of the work, in which a client counts for its rows and one more.
    """
    height, no_bias = left.shape[1], np.empty(0, np.float32)
    for client in range(len(out)):
        first, stop = edges[client], edges[client + 1]
        start, work = first + client, stop - first + 1
        top = height * max(begin - start, 0) // work
        bottom = height * min(end - start, work) // work
        if top < bottom:
            part = out[client, top:bottom]
            _times(left[first:stop, top:bottom].T, right[first:stop], no_bias, part)


@compiled("(f4[:, :, :], f4[:, :, ::1], i8[:, ::1], f4[:, :, ::1], i8, i8)", **_OPTIONS)
def patch_products(
    left: Values, images: Values, pixels: Indices, out: Values, begin: int, end: int
) -> None:
    """For records `begin:end`, `left[n, T, o]` transposed times the patches of `images[n, p, c]`.

    Patch t is the pixels `pixels[t]` end to end, with zeros for -1. One record's patches are made
    at a time, so they never leave the cache.
    """
    (terms, places), channels = pixels.shape, images.shape[2]
    patches, no_bias = _aligned(terms, places * channels), np.empty(0, np.float32)
    patches[:] = 0
    runs, sources = patches.reshape(-1, channels), pixels.ravel()
    for n in range(begin, end):
        image = images[n]
        for run, pixel in enumerate(sources):
            if pixel >= 0:
                for c in range(channels):
                    runs[run, c] = image[pixel, c]
        _times(left[n].T, patches, no_bias, out[n])
