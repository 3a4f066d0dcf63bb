"""What a dense classifier is fine-tuned on: labelled examples, and its own guesses about unlabelled ones."""

import math
from dataclasses import InitVar, dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.learning.bags import Examples
from coldbelief.learning.calibration import calibrated_loss
from coldbelief.learning.dense import DenseNet
from coldbelief.learning.finetune import Shard

_UNLABELLED_FOR_EACH_LABELLED = 3
_GUESS_TEMPERATURE = 0.5
_DROPOUTS = (0.5, 0.25, 0.125)
_SURVIVING_GUESSES = 0.75


@dataclass
class LabelTask:
    """Cross-entropy on labelled examples, with ``dropout`` on each layer's inputs and ``smoothing`` of the labels."""

    examples: Examples
    labels: np.ndarray
    held: Examples
    held_labels: np.ndarray
    dropout: list[float]
    smoothing: float

    def __post_init__(self) -> None:
        self.n_rows = len(self.labels)

    def loss(self, network: nn.Module, shard: Shard) -> Tensor:
        logits = self.examples.batch(lambda rows: network(rows, self.dropout, shard.rng), shard.rows, shard.rng)
        labels = torch.from_numpy(self.labels[shard.rows]).to(logits.device)
        return functional.cross_entropy(logits, labels, label_smoothing=self.smoothing)

    def validation_loss(self, network: nn.Module) -> float | None:
        if not len(self.held):
            return None
        return calibrated_loss(self.held.outputs(network, torch.float32), self.held_labels)

    def is_clearly_worse(self, network: nn.Module, rival: nn.Module) -> bool:
        """Whether the network gets more held-out examples wrong than its rival does, by over one standard error."""
        if not len(self.held):
            return False
        right, rival_right = (self.held.outputs(each).argmax(1) == self.held_labels for each in (network, rival))
        n_lost = np.count_nonzero(rival_right & ~right)
        n_gained = np.count_nonzero(right & ~rival_right)
        return bool(n_lost - n_gained > math.sqrt(n_lost + n_gained))


@dataclass
class SelfTrainingTask:
    """Teaches a network to give, under dropout, the sharpened answer that it gives without (Xie et al., 2020).

    That moves the boundaries between classes to where unlabelled examples are few. A row of the task is an
    unlabelled example, and each batch also draws some of the ``labelled`` ones. Guesses are pulled towards the class
    shares that the ``first`` network guessed, so that no class swallows another. The labels' own shares would not
    do, since labels are often chosen evenly from uneven classes.
    """

    labelled: LabelTask
    unlabelled: Examples
    first: InitVar[nn.Module]

    def __post_init__(self, first: nn.Module) -> None:
        self.n_rows = len(self.unlabelled)
        self._shares = _sharpened(torch.from_numpy(self.unlabelled.outputs(first, torch.float32))).mean(0).float()

    def loss(self, network: nn.Module, shard: Shard) -> Tensor:
        rng, dropout = shard.rng, self.labelled.dropout
        with torch.no_grad():
            guesses = _sharpened(self.unlabelled.batch(network, shard.rows, rng))
            guesses *= self._shares.to(guesses.device) / guesses.mean(0)
            guesses /= guesses.sum(1, keepdim=True)
        logits = self.unlabelled.batch(lambda rows: network(rows, dropout, rng), shard.rows, rng)
        n_labelled = math.ceil(len(shard.rows) / _UNLABELLED_FOR_EACH_LABELLED)
        labelled = shard._replace(rows=rng.integers(self.labelled.n_rows, size=n_labelled))
        return self.labelled.loss(network, labelled) + functional.cross_entropy(logits, guesses)

    def validation_loss(self, network: nn.Module) -> None:
        """A few held-out labels would stop the training at random, so they judge only its end."""


@torch.no_grad()
def bearable_dropout(network: DenseNet, rows: Tensor, rng: np.random.Generator) -> float:
    """Return the strongest dropout of the inputs that leaves most of the network's guesses as they were.

    Stronger noise would destroy the class, and self-training would then teach the network to ignore what tells it.
    """
    guesses = network(rows).argmax(1)
    spared_layers = [0.0] * (len(network.weights) - 1)
    for dropout in _DROPOUTS:
        noisy_guesses = network(rows, [dropout, *spared_layers], rng).argmax(1)
        if (noisy_guesses == guesses).float().mean() >= _SURVIVING_GUESSES:
            return dropout
    return _DROPOUTS[-1]


def _sharpened(logits: Tensor) -> Tensor:
    """Return confident probabilities, of which none is zero."""
    return (logits / _GUESS_TEMPERATURE).softmax(1).clamp(min=1e-8)
