"""Kill commands at random moments, run them again, and compare every file. Usage: kills.py FOLDER [KILLS_OF_EACH]"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
from common import timed
from sklearn.datasets import load_wine

from coldbelief import workflows
from coldbelief.cli import app
from coldbelief.data.generated import write_tissue
from coldbelief.learning import checkpoint

READERS = {
    ".json": lambda path: json.loads(path.read_text()),
    ".csv": pd.read_csv,
    ".safetensors": safetensors.numpy.load_file,
}


def finishes(words, out, seconds=None):
    """In a fork, so that the kills fall in the work and not among the imports."""

    def run():
        sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        app([*map(str, words), "--out", str(out / "out.csv" if words[0] == "predict" else out)])

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), f"{words[0]} ended with status {process.exitcode}"
    return process.exitcode == 0


def contents(out):
    """Every file but the checkpoints. Reading one that is damaged raises an error."""
    files = [path for path in out.rglob("*") if path.is_file()]
    for path in files:
        READERS.get(path.suffix, Path.read_bytes)(path)
    return {path.relative_to(out): path.read_bytes() for path in files if ".unfinished" not in str(path)}


folder, n_kills, rng = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 20, np.random.default_rng(0)
images, small = write_tissue(folder / "tissue", 8, 4, 48, 0), ["--layers", "8,12", "--pretrain-updates", 40]
load_wine(as_frame=True).frame.rename(columns={"target": "label"}).to_csv(folder / "wine.csv", index=False)
commands = [
    ["train", images, *small, "--epochs", 12],
    ["crossval", images, *small, "--folds", 3, "--epochs", 4],
    ["tune", folder / "wine.csv", "--layers", 8, "--pretrain-updates", 20, "--epochs", 5],
    ["predict", folder / "train-whole", *[images] * 12],
]
checkpoint.SECONDS_BETWEEN_SAVES = 0.05  # in runs this short, they would otherwise never be caught saving
for words in commands:
    getattr(workflows, name := words[0])
    seconds, _ = timed(finishes, words, folder / f"{name}-whole")
    expected, n_landed, n_runs = contents(folder / f"{name}-whole"), 0, 0
    while n_landed < n_kills:
        out, n_runs = folder / f"{name}-{n_runs}", n_runs + 1
        started = time.monotonic()
        while not finishes(words, out, rng.uniform(0, 0.7) * seconds if n_landed < n_kills else None):
            n_landed += 1
            if Path("metrics.json") in contents(out):
                break
        seconds = min(seconds, time.monotonic() - started)  # the first run also compiled
        assert contents(out) == expected, f"{out} differs from an uninterrupted run"
    print(f"{name}: {n_landed} kills in {n_runs} runs, whose {len(expected)} files all came out the same", flush=True)
