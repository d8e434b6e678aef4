"""Products within each client match float64, by either route and on any number of threads."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedstas_dp.backends.fast.chunks import Chunk, stacked_products
from fedstas_dp.backends.fast.layers import Product

COUNTS = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any)
SIDES = st.sampled_from([0, 1, 2, 3, 4, 5, 17, 33, 50, 64, 144, 1031])


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "torch"], autouse=True)
def _route(request, threads):
    with (
        mock.patch("fedstas_dp.backends.fast.chunks.suits_kernels", lambda *_: request.param),
        mock.patch("fedstas_dp.backends.threads._LEAST_WORK", 1e-9),
    ):
        yield


def chunk_of(counts):
    return Chunk(0, np.arange(sum(counts)), counts, torch.device("cpu"))


def inside_rows(clients, *shape):
    """Flat weights, and one parameter's view of them, with other values on both sides."""
    flat = torch.randn(clients, 3 + np.prod(shape) + 2)
    return flat, flat[:, 3:-2].view(clients, *shape)


def close(value, expected):
    torch.testing.assert_close(value.double(), expected, rtol=1e-4, atol=2e-4)


@settings(max_examples=40)
@given(
    counts=COUNTS,
    each=st.sampled_from([1, 3]),
    inputs=SIDES,
    outputs=SIDES,
    transposed=st.booleans(),
    shared=st.booleans(),
    bias=st.sampled_from(["none", "own", "shared"]),
)
def test_multiply(counts, each, inputs, outputs, transposed, shared, bias):
    chunk, clients = chunk_of(counts), 1 if shared else len(counts)
    values = torch.randn(sum(counts), each, inputs)
    matrices = inside_rows(clients, *((outputs, inputs) if transposed else (inputs, outputs)))[1]
    matrices = matrices.mT if transposed else matrices
    biases = None if bias == "none" else inside_rows(clients if bias == "own" else 1, outputs)[1]
    expected = torch.cat(
        [
            part.double() @ matrices[k % clients].double()
            + (0 if biases is None else biases[k % len(biases)])
            for k, part in enumerate(values.split(counts))
        ]
    )
    close(chunk.multiply(values, matrices, biases), expected)


@settings(max_examples=40)
@given(counts=COUNTS, each=st.sampled_from([1, 3]), height=SIDES, width=SIDES, turned=st.booleans())
def test_outer_sums_fill_their_place_and_nothing_else(counts, each, height, width, turned):
    chunk, rows = chunk_of(counts), sum(counts) * each
    left, right = torch.randn(rows, height), torch.randn(rows, width)
    flat, out = inside_rows(len(counts), *((width, height) if turned else (height, width)))
    before, out = flat.clone(), out.mT if turned else out
    chunk.outer_sums(left, right, out.fill_(torch.nan))
    pairs = zip(chunk.split(left.double()), chunk.split(right.double()), strict=True)
    close(out, torch.stack([one.T @ other for one, other in pairs]))
    assert flat[:, :3].equal(before[:, :3]) and flat[:, -2:].equal(before[:, -2:])


@settings(max_examples=20)
@given(rows=st.integers(0, 70), height=st.integers(1, 11), width=SIDES)
def test_outer_sums_in_float64(rows, height, width):
    left, right = torch.randn(rows + 1, height), torch.randn(rows + 1, width)
    out = torch.full((2, height, width), torch.nan, dtype=torch.float64)
    chunk_of([rows, 1]).outer_sums(left, right, out)
    close(out[0], left[:-1].double().T @ right[:-1].double())


LAYOUTS = st.permutations(range(4))


def laid_out(order, *shape):
    """Random values whose axes lie in memory in this order."""
    return torch.randn([shape[axis] for axis in order]).permute(*np.argsort(order))


@settings(max_examples=40)
@given(sides=st.tuples(*[SIDES.filter(lambda side: side < 99)] * 3), one=LAYOUTS, other=LAYOUTS)
def test_stacked_products_and_their_gradients_in_any_layout(sides, one, other):
    height, length, width = sides
    factors = laid_out(one, 3, 2, height, length), laid_out(other, 3, 2, length, width)
    backprops = laid_out(one, 3, 2, height, width)
    results = []
    for multiply, kind in ((Product.apply, torch.float32), (torch.matmul, torch.float64)):
        given = [factor.detach().to(kind).requires_grad_() for factor in factors]
        product = multiply(*given)
        results.append([product, *torch.autograd.grad(product, given, backprops.to(kind))])
    for value, expected in zip(*results, strict=True):
        close(value, expected)


@pytest.mark.parametrize("row", range(9))
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_row_reaches_only_its_own_results(row, value):
    chunk, values, matrices = chunk_of([3, 1, 0, 5]), torch.randn(9, 6), torch.randn(4, 6, 6)
    values[row, 5] = value
    for stack in (matrices, matrices.mT):
        broken = ~chunk.multiply(values, stack).isfinite()
        assert broken.all(1).equal(broken.any(1)) and broken.any(1).nonzero().item() == row
    for sides in ((values, torch.randn(9, 6)), (torch.randn(9, 6), values)):
        chunk.outer_sums(*sides, matrices)
        assert (~matrices.isfinite()).flatten(1).any(1).nonzero().item() == chunk.owners[row]


def test_shapes_that_do_not_fit_are_refused():
    chunk, ones = chunk_of([1, 2]), torch.ones
    for values, matrices in (((3, 4), (2, 5, 6)), ((3, 4), (3, 4, 6)), ((4, 4), (2, 4, 6))):
        with pytest.raises(ValueError, match="cannot"):
            chunk.multiply(ones(values), ones(matrices))
    with pytest.raises(ValueError, match="cannot"):
        chunk.outer_sums(ones(3, 4), ones(6, 5), ones(2, 4, 5))
    for left, right in (((2, 3, 4), (2, 5, 6)), ((2, 3, 4), (1, 4, 6))):
        with pytest.raises(ValueError, match="cannot"):
            stacked_products(ones(left), ones(right))
    with pytest.raises(RuntimeError):
        chunk.outer_sums(ones(3, 4), ones(3, 5), ones(2, 4, 4))
