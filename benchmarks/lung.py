"""Wall time and peak memory of the main commands, start-up included. Usage: lung.py images.csv FOLDER"""

import sys
from pathlib import Path

import pandas as pd
from common import command, process

table, folder = Path(sys.argv[1]), Path(sys.argv[2])
one, run = table.parent / pd.read_csv(table)["path"][0], folder / "run"
commands = {
    "train": ["train", table, "--test-fold", 0, "--mpp", 0.5, "--out", run],
    "predict, all": ["predict", run, table, "--out", folder / "all.csv"],
    "demo": ["demo", "--out", folder / "demo"],
}
for name, words in commands.items():
    print("{}: {:.1f} s, {:.2f} GB".format(name, *command(*words)), flush=True)

for words, imports in [
    (["--help"], "typer, rich"),
    (["predict", run, one, "--out", folder / "one.csv"], "torch, sklearn.base"),
]:
    rounds = [(command(*words)[0], process(sys.executable, "-c", f"import {imports}")[0]) for _ in range(5)]
    ours, floor = map(min, zip(*rounds, strict=True))
    print(f"{words[0]}: {ours:.2f} s, {ours / floor:.2f}x import {imports}")
