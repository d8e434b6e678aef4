"""The statistics that centre, scale and whiten the inputs, and the folding of their map."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import fedstas_dp
from fedstas_dp.backends import FlatModel
from fedstas_dp.engine.folding import folded, input_layer
from fedstas_dp.errors import ConfigError, DataError
from fedstas_dp.models import cross_entropy
from fedstas_dp.protocol.input_map import InputMap
from fedstas_dp.protocol.input_statistics import input_statistics, mapped_length, probes
from fedstas_dp.protocol.plan import InputLayout
from fedstas_dp.server.input_budget import input_shares
from privacy import audit

UNITS, OFFSETS = torch.tensor([3e4, 1e-3, 1, 5]), torch.tensor([5e4, 0, 0, 100])


def fresh(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers)
    for layer in model.modules():
        getattr(layer, "reset_parameters", int)()
    return model


def in_units(clients):
    return [(inputs * UNITS + OFFSETS, *rest) for inputs, *rest in clients]


def channels(result):
    return {charge.channel for charge in result.report.charges if "input" in charge.channel}


def exact_map(inputs, names):
    """The map that these statistics make when they have no noise."""
    current, offered = InputMap.identity(inputs[0].numel()), input_statistics(inputs.shape[1:])
    for statistic in map(offered.get, names):
        parts = torch.func.vmap(statistic.contribution)(current.apply(inputs), inputs)
        mean = parts[0].T @ parts[1] if isinstance(parts, tuple) else parts.sum(0)
        current = statistic.reshape_inputs(mean.double().numpy() / len(inputs), 0.0, current)
    return current


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trust": "distributed"},
        {"trust": "central", "unit": "person"},
        {"budget.gate": "plan", "training.sample_rate": 0.2},
        {"training.dp_sgd": False, "budget.covers": "size_reports"},
    ],
    ids=str,
)
def test_columns_in_any_units_train_as_well_as_scaled_ones(blobs, settings):
    clients, (test,) = in_units(blobs([2000] * 4)), in_units(blobs([2000], 1))
    if "unit" in settings:
        clients = [(x, y, 2000 * k + np.arange(2000) // 2) for k, (x, y) in enumerate(clients)]
    model = fresh(nn.Linear(4, 2))
    result, raw = (
        fedstas_dp.run(settings | changes, model=model, clients=clients, test=test, rounds=25)
        for changes in ({}, {"input_statistics": False})
    )
    # The best accuracy is 97.7%, and three of the four columns give 95.8%.
    assert result.accuracy > 0.965 and raw.accuracy < 0.9
    model.load_state_dict(result.model.state_dict())
    assert (model(test[0]).argmax(1) == test[1]).float().mean() == pytest.approx(result.accuracy)
    if result.report.guarantee:
        assert {"input-columns", "input-mean"} <= channels(result) and audit(result.report).holds


@pytest.mark.parametrize("offset", [1e4, torch.tensor([2020, 2020, 0, 0])], ids=["all", "years"])
def test_a_large_offset_is_taken_from_the_public_data(blobs, offset):
    *clients, test = [(x + offset, y) for x, y in blobs([1000] * 5)]
    result = fedstas_dp.run(model=fresh(nn.Linear(4, 2)), clients=clients, test=test, rounds=20)
    assert result.accuracy > 0.95 and audit(result.report).holds


def test_values_that_would_waste_the_budget_are_refused_before_any_charge(blobs, tmp_path):
    given = {"model": fresh(nn.Linear(4, 2)), "rounds": 1, "out": tmp_path / "run"}
    shifted = [(x + 1e4, y) for x, y in blobs([500] * 4)]
    with pytest.raises(DataError, match="Subtract a public constant"):
        fedstas_dp.run(clients=shifted, **given)
    given |= {"model": fresh(nn.Linear(4, 1))}
    dollars = [(x, 5e4 + 2e4 * x[:, 0]) for x, _ in blobs([500] * 4)]
    with pytest.raises(DataError, match="regression targets"):
        fedstas_dp.run(clients=dollars, **given)
    assert not given["out"].exists()
    assert fedstas_dp.run(clients=dollars, loss="squared_error", **given).metrics


def test_a_client_can_be_the_unit(blobs):
    clients, test = [(255 * x, y) for x, y in blobs([10] * 200)], blobs([500], 1)[0]
    settings = {"unit": "client", "trust": "central", "rounds": 10, "clients_per_round": 100}
    model, test = fresh(nn.Linear(4, 2)), (255 * test[0], test[1])
    result = fedstas_dp.run(settings, model=model, clients=clients, test=test)
    assert channels(result) and result.accuracy > 0.93 and audit(result.report).holds


def test_a_resumed_run_keeps_its_map_and_pays_for_it_once(blobs, tmp_path):
    clients, (test,) = in_units(blobs([2000] * 4)), in_units(blobs([500], 1))
    given = {"model": fresh(nn.Linear(4, 2)), "clients": clients, "test": test, "noise_seed": 1}
    whole = fedstas_dp.run(rounds=6, **given)
    fedstas_dp.run(rounds=6, out=tmp_path, callback=lambda _, m: m.round == 2, **given)
    resumed = fedstas_dp.run(rounds=6, out=tmp_path, resume=True, **given)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert [c.channel for c in resumed.report.charges] == [c.channel for c in whole.report.charges]


@pytest.mark.parametrize(("hidden", "asked"), [(2, None), (200, None), (200, True)])
def test_a_trained_model_keeps_its_function(small_run, blobs, hidden, asked):
    clients, model = blobs([2000] * 4), fresh(nn.Linear(4, hidden), nn.Linear(hidden, 2))
    first = small_run(model=model, clients=clients)
    still = {"server.learning_rate": 1e-9, "input_statistics": asked}
    again = small_run(still, model=first.model, clients=clients)
    torch.testing.assert_close(
        again.model.state_dict(), first.model.state_dict(), atol=1e-5, rtol=0
    )
    assert channels(first) and (hidden == 2 or bool(channels(again)) == bool(asked))


def test_the_statistics_make_correlated_inputs_centred_and_nearly_white():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4000, 300, generator=generator)
    inputs = 40 * (inputs + torch.randn(4000, 1, generator=generator)) + 100
    mapped = exact_map(inputs, ["input-scale", "input-mean", "input-moment", "input-length"])
    mapped = mapped.apply(inputs)
    variances = torch.linalg.eigvalsh(mapped.T.cov())
    assert mapped.square().sum(1).mean().sqrt() == pytest.approx(mapped_length(300), rel=0.01)
    assert variances[-1] / variances.sum() < 0.06  # It is a half before the map.
    assert mapped.mean(0).norm() < 0.06 * mapped_length(300)


def test_the_spectrum_damps_the_waves_that_images_lack():
    statistic, mean = input_statistics((1, 8, 8))["input-spectrum"], np.full(64, 0.005)
    mean[:8] = 0.15
    across = torch.cos(torch.pi * 3 * (torch.arange(8) + 0.5) / 8).expand(1, 8, 8)
    assert statistic.contribution(across, None).argmax() == 3
    mapped = statistic.reshape_inputs(mean, 0.01, InputMap.identity(64))
    common, rare = mapped.apply(torch.stack([across, across.mT])).flatten(1).norm(dim=1)
    assert common > 3 * rare


def test_noise_alone_moves_no_scale_and_no_centre():
    rng, identity, offered = (
        np.random.default_rng(0),
        InputMap.identity(30),
        input_statistics((30,)),
    )
    for name, size in [("input-scale", 72), ("input-columns", 30 * 72), ("input-mean", 31)] * 50:
        mean = rng.normal(0, 0.05, size)
        assert offered[name].reshape_inputs(mean, 0.05, identity) is identity
    mean = rng.normal(0, 0.05, 72) + np.eye(72)[40]
    found = offered["input-scale"].reshape_inputs(mean, 0.05, identity)
    assert found.scale == pytest.approx(0.6 / 1024, rel=0.15)


def test_a_stray_bin_far_above_the_records_does_not_shrink_them():
    length, current = input_statistics((6,))["input-length"], InputMap.identity(6)
    histogram = np.zeros(72)
    histogram[30] = 1
    scales = []
    for stray in (0, 5.5, 12):  # in standard deviations of the noise
        histogram[45] = stray * 0.01
        scales.append(length.reshape_inputs(histogram, 0.01, current).scale[0])
    assert scales[1] == scales[0] > 1000 * scales[2]


@pytest.mark.parametrize(
    ("powers", "magnified"), [([0, 0, 0, -4, -12], [-12]), ([5, 5, 0, -4, -12], [-4, -12])]
)
def test_a_sparse_column_among_standardised_ones_is_not_magnified(powers, magnified):
    histograms = np.eye(72)[30 + np.array(powers)].flatten()
    columns = input_statistics((5,))["input-columns"]
    scale = columns.reshape_inputs(histograms, 0.01, InputMap.identity(5)).scale
    assert np.array(powers)[scale > 1].tolist() == magnified


def test_shares_follow_the_noise_and_wide_inputs_stay_bounded():
    image, wide = InputLayout(shape=(1, 28, 28), pixels=True), InputLayout(shape=(10**6,))
    assert input_shares(image, 0.05) == {} and len(input_shares(image, 1e-4)) == 5
    for noise in np.geomspace(1e-7, 1, 30):
        assert sum(input_shares(InputLayout(shape=(8,), scaled=False), noise).values()) <= 0.31
    assert "input-moment" not in input_shares(wide, 0.0)
    assert all(width * probes(width) <= 2**20 for width in (10**3, 10**4, 10**5))


def test_only_a_linear_model_whitens_twice_and_an_encoder_only_without_noise():
    def moments(noise, **layout):
        shares = input_shares(InputLayout(shape=(3000,), **layout), noise)
        return sum("moment" in name for name in shares)

    assert [moments(3e-5), moments(3e-5, linear=True), moments(0.0, linear=True)] == [1, 2, 1]
    assert [moments(noise, linear=True, embedded=True) for noise in (3e-5, 0.0)] == [0, 1]


@pytest.mark.parametrize(("statistics", "gain"), [("auto", 6**0.5), (False, 1)])
def test_an_untrained_head_is_widened_under_a_map(small_run, statistics, gain):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 200), nn.ReLU(), nn.Linear(200, 2))
    still = {"server.learning_rate": 1e-9, "input_statistics": statistics, "budget.epsilon": 30}
    torch.testing.assert_close(
        small_run(still, model=model).model[2].weight, gain * model[2].weight
    )


def random_map(width, rank, seed=0):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(width, rank)))[0]
    return InputMap(*rng.uniform(0.5, 2, (2, width)), basis, rng.uniform(0.1, 3, rank))


def test_two_rescalings_compose_up_to_a_rotation():
    first, other = random_map(12, 3), random_map(12, 4, 1)
    inputs = torch.from_numpy(np.random.default_rng(0).normal(size=(20, 12)))
    second = InputMap(np.zeros(12), np.ones(12), other.basis, other.factors)
    stepwise = second.apply(first.apply(inputs))
    joined = first.followed_by(other.basis, other.factors).apply(inputs)
    # A map rounds its products to 24 bits.
    torch.testing.assert_close(joined @ joined.T, stepwise @ stepwise.T, rtol=1e-6, atol=1e-5)


def test_one_record_changes_no_bit_of_another_under_the_map():
    mapped, inputs = random_map(100, 40), torch.randn(800, 100)
    whole = mapped.apply(inputs)
    for start, stop in itertools.product((0, 1, 5), (6, 385, 800)):
        assert torch.equal(mapped.apply(inputs[start:stop]), whole[start:stop])
    inputs[3] = torch.nan
    assert torch.equal(mapped.apply(inputs)[4:], whole[4:])


class Custom(nn.Module):
    def __init__(self, forward, first=None):
        super().__init__()
        self.first, self.function = first or nn.Linear(12, 12), forward

    def forward(self, inputs):
        return self.function(self, inputs)


def tied():
    model = fresh(nn.Flatten(), nn.Linear(12, 12), nn.Linear(12, 12))
    model[2].weight = model[1].weight
    return model


def hooked():
    model = fresh(nn.Flatten(), nn.Linear(12, 2))
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].abs())
    return model


FOLDABLE = {
    "mlp": fresh(nn.Flatten(), nn.Linear(12, 5), nn.ReLU(), nn.Linear(5, 2)),
    "view": Custom(lambda m, x: m.first(x.view(x.size(0), -1)).relu()),
    "no bias": Custom(lambda m, x: m.first(x.reshape(x.shape[0], 12)), nn.Linear(12, 2, False)),
    "by token": fresh(nn.Linear(4, 2)),
    "padded convolution": fresh(nn.Conv1d(3, 2, 3, padding=1)),
    "lstm": Custom(lambda m, x: m.first(x)[0], nn.LSTM(4, 3, batch_first=True, bidirectional=True)),
}
UNFOLDABLE = {
    "skip": Custom(lambda m, x: m.first(x.flatten(1)) + x.flatten(1)),
    "used twice": Custom(lambda m, x: m.first(m.first(x.flatten(1)))),
    "read directly": Custom(lambda m, x: m.first(x.flatten(1)) @ m.first.weight),
    "transposed": Custom(lambda m, x: m.first(x.transpose(1, 2).flatten(1))),
    "by mode": Custom(lambda m, x: m.first((x if m.training else x.abs()).flatten(1))),
    "by value": Custom(lambda m, x: m.first(x.flatten(1) if x.sum() > 0 else -x.flatten(1))),
    "dropout": fresh(nn.Flatten(), nn.Dropout(), nn.Linear(12, 2)),
    "frozen": fresh(nn.Flatten(), nn.Linear(12, 2).requires_grad_(False), nn.Linear(2, 2)),
    "tied": tied(),
    "hooked": hooked(),
}


@pytest.mark.parametrize("name", FOLDABLE)
def test_folded_weights_do_to_raw_inputs_what_the_trained_ones_do_to_mapped_inputs(name):
    model, inputs = FlatModel(FOLDABLE[name], cross_entropy), torch.randn(9, 3, 4)
    layer, arrays = input_layer(model, inputs[0]), random_map(12, 3).arrays()
    assert layer.untrained
    if not layer.dense:
        arrays = InputMap.identity(12).arrays() | {"scale": np.full(12, 0.3)}
    mapped = InputMap(**arrays | ({} if layer.bias else {"centre": np.zeros(12)}))
    expected = model.forward(model.initial(), mapped.apply(inputs))
    found = model.forward(folded(model.initial(), layer, mapped), inputs)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", UNFOLDABLE)
def test_no_map_is_folded_where_the_inputs_or_the_layer_have_another_use(name):
    assert input_layer(FlatModel(UNFOLDABLE[name], cross_entropy), torch.zeros(3, 4)) is None


def test_inputs_that_no_map_can_reach_get_a_warning_or_a_refusal(small_run, blobs, caplog):
    given = {"model": fresh(nn.Dropout(0.1), nn.Linear(4, 2)), "clients": blobs([50] * 4)}
    assert not channels(small_run(**given)) and "unit scale" not in caplog.text
    small_run(**given | {"clients": in_units(given["clients"])})
    assert "unit scale" in caplog.text
    with pytest.raises(ConfigError, match="input_statistics = true needs"):
        small_run(input_statistics=True, **given)
