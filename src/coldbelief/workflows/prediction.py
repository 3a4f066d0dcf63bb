"""Predictions for new inputs, in which one bad file costs one row."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coldbelief.data.dataset import Columns
from coldbelief.data.sources import read_feature_rows, read_unlabelled
from coldbelief.errors import InputError, UnusableImageError
from coldbelief.estimators.loading import load
from coldbelief.progress import listening, log, track
from coldbelief.studies.predictions import prediction_table
from coldbelief.workflows.spreadsheet import write_csv

_CHUNK = 64


def predict(
    run: str | Path, inputs: Sequence[str | Path] | str | Path, out: str | Path, columns: Columns | None = None
) -> pd.DataFrame:
    """One row for each image in the files, folders, tables and ``.npz`` files, in order."""
    sources, out = ([Path(each) for each in ([inputs] if isinstance(inputs, str | Path) else inputs)], Path(out))
    _refuse_to_replace(out, sources)
    model = load(run)
    if not hasattr(model, "classes_"):
        raise InputError(f"{run} holds a {type(model).__name__}, which does not classify.")
    if hasattr(model, "image_format_"):
        names, probabilities = _predict_images(model, sources, columns or Columns())
    elif hasattr(model, "feature_names_in_"):
        names, probabilities = _predict_features(model, sources, columns or Columns())
    else:
        raise InputError(f"{run} was fitted without column names, so a table cannot be matched to it.")
    table = prediction_table(names, probabilities, model.classes_)
    write_csv(out, table)
    return table


def _predict_features(model: Any, sources: Sequence[Path], columns: Columns) -> tuple[list[str], np.ndarray]:
    parts = [read_feature_rows(source, list(model.feature_names_in_), columns) for source in sources]
    names, features = [name for part in parts for name in part.names], pd.concat([part.features for part in parts])
    finite = np.isfinite(features.to_numpy())
    usable, probabilities = finite.all(axis=1), np.full((len(names), len(model.classes_)), np.nan)
    for row in np.flatnonzero(~usable):
        log.warning("%s has no number for %r.", names[row], features.columns[finite[row].argmin()])
    if usable.any():
        probabilities[usable] = model.predict_proba(features[usable])
    return names, probabilities


def _predict_images(model: Any, sources: Sequence[Path], columns: Columns) -> tuple[list[str], np.ndarray]:
    names, items = [], []
    for source in sources:
        source_names, images = read_unlabelled(source, columns)
        names += source_names
        items += [(images, index) for index in range(len(images))]
    starts = range(0, len(items), _CHUNK)
    chunks = [_predict(model, items[start : start + _CHUNK]) for start in track("Predicting", starts, len(starts))]
    return names, np.concatenate(chunks)


class _Lazy:
    def __init__(self, items: list[tuple[Any, int]]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, position: int) -> np.ndarray:
        images, index = self._items[position]
        return images[index]


def _predict(model: Any, items: list[tuple[Any, int]]) -> np.ndarray:
    """A chunk with a bad image is tried again one image at a time, which gives the same numbers."""
    try:
        with listening(lambda task, done, total: None):
            return model.predict_proba(_Lazy(items))
    except InputError as error:
        if len(items) > 1:
            return np.concatenate([_predict(model, [item]) for item in items])
        images, index = items[0]
        log.warning("%s", error.naming(images.describe(index)) if isinstance(error, UnusableImageError) else error)
        return np.full((1, len(model.classes_)), np.nan)


def _refuse_to_replace(out: Path, sources: Sequence[Path]) -> None:
    """Only the output of an earlier ``predict`` may be replaced."""
    if out.is_dir() or out.suffix.lower() in (".xlsx", ".xls"):
        raise InputError(f"{out} is a folder or a workbook; --out needs the name of a CSV file.")
    if out.exists() and out.stat().st_size:
        with out.open("rb") as file:
            header = file.readline(65_536).rstrip().split(b",")
        is_own = header[:3] == [b"path", b"status", b"prediction"] and header[-1].lstrip(b'"').startswith(b"p_")
        if not is_own or any(source.exists() and out.samefile(source) for source in sources):
            raise InputError(f"{out} already exists, and is not an earlier prediction. Choose another --out.")
