"""Checking an estimator's settings. This is the only module that uses private parts of scikit-learn."""

from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints

__all__ = ["Interval", "StrOptions", "check_settings"]


def check_settings(estimator: BaseEstimator, constraints: dict[str, Any]) -> None:
    """Refuse a setting that is outside its constraint, in the words that scikit-learn uses."""
    validate_parameter_constraints(constraints, estimator.get_params(deep=False), type(estimator).__name__)
