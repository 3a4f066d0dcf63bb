"""Cells as numbers, with a decimal point or a decimal comma, but not one that may mark thousands."""

import re
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from coldbelief.data import columns

_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2}%s\d{3}"
# A mark of thousands that can be nothing else: a space, or one that another mark follows.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?=\s|.{4}[.,])(?P<mark>[\s.,])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")


def read_numbers(
    source: Path,
    table: pd.DataFrame,
    names: list[str],
    hint: str = "",
    *,
    allow: Literal["numbers", "gaps", "anything"] = "numbers",
) -> pd.DataFrame:
    """Finite numbers. Whatever else is allowed is NaN; the rest is refused by line, with the ``hint``."""
    cells = table[[columns.named_column(source, table, name) for name in names]]
    try:
        numbers = cells.to_numpy().astype(float)
    except ValueError:
        numbers = np.transpose([_parse(source, cells.iloc[:, column]) for column in range(len(names))])
    for column in () if allow == "anything" else np.flatnonzero(~np.isfinite(numbers).all(axis=0)):
        texts = cells.iloc[:, column] if allow == "gaps" else columns.filled(source, cells.iloc[:, column])
        bad = ~np.isfinite(numbers[:, column]) & ~(columns.gaps(texts) & (allow == "gaps"))
        columns.refuse_rows(source, texts, bad, f"is not a number{hint}")
    _refuse_thousands_points(source, cells, numbers)
    return pd.DataFrame(numbers, range(len(table)), names)


def read_column(source: Path, cells: pd.Series, hint: str = "", *, gaps: bool = False) -> pd.Series:
    numbers = read_numbers(source, cells.to_frame(), [str(cells.name)], hint, allow="gaps" if gaps else "numbers")
    return numbers.iloc[:, 0].set_axis(cells.index)


def as_numbers(cells: pd.Series) -> np.ndarray:
    """NaN for what is no number, and no refusals: for telling what a column holds."""
    try:
        return cells.to_numpy().astype(float)
    except ValueError:
        return np.array([_number(cell) for cell in cells])


def _number(text: str) -> float:
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    try:
        return float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return np.nan


def _refuse_thousands_points(source: Path, cells: pd.DataFrame, numbers: np.ndarray) -> None:
    """Among whole numbers such as 950, a cell 1.031 is probably 1031."""
    whole = numbers == np.rint(numbers)
    hundreds, units = whole & (numbers >= 100), ~whole & (numbers > 1) & (numbers < 10)
    for column in np.flatnonzero(hundreds.any(axis=0) & units.any(axis=0)):
        texts = cells.iloc[:, column]
        doubtful = texts.str.fullmatch(_MAYBE_THOUSANDS % r"\.")
        if (doubtful | texts.str.fullmatch(r"-?\d{1,3}") | columns.gaps(texts)).all():
            columns.refuse_rows(source, texts, doubtful, "may have a thousands point; save it without one")


def _parse(source: Path, cells: pd.Series) -> np.ndarray:
    if "," in "".join(cells):
        doubtful, has_comma = cells.str.fullmatch(_MAYBE_THOUSANDS % ","), cells.str.contains(",", regex=False)
        if cells.str.contains(".", regex=False).any() or not (has_comma & ~doubtful).any():
            columns.refuse_rows(
                source, cells, doubtful, "may have a decimal comma or a thousands mark; save it with a decimal point"
            )
    return as_numbers(cells)
