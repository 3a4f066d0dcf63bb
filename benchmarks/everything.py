"""Seconds and peak gigabytes of every command and estimator method, by the size of their input.

Each runs on 60 images with empty caches (cold), on them again (warm), on the usual number, and on ten times that.
Tables have twenty rows for each image. Images beyond the table's are copies with new pixels. Commands include their
start-up; an estimator's methods run in one new process, whose peak they share. paper.py times `reproduce`.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import command, process
from PIL import Image

ESTIMATORS = "RBM BernoulliRBM BoltzmannMachine NBMF DBNClassifier MLPClassifier DBNSurvival ConvDBNClassifier TileDBN"


def commands(folder):
    """Those that train many times over do so briefly."""
    images, rows = folder / "images.csv", [folder / "rows.csv", "--features", "x*"]
    brief = ["--epochs", 2, "--pretrain-updates", 10]
    return {
        "demo": ["demo"],
        "train": ["train", images],
        "predict": ["predict", folder / "train", images],
        "evaluate": ["evaluate", folder / "train", images],
        "ungrouped-train": ["train", folder / "ungrouped.csv", *brief],
        "crossval": ["crossval", images, "--folds", 2, *brief],
        "features-train": ["train", *rows],
        "features-predict": ["predict", folder / "features-train", folder / "rows.csv"],
        "survival-train": ["train", *rows, "--time", "time", "--event", "event"],
        "tune": ["tune", *rows, *brief, "--layers", 16],
        "compare": ["compare", *rows, *brief, "--seeds", 2],
    }


def write_inputs(table, folder, count):
    folder.mkdir(parents=True)
    source = pd.read_csv(table)
    source = source.iloc[source.groupby("label")["group"].rank("dense").argsort(kind="stable")]
    chosen = source.iloc[np.arange(count) % len(source)].reset_index(drop=True)
    chosen["path"] = [table.resolve().parent / path for path in chosen["path"]]
    for row in range(len(source), count):
        Image.open(chosen["path"][row]).save(folder / f"{row}.jpg", quality=95 - row // len(source))
        chosen.loc[row, "path"] = folder.resolve() / f"{row}.jpg"
    chosen[["path", "label", "group"]].to_csv(folder / "images.csv", index=False)
    chosen[["path", "label"]].to_csv(folder / "ungrouped.csv", index=False)

    rng = np.random.default_rng(0)
    X = (rng.random((20 * count, 36)) < rng.random((20 * count, 1))).astype(int)
    known = {"label": X[:, :9].sum(axis=1) > 4, "time": rng.exponential(np.exp(-X[:, 0])), "event": X[:, 1] | X[:, 2]}
    pd.DataFrame(X).add_prefix("x").assign(**known).to_csv(folder / "rows.csv", index=False)


def measure(name, folder):
    """Each has caches of its own, so that its first run is cold. Tile features are never kept."""
    caches = folder.parent / "caches" / name
    shutil.rmtree(caches / "tiles", ignore_errors=True)
    os.environ |= {"NUMBA_CACHE_DIR": str(caches / "numba"), "COLDBELIEF_CACHE": str(caches)}
    if words := commands(folder).get(name):
        return {name: command(*words, "--out", folder / (f"{name}.csv" if "predict" in name else name))}
    _, peak = process(sys.executable, Path(__file__).with_name("estimator_methods.py"), name, folder)
    seconds = json.loads((folder / "seconds.json").read_text())
    return {f"{name}.{method}": (value, peak) for method, value in seconds.items()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", type=Path, help="of images, with path, label and group")
parser.add_argument("folder", type=Path, help="a new one, for inputs and results")
parser.add_argument("--usual", type=int, default=300, help="the usual number of images")
parser.add_argument("--only", nargs="+", default=[*commands(Path()), *ESTIMATORS.split(), "Pillow"])
options = parser.parse_args()

sizes = {"cold": 60, "warm": 60, "usual": options.usual, "tenfold": 10 * options.usual}
for column, count in sizes.items():
    write_inputs(options.table, options.folder / column, count)
print(f"{'':34}" + "".join(f"{column:>18}" for column in [*sizes, "growth"]))
for name in options.only:
    columns = [measure(name, options.folder / column) for column in list(sizes)[: 2 if name == "demo" else None]]
    for row in columns[0]:
        cells = [f"{column[row][0]:.3f} s {column[row][1]:.2f} GB" for column in columns]
        if len(columns) == len(sizes):
            cells.append("{:.1f}x {:.2f}x".format(*np.divide(columns[-1][row], columns[-2][row])))
        print(f"{row:34}" + "".join(f"{cell:>18}" for cell in cells), flush=True)
