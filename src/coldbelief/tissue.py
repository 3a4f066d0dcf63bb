"""Telling stained tissue from glass by its colour. Images are RGB, with the channels last."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

# Haematoxylin and eosin both absorb green most; glass, dust, shadows and green ink do not.
_LEAST_TINT = 12
DARKEST_GLASS = 170
_LEAST_TISSUE = 0.01
_FLATTEST = 3.0


class Content(IntEnum):
    """What the colours of an image say that it shows."""

    TISSUE = 0
    UNSTAINED = 1
    BLANK = 2


def tissue_mask(pixels: np.ndarray) -> np.ndarray:
    """Mark the tissue in the bytes of a slide's overview, whose glass may have a tint of its own."""
    sample = pixels.reshape(-1, 3)[:: max(pixels.size // 300_000, 1)].astype(np.int16)
    glass = np.percentile(sample, 90, axis=0).astype(np.int16)
    shows_glass = glass.min() > 200 and (np.abs(sample - glass).max(axis=1) <= 4).mean() > 0.1
    mask = _is_tinted(pixels)
    if shows_glass:
        mask &= (pixels < glass - _LEAST_TINT).any(axis=2)
    return mask


def off_glass(floats: np.ndarray) -> np.ndarray:
    """Mark the pixels of a float image that are not glass, which is bright and has next to no stain.

    If hardly any are, all are marked, so that statistics of the marked pixels always exist.
    """
    green = floats[..., 1]
    tint = np.maximum(floats[..., 0], floats[..., 2]) - green
    marked = (green < DARKEST_GLASS / 255) | (tint >= _LEAST_TINT / 255)
    return marked if marked.mean() >= _LEAST_TISSUE else np.ones_like(marked)


def content_of(floats: np.ndarray, stained: bool) -> tuple[Content, float]:
    """Judge one tile or field, and return the share of it that is not glass.

    It is blank if it shows bright glass and next to nothing else. To a model that is not of stained tissue, every
    image is wholly tissue.
    """
    if not stained:
        return Content.TISSUE, 1.0
    sample = floats[::3, ::3] * 255
    green = sample[:, :, 1]
    stained_share = (_is_tinted(sample) & (green < green.max() - 8)).mean()
    if green.mean() >= DARKEST_GLASS and (green.std() < _FLATTEST or stained_share < _LEAST_TISSUE):
        return Content.BLANK, 0.0
    content = Content.UNSTAINED if stained_share < _LEAST_TISSUE else Content.TISSUE
    return content, float(off_glass(floats[::3, ::3]).mean())


def looks_stained(images: Sequence[np.ndarray]) -> bool:
    """Tell whether nearly all of some float images are pink or purple on the whole, and are not flat."""
    red, green, blue = 255 * np.array([image[::3, ::3].mean(axis=(0, 1)) for image in images]).T
    has_texture = np.array([255 * image[::3, ::3, 1].std() >= _FLATTEST for image in images])
    tinted = (np.minimum(red, blue) > green) & (np.maximum(red, blue) > green + 5) & (np.maximum(red, blue) <= 255)
    return bool((tinted & has_texture).mean() > 0.8)


def _is_tinted(pixels: np.ndarray) -> np.ndarray:
    return np.maximum(pixels[..., 0], pixels[..., 2]).astype(np.int16) - pixels[..., 1] >= _LEAST_TINT
