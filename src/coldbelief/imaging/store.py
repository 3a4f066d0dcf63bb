"""Formatted images that wait on disk, so that each is decoded and resized only once."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coldbelief.imaging.formatting import N_SURVEYED, as_floats, read_formatted
from coldbelief.learning.batches import evenly_spaced
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.needs import ImageFormat
from coldbelief.progress import track
from coldbelief.sequences import ImageReader, Images
from coldbelief.spool import Spool
from coldbelief.tissue import looks_stained


class _Entry(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    digest: bytes


class _Store(ImageReader):
    def __init__(self, image_format: ImageFormat, describe: Callable[[int], str]) -> None:
        self.format = image_format
        self._describe = describe
        self._spool = Spool()
        self._entries: list[_Entry] = []

    def append(self, pixels: np.ndarray) -> None:
        digest = hashlib.sha256(pixels.data).digest()[:8]
        self._entries.append(_Entry(self._spool.append(pixels), pixels.shape, pixels.dtype, digest))

    def read(self, key: int) -> np.ndarray:
        entry = self._entries[key]
        return self._spool.read(entry.offset, entry.shape, entry.dtype)

    def describe(self, key: int) -> str:
        return self._describe(key)

    def identify(self, key: int) -> bytes:
        return self._entries[key].digest


def stored(images: Images, image_format: ImageFormat) -> Images:
    """Format the images into a temporary file, unless they are already in one."""
    if images.format == image_format:
        return images
    store = _Store(image_format, images.describe)
    with reproducible_threads():
        formatted = parallel_map(lambda index: read_formatted(images, index, image_format), range(len(images)))
        for pixels in track("Reading images", formatted, len(images)):
            store.append(pixels)
    return Images.read_by(store, np.arange(len(images)))


def digests_of(images: Images) -> np.ndarray:
    """Return a 64-bit hash of each stored image's pixels."""
    return np.frombuffer(b"".join(map(images.reader.identify, images.keys)), np.int64)


def is_stained(images: Images, asked: bool | str) -> bool:
    """Decide whether stored images are of stained tissue. For ``"auto"``, a sample's colours decide."""
    assert images.format
    if images.format.channels != 3:
        return False
    if asked != "auto":
        return bool(asked)
    return looks_stained([as_floats(images[index]) for index in evenly_spaced(len(images), N_SURVEYED)])
