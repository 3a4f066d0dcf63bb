"""Image files with what is known of their scale, as plain images or as slides to be tiled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from coldbelief.data.images import ImageFiles, ScaledImages
from coldbelief.data.slides import Header, Slide, read_header
from coldbelief.progress import track


@dataclass
class Pictures:
    """An image's microns a pixel are its ``own`` (NaN for none), or else its file's, or else the ``default``."""

    images: Any
    own: Any = None
    default: float | None = None

    def __post_init__(self) -> None:
        self.own = np.full(len(self.images), np.nan) if self.own is None else np.asarray(self.own, float)

    @cached_property
    def headers(self) -> list[Header]:
        if not isinstance(self.images, ImageFiles):
            return [Header()] * len(self.images)
        return list(track("Reading headers", map(read_header, self.images.paths), len(self.images)))

    @cached_property
    def plain(self) -> ScaledImages:
        fallback = np.array([header.mpp or self.default or np.nan for header in self.headers])
        return ScaledImages(self.images, np.arange(len(self.images)), np.where(np.isnan(self.own), fallback, self.own))

    def slide(self, index: int, overlap: float = 0.0) -> Slide:
        own = None if np.isnan(self.own[index]) else float(self.own[index])
        return Slide(self.images.paths[index], own, self.default, overlap)

    def need_tiles(self, image_format: Any) -> np.ndarray:
        """Which are too large for a model's `ImageFormat`. One that was trained on tiles tiles every file."""
        native, microns = image_format.native, image_format.microns

        def is_too_large(header: Header, mpp: float) -> bool:
            if header.is_slide or native is None:
                return isinstance(self.images, ImageFiles)
            if not microns:
                return header.is_large and min(header.size) > 2 * native
            # Without a scale of its own, an image that would be tiled at the training images' is asked for one.
            short, long = np.sort(header.size) * (1 / native if np.isnan(mpp) else mpp / microns)
            return bool(header.is_colour and short >= 1 and long >= 2 * image_format.aspect)

        return np.array([is_too_large(*each) for each in zip(self.headers, self.plain.mpp, strict=True)], bool)
