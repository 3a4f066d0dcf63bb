"""The last stage of the image classifier: a ridge regression on statistics of whole images.

Fine-tuning sees crops and the top layer's mean. Texture also shows in how every layer's filters vary and
co-vary across the whole image, so those statistics get a linear model of their own, beside the head.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from coldbelief.learning.convnet import ConvNet
from coldbelief.learning.images import as_fractions

MAX_ROWS = 4096
_RIDGE = 0.1
_COVARIANCE_LAYERS = 3
_COVARIANCE_FILTERS = 64
_COVARIANCE_FLOOR = 3e-4
_COLOUR_BINS, _GREY_BINS = 8, 64


def colour_histogram(fractions: np.ndarray, low: float, high: float) -> np.ndarray:
    """Square roots of the pixels' shares in 8x8x8 colour bins, or in 64 grey ones, from ``low`` to ``high``."""
    channels = fractions.shape[2]
    n_bins = _COLOUR_BINS if channels == 3 else _GREY_BINS
    levels = ((fractions - np.float32(low)) * np.float32(n_bins / (high - low))).clip(0, n_bins - 1).astype(np.uint16)
    bins = levels[..., 0]
    for channel in range(1, channels):
        bins = bins * n_bins + levels[..., channel]
    return np.sqrt(np.bincount(bins.ravel(), minlength=n_bins**channels) / bins.size).astype(np.float32)


def pixel_range(views: np.ndarray) -> tuple[float, float]:
    """Black to white, unless the pixels go beyond that or fill little of it, as 12-bit ones do."""
    low, high = float(views.min()), float(views.max())
    ordinary = low > -0.25 and high < 1.25 and high - low > 0.25
    return (0.0, 1.0) if ordinary or low == high else (low, high)


class Readout(nn.Module):
    weights: Tensor
    bias: Tensor
    pixel_range: Tensor

    def __init__(self, channels: int, n_filters: Sequence[int], n_outputs: int) -> None:
        super().__init__()
        paired = [min(width, _COVARIANCE_FILTERS) for width in n_filters[:_COVARIANCE_LAYERS]]
        self._triangles = [torch.triu_indices(width, width) for width in paired]
        n_bins = _COLOUR_BINS**3 if channels == 3 else _GREY_BINS
        self._blocks = [2 * sum(n_filters), n_bins, *(triangle.shape[1] for triangle in self._triangles)]
        self.register_buffer("weights", torch.zeros(n_outputs, sum(self._blocks)))
        self.register_buffer("bias", torch.zeros(n_outputs))
        self.register_buffer("pixel_range", torch.tensor([0.0, 1.0]))

    @torch.no_grad()
    def describe(self, network: ConvNet, pixels: np.ndarray) -> tuple[Tensor, Tensor]:
        """The head's logits and the statistics of one image, alone, so that no other can change them."""
        fractions = as_fractions(pixels)
        maps = network.feature_maps(fractions[None])
        moments, logarithms = [], []
        for depth, layer_maps in enumerate(maps):
            responses = layer_maps[0].permute(1, 2, 0).flatten(0, 1)
            mean = responses.mean(0)
            centred = responses - mean
            moments += [mean, centred.square().mean(0).sqrt()]
            if depth < len(self._triangles):
                paired = centred[:, :_COVARIANCE_FILTERS]
                logarithms.append(_log_covariance(paired, self._triangles[depth]))
        histogram = torch.from_numpy(colour_histogram(fractions, *self.pixel_range.tolist()))
        return network.head(maps[-1])[0], torch.cat([*moments, histogram, *logarithms])

    def fit(self, statistics: Tensor, targets: Tensor) -> None:
        """Least squares on targets of shape (rows, outputs), with each block of statistics weighted equally."""
        mean = statistics.mean(0)
        centred = statistics - mean
        spreads = centred.square().mean(0).sqrt().split(self._blocks)
        scales = []
        for block, spread in enumerate(spreads):
            # Moments and bins each have their own units; the entries of one matrix logarithm share theirs.
            scale = 1 / (spread + 1e-3) if block < 2 else torch.ones_like(spread)
            scales.append(scale / ((spread * scale).norm() * len(spreads) ** 0.5).clamp(min=1e-3))
        scale = torch.cat(scales)
        centred *= scale
        gram = (centred @ centred.T).double()
        gram.diagonal().add_(_RIDGE)
        duals = torch.cholesky_solve((targets - targets.mean(0)).double(), torch.linalg.cholesky(gram))
        self.weights.copy_((duals.float().T @ centred) * scale)
        self.bias.copy_(targets.mean(0) - self.weights @ mean)

    def forward(self, statistics: Tensor) -> Tensor:
        return self.weights.double() @ statistics.double() + self.bias


def _log_covariance(centred: Tensor, triangle: Tensor) -> Tensor:
    """The matrix logarithm, under which covariances compare by plain distance (Arsigny et al., 2006)."""
    variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
    logarithm = (axes * (variances.clamp(min=0) + _COVARIANCE_FLOOR).log()) @ axes.T
    logarithm.diagonal().mul_(0.5**0.5)  # every other entry stands for two
    return logarithm[triangle[0], triangle[1]].float()
