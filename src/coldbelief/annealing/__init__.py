"""From an Ising problem to logical samples: embed, program, anneal, read out."""

from coldbelief.annealing.simulated import SimulatedChip

__all__ = ["SimulatedChip"]
