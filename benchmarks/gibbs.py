"""Gibbs sweeps beside scikit-learn, learnergy and rbms. Usage: gibbs.py [MODEL trained by mnist_rbm.py]"""

import sys

import numpy as np
import torch
from common import race, report
from learnergy.models.bernoulli import RBM as Learnergy
from rbms.bernoulli_bernoulli.classes import BBRBM
from sklearn.neural_network import BernoulliRBM

from coldbelief import RBM, load


def contestants(weights, visible_bias, hidden_bias, start, n_steps):
    ours = RBM.from_weights(weights, visible_bias, hidden_bias, random_state=0)
    scikit = BernoulliRBM(len(weights), random_state=0)
    scikit.components_, scikit.intercept_visible_, scikit.intercept_hidden_ = weights, visible_bias, hidden_bias
    tensors = [torch.tensor(np.ascontiguousarray(each)) for each in (weights.T, visible_bias, hidden_bias)]
    learnergy = Learnergy(*weights.T.shape, steps=n_steps)
    learnergy.W.data, learnergy.a.data, learnergy.b.data = tensors
    rbms = BBRBM(*tensors)
    chains = rbms.init_chains(len(start), start_v=torch.tensor(start))

    def run_scikit():
        visible = start
        for _ in range(n_steps):
            visible = scikit.gibbs(visible)

    return {
        "coldbelief": lambda: ours.gibbs(start, n_steps),
        "scikit-learn": run_scikit,
        "learnergy": torch.no_grad()(lambda: learnergy.gibbs_sampling(torch.tensor(start))),
        "rbms": lambda: rbms.sample_state(chains, n_steps),
    }


def random_case(n_visible, n_hidden, n_chains):
    """Fields of unit spread, under which units flip often: the hardest case for the large-layer kernel."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 2 / (n_visible * n_hidden) ** 0.25, (n_hidden, n_visible)).astype(np.float32)
    return weights, -weights.sum(0) / 2, -weights.sum(1) / 2, np.float32(rng.random((n_chains, n_visible)) < 0.5)


def steps_for(n_weights, n_chains):
    return int(np.clip(2e9 / (n_chains * (n_weights + 20_000)), 10, 1000))


report("36x36, 128 chains, 1000 steps", race(contestants(*random_case(36, 36, 128), 1000)))
for shape in [(20, 8), (100, 64), (64, 300), (2000, 200)]:
    for n_chains in (1, 128, 4096):
        n_steps = steps_for(np.prod(shape), n_chains)
        times = race(contestants(*random_case(*shape, n_chains), n_steps), rounds=2)
        report(f"{shape[0]}x{shape[1]}, {n_chains} chains, {n_steps} steps", times)
if sys.argv[1:]:
    trained = load(sys.argv[1])
    parameters = trained.components_, trained.intercept_visible_, trained.intercept_hidden_
    start = np.float32(trained.gibbs(np.zeros((128, 784)), 1000))
    report("784x500 trained, 128 chains, 100 steps", race(contestants(*parameters, start, 100), rounds=2))
