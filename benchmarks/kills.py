"""Kill commands at random moments, run them again, and compare every file. Usage: kills.py FOLDER [KILLS]"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
from common import command, timed
from sklearn.datasets import load_wine

from coldbelief.data.generated import write_tissue

folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
n_kills = int(sys.argv[2]) if sys.argv[2:] else 20
images, small = write_tissue(folder / "tissue", 8, 4, 48, 0), ["--layers", "8,12", "--pretrain-updates", 40]
load_wine(as_frame=True).frame.rename(columns={"target": "label"}).to_csv(folder / "wine.csv", index=False)
COMMANDS = {
    "train": ["train", images, *small],
    "crossval": ["crossval", images, *small, "--folds", 3, "--epochs", 8],
    "tune": ["tune", folder / "wine.csv", "--layers", 8, "--pretrain-updates", 5, "--epochs", 10],
    "predict": ["predict", folder / "train-whole", *[images] * 40],
}
READERS = {
    ".json": lambda path: json.loads(path.read_text()),
    ".csv": pd.read_csv,
    ".safetensors": safetensors.numpy.load_file,
}
# Checkpoints are written every 10 s; in these short runs, they must be written more often to be caught at it.
OFTEN = """
from coldbelief import cli
from coldbelief.learning import checkpoint
checkpoint.SECONDS_BETWEEN_SAVES = 0.05
cli.main()
"""


def contents(out):
    return {path.relative_to(out): path.read_bytes() for path in out.rglob("*") if path.is_file()}


for name, words in COMMANDS.items():
    whole, killed = folder / f"{name}-whole", folder / f"{name}-killed"
    ending = "out.csv" if name == "predict" else ""
    start_up = timed(subprocess.run, [sys.executable, "-c", "import coldbelief.workflows.prediction"])[0]
    seconds, _ = command(*words, "--out", whole / ending)
    landed = 0
    for _ in range(n_kills // len(COMMANDS)):
        process = subprocess.Popen(
            map(str, [sys.executable, "-c", OFTEN, *words, "--out", killed / ending]), stderr=subprocess.DEVNULL
        )
        time.sleep(start_up + rng.uniform(0.05, 0.3) * (seconds - start_up))
        landed += process.poll() is None
        process.kill()
        process.wait()
        for path in killed.rglob("*"):
            if path.is_file() and path.suffix in READERS:
                READERS[path.suffix](path)
    if not (killed / "metrics.json").exists():
        command(*words, "--out", killed / ending)
    expected, found = contents(whole), contents(killed)
    differing = [str(path) for path in expected.keys() | found.keys() if expected.get(path) != found.get(path)]
    print(
        f"{name}: {landed} kills, no damaged file; of {len(expected)} files, {differing or 'none'} differ", flush=True
    )
