"""The convolutional network: layers of filters with pooling, and a linear head on their average."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.learning.images import ImageFormat

# Larger images are trained on crops of this side, through unpadded filters, so that a crop's features are
# distributed like a whole image's. Smaller ones are taken whole, and padded so that any size works.
CROP = 64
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
    pixel_mean: Tensor
    pixel_spread: Tensor

    def __init__(self, image_format: ImageFormat, n_filters: Sequence[int], n_outputs: int) -> None:
        super().__init__()
        self.crop = min(image_format.size, CROP)
        small, last = image_format.size < CROP, len(n_filters) - 1
        # After three halvings a crop has room for one more unpadded layer; any deeper ones are padded.
        self.layers = nn.ModuleList(
            ConvLayer(n_inputs, width, 4, 2, 0, False)
            if depth == 0 and not small
            else ConvLayer(n_inputs, width, 3, 1, int(small or depth > 3), depth < min(last, 3))
            for depth, (n_inputs, width) in enumerate(zip((image_format.channels, *n_filters), n_filters, strict=False))
        )
        self.head_weights = nn.Parameter(torch.zeros(n_outputs, n_filters[-1]))
        self.head_bias = nn.Parameter(torch.zeros(n_outputs))
        self.register_buffer("pixel_mean", torch.zeros(image_format.channels))
        self.register_buffer("pixel_spread", torch.ones(image_format.channels))

    @torch.no_grad()
    def initialise(self, views: np.ndarray, rng: np.random.Generator) -> None:
        """Random weights, and the pixel statistics of a sample of training crops."""
        pixels = torch.from_numpy(views).flatten(0, 2)
        self.pixel_mean.copy_(pixels.mean(0))
        self.pixel_spread.copy_(pixels.std(0, correction=0).clamp(min=1e-6))
        for layer in self.conv_layers():
            layer.set_filters(torch.from_numpy(rng.standard_normal(layer.filters.shape)))
        bound = 1 / math.sqrt(self.head_weights.shape[1])
        self.head_weights.copy_(torch.from_numpy(rng.uniform(-bound, bound, self.head_weights.shape)))

    def conv_layers(self) -> Iterator[ConvLayer]:
        return (layer for layer in self.layers if isinstance(layer, ConvLayer))

    def standardise(self, views: np.ndarray) -> Tensor:
        """From fractions of shape (images, height, width, channels) to the first layer's input."""
        # Whole rows at a time: broadcasting over three channels would not vectorise.
        rows, width = torch.from_numpy(views).flatten(2), views.shape[2]
        scaled = (rows - self.pixel_mean.repeat(width)).mul_((1 / self.pixel_spread).repeat(width))
        return scaled.view(views.shape).permute(0, 3, 1, 2)

    def feature_maps(self, views: np.ndarray, training: bool = False, tracks: bool = False) -> list[Tensor]:
        maps = [self.standardise(views)]
        for layer in self.layers:
            maps.append(layer(maps[-1], training, tracks))
        return maps[1:]

    def head(self, top: Tensor) -> Tensor:
        return functional.linear(top.mean((2, 3)), self.head_weights, self.head_bias)

    def forward(self, views: np.ndarray, training: bool = False, tracks: bool = False) -> Tensor:
        return self.head(self.feature_maps(views, training, tracks)[-1])
