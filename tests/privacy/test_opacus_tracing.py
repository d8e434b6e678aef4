"""The bridge admits models and losses that keep records apart, and refuses the others."""

import copy
import functools
import io
import math
from collections import UserDict
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from opacus import PrivacyEngine
from opacus.layers import DPGRU, DPLSTM, DPMultiheadAttention
from opacus.utils.batch_memory_manager import BatchMemoryManager, wrap_data_loader
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from privacy import Budget, Ledger, UnaccountableLoop
from privacy.opacus_bridge import attach_budget, dispatch, losses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RECORDS, CLIP = 13, 0.01
_SEEDED = torch.Generator().manual_seed(0)
VECTORS, IMAGES, SEQUENCES = (
    torch.randn(RECORDS, *shape, generator=_SEEDED) for shape in [(4,), (2, 6, 6), (5, 4)]
)
TOKENS = torch.randint(1, 9, (RECORDS, 5), generator=_SEEDED).tril(2)  # Padded with zeros.
OUTLYING = torch.cat([VECTORS[:-1], torch.full((1, 4), 1e3)])
LABELS, WEIGHTS = torch.arange(RECORDS) % 2, torch.tensor([1.0, 9.0])


@pytest.fixture(scope="module", autouse=True)
def _bridge_in_place():
    Loop()  # Later calls of attach_budget need not search for their model.


class Net(nn.Module):
    """`forward(x, *layers)`, and then a linear head."""

    def __init__(self, forward=lambda x: x, *layers, width=4):
        super().__init__()
        self.run, self.layers, self.head = forward, nn.ModuleList(layers), nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.run(x, *self.layers))


class Loop:
    """Each step takes all the records, unless a smaller batch size is given."""

    def __init__(
        self, model=None, x=VECTORS, *, trains=None, alone=False, loader=(), count=None, **options
    ):
        self.net = model or Net()
        data = TensorDataset(x, LABELS[: len(x)])
        self.model, self.optimizer, *self.ghost, self.loader = PrivacyEngine(
            accountant="rdp"
        ).make_private(
            module=self.net,
            optimizer=torch.optim.SGD((trains or self.net).parameters(), lr=0.1),
            data_loader=DataLoader(data, **{"batch_size": len(x), **dict(loader)}),
            noise_multiplier=5.0,
            max_grad_norm=CLIP,
            **options,
        )
        self.net = self.model if options.get("grad_sample_mode") == "ew" else self.net
        self.ledger = Ledger(Budget(epsilon=50, delta=1e-5))
        size = {"records": count, "batch_size": count}
        attach_budget(self.optimizer, self.loader, self.ledger, **size)
        if alone:
            self.loader = wrap_data_loader(
                data_loader=self.loader, max_batch_size=1, optimizer=self.optimizer
            )

    def train(self, loss=F.cross_entropy, loader=None):
        """One pass. Returns the last clipped sum."""
        for x, y in loader or self.loader:
            self.optimizer.zero_grad()
            (self.ghost[0] if self.ghost else loss)(self.net(x), y).backward()
            self.optimizer.step()
        return torch.cat([p.summed_grad.flatten() for p in self.optimizer.params])

    def refuses(self, cause, *args):
        before = copy.deepcopy(self.net.state_dict())
        with pytest.raises(UnaccountableLoop, match=cause):
            self.train(*args)
        torch.testing.assert_close(self.net.state_dict(), before, rtol=0, atol=0)
        assert self.ledger.charges == 0


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def frozen(layer):
    return layer.requires_grad_(False)


def residual(x, first, norm, second):
    h = F.relu(norm(first(x)))
    h = second(F.pad(h, (1, 1, 1, 1), mode="reflect")) + h
    h += x.mean(1, keepdim=True)
    return F.adaptive_avg_pool2d(F.max_pool2d(F.interpolate(h, scale_factor=2), 2), 1).flatten(1)


def masked_mean(x, embedding, position):
    places = torch.arange(x.size(1)).repeat(len(x), 1)
    mask = (x != 0).unsqueeze(-1)
    return ((embedding(x) + position(places)) * mask).sum(1) / mask.sum(1).clamp(min=1)


def attention(x, project, norm):
    q, k, v = project(x).view(x.size(0), 5, 3, 2, 2).permute(2, 0, 3, 1, 4)
    by_hand = (torch.einsum("nhid,nhjd->nhij", q, k) / math.sqrt(2)).softmax(-1) @ v
    h = by_hand + F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return norm(h.transpose(1, 2).reshape(x.shape) + x)[:, 0]


def activations(x):
    kinds = nn.GELU, nn.SiLU, nn.ELU, nn.SELU, nn.CELU, nn.Mish, nn.Softplus, nn.LeakyReLU
    kinds += nn.Hardswish, nn.Hardsigmoid, nn.ReLU6, nn.LogSigmoid, nn.Softsign, nn.Tanh
    h = sum(kind()(x) for kind in kinds)
    h[h > 9] = 0
    return F.normalize(h)


def chain(*layers, width=4):
    return Net(lambda x, body: body(x), nn.Sequential(*layers), width=width)


APART_MODELS = {
    "residual": (
        IMAGES,
        lambda: Net(
            residual, nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3)
        ),
    ),
    "instance norm": (
        IMAGES,
        lambda: chain(nn.InstanceNorm2d(2, affine=True), nn.AvgPool2d(3), nn.Flatten(), width=8),
    ),
    "spectrum of windows": (
        SEQUENCES,
        lambda: Net(lambda x: torch.fft.rfft(x.tril().unfold(1, 2, 1)).abs().sum((1, 3))),
    ),
    "conv1d": (SEQUENCES, lambda: chain(nn.Conv1d(5, 4, 2), nn.MaxPool1d(3), nn.Flatten())),
    "pooled tokens": (
        TOKENS,
        lambda: Net(
            lambda x, embed: F.adaptive_avg_pool1d(embed(x).mT, 1).squeeze(2), nn.Embedding(9, 4)
        ),
    ),
    "pooled channels last": (
        IMAGES,
        lambda: Net(lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).flatten(1), width=6),
    ),
    "fixed batch norm": (VECTORS, lambda: chain(frozen(nn.BatchNorm1d(4)).eval())),
    "activations": (VECTORS, lambda: chain(nn.Linear(4, 4), nn.PReLU(), nn.RMSNorm(4))),
    "more activations": (VECTORS, lambda: Net(activations)),
    "embeddings": (TOKENS, lambda: Net(masked_mean, nn.Embedding(9, 4), nn.Embedding(5, 4))),
    "attention": (SEQUENCES, lambda: Net(attention, nn.Linear(4, 12), nn.LayerNorm(4))),
    "multihead": (
        SEQUENCES,
        lambda: Net(
            lambda x, a: a(x, x, x)[0].mean(1), DPMultiheadAttention(4, 2, batch_first=True)
        ),
    ),
    "frozen transformer": (
        SEQUENCES,
        lambda: chain(
            frozen(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval(),
            nn.Flatten(),
            width=20,
        ),
    ),
    "lstm": (
        SEQUENCES,
        lambda: Net(
            lambda x, lstm: lstm(x)[0][:, -1], DPLSTM(4, 2, 2, batch_first=True, bidirectional=True)
        ),
    ),
    "gru": (SEQUENCES, lambda: Net(lambda x, gru: gru(x)[1][-1], DPGRU(4, 4, batch_first=True))),
}
APART_LOSSES = {
    "smoothed": lambda o, y: F.cross_entropy(o, y, label_smoothing=0.1),
    "soft labels": lambda o, y: F.cross_entropy(o, F.one_hot(y, 2).float()),
    "weighted": lambda o, y: F.cross_entropy(o, y, WEIGHTS, reduction="none").mean(),
    "looked up": lambda o, y: (WEIGHTS[y] * each(o, y)).mean(),
    "by hand": lambda o, y: -o.log_softmax(1)[torch.arange(len(y)), y].sum() / len(y),
    "gathered": lambda o, y: -o.log_softmax(1).gather(1, y[:, None]).mean(),
    "binary": lambda o, y: nn.BCEWithLogitsLoss(pos_weight=WEIGHTS[1])(o[:, 0], y.float()),
    "probability": lambda o, y: F.binary_cross_entropy(o[:, :1].sigmoid(), y.float().unsqueeze(1)),
    "two terms": lambda o, y: F.mse_loss(o[:, 0], y.float()) + 0.1 * F.l1_loss(o[:, 1], y.float()),
    "huber": lambda o, y: F.huber_loss(o[:, 0], y.float()) / 2,
    "kl": lambda o, y: F.kl_div(o.log_softmax(1), F.one_hot(y, 2).float(), reduction="batchmean"),
    "margin": F.multi_margin_loss,
    "several labels": lambda o, y: F.multilabel_margin_loss(o, torch.stack([y, y * 0 - 1], 1)),
    "triplet": lambda o, y: F.triplet_margin_loss(o, F.one_hot(y, 2).float(), -o, margin=9),
    "normal": lambda o, y: -torch.distributions.Normal(o[:, 0], 1.0).log_prob(y).mean(),
    "categorical": lambda o, y: -torch.distributions.Categorical(logits=o).log_prob(y).mean(),
    "rrelu": lambda o, y: F.cross_entropy(F.rrelu(o), y),
    "tokens": lambda o, y: F.cross_entropy(
        o[:, None].expand(-1, 3, 2).reshape(-1, 2), y[:, None].repeat(1, 3).view(-1)
    ),
    "classes first": lambda o, y: F.cross_entropy(o[..., None], y[:, None]),
}
MIXING_LOSSES = {
    "cox": lambda o, y: -((o[:, 0] - o[:, 0].logcumsumexp(0)) * y).mean(),
    "class weights": lambda o, y: F.cross_entropy(o, y, WEIGHTS),
    "padding": lambda o, y: F.cross_entropy(o, y - 100 * (y == 0)),
    "token mean": lambda o, y: (each(o, y) * y).sum() / (y > 0).sum(),
    "selected": lambda o, y: each(o, y)[y == 1].mean(),
    "pos_weight": lambda o, y: F.binary_cross_entropy_with_logits(
        o[:, 0], y.float(), pos_weight=(y == 0).sum() / y.sum()
    ),
    "copied": lambda o, y: torch.tensor(y.sum()) * each(o, y).mean(),
    "listed": lambda o, y: torch.tensor([y.sum(), y.max()])[0] * each(o, y).mean(),
    "listed floats": lambda o, y: torch.tensor([y.float().mean()])[0] * each(o, y).mean(),
    "item": lambda o, y: y.sum().item() * each(o, y).mean(),
    "numpy": lambda o, y: (torch.from_numpy(y.numpy() / y.numpy().sum()) * each(o, y)).mean(),
    "list": lambda o, y: sum(y.tolist()) * each(o, y).mean(),
    "length of a mask": lambda o, y: len(y[y == 1]) * each(o, y).mean(),
    "byte mask": lambda o, y: len(y[y.byte()]) * each(o, y).mean(),
    "sparse": lambda o, y: len(y.to_sparse().values()) * each(o, y).mean(),
    "dlpack": lambda o, y: int(np.from_dlpack(y).sum()) * each(o, y).mean(),
    "storage": lambda o, y: sum(y.untyped_storage().tolist()) * each(o, y).mean(),
    "formatted": lambda o, y: int(f"{y.sum()}") * each(o, y).mean(),
    "printed": lambda o, y: str(y).count("1") * each(o, y).mean(),
    "written": lambda o, y: torch.zeros(1).add_(y.sum())[0] * each(o, y).mean(),
    "written to a view": lambda o, y: (y[:].copy_(y.flip(0)), F.cross_entropy(o, y))[1],
    "longer table": lambda o, y: (
        each(o, y) * torch.ones(99, 2).cumsum(0).gather(1, y[:, None])[:, 0]
    ).mean(),
    "diagonal": lambda o, y: o.repeat(1, 9)[(r := torch.arange(len(y))), r].mean(),
    "first row": lambda o, y: F.cross_entropy(o.scatter(1, torch.tensor([[0]]), -9.0), y),
    "root": lambda o, y: F.mse_loss(o[:, 0], y.float()).sqrt(),
    "product": lambda o, y: each(o, y).mean() * o.mean(),
    "broadcast": lambda o, y: F.mse_loss(o[:, :1], y.float()),
    "contrastive": lambda o, y: F.cross_entropy(o @ o.T, torch.arange(len(y))),
    "hardest": lambda o, y: each(o, y).topk(5).values.mean(),
    "size": lambda o, y: (each(o, y) / len(y)).mean(),
    "size twice": lambda o, y: each(o, y).sum() / len(y) / len(y),
    "numel": lambda o, y: each(o, y).mean() / torch.numel(y),
    "norm": lambda o, y: F.pairwise_distance(o.T, -o.T).mean(),
}
MIXING_MODELS = {
    "centred": lambda x: x - x.mean(0),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "layer norm": lambda x: F.layer_norm(x, x.shape),
    "scaled": lambda x: x / x.abs().max(),
    "assigned to data": lambda x: (setattr(x, "data", x.data / x.data.abs().max()), x)[1],
    "softmax": lambda x: x.softmax(0),
    "triangle": lambda x: x.tril(),
    "spectrum": lambda x: torch.fft.fft(x, dim=0).abs(),
    "windows": lambda x: x.repeat(2, 1).unfold(0, 2, 2).sum(2),
    "mixup": lambda x: x + x[torch.arange(len(x)).roll(1)],
    "reshaped": lambda x: x.T.reshape(-1, 4),
    "unbatched convolution": lambda x: F.conv1d(x, torch.ones(len(x), len(x), 1)),
    "cut to the longest": lambda x: x[:, : (x > -9).sum(1).max()],
    "branch": lambda x: x if x.max() > 1 else -x,
}


def moved_by_one_record(x, make, loss=F.cross_entropy, **options):
    """In clip norms, the most that removing the last record moves the clipped sum."""
    sums = []
    for rows in x, x[:-1]:
        torch.manual_seed(0)
        sums.append(Loop(make(), rows, **options).train(loss))
    return float((sums[0] - sums[1]).norm()) / CLIP


@pytest.mark.parametrize("name", APART_MODELS)
def test_ordinary_models_train_and_one_record_moves_one_term(name):
    assert 0 < moved_by_one_record(*APART_MODELS[name]) < 1.001


@pytest.mark.parametrize("name", ["residual", "embeddings", "attention"])
def test_ordinary_models_train_with_ghost_clipping(name):
    assert 0 < moved_by_one_record(*APART_MODELS[name], grad_sample_mode="ghost") < 1.001


@pytest.mark.parametrize("name", APART_LOSSES)
def test_ordinary_losses_train_and_one_record_moves_one_term(name):
    assert 0 < moved_by_one_record(VECTORS, Net, APART_LOSSES[name]) < 1.001


def test_that_measure_sees_mixing_if_the_check_is_off(monkeypatch):
    monkeypatch.setattr(losses, "_check_terms", lambda *_: None)
    monkeypatch.setattr(dispatch, "_check_saved", lambda _: None)
    assert moved_by_one_record(OUTLYING, lambda: Net(lambda x: x - x.mean(0))) > 1.1


@pytest.mark.parametrize("name", sorted(MIXING_MODELS.keys() - {"batch norm"}))
def test_any_model_trains_on_batches_of_one_record(name):
    assert moved_by_one_record(OUTLYING, lambda: Net(MIXING_MODELS[name]), alone=True) < 1.001


@pytest.mark.parametrize("name", sorted(MIXING_LOSSES.keys() - {"hardest", "numpy", "sparse"}))
def test_any_loss_trains_on_batches_of_one_record(name):
    assert moved_by_one_record(OUTLYING, Net, MIXING_LOSSES[name], alone=True) < 1.001


@pytest.mark.parametrize("name", MIXING_LOSSES)
def test_losses_that_mix_records_are_refused(name):
    Loop().refuses("could change the gradients of the others", MIXING_LOSSES[name])


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
@pytest.mark.parametrize("name", MIXING_MODELS)
def test_models_that_mix_records_are_refused(name, mode):
    Loop(Net(MIXING_MODELS[name]), grad_sample_mode=mode).refuses("could change the gradients")


def through_data(x):
    buffer = torch.zeros(1)
    buffer.data = x
    return buffer


COPIES = {
    "data": through_data,
    "set_": lambda x: torch.zeros(1).set_(x),
    "dlpack": torch.from_dlpack,
    "subclass": lambda x: x.as_subclass(torch.Tensor),
    "Variable": torch.autograd.Variable,
    "Tensor": torch.Tensor,
    "FloatTensor": torch.FloatTensor,
    "tensor": torch.tensor,
    "asarray": lambda x: torch.asarray(x, copy=True),
    "Parameter": lambda x: nn.Parameter(x, requires_grad=False),
    "new_tensor": lambda x: x.new_tensor(x),
    "new": lambda x: torch.zeros(1).new(x),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_the_batch_cannot_mix_records_unseen(name):
    loop = Loop(Net(lambda x: x / COPIES[name](x).abs().max()))
    loop.refuses("could change the gradients")


@pytest.mark.parametrize(
    ("declared", "loss"),
    [
        ("mean", nn.CrossEntropyLoss(reduction="sum")),
        ("mean", lambda o, y: each(o, y).sum() / 20),
        ("mean", lambda o, y: each(o, y).mean() * len(y)),
        ("sum", F.cross_entropy),
        ("sum", lambda o, y: each(o, y).sum() / y.size(0)),
        ("sum", APART_LOSSES["kl"]),
        ("sum", APART_LOSSES["soft labels"]),
    ],
)
def test_a_reduction_other_than_the_declared_one_is_refused(declared, loss):
    loop = Loop(loss_reduction=declared)
    pieces = BatchMemoryManager(
        data_loader=loop.loader, max_physical_batch_size=7, optimizer=loop.optimizer
    )
    loop.refuses("same reduction", loss, pieces.__enter__())


def test_a_declared_sum_may_be_divided_by_a_constant():
    def loss(out, y):
        return each(out, y).sum() / RECORDS

    assert 0 < moved_by_one_record(VECTORS, Net, loss, loss_reduction="sum") < 1.001


@pytest.mark.parametrize(
    ("declared", "loss"),
    [
        ("mean", lambda terms, n: terms.sum() / RECORDS / n),
        ("mean", lambda terms, n: terms.mean() / RECORDS),
        ("mean", lambda terms, n: terms.sum() / (2 * RECORDS) / (3 * n)),
        ("sum", lambda terms, n: terms.sum() / RECORDS),
        ("sum", lambda terms, n: (terms * RECORDS).mean() * n),
    ],
)
def test_a_constant_may_equal_the_size_in_a_loop_that_counts(declared, loss):
    loop = Loop(loss_reduction=declared)
    for _ in range(2):
        loop.train(lambda o, y: loss(each(o, y), len(y)))
    assert loop.ledger.charges == 2


def test_another_function_of_the_batchs_size_is_refused_when_it_changes():
    loop = Loop()
    pieces = BatchMemoryManager(
        data_loader=loop.loader, max_physical_batch_size=7, optimizer=loop.optimizer
    )
    loop.refuses(
        "follows the size", lambda o, y: len(y) ** 0.5 * each(o, y).mean(), pieces.__enter__()
    )


@pytest.mark.parametrize(
    ("count", "divisor", "steps"),
    [(RECORDS + 1, lambda n: n, 0), (RECORDS, lambda n: n, 1), (RECORDS, math.sqrt, 1)],
)
def test_the_size_of_a_full_batch_cannot_pass_for_a_constant(count, divisor, steps):
    def loss(out, y):
        n = len(y)
        return each(out, y).sum() / divisor(n)

    loop = Loop(loss_reduction="sum", count=count)
    with pytest.raises(UnaccountableLoop, match="size"):
        loop.train(loss), loop.train(loss)
    assert loop.ledger.charges == steps


def test_a_full_batchs_size_is_found_out_if_it_divides_twice():
    def loss(out, y):
        n = len(y)
        return each(out, y).sum() / n / n

    loop = Loop(count=RECORDS)
    with pytest.raises(UnaccountableLoop, match="size"):
        loop.train(loss), loop.train(loss)


def test_a_full_batch_that_is_padded_to_test_its_constants_has_the_same_sum():
    loop = Loop(Net(lambda x: x.view(len(x), -1) / 3), loss_reduction="sum", count=RECORDS)
    loop.optimizer.param_groups[0]["lr"] = 0
    first, *later = (loop.train(lambda o, y: each(o, y).sum() / RECORDS) for _ in range(3))
    torch.testing.assert_close(later, [first, first])


def test_a_weight_may_change_from_one_epoch_to_the_next():
    loop = Loop(Net(lambda x: x.view(len(x), -1)))
    for weight in 0.3, 0.3, 0.7, 0.7:
        loop.train(lambda o, y, weight=weight: weight * F.cross_entropy(o, y))
    assert loop.ledger.charges == 4


def test_a_layer_that_also_sees_an_input_shared_by_all_records_is_refused():
    model = Net(lambda x, layer: layer(x) * layer(torch.ones(1, 4)), nn.Linear(4, 4))
    Loop(model).refuses("one row per record")


def test_statistics_of_an_earlier_batch_are_refused():
    means = []
    loop = Loop(Net(lambda x: x - means[0]))
    means += [x.mean(0) for x, _ in loop.loader]
    loop.refuses("another batch")


def test_other_data_of_the_same_size_is_refused():
    loop, other = Loop(), (VECTORS.clone(), LABELS.clone())
    loop.refuses("not from the batch", F.cross_entropy, (other for _ in loop.loader))
    loop = Loop(grad_sample_mode="ew")
    with pytest.raises(UnaccountableLoop, match="not from a loss"):
        for _ in loop.loader:
            F.cross_entropy(loop.model(other[0]), other[1]).backward()
            loop.optimizer.step()


class Tracker(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.mean = write, nn.Buffer(torch.zeros(4))

    def forward(self, x):
        self.write(self, x)
        return x


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(
    ("x", "layer"),
    [
        (VECTORS, lambda: frozen(nn.BatchNorm1d(4))),
        (VECTORS, lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False).eval()),
        (SEQUENCES, lambda: nn.InstanceNorm1d(5, track_running_stats=True)),
        (TOKENS, lambda: frozen(nn.Embedding(9, 4, max_norm=0.1))),
        (VECTORS, lambda: Tracker(lambda s, x: s.mean.lerp_(x.mean(0), 0.1))),
        (VECTORS, lambda: Tracker(lambda s, x: s.mean.data[:2].copy_(x[0, :2]))),
        (VECTORS, lambda: Tracker(lambda s, x: setattr(s, "mean", s.mean + x.mean(0)))),
        (VECTORS, lambda: Tracker(lambda s, x: setattr(s.mean, "data", x.mean(0)))),
        (VECTORS, lambda: Tracker(lambda s, x: s.mean.add_(x.sum().item()))),
        (
            SEQUENCES.mT,
            lambda: Tracker(lambda s, x: F.batch_norm(x, s.mean, s.mean + 1, training=True)),
        ),
    ],
)
def test_statistics_are_refused_before_they_are_written(x, layer, alone):
    Loop(chain(layer()), x, alone=alone).refuses("no noise")


@pytest.mark.parametrize("unfrozen_later", [False, True])
def test_a_second_optimizer_is_refused_and_finds_no_raw_gradient(unfrozen_later):
    body = nn.Linear(4, 4).requires_grad_(not unfrozen_later)
    model, before = chain(body), body.weight.detach().clone()
    loop = Loop(model, trains=model.head)
    body.requires_grad_(True)
    loop.train()
    assert body.weight.grad is None
    with pytest.raises(UnaccountableLoop, match="not charged"):
        torch.optim.Adam(body.parameters()).step()
    assert torch.equal(body.weight, before)


def test_a_parameter_outside_the_model_is_refused():
    temperature = nn.Parameter(torch.ones(()))
    Loop().refuses("outside the private model", lambda o, y: F.cross_entropy(o / temperature, y))
    assert temperature.grad is None


def test_private_batches_are_refused_after_opacus_lets_go():
    loop = Loop()
    model, (x, y) = loop.model.to_standard_module(), next(iter(loop.loader))
    with pytest.raises(UnaccountableLoop, match="let go"):
        F.cross_entropy(model(x), y).backward()


def packed(x, lstm, enforce_sorted=True):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1)
    return lstm(pack_padded_sequence(x, lengths, True, enforce_sorted))[1][0][0]


def sorted_and_back(x, lstm):
    order = (x[..., 0] > 0).sum(1).argsort(descending=True)
    return packed(x[order], lstm)[order.argsort()]


@pytest.mark.parametrize("pack", [sorted_and_back, lambda x, lstm: packed(x, lstm, False)])
def test_packed_sequences_need_batches_of_one_record(pack):
    def model():
        return Net(pack, DPLSTM(4, 4, batch_first=True))

    Loop(model(), SEQUENCES).refuses("max_physical_batch_size=1")
    assert 0 < moved_by_one_record(SEQUENCES, model, alone=True) < 1.001


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_function_gets_one_record_at_a_time(workers):
    def collate(rows):
        x, y = default_collate(rows)
        return x / x.abs().max(), y

    loader = {"collate_fn": collate, "num_workers": workers}
    assert 0 < moved_by_one_record(OUTLYING, Net, loader=loader) < 1.001


def test_padding_to_the_longest_needs_batches_of_one_record():
    def collate(rows):
        x, y = default_collate(rows)
        return x[:, : int((x > 0).sum(1).max())], y

    def model():
        return Net(masked_mean, nn.Embedding(9, 4), nn.Embedding(5, 4))

    loader = {"collate_fn": collate}
    Loop(model(), TOKENS, loader=loader).refuses("fixed length.*max_physical_batch_size=1")
    assert 0 < moved_by_one_record(TOKENS, model, loader=loader, alone=True) < 1.001


def clipped(gradient):
    return gradient / gradient.norm()


def quantised(tensor):
    scale = tensor.abs().max() if tensor.is_floating_point() and tensor.ndim else 1
    return tensor / scale * scale


def with_backward_code(where):
    layer = nn.Tanh()
    if where == "legacy hook":
        layer.register_backward_hook(lambda _, inputs, __: (clipped(inputs[0]),))
    elif where == "in place":
        layer.register_full_backward_hook(lambda _, given, __: (given[0].data.relu_(), None)[1])
    elif where == "layer outside the model":
        layer.register_full_backward_hook(lambda _, inputs, __: (clipped(inputs[0]),))

    def loss(out, y):
        if where == "node":
            out.grad_fn.register_prehook(lambda given: (clipped(given[0]), *given[1:]))
        elif where in ("tensor", "addend"):
            out.register_hook(clipped if where == "tensor" else lambda gradient: gradient + 1)
        elif where == "saved tensor":
            with torch.autograd.graph.saved_tensors_hooks(quantised, lambda each: each):
                return out.square().mean()
        return F.cross_entropy(layer(out), y)

    return loss


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "where",
    [
        "legacy hook",
        "layer outside the model",
        "in place",
        "node",
        "tensor",
        "addend",
        "saved tensor",
    ],
)
def test_backward_code_that_mixes_records_needs_batches_of_one(where):
    Loop().refuses("max_physical_batch_size=1", with_backward_code(where))
    if where != "in place":  # torch forbids that.
        assert moved_by_one_record(OUTLYING, Net, with_backward_code(where), alone=True) < 1.001


def test_a_batch_may_not_choose_between_its_losses():
    def both(out, y):
        return F.cross_entropy(out, y), out.square().mean()

    def guarded(out, y):
        total = sum(both(out, y))
        assert total.isfinite()
        return total

    def by_place(out, y, read):
        return (found := both(out, y))[read(torch.stack(found).argmax())]

    Loop().refuses("left out one of its losses", lambda out, y: max(both(out, y)))
    for read in int, torch.Tensor.item, lambda place: place:
        Loop().refuses("left out one", functools.partial(by_place, read=read))
    Loop().train(guarded)


ORDER = torch.arange(RECORDS).roll(1)
MOVES = {
    "index": lambda h: h[ORDER.tolist()],
    "index_select": lambda h: h.T.index_select(-1, ORDER).T,
    "gather": lambda h: h.gather(0, ORDER[:, None].expand_as(h)),
    "scatter": lambda h: torch.zeros_like(h).scatter(0, ORDER[:, None].expand_as(h), h),
    "assigned": lambda h: torch.zeros_like(h).index_put_((ORDER,), h),
    "flip": lambda h: h.flip(-2),
    "roll": lambda h: h.roll(1, 0),
    "sort": lambda h: h.sort(0).values,
}


@pytest.mark.parametrize("mode", ["hooks", "ghost"])
@pytest.mark.parametrize("name", MOVES)
def test_rows_may_not_move_between_layers(name, mode):
    model = Net(lambda x, layer: MOVES[name](layer(x)), nn.Linear(4, 4))
    Loop(model, grad_sample_mode=mode).refuses("could change the gradients")


HOLDERS = {
    "mapping": lambda x, y: UserDict(x=x, y=y),
    "object": SimpleNamespace,
    "slots": make_dataclass("Pair", ["x", "y"], frozen=True, slots=True),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_batch_is_followed_inside_any_container(name):
    def collate(rows):
        return HOLDERS[name](**dict(zip("xy", default_collate(rows), strict=True)))

    def pairs():
        return ((b.x, b.y) if hasattr(b, "x") else b.values() for b in loop.loader)

    loop = Loop(alone=True, loader={"collate_fn": collate})
    loop.train(loader=pairs())
    loop = Loop(alone=True, loader={"collate_fn": collate})
    temperature = nn.Parameter(torch.ones(()))
    loop.refuses("outside the private", lambda o, y: F.cross_entropy(o / temperature, y), pairs())


def as_lists(rows):
    return [each.tolist() for each in default_collate(rows)]


def test_a_loss_with_no_trace_is_always_refused():
    loop = Loop(alone=True, loader={"collate_fn": as_lists})
    loop.refuses("not from a loss", F.cross_entropy, (map(torch.tensor, b) for b in loop.loader))


@pytest.mark.parametrize("trains", [False, True])
def test_untraced_records_cannot_change_a_parameter(trains):
    model = chain(nn.Embedding(9, 4, max_norm=0.1).requires_grad_(trains), nn.Flatten(), width=20)
    loop = Loop(model, TOKENS, alone=True)
    batches = ((torch.tensor(x.tolist()), y) for x, y in loop.loader)
    loop.refuses("no noise", F.cross_entropy, batches)


def test_a_loop_with_dropout_metrics_and_tiny_batches_runs_to_its_end():
    layers = nn.Conv2d(2, 1, 3), nn.Dropout2d(), nn.Flatten(), nn.Dropout()
    loop = Loop(chain(*layers, width=16), IMAGES, loader={"batch_size": 3})
    total, correct, outputs = torch.zeros(()), 0, []

    def loss(out, y):
        nonlocal total, correct
        value = F.cross_entropy(out, y)
        total += value.detach().nan_to_num()
        correct += (out.argmax(1) == y).sum()
        outputs.append(out.detach())
        assert f"{value}" == f"{value.item()}" and out.detach().numpy().shape == out.shape
        return value

    for _ in range(4):
        loop.train(loss)
    assert loop.ledger.charges == 20 and total > 0 and repr(correct).startswith("tensor(")
    torch.save(copy.deepcopy(torch.cat(outputs)), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == torch.cat(outputs).tolist()


@pytest.mark.parametrize(("strides", "offset"), [((0, 1), 0), ((1, 4), 0), ((4, 1), 4)])
def test_strides_that_move_values_are_refused(strides, offset):
    def in_place(x):
        return x.repeat(1, 8)[:, :4].as_strided_(x.shape, (8 * strides[0], strides[1]), offset)

    Loop(Net(in_place)).refuses("as_strided")


def test_a_refusal_under_inference_mode_names_no_grad():
    def encode(x, encoder):
        with torch.inference_mode():
            h = encoder(x)
        return h.clone()

    Loop(Net(encode, frozen(nn.Linear(4, 4)))).refuses(r"Use torch.no_grad\(\)")


@pytest.mark.parametrize(
    ("mode", "unused", "alone"),
    [
        ("ghost", "head", True),
        ("ghost", "late call", False),
        ("ghost", "late call", True),
        ("ghost", "early call", True),
        ("hooks", "late call", False),
        ("hooks", "late call", True),
    ],
)
def test_a_call_with_no_backward_pass_does_not_rescale_other_batches(mode, unused, alone):
    net = nn.ModuleList(nn.Conv1d(1, 2, 1, bias=False) for _ in range(1 + (unused == "head")))
    x = torch.full((RECORDS, 1, 1), CLIP / 100)
    loop = Loop(net, x, alone=alone, grad_sample_mode=mode)
    criterion, longer = (*loop.ghost, F.cross_entropy)[0], torch.ones(3 * RECORDS, 1, 1)
    for step in range(3):
        for x, y in loop.loader:
            loop.optimizer.zero_grad()
            if unused == "early call":
                net[0](longer)
            if unused == "head" and not step and alone:
                net[1](longer)
            outputs = [head(x).flatten(1) for head in net]
            criterion(outputs[-1 if step else 0], y * 0).backward()
            loop.optimizer.step()
            if unused == "late call":
                net[0](longer)
        length = torch.cat([p.summed_grad.flatten() for p in net.parameters()]).norm()
        assert length.item() == pytest.approx(RECORDS * CLIP / 100 / math.sqrt(2), rel=0.01)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("first", [0, 1])
def test_two_batches_may_not_await_their_backward_passes_together(first, alone):
    loop = Loop(alone=alone)
    losses = [F.cross_entropy(loop.net(x), y) for _ in "12" for x, y in [next(iter(loop.loader))]]
    with pytest.raises(UnaccountableLoop, match="also run on another batch"):
        losses[first].backward()


def test_a_record_that_is_not_finite_leaves_rows_that_share_its_memory():
    x = torch.cat([VECTORS[:-1], torch.full((1, 4), math.nan)])
    options = {"grad_sample_mode": "ew", "loss_reduction": "sum"}
    assert moved_by_one_record(x, Net, lambda out, _: out.sum(), **options) < 1.001


class TwoHeads(nn.Linear):
    def forward(self, x):
        return torch.stack([super().forward(x), super().forward(-x)])


@pytest.mark.parametrize(
    ("mode", "forward", "layer"),
    [
        ("hooks", lambda x, heads: heads(x).mean(0), TwoHeads),
        ("ew", lambda x, layer: layer(torch.stack([x, -x])).mean(0), nn.Linear),
    ],
)
def test_a_layer_must_have_the_records_on_the_batch_axis_even_if_sizes_agree(mode, forward, layer):
    Loop(Net(forward, layer(4, 4)), VECTORS[:2], grad_sample_mode=mode).refuses("batch axis")


def test_a_ghost_loss_takes_the_models_reduction():
    def summed(stated):
        torch.manual_seed(0)
        loop = Loop(
            grad_sample_mode="ghost",
            loss_reduction="sum",
            criterion=nn.CrossEntropyLoss(reduction="sum"),
        )
        loop.ghost = [
            lambda out, y: DPTensorFastGradientClipping(
                loop.model, loop.optimizer, 1e-4 * each(out, y), stated
            )
        ]
        return loop.train().tolist()

    assert summed("mean") == summed("sum")


def test_a_layers_hook_may_not_carry_a_gradient_to_the_next_record():
    layer, norms = nn.Tanh(), []

    def scaled(_, given, __):
        norms.append(given[0].norm())
        return (given[0] / sum(norms),)

    layer.register_full_backward_hook(scaled)
    Loop(alone=True).refuses("gradient hook", lambda out, y: F.cross_entropy(layer(out), y))


def test_a_partial_collate_function_is_kept():
    def doubled(rows, collate_fn):
        x, y = collate_fn(rows)
        return 2 * x, y

    loop = Loop(loader={"collate_fn": functools.partial(doubled, collate_fn=default_collate)})
    assert next(iter(loop.loader))[0].tolist() == (2 * VECTORS).tolist()


def test_a_parameter_that_is_frozen_within_a_draw_keeps_no_part_of_its_sum():
    loop = Loop(alone=True)
    bias = loop.net.head.bias
    for step in range(2):
        for place, (x, _) in enumerate(loop.loader):
            bias.requires_grad_(place == 0 or step == 1)
            (loop.net(x).sum() * (step == 0)).backward()
            loop.optimizer.step()
            summed = bias.summed_grad
            loop.optimizer.zero_grad()
    assert summed.tolist() == [0, 0]
