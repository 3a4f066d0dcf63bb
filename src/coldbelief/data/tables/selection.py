"""The rows of a table that ``--where`` asks for."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from coldbelief.data.tables import columns
from coldbelief.errors import InputError
from coldbelief.progress import log

_CONDITION = re.compile(r"\s*(?P<column>[^=]*?[^=!<>\s])\s*(?P<sign>!=|==?)(?![<>])(?P<values>.*)", re.DOTALL)


def select_rows(source: Path, table: pd.DataFrame, where: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """The rows that meet every condition, and their positions in the whole table."""
    positions = np.arange(len(table))
    for condition in where:
        names, sign, values = _parse(source, table, condition)
        cells = columns.first_filled(table, names)
        keys = cells.map(_key)
        wanted = [values] if (keys == _key(values)).any() else values.split(",")
        kept = keys.isin([_key(value) for value in wanted]).to_numpy() != (sign == "!=")
        exist = f"{cells.name!r} holds {columns.listed(sorted(set(columns.one_spelling(cells))), 30)}"
        if not kept.any():
            among = " among those that the other conditions leave" if condition != where[0] else ""
            raise InputError(f"{source} has no rows with {condition}{among}: {exist}.")
        if absent := [value.strip() for value in wanted if _key(value) and not (keys == _key(value)).any()]:
            log.warning("%s: no row has %s; %s.", source, columns.listed(absent), exist)
        table, positions = table[kept], positions[kept]
    return table, positions


def columns_tested(source: Path, table: pd.DataFrame, where: Sequence[str]) -> list[str]:
    return [name for condition in where for name in _parse(source, table, condition)[0]]


def _parse(source: Path, table: pd.DataFrame, condition: str) -> tuple[list[str], str, str]:
    parts = _CONDITION.fullmatch(condition)
    if not parts:
        raise InputError(f"--where takes COLUMN=VALUE, COLUMN=A,B or COLUMN!=VALUE, and {condition!r} is none of them.")
    return columns.named_columns(source, table, parts["column"]), parts["sign"], parts["values"]


def _key(text: str) -> str:
    key = columns.spelling_key(text)
    return "" if key in columns.GAPS else key
