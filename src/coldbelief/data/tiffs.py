"""TIFF files as tifffile knows them: which image is the main one, its recorded scale, and regions of its pixels."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from coldbelief.errors import InputError
from coldbelief.extras import require

MAX_PIXELS = 80_000_000
"""The most pixels that are decoded in one piece."""

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MICRONS = {"nm": 1e-3, "um": 1.0, "micron": 1.0, "microns": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6, "inch": 25_400.0}
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
# Office programs write 72 to 600 dots an inch into any file, which is no measurement of tissue.
_PLAUSIBLE_MPP = (0.01, 20.0)
_SQUARE_WITHIN = 0.02
_SIDE_IMAGE = re.compile("label|macro|overview|thumbnail", re.IGNORECASE)
_CACHE_BYTES = 2**27
_RGB, _YCBCR = 2, 6


class Scale(NamedTuple):
    """``mpp`` is the microns of a square pixel, once the width and the height are multiplied by ``stretch``."""

    mpp: float | None = None
    stretch: tuple[float, float] = (1.0, 1.0)

    @classmethod
    def of(cls, across: float, down: float) -> "Scale":
        """Interpret a pixel's recorded width and height. Oblong pixels take the finer of the two."""
        least, most = _PLAUSIBLE_MPP
        if not least <= across <= most:
            return cls()
        if not least <= down <= most or abs(down / across - 1) < _SQUARE_WITHIN:
            return cls(across)
        finer = min(across, down)
        return cls(finer, (across / finer, down / finer))

    def squared(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return a width and height in square pixels."""
        return round(size[0] * self.stretch[0]), round(size[1] * self.stretch[1])


class Tiff(NamedTuple):
    """What a TIFF's tags say of its main image.

    ``is_colour`` means one picture of three 8-bit colours, which `TiffPyramid` reads. ``needs_tifffile`` marks the
    layouts that OpenSlide and Pillow would misread: OME, levels in sub-IFDs, and a page for each channel.
    """

    size: tuple[int, int]
    scale: Scale
    is_tiled: bool
    has_levels: bool
    is_colour: bool
    needs_tifffile: bool


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _SIGNATURES


def describe_tiff(path: Path) -> Tiff | None:
    """Read a file's tags, or return None if it is no TIFF or they are damaged."""
    try:
        if not is_tiff(path):
            return None
        with _opened(path) as file:
            series = _main_series(file)
            page = series.keyframe
            has_channel_pages = _holds_colours(series) and len(series) == 3
            has_more_pages = not file.is_ome and not has_channel_pages and len(file.pages) > 1
            return Tiff(
                size=(page.imagewidth, page.imagelength),
                scale=_recorded_scale(file, series),
                is_tiled=page.is_tiled,
                has_levels=len(series.levels) > 1 or has_more_pages,
                is_colour=_holds_colours(series) and not _has_rivals(file, series),
                needs_tifffile=file.is_ome or bool(page.subifds) or has_channel_pages,
            )
    except (OSError, ValueError):
        return None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # tifffile lets whatever a damaged tag causes pass through
        raise InputError(f"{path} is damaged: {error}.") from error


def _area(series: Any) -> int:
    return int(series.keyframe.imagewidth * series.keyframe.imagelength)


def _main_series(file: Any) -> Any:
    return max(file.series, key=lambda series: (not _SIDE_IMAGE.fullmatch(series.name), _area(series)))


def _has_rivals(file: Any, main: Any) -> bool:
    """Tell whether another image is more than a label or a preview of the main one."""
    others = (each for each in file.series if each is not main and not each.keyframe.is_reduced)
    return any(not _SIDE_IMAGE.search(each.name) and 10 * _area(each) > _area(main) for each in others)


def _holds_colours(series: Any) -> bool:
    beyond_plane = {axis: size for axis, size in series.sizes.items() if axis not in ("height", "width") and size > 1}
    is_rgb = series.keyframe.photometric in (_RGB, _YCBCR) and beyond_plane in ({"sample": 3}, {"sample": 4})
    return series.dtype == np.uint8 and (is_rgb or beyond_plane == {"channel": 3})


def _recorded_scale(file: Any, series: Any) -> Scale:
    """Take the scale from OME's XML, or else from the resolution tags, whose unit ImageJ records apart."""
    if file.is_ome and series.kind == "ome":
        images = ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")
        pixels = next((each for each in images if each.get("SizeX") == str(series.keyframe.imagewidth)), images[0])
        if pixels.get("PhysicalSizeX"):
            sizes = (f"PhysicalSize{axis}" for axis in "XY")
            return Scale.of(*(float(pixels.get(n, 0)) * _microns_in(pixels.get(f"{n}Unit", "um")) for n in sizes))
    page = series.keyframe
    if "XResolution" not in page.tags:
        return Scale()
    unit = _RESOLUTION_UNITS.get(page.resolutionunit) or (file.imagej_metadata or {}).get("unit", "")
    fractions = (page.tags.valueof(f"{axis}Resolution", (0, 1)) for axis in "XY")
    return Scale.of(*(_microns_in(unit) * units / count if count else 0 for count, units in fractions))


def _microns_in(unit: str) -> float:
    return _MICRONS.get(re.sub(r"\\u00b5|[\u00b5\u03bc]", "u", unit.lower()), 0.0)


class TiffPyramid:
    """The main image of a colour TIFF, decoded a tile or a strip at a time. Its interface is OpenSlide's."""

    def __init__(self, path: Path) -> None:
        require("imagecodecs", "slides")
        with _opened(path) as file:
            series = _main_series(file)
            if _has_rivals(file, series):
                raise InputError(f"{path} holds several images; save each as a file of its own.")
            if not _holds_colours(series):
                shape = " x ".join(map(str, series.shape))
                raise InputError(f"{path} holds {shape} values of {series.dtype}; save it as one 8-bit RGB image.")
            self._levels = [_Level(path, level) for level in series.levels]
        self.dimensions = self._levels[0].size
        self.level_downsamples = tuple(float(np.divide(self.dimensions, each.size).mean()) for each in self._levels)

    def read_region(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        """Read a region whose corner is in pixels of the finest level. What lies outside the image is white."""
        left, top = (round(start / self.level_downsamples[level]) for start in location)
        return Image.fromarray(self._levels[level].read(left, top, *size))


class _Level:
    """One level's tiles or strips. No file is held open, so threads may share it."""

    def __init__(self, path: Path, series: Any) -> None:
        page = self._page = series.keyframe
        self._path = path
        self.size = page.imagewidth, page.imagelength
        self._width = page.tilewidth or page.imagewidth
        self._height = page.tilelength or min(page.rowsperstrip, page.imagelength)
        if self._width * self._height > MAX_PIXELS:
            raise InputError(f"{path} is stored in pieces of over {MAX_PIXELS:,} pixels. Save it with smaller tiles.")
        self._n_across = math.ceil(page.imagewidth / self._width)
        self._n_in_plane = self._n_across * math.ceil(page.imagelength / self._height)
        # The planes of colours follow each other, whether they are pages or lie within one.
        self._stored = [
            (each.parent.filehandle.path, *place)
            for each in series
            for place in zip(each.dataoffsets, each.databytecounts, strict=True)
        ]
        self._decode = page.decode
        self._piece = lru_cache(max(_CACHE_BYTES // (3 * self._width * self._height), 1))(self._read_piece)

    def read(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        region = np.full((height, width, 3), 255, np.uint8)
        right, bottom = min(left + width, self.size[0]), min(top + height, self.size[1])
        rows = range(top - top % self._height, bottom, self._height)
        columns = range(left - left % self._width, right, self._width)
        for y, x in product(rows, columns) if left < right and top < bottom else ():
            piece = self._piece(y // self._height * self._n_across + x // self._width)
            if piece is not None:
                part = piece[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
                region[max(y - top, 0) :, max(x - left, 0) :][: part.shape[0], : part.shape[1]] = part
        return region

    def _read_piece(self, index: int) -> np.ndarray | None:
        """Decode one tile or strip as RGB, or return None if it was not scanned."""
        planes = []
        for name, offset, n_bytes in self._stored[index :: self._n_in_plane]:
            if not n_bytes:
                return None
            try:
                with Path(name).open("rb") as file:
                    file.seek(offset)
                    encoded = file.read(n_bytes)
                if len(encoded) < n_bytes:
                    raise ValueError("it ends too soon")
                planes.append(self._decode(encoded, index, jpegtables=self._page.jpegtables)[0][0])
            except (OSError, ValueError, RuntimeError, NotImplementedError) as error:
                raise InputError(f"{self._path} is damaged, or cannot be decoded: {error}.") from error
        pixels = np.concatenate(planes, axis=2)
        if pixels.shape[2] == 3:
            return pixels
        return np.asarray(on_white(Image.fromarray(pixels)).convert("RGB"))


def on_white(image: Image.Image) -> Image.Image:
    """Lay an image with transparency over white."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
