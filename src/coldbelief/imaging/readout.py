"""Statistics of whole images, and the last stage of the image classifier: a ridge regression on them.

Fine-tuning sees crops and the top layer's mean. Texture also shows in how every layer's filters vary and
co-vary across the whole image, so those statistics get a linear model of their own, beside the head.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

MAX_ROWS = 4096
_RIDGE = 0.2
_TRUSTED_SHARES = (0.2, 0.4, 0.6, 0.8)
_COVARIANCE_LAYERS = 3
_COVARIANCE_FILTERS = 64
_COVARIANCE_FLOOR = 3e-4
_COLOUR_BINS, _GREY_BINS = 8, 64


def colour_histogram(floats: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the square roots of the pixels' shares in 8x8x8 colour bins or 64 grey ones, from ``low`` to ``high``."""
    channels = floats.shape[-1]
    n_bins = _COLOUR_BINS if channels == 3 else _GREY_BINS
    levels = ((floats - np.float32(low)) * np.float32(n_bins / (high - low))).clip(0, n_bins - 1).astype(np.uint16)
    bins = levels[..., 0]
    for channel in range(1, channels):
        bins = bins * n_bins + levels[..., channel]
    return np.sqrt(np.bincount(bins.ravel(), minlength=n_bins**channels) / bins.size).astype(np.float32)


def texture_statistics(maps: Sequence[Tensor], n_paired: int, weights: Sequence[Tensor] = ()) -> list[Tensor]:
    """Summarise feature maps as blocks of shape (images, statistics), on the CPU.

    The first holds every filter's mean and spread. The others are the matrix logarithms of the first ``n_paired``
    layers' covariances, under which those compare by plain distance (Arsigny et al., 2006). Any ``weights``
    say how much each place in each layer counts, and have a mean of one in each image.
    """
    moments, logarithms = [], []
    for depth, layer_maps in enumerate(maps):
        responses = layer_maps.permute(0, 2, 3, 1).flatten(1, 2)
        if weights:
            shares = weights[depth].flatten(1)[:, None]
            mean = shares @ responses / responses.shape[1]
            centred = (responses - mean).mul_(shares.sqrt().mT)
        else:
            mean = responses.mean(1, keepdim=True)
            centred = responses - mean
        if depth < n_paired:
            products = centred.mT @ centred / centred.shape[1]
            variance = products.diagonal(dim1=1, dim2=2)
            logarithms.append(_logarithm(products[:, :_COVARIANCE_FILTERS, :_COVARIANCE_FILTERS].cpu()))
        else:
            variance = centred.square().mean(1)
        moments += [mean[:, 0], variance.sqrt()]
    return [torch.cat(moments, dim=1).cpu(), *logarithms]


def texture_sizes(n_filters: Sequence[int], n_paired: int) -> list[int]:
    return [2 * sum(n_filters), *(len(_triangle(min(width, _COVARIANCE_FILTERS))) for width in n_filters[:n_paired])]


class Readout(nn.Module):
    weights: Tensor
    bias: Tensor

    def __init__(self, channels: int, n_filters: Sequence[int], n_outputs: int) -> None:
        super().__init__()
        self._blocks = [*texture_sizes(n_filters, _COVARIANCE_LAYERS), _COLOUR_BINS**3 if channels == 3 else _GREY_BINS]
        self.register_buffer("weights", torch.zeros(n_outputs, sum(self._blocks)))
        self.register_buffer("bias", torch.zeros(n_outputs))

    @staticmethod
    def describe(
        maps: Sequence[Tensor], weights: Sequence[Tensor], pixels: Iterable[np.ndarray], levels: Sequence[float]
    ) -> Tensor:
        """Return a row for each image, with its `texture_statistics` and then the histogram of its ``pixels``."""
        histograms = torch.from_numpy(np.stack([colour_histogram(own, *levels) for own in pixels]))
        return torch.cat([*texture_statistics(maps, _COVARIANCE_LAYERS, weights), histograms], dim=1)

    def without_covariances(self, statistics: Tensor) -> Tensor:
        """Keep the filters' moments and the histogram."""
        moments, *_, histograms = statistics.split(self._blocks, dim=1)
        return torch.cat([moments, histograms], dim=1)

    def fit(self, statistics: Tensor, targets: Tensor) -> None:
        """Fit by least squares to targets of shape (rows, outputs), with each block of statistics weighted equally."""
        mean = statistics.mean(0)
        centred = statistics - mean
        spreads = centred.square().mean(0).sqrt().split(self._blocks)
        scales = []
        for block, spread in enumerate(spreads):
            # Moments and bins each have their own units; the entries of one matrix logarithm share theirs.
            scale = 1 / (spread + 1e-3) if block in (0, len(spreads) - 1) else torch.ones_like(spread)
            scales.append(scale / ((spread * scale).norm() * len(spreads) ** 0.5).clamp(min=1e-3))
        scale = torch.cat(scales)
        centred *= scale
        gram = (centred @ centred.T).double()
        gram.diagonal().add_(_RIDGE)
        duals = torch.cholesky_solve((targets - targets.mean(0)).double(), torch.linalg.cholesky(gram))
        self.weights.copy_((duals.float().T @ centred) * scale)
        self.bias.copy_(targets.mean(0) - self.weights @ mean)

    def self_train(self, statistics: Tensor, targets: Tensor, unlabelled: Tensor) -> None:
        """Fit to one-hot targets, and then to more and more of the readout's own guesses about ``unlabelled`` rows."""
        self.fit(statistics, targets)
        one_hot = torch.eye(targets.shape[1])
        for share in _TRUSTED_SHARES:
            rows, guesses = _surest_guesses(self(unlabelled), share)
            self.fit(torch.cat([statistics, unlabelled[rows]]), torch.cat([targets, one_hot[guesses]]))

    def forward(self, statistics: Tensor) -> Tensor:
        return statistics.double() @ self.weights.double().T + self.bias


def _surest_guesses(scores: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Return the rows that make the surest ``share`` of the guesses of each class, and those guesses.

    Taking the surest of all would let an easy class crowd out the others.
    """
    best, classes = scores.topk(2, dim=1)
    guesses, margins = classes[:, 0], best[:, 0] - best[:, 1]
    order = margins.argsort(descending=True, stable=True)
    by_class = [order[guesses[order] == guess] for guess in range(scores.shape[1])]
    rows = torch.cat([own[: int(share * len(own))] for own in by_class])
    return rows, guesses[rows]


@cache
def _triangle(width: int) -> Tensor:
    rows, columns = torch.triu_indices(width, width)
    return rows * width + columns


def _logarithm(covariances: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(covariances.double())
    logarithms = (axes * (variances.clamp(min=0) + _COVARIANCE_FLOOR).log()[:, None]) @ axes.mT
    logarithms.diagonal(dim1=1, dim2=2).mul_(0.5**0.5)  # every other entry stands for two
    return logarithms.flatten(1)[:, _triangle(covariances.shape[1])].float()
