"""Loops in which records could reach a later step by another model, a skipped step or a copy."""

import copy
import io
import itertools
import random

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.utils.batch_memory_manager import wrap_data_loader
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from privacy import Budget, Gaussian, Ledger, UnaccountableLoop
from privacy.opacus_bridge import attach_budget, declare_public, following, generators

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RECORDS, BUDGET = 13, Budget(epsilon=50, delta=1e-5)
_SEEDED = torch.Generator().manual_seed(0)
X, Y = torch.randn(RECORDS, 4, generator=_SEEDED), torch.arange(RECORDS) % 2
BOTH = pytest.mark.parametrize("alone", [False, True])


class Loop:
    """Each step takes all the records."""

    def __init__(
        self, net=None, *, data=None, budget=None, alone=False, mode="hooks", clip=1.0, collate=None
    ):
        self.net, data = net or nn.Linear(4, 2), data or TensorDataset(X.clone(), Y.clone())
        self.model, self.optimizer, *ghost, self.loader = PrivacyEngine(
            accountant="rdp"
        ).make_private(
            module=self.net,
            optimizer=torch.optim.SGD(self.net.parameters(), lr=0.1),
            data_loader=DataLoader(data, batch_size=len(data), collate_fn=collate),
            noise_multiplier=5.0,
            max_grad_norm=clip,
            grad_sample_mode=mode,
        )
        self.criterion = ghost[0] if ghost else F.cross_entropy
        budget = Ledger(BUDGET) if budget is None else budget
        self.ledger = attach_budget(self.optimizer, self.loader, budget, gate="filter")
        if alone:
            self.loader = wrap_data_loader(
                data_loader=self.loader, max_batch_size=1, optimizer=self.optimizer
            )

    def train(self, forward=None, after=lambda x, y: None, steps=2):
        for _ in range(steps):
            for x, y in self.loader:
                self.optimizer.zero_grad()
                self.criterion((forward or self.model)(x), y).backward()
                self.optimizer.step()
            after(x, y)
        return self

    def refuses(self, cause, *args, charges=1):
        with pytest.raises(UnaccountableLoop, match=cause) as refusal:
            self.train(*args)
        assert self.ledger.charges == charges and "BatchMemoryManager" not in str(refusal.value)


def learner(module):
    """A plain step for this module, which is otherwise frozen."""
    optimizer = torch.optim.Adam(module.requires_grad_(False).parameters())

    def learn(x, y):
        optimizer.zero_grad()
        F.cross_entropy(module.requires_grad_(True)(x), y).backward()
        optimizer.step()
        module.requires_grad_(False)

    return learn


@BOTH
@pytest.mark.parametrize("declared", [False, True])
def test_a_model_that_learns_from_the_batches_stays_out_of_the_loss(declared, alone):
    loop, local = Loop(alone=alone), nn.Linear(4, 2)
    learn = learner(declare_public(local) if declared else local)
    loop.refuses("another batch", lambda x: loop.model(x) + local(x), learn)


def test_a_model_that_learns_from_the_batches_may_train_beside_the_private_one():
    local = nn.Linear(4, 2)
    loop = Loop().train(after=learner(local))
    torch.save(local, io.BytesIO())
    with pytest.raises(UnaccountableLoop, match="no noise"):
        loop.net.load_state_dict(local.state_dict())
    with pytest.raises(UnaccountableLoop, match="no noise"):
        Loop(copy.deepcopy(local).requires_grad_(True))


@BOTH
@pytest.mark.parametrize("use", ["frozen", "detached", "autocast", "on noise"])
def test_other_weights_may_change_only_if_declared_public(use, alone):
    loop, local = Loop(alone=alone), nn.Linear(4, 2)
    learn = learner(local)

    def forward(x):
        local.requires_grad_(use == "detached")
        with torch.autocast("cpu", enabled=use == "autocast"):
            other = local(torch.randn(len(x), 4) if use == "on noise" else x)
        return loop.model(x) + other.detach().float()

    loop.train(forward, lambda x, y: x.sum().item())
    loop.refuses("declare_public", forward, lambda *_: learn(X, Y), charges=3)
    loop = Loop(alone=alone)
    declare_public(local)
    loop.train(forward, lambda *_: learn(X, Y))


class Scaled(nn.Linear):
    factor = 1.0

    def forward(self, x):
        return F.linear(x, self.weight * self.factor, self.bias)


def test_a_value_that_meets_the_weights_first_is_a_constant_like_any_other():
    loop = Loop(Scaled(4, 2)).train(after=lambda x, y: x.sum().item())
    loop.refuses(
        "new since", None, lambda x, y: setattr(loop.net, "factor", x.max().item()), charges=3
    )


def test_a_penalty_may_follow_changing_weights():
    loop = Loop()

    def criterion(out, y):
        anchor = loop.net.weight.detach().clone()
        return F.cross_entropy(out, y) + (loop.net.weight - anchor).square().sum()

    loop.criterion = criterion
    loop.train(after=lambda x, y: x.sum().item())


CARRIED = {
    "tensor": (lambda state, x: state.update(centre=x.mean(0)), "another batch"),
    "memory": (lambda state, x: state["centre"].add_(x.mean(0)), "another batch"),
    "number": (lambda state, x: state.update(centre=x.mean().item()), "new since"),
    "data set": (lambda state, x: state.update(centre=state["data"][0]), "data set itself"),
}
UNFOLLOWED = {
    "nothing": lambda x: x,
    "by place": lambda x: x + 0 * torch.arange(len(x))[:, None],
    "unknown": lambda x: torch.cdist(x, torch.eye(4)),
}


@pytest.mark.parametrize("before", UNFOLLOWED)
@pytest.mark.parametrize("name", CARRIED)
def test_a_batch_of_one_record_may_not_use_other_batches(name, before):
    loop, (carry, cause) = Loop(alone=True), CARRIED[name]
    state = {"centre": torch.zeros(4), "data": loop.loader.dataset.tensors[0]}

    def forward(x):
        return loop.model(UNFOLLOWED[before](x) - state["centre"])

    loop.refuses(cause, forward, lambda x, y: carry(state, x))


def test_a_batch_of_one_record_may_bring_its_own_values():
    widths = itertools.count(1)

    def collate(rows):
        x, y = default_collate(rows)
        return x[:, None].repeat(1, next(widths), 1), y

    def forward(x):
        pooled = torch.zeros(len(x), 4)
        for row in range(len(x)):
            pooled[row] = (x[row] * torch.arange(x.shape[1])[:, None]).sum(0)
        return loop.model(pooled)

    loop = Loop(alone=True, collate=collate)
    loop.train(forward, lambda x, y: x.sum().item())


def test_a_loss_that_was_read_may_not_scale_a_later_record():
    loop, seen = Loop(alone=True), []

    def criterion(out, y):
        seen.append((loss := F.cross_entropy(out, y)).item())
        return loss / sum(seen)

    loop.criterion = criterion
    loop.refuses("new since", charges=0)


def test_a_ghost_gradient_is_paired_with_the_input_of_its_own_call():
    def summed(second):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 2, 1), nn.Flatten())
        loop = Loop(net, mode="ghost").train(lambda x: (net(x), second and net(1 - x))[0], steps=1)
        return loop.optimizer.params[0].summed_grad.tolist()

    assert summed(True) == summed(False)


@pytest.mark.parametrize("mode", ["hooks", "ghost", "ew"])
@pytest.mark.parametrize("how", ["read", "backward"])
@pytest.mark.parametrize("then", ["end of pass", "new pass", "make_private"])
def test_the_only_step_of_a_pass_may_not_be_skipped(then, how, mode):
    loop = Loop(mode=mode)
    batches = iter(loop.loader) if then == "end of pass" else None
    x, y = next(batches or iter(loop.loader))
    loss = loop.criterion(loop.model(x), y)
    loss.backward() if how == "backward" else bool(loss.detach().isfinite())
    loop.optimizer.zero_grad()
    if then == "make_private":
        loop = Loop(loop.model.to_standard_module(), budget=loop.ledger, mode=mode)
    with pytest.raises(UnaccountableLoop, match="never stepped on"):
        next(batches or iter(loop.loader))


def test_a_batch_is_watched_though_its_iterator_is_gone():
    loop = Loop()
    x, y = next(iter(loop.loader))
    loss = F.cross_entropy(loop.model(x) - loop.loader.dataset.tensors[0].mean(), y)
    with pytest.raises(UnaccountableLoop, match="data set itself"):
        loss.backward()


def test_a_forward_pass_with_no_step_leaves_no_mode_behind():
    loop = Loop()
    loop.model(next(iter(loop.loader))[0])
    assert not torch._C._len_torch_function_stack()


def test_a_learning_rate_may_not_be_a_result_of_the_batch():
    loop = Loop()
    loop.refuses(
        "learning rate", None, lambda x, _: loop.optimizer.param_groups[0].update(lr=x.std())
    )


def test_a_pass_that_is_not_for_training_may_read_its_losses():
    loop = Loop()
    for training in True, False:
        with torch.set_grad_enabled(not training):
            [loop.model.train(training)(x).sum().item() for x, _ in loop.loader]
        loop.model.train()
        loop.train(steps=1)


@BOTH
def test_a_grad_scaler_is_refused_before_any_charge(alone):
    loop, scaler = Loop(alone=alone), torch.amp.GradScaler("cpu", enabled=False)
    loop.criterion = lambda out, y: scaler.scale(F.cross_entropy(out, y))
    loop.train(steps=1)
    scaler = torch.amp.GradScaler("cpu")
    loop.refuses("GradScaler")


RAW = {
    "grad_sample": ("hooks", lambda loop: loop.net.bias.grad_sample),
    "grad_samples": ("hooks", lambda loop: loop.optimizer.grad_samples[0]),
    "summed_grad": ("hooks", lambda loop: loop.net.bias.summed_grad),
    "ghost sum": ("ghost", lambda loop: loop.net.bias.summed_grad),
    "norms": ("ghost", lambda loop: loop.model.per_sample_gradient_norms),
}


@pytest.mark.parametrize("as_number", [False, True])
@pytest.mark.parametrize("name", RAW)
def test_what_opacus_keeps_with_no_noise_cannot_steer_the_next_batch(name, as_number):
    (mode, raw), scales = RAW[name], [1.0]
    loop, read = Loop(mode=mode), float if as_number else torch.clone
    steps = lambda x: loop.model(x * scales[-1]), lambda *_: scales.append(read(raw(loop).norm()))
    loop.refuses("new since" if as_number else "another batch", *steps)


@pytest.mark.parametrize("copied", [False, True])
def test_a_new_clip_in_a_later_make_private_must_be_declared_public(copied):
    def again(loop, clip):
        net = loop.model.to_standard_module()
        net = copy.deepcopy(net) if copied else net
        return Loop(net, data=loop.loader.dataset, budget=loop.ledger, clip=clip)

    loop = again(Loop().train(steps=1), declare_public(0.5625)).train(steps=1)
    loop = again(loop, 1.0).train(steps=1)
    again(loop, 0.8125).refuses("changed by hand", charges=3)


@pytest.mark.parametrize("records", ["same", "subset", "same tensors", "list"])
@pytest.mark.parametrize("how", ["deep copy", "loaded", "pickled"])
def test_a_new_budget_is_refused_for_a_copy_that_may_hold_an_earlier_spend(how, records):
    data, shared = TensorDataset(X.clone(), Y.clone()), nn.Linear(4, 2)
    data = [(x.clone(), int(y)) for x, y in data] if records == "list" else data
    first = Loop(copy.deepcopy(shared), data=Subset(data, range(8)), budget=BUDGET).train(steps=1)
    for mean, trained in zip(shared.parameters(), first.net.parameters(), strict=True):
        mean.data = (mean.data + trained.data) / 2

    def copied():
        if how != "loaded":
            return copy.deepcopy(shared) if how == "deep copy" else ModuleValidator.fix(shared)
        (local := nn.Linear(4, 2)).load_state_dict(shared.state_dict())
        return local

    Loop(copied(), data=Subset(data, range(8, RECORDS)), budget=BUDGET).train(steps=1)
    data = Subset(data, [0, 7]) if records == "subset" else data
    data = TensorDataset(*data.tensors) if records == "same tensors" else data
    data = Subset(data, range(2))
    with pytest.raises(UnaccountableLoop, match="same Ledger"):
        Loop(copied(), data=data, budget=BUDGET).train()
    late = Loop(data=data, budget=BUDGET)
    late.net.load_state_dict(shared.state_dict())
    late.refuses("same Ledger", charges=0)
    assert Loop(copied(), data=data, budget=first.ledger).train(steps=1).ledger.charges == 2


def test_each_model_of_a_search_states_its_own_run():
    data, template = TensorDataset(X.clone(), Y.clone()), nn.Linear(4, 2)

    def pretrained():
        net = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2))
        net[0].load_state_dict(template.state_dict())
        return net

    makers = pretrained, lambda: copy.deepcopy(template), lambda: copy.deepcopy(nn.Linear(4, 2))
    makers += (lambda: ModuleValidator.fix(nn.Linear(4, 2)),)
    for clip, make in enumerate(2 * makers, 1):
        assert Loop(make(), data=data, budget=BUDGET, clip=clip).train(steps=1).ledger.charges == 1


@pytest.mark.parametrize("opened_again", [False, True])
def test_any_model_on_a_ledger_inherits_the_guard_on_constants(opened_again, tmp_path):
    ledger, means = Ledger(BUDGET, path=tmp_path / "ledger"), []
    Loop(budget=ledger).train(after=lambda x, y: means.append(x.mean().item()), steps=1)
    loop = Loop(budget=Ledger.open(ledger.path) if opened_again else ledger)
    loop.refuses("new since", lambda x: loop.model(x - means[0]))


class Jittered(TensorDataset):
    own = np.random.RandomState(0)

    def __getitem__(self, index):
        torch.rand(1), np.random.rand(), random.random(), self.own.rand()  # noqa: NPY002
        return super().__getitem__(index)


@pytest.mark.parametrize("after", ["fetch", "step", "backward", "forward", "break"])
def test_no_generators_state_shows_the_size_of_a_batch(after):
    def positions():
        of_torch = torch.get_rng_state().numpy().view(np.uint64)[2]
        of_numpy = np.random.get_state()[2], Jittered.own.get_state()[2]  # noqa: NPY002
        return of_torch, *of_numpy, random.getstate()[1][-1]

    loop = Loop(nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), data=Jittered(X, Y))
    batches = iter(loop.loader)
    x, y = next(batches)
    if after != "fetch":
        loss = F.cross_entropy(loop.model(x), y)
        Jittered.own.rand(len(x))
    if after == "step":
        loss.backward(), loop.optimizer.step()
    elif after == "break":
        del batches
    elif after != "fetch":
        with pytest.raises(UnaccountableLoop):
            loss.sqrt().backward() if after == "backward" else loop.net[1].bias.data.add_(x[0, 0])
    found = positions()
    generators.reseed()
    assert found == positions()


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.last = nn.Linear(4, 2), torch.zeros(1)

    def forward(self, x):
        self.last = x.detach()
        return self.head(x)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_that_opacus_lets_go_of_or_that_is_scripted_keeps_no_batch():
    loop = Loop(Keeper()).train(steps=1)
    net = loop.model.to_standard_module()
    assert net.last.tolist() == [0]
    with torch.no_grad():
        net(next(iter(loop.loader))[0])
    torch.jit.save(scripted := torch.jit.script(net), file := io.BytesIO())
    assert X[0].numpy().tobytes() not in file.getvalue()
    torch.testing.assert_close(scripted(X), net(X))


@pytest.mark.parametrize("tracks", [False, True])
def test_batch_norm_outside_the_model_is_refused(tracks):
    loop, norm = Loop(), nn.BatchNorm1d(4, affine=False, track_running_stats=tracks)
    loop.refuses("batch norm", lambda x: loop.model(norm(x)), charges=0)


@pytest.mark.parametrize("share", [np.asarray, lambda x: torch.from_dlpack(torch.to_dlpack(x))])
def test_a_metric_cannot_write_to_what_the_backward_pass_needs(share):
    x, _ = next(iter(Loop().loader))
    share(x)[:] = 0
    assert x.tolist() == X.tolist()


def test_mixed_values_may_not_replace_a_layers_input_before_the_backward_pass():
    loop = Loop()
    loop.refuses("in place", lambda x: (loop.model(x), x.data.sub_(x.mean(0)))[0], charges=0)


@pytest.mark.parametrize("mode", ["hooks", "ew"])
def test_public_rows_are_not_paired_with_records_by_their_place(mode):
    loop = Loop(mode=mode)
    loop.criterion = lambda out, y: F.cross_entropy(out, y) + loop.model(-X.clone()).mean()
    with pytest.raises(UnaccountableLoop, match="differs from row to row"):
        loop.train()


def test_a_penalty_that_opacus_drops_gives_a_warning():
    loop = Loop()
    loop.criterion = lambda out, y: F.cross_entropy(out, y) + loop.net.weight.square().sum()
    with pytest.warns(UserWarning, match="weight_decay"):
        loop.train()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_not_hide_its_blocks_backward_code(reentrant):
    loop = Loop()

    def forward(x):
        return checkpoint(torch.tanh, loop.model(x), use_reentrant=reentrant)

    if reentrant:
        loop.refuses("use_reentrant=False", forward, charges=0)
    else:
        assert loop.train(forward).ledger.charges == 2


class Sized(nn.Linear):
    def forward(self, x):
        self.rows, self.hidden = len(x), torch.zeros(len(x), 2)
        return super().forward(x)


def test_a_saved_model_keeps_no_size_of_a_batch():
    loop = Loop(nn.Sequential(Sized(4, 2).requires_grad_(False), nn.Linear(2, 2)))
    loop.net[0].rows = 1
    loop.train().net[0].threshold = 0.5
    for saved in copy.deepcopy(loop.net)[0], loop.model.to_standard_module()[0]:
        assert (saved.rows, saved.hidden, saved.threshold) == (1, None, 0.5)


def test_another_clients_charges_do_not_cover_a_checkpoints_steps():
    ledger, loop = Ledger(BUDGET, 2), Loop()
    for _ in range(3):
        ledger.charge(0, Gaussian(noise_multiplier=9))
    loop.optimizer._accountant.history = [(5.0, 1.0, 2)]
    meter = following.FOLLOWED[loop.net].meter
    meter.payer = meter.payer._replace(ledger=ledger, client=1)
    loop.refuses("2 earlier steps", charges=0)


def test_a_model_does_not_bring_one_ledger_to_anothers_records():
    north = Loop().train(steps=1)
    south = Loop(north.model.to_standard_module()).train(steps=1)
    model, optimizer, loader = PrivacyEngine().make_private(
        module=(net := south.model.to_standard_module()),
        optimizer=torch.optim.SGD(net.parameters(), lr=0.1),
        data_loader=DataLoader(north.loader.dataset, batch_size=RECORDS),
        noise_multiplier=5.0,
        max_grad_norm=1.0,
    )
    x, y = next(iter(loader))
    F.cross_entropy(model(x), y).backward()
    with pytest.raises(UnaccountableLoop, match="not charged"):
        optimizer.step()


def test_a_mean_over_class_weights_is_refused():
    loop = Loop()
    loop.criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]))
    loop.refuses("class weights", charges=0)


def test_a_data_set_may_not_be_joined_to_its_own_augmentation():
    class Flipped(torch.utils.data.Dataset):
        def __init__(self, inner):
            self.inner = inner

        def __len__(self):
            return len(self.inner)

        def __getitem__(self, index):
            return -self.inner[index][0], self.inner[index][1]

    data = TensorDataset(X.clone(), Y.clone())
    Loop(data=Subset(data, range(6)) + Flipped(Subset(data, range(6, RECORDS))))
    with pytest.raises(UnaccountableLoop, match="more than once"):
        Loop(data=data + Flipped(data))


def test_an_exported_model_keeps_no_example_record():
    loop = Loop().train(steps=1)
    record = loop.loader.dataset[0][0][None]
    program = torch.export.export(loop.model.to_standard_module(), (record,))
    (kept,), _ = program.example_inputs
    assert kept.untyped_storage().nbytes() == record.nbytes and not kept.any()


def test_an_engine_does_not_go_on_with_a_copy_that_has_no_budget():
    loop, engine = Loop().train(steps=1), PrivacyEngine()
    engine.accountant, net = (
        loop.optimizer._accountant,
        copy.deepcopy(loop.model.to_standard_module()),
    )
    model, optimizer, _ = engine.make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=0.1),
        data_loader=DataLoader(loop.loader.dataset, batch_size=RECORDS),
        noise_multiplier=5.0,
        max_grad_norm=1.0,
    )
    F.cross_entropy(model(X), Y).backward()
    with pytest.raises(UnaccountableLoop, match="not charged"):
        optimizer.step()


def test_a_record_may_not_give_a_layer_several_rows():
    loop = Loop(alone=True)

    def forward(x):
        return loop.model(x) + loop.model(x.T.expand(4, 4)).sum(0)

    loop.refuses("one row per record", forward, charges=0)


def test_a_weight_that_is_expanded_to_the_batch_may_not_carry_its_size():
    loop = Loop(data=TensorDataset(X.repeat(8, 1).clone(), Y.repeat(8)))
    loop.loader.batch_sampler.sample_rate = 0.5

    def weighted(out, _):
        weights = torch.tensor([1.0, 3.0]).expand_as(out)
        return (weights / weights.sum() * out.square()).mean()

    loop.criterion = weighted
    with pytest.raises(UnaccountableLoop, match="size"):
        loop.train(steps=30)


@pytest.mark.parametrize("how", [torch.autograd.backward, torch.autograd.grad])
def test_another_backward_pass_does_not_join_the_private_rows(how):
    loop = Loop()

    def criterion(out, y):
        private = F.cross_entropy(out, y)
        public = F.cross_entropy(loop.model(-X[:5].clone()), Y[:5].clone())
        how(public, inputs=list(loop.net.parameters()))
        return private

    loop.criterion = criterion
    loop.refuses("another backward pass", charges=0)


def test_no_size_is_saved_though_the_batchs_iterator_is_gone():
    loop = Loop(nn.Sequential(Sized(4, 2).requires_grad_(False), nn.Linear(2, 2)))
    loop.model(next(iter(loop.loader))[0])
    assert copy.deepcopy(loop.net)[0].rows is None


def test_a_step_does_not_release_the_sum_that_another_optimizer_left_open():
    first = Loop(alone=True)
    _, optimizer, loader = PrivacyEngine().make_private(
        module=first.model,
        optimizer=torch.optim.SGD(first.net.parameters(), lr=0.1),
        data_loader=DataLoader(TensorDataset(-X, Y.clone()), batch_size=RECORDS),
        noise_multiplier=5.0,
        max_grad_norm=1.0,
    )
    ledger = attach_budget(optimizer, loader, Ledger(BUDGET))

    def step(optimizer, loader):
        x, y = next(iter(loader))
        F.cross_entropy(first.model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(first.optimizer, first.loader)
    with pytest.raises(UnaccountableLoop, match="part of its sum"):
        step(optimizer, loader)
    assert ledger.charges == 0


EDITS = {
    "through data": lambda tensor: tensor.data.mul_(2),
    "assigned to data": lambda tensor: setattr(tensor, "data", 2 * tensor.data),
    "foreach": lambda tensor: torch._foreach_mul_([tensor], 2),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["grad_sample", "grad", "summed_grad"])
def test_a_gradient_with_no_noise_may_not_be_edited(name, edit):
    loop = Loop(mode="ghost" if name == "grad" else "hooks", alone=name == "summed_grad")
    with pytest.raises(UnaccountableLoop, match="changed"):
        for x, y in loop.loader:
            loop.optimizer.zero_grad()
            loop.criterion(loop.model(x), y).backward()
            if (gradient := getattr(loop.net.bias, name)) is not None:
                EDITS[edit](gradient)
            loop.optimizer.step()
    assert loop.ledger.charges == 0


def test_clipping_may_not_be_replaced():
    loop = Loop()
    clip = loop.optimizer.clip_and_accumulate
    loop.optimizer.clip_and_accumulate = lambda: clip()
    loop.refuses("has been replaced", charges=0)


def test_a_checkpoint_does_not_bring_back_a_known_seed():
    def summed():
        torch.manual_seed(0)
        loop = Loop()

        def forward(x):
            hidden = loop.model(x)
            torch.manual_seed(0)
            return checkpoint(F.dropout, hidden, use_reentrant=False)

        loop.criterion = lambda out, _: out.sum(1).mean()
        return loop.train(forward, steps=1).net.weight.summed_grad.tolist()

    assert summed() != summed()


def test_a_function_of_the_size_is_found_over_models_that_take_one_step_each():
    ledger = Ledger(BUDGET)
    with pytest.raises(UnaccountableLoop, match="size"):
        for size in range(9, RECORDS):
            loop = Loop(data=TensorDataset(X[:size].clone(), Y[:size].clone()), budget=ledger)
            loop.criterion = lambda out, y: F.cross_entropy(out, y) * len(y) ** 0.5
            loop.train(steps=1)


def test_a_module_that_is_declared_public_is_saved_without_its_last_batch():
    loop, teacher = Loop(), declare_public(Keeper().requires_grad_(False))
    loop.train(lambda x: loop.model(x) + teacher(x))
    assert copy.deepcopy(teacher).last.tolist() == [0]


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("how", ["export", "trace"])
def test_a_private_batch_is_no_example_input(how):
    loop, batches = Loop(), []
    net = loop.train(after=lambda x, y: batches.append(x)).model.to_standard_module()
    with pytest.raises(UnaccountableLoop, match="size of this private batch"):
        (torch.export.export if how == "export" else torch.jit.trace)(net, (batches[0],))


def test_a_sum_over_the_square_of_the_size_is_no_mean():
    ledger = Ledger(BUDGET)
    with pytest.raises(UnaccountableLoop, match="size"):
        for size in 9, 10:
            loop = Loop(data=TensorDataset(X[:size].clone(), Y[:size].clone()), budget=ledger)
            loop.criterion = lambda out, y: out.square().sum() / len(y) ** 2
            loop.train(steps=1)


def test_a_public_count_does_not_go_with_a_delta_from_the_true_one():
    net = nn.Linear(4, 2)
    _, optimizer, loader = PrivacyEngine().make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=0.1),
        data_loader=DataLoader(TensorDataset(X, Y), batch_size=4),
        noise_multiplier=5.0,
        max_grad_norm=1.0,
    )
    size = {"records": 12, "batch_size": 4}
    with pytest.raises(UnaccountableLoop, match="delta follows"):
        attach_budget(optimizer, loader, Budget(epsilon=1, delta=0.01 / RECORDS), **size)
    attach_budget(optimizer, loader, Budget(epsilon=1, delta=0.01 / 12), **size)


def test_clients_may_not_share_records_through_two_data_sets():
    ledger, x, y = Ledger(BUDGET, 2), torch.randn(40, 4), torch.zeros(40).long()

    def attach(client, rows):
        net = nn.Linear(4, 2)
        _, optimizer, loader = PrivacyEngine().make_private(
            module=net,
            optimizer=torch.optim.SGD(net.parameters(), lr=0.1),
            data_loader=DataLoader(Subset(TensorDataset(x, y), rows), batch_size=4),
            noise_multiplier=5.0,
            max_grad_norm=1.0,
        )
        attach_budget(optimizer, loader, ledger, client)

    attach(0, range(20))
    attach(1, range(20, 40))
    with pytest.raises(UnaccountableLoop, match="same records"):
        attach(1, range(19, 40))


def test_training_does_not_go_on_after_a_record_fails_to_load():
    class Faulty(TensorDataset):
        fails = False

        def __getitem__(self, index):
            if self.fails:
                raise OSError("truncated")
            return super().__getitem__(index)

    loop = Loop(data=(data := Faulty(X.clone(), Y.clone()))).train(steps=1)
    data.fails = True
    with pytest.raises(OSError, match="truncated"):
        loop.train()
    data.fails = False
    loop.refuses("failed to load")


def test_a_custom_backward_must_use_its_gradient():
    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(context, out):
            context.save_for_backward(out)
            return out.square() / 2

        @staticmethod
        def backward(context, _):
            return context.saved_tensors[0] * 1

    loop = Loop()
    loop.criterion = lambda out, _: Halved.apply(out).mean()
    with pytest.raises(UnaccountableLoop, match="custom backward"):
        loop.train()


def test_no_size_is_saved_from_a_forward_pass_after_the_step():
    loop = Loop(nn.Sequential(Sized(4, 2).requires_grad_(False), nn.Linear(2, 2)))
    loop.train(after=torch.no_grad()(lambda x, _: loop.model(x)))
    assert copy.deepcopy(loop.net)[0].rows is None
