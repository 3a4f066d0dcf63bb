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
    rough = _newton(gaps[: len(gaps) // 8], 0.0)
    return _newton(gaps, rough.beta if rough.error < 0.1 else 0.0)


def _newton(gaps: Tensor, beta: float) -> Temperature:
    """The slope falls ever more gently, so from below the method climbs without overshooting."""
    squares = gaps.square()
    for _ in range(30):
        flips = (gaps * beta).sigmoid_()
        curvature = float(flips.addcmul(flips, flips, value=-1) @ squares) + 1e-12
        before, beta = beta, min(max(beta - float(flips @ gaps) / curvature, 0.0), _COLDEST)
        if abs(beta - before) < 0.02:
            break
    return Temperature(beta, curvature**-0.5)
