"""Deciding, from their headers and scales, which images are plain ones and which are slides to be tiled."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from coldbelief.data.dataset import Dataset
from coldbelief.data.images import paths_of
from coldbelief.data.pyramids import Header, read_header
from coldbelief.data.slides import Slide
from coldbelief.needs import ImageFormat
from coldbelief.progress import track
from coldbelief.sequences import Images


@dataclass
class Pictures:
    """An image's microns a pixel are its ``own_mpp`` (NaN for none), or else its file's, or else the default."""

    images: Images
    own_mpp: np.ndarray
    default_mpp: float | None

    @classmethod
    def of(cls, data: Dataset) -> Self:
        own_mpp = data.rows["mpp"].to_numpy(float) if "mpp" in data.rows else np.full(len(data.rows), np.nan)
        return cls(data.images, own_mpp, data.mpp)

    @cached_property
    def are_files(self) -> bool:
        return paths_of(self.images) is not None

    @cached_property
    def headers(self) -> list[Header]:
        if not self.are_files:
            return [Header()] * len(self.images)
        return list(track("Reading headers", map(read_header, self.images.keys), len(self.images)))

    @cached_property
    def plain(self) -> Images:
        """The images with their scales, to be taken whole."""
        fallback = np.array([header.mpp or self.default_mpp or np.nan for header in self.headers])
        return replace(self.images, mpp=np.where(np.isnan(self.own_mpp), fallback, self.own_mpp))

    def slide(self, index: int, overlap: float = 0.0) -> Slide:
        own_mpp = None if np.isnan(self.own_mpp[index]) else float(self.own_mpp[index])
        return Slide(self.images.keys[index], own_mpp, self.default_mpp, overlap)

    def need_tiles(self, image_format: ImageFormat) -> np.ndarray:
        """Mark the images that are too large for a model. One that was trained on slides tiles every file."""
        native, microns = image_format.native, image_format.microns

        def is_too_large(header: Header, mpp: float) -> bool:
            if header.is_slide or native is None:
                return self.are_files
            if not microns:
                return header.is_large and min(header.size) > 2 * native
            # Without a scale of its own, an image that would be tiled at the training images' is asked for one.
            short, long = np.sort(header.size) * (1 / native if np.isnan(mpp) else mpp / microns)
            return bool(header.is_colour and short >= 1 and long >= 2 * image_format.aspect)

        return np.array([is_too_large(*each) for each in zip(self.headers, self.plain.mpp, strict=True)], bool)
