"""Finding as many disjoint minor embeddings of a problem's graph as fit on a chip."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import networkx as nx
import numpy as np
from minorminer import busclique, find_embedding

from coldbelief.annealing.layout import Copy
from coldbelief.annealing.topology import WorkingGraph
from coldbelief.errors import TooLargeError
from coldbelief.models import Ising

# A partly taken window is searched on its own only if this much of it is free; below that, searches fail.
_FREE_SHARE = 0.8


class _Busclique(busclique.busgraph_cache):
    """Without busclique's own cache of pickles, which is large, can be damaged, and may be unwritable."""

    def _fetch_cache(self, dirname: str, compute: Callable[[], Any], force_write: bool = False) -> Any:
        return compute()

    def chains(self, layers: tuple[int, ...]) -> Copy:
        found = self.find_clique_embedding(*layers) if len(layers) == 1 else self.find_biclique_embedding(*layers)
        return [list(found[spin]) for spin in range(sum(layers))] if len(found) == sum(layers) else []


def find_copies(chip: WorkingGraph, problem: Ising) -> list[Copy]:
    """Copies as lists of chains of qubit positions; none if the problem does not fit."""
    if len(problem.couplings) > len(chip.edges) or sum(problem.layers) > len(chip.labels):
        return []
    if problem.labels and all(label in chip.position for label in problem.labels):
        own = np.array([chip.position[label] for label in problem.labels])
        if chip.joined(own[problem.first], own[problem.second]).all():
            return [own[:, None].tolist()]
    graph = chip.to_networkx()
    copies = _tile(chip, graph, problem) if chip.family else []
    if not copies and not (chip.family and _is_complete(problem)):
        copies = _search(graph, problem)
    return [[[chip.position[label] for label in chain] for chain in copy] for copy in copies]


def _is_complete(problem: Ising) -> bool:
    n_spins = sum(problem.layers)
    return len(problem.layers) == 2 or len(problem.couplings) == n_spins * (n_spins - 1) // 2


def _tile(chip: WorkingGraph, graph: nx.Graph, problem: Ising) -> list[Copy]:
    """Embed in the smallest window that holds a copy, which gives the shortest chains, and repeat it."""
    free, copies = set(graph), []
    for window, placements in chip.windows():
        if window.number_of_edges() < len(problem.couplings):
            continue
        template = _Busclique(window).chains(problem.layers)
        if not template:
            continue
        used = window.subgraph(qubit for chain in template for qubit in chain).copy()
        for place in placements():
            if all(place(qubit) in free for qubit in used) and all(
                graph.has_edge(place(u), place(v)) for u, v in used.edges
            ):
                copies.append([[place(qubit) for qubit in chain] for chain in template])
                free.difference_update(map(place, used))
        for place in placements():
            if sum(place(qubit) in free for qubit in window) >= _FREE_SHARE * len(window):
                found = _Busclique(_working_part(window, place, graph, free)).chains(problem.layers)
                if found:
                    copies.append([[place(qubit) for qubit in chain] for chain in found])
                    free.difference_update(place(qubit) for chain in found for qubit in chain)
        if copies:
            return copies
    whole = _Busclique(graph).chains(problem.layers)
    return [whole] if whole else []


def _working_part(window: nx.Graph, place: Callable[[int], int], graph: nx.Graph, free: set[int]) -> nx.Graph:
    placed = {qubit: place(qubit) for qubit in window if place(qubit) in free}
    part = nx.Graph(**window.graph)
    part.add_nodes_from(placed)
    part.add_edges_from((u, v) for u, v in window.edges if graph.has_edge(placed.get(u), placed.get(v)))
    return part


def _search(graph: nx.Graph, problem: Ising) -> list[Copy]:
    """One copy by minorminer's heuristic, for graphs that are not of a known kind."""
    source = nx.empty_graph(sum(problem.layers))
    source.add_edges_from(np.c_[problem.first, problem.second].tolist())
    found = find_embedding(source, graph, random_seed=0, tries=3)
    return [[found[spin] for spin in source]] if found else []


def too_large(chip: WorkingGraph, name: str, layers: tuple[int, ...]) -> TooLargeError:
    """The refusal, naming the largest model that does fit."""
    model = f"{layers[0]} coupled units" if len(layers) == 1 else "{} visible and {} hidden units".format(*layers)
    refusal = f"A model with {model} does not fit on the chip ({name})"
    if not chip.family:
        return TooLargeError(f"{refusal}: no embedding was found on its {len(chip.labels)} qubits.")
    finder = _Busclique(chip.to_networkx())
    if len(layers) == 1:
        largest = f"{len(finder.largest_clique())} fully coupled units"
    else:
        side = len(finder.largest_balanced_biclique()) // 2
        largest = f"{side} visible and {side} hidden units"
        n_hidden = bisect_left(range(1, layers[1]), True, key=lambda size: not finder.chains((layers[0], size)))
        if n_hidden:
            largest += f"; with {layers[0]} visible, {n_hidden} hidden"
    return TooLargeError(f"{refusal}. The largest that fits has {largest}. Shrink it, or use the pcd sampler.")
