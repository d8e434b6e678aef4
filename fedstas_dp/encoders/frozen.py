"""A pretrained model as fixed features of texts or images.

A record's features depend on that record alone, down to their rounding. It is tokenized or resized
by itself, and never padded. Kernels round differently for each batch shape and for each place in a
batch, so both follow from the record: the shape from its length, and the place from its hash.
Places that no record takes are blank. Only listed architectures see several records at once. Any
other may draw at random or adapt itself, so it starts each record from one state and one seed.
"""

import hashlib
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

from fedstas_dp.backends.fast.substitutes import Substituted
from fedstas_dp.backends.precision import full_precision
from fedstas_dp.data.generators import ALIKE, forked, seeded
from fedstas_dp.data.state import Snapshot
from fedstas_dp.data.text import TEXT_LENGTH, text_of
from fedstas_dp.encoders.cache import FeatureCache
from fedstas_dp.encoders.source import POOLING, WEIGHTS, Source, files_in, find_source
from fedstas_dp.errors import ConfigError, DataError

MAX_TOKENS = 512
_RECIPE = 3
"""Part of the cache's key. Raise it with any change that alters features."""
_SEPARATE = {"bert", "distilbert", "mpnet", "roberta", "xlm-roberta", "dinov2", "resnet", "vit"}
"""Architectures that draw nothing, store nothing and keep records apart in evaluation mode."""
_BATCH_TOKENS = {"cpu": 128, "cuda": 16384}
_IMAGE_TOKENS = 256
_SAVE_SECONDS = 10
_QUIET_BATCHES = 32
_OWN_FILES: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


class FrozenEncoder(nn.Module):
    """Maps a batch of inputs to vectors of length `norm`. It has no parameters of its own.

    Attributes:
        name: `hf:NAME@REVISION`. It holds no path, so it may be shared.
    """

    def __init__(self, source: Source, device: torch.device, norm: float) -> None:
        super().__init__()
        self.name, self._folder, self._device, self._norm = source.name, source.folder, device, norm
        self._settled = False

    def forward(self, inputs: Tensor) -> Tensor:
        return self._joined(
            inputs, [row for _, row in sorted(self._encode(inputs, range(len(inputs))))]
        )

    def cached(self, inputs: Tensor) -> Tensor:
        """As calling the module, but no record is encoded twice for this user."""
        libraries = [version(name) for name in ("torch", "transformers", "pillow")]
        cache = FeatureCache(repr((self.name, self._device.type, libraries, _RECIPE)))
        form = f"{inputs.dtype}{tuple(inputs.shape[1:])}".encode()
        keys = [hashlib.sha256(form + row.tobytes()).digest() for row in self._own(inputs).numpy()]
        known, fresh, saved = cache.get(keys), {}, time.monotonic()
        rows = list({key: row for row, key in enumerate(keys) if key not in known}.values())
        for row, features in self._encode(inputs, rows):
            known[keys[row]] = fresh[keys[row]] = features
            if time.monotonic() > saved + _SAVE_SECONDS:
                cache.put(fresh)
                fresh, saved = {}, time.monotonic()
        cache.put(fresh)
        return self._joined(inputs, [known[key] for key in keys])

    def _joined(self, inputs: Tensor, rows: list[np.ndarray]) -> Tensor:
        if not rows:
            return self.cached(inputs.new_zeros(1, *inputs.shape[1:]))[:0]
        return torch.from_numpy(np.stack(rows)).to(inputs.device) * self._norm

    def _own(self, inputs: Tensor) -> Tensor:
        """The part of the inputs that is encoded."""
        return inputs.cpu()

    def _tokens(self, record: Tensor) -> int:
        """The record's length. Records of one length have model inputs of one shape."""
        raise NotImplementedError

    def _prepared(self, records: list[Tensor]) -> list[Tensor]:
        """Each record as the model takes it."""
        raise NotImplementedError

    def _pooled(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def _encode(self, inputs: Tensor, rows: Sequence[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Each of these rows, in any order, with its features at length 1."""
        records = self._own(inputs)
        queues: dict[int, list[list[int]]] = {}
        for row in rows:
            if (tokens := self._tokens(records[row])) not in queues:
                size = self._separate * _BATCH_TOKENS[self._device.type] // tokens
                queues[tokens] = [[] for _ in range(max(1, size))]
            places = queues[tokens]
            places[zlib.crc32(records[row].numpy().tobytes()) % len(places)].append(row)
        turns: Any = [turn for places in queues.values() for turn in zip_longest(*places)]
        if len(turns) > _QUIET_BATCHES:
            turns = track(turns, f"Encoding {len(rows):,} records", console=Console(stderr=True))
        for turn in turns:
            taken = {place: row for place, row in enumerate(turn) if row is not None}
            placed = {place: records[row] for place, row in taken.items()}
            features = self._batch(placed, len(turn)) if self._separate else self._alone(placed[0])
            yield from ((row, features[place]) for place, row in taken.items())

    def _batch(self, placed: dict[int, Tensor], size: int) -> np.ndarray:
        """The features of a batch that has these records at these places."""
        given = torch.stack(self._prepared(list(placed.values())))
        batch = given.new_zeros(size, *given.shape[1:])
        batch[list(placed)] = given
        with torch.no_grad(), full_precision(self._device), Substituted():
            return functional.normalize(self._pooled(batch.to(self._device))).cpu().numpy()

    def _alone(self, record: Tensor) -> np.ndarray:
        """A batch of one, which leaves no trace in the model or in a random generator."""
        model = self._model
        if not self._settled:  # Spares BigBird from rebuilding its layers for each short text.
            with seeded([], ALIKE), forked(0):
                self._batch({0: torch.zeros_like(record)}, 1)
            self._settled = True
        tables = (t for m in model.modules() for t in (vars(m), m._modules, m._buffers))
        with seeded([], ALIKE), forked(0):
            before = Snapshot([vars(model.config), *tables, *model.buffers()])
            try:
                return self._batch({0: record}, 1)
            finally:
                before.restore()

    @property
    def _separate(self) -> bool:
        return self._model.config.model_type in _SEPARATE

    @cached_property
    def _loaded(self) -> tuple[Any, bool]:
        """The model, and whether its pooling layer is a trained one.

        The library is handed the tensors, so no entry of config.json can point it to other weights
        or to attention kernels from the Hub.
        """
        from transformers import MODEL_MAPPING, AutoConfig
        from transformers.utils import logging

        config = AutoConfig.from_pretrained(self._folder, **_OWN_FILES)
        if config.is_encoder_decoder or getattr(config, "quantization_config", None):
            raise ValueError("encoder-decoder and quantized models are not supported")
        architecture: Any = MODEL_MAPPING[type(config)]
        tensors: dict[str, Tensor] = {}
        for file in files_in(self._folder, WEIGHTS):
            tensors |= safetensors.torch.load_file(file)
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # It would list the weights of the unused head.
        try:
            with forked():
                model, found = architecture.from_pretrained(
                    None,
                    config=config,
                    state_dict=tensors,
                    dtype=torch.float32,
                    attn_implementation="eager",
                    experts_implementation="eager",
                    output_loading_info=True,
                )
        finally:
            logging.set_verbosity(verbosity)
        if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"its weights lack {missing[0]}")
        return model.to(self._device).eval(), not found["missing_keys"]

    @property
    def _model(self) -> Any:
        return self._loaded[0]


class TextEncoder(FrozenEncoder):
    """Encodes the text at the end of each row, and passes the row's other inputs through."""

    def _own(self, inputs: Tensor) -> Tensor:
        return inputs[:, -TEXT_LENGTH:].cpu()

    def _joined(self, inputs: Tensor, rows: list[np.ndarray]) -> Tensor:
        features = super()._joined(inputs, rows)
        return torch.cat([inputs[:, :-TEXT_LENGTH].float(), features], 1) if rows else features

    def _tokens(self, record: Tensor) -> int:
        return len(self._prepared([record])[0])

    def _prepared(self, records: list[Tensor]) -> list[Tensor]:
        # Two positions are kept free, since RoBERTa counts them from 2.
        positions = getattr(self._model.config, "max_position_embeddings", MAX_TOKENS + 2) - 2
        most = min(MAX_TOKENS, self._tokenizer.model_max_length, positions)
        texts = [text_of(record.numpy()) for record in records]
        tokenized = self._tokenizer(texts, padding=False, truncation=True, max_length=most)
        return [torch.tensor(ids or [0]) for ids in tokenized.input_ids]

    def _pooled(self, batch: Tensor) -> Tensor:
        states = self._model(input_ids=batch).last_hidden_state
        return states[:, 0] if self._first_token else states.mean(1)

    @cached_property
    def _first_token(self) -> bool:
        file = self._folder / POOLING
        pooling = json.loads(file.read_bytes()) if file.exists() else {}
        return bool(pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls")

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer: Any = AutoTokenizer.from_pretrained(self._folder, **_OWN_FILES)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer. Save one into the same folder")
        if len(tokenizer) > self._model.get_input_embeddings().num_embeddings:
            raise ValueError("its tokenizer has more tokens than its model")
        return tokenizer


class ImageEncoder(FrozenEncoder):
    """Encodes images with values from 0 to 1, after the model's own resizing and scaling."""

    def _tokens(self, record: Tensor) -> int:
        return _IMAGE_TOKENS

    def _prepared(self, records: list[Tensor]) -> list[Tensor]:
        processor = self._processor

        def pixels(image: Tensor) -> Tensor:
            values = image.float().nan_to_num(0, 1, 0) * (255 if image.is_floating_point() else 1)
            if values.min() < -0.5 or values.max() > 255.5:
                raise DataError(
                    "an encoder standardises images itself, so give it values from 0 to 1, or "
                    "integers up to 255"
                )
            rgb = values.round().byte().expand(3, -1, -1).permute(1, 2, 0)
            return processor(Image.fromarray(rgb.numpy()), return_tensors="pt").pixel_values[0]

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(pixels, records))

    def _pooled(self, batch: Tensor) -> Tensor:
        outputs = self._model(pixel_values=batch)
        if self._loaded[1] and outputs.get("pooler_output") is not None:
            return outputs.pooler_output.flatten(1)
        states = outputs.last_hidden_state
        return states[:, 0] if states.dim() == 3 else states.mean((2, 3))

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self._folder, backend="pil", **_OWN_FILES)


def load_encoder(
    features: str, shape: tuple[int, ...], device: torch.device, norm: float
) -> FrozenEncoder:
    """The encoder that `features` names, checked on a blank record of this shape."""
    source = find_source(features)
    if (source.folder / "preprocessor_config.json").exists():
        encoder: FrozenEncoder = ImageEncoder(source, device, norm)
        fits = len(shape) == 3 and shape[0] in (1, 3)
        needs = "images of shape (1 or 3, height, width)"
    else:
        encoder = TextEncoder(source, device, norm)
        fits = len(shape) == 1 and shape[0] >= TEXT_LENGTH
        needs = "text (data.text_column), since it has no preprocessor_config.json for images"
    if not fits:
        raise ConfigError(f"features: {features} takes {needs}, but a record has shape {shape}")
    try:
        encoder.cached(torch.zeros(1, *shape))
    except Exception as error:  # The library raises many types.
        raise ConfigError(f"features: {features} cannot serve as an encoder: {error}") from None
    return encoder
