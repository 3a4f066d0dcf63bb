"""Predictions for new inputs, in which one bad file costs one row."""

import csv
import hashlib
import io
import json
from collections.abc import Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coldbelief.data.dataset import Columns
from coldbelief.data.unlabelled import list_features
from coldbelief.errors import InputError
from coldbelief.estimators.loading import MODEL_FILE, load
from coldbelief.files import remove_leftovers
from coldbelief.learning.slide_reading import OK, UNREADABLE
from coldbelief.progress import log
from coldbelief.studies.needs import covariate_cautions, needs_of, ready_to_predict, time_cautions
from coldbelief.studies.predictions import (
    Timeline,
    blank_table,
    combine,
    head_of,
    is_survival,
    split_curves,
    tabulate,
    withheld,
)
from coldbelief.studies.trials import TrialRunner
from coldbelief.workflows.claims import WORK, working_in
from coldbelief.workflows.prediction_plan import Plan
from coldbelief.workflows.spreadsheet import write_csv

# How each of the files that a prediction may replace begins.
_HEADERS = {
    "": ("path,status,prediction,", "path,status,risk,"),
    ".patients": ("group,status,",),
    ".nodules": ("path,rank,",),
    ".curves": ("path,survival_", "group,survival_"),
}
_LAST_COLUMNS = ("p_", "survival_", "risk_group", "coordZ")
Tables = dict[str, pd.DataFrame]


def predict(
    run: str | Path,
    inputs: Sequence[str | Path] | str | Path,
    out: str | Path,
    columns: Columns | None = None,
    *,
    heatmaps: str | Path | None = None,
    overlap: float = 0.0,
    trained_mpp: float | None = None,
    candidates: str | Path | None = None,
    horizons: Sequence[float] | None = None,
) -> pd.DataFrame:
    """One row for each image, slide, scan or row of features, in order. The same call resumes an interrupted one.

    Patients, nodules and survival curves go into files beside ``out``, such as ``out.patients.csv``.
    """
    sources, out = ([Path(each) for each in ([inputs] if isinstance(inputs, str | Path) else inputs)], Path(out))
    _refuse_to_replace(out, [*sources, *([Path(candidates)] if candidates else [])])
    model, timeline, columns = load(run), Timeline(), columns or Columns()
    ready_to_predict(model, run, trained_mpp)
    if is_survival(model):
        times = head_of(model).times_
        timeline = Timeline.of(times, np.ones(len(times), bool), horizons or _scored_horizons(run))
        for caution in time_cautions(model, timeline.horizons):
            log.warning("%s", caution)
    work = out.with_name(f".{out.name}{WORK}")
    with working_in(work, out):
        if hasattr(model, "image_format_"):
            content = (Path(run, MODEL_FILE) if Path(run).is_dir() else Path(run)).read_bytes()
            fingerprint = f"{hashlib.sha256(content).hexdigest()} {timeline} {trained_mpp}"
            runner = TrialRunner(methodcaller("run", model, timeline), fingerprint, work)
            pictures = out.with_name(f"{out.stem}.nodules")
            plan = Plan(model, columns, overlap, _path(heatmaps), pictures, _path(candidates))
            tables = _predict_pictures(plan, sources, runner, blank_table(model, timeline))
        else:
            tables = _predict_features(model, sources, columns, timeline)
        return _write(out, tables)


def _scored_horizons(run: str | Path) -> list[float] | None:
    """Those of the run's own report. A bare model file has none."""
    try:
        return [float(horizon) for horizon in json.loads(Path(run, "metrics.json").read_bytes())["horizons"]]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _predict_features(model: Any, sources: Sequence[Path], columns: Columns, timeline: Timeline) -> Tables:
    listings = [list_features(source, columns, needs_of(model)) for source in sources]
    names = [name for listing in listings for name in listing.names]
    rows = pd.concat([pd.concat([each.inputs, each.covariates], axis=1) for each in listings], ignore_index=True)
    for caution in covariate_cautions(model, rows if is_survival(model) else None):
        log.warning("%s", caution)
    usable = np.ones(len(rows), bool) if is_survival(model) else np.isfinite(rows.to_numpy()).all(axis=1)
    for row in np.flatnonzero(~usable):
        log.warning("%s has no number for %r.", names[row], rows.columns[np.isfinite(rows.iloc[row]).argmin()])
    rows = rows[list(model.feature_names_in_)][usable]
    table = tabulate(model, rows, None, timeline).set_axis(rows.index) if len(rows) else blank_table(model, timeline)
    table = table.reindex(range(len(names))).fillna({"status": UNREADABLE})
    patients = _members([name for listing in listings for name in listing.patients or [""] * len(listing.names)])
    tables = {"": _named("path", names, table)}
    if patients:
        tables[".patients"] = _named("group", list(patients), combine(table, list(patients.values()), model))
    return tables


def _predict_pictures(plan: Plan, sources: Sequence[Path], runner: TrialRunner, blank: pd.DataFrame) -> Tables:
    entries = plan.entries(sources)
    outcomes = runner.run("Predicting", list(plan.jobs(entries)))
    for problem in (problem for outcome in outcomes for problem in outcome["problems"]):
        log.warning("%s", problem)

    def as_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(rows, columns=blank.columns).astype(blank.select_dtypes("number").dtypes)

    table = as_table([row for outcome in outcomes for row in outcome["rows"]])
    tables = {"": _named("path", [entry.name for entry in entries], table)}
    if patients := _members([entry.patient for entry in entries]):
        rows = combine(table, list(patients.values()), plan.model).to_dict("records")
        is_whole = [row["status"] != UNREADABLE for row in rows]
        jobs = (plan.patient_job([entries[row] for row in own]) for own in patients.values())
        pooled = {place: job for place, job in enumerate(jobs) if job and is_whole[place]}
        for place, outcome in zip(pooled, runner.run("Patients", list(pooled.values())), strict=True):
            rows[place] = outcome["rows"][0]
        tables[".patients"] = _named("group", list(patients), as_table(rows))
    if any(entry.scan for entry in entries):
        owners = (outcome for outcome in outcomes for _ in outcome["rows"])
        hits = [
            {"path": e.name, **hit} for e, own in zip(entries, owners, strict=True) for hit in own.get("nodules", ())
        ]
        tables[".nodules"] = pd.DataFrame(
            hits, columns=None if hits else ["path", "rank", "coordX", "coordY", "coordZ"]
        )
    return tables


def _members(patients: list[str]) -> dict[str, np.ndarray]:
    names = pd.Series(patients, dtype=object)
    return {name: rows for name, rows in names.groupby(names, sort=False).indices.items() if name}


def _named(key: str, names: Sequence[str], table: pd.DataFrame) -> pd.DataFrame:
    return withheld(pd.concat([pd.Series(names, name=key), table.reset_index(drop=True)], axis=1))


def _write(out: Path, tables: Tables) -> pd.DataFrame:
    """The main file comes last, so that it is never newer than those beside it."""
    for ending, key in (("", "path"), (".patients", "group")):
        if ending in tables:
            tables[ending], curves = split_curves(tables[ending], key)
            tables |= {} if curves is None else {".curves": curves}
    for ending in reversed(_HEADERS):
        remove_leftovers(_beside(out, ending))
        if ending in tables:
            write_csv(_beside(out, ending), tables[ending])
        else:
            _beside(out, ending).unlink(missing_ok=True)
    for status, rows in tables[""].groupby("status"):
        if status not in (OK, UNREADABLE):
            log.warning("No diagnosis (%s): %s%s", status, ", ".join(rows["path"][:10]), " ..." * (len(rows) > 10))
    return tables[""]


def _beside(out: Path, ending: str) -> Path:
    return out.with_name(f"{out.stem}{ending}{out.suffix}")


def _path(text: str | Path | None) -> Path | None:
    return None if text is None else Path(text)


def _refuse_to_replace(out: Path, sources: Sequence[Path]) -> None:
    """Only the output of an earlier ``predict`` may be replaced. A run's tables, and annotated ones, end otherwise."""
    if out.is_dir() or out.suffix.lower() in ("", ".xlsx", ".xls"):
        raise InputError(
            f"{out} is a folder or a workbook, or has no ending; --out needs a name such as predictions.csv."
        )
    for ending, beginnings in _HEADERS.items():
        path = _beside(out, ending)
        if path.exists() and path.stat().st_size:
            with path.open(encoding="utf-8", errors="replace", newline="") as file:
                header = file.read(65_536)
            last = next(csv.reader(io.StringIO(header, newline="")))[-1:]
            is_own = header.startswith(beginnings) and "".join(last).startswith(_LAST_COLUMNS)
            if not is_own or any(source.exists() and path.samefile(source) for source in sources):
                raise InputError(f"{path} already exists, and is not an earlier prediction. Choose another --out.")
