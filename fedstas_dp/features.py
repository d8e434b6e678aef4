"""Fixed image features: no parameters, no statistics of the data, each record encoded alone.

They cost no privacy. They help because clipping gives each record's gradient a fixed length, and
raw pixels spend most of it on what all images share: brightness and the coarsest shape.
"""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedstas_dp.config.features import anchored_encoder, is_encoder
from fedstas_dp.errors import ConfigError

FEATURE_NORM = 6.0
"""The Euclidean length of each record's features. A blank image gives zeros."""

_PIXELS_PER_CHUNK = 100_000
_TINY = 1e-12
_SPANNING = 0.9  # of the rows or the columns
_SPREADS, _THINNEST = (0.4, 0.31), 1e-4  # an upright shape's standard deviations, in half sides


class _ImageFeatures(nn.Module):
    """Maps a batch (records, channels, height, width) to float32 features of a fixed length."""

    def forward(self, images: Tensor) -> Tensor:
        if len(images) == 0:  # An empty batch leaves the number of maps undetermined.
            return self(images.new_zeros(1, *images.shape[1:]))[:0]
        records = max(1, _PIXELS_PER_CHUNK // self._working_pixels(images))
        return torch.cat([self._encode(chunk) for chunk in images.split(records)])

    def _encode(self, images: Tensor) -> Tensor:
        images = images.float()
        peak = images.abs().amax(dim=(1, 2, 3), keepdim=True)
        features = self._transform(_signed_root(images / peak.clamp(min=_TINY)))
        length = torch.linalg.vector_norm(features, dim=[*range(1, features.dim())], keepdim=True)
        shown = (peak > 0).view(length.shape)
        return features * (FEATURE_NORM * shown / length.clamp(min=_TINY))

    def _working_pixels(self, images: Tensor) -> int:
        return math.prod(images.shape[1:])

    def _transform(self, images: Tensor) -> Tensor:
        raise NotImplementedError


class WeightedDct(_ImageFeatures):
    """Each channel's two-dimensional DCT-II, band-pass weighted. The shape stays the same.

    The weight rises with frequency, which partly undoes the falling spectrum of images, and drops
    past the cutoff, where detail is too fine to learn through the noise. The output is a spectrum,
    so it suits dense layers and not convolutions.
    """

    SLOPE = 0.6
    CUTOFF = 8.0
    MEAN_WEIGHT = 0.1

    def _transform(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        frequency = torch.hypot(torch.arange(float(height))[:, None], torch.arange(float(width)))
        rise = (1 + frequency**2) ** (self.SLOPE / 2)
        weight = rise / (1 + (frequency / self.CUTOFF) ** 4).sqrt()
        weight[0, 0] *= self.MEAN_WEIGHT
        spectrum = _dct_basis(height).to(images) @ images @ _dct_basis(width).to(images).T
        return spectrum * weight.to(images)


class _OrientedMaps(_ImageFeatures):
    """A blurred image and bands of oriented filter responses, each averaged onto a 7x7 grid.

    Images are resampled to 28x28 first, so the output does not grow with them. Colour channels are
    encoded one by one, and each map is standardised over its own 49 positions.
    """

    SIDE = 28
    GRID = 7
    BLUR = 0.375  # The low-pass filter's standard deviation, in grid cells.
    SHARED = 0.75  # How much of a band's mean is taken out of each of its maps.
    FLAT = 0.03  # Keeps a nearly flat map from being blown up to unit spread.

    def _bands(self, planes: Tensor) -> list[Tensor]:
        """Non-negative responses to a batch of one-channel images."""
        raise NotImplementedError

    def _working_pixels(self, images: Tensor) -> int:
        return max(super()._working_pixels(images), images.shape[1] * self.SIDE**2)

    def _transform(self, images: Tensor) -> Tensor:
        maps = self._maps(self._planes(images))
        return maps.reshape(len(images), -1, self.GRID, self.GRID)

    def _planes(self, images: Tensor) -> Tensor:
        return functional.interpolate(
            images.flatten(0, 1)[:, None], (self.SIDE, self.SIDE), mode="bilinear", antialias=True
        )

    def _maps(self, planes: Tensor) -> Tensor:
        contrasts = [self._contrasts(band, self.GRID) for band in self._bands(planes)]
        blurred = _signed_root(self._blur(planes, self.GRID))
        return self._standardised(torch.cat([blurred, *contrasts], dim=1))

    def _contrasts(self, band: Tensor, grid: int) -> Tensor:
        maps = self._blur(band, grid).sqrt()
        return maps - self.SHARED * maps.mean(dim=1, keepdim=True)

    def _standardised(self, maps: Tensor) -> Tensor:
        maps = maps - maps.mean(dim=2, keepdim=True)
        return maps / (maps.square().mean(dim=2, keepdim=True).sqrt() + self.FLAT)

    def _blur(self, maps: Tensor, grid: int) -> Tensor:
        """Gaussian averages of square maps at the centres of the grid's cells, flattened."""
        side = maps.shape[-1]
        pixels = (torch.arange(side) + 0.5) * grid / side
        offsets = (pixels - (torch.arange(grid)[:, None] + 0.5)) / self.BLUR
        window = torch.softmax(-(offsets**2) / 2, dim=1).to(maps)
        return (window @ (maps @ window.T)).flatten(2)


class Edges(_OrientedMaps):
    """16 maps a channel: the image, its slope in eight directions, its texture at seven angles.

    That is 784 numbers, so a dense network built for 28x28 pixels keeps its size.
    """

    def __init__(self) -> None:
        super().__init__()
        self._textures = _morlet_bank(octave=0, angles=7)

    def _bands(self, planes: Tensor) -> list[Tensor]:
        return [_wavelet_modulus(planes, self._textures, stride=1), _slopes(planes)]


class Scattering(_OrientedMaps):
    """Second-order wavelet scattering with Morlet filters at two scales and six angles.

    Each channel gives 49 maps: the image, 2 x 6 of the first order and 6 x 6 of the second.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fine = _morlet_bank(octave=0, angles=6)
        self._coarse = _morlet_bank(octave=1, angles=6)

    def _bands(self, planes: Tensor) -> list[Tensor]:
        fine = _wavelet_modulus(planes, self._fine, stride=1)
        coarse = _wavelet_modulus(planes, self._coarse, stride=2)
        # At half resolution the fine filters act at the coarse scale, for a quarter of the work.
        second = _wavelet_modulus(functional.avg_pool2d(fine, 2), self._fine, stride=1)
        return [fine, coarse, second]


class Textures(_OrientedMaps):
    """Edges, outlines, grey levels and small patterns, as one flat vector of 2,956 for a channel.

    The patterns are measured against each patch's own contrast, so a faint texture counts as much
    as a strong one. The larger ones are fixed random mixtures of cosine waves, on a coarser grid.
    A shape on a black background is first put upright.
    """

    OUTLINE = 0.05  # The brightness that counts as half inside an object.
    LEVELS, LEVEL_WEIGHT = 5, 0.6
    FAINT = 0.1  # Keeps a nearly flat patch from being blown up to unit contrast.
    PATTERNS, PATTERN_GRID, PATTERN_THRESHOLD = 16, 5, 0.225

    def __init__(self) -> None:
        super().__init__()
        self._fine = _morlet_bank(octave=0, angles=6)
        self._small, self._large = _patch_waves(3), _patch_waves(4)
        # The legacy generator's stream is the same in every version of NumPy.
        drawn = np.random.RandomState(0).normal(size=(self.PATTERNS, len(self._large)))
        mixtures = functional.normalize(torch.from_numpy(drawn).float(), dim=1)
        self._patterns = torch.cat([mixtures, -mixtures])

    def _bands(self, planes: Tensor) -> list[Tensor]:
        outline = planes.square() / (planes.square() + self.OUTLINE)
        small = self._patches(planes, self._small)
        fine = _wavelet_modulus(planes, self._fine, stride=1)
        return [fine, _slopes(planes), _slopes(outline), torch.cat([small, -small], 1).relu_()]

    def _transform(self, images: Tensor) -> Tensor:
        resized = self._planes(images)
        planes = _upright(resized.view(len(images), -1, self.SIDE, self.SIDE)).view_as(resized)
        steps = torch.arange(self.LEVELS, device=planes.device)[:, None, None]
        levels = (1 - (planes.abs() * (self.LEVELS - 1) - steps).abs_()).relu_()
        large = self._patches(planes, self._large)
        patterns = (self._patterns.to(large) @ large.flatten(2)).unflatten(2, large.shape[2:])
        patterns = self._contrasts(patterns.sub_(self.PATTERN_THRESHOLD).relu_(), self.PATTERN_GRID)
        parts = [
            self._maps(planes),
            self._standardised(self._blur(levels, self.GRID).sqrt()) * self.LEVEL_WEIGHT,
            self._standardised(patterns) * (self.GRID / self.PATTERN_GRID),
        ]
        return torch.cat([part.reshape(len(images), -1) for part in parts], dim=1)

    def _patches(self, planes: Tensor, waves: Tensor) -> Tensor:
        """Each patch's cosine coefficients, over their length."""
        side = waves.shape[-1]
        padded = functional.pad(planes, (side // 2, (side - 1) // 2) * 2)
        response = functional.conv2d(padded, waves.to(planes))
        return response.div_(response.square().sum(1, keepdim=True).sqrt_().add_(self.FAINT))


_IMAGE_FEATURES = {
    "dct": WeightedDct,
    "edges": Edges,
    "scattering": Scattering,
    "textures": Textures,
}
FEATURE_NAMES = ("none", *_IMAGE_FEATURES)


def build_features(name: str, input_shape: tuple[int, ...], device: str = "cpu") -> nn.Module:
    """Return the named encoder for records of shape `input_shape`.

    The encoders have nothing to train, so apply one once to a whole data set. A pretrained one,
    `hf:NAME` or `hf:FOLDER`, computes on `device`.
    """
    if is_encoder(name):
        from fedstas_dp.encoders.frozen import load_encoder

        name = anchored_encoder(name, Path())
        return load_encoder(name, tuple(input_shape), torch.device(device), FEATURE_NORM)
    if name == "none":
        return nn.Identity()
    if name not in _IMAGE_FEATURES:
        raise ConfigError(f"Unknown features {name!r}: choose from {', '.join(FEATURE_NAMES)}.")
    if len(input_shape) != 3 or input_shape[0] < 1 or min(input_shape[1:]) < 2:
        raise ConfigError(
            f"Features {name!r} need images of shape (channels, height, width), at least 2x2, "
            f"but each record has shape {tuple(input_shape)}. Use 'none' for other data."
        )
    return _IMAGE_FEATURES[name]()


def _upright(images: Tensor) -> Tensor:
    """Centre, deskew and resize each shape by its moments. The images are square.

    A shape that spans the image may have been cut off, so it stays as it is.
    """
    ink = images.abs().sum(1)
    spans = [(ink.amax(axis) > 0).float().mean(1) > _SPANNING for axis in (1, 2)]
    moved = (~(spans[0] | spans[1])).nonzero()[:, 0]
    if not len(moved):
        return images
    ink = ink[moved] / ink[moved].sum((1, 2), keepdim=True).clamp(min=_TINY)

    def mean(values: Tensor) -> Tensor:
        return (ink * values).sum((1, 2), keepdim=True)

    x = ((torch.arange(ink.shape[2]) + 0.5) * 2 / ink.shape[2] - 1).to(ink)
    y = x[:, None]
    across, down = x - mean(x), y - mean(y)
    tall = mean(down**2) + _THINNEST
    slant = mean(across * down) / tall
    height = tall.sqrt() / _SPREADS[0]
    width = (mean((across - slant * down) ** 2) + _THINNEST).sqrt() / _SPREADS[1]
    width = (width * height).sqrt()  # A narrow shape is widened only half of the way.
    sources = mean(x) + width * x + slant * height * y, mean(y) + height * y
    grid = torch.stack(torch.broadcast_tensors(*sources), -1)
    return images.index_copy(
        0, moved, functional.grid_sample(images[moved], grid, align_corners=False)
    )


def _signed_root(values: Tensor) -> Tensor:
    return values.sign() * values.abs().sqrt()


def _dct_basis(size: int) -> Tensor:
    """The orthonormal DCT-II matrix, one frequency a row."""
    index = torch.arange(size, dtype=torch.float64)
    return functional.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / size), dim=1)


def _patch_waves(side: int) -> Tensor:
    """The cosine waves of a square patch, without the constant one, as convolution weights."""
    basis = _dct_basis(side).float()
    return torch.kron(basis, basis)[1:].view(-1, 1, side, side)


def _slopes(planes: Tensor) -> Tensor:
    """How steeply brightness rises in each of eight directions, by Sobel filters."""
    sobel = torch.outer(torch.tensor([1.0, 2.0, 1.0]), torch.tensor([-1.0, 0.0, 1.0])) / 4
    direction = torch.arange(8)[:, None, None, None] * math.pi / 4
    filters = direction.cos() * sobel + direction.sin() * sobel.T
    return functional.conv2d(planes, filters.to(planes), padding=1).relu_()


def _morlet_bank(octave: int, angles: int) -> Tensor:
    """Zero-mean Morlet filters as convolution weights: the real parts, then the imaginary ones."""
    width = 0.8 * 2**octave
    frequency = 0.75 * math.pi / 2**octave
    radius = math.ceil(2.5 * width) + 1
    offset = torch.arange(-radius, radius + 1.0)
    angle = torch.arange(angles)[:, None, None] * math.pi / angles
    along = offset[:, None] * angle.cos() + offset * angle.sin()
    across = (offset * angle.cos() - offset[:, None] * angle.sin()) * 4 / angles
    envelope = torch.exp(-(along**2 + across**2) / (2 * width**2))
    envelope /= envelope.sum(dim=(1, 2), keepdim=True)
    wave = torch.exp(1j * frequency * along)
    wavelet = envelope * (wave - (envelope * wave).sum(dim=(1, 2), keepdim=True))
    return torch.cat([wavelet.real, wavelet.imag])[:, None]


def _wavelet_modulus(maps: Tensor, bank: Tensor, stride: int) -> Tensor:
    """The modulus of every map's response to every filter of the bank."""
    response = functional.conv2d(
        maps.flatten(0, 1)[:, None], bank.to(maps), stride=stride, padding=bank.shape[-1] // 2
    )
    real, imaginary = response.square_().chunk(2, dim=1)
    return (real + imaginary).sqrt_().reshape(len(maps), -1, *response.shape[-2:])
