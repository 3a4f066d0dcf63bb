"""The likelihood of a 500-unit RBM on binarised MNIST. Usage: mnist_rbm.py MNIST_DIR MODEL_TO_WRITE"""

import sys
from pathlib import Path

from common import mnist

from coldbelief import RBM
from coldbelief.samplers import PCD

(train, _), (test, _) = mnist(Path(sys.argv[1]), "binarised")
rbm = RBM(500, n_iter=60, sampler=PCD(10), random_state=0).fit(train)
rbm.save(sys.argv[2])
for method in ("ais", "reverse_ais"):
    scores = rbm.log_likelihood(test, method, n_steps=32_000)
    print(f"{method}: {scores.mean():.2f} nats a row, error {scores.error:.2f}", flush=True)
