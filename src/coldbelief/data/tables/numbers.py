"""Cells as numbers, with a decimal point or a decimal comma, but not one that may mark thousands."""

import re
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from coldbelief.data.tables import columns

_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2}%s\d{3}"
_DECIMAL_COMMA = re.compile(rf"(?!{_MAYBE_THOUSANDS % ','}$)[-+\u2212]?[\d.\s]*,\d+([eE][-+]?\d+)?")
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
    has_decimal_commas = False
    try:
        numbers = cells.to_numpy().astype(float)
    except ValueError:
        has_decimal_commas = any(_DECIMAL_COMMA.fullmatch(cell) for cell in cells.to_numpy().flat if "," in cell)
        numbers = np.transpose([_parse(source, texts, has_decimal_commas) for _, texts in cells.items()])
    for column in () if allow == "anything" else np.flatnonzero(~np.isfinite(numbers).all(axis=0)):
        texts = cells.iloc[:, column] if allow == "gaps" else columns.filled(source, cells.iloc[:, column])
        bad = ~np.isfinite(numbers[:, column]) & ~(columns.gaps(texts) & (allow == "gaps"))
        columns.refuse_rows(source, texts, bad, f"is not a number{hint}")
    if has_decimal_commas or table.attrs.get("reading") in (";", "\t", "|"):
        for _, texts in cells.items():
            _refuse_thousands_points(source, texts, has_decimal_commas)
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


def _refuse_thousands_points(source: Path, cells: pd.Series, has_decimal_commas: bool) -> None:
    """Beside decimal commas, or among whole numbers such as 950, a cell 1.031 is probably 1031."""
    may_be_thousands = re.compile(_MAYBE_THOUSANDS % r"\.").fullmatch
    with_point = [cell for cell in cells.tolist() if "." in cell and "," not in cell and cell != "."]
    if not with_point or not all(map(may_be_thousands, with_point)):
        return
    look_whole = any(cell[1] == "." or cell.endswith("0") for cell in with_point)
    if has_decimal_commas or (look_whole and cells.str.fullmatch(r"\d{3}").any()):
        problem = "may have a thousands point; save it without one, or else with a fourth decimal"
        columns.refuse_rows(source, cells, cells.isin(with_point), problem)


def _parse(source: Path, cells: pd.Series, has_decimal_commas: bool) -> np.ndarray:
    if "," in (joined := "".join(cells)) and ("." in joined or not has_decimal_commas):
        problem = "may have a decimal comma or a thousands mark; save it with a decimal point"
        columns.refuse_rows(source, cells, cells.str.fullmatch(_MAYBE_THOUSANDS % ","), problem)
    return as_numbers(cells)
