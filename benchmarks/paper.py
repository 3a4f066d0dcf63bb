"""A CD-1000 update of the paper's first layer beside a plain NumPy one, and on request the whole reproduction."""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import mnist, race, report, timed

from coldbelief.learning.update import Learner, Rule, update
from coldbelief.models import BinaryRBM
from coldbelief.samplers import CD

STEPS, RATE = 1000, 0.092


def plain_update(weights, visible_bias, hidden_bias, rows, n_chains, rng):
    def logistic(fields):
        return 1 / (1 + np.exp(-fields))

    def draw(fields):
        return (rng.random(fields.shape, rows.dtype) < logistic(fields)).astype(rows.dtype)

    def moments(visible):
        hidden = logistic(visible @ weights.T + hidden_bias)
        return hidden.T @ visible / len(visible), visible.mean(0), hidden.mean(0)

    visible = rows[:n_chains]
    for _ in range(STEPS):
        visible = draw(draw(visible @ weights.T + hidden_bias) @ weights + visible_bias)
    parameters = weights, visible_bias, hidden_bias
    return [
        old + RATE * (data - model)
        for old, data, model in zip(parameters, moments(rows), moments(visible), strict=True)
    ]


def time_update(rows, n_chains):
    rng = np.random.default_rng(0)
    parameters = np.float32(rng.normal(0, 0.1, (36, 36))), *np.zeros((2, 36), np.float32)
    rule, sampler = Rule(RATE, 0.0, centred=False, decay=False), CD(STEPS, n_chains)

    def our_update():
        update(Learner(BinaryRBM(*map(torch.from_numpy, parameters))), torch.from_numpy(rows), sampler, rule, 0, rng)

    for dtype, name in ((np.float64, "plain NumPy"), (np.float32, "NumPy kept in float32")):
        theirs = partial(plain_update, *(each.astype(dtype) for each in (*parameters, rows)), n_chains, rng)
        seconds = race({"coldbelief": our_update, name: theirs}, rounds=3)
        report(f"CD-{STEPS}, 36x36, {len(rows)} rows, {n_chains} chains", seconds)


def time_command(*arguments):
    """On every core, as a user would run it."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "coldbelief", *arguments, "--out", out]
        seconds, _ = timed(lambda: subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL))
    print(f"coldbelief {' '.join(arguments)}: {seconds:.0f} s", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mnist", metavar="MNIST_DIR")
parser.add_argument("--quick", action="store_true", help="also time reproduce --quick")
parser.add_argument("--default", action="store_true", help="also time the default reproduce")
options = parser.parse_args()

(pixels, _), _ = mnist(Path(options.mnist), "6x6")
for n_chains in (256, 2000):
    time_update(pixels[:2000], n_chains)
if options.quick:
    time_command("reproduce", options.mnist, "--quick")
if options.default:
    time_command("reproduce", options.mnist)
