"""Running a model over inputs and over patients, so that an interrupted command repeats nothing."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from coldbelief.errors import InputError
from coldbelief.estimators.protocols import ModelInputs, Predictor
from coldbelief.inference.jobs import Job, jobs_for
from coldbelief.inference.patients import pool_rows
from coldbelief.inference.trials import Outcome, TrialRunner
from coldbelief.learning.pooling import PoolingRule
from coldbelief.sequences import Cases
from coldbelief.status import UNREADABLE
from coldbelief.tasks import Task


class Whole(NamedTuple):
    """Some patients, each with all of their inputs as one case, and their ``places`` among all the patients."""

    places: list[int]
    cases: Cases


def refuse(problem: str) -> None:
    raise InputError(problem)


@dataclass
class Prediction:
    """A model at work. Finished jobs are kept in the ``folder``, and each unreadable input goes to ``on_problem``."""

    model: Predictor
    task: Task
    folder: Path | None = None
    on_problem: Callable[[str], None] = refuse

    def tabulate(self, X: ModelInputs) -> pd.DataFrame:
        """Return a row for each case."""
        if isinstance(X, Cases):
            return self.table_of(self.run("Predicting", list(jobs_for(X))))
        # Rows of features are predicted faster than their results could be saved.
        return self.task.tabulate(self.model, X) if len(X) else self.task.blank_table(self.model)

    def patients(
        self,
        table: pd.DataFrame,
        members: Sequence[np.ndarray],
        whole: Iterable[Whole],
        rule: PoolingRule,
        slides: Collection[int] = (),
    ) -> pd.DataFrame:
        """Return a row for each set of positions in the table of inputs.

        The model itself pools the tiles of the patients that are given ``whole``. The ``rule`` pools the rest.
        """
        pooled = pool_rows(table, members, self.model, self.task, rule, slides)
        is_readable = (pooled["status"] != UNREADABLE).to_numpy()
        whole = [each for each in whole if is_readable[each.places].all()]
        if not whole:
            return pooled
        places = [place for each in whole for place in each.places]
        outcomes = self.run("Patients", [job for each in whole for job in jobs_for(each.cases)])
        rows = pooled.to_dict("records")
        for place, row in zip(places, (row for outcome in outcomes for row in outcome["rows"]), strict=True):
            rows[place] = row
        return self._as_table(rows)

    def run(self, title: str, jobs: Sequence[Job]) -> list[Outcome]:
        self._runner.spreads = all(job.is_portable for job in jobs)
        outcomes = self._runner.run(title, jobs)
        for outcome in outcomes:
            for problem in outcome["problems"]:
                self.on_problem(problem)
        return outcomes

    def table_of(self, outcomes: Sequence[Outcome]) -> pd.DataFrame:
        return self._as_table([row for outcome in outcomes for row in outcome["rows"]])

    @cached_property
    def _runner(self) -> TrialRunner:
        fingerprint = f"{self.model.digest()} {self.task}"
        return TrialRunner(methodcaller("run", self.model, self.task), fingerprint, self.folder)

    def _as_table(self, rows: list[dict[str, Any]]) -> pd.DataFrame:
        blank = self.task.blank_table(self.model)
        return pd.DataFrame(rows, columns=blank.columns).astype(blank.select_dtypes("number").dtypes)
