"""The noise that reaches the weights, measured through the real training path."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fedstas_dp.client.dropout import seed_dropout
from fedstas_dp.protocol.federation import Broadcast
from fedstas_dp.protocol.requests import LocalSgd, SketchRequest, UpdateRequest
from privacy import Gaussian, PrivacyError, Streams, SubsampledGaussian, Unprotected

WIDTH = 4000


def has_scale(values, scale):
    statistic = np.square(np.asarray(values, float) / scale).sum()
    return 1e-9 < stats.chi2.cdf(statistic, np.size(values)) < 1 - 1e-9


def assert_scale(values, scale):
    assert has_scale(values, scale)
    assert not has_scale(values, scale * 1.3) and not has_scale(values, scale / 1.3)


def blank(size):
    """Records whose gradient is zero for a linear layer with no bias."""
    return torch.zeros(size, WIDTH), torch.zeros(size, dtype=torch.long)


def ask(site, weights, kind, **fields):
    request = kind(**{"round": 1, "clients": np.arange(len(site.ledger)), **fields})
    return np.concatenate([reply.values for reply in site.ask(request, Broadcast(weights))])


def updates(site, weights, mechanism, round=1, least_size=32, learning_rate=1, **sgd):
    sgd = LocalSgd(learning_rate=learning_rate, **sgd)
    fields = {"round": round, "least_size": least_size, "width": len(weights), "sgd": sgd}
    return ask(site, weights, UpdateRequest, mechanism=mechanism, **fields)


def sketches(site, weights, mechanism, of, width, least_size=1):
    fields = {"of": of, "width": width, "least_size": least_size, "centroids": 0}
    return ask(site, weights, SketchRequest, mechanism=mechanism, **fields)


@pytest.fixture
def make_site(make_site):
    def make(*arguments, **options):
        site, size = make_site(*arguments, **options)
        return site, torch.zeros(size)

    return make


@pytest.mark.parametrize(
    ("trust", "sites", "members"),
    [("local", 1, 5), ("distributed", 1, 5 / 4), ("central", 1, 1), ("distributed", 2, 2 * 5 / 4)],
)
@pytest.mark.parametrize("seed", [None, 1])
def test_the_noise_in_a_cohorts_total_follows_the_trust_model(
    small_run, trust, sites, members, seed
):
    model = nn.Linear(WIDTH, 2, bias=False)
    settings = {"rounds": 1, "training.learning_rate": 1, "server": {"momentum": 0, "average": 0}}
    result = small_run(
        {
            **settings,
            "trust": trust,
            "unit": "person",
            "sites_per_person": sites,
            "noise_seed": seed,
        },
        model=model,
        clients=[(*blank(60), np.arange(60) + 60 * k) for k in range(5)],
        test=None,
        clients_per_round=5,
        sizes={"epsilon": 1.0},
    )
    sizes, *_, update = result.report.charges
    charged = update.mechanism
    assert (charged.copies, charged.shares) == (sites, 4 if trust == "distributed" else 1)
    scale = charged.std * np.sqrt(members) / (charged.rate * sizes.released.sum())
    assert_scale((result.model.weight - model.weight).detach().numpy(), scale)


@pytest.mark.parametrize("backend", ["fast", "reference", "opacus"])
@pytest.mark.parametrize("draw", ["fresh", "shared"])
def test_the_noise_in_the_model_has_the_charged_scale(small_run, backend, draw):
    model = nn.Linear(WIDTH, 2, bias=False)
    training = {"steps": 3, "draw": draw, "clip": 2, "learning_rate": 0.5, "backend": backend}
    training["sample_rate"] = 0.5
    result = small_run(
        {"rounds": 1, "training": training, "server": {"momentum": 0, "average": 0}},
        model=model,
        clients=[blank(600)],
        test=None,
        clients_per_round=1,
    )
    sizes, *_, update = result.report.charges
    charged = update.mechanism
    divisor = charged.rate * sizes.released[0]
    scale = 0.5 * charged.noise_multiplier * charged.clip * np.sqrt(charged.steps) / divisor
    assert_scale((result.model.weight - model.weight).detach().numpy(), scale)


def test_clients_of_any_true_size_add_the_same_noise_at_every_step(
    make_site,
):
    site, weights = make_site([blank(size) for size in (0, 1, 3, 20, 32, 33)])
    mechanism = SubsampledGaussian(noise_multiplier=2, rate=0.05, steps=4)
    rows = updates(site, weights, mechanism)
    for row in rows:
        assert_scale(row, 2 * np.sqrt(4) / (0.05 * 32))
    assert abs(np.corrcoef(rows) - np.eye(6)).max() < 0.08


@pytest.mark.parametrize("of", ["output", "gradient"])
def test_sketches_carry_the_charged_noise(make_site, of):
    site, weights = make_site([(torch.zeros(0, 1), torch.zeros(0).long())] * 40, outputs=100)
    mechanism = Gaussian(noise_multiplier=3, clip=0.5)
    assert_scale(sketches(site, weights, mechanism, of, 100, least_size=10), 3 * 0.5 / 10)


@pytest.mark.parametrize("outputs", [3, 300])
@pytest.mark.parametrize("of", ["output", "gradient"])
def test_one_record_moves_a_sketch_by_at_most_the_clip_norm(make_site, of, outputs):
    inputs, labels = torch.tensor([[1.0], [1e6], [np.nan]]), torch.tensor([0, 1, 2])
    clients = [(inputs[rows], labels[rows]) for rows in ([0], [0, 1], [0, 2])]
    site, weights = make_site(clients, outputs)
    mechanism = Gaussian(noise_multiplier=0.01, clip=0.1)
    width = min(outputs, 128) if of == "output" else outputs
    base, large, broken = sketches(site, weights, mechanism, of, width)
    assert np.linalg.norm(large - base) == pytest.approx(0.1, abs=0.015)
    assert np.linalg.norm(broken - base) < 0.035  # Noise alone.


@pytest.mark.parametrize(("draw", "most_in_some_steps"), [("fresh", True), ("shared", False)])
def test_records_are_drawn_at_the_charged_rate(make_site, draw, most_in_some_steps):
    site, weights = make_site(
        [(torch.full((1, 1), 100.0), torch.zeros(1).long()) for _ in range(2000)]
    )
    mechanism = SubsampledGaussian(noise_multiplier=0.01, rate=0.3, steps=4, draw=draw)
    rows = updates(site, weights, mechanism, least_size=1, learning_rate=1e-6)
    times = np.round(np.linalg.norm(rows, axis=1) * 0.3 / 1e-6)
    assert times.mean() / 4 == pytest.approx(0.3, abs=0.06)
    assert (np.isin(times, [1, 2, 3]).mean() > 0.6) == most_in_some_steps


def test_noise_is_new_in_each_round_and_run_unless_it_is_seeded(
    make_site,
):
    mechanism = SubsampledGaussian(noise_multiplier=1, rate=0.5)

    def noise(**options):
        site, weights = make_site([blank(1)], **options)
        return [updates(site, weights, mechanism, round=number)[0] for number in (1, 1, 2)]

    torch.manual_seed(0)
    first = noise()
    torch.manual_seed(0)
    assert abs(np.corrcoef(first + noise()) - np.eye(6)).max() < 0.08
    np.testing.assert_array_equal(noise(noise_seed=1), noise(noise_seed=1))


def test_a_site_releases_nothing_unpaid_or_unprotected(make_site, monkeypatch):
    site, weights = make_site([blank(5)])
    with pytest.raises(PrivacyError, match="without noise"):
        updates(site, weights, Unprotected(rate=1, steps=1, draw="fresh"))
    monkeypatch.setattr(Streams, "add_normal", lambda *_: pytest.fail("released"))
    with pytest.raises(PrivacyError, match="cannot pay"):
        updates(site, weights, SubsampledGaussian(noise_multiplier=1e-5, rate=1))
    assert site.ledger.history() == []


@pytest.mark.parametrize(("momentum", "proximal"), [(0, 0), (0.9, 0), (0, 0.5), (0.5, 2)])
def test_local_steps_match_torch_sgd(make_site, blobs, momentum, proximal):
    inputs, labels = blobs([30])[0]
    site, weights = make_site([(inputs, labels)], allow_unprotected=True)
    steps = Unprotected(rate=1, steps=5, draw="fresh")
    ours = updates(
        site, weights + 0.1, steps, learning_rate=0.2, momentum=momentum, proximal=proximal
    )

    weight = torch.full((2, 4), 0.1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.2, momentum=momentum)
    for _ in range(5):
        optimizer.zero_grad()
        pull = proximal / 2 * (weight - 0.1).square().sum()
        (nn.functional.cross_entropy(inputs @ weight.T, labels) + pull).backward()
        optimizer.step()
    np.testing.assert_allclose(ours[0], (weight - 0.1).detach().flatten(), atol=1e-5)


class MixesWhenEvaluating(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if self.training else inputs - inputs.mean(0))


def test_a_sketch_uses_the_mode_that_was_checked(
    make_site,
):
    inputs = torch.cat([torch.zeros(200, 1), torch.full((1, 1), 1e5)])
    mechanism, sent = Gaussian(noise_multiplier=0.01), []
    for size in (200, 201):
        site, _ = make_site([(inputs[:size], torch.zeros(size).long())], layer=MixesWhenEvaluating)
        sent.append(sketches(site, torch.tensor([1.0, -1]), mechanism, "output", 2))
    assert np.linalg.norm(sent[0] - sent[1]) < 1.1


def test_a_callback_cannot_count_records_by_torchs_generator(small_run, blobs):
    def states(size):
        model, seen = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 2)), []
        small_run(
            {"rounds": 1, "clients_per_round": 1, "noise_seed": 0, "training.sample_rate": 1},
            model=model,
            clients=blobs([size]),
            callback=lambda *_: seen.append(torch.get_rng_state()),
        )
        return seen[0]

    assert states(100).equal(states(101))


def test_every_word_of_the_dropout_generator_is_secret():
    """torch must draw what NumPy's Mersenne Twister draws from the same 624 words."""
    seed_dropout(Streams.repeatable(["a"]), torch.device("cpu"))
    words = np.frombuffer(Streams.repeatable(["a"]).below(0, 1 << 32 * 624).to_bytes(2496), "<u4")
    twister = np.random.MT19937()
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    np.testing.assert_array_equal(torch.rand(700), twister.random_raw(700) % 2**24 / 2**24)
