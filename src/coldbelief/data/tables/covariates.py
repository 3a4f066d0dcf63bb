"""Clinical columns: numbers or categories, with gaps."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from coldbelief.data.tables import columns
from coldbelief.data.tables.numbers import as_numbers, read_column
from coldbelief.data.tables.reading import plain
from coldbelief.errors import InputError

MAX_CATEGORIES = 50

_CHARACTERISTIC = re.compile(
    r"age(years|at\w+)?|sex|gender|race|ethnicity|(\w*patholog\w*|overall)?stage(group)?|smok\w+"
)


def find_kinds(source: Path, table: pd.DataFrame, names: Sequence[str]) -> dict[str, str]:
    """Each column's kind: "number" if most of its cells are, so that a stray word is refused; else "category"."""
    kinds = {}
    for name in names:
        cells = table[name][~columns.gaps(table[name])]
        if cells.empty:
            raise InputError(f"{source}: the covariate {name!r} is empty in every row.")
        is_number = ~np.isnan(as_numbers(cells))
        are_codes = not is_number.all() and cells.str.fullmatch(r"0\d+").any()
        kinds[name] = "number" if is_number.mean() > 0.5 and not are_codes else "category"
        count = cells.map(columns.spelling_key).nunique()
        if kinds[name] == "category" and count > np.clip(len(cells) / 2, 10, MAX_CATEGORIES):
            raise InputError(
                f"{source}: the covariate {name!r} has {count} different texts, such as {cells.iloc[0]!r}, which is "
                "too many for categories. Save it as plain numbers, or leave it out."
            )
    return kinds


def read_covariates(source: Path, table: pd.DataFrame, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Each "number" column as floats with NaN for gaps, and each "category" in one spelling with None."""
    read = {}
    for name, kind in kinds.items():
        cells = table[columns.named_column(source, table, name)]
        if kind == "number":
            read[name] = read_column(source, cells, "; leave the cell empty if the value is unknown", gaps=True)
        else:
            read[name] = columns.texts_with_gaps(cells)
    return pd.DataFrame(read, table.index).reset_index(drop=True)


def read_characteristics(table: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that usually describe a cohort, such as age and sex, as numbers or texts with gaps."""
    read = {}
    for name in (name for name in table if _CHARACTERISTIC.fullmatch(plain(name))):
        cells = table[name].astype(str)
        numbers = as_numbers(cells)
        is_number = np.isfinite(numbers)
        are_numbers = is_number.sum() > (~columns.gaps(cells)).sum() / 2
        read[name] = np.where(is_number, numbers, np.nan) if are_numbers else columns.texts_with_gaps(cells)
    return pd.DataFrame(read, table.index).reset_index(drop=True)
