"""What a Boltzmann machine shows of its learning, and the data that it takes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import all_states, bars_and_stripes
from scipy.special import logsumexp

from coldbelief import RBM, BoltzmannMachine, load
from coldbelief.errors import InputError
from coldbelief.learning.histogram import Histogram
from coldbelief.report.machine_figures import plot_rbm
from coldbelief.samplers import Annealer, Population, Tempering

BARS = bars_and_stripes(3)
SAMPLERS = ["cd", "pcd", "exact", Tempering(1, 16, 3), Population(32, 3), Annealer("dw2x", n_samples=32, n_steps=2)]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: str(sampler)[:9])
def test_every_sampler_records_a_curve_that_ends_at_the_score(sampler):
    rbm = RBM(3, sampler=sampler, n_iter=np.int64(3), random_state=0).fit(BARS[:10], X_val=BARS[10:])
    last = rbm.likelihood_curve_[-1]
    assert [point.n_updates for point in rbm.likelihood_curve_] == [1, 2, 3] and last.exact
    assert (last.training, last.held_out) == pytest.approx((rbm.score(BARS[:10]), rbm.score(BARS[10:])), abs=1e-4)


def test_an_estimated_curve_is_near_the_exact_likelihood(rng):
    X = rng.random((300, 40)) < rng.random(40)
    rbm = RBM(22, n_iter=10, random_state=0).fit(X)
    last = rbm.likelihood_curve_[-1]
    assert not last.exact
    assert abs(last.training - rbm.score(X)) < 3.29 * last.error < 0.5


def test_the_curve_is_printed_saved_and_extended_and_watching_changes_no_weight(capsys, tmp_path):
    rbm = RBM(3, n_iter=12, verbose=1, random_state=0).fit(BARS)
    assert f"Iteration 12, log-likelihood = {rbm.score(BARS):.2f} (exact)" in capsys.readouterr().out
    np.testing.assert_array_equal(rbm.components_, RBM(3, n_iter=12, random_state=0).fit(BARS).components_)
    rbm.save(tmp_path / "rbm")
    curve = load(tmp_path / "rbm").partial_fit(BARS).likelihood_curve_
    assert curve[:-1] == rbm.likelihood_curve_ and curve[-1].n_updates == 13


def test_a_callback_stops_the_training_and_a_resumed_fit_stays_stopped(tmp_path):
    machine = BoltzmannMachine(n_iter=50, random_state=0)
    for _ in range(2):
        machine.fit(BARS, callback=lambda curve: len(curve) == 4, checkpoint=tmp_path)
        assert machine.n_iter_ == len(machine.likelihood_curve_) == 4


def test_weights_mean_copies(rng):
    counts = rng.integers(4, size=len(BARS))
    weighted = RBM(3, n_iter=20, random_state=0).fit(BARS, sample_weight=counts)
    copied = RBM(3, n_iter=20, random_state=0).fit(BARS.repeat(counts, axis=0))
    np.testing.assert_allclose(weighted.components_, copied.components_, atol=1e-5)
    with pytest.raises(InputError, match="no negative weight"):
        RBM(3).fit(BARS, sample_weight=-np.ones(len(BARS)))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=20))
def test_an_epoch_of_a_histogram_visits_each_row_as_often_as_it_counts(counts):
    histogram = Histogram.of_weights(np.array(counts, float))
    rows = histogram.rows_at(np.arange(histogram.n_draws), np.random.default_rng(0))
    assert np.bincount(rows).tolist() == counts


def test_spins_are_bits_and_come_back_as_spins():
    bits, spins = (RBM(4, n_iter=20, random_state=0).fit(X) for X in (BARS, 2 * BARS - 1))
    assert spins.visible_ == "binary" and spins.score(2 * BARS - 1) == bits.score(BARS)
    np.testing.assert_allclose(spins.reconstruct(2 * BARS - 1), 2 * bits.reconstruct(BARS) - 1, atol=1e-6)
    assert set(np.unique(spins.sample(20))) == {-1, 1}


def test_free_energies_sum_to_z_and_reconstruction_restores_rows():
    rbm = RBM(12, n_iter=400, random_state=0).fit(BARS)
    assert logsumexp(-rbm.free_energy(all_states(9))) == pytest.approx(rbm.log_partition())
    np.testing.assert_array_equal(rbm.reconstruct(BARS).round(), BARS)


@pytest.mark.parametrize("visible", ["binary", "gaussian"])
def test_the_priors_gradients_are_those_of_the_likelihood(visible, rng):
    X = rng.random((20, 5))
    rbm = RBM(3, visible=visible, sampler="exact", n_iter=5, random_state=0).fit(X)
    prior, rows = rbm.to_torch(), torch.tensor(X, requires_grad=True)
    np.testing.assert_allclose(prior(rows).detach(), rbm.free_energy(X), atol=1e-4)
    prior.loss(rows).backward()
    arrays = rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_, X
    for array, tensor in zip(arrays, (*prior.parameters(), rows), strict=True):
        direction, before = rng.normal(size=array.shape), rbm.score(X)
        array += 1e-7 * direction
        assert (before - rbm.score(X)) / 1e-7 == pytest.approx((tensor.grad.numpy() * direction).sum(), abs=1e-3)


def test_the_plot_shows_the_strongest_filter_first():
    rbm = RBM(4, n_iter=5, random_state=0).fit(BARS, X_val=BARS)
    rbm.components_[2] += 1
    filters, samples, curve = plot_rbm(rbm, n_tiles=9).axes
    np.testing.assert_array_equal(filters.images[0].get_array()[:3, :3], rbm.components_[2].reshape(3, 3))
    assert samples.images[0].get_array().shape == (11, 11)
    assert curve.lines[-1].get_ydata().tolist() == [point.held_out for point in rbm.likelihood_curve_]
    with pytest.raises(InputError, match="Give a shape"):
        plot_rbm(rbm, (2, 4))
