"""Secret seeds for the generator behind dropout.

Masks are dealt by position in the batch, so one more record shifts those of all that follow it.
That changes nothing in distribution only while the masks are secret.
"""

import numpy as np
import torch

from fedstas_dp.data.generators import WORDS, fill_generator
from privacy import Streams


def seed_dropout(streams: Streams, device: torch.device) -> None:
    """Seed torch's generators, from which all others that see a record are seeded too."""
    words = np.frombuffer(streams.below(0, 1 << 32 * WORDS).to_bytes(4 * WORDS), "<u4")
    fill_generator(torch.default_generator, words)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(streams.below(0, 1 << 64))
