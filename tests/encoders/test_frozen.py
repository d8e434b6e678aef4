import json
import random
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch

from fedstas_dp import InputError
from fedstas_dp.data.text import TEXT_LENGTH, text_inputs
from fedstas_dp.encoders.frozen import _SEPARATE, FrozenEncoder
from fedstas_dp.features import FEATURE_NORM, build_features

pytestmark = pytest.mark.hf
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
TEXT, IMAGE = (TEXT_LENGTH,), (3, 10, 12)
ODD = ["", " ", "card " * 100_000, "\x00\ud800 \U0001f4b3", "[PAD] [SEP]"]


@pytest.fixture
def copy(text_encoder, tmp_path):
    return Path(shutil.copytree(text_encoder.removeprefix("hf:"), tmp_path / "copy"))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_independent(encoder, inputs):
    """Not one bit of a record's features follows its companions or its place among them."""
    together = encoder(inputs)
    assert torch.allclose(together.norm(dim=1), torch.tensor(FEATURE_NORM))
    assert len(together.unique(dim=0)) > len(inputs) / 2
    some = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[::2]
    assert torch.equal(encoder(inputs[some]), together[some])
    for row in range(-8, 0):
        assert torch.equal(encoder(inputs[row][None])[0], together[row])
    with torch.autocast("cpu"):
        assert torch.equal(encoder(inputs[some]), together[some])


def test_a_text_is_encoded_alone(text_encoder, sentences, threads):
    assert_independent(build_features(text_encoder, TEXT), text_inputs(sentences + ODD))


def test_an_image_is_encoded_alone(image_encoder, threads, monkeypatch):
    monkeypatch.setattr("fedstas_dp.encoders.frozen._IMAGE_TOKENS", 17)  # Several to a batch.
    images = torch.rand(20, *IMAGE, generator=torch.Generator().manual_seed(0))
    images[-1], images[-2] = torch.nan, 0
    assert_independent(build_features(image_encoder, IMAGE), images)


@pytest.mark.parametrize("kind", sorted(_SEPARATE))
def test_each_listed_architecture_keeps_records_apart(kind, copy, sentences, monkeypatch):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    sizes |= {"image_size": 16, "patch_size": 8, "depths": [1] * 4, "hidden_sizes": [16] * 4}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(copy)
    inputs = text_inputs(sentences[:40] + ODD)
    if model.main_input_name == "pixel_values":
        monkeypatch.setattr("fedstas_dp.encoders.frozen._IMAGE_TOKENS", 17)
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(copy)
        inputs = torch.rand(20, *IMAGE)
    assert_independent(build_features(f"hf:{copy}", inputs.shape[1:]), inputs)


def test_a_model_from_the_hub_gives_its_published_embeddings(sentences):
    from transformers import AutoModel, AutoTokenizer

    encoder, name = build_features(MINILM, TEXT), MINILM.removeprefix("hf:")
    assert_independent(encoder, text_inputs(sentences[:40] + ODD))
    batch = AutoTokenizer.from_pretrained(name)(sentences[:9], padding=True, return_tensors="pt")
    states = AutoModel.from_pretrained(name)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))
    found = encoder(text_inputs(sentences[:9]))
    assert torch.allclose(found / FEATURE_NORM, expected, atol=1e-5)
    assert len(encoder.name.removeprefix(f"{MINILM}@")) == 40
    assert build_features(encoder.name, TEXT).name == encoder.name


def test_an_architecture_that_is_not_listed_sees_one_record(text_encoder, sentences, monkeypatch):
    monkeypatch.setattr("fedstas_dp.encoders.frozen._SEPARATE", set())
    encoder = build_features(text_encoder, TEXT)
    encoder._model.embeddings.register_forward_hook(lambda _, given, out: out + out.mean(0))
    assert_independent(encoder, text_inputs(sentences[:40]))


def test_an_encoder_that_draws_at_random_gives_each_record_the_same_draws(tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTMAEConfig(**sizes, image_size=16, patch_size=4, initializer_range=0.2)
    torch.manual_seed(0)
    transformers.ViTMAEModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    images, before = torch.rand(12, *IMAGE), torch.get_rng_state()
    encoder = build_features(f"hf:{tmp_path}", IMAGE)
    assert_independent(encoder, images)
    assert torch.equal(encoder.cached(images)[1:], encoder(images[1:]))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_record_leaves_no_trace_in_an_unlisted_model(text_encoder, sentences, monkeypatch):
    def adapt(layer, given, out):
        layer.longest = max(getattr(layer, "longest", 0), out.shape[1])
        layer.token_type_ids[:, : layer.longest] = 1
        drawn = random.random() + np.random.rand()  # noqa: NPY002
        return out + layer.longest * torch.arange(32) / 99 + drawn

    monkeypatch.setattr("fedstas_dp.encoders.frozen._SEPARATE", set())
    encoder = build_features(text_encoder, TEXT)
    encoder._model.embeddings.register_forward_hook(adapt)
    assert_independent(encoder, text_inputs(sentences[:20]))


def test_an_untrained_pooling_layer_is_not_used(image_encoder):
    images, found = torch.rand(2, *IMAGE), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        found.append(build_features(image_encoder, IMAGE)(images))
    assert torch.equal(*found)


def test_pixels_may_be_grey_or_integers_but_not_standardised(image_encoder):
    grey = torch.randint(256, (2, 1, 10, 12), dtype=torch.uint8)
    encoder = build_features(image_encoder, IMAGE)
    assert torch.equal(encoder(grey), encoder(grey.expand(-1, 3, -1, -1) / 255))
    with pytest.raises(InputError, match="from 0 to 1"):
        encoder(torch.randn(2, *IMAGE))


def test_a_record_is_encoded_once_in_any_order(text_encoder, sentences, cache, monkeypatch):
    inputs = text_inputs(sentences)
    first = build_features(text_encoder, TEXT).cached(inputs)
    assert torch.equal(first, build_features(text_encoder, TEXT)(inputs))
    monkeypatch.delattr(FrozenEncoder, "_loaded")
    again = build_features(text_encoder, TEXT).cached(inputs[50:].flip(0))
    assert torch.equal(again, first[50:].flip(0))
    (file,) = cache.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, file)] == [0o700, 0o600]


def test_the_cache_follows_the_weights(save_text_encoder, sentences, tmp_path):
    inputs, found = text_inputs(sentences[:5]), []
    for seed in (0, 1):
        encoder = build_features(save_text_encoder(tmp_path / "one", seed), TEXT)
        found.append(encoder.cached(inputs))
        assert torch.equal(found[-1], encoder(inputs))
    assert not torch.allclose(*found)


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_an_unusable_cache_only_warns(fault, text_encoder, sentences, cache, caplog):
    encoder, inputs = build_features(text_encoder, TEXT), text_inputs(sentences[:5])
    next(cache.iterdir()).write_bytes(b"no database" * 100)
    if fault == "unwritable":
        shutil.rmtree(cache)
        cache.touch()
    assert torch.equal(encoder.cached(inputs), encoder(inputs))
    assert "not cached" in caplog.text


def test_pickled_weights_are_refused(copy):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        build_features(f"hf:{copy}", TEXT)


def test_code_and_weights_that_a_configuration_points_to_are_not_loaded(copy, text_encoder):
    (copy / "own.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    (copy / "adapter_model.bin").write_bytes(b"not a pickle")
    own = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    edit(copy / "config.json", auto_map=own, transformers_weights="adapter_model.bin")
    edit(copy / "config.json", attn_implementation="no such kernel")
    edit(copy / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    inputs = text_inputs(["my card"])
    found, expected = (build_features(name, TEXT)(inputs) for name in (f"hf:{copy}", text_encoder))
    assert torch.equal(found, expected)
    edit(copy / "config.json", model_type="own")
    with pytest.raises(InputError, match="custom code"):
        build_features(f"hf:{copy}", TEXT)
    assert not (copy / "ran").exists()


def test_an_incomplete_folder_is_refused(copy):
    for file in copy.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        build_features(f"hf:{copy}", TEXT)
    edit(copy / "config.json", num_hidden_layers=3)
    with pytest.raises(InputError, match="weights lack"):
        build_features(f"hf:{copy}", TEXT)
    with pytest.raises(InputError, match="not a folder"):
        build_features(f"hf:{copy}/absent", TEXT)


def test_the_other_kind_of_input_is_refused(text_encoder, image_encoder):
    with pytest.raises(InputError, match="takes text"):
        build_features(text_encoder, IMAGE)
    with pytest.raises(InputError, match="takes images"):
        build_features(image_encoder, TEXT)
