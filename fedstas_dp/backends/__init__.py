"""Back ends compute sums of clipped per-record gradients.

The reference back end needs only `base`, `reference`, `flat`, `separate` and `precision`. The
other two are accelerators, and are imported only when they are used.
"""

import logging
from typing import Literal

import torch
from torch import Tensor

from fedstas_dp.backends.base import Backend
from fedstas_dp.backends.checks import check_records
from fedstas_dp.backends.flat import FlatModel
from fedstas_dp.backends.precision import full_precision
from fedstas_dp.backends.probe import Probe
from fedstas_dp.backends.separate import by_record
from fedstas_dp.backends.threads import guard_forks
from fedstas_dp.data.generators import forked
from fedstas_dp.errors import ConfigError, ModelError

__all__ = ["Backend", "FlatModel", "by_record", "check_records", "make_backend"]

log = logging.getLogger(__name__)


def make_backend(
    model: FlatModel,
    inputs: Tensor,
    targets: Tensor,
    kind: Literal["auto", "fast", "opacus", "reference"] = "auto",
) -> Backend:
    """Check the model and loss, and return a back end that trains them.

    Args:
        model: The model and its loss.
        inputs: A few synthetic records, never private ones.
        targets: Their targets.
        kind: "auto" and "opacus" give the reference back end where the fast path, or Opacus,
            cannot take the model. "fast" raises instead.

    Raises:
        ModelError: The model or loss fails, or makes no sense on one record at a time.
    """
    if kind not in ("auto", "fast", "opacus", "reference"):
        raise ConfigError(f"Unknown back end {kind!r}. Use auto, fast, opacus or reference.")
    # glibc hands freed memory back to the system, and faults it in again for the next chunk,
    # until it has seen a block this large (just under its cap of 32 MiB) come and go.
    torch.empty(31 << 20, dtype=torch.uint8)
    guard_forks()
    with forked(), torch.enable_grad(), full_precision(model.device):
        probe = Probe(model, inputs, targets)
        if kind == "reference":
            return probe.reference
        label = "Opacus" if kind == "opacus" else "The fast path"
        try:
            return _accelerator(kind, model, probe)
        except Exception as error:  # The user's code, run in a way that it may not allow.
            fault = f"{label} cannot train this model: {error}".splitlines()[0].split(" Please")[0]
            if kind == "fast":
                raise ModelError(fault) from error
    log.warning("Training one record at a time, which is slower. %s", fault)
    return probe.reference


def _accelerator(kind: str, model: FlatModel, probe: Probe) -> Backend:
    backend: Backend
    if model.loss_reads_weights:
        raise ModelError("its loss reads the model's weights.")
    if kind == "opacus":
        from fedstas_dp.backends.opacus_path import OpacusBackend

        backend = OpacusBackend(model, probe.inputs, probe.activations)
    else:
        from fedstas_dp.backends.fast import FastBackend

        backend = FastBackend(model, probe.inputs, probe.targets, probe.activations)
    probe.check_backend(backend)
    return backend
