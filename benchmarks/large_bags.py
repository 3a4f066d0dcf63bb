"""Training on large generated bags: python benchmarks/large_bags.py FOLDER [N_BAGS]

It writes N_BAGS files (300 by default, 6 GB) of 10,000 tiles of 1,024 half floats into FOLDER, in TRIDENT's form.
"""

import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import torch
from common import command
from torch import nn

from coldbelief import DBNClassifier
from coldbelief.data.bags import feature_files
from coldbelief.learning.bags import CaseBags
from coldbelief.progress import listening
from coldbelief.sequences import Cases

N_TILES, WIDTH, TILES_A_STEP, N_TIMED_BAGS = 10_000, 1024, 1024, 80


def write_bags(folder, n_bags):
    """Each bag draws from one pool of tiles. In every other bag, one tile in fifty is shifted."""
    rng = np.random.default_rng(0)
    pool = rng.standard_normal((4 * N_TILES, WIDTH), np.float32).astype(np.float16)
    table = pd.DataFrame({"path": [f"{number}.h5" for number in range(n_bags)], "patient": range(n_bags)})
    table["label"] = np.where(table["patient"] % 2, "tumour", "benign")
    folder.mkdir(parents=True, exist_ok=True)
    for name, label in zip(table["path"], table["label"], strict=True):
        tiles = pool[rng.integers(len(pool), size=N_TILES)]
        tiles[: N_TILES // 50 * (label == "tumour"), :32] += 1
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("features", data=tiles, chunks=(1, WIDTH))
    table.to_csv(folder / "slides.csv", index=False)
    return table


class GatedAttention(nn.Module):
    """Ilse's model. CLAM's small size has 512 hidden units and 256 gates."""

    def __init__(self, n_hidden, n_gates):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(WIDTH, n_hidden), nn.ReLU())
        self.values, self.gates = nn.Linear(n_hidden, n_gates), nn.Linear(n_hidden, n_gates)
        self.attention, self.head = nn.Linear(n_gates, 1), nn.Linear(n_hidden, 2)

    def forward(self, tiles):
        hidden = self.hidden(tiles)
        weights = self.attention(self.values(hidden).tanh() * self.gates(hidden).sigmoid()).softmax(0)
        return self.head(weights.T @ hidden)


def plain_epoch(paths, labels, sizes):
    """Return the CPU seconds of an epoch of one bag a step, in all and without the reading of files."""
    model, rng, reading = GatedAttention(*sizes), np.random.default_rng(0), 0.0
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    started = time.process_time()
    for path, label in zip(paths, labels, strict=True):
        before = time.process_time()
        with h5py.File(path) as file:
            tiles = torch.from_numpy(file["features"][np.sort(rng.choice(N_TILES, TILES_A_STEP, replace=False))])
        reading += time.process_time() - before
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(tiles.float()), torch.tensor([label])).backward()
        optimiser.step()
    seconds = time.process_time() - started
    return seconds, seconds - reading


def own_epoch(paths, labels):
    """Return the CPU seconds of an epoch of fine-tuning, with its reading. Each bag shows as many tiles as above."""
    times = []
    head = DBNClassifier((96,), attention="learned", sampler="none", max_epochs=3, validation_fraction=0)
    with listening(lambda task, done, total: task == "Fine-tuning" and times.append(time.process_time())):
        head.fit(CaseBags(Cases(feature_files(paths))), labels)
    return (times[-1] - times[0]) / 3


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    table = write_bags(folder, int(sys.argv[2]) if sys.argv[2:] else 300)
    paths, labels = [folder / name for name in table["path"][:N_TIMED_BAGS]], np.arange(N_TIMED_BAGS) % 2
    own = own_epoch(paths, labels)
    for sizes in ((512, 256), (128, 64)):
        whole, computing = plain_epoch(paths, labels, sizes)
        print(f"An epoch, against {sizes}: {whole / own:.1f}x, and {computing / own:.1f}x if its reading were free")
    seconds, gigabytes = command("train", folder / "slides.csv", "--out", folder / "run")
    print(f"train: {seconds:.0f} s, {gigabytes:.2f} GB at the peak")
