"""Routes by which one record could reach the others, or a saved model, around the traced loss."""

import copy
import io
import pickle
import random
from collections import UserDict, deque
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.grad_sample import GradSampleModule
from opacus.utils.batch_memory_manager import wrap_data_loader
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from privacy import Budget, Gaussian, Ledger, UnaccountableLoop
from privacy.opacus_bridge import attach_budget, declare_public, generators

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RECORDS, CLIP = 12, 0.01
_SEEDED = torch.Generator().manual_seed(0)
X, Y = torch.randn(RECORDS, 4, generator=_SEEDED), torch.arange(RECORDS) % 2
MODES = "hooks", "ghost"


@pytest.fixture(scope="module", autouse=True)
def _bridge_in_place():
    Loop()  # Later calls of attach_budget need not search for their model.


class Net(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self.run, self.layers = forward, nn.ModuleList(layers)

    def forward(self, x):
        return self.run(x, *self.layers)


class Loop:
    """Each step takes all the records, and leaves the weights as they are."""

    def __init__(self, net=None, data=(X, Y), mode="hooks", **loader):
        self.net = net or nn.Linear(4, 2)
        data = TensorDataset(*data) if isinstance(data, tuple) else data
        self.model, self.optimizer, *ghost, self.loader = PrivacyEngine(
            accountant="rdp"
        ).make_private(
            module=self.net,
            optimizer=torch.optim.SGD(self.net.parameters(), lr=0),
            data_loader=DataLoader(data, **{"batch_size": len(data), **loader}),
            noise_multiplier=5.0,
            max_grad_norm=CLIP,
            grad_sample_mode=mode,
        )
        self.loss = ghost[0] if ghost else F.cross_entropy
        self.ledger = Ledger(Budget(epsilon=50, delta=1e-5))
        attach_budget(self.optimizer, self.loader, self.ledger)

    def train(self, before=lambda x: x, after=lambda x: None, passes=1):
        """Returns the last clipped sum, in clip norms."""
        for _ in range(passes):
            for x, y in self.loader:
                self.optimizer.zero_grad()
                self.loss(self.model(before(x)), y).backward()
                self.optimizer.step()
                after(x)
        return torch.cat([p.summed_grad.flatten() for p in self.optimizer.params]) / CLIP

    def one_at_a_time(self):
        self.loader = wrap_data_loader(
            data_loader=self.loader, max_batch_size=1, optimizer=self.optimizer
        )
        return self

    def refuses(self, cause, *args, charges=0, **options):
        with pytest.raises(UnaccountableLoop, match=cause):
            self.train(*args, **options)
        assert self.ledger.charges == charges


def centre_each_row(x):
    mean = x.mean(0)
    for i in range(len(x)):
        x[i] = x[i] - mean
    return x


def through_an_earlier_view(x):
    view = x.view(-1, 2, 2)
    x -= x.mean(0)
    return view.flatten(1)


def edited(edit):
    return lambda x: (edit(x), x)[1]


BY_PLACE = {
    "row by row": centre_each_row,
    "earlier view": through_an_earlier_view,
    "first row": edited(lambda x: x[0].zero_()),
    "first half": edited(lambda x: x[: len(x) // 2].neg_()),
    "mask": lambda x: x * (torch.arange(len(x)) < 8)[:, None],
    "masked write": edited(lambda x: x.__setitem__(torch.arange(len(x)) < 8, 0)),
    "joined": lambda x: torch.cat([x[:, :3], torch.linspace(0, 1, len(x))[:, None]], 1),
    "time first": lambda x: (x.T + torch.arange(len(x))).T,
    "folded": lambda x: (x.flatten() + torch.arange(x.numel())).view(-1, 4),
    "own generator": lambda x: x + torch.tensor(np.random.default_rng(0).random(x.shape)).float(),
    "chances": lambda x: x * torch.bernoulli(torch.linspace(0, 1, len(x)))[:, None],
}


@pytest.mark.parametrize("name", BY_PLACE)
def test_an_edit_that_follows_a_records_place_is_refused(name):
    Loop().refuses("could change the gradients", BY_PLACE[name])


def test_a_layer_input_that_follows_a_records_place_is_refused():
    def forward(x, head, places):
        return head(x + 0 * places(torch.arange(len(x))))

    Loop(Net(forward, nn.Linear(4, 2), nn.Embedding(RECORDS, 4))).refuses("row to row")


def test_columns_may_be_written_in_place():
    def scale(x):
        for column in range(4):
            x[:, column] = x[:, column] * 2
        return x

    net = nn.Linear(4, 2)
    written = Loop(copy.deepcopy(net)).train(scale)
    torch.testing.assert_close(written, Loop(net).train(lambda x: 2 * x))


CARRIERS = {
    "in place": lambda state, x: state["mean"].lerp_(x.mean(0), 0.1),
    "foreach": lambda state, x: torch._foreach_add_([state["mean"]], [x[0]]),
    "view": lambda state, x: state["mean"][:2].add_(x[0, :2]),
    "data": lambda state, x: state["mean"].data.add_(x.mean(0)),
    "assigned data": lambda state, x: setattr(state["mean"], "data", x.mean(0)),
    "numpy": lambda state, x: np.copyto(state["mean"].numpy(), x.numpy().mean(0)),
    "number": lambda state, x: state.update(mean=x.mean().item()),
    "list": lambda state, x: state.update(mean=torch.tensor(x.mean(0).tolist())),
}


@pytest.mark.parametrize("name", CARRIERS)
def test_what_one_batch_leaves_behind_is_refused_in_the_next(name):
    state = {"mean": torch.zeros(4)}
    steps = lambda x: x - 2 * state["mean"], lambda x: CARRIERS[name](state, x)
    Loop().refuses("could change the gradients", *steps, passes=2, charges=1)


@pytest.mark.parametrize("where", ["input", "hook", "function"])
def test_a_running_baseline_is_refused_in_batches_of_one_record(where):
    log = [1.0]
    use = {"hook": in_hook, "function": in_function}.get(where, lambda h, change: change(h, h))
    loop = Loop(two_layers(lambda h: use(h, lambda g, _: g * log[-1]))).one_at_a_time()
    cause = "new since the loop read" if where == "input" else "hook or custom backward"
    loop.refuses(cause, after=lambda x: log.append(x.mean().item()))


@pytest.mark.parametrize("mode", MODES)
def test_batches_of_one_record_may_use_constants_and_random_rows_and_be_logged(mode):
    def augment(x):
        return F.dropout(x.view(len(x), -1) / 3 + 0.1 * torch.randn(len(x), 4))

    loop = Loop(two_layers(lambda h: in_hook(h, lambda g, _: -2 * g)), (X[:4], Y[:4]), mode)
    loop.one_at_a_time().train(augment, lambda x: x.sum().item())
    assert loop.ledger.charges == 1


BACKWARDS = {
    "ones": (lambda terms: (loss := terms.mean()).backward(torch.ones_like(loss)), None),
    "constant": (lambda terms: terms.mean().backward(torch.tensor(-1.0)), None),
    "normalised": (lambda terms: terms.mean().backward(1 / terms.mean().detach()), "others"),
    "read": (lambda terms: terms.mean().backward(torch.tensor(terms.max().item())), "taken out"),
    "by name": (
        lambda terms: torch.autograd.backward([terms.mean()], grad_tensors=[terms.max().detach()]),
        "others",
    ),
}


@pytest.mark.parametrize("name", BACKWARDS)
def test_the_gradient_that_backward_is_given_counts_as_a_factor_of_the_loss(name):
    loop, (backward, cause) = Loop(), BACKWARDS[name]
    loop.loss = lambda out, y: SimpleNamespace(
        backward=lambda: backward(F.cross_entropy(out, y, reduction="none"))
    )
    loop.refuses(cause) if cause else loop.train()


def test_a_total_from_a_pass_before_training_reaches_neither_loss_nor_model():
    loop, total = Loop(), torch.zeros(4)
    for x, _ in loop.loader:
        total += x.sum(0)
    assert f"{total[0]:.3f}" == f"{X.sum(0)[0]:.3f}" and total.numpy().shape == (4,)
    loop.refuses("could change the gradients", lambda x: x - total / RECORDS)
    with pytest.raises(UnaccountableLoop, match="no noise"):
        loop.net.bias.data.copy_(total[:2] / RECORDS)


def test_a_changing_weight_in_a_loop_that_logs_must_be_declared_public():
    weights, log = iter([0.1, 0.2, 0.3, 0.4, 0.5]), lambda x: x.sum().item()
    loop = Loop()
    loop.train(lambda x: x * declare_public(next(weights) + 7), log, passes=3)
    loop.refuses("declare_public", lambda x: x * next(weights), charges=3)


DRAWS = {
    "like": torch.randn_like,
    "size": lambda x: torch.randn(x.size()),
    "generator": lambda x: torch.randn(x.size(), generator=torch.Generator().manual_seed(0)),
    "filled": lambda x: torch.empty(x.shape).uniform_(0.0, 2.0),
    "filled by generator": lambda x: x.clone().normal_(generator=torch.Generator().manual_seed(0)),
    "looked up": lambda x: torch.linspace(0, 1, 999)[torch.randint(999, (len(x),))][:, None],
    "gathered": lambda x: torch.arange(999.0).gather(0, torch.randint(999, (len(x),)))[:, None],
    "distribution": lambda x: torch.distributions.Normal(x, 1.0, validate_args=False).rsample(),
    "dropout": lambda x: F.dropout(x),
    "channel dropout": lambda x: F.dropout1d(x[..., None])[..., 0],
    "dropout of a constant": lambda x: F.dropout(torch.ones(x.shape)),
    "bernoulli": lambda x: torch.bernoulli(torch.full(x.shape, 0.5)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_rows_train_and_stay_secret_though_the_loop_sets_a_seed(name):
    drawn = []

    def augment(x):
        torch.manual_seed(0)
        drawn.append(DRAWS[name](x))
        return x + drawn[-1]

    Loop().train(augment, lambda x: x.sum().item(), passes=2)
    assert not torch.equal(*(torch.tensor(each.tolist()) for each in drawn))
    assert not torch._C._len_torch_function_stack()


def test_the_secret_state_of_torchs_generator_is_more_than_its_seed():
    generators.reseed()
    same_seed = torch.Generator().manual_seed(torch.initial_seed())
    drawn = torch.rand(10_000)
    assert not torch.equal(drawn, torch.rand(10_000, generator=same_seed))
    assert drawn.mean() == pytest.approx(0.5, abs=0.02)


SHARED = {}


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.nested, self.late = {"torch": torch.Generator().manual_seed(0)}, None

    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        self.late = self.late or np.random.default_rng(0)
        sources = *self.own, self.late, SHARED["rng"], np.random, random
        of_torch = (torch.rand((), generator=g).item() for g in (None, self.nested["torch"]))
        return torch.tensor([*(each.random() for each in sources), *of_torch]), 0


def seed_everything(_):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002


@pytest.mark.parametrize("workers", [0, 1])
def test_no_seed_repeats_a_data_sets_augmentations(workers):
    batches = []
    for _ in range(2):
        SHARED["rng"], data = np.random.default_rng(0), Augmented()
        loop = Loop(data=data, num_workers=workers, worker_init_fn=seed_everything)
        data.late = None  # Opacus has read one item.
        batches.append(np.array(next(iter(loop.loader))[0].tolist()))
    assert (batches[0] != batches[1]).any(0).all()


def tensors_in(thing):
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, each):
            return (
                (found.append(each) or "tensor")
                if isinstance(each, torch.Tensor) and not isinstance(each, nn.Parameter)
                else None
            )

    Finder(io.BytesIO()).dump(thing)
    return found


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("when", ["after a step", "after backward", "after a forward", "unwrapped"])
def test_a_saved_or_copied_model_holds_its_weights_and_no_other_tensor(when, mode):
    loop = Loop(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)), mode=mode)
    loop.train()
    model, (x, y) = loop.model, next(iter(loop.loader))
    loop.net.last = {"inputs": [x, SimpleNamespace(cache=deque([x]))], "name": "kept"}
    if when == "after backward":
        loop.optimizer.zero_grad()
        loop.loss(model(x), y).backward()
    elif when != "after a step":
        model(x)
        model = model.to_standard_module() if when == "unwrapped" else model
    weights = [p.tolist() for p in model.parameters()]
    for thing in model, copy.deepcopy(model), loop.optimizer, list(model.parameters()):
        assert all(each.tolist() in [[], *weights] for each in tensors_in(thing))
    torch.save(loop.net, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert when == "unwrapped" or loaded.last["inputs"] == [None, None]
    assert loaded.last["name"] == "kept"
    assert [p.tolist() for p in loaded.parameters()] == weights


@pytest.mark.parametrize("mode", MODES)
def test_a_raw_gradient_cannot_be_applied_by_hand(mode):
    loop = Loop(mode=mode)
    (x, y), weight = next(iter(loop.loader)), loop.net.weight
    loop.loss(loop.model(x), y).backward()
    assert weight.grad.norm().item() > 0
    with pytest.raises(UnaccountableLoop, match="no noise"), torch.no_grad():
        weight -= 0.1 * weight.grad


class Subclass(nn.Linear):
    pass


def pooled(x, convolution):
    return convolution(x).tanh().mean((2, 3))


def bag(x, embedding, head):
    return head(embedding(x).mean(1))


IMAGES, SEQUENCES = (torch.randn(RECORDS, *s, generator=_SEEDED) for s in [(3, 3, 3), (6, 4)])
TOKENS = torch.randint(5, (RECORDS, 6), generator=_SEEDED)
LAYERS = {
    "channels last": (
        IMAGES,
        lambda: Net(lambda x, c: pooled(x.permute(0, 3, 1, 2), c), nn.Conv2d(3, 2, 2)),
    ),
    "time first": (
        SEQUENCES,
        lambda: Net(
            lambda x, c: pooled(x.transpose(0, 1).contiguous().transpose(0, 1)[:, None], c),
            nn.Conv2d(1, 2, (3, 4)),
        ),
    ),
    "reflected": (IMAGES, lambda: Net(pooled, nn.Conv2d(3, 2, 3, 1, 1, padding_mode="reflect"))),
    "circular": (
        SEQUENCES,
        lambda: Net(
            lambda x, c: c(x).amax(2), nn.Conv1d(6, 2, 2, 1, "same", padding_mode="circular")
        ),
    ),
    "tokens": (SEQUENCES, lambda: Net(lambda x, f: f(x).tanh().mean(1), nn.Linear(4, 2))),
    "embedding": (TOKENS, lambda: Net(bag, nn.Embedding(5, 4), nn.Linear(4, 2))),
}


def clipped_one_by_one(net, x):
    total = 0
    for row, label in zip(x, Y, strict=True):
        parts = torch.autograd.grad(F.cross_entropy(net(row[None]), label[None]), net.parameters())
        gradient = torch.cat([part.flatten() for part in parts])
        total += gradient / gradient.norm().clamp(min=CLIP)
    return total


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", LAYERS)
def test_the_sum_is_that_of_each_records_own_clipped_gradient(name, mode):
    torch.manual_seed(0)
    x, net = LAYERS[name][0], LAYERS[name][1]()
    expected = clipped_one_by_one(net, x)
    torch.testing.assert_close(Loop(net, (x, Y), mode).train(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("x", "make"),
    [
        (X, lambda: Net(lambda x, f: F.linear(f(x).tanh(), f.weight.T), Subclass(4, 4))),
        (
            3000 + SEQUENCES / 9,
            lambda: Net(lambda x, f: (h := f(x))[:, 0] - h[:, 1], nn.Linear(4, 2)),
        ),
        (torch.cat([X[:1] * torch.inf, X[1:]]), lambda: nn.Linear(4, 2)),
    ],
    ids=["weight used outside its layer", "terms that cancel", "not finite"],
)
def test_one_record_moves_a_ghost_sum_by_one_clip(x, make):
    def summed(kept):
        torch.manual_seed(0)
        return Loop(make(), (x[kept], Y[kept]), "ghost").train()

    full = summed(slice(None))
    assert full.norm() > 0
    assert all((full - summed(torch.arange(RECORDS) != i)).norm() < 1.002 for i in range(4))


def test_a_sampler_of_the_users_sees_one_record_at_a_time(monkeypatch):
    sizes = []

    def sampler(layer, inputs, backprops):
        sizes.append(len(backprops))
        return {layer.weight: backprops[:, :, None] * inputs[0][:, None]}

    monkeypatch.setitem(GradSampleModule.GRAD_SAMPLERS, Subclass, sampler)
    net = Subclass(4, 2, bias=False)
    expected = clipped_one_by_one(net, X)
    torch.testing.assert_close(Loop(net).train(), expected, rtol=0, atol=1e-3)
    assert sizes == [1] * RECORDS


def in_function(h, change):
    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient, *ctx.saved_tensors)

    return Changed.apply(h)


def in_hook(h, change):
    h.register_hook(lambda gradient: change(gradient, h.detach()))
    return h


def two_layers(between):
    return Net(lambda x, f, g: g(between(f(x))), nn.Linear(4, 4), nn.Linear(4, 2))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("where", [in_function, in_hook])
def test_backward_code_may_scale_and_mask_but_not_mix(where, mode):
    def loop(change):
        torch.manual_seed(0)
        return Loop(two_layers(lambda h: where(h, change)), mode=mode)

    plain = loop(lambda g, _: g).train()
    reversed_ = loop(lambda g, h: g.neg() * 1.0 * (h.abs() < 99)).train(passes=2)
    torch.testing.assert_close(reversed_[:20], -plain[:20])
    for change in lambda g, _: g / g.norm(), lambda g, _: g.flip(0), lambda g, _: g.clamp(-1, 1):
        loop(change).refuses("hook or custom backward")


def test_a_layers_backward_hook_may_only_read():
    loop = Loop(two_layers(torch.tanh))
    loop.net.layers[1].register_full_backward_hook(lambda *_: None)
    loop.train()
    loop.net.layers[1].register_full_backward_hook(lambda _, g, __: (g[0] / g[0].norm(),))
    loop.refuses("may only read", charges=1)


def test_an_edit_of_the_per_record_gradients_is_refused():
    loop = Loop()
    x, y = next(iter(loop.loader))
    loop.loss(loop.model(x), y).backward()
    loop.net.weight.grad_sample -= loop.net.weight.grad_sample.mean(0)
    with pytest.raises(UnaccountableLoop, match="grad_sample has changed"):
        loop.optimizer.step()


def test_one_row_of_a_layers_output_cannot_serve_all_records():
    def forward(x, head, prompt):
        return head(x + prompt(torch.zeros(len(x), dtype=torch.long))[:1])

    Loop(Net(forward, nn.Linear(4, 2), nn.Embedding(1, 4))).refuses("could change the gradients")


def test_a_plateau_scheduler_needs_a_public_metric():
    loop = Loop()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(loop.optimizer)
    loop.train(after=lambda x: (x.sum().item(), scheduler.step(declare_public(0.25))))
    loop.refuses("learning rate", after=lambda x: scheduler.step(x.sum().item()), charges=2)


def test_a_tensor_outside_the_model_may_not_learn_from_raw_gradients():
    scale = torch.ones(1, requires_grad=True)
    steps = lambda x: x * scale.exp(), lambda _: torch.optim.SGD([scale], lr=0.1).step()
    Loop().refuses("outside the private model", *steps, passes=2, charges=1)


def test_a_clip_that_is_set_by_hand_must_be_declared_public():
    loop = Loop()
    loop.train(after=lambda _: setattr(loop.optimizer, "max_grad_norm", declare_public(0.02)))
    loop.train()
    loop.optimizer.max_grad_norm = loop.net.bias.grad_sample.norm(dim=1).median().item()
    loop.refuses("changed by hand", charges=2)


TABLE = torch.rand(2 * RECORDS, generator=_SEEDED)
BY_CHANCE = {
    "table": lambda x: x * TABLE[(x[:, :1] > 0).long()],
    "table by a draw": lambda x: x * TABLE[torch.randint(RECORDS, (len(x),))][:, None],
    "samples": lambda x: (x + 0.1 * torch.randn(RECORDS, len(x), 4)).mean(0),
    "mean of samples": lambda x: x + torch.randn(RECORDS, len(x), 4).mean(0),
    "shared draw": lambda x: (x[..., None] * declare_public(torch.rand(RECORDS))).sum(2),
    "constant": lambda x: x.view(len(x), -1) / RECORDS / (2 * RECORDS) * RECORDS,
}


@pytest.mark.parametrize("name", BY_CHANCE)
def test_a_size_that_equals_the_batchs_by_chance_is_not_refused(name):
    loop = Loop()
    loop.train(BY_CHANCE[name], lambda x: x.sum().item(), passes=3)
    assert loop.ledger.charges == 3


def test_random_rows_that_pass_through_a_layer_stay_with_their_records():
    def net(use):
        layers = nn.Linear(4, 2), nn.Linear(4, 4)
        return Net(lambda x, f, g: f(x + use(g(torch.randn(len(x), RECORDS, 4)))), *layers)

    Loop(net(lambda h: h.mean(1))).train()
    Loop(net(lambda h: h.mean(0))).refuses("could change the gradients")


class Centred(TensorDataset):
    def __getitems__(self, rows):
        return list(zip(X[rows] - X[rows].mean(0), Y[rows], strict=True))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_set_is_asked_for_one_record_at_a_time(workers):
    data = torch.utils.data.Subset(Centred(X, Y), range(RECORDS))
    x, _ = next(iter(Loop(data=data, num_workers=workers).loader))
    assert x.tolist() == [[0] * 4] * RECORDS


def test_a_collate_function_is_checked_in_a_loader_that_shares_the_draws():
    loop = Loop()
    data, draws = loop.loader.dataset, loop.loader.batch_sampler
    loop.loader = DataLoader(data, batch_sampler=draws, collate_fn=list)
    loop.refuses("collate_fn")


class Film(nn.Module):
    condition = None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.weight * Film.condition


@pytest.mark.parametrize("mode", [*MODES, "functorch"])
def test_a_layer_with_parameters_may_use_no_rows_but_its_input(mode, monkeypatch):
    monkeypatch.setattr(Film, "condition", torch.ones(4))
    loop = Loop(nn.Sequential(Film(), nn.Linear(4, 2)), mode=mode)
    loop.train()
    loop.refuses("not its input", edited(lambda x: setattr(Film, "condition", x)), charges=1)


def fresh_data():
    return TensorDataset(X.clone(), Y.clone())


def private(data, **loader):
    net = nn.Linear(4, 2)
    return PrivacyEngine(accountant="rdp").make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=0),
        data_loader=DataLoader(data, **loader),
        noise_multiplier=5.0,
        max_grad_norm=CLIP,
    )[1:]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kind", ["rows", "random", "weights", "batches"])
def test_a_sampler_that_opacus_drops_must_cover_the_data_set(kind, whole):
    rows = list(range(RECORDS - (not whole)))
    weights = [float(row in rows) for row in range(RECORDS)]
    loader = {
        "rows": {"sampler": torch.utils.data.SubsetRandomSampler(rows)},
        "random": {"sampler": torch.utils.data.RandomSampler(rows)},
        "weights": {"sampler": torch.utils.data.WeightedRandomSampler(weights, 4)},
        "batches": {"batch_sampler": [rows[:5], rows[5:]]},
    }[kind]
    with nullcontext() if whole else pytest.raises(UnaccountableLoop, match="leaves records out"):
        attach_budget(*private(fresh_data(), **loader), Budget(epsilon=1, delta=1e-5))


def test_after_a_late_import_a_covering_loader_does_not_hide_one_that_leaves_records_out():
    data = fresh_data()
    optimizer, loader = private(data, batch_size=4, sampler=range(8))
    _alive = DataLoader(data, 4, sampler=range(8)), DataLoader(data)
    del loader.batch_sampler._source
    with pytest.raises(UnaccountableLoop, match="leaves records out"):
        attach_budget(optimizer, loader, Budget(epsilon=1, delta=1e-5))


@pytest.mark.parametrize("how", ["one ledger", "a list", "opened again", "one total"])
def test_two_clients_may_not_train_on_the_same_record(how, tmp_path):
    data = list(zip(X, Y, strict=True)) if how == "a list" else TensorDataset(X, Y)
    budget = Budget(epsilon=9, delta=1e-5)
    first = Ledger(budget, 2, path=tmp_path / "ledger")
    first.charge(0, Gaussian(noise_multiplier=9))

    def attach(client, rows):
        ledger = Ledger.open(first.path) if how == "opened again" else first
        ledger = Ledger(budget, 2, total=first) if how == "one total" else ledger
        attach_budget(*private(Subset(data, rows)), ledger, client)

    attach(0, range(4))
    attach(0, range(2, 6))
    attach(1, range(6, RECORDS))
    with pytest.raises(UnaccountableLoop, match="the same records"):
        attach(1, [0, 7])


@pytest.mark.parametrize("how", ["leaf", "retained", "autograd"])
def test_the_gradient_of_a_batchs_tensor_cannot_steer_the_next_batch(how):
    loop, shift = Loop(), torch.zeros(4)
    with pytest.raises(UnaccountableLoop, match="could change the gradients"):
        for _ in range(2):
            for x, y in loop.loader:
                loop.optimizer.zero_grad()
                moved = x.requires_grad_() + shift
                moved.retain_grad()
                loop.loss(loop.model(moved), y).backward()
                loop.optimizer.step()
                if how == "autograd":
                    shift = torch.autograd.grad(x.square().sum(), x)[0].sum(0)
                else:
                    shift = (x if how == "leaf" else moved).grad.sum(0).sign()
    assert loop.ledger.charges == 1


FROM_DATA = {
    "attention": lambda x: torch.softmax(x @ X.T, 1) @ X,
    "mean": lambda x: x - X.mean(0),
    "number": lambda x: x - X.max().item(),
    "array": lambda x: x - float(X.numpy().max()),
    "joined": lambda x: x - torch.cat([X[:2], X[2:]]).mean(0),
}


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("name", FROM_DATA)
def test_the_data_sets_own_tensors_are_no_constants(name, as_list):
    data = list(zip(X, Y, strict=True)) if as_list else (X, Y)
    Loop(data=data).refuses("could change the gradients", FROM_DATA[name])


def test_a_loop_may_use_other_rows_of_the_data_sets_memory():
    public, data = X[8:], TensorDataset(X, Y)
    Loop(data=(X[:8], Y[:8])).train(lambda x: x - public.mean(0), passes=2)
    held_out = DataLoader(Subset(data, range(8, RECORDS)), batch_size=4)
    validate = edited(lambda _: [x.sum().item() for x, _ in held_out] * len(data))
    Loop(data=Subset(data, range(8))).train(validate, passes=2)


@pytest.mark.parametrize("mode", MODES)
def test_under_autocast_one_record_moves_the_sum_by_one_clip(mode):
    def total(records):
        torch.manual_seed(0)
        net = Net(lambda x, layer: layer(x).float(), nn.Linear(4, 2, bias=False))
        rows = (X[:1] * CLIP / 2).repeat(records, 1)
        with torch.autocast("cpu"):
            return Loop(net, (rows, torch.zeros(records).long()), mode).train()

    sums = torch.stack([total(records) for records in range(2000, 2004)])
    steps = sums.diff(dim=0).norm(dim=1)
    assert steps.tolist() == pytest.approx([float(sums[0].norm()) / 2000] * 3, abs=0.05)


def test_half_precision_parameters_and_means_are_refused():
    with pytest.raises(UnaccountableLoop, match="float32"):
        Loop(nn.Linear(4, 2).bfloat16())
    loop = Loop()
    loop.loss = lambda outputs, _: outputs.bfloat16().mean().float()
    loop.refuses("half precision")


@pytest.mark.parametrize("early", [False, True])
def test_the_history_is_written_though_the_step_hook_is_replaced(early):
    engine, net = PrivacyEngine(accountant="rdp"), nn.Linear(4, 2)
    model, optimizer, loader = engine.make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=0),
        data_loader=DataLoader(TensorDataset(X, Y), batch_size=RECORDS),
        noise_multiplier=5.0,
        max_grad_norm=1.0,
    )
    if early:
        optimizer.attach_step_hook(id)
    attach_budget(optimizer, loader, Ledger(Budget(epsilon=9, delta=1e-5)))
    optimizer.attach_step_hook(id)
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert engine.accountant.history == [(5.0, 1.0, 1)]


def test_a_transformers_mask_is_followed_with_no_shortcut():
    masking = pytest.importorskip("transformers.masking_utils")
    config = SimpleNamespace(_attn_implementation="sdpa")

    def masked(x):
        mask = masking.create_bidirectional_mask(config, x[..., None], x > -9)
        return x * mask[:, 0, 0]

    Loop().train(masked)


def test_items_may_be_any_mapping():
    loop = Loop(data=[UserDict(x=x, y=y) for x, y in zip(X.clone(), Y.clone(), strict=True)])
    loop.loader = (batch.values() for batch in loop.loader)
    assert loop.train().any()


def private_again(net, make="make_private", **options):
    _, optimizer, loader = getattr(PrivacyEngine(accountant="rdp"), make)(
        module=net,
        optimizer=torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0),
        data_loader=DataLoader(fresh_data(), batch_size=RECORDS),
        max_grad_norm=CLIP,
        **options,
    )
    return optimizer, loader


@pytest.mark.parametrize("attach", [False, True])
@pytest.mark.parametrize("change", ["head", "assign"])
def test_the_budget_stays_with_a_model_whose_trained_parameters_are_all_new(change, attach):
    loop = Loop(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    loop.train()
    loop.model = net = loop.model.to_standard_module()
    if change == "head":
        net.requires_grad_(False)[1] = nn.Linear(4, 2)
    else:
        net.load_state_dict(net.state_dict(), assign=True)
    loop.optimizer, loop.loader = private_again(net, noise_multiplier=5.0)
    if attach:
        assert (
            attach_budget(loop.optimizer, loop.loader, Budget(epsilon=50, delta=1e-5))
            is loop.ledger
        )
    loop.train()
    assert loop.ledger.charges == 2


def test_a_new_head_of_a_wrapped_model_takes_no_plain_step():
    loop = Loop(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    loop.net.requires_grad_(False)[1] = nn.Linear(4, 2)
    private, loop.optimizer = loop.optimizer, torch.optim.SGD(loop.net[1].parameters())
    loop.refuses("not charged")
    assert private.params == [] and loop.net[1].weight.grad is None


def test_noise_from_the_true_count_is_refused_beside_a_public_count():
    target = {"target_epsilon": 5, "target_delta": 1e-5, "epochs": 1, "epsilon_tolerance": 4}
    made = private_again(nn.Linear(4, 2), "make_private_with_epsilon", **target)
    with pytest.raises(UnaccountableLoop, match="get_noise_multiplier"):
        attach_budget(*made, Budget(epsilon=5, delta=1e-5), records=RECORDS, batch_size=RECORDS)
