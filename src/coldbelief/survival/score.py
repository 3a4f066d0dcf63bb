"""The features' part of a risk: a ridge regression, and networks where they earn a place beside it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from coldbelief.learning.bags import Examples
from coldbelief.learning.checkpoint import Tensors, nest, unnest
from coldbelief.learning.threads import reproducible_threads
from coldbelief.survival.hazards import Committee


@dataclass(frozen=True)
class FeatureScore:
    """``linear`` weighs the features' ranks, and ``network_weight`` the mean output of the ``networks``.

    Among the training rows, the score has a mean of zero and this ``spread``.
    """

    linear: np.ndarray
    networks: Committee | None
    network_weight: float
    centre: float = 0.0
    spread: float = 1.0

    def __call__(self, ranked: np.ndarray, examples: Examples) -> np.ndarray:
        score = ranked @ self.linear - self.centre
        if self.networks is None or not self.network_weight:
            return score
        with reproducible_threads():
            return score + self.network_weight * examples.outputs(self.networks).mean(axis=1)

    def tensors(self) -> Tensors:
        figures = torch.tensor([self.network_weight, self.centre, self.spread], dtype=torch.float64)
        networks = {} if self.networks is None else self.networks.state_dict()
        return {"linear": torch.tensor(self.linear), "figures": figures} | nest(networks=networks)

    @classmethod
    def from_tensors(cls, tensors: Tensors, sizes: Any) -> Self:
        networks = None
        if weights := unnest(tensors, "networks"):
            networks = Committee(sizes)
            networks.load_state_dict(weights)
        return cls(tensors["linear"].numpy(), networks, *tensors["figures"].tolist())
