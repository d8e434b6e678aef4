import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from fedstas_dp.selection.rules import uniform


@pytest.fixture
def small(tmp_path):
    """Settings for a few rounds on 8x8 images whose class is their brighter half."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=500)
    images = rng.random((500, 1, 8, 8), dtype=np.float32) / 4
    images[labels == 0, :, :4] += 0.5
    images[labels == 1, :, :, :4] += 0.5
    path = tmp_path / "images.npz"
    np.savez(
        path, x_train=images[:400], y_train=labels[:400], x_test=images[400:], y_test=labels[400:]
    )
    return {
        "rounds": 4,
        "clients_per_round": 2,
        "budget.gate": "filter",
        "data": {"name": "npz", "path": str(path), "clients": 4, "labels": [0, 1]},
    }


@pytest.fixture
def out(tmp_path):
    return tmp_path / "sweep"


@pytest.fixture
def own():
    """Keywords for `run` that plain pickle cannot send to another process."""
    inputs = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    targets = (inputs[:, 0] > 0).long()
    return {
        "clients": list(zip(inputs.split(100), targets.split(100), strict=True)),
        "test": (inputs[:50] * 2, targets[:50]),
        "model": torch.nn.Linear(3, 2),
        "loss": lambda y, t: torch.nn.functional.cross_entropy(y, t, reduction="none"),
        "rule": lambda *arguments: uniform(*arguments),
    }


@pytest.fixture
def dies_once(tmp_path):
    """An `on_round` that kills its own process after round 2 of the second run to get there."""
    marks = tmp_path / "marks"
    marks.mkdir()

    def on_round(metrics):
        if metrics.round == 2:
            for name in ("spared", "killed"):
                with suppress(FileExistsError):
                    (marks / name).mkdir()
                    if name == "killed":
                        charges = {str(p): p.read_text() for p in tmp_path.rglob("*ledger.jsonl")}
                        (marks / "ledgers.json").write_text(json.dumps(charges))
                        os.kill(os.getpid(), signal.SIGKILL)
                    return

    def check():
        """Every line that a ledger held at the kill is still there."""
        before = json.loads((marks / "ledgers.json").read_text())
        assert before
        assert all(Path(path).read_text().startswith(text) for path, text in before.items())

    return on_round, check
