"""The paper's search: a logarithmic sweep, then refinement until both neighbours are worse."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from coldbelief.studies.trials import Outcome, TrialRunner

N_TRIALS = 3
_MOST_MOVES = 6

Settings = dict[str, float]


class Axis(NamedTuple):
    """One setting, swept at these powers of ten from its start. A momentum moves by its distance from 1."""

    name: str
    start: float
    decades: tuple[float, ...] = (-1, 0, 1)
    is_momentum: bool = False

    def value(self, decades: float) -> float:
        if self.is_momentum:
            return max(1 - float(f"{(1 - self.start) * 10**decades:.3g}"), 0.0)
        return float(f"{self.start * 10**decades:.3g}")


class Found(NamedTuple):
    """``points`` has one entry for each value that was tried on each axis, in order."""

    settings: Settings
    accuracy: float
    points: list[dict[str, Any]]


def search(
    axes: Sequence[Axis],
    trial: Callable[[Settings, int], Any],
    runner: TrialRunner,
    refinements: Sequence[float] = (0.5, 0.25),
) -> Found:
    """Each axis in turn, with the others at their best so far.

    ``trial(settings, number)`` describes a run whose outcome has a validation ``accuracy``. Ties go to the lower
    ``loss``, and then to the value nearer the start.
    """
    settings, points, accuracy = {axis.name: axis.start for axis in axes}, [], 0.0
    for axis in axes:
        tried: dict[float, list[Outcome]] = {}

        def best_after(steps: Sequence[float], axis: Axis = axis, tried: dict[float, list[Outcome]] = tried) -> float:
            trials = [
                trial({**settings, axis.name: axis.value(step)}, number) for step in steps for number in range(N_TRIALS)
            ]
            outcomes = runner.run(f"Tuning {axis.name}", trials)
            tried.update({step: outcomes[at * N_TRIALS :][:N_TRIALS] for at, step in enumerate(steps)})
            return max(
                tried, key=lambda step: (_mean(tried[step], "accuracy"), -_mean(tried[step], "loss"), -abs(step))
            )

        best = best_after(axis.decades)
        for stride in refinements:
            for _ in range(_MOST_MOVES):
                before, best = best, best_after([best - stride, best + stride])
                if best == before:
                    break
        settings[axis.name], accuracy = axis.value(best), _mean(tried[best], "accuracy")
        by_value = {axis.value(step): [outcome["accuracy"] for outcome in outcomes] for step, outcomes in tried.items()}
        points += [{"setting": axis.name, "value": value, "accuracies": by_value[value]} for value in sorted(by_value)]
    return Found(settings, accuracy, points)


def _mean(outcomes: list[Outcome], name: str) -> float:
    return float(np.mean([outcome.get(name, 0.0) for outcome in outcomes]))
