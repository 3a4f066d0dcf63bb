"""The paper's assumption that CD-1000 gives the model's own expectation, put to the test of enumeration."""

from dataclasses import dataclass

import torch

from coldbelief.learning.batches import stream
from coldbelief.learning.threads import reproducible_threads
from coldbelief.studies.paper.protocol import EQUATION_1, UNSAMPLED, Protocol, Trial
from coldbelief.studies.trials import Outcome

_N_DRAWS = 8


@dataclass(frozen=True)
class Exactness:
    """Each sampler's rms error in the pair moments of a trial's first layer, and the spread of its own draws.

    The two are equal for an unbiased sampler. Every training row starts a chain, so that little bias can hide
    in the noise.
    """

    protocol: Protocol

    def __call__(self, trial: Trial) -> Outcome:
        pixels, rng = torch.tensor(self.protocol.sets["train"][0]), stream(trial.seed, "exactness", trial.pre)
        errors = {}
        with reproducible_threads():
            model = self.protocol.first_layer(trial)
            truth = self.protocol.sampler(EQUATION_1).estimate(model, pixels, {}, rng).moments[0]
            for name in ("CD-1", "CD-1000", UNSAMPLED[1]):
                sampler = self.protocol.sampler(name).set_params(n_chains=None)
                draws = torch.stack([sampler.estimate(model, pixels, {}, rng).moments[0] for _ in range(_N_DRAWS)])
                errors[name] = {
                    "error": float((draws - truth).square().mean().sqrt()),
                    "noise": float(draws.var(0).mean().sqrt()),
                }
        return {"iterations": trial.pre, "errors": errors}
