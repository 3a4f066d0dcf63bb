"""The convolutional network: layers of filters with pooling, and a linear head on their average or on their layout."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.learning.images import ImageFormat

# Larger images are trained on crops of this side, through unpadded filters, so that a crop's features are
# distributed like a whole image's. Smaller ones are taken whole, and padded so that any size works.
CROP = 64
# Where position counts, this share of each edge is left as room for shifting and turning.
_MARGIN = 0.08
_STATISTICS_RATE = 0.1
_FILTER_LENGTH = 3**-0.5


class ConvLayer(nn.Module):
    """Filters, optional 2x2 max pooling, batch normalisation and rectification."""

    mean: Tensor
    variance: Tensor

    def __init__(self, n_inputs: int, n_filters: int, side: int, stride: int, padding: int, pools: bool) -> None:
        super().__init__()
        self.side, self.stride, self.padding, self.pools = side, stride, padding, pools
        filters = torch.zeros(n_filters, n_inputs, side, side)
        self.filters = nn.Parameter(filters.contiguous(memory_format=torch.channels_last))
        self.gain, self.shift = nn.Parameter(torch.ones(n_filters)), nn.Parameter(torch.zeros(n_filters))
        self.register_buffer("mean", torch.zeros(n_filters))
        self.register_buffer("variance", torch.ones(n_filters))

    def respond(self, maps: Tensor) -> Tensor:
        maps = functional.conv2d(maps, self.filters, None, self.stride, self.padding)
        return functional.max_pool2d(maps, 2, ceil_mode=bool(self.padding)) if self.pools else maps

    def forward(self, maps: Tensor, training: bool = False, tracks: bool = False) -> Tensor:
        maps = self.respond(maps)
        training = training and maps[:, 0].numel() > 1
        mean, variance = (None, None) if training and not tracks else (self.mean, self.variance)
        return functional.batch_norm(maps, mean, variance, self.gain, self.shift, training, _STATISTICS_RATE).relu_()

    @torch.no_grad()
    def set_filters(self, filters: Tensor) -> None:
        """Normalisation undoes a filter's length, which then only sets how fast fine-tuning can turn it."""
        self.filters.copy_((functional.normalize(filters.flatten(1)) * _FILTER_LENGTH).view(self.filters.shape))


class ConvNet(nn.Module):
    """With ``keeps_position``, it takes the central ``crop`` of an image, and its head weighs each place apart."""

    pixel_mean: Tensor
    pixel_spread: Tensor
    levels: Tensor

    def __init__(
        self, image_format: ImageFormat, n_filters: Sequence[int], n_outputs: int, keeps_position: bool = False
    ) -> None:
        super().__init__()
        size, self.keeps_position = image_format.size, keeps_position
        widths = list(pairwise((image_format.channels, *n_filters)))
        if keeps_position:
            self.crop = size - 2 * round(_MARGIN * size)
            layers, self._top_side = _position_layers(widths, self.crop)
        else:
            self.crop, layers, self._top_side = min(size, CROP), _texture_layers(widths, size < CROP), 1
        self.layers = nn.ModuleList(layers)
        self.head_weights = nn.Parameter(torch.zeros(n_outputs, n_filters[-1] * self._top_side**2))
        self.head_bias = nn.Parameter(torch.zeros(n_outputs))
        self.register_buffer("pixel_mean", torch.zeros(image_format.channels))
        self.register_buffer("pixel_spread", torch.ones(image_format.channels))
        self.register_buffer("levels", torch.tensor([0.0, 1.0]))

    @torch.no_grad()
    def initialise(self, views: np.ndarray, rng: np.random.Generator) -> None:
        """Random weights, and the pixel statistics of a sample of training crops."""
        pixels = torch.from_numpy(views).flatten(0, 2)
        self.pixel_mean.copy_(pixels.mean(0))
        self.pixel_spread.copy_(pixels.std(0, correction=0).clamp(min=1e-6))
        low, high = float(views.min()), float(views.max())
        # Black to white, unless the pixels go beyond that or fill little of it.
        if low < high and not (low > -0.25 and high < 1.25 and high - low > 0.25):
            self.levels.copy_(torch.tensor([low, high]))
        for layer in self.conv_layers():
            layer.set_filters(torch.from_numpy(rng.standard_normal(layer.filters.shape)))
        bound = 1 / math.sqrt(self.head_weights.shape[1])
        self.head_weights.copy_(torch.from_numpy(rng.uniform(-bound, bound, self.head_weights.shape)))

    def conv_layers(self) -> Iterator[ConvLayer]:
        return (layer for layer in self.layers if isinstance(layer, ConvLayer))

    def first_filters(self) -> np.ndarray:
        """Of shape (filters, height, width, channels)."""
        return next(self.conv_layers()).filters.detach().cpu().permute(0, 2, 3, 1).numpy().copy()

    def standardise(self, views: np.ndarray) -> Tensor:
        """From fractions of shape (images, height, width, channels) to the first layer's input."""
        # Whole rows at a time: broadcasting over three channels would not vectorise.
        rows, width = torch.from_numpy(views).to(self.pixel_mean.device).flatten(2), views.shape[2]
        scaled = (rows - self.pixel_mean.repeat(width)).mul_((1 / self.pixel_spread).repeat(width))
        return scaled.view(views.shape).permute(0, 3, 1, 2)

    def feature_maps(self, views: np.ndarray, training: bool = False, tracks: bool = False) -> list[Tensor]:
        maps = [self.standardise(views)]
        for layer in self.layers:
            maps.append(layer(maps[-1], training, tracks))
        return maps[1:]

    def head(self, top: Tensor) -> Tensor:
        pooled = top.flatten(1) if self.keeps_position else top.mean((2, 3))
        return functional.linear(pooled, self.head_weights, self.head_bias)

    @property
    def stride(self) -> int:
        return math.prod(layer.stride * (1 + layer.pools) for layer in self.conv_layers())

    @torch.no_grad()
    def sweep(self, fractions: np.ndarray) -> Tensor:
        """The logits of every crop of one image, at steps of `stride`, of shape (down, across, outputs)."""
        top = self.feature_maps(fractions[None])[-1]
        filters = self.head_weights.view(len(self.head_weights), -1, self._top_side, self._top_side)
        return functional.conv2d(top, filters, self.head_bias)[0].permute(1, 2, 0)

    def forward(self, views: np.ndarray, training: bool = False, tracks: bool = False) -> Tensor:
        return self.head(self.feature_maps(views, training, tracks)[-1])


def _texture_layers(widths: list[tuple[int, int]], small: bool) -> list[ConvLayer]:
    """After three halvings a crop has room for one more unpadded layer; any deeper ones are padded."""
    return [
        ConvLayer(*pair, 4, 2, 0, False)
        if depth == 0 and not small
        else ConvLayer(*pair, 3, 1, int(small or depth > 3), depth < min(len(widths) - 1, 3))
        for depth, pair in enumerate(widths)
    ]


def _position_layers(widths: list[tuple[int, int]], side: int) -> tuple[list[ConvLayer], int]:
    """And the side of the top map. Unpadded where there is room, so that a sweep equals patch after patch."""
    layers = []
    for pair in widths:
        padding = int(side < 5)
        side += 2 * padding - 2
        layers.append(ConvLayer(*pair, 3, 1, padding, pools := side >= 16))
        side //= 1 + pools
    return layers, side
