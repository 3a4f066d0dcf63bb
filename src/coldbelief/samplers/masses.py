"""Weighing a model's modes and drawing from them, with the annealing runs spent where the mass is."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from coldbelief.models import Model
from coldbelief.samplers.ais import Regions, Run, shares_of, total_log_mass
from coldbelief.samplers.jumps import jump
from coldbelief.samplers.modes import REST

MIN_PARTICLES = 1024

_FEWEST_CHAINS, _BRIEF_STEPS = 16, 250
_FIRST_STEPS = 1000
# Each longer run, and the error over which it is made. The first is cheap, and often shows what a short run hid.
_LONGER_RUNS = ((4000, 0.03), (16_000, 0.1), (64_000, 0.1))
_N_ERRORS = 3.0
_NEGLIGIBLE_SHARE = 0.005
# What the runs' own errors leave out, where there are several modes: far tails, and modes too light to be found.
_SEVERAL_MODES_ERROR = 0.03
# Without landmarks, a model that hides some modes from the broad path may hide others from the scouts too.
_UNGUIDED_ERROR = 0.5
_SEPARATING_SWEEPS = 100
_N_JUMPS, _N_ANCHORS = 2, 128

Measure = Callable[[int, int, int], Run]
"""Runs into a region, given its number and the numbers of chains and of steps."""


def weigh(regions: Regions, measure: Measure, n_chains: int, n_steps: int | None) -> tuple[float, float]:
    """Return log Z and its error.

    Unless ``n_steps`` is given, the runs of the most doubtful regions grow until the error is 0.1 nat or they reach
    64,000 steps.
    """
    runs = _first_runs(regions, measure, n_chains, n_steps or _FIRST_STEPS)
    for steps, wanted_error in () if n_steps else _LONGER_RUNS:
        doubts = _doubts(runs)
        if math.hypot(*doubts.values()) <= wanted_error:
            break
        shares = shares_of(runs, _N_ERRORS)
        for region, doubt in doubts.items():
            if doubt > wanted_error / math.sqrt(len(runs)):
                runs[region] = measure(region, _chains_for(region, shares[region], n_chains), steps)
    errors = [*_doubts(runs).values(), -math.log1p(-min(regions.unseen_share(runs), 0.99))]
    if len(regions.modes.bases) > 1:
        errors.append(_SEVERAL_MODES_ERROR)
    if regions.apart and not regions.has_landmarks:
        errors.append(_UNGUIDED_ERROR)
    return total_log_mass(runs), math.hypot(*errors)


def draw(model: Model, n_samples: int, landmarks: Tensor | None, rng: np.random.Generator) -> Tensor:
    """Draw states from every mode by its mass, and then let copies of one chain part ways.

    Where modes are sharp, jumps also remove the error in their estimated masses.
    """
    regions = Regions(model, landmarks, rng)
    runs = _first_runs(regions, regions.forward, MIN_PARTICLES, _FIRST_STEPS)
    states = torch.cat([run.states for run in runs.values()])
    log_masses = torch.cat([run.log_weights.log_softmax(0) + run.log_mass for run in runs.values()])
    chosen = rng.choice(len(states), n_samples, p=log_masses.softmax(0).numpy())
    chains = model.sweep(states[chosen].to(model.device), 1.0, _SEPARATING_SWEEPS, rng)
    anchors = states[rng.choice(len(states), _N_ANCHORS)].to(model.device)
    for _ in range(_N_JUMPS):
        chains = torch.cat([jump(model, part, anchors, rng)[0] for part in chains.split(MIN_PARTICLES)])
    return chains


def _first_runs(regions: Regions, measure: Measure, n_chains: int, n_steps: int) -> dict[int, Run]:
    """Give every mode a brief run, and then a full one if it may matter. The rest always gets a full one."""
    runs = {mode: regions.forward(mode, _FEWEST_CHAINS, min(_BRIEF_STEPS, n_steps)) for mode in regions.apart}
    runs[REST] = measure(REST, n_chains, n_steps)
    shares = shares_of(runs, _N_ERRORS)
    for mode in regions.apart:
        if shares[mode] > _NEGLIGIBLE_SHARE or not len(runs[mode].states):
            runs[mode] = measure(mode, _chains_for(mode, shares[mode], n_chains), n_steps)
    return runs


def _chains_for(region: int, share: float, n_chains: int) -> int:
    """A mode with a quarter of the mass gets all of ``n_chains``, and a lighter one gets fewer."""
    if region == REST:
        return n_chains
    return max(round(n_chains * min(4 * share, 1.0)), _FEWEST_CHAINS)


def _doubts(runs: dict[int, Run]) -> dict[int, float]:
    """Return each region's part in the error of log Z.

    It is a third of what log Z would gain if the region were three errors heavier. Unlike the region's share times
    its error, that stays large for a region that only seems light because its run was poor.
    """
    total = total_log_mass(runs)
    doubts = {}
    for region, run in runs.items():
        heavier = run._replace(log_mass=run.log_mass + _N_ERRORS * run.error)
        doubts[region] = (total_log_mass(runs | {region: heavier}) - total) / _N_ERRORS
    return doubts
