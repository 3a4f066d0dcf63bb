"""The table of predictions that every command writes, from any model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coldbelief.learning.slide_reading import OK, UNREADABLE

CURVE = "curve_"
_CURVE_POINTS = 40


class Timeline(NamedTuple):
    """The times at which survival is scored, and those of its whole curve."""

    horizons: Sequence[float] = ()
    curve: Sequence[float] = ()

    @classmethod
    def of(cls, time: np.ndarray, event: np.ndarray, horizons: Sequence[float] | None) -> "Timeline":
        from coldbelief.studies.survival_metrics import default_horizons

        curve = (float(f"{each:.3g}") for each in np.linspace(0, np.max(time[event], initial=0), _CURVE_POINTS + 1))
        return cls(sorted(set(horizons or default_horizons(time, event))), list(dict.fromkeys(curve)))


def head_of(model: Any) -> Any:
    return getattr(model, "head_", model)


def is_survival(model: Any) -> bool:
    return hasattr(head_of(model), "risk_cut_")


def tabulate(model: Any, X: Any, covariates: pd.DataFrame | None, timeline: Timeline) -> pd.DataFrame:
    """``status,prediction,p_<class>...``, or ``status,risk,feature_risk,risk_group,survival_<t>...,curve_<t>...``.

    An input without tissue has only its status.
    """
    if not is_survival(model):
        probabilities, status = model.assess(X) if hasattr(model, "assess") else (model.predict_proba(X), OK)
        table = class_table(model, probabilities)
    else:
        inputs, tissue, status = head_inputs(model, X, covariates)
        table = _risk_table(head_of(model), inputs, timeline).set_axis(np.flatnonzero(tissue)).reindex(range(len(X)))
    table.insert(0, "status", status)
    return table


def head_inputs(model: Any, X: Any, covariates: pd.DataFrame | None) -> tuple[Any, np.ndarray, Any]:
    return model.prepare(X, covariates) if hasattr(model, "head_") else (X, np.ones(len(X), bool), OK)


def class_table(model: Any, probabilities: np.ndarray, *, own_threshold: bool = True) -> pd.DataFrame:
    if own_threshold and hasattr(model, "call"):
        called = model.call(probabilities)
    else:
        called = model.classes_[np.nan_to_num(probabilities).argmax(axis=1)]
    columns = {f"p_{name}": column for name, column in zip(model.classes_, probabilities.T, strict=True)}
    return pd.DataFrame({"prediction": np.where(np.isnan(probabilities[:, 0]), "", called.astype(str)), **columns})


def at_times(prefix: str, times: Sequence[float], values: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{prefix}{time:g}": column for time, column in zip(times, values.T, strict=True)}


def blank_table(model: Any, timeline: Timeline) -> pd.DataFrame:
    """The columns of `tabulate`, with no rows."""
    if is_survival(model):
        table = _risk_table(head_of(model), [], timeline)
    else:
        table = class_table(model, np.empty((0, len(model.classes_))))
    table.insert(0, "status", "")
    return table


def combine(table: pd.DataFrame, members: Sequence[np.ndarray], model: Any, own_threshold: bool = True) -> pd.DataFrame:
    """A row for each set of positions: the mean of those that are ok, or else of all. Unreadable if any is."""
    rows = table.iloc[np.concatenate(members)].reset_index(drop=True)
    owner = np.repeat(np.arange(len(members)), [len(each) for each in members])
    is_ok = rows["status"] == OK if "status" in rows else pd.Series(True, rows.index)
    counts = (is_ok | ~is_ok.groupby(owner).transform("any")).to_numpy()
    grouped = rows[counts].groupby(owner[counts])
    means = grouped[[name for name in rows if name not in ("status", "prediction", "risk_group")]].mean()
    if not is_survival(model):
        means = class_table(model, means.to_numpy(), own_threshold=own_threshold)
    elif "risk_group" in table:
        means["risk_group"] = _risk_groups(head_of(model), means["risk"].to_numpy())
    if "status" in table:
        is_partial = (rows["status"] == UNREADABLE).groupby(owner).any()
        means["status"] = grouped["status"].first().mask(is_partial, UNREADABLE)
    return means[table.columns]


def withheld(table: pd.DataFrame) -> pd.DataFrame:
    """Without any diagnosis where the status is not ok."""
    values = table.columns[table.columns.get_loc("status") + 1 :]
    return table.assign(**{name: table[name].where(table["status"] == OK) for name in values})


def split_curves(table: pd.DataFrame, key: str) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The table without its survival curves, and those as ``key,survival_<t>...``, if it has any."""
    curves = [name for name in table if name.startswith(CURVE)]
    if not curves:
        return table, None
    named = table[[key, *(["repeat"] if "repeat" in table else []), *curves]]
    return table.drop(columns=curves), named.rename(columns=lambda name: name.replace(CURVE, "survival_"))


def _risk_table(head: Any, inputs: Any, timeline: Timeline) -> pd.DataFrame:
    times = [*timeline.horizons, *timeline.curve]
    risk, feature_risk = (head.predict(inputs), head.feature_risk(inputs)) if len(inputs) else np.empty((2, 0))
    survival = head.predict_survival(inputs, times) if len(inputs) else np.empty((0, len(times)))
    at_horizons, curves = np.split(survival, [len(timeline.horizons)], axis=1)
    columns = {"risk": risk, "feature_risk": feature_risk, "risk_group": _risk_groups(head, risk)}
    return pd.DataFrame(
        columns | at_times("survival_", timeline.horizons, at_horizons) | at_times(CURVE, timeline.curve, curves)
    )


def _risk_groups(head: Any, risk: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(risk), "", np.where(risk > head.risk_cut_, "high", "low"))
