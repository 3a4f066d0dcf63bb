"""The paper's search: a logarithmic sweep, then refinement until both neighbours are worse."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from coldbelief.inference.trials import Outcome, TrialRunner
from coldbelief.metrics.measures import ACCURACY, Measure

N_TRIALS = 3
_MOST_PASSES = 8

Settings = dict[str, float]
_Place = tuple[float, ...]
"""Powers of ten from the start, along each axis."""


class Axis(NamedTuple):
    """One setting, swept at these powers of ten from its start. A momentum moves by its distance from 1."""

    name: str
    start: float
    decades: tuple[float, ...] = (-1, 0, 1)
    is_momentum: bool = False

    def value(self, decades: float) -> float:
        if self.is_momentum:
            return max(round(1 - float(f"{(1 - self.start) * 10**decades:.3g}"), 12), 0.0)
        return float(f"{self.start * 10**decades:.3g}")


class Found(NamedTuple):
    """``points`` has each value that was tried on each axis, in order, with the best scores that it reached."""

    settings: Settings
    score: float
    points: list[dict[str, Any]]
    measure: Measure

    def to_json(self) -> dict[str, Any]:
        return {"settings": self.settings, self.measure.key: self.score, "points": self.points}


def search(
    axes: Sequence[Axis],
    trial: Callable[[Settings, int], Any],
    runner: TrialRunner,
    refinements: Sequence[float] = (0.5, 0.25),
    measure: Measure = ACCURACY,
) -> Found:
    """Sweep all axes together, then move one at a time, by each stride, until none has a better neighbour.

    A sweep of one axis at a time would never leave a plateau that takes two changes to leave.
    ``trial(settings, number)`` describes a run whose outcome has the ``measure``, on validation data. Ties go to
    the lower ``loss``, and then to the place nearer the start.
    """
    tried: dict[_Place, list[Outcome]] = {}

    def settings_at(place: _Place) -> Settings:
        return {axis.name: axis.value(decades) for axis, decades in zip(axes, place, strict=True)}

    def merit(place: _Place) -> tuple[float, ...]:
        return _mean(tried[place], measure.key), -_mean(tried[place], "loss"), -sum(map(abs, place))

    def best_after(task: str, places: Sequence[_Place]) -> _Place:
        trials = [trial(settings_at(place), number) for place in places for number in range(N_TRIALS)]
        outcomes = runner.run(task, trials)
        tried.update({place: outcomes[at * N_TRIALS :][:N_TRIALS] for at, place in enumerate(places)})
        return max(tried, key=merit)

    best = best_after("Sweeping", list(product(*(axis.decades for axis in axes))))
    for stride in refinements:
        for _ in range(_MOST_PASSES):
            before = best
            for at, axis in enumerate(axes):
                neighbours = [(*best[:at], best[at] + move, *best[at + 1 :]) for move in (-stride, stride)]
                best = best_after(f"Tuning {axis.name}", neighbours)
            if best == before:
                break

    points = []
    for at, axis in enumerate(axes):
        best_at = {axis.value(place[at]): tried[place] for place in sorted(tried, key=merit)}
        for value in sorted(best_at):
            scores = [outcome[measure.key] for outcome in best_at[value]]
            points.append({"setting": axis.name, "value": value, measure.plural: scores})
    return Found(settings_at(best), _mean(tried[best], measure.key), points, measure)


def _mean(outcomes: list[Outcome], name: str) -> float:
    return float(np.mean([outcome.get(name, 0.0) for outcome in outcomes]))
