"""Gibbs sweeps, training and exact sums on a GPU, beside peers on the same card. Usage: gpu.py MNIST_DIR [--rehearse]

It needs ``jax[cuda]`` and ``thrml`` as well as requirements.txt. Gibbs contestants start and end with their chains on
the card. With --rehearse, tiny cases run on the CPU: that checks the script, and its times mean nothing.
"""

import contextlib
import io
import os
import sys
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the card's memory

import jax
import jax.numpy as jnp
import numpy as np
import thrml
import torch
from common import mnist, race, report
from learnergy.models.bernoulli import RBM as Learnergy
from rbms.bernoulli_bernoulli.classes import BBRBM
from rbms.training.pcd import fit_batch_pcd
from thrml.models import IsingEBM, IsingSamplingProgram

from coldbelief import RBM, devices
from coldbelief.kernels import kernel_device
from coldbelief.models import BinaryRBM
from coldbelief.samplers import PCD, Exact
from coldbelief.samplers.exact import exact_log_partition

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"
N_STEPS, STEPS_A_GRAPH = (4, 2) if REHEARSAL else (1000, 50)
GIBBS_CASES = [(6, 4, 8)] if REHEARSAL else [(36, 36, 128), (36, 36, 65_536), (784, 500, 256), (784, 500, 16_384)]
EPOCHS, BATCH, RATE = 1 if REHEARSAL else 3, 128, 0.05
rng = np.random.default_rng(0)


def finished(run):
    def run_and_wait():
        run()
        if not REHEARSAL:
            torch.cuda.synchronize()

    return run_and_wait


def random_model(n_visible, n_hidden):
    weights = rng.normal(0, 2 / (n_visible * n_hidden) ** 0.25, (n_hidden, n_visible))
    parameters = weights, -weights.sum(0) / 2, -weights.sum(1) / 2
    return BinaryRBM(*(torch.tensor(each, dtype=torch.float32, device=DEVICE) for each in parameters))


def graphed_pytorch(model, start):
    weights, visible_bias, hidden_bias = model.parameters
    visible = start.float()

    def steps():
        for _ in range(STEPS_A_GRAPH):
            hidden = torch.addmm(hidden_bias, visible, weights.T).sigmoid_().bernoulli()
            torch.bernoulli(torch.addmm(visible_bias, hidden, weights).sigmoid_(), out=visible)

    steps()
    if not REHEARSAL:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            steps()
    return finished(lambda: [(steps if REHEARSAL else graph.replay)() for _ in range(N_STEPS // STEPS_A_GRAPH)])


def jax_scan(model, start):
    weights, visible_bias, hidden_bias, visible = (
        jnp.asarray(each.float().cpu().numpy()) for each in (*model.parameters, start)
    )

    def step(visible, keys):
        hidden = jax.random.bernoulli(keys[0], jax.nn.sigmoid(visible @ weights.T + hidden_bias)).astype(jnp.float32)
        return jax.random.bernoulli(keys[1], jax.nn.sigmoid(hidden @ weights + visible_bias)).astype(jnp.float32), None

    run = jax.jit(lambda visible, key: jax.lax.scan(step, visible, jax.random.split(key, (N_STEPS, 2)))[0])
    return lambda: run(visible, jax.random.key(0)).block_until_ready()


def thrml_blocks(model, start):
    problem, nodes = model.ising(), [thrml.SpinNode() for _ in range(model.n_bits)]
    edges = [(nodes[first], nodes[second]) for first, second in zip(problem.first, problem.second, strict=True)]
    machine = IsingEBM(nodes, edges, jnp.asarray(-problem.biases), jnp.asarray(-problem.couplings), jnp.array(1.0))
    blocks = [thrml.Block(nodes[model.n_visible :]), thrml.Block(nodes[: model.n_visible])]
    program, schedule = IsingSamplingProgram(machine, blocks, []), thrml.SamplingSchedule(N_STEPS, 1, 1)
    run = jax.jit(jax.vmap(lambda key, state: thrml.sample_states(key, program, schedule, state, [], blocks[1:])[0]))
    states = [jnp.zeros((len(start), model.n_hidden), bool), jnp.asarray(start.bool().cpu().numpy())]
    return lambda: run(jax.random.split(jax.random.key(0), len(start)), states).block_until_ready()


def gibbs(n_visible, n_hidden, n_chains):
    model = random_model(n_visible, n_hidden)
    start = torch.tensor(rng.integers(2, size=(n_chains, n_visible), dtype=np.uint8), device=DEVICE)
    contestants = {
        "coldbelief": finished(lambda: model.sweep(start, 1.0, N_STEPS, rng)),
        "PyTorch with CUDA graphs": graphed_pytorch(model, start),
        "JAX scan": jax_scan(model, start),
    }
    # THRML gathers every edge's end for every chain, which would take tens of gigabytes in the largest case.
    if n_chains * n_visible * n_hidden < 2**30:
        contestants["THRML"] = thrml_blocks(model, start)
    report(f"Gibbs {n_visible}x{n_hidden}, {n_chains} chains, {N_STEPS} steps", race(contestants, rounds=3))


def training(train):
    """Each starts from an array on the CPU, and makes one Gibbs step for each batch."""

    def learnergy():
        data = torch.utils.data.TensorDataset(torch.from_numpy(train), torch.zeros(len(train)))
        with contextlib.redirect_stderr(io.StringIO()):
            Learnergy(784, 500, learning_rate=RATE, use_gpu=not REHEARSAL).fit(data, BATCH, EPOCHS)

    @torch.no_grad()
    def rbms():
        rows, ones = torch.from_numpy(train).to(DEVICE), torch.ones(BATCH, device=DEVICE)
        rbm = BBRBM(1e-4 * torch.randn(784, 500, device=DEVICE), rows.mean(0).logit(1e-4), rows.new_zeros(500))
        chains, optimiser = rbm.init_chains(BATCH), torch.optim.SGD(rbm.parameters(), lr=RATE, maximize=True)
        for parameter in rbm.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(rows), device=DEVICE).split(BATCH):
                optimiser.zero_grad(set_to_none=False)
                chains, _ = fit_batch_pcd((rows[batch], ones[: len(batch)]), chains, rbm, 1, 1.0)
                optimiser.step()

    def ours():
        RBM(500, batch_size=BATCH, n_iter=EPOCHS, sampler=PCD(1, BATCH), random_state=0).fit(train)

    contestants = {"coldbelief": finished(ours), "learnergy": finished(learnergy), "rbms": finished(rbms)}
    report(f"RBM.fit on MNIST, {EPOCHS} epochs", race(contestants, rounds=2))


def exact(n_units):
    model = random_model(n_units, n_units)
    sums = {
        "log Z": lambda: exact_log_partition(model),
        "expectations": finished(lambda: Exact(n_units).estimate(model, None, {}, rng)),
    }
    for name, seconds in race(sums, rounds=1).items():
        print(f"exact {name}, {n_units}x{n_units}: {seconds:.3g} s", flush=True)


with devices.using(DEVICE):
    if kernel_device(0).type != DEVICE or (jax.default_backend() == "cpu" and not REHEARSAL):
        sys.exit("Triton and JAX must both be able to use the GPU.")
    card = "A rehearsal on the CPU" if REHEARSAL else torch.cuda.get_device_name()
    print(f"{card}; PyTorch {torch.__version__}, JAX {jax.__version__}")
    for case in GIBBS_CASES:
        gibbs(*case)
    training(mnist(Path(sys.argv[1]), "binarised")[0][0][: 256 if REHEARSAL else None])
    exact(10 if REHEARSAL else 36)
