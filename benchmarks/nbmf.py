"""NBMF on the simulated chip, beside the same loop on dwave-samplers and on random bits.

Usage: nbmf.py faces.npz [SEEDS [READS]]
"""

import sys

import numpy as np
from common import timed
from dwave.samplers import SimulatedAnnealingSampler

from coldbelief import NBMF
from coldbelief.samplers import Annealer

faces = np.load(sys.argv[1])["images"].reshape(-1, 361) / 255
n_seeds = int(sys.argv[2]) if sys.argv[2:] else 3
reads = {"n_reads": int(sys.argv[3])} if sys.argv[3:] else {}
samplers = {
    "simulated chip": Annealer(),
    "dwave-samplers": Annealer(SimulatedAnnealingSampler(), chip_options={"num_sweeps": 100}),
    "random bits": "none",
}
seconds = {}
for name, sampler in samplers.items():
    NBMF(35, sampler=sampler, max_iter=1, **reads).fit(faces[:40])
    models = [NBMF(35, sampler=sampler, max_iter=8, tol=0, random_state=seed, **reads) for seed in range(n_seeds)]
    seconds[name] = min(timed(model.fit, faces)[0] for model in models)
    errors = np.array([model.reconstruction_err_ for model in models]) / np.linalg.norm(faces)
    print(f"{name}: relative error {errors.mean():.5f}, by seed {errors.round(5)}; {seconds[name]:.1f} s", flush=True)
print(f"{seconds['dwave-samplers'] / seconds['simulated chip']:.1f}x dwave-samplers")
