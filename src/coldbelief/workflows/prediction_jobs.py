"""The pieces of a prediction: some images, one slide, or one scan. Each is done once, and may go to another process."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coldbelief.errors import InputError, UnusableImageError
from coldbelief.files import write_atomically
from coldbelief.labels import positive_class
from coldbelief.learning.slide_reading import NO_TISSUE, OK, UNREADABLE
from coldbelief.studies.predictions import Timeline, tabulate
from coldbelief.studies.trials import Outcome

OWN_PICTURE = re.compile(r"\.(heatmap\.(png|geojson)|top\d\.png|hit\d\d\.png)$")
_RETRIED_IN = 4


@dataclass(frozen=True, repr=False)
class Job:
    """Its ``repr`` changes with its inputs, and its outcome has the ``rows`` of the table and any ``problems``."""

    files: Sequence[Path]
    covariates: pd.DataFrame | None

    def __repr__(self) -> str:
        states = [(str(file), _state(file)) for file in self.files]
        facts = states, self._settings(), None if self.covariates is None else self.covariates.to_csv()
        return hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()

    def run(self, model: Any, timeline: Timeline) -> Outcome:
        try:
            return self._run(model, timeline)
        except InputError as error:
            return {"rows": [{"status": UNREADABLE}], "problems": [str(error)]}

    def _run(self, model: Any, timeline: Timeline) -> Outcome:
        raise NotImplementedError

    def _settings(self) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class ImagesJob(Job):
    """With ``together``, the images are one patient's, and give one row."""

    images: Any
    together: bool = False

    def _run(self, model: Any, timeline: Timeline) -> Outcome:
        if self.together:
            case = [self.images[index] for index in range(len(self.images))]
            return _outcome(tabulate(model, [case], self.covariates, timeline))
        return self._some(model, timeline, np.arange(len(self.images)))

    def _some(self, model: Any, timeline: Timeline, chosen: np.ndarray) -> Outcome:
        """Around a bad image, the others are tried again in smaller parts, which gives the same numbers."""
        covariates = None if self.covariates is None else self.covariates.iloc[chosen]
        try:
            return _outcome(tabulate(model, self.images.subset(chosen), covariates, timeline))
        except InputError as error:
            if len(chosen) == 1:
                named = isinstance(error, UnusableImageError) and error.naming(self.images.describe(chosen[0]))
                return {"rows": [{"status": UNREADABLE}], "problems": [named or str(error)]}
        parts = [self._some(model, timeline, part) for part in np.array_split(chosen, min(_RETRIED_IN, len(chosen)))]
        return {name: [each for part in parts for each in part[name]] for name in ("rows", "problems")}

    def _settings(self) -> Any:
        return [self.images.describe(index) for index in range(len(self.images))], list(self.images.mpp), self.together


@dataclass(frozen=True, repr=False)
class SlidesJob(Job):
    """One row for all of the ``slides``. The names of a single one's heat maps begin with ``stem``."""

    slides: list[Any]
    stem: Path | None = None

    def _run(self, model: Any, timeline: Timeline) -> Outcome:
        _remove_pictures(self.stem)
        table = tabulate(model, [self.slides], self.covariates, timeline)
        if self.stem and table["status"].iloc[0] != NO_TISSUE:
            from coldbelief.report.heatmaps import draw_heatmaps
            from coldbelief.studies.heat import heat_of

            for ending, content in draw_heatmaps(heat_of(model, self.slides[0], table["status"].iloc[0])).items():
                write_atomically(self.stem.with_name(f"{self.stem.name}.{ending}"), content)
        return _outcome(table)

    def _settings(self) -> Any:
        return self.slides, self.stem


@dataclass(frozen=True, repr=False)
class ScanJob(Job):
    """Its row is its best hit's. The outcome also has the ``nodules``, whose pictures' names begin with ``stem``."""

    scan: Any
    stem: Path
    candidates: Any
    only_scan: bool

    def _run(self, model: Any, timeline: Timeline) -> Outcome:
        from coldbelief.report.nodules import draw_hit
        from coldbelief.studies.nodules import find_nodules

        _remove_pictures(self.stem)
        points = self.candidates and self.candidates.of(self.scan, only_scan=self.only_scan)
        positive = str(positive_class(model.classes_.tolist(), model.positive))
        found = find_nodules(model, self.scan.read(), positive, points)
        for rank, picture in enumerate(found.pictures, 1):
            write_atomically(self.stem.with_name(f"{self.stem.name}.hit{rank:02}.png"), draw_hit(picture))
        best = found.table.head(1).filter(regex="^(prediction$|p_)").to_dict("records")
        row = {"status": OK, **best[0]} if best else {"status": NO_TISSUE}
        return {"rows": [row], "problems": [], "nodules": found.table.to_dict("records")}

    def _settings(self) -> Any:
        return self.stem, self.only_scan, self.candidates and _state(self.candidates.source)


def output_stems(names: Iterable[str]) -> list[str]:
    """Distinct file names, in any letter case, that can only stand for a file in their folder."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"\.[A-Za-z][A-Za-z0-9]{1,6}(\.gz)?$", "", Path(name).name)
        stem = "".join(letter if letter.isalnum() or letter in "-_." else "_" for letter in stem).lstrip(".")
        stem = stem.encode()[:150].decode(errors="ignore") or "input"
        numbered = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(stems) + 2))
        free = next(each for each in numbered if each.casefold() not in stems)
        stems[free.casefold()] = free
    return list(stems.values())


def _remove_pictures(stem: Path | None) -> None:
    """Those of an earlier prediction would pass for this one's."""
    if stem is None:
        return
    for path in stem.parent.glob(f"{stem.name}.*"):
        if OWN_PICTURE.match(path.name, len(stem.name)):
            path.unlink()


def _outcome(table: pd.DataFrame) -> Outcome:
    return {"rows": table.to_dict("records"), "problems": []}


def _state(file: Path) -> tuple[int, int] | None:
    try:
        state = file.stat()
    except (OSError, ValueError):
        return None
    return state.st_size, state.st_mtime_ns
