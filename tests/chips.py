"""Stand-ins for chips that misbehave."""

import dimod
import numpy as np

from coldbelief.annealing import SimulatedChip


class Tampered(dimod.Sampler, dimod.Structured):
    """A noiseless simulated chip, with a change to each problem or to each answer."""

    def __init__(self, before=None, after=None, name="dw2x"):
        self.chip, self.calls = SimulatedChip(name, noise=False), []
        self.before, self.after = before or (lambda bqm: bqm), after or (lambda answer: answer)

    child = property(lambda self: self.chip)
    nodelist = property(lambda self: self.chip.nodelist)
    edgelist = property(lambda self: self.chip.edgelist)
    properties = property(lambda self: self.chip.properties)
    parameters = property(lambda self: self.chip.parameters)

    def sample(self, bqm, **options):
        self.calls.append((bqm, options))
        return self.after(self.chip.sample(self.before(bqm), **options))


def rebuilt(answer, spins=None, labels=None):
    spins = answer.record.sample if spins is None else spins
    labels = list(answer.variables) if labels is None else labels
    return dimod.SampleSet.from_samples((spins, labels), "SPIN", np.zeros(len(spins)), sort_labels=False)


class Oracle(dimod.Sampler):
    """A chip with no graph that draws exactly from a distorted form of its problem."""

    properties = property(lambda self: {})
    parameters = property(lambda self: {"num_reads": [], "seed": []})

    def __init__(self, distort):
        self.distort = distort

    def sample(self, bqm, num_reads, seed):
        labels = list(bqm.variables)
        spins = (np.arange(2 ** len(labels))[:, None] >> np.arange(len(labels)) & 1).astype(np.int8) * 2 - 1
        log_weights = self.distort(-bqm.energies((spins, labels)), spins)
        weights = np.exp(log_weights - log_weights.max())
        chosen = np.random.default_rng(seed).choice(len(spins), num_reads, p=weights / weights.sum())
        return dimod.SampleSet.from_samples_bqm((spins[chosen], labels), bqm)
