"""What a model's outputs stand for."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Reading = Literal["logits", "probability", "value"]
"""A logit or a probability, for each class or for the second of two, or else a number."""


def log_probabilities(outputs: "Tensor", reading: Reading) -> "Tensor":
    """A row of float64 log probabilities for each record, from that record's outputs alone."""
    logits = outputs.reshape(len(outputs), outputs.shape[1:].numel()).double()
    if reading == "probability":
        logits = logits.logit(1e-7) if logits.shape[1] == 1 else logits.clamp(1e-7).log()
    if logits.shape[1] == 1:
        logits = logits * logits.new_tensor([0, 1])
    return logits.T.contiguous().log_softmax(0).T  # Faster with records on the inner axis.
