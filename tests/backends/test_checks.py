"""Models and losses that cannot be trained are refused before any record is touched."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedstas_dp
from fedstas_dp.backends import FlatModel, check_records, make_backend
from fedstas_dp.backends.fast.layers import Linear
from fedstas_dp.errors import ConfigError, DataError, ModelError
from fedstas_dp.models import cross_entropy


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.BatchNorm1d(4), (6,), r"Layer '1' \(BatchNorm1d\).*nn.LayerNorm\(4\)"),
        (nn.BatchNorm1d(4).eval(), (6,), "BatchNorm1d"),
        (nn.BatchNorm1d(4, affine=False, track_running_stats=False), (6,), "GroupNorm"),
        (nn.InstanceNorm1d(2, track_running_stats=True), (2, 6), "track_running_stats=False"),
        (nn.Softmax(dim=0), (6,), "mixes the records"),
    ],
)
def test_layers_that_mix_records(case_of, layer, shape, message):
    with pytest.raises(ModelError, match=message):
        case_of(nn.Sequential(nn.Linear(6, 4), layer, nn.Linear(4, 3)), shape).backend()


@pytest.mark.parametrize("option", ["max_norm", "scale_grad_by_freq"])
def test_embeddings_that_learn_outside_the_gradient(case_of, option):
    with pytest.raises(ModelError, match=f"Layer '0'.*{option}"):
        case_of(nn.Sequential(nn.Embedding(11, 3, **{option: 1}), nn.Flatten()), "tokens").backend()


def test_a_buffer_that_learns(case_of, net):
    def forward(m, x):
        m.seen = 0.9 * m.seen + 0.1 * x.mean(0)
        return m.a(x)

    module = net(forward, a=nn.Linear(6, 3))
    module.register_buffer("seen", torch.zeros(6))
    with pytest.raises(ModelError, match="changes 'seen'"):
        case_of(module, (6,)).backend()
    assert not module.seen.any()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda out, y: out, "one value for each record"),
        (lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 5, 1])), "loss mixes"),
        (lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 1, 10])), "loss mixes"),
        (lambda out, y: cross_entropy(out, y) * random.random(), "Draw from torch"),
        (lambda out, y: cross_entropy(out, y) / (y[:, None] == y).sum(1), "loss mixes"),
        (lambda out, y: cross_entropy(out, y) * (1 + y.float().mean()), "loss mixes"),
        (lambda out, y: cross_entropy(out, y).detach(), "gradient of the loss"),
        (lambda out, y: cross_entropy(out, y + 5), "loss fails"),
    ],
)
def test_losses_that_are_not_per_record(case_of, loss, message):
    case = case_of(nn.Linear(6, 3), (6,), loss)
    case.targets.zero_()
    with pytest.raises(ModelError, match=message):
        case.backend()


def test_other_faults(case_of, net):
    with pytest.raises(ModelError, match=r"fails on .* inputs of shape \(5,\)"):
        case_of(nn.Linear(6, 3), (5,)).backend()
    with pytest.raises(ModelError, match="returned tuple"):
        case_of(net(lambda m, x: (m.a(x), x), a=nn.Linear(6, 3)), (6,)).backend()
    with pytest.raises(ModelError, match="no trainable parameters"):
        FlatModel(nn.Linear(6, 3).requires_grad_(False), cross_entropy)
    with pytest.raises(ModelError, match="lazy"):
        FlatModel(nn.LazyLinear(3), cross_entropy)
    with pytest.raises(ConfigError, match="back end"):
        case_of(nn.Linear(6, 3), (6,)).backend("ghost")


def test_auto_says_why_it_trains_one_record_at_a_time(case_of, net, caplog):
    case = case_of(net(lambda m, x: m.a(x if x.sum() > 0 else -x), a=nn.Linear(6, 3)), (6,))
    assert case.backend().name == "reference" and "data-dependent control flow" in caplog.text
    with pytest.raises(ModelError, match="fast path cannot train"):
        case.backend("fast")


def test_a_loss_may_reduce_its_batch(case_of):
    case = case_of(nn.Linear(6, 3), (6,), F.cross_entropy)
    case.check(case.backend("fast"), case.weights(2), range(5), [2, 3], None)


def test_a_back_end_that_disagrees_with_autograd_is_not_used(case_of, monkeypatch):
    monkeypatch.setattr(Linear, "input_gradient", lambda self, _, inputs: torch.ones_like(inputs))
    assert (
        case_of(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3)), (6,)).backend().name == "reference"
    )


def test_checking_leaves_the_global_generator_alone():
    model = FlatModel(nn.Sequential(nn.Dropout(), nn.Linear(2, 2)), cross_entropy)
    before = torch.get_rng_state()
    make_backend(model, torch.zeros(1, 2), torch.zeros(1, dtype=torch.int64))
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(("token", "label"), [(11, 0), (-1, 0), (0, 3), (0, -1)])
def test_records_that_would_raise_in_a_run(zoo, token, label):
    case, _ = zoo("text", "fast")
    inputs, targets = case.inputs.repeat(50, 1), case.targets.repeat(50)
    check_records(case.model, inputs, targets)
    inputs[1500, 2], targets[1500] = token, label
    with pytest.raises(DataError, match="record 1500"):
        check_records(case.model, inputs, targets)


def test_records_that_are_not_finite_are_let_through(zoo):
    case, backend = zoo("linear", "fast")
    inputs = torch.full_like(case.inputs, torch.nan)
    check_records(case.model, inputs, case.targets)
    assert not case.sums(backend, case.weights(None), range(40), [40], 1.0, inputs).any()


def test_a_label_out_of_range_under_stock_layers(zoo):
    case, _ = zoo("cnn", "fast")
    with pytest.raises(DataError, match="record 17"):
        check_records(case.model, case.inputs, case.targets.index_fill(0, torch.tensor(17), 3))


@pytest.mark.parametrize(
    "layer", [nn.Dropout1d(), nn.AlphaDropout(), nn.RReLU(), nn.RReLU(inplace=True)], ids=repr
)
def test_random_layers_are_not_mistaken_for_mixing(case_of, layer):
    module = nn.Sequential(nn.Linear(6, 4), layer, nn.Flatten())
    assert case_of(module, (2, 6)).backend().name == "fast"


def test_a_mean_may_ignore_a_class_but_not_weight_one_of_many(case_of):
    case_of(nn.Linear(6, 3), (6,), lambda out, y: F.cross_entropy(out, y, ignore_index=2)).backend()
    weights = torch.ones(40).index_fill(0, torch.tensor(23), 10)
    with pytest.raises(ModelError, match="loss mixes"):
        case_of(nn.Linear(6, 40), (6,), lambda out, y: F.cross_entropy(out, y, weights)).backend()


def test_a_default_type_of_float64_is_named():
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(ModelError, match="set_default_dtype"):
            fedstas_dp.run(model=nn.Linear(6, 2), clients=[(torch.rand(4, 6), [0, 1, 0, 1])])
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_likelihood_may_take_only_whole_targets(net, ragged):
    def loss(outputs, targets):
        return -torch.distributions.Bernoulli(logits=outputs[:, 0]).log_prob(targets)

    inputs = [torch.full((2 + k % 2 * ragged, 3), k / 8) for k in range(8)]
    client = inputs if ragged else torch.stack(inputs), torch.arange(8.0) % 2
    model = net(lambda m, x: m.a(x.mean(1)), a=nn.Linear(3, 1))
    fedstas_dp.run(model=model, loss=loss, clients=[client], rounds=1)


def test_several_outputs_must_be_concatenated(case_of, net):
    with pytest.raises(ModelError, match="Concatenate the outputs"):
        case_of(net(lambda m, x: (m.a(x), x.sum()), a=nn.Linear(6, 3)), (6,)).backend()
