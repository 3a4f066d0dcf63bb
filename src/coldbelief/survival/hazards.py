"""Risk scores that are cross-fitted: each of several members learns without one fold, and then scores it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from coldbelief.learning.bags import Examples
from coldbelief.learning.dense import DenseNet
from coldbelief.learning.finetune import Shard
from coldbelief.survival.cox import Outcomes, blend, ridge_cox

N_FOLDS = 5
USUAL_WEIGHTS = (0.005, 0.3)
"""The usual weights of the networks and the regressions in a blend. On weak signals the networks mostly add noise."""

# Penalties are for each feature, from the heaviest.
_PLAIN_PENALTY, _PENALTIES = 5.0, (2.0, 0.3, 0.04)
# Nats that each step towards a bolder fit must gain, since weak signals make the choice noisy.
_WORTH_A_STEP = 2.0
_MOST_GAIN = 1.5


class Committee(nn.Module):
    """A network for each fold. They train together, so that all folds choose one point to stop at."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.members = nn.ModuleList(DenseNet(sizes, "silu") for _ in range(N_FOLDS))

    def __iter__(self) -> Iterator[DenseNet]:
        return (member for member in self.members if isinstance(member, DenseNet))

    def forward(self, rows: Tensor, dropout: Sequence[float] = (), rng: np.random.Generator | None = None) -> Tensor:
        return torch.cat([member(rows, dropout, rng) for member in self], dim=1)

    def features(self, rows: Tensor) -> Tensor:
        return torch.cat([member.features(rows) for member in self], dim=1)


def out_of_fold(scores: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Take each row's score from the member that never saw it, centred because members have no common zero."""
    return (scores - scores.mean(axis=0))[np.arange(len(folds)), folds]


def averaging_gain(scores: np.ndarray) -> float:
    """Estimate how much more weight the members' mean deserves than one member, whose noise dilutes its slope."""
    return min(float(scores.var(axis=0).mean() / (scores.mean(axis=1).var() + 1e-18)), _MOST_GAIN)


def held_out_loss(scores: np.ndarray, folds: np.ndarray, outcomes: Outcomes) -> float:
    """Return the Cox loss of the out-of-fold scores, after scaling them to fit the outcomes as well as they can."""
    return blend(out_of_fold(scores, folds)[:, None], max(USUAL_WEIGHTS), scores[:, :0], outcomes, 0.0)[1]


def earned_blend(held_out: np.ndarray, design: np.ndarray, outcomes: Outcomes, penalty: np.ndarray) -> np.ndarray:
    """Weigh the networks' out-of-fold scores, the regressions', and then the ``design``.

    The networks get no weight unless they are worth a step beyond the regressions alone.
    """
    both, _ = blend(held_out, USUAL_WEIGHTS, design, outcomes, penalty)
    alone = np.r_[0.0, blend(held_out[:, 1:], USUAL_WEIGHTS[1:], design, outcomes, penalty)[0]]
    columns = np.c_[held_out, design]
    gain = outcomes.loss(columns @ alone)[0] - outcomes.loss(columns @ both)[0]
    return both if gain > _WORTH_A_STEP else alone


def linear_members(X: np.ndarray, folds: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """Fit ridge Cox weights of shape (features, folds), at the penalty that the folds favour."""
    by_fold = [_ridge_path(X[folds != fold], outcomes[folds != fold]) for fold in range(N_FOLDS)]
    candidates = np.stack(by_fold, axis=2)
    losses = [held_out_loss(X @ weights, folds, outcomes) for weights in candidates]
    return candidates[np.argmin(losses + _WORTH_A_STEP * np.arange(len(losses)))]


def _ridge_path(X: np.ndarray, outcomes: Outcomes) -> np.ndarray:
    """Fit a series of ridge regressions, from the most cautious to the boldest.

    Features that predict on their own are penalised less, so that a few are not drowned by many. That loses when
    many share a faint signal, so the first fit is half a plain ridge.
    """
    z_scores = outcomes.loss(np.zeros(len(X)))[1] @ X / np.sqrt(max(outcomes.event.sum(), 1))
    promise = np.exp(np.minimum(z_scores**2 / 4, 5))
    path = [ridge_cox(X, outcomes, penalty * promise.sum() / promise) for penalty in _PENALTIES]
    halves = (ridge_cox(X, outcomes, _PLAIN_PENALTY * X.shape[1]), path[0])
    spreads = [(X @ weights).std() for weights in halves]
    return np.stack([(halves[0] * spreads[1] / (spreads[0] + 1e-12) + halves[1]) / 2, *path])


@dataclass
class CoxTask:
    """Trains a `Committee` on the ``examples``. It is validated on the same ones as ``checked`` shows them."""

    examples: Examples
    checked: Examples
    outcomes: Outcomes
    folds: np.ndarray
    dropout: list[float]

    def __post_init__(self) -> None:
        self.n_rows = len(self.examples)

    def loss(self, network: nn.Module, shard: Shard) -> Tensor:
        risks = self.examples.batch(lambda rows: network(rows, self.dropout, shard.rng), shard.rows, shard.rng)
        seen = (np.flatnonzero(self.folds[shard.rows] != fold) for fold in range(N_FOLDS))
        losses = [
            self.outcomes[shard.rows[rows]].differentiable_loss(risks[rows, fold]) for fold, rows in enumerate(seen)
        ]
        return torch.stack(losses).mean()

    def validation_loss(self, network: nn.Module) -> float:
        scores = self.checked.outputs(network, torch.float32)
        return held_out_loss(scores, self.folds, self.outcomes) / self.outcomes.event.sum()
