import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import FALSE_ALARM, all_states, assert_drawn_with, fits_distribution, padded, probabilities, random_model
from scipy import linalg, stats
from scipy.special import expit, logsumexp, softmax

from coldbelief.annealing.simulated import slice_bond
from coldbelief.kernels import chip
from coldbelief.kernels.descent import tabu_search
from coldbelief.kernels.enumeration import log_sum_of_products, weighted_means
from coldbelief.kernels.gibbs import GibbsKernel
from coldbelief.kernels.pairwise import PairwiseKernel
from coldbelief.kernels.runtime import kernel


@pytest.mark.parametrize("shape", [(5, 4), (36, 36), (64, 64), (66, 130)])
@pytest.mark.parametrize(("spread", "beta"), [(1.0, 1.0), (3.0, 0.5)])
def test_gibbs_chains_reach_the_joint_distribution(shape, spread, beta, rng):
    model = random_model("binary", spread)
    states = GibbsKernel(*padded(model, *shape)).sweep(np.zeros((20_000, shape[0]), np.uint8), beta, 70, rng)
    own = np.hstack([states[:, shape[0] - 5 : shape[0]], states[:, -4:]])
    assert fits_distribution(own, probabilities(model, beta))
    assert not fits_distribution(own, probabilities(model, 1.15 * beta))


@pytest.mark.parametrize("shape", [(36, 36), (200, 70)])
@pytest.mark.parametrize("largest", [0.3, 30.0])
def test_conditionals_hold_at_large_weights_and_after_many_sweeps(shape, largest, rng):
    weights = rng.uniform(-largest, largest, shape[::-1])
    visible_bias, hidden_bias = -weights.sum(0) / 2, -weights.sum(1) / 2
    kernel, start = GibbsKernel(weights, visible_bias, hidden_bias), rng.integers(2, size=(3000, shape[0]))
    assert_drawn_with(kernel.sweep(start, 1.0, 1, rng)[:, shape[0] :], expit(start @ weights.T + hidden_bias))
    visible, hidden = np.hsplit(kernel.sweep(start, 1.0, 95, rng), [shape[0]])
    assert_drawn_with(visible, expit(hidden @ weights + visible_bias))


def test_draws_that_share_a_random_word_are_independent(rng):
    chances = np.linspace(0.25, 0.75, 8)
    kernel = GibbsKernel(np.zeros((64, 64)), np.repeat(np.log(chances / (1 - chances)), 8), np.zeros(64))
    visible = kernel.sweep(np.zeros((100_000, 64), np.uint8), 1.0, 1, rng)[:, :64]
    expected = np.where(all_states(8), chances, 1 - chances).prod(axis=1)
    assert fits_distribution(visible.reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 8), expected)


@pytest.mark.parametrize("spread", [0.7, 2.0])
def test_pairwise_sweeps_reach_the_distribution(spread, rng):
    model = random_model("visible", spread)
    bits = PairwiseKernel(*(part.numpy() for part in model.edges)).sweep(np.zeros((30_000, 6), np.uint8), 0.8, 100, rng)
    assert fits_distribution(bits, probabilities(model, 0.8))
    assert not fits_distribution(bits, probabilities(model, 0.95))


def test_pairwise_sweeps_hold_at_large_weights(rng):
    kernel = PairwiseKernel(np.array([90.0, -30.0, 30.5]), np.array([0, 0]), np.array([1, 2]), np.array([30.0, -30.0]))
    bits = kernel.sweep(np.zeros((20_000, 3), np.uint8), 1.0, 3, rng)
    assert_drawn_with(bits, np.tile(expit([90.0, 0.0, 0.5]), (20_000, 1)))


@pytest.mark.parametrize("size", [0.01, 1.0, 30.0])
@pytest.mark.parametrize("n_reads", [30, 30_000])
def test_chip_dynamics_reach_the_boltzmann_distribution(size, n_reads, rng):
    model = random_model("visible", 1.0)
    biases, first, second, couplings, *_ = model.ising()
    calls = range(min(30_000 // n_reads, 400))
    spins = np.vstack(
        [
            chip.anneal(biases * size, first, second, couplings * size, np.full(30, 1 / size), n_reads, rng)
            for _ in calls
        ]
    )
    assert fits_distribution(spins > 0, probabilities(model))
    assert not fits_distribution(spins > 0, probabilities(model, 1.3))


def test_chip_reads_are_uncorrelated(rng):
    none = np.empty(0, int)
    spins = chip.anneal(np.full(50_000, 0.3), none, none, np.empty(0), np.ones(1), 64, rng)
    correlations = np.corrcoef(spins)[np.triu_indices(64, 1)]
    assert np.abs(correlations).max() < stats.norm.isf(FALSE_ALARM / 2 / len(correlations)) / np.sqrt(50_000)
    assert spins.mean() == pytest.approx(-np.tanh(0.3), abs=0.002)


def test_path_integral_matches_exact_diagonalisation(rng):
    biases, first, second, couplings = (np.array([0.5, -0.3, 0.1]), *np.triu_indices(3, 1), np.array([-0.8, 0.4, 0.6]))
    spins, beta, field, n_slices = 2 * all_states(3) - 1, 1.5, 0.7, 24
    energies = spins @ biases + (spins[:, first] * spins[:, second]) @ couplings
    one_flip_apart = (spins[:, None] != spins).sum(axis=2) == 1
    density = linalg.expm(-beta * (np.diag(energies) - field * one_flip_apart))
    bonds = slice_bond(beta, field * np.r_[np.linspace(3, 1, 300), np.ones(900)], n_slices)
    reads = chip.anneal(biases, first, second, couplings, np.full(1200, beta / n_slices), 20_000, rng, bonds, n_slices)
    assert fits_distribution(reads > 0, density.diagonal() / density.trace())
    assert not fits_distribution(reads > 0, softmax(-beta * energies))


@given(
    seed=st.integers(0, 999),
    spread=st.sampled_from([0.1, 3, 30, 900]),
    n_units=st.integers(1, 120),
    n_low=st.sampled_from([2, 48, 600]),
)
def test_enumeration_matches_the_plain_sum(seed, spread, n_units, n_low):
    rng = np.random.default_rng(seed)
    low, high = rng.normal(0, spread, (n_low, n_units)), rng.normal(0, spread, (5, n_units))
    low_bias, high_bias = rng.normal(0, spread, n_low), rng.normal(0, spread, 5)
    log_weights = low_bias[:, None] + high_bias + np.logaddexp(0, low[:, None] + high).sum(axis=2)
    plain = logsumexp(log_weights)
    assert log_sum_of_products(low, high, low_bias, high_bias) == pytest.approx(plain, rel=1e-11)
    terms = np.dstack([expit(low[:, None] + high), np.ones((n_low, 5))]) * np.exp(log_weights - plain)[..., None]
    for single, tolerance in [(False, 1e-9), (True, 1e-4)]:
        sums = weighted_means(low, high, low_bias, high_bias, single, plain - 3)
        assert sums.log_total == pytest.approx(plain, abs=tolerance)
        np.testing.assert_allclose(np.r_[sums.by_low, sums.by_high], np.r_[terms.sum(1), terms.sum(0)], atol=tolerance)


@given(seed=st.integers(0, 999), n_bits=st.integers(1, 8), size=st.sampled_from([1e-30, 1.0, 1e30]))
def test_tabu_search_ends_where_no_two_flips_help(seed, n_bits, size):
    rng = np.random.default_rng(seed)
    parts, row = rng.random((n_bits, 6)), 2 * rng.random((1, 6))
    starts = rng.integers(2, size=(1, 3, n_bits))
    (found,) = tabu_search(size * parts @ parts.T, size * row @ parts.T, starts)
    states = all_states(n_bits)
    rivals = np.r_[states[(states != found).sum(axis=1) <= 2], starts[0]]
    assert ((found @ parts - row) ** 2).sum() <= ((rivals @ parts - row) ** 2).sum(axis=1).min() + 1e-9


def test_tabu_search_climbs_out_to_the_optimum(rng):
    parts, states = rng.random((13, 13)) ** 3, all_states(13)
    rows = rng.random((200, 13)) @ parts
    found = tabu_search(parts @ parts.T, rows @ parts.T, rng.integers(2, size=(200, 4, 13)))
    best = (((states @ parts) ** 2).sum(axis=1) - 2 * rows @ (states @ parts).T).argmin(axis=1)
    # Going only downhill from these starts finds under two thirds.
    assert (found == states[best]).all(axis=1).mean() > 0.95


FINGERPRINT = """
import hashlib, sys, dimod, numpy as np
from coldbelief import RBM, ConvDBNClassifier, DBNClassifier
from coldbelief.annealing import SimulatedChip
from coldbelief.samplers import Annealer
import torch; torch.set_num_threads(int(sys.argv[1]))
rng, chip = np.random.default_rng(0), SimulatedChip("dw2x")
X, images, y = rng.random((600, 700)), rng.integers(256, size=(40, 64, 64, 3), dtype=np.uint8), np.arange(600) % 2
results = [
    RBM.from_weights(rng.normal(size=(n, n)), np.zeros(n), np.zeros(n), random_state=0).gibbs(np.zeros((300, n)), steps)
    for n, steps in [(36, 2000), (200, 50)]
] + [
    chip.sample(dimod.generators.ran_r(1, (chip.nodelist, chip.edgelist), seed=0), num_reads=300, seed=0).record.sample,
    RBM(4, sampler=Annealer("dw2x"), n_iter=3, random_state=0).fit(X[:50, :4]).components_,
    DBNClassifier((300,), pretrain_updates=9, max_epochs=1, random_state=0).fit(X, y).predict_proba(X),
    ConvDBNClassifier((8, 8), sampler="pcd", pretrain_updates=5, max_epochs=1, random_state=0)
    .fit(images, y[:40]).predict_proba(images),
]
print([hashlib.sha256(np.ascontiguousarray(result)).hexdigest()[:12] for result in results])
"""


@pytest.mark.slow
def test_one_seed_gives_one_result_in_any_process_with_any_threads():
    def run(threads):
        names = "NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "PYTHONHASHSEED"
        environment = os.environ | dict.fromkeys(names, threads)
        return subprocess.check_output([sys.executable, "-c", FINGERPRINT, threads], env=environment, text=True)

    assert run("1") == run("3")


def test_a_kernel_runs_where_it_cannot_be_cached():
    scope = {}
    exec("def twice(number): return 2 * number", scope)  # with no file, Numba has nowhere to cache it
    assert kernel()(scope["twice"])(21) == 42
