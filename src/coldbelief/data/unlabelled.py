"""What the user names as an INPUT to predict."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from coldbelief.data import columns, tables
from coldbelief.data.arrays import ArchivedImages
from coldbelief.data.covariates import read_covariates
from coldbelief.data.dataset import Columns, Needs
from coldbelief.data.images import ImageFiles, find_images
from coldbelief.data.numbers import read_numbers
from coldbelief.data.rows import match_groups, read_patients, read_scales
from coldbelief.data.scales import Pictures
from coldbelief.data.sources import open_table, path_cells, read_dataset
from coldbelief.errors import InputError


class Listing(NamedTuple):
    """``inputs`` are `Pictures`, or a data frame of features. A patient who is not known has an empty name."""

    names: list[str]
    inputs: Any
    covariates: pd.DataFrame | None = None
    patients: list[str] | None = None


def list_features(source: Path, asked: Columns, needs: Needs) -> Listing:
    """The rows of a table or an MNIST folder. A cell that is no number is NaN, or is refused if gaps get filled."""
    assert needs.features is not None
    if source.is_dir():
        data = read_dataset(source, asked, needs)
        return Listing(list(data.rows["path"]), data.inputs)
    if source.suffix.lower() not in tables.SUFFIXES:
        raise InputError(f"This model takes a table of features, and {source} is not a CSV, TSV or XLSX file.")
    table, names, _ = open_table(source, asked, [*needs.features, *(needs.covariates or ())])
    features = read_numbers(source, table, needs.features, allow="anything" if needs.covariates is None else "gaps")
    return Listing(list(names), features, _covariates(source, table, needs), read_patients(source, table, asked))


def list_pictures(source: Path, asked: Columns, needs: Needs) -> Listing:
    """The images and slides of a file, a folder, a table of paths or an ``.npz``."""
    images: Any
    if source.is_dir() or source.suffix.lower() not in {".npz", *tables.SUFFIXES}:
        if asked.where or needs.covariates:
            wanted = "--where selects the rows of" if asked.where else "The model's covariates must come from"
            raise InputError(f"{wanted} a table, and {source} is not one.")
        files = find_images(source) if source.is_dir() else [source]
        if not files:
            raise InputError(f"{source} holds no images.")
        names, images, table = [str(file) for file in files], ImageFiles(files), pd.DataFrame(index=range(len(files)))
    elif source.suffix.lower() == ".npz":
        images = ArchivedImages(source)
        table = images.table(tolerant=True)
        if asked.where:
            table, _, images = open_table(source, asked, [])
        names = [images.describe(index) for index in range(len(images))]
    else:
        table = open_table(source, asked, [asked.path] if asked.path else columns.PATH_NAMES).table
        names = list(path_cells(source, table, asked))
        images = ImageFiles([source.parent / name for name in names])
    patients: list[str] | None
    if asked.group_pattern:
        patients = list(columns.one_spelling(match_groups(source, pd.Series(names, name="path"), asked.group_pattern)))
    else:
        patients = read_patients(source, table, asked)
    pictures = Pictures(images, read_scales(source, table, asked.mpp), asked.mpp)
    return Listing(names, pictures, _covariates(source, table, needs), patients)


def _covariates(source: Path, table: pd.DataFrame, needs: Needs) -> pd.DataFrame | None:
    return read_covariates(source, table, needs.covariates) if needs.covariates else None
