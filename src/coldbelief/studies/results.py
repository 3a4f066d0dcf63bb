"""What a study found, in the form that reports and run folders take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coldbelief.data.columns import listed
from coldbelief.data.dataset import Dataset
from coldbelief.errors import InputError
from coldbelief.samplers.audit import USELESS_HEAD_START
from coldbelief.studies.fitting import Fitted
from coldbelief.studies.inputs import Inputs
from coldbelief.studies.metrics import Scorer
from coldbelief.studies.predictions import prediction_table

N_MISTAKES = 12


class Mistake(NamedTuple):
    path: str
    label: str
    prediction: str
    confidence: float
    picture: np.ndarray | None


@dataclass(frozen=True)
class Result:
    """``model`` is the one that the report illustrates: after cross-validation, the first fold's.

    ``truth``, ``probabilities`` and ``baselines`` cover the scored rows only.
    """

    title: str
    metrics: dict[str, Any]
    predictions: pd.DataFrame
    truth: np.ndarray
    probabilities: np.ndarray
    baselines: dict[str, np.ndarray]
    mistakes: list[Mistake]
    model: Any


def assemble(
    title: str,
    data: Dataset,
    inputs: Inputs,
    rows: pd.DataFrame,
    probabilities: np.ndarray,
    baselines: dict[str, np.ndarray],
    fits: Sequence[Fitted],
    *,
    split: str,
    seed: int,
) -> Result:
    """Score the rows whose ``split`` is test. ``rows`` keeps the data set's index, and matches the predictions."""
    models, positive = [fitted.model for fitted in fits], fits[0].positive
    classes = [str(name) for name in models[0].classes_]
    tested = (rows["split"] == "test").to_numpy()
    if not tested.any():
        raise InputError(
            f"The model was trained on all that {data.source} has for testing, so a score would mean nothing."
        )
    scorer, scored = Scorer(rows[tested], classes, positive, seed), probabilities[tested]
    baselines = {name: each[tested] for name, each in baselines.items()}
    metrics: dict[str, Any] = {
        **scorer.compare(scored, baselines),
        "classes": classes,
        "positive": positive,
        "data": data.source.resolve().name,
        "split": {
            "unit": "group" if data.grouped_by else inputs.unit,
            "row": inputs.unit,
            "grouped_by": data.grouped_by,
            "description": split,
            "sizes": {
                part: {"rows": len(each), "groups": each["group"].nunique()} for part, each in rows.groupby("split")
            },
        },
        "seed": seed,
        "features": list(getattr(models[0], "feature_names_in_", [])),
        "cautions": list(_cautions(data, inputs.unit, rows, classes)),
        "pretraining": [
            summarise_layer(layers) for layers in zip(*(model.pretraining_ for model in models), strict=True)
        ],
    }
    head_starts = [layer["head_start"] for layer in metrics["pretraining"] if "head_start" in layer]
    metrics["chip_contributed"] = max(head_starts) > USELESS_HEAD_START if head_starts else None
    known = [
        name
        for name in ("split", "fold", "repeat", "group", "magnification", "label")
        if name in rows or name == "fold"
    ]
    facts = rows.reindex(columns=known).reset_index(drop=True)
    predictions = prediction_table(list(rows["path"]), probabilities, classes).join(facts)
    mistakes = _worst_mistakes(scorer, scored, inputs, models[0])
    return Result(title, metrics, predictions, scorer.truth, scored, baselines, mistakes, models[0])


def _cautions(data: Dataset, unit: str, rows: pd.DataFrame, classes: list[str]) -> Iterator[str]:
    if not data.grouped_by:
        yield (
            f"No groups were given: if several {unit}s come from one patient, these results are too good. "
            "Name the patient with --group or --group-pattern."
        )
    if n_seen := (rows["split"] == "seen").sum():
        yield f"Left out {n_seen} {unit}s from the scores, since the model had seen them or their group in training."
    if absent := sorted(set(classes) - set(rows["label"][rows["split"] == "test"])):
        yield f"The test data has no {unit}s of {listed(absent)}."


def summarise_layer(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One layer over all the models: the mean of each diagnostic, and the total of chip time."""
    summary = {name: value for name, value in records[0].items() if name != "history"}
    for name in records[0]["history"]:
        values = np.concatenate([record["history"][name] for record in records])
        summary[name] = float(values.sum() if name == "chip_seconds" else values.mean())
    return summary


def _worst_mistakes(scorer: Scorer, probabilities: np.ndarray, inputs: Inputs, model: Any) -> list[Mistake]:
    """The most confident ones, at most one from a group."""
    rows = scorer.rows.assign(called=probabilities.argmax(axis=1), confidence=probabilities.max(axis=1))
    wrong = rows[rows["called"].to_numpy() != scorer.truth].sort_values("confidence", ascending=False, kind="stable")
    return [
        Mistake(
            row["path"], row["label"], scorer.classes[row["called"]], row["confidence"], inputs.picture(index, model)
        )
        for index, row in wrong.drop_duplicates("group").head(N_MISTAKES).iterrows()
    ]
