"""The check on a chip: do its moments agree with those of populations that never saw it?"""

import torch
from torch import Tensor

from coldbelief.models import Model, Moments
from coldbelief.samplers.bridge import Particles

N_POPULATIONS = 8
THRESHOLD = 3.0


def disagreement(model: Model, chip: Particles, controls: Particles) -> float:
    """The root-mean-square gap between the chip's moments and the controls' mean, in standard errors.

    The controls together are as large as the chip's population, so a good chip is as noisy as their mean,
    and the gap has twice that variance.
    """
    each = torch.stack([flatten(moments) for moments in controls.moments_by_population(model)])
    mean = each.mean(0)
    variance = 2 * (each - mean).square().mean() / (len(each) - 1)
    # The floor keeps rounding from deciding, when the model has all its mass in one state.
    return float(((flatten(chip.moments(model)) - mean).square().mean() / (variance + 1e-10)).sqrt())


def flatten(moments: Moments) -> Tensor:
    return torch.cat([moment.flatten() for moment in moments])
