"""The temperature of samples, by maximum pseudo-likelihood."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from coldbelief.models import Model

_COLDEST = 10.0
_ENOUGH_TERMS, _FEWEST_STATES = 8192, 64


class Temperature(NamedTuple):
    """An inverse temperature relative to the model's, and its standard error."""

    beta: float
    error: float


def estimate_temperature(model: Model, states: Tensor) -> Temperature:
    """The ``beta`` in [0, 10] at which each bit is best predicted from the others, for states in random order."""
    # These many terms give beta to about 0.02, and the bridge is not that particular.
    bits = states[: max(_ENOUGH_TERMS // states.shape[1], _FEWEST_STATES)].to(model.dtype)
    gaps, beta = (model.fields(bits).cpu().numpy() * (1 - 2 * bits.cpu().numpy())).ravel(), 0.0
    squares, total = gaps * gaps, float(gaps.sum())
    # The slope falls ever more gently, so Newton's method climbs from zero without overshooting.
    for _ in range(30):
        leanings = np.tanh(gaps * (beta / 2))
        slope = (total + float((leanings * gaps).sum())) / 2
        curvature = float(((1 - leanings * leanings) * squares).sum()) / 4 + 1e-12
        before, beta = beta, min(max(beta - slope / curvature, 0.0), _COLDEST)
        if abs(beta - before) < 0.02:
            break
    return Temperature(beta, curvature**-0.5)
