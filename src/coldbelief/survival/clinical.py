"""Clinical columns, which are numbers or categories with gaps, as the columns of a Cox model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from coldbelief.errors import InputError
from coldbelief.labels import spelling_key
from coldbelief.survival.cox import Outcomes, ridge_evidence

_FEWEST_OF_A_LEVEL, _MOST_LEVELS = 3, 200
# Prior precisions of log hazard ratios: for a standard deviation of a number or of a trend, and for a level off it.
_NUMBER_PENALTY, _TREND_PENALTY, _LEVEL_PENALTIES = 15.0, 3.0, (64.0, 3.0)


@dataclass(frozen=True)
class _Number:
    """A standardised number. A gap counts as the median, and a value outside the training range as its nearer end."""

    name: str
    low: float
    median: float
    high: float
    spread: float

    @classmethod
    def fit(cls, name: str, column: pd.Series) -> Self:
        known = _numbers(name, column).dropna()
        low, median, high = np.percentile(known, [0, 50, 100]) if len(known) else np.zeros(3)
        return cls(name, low, median, high, float(known.std()) if high > low else 1.0)

    def penalised(self, column: pd.Series) -> list[tuple[np.ndarray, float]]:
        values = _numbers(self.name, column).fillna(self.median).clip(self.low, self.high).to_numpy()
        return [((values - self.median) / self.spread, _NUMBER_PENALTY)] if self.high > self.low else []


@dataclass(frozen=True)
class _Category:
    """An indicator for each level. A gap, and a level that training hardly saw, count as the average."""

    name: str
    levels: list[str]
    shares: list[float]
    penalty: float

    @classmethod
    def fit(cls, name: str, column: pd.Series, outcomes: Outcomes) -> Self:
        """Levels stay near their trend, unless the outcomes show that they are in no order."""
        counts = _texts(column.sort_values() if column.dtype == "category" else column).value_counts(sort=False)
        counts = counts[counts >= _FEWEST_OF_A_LEVEL]
        if len(counts) > _MOST_LEVELS:
            raise InputError(f"The covariate {name!r} has {len(counts)} levels, where {_MOST_LEVELS} is the limit.")
        counts = counts if column.dtype == "category" else counts.sort_index()
        tight = cls(name, counts.index.tolist(), (counts / counts.sum()).tolist(), _LEVEL_PENALTIES[0])

        def evidence(candidate: Self) -> float:
            design, penalty = _side_by_side(candidate.penalised(column), len(column))
            return ridge_evidence(design, outcomes, penalty)

        return max(tight, replace(tight, penalty=_LEVEL_PENALTIES[1]), key=evidence)

    def penalised(self, column: pd.Series) -> list[tuple[np.ndarray, float]]:
        """Stages and grades sort into their order, so levels also share a trend along it."""
        if len(self.levels) < 2:
            return []
        centred, places = self._indicators(column) - self.shares, np.arange(len(self.levels))
        trend = centred @ places / np.sqrt(np.cov(places, aweights=self.shares, ddof=0))
        on_trend = _TREND_PENALTY if len(places) > 2 else _NUMBER_PENALTY
        return [(trend, on_trend), *((values, self.penalty) for values in centred.T)]

    def _indicators(self, column: pd.Series) -> np.ndarray:
        return np.vstack([np.eye(len(self.levels)), self.shares])[self.codes(column)]

    def codes(self, column: pd.Series) -> np.ndarray:
        """Return the number of each cell's level, whatever its letter case, or -1."""
        places = {spelling_key(level): place for place, level in enumerate(self.levels)}
        places |= {level: place for place, level in enumerate(self.levels)}
        found = _texts(column).map(lambda text: places.get(text, places.get(spelling_key(text), -1)), "ignore")
        return found.astype(float).fillna(-1).to_numpy(int)


@dataclass(frozen=True)
class Covariates:
    """What training saw of each clinical column."""

    columns: list[_Number | _Category]

    @classmethod
    def fit(cls, table: pd.DataFrame, names: Sequence[str], outcomes: Outcomes) -> Self:
        def fit(name: str, column: pd.Series) -> _Number | _Category:
            is_number = pd.api.types.is_numeric_dtype(column)
            return _Number.fit(name, column) if is_number else _Category.fit(name, column, outcomes)

        return cls([fit(name, _column(table, name)) for name in names])

    def design(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns for a ridge regression, and the penalty that suits each."""
        parts = [part for each in self.columns for part in each.penalised(_column(table, each.name))]
        return _side_by_side(parts, len(table))

    def unknown_levels(self, table: pd.DataFrame) -> dict[str, list[str]]:
        """List the texts that count as gaps, since training saw few or none of them."""
        categories = ((each, _column(table, each.name)) for each in self.columns if isinstance(each, _Category))
        found = {each.name: sorted(set(_texts(cells[each.codes(cells) < 0]).dropna())) for each, cells in categories}
        return {name: texts for name, texts in found.items() if texts}

    @property
    def kinds(self) -> dict[str, str]:
        return {each.name: "number" if isinstance(each, _Number) else "category" for each in self.columns}

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(each) for each in self.columns]

    @classmethod
    def from_json(cls, saved: list[dict[str, Any]]) -> Self:
        return cls([(_Category if "levels" in each else _Number)(**each) for each in saved])


def _side_by_side(parts: list[tuple[np.ndarray, float]], n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    values = np.array([values for values, _ in parts]).reshape(len(parts), n_rows)
    return values.T, np.array([penalty for _, penalty in parts])


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    if list(table.columns).count(name) != 1:
        raise InputError(f"The covariate {name!r} must be one column of a data frame X, or of the bags' table.")
    return table[name]


def _numbers(name: str, column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if (wrong := column.notna() & ~np.isfinite(numbers)).any():
        raise InputError(f"The covariate {name!r} must hold finite numbers, not {column[wrong].tolist()[0]!r}.")
    return numbers


def _texts(column: pd.Series) -> pd.Series:
    """A gap turns a column of whole numbers into floats, which must still name the same levels."""
    return column.astype(object).map(
        lambda value: f"{value:.15g}" if isinstance(value, float) else str(value), na_action="ignore"
    )
