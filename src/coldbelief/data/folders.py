"""A folder of class folders, or of ready-made train, validation and test folders that hold them."""

from pathlib import Path

import numpy as np
import pandas as pd

from coldbelief.data.tables.columns import SPLIT_NAMES
from coldbelief.data.targets import MIN_GROUPS
from coldbelief.errors import InputError


def folder_table(folder: Path, files: list[Path]) -> pd.DataFrame:
    """Return the table that the folder's ``files`` stand for, with paths relative to it.

    Folders inside the class folders are magnifications if so named, and otherwise groups, if there are enough.
    """
    paths = [path.relative_to(folder) for path in files]
    nested = [path for path in paths if len(path.parts) > 1]
    if not nested:
        found = "its images are not in folders" if paths else "it holds no images"
        raise InputError(f"{folder} should hold a folder of images for each class, but {found}.")
    is_split = all(path.parts[0].casefold() in SPLIT_NAMES for path in nested)
    if not is_split and any(SPLIT_NAMES.get(path.parts[0].casefold()) == "train" for path in nested):
        other = next(path.parts[0] for path in nested if path.parts[0].casefold() not in SPLIT_NAMES)
        raise InputError(f"{folder} has a training folder, but {other!r} is not train, val or test. Rename or move it.")
    depth = 2 if is_split else 1
    if stray := next((path for path in paths if len(path.parts) <= depth), None):
        raise InputError(f"{folder / stray} is not in a class folder, so it has no label. Move it.")
    table = {"path": [path.as_posix() for path in paths], "label": [path.parts[depth - 1].strip() for path in paths]}
    if is_split:
        table["split"] = [path.parts[0] for path in paths]
    if all(len(path.parts) > depth + 1 for path in paths):
        inner = pd.Series([path.parts[depth] for path in paths])
        if inner.str.fullmatch(r"(?i)x\d+|[\d.]+x").all():
            table["magnification"] = list(inner)
        elif inner.groupby(np.array(table["label"])).nunique().min() >= MIN_GROUPS:
            table["group"] = list(inner)
    return pd.DataFrame(table, pd.RangeIndex(1, len(paths) + 1, name="image"), dtype=object)
