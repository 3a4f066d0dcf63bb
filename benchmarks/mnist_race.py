"""Time to reach the best likelihood that a peer has after 20 epochs. Usage: mnist_race.py MNIST_DIR

Every peer gets batches of 128, one Gibbs step, and a rate of 0.05. rbms runs its own update without its
logging to disk. One AIS scores all of the models.
"""

import contextlib
import io
import sys
from pathlib import Path

import numpy as np
import torch
from common import mnist, timed
from learnergy.models.bernoulli import RBM as Learnergy
from rbms.bernoulli_bernoulli.classes import BBRBM
from rbms.training.pcd import fit_batch_pcd
from sklearn.neural_network import BernoulliRBM

from coldbelief import RBM

EPOCHS, BATCH, RATE = 20, 128, 0.05
(train, _), (test, _) = mnist(Path(sys.argv[1]), "binarised")
rows = torch.tensor(train)
torch.manual_seed(0)


def scikit_learn():
    rbm = BernoulliRBM(500, learning_rate=RATE, batch_size=BATCH, n_iter=EPOCHS, random_state=0)
    rbm.fit(train[: len(train) // BATCH * BATCH])  # a short last batch would bias it
    return rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_


def learnergy():
    rbm = Learnergy(784, 500, learning_rate=RATE)
    with contextlib.redirect_stderr(io.StringIO()):
        rbm.fit(torch.utils.data.TensorDataset(rows, torch.zeros(len(rows))), BATCH, EPOCHS)
    return rbm.W.detach().T, rbm.a.detach(), rbm.b.detach()


@torch.no_grad()
def rbms():
    rbm = BBRBM(1e-4 * torch.randn(784, 500), rows.mean(0).logit(1e-4), torch.zeros(500))
    chains, optimiser = rbm.init_chains(BATCH), torch.optim.SGD(rbm.parameters(), lr=RATE, maximize=True)
    for parameter in rbm.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(rows)).split(BATCH):
            optimiser.zero_grad(set_to_none=False)
            chains, _ = fit_batch_pcd((rows[batch], torch.ones(len(batch))), chains, rbm, 1, 1.0)
            optimiser.step()
    return rbm.weight_matrix.T, rbm.vbias, rbm.hbias


def coldbelief(n_epochs):
    rbm = RBM(500, n_iter=n_epochs, random_state=0).fit(train)
    return rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_


def measure(name, fit, *arguments):
    seconds, parameters = timed(fit, *arguments)
    rbm = RBM.from_weights(*map(np.asarray, parameters), random_state=0)
    likelihood = rbm.log_likelihood(test, n_steps=6000).mean()
    print(f"{name}: {likelihood:.1f} nats a row in {seconds:.1f} s", flush=True)
    return likelihood, seconds


target, peer_seconds = max(measure(fit.__name__, fit) for fit in (scikit_learn, learnergy, rbms))
for n_epochs in range(1, EPOCHS):
    likelihood, seconds = measure(f"coldbelief, {n_epochs} epochs", coldbelief, n_epochs)
    if likelihood >= target:
        print(f"{peer_seconds / seconds:.1f}x the peer with the best likelihood")
        break
