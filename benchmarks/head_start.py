"""Where does a simulated chip beat random bits? Gradient error against bridge steps, with no audit.

Reads are held at an inverse temperature of 0.8, colder than in training, which gives the chip the most to do.

Errors are root-mean-square errors in the pair moments from 512 samples, over 12 draws. The reference is exact
where the model can be enumerated, and otherwise a bridge of 1,000 steps on 8,192 particles.
"""

import networkx as nx
import numpy as np
import torch
from common import bars_and_stripes

from coldbelief import RBM
from coldbelief.annealing import SimulatedChip
from coldbelief.models import BinaryRBM, VisibleMachine
from coldbelief.samplers import Annealer, Exact, Population
from coldbelief.samplers.bridge import bridge, random_states
from coldbelief.samplers.temperature import estimate_temperature
from coldbelief.samplers.tuning import Drive

STEPS, N_SAMPLES, N_DRAWS = (1, 2, 5, 10, 20, 40), 512, 12
rng = np.random.default_rng(0)


def random_rbm(size, spread):
    weights = torch.tensor(rng.normal(0, spread, (size, size)), dtype=torch.float32)
    return BinaryRBM(weights, -weights.sum(0) / 2, -weights.sum(1) / 2)


def spin_glass(n_qubits, coupling):
    """Couplings of random sign on a patch of the chip's own graph, so with no chains."""
    graph = SimulatedChip().to_networkx_graph()
    nodes = sorted(list(nx.bfs_tree(graph, 1200))[:n_qubits])
    ends = np.searchsorted(nodes, np.transpose(graph.subgraph(nodes).edges))
    weights = 4 * coupling * rng.choice([-1.0, 1.0], ends.shape[1])
    biases = -np.bincount(ends.ravel(), np.tile(weights, 2)) / 2
    return VisibleMachine(torch.tensor(weights).float(), torch.tensor(biases).float(), ends, nodes)


def chip_reads(model, chip):
    device, drive = Annealer(chip).device, Drive(beta=0.8)
    for draw in range(-4, N_DRAWS):
        reads = device.read(model.ising(), N_SAMPLES, drive.scale, drive.chain_strength, rng)
        states = torch.from_numpy(reads.bits)
        temperature = estimate_temperature(model, states)
        drive = drive.follow(reads.scale, temperature)
        if draw >= 0:
            yield states, min(temperature.beta, 1.0)


def errors(model, starts, truth):
    squares = [
        [
            (bridge(model, states[None], beta, n_steps, rng).moments(model)[0] - truth).square().mean()
            for n_steps in STEPS
        ]
        for states, beta in starts
    ]
    return " ".join(f"{error:.3f}" for error in np.sqrt(np.mean(squares, axis=0)))


MODELS = {
    "8x8 RBM, no chains, many copies": random_rbm(8, 2.0),
    "36x36 RBM, random weights": random_rbm(36, 1.0),
    "36x36 RBM of bars and stripes": RBM(36, sampler="population", random_state=0).fit(bars_and_stripes())._model(),
    "300-qubit spin glass, J 0.25": spin_glass(300, 0.25),
    "300-qubit spin glass, J 0.5": spin_glass(300, 0.5),
}
CHIPS = {
    "thermal": SimulatedChip(),
    "thermal, no noise": SimulatedChip(noise=False),
    "quantum": SimulatedChip(dynamics="quantum"),
}
print("steps:", *STEPS)
for title, model in MODELS.items():
    truth = (Exact() if model.n_core <= 20 else Population(8192, 1000)).estimate(model, None, {}, rng).moments[0]
    noise = [(random_states((N_SAMPLES, model.n_bits), rng), 0.0) for _ in range(N_DRAWS)]
    print(f"{title}\n  random bits: {errors(model, noise, truth)}")
    for name, chip in CHIPS.items():
        print(f"  {name}: {errors(model, chip_reads(model, chip), truth)}", flush=True)
