"""The log partition function: exact by enumeration, or bounded from both sides by annealed importance sampling."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import InputError, TooLargeError
from coldbelief.kernels import kernel_device
from coldbelief.models import Model
from coldbelief.models.base import draw_bits
from coldbelief.models.restricted import sum_out
from coldbelief.progress import track
from coldbelief.samplers.exact import exact_log_partition

Method = Literal["auto", "exact", "ais", "reverse_ais"]

MAX_EXACT_UNITS = 36
_QUICK_TERMS = 2**32
_FIRST_STEPS, _MOST_STEPS = 1000, 64_000
_PILOT_CHAINS, _PILOT_STEPS = 64, 500
# A start inside one mode has a tight bound but misses the other modes, so it must win by this many nats.
_CLEARLY_MORE = 5.0
_WANTED_ERROR = 0.1


class LogPartition(NamedTuple):
    """In nats. ``error`` is one standard error, and does not cover a mode that every chain missed."""

    value: float
    error: float
    method: str


def log_partition(
    model: Model,
    rng: np.random.Generator,
    method: Method = "auto",
    *,
    n_chains: int = 128,
    n_steps: int | None = None,
    means: Tensor | None = None,
    data: Tensor | None = None,
) -> LogPartition:
    """The visible units' ``means`` offer one more start for annealing, and reverse chains start from rows of ``data``.

    Without data, they start from the end of a forward run.

    AIS tends to fall below log Z, and reverse AIS above it. Unless ``n_steps`` is given, runs grow until the
    error is 0.1 nat or they reach 64,000 steps.
    """
    if method not in ("auto", "exact", "ais", "reverse_ais"):
        raise InputError(f"method must be 'auto', 'exact', 'ais' or 'reverse_ais', not {method!r}.")
    if n_chains < 2 or (n_steps is not None and n_steps < 1):
        raise InputError("AIS needs at least two chains and one step.")
    if method == "exact" or (method == "auto" and model.enumeration_work <= _QUICK_TERMS):
        return LogPartition(_enumerate(model), 0.0, "exact")

    model = model.to(kernel_device(n_chains * model.sweep_work))
    means, data = (None if rows is None else rows.to(model.device) for rows in (means, data))
    base, reverse = _best_base(model, means, rng), method == "reverse_ais"
    steps = n_steps or _FIRST_STEPS
    while True:
        starts = None
        if reverse:
            starts = (
                _anneal(model, base, None, n_chains, steps, rng)[0] if data is None else model.states_given(data, rng)
            )
        _, log_weights = _anneal(model, base, starts, n_chains, steps, rng)
        ratio, error = _mean_of_logs(log_weights) if reverse else _log_of_mean(log_weights)
        if n_steps or error <= _WANTED_ERROR or steps >= _MOST_STEPS:
            value = float(sum_out(base[None].double())) + (-ratio if reverse else ratio)
            return LogPartition(value, error, "reverse_ais" if reverse else "ais")
        steps *= 4


def _best_base(model: Model, means: Tensor | None, rng: np.random.Generator) -> Tensor:
    """Of several starts for annealing, the one from which a short run finds the most mass.

    A path that misses the heaviest mode can be wrong by a hundred nats and show no sign of it. But AIS is all but
    never too high, so the highest estimate marks the best start.
    """
    uniform = model.parameters[0].new_zeros(model.n_bits)
    if not model.has_annealing_base:
        return uniform
    corners = [uniform.new_full((_PILOT_CHAINS, model.n_bits), value, dtype=torch.uint8) for value in (0, 1)]
    typical = [_anneal(model, uniform, None, _PILOT_CHAINS, _PILOT_STEPS, rng)[0]]
    typical += [model.sweep(corner, 1.0, _PILOT_STEPS, rng) for corner in corners]
    if means is not None:
        typical.insert(0, model.states_given(means.expand(1024, -1), rng))
    bases = [model.annealing_base(states) for states in typical]
    # The mean log weight is a lower bound too, and one lucky chain cannot raise it.
    bounds = [
        float(sum_out(base[None].double()) + _anneal(model, base, None, _PILOT_CHAINS, _PILOT_STEPS, rng)[1].mean())
        for base in bases
    ]
    bounds[0] += _CLEARLY_MORE
    return bases[int(np.argmax(bounds))]


def _enumerate(model: Model) -> float:
    if model.n_core > MAX_EXACT_UNITS:
        raise TooLargeError(
            f"Exact log Z would enumerate {model.n_core} units; the largest that fits is {MAX_EXACT_UNITS}."
        )
    return exact_log_partition(model)


def _anneal(
    model: Model, base: Tensor, starts: Tensor | None, n_chains: int, n_steps: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Forward from the base, or backward from ``starts``."""
    betas = np.linspace(0, 1, n_steps + 1)
    if starts is None:
        states = draw_bits(base.sigmoid().expand(n_chains, -1), rng)
    else:
        states, betas = starts[np.resize(rng.permutation(len(starts)), n_chains)], betas[::-1].copy()
    log_weights = base.new_zeros(n_chains, dtype=torch.float64)
    # In stretches, so that a long run shows progress and can be interrupted.
    stretches = range(0, n_steps, _FIRST_STEPS)
    for first in track("Annealed importance sampling", stretches, len(stretches)):
        states, gained = model.anneal(states, betas[first : first + _FIRST_STEPS + 1], base, rng)
        log_weights += gained
    return states, log_weights


def _log_of_mean(log_weights: Tensor) -> tuple[float, float]:
    weights = log_weights.softmax(0) * len(log_weights)
    return float(log_weights.logsumexp(0)) - math.log(len(weights)), float(weights.std()) / math.sqrt(len(weights))


def _mean_of_logs(log_weights: Tensor) -> tuple[float, float]:
    """Each reverse chain bounds its own row's likelihood (Burda et al., 2015), so logarithms are averaged."""
    return float(log_weights.mean()), float(log_weights.std()) / math.sqrt(len(log_weights))
