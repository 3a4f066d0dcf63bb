"""Slides and images as bags of tile features, from pre-trained filters or from an encoder."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coldbelief.errors import ColdbeliefError
from coldbelief.learning.batches import evenly_spaced
from coldbelief.learning.convnet import ConvNet
from coldbelief.learning.encoders import load_encoder
from coldbelief.learning.images import ImageFormat, as_fractions, formatter
from coldbelief.learning.readout import texture_sizes, texture_statistics
from coldbelief.learning.slide_reading import describe_tiles, glances, holds_slides, open_tiles, parts_of
from coldbelief.learning.stains import TYPICAL, Palette
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.learning.tile_cache import Arrays, cached, digest_of, read_entry
from coldbelief.parallel import spread
from coldbelief.progress import log, track
from coldbelief.tissue import Glance

_PAIRED_LAYERS = 2
_PALETTE_TILES = 48
_LARGEST_HALF = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class EncoderSource:
    """An encoder by its name, which is loaded only if the cache lacks something."""

    name: str
    digest: str
    n_features: int
    n_embedding: int

    def __call__(self, images: list[np.ndarray]) -> np.ndarray:
        encoder = load_encoder(self.name)
        if encoder.digest != self.digest:
            raise ColdbeliefError(
                f"The weights of the encoder {self.name} are not those that this model was trained with."
            )
        return encoder.describe(images)


@dataclass(frozen=True)
class FilterSource:
    network: ConvNet

    @property
    def n_features(self) -> int:
        return sum(texture_sizes([len(layer.filters) for layer in self.network.conv_layers()], _PAIRED_LAYERS))

    @cached_property
    def digest(self) -> str:
        return digest_of(self.network)

    @torch.no_grad()
    def __call__(self, images: list[np.ndarray]) -> np.ndarray:
        maps = self.network.feature_maps(np.stack(images))
        return torch.cat(texture_statistics(maps, _PAIRED_LAYERS), dim=1).numpy()


@dataclass(frozen=True)
class TileReader:
    """If the tissue is ``stained``, its colours are normalised: ``by_slide``, or else for each tile alone."""

    format: ImageFormat
    stained: bool
    by_slide: bool

    def palette(self, sample: Iterable[np.ndarray]) -> Palette | None:
        """Of a slide, from some of its formatted tiles. They are not asked for unless it is needed."""
        if not (self.stained and self.by_slide):
            return None
        return Palette.of_tiles(as_fractions(np.stack([pixels[::4, ::4] for pixels in sample])))

    def colours(self, pixels: np.ndarray, palette: Palette | None) -> np.ndarray:
        fractions = as_fractions(pixels)
        return (palette or Palette.of(fractions[::2, ::2])).convert(fractions, TYPICAL) if self.stained else fractions


@dataclass(frozen=True)
class Extractor:
    """Gives each case an entry in the cache, with the ``features`` of its tiles and a ``glance`` at each."""

    reader: TileReader
    source: EncoderSource | FilterSource

    def entries(self, cases: Sequence[Any]) -> list[Path]:
        if holds_slides(cases):
            slides = list(dict.fromkeys(slide for case in cases for slide in parts_of(case)))
            for _ in spread("Slides", self.slide_entry, slides):
                pass  # another machine's path may mean nothing here, so the entries are looked up again
            return [self._joined([self.slide_entry(slide) for slide in parts_of(case)]) for case in cases]

        formatted = formatter(cases, self.reader.format)

        def entry(index: int) -> Path:
            return self._joined([self._image_entry(formatted(image, index)) for image in parts_of(cases[index])])

        with reproducible_threads():
            return list(track("Describing images", parallel_map(entry, range(len(cases))), len(cases)))

    def slide_entry(self, slide: Any) -> Path:
        """It also has each tile's ``corners``. Blank tiles are left out, unless there are no others."""

        def compute() -> Arrays:
            tiles = open_tiles(slide, self.reader.format)
            describe = partial(self._describe, palette=self._palette(tiles) if len(tiles) else None)
            found = describe_tiles(tiles, self.reader.format, describe)
            blank = found["glance"] == Glance.BLANK
            return {name: array[~blank | blank.all()] for name, array in found.items()}

        with reproducible_threads():
            return cached(slide.key, self._name, compute)

    @cached_property
    def _name(self) -> str:
        return f"{self.source.digest} {self.reader}"

    def _palette(self, tiles: Any) -> Palette | None:
        chosen = evenly_spaced(len(tiles), _PALETTE_TILES).tolist()
        palette = self.reader.palette(parallel_map(lambda index: self.reader.format.apply(tiles[index], index), chosen))
        if palette and palette.is_degenerate:
            log.warning("%s has too little contrast to normalise its stains; it is left as it is.", tiles.slide.path)
        return palette

    def _image_entry(self, pixels: np.ndarray) -> Path:
        content = hashlib.sha256(pixels.data).digest() + repr(pixels.shape).encode()
        return cached(content, f"{self.source.digest} {self.reader.stained}", lambda: self._describe([pixels], None))

    def _joined(self, entries: list[Path]) -> Path:
        def join() -> Arrays:
            parts = [read_entry(entry) for entry in entries]
            return {name: np.concatenate([part[name] for part in parts]) for name in ("features", "glance")}

        return entries[0] if len(entries) == 1 else cached("".join(path.name for path in entries).encode(), "", join)

    def _describe(self, images: list[np.ndarray], palette: Palette | None) -> Arrays:
        features = self.source([self.reader.colours(pixels, palette) for pixels in images])
        return {
            "features": features.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16),
            "glance": glances(map(as_fractions, images), self.reader.stained),
        }


@dataclass(frozen=True)
class StoredBags:
    entries: Sequence[Path]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_entry(self.entries[index])["features"]
