"""What a table says about each row: its label or outcome, its group, and the optional columns."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pandas as pd

from coldbelief.data.dataset import Columns, Target
from coldbelief.data.tables import columns
from coldbelief.data.tables.numbers import read_column
from coldbelief.errors import InputError

MPP_RANGE = (0.01, 100)
_MPP_NAMES = ("mpp", "microns_per_pixel")


class Described(NamedTuple):
    """``roles`` gives the table's column for each of the rows' columns that has one."""

    rows: pd.DataFrame
    grouped_by: str | None
    roles: dict[str, str]
    groups_guessed: bool
    groups_are_patients: bool = False


def describe_rows(source: Path, table: pd.DataFrame, paths: pd.Series, asked: Columns, target: Target) -> Described:
    """Read each row's target, group and optional columns. A gap or a contradiction in them is refused."""
    targets, roles = target.read(source, table, asked)
    rows = paths.to_frame("path").join(targets)
    others = table.drop(columns=list(roles.values()))
    grouped_by, guessed = None, False
    if asked.group_pattern:
        rows["group"] = columns.one_spelling(match_groups(source, paths, asked.group_pattern))
        grouped_by = f"the pattern {asked.group_pattern}"
    elif group := columns.find_group_column(source, others, asked.group) or _specimen_column(others, rows, asked):
        rows["group"], roles["group"] = _names(source, table[group]), group
        grouped_by = "the folders within each class" if source.is_dir() else f"the column {group!r}"
        guessed = not asked.group and (source.is_dir() or not columns.names_a_group(group))
    else:
        rows["group"] = paths
    if asked.split_by:
        roles["block"] = columns.named_column(source, others, asked.split_by)
        rows["block"] = _names(source, table[roles["block"]])
    for role in sorted(roles.keys() & {"time", "event", "block"}):
        _refuse_disagreement(source, table[roles[role]], rows[role], rows["group"])
    for role, (usual, read) in _OPTIONAL.items():
        if column := columns.find_column(source, others, None, usual):
            roles[role] = column
            if not (asked.split_by and role in ("fold", "split")):
                rows[role] = read(source, table[column])
    if (scales := read_scales(source, others, asked.mpp)) is not None:
        rows["mpp"] = scales
    if column := columns.find_column(source, others, None, _MPP_NAMES):
        roles["mpp"] = column
    are_patients = bool(asked.group_pattern) or columns.names_a_patient(roles.get("group", ""))
    return Described(rows.reset_index(drop=True), grouped_by, roles, guessed, are_patients)


def read_scales(source: Path, table: pd.DataFrame, default: float | None) -> pd.Series | None:
    """Each row's own microns per pixel, or NaN; None without such a column. The default is only checked."""
    problem = "is not from {} to {} microns per pixel".format(*MPP_RANGE)
    if default is not None and not MPP_RANGE[0] <= default <= MPP_RANGE[1]:
        raise InputError(f"--mpp {default:g} {problem}.")
    column = columns.find_column(source, table, None, _MPP_NAMES)
    if column is None:
        return None
    scales = read_column(source, table[column], gaps=True)
    columns.refuse_rows(source, table[column], scales.notna() & ~scales.between(*MPP_RANGE), problem)
    return scales


def describe_new_rows(source: Path, table: pd.DataFrame, paths: pd.Series, asked: Columns) -> Described:
    """Read the group and scale of rows that are only to be predicted. An unknown group has an empty name."""
    rows = paths.to_frame("path").assign(group="")
    grouped_by = None
    if asked.group_pattern:
        rows["group"] = columns.one_spelling(match_groups(source, paths, asked.group_pattern))
        grouped_by = f"the pattern {asked.group_pattern}"
    elif group := columns.find_group_column(source, table, asked.group) or _specimen_column(table, rows, asked):
        rows["group"] = columns.texts_with_gaps(table[group]).fillna("")
        grouped_by = f"the column {group!r}"
    if (scales := read_scales(source, table, asked.mpp)) is not None:
        rows["mpp"] = scales
    return Described(rows.reset_index(drop=True), grouped_by, {}, groups_guessed=False)


def _specimen_column(table: pd.DataFrame, rows: pd.DataFrame, asked: Columns) -> str | None:
    """Without patients, the rows of one slide or the like still belong together, if they agree on any survival."""
    predictors, outcomes = f"{asked.features},{asked.covariates}".casefold(), rows.filter(["time", "event"])
    for name in () if asked.group else columns.specimen_like(table):
        if name.casefold() not in predictors and (outcomes.groupby(table[name]).nunique() == 1).all(axis=None):
            return name
    return None


def _names(source: Path, cells: pd.Series) -> pd.Series:
    return columns.one_spelling(columns.filled(source, cells))


def _refuse_disagreement(source: Path, cells: pd.Series, values: pd.Series, groups: pd.Series) -> None:
    differs = values != values.groupby(groups).transform("first")
    if differs.any():
        group = groups[differs.idxmax()]
        first = (groups == group).idxmax()
        problem = f"differs from the {cells[first]!r} of {cells.index.name or 'line'} {first}, also of group {group!r}"
        columns.refuse_rows(source, cells, differs, problem)


def match_groups(source: Path, paths: pd.Series, pattern: str) -> pd.Series:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"The group pattern {pattern!r} is not a regular expression: {error}.") from error
    matches = (expression.search(PurePosixPath(path).name) or expression.search(path) for path in paths)
    groups = pd.Series([match and match[min(expression.groups, 1)] for match in matches], paths.index, object)
    columns.refuse_rows(source, paths, groups.isna() | (groups == ""), f"does not match the group pattern {pattern}")
    return groups


def _read_folds(source: Path, cells: pd.Series) -> pd.Series:
    numbers = cells.map(columns.spelling_key).str.extract(r"^(?:fold[ _-]?)?(\d{1,9})$", expand=False)
    columns.refuse_rows(source, cells, numbers.isna(), "is not a fold's number")
    return numbers.astype(int)


def _read_splits(source: Path, cells: pd.Series) -> pd.Series:
    names = cells.str.casefold().map(columns.SPLIT_NAMES)
    columns.refuse_rows(source, cells, names.isna(), "is not train, validation or test")
    return names


def _read_magnifications(source: Path, cells: pd.Series) -> pd.Series:
    def spell(text: str) -> str:
        number = re.fullmatch(r"[x\u00d7]? ?(\d+(?:[.,]\d+)?) ?[x\u00d7]?", text)
        return f"{float(number[1].replace(',', '.')):g}x" if number else "unknown" if text in columns.MISSING else text

    return cells.str.casefold().map(spell)


_OPTIONAL: dict[str, tuple[tuple[str, ...], Callable[[Path, pd.Series], pd.Series]]] = {
    "fold": (("fold",), _read_folds),
    "split": (("split",), _read_splits),
    "magnification": (("magnification", "mag"), _read_magnifications),
    "nodule": (("nodule_id", "nodule"), lambda source, cells: columns.texts_with_gaps(cells)),
}
