"""A set of inputs with what is known about each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Columns:
    """Where to find things in a table or a file name, when the usual names do not apply.

    ``group="none"`` says that rows are independent. ``group_pattern`` is a regular expression that finds the
    patient in a file's name: its first bracket, or else the whole match. ``features`` lists names, patterns
    or ranges ``FIRST:LAST``, separated by commas.
    """

    path: str | None = None
    label: str | None = None
    group: str | None = None
    group_pattern: str | None = None
    features: str | None = None


@dataclass(frozen=True)
class Dataset:
    """``inputs`` gives one image at a time, or is a data frame of numeric features.

    ``rows`` has ``path``, ``label`` and ``group`` as text, and may have ``fold``, ``split`` and
    ``magnification``. ``grouped_by`` says where the groups came from; without it, each row is its own.
    """

    source: Path
    inputs: Any
    rows: pd.DataFrame
    grouped_by: str | None

    @property
    def holds_images(self) -> bool:
        return not isinstance(self.inputs, pd.DataFrame)
