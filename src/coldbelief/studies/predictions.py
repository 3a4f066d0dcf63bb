"""The table of predictions that every command writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd


def prediction_table(paths: Sequence[str], probabilities: np.ndarray, classes: Sequence[Any]) -> pd.DataFrame:
    """``path,status,prediction,p_<class>...``. A row of NaN stands for an input that could not be read."""
    readable = ~np.isnan(probabilities).any(axis=1)
    called = np.asarray(classes, str)[np.nan_to_num(probabilities).argmax(axis=1)]
    return pd.DataFrame(
        {
            "path": list(paths),
            "status": np.where(readable, "ok", "unreadable"),
            "prediction": np.where(readable, called, ""),
            **{f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)},
        }
    )
