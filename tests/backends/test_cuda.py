"""The back ends on a GPU give the float64 loop's sums. Skipped where there is none."""

import numpy as np
import pytest
import torch
from torch import nn

import fedstas_dp
from fedstas_dp.backends import FlatModel, make_backend
from fedstas_dp.backends.precision import full_precision

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(
    ("counts", "lengths"), [([3, 0, 6], None), ([3, 0, 6], [1, 2, 5, 1]), ([130, 0, 1], None)]
)
def test_sums_on_a_gpu(trained, counts, lengths):
    case, on_cpu = trained
    model = FlatModel(case.module, case.model.loss, "cuda")
    backend = make_backend(model, case.inputs[:4], case.targets[:4], on_cpu.name)
    weights, rows = case.weights(3), np.arange(sum(counts)) % 40
    given = (part.cuda() for part in (weights, case.inputs, case.targets))
    sums = backend.clipped_sums(*given, rows, np.array(counts), 0.1, lengths and np.array(lengths))
    expected = case.reference(weights, rows, counts, 0.1, lengths)
    assert backend.name == on_cpu.name
    assert ((sums.cpu() - expected).norm(dim=1) <= 1e-3 * expected.norm(dim=1)).all()
    slopes = (
        each.output_gradients(weights[0], case.inputs, case.targets) for each in (backend, on_cpu)
    )
    torch.testing.assert_close(*slopes, check_device=False, rtol=1e-3, atol=1e-5)


def test_convolutions_leave_tf32():
    images, kernel = torch.randn(64, 64, 32, 32), torch.randn(64, 64, 3, 3)
    exact = nn.functional.conv2d(images.double(), kernel.double())
    with full_precision(torch.device("cuda")):
        found = nn.functional.conv2d(images.cuda(), kernel.cuda()).cpu()
    assert (found - exact).norm() < 1e-5 * exact.norm()


def test_a_run_leaves_no_secret_seed_in_the_gpus_generator():
    torch.cuda.init()
    torch.cuda.manual_seed(7)
    before = torch.cuda.get_rng_state()
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
    clients = [(torch.randn(50, 4), torch.randint(2, (50,))) for _ in range(3)]
    fedstas_dp.run(model=model, clients=clients, device="cuda", rounds=2)
    assert torch.cuda.get_rng_state().equal(before)
