"""Image files, decoded one at a time."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from coldbelief.errors import InputError
from coldbelief.files import file_state
from coldbelief.progress import log
from coldbelief.sequences import ImageReader, Images

MAX_PIXELS = 80_000_000
# Pillow knows many more, some by running other programs.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm", ".jp2"}
)
SLIDE_SUFFIXES = frozenset({".svs", ".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".czi"})
_NOT_IMAGES = frozenset({".csv", ".tsv", ".xlsx", ".txt", ".md", ".json", ".db", ".ini"})


def read_image(path: Path) -> np.ndarray:
    """Upright grey or RGB pixels, with transparency on white. Sixteen-bit grey keeps its depth."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A camera's JPEG may carry a preview as a second frame.
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it has several pages; save each as a file of its own")
            keeps_high_bytes = image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[:1])
            ImageOps.exif_transpose(image, in_place=True)
            pixels = _pixels(image)
            if keeps_high_bytes and 0 < pixels.max() < 64:
                raise ValueError("its 16-bit colours use only 14 bits or fewer; save it with 8 bits a channel")
            return pixels
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} is damaged, or is not an image.") from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} has more pixels than the limit for a plain image, {MAX_PIXELS:,}. Save it as a tiled TIFF."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from error


def _pixels(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if not np.isfinite(pixels).all():
            raise ValueError("it contains NaN or infinity")
        if image.mode.startswith("I;16") and getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0:
            return ~pixels  # white is zero, which Pillow heeds only at 8 bits
        is_sixteen_bit = image.mode == "I" and pixels.min() >= 0 and pixels.max() < 2**16
        return pixels.astype(np.uint16) if is_sixteen_bit else pixels
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == mode else image.convert(mode))


class _FileReader(ImageReader):
    """Its keys are paths."""

    def read(self, key: Path) -> np.ndarray:
        return read_image(key)

    def describe(self, key: Path) -> str:
        return str(key)

    def identify(self, key: Path) -> Any:
        return file_state(key)


def image_files(paths: Sequence[Path]) -> Images:
    return Images.read_by(_FileReader(), np.array(paths, object))


def paths_of(images: Images) -> list[Path] | None:
    """Return each image's file, or None if they are not files of their own."""
    return list(images.keys) if isinstance(images.reader, _FileReader) else None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def find_images(folder: Path, *, quiet: bool = False) -> list[Path]:
    """Every image and slide below a folder, in a fixed order. Links are followed, except back into themselves."""
    found: list[Path] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        visible = (name for name in folders if not is_hidden(name))
        folders[:] = [name for name in visible if not real.is_relative_to((real / name).resolve())]
        found += [Path(parent, name) for name in files if not is_hidden(name)]
    wanted = SUFFIXES | SLIDE_SUFFIXES
    others = Counter(path.suffix.lower() for path in found if path.suffix.lower() not in wanted | _NOT_IMAGES)
    if others and not quiet:
        counts = ", ".join(f"{count} {suffix or 'without an ending'}" for suffix, count in others.most_common(6))
        log.warning("Skipped files in %s that are not in a supported image format: %s.", folder, counts)
    return sorted(path for path in found if path.suffix.lower() in wanted)
