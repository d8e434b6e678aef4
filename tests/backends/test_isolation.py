"""Exits, hooks, new types and tensor subclasses let no record reach another."""

import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from fedstas_dp.backends.separate import by_record, by_record_or_zero
from fedstas_dp.data.reads import Reader
from fedstas_dp.data.state import Isolated


def odd_record_adds(case):
    """What a first record with a huge value adds to the sum of eight others."""
    backend, weights = case.backend(), case.weights(None)
    case.inputs[10, 0] = 999
    without = case.sums(backend, weights, range(11, 19), [8], 1.0)
    assert without.norm() > 0
    return (case.sums(backend, weights, range(10, 19), [9], 1.0) - without).norm()


def guarded(x):
    if x.abs().max() > 100:
        sys.exit("too large")
    return x


def test_an_exit_in_a_model_or_loss_drops_its_record(case_of, net):
    def loss(outputs, targets):
        return F.cross_entropy(guarded(10 * outputs), targets)

    assert odd_record_adds(case_of(net(lambda m, x: m.a(guarded(x)), a=nn.Linear(6, 3)), (6,))) == 0
    assert odd_record_adds(case_of(nn.Linear(6, 3), (6,), loss)) < 1e-5


def test_an_exit_in_a_statistic_or_dataset_is_an_ordinary_error():
    class Items(torch.utils.data.Dataset):
        def __getitem__(self, index):
            sys.exit(1)

    values = by_record_or_zero(Isolated(guarded), 1, torch.tensor([[999.0], [2.0]]))
    assert values.tolist() == [[0], [2]]
    with pytest.raises(RuntimeError, match=r"sys\.exit\(1\)"):
        Reader(Items()).item(0, np.random.default_rng(0), private=True)


def test_an_exit_in_a_signal_handler_still_ends_the_run():
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with pytest.raises(SystemExit):
            Isolated(lambda: signal.raise_signal(signal.SIGTERM))()
    finally:
        signal.signal(signal.SIGTERM, before)


def rounded(values):
    step = values.detach().abs().max().clamp(min=12) / 127
    return (values / step).round() * step


def compressed():
    return saved_tensors_hooks(lambda t: rounded(t) if t.is_floating_point() else t, lambda t: t)


def test_hooks_on_saved_tensors_see_one_record(case_of, net):
    def forward(m, x):
        with compressed():
            return m.a(x)

    def square(row):
        with saved_tensors_hooks(lambda t: seen.append(t.numel()) or t, lambda t: t):
            return row * row

    case, seen = case_of(net(forward, a=nn.Linear(6, 3)), (6,)), []
    assert case.backend().name == "reference" and odd_record_adds(case) <= 1
    by_record(square, torch.randn(5, 3, requires_grad=True))
    assert set(seen) == {3}


@pytest.mark.parametrize("kind", ["fast", "opacus"])
def test_the_callers_hooks_on_saved_tensors_are_set_aside(case_of, kind):
    case, seen = case_of(nn.Linear(6, 3), (6,)), []
    with compressed(), saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        backend = case.backend(kind)
        case.sums(backend, case.weights(None), range(8), [8], 1.0)
        assert backend.name == kind and not seen
        torch.ones(2, requires_grad=True).sin()
    assert len(seen) == 1


def in_double(m, x):
    if x.abs().max() > 100:
        m.double()
        x = x.double()
    return m.a(x).float()


def grown(m, x):
    if x.abs().max() > 100:
        m.gain.data = m.gain.data.repeat(2)
    return m.a(x) * m.gain[:3]


@pytest.mark.parametrize("forward", [in_double, grown])
@pytest.mark.parametrize("trains", [True, False])
def test_a_parameters_type_and_shape_are_put_back(case_of, net, forward, trains):
    module = net(forward, a=nn.Linear(6, 3), gain=nn.Parameter(torch.ones(3), trains))
    assert odd_record_adds(case_of(module, (6,))) <= 1


class RoundsInputs(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(rounded(args[0]), args[1].as_subclass(torch.Tensor))
        return super().__torch_function__(func, types, args, kwargs)


class RoundsBelowVmap(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            plain = tree_map_only(cls, lambda t: torch.empty(t.shape).copy_(t), args)
        return rounded(func(*plain, **(kwargs or {})))


@pytest.mark.parametrize(
    ("kind", "func"), [(RoundsInputs, F.linear), (RoundsBelowVmap, torch.matmul)]
)
def test_a_tensor_subclass_sees_one_record(case_of, net, kind, func):
    def forward(m, x):
        return m.a(func(x, torch.Tensor._make_subclass(kind, torch.eye(6))))

    case = case_of(net(forward, a=nn.Linear(6, 3)), (6,))
    assert case.backend().name == "reference" and odd_record_adds(case) <= 1


def test_a_gradient_hook_is_never_skipped(case_of, net):
    def forward(m, x):
        if (h := m.a(x)).requires_grad:
            h.register_hook(lambda g: g.clamp(-5, 5))
        return h

    assert case_of(net(forward, a=nn.Linear(6, 3)), (6,)).backend().name == "reference"
