"""A sample of the training tissue, for pre-training filters and for telling whether it is stained."""

from collections.abc import Iterator

import numpy as np

from coldbelief.imaging.formatting import format_image, read_formatted
from coldbelief.imaging.slide_reading import open_tiles
from coldbelief.learning.batches import stream
from coldbelief.needs import ImageFormat
from coldbelief.progress import track
from coldbelief.sequences import Cases

_SAMPLED_PARTS, _SAMPLED_IMAGES = 64, 512


def sample_tissue(cases: Cases, image_format: ImageFormat, seed: int) -> Iterator[list[np.ndarray]]:
    """For some of the cases, yield a few formatted tiles of one slide, or a list of one image."""
    rng = stream(seed, "sample")
    n_cases = _SAMPLED_PARTS if cases.slides else _SAMPLED_IMAGES
    chosen = rng.permutation(len(cases))[:n_cases].tolist()
    for case in track("Sampling tissue", chosen, len(chosen)):
        positions = cases.positions(case)
        position = positions[int(rng.integers(len(positions)))]
        if not cases.slides:
            yield [read_formatted(cases.images, position, image_format)]
            continue
        tiles = open_tiles(cases.slides[position], image_format)
        places = rng.permutation(len(tiles))[: _SAMPLED_IMAGES // len(chosen)]
        if len(places):
            yield [format_image(tiles[place], image_format, case) for place in places.tolist()]
