"""Cells as numbers, with a decimal point or a decimal comma, but not a comma that may mark thousands."""

from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from coldbelief.data import columns

_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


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
    return pd.DataFrame(numbers, range(len(table)), names)


def read_column(source: Path, cells: pd.Series, hint: str = "", *, gaps: bool = False) -> pd.Series:
    numbers = read_numbers(source, cells.to_frame(), [str(cells.name)], hint, allow="gaps" if gaps else "numbers")
    return numbers.iloc[:, 0].set_axis(cells.index)


def as_numbers(cells: pd.Series) -> np.ndarray:
    """NaN for what is no number, and no refusals: for telling what a column holds."""
    try:
        return cells.to_numpy().astype(float)
    except ValueError:
        return pd.to_numeric(cells.str.replace(",", ".").str.replace("\u2212", "-"), errors="coerce").to_numpy(float)


def _parse(source: Path, cells: pd.Series) -> np.ndarray:
    if "," in "".join(cells):
        doubtful, has_comma = cells.str.fullmatch(_MAYBE_THOUSANDS), cells.str.contains(",", regex=False)
        if cells.str.contains(".", regex=False).any() or not (has_comma & ~doubtful).any():
            columns.refuse_rows(
                source, cells, doubtful, "may have a decimal comma or a thousands mark; save it with a decimal point"
            )
    return as_numbers(cells)
