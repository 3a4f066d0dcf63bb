"""Dividing the inputs of an image model into jobs, and gathering their results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coldbelief.data.ct import find_scans, is_scan, read_candidates
from coldbelief.data.dataset import Columns
from coldbelief.data.images import find_images
from coldbelief.data.unlabelled import Listing, list_pictures
from coldbelief.errors import InputError
from coldbelief.learning.slide_reading import require_scale
from coldbelief.progress import log
from coldbelief.studies.needs import covariate_cautions, needs_of
from coldbelief.workflows.prediction_jobs import OWN_PICTURE, ImagesJob, Job, ScanJob, SlidesJob, output_stems

_IMAGES_A_JOB = 256


class Entry(NamedTuple):
    """One input. An image or a slide is at ``index`` in its ``listing``."""

    name: str
    patient: str = ""
    listing: Any = None
    index_in_listing: int = 0
    is_slide: bool = False
    scan: Any = None


@dataclass(frozen=True)
class Plan:
    """``pictures`` is the folder for those of nodules."""

    model: Any
    columns: Columns
    overlap: float
    heatmaps: Path | None
    pictures: Path
    candidates: Path | None

    def entries(self, sources: Sequence[Path]) -> list[Entry]:
        entries = [entry for source in sources for entry in self._entries_of(source)]
        slides, has_scans = [entry for entry in entries if entry.is_slide], any(entry.scan for entry in entries)
        if slides:
            require_scale(self.model.image_format_, slides[0].name)
        if self.candidates and not has_scans:
            raise InputError("--candidates are points in CT scans, and no input is a scan.")
        if self.heatmaps and not slides:
            log.warning("No heat maps: they are drawn for slides and large images, and no input is one.")
        return entries

    def jobs(self, entries: Sequence[Entry]) -> Iterator[Job]:
        """Their rows, end to end, are those of the entries."""
        special = [place for place, entry in enumerate(entries) if entry.is_slide or entry.scan]
        stems = dict(zip(special, output_stems(entries[place].name for place in special), strict=True))
        candidates, start = self.candidates and read_candidates(self.candidates), 0
        only_scan = sum(entry.scan is not None for entry in entries) == 1
        while start < len(entries):
            entry, end = entries[start], start + 1
            if entry.scan:
                own = candidates and candidates.for_scan(entry.scan)
                yield ScanJob(entry.scan.files, None, entry.scan, self.pictures / stems[start], own, only_scan)
            elif entry.is_slide:
                yield self._slides_job([entry], self.heatmaps and self.heatmaps / stems[start])
            else:
                while end < min(len(entries), start + _IMAGES_A_JOB) and _are_alike(entry, entries[end]):
                    end += 1
                yield self._images_job(entries[start:end], together=False)
            start = end

    def patient_job(self, entries: Sequence[Entry]) -> Job | None:
        """Where a patient's tiles are pooled. Otherwise, the patient's result is the mean of the inputs'."""
        if len(entries) > 1 and all(entry.is_slide for entry in entries):
            return self._slides_job(entries, None)
        pools = len(entries) > 1 and getattr(self.model, "takes_bags_", False)
        if pools and all(_are_alike(entries[0], entry) for entry in entries):
            return self._images_job(entries, together=True)
        return None

    def _entries_of(self, source: Path) -> Iterator[Entry]:
        needs, image_format = needs_of(self.model), self.model.image_format_
        # Slides come as DICOM files too, and a folder of images may hold a stray volume.
        might_be_tissue = source.suffix.lower() == ".dcm" and image_format.channels == 3
        is_folder = source.is_dir()
        if is_scan(source):
            holds_images = is_folder and bool(find_images(source, quiet=True))
            if needs.ct or not (might_be_tissue or holds_images):
                yield from (Entry(scan.name, scan=scan) for scan in self._scans(source))
                if holds_images:
                    log.warning("%s holds scans, so its image files were skipped. Name those on their own.", source)
                return
        listing = list_pictures(source, self.columns, needs)
        for caution in covariate_cautions(self.model, listing.covariates):
            log.warning("%s", caution)
        are_slides = listing.inputs.need_tiles(image_format)
        files = getattr(listing.inputs.images, "paths", None)
        for index, name in enumerate(listing.names):
            if is_folder and OWN_PICTURE.search(name):
                continue
            patient = listing.patients[index] if listing.patients else ""
            if needs.ct and files and is_scan(files[index]):
                scans = self._scans(files[index]) if files[index].exists() else []
                yield from (Entry(name if len(scans) == 1 else scan.name, patient, scan=scan) for scan in scans)
                if scans:
                    continue
            yield Entry(name, patient, listing, index, bool(are_slides[index]))

    def _scans(self, source: Path) -> list[Any]:
        """The model is checked first, so that nobody installs a reader for scans that it cannot take."""
        from coldbelief.studies.nodules import patch_cut

        patch_cut(self.model)
        if len(self.model.classes_) != 2:
            raise InputError(f"A scan needs a model of two classes, and this one has {len(self.model.classes_)}.")
        return find_scans(source)

    def _slides_job(self, entries: Sequence[Entry], stem: Path | None) -> Job:
        slides = [entry.listing.inputs.slide(entry.index_in_listing, self.overlap) for entry in entries]
        covariates = _covariates(entries[0].listing, [entries[0].index_in_listing])
        return SlidesJob([Path(slide.path) for slide in slides], covariates, slides, stem)

    def _images_job(self, entries: Sequence[Entry], *, together: bool) -> Job:
        listing, chosen = entries[0].listing, np.array([entry.index_in_listing for entry in entries])
        images = listing.inputs.plain.subset(chosen)
        return ImagesJob(images.files, _covariates(listing, chosen[:1] if together else chosen), images, together)


def _are_alike(image: Entry, other: Entry) -> bool:
    return other.listing is image.listing and not other.is_slide and not other.scan


def _covariates(listing: Listing, rows: Any) -> pd.DataFrame | None:
    return None if listing.covariates is None else listing.covariates.iloc[rows]
