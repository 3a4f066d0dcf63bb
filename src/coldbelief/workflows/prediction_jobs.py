"""The jobs of `predict` that also draw pictures: a slide with its heat map, and a CT scan."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coldbelief.data.ct import Candidates, Scan, ScanFile
from coldbelief.data.ct.candidates import SERIES
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.protocols import Predictor
from coldbelief.files import file_state, write_atomically
from coldbelief.inference.heat import heat_of
from coldbelief.inference.jobs import CasesJob, Job, unreadable
from coldbelief.inference.trials import Outcome
from coldbelief.status import NO_TISSUE, OK, UNREADABLE
from coldbelief.studies.nodules import Findings, find_nodules
from coldbelief.tasks import Task

OWN_PICTURE = re.compile(r"\.(heatmap\.(png|geojson)|(overlay|top\d)\.png|hit\d\d\.png)$")
_OWN_SCAN_FILE = re.compile(r"\.(html|label\.nrrd|mrk\.json)$")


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

        _remove_earlier(self.stem, OWN_PICTURE)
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
    """Its row is its best hit's. The outcome also has the ``nodules``, whose files' names begin with ``stem``."""

    scan: ScanFile
    series: str
    stem: Path
    candidates: Candidates | None
    only_scan: bool
    malignancy: ConvDBNClassifier | None

    def identify(self) -> Any:
        table = self.candidates and file_state(self.candidates.source)
        rater = self.malignancy and self.malignancy.digest()
        return list(map(file_state, self.scan.files)), self.series, self.stem, self.only_scan, table, rater

    def run(self, model: Predictor, task: Task) -> Outcome:
        assert isinstance(model, ConvDBNClassifier)
        _remove_earlier(self.stem, OWN_PICTURE, _OWN_SCAN_FILE)
        positive = str(model.positive_)
        try:
            points = self.candidates and self.candidates.of(self.scan, only_scan=self.only_scan)
            scan = self.scan.read()
            found = find_nodules(model, scan, positive, points, malignancy=self.malignancy)
        except InputError as error:
            return unreadable(str(error))
        for ending, content in self._files(scan, found, positive):
            write_atomically(self.stem.with_name(f"{self.stem.name}.{ending}"), content)
        hits = found.table.copy()
        hits.insert(list(hits).index("diameter_mm"), SERIES, self.series)
        results = hits.filter(regex="^(prediction$|p_)")
        best = results.iloc[0].to_dict() if len(hits) else {"prediction": _other_class(model)}
        if found.status != OK:
            hits[[*results, *hits.filter(["malignancy_score"])]] = None
        row = {"status": found.status, **best, "reason": found.reason}
        return {"rows": [row], "problems": [], "nodules": hits.to_dict("records")}

    def _files(self, scan: Scan, found: Findings, positive: str) -> Iterator[tuple[str, bytes | str]]:
        """Yield the endings and contents of the scan's files. One that gets no diagnosis has only its page."""
        from coldbelief.report import slicer
        from coldbelief.report.nodule_pictures import draw_hit
        from coldbelief.report.scan_page import scan_page

        yield "html", scan_page(self.scan.name, scan, found, positive).encode(errors="backslashreplace")
        if found.status != OK:
            return
        yield "label.nrrd", slicer.label_volume(found, self.scan.read_grid())
        yield "mrk.json", slicer.markups(found, positive)
        for rank, picture in enumerate(found.pictures, 1):
            yield f"hit{rank:02}.png", draw_hit(picture)


def _other_class(model: ConvDBNClassifier) -> str:
    return next(str(name) for name in model.classes_ if name != model.positive_)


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


def _remove_earlier(stem: Path, *endings: re.Pattern) -> None:
    """Remove the files of an earlier prediction, which would pass for this one's."""
    for path in stem.parent.glob(f"{stem.name}.*"):
        if any(ending.match(path.name, len(stem.name)) for ending in endings):
            path.unlink()
