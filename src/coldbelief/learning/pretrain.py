"""Maximum-likelihood training of one Boltzmann machine, through any sampler."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import ChipError, DivergenceError
from coldbelief.kernels import kernel_device
from coldbelief.learning import threads
from coldbelief.learning.batches import batches, stream, updates_per_epoch
from coldbelief.learning.checkpoint import Checkpoint, Tensors, nest, unnest
from coldbelief.learning.rows import Rows, feeder, largest_variance
from coldbelief.models import GaussianRBM, Model, Moments
from coldbelief.models.base import Number
from coldbelief.progress import track
from coldbelief.samplers import Annealer, Exact, Sampler
from coldbelief.samplers.base import State

_MEAN_RATE = 0.05
_WORTH_A_THREAD = 5_000_000
# No useful model comes near this root-mean-square weight, and a runaway passes it long before it overflows.
_DIVERGED = 100.0
_UPDATES_BETWEEN_WAITS = 64

History = dict[str, list[float]]
"""The sampler's diagnostics, each with a value for every update."""


@dataclass(frozen=True)
class Rule:
    """How a gradient becomes a step.

    The step is ``learning_rate`` times a running mean of gradients, so momentum smooths without speeding up.
    With ``decay``, the rate holds for half of the run and then falls evenly to zero. ``sparsity`` is a target
    for each hidden unit's mean. Each update takes the share ``shrink`` off the weights, outside both momentum and rate.
    """

    learning_rate: float
    momentum: float = 0.5
    weight_decay: float = 0.0
    sparsity: float | None = None
    sparsity_cost: float = 1.0
    shrink: float = 0.0
    centred: bool = True
    decay: bool = True
    yields: bool = False

    def rate(self, progress: float, fastest: Number) -> Number:
        """With ``yields``, no more than the sampler says that it can follow."""
        rate: Number = self.learning_rate
        if self.yields:
            rate = fastest.clamp(max=rate) if isinstance(fastest, Tensor) else min(rate, fastest)
        return rate * (min(1.0, 2 * (1 - progress)) if self.decay else 1.0)


class Learner(NamedTuple):
    """All that one update hands to the next."""

    model: Model
    velocity: Moments = ()
    means: Moments = ()
    sampler_state: State = {}  # noqa: RUF012
    n_updates: int = 0

    def to_tensors(self) -> Tensors:
        groups = {"model": self.model.parameters, "velocity": self.velocity, "means": self.means}
        numbered = {group: {str(index): part for index, part in enumerate(parts)} for group, parts in groups.items()}
        return {"n_updates": torch.tensor(self.n_updates), **nest(**numbered, sampler=self.sampler_state)}

    def restored(self, tensors: Tensors) -> "Learner":
        parameters, velocity, means = (
            tuple(part for _, part in sorted(unnest(tensors, group).items()))
            for group in ("model", "velocity", "means")
        )
        model = self.model.with_parameters(parameters) if parameters else self.model
        return Learner(model, velocity, means, unnest(tensors, "sampler"), int(tensors.get("n_updates", 0)))

    def to(self, device: torch.device) -> "Learner":
        velocity, means = (tuple(part.to(device) for part in parts) for parts in (self.velocity, self.means))
        state = {name: part.to(device) for name, part in self.sampler_state.items()}
        return Learner(self.model.to(device), velocity, means, state, self.n_updates)


def suitable_rate(model: Model, sample: Tensor, batch_size: int) -> float:
    """A learning rate for this model on rows like these.

    The curvature of the likelihood grows with the data's largest variance, and the noise of a step with the
    smallness of its batch.
    """
    variance = largest_variance(sample)
    rate = 0.3 / max(variance, 3.0) if isinstance(model, GaussianRBM) else 1.0 / max(variance, 1.0)
    return rate * min(1.0, batch_size / 128) ** 0.5


def update(
    learner: Learner, batch: Tensor, sampler: Sampler, rule: Rule, progress: float, rng: np.random.Generator
) -> tuple[Learner, dict[str, Number]]:
    """One step up the likelihood. Each phase is averaged over its own count."""
    model = learner.model
    positive_phase: Callable[[], Moments] = partial(model.data_moments, batch)
    if batch.is_cpu and len(batch) * model.parameters[0].numel() > _WORTH_A_THREAD:
        positive_phase = threads.start(positive_phase)
    estimate = sampler.estimate(model, batch, learner.sampler_state, rng)
    data = positive_phase()
    means = _blend(learner.means or data[1:], data[1:], _MEAN_RATE)
    gradient = [positive - negative for positive, negative in zip(data, estimate.moments, strict=True)]
    if rule.weight_decay:
        gradient[0].sub_(model.parameters[0], alpha=rule.weight_decay)
    if rule.sparsity is not None:
        # Moving the hidden bias alone, at fixed centred weights.
        push = rule.sparsity_cost * (rule.sparsity - data[2])
        gradient[2].add_(push)
        gradient[0].addr_(push, means[0])
    step = model.centre(tuple(gradient), means) if rule.centred else tuple(gradient)
    velocity = _blend(step, learner.velocity, rule.momentum) if learner.velocity and rule.momentum else step
    rate = rule.rate(progress, estimate.fastest_rate)
    parameters = tuple(
        torch.addcmul(old, move, rate) if isinstance(rate, Tensor) else torch.add(old, move, alpha=rate)
        for old, move in zip(model.parameters, velocity, strict=True)
    )
    if rule.shrink:
        parameters[0].sub_(model.parameters[0], alpha=rule.shrink)
    after = Learner(model.with_parameters(parameters), velocity, means, estimate.state, learner.n_updates + 1)
    return after, estimate.diagnostics


def pretrain(
    learner: Learner,
    rows: Rows,
    sampler: Sampler,
    rule: Rule,
    *,
    n_updates: int,
    batch_size: int,
    seed: int,
    layer: str,
    checkpoint: Checkpoint,
) -> tuple[Learner, History]:
    """Make ``n_updates`` more updates, or go on from the checkpoint to the same end.

    Large work is done on a GPU, but the learner comes and goes on the CPU.
    """
    history: History = defaultdict(list)
    first = learner.n_updates
    if saved := checkpoint.load():
        learner = learner.restored(saved)
        history.update({name: values.tolist() for name, values in unnest(saved, "history").items()})

    # Both phases' products and a few sweeps come to about eight passes over the weights for each row.
    work = 8 * min(batch_size, len(rows)) * learner.model.parameters[0].numel()
    home = learner.model.device
    device = kernel_device(work) if sampler.runs_on_gpu else home
    learner, done = learner.to(device), learner.n_updates - first
    batch_of = feeder(rows, device, (n_updates - done) * batch_size)
    # Looking at results makes a GPU's queue run dry, but these two samplers wait for it in any case.
    interval = 1 if device == home or isinstance(sampler, Annealer | Exact) else _UPDATES_BETWEEN_WAITS
    unread: dict[str, list[Number]] = defaultdict(list)

    def catch_up() -> None:
        epoch = (learner.n_updates - first - 1) // updates_per_epoch(len(rows), batch_size) + 1
        _stop_if_diverged(learner.model, layer, epoch, rule)
        for name, values in unread.items():
            history[name] += _read(values)
        unread.clear()

    def save() -> None:
        columns = {name: torch.tensor(values, dtype=torch.float64) for name, values in history.items()}
        checkpoint.save({**learner.to_tensors(), **nest(history=columns)})

    remaining = batches(len(rows), batch_size, seed, range(done, n_updates))
    for number, chosen in track(f"Pre-training {layer}", remaining, n_updates, done):
        rng = stream(seed, "sample", learner.n_updates)
        try:
            learner, diagnostics = update(learner, batch_of(chosen), sampler, rule, number / n_updates, rng)
        except ChipError:
            save()
            raise
        for name, value in diagnostics.items():
            unread[name].append(value)
        if (number + 1) % interval == 0 or number + 1 == n_updates:
            catch_up()
            if checkpoint.due:
                save()
    if checkpoint.path:
        save()
    return learner.to(home), dict(sorted(history.items()))  # a checkpoint does not keep their order


def _read(values: list[Any]) -> list[float]:
    return torch.stack(values).tolist() if isinstance(values[0], Tensor) else [float(value) for value in values]


def _blend(old: Moments, new: Moments, share: float) -> Moments:
    return tuple(torch.lerp(before, after, share) for before, after in zip(old, new, strict=True))


def _stop_if_diverged(model: Model, layer: str, epoch: int, rule: Rule) -> None:
    weights = model.parameters[0].flatten()
    if not float(weights @ weights) <= _DIVERGED**2 * len(weights):
        raise DivergenceError(
            f"Training diverged in {layer}, epoch {epoch}. "
            f"Lower the learning rate (try {rule.learning_rate / 10:.2g}), or standardise the inputs."
        )
