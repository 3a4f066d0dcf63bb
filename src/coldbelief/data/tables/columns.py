"""Which column of a table means what, and its cells in one spelling."""

import re
import shlex
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from coldbelief.data.tables.reading import plain
from coldbelief.errors import InputError
from coldbelief.labels import spelling_key

PATH_NAMES = ("path", "filepath", "imagepath", "filename", "file", "image")
LABEL_NAMES = ("label", "class")
_REASONS = ("not available", "not applicable", "not evaluated", "not reported", "not allowed to collect")
_BRACKETED = {f"[{reason}]" for reason in (*_REASONS, "unknown", "discrepancy", "pending")}
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "'--", "not reported", *_BRACKETED})
"""Texts that are never a value, as R, Excel, GDC and cBioPortal write them."""
GAPS = MISSING | {".", "?", "--", "unknown", "unspecified", "missing", "not assessed", "stage x", *_REASONS}
"""Those and the texts that mean no value where one may be absent, but that could be the name of a class."""
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_PERSON = "(patient|case|subject|participant)"
_IDENTIFIER = "(id|identifier|uid|uuid|no|nr|num|number|code|barcode|name|key)"
_GROUP_NAME = re.compile(f"group(id)?s?|pid|mrn|(id)?{_PERSON}s?|(pat|pt|subj|.*{_PERSON}(submitter)?){_IDENTIFIER}s?")
_SPECIMEN_NAME = re.compile(f"(slide|wsi|specimen|donor|accession){_IDENTIFIER}?|(sample|study|scan){_IDENTIFIER}|id")
_FEWEST_SPECIMENS = 10


def find_column(source: Path, table: pd.DataFrame, asked: str | None, usual: Sequence[str] = ()) -> str | None:
    """The column that was asked for, which must exist; otherwise the first of the usual names, if any."""
    if asked and asked in table.columns:
        return _single(source, table, asked)
    for name in [asked] if asked else usual:
        matches = [column for column in table.columns if plain(column) == plain(name)]
        if len(matches) > 1:
            raise InputError(f"{source} has more than one {name!r} column: {listed(matches)}.")
        if matches:
            return _single(source, table, matches[0])
    if asked:
        raise InputError(f"{source} has no column {asked!r}. Its columns are: {listed(table.columns)}.")
    return None


def _single(source: Path, table: pd.DataFrame, name: str) -> str:
    if name in table.attrs.get("repeated", ()):
        raise InputError(f"{source} has two columns named {name!r}, and they differ. Remove or rename one.")
    return name


def named_columns(source: Path, table: pd.DataFrame, names: str) -> list[str]:
    """Find the one column of this name, or else each of the columns that it lists with commas."""
    is_one = any(plain(column) == plain(names) for column in table.columns)
    return [named_column(source, table, name.strip()) for name in ([names] if is_one else names.split(","))]


def first_filled(table: pd.DataFrame, names: Sequence[str]) -> pd.Series:
    """Take each row's cell from the first of the columns in which it is no gap."""
    cells = table[names[0]]
    for name in names[1:]:
        cells = cells.mask(gaps(cells), table[name])
    return cells.rename(",".join(names))


def named_column(source: Path, table: pd.DataFrame, name: str) -> str:
    return str(find_column(source, table, name or "?"))


def names_a_group(name: str) -> bool:
    return bool(_GROUP_NAME.fullmatch(plain(name)))


def names_a_patient(name: str) -> bool:
    return names_a_group(name) and not plain(name).startswith("group")


def group_like(table: pd.DataFrame) -> list[str]:
    return [column for column in table.columns if names_a_group(column)]


def find_group_column(source: Path, table: pd.DataFrame, asked: str | None) -> str | None:
    """Several patient, case or subject columns are fine if they all divide the rows alike."""
    if asked:
        return None if asked == "none" else find_column(source, table, asked)
    candidates = group_like(table)
    if len({pd.factorize(table[column])[0].tobytes() for column in candidates}) > 1:
        raise InputError(
            f"{source} is ambiguous: {listed(candidates)} could each be the group, and they divide the rows "
            "differently. Choose the one that stands for the patient with --group."
        )
    return _single(source, table, candidates[0]) if candidates else None


def specimen_like(table: pd.DataFrame) -> list[str]:
    """The columns that name slides or the like, each of several rows, with the coarsest first."""
    named = (name for name in table.columns if _SPECIMEN_NAME.fullmatch(plain(name)) and not gaps(table[name]).any())
    counts = {name: count for name in named if _FEWEST_SPECIMENS <= (count := table[name].nunique()) < len(table)}
    return sorted(counts, key=counts.__getitem__)


def listed(names: Sequence[str] | pd.Index, most: int = 12) -> str:
    return ", ".join(repr(name) for name in names[:most]) + (
        f" and {len(names) - most} more" if len(names) > most else ""
    )


def refuse_rows(source: Path, cells: pd.Series, bad: pd.Series, problem: str) -> None:
    if bad.any():
        line = bad.idxmax()
        more = f" So do {bad.sum() - 1} more." if bad.sum() > 1 else ""
        where = f"{cells.index.name or 'line'} {line}"
        raise InputError(f"{source}, {where}: {cells.name!r} holds {cells[line]!r}, which {problem}.{more}")


def filled(source: Path, cells: pd.Series) -> pd.Series:
    condition = shlex.quote(f"{cells.name}!=")
    problem = f"is a missing value (--where {condition} leaves such rows out)"
    refuse_rows(source, cells, cells.str.casefold().isin(MISSING), problem)
    return cells


def gaps(cells: pd.Series) -> pd.Series:
    return cells.str.casefold().isin(GAPS)


def texts_with_gaps(cells: pd.Series) -> pd.Series:
    """In one spelling, with None for a gap."""
    return one_spelling(cells).astype(object).where(~gaps(cells), None)


def one_spelling(cells: pd.Series) -> pd.Series:
    """Each text in the commonest of its spellings."""
    commonest: dict[str, str] = {}
    counts = cells.value_counts()
    for text, _ in sorted(counts.items(), key=lambda item: (-item[1], str(item[0]).swapcase())):
        key = spelling_key(str(text))
        commonest.setdefault(key, key if re.fullmatch(r"-?\d+", key) else unicodedata.normalize("NFC", str(text)))
    return cells.map({text: commonest[spelling_key(text)] for text in counts.index})
