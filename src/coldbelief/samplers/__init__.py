"""Ways to estimate a model's own moments, which is the hard half of its gradient."""

from coldbelief.samplers.annealer import Annealer
from coldbelief.samplers.base import Estimate, Sampler
from coldbelief.samplers.cd import CD
from coldbelief.samplers.exact import Exact
from coldbelief.samplers.pcd import PCD
from coldbelief.samplers.population import Population
from coldbelief.samplers.tempering import Tempering

__all__ = ["CD", "PCD", "Annealer", "Estimate", "Exact", "Population", "Sampler", "Tempering"]
