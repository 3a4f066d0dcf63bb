"""What a study found, in the form that reports and run folders take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coldbelief.data.columns import listed
from coldbelief.data.dataset import Dataset
from coldbelief.errors import InputError
from coldbelief.learning.slide_reading import OK
from coldbelief.samplers.audit import USELESS_HEAD_START
from coldbelief.studies.fitting import SCORED, Fitted, Levels, Predicted
from coldbelief.studies.inputs import Inputs, SlideInputs
from coldbelief.studies.metrics import Scorer
from coldbelief.studies.predictions import Timeline, head_of, split_curves
from coldbelief.studies.survival_metrics import score_survival

N_MISTAKES = 12
_FACTS = ("split", "fold", "repeat", "group", "block", "nodule", "magnification", "label", "time", "event")


class Mistake(NamedTuple):
    path: str
    label: str
    prediction: str
    confidence: float
    picture: np.ndarray | None


@dataclass(frozen=True)
class Result:
    """``model`` is the one that the report illustrates: after cross-validation, the first fold's.

    ``tables`` are the CSV files by name, and ``scored`` the predictions for the inputs that were scored.
    """

    title: str
    metrics: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    scored: Predicted
    mistakes: list[Mistake]
    model: Any


def timeline_of(data: Dataset, horizons: Sequence[float] | None) -> Timeline:
    if not data.is_survival:
        return Timeline()
    return Timeline.of(data.rows["time"].to_numpy(float), data.rows["event"].to_numpy(bool), horizons)


def probabilities_of(table: pd.DataFrame) -> np.ndarray:
    return table.filter(regex="^p_").to_numpy(float)


def assemble(
    title: str, data: Dataset, inputs: Inputs, levels: Levels, fits: Sequence[Fitted], timeline: Timeline,
    *, split: str, seed: int,
) -> Result:  # fmt: skip
    """Score the rows whose ``split`` is test."""
    models, rows, scored = [fitted.model for fitted in fits], levels["inputs"].facts, levels["inputs"].scored
    if not len(scored.facts):
        raise InputError(
            f"The model was trained on all that {data.source} has for testing, or on copies of it, so a score would "
            "mean nothing."
        )
    metrics = _prognosis(data, levels, timeline, seed) if data.is_survival else _diagnosis(levels, fits, seed)
    has_groups = bool(data.grouped_by or (data.copies and data.copies["sets"]))
    metrics |= {
        "data": data.source.resolve().name,
        "split": {
            "unit": "group" if has_groups else inputs.unit,
            "row": inputs.unit,
            "grouped_by": data.grouped_by or ("the copies that were found" if has_groups else None),
            "copies": data.copies,
            "description": split,
            "sizes": {
                part: {"rows": len(each), "groups": each["group"].nunique()} for part, each in rows.groupby("split")
            },
        },
        "tiles": int(inputs.n_tiles.sum()) if isinstance(inputs, SlideInputs) else None,
        "seed": seed,
        "features": [] if data.holds_images else list(data.inputs),
        "covariates": [] if data.covariates is None else list(data.covariates),
        "cautions": [*data.cautions, *_cautions(data, inputs.unit, levels["inputs"], metrics.get("classes", []))],
        "pretraining": [
            summarise_layer(layers) for layers in zip(*(model.pretraining_ for model in models), strict=True)
        ],
    }
    head_starts = [layer["head_start"] for layer in metrics["pretraining"] if "head_start" in layer]
    metrics["chip_contributed"] = max(head_starts) > USELESS_HEAD_START if head_starts else None
    mistakes = [] if data.is_survival else _worst_mistakes(scored, inputs, models[0])
    return Result(title, metrics, _tables(data, levels), scored, mistakes, models[0])


def _diagnosis(levels: Levels, fits: Sequence[Fitted], seed: int) -> dict[str, Any]:
    classes, positive = [str(name) for name in fits[0].model.classes_], fits[0].positive

    def score(level: Predicted) -> dict[str, Any]:
        baselines = {name: probabilities_of(table) for name, table in level.baselines.items()}
        called = pd.Index(classes).get_indexer(level.table["prediction"])
        return Scorer(level.facts, classes, positive, seed).compare(probabilities_of(level.table), baselines, called)

    scores = {name: score(level.scored) for name, level in levels.items() if len(level.scored.facts)}
    thresholds = [each for fitted in fits if (each := getattr(fitted.model, "threshold_", None)) is not None]
    metrics = {**scores.pop("inputs"), **scores, "classes": classes, "positive": positive, "thresholds": thresholds}
    facts, table, _ = levels["inputs"].scored
    if facts.get("fold") is not None and len(fits) > 1:
        right = facts.assign(repeat=facts.get("repeat", 0), right=table["prediction"].to_numpy() == facts["label"])
        metrics["folds"] = [
            {"repeat": repeat, "fold": fold, "accuracy": accuracy}
            for (repeat, fold), accuracy in right.groupby(["repeat", "fold"])["right"].mean().to_dict().items()
        ]
    return metrics


def _prognosis(data: Dataset, levels: Levels, timeline: Timeline, seed: int) -> dict[str, Any]:
    """Each patient counts once."""
    facts, table, baselines = levels.get("patients", levels["inputs"]).scored
    covariates = None if data.covariates is None else data.covariates.loc[facts.index]
    patients = facts.assign(fold=facts.get("fold", 0), repeat=facts.get("repeat", 0))
    return score_survival(patients, table, baselines, covariates, timeline.horizons, seed)


def _tables(data: Dataset, levels: Levels) -> dict[str, pd.DataFrame]:
    tables = {}
    for name, (facts, table, _) in levels.items():
        key, file = {"inputs": ("path", "predictions"), "patients": ("group", name), "nodules": ("nodule", name)}[name]
        left_out = {key, "label" if data.is_survival else "time", *(["magnification"] if name != "inputs" else [])}
        known = [column for column in _FACTS if column not in left_out and (column in facts or column == "fold")]
        facts = facts.reindex(columns=[key, *known]).reset_index(drop=True)
        facts = facts.astype({"event": int}) if data.is_survival else facts
        whole = pd.concat([facts[[key]], table.reset_index(drop=True), facts[known]], axis=1)
        tables[f"{file}.csv"], curves = split_curves(whole, key)
        if curves is not None:
            tables["curves.csv"] = curves
    return tables


def _cautions(data: Dataset, unit: str, predicted: Predicted, classes: list[str]) -> Iterator[str]:
    split = predicted.facts["split"]
    found = ""
    if copies := data.copies:
        found = f"Found {copies['inputs']} copies or near-copies in {copies['sets']} set{'s' * (copies['sets'] != 1)}. "
    if not data.grouped_by:
        yield (
            f"{found}No groups were given: if several {unit}s come from one patient, these results are too good. "
            "Name the patient with --group for a table's column, or --group-pattern for file names."
        )
    elif data.groups_guessed:
        yield f"{found}No patients were named, so the groups come from {data.grouped_by}."
    if n_seen := (split == "seen").sum():
        yield f"Left out {n_seen} {unit}s from the scores: the model had seen them, a copy or their group in training."
    if len(empty := predicted.facts["path"][split == "no_tissue"].unique()):
        yield f"Left out {len(empty)} {unit}s in which no tissue was found: {listed(empty.tolist())}."
    if n_odd := (predicted.scored.table["status"] != OK).sum():
        yield f"{n_odd} scored {unit}s are blank or unlike the training data; predict would give them no diagnosis."
    if absent := sorted(set(classes) - set(predicted.facts["label"][split == SCORED])):
        yield f"The test data has no {unit}s of {listed(absent)}."


def summarise_layer(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One layer over all the models: the mean of each diagnostic, and the total of chip time."""
    summary = {name: value for name, value in records[0].items() if name != "history"}
    for name in records[0]["history"]:
        values = np.concatenate([record["history"][name] for record in records])
        summary[name] = float(values.sum() if name == "chip_seconds" else values.mean())
    return summary


def _worst_mistakes(scored: Predicted, inputs: Inputs, model: Any) -> list[Mistake]:
    """The most confident ones, at most one from a group."""
    called, probabilities = scored.table["prediction"].to_numpy(), probabilities_of(scored.table)
    columns = pd.Index(head_of(model).classes_.astype(str)).get_indexer(called)
    rows = scored.facts.assign(called=called, confidence=probabilities[np.arange(len(called)), columns])
    wrong = rows[called != rows["label"]].sort_values("confidence", ascending=False, kind="stable")
    return [
        Mistake(row["path"], row["label"], row["called"], row["confidence"], inputs.picture(index, model))
        for index, row in wrong.drop_duplicates("group").head(N_MISTAKES).iterrows()
    ]
