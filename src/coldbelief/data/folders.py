"""A folder of class folders, or of ready-made train, validation and test folders that hold them."""

from pathlib import Path

import pandas as pd

from coldbelief.data.columns import SPLIT_NAMES
from coldbelief.data.images import find_images
from coldbelief.errors import InputError


def folder_table(folder: Path) -> pd.DataFrame:
    """The table that the folder stands for, with paths relative to it."""
    paths = [path.relative_to(folder) for path in find_images(folder)]
    nested = [path for path in paths if len(path.parts) > 1]
    if not nested:
        found = "its images are not in folders" if paths else "it holds no images"
        raise InputError(f"{folder} should hold a folder of images for each class, but {found}.")
    is_split = all(path.parts[0].casefold() in SPLIT_NAMES for path in nested)
    depth = 2 if is_split else 1
    if stray := next((path for path in paths if len(path.parts) <= depth), None):
        raise InputError(f"{folder / stray} is not in a class folder, so it has no label. Move it.")
    table = {"path": [path.as_posix() for path in paths], "label": [path.parts[depth - 1].strip() for path in paths]}
    if is_split:
        table["split"] = [path.parts[0] for path in paths]
    return pd.DataFrame(table, pd.RangeIndex(1, len(paths) + 1, name="image"), dtype=object)
