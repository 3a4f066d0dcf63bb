"""Samples from an annealer, corrected to the model's temperature and audited."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import InputError
from coldbelief.models import Model
from coldbelief.samplers import audit
from coldbelief.samplers.base import Estimate, Sampler, State, unweighted
from coldbelief.samplers.bridge import Particles, bridge, bridge_from_noise
from coldbelief.samplers.population import DEFAULT_SAMPLES, DEFAULT_STEPS
from coldbelief.samplers.temperature import Temperature, estimate_temperature

_FIRST_SCALE = 0.25
_SCALE_BOUNDS = 0.02, 1.0
# Reads are kept a little hot: the bridge can cool them, but cannot bring back a mode that froze out.
_TARGET_BETA = 0.8
_WARM_UP_READS = 2


class _Draw(NamedTuple):
    particles: Particles
    next_scale: float
    diagnostics: dict[str, float]


@dataclass(eq=False, repr=False)
class Annealer(Sampler):
    """Program a chip, read it, estimate the reads' temperature, bridge to the model's, and audit the result.

    Parameters
    ----------
    chip : str or dimod sampler
        A simulated chip (``"advantage2"``, ``"advantage"``, ``"dw2x"``) or any dimod sampler.
    n_samples : int
        Logical samples for each update, over all copies and gauges.
    n_steps : int
        Steps of the bridge.
    correction : {"bridge", "none"}
        ``"none"`` uses the reads as they come, at a fixed scale. That is biased, and is for study.
    scale : float, optional
        A fixed factor from model to chip, lowered only where the chip's ranges or chains need it. By default
        it follows the measured temperature, within bounds.
    chain_strength : float
        As a share of the strongest coupling that the chip allows with either sign.
    chip_options : dict, optional
        More keywords for the chip's ``sample``, such as ``annealing_time``.
    """

    chip: Any = "advantage2"
    n_samples: int = DEFAULT_SAMPLES
    n_steps: int = DEFAULT_STEPS
    correction: Literal["bridge", "none"] = "bridge"
    scale: float | None = None
    chain_strength: float = 1.0
    chip_options: dict[str, Any] | None = None

    @property
    def device(self) -> Any:
        # Imported here: dimod and the graph libraries take a second that other samplers should not pay.
        from coldbelief.annealing import SimulatedChip
        from coldbelief.annealing.device import Device

        opened_for, device = getattr(self, "_opened", (None, None))
        if opened_for != (self.chip, self.chip_options):
            device = Device(SimulatedChip(self.chip) if isinstance(self.chip, str) else self.chip, self.chip_options)
            self._opened = (self.chip, self.chip_options), device
        return device

    def fits(self, model: Model) -> bool:
        return self.device.fits(model.ising())

    def prepare(self, model: Model) -> None:
        self._require_counts(n_samples=2 * audit.N_POPULATIONS, n_steps=1)
        if self.correction not in ("bridge", "none"):
            raise InputError(f"correction must be 'bridge' or 'none', not {self.correction!r}.")
        if not 0 < self.chain_strength <= 1 or not (self.scale is None or self.scale > 0):
            raise InputError("chain_strength must be above 0 and at most 1, and scale above 0.")
        self.device.layout(model.ising())

    def estimate(self, model: Model, batch: Tensor, state: State, rng: np.random.Generator) -> Estimate:
        scale = float(state["scale"]) if state else self.scale or _FIRST_SCALE
        draw = self._draw(model, self.n_samples, scale, rng)
        return Estimate(draw.particles.moments(model), {"scale": torch.tensor(draw.next_scale)}, draw.diagnostics)

    def sample(self, model: Model, n_samples: int, rng: np.random.Generator) -> Tensor:
        scale = self.scale or _FIRST_SCALE
        if self.correction == "none":
            return self._draw(model, n_samples, scale, rng).particles.states[0]
        for _ in range(_WARM_UP_READS):
            scale = self._draw(model, self.n_samples, scale, rng).next_scale
        draw = self._draw(model, max(n_samples, self.n_samples), scale, rng)
        return unweighted(model, draw.particles, n_samples, rng)

    def _draw(self, model: Model, n_samples: int, scale: float, rng: np.random.Generator) -> _Draw:
        reads = self.device.read(model.ising(), n_samples, scale, self.chain_strength, rng)
        states = torch.from_numpy(reads.bits)
        temperature = estimate_temperature(model, states)
        diagnostics = {
            "beta": temperature.beta,
            "scale": reads.scale,
            "broken_chains": reads.broken_chains,
            "chip_seconds": reads.chip_seconds,
        }
        if self.correction == "none":
            return _Draw(Particles(states[None], torch.zeros(1, n_samples), 1.0), scale, diagnostics)

        particles = bridge(model, states[None], min(temperature.beta, 1.0), self.n_steps, rng)
        size = -(-n_samples // audit.N_POPULATIONS)
        controls = bridge_from_noise(model, audit.N_POPULATIONS, size, self.n_steps, rng)
        disagreement = audit.disagreement(model, particles, controls)
        rejected = not disagreement <= audit.THRESHOLD
        diagnostics |= {
            "effective_share": particles.effective_share,
            "disagreement": disagreement,
            "rejected": float(rejected),
        }
        next_scale = self.scale or _next_scale(reads.scale, temperature)
        return _Draw(controls if rejected else particles, next_scale, diagnostics)


def _next_scale(scale: float, temperature: Temperature) -> float:
    """A damped step towards the target temperature, smaller the less sure the measurement is."""
    change = np.clip(math.log(_TARGET_BETA / max(temperature.beta, 1e-3)), -1.0, 0.3)
    trust = 0.7 / (1 + (temperature.error / 0.1) ** 2)
    return float(np.clip(scale * math.exp(trust * change), *_SCALE_BOUNDS))
