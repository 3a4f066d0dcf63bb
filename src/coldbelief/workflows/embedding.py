"""A trained model's features of new inputs, in which one bad file costs one row."""

import io
import zipfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import cast

import numpy as np

from coldbelief.data.bags import encode_features, is_own_file
from coldbelief.data.dataset import Columns
from coldbelief.data.slides import Slide
from coldbelief.errors import InputError
from coldbelief.estimators.protocols import ImageModel
from coldbelief.files import write_atomically
from coldbelief.imaging.slide_reading import open_tiles
from coldbelief.inference.predicting import Prediction
from coldbelief.inference.readiness import load_predictor
from coldbelief.progress import log, track
from coldbelief.status import OK, UNFAMILIAR
from coldbelief.tasks import task_named
from coldbelief.workflows.destination import WORK, working_in
from coldbelief.workflows.prediction import predict_rows
from coldbelief.workflows.prediction_jobs import output_stems
from coldbelief.workflows.prediction_plan import Entry, Plan

_ARRAYS = ("path", "status", "features")
_WITH_FEATURES = (OK, UNFAMILIAR)


def embed(
    run: str | Path,
    inputs: Sequence[str | Path] | str | Path,
    out: str | Path,
    columns: Columns | None = None,
    *,
    tiles: str | Path | None = None,
    trained_mpp: float | None = None,
) -> dict[str, np.ndarray]:
    """Write and return the ``path``, ``status`` and ``features`` of each input, in order.

    The status is that of `predict`. An input that is unreadable or has no tissue gets NaN. With ``tiles``, each
    slide's tile features also go into that folder, as an HDF5 file that the other commands take.
    """
    sources = [Path(each) for each in ([inputs] if isinstance(inputs, str | Path) else inputs)]
    out, columns = Path(out), columns or Columns()
    _refuse_to_replace(out)
    model = load_predictor(run, trained_mpp)
    if tiles and model.needs_.image_format is None:
        raise InputError(f"--tiles needs a model of images or slides, and {run} is not one.")
    work = out.with_name(f".{out.name}{WORK}")
    with working_in(work, out):
        task = task_named(model.task).for_prediction(model, None)
        prediction = Prediction(model, task, work, lambda problem: log.warning("%s", problem))
        if model.needs_.features is None:
            plan = Plan(model, columns, overlap=0.0, heatmaps=None, pictures=work, candidates=None, malignancy=None)
            names, status, found = _embed_files(prediction, plan, sources, Path(tiles) if tiles else None)
        else:
            names, _, rows, table = predict_rows(prediction, sources, columns)
            status = table["status"].to_numpy(str)
            readable = rows[np.isin(status, _WITH_FEATURES)]
            found = [model.transform(readable)] if len(readable) else []
        features = np.full((len(names), found[0].shape[1] if found else 0), np.nan, np.float32)
        if found:
            features[np.isin(status, _WITH_FEATURES)] = np.concatenate(found)
        paths = np.array(names, str)
        content = io.BytesIO()
        np.savez(content, path=paths, status=status, features=features)
        write_atomically(out, content.getvalue())
    return {"path": paths, "status": status, "features": features}


def _embed_files(
    prediction: Prediction, plan: Plan, sources: Sequence[Path], folder: Path | None
) -> tuple[list[str], np.ndarray, list[np.ndarray]]:
    """Return every input's name and status, and the features of those that have any, in parts."""
    entries = plan.entries(sources)
    if scan := next((entry for entry in entries if entry.scan), None):
        raise InputError(f"{scan.name} is a whole scan, which has no features of its own. Give patches.")
    slides = [entry for entry in entries if entry.is_slide]
    files = _tile_files(folder, slides) if folder else {}
    status = prediction.table_of(prediction.run("Checking", list(plan.jobs(entries))))["status"].to_numpy(str)
    readable = [entry for entry, own in zip(entries, status, strict=True) if own in _WITH_FEATURES]
    found = []
    for (are_slides, _), run in groupby(readable, lambda entry: (entry.is_slide, entry.source)):
        alike = list(run)
        if not are_slides:
            found.append(plan.model.transform(plan.cases(alike)))
            continue
        for entry in track("Describing slides", alike, len(alike)):
            found.append(plan.model.transform(plan.cases([entry])))
            if files:
                _write_tiles(plan, entry, files[entry])
    return [entry.name for entry in entries], status, found


def _tile_files(folder: Path, slides: list[Entry]) -> dict[Entry, Path]:
    """Name each slide's file. Features that took another tool hours are never replaced."""
    if not slides:
        raise InputError("--tiles writes the tiles of slides and large images, and no input is one.")
    files = [folder / f"{stem}.h5" for stem in output_stems(entry.name for entry in slides)]
    if taken := next((file for file in files if file.exists() and not is_own_file(file)), None):
        raise InputError(f"{taken} already exists, and embed did not write it. Choose another --tiles.")
    return dict(zip(slides, files, strict=True))


def _write_tiles(plan: Plan, entry: Entry, file: Path) -> None:
    model, slide = cast(ImageModel, plan.model), cast(Slide, plan.cases([entry]).slides[0])
    corners, features = model.tile_features(slide)
    side, stretch = open_tiles(slide, model.image_format_).side, slide.open().stretch
    write_atomically(file, encode_features(features, np.rint(corners / stretch), round(side / stretch[0])))


def _refuse_to_replace(out: Path) -> None:
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise InputError(f"--out needs the name of an .npz file, such as features.npz, and not {out}.")
    if out.exists() and out.stat().st_size and not _is_earlier_output(out):
        raise InputError(f"{out} already exists, and embed did not write it. Choose another --out.")


def _is_earlier_output(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return archive.namelist() == [f"{name}.npy" for name in _ARRAYS]
