"""Cox's proportional hazards: outcomes, the partial likelihood with Efron's ties, and linear fits."""

from collections.abc import Callable
from datetime import date, timedelta
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from coldbelief.errors import InputError

_FORM = "y must be two columns, time and then event (1 if it happened, 0 if censored)"
_TAIL = 4.0
_TEMPORAL = (np.timedelta64, np.datetime64, timedelta, date)


class Outcomes:
    """Each row's follow-up time, and whether it ended in the event. ``offset`` is the risk that is already known."""

    def __init__(self, time: np.ndarray, event: np.ndarray, offset: Any = 0.0) -> None:
        self.time, self.event, self.offset = time, event, np.broadcast_to(offset, time.shape)
        self.event_times, self._counts = np.unique(time[event], return_counts=True)
        self._n_reached = np.searchsorted(self.event_times, time, side="right")
        # For each event in order of time: its time's index, and the share of its ties taken to have gone before it.
        self._tie = np.repeat(np.arange(len(self._counts)), self._counts)
        self._gone = (np.arange(len(self._tie)) - np.searchsorted(self._tie, self._tie)) / self._counts[self._tie]

    @classmethod
    def of(cls, y: Any, n_rows: int) -> Self:
        """Read outcomes from two columns, or from a structured array with one Boolean field and one of times."""
        if names := getattr(getattr(y, "dtype", None), "names", None):
            if sorted(y.dtype[name].kind == "b" for name in names) != [False, True]:
                raise InputError("A structured y needs two fields: a Boolean one for the event, and one for the time.")
            for name in names:
                _refuse_time_spans(y[name])
            y = np.column_stack([y[name] for name in sorted(names, key=lambda name: y.dtype[name].kind == "b")])
        _refuse_time_spans(y)
        try:
            y = np.asarray(y, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"{_FORM}, as numbers without gaps ({error}).") from error
        if y.shape != (n_rows, 2):
            raise InputError(f"{_FORM}, for each of {n_rows} rows, but its shape is {y.shape}.")
        time, event = y.T
        if not np.isin(event, (0, 1)).all():
            raise InputError(f"{_FORM}, but the second holds {event[~np.isin(event, (0, 1))][0]:g}.")
        if not (np.isfinite(time) & (time >= 0)).all():
            raise InputError("Times must be finite and not negative, without gaps.")
        if np.isin(time, (0, 1)).all():
            raise InputError(f"{_FORM}, but both hold only 0 and 1.")
        return cls(time, event == 1)

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(self.time[rows], self.event[rows], self.offset[rows])

    def given(self, offset: np.ndarray) -> Self:
        return type(self)(self.time, self.event, offset)

    def loss(self, risk: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log partial likelihood of these log hazard ratios, and its gradient."""
        if not len(self._tie):
            return 0.0, np.zeros(len(risk))
        risk = risk + self.offset
        risk = np.maximum(risk - risk.max(), -600.0)
        hazard = np.exp(risk)
        remaining = self._remaining(hazard)
        exposure = np.r_[0, np.bincount(self._tie, 1 / remaining).cumsum()][self._n_reached]
        spared = np.r_[0, np.bincount(self._tie, self._gone / remaining)][self._n_reached]
        gradient = hazard * (exposure - self.event * spared) - self.event
        return float(np.log(remaining).sum() - risk[self.event].sum()), gradient

    def differentiable_loss(self, risk: Tensor) -> Tensor:
        """Return `loss` divided by the number of events, as a tensor for backpropagation."""
        value, gradient = self.loss(risk.detach().cpu().double().numpy())
        return (value + (risk - risk.detach()) @ torch.from_numpy(gradient).to(risk)) / max(len(self._tie), 1)

    def baseline_hazard(self, risk: np.ndarray) -> np.ndarray:
        """The cumulative hazard of a risk of zero at each of ``event_times``: Breslow's, with Efron's ties."""
        return np.bincount(self._tie, 1 / self._remaining(np.exp(risk))).cumsum()

    def _remaining(self, hazard: np.ndarray) -> np.ndarray:
        """Sum the hazard of all who are at risk at each event."""
        leaving, tied = (
            np.bincount(self._n_reached, each, len(self._counts) + 1)[1:] for each in (hazard, hazard * self.event)
        )
        return leaving[::-1].cumsum()[::-1][self._tie] - self._gone * tied[self._tie]


def _refuse_time_spans(times: Any) -> None:
    """Refuse spans and dates, which NumPy would silently turn into counts of a unit of its own, such as nanoseconds."""
    is_temporal = getattr(getattr(times, "dtype", None), "kind", "") in ("m", "M")
    if is_temporal or any(isinstance(each, _TEMPORAL) for each in np.asarray(times, object).flat):
        raise InputError(
            "Times must be plain numbers in one unit, and not time spans or dates. "
            "For days, divide the spans by np.timedelta64(1, 'D')."
        )


def survival_curves(risk: np.ndarray, event_times: np.ndarray, baseline_hazard: np.ndarray, times: Any) -> np.ndarray:
    """Return the chance of no event by each time, of shape (rows, times). It is level after the last event time."""
    _refuse_time_spans(times)
    times = np.atleast_1d(np.asarray(times, float))
    if times.ndim != 1 or np.isnan(times).any():
        raise InputError("times must be a list of numbers.")
    hazard = np.r_[0, baseline_hazard][np.searchsorted(event_times, times, side="right")]
    return np.exp(-np.outer(np.exp(np.minimum(risk, 600)), hazard))


def ridge_cox(design: np.ndarray, outcomes: Outcomes, penalty: Any) -> np.ndarray:
    """Find the weights that minimise the loss plus half of their squares times ``penalty``, which may be a vector."""
    curvature = outcomes.event.sum() * design.var(axis=0) + penalty

    def prior(weights: np.ndarray) -> tuple[float, np.ndarray]:
        return (penalty * weights) @ weights / 2, penalty * weights

    return _minimise(design, outcomes, prior, curvature, np.zeros(design.shape[1], bool))[0]


def ridge_evidence(design: np.ndarray, outcomes: Outcomes, penalty: np.ndarray) -> float:
    """Approximate the log marginal likelihood of a ridge regression, by Laplace's method."""
    weights, centred = ridge_cox(design, outcomes, penalty), (design - design.mean(axis=0)) / np.sqrt(penalty)
    curvature = np.eye(len(penalty)) + outcomes.event.mean() * centred.T @ centred
    return -outcomes.loss(design @ weights)[0] - (penalty @ weights**2 + np.linalg.slogdet(curvature)[1]) / 2


def blend(
    scores: np.ndarray, usual: Any, design: np.ndarray, outcomes: Outcomes, penalty: Any
) -> tuple[np.ndarray, float]:
    """Fit positive weights for out-of-fold scores, then ridge weights for ``design``. Also return the loss.

    A score's log hazard ratio for one standard deviation has a prior that peaks at ``usual``. Its tail is long,
    so that it steadies a weak signal and does not hold back a strong one.
    """
    spread, n_scores = scores.std(axis=0) + 1e-9, scores.shape[1]
    columns, knee = np.c_[scores / spread, design], (_TAIL - 1) * np.asarray(usual)

    def prior(weights: np.ndarray) -> tuple[float, np.ndarray]:
        positive, free = weights[:n_scores], weights[n_scores:]
        value = (_TAIL * np.log1p(positive / knee) - np.log(positive)).sum() + (penalty * free) @ free / 2
        return value, np.r_[_TAIL / (knee + positive) - 1 / positive, penalty * free]

    curvature = np.full(columns.shape[1], outcomes.event.sum() + 1.0)
    weights, loss = _minimise(columns, outcomes, prior, curvature, np.arange(len(curvature)) < n_scores)
    weights[:n_scores] *= np.where(spread > 1e-8, 1 / spread, 0)
    return weights, loss


def _minimise(
    design: np.ndarray,
    outcomes: Outcomes,
    prior: Callable[[np.ndarray], tuple[float, np.ndarray]],
    curvature: np.ndarray,
    positive: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Minimise the loss plus a prior. A rough ``curvature`` sets each weight's unit, which saves most steps."""
    if not design.shape[1]:
        return np.zeros(0), outcomes.loss(np.zeros(len(design)))[0]
    unit = curvature**-0.5

    def objective(steps: np.ndarray) -> tuple[float, np.ndarray]:
        (loss, gradient), (cost, pull) = outcomes.loss(design @ (steps * unit)), prior(steps * unit)
        return loss + cost, (gradient @ design + pull) * unit

    bounds = [(1e-3 if each else None, None) for each in positive] if positive.any() else None
    best = minimize(objective, positive.astype(float), jac=True, method="L-BFGS-B", bounds=bounds)
    return best.x * unit, float(best.fun)
