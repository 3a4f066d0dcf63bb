"""Whatever the user names as DATA, read into a `Dataset`."""

import os
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from coldbelief.data import columns, tables
from coldbelief.data.arrays import ArchivedImages
from coldbelief.data.covariates import find_kinds, read_covariates
from coldbelief.data.ct import CandidatePatches, PatchCut, is_candidate_table
from coldbelief.data.ct.patches import NO_CUT
from coldbelief.data.dataset import Columns, Dataset, Needs
from coldbelief.data.features import listed_columns, unclaimed_columns
from coldbelief.data.folders import folder_table
from coldbelief.data.images import ImageFiles
from coldbelief.data.mnist import idx_files, mnist_dataset
from coldbelief.data.numbers import read_numbers
from coldbelief.data.outcomes import check_options, outcome_cautions, suggest_command
from coldbelief.data.rows import Described, describe_rows
from coldbelief.data.selection import SelectedImages, columns_tested, select_rows
from coldbelief.errors import InputError
from coldbelief.progress import log

_NO_PATHS = (
    ". With no 'path' column, this is read as a table of features: choose them with --features, or name the "
    "column of images with --path-column"
)


class Opened(NamedTuple):
    """The selected rows' cells, the names that they have in the whole table, and an ``.npz`` file's images."""

    table: pd.DataFrame
    names: pd.Series
    archived: Any


def open_table(source: Path, asked: Columns, expected: Iterable[str | None]) -> Opened:
    """A table, an ``.npz`` file or class folders, as text. ``expected`` names help to find a table's header."""
    archived: Any = None
    if source.is_dir():
        whole = folder_table(source)
    elif source.suffix.lower() == ".npz":
        archived = ArchivedImages(source)
        whole = archived.table()
    elif source.suffix.lower() in tables.SUFFIXES:
        whole = tables.read_table(source, filter(None, expected))
    else:
        raise InputError(f"{source} is not a folder, a CSV, TSV or XLSX table, or an .npz file.")
    table, positions = select_rows(source, whole, asked.where)
    names = pd.Series([f"{source.name}[{position}]" for position in positions], table.index, name="path")
    return Opened(table, names, SelectedImages(archived, positions) if archived and asked.where else archived)


def read_dataset(source: Path, asked: Columns, needs: Needs | None = None) -> Dataset:
    """Labelled data, for training or for the model that has these ``needs``.

    Images are only checked to exist; they are decoded later.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    feature_names, kinds, _ = needs or Needs()
    check_options(asked, bool(asked.covariates or kinds))
    if source.is_dir() and idx_files(source):
        return _mnist(source, asked)
    outcome = [asked.time, asked.event] if asked.time else [asked.label, *columns.LABEL_NAMES]
    table, paths, images = open_table(source, asked, [*outcome, asked.path, *columns.PATH_NAMES])
    if source.is_dir():
        paths = table["path"]
        images = _existing_files(source, paths, source)
    elif not (images or asked.features) and feature_names is None:
        if columns.find_column(source, table, asked.path, columns.PATH_NAMES):
            paths = path_cells(source, table, asked)
            images = _existing_files(source, paths, source.parent)
        elif is_candidate_table(table):
            images = CandidatePatches(source, table, asked.scans or source.parent, _cut(asked, needs))
            asked = replace(asked, window=images.cut.window, spacing=images.cut.spacing)
    _check_image_options(source, asked, images)
    rows, grouped_by, roles, guessed = described = describe_rows(source, table, paths, asked)
    if isinstance(images, CandidatePatches) and (guessed or not grouped_by) and asked.group != "none":
        rows["group"], grouped_by, guessed = images.groups, "the scans' patients", False
    if kinds is None and asked.covariates:
        reserved = [roles[role] for role in ("time", "event", "group") if role in roles]
        kinds = find_kinds(source, table, listed_columns(source, table, asked.covariates, reserved))
    covariates = read_covariates(source, table, kinds) if kinds else None
    inputs, cautions = images, []
    if asked.features == "none" or feature_names == []:
        inputs = pd.DataFrame(index=rows.index)
    elif images is None:
        if needs and feature_names is None:
            path_cells(source, table, asked)  # says what the table lacks
        names = feature_names or _choose_features(source, table, described, asked, kinds or {})
        log.info("Features: %s", columns.listed(names))
        hint = "" if feature_names or asked.features else _NO_PATHS
        inputs = read_numbers(source, table, names, hint, allow="gaps" if asked.time else "numbers")
    if asked.time:
        cautions = outcome_cautions([inputs if images is None else None, covariates], rows)
    return Dataset(
        source, inputs, rows, grouped_by, covariates, roles.get("block"), tuple(cautions), asked.mpp, asked.window,
        asked.spacing, independent=asked.group == "none", groups_guessed=guessed,
    )  # fmt: skip


def _cut(asked: Columns, needs: Needs | None) -> PatchCut:
    if needs is None:
        return PatchCut(asked.window or PatchCut.window, asked.spacing or PatchCut.spacing)
    if needs.ct is None:
        raise InputError(NO_CUT)
    return PatchCut(*needs.ct)


def _check_image_options(source: Path, asked: Columns, images: Any) -> None:
    if asked.scans and not isinstance(images, CandidatePatches):
        raise InputError(f"--scans is for a table with seriesuid, coordX, coordY and coordZ, which {source} is not.")
    if (asked.window is None) != (asked.spacing is None):
        raise InputError("--window and --spacing go together: a scan is cut into patches by both.")
    if asked.window and asked.spacing:
        PatchCut(asked.window, asked.spacing)
    if images is None and (asked.window or asked.mpp):
        raise InputError(f"--mpp, --window and --spacing describe images, which {source} does not hold.")


def _mnist(source: Path, asked: Columns) -> Dataset:
    if asked.time or asked.where or asked.split_by:
        raise InputError(f"{source} holds MNIST's files, which have no columns for --time, --where or --split-by.")
    return mnist_dataset(source)


def _choose_features(
    source: Path, table: pd.DataFrame, described: Described, asked: Columns, covariates: Iterable[str]
) -> list[str]:
    reserved = [*described.roles.values(), *covariates]
    if asked.features:
        return listed_columns(source, table, asked.features, reserved)
    free = unclaimed_columns(table, reserved + columns_tested(source, table, asked.where))
    if asked.time:
        raise InputError(
            f"{source} has no 'path' column, so name its features with --features: left to a guess, another outcome "
            "could slip in as one. Check the columns of this command, and run it:\n"
            + suggest_command(source, table, free, described.rows, asked)
        )
    if not free:
        raise InputError(
            f"{source} has no 'path' column and no columns of features. It has: {columns.listed(table.columns)}."
        )
    return free


def path_cells(source: Path, table: pd.DataFrame, asked: Columns) -> pd.Series:
    column = columns.find_column(source, table, asked.path, columns.PATH_NAMES)
    if column is None:
        raise InputError(
            f"{source} has no 'path' column. Its columns are: {columns.listed(table.columns)}. "
            "Name the one that holds the images with --path-column."
            + " To predict CT candidates, give the scans and --candidates."
            * is_candidate_table(table)
        )
    paths = _from_windows(source.parent, table[column].str.replace("\\", "/"))
    return paths.map(lambda path: _as_stored(source.parent, path))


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


def _existing_files(source: Path, paths: pd.Series, folder: Path) -> ImageFiles:
    files = [folder / path for path in columns.filled(source, paths)]
    absent = pd.Series([not os.path.isfile(file) for file in files], paths.index)  # noqa: PTH113 (never raises)
    columns.refuse_rows(source, paths, absent, f"does not exist (paths start from {folder.resolve()})")
    repeated = pd.Series([os.path.normpath(file) for file in files], paths.index).duplicated()
    columns.refuse_rows(source, paths, repeated, "is listed twice")
    return ImageFiles(files)
