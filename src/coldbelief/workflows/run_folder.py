"""The folder that a command writes its results into."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd
import torch

from coldbelief.errors import InputError
from coldbelief.estimators.loading import MODEL_FILE, load
from coldbelief.files import write_atomically
from coldbelief.learning.checkpoint import read_tensors, write_tensors
from coldbelief.report import figures, page
from coldbelief.studies.baseline import LinearBaseline
from coldbelief.studies.fitting import Fitted
from coldbelief.studies.metrics import N_RESAMPLES
from coldbelief.studies.results import Result
from coldbelief.workflows.spreadsheet import write_csv

_COMPANION_FILE = "baseline.safetensors"
_OUTPUTS = (MODEL_FILE, _COMPANION_FILE, "metrics.json", "predictions.csv", "trials.csv", "report.html", "figures")
_WORK = ".unfinished"


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Hold the folder for one command, and give a place for its checkpoints, which success removes.

    ``metrics.json`` is written last and marks a finished run. Other outputs may be replaced only if this
    command began to write them and was interrupted.
    """
    work, existed = folder / _WORK, folder.exists()
    if existed and not folder.is_dir():
        raise InputError(f"{folder} is a file; --out needs a folder.")
    _refuse_results(folder)
    work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"Another coldbelief command is working in {folder}.") from error
    finished = False
    try:
        _refuse_results(folder)
        yield work
        finished = True
    finally:
        keep = not finished and any(path.name != "lock" for path in work.iterdir())
        lock.release()
        if not keep:
            shutil.rmtree(work, ignore_errors=True)
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # succeeds only if a refusal left it empty


def _refuse_results(folder: Path) -> None:
    protected = ["metrics.json"] if (folder / _WORK / "writing").exists() else _OUTPUTS
    if found := [name for name in protected if (folder / name).exists()]:
        raise InputError(f"{folder} already holds results ({', '.join(found)}). Choose another --out, or remove it.")


def write_outputs(
    folder: Path, tables: dict[str, pd.DataFrame], drawn: dict[str, str], report: str, metrics: dict
) -> None:
    (folder / _WORK / "writing").touch()
    for name, table in tables.items():
        write_csv(folder / name, table)
    for name, svg in drawn.items():
        write_atomically(folder / "figures" / f"{name}.svg", svg)
    write_atomically(folder / "report.html", report.encode(errors="backslashreplace"))
    write_atomically(folder / "metrics.json", json.dumps({**metrics, "versions": page.versions()}, indent=1) + "\n")


def write_result(folder: Path, result: Result, fitted: Fitted | None, note: str = "") -> None:
    (folder / _WORK / "writing").touch()
    if fitted:
        fitted.model.save(folder / MODEL_FILE)
        assert fitted.baseline
        arrays = {**asdict(fitted.baseline), "seen": fitted.seen, "seen_groups": fitted.seen_groups}
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        write_tensors(folder / _COMPANION_FILE, tensors, {"positive": fitted.positive or ""})
    drawn = figures.draw_all(result)
    report = page.render("classification.html", result=result, figures=drawn, note=note, n_resamples=N_RESAMPLES)
    write_outputs(folder, {"predictions.csv": result.predictions}, drawn, report, result.metrics)


def read_fitted(run: Path) -> Fitted:
    """A run's model, with its baseline and the digests of what it saw. A bare model file has neither."""
    model, companion = load(run), run / _COMPANION_FILE
    if not companion.is_file():
        return Fitted(model, None, np.empty(0), np.empty(0), None)
    with read_tensors(companion, "baseline") as (tensors, metadata):
        weights, bias, seen, groups = (tensors[name].numpy() for name in ("weights", "bias", "seen", "seen_groups"))
        return Fitted(model, LinearBaseline(weights, bias), seen, groups, metadata["positive"] or None)


def read_tuned(folder: Path, seed: int, test_fold: int | None) -> dict[str, Any]:
    """The settings that ``tune`` found. On another split, its validation rows would be among the test rows."""
    try:
        found = json.loads((folder / "metrics.json" if folder.is_dir() else folder).read_bytes())
        settings = {name: float(found["settings"][name]) for name in ("learning_rate", "weight_decay")}
        split = found["seed"], found["test_fold"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder} does not hold the result of coldbelief tune.") from error
    if split[1] != test_fold or (test_fold is None and split[0] != seed):
        wanted = f"--seed {split[0]} and no --test-fold" if split[1] is None else f"--test-fold {split[1]}"
        raise InputError(f"{folder} was tuned on another split, which would leak into the test data. Use {wanted}.")
    return settings
