"""Scoring several of a model's classes as one, for data whose labels are coarser."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from coldbelief.data.tables.columns import listed
from coldbelief.errors import InputError
from coldbelief.labels import spelling_key


def scored_names(classes: Sequence[str], labels: Sequence[str], merges: Sequence[str]) -> dict[str, str]:
    """Map the `spelling_key` of each class and label that can be scored to the name that it is scored under.

    Each of the ``merges`` is as ``NAME=CLASS,CLASS``, and may also list ``labels`` that only the data has.
    """
    names = {spelling_key(name): name for name in classes}
    known = {*names, *map(spelling_key, labels)}
    merged: dict[str, str] = {}
    for merge in merges:
        name, _, listing = (part.strip() for part in merge.partition("="))
        members = _members(listing, known)
        if not name or members is None or names.keys().isdisjoint(members):
            raise InputError(f"--merge takes NAME=CLASS,CLASS, with classes from {listed(classes)}, not {merge!r}.")
        if twice := [key for key in members if merged.get(key, name) != name]:
            raise InputError(f"--merge puts {twice[0]!r} into both {merged[twice[0]]!r} and {name!r}.")
        merged |= dict.fromkeys([*members, spelling_key(name)], name)
    if len({(names | merged)[key] for key in names}) < 2:
        raise InputError("--merge leaves only one class, so there is nothing to score.")
    return names | merged


def merge_table(table: pd.DataFrame, names: dict[str, str]) -> pd.DataFrame:
    """Add up the probabilities of classes that are scored under one name, and predict the likeliest sum."""
    own = table.filter(regex="^p_")
    sums = own.T.groupby([names[spelling_key(column[2:])] for column in own]).sum(min_count=1).T
    prediction = np.where(sums.isna().any(axis=1), "", sums.columns[sums.to_numpy().argmax(axis=1)])
    if sums.shape == own.shape:
        # The classes were only renamed, so the model's own threshold still holds.
        prediction = table["prediction"].map(lambda name: names.get(spelling_key(name), "")).to_numpy()
    parts = [table.filter(["status"]), table[[]].assign(prediction=prediction), sums.add_prefix("p_")]
    return pd.concat([*parts, table.filter(["reason"])], axis=1)


def _members(listing: str, known: set[str]) -> list[str] | None:
    """Split a list at those of its commas that are not within a known name. Return None if a name is unknown."""
    pieces = listing.split(",")
    for end in range(len(pieces), 0, -1):
        if (first := spelling_key(",".join(pieces[:end]))) in known:
            rest = _members(",".join(pieces[end:]), known) if end < len(pieces) else []
            return None if rest is None else [first, *rest]
    return None
