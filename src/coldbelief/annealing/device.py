"""One path from a logical problem to logical reads, for any dimod sampler."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import dimod
import numpy as np

from coldbelief.annealing.cache import layout_for
from coldbelief.annealing.embedding import too_large
from coldbelief.annealing.layout import Layout, Program
from coldbelief.annealing.limits import symmetric_limits
from coldbelief.annealing.simulated import SimulatedChip
from coldbelief.annealing.specs import working_graph
from coldbelief.annealing.topology import WorkingGraph
from coldbelief.errors import ChipError
from coldbelief.models import Ising

MIN_GAUGES = 4


class Reads(NamedTuple):
    """Logical bits of shape (samples, spins), and how they were obtained."""

    bits: np.ndarray
    scale: float
    broken_chains: float
    chip_seconds: float


class Device:
    """A dimod sampler with its graph and limits. One without a graph takes problems as they are."""

    def __init__(self, sampler: Any, options: Mapping[str, Any] | None = None) -> None:
        self.sampler, self.options = sampler, dict(options or {})
        self.name: str = sampler.properties.get("chip_id", type(sampler).__name__)
        self.limits = symmetric_limits(sampler.properties)
        self._direct: dict[tuple[Any, ...], Layout] = {}

    @cached_property
    def graph(self) -> WorkingGraph | None:
        if type(self.sampler) is SimulatedChip:
            return working_graph(self.sampler.name)
        if not isinstance(self.sampler, dimod.Structured):
            return None
        return WorkingGraph(self.sampler.nodelist, self.sampler.edgelist, self.sampler.properties.get("topology"))

    def fits(self, problem: Ising) -> bool:
        return self.graph is None or layout_for(self.graph, problem) is not None

    def layout(self, problem: Ising) -> Layout:
        if self.graph is None:
            key = problem.layers, problem.first.tobytes(), problem.second.tobytes()
            if key not in self._direct:
                spins = range(len(problem.biases))
                graph = WorkingGraph(spins, np.c_[problem.first, problem.second].tolist(), None)
                self._direct[key] = Layout(graph, [[[spin] for spin in spins]], problem)
            return self._direct[key]
        layout = layout_for(self.graph, problem)
        if layout is None:
            raise too_large(self.graph, self.name, problem.layers)
        return layout

    def read(
        self, problem: Ising, n_samples: int, scale: float, chain_strength: float, rng: np.random.Generator
    ) -> Reads:
        """Sample the problem, multiplied by ``scale`` or by as much less as the chip needs.

        ``chain_strength`` is a share of the strongest coupling that the chip allows under any gauge.
        """
        layout = self.layout(problem)
        n_reads = -(-n_samples // layout.n_copies)
        reads = self._read_copies(layout, problem, n_reads, -(-MIN_GAUGES // layout.n_copies), scale, chain_strength, rng)
        # Answers may come sorted by energy, so a prefix of them would be too cold.
        return reads._replace(bits=reads.bits[np.resize(rng.permutation(len(reads.bits)), n_samples)])

    def read_each(
        self, problem: Ising, biases: np.ndarray, n_reads: int, chain_strength: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Low-energy bits of shape (rows, reads, spins), for the problem with each row of ``biases`` in turn.

        Each copy on the chip takes a different row, at the largest scale that the chip allows.
        """
        layout, results = self.layout(problem), []
        for start in range(0, len(biases), layout.n_copies):
            rows = biases[start : start + layout.n_copies]
            shape = layout.n_copies, layout.n_spins
            together = problem._replace(biases=np.resize(rows, shape))
            bits = self._read_copies(layout, together, n_reads, 1, np.inf, chain_strength, rng).bits.reshape(-1, *shape)
            results.append(bits[np.arange(n_reads) % len(bits), : len(rows)])
        return np.concatenate(results, axis=1).swapaxes(0, 1)

    def _read_copies(
        self, layout: Layout, problem: Ising, n_reads: int, n_gauges: int, scale: float, chain_strength: float,
        rng: np.random.Generator,
    ) -> Reads:  # fmt: skip
        strength = chain_strength * (self.limits[1] if np.isfinite(self.limits[1]) else 1.0)
        scale = min(scale, layout.largest_scale(problem, strength, self.limits))
        scale = scale if np.isfinite(scale) else 1.0
        n_calls = min(n_reads, max(n_gauges, -(-n_reads // self._most_reads(len(layout.labels)))))
        n_reads = -(-n_reads // n_calls)
        programs = [layout.program(problem, scale, strength, rng) for _ in range(n_calls)]
        # Submit everything before reading anything, so that a remote solver can queue the calls together.
        answers = [self._submit(layout, program, n_reads, rng) for program in programs]
        results = [
            layout.read_out(self._spins(answer, layout), program.gauge, rng)
            for answer, program in zip(answers, programs, strict=True)
        ]
        seconds = sum(answer.info.get("timing", {}).get("qpu_access_time", 0.0) for answer in answers) / 1e6
        broken = float(np.mean([share for _, share in results]))
        return Reads(np.concatenate([bits for bits, _ in results]), scale, broken, seconds)

    def _access_us(self, n_qubits: int, n_reads: int) -> float:
        """The solver's own estimate of what it will bill, or zero if it has none."""
        estimate = getattr(getattr(self.sampler, "solver", self.sampler), "estimate_qpu_access_time", None)
        return float(estimate(n_qubits, num_reads=n_reads, **self.options)) if estimate else 0.0

    def _most_reads(self, n_qubits: int) -> int:
        """In one call, under the caps on reads and on duration."""
        properties = self.sampler.properties
        most, fixed = properties.get("num_reads_range", (1, 2**31))[1], self._access_us(n_qubits, 0)
        if fixed and "problem_run_duration_range" in properties:
            # The cap covers less than the access time does, so this errs on the safe side.
            per_read = self._access_us(n_qubits, 1) - fixed
            most = min(most, int((properties["problem_run_duration_range"][1] - fixed) / per_read))
        return max(most, 1)

    def _submit(self, layout: Layout, program: Program, n_reads: int, rng: np.random.Generator) -> dimod.SampleSet:
        bqm = dimod.BinaryQuadraticModel.from_numpy_vectors(
            program.biases, (layout.first, layout.second, program.couplings), 0.0, dimod.SPIN,
            variable_order=layout.labels,
        )  # fmt: skip
        wanted = {"num_reads": n_reads, "auto_scale": False, "answer_mode": "raw", "seed": int(rng.integers(2**31 - 1))}
        accepted = {name: value for name, value in wanted.items() if name in self.sampler.parameters}
        return self.sampler.sample(bqm, **{**self.options, **accepted})

    def _spins(self, answer: dimod.SampleSet, layout: Layout) -> np.ndarray:
        """One row for each read, with columns in the layout's order."""
        column = {label: index for index, label in enumerate(answer.variables)}
        if not len(answer) or not column.keys() >= set(layout.labels):
            raise ChipError(f"{self.name} answered without a value for every qubit that it was given.")
        spins = answer.record.sample[:, [column[label] for label in layout.labels]]
        return np.repeat(np.where(spins > 0, np.int8(1), np.int8(-1)), answer.record.num_occurrences, axis=0)
