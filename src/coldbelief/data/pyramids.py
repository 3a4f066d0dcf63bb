"""Opening whole slides and large images, to read their scale and regions of their pixels."""

import math
import struct
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin

from coldbelief.data.images import FORMATS, SLIDE_SUFFIXES, read_image
from coldbelief.errors import InputError
from coldbelief.extras import require

LARGE_SIDE = 2048
MAX_SLIDE_PIXELS = 200_000_000_000
# Office programs write 72 to 600 dots an inch into any file, which is no measurement of tissue.
_COARSEST_MPP = 20.0
_MICRONS_AN_INCH, _BIG_TIFF = 25_400, 43


class Header(NamedTuple):
    """``is_slide`` if only OpenSlide reads it. A file that cannot be opened has a size of zero."""

    size: tuple[int, int] = (0, 0)
    mpp: float | None = None
    is_slide: bool = False
    is_colour: bool = True

    @property
    def is_large(self) -> bool:
        return self.is_slide or (self.is_colour and max(self.size) > LARGE_SIDE)


def read_header(path: Path) -> Header:
    """Damage is left for whoever reads the pixels to name."""
    try:
        if path.suffix.lower() in SLIDE_SUFFIXES | {".dcm"} or _is_pyramid(path):
            return Header(is_slide=True)
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            dots = float(image.info.get("dpi", (0,))[0]) if image.format == "TIFF" else 0.0
            mpp = _plausible(_MICRONS_AN_INCH / dots) if dots else None
            return Header(image.size, mpp, is_colour=Image.getmodebase(image.mode) != "L")
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error, Image.DecompressionBombError):
        return Header()


def _is_pyramid(path: Path) -> bool:
    """A tiled TIFF that is large or has more levels. Only its tags are read, as Pillow may not know its pixels."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        start = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(start if _BIG_TIFF in start[2:4] else start[:8])
        file.seek(tags.next)
        tags.load(file)
        side = max(tags.get(TiffImagePlugin.IMAGEWIDTH, 0), tags.get(TiffImagePlugin.IMAGELENGTH, 0))
    return TiffImagePlugin.TILEWIDTH in tags and (side > LARGE_SIDE or bool(tags.next))


def _plausible(mpp: float) -> float | None:
    return mpp if 0.01 <= mpp <= _COARSEST_MPP else None


class OpenedSlide:
    """Only the pyramid is ever read, never the label or the macro image. Threads may share one.

    Coordinates are pixels of the finest level, from the corner of the scanned area, as in QuPath.
    """

    def __init__(self, path: Path, own_mpp: float | None, default_mpp: float | None) -> None:
        self.path = path
        header = read_header(path)
        self.properties: dict[str, str] = {}
        self._errors: tuple[type[Exception], ...] = ()
        if header.is_slide:
            self._source, self.properties = self._open_pyramid()
            width, height = self._source.dimensions
            self.downsamples: tuple[float, ...] = self._source.level_downsamples
            recorded = _plausible(float(self.properties.get("openslide.mpp-x", math.inf)))
        else:
            self._source = read_image(self.path)
            if self._source.ndim != 3:
                raise InputError(f"{self.path} is grey, and tissue is found by its stain.")
            (height, width, _), self.downsamples, recorded = self._source.shape, (1.0,), header.mpp
        bounds = {"x": 0, "y": 0, "width": width, "height": height}
        left, top, width, height = (int(self.properties.get(f"openslide.bounds-{n}", v)) for n, v in bounds.items())
        self._origin, self.size = (left, top), (width, height)
        if width * height > MAX_SLIDE_PIXELS:
            raise InputError(f"{self.path} has {width} x {height} pixels; the limit is {MAX_SLIDE_PIXELS:,}.")
        mpp = own_mpp or recorded or default_mpp
        if mpp is None:
            raise InputError(
                f"{self.path} does not record its scale. Give its microns a pixel with --mpp, or in an 'mpp' column."
            )
        self.mpp = mpp

    def _open_pyramid(self) -> tuple[Any, dict[str, str]]:
        openslide = require("openslide", "slides")
        self._errors = (openslide.OpenSlideError,)
        if not self.path.is_file():
            raise InputError(f"{self.path} does not exist.")
        try:
            source = openslide.OpenSlide(self.path)
            return source, dict(source.properties)
        except openslide.OpenSlideError as error:
            raise InputError(f"{self.path} is damaged, or is not a slide that OpenSlide reads ({error}).") from error

    def level_for(self, downsample: float) -> int:
        """The coarsest level that is no coarser than this, give or take a twentieth."""
        return max((level for level, own in enumerate(self.downsamples) if own <= 1.05 * downsample), default=0)

    def read(self, x: int, y: int, level: int, width: int, height: int) -> np.ndarray:
        """RGB bytes of a region whose size is in the level's own pixels. What was not scanned is white."""
        if isinstance(self._source, np.ndarray):
            part = self._source[y : y + height, x : x + width]
            return np.pad(part, ((0, height - len(part)), (0, width - part.shape[1]), (0, 0)), constant_values=255)
        try:
            region = self._source.read_region((x + self._origin[0], y + self._origin[1]), level, (width, height))
        except self._errors as error:
            raise InputError(f"{self.path} is damaged: {error}.") from error
        if region.getchannel("A").getextrema()[0] < 255:
            region = Image.alpha_composite(Image.new("RGBA", region.size, "white"), region)
        return np.frombuffer(region.tobytes("raw", "RGB"), np.uint8).reshape(height, width, 3)
