"""How far an input's features lie from those of the training data, and how far is too far."""

import numpy as np
import torch
from torch import Tensor, nn

_MOST_AXES = 64
_ROWS_AN_AXIS = 8
_MARGIN = 1.3


class Familiarity(nn.Module):
    """The Mahalanobis distance under probabilistic PCA, as a multiple of a limit. Above 1 is unfamiliar."""

    mean: Tensor
    scale: Tensor
    axes: Tensor
    shrinkage: Tensor
    limit: Tensor

    def __init__(self, n_features: int) -> None:
        super().__init__()
        shapes = {"mean": [n_features], "scale": [n_features], "axes": [_MOST_AXES, n_features]}
        for name, shape in {**shapes, "shrinkage": [_MOST_AXES]}.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("limit", torch.ones(()))

    def fit(self, features: np.ndarray, held: np.ndarray) -> None:
        """The limit is set on the ``held`` rows. Without any, nothing is unfamiliar."""
        if not len(held):
            return
        rows = torch.tensor(features, dtype=torch.float32)
        spread = rows.std(0, correction=0)
        self.mean.copy_(rows.mean(0))
        self.scale.copy_(1 / (spread + 0.1 * spread.median() + 1e-4))
        rows = (rows - self.mean) * self.scale
        n_axes = min(_MOST_AXES, len(rows) // _ROWS_AN_AXIS, rows.shape[1] // 2)
        variances, axes = torch.linalg.eigh((rows.T @ rows / len(rows)).double())
        variances, axes = variances.flip(0).clamp(min=1e-6), axes.flip(1).T
        self.axes[:n_axes] = axes[:n_axes]
        self.shrinkage[:n_axes] = 1 - (variances[n_axes:].mean() / variances[:n_axes]).sqrt()
        distances = np.log(self(held) + 1e-3)
        # Few rows say little about the tail, so the limit then stands further out.
        margin = _MARGIN * (1 + 10 / len(held))
        self.limit.fill_(margin * float(np.exp(np.quantile(distances, 0.99))))

    def forward(self, features: np.ndarray) -> np.ndarray:
        rows = (torch.tensor(features, dtype=torch.float32) - self.mean) * self.scale
        rows -= (rows @ self.axes.T * self.shrinkage) @ self.axes
        return (rows.square().mean(1).sqrt() / self.limit).numpy()
