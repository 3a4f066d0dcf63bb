import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import all_states, log_weights, random_model
from scipy.special import logsumexp

from coldbelief.learning.update import Learner, Rule, update
from coldbelief.models import VisibleMachine
from coldbelief.samplers import Exact

KINDS = ["binary", "gaussian", "visible"]
models = st.builds(
    random_model, st.sampled_from(KINDS), st.floats(0.1, 30), st.integers(0, 99), st.integers(1, 5), st.integers(1, 4)
)


@given(models)
def test_log_weights_fields_and_ising_form_describe_one_distribution(model):
    states = all_states(model.n_bits)
    expected, bits = log_weights(model, states), torch.tensor(states, dtype=torch.uint8)
    np.testing.assert_allclose(model.log_weight(bits), expected, atol=1e-9)

    first_on, first_off = (np.c_[np.ones(len(states)), states[:, 1:]], np.c_[np.zeros(len(states)), states[:, 1:]])
    np.testing.assert_allclose(
        model.fields(bits)[:, 0], log_weights(model, first_on) - log_weights(model, first_off), atol=1e-9
    )

    ising, spins = model.ising(), 2 * states - 1
    energies = spins @ ising.biases + (spins[:, ising.first] * spins[:, ising.second]) @ ising.couplings
    assert np.ptp(energies + expected) < 1e-9


def test_gaussian_density_integrates_to_the_hidden_partition_function():
    model = random_model("gaussian", 2.0, n_visible=1)
    grid = torch.linspace(-20, 20, 4001, dtype=torch.float64)[:, None]
    integral = logsumexp(-model.free_energy(grid)) + np.log(0.01)
    assert integral == pytest.approx(logsumexp(log_weights(model, all_states(4))))


def test_sparse_and_dense_graphs_agree(rng):
    ends = np.array([[0, 3, 7], [5, 4, 39]])
    sparse = VisibleMachine(torch.tensor(rng.normal(size=3)), torch.tensor(rng.normal(size=40)), ends)
    states = rng.integers(2, size=(50, 40), dtype=np.uint8)
    np.testing.assert_allclose(sparse.log_weight(torch.tensor(states)), log_weights(sparse, states))
    np.testing.assert_allclose(sparse.moments(torch.tensor(states))[0], states[:, ends].prod(axis=1).mean(axis=0))


def exact_step(model, batch, **rule):
    after, _ = update(
        Learner(model), batch, Exact(), Rule(1.0, momentum=0, decay=False, **rule), 0, np.random.default_rng(0)
    )
    return [new - old for new, old in zip(after.model.parameters, model.parameters, strict=True)]


def some_data(kind, model, rng):
    width = model.parameters[1].numel()
    return torch.tensor(rng.normal(size=(13, width)) if kind == "gaussian" else rng.integers(2, size=(13, width)) * 1.0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
def test_training_gradient_is_the_derivative_of_the_likelihood(kind, shape, rng):
    model = random_model(kind, 1.0, 0, *shape)
    batch = some_data(kind, model, rng)

    def likelihood(part, index, change):
        parameters = [parameter.clone() for parameter in model.parameters]
        parameters[part][index] += change
        moved = model.with_parameters(tuple(parameters))
        return -moved.free_energy(batch).mean() - logsumexp(log_weights(moved, all_states(model.n_bits)))

    for part, gradient in enumerate(exact_step(model, batch, centred=False)):
        for index in np.ndindex(gradient.shape):
            slope = (likelihood(part, index, 1e-5) - likelihood(part, index, -1e-5)) / 2e-5
            assert float(gradient[index]) == pytest.approx(float(slope), abs=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_duplicating_a_batch_leaves_the_step_unchanged(kind, rng):
    model = random_model(kind, 1.0)
    batch = some_data(kind, model, rng)
    torch.testing.assert_close(exact_step(model, batch), exact_step(model, batch.repeat(2, 1)))


@pytest.mark.parametrize("kind", ["binary", "visible"])
def test_centred_step_does_not_depend_on_which_value_is_called_one(kind, rng):
    model = random_model(kind, 1.0)
    batch = some_data(kind, model, rng)
    if kind == "binary":
        flipped = model.with_parameters((-model.weights, -model.visible_bias, model.hidden_bias + model.weights.sum(1)))
    else:
        flipped = model.with_parameters((model.weights, -model.fields(torch.ones(1, model.n_bits))[0]))
    sign = -1 if kind == "binary" else 1
    torch.testing.assert_close(exact_step(model, batch)[0], sign * exact_step(flipped, 1 - batch)[0])
