"""Images of any size and type, brought to one scale and kept on disk instead of in memory."""

import copy
import hashlib
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional

from coldbelief.errors import UnusableImageError
from coldbelief.learning.batches import evenly_spaced
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.progress import track
from coldbelief.tissue import looks_stained

MAX_ASPECT = 32
MAX_SIZE = 8192
_MOST_RESCALING = 10
_SURVEYED = 64
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class ImageFormat:
    """What a model turns every image into: ``channels`` last, and a shorter side of ``size`` pixels.

    Bytes stay bytes. Other types become float32 with white at 1: for floats and signed integers, ``white``
    is 255 if the training images looked like bytes, and otherwise 1. Sixteen-bit files often hold 12 bits, so
    their ``deep_white`` is judged from the training images, or from each image if training had none.

    ``native`` is the training images' own shorter side, and ``microns`` its length, if that is known. An image
    with an ``mpp`` attribute is then resampled to the same scale instead, and mirrored out to ``size`` if need be.
    ``aspect`` is the most that a training image was longer than wide.
    """

    size: int
    channels: int
    white: float = 1.0
    deep_white: float | None = None
    native: int | None = None
    microns: float | None = None
    aspect: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.size <= MAX_SIZE or self.channels not in (1, 3):
            raise ValueError(f"Images cannot be brought to {self.size} pixels and {self.channels} channels.")

    @classmethod
    def survey(cls, images: Any, size: int | None = None, mpp: float | None = None) -> Self:
        """From an even sample of the images. By default, large ones shrink up to fourfold."""
        sides, lengths, deep_whites, channels, white, aspect = [], [], [], 1, 1.0, 1.0
        for index in _surveyed(len(images)):
            image = _as_array(given := images[index], index)
            sides.append(min(image.shape[:2]))
            aspect = max(aspect, max(image.shape[:2]) / sides[-1])
            lengths.append(sides[-1] * (getattr(given, "mpp", None) or mpp or np.nan))
            channels = 3 if (image != image[:, :, :1]).any() else channels
            if image.dtype == np.uint16:
                deep_whites.append(_deep_white(image))
            elif image.dtype != np.uint8 and image.min() >= 0 and 1.5 < image.max() <= 255:
                white = 255.0
        native, microns = int(np.median(sides)), float(np.sort(lengths)[(len(lengths) - 1) // 2])
        return cls(
            size or min(native, int(np.clip(native // 4, 160, 256))), channels, white, max(deep_whites, default=None),
            native, None if np.isnan(lengths).any() else microns, aspect,
        )  # fmt: skip

    def resized(self, size: int) -> Self:
        return replace(self, size=size, microns=None)

    def apply(self, image: Any, index: int) -> np.ndarray:
        pixels = _as_array(image, index)
        if pixels.dtype != np.uint8:
            white = self.deep_white or _deep_white(pixels) if pixels.dtype == np.uint16 else self.white
            pixels = pixels.astype(np.float32) / np.float32(1 if pixels.dtype == bool else white)
        if pixels.shape[2] > self.channels:
            grey = (pixels * _LUMA).sum(2, keepdims=True)
            pixels = grey.round().astype(np.uint8) if pixels.dtype == np.uint8 else grey
        shorter, mpp = min(pixels.shape[:2]), getattr(image, "mpp", None)
        breadth = shorter * mpp / self.microns if mpp and self.microns else 1.0
        if not 1 / _MOST_RESCALING <= breadth <= _MOST_RESCALING:
            raise UnusableImageError(
                index, f"is {shorter * (mpp or 0):.3g} microns across, where the model's images are {self.microns:.3g}"
            )
        shape = [max(round(side * breadth * self.size / shorter), 1) for side in pixels.shape[:2]]
        if tuple(shape) != pixels.shape[:2]:
            batch = torch.from_numpy(np.array(pixels, order="C"))[None].permute(0, 3, 1, 2)
            pixels = functional.interpolate(batch, shape, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
        if min(shape) < self.size:
            pixels = np.pad(pixels, [*((0, max(self.size - side, 0)) for side in shape), (0, 0)], "symmetric")
        return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], self.channels)), order="C")


def _surveyed(n_images: int) -> list[int]:
    return evenly_spaced(n_images, _SURVEYED).tolist()


def _deep_white(pixels: np.ndarray) -> float:
    return 4095.0 if pixels.max() <= 4095 else 65535.0


def _as_array(image: Any, index: int) -> np.ndarray:
    """Shape (height, width, 1 or 3)."""
    if isinstance(image, tuple):  # a PyTorch data set gives (image, label)
        image = image[0]
    if getattr(image, "mode", None) in ("P", "CMYK", "YCbCr"):  # a Pillow image whose bands are not RGB
        image = image.convert("RGB")
    pixels = np.asarray(image.detach().cpu() if isinstance(image, torch.Tensor) else image)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim == 3 and pixels.shape[2] not in (1, 3) and pixels.shape[0] in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise UnusableImageError(
            index,
            f"has shape {pixels.shape} and type {pixels.dtype}; expected numbers of shape "
            "(height, width), or with 1 or 3 channels first or last",
        )
    if max(pixels.shape[:2]) > MAX_ASPECT * min(pixels.shape[:2]):
        raise UnusableImageError(index, f"has shape {pixels.shape}: one side is over {MAX_ASPECT} times the other")
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise UnusableImageError(index, "contains NaN or infinity")
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)


def as_fractions(pixels: np.ndarray) -> np.ndarray:
    """Formatted pixels as float32 with white at 1."""
    return pixels * np.float32(1 / 255) if pixels.dtype == np.uint8 else pixels


class _Entry(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    digest: bytes


class _Spool:
    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)


class ImageStore:
    """Formatted images in a nameless temporary file. Each is decoded and resized once."""

    def __init__(self, images: Any, image_format: ImageFormat) -> None:
        self.format, self._spool = image_format, _Spool()
        self._entries: list[_Entry] = []
        with reproducible_threads():
            formatted = parallel_map(lambda index: image_format.apply(images[index], index), range(len(images)))
            for pixels in track("Reading images", formatted, len(images)):
                digest = hashlib.sha256(pixels.data).digest()[:8]
                self._entries.append(_Entry(self._spool.file.tell(), pixels.shape, pixels.dtype, digest))
                self._spool.file.write(pixels.data)

    @classmethod
    def of(cls, images: Any, image_format: ImageFormat) -> Self:
        return images if isinstance(images, cls) and images.format == image_format else cls(images, image_format)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> np.ndarray:
        entry = self._entries[index]
        pixels = np.empty(entry.shape, entry.dtype)
        with self._spool.lock:
            self._spool.file.seek(entry.offset)
            self._spool.file.readinto(pixels.data)
        return pixels

    def subset(self, indices: np.ndarray) -> Self:
        part = copy.copy(self)
        part._entries = [self._entries[index] for index in indices]
        return part

    def is_stained(self, asked: bool | str) -> bool:
        """As was asked, or for ``"auto"``, as a sample of the images looks. Grey ones never are."""
        if self.format.channels != 3 or asked != "auto":
            return self.format.channels == 3 and bool(asked)
        return looks_stained([as_fractions(self[index]) for index in _surveyed(len(self))])

    @property
    def digests(self) -> np.ndarray:
        """A 64-bit hash of each image's formatted pixels."""
        return np.frombuffer(b"".join(entry.digest for entry in self._entries), np.int64)


def formatter(images: Any, image_format: ImageFormat) -> Callable[[Any, int], np.ndarray]:
    """What formats an item of ``images``. Those of a store in that format, or of its sets of ``images``, are ready."""
    store = getattr(images, "images", images)
    is_ready = isinstance(store, ImageStore) and store.format == image_format
    return (lambda pixels, index: pixels) if is_ready else image_format.apply
