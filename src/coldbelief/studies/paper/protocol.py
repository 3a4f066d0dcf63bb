"""The paper's 36-36-36-10 network, trained as Tanaka's MATLAB toolbox would, through this library's two loops."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from coldbelief.errors import DivergenceError
from coldbelief.inference.trials import Outcome
from coldbelief.learning.batches import derive_seed, stream
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.learning.dense import DenseNet
from coldbelief.learning.finetune import HeavyBall, Schedule, Shard, finetune
from coldbelief.learning.pretrain import pretrain
from coldbelief.learning.threads import reproducible_threads
from coldbelief.learning.update import Learner, Rule
from coldbelief.models import BinaryRBM, RestrictedModel
from coldbelief.samplers import CD, Annealer, Exact, Sampler

N_HIDDEN, N_CLASSES = 36, 10
EQUATION_1 = "equation 1"
UNSAMPLED = "CD-1, visibles unsampled", "CD-1000, visibles unsampled"
CHIPS = "simulated dw2x, raw", "simulated dw2x, corrected"
_SPREAD, _WEIGHT_COST = 0.1, 0.0002
_CHECK_EVERY = 10


class Rates(NamedTuple):
    """A column of the paper's Table 1."""

    pre_momentum: float
    pre_rate: float
    post_momentum: float
    post_rate: float


Table = dict[str, Rates]
TABLE_1: Table = {"CD-1": Rates(0.82, 0.094, 0.91, 0.000015), "CD-1000": Rates(0.14, 0.092, 0.90, 0.000011)}


class Reading(NamedTuple):
    """One way to fill in what the paper leaves open."""

    momentum_on: Literal["step", "weight"]
    summed: Literal["neither", "post-training", "both"]
    last_layer: Literal["random", "least squares"]


class Trial(NamedTuple):
    """Its outcome has the accuracies after each of the ``post`` counts, which are multiples of ten.

    ``width`` is the number of units in the first hidden layer.
    """

    sampler: str
    rates: Rates
    reading: Reading
    pre: int
    post: tuple[int, ...]
    seed: int = 0
    scored_on: Literal["validation", "test"] = "test"
    width: int = N_HIDDEN


@dataclass(frozen=True)
class Protocol:
    """``sets`` holds pixels and digits for train, validation and test.

    A summed gradient is the mean times ``n_summed``, so that fewer rows stand in for all of them.
    Trials that differ only after pre-training share their layers through the folder ``layers``.
    """

    sets: dict[str, tuple[np.ndarray, np.ndarray]]
    n_chains: int
    n_summed: int
    layers: Checkpoint = field(default_factory=Checkpoint)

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
        with torch.no_grad():
            loss = float(_squared_error(network, scored_pixels, _targets(scored_digits)))
        return {"accuracy": task.scored[-1], "loss": loss, "train": task.train, "scored": task.scored}

    def sampler(self, name: str) -> Sampler:
        if name == EQUATION_1:
            return Exact(max_units=N_HIDDEN)
        if name in CHIPS:
            return Annealer("dw2x", n_samples=self.n_chains, correction="none" if name.endswith("raw") else "bridge")
        k = int(name.removeprefix("CD-").partition(",")[0])
        return CD(k, n_chains=None if k == 1 else self.n_chains, sample_visible=name not in UNSAMPLED)

    def stack(self, trial: Trial) -> list[RestrictedModel]:
        """The second layer learns from the first one's probabilities, and by CD-1000 after equation 1."""
        first = self.first_layer(trial)
        above = trial._replace(sampler="CD-1000") if trial.sampler == EQUATION_1 else trial
        rows = first.hidden_means(torch.tensor(self.sets["train"][0]))
        return [first, self._layer("layer 2", rows, N_HIDDEN, above)]

    def first_layer(self, trial: Trial) -> RestrictedModel:
        return self._layer("layer 1", torch.tensor(self.sets["train"][0]), trial.width, trial)

    def _layer(self, name: str, rows: Tensor, n_hidden: int, trial: Trial) -> RestrictedModel:
        """One iteration is one update on all of the rows."""
        momentum, rate = trial.rates.pre_momentum, trial.rates.pre_rate
        rate *= self.n_summed if trial.reading.summed == "both" else 1
        if trial.reading.momentum_on == "step":
            # The loop's momentum is a running mean, where the toolbox's is a running sum.
            rule = Rule(rate / (1 - momentum), momentum, shrink=_WEIGHT_COST, centred=False, decay=False)
        else:
            rule = Rule(rate, 0.0, shrink=1 - momentum, centred=False, decay=False)
        weights = _random_weights(n_hidden, rows.shape[1], stream(trial.seed, name))
        model = BinaryRBM(weights, torch.zeros(rows.shape[1]), torch.zeros(n_hidden))
        at_rest = Learner(model, tuple(map(torch.zeros_like, model.parameters)))
        recipe = repr((name, n_hidden, rule, trial.sampler, trial.pre, trial.seed)).encode()
        checkpoint = self.layers.within(hashlib.sha256(recipe + rows.numpy().tobytes()).hexdigest()[:24])
        learner, _ = pretrain(
            at_rest, rows, self.sampler(trial.sampler), rule, n_updates=trial.pre, batch_size=len(rows),
            seed=derive_seed(trial.seed, name), layer=name, checkpoint=checkpoint,
        )  # fmt: skip
        return model.with_parameters(learner.model.parameters)


def _random_weights(n_above: int, n_below: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.normal(0, _SPREAD, (n_above, n_below))).float()


@torch.no_grad()
def _network(stack: list[RestrictedModel], pixels: Tensor, digits: Tensor, trial: Trial) -> DenseNet:
    network, hidden = DenseNet([pixels.shape[1], trial.width, N_HIDDEN, N_CLASSES], "logistic"), pixels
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


def _squared_error(network: nn.Module, pixels: Tensor, targets: Tensor) -> Tensor:
    return (network(pixels).sigmoid() - targets).square().sum() / (2 * len(pixels))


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
        return _squared_error(network, self.pixels, self._targets)

    def validation_loss(self, network: nn.Module) -> None:
        self._iteration += _CHECK_EVERY
        self.record(network)

    @torch.no_grad()
    def record(self, network: nn.Module) -> None:
        if self._iteration in self.counts:
            self.train.append(float((network(self.pixels).argmax(1) == self.digits).double().mean()))
            self.scored.append(float((network(self.scored_pixels).argmax(1) == self.scored_digits).double().mean()))
