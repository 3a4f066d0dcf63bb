"""One path from a logical problem to logical reads, for simulated chips, real ones and any dimod sampler."""

import math
import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from coldbelief.annealing import ocean
from coldbelief.annealing.budget import DEFAULT_PAID_SECONDS, Budget
from coldbelief.annealing.cache import layout_for
from coldbelief.annealing.embedding import too_large
from coldbelief.annealing.layout import Layout
from coldbelief.annealing.simulated import SimulatedChip
from coldbelief.annealing.solver import Solver
from coldbelief.annealing.topology import WorkingGraph
from coldbelief.errors import ChipError
from coldbelief.models import Ising
from coldbelief.progress import log

Result = TypeVar("Result")

MIN_GAUGES = 4
RETRY_SECONDS = (0.5, 2.0, 8.0)


class Reads(NamedTuple):
    """Logical bits of shape (samples, spins), and how they were obtained."""

    bits: np.ndarray
    scale: float
    broken_chains: float
    chip_seconds: float


class Device:
    """``chip`` is a dimod sampler, a simulated chip's name, or ``dwave[:SOLVER]``.

    A connection is opened on first use, and closed when the outermost ``with`` ends. A sampler that the caller
    made is left open. Without ``chip_seconds``, a real chip gets a small budget and others get no limit.
    """

    def __init__(self, chip: Any, options: Mapping[str, Any] | None = None, chip_seconds: float | None = None) -> None:
        self._options = dict(options or {})
        self._solver: Solver | None = None
        self._remote_name: str | None = None
        if isinstance(chip, str) and chip.partition(":")[0] == "dwave":
            self._remote_name = chip.partition(":")[2]
        elif isinstance(chip, str) and chip.startswith("saved "):
            raise ChipError(
                f"The model was trained on {chip.removeprefix('saved ')}, which a model file does not open. "
                "Give it a chip again with set_params(sampler=...)."
            )
        else:
            self._solver = Solver(SimulatedChip(chip) if isinstance(chip, str) else chip, self._options)
        self.is_paid = self._solver is None or self._solver.is_paid
        self.budget = Budget(
            chip_seconds if chip_seconds is not None else DEFAULT_PAID_SECONDS if self.is_paid else math.inf
        )
        self._depth = 0
        self._announced_at: int | None = None
        self._direct: dict[tuple[Any, ...], Layout] = {}

    def __enter__(self) -> Self:
        self._depth += 1
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if self._announced_at == self._depth:
            self._announced_at = None
        self._depth -= 1
        if not self._depth:
            self._disconnect(wait=kind is None)

    @property
    def solver(self) -> Solver:
        return self._solver or self._persist(self._connect)

    def fits(self, problem: Ising) -> bool:
        return self.solver.graph is None or layout_for(self.solver.graph, problem) is not None

    def layout(self, problem: Ising) -> Layout:
        graph = self.solver.graph
        if graph is None:
            key = problem.layers, problem.first.tobytes(), problem.second.tobytes()
            if key not in self._direct:
                spins = range(len(problem.biases))
                graph = WorkingGraph(spins, np.c_[problem.first, problem.second].tolist(), None)
                self._direct[key] = Layout(graph, [[[spin] for spin in spins]], problem)
            return self._direct[key]
        layout = layout_for(graph, problem)
        if layout is None:
            raise too_large(graph, self.solver.name, problem.layers)
        return layout

    def seconds_to_read(self, problem: Ising, n_samples: int, n_gauges: int = MIN_GAUGES) -> float:
        layout = self.layout(problem)
        n_calls, n_reads = self._split(layout, n_samples, n_gauges)
        return n_calls * self.solver.seconds(len(layout.labels), n_reads)

    def seconds_to_read_each(self, problem: Ising, n_rows: int, n_reads: int) -> float:
        n_copies = self.layout(problem).n_copies
        return -(-n_rows // n_copies) * self.seconds_to_read(problem, n_reads * n_copies, 1)

    def announce(self, seconds: float) -> None:
        """Say what some work will cost, before it starts. Parts of it that announce themselves are not heard."""
        if self._announced_at is not None:
            return
        self._announced_at = self._depth
        limit = (
            f" The budget has {self.budget.seconds - self.budget.spent:.3g} s left."
            if self.budget.seconds < math.inf
            else ""
        )
        if self.solver.is_paid:
            log.warning("Estimated chip time on %s: %.3g s.%s", self.solver.name, seconds, limit)
        elif seconds:
            log.info("Estimated chip time on %s: %.3g s, modelled and not billed.%s", self.solver.name, seconds, limit)

    def read(
        self, problem: Ising, n_samples: int, scale: float, chain_strength: float, rng: np.random.Generator
    ) -> Reads:
        """Sample the problem, multiplied by ``scale`` or by as much less as the chip needs.

        ``chain_strength`` is a share of the strongest coupling that the chip allows under any gauge.
        """
        reads = self._persist(lambda: self._read(problem, n_samples, MIN_GAUGES, scale, chain_strength, rng))
        # Answers may come sorted by energy, so a prefix of them would be too cold.
        return reads._replace(bits=reads.bits[np.resize(rng.permutation(len(reads.bits)), n_samples)])

    def read_each(
        self, problem: Ising, biases: np.ndarray, n_reads: int, chain_strength: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Low-energy bits of shape (rows, reads, spins), for the problem with each row of ``biases`` in turn.

        Each copy on the chip takes a different row, at the largest scale that the chip allows.
        """
        results: list[np.ndarray] = []

        def read_next() -> np.ndarray:
            n_copies = self.layout(problem).n_copies
            rows, shape = biases[len(results) :][:n_copies], (n_copies, biases.shape[1])
            together = problem._replace(biases=np.resize(rows, shape))
            bits = self._read(together, n_reads * n_copies, 1, math.inf, chain_strength, rng).bits.reshape(-1, *shape)
            return bits[np.arange(n_reads) % len(bits), : len(rows)].swapaxes(0, 1)

        while len(results) < len(biases):
            results.extend(self._persist(read_next))
        return np.stack(results)

    def _split(self, layout: Layout, n_samples: int, n_gauges: int) -> tuple[int, int]:
        """The number of calls and the reads in each: enough gauges, and within the caps on one call."""
        n_reads, most = -(-n_samples // layout.n_copies), self.solver.most_reads(len(layout.labels))
        n_calls = min(n_reads, max(-(-n_gauges // layout.n_copies), -(-n_reads // most)))
        return n_calls, -(-n_reads // n_calls)

    def _read(
        self,
        problem: Ising,
        n_samples: int,
        n_gauges: int,
        scale: float,
        chain_strength: float,
        rng: np.random.Generator,
    ) -> Reads:
        layout, solver = self.layout(problem), self.solver
        strength = chain_strength * (solver.limits[1] if math.isfinite(solver.limits[1]) else 1.0)
        is_sampling = math.isfinite(scale)
        scale = min(scale, layout.largest_scale(problem, strength, solver.limits))
        scale = scale if math.isfinite(scale) else 1.0
        n_calls, n_reads = self._split(layout, n_samples, n_gauges)
        programs = [layout.program(problem, scale, strength, rng) for _ in range(n_calls)]
        # A call that fails stays counted, since it may have run.
        estimate = solver.seconds(len(layout.labels), n_reads)
        reserved = self.budget.reserve(n_calls * estimate)
        # Submit everything before reading anything, so that a remote solver can queue the calls together.
        answers = [solver.submit(layout, program, n_reads, is_sampling, rng) for program in programs]
        results = [
            layout.read_out(solver.spins(answer, layout), program.gauge, rng)
            for answer, program in zip(answers, programs, strict=True)
        ]
        seconds = sum(answer.info.get("timing", {}).get("qpu_access_time", estimate * 1e6) for answer in answers) / 1e6
        self.budget.settle(reserved, seconds)
        broken = float(np.mean([share for _, share in results]))
        return Reads(np.concatenate([bits for bits, _ in results]), scale, broken, seconds)

    def _persist(self, attempt: Callable[[], Result]) -> Result:
        """Try again after a passing fault or a change of working graph, a few times."""
        for n_tries in count(1):
            try:
                return attempt()
            except Exception as error:
                fault = ocean.diagnose(error, self._solver and self._solver.innermost)
                if fault is None:
                    raise
            # Outside the handler, so that the client's own exception, which may hold the token, is not chained.
            changed = fault.stale and self._graph_has_changed()
            if not (fault.passing or changed) or n_tries > len(RETRY_SECONDS):
                break
            log.warning("D-Wave: %s; trying again.", "the working graph has changed" if changed else fault.cause)
            time.sleep(0 if changed else RETRY_SECONDS[n_tries - 1])
        assert fault
        raise ChipError(f"D-Wave cannot be used: {fault.cause}" + (f", after {n_tries} tries." if n_tries > 1 else "."))

    def _connect(self) -> Solver:
        self._solver = Solver(ocean.connect(self._remote_name), self._options)
        # Should it have to reconnect, it must be to the same machine.
        self._remote_name = self._solver.sampler.solver.name
        return self._solver

    def _disconnect(self, wait: bool) -> None:
        if self._remote_name is not None and self._solver:
            ocean.disconnect(self._solver.sampler, wait)
            self._solver = None

    def _graph_has_changed(self) -> bool:
        if self._remote_name is None or self._solver is None:
            return False
        before = self._solver.graph
        self._disconnect(wait=False)
        after = self.solver.graph
        return bool(before and after and before.identity != after.identity)
