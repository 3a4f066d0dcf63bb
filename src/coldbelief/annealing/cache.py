"""Embeddings are found once for each chip and graph, and kept in the user's cache."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import numpy as np

from coldbelief.annealing.embedding import find_copies
from coldbelief.annealing.layout import Layout
from coldbelief.annealing.topology import WorkingGraph
from coldbelief.files import cache_folder, write_atomically
from coldbelief.models import Ising

_layouts: dict[str, Layout | None] = {}


def layout_for(chip: WorkingGraph, problem: Ising) -> Layout | None:
    """The problem's copies on the chip, or None if it does not fit."""
    graph = "x".join(map(str, problem.layers))
    if len(problem.layers) == 1:
        edges = np.stack([problem.first, problem.second]).tobytes() + repr(problem.labels).encode()
        graph += "-" + hashlib.sha256(edges).hexdigest()[:16]
    key = f"{chip.identity}-{graph}"
    if key not in _layouts:
        _layouts[key] = _load_or_find(cache_folder() / "embeddings" / f"{key}.json", chip, problem)
    return _layouts[key]


def _load_or_find(path: Path, chip: WorkingGraph, problem: Ising) -> Layout | None:
    # Building the layout validates it, so a missing, damaged or wrong file is simply replaced.
    with suppress(OSError, ValueError, TypeError, OverflowError):
        return Layout(chip, json.loads(path.read_bytes()), problem)
    copies = find_copies(chip, problem)
    if not copies:
        return None
    with suppress(OSError):
        write_atomically(path, json.dumps(copies))
    return Layout(chip, copies, problem)
