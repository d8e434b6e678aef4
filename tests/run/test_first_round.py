"""A shared total pays for nothing after the size reports that would leave it without a round."""

import numpy as np
import pytest
import torch

import fedstas_dp


@pytest.mark.parametrize(("total", "holdout"), [(1.2, 0.0), (1.4, 0.0), (1.6, 0.1)])
def test_statistics_and_sketches_leave_enough_for_a_round(tmp_path, monkeypatch, total, holdout):
    monkeypatch.setattr("privacy.core.randomness.os.urandom", np.random.default_rng(0).bytes)
    x = torch.randn(2100, 6, generator=torch.Generator().manual_seed(0))
    clients = list(zip(x.split(300), (x[:, 0] > 0).long().split(300), strict=True))
    # The dry run plans no statistics for clients so small, and the real plan has several.
    settings = {"rounds": 10, "trust": "central", "sizes.assumed": 1, "evaluation.holdout": holdout}
    settings |= {"budget.ledger": tmp_path / "total.jsonl", "budget.total_epsilon": total}
    report = fedstas_dp.run(settings, model=torch.nn.Linear(6, 2), clients=clients).report
    channels = {charge.channel for charge in report.charges}
    assert report.rounds and ("evaluation" in channels) == bool(holdout)
