"""A simulated annealing chip that looks, to its caller, like a D-Wave solver."""

import math
from functools import cached_property, partial
from typing import Any, Literal

import dimod
import numpy as np

from coldbelief.annealing.limits import overshoot
from coldbelief.annealing.specs import DEFAULT_CHIP, spec_named, working_graph
from coldbelief.errors import ChipError, InputError
from coldbelief.kernels import kernel_device, kernels_on
from coldbelief.kernels.chip import anneal, energies

Dynamics = Literal["thermal", "quantum"]

_ANNEAL_US, _ANNEAL_RANGE_US = 20.0, (0.5, 2000.0)
_MOST_READS, _LONGEST_RUN_US = 10_000, 1e6
_FIRST_BETA = 0.1
# Read-out takes longer with more qubits, up to about this many.
_READOUT_SATURATES = 1000
_SLICES = 8
_FIRST_TRANSVERSE_FIELD = 1.5


class SimulatedChip(dimod.Sampler, dimod.Structured):
    """A classical simulation of an annealer, with a real chip's graph, ranges, errors and timing.

    Like hardware, it has a temperature that it does not report, and it refuses problems that are outside its
    graph or ranges.

    Parameters
    ----------
    name : {"advantage2", "advantage", "dw2x"}
    dynamics : {"thermal", "quantum"}
        Heat-bath annealing down to the chip's temperature, or path-integral simulated quantum annealing at
        that temperature while a transverse field is turned off.
    noise : bool
        Whether to quantise coefficients, add control errors to them, and misread spins.
    num_sweeps : int
        Sweeps in an anneal, unless `sample` is told otherwise.
    seed : int, optional
        Seeds calls that bring no seed of their own.
    """

    def __init__(
        self,
        name: str = DEFAULT_CHIP,
        *,
        dynamics: Dynamics = "thermal",
        noise: bool = True,
        num_sweeps: int = 100,
        seed: int | None = None,
    ) -> None:
        if dynamics not in ("thermal", "quantum"):
            raise InputError(f"dynamics must be 'thermal' or 'quantum', not {dynamics!r}.")
        self.name, self.dynamics, self.noise, self.num_sweeps = name, dynamics, noise, num_sweeps
        self._spec = spec_named(name)
        self._rng = np.random.default_rng(seed)

    def __repr__(self) -> str:
        options = f"dynamics={self.dynamics!r}, noise={self.noise}, num_sweeps={self.num_sweeps}"
        return f"SimulatedChip({self.name!r}, {options})"

    @property
    def nodelist(self) -> list[Any]:
        return working_graph(self.name).labels

    @cached_property
    def edgelist(self) -> list[tuple[Any, Any]]:
        graph = working_graph(self.name)
        return [(u, v) for u, v in np.array(graph.labels)[graph.edges].tolist()]

    @cached_property
    def parameters(self) -> dict[str, list[str]]:
        return {name: [] for name in ("num_reads", "num_sweeps", "annealing_time", "seed", "auto_scale", "answer_mode")}

    @cached_property
    def properties(self) -> dict[str, Any]:
        spec = self._spec
        return {
            "chip_id": f"simulated {self.name}",
            "category": "software",
            "topology": {"type": spec.family, "shape": list(spec.shape)},
            "num_qubits": max(self.nodelist) + 1,
            "qubits": self.nodelist,
            "couplers": self.edgelist,
            "h_range": [-spec.h_limit, spec.h_limit],
            "j_range": [-1.0, 1.0],
            **spec.extra_limits,
            "num_reads_range": [1, _MOST_READS],
            "annealing_time_range": list(_ANNEAL_RANGE_US),
            "default_annealing_time": _ANNEAL_US,
            "problem_run_duration_range": [0.0, _LONGEST_RUN_US],
        }

    def to_networkx_graph(self) -> Any:
        return working_graph(self.name).to_networkx()

    def estimate_qpu_access_time(
        self, num_qubits: int, num_reads: int = 1, annealing_time: float = _ANNEAL_US, **options: Any
    ) -> float:
        """Microseconds that the modelled hardware would bill; not the time that the simulation takes."""
        return self._spec.programming_us + num_reads * (self._run_us(num_qubits, annealing_time) + self._spec.delay_us)

    def sample(
        self,
        bqm: dimod.BinaryQuadraticModel,
        num_reads: int = 1,
        *,
        num_sweeps: int | None = None,
        annealing_time: float = _ANNEAL_US,
        seed: int | None = None,
        auto_scale: bool = False,
        answer_mode: Literal["raw", "histogram"] = "raw",
    ) -> dimod.SampleSet:
        """Anneal a problem on the chip's own qubits.

        Unlike a D-Wave's, the defaults leave the problem's scale alone and give one row a read.
        Sweeps grow in proportion to ``annealing_time``, in microseconds, unless they are given.
        """
        if not _ANNEAL_RANGE_US[0] <= annealing_time <= _ANNEAL_RANGE_US[1]:
            raise ChipError(f"annealing_time must be within {_ANNEAL_RANGE_US} microseconds.")
        num_sweeps = math.ceil(self.num_sweeps * annealing_time / _ANNEAL_US) if num_sweeps is None else num_sweeps
        if num_sweeps < 1 or answer_mode not in ("raw", "histogram"):
            raise InputError("num_sweeps must be at least 1, and answer_mode 'raw' or 'histogram'.")
        labels = self._qubits_of(bqm)
        biases, (first, second, couplings), offset, *_ = bqm.spin.to_numpy_vectors(labels, sort_indices=False)
        biases, couplings = biases.astype(float), couplings.astype(float)
        scale = self._admit(labels, biases, first, second, couplings, auto_scale)
        most_reads = min(_MOST_READS, int(_LONGEST_RUN_US / self._run_us(len(labels), annealing_time)))
        if not 1 <= num_reads <= most_reads:
            raise ChipError(f"num_reads is {num_reads}; this problem allows 1 to {most_reads} in one call.")

        rng = self._rng if seed is None else np.random.default_rng(seed)
        programmed = self._with_errors(biases * scale, couplings * scale, rng)
        betas, bonds, n_slices = self._schedule(num_sweeps)
        # The CPU's 16-bit lanes make about four of these multiply-adds for the price of one.
        device = kernel_device(num_reads * n_slices * num_sweeps * (len(biases) + 2 * len(couplings)) / 4)
        run = anneal if device.type == "cpu" else partial(kernels_on(device, "chip").anneal, device=device)
        spins = run(programmed[0], first, second, programmed[1], betas, num_reads, rng, bonds, n_slices)
        if self.noise:
            misread = rng.choice(spins.size, rng.binomial(spins.size, self._spec.readout_error), shuffle=False)
            spins.flat[misread] *= -1

        answer = dimod.SampleSet.from_samples(
            (spins if bqm.vartype is dimod.SPIN else (spins + 1) // 2, labels),
            bqm.vartype,
            energies(biases, first, second, couplings, spins) + offset,
            info={"timing": {"qpu_access_time": self.estimate_qpu_access_time(len(labels), num_reads, annealing_time)}},
            sort_labels=False,
        )
        return answer.aggregate().slice(None) if answer_mode == "histogram" else answer

    def _qubits_of(self, bqm: dimod.BinaryQuadraticModel) -> list[int]:
        labels: list[Any] = list(bqm.variables)
        known = working_graph(self.name).position
        missing = next((label for label in labels if label not in known), None)
        if missing is not None:
            raise dimod.exceptions.BinaryQuadraticModelStructureError(f"{self.name} has no qubit {missing!r}.")
        return sorted(labels)

    def _admit(
        self, labels: list[int], biases: np.ndarray, first: np.ndarray, second: np.ndarray,
        couplings: np.ndarray, auto_scale: bool,
    ) -> float:  # fmt: skip
        """Refuse what a solver would, and return the factor by which the problem is scaled."""
        graph, qubits = working_graph(self.name), np.array(labels, int)
        positions = np.searchsorted(graph.labels, qubits)
        absent = np.flatnonzero(~graph.joined(positions[first], positions[second]))
        if len(absent):
            pair = labels[first[absent[0]]], labels[second[absent[0]]]
            raise dimod.exceptions.BinaryQuadraticModelStructureError(f"{self.name} has no coupler {pair}.")
        if not (np.isfinite(biases).all() and np.isfinite(couplings).all()):
            raise ChipError("The problem has a coefficient that is not finite.")
        ratio, limit = overshoot(self.properties, qubits, biases, first, second, couplings)
        if auto_scale:
            return 1 / ratio if ratio else 1.0
        if ratio > 1 + 1e-9:
            raise ChipError(f"The problem is outside {self.name}'s {limit}, {self.properties[limit]}.")
        return 1.0

    def _run_us(self, n_qubits: int, annealing_time: float) -> float:
        fill = np.log(max(n_qubits, 1)) / np.log(_READOUT_SATURATES)
        return annealing_time + float(np.interp(fill, (0, 1), self._spec.readout_us))

    def _with_errors(
        self, biases: np.ndarray, couplings: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.noise:
            return biases, couplings

        def disturb(values: np.ndarray, step: float, spread: float) -> np.ndarray:
            return np.rint(values / step) * step + spread * rng.standard_normal(len(values), np.float32)

        spec = self._spec
        return disturb(biases, spec.h_step, spec.h_noise), disturb(couplings, spec.j_step, spec.j_noise)

    def _schedule(self, num_sweeps: int) -> tuple[np.ndarray, np.ndarray | None, int]:
        beta = self._spec.beta
        progress = np.arange(1, num_sweeps + 1) / num_sweeps
        if self.dynamics == "thermal":
            return _FIRST_BETA + (beta - _FIRST_BETA) * progress, None, 1
        transverse = _FIRST_TRANSVERSE_FIELD * (1 - progress) ** 2
        return beta * progress / _SLICES, slice_bond(beta, transverse, _SLICES), _SLICES


def slice_bond(beta: float, transverse_field: np.ndarray, n_slices: int) -> np.ndarray:
    """The Suzuki-Trotter attraction between a spin's neighbouring replicas."""
    return -np.log(np.tanh(beta * transverse_field / n_slices).clip(1e-12)) / 2
