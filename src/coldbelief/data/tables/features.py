"""The columns that a list of names, patterns and ranges stands for."""

import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from coldbelief.data.tables import columns
from coldbelief.data.tables.identifiers import is_identifier
from coldbelief.data.tables.reading import plain
from coldbelief.errors import InputError


def unclaimed_columns(table: pd.DataFrame, reserved: Collection[str], groups: pd.Series) -> list[str]:
    """List the columns that have no other role, and that do not name or count rows."""
    skipped = {*reserved, *columns.group_like(table)}
    _, first, group_of = np.unique(pd.factorize(groups)[0], return_index=True, return_inverse=True)

    def once_a_group(cells: pd.Series) -> pd.Series:
        """A patient's own measurement repeats on each of their rows, as an identifier would."""
        texts = cells.to_numpy()
        return cells.iloc[first] if len(first) < len(texts) and (texts == texts[first][group_of]).all() else cells

    return [name for name, cells in table.items() if name not in skipped and not is_identifier(once_a_group(cells))]


def listed_columns(source: Path, table: pd.DataFrame, asked: str, reserved: Collection[str]) -> list[str]:
    """The columns that ``asked`` lists, less the reserved ones. Names may themselves hold commas and colons."""
    covered = dict.fromkeys(name for part in _parts(asked, list(table)) for name in _expand(source, table, part))
    if covered.keys() <= set(reserved):
        raise InputError(f"{source}: {asked!r} lists only columns with another role: {columns.listed(list(covered))}.")
    return [name for name in covered if name not in reserved]


def as_list(table: pd.DataFrame, chosen: Collection[str]) -> str:
    """The text that `listed_columns` reads as the chosen columns, with neighbours as ranges."""
    runs = [list(run) for is_chosen, run in groupby(table.columns, set(chosen).__contains__) if is_chosen]
    return ",".join(f"{run[0]}:{run[-1]}" if len(run) > 3 else ",".join(run) for run in runs)


def columns_named(table: pd.DataFrame, asked: str | None) -> list[str]:
    """List the columns that ``asked`` names one by one, and not by a pattern or a range."""
    parts = {part.casefold() for part in _parts(asked, list(table))} if asked else set()
    return [name for name in table.columns if name.casefold() in parts]


def _parts(asked: str, names: list[str]) -> Iterator[str]:
    """Split at the commas that are not within a column's name."""
    pieces, known = asked.split(","), {name.casefold() for name in names}
    longest = 2 * max(name.count(",") for name in names) + 1
    while pieces:
        for count in range(min(longest, len(pieces)), 0, -1):
            part = ",".join(pieces[:count]).strip()
            if part.casefold() in known or any(known.issuperset(ends) for ends in _ends(part.casefold())):
                break
        pieces = pieces[count:]
        if part:
            yield part


def _ends(part: str) -> list[tuple[str, str]]:
    """Every way to read the text as a range."""
    return [(part[: colon.start()].strip(), part[colon.end() :].strip()) for colon in re.finditer(":", part)]


def _expand(source: Path, table: pd.DataFrame, part: str) -> list[str]:
    names = list(table.columns)
    if part in names:
        return [part]
    # Brackets are far more often part of a name than a set of letters.
    for pattern in (part.casefold().replace("[", "[[]"), part.casefold()):
        if matches := [name for name in names if fnmatchcase(name.casefold(), pattern)]:
            return matches
    if ":" not in part:
        return [columns.named_column(source, table, part)]
    known = {plain(name) for name in names}
    ends = max(_ends(part), key=lambda pair: sum(plain(end) in known for end in pair))
    first, last = (names.index(columns.named_column(source, table, end)) for end in ends)
    if last < first:
        raise InputError(f"{source}: in the range {part!r}, the first column comes after the last.")
    return names[first : last + 1]
