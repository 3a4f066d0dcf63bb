"""The commands that fill a run folder, for whole scans and a table of their nodules."""

from pathlib import Path
from typing import Any

from coldbelief.data.ct import PatchCut
from coldbelief.data.ct.annotations import read_annotations
from coldbelief.data.dataset import Columns
from coldbelief.errors import InputError
from coldbelief.metrics.froc import RATES
from coldbelief.metrics.intervals import N_RESAMPLES
from coldbelief.report import detection_figures, page
from coldbelief.studies import scans
from coldbelief.studies.fitting import Fitted
from coldbelief.studies.scan_results import ScanResult
from coldbelief.tasks.recipe import Recipe
from coldbelief.workflows.destination import begin_writing
from coldbelief.workflows.run_folder import studying, write_fitted, write_outputs


def train(
    data: Path, out: Path, recipe: Recipe | None, columns: Columns, test_fold: int | None, tuned: str | Path | None
) -> dict[str, Any]:
    if tuned is not None:
        raise InputError(f"--tuned does not apply to {data}, which lists the nodules of whole scans.")
    with studying(out, recipe) as (work, recipe):
        cut = PatchCut.asked(columns.window, columns.spacing)
        return _write(out, *scans.train_and_test(read_annotations(data, columns), cut, recipe, test_fold, work))


def crossval(
    data: Path, out: Path, recipe: Recipe | None, columns: Columns, folds: int | None, repeats: int, refit: bool
) -> dict[str, Any]:
    if repeats > 1:
        raise InputError(f"--repeats does not apply to {data}, which lists the nodules of whole scans.")
    with studying(out, recipe) as (work, recipe):
        cut = PatchCut.asked(columns.window, columns.spacing)
        return _write(out, *scans.cross_validate(read_annotations(data, columns), cut, recipe, folds, refit, work))


def evaluate(fitted: Fitted, data: Path, out: Path, recipe: Recipe | None, columns: Columns) -> dict[str, Any]:
    with studying(out, recipe) as (work, recipe):
        return _write(out, scans.evaluate(read_annotations(data, columns), fitted, recipe, work), None)


def _write(folder: Path, result: ScanResult, fitted: Fitted | None) -> dict[str, Any]:
    begin_writing(folder)
    if fitted:
        write_fitted(folder, fitted)
    figures = detection_figures.draw_all(result)
    report = page.render("detection.html", result=result, figures=figures, rates=RATES, n_resamples=N_RESAMPLES)
    write_outputs(folder, result.tables, figures, report, result.metrics)
    return result.metrics
