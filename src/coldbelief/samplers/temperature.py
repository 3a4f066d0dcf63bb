"""The temperature of samples, by maximum pseudo-likelihood."""

from typing import NamedTuple

from torch import Tensor

from coldbelief.models import Model

_COLDEST = 10.0


class Temperature(NamedTuple):
    """An inverse temperature relative to the model's, and its standard error."""

    beta: float
    error: float


def estimate_temperature(model: Model, states: Tensor) -> Temperature:
    """The ``beta`` in [0, 10] at which each bit is best predicted from all the others."""
    gaps = model.fields(states).mul_(1 - 2 * states.to(model.dtype)).flatten()
    squares = gaps.square()
    beta = curvature = 0.0
    # The slope falls ever more gently, so Newton's method climbs from zero without overshooting.
    for _ in range(30):
        flips = (gaps * beta).sigmoid_()
        curvature = float((flips * (1 - flips)) @ squares) + 1e-12
        step = -float(flips @ gaps) / curvature
        beta = min(max(beta + step, 0.0), _COLDEST)
        if abs(step) < 3e-3 or beta in (0.0, _COLDEST):
            break
    return Temperature(beta, curvature**-0.5)
