"""NBMF on the simulated chip, beside the same loop on dwave-samplers and on random bits. Usage: nbmf.py faces.npz"""

import sys

import numpy as np
from common import timed
from dwave.samplers import SimulatedAnnealingSampler

from coldbelief import NBMF
from coldbelief.samplers import Annealer

faces = np.load(sys.argv[1])["images"].reshape(-1, 361) / 255
samplers = {
    "simulated chip": Annealer(),
    "dwave-samplers": Annealer(SimulatedAnnealingSampler(), chip_options={"num_sweeps": 100}),
    "random bits": "none",
}
for name, sampler in samplers.items():
    NBMF(35, sampler=sampler, max_iter=1).fit(faces[:40])
    seconds, model = timed(NBMF(35, sampler=sampler, max_iter=8, tol=0, random_state=0).fit, faces)
    print(
        f"{name}: relative error {model.reconstruction_err_ / np.linalg.norm(faces):.4f}, {seconds:.1f} s", flush=True
    )
