"""What the simulated chips are made of.

Graphs, ranges, temperatures and times of the two Advantage chips follow D-Wave's published figures for
Advantage_system4 and Advantage2_system1. ``dw2x`` has the qubit and coupler counts of Ward and Bambos's chip;
where its faults lie is not published, so they are drawn at random, and its other figures are assumptions.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from coldbelief.annealing.topology import WorkingGraph, perfect_graph
from coldbelief.errors import InputError

DEFAULT_CHIP = "advantage2"


@dataclass(frozen=True)
class ChipSpec:
    family: str
    shape: tuple[int, ...]
    h_limit: float
    beta: float
    programming_us: float
    readout_us: tuple[float, float]
    delay_us: float
    extra_limits: dict[str, Any] = field(default_factory=dict)
    working: tuple[int, int] | None = None
    h_noise: float = 0.015
    j_noise: float = 0.01
    h_step: float = 0.008
    j_step: float = 0.0045
    readout_error: float = 0.001


SPECS = {
    "advantage2": ChipSpec(
        "zephyr", (12, 4), h_limit=6.0, beta=8.9, programming_us=33_600, readout_us=(17, 101), delay_us=60.6,
        extra_limits={"extended_j_range": [-2.0, 1.0], "per_group_coupling_range": [-13.0, 10.0]},
    ),
    "advantage": ChipSpec(
        "pegasus", (16,), h_limit=4.0, beta=5.1, programming_us=14_100, readout_us=(17, 235), delay_us=20.5,
        extra_limits={"extended_j_range": [-2.0, 1.0], "per_qubit_coupling_range": [-18.0, 15.0]},
    ),
    "dw2x": ChipSpec(
        "chimera", (12, 12, 4), h_limit=2.0, beta=5.0, programming_us=10_500, readout_us=(200, 200),
        delay_us=20.5, working=(1135, 3265), h_noise=0.025, j_noise=0.015,
    ),
}  # fmt: skip


def spec_named(name: str) -> ChipSpec:
    if name not in SPECS:
        raise InputError(f"There is no simulated chip {name!r}. Choose from: {', '.join(SPECS)}.")
    return SPECS[name]


@cache
def working_graph(name: str) -> WorkingGraph:
    spec = spec_named(name)
    graph = perfect_graph(spec.family, *spec.shape)
    if spec.working:
        graph = _with_faults(graph, *spec.working)
    edges = sorted((min(edge), max(edge)) for edge in graph.edges)
    return WorkingGraph(sorted(graph), edges, {"type": spec.family, "shape": spec.shape})


def _with_faults(perfect: Any, n_qubits: int, n_couplers: int) -> Any:
    random = np.random.RandomState(0)  # its stream is frozen across NumPy versions
    while True:
        dead = random.choice(sorted(perfect), len(perfect) - n_qubits, replace=False).tolist()
        if perfect.number_of_edges() - len(perfect.edges(dead)) == n_couplers:
            graph = perfect.copy()
            graph.remove_nodes_from(dead)
            return graph
