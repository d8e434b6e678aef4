"""Built-in models, users' factories, losses and the flat vector."""

import contextlib
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fedstas_dp.backends import FlatModel
from fedstas_dp.errors import ModelError
from fedstas_dp.models import build_model, cross_entropy, resolve_loss

USER_CODE = """
from torch import nn
def fixed(): return nn.Linear(2, 2)
def sized(outputs, input_shape, width=3): return nn.Linear(input_shape[0], outputs)
def needy(width): return nn.Linear(width, 2)
def nothing(): return None
def doubled(outputs, targets): return 2 * outputs[:, 0]
"""


@pytest.fixture
def user_code(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(USER_CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_models", None)


@pytest.mark.parametrize(("name", "size"), [("linear", 7850), ("mlp", 39760), ("cnn", 26010)])
def test_sizes_on_mnist(name, size):
    assert FlatModel(build_model(name, (1, 28, 28), 10), cross_entropy).size == size


@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 8, 8), (1, 13, 40), (2, 14, 15), (3, 32, 32)])
def test_the_cnn_fits_the_image(shape):
    assert build_model("cnn", shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


def test_the_users_own_code(user_code):
    assert build_model("my_models:fixed", (5,), 4).weight.shape == (2, 2)
    assert build_model("my_models:sized", (5,), 4).weight.shape == (4, 5)
    assert resolve_loss("my_models:doubled", "regression")(torch.ones(1, 1), None) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cnn", "For a table use"),
        ("resnet", "Unknown model"),
        ("absent:model", "No module named 'absent'"),
        ("my_models:absent", "no attribute 'absent'"),
        ("my_models:needy", "width"),
        ("my_models:nothing", "returned NoneType"),
    ],
)
def test_models_that_cannot_be_built(user_code, name, message):
    with pytest.raises(ModelError, match=message):
        build_model(name, (5,), 2)


@pytest.mark.parametrize("loss", [None, nn.MSELoss(), nn.MSELoss])
def test_regression_targets_do_not_broadcast(loss):
    loss = resolve_loss(loss, "regression")
    assert loss(torch.tensor([[1.0], [2.0]]), torch.tensor([0.0, 5.0])).tolist() == [1, 9]
    with pytest.raises(ModelError, match="one target for each output"):
        loss(torch.zeros(2, 2), torch.zeros(2))


@pytest.mark.parametrize("outputs", [(3,), (3, 1)])
@pytest.mark.parametrize("targets", [(3,), (3, 1)])
@pytest.mark.parametrize("weight", [None, (1,), (3,), (3, 1), (3, 1, 1)])
@pytest.mark.parametrize("stock", [nn.MultiLabelSoftMarginLoss, nn.BCEWithLogitsLoss])
def test_no_shape_lets_a_stock_loss_broadcast_across_records(stock, weight, targets, outputs):
    weight = weight and torch.arange(1.0, 1 + weight[0]).view(weight)
    loss = resolve_loss(stock(weight), "classification")
    x, y = torch.tensor([1.0, -2, 3]).view(outputs), torch.tensor([0.0, 1, 1]).view(targets)
    if weight is not None and weight.numel() > 1:
        with contextlib.suppress(ModelError, RuntimeError):  # A refusal is as good.
            torch.testing.assert_close(loss(x.flip(0), y.flip(0)).flip(0), loss(x, y))
    else:
        alone = torch.cat([loss(x[k : k + 1], y[k : k + 1]) for k in range(3)])
        torch.testing.assert_close(loss(x, y), alone)


@pytest.mark.parametrize(
    ("stock", "targets"),
    [
        (nn.CrossEntropyLoss(label_smoothing=0.1), torch.tensor([[0, 1], [2, -100]])),
        (
            nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), reduction="sum"),
            torch.tensor([[0, 1], [2, 1]]),
        ),
        (nn.HuberLoss(), torch.ones(2, 3, 2)),
        (nn.BCEWithLogitsLoss(reduction="sum"), torch.ones(2, 3, 2)),
    ],
)
def test_a_stock_loss_gives_what_it_would_on_each_record_alone(stock, targets):
    outputs = torch.randn(2, 3, 2)
    losses = resolve_loss(stock, "classification")(outputs, targets)
    alone = torch.stack([stock(outputs[[row]], targets[[row]]) for row in range(2)])
    torch.testing.assert_close(losses, alone)


@pytest.mark.parametrize("classes", [2, 100])
def test_the_default_for_classification(classes):
    outputs, targets = torch.randn(5, classes), torch.randint(classes, (5,))
    expected = -outputs.log_softmax(1)[range(5), targets]
    torch.testing.assert_close(resolve_loss(None, "classification")(outputs, targets), expected)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss(torch.ones(3)), "reduction='none'"),
        (nn.TripletMarginLoss(), "one value for each record"),
        (nn.Linear(2, 1), "trainable"),
        ("hinge", "Unknown loss"),
    ],
)
def test_losses_that_cannot_be_used(loss, message):
    with pytest.raises(ModelError, match=message):
        resolve_loss(loss, "classification")


def test_frozen_parameters_are_free_and_tied_ones_count_once(zoo):
    assert zoo("frozen", "fast")[0].model.size == 5 + 20 + 15
    assert zoo("tied", "fast")[0].model.size == 36 + 6 + 6 + 21


@pytest.mark.parametrize(
    "name", ["cnn", "frozen", "tied", "pretrained batch norm", "lstm", "weight norm"]
)
def test_the_saved_model_loads_with_plain_torch(zoo, name, tmp_path):
    case, _ = zoo(name, "auto")
    weights = case.weights(None)
    state = case.model.state_dict(weights)
    assert not case.model.forward(case.model.initial(), case.inputs).requires_grad
    save_file(state, tmp_path / "model.safetensors")
    module = case.model.training_copy().eval()
    module.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(module(case.inputs), case.model.forward(weights, case.inputs))
    untouched = [p.flatten() for p in case.module.parameters() if p.requires_grad]
    assert torch.cat(untouched).equal(case.model.initial())
