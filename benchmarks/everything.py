"""Time and peak memory of every command and estimator method. Usage: everything.py images.csv FOLDER [USUAL [EPOCHS]]

Each runs on a small input with empty caches (cold), on it again (warm), and on ten times USUAL images (by default
300) or twenty rows for each of those. Images beyond the table's are copies with new pixels. Commands include their
start-up; an estimator's methods run in turn in one new process, whose peak they share. `reproduce` has paper.py.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import command, timed
from PIL import Image

SMALL = 60


def rows_of(count):
    rng = np.random.default_rng(0)
    X = rng.random((20 * count, 36)) < rng.random((20 * count, 1))
    return (
        X.astype(np.float32),
        X[:, :9].sum(axis=1) > 4,
        np.c_[rng.exponential(np.exp(-X[:, 0] * 1.0)), X[:, 1] | X[:, 2]],
    )


def time_methods(name, count, table):
    import coldbelief

    (X, y, outcome), frame = rows_of(count), pd.read_csv(table)
    if name in ("ConvDBNClassifier", "TileDBN"):
        from coldbelief.data.images import ImageFiles

        X, y = ImageFiles([Path(path) for path in frame["path"]]), frame["label"]
    classifier = {"fit": (X, y), "predict": (X,), "predict_proba": (X,)}
    machine = {
        "fit": (X,),
        "partial_fit": (X,),
        "gibbs": (X,),
        "sample": (len(X),),
        "log_partition": (),
        "log_likelihood": (X,),
    }
    model, calls = {
        "RBM": lambda: (coldbelief.RBM(36, n_iter=5), machine | {"transform": (X,), "score_samples": (X,)}),
        "BoltzmannMachine": lambda: (coldbelief.BoltzmannMachine(n_iter=5), machine),
        "NBMF": lambda: (coldbelief.NBMF(max_iter=2), {"fit": (X,), "transform": (X,)}),
        "DBNClassifier": lambda: (coldbelief.DBNClassifier(max_epochs=EPOCHS), classifier | {"sample": (len(X),)}),
        "DBNSurvival": lambda: (
            coldbelief.DBNSurvival(max_epochs=EPOCHS),
            {"fit": (X, outcome), "predict": (X,), "predict_survival": (X, [1]), "score": (X, outcome)},
        ),
        "ConvDBNClassifier": lambda: (coldbelief.ConvDBNClassifier(max_epochs=EPOCHS, pretrain_updates=10), classifier),
        "TileDBN": lambda: (
            coldbelief.TileDBN(coldbelief.DBNClassifier(max_epochs=EPOCHS), pretrain_updates=10),
            classifier,
        ),
    }[name]()
    file = table.with_name("model.safetensors")
    seconds = {
        method: timed(getattr(model, method), *arguments)[0]
        for method, arguments in (calls | {"save": (file,)}).items()
    }
    seconds["load"] = timed(coldbelief.load, file)[0]
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6]))


def write_inputs(folder, count):
    folder.mkdir(parents=True)
    source = pd.read_csv(TABLE).sample(frac=1, random_state=0)
    chosen = source.iloc[np.arange(count) % len(source)].reset_index(drop=True)
    chosen["path"] = [TABLE.resolve().parent / path for path in chosen["path"]]
    for row in range(len(source), count):
        Image.open(chosen["path"][row]).save(folder / f"{row}.jpg", quality=95 - row // len(source))
        chosen.loc[row, "path"] = folder.resolve() / f"{row}.jpg"
    chosen[["path", "label", "group"]].to_csv(folder / "images.csv", index=False)
    X, y, outcome = rows_of(count)
    features = pd.DataFrame(X).add_prefix("x")
    features.assign(label=y, time=outcome[:, 0], event=outcome[:, 1]).to_csv(folder / "rows.csv", index=False)


def measure(folder, count):
    images, rows, quick = (
        folder / "images.csv",
        [folder / "rows.csv", "--features", "x*"],
        ["--epochs", EPOCHS, "--pretrain-updates", 10],
    )
    outcome = ["--time", "time", "--event", "event"]
    commands = {
        "train": ["train", images, *quick],
        "predict": ["predict", folder / "train", images],
        "evaluate": ["evaluate", folder / "train", images],
        "crossval, features": ["crossval", *rows, *quick],
        "crossval, survival": ["crossval", *rows, *outcome, *quick],
        "tune, features": ["tune", *rows, *quick, "--sampler", "cd", "--layers", 8],
        "compare, features": ["compare", *rows, *quick, "--seeds", 2],
    }
    found = {name: command(*words, "--out", folder / name) for name, words in commands.items() if name.startswith(ONLY)}
    for name in ("RBM", "BoltzmannMachine", "NBMF", "DBNClassifier", "DBNSurvival", "ConvDBNClassifier", "TileDBN"):
        if name.startswith(ONLY):
            shutil.rmtree(Path(os.environ["COLDBELIEF_CACHE"], "tiles"), ignore_errors=True)
            words = [sys.executable, __file__, "--methods", name, str(count), str(EPOCHS), images]
            seconds, peak = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
            found |= {f"{name}.{method}": (value, peak) for method, value in seconds.items()}
    return {name: f"{seconds:.2f} s, {peak:.2f} GB" for name, (seconds, peak) in found.items()}


if sys.argv[1] == "--methods":
    EPOCHS = int(sys.argv[4])
    time_methods(sys.argv[2], int(sys.argv[3]), Path(sys.argv[5]))
else:
    TABLE, FOLDER = Path(sys.argv[1]), Path(sys.argv[2])
    USUAL, EPOCHS = map(int, [*sys.argv[3:], *[300, 2][len(sys.argv) - 3 :]])
    ONLY = tuple(os.environ.get("ONLY", "").split(","))  # beginnings of names, to run only some
    os.environ |= {"NUMBA_CACHE_DIR": str(FOLDER / "numba"), "COLDBELIEF_CACHE": str(FOLDER / "cache")}
    sizes, columns = {"cold": SMALL, "warm": SMALL, "usual": USUAL, "ten times": 10 * USUAL}, {}
    for column, count in sizes.items():
        write_inputs(FOLDER / column, count)
        columns[column] = measure(FOLDER / column, count)
    print(pd.DataFrame(columns).to_string())
