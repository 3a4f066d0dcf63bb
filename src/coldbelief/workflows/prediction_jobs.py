"""The jobs of `predict` that also draw pictures: a slide with its heat map, and a CT scan."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coldbelief.data.ct import Candidates, ScanFile
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.protocols import Predictor
from coldbelief.files import file_state, write_atomically
from coldbelief.inference.heat import heat_of
from coldbelief.inference.jobs import CasesJob, Job, unreadable
from coldbelief.inference.trials import Outcome
from coldbelief.status import NO_TISSUE, OK, UNREADABLE
from coldbelief.tasks import Task

OWN_PICTURE = re.compile(r"\.(heatmap\.(png|geojson)|(overlay|top\d)\.png|hit\d\d\.png)$")


@dataclass(frozen=True, repr=False)
class HeatmapJob(CasesJob):
    """Predicts one slide, and writes its heat maps under names that begin with ``stem``.

    ``mpp`` is the microns a pixel of the slide that tile features came from.
    """

    stem: Path
    mpp: float | None = None

    def identify(self) -> Any:
        return super().identify(), self.stem, self.mpp

    def run(self, model: Predictor, task: Task) -> Outcome:
        from coldbelief.report.heatmaps import draw_heatmaps

        _remove_pictures(self.stem)
        outcome = super().run(model, task)
        status = outcome["rows"][0]["status"]
        if status in (NO_TISSUE, UNREADABLE):
            return outcome
        try:
            heat = heat_of(model, task, self.cases, status, self.mpp)
            files = draw_heatmaps(heat) if heat else {}
        except InputError as error:
            return unreadable(str(error))
        for ending, content in files.items():
            write_atomically(self.stem.with_name(f"{self.stem.name}.{ending}"), content)
        if heat is None:
            return outcome | {"problems": [f"{self.cases.images.describe(0)} has no 'coords', so it has no heat map."]}
        return outcome


@dataclass(frozen=True, repr=False)
class ScanJob(Job):
    """Its row is its best hit's. The outcome also has the ``nodules``, whose pictures' names begin with ``stem``."""

    scan: ScanFile
    stem: Path
    candidates: Candidates | None
    only_scan: bool

    def identify(self) -> Any:
        table = self.candidates and file_state(self.candidates.source)
        return list(map(file_state, self.scan.files)), self.stem, self.only_scan, table

    def run(self, model: Predictor, task: Task) -> Outcome:
        from coldbelief.report.nodule_pictures import draw_hit
        from coldbelief.studies.nodules import find_nodules

        assert isinstance(model, ConvDBNClassifier)
        _remove_pictures(self.stem)
        positive = str(model.positive_)
        try:
            points = self.candidates and self.candidates.of(self.scan, only_scan=self.only_scan)
            found = find_nodules(model, self.scan.read(), positive, points)
        except InputError as error:
            return unreadable(str(error))
        for rank, picture in enumerate(found.pictures, 1):
            write_atomically(self.stem.with_name(f"{self.stem.name}.hit{rank:02}.png"), draw_hit(picture))
        best = found.table.head(1).filter(regex="^(prediction$|p_)").to_dict("records")
        row = {"status": OK, **best[0], "reason": ""} if best else {"status": NO_TISSUE, "reason": "No lung was found."}
        return {"rows": [row], "problems": [], "nodules": found.table.to_dict("records")}


def output_stems(names: Iterable[str]) -> list[str]:
    """Make file names that differ in any letter case, and that can only stand for a file in their folder."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"\.[A-Za-z][A-Za-z0-9]{1,6}(\.gz)?$", "", Path(name).name)
        stem = "".join(letter if letter.isalnum() or letter in "-_." else "_" for letter in stem).lstrip(".")
        stem = stem.encode()[:150].decode(errors="ignore") or "input"
        numbered = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(stems) + 2))
        free = next(each for each in numbered if each.casefold() not in stems)
        stems[free.casefold()] = free
    return list(stems.values())


def _remove_pictures(stem: Path) -> None:
    """Remove the pictures of an earlier prediction, which would pass for this one's."""
    for path in stem.parent.glob(f"{stem.name}.*"):
        if OWN_PICTURE.match(path.name, len(stem.name)):
            path.unlink()
