"""The network that a stack of RBMs becomes for fine-tuning."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.models import RestrictedModel


class DenseNet(nn.Module):
    """Logistic layers and a linear head.

    Each layer subtracts its inputs' means at the start of fine-tuning. That changes no function, but keeps a
    step in the weights from shifting every unit at once.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(above, below) for below, above in pairwise(sizes))
        self.biases = nn.ParameterList(torch.zeros(above) for above in sizes[1:])
        for depth, below in enumerate(sizes[:-1]):
            self.register_buffer(f"centre{depth}", torch.zeros(below))

    @torch.no_grad()
    def initialise(self, rbms: Sequence[RestrictedModel], sample: Tensor, rng: np.random.Generator) -> None:
        """Layers take their RBM's weights, and those without one are random. ``sample`` holds input rows."""
        for depth, (weights, bias, centre) in enumerate(zip(self.weights, self.biases, self.buffers(), strict=True)):
            centre.copy_(sample.mean(0))
            if depth < len(rbms):
                weights.copy_(rbms[depth].weights)
                bias.copy_(rbms[depth].hidden_fields(centre[None])[0])
            else:
                spread = (0.1 if depth == len(self.weights) - 1 else 1.0) / math.sqrt(
                    float(sample.var(0, correction=0).sum()) + 0.1
                )
                weights.copy_(torch.from_numpy(rng.normal(0, spread, weights.shape)))
            sample = functional.linear(sample - centre, weights, bias).sigmoid()

    def forward(self, rows: Tensor, dropout: Sequence[float] = (), rng: np.random.Generator | None = None) -> Tensor:
        for depth, (weights, bias, centre) in enumerate(zip(self.weights, self.biases, self.buffers(), strict=True)):
            rows = rows.sigmoid() if depth else rows
            if rng and dropout[depth]:
                rows = rows * _mask(rows.shape, dropout[depth], rng)
            rows = functional.linear(rows - centre, weights.to(rows.dtype), bias.to(rows.dtype))
        return rows


def _mask(shape: torch.Size, rate: float, rng: np.random.Generator) -> Tensor:
    """One random byte a unit, which is several times faster than a float each."""
    level, count = min(round(rate * 256), 255), shape.numel()
    kept = rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count] >= level
    return torch.from_numpy(kept * np.float32(256 / (256 - level))).view(shape)
