"""The fast back end: many clients in one pass, and norms without per-record gradients."""

import threading
import warnings
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedstas_dp.backends.base import CHUNK_VALUES, FLOAT32_ROWS, Indices, clipped
from fedstas_dp.backends.clipping import clip_factors, nan_unless_finite
from fedstas_dp.backends.fast.chunks import LARGE_PRODUCT, Chunk, cut
from fedstas_dp.backends.fast.gradients import Gradients, RankOne
from fedstas_dp.backends.fast.persons import person_factors
from fedstas_dp.backends.fast.rules import RULES
from fedstas_dp.backends.fast.substitutes import Substituted
from fedstas_dp.backends.fast.tape import Tape
from fedstas_dp.backends.flat import FlatModel, Slot, copy_module
from fedstas_dp.backends.reference import ReferenceBackend
from fedstas_dp.backends.separate import NO_BATCHING_RULE
from fedstas_dp.data.fields import each, parts_of
from fedstas_dp.data.state import Isolated
from fedstas_dp.errors import ModelError
from fedstas_dp.models import cross_entropy, is_unmodified, squared_error

Data = tuple[Tensor, Tensor]
_EXACT = nn.Sequential, nn.Flatten, nn.Linear, nn.ReLU  # Each rounds a row alike in any pass.


class FastBackend(ReferenceBackend):
    """Takes any model that vmap can run. `tape` says how records are kept apart."""

    name = "fast"
    thread_safe = True

    def __init__(self, model: FlatModel, inputs: Tensor, targets: Tensor, activations: int) -> None:
        """Raises if the model cannot run here. `inputs` and `targets` are synthetic."""
        if model.private_state.generators:
            raise ModelError(
                "it holds a random generator of its own. Draw from torch's global one."
            )
        super().__init__(model, inputs, activations)
        self._module = model.training_copy()
        self._slots = dict(zip(map(id, model.parameters(self._module)), model.slots, strict=True))
        self._threads, self._plainly = threading.local(), threading.Lock()
        pair = Chunk(0, np.arange(2), [2], model.device)
        with warnings.catch_warnings():
            # Where vmap has no rule it loops, and the backward pass is quadratic in the records.
            warnings.filterwarnings("error", NO_BATCHING_RULE)
            gradients, _ = self._backward(
                pair, model.initial()[None], inputs[:2].clone(), targets[:2]
            )
        self.record_values = activations * 2 + sum(part.size() for part in gradients.values()) // 2
        # A chunk costs milliseconds of Python. It also reads and writes whole models, so a large
        # model gets larger chunks.
        room = max(2 * CHUNK_VALUES, 8 * model.size + 4 * model.frozen_size)
        self._chunk_rows = max(1, room // self.record_values)
        model.evaluation_mode = Substituted

    def rounds_alike(self, rows: Indices) -> NDArray[np.bool_]:
        model = self._model
        dense = all(type(m) in _EXACT and is_unmodified(m) for m in self._module.modules())
        small = all(slot.shape.numel() * FLOAT32_ROWS < LARGE_PRODUCT for slot in model.slots)
        plain = model.device.type == "cpu" and model.loss in (cross_entropy, squared_error)
        return (rows <= FLOAT32_ROWS) & (dense and small and plain)

    def _own_module(self) -> nn.Module:
        """This thread's copy, in the state in which it came. Parameters are not copied."""
        if not hasattr(self._threads, "module"):
            shared = (*self._module.parameters(), *self._module.buffers())
            self._threads.module = Isolated(copy_module(self._module, shared))
        return self._threads.module

    def _outputs(self, weights: Tensor, inputs: Tensor) -> Tensor:
        chunk = Chunk(0, np.arange(len(inputs)), [len(inputs)], self._model.device)
        with torch.no_grad():
            tape = Tape(RULES, self._slots, chunk, weights.to(chunk.device)[None])
            return tape.forward(self._own_module(), inputs.to(chunk.device, copy=True)).detach()

    def _fill(
        self,
        sums: Tensor,
        weights: Tensor,
        data: Data,
        rows: Indices,
        counts: Indices,
        clip: float | None,
        lengths: Indices | None,
        whole: int = 0,
        limit: int | None = None,
    ) -> None:
        scale = self._input_values / max(1, data[0][:1].numel())
        limit = limit or max(1, int(self._chunk_rows * scale))
        for chunk in cut(rows, counts, lengths, limit, sums.device, whole):
            clients = slice(chunk.first, chunk.first + len(chunk.counts))
            own = weights if len(weights) == 1 else weights[clients]
            out = torch.empty_like(sums[clients]) if chunk.continues else sums[clients]
            if not len(chunk.rows):
                out.zero_()
            elif len(chunk.rows) > limit:  # One person, with too many rows for one pass.
                total = torch.empty_like(out, dtype=torch.float64)
                self._fill(total, own, data, chunk.rows, np.array(chunk.counts), None, None)
                out[0] = clipped(total[0] / len(chunk.rows), clip)
            else:
                self._write_or_split(out, chunk, own, data, clip)
            if chunk.continues:
                sums[clients] += out

    def _write_or_split(
        self, out: Tensor, chunk: Chunk, weights: Tensor, data: Data, clip: float | None
    ) -> None:
        """Halve a chunk that raises until the record at fault is alone, and run that plainly."""
        with suppress(Exception):
            return self._write(out, chunk, weights, data, clip)
        counts, half = np.array(chunk.counts), len(chunk.rows) // 2
        if not half:
            with self._plainly:
                return super()._fill(out, weights, data, chunk.rows, counts, clip, None)
        self._fill(out, weights, data, chunk.rows, counts, clip, chunk.lengths, chunk.whole, half)

    def _backward(
        self, chunk: Chunk, weights: Tensor, inputs: Tensor, targets: Tensor
    ) -> tuple[dict[Slot, Gradients], Tensor]:
        with torch.enable_grad():
            tape = Tape(RULES, self._slots, chunk, weights)
            losses = self._model.losses(tape.forward(self._own_module(), inputs), targets)
            return tape.gradients(losses), losses

    def _write(
        self, out: Tensor, chunk: Chunk, weights: Tensor, data: Data, clip: float | None
    ) -> None:
        rows = torch.from_numpy(chunk.rows.astype(np.int64)).to(chunk.device)
        drawn = each(lambda part: part.index_select(0, rows), data[0])
        targets = data[1].index_select(0, rows)
        gradients, losses = self._backward(chunk, weights, drawn, targets)
        with torch.no_grad():
            squared = nan_unless_finite(losses).double()
            for given, stored in zip(parts_of(drawn), parts_of(data[0]), strict=True):
                if given._version:  # the model has changed it in place
                    squared += nan_unless_finite(stored.index_select(0, rows))
                elif not any(_is_factor(given, part) for part in gradients.values()):
                    squared += nan_unless_finite(given)
            for part in gradients.values():
                squared += part.squared_norms()
            factors, dropped = clip_factors(squared, clip)
            if chunk.lengths is not None:
                factors = person_factors(gradients.values(), squared, dropped, chunk.lengths, clip)
            factors = factors.unsqueeze(1)
            for slot in self._model.slots:
                if slot in gradients:
                    gradients[slot].write_sums(slot.of(out), chunk, factors, dropped)
                else:
                    slot.of(out).zero_()


def _is_factor(inputs: Tensor, gradients: Gradients) -> bool:
    """Whether these gradients' norms take in each whole input, and so show if it is finite."""
    if not isinstance(gradients, RankOne):
        return False
    side = gradients.right.values
    same_place = side.data_ptr() == inputs.data_ptr() and side.nbytes == inputs.nbytes
    return same_place and side.is_contiguous()
