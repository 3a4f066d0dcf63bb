"""Examples that are each a bag of tiles, such as slides, and the attention that pools a bag."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coldbelief.errors import InputError
from coldbelief.learning.batches import stream
from coldbelief.learning.rows import ArrayRows

_SURVEYED_TILES = 8192
_TILES_AN_UPDATE = 8192
_NEVER_THINNED = 32


class Bags:
    """Rows for `DBNClassifier` and `DBNSurvival` that are each an array of shape (tiles, features).

    ``arrays`` is any sequence of them. It is read a bag at a time, and again on each use, so memory maps suit it
    best. ``table`` is a data frame with a row of covariates for each bag.
    """

    def __init__(self, arrays: Any, table: Any = None) -> None:
        if table is not None and len(table) != len(arrays):
            raise InputError(f"There are {len(arrays)} bags but {len(table)} rows of covariates.")
        self.arrays, self.table = arrays, table
        self._numbers = np.arange(len(arrays))

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def shape(self) -> tuple[int, int]:
        """Bags and features."""
        return len(self), self[0].shape[1] if len(self) else 0

    def __getitem__(self, chosen: Any) -> Any:
        """One bag's tiles for a whole number, and otherwise those bags, still unread."""
        if isinstance(chosen, Integral):
            number = int(self._numbers[int(chosen)])
            tiles = np.asarray(self.arrays[number])
            if tiles.ndim != 2 or not tiles.size or tiles.dtype.kind not in "fiub":
                raise InputError(f"Bag {number} must hold numbers of shape (tiles, features), not {tiles.shape}.")
            return tiles
        subset, places = copy.copy(self), np.arange(len(self))[chosen]
        subset._numbers, subset.table = self._numbers[places], None if self.table is None else self.table.iloc[places]
        return subset

    def survey(self) -> np.ndarray:
        """A fixed sample of tiles, as many from each bag."""
        count, width = -(-_SURVEYED_TILES // len(self)), self.shape[1]
        samples = (self.read(bag, width, count, stream(0, "survey", bag))[:] for bag in range(len(self)))
        return torch.cat(list(samples)).numpy()

    def means(self) -> np.ndarray:
        """Each bag's mean tile."""
        width = self.shape[1]
        bags = (self.read(bag, width) for bag in range(len(self)))
        return np.stack([tiles.map(lambda rows: rows.sum(0)[None]).sum(0).numpy() / len(tiles) for tiles in bags])

    def read(self, bag: int, width: int, count: int = 0, rng: np.random.Generator | None = None) -> ArrayRows:
        """A bag's tiles, checked as they are used. With ``rng``, at most ``count`` of them, and half of a large bag."""
        tiles, number = self[bag], self._numbers[bag]
        if tiles.shape[1] != width:
            raise InputError(f"Bag {number} has {tiles.shape[1]} features a tile, where {width} are expected.")
        if rng:
            count = min(count, len(tiles), max(len(tiles) // 2, _NEVER_THINNED))
            tiles = tiles[np.sort(rng.choice(len(tiles), count, replace=False))]

        def checked(rows: Tensor) -> Tensor:
            rows = rows.float()
            if not rows.sum().isfinite():
                raise InputError(f"Bag {number} contains NaN or infinity.")
            return rows

        return ArrayRows(tiles, checked)


def sample_of(X: np.ndarray | Bags) -> np.ndarray:
    """Rows as they are, or some of the tiles of bags."""
    return X.survey() if isinstance(X, Bags) else X


def attend(evidence: Tensor) -> Tensor:
    """Pool tiles, along the first axis, with each output attending to the tiles that speak most for it.

    Attention has no weights of its own to overfit a few slides with, and lies where the evidence is.
    """
    return (evidence.softmax(0) * evidence).sum(0)


@dataclass(frozen=True)
class Examples:
    """Rows or bags, which give one output each when a function of standardised rows is applied."""

    X: np.ndarray | Bags
    mean: np.ndarray
    scale: np.ndarray

    def __len__(self) -> int:
        return len(self.X)

    def batch(self, function: Callable[[Tensor], Tensor], chosen: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Outputs for training, in which a bag shows a random part of its tiles."""
        if not isinstance(self.X, Bags):
            return function(self.rows()[chosen])
        tiles = [self.X.read(bag, len(self.mean), _TILES_AN_UPDATE // len(chosen), rng)[:] for bag in chosen]
        evidence = function(self._standardised(torch.cat(tiles), torch.float32))
        return torch.stack([attend(each) for each in evidence.split([len(each) for each in tiles])])

    def outputs(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype = torch.float64) -> np.ndarray:
        """Of every example. Double precision keeps a row's result from depending on its batch beyond rounding there."""
        evaluate = torch.no_grad()(lambda rows: function(rows).cpu())
        if not isinstance(self.X, Bags):
            return self.rows(dtype).map(evaluate).double().numpy()
        evidence = (tiles.map(lambda rows: evaluate(self._standardised(rows, torch.float32))) for tiles in self._bags())
        return np.stack([attend(each.double()).numpy() for each in evidence])

    def rows(self, dtype: torch.dtype = torch.float32) -> ArrayRows:
        """Standardised rows, or a sample of tiles."""
        return ArrayRows(sample_of(self.X), lambda rows: self._standardised(rows, dtype))

    def _bags(self) -> Iterator[ArrayRows]:
        assert isinstance(self.X, Bags)
        return (self.X.read(bag, len(self.mean)) for bag in range(len(self)))

    def _standardised(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.mean.any() and (self.scale == 1).all():
            return rows.to(dtype)
        mean, scale = (
            torch.tensor(each).to(torch.promote_types(rows.dtype, dtype)) for each in (self.mean, self.scale)
        )
        return (rows.to(mean.dtype) - mean).div_(scale).to(dtype)
