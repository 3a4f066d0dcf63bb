"""What an image looks like, in statistics that no training has shaped.

A trained network keeps what tells its classes apart, and loses much of what tells other tissue from theirs. So
familiarity is also judged on the two finest levels of a Laplacian pyramid, after Portilla and Simoncelli (2000).
Coarser levels vary so much within one laboratory that they hide the differences between laboratories.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from coldbelief.imaging.stains import Palette
from coldbelief.tissue import DARKEST_GLASS, off_glass

# Glass is bright, and varies by less than this over three cells of four pixels.
_CELL, _FLAT = 4, 16 / 255
_TONE_QUANTILES = (0.1, 0.5, 0.9)


def describe_texture(floats: np.ndarray, stained: bool) -> np.ndarray:
    """Return statistics of a float image that another stain or light hardly changes.

    The glass of a ``stained`` image is left out.
    """
    pixels = torch.from_numpy(floats).permute(2, 0, 1).contiguous()
    weights = _away_from_glass(pixels[1:2]) if stained else torch.ones_like(pixels[:1])
    brightness, hue = _brightness_and_hue(pixels, weights)

    # Hue is left out at the finest level, where JPEG keeps none.
    low = _blurred(torch.cat([brightness, hue]))
    fine_band = brightness - low[:1]
    fine = _moments(_structure(brightness, fine_band, low[:1]), weights)

    halved, weights = low[:, ::2, ::2], weights[:, ::2, ::2]
    low = _blurred(halved)
    bands = halved - low
    finer_contrast = functional.avg_pool2d(fine_band.abs(), 2, ceil_mode=True)
    maps = [*_structure(halved[:1], bands[:1], low[:1]), finer_contrast, bands[1:], bands[1:].abs(), low[1:]]
    return torch.cat([fine, _moments(maps, weights)]).numpy()


def describe_colours(floats: np.ndarray, stained: bool) -> np.ndarray:
    """Return the palette of stained tissue.

    Any other image gets its grey levels, with the shares at the darkest and the brightest, which show a CT window.
    """
    sample = floats[::2, ::2]
    if stained:
        return Palette.of(sample[off_glass(sample)]).coordinates.astype(np.float32)
    darkest, brightest = floats.min(), floats.max()
    clipped = np.sqrt([np.mean(floats == darkest), np.mean(floats == brightest)])
    return np.r_[np.quantile(sample, _TONE_QUANTILES), darkest, brightest, clipped].astype(np.float32)


def _away_from_glass(green: Tensor) -> Tensor:
    """Weigh each pixel by nearly zero if it is on or beside flat glass, whose edge would pass for texture."""

    def highest(cells: Tensor, side: int) -> Tensor:
        return functional.max_pool2d(cells, side, 1, side // 2)

    # The edge is repeated outwards, so that even a sliver of glass there is wide enough to be found.
    padded = functional.pad(green, [2 * _CELL] * 4, "replicate")
    extremes = highest(functional.max_pool2d(torch.cat([padded, -padded]), _CELL, ceil_mode=True), 3)
    brightest, darkest = extremes[:1], -extremes[1:]
    is_glass = (brightest - darkest < _FLAT) & (darkest > DARKEST_GLASS / 255)
    weights = 1.001 - highest(is_glass.float(), 7)[:, 2:-2, 2:-2]
    return functional.interpolate(weights[None], green.shape[1:])[0]


def _brightness_and_hue(pixels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Standardise the channels. Return their mean, and the part of red against blue that it does not explain."""
    shares = weights.flatten() / weights.sum()

    def mean_of(maps: Tensor) -> Tensor:
        return (maps.flatten(1) @ shares)[:, None, None]

    channels = pixels - mean_of(pixels)
    channels /= mean_of(channels.square()).sqrt() + 0.005
    brightness = channels.mean(0, keepdim=True)
    brightness /= mean_of(brightness.square()).sqrt().clamp(min=1e-3)
    if len(channels) == 1:
        return brightness, channels[:0]
    hue = channels[:1] - channels[2:]
    hue -= brightness * mean_of(hue * brightness)
    return brightness, hue / (mean_of(hue.square()).sqrt() + 0.01)


def _structure(level: Tensor, band: Tensor, low: Tensor) -> list[Tensor]:
    """Return maps of a level's detail and its surroundings, of the strength of edges, and of how parallel they are."""
    padded = functional.pad(level, (1, 1, 1, 1), "replicate")
    across = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    down = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    products = torch.cat([across.square() + down.square(), across.square() - down.square(), 2 * across * down])
    energy, upright, diagonal = _blurred(products).split(1)
    coherence = (upright.square() + diagonal.square()).sqrt() / (energy + 1e-6)
    return [band, band.abs(), low, low.abs(), energy.sqrt(), coherence]


def _moments(maps: list[Tensor], weights: Tensor) -> Tensor:
    """Return the maps' means, spreads and correlations, on scales where they are nearly Gaussian."""
    values, shares = torch.cat(maps).flatten(1), weights.flatten() / weights.sum()
    means = values @ shares
    centred = values - means[:, None]
    covariance = (centred * shares) @ centred.T
    spreads = covariance.diagonal().sqrt() + 1e-4
    rows, columns = torch.triu_indices(len(values), len(values), 1)
    correlations = (covariance / spreads / spreads[:, None])[rows, columns]
    return torch.cat([(means / spreads).asinh(), spreads.log(), (0.999 * correlations).atanh()])


def _blurred(maps: Tensor) -> Tensor:
    """Filter with the binomial weights 1, 4, 6, 4, 1 along both axes."""
    maps = functional.pad(maps, (2, 2, 2, 2), "replicate")
    for _ in range(4):
        maps = maps[:, :, 1:] + maps[:, :, :-1]
        maps = maps[:, 1:] + maps[:, :-1]
    return maps / 256
