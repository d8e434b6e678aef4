"""No state of a model, loss or Dataset carries one record's values or draws to another."""

import functools
import itertools
import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import fedstas_dp
from fedstas_dp.client.releases.client_update import ClientUpdateRelease
from fedstas_dp.client.task import Task
from fedstas_dp.data.records import from_clients
from fedstas_dp.data.state import Isolated
from fedstas_dp.errors import ModelError

KINDS = pytest.mark.parametrize("kind", ["auto", "reference"])
GLOBAL_RNG = np.random.default_rng(0)


class Running(nn.Module):
    """Divides by a running mean that it keeps in a buffer, an attribute or a list."""

    def __init__(self, place):
        super().__init__()
        self.register_buffer("buffer", torch.ones(()))
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)
        self.place, self.number, self.seen = place, 1.0, [1.0]

    def forward(self, outputs, targets):
        size = targets.detach().float().square().mean()
        if self.place in ("buffer", "frozen"):
            with torch.no_grad():
                scale = getattr(self, self.place).lerp_(size, 1e-4).clone()
        elif self.place == "attribute":
            scale = self.number = self.number + 1e-4 * size
        else:
            self.seen.append(float(size))
            scale = 1 + 1e-4 * sum(self.seen)
        return (outputs[:, 0] - targets).square() / scale


@KINDS
@pytest.mark.parametrize("place", ["buffer", "frozen", "attribute", "list"])
def test_a_loss_starts_afresh_for_each_record(case_of, place, kind):
    case = case_of(nn.Linear(6, 1), (6,), Running(place))
    case.targets[5] = 1000
    backend, weights = case.backend(kind), case.weights(None)
    alone = sum(case.sums(backend, weights, [row], [1], 1e3) for row in range(9)[::-1])
    assert torch.allclose(case.sums(backend, weights, range(9), [9], 1e3), alone, rtol=1e-4)


@KINDS
def test_a_losss_backward_pass_starts_afresh_for_each_record(case_of, kind):
    class Scaled(torch.autograd.Function):
        peak = 10.0

        @staticmethod
        def forward(ctx, outputs):
            return outputs.clone()

        @staticmethod
        def backward(ctx, slope):
            Scaled.peak = max(Scaled.peak, float(slope.abs().max()))
            return slope * 10 / Scaled.peak

    case = case_of(nn.Linear(6, 1), (6,), lambda out, y: (Scaled.apply(out)[:, 0] - y).square())
    case.targets[5] = 1000
    backend, weights = case.backend(kind), case.weights(None)
    others = sum(case.sums(backend, weights, [row], [1], 1e3) for row in range(9) if row != 5)
    both = case.sums(backend, weights, range(9), [9], 1e3)
    assert torch.allclose(both, others + case.sums(backend, weights, [5], [1], 1e3), rtol=1e-4)
    assert Scaled.peak == 10


def test_the_public_loss_says_nothing_of_a_private_target():
    def loss(target):
        model = nn.Linear(2, 1, bias=False)
        clients = [(torch.zeros(3, 2), torch.tensor([1.0, 1.0, target])) for _ in range(2)]
        test = torch.zeros(5, 2), torch.full((5,), 10.0)
        settings = {"rounds": 1, "input_statistics": False}
        return fedstas_dp.run(
            model=model, loss=Running("buffer"), clients=clients, test=test, **settings
        ).loss

    assert loss(1.0) == loss(100.0) == pytest.approx(100 / 1.0099, rel=1e-4)


@KINDS
def test_a_models_attribute_does_not_reach_the_next_record(case_of, net, kind):
    def forward(m, x):
        shift, m.last = (m.last if not m.last.requires_grad else 0), x.detach().mean()
        return m.a(x + shift * (x.max() > 1))

    case = case_of(net(forward, a=nn.Linear(6, 3), last=torch.zeros(())), (6,))
    case.inputs[:4] = torch.rand(4, 6) / 2  # The synthetic records do not show it.
    backend, weights = case.backend(kind), case.weights(None)
    alone = sum(case.sums(backend, weights, [row], [1], 1.0) for row in range(20)[::-1])
    assert torch.allclose(case.sums(backend, weights, range(20), [20], 1.0), alone, atol=1e-5)


@functools.lru_cache
def bounded(size):
    return torch.ones(size)


@functools.cache
def unbounded(size):
    return np.ones(size, np.float32)


class Masks:
    @staticmethod
    @functools.lru_cache
    def static(size):
        return torch.ones(size)


def masks():
    """Functions of a size, each of which gives the same ones at every call."""
    pair, large = namedtuple("Pair", "mask")(torch.ones(9)), torch.ones(1 << 21)
    normal = torch.distributions.Normal(torch.ones(9), 1)
    frozen = nn.Parameter(torch.ones(9), requires_grad=False)
    return [
        *(bounded, lambda size: torch.from_numpy(unbounded(size)), lambda size: Masks.static(size)),
        *(lambda size: pair.mask[:size], lambda size: large[:size], lambda size: normal.loc[:size]),
        functools.partial(lambda mask, size: mask.data[:size], frozen),
    ]


@pytest.mark.parametrize("mask", masks())
def test_a_mask_that_one_record_edits_is_whole_for_the_next(mask):
    def masked(x):
        (own := mask(len(x)))[x < 0] = 0
        return x * own

    isolated = Isolated(masked)
    mask(3)  # A cache has an entry for 3, and none for 4.
    for size in (3, 4):
        record = torch.tensor([-1.0, 1, 1, 1])[:size].requires_grad_()
        outputs = isolated(record)
        assert isolated(torch.ones(size)).all() and mask(size).all()
        assert torch.autograd.grad(outputs.sum(), record)[0].equal(record.clamp(min=0))


@pytest.mark.parametrize(
    "write",
    [
        lambda old, x: setattr(old, "data", x),
        lambda old, x: torch.maximum(old, x, out=old),
        lambda old, x: nn.init.constant_(old, 2),
        lambda old, x: nn.functional.threshold(old, 5, 2, inplace=True),
        lambda old, x: old.numpy().fill(2),
        lambda old, x: torch._foreach_copy_([old], [x]),
        lambda old, x: nn.functional.batch_norm(x.expand(2, 3), old, x * 1, None, None, True, 1),
    ],
)
def test_each_way_to_write_lasts_for_one_call(write):
    old = nn.Parameter(torch.ones(3), requires_grad=False)
    isolated = Isolated(lambda x: (write(old, x), old)[1])
    assert isolated(torch.full((3,), 2.0)).eq(2).all() and old.eq(1).all()


def test_a_write_to_a_new_tensor_is_made_in_place():
    def doubled(x):
        torch.from_numpy(array := np.ones(3)).mul_(2)
        new = torch.FloatTensor(3)
        return array.sum(), new.data_ptr() == new.copy_(x).data_ptr()

    assert Isolated(doubled)(torch.ones(3)) == (6, True)


def test_a_record_neither_adds_to_a_cache_nor_empties_it():
    drawn = functools.lru_cache(1)(lambda size: torch.rand(size))
    first, isolated = drawn(3), Isolated(lambda size: drawn(size))
    assert not isolated(4).equal(isolated(4)) and isolated(3).equal(first)


DRAWS = {
    "torch": (lambda: torch.Generator().manual_seed(0), lambda g: torch.rand((), generator=g)),
    "numpy": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "legacy": (lambda: np.random.RandomState(0), lambda g: g.rand()),
    "python": (lambda: random.Random(0), lambda g: g.random()),
    "global": (lambda: None, lambda _: GLOBAL_RNG.random()),
}


class Drawing(nn.Module, Dataset):
    """Serves as a model, a loss and a Dataset, each with a seeded generator of its own."""

    def __init__(self, name, role):
        super().__init__()
        self.rng, self.draw = DRAWS[name][0](), DRAWS[name][1]
        self.layer = nn.Linear(3, 1, bias=False) if role == "model" else nn.Identity()

    def forward(self, values, targets=None):
        return self.layer(values) * self.draw(self.rng)

    def __len__(self):
        return 3

    def __getitem__(self, row):
        return torch.eye(3)[row] * self.draw(self.rng), 0.0


@pytest.mark.parametrize("role", ["model", "loss", "dataset"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_held_generator_follows_the_secret_seed_alone(case_of, name, role):
    def draws(secret):
        """Three records' draws, which are the three entries of their summed gradient."""
        own = Drawing(name, role)
        model = own if role == "model" else nn.Linear(3, 1, bias=False)
        case = case_of(model, (3,), own if role == "loss" else lambda out, _: out.sum(1))
        inputs = from_clients([own]).records.inputs if role == "dataset" else torch.eye(3)
        backend = case.backend()
        torch.manual_seed(secret)
        return case.sums(backend, case.weights(None), range(3), [3], None, inputs)[0].tolist()

    first = draws(1)
    assert first == draws(1) and len(set(first + draws(2))) == 6


class Ranged(nn.Linear):
    """Divides by the largest input that it has kept."""

    def __init__(self, place):
        super().__init__(6, 3)
        self.place, self._range = place, {"most": 1.0}

    def forward(self, x):
        most = float(x.abs().max())
        if self.place == "hook":
            self.bias.register_hook(lambda slope: slope / max(most, 1))
            return super().forward(x)
        kept = vars(self.bias) if self.place == "parameter" else self._range
        kept["most"] = max(kept.get("most", 1.0), most)
        return super().forward(x / kept["most"])


@pytest.mark.parametrize("place", ["hook", "parameter", "parametrized"])
def test_neither_a_parameter_nor_a_parametrized_layer_keeps_state(case_of, place):
    layer = Ranged(place)
    case = case_of(
        nn.utils.parametrizations.weight_norm(layer) if place == "parametrized" else layer, (6,)
    )
    case.inputs[5] *= 1000
    backend, weights = case.backend("reference"), case.weights(None)
    before = case.sums(backend, weights, range(5), [5], 1.0)
    case.sums(backend, weights, [5], [1], 1.0)
    assert torch.equal(case.sums(backend, weights, range(5), [5], 1.0), before)


def test_a_record_on_a_branch_that_vmap_cannot_run_still_trains(net):
    def forward(m, x):
        return m.a((x[:, x[0, :, 0] > -9] if x.shape[1] > 32 else x).mean(1))

    clients = [([torch.randn(length, 2) for length in (40, 41, 5)], [0, 1, 0])]
    records = (data := from_clients(clients)).records
    like, module = (records.inputs, records.targets), net(forward, a=nn.Linear(2, 2))
    sums = []
    for kind in "fast", "reference":
        task = Task(fedstas_dp.Config(training={"backend": kind}), data.public, like, module)
        call = *like, np.arange(3), np.array([3]), 1.0
        sums.append(task.backend.clipped_sums(task.model.initial(), *call))
    torch.testing.assert_close(*sums)


@pytest.mark.parametrize("layer", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("more", [{}, {"training.momentum": 0.5, "training.proximal": 0.1}])
def test_a_client_does_not_change_the_rounding_of_anothers_steps(monkeypatch, layer, more):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 301), layer(), nn.Linear(301, 3))
    clients = [(torch.randn(n, 7), torch.randint(3, (n,))) for n in (30, 17, 60, 9, 200)]
    found, changes = [], ClientUpdateRelease._changes
    monkeypatch.setattr(
        ClientUpdateRelease, "_changes", lambda *a: found.append(changes(*a)) or found[-1]
    )
    settings = {"unit": "client", "rounds": 1, "clients_per_round": 5, "noise_seed": 0} | more
    settings |= {"training.steps": 9, "training.learning_rate": 1, "input_statistics": False}
    for kept in 5, 4, 3, 1:
        emptied = clients[:kept] + [(x[:0], y[:0]) for x, y in clients[kept:]]
        fedstas_dp.run(settings, model=model, clients=emptied)
        assert len(found[-1]) == kept and torch.equal(found[-1], found[0][:kept])


def test_an_iterator_that_would_count_the_records_is_refused(net):
    module = net(lambda m, x: m.a(x * next(m.signs)), a=nn.Linear(6, 3))
    module.signs = itertools.cycle([1, -1])
    with pytest.raises(ModelError, match="itertools"):
        Isolated(module)


def slope_of(weight, record):
    (weight * record).square().sum().backward()
    return weight.grad.clone()


@pytest.mark.parametrize("clear", ["before", "in place", "after", "never"])
def test_a_statistic_may_take_gradients_of_a_model_that_it_names(clear):
    def released(by_backward):
        torch.manual_seed(0)
        model, x, y = nn.Linear(3, 2), torch.randn(12, 3), torch.arange(12) % 2

        def slope(inputs, target):
            loss = nn.functional.cross_entropy(model(inputs), target)
            if not by_backward:
                return torch.autograd.grad(loss, model.weight)[0].flatten()
            if clear in ("before", "in place"):
                model.zero_grad(set_to_none=clear == "before")
            loss.backward()
            found = model.weight.grad.flatten().clone()
            if clear == "after":
                model.zero_grad()
            return found

        class Slope(fedstas_dp.Statistic):
            name, clip, share = "slope", 1.0, 0.3

            def contribution(self, inputs, target):
                return slope(inputs, target)

        first = model.weight.grad = torch.ones(2, 3) if clear in ("before", "in place") else None
        settings = {"rounds": 1, "noise_seed": 1, "input_statistics": False}
        run = fedstas_dp.run(model=model, clients=[(x, y)], releases=[Slope()], **settings)
        assert model.weight.grad is first and model.bias.grad is None
        assert first is None or first.eq(1).all()
        return run.releases["slope"]

    assert np.allclose(released(True), released(False), atol=1e-6)


def stepping(kind):
    def make(weight):
        optimizer = kind([weight], lr=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(record):
            for _ in range(3):
                optimizer.zero_grad()
                slope_of(weight, record)
                optimizer.step()
                schedule.step()
            return weight.detach().clone()

        step(torch.ones(3))
        return step

    return make


def through_an_older_graph(weight):
    older = weight.exp()
    return lambda record: ((older * record).sum().backward(), weight.grad.clone())[1]


def stepping_in_a_hook(weight):
    weight.register_post_accumulate_grad_hook(lambda w: (w.data.sub_(w.grad), None)[1])
    return lambda record: slope_of(weight, record)


def freezing(weight):
    return lambda record: (slope_of(weight, record), weight.requires_grad_(False))[0]


def hooking(weight):
    return lambda record: (weight.register_hook(lambda g: 2 * g), slope_of(weight, record))[1]


def into_a_buffer(weight):
    buffer = nn.Parameter(torch.zeros(3), requires_grad=False)
    return lambda record: (setattr(weight, "grad", buffer.data), slope_of(weight, record))[1]


def normalising(weight):
    norm = nn.BatchNorm1d(1, momentum=None)
    return lambda record: (norm(record[:, None]), norm.running_mean.clone())[1]


@pytest.mark.parametrize("leaf", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize(
    "make",
    [
        *(stepping(functools.partial(torch.optim.SGD, momentum=0.9)), stepping(torch.optim.Adam)),
        *(through_an_older_graph, stepping_in_a_hook, freezing, hooking, into_a_buffer),
        normalising,
    ],
)
def test_autograd_and_optimizers_start_afresh_for_each_record(make, leaf):
    isolated = Isolated(make(weight := leaf(torch.ones(3))))
    values, grad = weight.detach().clone(), weight.grad
    for record in torch.tensor([[5.0, -3, 2], [1, 2, 4], [0.5, 0, 1]]):
        assert torch.allclose(isolated(record), make(leaf(torch.ones(3)))(record))
    assert weight.equal(values) and weight.grad is grad and weight.requires_grad


def test_a_record_leaves_no_setting_or_class_attribute_behind():
    class Notes:
        old = 1

    def failing(record):
        setattr(Notes, "old", record)  # noqa: B010
        setattr(Notes, "new", record)  # noqa: B010
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        raise ValueError

    with pytest.raises(ValueError):
        Isolated(failing)(2)
    assert Notes.old == 1 and not hasattr(Notes, "new")
    assert torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled()
