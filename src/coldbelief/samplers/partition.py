"""The log partition function: exact by enumeration, or estimated by annealed importance sampling."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import InputError, TooLargeError
from coldbelief.kernels import kernel_device
from coldbelief.models import Model
from coldbelief.samplers.ais import Regions, anneal_from, log_of_mean
from coldbelief.samplers.exact import exact_log_partition
from coldbelief.samplers.jumps import Proposal, scouts
from coldbelief.samplers.masses import weigh

Method = Literal["auto", "exact", "ais", "reverse_ais"]

MAX_EXACT_UNITS = 36
_QUICK_TERMS, _INSTANT_TERMS = 2**32, 2**26
_ROUGH_CHAINS, _ROUGH_STEPS = 32, 400
_ROUGH_PROPOSALS, _ROUGH_SCOUTS, _ROUGH_SWEEPS = 1024, 32, 3
_GOOD_PROPOSALS_ERROR = 0.05


class LogPartition(NamedTuple):
    """A value of log Z in nats, with one standard ``error``."""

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
    landmarks: Tensor | None = None,
) -> LogPartition:
    """Find log Z. ``landmarks`` are states in the modes of the data, which tell AIS where to look.

    AIS tends to fall below log Z, and reverse AIS above it. Unless ``n_steps`` is given, runs grow until the
    error is 0.1 nat or they reach 64,000 steps.
    """
    if method not in ("auto", "exact", "ais", "reverse_ais"):
        raise InputError(f"method must be 'auto', 'exact', 'ais' or 'reverse_ais', not {method!r}.")
    if n_chains < 2 or (n_steps is not None and n_steps < 1):
        raise InputError("AIS needs at least two chains and one step.")
    if method == "exact" or (method == "auto" and model.enumeration_work <= _QUICK_TERMS):
        return LogPartition(_enumerate(model), 0.0, "exact")

    regions = Regions(model.to(kernel_device(n_chains * model.sweep_work)), landmarks, rng)
    if method == "reverse_ais":
        return LogPartition(*weigh(regions, regions.reverse, n_chains, n_steps), "reverse_ais")
    return LogPartition(*weigh(regions, regions.forward, n_chains, n_steps), "ais")


def rough_log_partition(model: Model, rows: Tensor, rng: np.random.Generator) -> LogPartition:
    """Find log Z for the cost of about ten updates, given some visible ``rows`` of the data.

    Importance sampling around the rows suits sharp modes, and a short annealing run suits broad ones. Each falls
    short where it does not suit, so the higher estimate is the better.
    """
    if model.enumeration_work <= _INSTANT_TERMS:
        return LogPartition(exact_log_partition(model), 0.0, "exact")
    states = model.states_given(rows, rng)
    anchors = torch.cat([model.sweep(states, 1.0, _ROUGH_SWEEPS, rng), scouts(model, _ROUGH_SCOUTS, rng)])
    proposal = Proposal(model, anchors)
    log_weights = proposal.log_importance(proposal.draw(_ROUGH_PROPOSALS, rng))
    sampled = LogPartition(*log_of_mean(log_weights.cpu().double(), _ROUGH_PROPOSALS), "importance sampling")
    if sampled.error < _GOOD_PROPOSALS_ERROR:
        return sampled
    _, log_weights = anneal_from(model, model.annealing_base(states), _ROUGH_CHAINS, _ROUGH_STEPS, rng)
    annealed = LogPartition(*log_of_mean(log_weights.cpu(), _ROUGH_CHAINS), "ais")
    return max(sampled, annealed, key=lambda estimate: estimate.value)


def _enumerate(model: Model) -> float:
    if model.n_core > MAX_EXACT_UNITS:
        raise TooLargeError(
            f"Exact log Z would enumerate {model.n_core} units; the largest that fits is {MAX_EXACT_UNITS}."
        )
    return exact_log_partition(model)
