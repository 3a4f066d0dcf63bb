"""Tile features of TCGA's lung slides, through the command line: python benchmarks/cohorts.py FOLDER [PART...]

FOLDER holds slides.csv, published_splits.csv and the bags. The parts are all, quarter, twentieth, sites and survival.
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

from coldbelief.cli import app

SHARES = {"all": 1, "quarter": 0.25, "twentieth": 0.05}


def run(*words):
    """Run a command into a new folder, and return its metrics and its predictions."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        app([*map(str, words), "--out", f"{folder}/run"], standalone_mode=False)
        return json.loads(Path(folder, "run/metrics.json").read_text()), pd.read_csv(f"{folder}/run/predictions.csv")


def figures(metrics, key):
    baselines = {name: scores[key] for name, scores in metrics["baselines"].items()}
    return {"model": metrics["test"][key], **baselines, "declined": metrics["declined"]["share"]}


def published(folder, share):
    """With a share of the labels, that share of the training patients keep theirs, and validation comes out of it."""
    slides = pd.read_csv(folder / "slides.csv", dtype=str).merge(pd.read_csv(folder / "published_splits.csv"))
    slides["path"] = [folder.resolve() / path for path in slides["path"]]
    for number in range(10):
        table = slides.assign(split=slides[f"split{number}"]).dropna(subset="split")
        n_a_class = round(share * table["patient"][table["split"] == "train"].nunique() / 2)
        options = ["--labelled-groups", n_a_class] if share < 1 else []
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            table[["path", "patient", "label", "split"]].to_csv(file.name, index=False)
            yield figures(run("train", file.name, "--seed", number, *options)[0], "auc")


def sites(folder):
    """The AUC of all folds together is the report's. The model's mean within folds stands beside it."""
    for seed in range(3):
        metrics, predictions = run("crossval", folder / "slides.csv", "--split-by", "site", "--seed", seed)
        within = [roc_auc_score(fold["label"], fold["p_LUSC"]) for _, fold in predictions.groupby("fold")]
        yield figures(metrics, "auc") | {"model within folds": sum(within) / len(within)}


def survival(folder):
    outcome = ["--time", "months", "--event", "dead", "--where", "label=LUAD"]
    metrics, _ = run("crossval", folder / "slides.csv", *outcome, "--repeats", 3)
    yield figures(metrics, "c_index") | {"fits with networks": metrics["n_with_networks"]}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for part in sys.argv[2:] or [*SHARES, "sites", "survival"]:
        started = time.process_time()
        rows = (
            published(folder, SHARES[part]) if part in SHARES else {"sites": sites, "survival": survival}[part](folder)
        )
        results = pd.DataFrame(rows)
        print(f"{part}, in {time.process_time() - started:.0f} CPU seconds:", flush=True)
        print(pd.concat([results, results.mean().to_frame("mean").T]).round(4).to_string(), flush=True)
