"""Whatever the user names as DATA, read into a `Dataset`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from coldbelief.data import columns, tables
from coldbelief.data.arrays import ArchivedImages
from coldbelief.data.dataset import Columns, Dataset
from coldbelief.data.features import choose_features, read_numbers
from coldbelief.data.folders import folder_table
from coldbelief.data.images import ImageFiles, find_images
from coldbelief.data.mnist import idx_files, mnist_dataset
from coldbelief.errors import InputError
from coldbelief.progress import log

_NO_PATHS = (
    ". With no 'path' column, this is read as a table of features: choose them with --features, or name the "
    "column of images with --path-column"
)


def read_dataset(source: Path, asked: Columns, feature_names: Sequence[str] | None = None) -> Dataset:
    """Labelled data. Images are only checked to exist; they are decoded later.

    ``feature_names`` are the columns that a trained model needs.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.is_dir() and idx_files(source):
        return mnist_dataset(source)
    inputs: Any
    if source.is_dir():
        table = folder_table(source)
        paths = table["path"]
        inputs = _existing_files(source, paths, source)
    elif source.suffix.lower() == ".npz":
        inputs = ArchivedImages(source)
        table = inputs.table()
        paths = _row_names(source, table)
    elif source.suffix.lower() in tables.SUFFIXES:
        expected = [asked.label or "", asked.path or "", *columns.LABEL_NAMES, *columns.PATH_NAMES]
        table = tables.read_table(source, filter(None, expected))
        if feature_names or asked.features or not columns.find_column(source, table, asked.path, columns.PATH_NAMES):
            paths, inputs = _row_names(source, table), None
        else:
            paths = _path_cells(source, table, asked)
            inputs = _existing_files(source, paths, source.parent)
    else:
        raise InputError(f"{source} is not a folder, a CSV, TSV or XLSX table, or an .npz file.")
    rows, grouped_by, used = _describe_rows(source, table, paths, asked)
    if inputs is None:
        names = list(feature_names or choose_features(source, table, asked.features, used))
        log.info("Features: %s", columns.listed(names))
        hint = "" if feature_names or asked.features else _NO_PATHS
        inputs = read_numbers(source, table, names, hint)
    return Dataset(source, inputs, rows, grouped_by)


def read_feature_rows(source: Path, feature_names: Sequence[str]) -> tuple[list[str], pd.DataFrame]:
    """The names and features of the rows of a table or an MNIST folder. A cell that is no number is NaN."""
    if source.is_dir():
        data = mnist_dataset(source)
        return list(data.rows["path"]), data.inputs
    if source.suffix.lower() not in tables.SUFFIXES:
        raise InputError(f"This model takes a table of features, and {source} is not a CSV, TSV or XLSX file.")
    table = tables.read_table(source, feature_names)
    return list(_row_names(source, table)), read_numbers(source, table, list(feature_names), tolerant=True)


def _row_names(source: Path, table: pd.DataFrame) -> pd.Series:
    return pd.Series([f"{source.name}[{index}]" for index in range(len(table))], table.index, name="path")


def read_unlabelled(source: Path, asked: Columns) -> tuple[list[str], Any]:
    """The names and images of a file, a folder, a table of paths or an ``.npz``."""
    if source.is_dir():
        files = find_images(source)
        if not files:
            raise InputError(f"{source} holds no images.")
        return [str(file) for file in files], ImageFiles(files)
    if source.suffix.lower() == ".npz":
        images = ArchivedImages(source)
        return [images.describe(index) for index in range(len(images))], images
    if source.suffix.lower() in tables.SUFFIXES:
        paths = _path_cells(
            source, tables.read_table(source, [asked.path] if asked.path else columns.PATH_NAMES), asked
        )
        return list(paths), ImageFiles([source.parent / path for path in paths])
    return [str(source)], ImageFiles([source])


def _path_cells(source: Path, table: pd.DataFrame, asked: Columns) -> pd.Series:
    column = columns.find_column(source, table, asked.path, columns.PATH_NAMES)
    if column is None:
        raise InputError(
            f"{source} has no 'path' column. Its columns are: {columns.listed(table.columns)}. "
            "Name the one that holds the images with --path-column."
        )
    return table[column].str.replace("\\", "/")


def _existing_files(source: Path, paths: pd.Series, folder: Path) -> ImageFiles:
    files = [folder / path for path in columns.filled(source, paths)]
    absent = pd.Series([not os.path.isfile(file) for file in files], paths.index)  # noqa: PTH113 (never raises)
    columns.refuse_rows(source, paths, absent, f"does not exist (paths start from {folder.resolve()})")
    repeated = pd.Series([os.path.normpath(file) for file in files], paths.index).duplicated()
    columns.refuse_rows(source, paths, repeated, "is listed twice")
    return ImageFiles(files)


def _describe_rows(
    source: Path, table: pd.DataFrame, paths: pd.Series, asked: Columns
) -> tuple[pd.DataFrame, str | None, list[str]]:
    """The rows, where their groups came from, and the columns that were used."""
    label = columns.find_column(source, table, asked.label, columns.LABEL_NAMES)
    if label is None:
        raise InputError(
            f"{source} has no 'label' column. Its columns are: {columns.listed(table.columns)}. "
            "Name the one that holds the classes with --label."
        )
    rows = pd.DataFrame({"path": paths, "label": columns.one_spelling(columns.filled(source, table[label]))})
    grouped_by, used = None, [label]
    if asked.group_pattern:
        rows["group"] = columns.one_spelling(_match_groups(source, paths, asked.group_pattern))
        grouped_by = f"the pattern {asked.group_pattern}"
    elif group := columns.find_group_column(source, table.drop(columns=label), asked.group):
        rows["group"] = columns.one_spelling(columns.filled(source, table[group]))
        grouped_by = "the folders within each class" if source.is_dir() else f"the column {group!r}"
        used.append(group)
    else:
        rows["group"] = paths
    for name, (usual, read) in columns.OPTIONAL.items():
        if column := columns.find_column(source, table.drop(columns=label), None, usual):
            rows[name] = read(source, table[column])
            used.append(column)
    return rows.reset_index(drop=True), grouped_by, used


def _match_groups(source: Path, paths: pd.Series, pattern: str) -> pd.Series:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"The group pattern {pattern!r} is not a regular expression: {error}.") from error
    matches = (expression.search(PurePosixPath(path).name) or expression.search(path) for path in paths)
    groups = pd.Series([match and match[min(expression.groups, 1)] for match in matches], paths.index, object)
    columns.refuse_rows(source, paths, groups.isna() | (groups == ""), f"does not match the group pattern {pattern}")
    return groups
