import itertools
import math
import random
from contextlib import nullcontext

import dp_accounting as dp
import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.schedulers import ExponentialGradClip, ExponentialNoise
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split

from privacy import (
    Budget,
    BudgetExceeded,
    Ledger,
    Planned,
    Streams,
    SubsampledGaussian,
    UnaccountableLoop,
    calibrate,
)
from privacy.opacus_bridge import attach_budget, declare_public, draws, meter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BUDGET, AMPLE = Budget(epsilon=1, delta=1e-5), Budget(epsilon=10, delta=1e-5)
MODES = {
    "flat": {},
    "per_layer": {"clipping": "per_layer", "max_grad_norm": [1.0, 0.5]},
    "ghost": {"grad_sample_mode": "ghost"},
    "functorch": {"grad_sample_mode": "functorch"},
    "expanded": {"grad_sample_mode": "ew"},
}


@pytest.fixture(autouse=True)
def repeat_streams(monkeypatch, request):
    """Makes the draws and noise repeatable, and returns a function that starts them again."""

    def start():
        labels = map(str, itertools.count())
        for module in draws, meter:
            monkeypatch.setattr(module, "Streams", lambda: Streams.repeatable([next(labels)]))

    if "seed" not in request.node.name:
        start()
    return start


class Loop:
    """An ordinary Opacus loop at a rate of 0.1."""

    def __init__(self, model=None, records=200, workers=0, accountant="rdp", **options):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(records, 3), torch.randint(2, (records,)))
        self.model = model or torch.nn.Linear(3, 2)
        self.plain_loader = DataLoader(data, batch_size=records // 10, num_workers=workers)
        self.engine, self.options = PrivacyEngine(accountant=accountant), options
        self.make_private()

    def make_private(self, **changes):
        options = {"max_grad_norm": 1.0, "criterion": torch.nn.CrossEntropyLoss()}
        options |= {"data_loader": self.plain_loader, **self.options, **changes}
        make = self.engine.make_private_with_epsilon
        if "target_epsilon" not in options:
            make, options = self.engine.make_private, {"noise_multiplier": 3.0, **options}
        self.plain_optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.model, self.optimizer, *loss, self.loader = make(
            module=self.model, optimizer=self.plain_optimizer, **options
        )
        self.loss = loss[0] if loss else options["criterion"]

    def attach(self, *budget, **options):
        return attach_budget(self.optimizer, self.loader, *budget, **options)

    def refuses(self, cause, batches):
        with pytest.raises(UnaccountableLoop, match=cause):
            self.train(batches)
        assert torch.equal(self.weights(), self.before)
        assert all(p.grad is None for p in self.model.parameters())

    def backward(self, batch):
        self.loss(self.model(batch[0]), batch[1]).backward()

    def train(self, batches):
        for batch in batches:
            self.optimizer.zero_grad()
            self.before = self.weights()
            self.backward(batch)
            self.optimizer.step()

    def forever(self, loader=None):
        self.train(itertools.chain.from_iterable(itertools.repeat(loader or self.loader, 100)))

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def in_pieces(self, most=32):
        manager = BatchMemoryManager(
            data_loader=self.loader, max_physical_batch_size=most, optimizer=self.optimizer
        )
        return manager.__enter__()


def charged(ledger):
    return [(c.mechanism.rate, c.mechanism.noise_multiplier) for c in ledger.history()]


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_the_step_that_would_overspend_is_refused_before_any_noise(mode, in_pieces):
    loop = Loop(**MODES[mode])
    ledger = loop.attach(BUDGET, gate="filter")
    with pytest.raises(BudgetExceeded):
        loop.forever(loop.in_pieces() if in_pieces else None)
    assert torch.equal(loop.weights(), loop.before)
    assert all(p.grad is None and p.summed_grad is None for p in loop.model.parameters())
    affordable = Ledger(BUDGET).affordable(0, SubsampledGaussian(noise_multiplier=3, rate=0.1))[0]
    assert loop.engine.accountant.history == [pytest.approx((3.0, 0.1, affordable))]
    assert ledger.charges == affordable
    assert ledger.spend() == pytest.approx(loop.engine.get_epsilon(1e-5), rel=2e-3)


@pytest.mark.parametrize("mode", MODES)
def test_a_step_is_opacus_own_but_for_the_noise(mode):
    plain, watched = Loop(**MODES[mode]), Loop(**MODES[mode])
    watched.attach(AMPLE)
    batch = next(iter(watched.loader))
    watched.train([batch])
    plain.train([[torch.tensor(each.tolist()) for each in batch]])
    for ours, theirs in zip(watched.optimizer.params, plain.optimizer.params, strict=True):
        torch.testing.assert_close(ours.summed_grad, theirs.summed_grad)
        assert type(ours.grad) is torch.Tensor


def test_the_noise_and_the_draws_have_the_size_that_is_charged():
    loop = Loop(torch.nn.Linear(3, 5000), records=2000, max_grad_norm=2.0)
    loop.attach(AMPLE)
    loop.train([next(iter(loop.loader))])
    weight = loop.optimizer.params[0]
    assert (weight.grad * 200 - weight.summed_grad).std() == pytest.approx(6, rel=0.03)
    sizes = [len(rows) for _ in range(40) for rows in loop.loader.batch_sampler]
    assert np.mean(sizes) == pytest.approx(200, rel=0.015)
    assert np.var(sizes) == pytest.approx(180, rel=0.25)


def test_a_seed_repeats_neither_draws_nor_noise_nor_dropout():
    runs = []
    for _ in range(2):
        loop = Loop()  # This seeds torch.
        random.seed(0), np.random.seed(0)  # noqa: NPY002
        loop.attach(AMPLE)
        batch = next(iter(loop.loader))
        others = torch.rand(4).tolist(), random.random(), np.random.rand()  # noqa: NPY002
        torch.manual_seed(0)
        loop.train([(0 * batch[0], batch[1])])  # The weight's gradient is noise alone.
        runs.append((batch[0].tolist(), loop.optimizer.params[0].grad.tolist(), *others))
    assert all(first != second for first, second in zip(*runs, strict=True))


def test_a_generator_of_the_callers_is_refused():
    seeded = DataLoader(Loop().plain_loader.dataset, batch_size=20, generator=torch.Generator())
    for options in {"noise_generator": torch.Generator()}, {"data_loader": seeded}:
        with pytest.raises(UnaccountableLoop, match="a seed can repeat"):
            Loop(**options).attach(AMPLE)


def test_a_plan_for_one_client_is_on_disk_before_each_step(tmp_path):
    update = Planned(mechanism=SubsampledGaussian(noise_multiplier=1, rate=0.1), uses=12)
    planned, gate = calibrate(BUDGET, update)
    ledger = Ledger(BUDGET, ["a", "b"], path=tmp_path / "ledger")
    ledger.freeze(gate)
    loop, on_disk = Loop(noise_multiplier=planned.mechanism.noise_multiplier), []
    with pytest.raises(ValueError, match="which one"):
        loop.attach(ledger)
    loop.attach(ledger, "b")
    loop.optimizer.attach_step_hook(lambda _: on_disk.append(Ledger.open(ledger.path).charges))
    with pytest.raises(BudgetExceeded, match="'b'"):
        loop.forever()
    assert on_disk == list(range(1, 13)) and ledger.spend("a") == 0


def test_a_noise_scheduler_is_followed():
    loop = Loop()
    ledger, scheduler = loop.attach(AMPLE), ExponentialNoise(loop.optimizer, gamma=0.5)
    for batch in itertools.islice(loop.loader, 3):
        loop.train([batch])
        scheduler.step()
    assert charged(ledger) == [(0.1, 3.0), (0.1, 1.5), (0.1, 0.75)]


@pytest.mark.parametrize(("mode", "noise"), [("flat", 3), ("per_layer", 1.5), ("ghost", 1.5)])
def test_a_clip_scheduler_that_lowers_only_the_noise_is_paid_for(mode, noise):
    loop = Loop(**MODES[mode])
    ledger = loop.attach(AMPLE)
    ExponentialGradClip(loop.optimizer, gamma=0.5).step()
    loop.train([next(iter(loop.loader))])
    assert charged(ledger) == [pytest.approx((0.1, noise))]


@pytest.mark.parametrize("how", ["two backward passes", "a skipped step"])
def test_two_draws_in_one_step_can_hold_a_record_twice(how):
    loop = Loop()
    ledger, batches = loop.attach(AMPLE), iter(loop.loader)
    if how == "two backward passes":
        loop.model.allow_grad_accumulation()
        loop.backward(next(batches))
        loop.backward(next(batches))
        loop.optimizer.step()
    else:
        loop.optimizer.signal_skip_step(True)
        loop.train(itertools.islice(batches, 2))
    assert charged(ledger) == [pytest.approx((0.19, 1.5))]
    assert loop.engine.accountant.history == [pytest.approx((1.5, 0.19, 1))]


@pytest.mark.parametrize("mode", ["flat", "ghost"])
@pytest.mark.parametrize("first", ["nothing", "a pass", "a look", "an epoch"])
def test_a_plain_loader_is_refused_at_its_first_step(first, mode):
    loop = Loop(**MODES[mode])
    ledger, rows = loop.attach(AMPLE), 20
    if first == "a pass":
        rows = len(list(loop.loader)[-1][0])
    elif first == "a look":
        rows = len(next(iter(loop.loader))[0])
    elif first == "an epoch":
        loop.train(loop.loader)
    loop.refuses("fresh batch", DataLoader(loop.plain_loader.dataset, batch_size=rows))
    assert ledger.charges == 10 * (first == "an epoch")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_repeated_batch_is_refused_though_workers_have_drawn_ahead(workers):
    loop = Loop(workers=workers)
    ledger = loop.attach(AMPLE)
    loop.refuses("fresh batch", (batch for batch in loop.loader for _ in range(2)))
    assert ledger.charges == 1


def test_prefetched_pieces_are_charged_once_for_each_draw():
    loop = Loop(workers=1)
    ledger, pieces = loop.attach(AMPLE), loop.in_pieces()
    loop.train(pieces)
    loop.train(pieces)
    assert charged(ledger) == [(0.1, 3.0)] * 20


@pytest.mark.parametrize("skipped", [0, 4, 9])
def test_a_skipped_batch_is_refused(skipped):
    loop = Loop()
    ledger = loop.attach(AMPLE)
    twice = itertools.chain(loop.loader, loop.loader)
    loop.refuses("never stepped on", (b for i, b in enumerate(twice) if i != skipped))
    assert ledger.charges == skipped


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize("step", [0, 3])
def test_breaking_off_at_a_batch_of_the_wrong_size_is_refused(step, evaluates):
    loop = Loop()
    ledger = loop.attach(AMPLE)
    loop.train(loop.loader)
    loop.train(itertools.islice(batches := iter(loop.loader), step))
    assert len(next(batches)[0]) < 200
    if evaluates:
        list(loop.plain_loader)
    loop.refuses("small ones too", loop.loader)
    assert ledger.charges == 10 + step


def test_looking_evaluating_and_breaking_off_are_harmless():
    loop = Loop()
    ledger = loop.attach(AMPLE)
    next(iter(loop.loader))
    for _ in range(2):
        for step, batch in enumerate(loop.loader):
            if step == 3:
                break
            list(DataLoader(TensorDataset(torch.zeros(4, 3))))
            loop.train([batch])
            [x.sum() / len(x) for x, _ in itertools.islice(loop.loader, 2)]
            list(loop.loader), list(loop.plain_loader)
    assert ledger.charges == 6


@pytest.mark.parametrize("mode", MODES)
def test_a_draw_of_one_record_or_none_is_a_step_whose_padding_adds_nothing(mode):
    options = MODES[mode] | {"max_grad_norm": [3e-3, 4e-3] if mode == "per_layer" else 5e-3}
    loop = Loop(records=10, rand_on_empty=True, **options)
    ledger, drawn = loop.attach(AMPLE), set()
    for batch in loop.loader:
        loop.train([batch])
        drawn.add(records := batch[0]._trace.drawn)
        clips = torch.cat([p.summed_grad.flatten() for p in loop.optimizer.params]).norm() / 5e-3
        assert len(batch[0]) >= 2 and (records > 1 or clips == pytest.approx(records, abs=1e-3))
    assert {0, 1} <= drawn and ledger.charges == 10


def test_an_empty_first_draw_has_the_form_of_any_other_batch():
    loop = Loop()
    loop.make_private(data_loader=DataLoader([{"x": torch.ones(3), "y": 1}]))
    ledger = loop.attach(AMPLE, records=50, batch_size=1)
    loop.train((batch["x"], batch["y"]) for batch in itertools.islice(loop.loader, 1))
    assert ledger.charges == 1 and not loop.optimizer.params[0].summed_grad.any()


@pytest.mark.parametrize(("most", "pieces"), [(1, 9), (4, 3), (8, 2)])
def test_the_number_of_physical_batches_follows_the_public_count(most, pieces):
    for records in 1, 8, 9:
        loop, data = Loop(max_grad_norm=1e-3), [(torch.ones(3), 0)] * records
        loop.make_private(data_loader=DataLoader(data))
        ledger, sizes = loop.attach(AMPLE, records=8, batch_size=8), []
        loop.train(sizes.append(len(batch[0])) or batch for batch in loop.in_pieces(most))
        assert len(sizes) == len(loop.in_pieces(most)) == pieces and ledger.charges == 1
        assert min(2, most) <= min(sizes) <= max(sizes) <= most
        summed = torch.cat([p.summed_grad.flatten() for p in loop.optimizer.params])
        assert summed.norm() / 1e-3 == pytest.approx(records, rel=1e-3)


@pytest.mark.parametrize("rows", [[0, 1], [0, 1, 2], [2, 0, 3, 1]])
def test_other_records_do_not_change_the_chances_of_two_records_pieces(rows):
    streams = Streams.repeatable(["slots"])
    firsts = [draws._dealt(rows, 2, 2, streams)[0] for _ in range(3000)]
    found = np.bincount([2 * (0 in first) + (1 in first) for first in firsts]) / 3000
    assert found == pytest.approx([1 / 6, 1 / 3, 1 / 3, 1 / 6], abs=0.03)


def test_far_more_records_than_the_pieces_have_room_for_are_refused_before_any_step():
    loop = Loop(records=400)
    ledger = loop.attach(AMPLE, records=200, batch_size=20)
    with pytest.raises(UnaccountableLoop, match="far above records=200"):
        loop.train(loop.in_pieces())
    assert ledger.charges == 0


NESTED = {
    "joined": (lambda d: ConcatDataset([d, d]), True),
    "indices": (lambda d: Subset(d, torch.tensor([0, 1, 1])), True),
    "from the end": (lambda d: Subset(d, [199, -1]), True),
    "overlap": (lambda d: Subset(d, range(5)) + Subset(Subset(d, range(4, 9)), [0]), True),
    "apart": (lambda d: Subset(d, range(5, 9)) + Subset(d, range(5)), False),
    "one of the copies": (lambda d: Subset(d + d, range(100, 300)), False),
}


@pytest.mark.filterwarnings("error:the data set is a shuffled")
@pytest.mark.parametrize("name", NESTED)
def test_a_record_that_a_data_set_holds_twice_is_refused(name):
    loop, (make, repeats) = Loop(), NESTED[name]
    loop.make_private(data_loader=DataLoader(make(loop.plain_loader.dataset)))
    with pytest.raises(UnaccountableLoop, match="more than once") if repeats else nullcontext():
        loop.attach(AMPLE)


def test_a_random_split_trains_with_a_warning():
    loop = Loop()
    part, _ = random_split(loop.plain_loader.dataset, [0.8, 0.2])
    loop.make_private(data_loader=DataLoader(part, batch_size=80))
    with pytest.warns(UserWarning, match="before the split"):
        ledger = loop.attach(AMPLE)
    loop.train(loop.loader)
    assert ledger.charges == 2


@pytest.mark.parametrize("then", ["in pieces", "whole"])
def test_a_draw_that_was_left_half_done_is_refused(then):
    loop = Loop()
    ledger = loop.attach(AMPLE)
    loop.train([next(iter(loop.in_pieces()))])
    loop.refuses("part of one", loop.in_pieces() if then == "in pieces" else loop.loader)
    assert ledger.charges == 0


def test_skip_signals_left_over_from_an_earlier_pass_are_refused():
    loop = Loop()
    loop.attach(AMPLE)
    for _ in itertools.islice(loop.in_pieces(), 5):
        pass
    loop.refuses("never stepped on", loop.in_pieces())


@pytest.mark.parametrize("mode", ["flat", "ghost"])
@pytest.mark.parametrize("unwrapped", [False, True])
@pytest.mark.parametrize("each_time", [False, True])
def test_the_budget_follows_the_model_through_make_private(each_time, unwrapped, mode):
    loop = Loop(**MODES[mode])
    ledger = loop.attach(AMPLE)
    for round in range(3):
        if round:
            loop.model = loop.model.to_standard_module() if unwrapped else loop.model
            loop.engine = PrivacyEngine()
            loop.make_private()
            assert not each_time or loop.attach(AMPLE) is ledger
        loop.train(loop.loader)
        loop.train(loop.loader)
    assert charged(ledger) == [(0.1, 3.0)] * 60


def test_a_second_make_private_cannot_escape_the_budget():
    loop = Loop()
    loop.attach(AMPLE)
    loop.make_private()
    with pytest.raises(UnaccountableLoop, match="forget its spend"):
        loop.attach(BUDGET)
    with pytest.raises(UnaccountableLoop, match="Poisson"):
        loop.make_private(poisson_sampling=False)


def test_another_clients_records_are_refused_until_the_client_is_named():
    loop, ledger = Loop(), Ledger(AMPLE, ["a", "b"])
    loop.attach(ledger, "a")
    loop.make_private(data_loader=Loop(records=210).plain_loader)
    loop.refuses("not charged", loop.loader)
    loop.attach(ledger, "b")
    loop.train(loop.loader)
    assert (len(ledger.history("a")), len(ledger.history("b"))) == (0, 10)


def test_the_plain_optimizer_is_refused_until_opacus_lets_go():
    loop = Loop()
    ledger = loop.attach(AMPLE)
    loop.train(loop.loader)
    loop.optimizer.zero_grad()
    loop.optimizer = loop.plain_optimizer
    loop.refuses("not charged", loop.loader)
    loop.model = loop.model.to_standard_module()
    loop.train(loop.plain_loader)
    assert ledger.charges == 10 and not torch.equal(loop.weights(), loop.before)


def test_a_model_with_no_budget_is_left_alone():
    Loop().attach(AMPLE)
    free = Loop(**MODES["ghost"])
    free.loss = torch.nn.functional.cross_entropy
    free.train(free.plain_loader)
    assert not torch.equal(free.weights(), free.before)


@pytest.mark.parametrize("scale", [1, 1e-6])
@pytest.mark.parametrize("how", ["plain loss", "second loss", "penalty"])
def test_ghost_gradients_that_were_not_clipped_are_refused(how, scale):
    loop = Loop(**MODES["ghost"])
    ledger = loop.attach(AMPLE)

    def backward(batch):
        def plain():
            return scale * torch.nn.functional.cross_entropy(loop.model(batch[0]), batch[1])

        penalty = scale * loop.weights().sum()
        if how == "penalty":
            penalty = scale * sum(p.square().sum() for p in loop.model.parameters())
        if how != "plain loss":
            (loop.loss(loop.model(batch[0]), batch[1]) + penalty).backward()
        plain().backward()

    loop.backward = backward
    causes = {"plain loss": "not clipped", "second loss": "add up", "penalty": "weight_decay"}
    loop.refuses(causes[how], loop.loader)
    assert ledger.charges == 0


def test_ghost_losses_in_a_column_are_refused():
    """Opacus would multiply each of them by every record's clipping factor."""
    loop = Loop(torch.nn.Linear(3, 1), criterion=torch.nn.MSELoss(), **MODES["ghost"])
    loop.attach(AMPLE)
    loop.refuses("one loss per record", ((x, y[:, None].float()) for x, y in loop.loader))


@pytest.mark.parametrize("mode", ["flat", "per_layer", "ghost"])
@pytest.mark.parametrize("where", ["model", "loop"])
def test_tokens_in_the_batch_axis_are_refused_even_if_the_sum_is_small(where, mode):
    layers = [torch.nn.Flatten(0, 1), torch.nn.Linear(3, 2, bias=False)]
    if where == "model":
        layers += [torch.nn.Unflatten(0, (-1, 4)), torch.nn.Flatten()]
    options = {**MODES[mode], "max_grad_norm": [1.0] if mode == "per_layer" else 1.0}
    loop = Loop(torch.nn.Sequential(*layers), **options)
    ledger = loop.attach(AMPLE)
    repeats = 1 if where == "model" else 4
    tokens = (
        (1e-6 * x[:, None].expand(-1, 4, 3), y[:, None].repeat(1, repeats).flatten())
        for x, y in loop.loader
    )
    loop.refuses("one row per record", tokens)
    assert ledger.charges == 0


@pytest.mark.parametrize("mode", ["flat", "ghost"])
def test_stock_layers_over_tokens_train(mode):
    layers = torch.nn.Embedding(5, 4), torch.nn.LayerNorm(4), torch.nn.Conv1d(3, 2, 2)
    head = torch.nn.Linear(3, 3), torch.nn.Flatten(), torch.nn.Linear(6, 2)
    loop = Loop(torch.nn.Sequential(*layers, *head), **MODES[mode])
    ledger = loop.attach(AMPLE)
    loop.train((x.abs().long(), y) for x, y in loop.loader)
    assert ledger.charges == 10


def test_a_sum_longer_than_clipping_allows_is_refused(monkeypatch):
    loop, einsum = Loop(), torch.einsum
    loop.attach(AMPLE)
    monkeypatch.setattr(torch, "einsum", lambda *operands: einsum(*operands) + 100)
    loop.refuses("longer than clipping allows", loop.loader)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_record_that_is_not_finite_adds_nothing(bad, repeat_streams):
    weights = []
    for value in bad, 0.0:  # With no bias, a record of zeros has a zero gradient.
        torch.manual_seed(0)
        repeat_streams()
        loop = Loop(torch.nn.Linear(3, 2, bias=False))
        loop.plain_loader.dataset.tensors[0][:50] = value
        loop.attach(AMPLE)
        loop.train(loop.loader)
        weights.append(loop.weights())
    assert torch.equal(*weights)


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_a_loop_that_opacus_calibrated_runs_to_its_end(accountant):
    loop = Loop(accountant=accountant, target_epsilon=3, target_delta=1e-5, epochs=20)
    ledger = loop.attach(Budget(epsilon=3, delta=1e-5))
    with pytest.raises(BudgetExceeded):
        loop.forever()
    step = dp.PoissonSampledDpEvent(0.1, dp.GaussianDpEvent(loop.optimizer.noise_multiplier))
    spent = dp.pld.PLDAccountant(value_discretization_interval=5e-4).compose(step, ledger.charges)
    assert ledger.charges >= 200 and 2.98 < spent.get_epsilon(1e-5) <= ledger.spend() <= 3


def test_noise_lowered_by_hand_needs_a_filter_and_is_told_so():
    for gate in None, "filter":
        loop = Loop()
        ledger = loop.attach(AMPLE, gate=gate)
        loop.train(loop.loader)
        loop.optimizer.noise_multiplier = 2.0
        if gate:
            loop.train(loop.loader)
        else:
            loop.refuses('gate="filter"', loop.loader)
        assert ledger.charges == (20 if gate else 10)


def test_a_budget_too_small_for_one_step():
    loop = Loop()
    ledger = loop.attach(Budget(epsilon=0.01, delta=1e-9))
    with pytest.raises(BudgetExceeded):
        loop.train(loop.loader)
    assert ledger.charges == 0


ADAPTIVE = {
    "clipping": "adaptive",
    "target_unclipped_quantile": 0.5,
    "clipbound_learning_rate": 0.2,
    "max_clipbound": 10,
    "min_clipbound": 0.1,
    "unclipped_num_std": 10,
}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"poisson_sampling": False}, "Poisson"),
        ({"noise_multiplier": 0.0}, "positive and finite"),
        ({"noise_multiplier": math.nan}, "positive and finite"),
        ({"max_grad_norm": math.inf}, "positive and finite"),
        (ADAPTIVE, "AdaClipDPOptimizer"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused(options, cause):
    with pytest.raises(UnaccountableLoop, match=cause):
        Loop(**options).attach(AMPLE)


@pytest.mark.parametrize("name", ["noise_multiplier", "_adjusted_noise_multiplier"])
def test_noise_switched_off_or_adapted_later_is_refused(name):
    loop = Loop(**MODES["ghost"])
    ledger = loop.attach(AMPLE)
    setattr(loop.optimizer, name, 0.0)
    with pytest.raises(UnaccountableLoop):
        loop.train(loop.loader)
    assert ledger.charges == 0 and torch.equal(loop.weights(), loop.before)


def test_a_second_budget_is_refused():
    loop = Loop()
    loop.attach(AMPLE)
    with pytest.raises(UnaccountableLoop, match="already"):
        loop.attach(AMPLE)


@pytest.mark.parametrize("kept", ["a budget", 0, 4, 5])
def test_the_ledger_must_hold_the_steps_of_a_loaded_checkpoint(kept):
    loop, ledger = Loop(), Ledger(AMPLE)
    for _ in range(0 if kept == "a budget" else kept):
        ledger.charge(0, SubsampledGaussian(noise_multiplier=3, rate=0.1))
    loop.attach(AMPLE if kept == "a budget" else ledger)
    loop.engine.accountant.history = [(3.0, 0.1, 5)]  # As load_checkpoint leaves it.
    if kept == 5:
        loop.train(loop.loader)
        assert ledger.charges == 15
    else:
        loop.refuses("earlier steps", loop.loader)


def test_one_engine_may_serve_a_ledger_for_each_client():
    loop = Loop()
    for ledger in Ledger(AMPLE), Ledger(AMPLE):
        loop.attach(ledger)
        loop.train(loop.loader)
        loop.make_private()
        assert ledger.charges == 10


@pytest.mark.parametrize("records", [200, 201, 230])
def test_a_public_count_sets_the_rate_the_steps_and_the_divisor(records):
    loop = Loop(records=records)
    with pytest.raises(ValueError, match="both records and batch_size"):
        loop.attach(AMPLE, records=250)
    ledger = loop.attach(AMPLE, records=250, batch_size=50)
    for _ in range(2):
        loop.train(loop.loader)
        assert loop.optimizer.expected_batch_size == 50
        loop.make_private()
    assert charged(ledger) == [(0.2, 3.0)] * 10
    assert loop.engine.accountant.history == [(3.0, 0.2, 10)] and loop.loader.sample_rate == 0.2


@pytest.mark.parametrize("which", ["loader", "plain_loader"])
def test_a_public_count_is_refused_once_the_true_length_has_been_read(which):
    loop = Loop()
    len(getattr(loop, which))
    with pytest.raises(UnaccountableLoop, match="has been read"):
        loop.attach(AMPLE, records=250, batch_size=50)
    loop.attach(AMPLE)


def test_only_a_public_count_needs_the_bridge_imported_before_make_private(monkeypatch):
    monkeypatch.setattr(PrivacyEngine, "make_private", PrivacyEngine.make_private.__wrapped__)
    loop = Loop()
    with pytest.raises(UnaccountableLoop, match=r"import privacy\.opacus_bridge before"):
        loop.attach(AMPLE, records=250, batch_size=50)
    ledger = loop.attach(AMPLE)
    loop.train(loop.loader)
    assert ledger.charges == 10


@pytest.mark.parametrize("mode", ["per_layer", "ghost"])
def test_the_clips_that_are_applied_may_change_only_if_declared_public(mode):
    loop = Loop(**MODES[mode])
    ledger = loop.attach(AMPLE)

    def set_clip(clip):
        if mode == "ghost":
            loop.model.max_grad_norm = clip
        else:
            loop.optimizer.max_grad_norms = [clip, 0.5]

    loop.train(loop.loader)
    set_clip(declare_public(0.875))
    loop.train(loop.loader)
    set_clip(0.625)
    loop.refuses("changed by hand", loop.loader)
    assert ledger.charges == 20
