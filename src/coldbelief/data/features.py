"""Columns of numbers in a table."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from coldbelief.data import columns
from coldbelief.errors import InputError

_ROW_NAMES = re.compile(r"(?i:(^|[\W_])(p?id|mrn|key|fold)$|^(sampleid|index|row|unnamed.*)$)|[a-z]I[Dd]$")
_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2},\d{3}"


def choose_features(source: Path, table: pd.DataFrame, asked: str | None, reserved: list[str]) -> list[str]:
    """The columns that ``asked`` lists; by default, all that have no other role and do not name rows."""
    if asked is None:
        skipped = {*reserved, *columns.group_like(table)}
        chosen = [name for name in table.columns if name not in skipped and not _names_rows(table[name])]
    else:
        parts = [asked] if asked in table.columns else asked.split(",")
        chosen = [name for part in parts for name in _expand(source, table, part.strip()) if name not in reserved]
    if not chosen:
        raise InputError(
            f"{source} has no 'path' column and no columns of features. It has: {columns.listed(table.columns)}."
        )
    return list(dict.fromkeys(chosen))


def _names_rows(cells: pd.Series) -> bool:
    """An identifier or a row count. In a table that is sorted by class, either would give the label away."""
    if _ROW_NAMES.search(str(cells.name)):
        return True
    first = cells.iloc[0]
    counted = (cell == str(number) for number, cell in enumerate(cells, int(first))) if first.isdecimal() else [False]
    return len(cells) > 5 and all(counted)


def _expand(source: Path, table: pd.DataFrame, part: str) -> list[str]:
    names = list(table.columns)
    if part not in names and ":" in part:
        first, last = (
            names.index(str(columns.find_column(source, table, end.strip() or "?"))) for end in part.split(":", 1)
        )
        if last < first:
            raise InputError(f"{source}: in the range {part!r}, the first column comes after the last.")
        return names[first : last + 1]
    matches = [] if part in names else [name for name in names if fnmatchcase(name.casefold(), part.casefold())]
    return matches or [str(columns.find_column(source, table, part or "?"))]


def read_numbers(
    source: Path, table: pd.DataFrame, names: list[str], hint: str = "", *, tolerant: bool = False
) -> pd.DataFrame:
    """Finite numbers, with a decimal point or a decimal comma, but not a comma that may mark thousands."""
    cells = table[[columns.find_column(source, table, name) for name in names]]
    try:
        numbers = cells.to_numpy().astype(float)
    except ValueError:
        numbers = np.transpose([_parse(source, cells[name]) for name in cells])
    for column in () if tolerant else np.flatnonzero(~np.isfinite(numbers).all(axis=0)):
        bad = columns.filled(source, cells.iloc[:, column])
        columns.refuse_rows(
            source, bad, pd.Series(~np.isfinite(numbers[:, column]), bad.index), f"is not a number{hint}"
        )
    return pd.DataFrame(numbers, columns=names)


def _parse(source: Path, cells: pd.Series) -> np.ndarray:
    doubtful, has_comma = cells.str.fullmatch(_MAYBE_THOUSANDS), cells.str.contains(",", regex=False)
    if doubtful.any() and (cells.str.contains(".", regex=False).any() or not (has_comma & ~doubtful).any()):
        columns.refuse_rows(
            source, cells, doubtful, "may have a decimal comma or a thousands mark; save it with a decimal point"
        )
    return pd.to_numeric(cells.str.replace(",", ".").str.replace("\u2212", "-"), errors="coerce").to_numpy(float)
