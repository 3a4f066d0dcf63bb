"""How kernels are launched, and their random numbers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

_STEPS_A_GRAPH = 16
_WORTH_A_GRAPH = 128
# The fewest at which Philox passes BigCrush (Salmon et al., 2011).
_ROUNDS = tl.constexpr(7)
_LOG2_E = tl.constexpr(math.log2(math.e))


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, **constants, enable_fp_fusion=True)


def repeat(step: Callable[[], None], n_steps: int, device: torch.device) -> None:
    """Run a step that only launches kernels, always with the same arguments.

    A launch from Python outlasts a short kernel, so a long run replays a CUDA graph.
    """
    if device.type == "cuda" and n_steps >= _WORTH_A_GRAPH:
        step()  # compiles, which a capture does not allow
        n_replays, n_steps = divmod(n_steps - 1, _STEPS_A_GRAPH)
        with torch.cuda.device(device):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                for _ in range(_STEPS_A_GRAPH):
                    step()
            for _ in range(n_replays):
                graph.replay()
    for _ in range(n_steps):
        step()


def draw_seed(rng: np.random.Generator) -> int:
    """Always too large for 32 bits, since Triton compiles afresh for each type of argument."""
    return int(rng.integers(2**62, 2**63))


def as_betas(beta: float | Tensor, device: torch.device) -> Tensor:
    return beta if isinstance(beta, Tensor) else torch.full((1,), beta, dtype=torch.float64, device=device)


@triton.jit
def random_words(seed, chains, units, tick):
    """Four independent words for each chain, unit and tick, however the work is divided among programs."""
    chains, units = tl.broadcast(chains.to(tl.int32), units.to(tl.int32))
    zeros = tl.zeros_like(units)
    return tl.philox(seed, units, chains, zeros + tick, zeros, _ROUNDS)


@triton.jit
def uniform(word):
    """Above zero and at most one."""
    return word.to(tl.float32) * 2.0**-32 + 2.0**-33


@triton.jit
def accept(chance, log_odds):
    """Set with probability ``sigmoid(log_odds)``, for a uniform ``chance``. An overflow to infinity does no harm."""
    return chance * tl.exp2(log_odds * -_LOG2_E) + chance <= 1.0
