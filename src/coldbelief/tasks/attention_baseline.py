"""The field's plain model of tile features: gated attention pooling (Ilse, Tomczak and Welling, 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.estimators.protocols import Regressors
from coldbelief.grouping import deal
from coldbelief.learning.bags import Bags, Examples, attend_as_learned
from coldbelief.learning.batches import stream, updates_per_epoch
from coldbelief.learning.calibration import calibrate, calibrated_loss
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.learning.finetune import Schedule, Shard, finetune
from coldbelief.learning.rows import ArrayRows, mean_and_scale
from coldbelief.learning.threads import reproducible_threads
from coldbelief.survival.cox import Outcomes, ridge_cox
from coldbelief.tasks.cox_baselines import CoxBaseline

ATTENTION_POOLING = "attention_pooling"
_N_HIDDEN, _N_GATES = 128, 32
_N_EPOCHS, _BAGS_A_BATCH = 20, 16
_LEARNING_RATE, _WEIGHT_DECAY = 1e-3, 0.01

Loss = Callable[[Tensor, np.ndarray], Tensor]
"""The mean loss of some bags' outputs, given those bags' numbers."""


class _Network(nn.Module):
    """Gives each tile its outputs and then its attention. The head is linear, so it can come before the pooling."""

    def __init__(self, n_features: int, n_outputs: int, rng: np.random.Generator) -> None:
        super().__init__()
        shapes = [(_N_HIDDEN, n_features), (2 * _N_GATES, _N_HIDDEN), (1, _N_GATES), (n_outputs, _N_HIDDEN)]
        draws = (rng.uniform(-1, 1, shape) / shape[1] ** 0.5 for shape in shapes)
        self.weights = nn.ParameterList(torch.tensor(draw, dtype=torch.float32) for draw in draws)
        self.biases = nn.ParameterList(torch.zeros(shape[0]) for shape in shapes)

    def forward(self, tiles: Tensor) -> Tensor:
        hidden = self._layer(0, tiles.to(self.weights[0].device)).relu()
        values, gates = self._layer(1, hidden).chunk(2, dim=1)
        return torch.cat([self._layer(3, hidden), self._layer(2, values.tanh() * gates.sigmoid())], dim=1)

    def _layer(self, number: int, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weights[number], self.biases[number])


@dataclass
class _Training:
    examples: Examples
    loss_of: Loss
    held: Examples
    held_loss: Callable[[np.ndarray], float]

    def __post_init__(self) -> None:
        self.n_rows = len(self.examples)

    def loss(self, network: nn.Module, shard: Shard) -> Tensor:
        return self.loss_of(self.examples.batch(network, shard.rows, shard.rng), shard.rows)

    def validation_loss(self, network: nn.Module) -> float | None:
        return self.held_loss(self.held.outputs(network)) if len(self.held) else None


@dataclass(frozen=True)
class _Attention:
    """``parameters`` are the network's, end to end. It takes tiles that ``mean`` and ``scale`` have standardised."""

    mean: np.ndarray
    scale: np.ndarray
    parameters: np.ndarray
    n_outputs: np.ndarray

    @classmethod
    def fit(
        cls, bags: Bags, loss: Loss, held: Bags, held_loss: Callable[[np.ndarray], float], n_outputs: int, seed: int
    ) -> Self:
        """Train from random weights. The ``held_loss`` of the ``held`` bags' outputs chooses when to stop."""
        mean, scale = (each.numpy() for each in mean_and_scale(ArrayRows(bags.survey(), Tensor.double)))
        network = _Network(len(mean), n_outputs, stream(seed, ATTENTION_POOLING))
        examples, held_examples = (Examples(each, mean, scale, attend_as_learned) for each in (bags, held.thinned()))
        n_updates = _N_EPOCHS * max(updates_per_epoch(len(bags), _BAGS_A_BATCH), 10)
        schedule = Schedule(n_updates, _BAGS_A_BATCH, _LEARNING_RATE, _WEIGHT_DECAY)
        with reproducible_threads():
            finetune(network, _Training(examples, loss, held_examples, held_loss), schedule, seed, Checkpoint())
        parameters = nn.utils.parameters_to_vector(network.parameters()).detach().numpy()
        return cls(mean, scale, parameters, np.array([n_outputs]))

    def outputs(self, bags: Bags) -> np.ndarray:
        """Return each bag's logits, or its risk, of shape (bags, outputs)."""
        network = _Network(len(self.mean), self.n_outputs.item(), stream(0, ATTENTION_POOLING))
        nn.utils.vector_to_parameters(torch.tensor(self.parameters), network.parameters())
        with reproducible_threads():
            return Examples(bags, self.mean, self.scale, attend_as_learned).outputs(network)


@dataclass(frozen=True)
class AttentionClassifier(_Attention):
    """Its logits are multiplied by the ``sharpness`` that calibrates them on the validation bags."""

    sharpness: np.ndarray

    @classmethod
    def of_labels(cls, bags: Bags, labels: np.ndarray, held: Bags, held_labels: np.ndarray, seed: int) -> Self:
        def loss(logits: Tensor, rows: np.ndarray) -> Tensor:
            return functional.cross_entropy(logits, torch.from_numpy(labels[rows]).to(logits.device))

        def held_loss(logits: np.ndarray) -> float:
            return calibrated_loss(logits, held_labels)

        fitted = _Attention.fit(bags, loss, held, held_loss, labels.max() + 1, seed)
        return cls(**vars(fitted), sharpness=calibrate(fitted.outputs(held)[:, None], held_labels, np.ones(1)))

    def predict_proba(self, bags: Bags) -> np.ndarray:
        return softmax(self.sharpness * self.outputs(bags), axis=1)


@dataclass(frozen=True)
class AttentionCox(_Attention, CoxBaseline):
    """Learns the risk that the covariates leave. A fifth of the training patients choose when to stop."""

    @classmethod
    def of_outcomes(cls, bags: Bags, regressors: Regressors, y: Any, groups: np.ndarray, seed: int) -> Self:
        outcomes = Outcomes.of(y, len(bags))
        weights = ridge_cox(regressors.design, outcomes, regressors.penalty)
        unexplained = outcomes.given(regressors.design @ weights)
        is_held = deal(groups, outcomes.event, [0.8, 0.2], seed) == 1
        training, held = unexplained[~is_held], unexplained[is_held]

        def loss(risk: Tensor, rows: np.ndarray) -> Tensor:
            return training[rows].differentiable_loss(risk[:, 0])

        fitted = _Attention.fit(bags[~is_held], loss, bags[is_held], lambda risk: held.loss(risk[:, 0])[0], 1, seed)
        hazard = outcomes.baseline_hazard(fitted.outputs(bags)[:, 0] + unexplained.offset)
        return cls(**vars(fitted), **vars(CoxBaseline(np.zeros(0), weights, outcomes.event_times, hazard)))

    def pooled_risk(self, bags: Bags, regressors: Regressors) -> np.ndarray:
        return self.outputs(bags)[:, 0] + self.risk(regressors)
