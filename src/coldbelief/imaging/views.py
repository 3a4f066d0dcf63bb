"""The squares that a network is trained and tested on, as floats of shape (views, side, side, channels)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from coldbelief.imaging.formatting import as_floats

_OBJECT_ZOOM, _TEXTURE_ZOOM = 0.1, 0.3
# A scan is swept in steps of four pixels, so whatever it finds is up to two from the centre.
_SHIFT = 2.0


def random_views(images: Sequence[np.ndarray], side: int, turn: bool, rng: np.random.Generator) -> np.ndarray:
    """Cut a random square from each image; with ``turn``, in one of its eight rotations and mirror images."""
    views = np.empty((len(images), side, side, images[0].shape[2]), np.float32)
    for view, pixels, (down, across, symmetry) in zip(views, images, rng.random((len(images), 3)), strict=True):
        top, left = int(down * (pixels.shape[0] - side + 1)), int(across * (pixels.shape[1] - side + 1))
        crop = torch.from_numpy(pixels[top : top + side, left : left + side])
        if turn:
            flips = int(symmetry * 8)
            crop = crop.flip([axis for axis in (0, 1) if flips >> axis & 1])
            crop = crop.transpose(0, 1) if flips >> 2 else crop
        view[:] = as_floats(crop.contiguous().numpy())
    return views


def centred_views(images: Sequence[np.ndarray], side: int, turn: bool, rng: np.random.Generator) -> np.ndarray:
    """Cut the centre of each image, a little shifted and zoomed. With ``turn``, mirror and rotate it at random."""
    size = min(min(pixels.shape[:2]) for pixels in images)
    squares = np.stack([as_floats(centre(pixels, size)) for pixels in images])
    return _warped(squares, side, turn, _OBJECT_ZOOM, min(_SHIFT, (size - side) / 2), "bilinear", rng)


def texture_views(images: Sequence[np.ndarray], side: int, turn: bool, rng: np.random.Generator) -> np.ndarray:
    """Cut `random_views`. If they ``turn`` and there is room, half are also zoomed and rotated by any angle."""
    room, half = side * 3 // 2, len(images) // 2
    if not turn or not half or min(min(pixels.shape[:2]) for pixels in images) < room:
        return random_views(images, side, turn, rng)
    warped = _warped(random_views(images[:half], room, False, rng), side, True, _TEXTURE_ZOOM, 0, "bicubic", rng)
    return np.concatenate([warped, random_views(images[half:], side, turn, rng)])


def centre(pixels: np.ndarray, side: int) -> np.ndarray:
    top, left = ((extent - side) // 2 for extent in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


def symmetries(square: np.ndarray) -> np.ndarray:
    """Stack a square's four rotations and their mirror images, with the square itself first."""
    return np.stack([np.rot90(side, turns) for side in (square, square[::-1]) for turns in range(4)])


def _warped(
    squares: np.ndarray, side: int, turn: bool, zoom: float, shift: float, mode: str, rng: np.random.Generator
) -> np.ndarray:
    count, size = squares.shape[:2]
    angle, mirror = turn * rng.uniform(0, 2 * np.pi, count), 1 - 2 * turn * rng.integers(2, size=count)
    cosine, sine = np.exp(rng.uniform(-zoom, zoom, count)) * side / size * [np.cos(angle), np.sin(angle)]
    across, down = rng.uniform(-1, 1, (2, count)) * 2 * shift / size
    maps = torch.tensor(np.array([[mirror * cosine, -sine, across], [mirror * sine, cosine, down]])).permute(2, 0, 1)
    grid = functional.affine_grid(maps.float(), [count, 1, side, side], align_corners=False)
    views = functional.grid_sample(torch.from_numpy(squares).permute(0, 3, 1, 2), grid, mode, "reflection", False)
    return views.permute(0, 2, 3, 1).contiguous().numpy()
