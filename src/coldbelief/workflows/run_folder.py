"""The folder that a command writes its results into."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from coldbelief.errors import InputError
from coldbelief.estimators.loading import MODEL_FILE, load
from coldbelief.files import write_atomically
from coldbelief.learning.checkpoint import nest, read_tensors, unnest, write_tensors
from coldbelief.report import figures, page, survival
from coldbelief.studies.baseline import LinearBaseline
from coldbelief.studies.cox_baselines import CoxBaseline
from coldbelief.studies.fitting import Fitted
from coldbelief.studies.metrics import N_RESAMPLES
from coldbelief.studies.predictions import is_survival
from coldbelief.studies.recipe import Recipe
from coldbelief.studies.results import Result
from coldbelief.workflows.claims import LEDGER, begin_writing, claim
from coldbelief.workflows.spreadsheet import write_csv

_COMPANION_FILE = "baseline.safetensors"


@contextmanager
def studying(folder: str | Path, recipe: Recipe | None) -> Iterator[tuple[Path, Recipe]]:
    """A claimed folder's place for checkpoints, and the recipe with a budget of chip time that all jobs share."""
    with claim(Path(folder)) as work:
        yield work, replace(recipe or Recipe(), ledger=work / LEDGER)


def write_outputs(
    folder: Path, tables: dict[str, pd.DataFrame], drawn: dict[str, str], report: str, metrics: dict
) -> None:
    begin_writing(folder)
    for name, table in tables.items():
        write_csv(folder / name, table)
    for name, svg in drawn.items():
        write_atomically(folder / "figures" / f"{name}.svg", svg)
    write_atomically(folder / "report.html", report.encode(errors="backslashreplace"))
    write_atomically(folder / "metrics.json", json.dumps({**metrics, "versions": page.versions()}, indent=1) + "\n")


def write_result(folder: Path, result: Result, fitted: Fitted | None, note: str = "") -> None:
    begin_writing(folder)
    if fitted:
        fitted.model.save(folder / MODEL_FILE)
        seen = {"inputs": fitted.seen, "groups": fitted.seen_groups, "fingerprints": fitted.fingerprints}
        groups = {"seen": seen, **{name: asdict(baseline) for name, baseline in fitted.baselines.items()}}
        tensors = {
            group: {name: torch.tensor(array) for name, array in arrays.items() if array is not None}
            for group, arrays in groups.items()
        }
        description = json.dumps({"positive": fitted.positive, "baselines": list(fitted.baselines)})
        write_tensors(folder / _COMPANION_FILE, nest(**tensors), {"coldbelief": description})
    if is_survival(result.model):
        template, drawn = "survival.html", survival.draw_all(result.metrics, result.model.pretraining_)
    else:
        template, drawn = "classification.html", figures.draw_all(result)
    report = page.render(template, result=result, figures=drawn, note=note, n_resamples=N_RESAMPLES)
    write_outputs(folder, result.tables, drawn, report, result.metrics)


def read_fitted(run: Path) -> Fitted:
    """A run's model, with its baselines and the digests of what it saw. A bare model file has neither."""
    model, companion = load(run), (run if run.is_dir() else run.parent) / _COMPANION_FILE
    if not companion.is_file() or not (run.is_dir() or run.name == MODEL_FILE):
        return Fitted(model, {}, np.empty(0), np.empty(0), None)
    with read_tensors(companion, "baseline") as (tensors, metadata):
        description, kind = json.loads(metadata["coldbelief"]), CoxBaseline if is_survival(model) else LinearBaseline
        seen, *arrays = (
            {name: tensor.numpy() for name, tensor in unnest(tensors, group).items()}
            for group in ("seen", *description["baselines"])
        )
        baselines = {name: kind(**own) for name, own in zip(description["baselines"], arrays, strict=True)}
        return Fitted(
            model, baselines, seen["inputs"], seen["groups"], description["positive"], seen.get("fingerprints")
        )


def read_tuned(folder: Path, seed: int, test_fold: int | None) -> tuple[dict[str, Any], list[int]]:
    """The settings that ``tune`` found, and the groups that it used. Those must not become test data."""
    try:
        found = json.loads((folder / "metrics.json" if folder.is_dir() else folder).read_bytes())
        settings = {name: float(found["settings"][name]) for name in ("learning_rate", "weight_decay")}
        split, groups = (found["seed"], found["test_fold"]), found["groups"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} does not hold the result of coldbelief tune.") from error
    if split[1] != test_fold or (test_fold is None and split[0] != seed):
        wanted = f"--seed {split[0]} and no --test-fold" if split[1] is None else f"--test-fold {split[1]}"
        raise InputError(f"{folder} was tuned on another split, which would leak into the test data. Use {wanted}.")
    return settings, groups
