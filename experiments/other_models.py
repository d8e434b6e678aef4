"""Models as users might write them, for 28 x 28 images."""

from torch import Tensor, nn


def wide_mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 256), nn.LayerNorm(256), nn.GELU()),
        *(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 10)),
    )


class ResidualCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, 16, 3, stride=2, padding=1)
        self.block = nn.Sequential(
            *(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()),
            nn.Conv2d(16, 16, 3, padding=1),
        )
        self.head = nn.Sequential(nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(784, 10))

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        return self.head(features + self.block(features))


class GatedMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(784, 96), nn.Linear(96, 10)
        self.gate, self.value = nn.Linear(96, 96), nn.Linear(96, 96)
        self.dropout = nn.Dropout(0.1)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images.flatten(1))
        gated = nn.functional.silu(self.gate(features)) * self.value(features)
        return self.head(features + self.dropout(gated))


def row_cnn() -> nn.Module:
    """Reads an image as a signal of 28 channels."""
    return nn.Sequential(
        *(nn.Flatten(1, 2), nn.Conv1d(28, 48, 5), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(48, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(640, 10)),
    )
