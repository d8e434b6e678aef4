"""The clients as the server sees them, and the arrays that travel with requests and replies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedstas_dp.protocol.input_map import InputMap
from fedstas_dp.protocol.requests import Request
from privacy import Gate, Ledger
from privacy.core.schema import Ints


@dataclass(frozen=True, eq=False)
class Broadcast:
    """The public state that a request refers to: the model's weights, and the map of its inputs."""

    weights: Tensor
    input_map: InputMap | None = None


@dataclass(frozen=True, eq=False)
class Reply:
    """Released values from some of the clients that were asked, one row for each.

    For a compressed sketch, `values` holds the centroids and `index` picks one for each coordinate.

    For a joint sum there is one reply, which lists the clients that answered. It has one row, the
    noisy total, if they all did, and no row otherwise.
    """

    clients: Ints
    values: NDArray[Any]
    index: NDArray[np.uint8] | None = None


class Federation(Protocol):
    """The clients of a run, whether simulated or on other machines."""

    ledger: Ledger
    """The charges so far and the released sizes. Nothing in it comes from a raw record."""

    def reachable(self, to_evaluate: bool = False) -> NDArray[np.bool_]:
        """Which clients can be asked now. Some may have budget left for the evaluation alone."""
        ...

    def freeze(self, gate: Gate) -> None:
        """Fix the gate for everything but the size reports."""
        ...

    def ask(self, request: Request, broadcast: Broadcast) -> Iterator[Reply]:
        """Charge the request's clients, then yield their replies. One that fails is left out."""
        ...
