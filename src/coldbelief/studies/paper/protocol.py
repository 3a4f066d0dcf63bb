"""The paper's 36-36-36-10 network, trained as Tanaka's MATLAB toolbox would, through this library's two loops."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from coldbelief.errors import DivergenceError
from coldbelief.learning.batches import derive_seed, stream
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.learning.dense import DenseNet
from coldbelief.learning.finetune import HeavyBall, Schedule, Shard, finetune
from coldbelief.learning.pretrain import Learner, Rule, pretrain
from coldbelief.learning.threads import reproducible_threads
from coldbelief.models import BinaryRBM, RestrictedModel
from coldbelief.samplers import CD, Annealer, Sampler
from coldbelief.studies.trials import Outcome

N_HIDDEN, N_CLASSES = 36, 10
_SPREAD, _WEIGHT_COST = 0.1, 0.0002
_CHECK_EVERY = 10


class Rates(NamedTuple):
    """A column of the paper's Table 1."""

    pre_momentum: float
    pre_rate: float
    post_momentum: float
    post_rate: float


TABLE_1 = {"CD-1": Rates(0.82, 0.094, 0.91, 0.000015), "CD-1000": Rates(0.14, 0.092, 0.90, 0.000011)}


class Reading(NamedTuple):
    """One way to fill in what the paper leaves open."""

    momentum_on: Literal["step", "weight"]
    summed: Literal["neither", "post-training", "both"]
    last_layer: Literal["random", "least squares"]


class Trial(NamedTuple):
    """Its outcome has the accuracies after each of the ``post`` counts, which are multiples of ten."""

    sampler: str
    rates: Rates
    reading: Reading
    pre: int
    post: tuple[int, ...]
    seed: int
    scored_on: Literal["validation", "test"] = "test"


@dataclass(frozen=True)
class Protocol:
    """``sets`` holds pixels and digits for train, validation and test.

    A summed gradient is the mean times ``n_summed``, so that fewer rows stand in for all of them.
    """

    sets: dict[str, tuple[np.ndarray, np.ndarray]]
    n_chains: int
    n_summed: int

    def __call__(self, trial: Trial) -> Outcome:
        pixels, digits = map(torch.tensor, self.sets["train"])
        scored_pixels, scored_digits = map(torch.tensor, self.sets[trial.scored_on])
        task = _SquaredError(pixels, digits, scored_pixels, scored_digits, trial.post)
        rates, reading = trial.rates, trial.reading
        rate = rates.post_rate * (1 if reading.summed == "neither" else self.n_summed)
        on_step = reading.momentum_on == "step"
        rule = HeavyBall(rates.post_momentum, 0.0) if on_step else HeavyBall(0.0, 1 - rates.post_momentum)
        schedule = Schedule(
            max(trial.post), len(pixels), rate, 0.0, n_checks=max(trial.post) // _CHECK_EVERY, heavy_ball=rule
        )
        try:
            with reproducible_threads():
                network = _network(self.stack(trial), pixels, digits, trial)
                task.record(network)
                finetune(network, task, schedule, trial.seed, Checkpoint())
        except DivergenceError:
            return {"accuracy": 0.0, "train": None, "scored": None}
        return {"accuracy": task.scored[-1], "train": task.train, "scored": task.scored}

    def sampler(self, name: str) -> Sampler:
        if name.startswith("CD-"):
            k, _, variant = name.removeprefix("CD-").partition(", ")
            return CD(int(k), n_chains=None if k == "1" else self.n_chains, sample_visible=not variant)
        return Annealer("dw2x", n_samples=self.n_chains, correction="none" if name.endswith("raw") else "bridge")

    def stack(self, trial: Trial, sizes: tuple[int, ...] = (N_HIDDEN, N_HIDDEN)) -> list[RestrictedModel]:
        """One iteration is one update on all of the rows. Each layer learns from the probabilities below it."""
        momentum, rate = trial.rates.pre_momentum, trial.rates.pre_rate
        rate *= self.n_summed if trial.reading.summed == "both" else 1
        if trial.reading.momentum_on == "step":
            # The loop's momentum is a running mean, where the toolbox's is a running sum.
            rule = Rule(rate / (1 - momentum), momentum, shrink=_WEIGHT_COST, centred=False, decay=False)
        else:
            rule = Rule(rate, 0.0, shrink=1 - momentum, centred=False, decay=False)
        rows, layers = torch.tensor(self.sets["train"][0]), []
        for number, n_hidden in enumerate(sizes, 1):
            name = f"layer {number}"
            weights = _random_weights(n_hidden, rows.shape[1], stream(trial.seed, name))
            model = BinaryRBM(weights, torch.zeros(rows.shape[1]), torch.zeros(n_hidden))
            at_rest = Learner(model, tuple(map(torch.zeros_like, model.parameters)))
            learner, _ = pretrain(
                at_rest, rows, self.sampler(trial.sampler), rule, n_updates=trial.pre, batch_size=len(rows),
                seed=derive_seed(trial.seed, name), layer=name, checkpoint=Checkpoint(),
            )  # fmt: skip
            layers.append(layer := model.with_parameters(learner.model.parameters))
            rows = layer.hidden_means(rows)
        return list(layers)


def _random_weights(n_above: int, n_below: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.normal(0, _SPREAD, (n_above, n_below))).float()


@torch.no_grad()
def _network(stack: list[RestrictedModel], pixels: Tensor, digits: Tensor, trial: Trial) -> DenseNet:
    network, hidden = DenseNet([pixels.shape[1], N_HIDDEN, N_HIDDEN, N_CLASSES], "logistic"), pixels
    for depth, layer in enumerate(stack):
        network.weights[depth].copy_(layer.weights)
        network.biases[depth].copy_(layer.hidden_bias)
        hidden = layer.hidden_means(hidden)
    if trial.reading.last_layer == "random":
        network.weights[-1].copy_(_random_weights(N_CLASSES, N_HIDDEN, stream(trial.seed, "last layer")))
    else:
        network.weights[-1].copy_((torch.linalg.pinv(hidden.double(), rtol=1e-6) @ _targets(digits).double()).T)
        network.biases[-1].fill_(-0.5)
    return network


def _targets(digits: Tensor) -> Tensor:
    return nn.functional.one_hot(digits.long(), N_CLASSES).float()


@dataclass
class _SquaredError:
    """It records accuracies as training goes, and gives no validation loss, so nothing stops early."""

    pixels: Tensor
    digits: Tensor
    scored_pixels: Tensor
    scored_digits: Tensor
    counts: tuple[int, ...]
    train: list[float] = field(default_factory=list)
    scored: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.n_rows, self._targets, self._iteration = len(self.pixels), _targets(self.digits), 0

    def loss(self, network: nn.Module, shard: Shard) -> Tensor:
        return (network(self.pixels).sigmoid() - self._targets).square().sum() / (2 * self.n_rows)

    def validation_loss(self, network: nn.Module) -> None:
        self._iteration += _CHECK_EVERY
        self.record(network)

    @torch.no_grad()
    def record(self, network: nn.Module) -> None:
        if self._iteration in self.counts:
            self.train.append(float((network(self.pixels).argmax(1) == self.digits).double().mean()))
            self.scored.append(float((network(self.scored_pixels).argmax(1) == self.scored_digits).double().mean()))
