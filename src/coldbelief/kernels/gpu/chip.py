"""The simulated chip's dynamics: heat-bath annealing in single precision, a colour of qubits at a time."""

import numpy as np
import torch

from coldbelief.devices import send
from coldbelief.kernels.chip import MAX_BOND
from coldbelief.kernels.gpu.pairwise import Colouring


def anneal(
    biases: np.ndarray, first: np.ndarray, second: np.ndarray, couplings: np.ndarray, betas: np.ndarray,
    n_reads: int, rng: np.random.Generator, bonds: np.ndarray | None = None, n_slices: int = 1,
    *, device: torch.device,
) -> np.ndarray:  # fmt: skip
    """As `coldbelief.kernels.chip.anneal`. Problems and answers are dimod's, so both are the CPU's arrays."""
    n_spins = len(biases)
    bit_biases = 2 * (sum(np.bincount(end, couplings, n_spins) for end in (first, second)) - biases)
    # An extra first sweep at infinite temperature draws the random start.
    schedule = np.r_[0.0, betas], np.r_[0.0, np.zeros_like(betas) if bonds is None else bonds].clip(max=MAX_BOND)
    bits = torch.zeros((n_reads, n_slices, n_spins), dtype=torch.uint8, device=device)
    arrays = [send(each.astype(np.float32), device) for each in (bit_biases, -4 * couplings, *schedule)]
    Colouring.of(n_spins, first, second, device).sweep(bits, rng, *arrays)
    return bits[:, 0].cpu().numpy().astype(np.int8) * 2 - 1
