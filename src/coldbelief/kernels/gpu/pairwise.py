"""Gibbs sweeps of bits that are coupled directly.

On a dense graph, a program holds a chain in registers and updates one unit at a time. On a sparse one, it updates
together units of one colour, which share no edge.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from coldbelief.devices import send
from coldbelief.kernels.gpu.runtime import accept, as_betas, draw_seed, launch, random_words, uniform
from coldbelief.kernels.lanes import group_by_spin
from coldbelief.kernels.runtime import kernel

_CHAINS = 1
_MOST_DENSE, _SMALL, _DENSE_SHARE = 4096, 128, 0.02
# Units that are updated together, and the neighbours of each that are read together.
_GROUP, _NEIGHBOURS = 256, 8


class Colouring(NamedTuple):
    """Unit ``i``'s neighbours, and the edges to them, are at ``starts[i]:starts[i + 1]``.

    Each row of ``groups`` holds units of one colour, padded with -1, and ``degrees`` has each row's largest.
    """

    starts: Tensor
    neighbours: Tensor
    edges: Tensor
    groups: Tensor
    degrees: Tensor

    @classmethod
    def of(cls, n_units: int, first: np.ndarray, second: np.ndarray, device: torch.device) -> "Colouring":
        _, starts, neighbours, edges = group_by_spin(np.zeros(n_units), first, second, np.arange(len(first)), np.int32)
        colours = np.zeros(n_units, np.int32)
        _colour(starts, neighbours, colours, np.full(n_units + 1, -1))
        classes = (np.flatnonzero(colours == colour) for colour in range(colours.max(initial=0) + 1))
        groups = np.concatenate([np.r_[each, np.full(-len(each) % _GROUP, -1)] for each in classes]).reshape(-1, _GROUP)
        degrees = np.r_[np.diff(starts[: n_units + 1]), 0][groups].max(axis=1)
        return cls(*(send(part.astype(np.int32), device) for part in (starts, neighbours, edges, groups, degrees)))

    def sweep(
        self, bits: Tensor, rng: np.random.Generator, biases: Tensor, couplings: Tensor, betas: Tensor, bonds: Tensor
    ) -> None:
        """In place, once at each of ``betas``. ``bits`` has shape (chains, slices, units).

        With several slices, each is also drawn towards its two neighbours in a ring, by that sweep's ``bonds``.
        """
        n_chains, n_slices, n_units = bits.shape
        launch(
            _coloured_sweeps, (triton.cdiv(n_chains, _CHAINS),), bits, biases.float().contiguous(),
            couplings.float().index_select(0, self.edges), self.starts, self.neighbours, self.groups, self.degrees,
            betas.float().contiguous(), bonds.float().contiguous(), draw_seed(rng),
            n_chains, n_slices, n_units, len(self.groups), len(betas),
            CHAINS=_CHAINS, GROUP=_GROUP, NEIGHBOURS=_NEIGHBOURS, num_warps=8, num_stages=1,
        )  # fmt: skip


_colourings = WeakTensorKeyDictionary()


class PairwiseKernel:
    """Bits ``x`` with log weight ``biases . x + sum(couplings * x[first] * x[second])``.

    A graph is coloured once, for as long as the same ``first`` tensor stands for it.
    """

    def __init__(self, biases: Tensor, first: Tensor, second: Tensor, couplings: Tensor) -> None:
        self._biases, self._couplings, n_units = biases, couplings, len(biases)
        self._colouring: Colouring | None = None
        if n_units <= _SMALL or (n_units <= _MOST_DENSE and len(couplings) >= _DENSE_SHARE * n_units**2):
            width = max(triton.next_power_of_2(n_units), 32)
            half = biases.new_zeros(width**2).index_add_(0, first * width + second, couplings).view(width, width)
            self._matrix = (half + half.T).float().contiguous()
        else:
            if first not in _colourings:
                _colourings[first] = Colouring.of(n_units, first.cpu().numpy(), second.cpu().numpy(), first.device)
            self._colouring = _colourings[first]

    def sweep(self, bits: Tensor, beta: float | Tensor, n_sweeps: int, rng: np.random.Generator) -> Tensor:
        """Update every unit in turn, for bits of shape (chains, units)."""
        if bits.shape[1] != len(self._biases):
            raise ValueError(f"States have {bits.shape[1]} units, not {len(self._biases)}.")
        bits, betas = (
            bits.to(torch.uint8, memory_format=torch.contiguous_format, copy=True),
            as_betas(beta, bits.device),
        )
        if self._colouring:
            ladder = betas.expand(n_sweeps)
            self._colouring.sweep(bits[:, None], rng, self._biases, self._couplings, ladder, torch.zeros_like(ladder))
        else:
            width = len(self._matrix)
            launch(
                _dense_sweeps, (triton.cdiv(len(bits), _CHAINS),), bits, self._biases.float().contiguous(),
                self._matrix, betas, draw_seed(rng), *bits.shape, n_sweeps,
                CHAINS=_CHAINS, WIDTH=width, num_warps=max(width // 512, 1),
            )  # fmt: skip
        return bits


@kernel()
def _colour(starts: Any, neighbours: Any, colours: Any, barred_for: Any) -> None:
    """Give each unit the first colour that no earlier neighbour has."""
    for unit in range(len(colours)):
        for end in range(starts[unit], starts[unit + 1]):
            if neighbours[end] < unit:
                barred_for[colours[neighbours[end]]] = unit
        while barred_for[colours[unit]] == unit:
            colours[unit] += 1


@triton.jit(do_not_specialize=["seed", "n_chains", "n_units", "n_sweeps"])
def _dense_sweeps(
    bits_at, biases, matrix, betas, seed, n_chains, n_units, n_sweeps, CHAINS: tl.constexpr, WIDTH: tl.constexpr
):
    chains = (tl.program_id(0).to(tl.int64) * CHAINS + tl.arange(0, CHAINS))[:, None]
    units = tl.arange(0, WIDTH)[None, :]
    present = (chains < n_chains) & (units < n_units)
    bits = tl.load(bits_at + chains * n_units + units, present, 0).to(tl.float32)
    beta = tl.load(betas).to(tl.float32)
    bias = tl.load(biases + units, units < n_units, 0.0) * beta
    for sweep in range(n_sweeps):
        # With logistic noise in its bias, a unit is on if its field is positive. So a sweep's draws are made at once.
        word, _, _, _ = random_words(seed, chains, units, sweep)
        noisy = bias + tl.log(uniform(word) / uniform(word ^ 0xFFFFFFFF))
        for unit in range(n_units):
            own = units == unit
            terms = tl.where(own, noisy, bits * (tl.load(matrix + unit * WIDTH + units) * beta))
            bits = tl.where(own, (tl.sum(terms, axis=1, keep_dims=True) > 0).to(tl.float32), bits)
    tl.store(bits_at + chains * n_units + units, bits.to(tl.uint8), present)


@triton.jit(do_not_specialize=["seed", "n_chains", "n_slices", "n_units", "n_groups", "n_sweeps"])
def _coloured_sweeps(
    bits, biases, couplings, starts, neighbours, groups, degrees, betas, bonds, seed,
    n_chains, n_slices, n_units, n_groups, n_sweeps,
    CHAINS: tl.constexpr, GROUP: tl.constexpr, NEIGHBOURS: tl.constexpr,
):  # fmt: skip
    chains = (tl.program_id(0).to(tl.int64) * CHAINS + tl.arange(0, CHAINS))[:, None]
    ring = bits + chains * n_slices * n_units
    for tick in range(n_sweeps * n_slices):
        beta, bond, replica = tl.load(betas + tick // n_slices), tl.load(bonds + tick // n_slices), tick % n_slices
        own = ring + replica * n_units
        for group in range(n_groups):
            units = tl.load(groups + group * GROUP + tl.arange(0, GROUP))[None, :]
            present = (units >= 0) & (chains < n_chains)
            start, stop = tl.load(starts + units, units >= 0, 0), tl.load(starts + units + 1, units >= 0, 0)
            terms = tl.zeros((CHAINS, GROUP, NEIGHBOURS), tl.float32)
            for done in range(0, tl.load(degrees + group), NEIGHBOURS):
                ends = start[:, :, None] + done + tl.arange(0, NEIGHBOURS)[None, None, :]
                joined = ends < stop[:, :, None]
                others = tl.load(
                    own[:, :, None] + tl.load(neighbours + ends, joined, 0), joined & present[:, :, None], 0
                )
                terms += tl.where(others != 0, tl.load(couplings + ends, joined, 0.0), 0.0)
            log_odds = beta * (tl.sum(terms, axis=2) + tl.load(biases + units, units >= 0, 0.0))
            if n_slices > 1:
                before = tl.load(ring + (replica + n_slices - 1) % n_slices * n_units + units, present, 0)
                after = tl.load(ring + (replica + 1) % n_slices * n_units + units, present, 0)
                log_odds += 4 * bond * ((before + after).to(tl.float32) - 1)
            word, _, _, _ = random_words(seed, chains, units, tick)
            tl.store(own + units, accept(uniform(word), log_odds).to(tl.uint8), present)
            tl.debug_barrier()  # the next group reads what other threads wrote
