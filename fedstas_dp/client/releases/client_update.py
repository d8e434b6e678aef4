"""The model update of DP-FedAvg, where the unit is a whole client."""

import math

import numpy as np
import torch
from torch import Tensor

from fedstas_dp.client.contributions import Batch, whole_clients
from fedstas_dp.client.releases.base import Release
from fedstas_dp.client.releases.update import local_steps
from fedstas_dp.client.sums import Holdings, Sums
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.protocol.requests import ClientUpdateRequest
from privacy import Streams
from privacy.core.schema import Ints


class ClientUpdateRelease(Release[ClientUpdateRequest]):
    """Plain local steps, whose whole change is the client's one contribution."""

    def prepare(self) -> None:
        self.width = self.task.model.size + (self.request.vote > 0)
        self.contribution = whole_clients(self._changes, self.width)

    def _changes(self, batch: Batch, clients: Ints) -> Tensor:
        """Local steps can magnify rounding without limit, so no client's may follow another's."""
        seeds = [str(batch.streams.below(client, 2**128)) for client in range(len(batch.counts))]
        share = self.task.backend.rounds_alike(batch.counts[clients])
        share &= not isinstance(batch.inputs, LazyRecords)
        share |= self.request.local_steps.steps == 1
        groups = np.split(clients, np.flatnonzero(~(share[1:] & share[:-1])) + 1)
        return torch.cat([self._together(batch, group, seeds) for group in groups])

    def _together(self, batch: Batch, clients: Ints, seeds: list[str]) -> Tensor:
        request, counts = self.request, batch.counts[clients]
        rows = batch.rows[batch.counts[: clients[0]].sum() :][: counts.sum()]
        sums = Sums(
            Holdings(batch.inputs, batch.targets, rows, None, counts),
            request.local_steps,
            counts.astype(np.float64),
            Streams.repeatable(seeds[client] for client in clients),
            add_noise=lambda *_: None,
        )
        changes = local_steps(request.sgd, self.task.backend, self.weights, sums).double()
        lengths = changes.norm(dim=1, keepdim=True)
        changes /= lengths.clamp(min=request.bound)
        if not request.vote:
            return changes
        votes = torch.where(lengths > request.bound, request.vote, -request.vote)
        return torch.cat([changes * math.sqrt(1 - request.vote**2), votes], 1)
