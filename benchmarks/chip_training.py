"""Likelihood of a 36x36 RBM under default settings, over five seeds. Usage: chip_training.py bars|MNIST_DIR NAME...

Each NAME is a sampler or a simulated chip. MNIST is reduced to 6x6 and thresholded at a half.
"""

import sys
from pathlib import Path

import numpy as np
from common import bars_and_stripes, mnist

from coldbelief import RBM
from coldbelief.annealing.specs import SPECS
from coldbelief.samplers import Annealer

if sys.argv[1] == "bars":
    train = test = bars_and_stripes()
else:
    train, test = (X[:12_800] > 0.5 for X, _ in mnist(Path(sys.argv[1]), "6x6"))
for name in sys.argv[2:]:
    models = [
        RBM(36, sampler=Annealer(name) if name in SPECS else name, random_state=seed).fit(train) for seed in range(5)
    ]
    scores = [model.log_likelihood(test, n_steps=8000).mean() for model in models]
    audit = {
        key: np.mean([model.history_[key] for model in models]) for key in ("rejected", "head_start") if name in SPECS
    }
    shares = "".join(f", {key} {value:.1%}" for key, value in audit.items())
    print(f"{name}: median {np.median(scores):.2f}, from {min(scores):.2f} to {max(scores):.2f}{shares}", flush=True)
