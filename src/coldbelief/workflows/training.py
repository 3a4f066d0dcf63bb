"""The commands that fill a run folder. Each returns what it wrote to ``metrics.json``."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from coldbelief.data.dataset import Columns
from coldbelief.data.generated import write_tissue
from coldbelief.data.sources import read_dataset
from coldbelief.studies import holdout
from coldbelief.studies.crossval import cross_validate
from coldbelief.studies.recipe import Recipe
from coldbelief.workflows.run_folder import claim, read_fitted, read_tuned, write_result

_DEMO_NOTE = "The images are generated: they imitate stained tissue and show no real disease."


def train(
    data: str | Path,
    out: str | Path,
    recipe: Recipe | None = None,
    columns: Columns | None = None,
    *,
    test_fold: int | None = None,
    tuned: str | Path | None = None,
) -> dict[str, Any]:
    """Train a model, and test it on groups that it never saw. The same call resumes an interrupted one."""
    recipe = recipe or Recipe()
    if tuned is not None:
        recipe = replace(recipe, **read_tuned(Path(tuned), recipe.seed, test_fold))
    with claim(Path(out)) as work:
        dataset = read_dataset(Path(data), columns or Columns())
        result, fitted = holdout.train_and_test(dataset, recipe, test_fold, work)
        write_result(Path(out), result, fitted)
    return result.metrics


def crossval(
    data: str | Path,
    out: str | Path,
    recipe: Recipe | None = None,
    columns: Columns | None = None,
    *,
    folds: int | None = None,
    repeats: int = 1,
    refit: bool = False,
    jobs: int = 1,
) -> dict[str, Any]:
    """Cross-validate. With ``refit``, also train on all of the data and save that model."""
    with claim(Path(out)) as work:
        dataset = read_dataset(Path(data), columns or Columns())
        result, fitted = cross_validate(
            dataset, recipe or Recipe(), n_folds=folds, n_repeats=repeats, refit=refit, n_jobs=jobs, checkpoint=work
        )
        write_result(Path(out), result, fitted)
    return result.metrics


def evaluate(
    run: str | Path,
    data: str | Path,
    out: str | Path,
    columns: Columns | None = None,
    *,
    positive: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Score a trained model on labelled data, leaving out whatever it was trained on."""
    with claim(Path(out)):
        fitted = read_fitted(Path(run))
        dataset = read_dataset(Path(data), columns or Columns(), list(getattr(fitted.model, "feature_names_in_", [])))
        result = holdout.evaluate(dataset, fitted, positive, seed)
        write_result(Path(out), result, None)
    return result.metrics


def demo(out: str | Path) -> dict[str, Any]:
    """The main job on generated tissue, which is left in the run folder to try other commands on."""
    with claim(Path(out)) as work:
        table = write_tissue(Path(out, "generated-tissue"), n_patients=24, per_patient=4, size=96, seed=0)
        dataset = read_dataset(table, Columns())
        result, fitted = holdout.train_and_test(dataset, Recipe(pretrain_updates=50), checkpoint=work)
        result.metrics["data"] = "generated tissue"
        write_result(Path(out), result, fitted, _DEMO_NOTE)
    return result.metrics
