"""Who was in a study: the flow of cases, and their characteristics in each part of the split."""

from typing import Any

import numpy as np
import pandas as pd

from coldbelief.data.dataset import BY, Dataset

_ORDER = ("train", "validation", "unlabelled", "test")
_MOST_LEVELS, _MOST_FOLDS = 8, 10
_NOT_RECORDED = "not recorded"


def flow_of(data: Dataset, facts: pd.DataFrame) -> dict[str, Any]:
    """Count the rows that were listed and selected, and the rows and groups that went to each part."""
    facts = _first_repeat(facts)
    parts = {part: {"rows": len(each), "groups": each["group"].nunique()} for part, each in facts.groupby("split")}
    return {
        "listed": data.n_listed or len(data.rows),
        "selected": {"rows": len(data.rows), "groups": data.rows["group"].nunique()},
        "parts": {part: parts[part] for part in dict.fromkeys([*_ORDER, *parts]) if part in parts},
    }


def cohort_of(data: Dataset, facts: pd.DataFrame, by_fold: bool) -> dict[str, Any]:
    """Describe the cases of each part of the split, or of each fold, and count the gaps in every characteristic.

    A case is a group if all of each group's rows have one outcome, and otherwise a row.
    """
    facts = _first_repeat(facts)
    facts = facts[facts["split"].isin(_ORDER)]
    table = _characteristics(data).loc[facts.index]
    are_groups = bool(data.grouped_by) and facts.groupby("group")[data.target.stratum].nunique().max() == 1
    if are_groups:
        is_first = ~facts["group"].duplicated()
        facts, table = facts[is_first], table[is_first]
    if not by_fold:
        parts = {part: table[facts["split"] == part] for part in _ORDER if (facts["split"] == part).any()}
    elif facts["fold"].nunique() <= _MOST_FOLDS:
        parts = {f"fold {fold}": each for fold, each in table.groupby(facts["fold"])}
    else:
        parts = {}
    parts = {"all": table} | (parts if len(parts) > 1 else {})
    return {
        "unit": "group" if are_groups else "row",
        "n": {part: len(each) for part, each in parts.items()},
        "characteristics": {name: _describe(table[name], parts) for name in table},
    }


def _first_repeat(facts: pd.DataFrame) -> pd.DataFrame:
    return facts[facts["repeat"] == facts["repeat"].min()] if "repeat" in facts else facts


def _characteristics(data: Dataset) -> pd.DataFrame:
    """Gather the outcome, the covariates, the usual demographic columns, the subgroups, and the gaps in features."""
    rows = data.rows
    columns: dict[str, Any] = {}
    if "label" in rows:
        columns["label"] = rows["label"].replace("", None)
    else:
        columns |= {"time": rows["time"], "event": rows["event"].map({True: "seen", False: "censored"})}
    subgroups = rows.filter(regex=f"^{BY}").rename(columns=lambda name: name.removeprefix(BY))
    for table in (data.covariates, data.characteristics, subgroups.replace(_NOT_RECORDED, None)):
        for name, values in () if table is None else table.items():
            columns.setdefault(name, values)
    if data.split_by:
        columns.setdefault(data.split_by, rows["block"])
    if not data.holds_images and (gaps := data.features.isna().any(axis=1)).any():
        columns["features"] = np.where(gaps, "some missing", "complete")
    return pd.DataFrame(columns, rows.index)


def _describe(values: pd.Series, parts: dict[str, pd.DataFrame]) -> dict[str, Any]:
    """Give a number's quartiles, or the counts of a category's commonest levels."""
    by_part = {part: table[values.name] for part, table in parts.items()}
    described: dict[str, Any] = {"missing": {part: int(own.isna().sum()) for part, own in by_part.items()}}
    if pd.api.types.is_numeric_dtype(values):
        known = {part: own.dropna() for part, own in by_part.items()}
        quartiles = {
            part: own.quantile([0.25, 0.5, 0.75]).tolist() if len(own) else None for part, own in known.items()
        }
        return described | {"quartiles": quartiles}
    commonest = values.value_counts().index.tolist()
    shown = sorted(commonest if len(commonest) <= _MOST_LEVELS else commonest[: _MOST_LEVELS - 1])
    levels = {level: [level] for level in shown}
    if others := commonest[len(shown) :]:
        levels[f"{len(others)} others"] = others
    counts = {name: {part: int(own.isin(each).sum()) for part, own in by_part.items()} for name, each in levels.items()}
    return described | {"levels": counts}
