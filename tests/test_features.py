import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.fft import dctn

from fedstas_dp.errors import ConfigError
from fedstas_dp.features import FEATURE_NORM, build_features

each_encoder = pytest.mark.parametrize("name", ["dct", "edges", "scattering", "textures"])


def random_images(count, shape, seed=0):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


def encode(name, images):
    return build_features(name, tuple(images.shape[1:]))(images)


def test_none_passes_any_data_through():
    rows = torch.ones(3, 5)
    assert encode("none", rows) is rows


def test_unknown_name_lists_the_choices():
    with pytest.raises(ConfigError, match="none, dct, edges, scattering"):
        build_features("hog", (1, 8, 8))


@each_encoder
@pytest.mark.parametrize("shape", [(), (30,), (28, 28), (1, 1, 30), (0, 8, 8), (1, 2, 8, 8)])
def test_records_that_are_not_images_are_refused(name, shape):
    with pytest.raises(ConfigError, match="need images"):
        build_features(name, shape)


@each_encoder
def test_encoders_hold_nothing_to_train_or_save(name):
    assert not build_features(name, (1, 8, 8)).state_dict()


@each_encoder
@settings(max_examples=20)
@given(st.integers(0, 3), st.tuples(st.integers(1, 3), st.integers(2, 70), st.integers(2, 70)))
def test_shape_and_length_of_the_output(name, count, shape):
    features = encode(name, random_images(count, shape) - 0.3)
    expected = {
        "dct": shape,
        "edges": (16 * shape[0], 7, 7),
        "scattering": (49 * shape[0], 7, 7),
        "textures": (2956 * shape[0],),
    }
    assert features.shape == (count, *expected[name])
    torch.testing.assert_close(features.flatten(1).norm(dim=1), torch.full((count,), FEATURE_NORM))


@each_encoder
@pytest.mark.parametrize("intruder", [0.0, -1e38, math.inf, math.nan])
def test_one_record_changes_no_bit_of_another(name, intruder):
    images = random_images(5, (3, 12, 12))
    encoder = build_features(name, (3, 12, 12))
    before = encoder(images)
    images[2] = intruder
    others = [0, 1, 3, 4]
    assert torch.equal(encoder(images)[others], before[others])


@each_encoder
def test_a_record_encodes_the_same_alone_and_among_many(name):
    images = random_images(300, (1, 28, 28))
    together = encode(name, images)
    for index in (0, 150, 299):
        torch.testing.assert_close(encode(name, images[index, None])[0], together[index])


@each_encoder
def test_pixel_scale_and_type_do_not_matter(name):
    pixels = (random_images(4, (1, 8, 8)) * 255).to(torch.uint8)
    torch.testing.assert_close(encode(name, pixels), encode(name, pixels.double() / 255))


@each_encoder
def test_a_blank_image_gives_zeros(name):
    assert not encode(name, torch.zeros(1, 1, 8, 8)).any()


def stroke(shift=0, slant=0.0, height=8):
    y, x = torch.meshgrid(*[torch.arange(28.0) - 13.5] * 2, indexing="ij")
    ring = torch.hypot((x - shift - slant * y) / (0.6 * height), y / height)
    return (1 - 4 * (ring - 0.8).abs()).clamp(min=0)[None]


def test_textures_see_a_moved_slanted_or_smaller_shape_as_the_same():
    images = torch.stack([stroke(), stroke(shift=4), stroke(slant=0.5), stroke(height=6)])
    upright, plain = (
        encode(name, images).flatten(1) / FEATURE_NORM for name in ("textures", "edges")
    )
    assert (upright @ upright[0]).min() > 0.95 and (plain @ plain[0])[1:].max() < 0.9


def test_putting_one_shape_upright_changes_no_bit_of_another():
    images = torch.stack([stroke(k % 5, k / 40) for k in range(20)])
    others = images.clone()
    others[::3] = 1  # These span the image, and so stay as they are.
    kept = torch.arange(20) % 3 > 0
    assert torch.equal(encode("textures", images)[kept], encode("textures", others)[kept])


def test_dct_agrees_with_scipy():
    image = random_images(1, (2, 9, 14))
    frequency = np.hypot(*np.ogrid[:9, :14])
    weight = (1 + frequency**2) ** 0.3 / np.sqrt(1 + (frequency / 8) ** 4)
    weight[0, 0] = 0.1
    expected = dctn(image.sqrt().numpy(), axes=(2, 3), norm="ortho") * weight
    expected *= FEATURE_NORM / np.linalg.norm(expected)
    np.testing.assert_allclose(encode("dct", image), expected, atol=1e-4)


def striped_patch(angle, shift=0):
    rows, columns = torch.arange(28.0)[:, None] - 13.5 - shift, torch.arange(28.0) - 13.5
    stripes = torch.cos(0.75 * math.pi * (rows * math.cos(angle) + columns * math.sin(angle)))
    return (stripes * torch.exp(-(rows**2 + columns**2) / 50))[None, None]


@pytest.mark.parametrize("index", range(6))
def test_scattering_finds_the_angle_of_stripes(index):
    fine_maps = encode("scattering", striped_patch(index * math.pi / 6))[0, 1:7]
    assert fine_maps[:, 3, 3].argmax() == index


def test_scattering_barely_moves_under_a_shift_that_flips_the_pixels():
    patch, shifted = striped_patch(0), striped_patch(0, shift=1)
    assert torch.cosine_similarity(patch.flatten(), shifted.flatten(), dim=0) < 0
    features = encode("scattering", torch.cat([patch, shifted])).flatten(1)
    assert torch.cosine_similarity(features[0], features[1], dim=0) > 0.8


@pytest.mark.parametrize("index", range(8))
def test_edges_find_the_direction_in_which_brightness_rises(index):
    rows, columns = torch.arange(28.0)[:, None] - 13.5, torch.arange(28.0) - 13.5
    angle = index * math.pi / 4
    step = torch.sigmoid(columns * math.cos(angle) + rows * math.sin(angle))
    spot = (step - 0.5) * torch.exp(-(rows**2 + columns**2) / 50)
    slopes = encode("edges", spot[None, None])[0, 8:, 3, 3]
    assert slopes[index] > 0 > slopes[(index + 4) % 8]
