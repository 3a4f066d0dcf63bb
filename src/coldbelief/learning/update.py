"""One step up the likelihood of a Boltzmann machine, and how long that step should be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldbelief.learning import threads
from coldbelief.learning.checkpoint import Tensors, nest, unnest
from coldbelief.learning.rows import largest_variance
from coldbelief.models import GaussianRBM, Model, Moments, RestrictedModel
from coldbelief.models.base import Number
from coldbelief.samplers import Sampler
from coldbelief.samplers.base import State

USUAL_BATCH = 128
CURVATURE_ROWS = 64

_MEAN_RATE = 0.05
_WORTH_A_THREAD = 5_000_000
# A damped step goes at most this share of the way to the optimum, in any direction.
_MOST_OF_THE_WAY = 0.7
# A smaller gain in rate would not repay the time that damping takes.
_LEAST_SPEED_UP, _MOST_SPEED_UP = 1.5, 8.0
_SHORT_RUN = 1000


@dataclass(frozen=True)
class Rule:
    """How a gradient becomes a step.

    The step is ``learning_rate`` times a running mean of gradients, so momentum smooths without speeding up.
    With ``decay``, the rate holds for half of the run and then falls evenly to zero. ``sparsity`` is a target
    for each hidden unit's mean. Each update takes the share ``shrink`` off the weights, outside both momentum and rate.
    A ``damped`` step is shortened in the few directions where it would overshoot, such as those that move mass
    between modes.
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
    damped: bool = False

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


class Rate(NamedTuple):
    """An automatic learning rate, and whether steps at that rate must be damped."""

    value: float
    damped: bool = False


def suitable_rate(model: Model, sample: Tensor, batch_size: int, n_updates: int | None) -> Rate:
    """Choose an RBM's learning rate, for rows like these and a run of ``n_updates``, if its length is known.

    The curvature of the likelihood grows with the data's largest variance, and limits the rate of plain steps. At
    that rate, a short run would end before it had learned the lesser features, such as a rare mode. So binary units
    then get a higher rate, which damping makes safe. The noise of a step grows with the smallness of its batch.
    """
    variance = largest_variance(sample)
    for_batch = min(1.0, batch_size / USUAL_BATCH) ** 0.5
    if isinstance(model, GaussianRBM):
        return Rate(for_batch * 0.3 / max(variance, 3.0))
    plain = 1.0 / max(variance, 1.0)
    wanted = min(_SHORT_RUN / n_updates, 1.0) if n_updates else plain
    if wanted < _LEAST_SPEED_UP * plain:
        return Rate(for_batch * plain)
    return Rate(for_batch * min(wanted, _MOST_SPEED_UP * plain), damped=True)


def update(
    learner: Learner,
    batch: Tensor,
    sampler: Sampler,
    rule: Rule,
    progress: float,
    rng: np.random.Generator,
    other_rows: Tensor | None = None,
) -> tuple[Learner, dict[str, Number]]:
    """Take one step up the likelihood. Each phase is averaged over its own count.

    A damped rule measures curvature on ``other_rows``. Measuring it on the batch would bias the step.
    """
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
    step = tuple(gradient)
    if rule.damped:
        assert isinstance(model, RestrictedModel) and other_rows is not None
        step = model.damp(step, means, other_rows, _MOST_OF_THE_WAY / rule.learning_rate)
    if rule.centred:
        step = model.centre(step, means)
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


def _blend(old: Moments, new: Moments, share: float) -> Moments:
    return tuple(torch.lerp(before, after, share) for before, after in zip(old, new, strict=True))
