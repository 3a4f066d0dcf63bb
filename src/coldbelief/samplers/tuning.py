"""How hard to drive a chip: the scale from model to chip, and the strength of its chains."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from coldbelief.models import Model
from coldbelief.samplers.audit import flatten
from coldbelief.samplers.bridge import bridge, bridge_from_noise
from coldbelief.samplers.temperature import Temperature, estimate_temperature

SCALE_BOUNDS = 0.02, 1.0
# Reads are kept hot. Colder ones look better, but froze with the wrong weight in each mode, which the bridge cannot
# mend and the audit is too noisy to see.
_BETA_BOUNDS = 0.35, 0.55
STRENGTHS = 1.0, 0.6
SCALE_FACTORS = 1.0, 0.75, 1.3
_REFERENCE_STEPS, _REFERENCE_SAMPLES = 100, 2048
# A rival must beat the present settings by more than sampling noise would.
_WORTH_CHANGING = 0.75


class Drive(NamedTuple):
    """``beta`` is the inverse temperature that `follow` holds the reads at, by changing the scale."""

    scale: float = 0.25
    chain_strength: float = 1.0
    beta: float = 0.5

    def follow(self, used_scale: float, temperature: Temperature) -> "Drive":
        """A damped and bounded step, smaller the less sure the measurement is."""
        change = np.clip(math.log(self.beta / max(temperature.beta, 1e-3)), -1.0, 0.3)
        trust = 0.7 / (1 + (10 * temperature.error / max(temperature.beta, 1.0)) ** 2)
        return self._replace(scale=float(np.clip(used_scale * math.exp(trust * change), *SCALE_BOUNDS)))


def calibrates_at(update: int) -> bool:
    """At 32, 256, 2,048 and so on: the first weights are too small to tell settings apart, and then they grow."""
    return update >= 32 and update.bit_count() == 1 and update.bit_length() % 3 == 0


def calibrate(
    model: Model,
    drive: Drive,
    strengths: Sequence[float],
    factors: Sequence[float],
    n_steps: int,
    read: Callable[[Drive], Tensor],
    rng: np.random.Generator,
) -> Drive:
    """Of a few nearby settings, the one whose bridged reads have the moments closest to a long classical run's."""
    reference = flatten(bridge_from_noise(model, 1, _REFERENCE_SAMPLES, _REFERENCE_STEPS, rng).moments(model))
    trials = []
    for strength in strengths:
        for factor in factors:
            # Chains freeze at a temperature that is in proportion to their strength.
            scale = drive.scale * factor * (strength / drive.chain_strength if len(factors) > 1 else 1.0)
            rival = Drive(scale, strength, drive.beta)
            states = read(rival)
            beta = min(estimate_temperature(model, states).beta, 1.0)
            moments = bridge(model, states[None], beta, n_steps, rng).moments(model)
            error = float((flatten(moments) - reference).square().mean().sqrt())
            if (factor, strength) == (1.0, drive.chain_strength):
                trials.append((error * _WORTH_CHANGING, drive))
            else:
                trials.append((error, rival._replace(beta=float(np.clip(beta, *_BETA_BOUNDS)))))
    return min(trials)[1]
