"""Brute-force answers in plain NumPy, and the one statistical test that samplers must pass."""

import itertools

import numpy as np
import torch
from scipy import stats
from scipy.special import softmax

from coldbelief.models import BinaryRBM, GaussianRBM, VisibleMachine

FALSE_ALARM = 1e-3
"""The chance that one test fails a right sampler, over all of its moments together."""


def all_states(n_bits):
    return np.array(list(itertools.product([0, 1], repeat=n_bits)), float).reshape(2**n_bits, n_bits)


def random_model(kind, spread, seed=0, n_visible=5, n_hidden=4):
    """Biases balance the weights, so that strong models have several modes."""
    rng = np.random.default_rng(seed)
    if kind == "visible":
        ends = np.array(np.triu_indices(n_visible + 1, 1))
        weights = rng.normal(0, spread, ends.shape[1])
        biases = rng.normal(0, 0.4, n_visible + 1) - np.bincount(ends.ravel(), np.tile(weights, 2)) / 2
        return VisibleMachine(torch.tensor(weights), torch.tensor(biases), ends)
    weights = rng.normal(0, spread if kind == "binary" else spread**0.5 / 1.5, (n_hidden, n_visible))
    visible = rng.normal(0, 0.4, n_visible) - weights.sum(0) / 2
    hidden = rng.normal(0, 0.4, n_hidden) - (weights.sum(1) / 2 if kind == "binary" else 0)
    return (BinaryRBM if kind == "binary" else GaussianRBM)(*map(torch.tensor, (weights, visible, hidden)))


def log_weights(model, states):
    parameters = [parameter.double().numpy() for parameter in model.parameters]
    if isinstance(model, VisibleMachine):
        return states @ parameters[1] + (states[:, model.ends[0]] * states[:, model.ends[1]]) @ parameters[0]
    weights, visible_bias, hidden_bias = parameters
    if isinstance(model, GaussianRBM):
        means = visible_bias + states @ weights
        return states @ hidden_bias + ((means**2).sum(1) - visible_bias @ visible_bias) / 2
    visible, hidden = np.hsplit(states, [len(visible_bias)])
    return visible @ visible_bias + hidden @ hidden_bias + ((hidden @ weights) * visible).sum(1)


def probabilities(model, beta=1.0):
    return softmax(beta * log_weights(model, all_states(model.n_bits)))


def exact_moments(model):
    states, weights = all_states(model.n_bits), probabilities(model)
    if isinstance(model, VisibleMachine):
        return np.r_[weights @ (states[:, model.ends[0]] * states[:, model.ends[1]]), weights @ states]
    if isinstance(model, GaussianRBM):
        visible, hidden = model.visible_bias.numpy() + states @ model.weights.numpy(), states
    else:
        visible, hidden = np.hsplit(states, [model.n_visible])
    return np.r_[((hidden.T * weights) @ visible).ravel(), weights @ visible, weights @ hidden]


def flat(moments):
    return np.concatenate([moment.numpy().ravel() for moment in moments])


def agrees(runs, expected, resolution=3e-4):
    """Student's t on each column of independent runs, with Bonferroni's correction.

    Resampled particles are not independent, so errors come from the spread between runs. ``resolution`` stands
    in for that spread where an event is too rare to have been seen.
    """
    runs = np.asarray(runs)
    error = np.hypot(runs.std(axis=0, ddof=1) / np.sqrt(len(runs)), resolution)
    limit = stats.t.isf(FALSE_ALARM / 2 / runs.shape[1], len(runs) - 1)
    return bool((np.abs(runs.mean(axis=0) - expected) < limit * error).all())


def fits_distribution(bits, expected):
    """Pearson's chi-square for independent rows of bits, with the rare states pooled."""
    counts = np.bincount(bits.astype(int) @ 2 ** np.arange(bits.shape[1])[::-1], minlength=len(expected))
    expected = expected * len(bits)
    order = np.argsort(expected)
    pooled = max(np.count_nonzero(expected < 10), np.searchsorted(expected[order].cumsum(), 10) + 1)
    counts, expected = (np.r_[each[order[:pooled]].sum(), each[order[pooled:]]] for each in (counts, expected))
    return bool(stats.chi2.sf(((counts - expected) ** 2 / expected).sum(), len(counts) - 1) > FALSE_ALARM)


def assert_drawn_with(bits, chances):
    """Exact binomial tests, of every unit in every tenth of the range of probability."""
    tenth = (chances * 10).astype(int)
    cells = [(bits[tenth == level], chances[tenth == level]) for level in np.unique(tenth)]
    for drawn, chance in cells:
        spread = np.sqrt((chance * (1 - chance)).sum() + 1)
        assert abs(drawn.sum() - chance.sum()) < stats.norm.isf(FALSE_ALARM / 2 / len(cells)) * spread
    assert not bits[chances < 1e-11].any()
    assert bits[chances > 1 - 1e-11].all()


def padded(model, n_visible, n_hidden):
    """The model's units at the far end of larger layers of free units."""
    weights, visible, hidden = (parameter.numpy() for parameter in model.parameters)
    before = n_hidden - len(hidden), n_visible - len(visible)
    return (np.pad(weights, [(n, 0) for n in before]), np.pad(visible, (before[1], 0)), np.pad(hidden, (before[0], 0)))


def bars_and_stripes(side):
    lines = all_states(side)
    return np.unique(np.r_[np.repeat(lines, side, axis=1), np.tile(lines, side)], axis=0)
