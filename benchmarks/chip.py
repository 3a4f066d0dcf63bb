"""The simulated chips beside dwave-samplers and OpenJij, and our own overhead on each call."""

import dimod
import numpy as np
import openjij
import torch
from common import race, report, timed
from dwave.samplers import PathIntegralAnnealingSampler, SimulatedAnnealingSampler

from coldbelief.annealing import SimulatedChip
from coldbelief.annealing.device import Device
from coldbelief.annealing.specs import SPECS
from coldbelief.models import BinaryRBM
from coldbelief.samplers.temperature import estimate_temperature

N_READS, N_SWEEPS, N_SLICES = 256, 200, 8
rng = np.random.default_rng(0)
weights = torch.tensor(rng.normal(0, 0.5, (36, 36)), dtype=torch.float32)
model = BinaryRBM(weights, -weights.sum(0) / 2, -weights.sum(1) / 2)


def thermal(name, bqm, n_reads):
    work = {"num_reads": n_reads, "num_sweeps": N_SWEEPS, "seed": 0}
    schedule = {"beta_range": (0.1, SPECS[name].beta), "beta_schedule_type": "linear"}
    chip = SimulatedChip(name)
    return {
        "coldbelief": lambda: chip.sample(bqm, **work),
        "dwave-samplers": lambda: SimulatedAnnealingSampler().sample(bqm, **work, **schedule),
    }


def quantum(name, bqm):
    """Equal reads and sweeps. OpenJij has equal slices too; dwave-samplers works in continuous time."""
    work, beta = {"num_reads": 64, "num_sweeps": 50}, SPECS[name].beta
    progress, chip = np.arange(1, 51) / 50, SimulatedChip(name, dynamics="quantum")
    fields = {"Hp_field": beta * progress, "Hd_field": beta * 1.5 * (1 - progress) ** 2, "beta_schedule_type": "custom"}
    return {
        "coldbelief": lambda: chip.sample(bqm, **work),
        "dwave-samplers": lambda: PathIntegralAnnealingSampler().sample(bqm, **work, **fields),
        "OpenJij": lambda: openjij.SQASampler().sample(bqm, **work, trotter=N_SLICES, beta=beta, sparse=True),
    }


class Stopwatch(SimulatedChip):
    seconds = 0.0

    def sample(self, bqm, **options):
        seconds, answer = timed(lambda: SimulatedChip.sample(self, bqm, **options))
        self.seconds += seconds
        return answer


def overhead(name):
    """Program, read out, vote and estimate, as a share of the modelled time of the same calls."""
    chip, shares = Stopwatch(name), []
    device = Device(chip)

    def update():
        reads = device.read(model.ising(), 512, 0.4, 1.0, rng)
        estimate_temperature(model, torch.from_numpy(reads.bits))
        return reads

    for _ in range(21):
        chip.seconds = 0.0
        seconds, reads = timed(update)
        shares.append((seconds - chip.seconds) / reads.chip_seconds)
    print(f"{name}, overhead: {np.median(shares):.1%} of {1e3 * reads.chip_seconds:.0f} ms of modelled chip time")


for name in SPECS:
    chip = SimulatedChip(name)
    layout = Device(chip).layout(model.ising())
    embedded = layout.as_bqm(layout.program(model.ising(), 0.4, 1.0, rng))
    embedded.remove_variables_from(layout.labels[sum(map(len, layout.copies[0])) :])
    whole = dimod.generators.uniform((chip.nodelist, chip.edgelist), "SPIN", -1, 1, seed=0)
    report(f"{name}, thermal, one embedded 36x36", race(thermal(name, embedded, N_READS), rounds=3))
    report(f"{name}, thermal, every qubit and coupler", race(thermal(name, whole, N_READS // 2), rounds=1))
    report(f"{name}, quantum, one embedded 36x36", race(quantum(name, embedded), rounds=1))
    overhead(name)
