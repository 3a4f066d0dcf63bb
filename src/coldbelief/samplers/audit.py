"""The check on a chip: do its moments agree with those of populations that never saw it?"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from coldbelief.models import Model, Moments
from coldbelief.samplers.bridge import Particles

N_POPULATIONS = 8
THRESHOLD = 3.0
USELESS_HEAD_START = 0.05
_PAIRS = 256


class Finding(NamedTuple):
    """``disagreement`` is the root-mean-square gap between the chip's moments and the controls' mean, in
    standard errors. ``head_start`` is the share of random bits' error in the moments that the raw reads lack:
    the bridge can hide a dead chip from the first measure, but not from this one.
    """

    disagreement: float
    head_start: float

    @property
    def rejects(self) -> bool:
        return not self.disagreement <= THRESHOLD


def audit(model: Model, reads: Tensor, bridged: Particles, controls: Particles) -> Finding:
    each = torch.stack([flatten(moments) for moments in controls.moments_by_population(model)])
    mean = each.mean(0)
    # The controls together are as large as the chip's population, so a good chip is as noisy as their mean, and
    # the gap has twice that variance. The floor keeps rounding from deciding when one state has all the mass.
    variance = 2 * float((each - mean).square().mean()) / (len(each) - 1) + 1e-10
    disagreement = math.sqrt(float((flatten(bridged.moments(model)) - mean).square().mean()) / variance)
    return Finding(disagreement, _head_start(model, reads, controls))


def _head_start(model: Model, reads: Tensor, controls: Particles) -> float:
    """On the spins' means and a sample of their pairs, all of which are zero for random bits."""
    problem = model.ising()
    some = slice(None, None, len(problem.couplings) // _PAIRS + 1)

    def statistics(states: Tensor, weights: Tensor) -> Tensor:
        spins = states.T.to(torch.int8).contiguous() * 2 - 1
        return torch.cat([spins, spins[problem.first[some]] * spins[problem.second[some]]]).float() @ weights

    truth = statistics(controls.states.flatten(0, 1), controls.log_weights.flatten().softmax(0).float())
    raw = statistics(reads, truth.new_full((len(reads),), 1 / len(reads)))
    return max(1 - math.sqrt((raw - truth).square().mean() / (truth.square().mean() + 1 / len(reads))), 0.0)


def flatten(moments: Moments) -> Tensor:
    return torch.cat([moment.flatten() for moment in moments])
