"""The paper's assumption that CD-1000 gives the model's own expectation, put to the test of enumeration."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coldbelief.inference.trials import Outcome
from coldbelief.learning.batches import stream
from coldbelief.learning.threads import reproducible_threads
from coldbelief.models import RestrictedModel
from coldbelief.models.base import bits_of
from coldbelief.models.restricted import sum_out
from coldbelief.studies.paper.protocol import EQUATION_1, UNSAMPLED, Protocol, Trial

_N_DRAWS = 8


@dataclass(frozen=True)
class Exactness:
    """Each sampler's rms error in the pair moments of a trial's first layer, and the spread of its own draws.

    The two are equal for an unbiased sampler. Every training row starts a chain, so that little bias can hide
    in the noise. The enumeration may leave out the share ``omitted`` of the probability.
    """

    protocol: Protocol
    omitted: float

    def __call__(self, trial: Trial) -> Outcome:
        pixels, rng = torch.tensor(self.protocol.sets["train"][0]), stream(trial.seed, "exactness", trial.pre)
        errors = {}
        with reproducible_threads():
            model = self.protocol.first_layer(trial)
            if self.omitted:
                truth = pair_moments_within(self.omitted, model, pixels.mean(0))
            else:
                truth = self.protocol.sampler(EQUATION_1).estimate(model, pixels, {}, rng).moments[0]
            for name in ("CD-1", "CD-1000", UNSAMPLED[1]):
                sampler = self.protocol.sampler(name).set_params(n_chains=None)
                draws = torch.stack([sampler.estimate(model, pixels, {}, rng).moments[0] for _ in range(_N_DRAWS)])
                errors[name] = {
                    "error": float((draws - truth).square().mean().sqrt()),
                    "noise": float(draws.var(0).mean().sqrt()),
                }
        return {"iterations": trial.pre, "errors": errors}


def pair_moments_within(omitted: float, model: RestrictedModel, typical: Tensor) -> Tensor:
    """Enumerate the visible layer, which must be the core, until the states left are proved to weigh too little.

    Softplus is convex, so a state's log weight is at most a sum of one term for each half of its bits. That bound
    is tight near the ``typical`` row. No moment is then off by more than ``omitted``.
    """
    weights, bias, typical = model.weights.double(), model.visible_bias.double(), typical.double()
    fields, blocks, bounds = weights @ typical + model.hidden_bias, [], []
    for units in torch.arange(model.n_visible).tensor_split(2):
        bits = bits_of(torch.arange(2 ** len(units)), len(units)).double()
        bound = bits @ bias[units] + sum_out(2 * (bits - typical[units]) @ weights[:, units].T + fields) / 2
        groups = bound.argsort(descending=True).split(2**model.tile_bits)
        blocks.append([bits[group] for group in groups])
        bounds.append(torch.stack([bound[group].logsumexp(0) for group in groups]))
    tile_bounds, tiles = (bounds[0][:, None] + bounds[1]).flatten().sort()
    log_total, pairs = -math.inf, torch.zeros_like(weights)
    for tile, log_left in zip(tiles.flip(0).tolist(), tile_bounds.logcumsumexp(0).flip(0).tolist(), strict=True):
        if log_left < log_total + math.log(omitted):
            break
        low, high = divmod(tile, len(blocks[1]))
        log_part, parts = model.moments_over(blocks[0][low], blocks[1][high], log_total)
        log_total = float(np.logaddexp(log_total, log_part))
        pairs.lerp_(parts[0], math.exp(log_part - log_total))
    return pairs
