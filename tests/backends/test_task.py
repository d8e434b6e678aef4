"""A task's fingerprint, compiled modules, and a read-only installation."""

import subprocess
import sys

import torch
from numba.core.caching import CacheImpl
from torch import nn
from torch.nn import functional as F

from fedstas_dp import Config
from fedstas_dp.client.task import Task
from fedstas_dp.data.records import from_clients
from privacy.core.compiling import compiled


def task_of(module, loss=None):
    data = from_clients([(torch.rand(4, 6), torch.arange(4) % 3)], None)
    return Task(Config(), data.public, (data.records.inputs, data.records.targets), module, loss)


def weighted(*weights):
    return lambda out, y: F.cross_entropy(out, y, torch.tensor(weights), reduction="none")


def tasks(net):
    def stack(*layers):
        return nn.Sequential(nn.Linear(6, 4), *layers, nn.Linear(4, 3))

    def dropping(rate):
        return net(lambda m, x: m.a(F.dropout(x, rate, m.training)), a=nn.Linear(6, 3))

    layers = nn.Dropout(0.1), nn.Dropout(0.5), nn.GELU(), nn.GELU("tanh")
    layers += nn.GroupNorm(1, 4), nn.GroupNorm(2, 4)
    losses = None, nn.CrossEntropyLoss(label_smoothing=0.1), nn.NLLLoss(), nn.MultiMarginLoss()
    losses += weighted(1.0, 1, 1), weighted(1.0, 2, 1)
    losses += tuple(nn.NLLLoss(torch.full((3,), w), reduction="none") for w in (1.0, 2.0))
    yield from (task_of(stack(layer)) for layer in layers)
    yield from (task_of(stack(), loss) for loss in losses)
    yield from (task_of(dropping(rate)) for rate in (0.1, 0.2))


def test_the_fingerprint_tells_settings_apart_but_not_weights(net):
    first, second = ([task.fingerprint() for task in tasks(net)] for _ in range(2))
    assert first == second and len(set(first)) == len(first)


def test_the_fingerprint_covers_a_loss_that_takes_only_whole_numbers():
    data = from_clients([(torch.rand(4, 6), torch.arange(4.0))], None)

    def fingerprint(weight):
        def loss(out, y):
            return -weight * torch.distributions.Poisson(out[:, 0].exp()).log_prob(y)

        like = data.records.inputs, data.records.targets
        return Task(Config(), data.public, like, nn.Linear(6, 1), loss).fingerprint()

    assert fingerprint(1.0) == fingerprint(1.0) != fingerprint(2.0)


def test_the_fingerprint_is_the_same_in_another_process():
    code = """
import runpy, sys
found = runpy.run_path(sys.argv[1])
print(found["task_of"](found["nn"].Linear(6, 3), found["weighted"](1.0, 2, 1)).fingerprint())
"""
    result = subprocess.run([sys.executable, "-c", code, __file__], capture_output=True, text=True)
    here = task_of(nn.Linear(6, 3), weighted(1.0, 2, 1)).fingerprint()
    assert result.stdout.strip() == here, result.stderr


def test_the_version_1_fingerprint_is_unchanged():
    task = task_of(nn.Sequential(nn.Dropout(), nn.Linear(6, 3)))
    assert (
        task.fingerprint(version=1)
        == "b2076b0e0cdada4736a0d135d01d70ea8c3063f8ececa4453453f9f4174cd679"
    )


def test_a_compiled_module_trains_as_the_module_inside_it():
    task = task_of(torch.compile(nn.Sequential(torch.compile(nn.Linear(6, 3)))))
    trained = task.trained(task.model.initial() + 1)
    assert task.backend.name == "fast" and list(trained.state_dict()) == ["0.weight", "0.bias"]


def test_kernels_compile_with_nowhere_to_keep_them(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert compiled()(lambda x: x + 1)(1) == 2


def test_no_synthetic_sequence_is_all_padding(net):
    def forward(m, x):
        rows = nn.utils.rnn.pack_padded_sequence(m.table(x), (x != 0).sum(1), True, False)
        return m.rnn(rows)[1][-1]

    data = from_clients([(torch.ones(4, 2).long(), torch.arange(4) % 3)], None)
    module = net(forward, table=nn.Embedding(5, 4), rnn=nn.GRU(4, 3))
    task = Task(Config(), data.public, (data.records.inputs, data.records.targets), module)
    assert task.backend.name == "reference"
