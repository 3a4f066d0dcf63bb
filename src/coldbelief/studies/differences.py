"""Two finished runs on the cases that both tested."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from coldbelief.data.tables.columns import listed
from coldbelief.errors import InputError
from coldbelief.status import OK
from coldbelief.tasks import task_named
from coldbelief.tasks.predicted import SCORED, Predicted
from coldbelief.tasks.recipe import Recipe

_LEARNED_FROM = ("train", "validation", "unlabelled")
_UNITS = {"group": "group", "block": "held-out value"}


@dataclass(frozen=True)
class FinishedRun:
    """A run's ``metrics.json``, and the first repeat of its ``predictions.csv`` and any ``patients.csv``."""

    name: str
    metrics: dict[str, Any]
    inputs: pd.DataFrame
    patients: pd.DataFrame | None

    @property
    def task(self) -> str:
        return "prognosis" if "horizons" in self.metrics else "diagnosis"

    @property
    def is_cross_validated(self) -> bool:
        return bool(re.match(r"\d+ folds", self.metrics["split"]["description"]))

    def model_of(self, rows: pd.DataFrame) -> pd.Series:
        """Name the model that predicted each of some of the run's rows."""
        return rows["fold"] if self.is_cross_validated else pd.Series("", rows.index)

    def learned_from(self, model: str) -> pd.DataFrame:
        """Return the rows that had a part in one of the run's models."""
        rows = self.inputs
        return rows[rows["fold"] != model] if self.is_cross_validated else rows[rows["split"].isin(_LEARNED_FROM)]


class Difference(NamedTuple):
    """``cases`` sets the two runs' predictions side by side."""

    metrics: dict[str, Any]
    cases: pd.DataFrame


def compare_runs(a: FinishedRun, b: FinishedRun, recipe: Recipe) -> Difference:
    """Score both runs on their common test cases and the same resamples. ``b`` stands as a baseline."""
    if a.task != b.task:
        raise InputError(f"{a.name} is a {a.task} and {b.name} is a {b.task}, so they cannot be compared.")
    a, b = _with_common_names(a, b)
    task = task_named(a.task).for_comparison(a.metrics, b.metrics, recipe)
    rows_a, rows_b = _common(a, b, a.inputs, b.inputs)
    _refuse_leaks(a, b, rows_a.index)
    _refuse_leaks(b, a, rows_a.index)
    unit = a.metrics["split"]["row"]
    if task.pools_images and any(run.patients is not None for run in (a, b)):
        unit = a.metrics["split"].get("group", "group")
        rows_a, rows_b = _common(a, b, *(_by_group(run) for run in (a, b)))

    facts, other_facts = task.read_targets(rows_a), task.read_targets(rows_b)
    if (differs := (facts != other_facts).any(axis=1)).any():
        raise InputError(f"{a.name} and {b.name} give different outcomes for {listed(facts.index[differs], 3)}.")
    # Risks compare only within one model, so cases are ranked among those that share a model in both runs.
    folds = pd.factorize(a.model_of(rows_a) + " " + b.model_of(rows_b))[0]
    facts = facts.assign(group=_joined_groups(rows_a["group"], rows_b["group"]), fold=folds, split=SCORED)
    paired = Predicted(facts, task.read_results(rows_a), {"b": task.read_results(rows_b)})
    paired = task.as_scored({"inputs": paired})["inputs"]
    runs = {"a": _describe(a, rows_a), "b": _describe(b, rows_b)}
    metrics = task.score_pair(paired, recipe.seed) | {
        "measure": {"key": task.headline.key, "title": task.headline.title},
        "runs": runs,
        "unit": unit,
        "seed": recipe.seed,
        "cautions": list(_cautions(a, b, rows_a, rows_b)),
    }
    sides = paired.table.add_suffix("_a"), paired.baselines["b"].add_suffix("_b")
    cases = pd.concat([paired.facts.drop(columns=["split", "fold", "group"]), *sides], axis=1)
    return Difference(metrics, cases.rename_axis("case").reset_index())


def _with_common_names(a: FinishedRun, b: FinishedRun) -> tuple[FinishedRun, FinishedRun]:
    """Index both runs' rows by the first kind of name that tells rows apart and that they have in common.

    Features of one slide from two encoders have other folders, and one patient's rows in two tables other numbers.
    """
    namings: list[Callable[[FinishedRun], pd.Series]] = [
        lambda run: run.inputs["path"],
        lambda run: run.inputs["path"].map(lambda path: path if path.endswith("]") else PurePath(path).stem),
    ]
    if a.metrics["split"]["grouped_by"] and b.metrics["split"]["grouped_by"]:
        # A table's rows are named by their numbers, which another version of it may have changed.
        are_rows = all(run.inputs["path"].str.endswith("]").all() for run in (a, b))
        namings.insert(0 if are_rows else len(namings), lambda run: run.inputs["group"])
    for naming in namings:
        names_a, names_b = naming(a), naming(b)
        if names_a.is_unique and names_b.is_unique and names_a.isin(names_b).any():
            return _indexed(a, names_a), _indexed(b, names_b)
    raise InputError(f"{a.name} and {b.name} have no case in common, by path, by file name or by group.")


def _indexed(run: FinishedRun, names: pd.Series) -> FinishedRun:
    return replace(run, inputs=run.inputs.set_axis(names.to_numpy()))


def _by_group(run: FinishedRun) -> pd.DataFrame:
    rows = run.inputs if run.patients is None else run.patients
    return rows.set_axis(rows["group"].to_numpy())


def _common(a: FinishedRun, b: FinishedRun, rows_a: pd.DataFrame, rows_b: pd.DataFrame) -> tuple[pd.DataFrame, ...]:
    tested_a, tested_b = (rows.index[rows["split"] == SCORED] for rows in (rows_a, rows_b))
    common = tested_a.intersection(tested_b, sort=False)
    if not len(common):
        raise InputError(
            f"{a.name} and {b.name} have no test case in common, so a difference could be that of their splits. "
            "Run both with the same --seed, or the same folds."
        )
    return rows_a.loc[common], rows_b.loc[common]


def _refuse_leaks(strict: FinishedRun, other: FinishedRun, common: pd.Index) -> None:
    """Refuse if the ``other`` run learned from a test case's patient or site, which the ``strict`` one held out."""
    for column, noun in _UNITS.items():
        if column not in strict.inputs:
            continue
        units = strict.inputs[column]
        for model, tested in other.inputs.loc[common].groupby(other.model_of(other.inputs.loc[common])):
            learned = units.reindex(other.learned_from(model).index).dropna()
            own = units[tested.index]
            if len(shared := own[own.isin(learned)]):
                raise InputError(
                    f"These splits make a comparison unfair: {strict.name} kept the {noun} {shared.iloc[0]!r} out of "
                    f"training when it tested it, and {other.name} did not. Run both with the same --group and "
                    "--split-by."
                )


def _joined_groups(first: pd.Series, second: pd.Series) -> np.ndarray:
    """Number the cases so that those which share a group in either run are resampled together."""
    rows, columns = pd.factorize(first)[0], pd.factorize(second)[0] + len(first)
    links = coo_array((np.ones(len(rows)), (rows, columns)), shape=(2 * len(rows),) * 2)
    return connected_components(links, directed=False)[1][rows]


def _describe(run: FinishedRun, common: pd.DataFrame) -> dict[str, Any]:
    return {
        "name": run.name,
        "data": run.metrics["data"],
        "split": run.metrics["split"]["description"],
        "n_declined": int((common["status"] != OK).sum()),
    }


def _cautions(a: FinishedRun, b: FinishedRun, rows_a: pd.DataFrame, rows_b: pd.DataFrame) -> Iterator[str]:
    pairs = pd.DataFrame({"a": a.model_of(rows_a), "b": b.model_of(rows_b)}).drop_duplicates()
    learned = ((a.learned_from(first), b.learned_from(second)) for first, second in pairs.itertuples(index=False))
    if any(set(first.index) != set(second.index) for first, second in learned):
        yield "The runs learned from different cases, so part of any difference may come from that."
    if any("repeat" in run.inputs for run in (a, b)):
        yield "Only the first repeat of a cross-validation is compared."
    if not all(run.metrics["split"]["grouped_by"] for run in (a, b)):
        yield "A run had no groups: if several cases come from one patient, its results are too good."
