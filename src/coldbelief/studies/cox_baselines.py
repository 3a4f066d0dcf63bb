"""The plain models that stand beside every prognosis: ridge Cox, and the clinical columns alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from coldbelief.estimators.survival import DBNSurvival
from coldbelief.learning.cox import Outcomes, ridge_cox, survival_curves

_N_COMPONENTS = 30
_PENALTY_A_FEATURE = 5.0


@dataclass(frozen=True)
class CoxBaseline:
    """Weights on the ranks and covariates of the model that it was fitted beside. ``feature_weights`` may be empty."""

    feature_weights: np.ndarray
    covariate_weights: np.ndarray
    times: np.ndarray
    baseline_hazard: np.ndarray

    def risk(self, model: DBNSurvival, X: Any) -> np.ndarray:
        features, table = model._split(X)
        risk = model.covariates_.design(table)[0] @ self.covariate_weights
        return risk + model._ranked(features) @ self.feature_weights if len(self.feature_weights) else risk

    def survival(self, model: DBNSurvival, X: Any, times: Any) -> np.ndarray:
        """The chance of no event by each time, of shape (rows, times)."""
        return survival_curves(self.risk(model, X), self.times, self.baseline_hazard, times)


def fit_cox_baselines(model: DBNSurvival, X: Any, y: Any) -> dict[str, CoxBaseline]:
    """``ridge_cox`` if there are features, and ``clinical_only`` if there are covariates, on the model's training rows.

    The first takes the leading principal components of the features' ranks, and the covariates too.
    """
    features, table = model._split(X)
    outcomes, (design, penalty) = Outcomes.of(y, len(table)), model.covariates_.design(table)

    def fit(ranked: np.ndarray) -> CoxBaseline:
        scale = np.where(ranked.std(axis=0) > 1e-9, ranked.std(axis=0), 1.0)
        axes = (np.linalg.svd((ranked - ranked.mean(axis=0)) / scale, full_matrices=False)[2][:_N_COMPONENTS] / scale).T
        columns = np.c_[ranked @ axes, design]
        weights = ridge_cox(columns, outcomes, np.r_[np.full(axes.shape[1], _PENALTY_A_FEATURE * len(axes)), penalty])
        on_axes, on_covariates = np.split(weights, [axes.shape[1]])
        hazard = outcomes.baseline_hazard(columns @ weights)
        return CoxBaseline(axes @ on_axes, on_covariates, outcomes.event_times, hazard)

    ranked, baselines = model._ranked(features), {}
    with threadpool_limits(1, "blas"):
        if ranked.shape[1]:
            baselines["ridge_cox"] = fit(ranked)
        if model.covariates_.columns:
            baselines["clinical_only"] = fit(ranked[:, :0])
    return baselines
