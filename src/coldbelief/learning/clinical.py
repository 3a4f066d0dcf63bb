"""Clinical columns, which are numbers or categories with gaps, as the columns of a Cox model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from coldbelief.errors import InputError

_FEWEST_OF_A_LEVEL = 3
# Prior precisions of log hazard ratios: for a standard deviation of a number, and for a level off its trend.
_NUMBER_PENALTY, _LEVEL_PENALTY = 10.0, 16.0


@dataclass(frozen=True)
class _Number:
    """Standardised. A gap counts as the median, and a value outside the training range as its nearer end."""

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

    def readable(self, column: pd.Series) -> dict[str, np.ndarray]:
        values = _numbers(self.name, column).fillna(self.median).clip(self.low, self.high).to_numpy()
        return {self.name: (values - self.median) / self.spread} if self.high > self.low else {}

    def penalised(self, column: pd.Series) -> list[tuple[np.ndarray, float]]:
        return [(values, _NUMBER_PENALTY) for values in self.readable(column).values()]


@dataclass(frozen=True)
class _Category:
    """An indicator for each level. A gap, and a level that training hardly saw, count as the average."""

    name: str
    levels: list[str]
    shares: list[float]

    @classmethod
    def fit(cls, name: str, column: pd.Series) -> Self:
        counts = _texts(column.sort_values() if column.dtype == "category" else column).value_counts(sort=False)
        counts = counts[counts >= _FEWEST_OF_A_LEVEL]
        counts = counts if column.dtype == "category" else counts.sort_index()
        return cls(name, counts.index.tolist(), (counts / counts.sum()).tolist())

    def readable(self, column: pd.Series) -> dict[str, np.ndarray]:
        indicators = zip(self.levels, self._indicators(column).T, strict=True)
        commonest = self.levels[np.argmax(self.shares)] if self.levels else None
        return {f"{self.name}={level}": values for level, values in indicators if level != commonest}

    def penalised(self, column: pd.Series) -> list[tuple[np.ndarray, float]]:
        """Stages and grades sort into their order, so levels also share a trend along it."""
        if len(self.levels) < 2:
            return []
        centred, places = self._indicators(column) - self.shares, np.arange(len(self.levels))
        trend = centred @ places / np.sqrt(np.cov(places, aweights=self.shares, ddof=0))
        return [(trend, _NUMBER_PENALTY), *((values, _LEVEL_PENALTY) for values in centred.T)]

    def _indicators(self, column: pd.Series) -> np.ndarray:
        codes = pd.Index(self.levels, dtype=object).get_indexer(_texts(column))
        return np.vstack([np.eye(len(self.levels)), self.shares])[codes]


@dataclass(frozen=True)
class Covariates:
    """What training saw of each clinical column."""

    columns: list[_Number | _Category]

    @classmethod
    def fit(cls, table: pd.DataFrame, names: Sequence[str]) -> Self:
        columns = ((name, _column(table, name)) for name in names)
        return cls(
            [(_Number if pd.api.types.is_numeric_dtype(each) else _Category).fit(name, each) for name, each in columns]
        )

    def readable(self, table: pd.DataFrame) -> pd.DataFrame:
        """Columns of full rank for any regression: each category leaves out its commonest level."""
        parts = (each.readable(_column(table, each.name)) for each in self.columns)
        return pd.DataFrame({name: values for part in parts for name, values in part.items()}, index=table.index)

    def design(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Columns for a ridge regression, and the penalty that suits each."""
        parts = [part for each in self.columns for part in each.penalised(_column(table, each.name))]
        values = np.array([values for values, _ in parts]).reshape(len(parts), len(table))
        return values.T, np.array([penalty for _, penalty in parts])

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(each) for each in self.columns]

    @classmethod
    def from_json(cls, saved: list[dict[str, Any]]) -> Self:
        return cls([(_Category if "levels" in each else _Number)(**each) for each in saved])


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
