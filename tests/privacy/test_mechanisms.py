"""Each sampler follows its stated distribution, by a test that rejects one 30% off."""

import copy
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from privacy import Gaussian, Geometric, RandomizedResponse, Streams, SubsampledGaussian
from privacy.core.box_muller import add_normals

LEVEL = 1e-4


def seeded(count=1):
    return Streams.repeatable(f"test {i}" for i in range(count))


def accepts_only_the_stated_scale(p_value):
    assert p_value(1.0) > LEVEL
    assert p_value(0.7) < LEVEL and p_value(1.3) < LEVEL


@pytest.mark.parametrize("shape", [(1, 200_001), (3000, 1), (40, 3333)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gaussian_noise(shape, dtype):
    sums = np.full(shape, 5, dtype)
    Gaussian(noise_multiplier=1.5, clip=2.0).add_noise(sums, seeded(shape[0]))
    accepts_only_the_stated_scale(
        lambda off: stats.kstest(sums.ravel(), stats.norm(5, 3 * off).cdf).pvalue
    )


def test_normals_from_one_pair_one_stream_or_two_streams_are_independent():
    noise = np.zeros((2, 1 << 17))
    seeded(2).add_normal(noise, 1.0)
    quarters = noise.reshape(8, -1)  # The sine and cosine halves of two blocks, for two clients.
    cells = np.digitize(quarters, stats.norm.ppf(np.arange(1, 6) / 6))

    def p_value(a, b):
        return stats.chisquare(np.bincount(6 * a + b, minlength=36)).pvalue

    assert min(p_value(cells[0], other) for other in cells[1:]) > LEVEL
    assert p_value(cells[0, ::2], cells[0, 1::2]) > LEVEL
    assert p_value(cells[0], np.where(quarters[1] > 1.5, cells[0], cells[2])) < LEVEL


def test_normal_tails_are_the_right_weight():
    noise = np.zeros((1, 4_000_000))
    seeded().add_normal(noise, 1.0)
    beyond = int((np.abs(noise) > 3.5).sum())
    accepts_only_the_stated_scale(
        lambda off: stats.binomtest(beyond, noise.size, 2 * stats.norm.sf(3.5 / off)).pvalue
    )


def test_extreme_words_give_finite_normals_past_eight_sigma():
    edges = [0, 1, -1, 2**62, 2**63 - 1, -(2**63)]
    words = np.array([[radius, angle] for radius in edges for angle in edges])
    add_normals(normals := np.zeros(words.shape), words, np.ones(len(words)))
    assert np.isfinite(normals).all()
    assert normals.min() < -9 and normals.max() > 9


def test_a_long_stream_takes_a_new_key_and_repeats_nothing(monkeypatch):
    def noise():
        streams, rows = seeded(1), np.zeros((4, 1, 2000))
        for row in rows:
            streams.add_normal(row, 1.0)
        return rows[:, 0]

    one_key = noise()
    monkeypatch.setattr("privacy.core.randomness._REKEY_AFTER", 1000)
    together = np.concatenate([one_key, noise()[1:]])
    assert abs(np.corrcoef(together) - np.eye(7)).max() < 0.1


def test_the_series_agree_with_numpy_to_rounding():
    rng = np.random.default_rng(0)
    words = rng.integers(-(2**63), 2**63, (100_000, 2))
    words[::2, 0] >>= rng.integers(64, size=50_000)  # Both ends of the radius.
    add_normals(normals := np.zeros(words.shape), words, np.ones(len(words)))
    radius = np.sqrt(-2 * np.log(((words[:, 0].view(np.uint64) >> 1) + 0.5) / 2.0**63))
    angle = np.pi * (words[:, 1] / 2.0**64 + words[:, 0] % 2)
    expected = radius[:, None] * np.stack([np.sin(angle), np.cos(angle)], axis=1)
    np.testing.assert_allclose(normals, expected, rtol=0, atol=2e-14)


@pytest.mark.parametrize("epsilon", [0.05, 0.7, 2.5, 1 / 3])
def test_geometric_noise(epsilon):
    mechanism = Geometric(epsilon=np.float64(epsilon))
    noise = mechanism.release(np.full(6000, 600), seeded(6000)) - 600
    edges = np.unique([-1, 0, *stats.dlaplace(epsilon).ppf(np.linspace(0.05, 0.95, 12))])
    seen = np.bincount(np.searchsorted(edges, noise), minlength=len(edges) + 1)

    def p_value(off):
        chances = np.diff([0, *stats.dlaplace(epsilon / off).cdf(edges), 1])
        return stats.chisquare(seen, chances * len(noise)).pvalue

    accepts_only_the_stated_scale(p_value)
    assert mechanism.std == pytest.approx(stats.dlaplace(epsilon).std())


@pytest.mark.parametrize(("count", "clamped"), [(0, 1), (4, 4), (600, 9)])
def test_randomized_response(count, clamped):
    mechanism = RandomizedResponse(epsilon=2, max_size=10)
    reports = mechanism.release(np.full(6000, count), seeded(6000))

    def p_value(off):
        weights = np.where(np.arange(1, 10) == clamped, math.exp(2 * off), 1)
        return stats.chisquare(np.bincount(reports)[1:], weights / weights.sum() * 6000).pvalue

    accepts_only_the_stated_scale(p_value)
    estimates = mechanism.estimate(reports)
    assert abs(estimates.mean() - clamped) < 4 * mechanism.std / math.sqrt(6000)
    assert estimates.std() < 1.05 * mechanism.std


@pytest.mark.parametrize("epsilon", [1e-9, 0.1, 3.0, 30.0, 1e6])
@pytest.mark.parametrize("max_size", [3, 300, 10**9])
def test_randomized_response_rounds_against_the_truth(epsilon, max_size):
    a = RandomizedResponse(epsilon=epsilon, max_size=max_size).truth_chance
    assert 0 < math.log1p(a * (max_size - 1) / (1 - a)) <= epsilon


def test_poisson_draws_are_fresh_unless_shared():
    fresh = SubsampledGaussian(noise_multiplier=1, rate=0.2, steps=2)
    first, second = fresh.draws([0, 30_000, 1, 3], seeded(4))
    for kept, chance in ((first, 0.2), (first & second, 0.04)):
        accepts_only_the_stated_scale(
            lambda off, k=kept, p=chance: stats.binomtest(int(k.sum()), 30_004, p * off).pvalue
        )
    first, second = fresh.model_copy(update={"draw": "shared"}).draws(1000)
    assert (first == second).all()


@pytest.mark.parametrize("size", [0, 1, 3, 20])
def test_every_step_runs_and_adds_noise_however_few_the_records(size):
    mechanism, records = (
        SubsampledGaussian(noise_multiplier=1, rate=0.05, steps=9),
        np.zeros((size, 4)),
    )
    releases = np.array([mechanism.release(records[mask]) for mask in mechanism.draws(size)])
    assert len(np.unique(releases)) == 9 * 4


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_record_that_is_not_finite_contributes_zero(bad):
    mechanism, good = Gaussian(noise_multiplier=1, clip=2), [[30.0, 40.0], [0.3, 0.4], [0, 0]]
    np.testing.assert_allclose(mechanism.clipped(good), [[1.2, 1.6], [0.3, 0.4], [0, 0]])
    with_bad = mechanism.release([*good, [bad, 1.0]], seeded())
    assert (with_bad == mechanism.release(good, seeded())).all()


def test_the_noise_does_not_depend_on_the_number_of_records():
    mechanism = Gaussian(noise_multiplier=1)
    few, more = (mechanism.release(np.zeros((size, 5)), seeded()) for size in (32, 33))
    assert (few == more).all()


def test_no_seed_or_fork_repeats_the_noise():
    code = (
        "import os, random, numpy as np, privacy\n"
        "random.seed(0); np.random.seed(0); streams = privacy.Streams()\n"
        "child = os.fork() if hasattr(os, 'fork') else 0\n"
        "child and os.wait()\n"
        "print(streams.below(0, 2**64))"
    )
    printed = [
        line
        for _ in range(2)
        for line in subprocess.check_output([sys.executable, "-c", code]).split()
    ]
    assert len(set(printed)) == len(printed) >= 2


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_keys_cannot_be_stored(duplicate):
    with pytest.raises(TypeError):
        duplicate(Streams())


def test_noise_needs_no_folder_for_numbas_cache():
    code = (
        "import numba.core.caching, privacy\n"
        "numba.core.caching.CacheImpl._locator_classes = []\n"
        "assert privacy.Gaussian(noise_multiplier=1).release([[0.0]])[0]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_empty_draw_gets_noise_if_it_has_a_shape():
    mechanism = Gaussian(noise_multiplier=1)
    with pytest.raises(ValueError, match="empty draw"):
        mechanism.release([])
    assert np.count_nonzero(mechanism.release(np.reshape([], (-1, 3)), seeded())) == 3


def test_each_subsampled_release_needs_a_draw():
    mechanism, rows = SubsampledGaussian(noise_multiplier=1, rate=0.0123, steps=2), np.ones((9, 3))
    assert len([mechanism.release(rows[mask]) for mask in mechanism.draws(len(rows))]) == 2
    for mask in mechanism.draws(len(rows)):
        mechanism.add_noise(rows[mask].sum(0))
    with pytest.raises(ValueError, match="secret sample"):
        mechanism.release(rows)
