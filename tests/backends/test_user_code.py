"""Closures, global variables and seeds in a user's code neither leak records nor get lost."""

import functools
import itertools
import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from random import seed as python_seed

import numpy as np
import pytest
import torch
from numpy.random import default_rng
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, IterableDataset, Subset

import fedstas_dp
from fedstas_dp.data.records import from_clients
from fedstas_dp.data.state import Isolated
from fedstas_dp.errors import ConfigError, DataError, ModelError

KINDS = pytest.mark.parametrize("kind", ["auto", "reference"])
X = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
SEEN, LAST, TOTAL = {}, None, torch.zeros(())
utils = types.ModuleType("utils")
utils.rng, utils.last = default_rng(0), None


class Hooked(nn.Module):
    """Its forward pass reads what a hook has stored."""

    shared = {}  # noqa: RUF012

    def __init__(self, place):
        super().__init__()
        self.a, self.b, self.seen, self.place = nn.Linear(6, 6), nn.Linear(6, 2), {}, place
        hooks = {
            "closure": lambda _, given, out: self.seen.update(row=given[0], out=out),
            "default": lambda _, given, out, to=self.seen: to.update(row=given[0], out=out),
            "global": lambda _, given, out: SEEN.update(row=given[0], out=out),
            "class": lambda _, given, out: Hooked.shared.update(row=given[0], out=out),
        }
        self.a.register_forward_hook(hooks[place])

    def forward(self, x):
        self.a(x)
        return self.b({"global": SEEN, "class": self.shared}.get(self.place, self.seen)["out"])


@KINDS
@pytest.mark.parametrize("place", ["closure", "default", "global", "class"])
def test_a_hook_works_and_keeps_no_record(place, kind):
    module = Hooked(place)
    SEEN.clear(), Hooked.shared.clear()
    result = fedstas_dp.run(model=module, clients=[(X, Y)], rounds=1, training={"backend": kind})
    for store in (module.seen, result.model.seen, SEEN, Hooked.shared):
        assert "row" not in store or not (store["row"][:, None] == X).all(2).any()
    assert not result.model.a.weight.equal(module.a.weight)
    assert result.model(X).equal(result.model.b(result.model.a(X))) and not module.seen


def test_threads_do_not_share_a_hooks_global_dictionary(case_of):
    case = case_of(Hooked("global"), (6,))
    case.targets %= 2
    backend, weights = case.backend("fast"), case.weights(None)

    def sums(start):
        return case.sums(backend, weights, range(start % 30, start % 30 + 5), [5], 1.0)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(sums, range(45)))
    finally:
        sys.setswitchinterval(interval)
    assert all(own.equal(sums(start)) for start, own in enumerate(found))


def test_a_lambda_over_the_model_is_trained(case_of):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(6, 3)
            self.head = lambda x: self.a(x)

        def forward(self, x):
            return self.head(x)

    case = case_of(module := Model(), (6,))
    F.cross_entropy(module(case.inputs[:3]), case.targets[:3], reduction="sum").backward()
    expected = torch.cat([p.grad.flatten() for p in module.parameters()])
    found = case.sums(case.backend("fast"), case.model.initial(), range(3), [3], None)
    assert torch.allclose(found[0], expected, atol=1e-5)


def stateful_losses():
    count, last, pair = 0.0, [], (torch.zeros(()),)

    def in_a_cell(size):
        nonlocal count
        count += size
        return count

    def in_a_global(size):
        global LAST
        LAST = size + (LAST or 0)
        return LAST

    def in_a_module(size):
        utils.last = size + (utils.last or 0)
        return utils.last

    def in_an_attribute(size):
        in_an_attribute.total += size
        return in_an_attribute.total

    def in_a_new_attribute(size):
        in_a_new_attribute.total = size + getattr(in_a_new_attribute, "total", 0)
        return in_a_new_attribute.total

    in_an_attribute.total = 0
    return [
        *(in_a_cell, in_a_global, in_a_module, in_an_attribute, in_a_new_attribute),
        lambda size: last.append(size) or sum(last),
        lambda size: float(TOTAL.add_(size)),
        lambda size: float(pair[0].add_(size)),
    ]


@pytest.mark.parametrize("running", stateful_losses())
def test_state_outside_the_copy_does_not_reach_the_next_record(case_of, running):
    def loss(outputs, targets):  # Synthetic targets do not take the branch.
        size = float(targets.max())
        return (outputs[:, 0] - targets).square() / (running(size) if size > 50 else 1)

    case = case_of(nn.Linear(6, 1), (6,), loss)
    backend, weights = case.backend(), case.weights(None)
    case.targets[:] = 100
    alone = sum(case.sums(backend, weights, [row], [1], None) for row in range(4))
    assert alone[0, -1] == pytest.approx(-8, abs=0.3)
    assert torch.allclose(case.sums(backend, weights, range(4), [4], None), alone, rtol=1e-4)


def in_a_late_list(m, size):
    utils.late.append(size)
    return sum(utils.late)


def on_a_stock_layer(m, size):
    m.a.total = size + getattr(m.a, "total", 0)
    return m.a.total


@pytest.mark.parametrize(
    "running",
    [
        in_a_late_list,
        on_a_stock_layer,
        lambda m, size: float(m.fixed.data.add_(size)),
        lambda m, size: float(m.a.bias.data.add_(size)[0]),
    ],
)
def test_a_rare_branch_of_a_model_leaves_nothing_behind(case_of, net, running):
    def forward(m, x):
        return m.a(x / running(m, 1.0) if x.max() > 50 else x)

    vars(utils).pop("late", None)
    case = case_of(
        net(forward, a=nn.Linear(6, 3), fixed=nn.Parameter(torch.zeros(()), False)), (6,)
    )
    backend, weights = case.backend(), case.weights(None) / 100
    utils.late, case.inputs[:, 0] = [], 51
    together = case.sums(backend, weights, [0] * 3, [3], None)
    assert together.any() and torch.allclose(
        together, 3 * case.sums(backend, weights, [0], [1], None)
    )


def test_a_hook_on_all_modules_keeps_no_record(case_of):
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(lambda _, given: seen.append(given)):
        case = case_of(nn.Linear(6, 3), (6,))
        backend = case.backend()
        seen.clear()
        assert case.sums(backend, case.weights(None), range(3), [3], 1.0).any() and not seen


def penalties(net):
    listed = list(net.parameters())

    class Holder:
        def __init__(self):
            self.net = net

        def __call__(self, out, y):
            return with_penalty(out, y, self.net.parameters())

    return {
        "closure": lambda out, y: with_penalty(out, y, net.parameters()),
        "list": lambda out, y: with_penalty(out, y, listed),
        "partial": functools.partial(with_penalty, parameters=listed),
        "attribute": Holder(),
        "global": eval(
            "lambda out, y: f(out, y, net.parameters())", {"f": with_penalty, "net": net}
        ),
    }


def with_penalty(outputs, targets, parameters):
    return F.cross_entropy(outputs, targets) + 3 * sum(p.square().sum() for p in parameters)


@pytest.mark.parametrize("form", ["closure", "list", "partial", "attribute", "global"])
def test_a_weight_penalty_follows_the_trained_weights(case_of, form):
    net = nn.Linear(6, 3)
    plain, case = case_of(net, (6,)), case_of(net, (6,), penalties(net)[form])
    case.inputs, case.targets, weights = plain.inputs, plain.targets, plain.weights(2)
    found, base = (c.sums(c.backend(), weights, range(3), [1, 2], None) for c in (case, plain))
    assert torch.allclose(found - base, 6 * weights * torch.tensor([[1], [2]]), atol=1e-4)


def test_a_run_scores_and_resumes_with_a_weight_penalty(tmp_path):
    def run(**more):
        net = nn.Linear(6, 2)
        own = {
            "model": net,
            "loss": penalties(net)["closure"],
            "clients": [(-X, 1 - Y)],
            "test": (X, Y),
        }
        return fedstas_dp.run(**own, rounds=2, out=tmp_path, **more)

    run(callback=lambda *_: True)
    result = run(resume=True)
    expected = with_penalty(result.model(X), Y, result.model.parameters())
    assert result.loss == pytest.approx(expected.item(), rel=1e-4)


def test_a_term_that_would_be_lost_is_refused(case_of, net):
    module = nn.Linear(6, 3)

    class Penalty:
        def __call__(self, out, y):
            return with_penalty(out, y, module.parameters())

    with pytest.raises(ModelError, match="trains a copy"):
        case_of(module, (6,), Penalty()).backend()
    module.weight.register_hook(torch.zeros_like)
    with pytest.raises(ModelError, match="gradient hook"):
        case_of(module, (6,))

    def forward(m, x):
        m.extra = (outputs := m.a(x)).square().mean()
        return outputs

    side = net(forward, a=nn.Linear(6, 3), extra=0.0)
    with pytest.raises(ModelError, match="leaves behind"):
        case_of(side, (6,), lambda out, y: F.cross_entropy(out, y) + side.extra).backend()
    holding = functools.partial(lambda m, out, y: F.cross_entropy(out, y) + m.extra, side)
    with pytest.raises(ModelError, match="leaves behind"):
        case_of(side, (6,), holding).backend()


def test_a_sketchs_loss_cannot_read_what_another_record_left(case_of, net):
    def forward(m, x):
        m.last = float(x.max())
        return m.a(x)

    def loss(outputs, targets):
        return outputs.sum(1) * (module.last if targets.max() > 50 else 1)

    module = net(forward, a=nn.Linear(6, 1), last=1.0)
    case = case_of(module, (6,), loss)
    found = case.backend().output_gradients(case.weights(None), X[:3], torch.full((3,), 99))
    assert found.eq(1).all()


def test_a_librarys_model_may_not_draw_from_numpy(case_of):
    names = {"__name__": "transformers.models.masked", "np": np, "nn": nn}
    exec(
        "class Masked(nn.Linear):\n def forward(s, x): return x[:, :3] * np.random.rand()",
        names,
    )
    with pytest.raises(ModelError, match="Draw from torch's"):
        case_of(names["Masked"](6, 3), (6,)).backend()


def forked():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.randn(6)


def reseeding():
    torch.manual_seed(0)
    return torch.randn(6)


@pytest.mark.parametrize("role", ["model", "loss"])
@pytest.mark.parametrize(
    "fixed", [lambda: torch.randn(6, generator=torch.Generator().manual_seed(0)), forked, reseeding]
)
def test_a_seeded_draw_is_the_same_for_every_record(case_of, net, fixed, role):
    """The dropout hides the draw from any comparison of values."""
    own, other = (fixed, lambda: 1) if role == "model" else (lambda: 1, fixed)
    module = net(lambda m, x: F.dropout(m.w * x, 1e-9) * own(), w=nn.Parameter(torch.ones(6)))
    case = case_of(module, (6,), lambda out, _: (out * other()).sum(1))
    backend, weights = case.backend(), case.model.initial()
    found = case.sums(backend, weights, range(5), [5], None, torch.ones(5, 6))
    assert torch.allclose(found[0], 5 * forked(), atol=1e-5)
    at_outputs = backend.output_gradients(weights, torch.ones(5, 6), case.targets[:5])
    assert torch.allclose(at_outputs, torch.ones(5, 6) * other())


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (default_rng, lambda g: g.random()),
        (np.random.RandomState, lambda g: g.rand()),
        (random.Random, lambda g: g.random()),
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(1, generator=g)),
    ],
)
def test_a_shared_generator_keeps_no_trace_of_a_record(make, draw):
    shared = make(0)
    records = from_clients([Stored(lambda _, row: (X[row] + draw(shared), 0), 3)]).records.inputs
    assert not records.read(0)[0].equal(records.read(0)[0])
    loss = Isolated(lambda: draw(shared))
    assert loss() != loss()
    assert draw(shared) == draw(make(0))


def test_a_record_that_seeds_leaves_later_draws_secret(case_of, net):
    def forward(m, x):
        if x.max() > 50:
            torch.manual_seed(0)
            return m.w * 0 * x
        return m.w * torch.rand(6) + 0 * x

    case = case_of(net(forward, w=nn.Parameter(torch.ones(6))), (6,), lambda out, _: out.sum(1))
    backend, weights = case.backend(), case.model.initial()
    case.inputs[0] = 100
    first, second = (case.sums(backend, weights, [0, 1], [2], None) for _ in range(2))
    assert (first != second).all()


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_known_draw_in_a_rare_branch_never_counts(case_of, net, draw):
    module = net(lambda m, x: m.a(x * draw() if x.max() > 50 else x), a=nn.Linear(6, 3))
    case = case_of(module, (6,))
    backend = case.backend()
    assert not case.sums(backend, case.weights(None), [0], [1], 1.0, X * 1000).any()
    with pytest.raises(DataError, match="Draw from torch's"):
        fedstas_dp.run(model=module, clients=[(X * 1000, Y)], rounds=1)


class Drawn(Dataset):
    __slots__ = ("slot",)

    def __init__(self, draw):
        self.draw, self.rng, self.slot = draw, None, default_rng(0)

    def __len__(self):
        return 3

    def __getitem__(self, row):
        return torch.tensor([float(self.draw(self, row))]), 0


def on_first_use(data, _):
    data.rng = data.rng or default_rng(42)
    return data.rng.random()


@functools.cache
def cached_rng():
    return default_rng(42)


@pytest.mark.parametrize(
    "draw",
    [
        lambda *_: utils.rng.random(),
        on_first_use,
        lambda *_: cached_rng().random(),
        lambda data, _: data.slot.random(),
        *(lambda *_, draw=rng.random: draw() for rng in (default_rng(0), random.Random(0))),
    ],
)
def test_a_datasets_generator_is_seeded_secretly_wherever_it_is(draw):
    records = from_clients([Drawn(draw)]).records.inputs

    def read(secret, row):
        torch.manual_seed(secret)
        return float(records.read(row)[0])

    assert read(1, 0) == read(1, 2) != read(2, 0)


def test_a_generator_that_a_callback_replaces_is_seeded_secretly_too():
    dataset, drawn = Drawn(lambda data, _: drawn.append(data.slot.random()) or 1), []

    def set_epoch(_):
        dataset.slot = default_rng(7)

    fedstas_dp.run(model=nn.Linear(1, 2), clients=[dataset], rounds=3, on_round=set_epoch)
    assert len(set(drawn)) > 6 and default_rng(7).random() not in drawn


def seeded_in_a_fork(row):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(row)
        return torch.rand(())


@pytest.mark.parametrize(
    "draw",
    [
        lambda row: default_rng(42 + row).random(),
        lambda row: np.random.RandomState(row).rand(),
        lambda row: np.random.seed(row) or np.random.rand(),  # noqa: NPY002
        lambda row: random.Random(row).random(),
        lambda row: python_seed(row) or random.random(),
        lambda row: torch.rand((), generator=torch.Generator().manual_seed(row)),
        lambda row: torch.manual_seed(row) and torch.rand(()),
        seeded_in_a_fork,
    ],
)
def test_a_seed_from_the_index_is_refused(draw):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((torch.tensor([float(draw(row))]), 0) for row in range(3))

    for dataset in (Drawn(lambda _, row: row and draw(row)), Stream()):
        with pytest.raises(DataError, match="makes or seeds a random generator"):
            from_clients([dataset])
        from_clients([(torch.ones(1, 1), [0])], test=dataset)  # Public records may.


def test_a_dataset_that_remembers_earlier_reads_is_refused():
    count = itertools.count()
    with pytest.raises(DataError, match="changes between two reads"):
        from_clients([Drawn(lambda *_: next(count))])

    def sometimes_mixed(data, row):
        last, data.rng = data.rng or 0, row
        return row + last * (random.random() < 0.1)

    with pytest.raises(DataError, match="changes between two reads"):
        from_clients([Subset(Drawn(sometimes_mixed), range(100))])


class Stored(Dataset):
    def __init__(self, read, count=40):
        self.read, self.count, self.store, self.top, self.loads = (
            read,
            count,
            {},
            0.0,
            iter(range(999)),
        )

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.read(self, row)


def with_a_rare_id(data, row):
    return X[row] + SEEN.setdefault(row == 17, len(SEEN)), data.store.setdefault(row, Y[row])


def scaled(data, row):
    data.top = max(data.top, float(X[row].max()))
    return X[row] / data.top, 0


@pytest.mark.parametrize(
    "read",
    [
        lambda data, row: (X[row], data.store.setdefault(row % 2, len(data.store))),
        with_a_rare_id,
        scaled,
    ],
)
def test_a_dataset_that_learns_from_its_reads_is_refused(read):
    SEEN.clear()
    dataset = Stored(read)
    for _ in range(2):
        with pytest.raises(DataError, match="depends on the records that were read before"):
            from_clients([Subset(dataset, range(10)), Subset(dataset, range(10, 40))])


@pytest.mark.parametrize("size", [1, 10, 40])
def test_a_dataset_may_cache_and_its_cache_still_works(size):
    def read(data, row):
        if (shard := row // size) not in data.store:
            next(data.loads), torch.rand(())
            data.store[shard] = X[shard * size : (shard + 1) * size]
        return data.store[shard][row % size], 0

    records = from_clients([dataset := Stored(read)]).records.inputs
    assert all(records.read(row % 40)[0].equal(X[row % 40]) for row in range(80))
    assert next(dataset.loads) <= 2 * 40 // size + 7


def test_no_record_is_read_in_place_of_another():
    corrupt = set()
    files = Stored(lambda _, row: (X[row] + 0 / (row not in corrupt), 0))

    def retrying(_, row):
        try:
            return files[row]
        except ZeroDivisionError:
            return files[row + 1]

    for read in (retrying, lambda data, row: data[row + 1] if row in corrupt else files[row]):
        records = from_clients([Stored(read)]).records.inputs
        corrupt.add(7)
        assert records.read(7) is None and records.read(8)[0].equal(X[8])
        with pytest.raises(DataError, match=r"record 7 .* reads another index"):
            from_clients([Stored(read)])
        corrupt.clear()
    from_clients([Stored(lambda _, row: (files[2 * row][0] + files[2 * row + 1][0], 0), 20)])


@pytest.mark.parametrize(("base", "decorated"), [(object, lambda f: f), (Dataset, functools.cache)])
@pytest.mark.parametrize("corrupt", [0, 7])
def test_another_index_is_seen_in_a_plain_class_and_under_a_cache(base, decorated, corrupt):
    class Skipping(base):
        def __len__(self):
            return 9

        @decorated
        def __getitem__(self, row):
            return self[row + 1] if row == corrupt else (X[row], 0)

    (dataset := Skipping())[corrupt]
    from_clients([Subset(dataset, range(1, 7))])
    for client in Subset(dataset, range(9)), Stored(lambda _, row: dataset[row], 9):
        with pytest.raises(DataError, match=f"record {corrupt} .* reads another index"):
            from_clients([client])


def test_a_lookup_table_may_lack_an_entry():
    class Codes:
        def __len__(self):
            return 1

        def __getitem__(self, code):
            return code or None

    codes = Codes()
    from_clients([Stored(lambda _, row: (X[row], codes[0] or codes[1]))])


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items, self.store, self.buffer, self.passes = items, {}, [], 0

    def __iter__(self):
        self.passes += 1
        return self.items(self)


def refilling(data):
    row, person = np.empty(6), torch.tensor(0)
    for x, y in zip(X, Y, strict=True):
        row[:] = x.numpy()
        yield row, y, person.add_(1)


def one_dictionary(data):
    for data.store["x"], data.store["labels"] in zip(X, Y, strict=True):
        yield data.store


def test_a_stream_may_refill_its_item():
    records = from_clients([Streamed(refilling)], unit="person").records
    assert records.in_memory().inputs.equal(X) and len(records.persons) == 41
    records = from_clients([Streamed(one_dictionary)]).records.inputs
    assert all(records.read(row)[0].parts[0].equal(X[row]) for row in range(40))


def test_a_stream_that_numbers_what_it_reads_is_refused():
    def numbering(data):
        return ((X[row], data.store.setdefault(row // 30, len(data.store))) for row in range(40))

    def shuffled(data):
        for row in range(40):
            data.store[row] = len(data.store)
            data.buffer.append((X[row] + torch.rand(()), data.passes))
            if len(data.buffer) > 4:
                yield data.buffer.pop(random.randrange(5))

    def cached(data):
        return ((X[row], data.store.setdefault(row // 10, row // 10)) for row in range(40))

    def used_up(data, rows=iter(range(40))):  # noqa: B008
        return ((X[data.store.setdefault(row, row)], 0) for row in rows)

    learning = Streamed(numbering)
    for _ in range(2):
        with pytest.raises(DataError, match="depends on the records that were read before"):
            from_clients([learning])
    for stream in map(Streamed, (shuffled, cached, used_up)):
        assert len(from_clients([stream]).records.inputs) >= 36 and stream.passes == 1


def sized(input_shape):
    return nn.Sequential(nn.AdaptiveAvgPool1d(1 + len(input_shape)))


def test_no_public_shape_follows_private_lengths():
    even, ragged = ([([X[0], X[1, :length]], [0, 1])] for length in (6, 5))
    assert from_clients(even).public.input_shape == from_clients(ragged).public.input_shape
    with pytest.raises(ModelError, match="asks for input_shape"):
        fedstas_dp.run(model=f"{__name__}:sized", clients=ragged)


def test_a_test_set_beside_loaded_data_is_refused():
    with pytest.raises(ConfigError, match="give `test` to `from_clients`"):
        fedstas_dp.run(model=nn.Linear(6, 2), clients=from_clients([(X, Y)]), test=(X, Y))
