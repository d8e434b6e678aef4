"""A large model's first sketch reads labels alone, and is that of the whole records."""

import numpy as np
import torch
from torch import nn

import fedstas_dp
from fedstas_dp.client import task
from fedstas_dp.client.releases import sketch
from fedstas_dp.client.releases.sketch import of_labels


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3)

    def forward(self, ids):
        return self.table(ids).mean(1)


def test_labels_alone_give_the_same_clipped_sums(monkeypatch):
    compared = []

    def both(contribution):
        def sums(batch, clip):
            compared.append((contribution(batch, clip), of_labels(contribution)(batch, clip)))
            return compared[-1][1].clone()

        return sums

    monkeypatch.setattr(task, "_LARGE_MODEL", 0)
    monkeypatch.setattr(sketch, "of_labels", both)
    rng = np.random.default_rng(0)
    clients = [
        ([rng.integers(5, size=2 + k % 3) for k in range(size)], rng.integers(3, size=size))
        for size in (9, 0, 14, 6)
    ]
    fedstas_dp.run(model=Bag(), clients=clients, rounds=1, clients_per_round=2)
    assert compared
    for whole, short in compared:
        assert whole.any()
        torch.testing.assert_close(short, whole)
