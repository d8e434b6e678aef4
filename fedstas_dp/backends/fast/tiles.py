"""The innermost loop of a matrix product, on explicit vectors.

Numba's own vectoriser keeps a tile's sums in memory. Here they stay in registers. Each entry adds
its terms in order, so a row is rounded alike wherever it lies.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
_AVX512 = "+avx512f" in (
    binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES
)
LANES, MOST_VECTORS = (16, 4) if _AVX512 else (8, 3)
"""The floats in a vector, and the widest tile of four rows that leaves registers for its terms."""

_INDEX, _SMALL = ir.IntType(64), ir.IntType(32)
_FLOATS, _MASK = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(1), LANES)


class _Code:
    """Writes the instructions of one call."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, arguments)

    def repeated(self, value: Any) -> Any:
        blank = ir.VectorType(value.type, LANES)(ir.Undefined)
        first = self.builder.insert_element(blank, value, _SMALL(0))
        return self.builder.shuffle_vector(first, blank, ir.VectorType(_SMALL, LANES)(None))

    def below(self, start: Any, stop: Any) -> Any:
        """A mask of the lanes whose column, counted from `start`, is before `stop`."""
        # LLVM would repeat a comparison of vectors in each turn of the loop.
        builder, count = self.builder, self.builder.sub(stop, start)
        count = self.call("smax.i64", _INDEX, count, _INDEX(0))
        count = self.call("smin.i64", _INDEX, count, _INDEX(LANES))
        bits = builder.sub(builder.shl(_INDEX(1), count), _INDEX(1))
        return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), _MASK)

    def entry(self, array: Any, *indices: Any) -> Any:
        pointer = array.data
        strides = cgutils.unpack_tuple(self.builder, array.strides)
        for index, stride in zip(indices, strides, strict=False):
            pointer = cgutils.pointer_add(self.builder, pointer, self.builder.mul(index, stride))
        return pointer

    def _vector(self, array: Any, row: list[Any], column: Any) -> tuple[Any, Any, str]:
        """A pointer to a vector in a row of adjacent values, its type, and that type's name."""
        item = array.data.type.pointee
        kind = ir.VectorType(item, LANES)
        pointer = self.builder.gep(self.entry(array, *row), [column])
        pointer = self.builder.bitcast(pointer, kind.as_pointer())
        return pointer, kind, f"v{LANES}{item.intrinsic_name}.p0"

    def load(self, array: Any, row: list[Any], column: Any, mask: Any) -> Any:
        pointer, kind, name = self._vector(array, row, column)
        return self.call(f"masked.load.{name}", kind, pointer, _SMALL(4), mask, kind(None))

    def store(self, values: Any, array: Any, row: list[Any], column: Any, mask: Any) -> None:
        pointer, _, name = self._vector(array, row, column)
        self.call(f"masked.store.{name}", ir.VoidType(), values, pointer, _SMALL(4), mask)


def tile(height: int, vectors: int, whole: bool = False) -> Any:
    """A Numba function of `(left, right, bias, out, i, j, first, stop)`.

    It takes the tile of `left[:, first:stop] @ right[first:stop] + bias` that starts at row i and
    column j, and writes it to a float32 `out` or adds it to a float64 one. The rows of `right`,
    `bias` and `out` must be contiguous, and `bias` may be empty. The tile may reach past the last
    row, and unless it is `whole` its last vector may reach past the last column.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        code, (i, j, first, stop) = _Code(builder), arguments[4:]
        left, right, bias, out = (
            context.make_array(kind)(context, builder, array)
            for kind, array in zip(signature.args[:4], arguments, strict=False)
        )
        length, width = cgutils.unpack_tuple(builder, out.shape)
        rows = [i]
        for _ in range(height - 1):  # Past the end, the last row stands in.
            after = builder.add(rows[-1], _INDEX(1))
            rows.append(builder.select(builder.icmp_signed("<", after, length), after, rows[-1]))
        columns = [builder.add(j, _INDEX(LANES * place)) for place in range(vectors)]
        masks = [_MASK([1] * LANES)] * vectors
        if not whole:
            masks[-1] = code.below(columns[-1], width)
        parts = list(zip(columns, masks, strict=True))

        starts = [code.load(bias, [], at, code.below(at, bias.nitems)) for at in columns]
        sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in rows]
        with cgutils.for_range(builder, stop, start=first) as loop:
            terms = [code.load(right, [loop.index], *part) for part in parts]
            for row, totals in zip(rows, sums, strict=True):
                factor = code.repeated(builder.load(code.entry(left, row, loop.index)))
                for term, total in zip(terms, totals, strict=True):
                    added = factor, term, builder.load(total)
                    builder.store(code.call(f"fmuladd.v{LANES}f32", _FLOATS, *added), total)

        results = []  # All loads come before the stores, since a row can stand here twice.
        for row, totals in zip(rows, sums, strict=True):
            for part, total in zip(parts, totals, strict=True):
                value = builder.load(total)
                if signature.args[3].dtype == types.float64:
                    before = code.load(out, [row], *part)
                    value = builder.fadd(before, builder.fpext(value, before.type))
                results.append((value, out, [row], *part))
        for result in results:
            code.store(*result)

    def typed(_: Any, a: Any, b: Any, c: Any, d: Any, i: Any, j: Any, k: Any, n: Any) -> Any:
        return types.void(a, b, c, d, *[types.int64] * 4), generate

    return intrinsic(typed)
