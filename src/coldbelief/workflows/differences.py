"""The command that compares two finished runs."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from coldbelief.errors import InputError
from coldbelief.metrics.intervals import N_RESAMPLES
from coldbelief.report import page
from coldbelief.studies.differences import FinishedRun, compare_runs
from coldbelief.tasks.recipe import Recipe
from coldbelief.workflows.run_folder import studying, write_outputs
from coldbelief.workflows.spreadsheet import read_csv

_COLUMNS = ("path", "status", "split", "fold", "group")


def diff(run_a: str | Path, run_b: str | Path, out: str | Path, recipe: Recipe | None = None) -> dict[str, Any]:
    """Compare two runs on the cases that both tested, with paired intervals for the first minus the second.

    Of the recipe, only ``positive``, ``merge`` and the ``seed`` of the bootstrap count.
    """
    runs = _read_run(Path(run_a)), _read_run(Path(run_b))
    with studying(out, recipe) as (_, recipe):
        metrics, cases = compare_runs(*runs, recipe)
        report = page.render("difference.html", m=metrics, n_resamples=N_RESAMPLES)
        write_outputs(Path(out), {"cases.csv": cases}, {}, report, metrics)
    return metrics


def _read_run(folder: Path) -> FinishedRun:
    try:
        metrics = json.loads((folder / "metrics.json").read_bytes())
        inputs = _first_repeat(folder / "predictions.csv")
        patients = _first_repeat(folder / "patients.csv") if (folder / "patients.csv").exists() else None
        is_whole = "test" in metrics and "split" in metrics and set(_COLUMNS) <= set(inputs)
    except (OSError, ValueError, TypeError):
        is_whole = False
    if not is_whole:
        raise InputError(
            f"{folder} has no test results. Name a folder that train, crossval, evaluate or adapt wrote, with its "
            "metrics.json and predictions.csv."
        )
    return FinishedRun(str(folder), metrics, inputs, patients)


def _first_repeat(path: Path) -> pd.DataFrame:
    table = read_csv(path)
    return table[table["repeat"] == "0"] if "repeat" in table else table
