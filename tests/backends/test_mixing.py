"""Code that mixes the records of a batch is bounded by the back ends, with no trial of it."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from fedstas_dp.backends import FlatModel, by_record, make_backend
from fedstas_dp.backends.fast import FastBackend
from fedstas_dp.backends.opacus_path import OpacusBackend
from fedstas_dp.backends.reference import ReferenceBackend
from fedstas_dp.backends.separate import by_record_or_zero
from fedstas_dp.errors import ModelError

RECORDS, CLIP = 24, 0.1


def plain(out, y):
    return F.binary_cross_entropy_with_logits(out[:, 0], y[:, 0].float(), reduction="none")


def cox(out, y):
    later = y[None, :, 1] >= y[:, None, 1]
    return (y[:, 0] == 1) * ((out[:, 0].exp() * later).sum(1).log() - out[:, 0])


def cox_of_events(out, y):
    risks = out[y[:, 1].argsort(descending=True), 0]
    events = y[y[:, 1].argsort(descending=True), 0] == 1
    return (risks.logcumsumexp(0) - risks)[events].sum()


def batch_weighted(out, y):
    labels = y[:, 0].float()
    weight = (1 - labels).sum() / labels.sum().clamp(min=1)
    return F.binary_cross_entropy_with_logits(
        out[:, 0], labels, pos_weight=weight, reduction="none"
    )


class Mixes(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.calls = mix, 0
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, h):
        self.calls += 1
        return self.mix(self, h)


def remembers(layer, h):
    layer.seen = layer.seen + 30 * h.detach().relu().sum(0) * (h.abs().max() > 5)
    return h + layer.seen


def with_fallback(attempt):
    """Only the outlier makes the attempt fail."""

    def mix(_, h):
        try:
            return h + 0 * attempt(h)
        except (IndexError, RuntimeError, ValueError):
            return -h

    return lambda: Mixes(mix)


def look_up(h):
    return F.embedding((h.abs().amax(1) > 5).long(), torch.ones(1, 1))


def catching_loss(out, y):
    try:
        return plain(out, y) + 0 * F.embedding(y[:, 1] // RECORDS, torch.ones(1, 1))[:, 0]
    except IndexError:
        return -plain(out, y)


class Catches(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda h: with_fallback(look_up)()(h))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, slope: slope)


with warnings.catch_warnings(action="ignore"):
    scripted_look_up = torch.jit.script(look_up)


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, __, h: h - 0.9 * h.mean(0))
    return layer


LAYERS = {
    "mean": lambda: Mixes(lambda _, h: h - 0.9 * h.mean(0)),
    "half of its calls": lambda: Mixes(lambda m, h: h.flip(0) if m.calls % 2 else h),
    "branch": lambda: Mixes(lambda _, h: -h if h.abs().max() > 5 else h),
    "batch size": lambda: Mixes(lambda _, h: h * (-1) ** len(h)),
    "gradient only": lambda: Mixes(lambda _, h: h + 9 * (h.sum(0) - h.sum(0).detach())),
    "buffer": lambda: Mixes(remembers),
    "stock softmax": lambda: nn.Softmax(0),
    "hook": hooked,
}
FALLBACKS = {
    "caught error": with_fallback(look_up),
    "caught check": with_fallback(lambda h: torch.distributions.Normal(h, 5 - h.abs()).mean),
    "caught script": with_fallback(lambda h: scripted_look_up(h)),
    "caught in a function": lambda: Mixes(lambda _, h: Catches.apply(h)),
}
CASES = {name: (layer, plain) for name, layer in (LAYERS | FALLBACKS).items()} | {
    loss.__name__: (nn.Identity, loss)
    for loss in (cox, cox_of_events, batch_weighted, catching_loss)
}


def model_of(name):
    layer, loss = CASES[name]
    torch.manual_seed(0)
    return FlatModel(nn.Sequential(nn.Linear(3, 4), layer(), nn.Linear(4, 1)), loss)


def records(seed):
    """Row 0 is an outlier, with the latest time."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(RECORDS, 3, generator=generator)
    targets = torch.stack([torch.arange(RECORDS) % 2 == 0, torch.arange(RECORDS, 0, -1)], 1)
    inputs[0] *= 50
    return inputs, targets


def unchecked_backends(model):
    """Each back end that takes the model, built without the probe."""
    inputs, targets = (part[1:] for part in records(0))
    yield ReferenceBackend(model, inputs, 20)
    for build, rest in ((FastBackend, [targets]), (OpacusBackend, [])):
        try:
            backend = build(model, inputs, *rest, 20)
        except (ModelError, RuntimeError):
            continue
        yield backend


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=3)
@given(seed=st.integers(0, 999), persons=st.booleans())
def test_removing_a_row_moves_the_sum_by_at_most_the_clip_norm(name, seed, persons):
    model, (inputs, targets) = model_of(name), records(seed)
    weights, step = model.initial(), 2 if persons else 1
    for backend in unchecked_backends(model):
        sums = []
        for first in (0, step):
            rows = np.arange(first, RECORDS)
            lengths = np.full(len(rows) // 2, 2) if persons else None
            counts = np.array([len(rows)])
            sums.append(backend.clipped_sums(weights, inputs, targets, rows, counts, CLIP, lengths))
        assert (sums[0] - sums[1]).norm() <= CLIP
        assert "cox" in name or sums[1].any()
        whole = backend.output_gradients(weights, inputs, targets)
        torch.testing.assert_close(
            whole[1:], backend.output_gradients(weights, inputs[1:], targets[1:])
        )


@pytest.mark.parametrize("name", ["caught error", "caught check", "catching_loss"])
def test_a_fallback_serves_the_record_that_needs_it(name):
    model, rows = model_of(name), (np.arange(RECORDS), np.array([RECORDS]))
    reference, fast, *_ = (
        backend.clipped_sums(model.initial(), *records(0), *rows, CLIP)
        for backend in unchecked_backends(model)
    )
    torch.testing.assert_close(fast, reference)


class Masks(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, 1))

    def forward(self, x):
        with torch.no_grad():
            self.weight[0] = 0
        return x @ (self.weight * 1)


@pytest.mark.parametrize("count", [1, 2])
def test_a_write_to_a_parameter_does_not_reach_the_given_weights(count):
    model, rows = FlatModel(Masks(), plain), np.arange(count)
    names = []
    for backend in unchecked_backends(model):
        weights = torch.ones(3)
        backend.clipped_sums(weights, *records(0), rows, np.array([count]), CLIP)
        backend.output_gradients(weights, *(part[:count] for part in records(0)))
        assert weights.equal(torch.ones(3)), backend.name
        names.append(backend.name)
    assert "fast" in names


@pytest.mark.parametrize("name", ["mean", "branch", "batch size", "hook", "cox"])
def test_the_same_code_on_a_whole_batch_passes_the_bound(name):
    model = model_of(name)
    module = model.training_copy()

    def batched(first, inputs, targets):
        total = 0
        for loss in model.loss(module(inputs[first:]), targets[first:]):
            parts = torch.autograd.grad(loss, model.parameters(module), retain_graph=True)
            gradient = torch.cat([part.flatten() for part in parts])
            total += gradient * CLIP / gradient.norm().clamp(min=CLIP)
        return total

    moves = (batched(0, *records(seed)) - batched(1, *records(seed)) for seed in range(9))
    assert any(move.norm() > 1.05 * CLIP for move in moves)


@pytest.mark.parametrize("name", CASES)
def test_what_means_nothing_alone_is_refused_and_the_rest_trains(name):
    model = model_of(name)
    synthetic = torch.rand(8, 3), torch.zeros(8, 2, dtype=torch.int64)
    if name in ("branch", "caught script", "caught in a function"):
        assert make_backend(model, *synthetic).name == "reference"
    elif name in ("batch size", "buffer", "catching_loss", *FALLBACKS):
        assert make_backend(model, *synthetic).name == "fast"
    else:
        with pytest.raises(ModelError, match="mixes the records"):
            make_backend(model, *synthetic)


@pytest.mark.parametrize(
    "layer", [nn.Flatten(0), nn.LayerNorm((4, 3)), nn.Conv1d(4, 4, 1), nn.Softmax(0)], ids=repr
)
def test_opacus_takes_no_stock_layer_that_reaches_across_records(layer):
    model = FlatModel(nn.Sequential(nn.Linear(3, 3), layer), plain)
    model.forward_private = lambda *_: torch.zeros(1)
    with pytest.raises(ModelError, match="not known to keep records apart"):
        OpacusBackend(model, torch.rand(4, 3), 20)


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_id_out_of_range_cannot_reach_another_records_table(case_of, net, wrong):
    def forward(m, x):
        return (F.embedding(x % 5 + x.eq(99) * (wrong - 4), m.w * 2) + m.table(x % 5)).mean(1)

    module = net(forward, w=nn.Parameter(torch.randn(5, 3)), table=nn.Embedding(5, 3))
    case = case_of(module, "tokens")
    backend, case.inputs[1, 0] = case.backend("fast"), 99
    sums = case.sums(backend, case.weights(2), range(4), [3, 1], 1.0)
    torch.testing.assert_close(sums, case.sums(backend, case.weights(2), [0, 2, 3], [2, 1], 1.0))


@pytest.mark.parametrize("function", [lambda x: x.sub_(x.mean()), lambda x: x - x.mean().item()])
def test_by_record(function):
    values = torch.arange(6.0).view(2, 3)
    assert by_record(function, values).tolist() == [[-1, 0, 1]] * 2 and values.sum() == 15
    assert by_record(function, values[:0]).shape == (0, 3)


def test_a_solve_at_unequal_ranks_keeps_records_apart():
    matrices, sides = torch.rand(5, 1, 5, 5) + 3 * torch.eye(5), torch.rand(5, 5, 1)
    expected = torch.stack(list(map(torch.linalg.solve, matrices, sides)))
    torch.testing.assert_close(by_record(torch.linalg.solve, matrices, sides), expected)


def test_a_record_on_which_a_function_raises_gives_zeros():
    table, ids = torch.tensor([[1.0, 2], [3, 4]]), torch.tensor([1, 7, 0, 0, 9])
    found = by_record_or_zero(lambda i: table[i], 2, ids)
    assert found.tolist() == [[3, 4], [0, 0], [1, 2], [1, 2], [0, 0]]


@pytest.mark.parametrize("fallback", [lambda x: 1.0, lambda x: x.item() + 1.0])
def test_one_records_error_does_not_send_the_others_to_the_loop(fallback):
    def function(x, y):
        try:  # Only the loop refuses a class that is out of range.
            return F.one_hot(y, 3) * torch.ones(5)[x]
        except Exception:
            return torch.ones(3) * fallback(x)

    x, y = torch.tensor([0] * 6 + [7]), torch.full((7,), 3)
    for apply in by_record, lambda f, *rows: by_record_or_zero(f, 3, *rows):
        assert apply(function, x, y)[:6].equal(apply(function, x[:6], y[:6]))


def test_code_that_vmap_can_never_run_is_tried_once():
    calls = []
    by_record(lambda x: calls.append(0) or x * x.item(), torch.arange(8.0))
    assert len(calls) == 1 + 8


@pytest.mark.parametrize(
    "select", [lambda x, i: x.index_select(0, i), lambda x, i: torch.index_select(x, 0, index=i)]
)
def test_a_records_scalar_index_selects_from_its_own_values(select):
    values, indices = torch.arange(12.0).view(4, 3), torch.tensor([2, 0, 1, 1])
    assert by_record(select, values, indices).tolist() == [[2], [3], [7], [10]]
