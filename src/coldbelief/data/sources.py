"""Whatever the user names as DATA, read into a `Dataset`."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from coldbelief.data import columns, tables
from coldbelief.data.arrays import ArchivedImages
from coldbelief.data.covariates import find_kinds, read_covariates
from coldbelief.data.dataset import Columns, Dataset
from coldbelief.data.features import listed_columns, unclaimed_columns
from coldbelief.data.folders import folder_table
from coldbelief.data.images import ImageFiles, find_images
from coldbelief.data.mnist import idx_files, mnist_dataset
from coldbelief.data.numbers import read_numbers
from coldbelief.data.outcomes import check_options, outcome_cautions, suggest_command
from coldbelief.data.rows import Described, describe_rows, read_patients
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


class FeatureRows(NamedTuple):
    names: list[str]
    features: pd.DataFrame
    covariates: pd.DataFrame | None = None
    patients: list[str] | None = None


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


def read_dataset(
    source: Path,
    asked: Columns,
    feature_names: Sequence[str] | None = None,
    covariate_kinds: Mapping[str, str] | None = None,
) -> Dataset:
    """Labelled data. Images are only checked to exist; they are decoded later.

    ``feature_names`` and ``covariate_kinds`` ("number" or "category") are the columns that a trained model needs.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    check_options(asked, bool(asked.covariates or covariate_kinds))
    if source.is_dir() and idx_files(source):
        return _mnist(source, asked)
    outcome = [asked.time, asked.event] if asked.time else [asked.label, *columns.LABEL_NAMES]
    table, paths, images = open_table(source, asked, [*outcome, asked.path, *columns.PATH_NAMES])
    if source.is_dir():
        paths = table["path"]
        images = _existing_files(source, paths, source)
    elif not (images or feature_names or asked.features) and (
        columns.find_column(source, table, asked.path, columns.PATH_NAMES)
    ):
        paths = _path_cells(source, table, asked)
        images = _existing_files(source, paths, source.parent)
    described = describe_rows(source, table, paths, asked)
    if covariate_kinds is None and asked.covariates:
        reserved = [described.roles[role] for role in ("time", "event", "group") if role in described.roles]
        covariate_kinds = find_kinds(source, table, listed_columns(source, table, asked.covariates, reserved))
    covariates = read_covariates(source, table, covariate_kinds) if covariate_kinds else None
    inputs, cautions = images, []
    if asked.features == "none":
        inputs = pd.DataFrame(index=described.rows.index)
    elif images is None:
        names = list(feature_names or _choose_features(source, table, described, asked, covariate_kinds or {}))
        log.info("Features: %s", columns.listed(names))
        hint = "" if feature_names or asked.features else _NO_PATHS
        inputs = read_numbers(source, table, names, hint, allow="gaps" if asked.time else "numbers")
    if asked.time:
        cautions = outcome_cautions([inputs if images is None else None, covariates], described.rows)
    split_by = described.roles.get("block")
    return Dataset(source, inputs, described.rows, described.grouped_by, covariates, split_by, tuple(cautions))


def read_feature_rows(
    source: Path, feature_names: Sequence[str], asked: Columns, covariate_kinds: Mapping[str, str] | None = None
) -> FeatureRows:
    """The rows of a table or an MNIST folder. A cell that is no number is NaN.

    A survival model gives ``covariate_kinds``, if only empty ones. It fills gaps in, so any other text is refused.
    """
    if source.is_dir():
        data = _mnist(source, asked)
        return FeatureRows(list(data.rows["path"]), data.inputs)
    if source.suffix.lower() not in tables.SUFFIXES:
        raise InputError(f"This model takes a table of features, and {source} is not a CSV, TSV or XLSX file.")
    table, names, _ = open_table(source, asked, [*feature_names, *(covariate_kinds or ())])
    return FeatureRows(
        list(names),
        read_numbers(source, table, list(feature_names), allow="anything" if covariate_kinds is None else "gaps"),
        read_covariates(source, table, covariate_kinds) if covariate_kinds else None,
        read_patients(source, table, asked),
    )


def read_unlabelled(source: Path, asked: Columns) -> tuple[list[str], Any]:
    """The names and images of a file, a folder, a table of paths or an ``.npz``."""
    if source.is_dir() or source.suffix.lower() not in {".npz", *tables.SUFFIXES}:
        if asked.where:
            raise InputError(f"--where selects the rows of a table, and {source} is not one.")
        files = find_images(source) if source.is_dir() else [source]
        if not files:
            raise InputError(f"{source} holds no images.")
        return [str(file) for file in files], ImageFiles(files)
    if source.suffix.lower() == ".npz":
        images = open_table(source, asked, []).archived if asked.where else ArchivedImages(source)
        return [images.describe(index) for index in range(len(images))], images
    table = open_table(source, asked, [asked.path] if asked.path else columns.PATH_NAMES).table
    paths = _path_cells(source, table, asked)
    return list(paths), ImageFiles([source.parent / path for path in paths])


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


def _path_cells(source: Path, table: pd.DataFrame, asked: Columns) -> pd.Series:
    column = columns.find_column(source, table, asked.path, columns.PATH_NAMES)
    if column is None:
        raise InputError(
            f"{source} has no 'path' column. Its columns are: {columns.listed(table.columns)}. "
            "Name the one that holds the images with --path-column."
        )
    return table[column].str.replace("\\", "/").map(lambda path: _as_stored(source.parent, path))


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
