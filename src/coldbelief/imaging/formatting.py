"""Bringing images of any size and type to a model's `ImageFormat`."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from coldbelief.errors import UnusableImageError
from coldbelief.learning.batches import evenly_spaced
from coldbelief.needs import ImageFormat
from coldbelief.sequences import Images

MAX_ASPECT = 32
N_SURVEYED = 64
_MOST_RESCALING = 10
_FRAME_WHITE = 225
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def survey_format(images: Images, size: int | None = None, mpp: float | None = None) -> ImageFormat:
    """Choose a format from an even sample of the images. By default, large ones shrink up to fourfold."""
    sides, lengths, deep_whites = [], [], []
    channels, white, aspect = 1, 1.0, 1.0
    for index in evenly_spaced(len(images), N_SURVEYED).tolist():
        pixels = _as_array(images[index], index)
        side = min(pixels.shape[:2])
        own_mpp = images.mpp[index]
        sides.append(side)
        lengths.append(side * ((mpp or np.nan) if np.isnan(own_mpp) else own_mpp))
        aspect = max(aspect, max(pixels.shape[:2]) / side)
        if (pixels != pixels[:, :, :1]).any():
            channels = 3
        if pixels.dtype == np.uint16:
            deep_whites.append(_deep_white(pixels))
        elif pixels.dtype != np.uint8 and pixels.min() >= 0 and 1.5 < pixels.max() <= 255:
            white = 255.0
    native = int(np.median(sides))
    microns = None if np.isnan(lengths).any() else float(np.sort(lengths)[(len(lengths) - 1) // 2])
    size = size or min(native, int(np.clip(native // 4, 160, 256)))
    return ImageFormat(size, channels, white, max(deep_whites, default=None), native, microns, aspect, channels == 3)


def read_formatted(images: Images, index: int, image_format: ImageFormat) -> np.ndarray:
    """Read one image, and format it unless it was stored in that format."""
    if images.format == image_format:
        return images[index]
    pixels, mpp = _as_array(images[index], index), images.mpp[index]
    if image_format.trims_frames and image_format.native and not (image_format.microns and mpp > 0):
        pixels = _without_frame(pixels, image_format.native)
    return format_image(pixels, image_format, index, mpp)


def format_image(image: Any, image_format: ImageFormat, index: int, mpp: float = np.nan) -> np.ndarray:
    """Convert an image's type, channels and size. ``index`` names it if it cannot be used."""
    pixels = _with_channels(_with_white_at_one(_as_array(image, index), image_format), image_format.channels)
    shorter = min(pixels.shape[:2])
    fields_across = shorter * float(mpp) / image_format.microns if image_format.microns and mpp > 0 else 1.0
    if not 1 / _MOST_RESCALING <= fields_across <= _MOST_RESCALING:
        problem = f"is {shorter * mpp:.3g} microns across, where the model's images are {image_format.microns:.3g}"
        raise UnusableImageError(index, problem)
    shape = [max(round(side * fields_across * image_format.size / shorter), 1) for side in pixels.shape[:2]]
    pixels = resized(pixels, shape)
    if min(shape) < image_format.size:
        padding = [(0, max(image_format.size - side, 0)) for side in shape]
        pixels = np.pad(pixels, [*padding, (0, 0)], "symmetric")
    return np.array(np.broadcast_to(pixels, (*pixels.shape[:2], image_format.channels)), order="C")


def resized(pixels: np.ndarray, shape: list[int]) -> np.ndarray:
    """Resample bytes or floats, with their channels last, to this height and width."""
    if tuple(shape) == pixels.shape[:2]:
        return pixels
    batch = torch.from_numpy(np.array(pixels, order="C"))[None].permute(0, 3, 1, 2)
    return functional.interpolate(batch, shape, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def _without_frame(pixels: np.ndarray, least_side: int) -> np.ndarray:
    """Cut off as much white margin as all four sides have, since resizing it away would shrink the tissue."""
    while pixels.dtype == np.uint8 and min(pixels.shape[:2]) >= least_side + 2:
        if any(edge.min() < _FRAME_WHITE for edge in (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])):
            break
        pixels = pixels[1:-1, 1:-1]
    return pixels


def _with_white_at_one(pixels: np.ndarray, image_format: ImageFormat) -> np.ndarray:
    """Leave bytes as they are, and turn any other type into float32."""
    if pixels.dtype == np.uint8:
        return pixels
    white = 1.0 if pixels.dtype == bool else image_format.white
    if pixels.dtype == np.uint16:
        white = image_format.deep_white or _deep_white(pixels)
    return pixels.astype(np.float32) / np.float32(white)


def _with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Turn colour into grey if the model has one channel."""
    if pixels.shape[2] <= channels:
        return pixels
    grey = (pixels * _LUMA).sum(2, keepdims=True)
    return grey.round().astype(np.uint8) if pixels.dtype == np.uint8 else grey


def _deep_white(pixels: np.ndarray) -> float:
    return 4095.0 if pixels.max() <= 4095 else 65535.0


def _as_array(image: Any, index: int) -> np.ndarray:
    """Return an image of any kind as an array of shape (height, width, 1 or 3)."""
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


def as_floats(pixels: np.ndarray) -> np.ndarray:
    """Return formatted pixels as float32, with black at 0 and white at 1."""
    return pixels * np.float32(1 / 255) if pixels.dtype == np.uint8 else pixels
