"""DBNClassifier on MNIST's test set, from few labels and 20,000 unlabelled rows, over five draws.

Usage: few_labels.py MNIST_DIR grey|6x6 N_LABELS SAMPLER...

Each SAMPLER is tried with self-training and without.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import mnist

from coldbelief import DBNClassifier

(X, y), test = mnist(Path(sys.argv[1]), sys.argv[2])
layers = {"hidden_layer_sizes": (36, 36)} if sys.argv[2] == "6x6" else {}
for name in sys.argv[4:]:
    scores = {True: [], False: []}
    for draw in range(5):
        order = np.random.default_rng(draw).permutation(len(X))
        unlabelled, rest = order[:20_000], order[20_000:]
        chosen = np.concatenate([rest[y[rest] == digit][: int(sys.argv[3]) // 10] for digit in range(10)])
        with tempfile.TemporaryDirectory() as folder:  # so that both fits share their first stages
            for self_training, found in scores.items():
                model = DBNClassifier(**layers, sampler=name, self_training=self_training, random_state=draw)
                model.fit(X[chosen], y[chosen], X_unlabelled=X[unlabelled], checkpoint=folder)
                found.append(100 * model.score(*test))
    for self_training, found in scores.items():
        print(f"{name}, {self_training=}: {np.mean(found):.1f}%, from {np.round(found, 1)}", flush=True)
