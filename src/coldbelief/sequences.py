"""The forms in which images and slides pass from the readers of data to the models."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd

from coldbelief.errors import InputError
from coldbelief.needs import ImageFormat

_TILES_AT_ONCE = 512

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""A function like `map`, which may work on several items at once."""


class ImageReader(ABC):
    """A place that images are kept in, such as files or an archive. Each image there has a key."""

    format: ImageFormat | None = None
    """The format that the images already have, if any."""

    @abstractmethod
    def read(self, key: Any) -> Any:
        """Return the pixels of one image."""

    def describe(self, key: Any) -> str:
        """Name an image for a message."""
        return f"Image {key}"

    def identify(self, key: Any) -> Any:
        """Return a value that changes whenever the image does."""
        return hashlib.sha256(np.ascontiguousarray(self.read(key)).data).digest()


class BagReader(ImageReader):
    """A place that keeps slides as the features of their tiles. It reads arrays of shape (tiles, features)."""

    @abstractmethod
    def mean(self, key: Any) -> np.ndarray:
        """Return a slide's `mean_tile`, without reading it again."""


def mean_tile(tiles: Any, name: str) -> np.ndarray:
    """Average the rows of any array, a few at a time. One that has NaN or infinity is refused by its ``name``."""
    import torch  # it widens half floats many times faster than NumPy

    total = np.zeros(tiles.shape[1])
    for start in range(0, len(tiles), _TILES_AT_ONCE):
        chunk = np.require(tiles[start : start + _TILES_AT_ONCE], tiles.dtype.newbyteorder("="), ["C", "W"])
        rows = torch.from_numpy(chunk).float()
        total += rows.sum(0).numpy()
        if not np.isfinite(total).all():
            tile = start + int(rows.isfinite().all(1).int().argmin())
            raise InputError(f"{name} contains NaN or infinity, first in tile {tile}.")
    return (total / len(tiles)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class _Given(ImageReader):
    """Reads from an array, a list, a PyTorch data set or any other sequence of the caller's."""

    sequence: Any

    def read(self, key: int) -> Any:
        return self.sequence[int(key)]


@dataclass(frozen=True, eq=False)
class Images:
    """A sequence of images, or of bags, read one at a time. ``mpp`` has each one's microns a pixel, or NaN."""

    reader: ImageReader
    keys: np.ndarray
    mpp: np.ndarray

    @classmethod
    def read_by(cls, reader: ImageReader, keys: Any) -> Self:
        return cls(reader, np.asarray(keys), np.full(len(keys), np.nan))

    @classmethod
    def of(cls, given: Any) -> "Images":
        """Wrap any sequence of images. None stands for an empty one."""
        if isinstance(given, Images):
            return given
        if isinstance(given, Cases):
            return given.images
        if given is None or isinstance(given, pd.Series):
            given = [] if given is None else list(given)
        return cls.read_by(_Given(given), np.arange(len(given)))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Any:
        return self.reader.read(self.keys[index])

    def subset(self, indices: Any) -> Self:
        return replace(self, keys=self.keys[indices], mpp=self.mpp[indices])

    def describe(self, index: int) -> str:
        return self.reader.describe(self.keys[index])

    def identify(self) -> list[Any]:
        """Return values that change whenever an image or its scale does."""
        return [*map(self.reader.identify, self.keys), self.mpp.tolist()]

    @property
    def format(self) -> ImageFormat | None:
        return self.reader.format


class TileGrid(Protocol):
    """The tiles of a slide that hold tissue. ``corners`` and ``side`` are in pixels of the finest level."""

    corners: np.ndarray
    side: int

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> np.ndarray: ...

    def at(self, corner: np.ndarray) -> np.ndarray:
        """Read the tile that has this left and top."""


@runtime_checkable
class SlideLike(Protocol):
    """What a model needs of a slide. `coldbelief.data.slides.Slide` provides it for files."""

    @property
    def path(self) -> str | Path: ...

    def tiles(self, microns: float, pixels: int, mapper: Mapper = map) -> TileGrid:
        """Find the squares of tissue that are ``microns`` wide, to be read at about ``pixels`` a side."""

    def cache_key(self) -> bytes:
        """Return a digest of everything that decides the tiles."""


@dataclass(frozen=True, eq=False)
class Cases:
    """Images or slides, gathered into the cases that each get one result.

    ``members`` lists the positions of each case's parts. Without it, every part is a case of its own.
    ``covariates`` has a row of clinical columns for each case.
    """

    images: Images
    slides: Sequence[SlideLike] = ()
    members: Sequence[np.ndarray] | None = None
    covariates: pd.DataFrame | None = None

    @classmethod
    def of(cls, given: Any, covariates: pd.DataFrame | None = None) -> "Cases":
        """Wrap a sequence in which a case is a slide, an image, or a list of either."""
        if isinstance(given, Cases):
            return given if covariates is None else replace(given, covariates=covariates)
        parts, members = list(given) if isinstance(given, pd.Series) else given, None
        if _holds_lists(parts):
            lists = [case if isinstance(case, list) else [case] for case in parts]
            parts = [part for case in lists for part in case]
            members = _consecutive([len(case) for case in lists])
        if holds_slides(parts):
            return cls(Images.of(None), list(parts), members, covariates)
        return cls(Images.of(parts), (), members, covariates)

    def __len__(self) -> int:
        return len(self.slides or self.images) if self.members is None else len(self.members)

    def positions(self, case: int) -> list[int]:
        """Return the positions of a case's parts among the ``slides`` or the ``images``."""
        return [case] if self.members is None else self.members[case].tolist()

    def slides_of(self, case: int) -> list[SlideLike]:
        return [self.slides[position] for position in self.positions(case)]

    def grouped(self, sizes: list[int]) -> "Cases":
        """Gather single parts into cases of these sizes, in order. Each keeps the covariates of its first part."""
        members = _consecutive(sizes)
        covariates = None if self.covariates is None else self.covariates.iloc[[each[0] for each in members]]
        return replace(self, members=members, covariates=covariates)

    def subset(self, cases: Sequence[int] | np.ndarray) -> "Cases":
        """Keep some of the cases, and only their parts, so that little is sent to another process."""
        each = [self.positions(case) for case in cases]
        positions = [position for own in each for position in own]
        members = None if self.members is None else _consecutive([len(own) for own in each])
        covariates = None if self.covariates is None else self.covariates.iloc[list(cases)]
        if self.slides:
            return Cases(self.images, [self.slides[position] for position in positions], members, covariates)
        return Cases(self.images.subset(positions), (), members, covariates)


def holds_slides(given: Any) -> bool:
    """Tell whether a sequence of cases is of slides. Cases are all of one kind, so the first decides."""
    if isinstance(given, Cases):
        return bool(given.slides)
    if isinstance(given, pd.Series):
        given = given.array
    if not isinstance(given, Sequence | np.ndarray | pd.api.extensions.ExtensionArray) or not len(given):
        return False
    first = given[0]
    return isinstance(first[0] if isinstance(first, list) and first else first, SlideLike)


def _holds_lists(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return any(isinstance(case, list) for case in given)
    return given is not None and not isinstance(given, Images) and len(given) > 0 and isinstance(given[0], list)


def _consecutive(sizes: list[int]) -> list[np.ndarray]:
    ends = np.cumsum(sizes, dtype=int)
    return [np.arange(end - size, end) for size, end in zip(sizes, ends, strict=True)]
