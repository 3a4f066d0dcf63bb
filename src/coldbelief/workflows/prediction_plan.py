"""Dividing the inputs of a model of images, slides or tile features into jobs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from coldbelief.data.ct import ScanFile, find_scans, is_scan, read_candidates
from coldbelief.data.ct.scan_files import series_names
from coldbelief.data.dataset import Columns, Dataset
from coldbelief.data.images import find_images, slide_vendor
from coldbelief.data.pictures import Pictures
from coldbelief.data.sources import read_dataset
from coldbelief.detection.classifier import require_detector
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.protocols import Predictor
from coldbelief.imaging.slide_reading import require_scale
from coldbelief.inference.jobs import CasesJob, Job, jobs_for
from coldbelief.inference.readiness import load_predictor
from coldbelief.progress import log
from coldbelief.sequences import Cases
from coldbelief.workflows.prediction_jobs import OWN_PICTURE, HeatmapJob, ScanJob, output_stems


@dataclass(frozen=True, eq=False)
class _Source:
    data: Dataset
    pictures: Pictures

    def mpp(self, row: int) -> float | None:
        """Return the microns a pixel that the user gave for a row."""
        own = self.pictures.own_mpp[row]
        return self.pictures.default_mpp if np.isnan(own) else float(own)


class Entry(NamedTuple):
    """One input: a ``scan``, or else an image, a slide or its tile features in a ``row`` of its ``source``."""

    name: str
    patient: str = ""
    source: _Source | None = None
    row: int = 0
    is_slide: bool = False
    scan: ScanFile | None = None

    @property
    def is_image(self) -> bool:
        return not self.is_slide and self.scan is None


@dataclass(frozen=True)
class Plan:
    """``pictures`` is the folder for those of nodules, and ``malignancy`` is a second run that rates them."""

    model: Predictor
    columns: Columns
    overlap: float
    heatmaps: Path | None
    pictures: Path
    candidates: Path | None
    malignancy: Path | None

    def entries(self, sources: Sequence[Path]) -> list[Entry]:
        entries = [entry for source in sources for entry in self._entries_of(source)]
        slides = [entry for entry in entries if entry.is_slide]
        if slides and (image_format := self.model.needs_.image_format):
            require_scale(image_format, slides[0].name)
        if self.candidates and not any(entry.scan for entry in entries):
            raise InputError("--candidates are points in CT scans, and no input is a scan.")
        if self.malignancy and not any(entry.scan for entry in entries):
            raise InputError("--malignancy rates the hits in CT scans, and no input is a scan.")
        if self.heatmaps and not slides and not self._takes_features:
            log.warning("No heat maps: they are drawn for slides and large images, and no input is one.")
        return entries

    def jobs(self, entries: Sequence[Entry]) -> Iterator[Job]:
        """Yield jobs whose rows, end to end, are those of the entries."""
        if self.heatmaps and self._takes_features:
            for entry, stem in zip(entries, output_stems(entry.name for entry in entries), strict=True):
                yield HeatmapJob(self.cases([entry]), self.heatmaps / stem, cast(_Source, entry.source).mpp(entry.row))
            return
        stems = iter(output_stems(entry.name for entry in entries if not entry.is_image))
        candidates = read_candidates(self.candidates) if self.candidates else None
        scans = [entry.scan for entry in entries if entry.scan]
        names = dict(zip(scans, series_names(scans), strict=True))
        rater = self._rater()
        for (are_images, _), run in groupby(entries, lambda entry: (entry.is_image, entry.source)):
            if are_images:
                yield from jobs_for(self.cases(list(run)))
                continue
            for entry, stem in zip(run, stems, strict=False):
                if entry.scan:
                    own = candidates.for_scan(entry.scan) if candidates else None
                    yield ScanJob(entry.scan, names[entry.scan], self.pictures / stem, own, len(scans) == 1, rater)
                elif self.heatmaps:
                    yield HeatmapJob(self.cases([entry]), self.heatmaps / stem)
                else:
                    yield CasesJob(self.cases([entry]))

    def together(self, entries: Sequence[Entry]) -> Cases | None:
        """Return a patient's inputs as one case, if the model pools their tiles."""
        are_alike = all(entry.is_image and entry.source is entries[0].source for entry in entries)
        if all(entry.is_slide for entry in entries) or (are_alike and self.model.needs_.pools_images):
            return self.cases(entries).grouped([len(entries)])
        return None

    def cases(self, entries: Sequence[Entry]) -> Cases:
        """Make a case of each of some slides, or of some images from one source."""
        sources = [cast(_Source, entry.source) for entry in entries]
        rows = [entry.row for entry in entries]
        covariates = sources[0].data.covariates
        if entries[0].is_slide:
            slides = [source.pictures.slide(row, self.overlap) for source, row in zip(sources, rows, strict=True)]
            return Cases.of(slides, None if covariates is None else covariates.iloc[rows[:1] * len(rows)])
        images = sources[0].data.images if self._takes_features else sources[0].pictures.plain
        return Cases(images, covariates=covariates).subset(rows)

    @property
    def _takes_features(self) -> bool:
        return self.model.needs_.tile_width is not None

    def _entries_of(self, path: Path) -> Iterator[Entry]:
        needs = self.model.needs_
        if (image_format := needs.image_format) is None:
            data = read_dataset(path, self.columns, needs, labelled=False)
            source = _Source(data, Pictures.of(data))
            named = zip(data.rows["path"], data.rows["group"], strict=True)
            yield from (Entry(name, patient, source, row) for row, (name, patient) in enumerate(named))
            return
        # Slides come as DICOM files too, and a folder of images may hold a stray volume.
        might_be_tissue = image_format.channels == 3 and slide_vendor(path) == "dicom"
        is_folder = path.is_dir()
        if is_scan(path):
            holds_images = is_folder and bool(find_images(path, quiet=True))
            if needs.ct or not (might_be_tissue or holds_images):
                yield from (Entry(scan.name, scan=scan) for scan in self._scans(path))
                if holds_images:
                    log.warning("%s holds scans, so its image files were skipped. Name those on their own.", path)
                return
        data = read_dataset(path, self.columns, needs, labelled=False)
        source = _Source(data, Pictures.of(data))
        are_slides = source.pictures.need_tiles(image_format)
        for row, (name, patient) in enumerate(zip(data.rows["path"], data.rows["group"], strict=True)):
            if is_folder and OWN_PICTURE.search(name):
                continue
            file = data.images.keys[row]
            if needs.ct and source.pictures.are_files and is_scan(file) and file.exists():
                scans = self._scans(file)
                yield from (Entry(name if len(scans) == 1 else scan.name, patient, scan=scan) for scan in scans)
            else:
                yield Entry(name, patient, source, row, bool(are_slides[row]))

    def _scans(self, path: Path) -> list[ScanFile]:
        """The model is checked first, so that nobody installs a reader for scans that it cannot take."""
        require_detector(self.model)
        return find_scans(path)

    def _rater(self) -> ConvDBNClassifier | None:
        if self.malignancy is None:
            return None
        rater = load_predictor(self.malignancy, None)
        try:
            require_detector(rater)
        except InputError as error:
            raise InputError(f"--malignancy {self.malignancy}: {error}") from None
        return cast(ConvDBNClassifier, rater)
