"""Predictions beside what is known of their rows, as the tasks score them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

SCORED = "test"
CURVE = "curve_"
"""Columns that begin so are the points of a curve, which goes into a file of its own."""


class Predicted(NamedTuple):
    """Frames with the same rows: what is known of each, the model's table, and each baseline's."""

    facts: pd.DataFrame
    table: pd.DataFrame
    baselines: dict[str, pd.DataFrame]

    def take(self, positions: Any) -> "Predicted":
        tables = {name: each.iloc[positions] for name, each in self.baselines.items()}
        return Predicted(self.facts.iloc[positions], self.table.iloc[positions], tables)

    @property
    def scored(self) -> "Predicted":
        return self.take(np.flatnonzero(self.facts["split"] == SCORED))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        baselines = {name: pd.concat([part.baselines[name] for part in parts]) for name in parts[0].baselines}
        return cls(pd.concat([part.facts for part in parts]), pd.concat([part.table for part in parts]), baselines)


Levels = dict[str, Predicted]
"""Predictions for ``"inputs"``, and for ``"patients"`` and ``"nodules"`` where the data has them."""


def split_curves(table: pd.DataFrame, key: str) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Return the table without its survival curves, and those as ``key,survival_<t>...`` if it has any."""
    curves = [name for name in table if name.startswith(CURVE)]
    if not curves:
        return table, None
    named = table[[key, *(["repeat"] if "repeat" in table else []), *curves]]
    return table.drop(columns=curves), named.rename(columns=lambda name: name.replace(CURVE, "survival_"))
