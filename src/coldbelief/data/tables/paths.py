"""A table's column of file paths, as they may be written on any system."""

import os
import unicodedata
from itertools import takewhile
from pathlib import Path

import pandas as pd

from coldbelief.data.tables import columns


def read_paths(source: Path, cells: pd.Series) -> pd.Series:
    """Return the paths with forward slashes, and in the form in which they are found beside the table."""
    paths = _from_windows(source.parent, cells.str.replace("\\", "/"))
    return paths.map(lambda path: _as_stored(source.parent, path))


def require_files(source: Path, paths: pd.Series, folder: Path) -> None:
    """Refuse a path that is empty, that leads to no file, or that is listed twice."""
    files = [folder / path for path in columns.filled(source, paths)]
    absent = pd.Series([not os.path.isfile(file) for file in files], paths.index)  # noqa: PTH113 (never raises)
    columns.refuse_rows(source, paths, absent, f"does not exist (paths start from {folder.resolve()})")
    repeated = pd.Series([os.path.normpath(file) for file in files], paths.index).duplicated()
    columns.refuse_rows(source, paths, repeated, "is listed twice")


def _from_windows(folder: Path, paths: pd.Series) -> pd.Series:
    """Whole paths from a Windows machine lose as much of their common start as it takes to find them in the folder."""
    is_whole = paths.str.match(r"[A-Za-z]:/|//")
    parts = [path.split("/") for path in paths[is_whole]]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))
    for n_dropped in range(len(list(shared)) + 1):
        tails = ["/".join(each[n_dropped:]) for each in parts]
        if any(os.path.isfile(folder / _as_stored(folder, tail)) for tail in tails[:100]):  # noqa: PTH113
            return paths.mask(is_whole, pd.Series(tails, paths.index[is_whole]))
    return paths


def _as_stored(folder: Path, path: str) -> str:
    """macOS stores an accent apart from its letter, and other systems store them as one."""
    forms = [] if path.isascii() else [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
    return next((form for form in forms if os.path.isfile(folder / form)), path)  # noqa: PTH113
