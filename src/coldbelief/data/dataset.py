"""A set of inputs with what is known about each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd


@dataclass(frozen=True)
class Columns:
    """Where to find things in a table or a file name, when the usual names do not apply.

    ``group="none"`` says that rows are independent. ``group_pattern`` is a regular expression that finds the
    patient in a file's name: its first bracket, or else the whole match. ``features`` and ``covariates`` list names,
    patterns or ranges ``FIRST:LAST``, separated by commas; ``features="none"`` leaves only the covariates.
    ``time`` and ``event`` make the table one of survival. Each of ``where`` is ``COL=VALUE``, ``COL=A,B`` or
    ``COL!=VALUE``, and all must hold. ``split_by`` names a column, such as the hospital, whose values are held out
    whole. ``mpp`` gives the microns per pixel of images and slides that have none of their own.
    ``scans`` is the folder for a table of CT candidates, by default the table's own. ``window`` and ``spacing`` say
    how CT patches were cut, or are to be.
    """

    path: str | None = None
    label: str | None = None
    group: str | None = None
    group_pattern: str | None = None
    features: str | None = None
    time: str | None = None
    event: str | None = None
    covariates: str | None = None
    where: tuple[str, ...] = ()
    split_by: str | None = None
    mpp: float | None = None
    scans: Path | None = None
    window: tuple[float, float] | None = None
    spacing: float | None = None


class Needs(NamedTuple):
    """What a trained model takes: its ``features``, or None for images.

    A survival model has the kinds of its ``covariates`` ("number" or "category"), and a CT model that can cut
    patches has their window, spacing and size as ``ct``.
    """

    features: list[str] | None = None
    covariates: dict[str, str] | None = None
    ct: tuple[Any, float, int] | None = None


@dataclass(frozen=True)
class Dataset:
    """``inputs`` gives one image at a time, or is a data frame of numeric features.

    ``rows`` has ``path``, ``label`` and ``group`` as text, and may have ``fold``, ``split``, ``magnification``,
    ``mpp`` and ``nodule``. ``grouped_by`` says where the groups came from; without it, each row is its own.
    With ``split_by``, that column's cells are in ``block``. Survival data has ``time`` and ``event``, and its
    label is "event" or "censored". ``covariates`` has floats with NaN for gaps, or text with None.
    ``mpp``, ``window`` and ``spacing`` are as in `Columns`, and ``independent`` says that no groups are wanted.
    ``groups_guessed`` says that they are folders or specimens, which nobody said to be patients.
    ``cautions`` and the counts of ``copies`` are for the report.
    """

    source: Path
    inputs: Any
    rows: pd.DataFrame
    grouped_by: str | None
    covariates: pd.DataFrame | None = None
    split_by: str | None = None
    cautions: tuple[str, ...] = ()
    mpp: float | None = None
    window: tuple[float, float] | None = None
    spacing: float | None = None
    independent: bool = False
    copies: dict[str, int] | None = None
    groups_guessed: bool = False

    @property
    def holds_images(self) -> bool:
        return not isinstance(self.inputs, pd.DataFrame)

    @property
    def is_survival(self) -> bool:
        return "time" in self.rows
