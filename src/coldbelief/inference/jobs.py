"""The pieces of a prediction. Each is done once, and may go to another process."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coldbelief.errors import InputError, UnusableImageError
from coldbelief.estimators.protocols import Predictor
from coldbelief.files import file_state
from coldbelief.inference.trials import Outcome
from coldbelief.sequences import Cases
from coldbelief.status import UNREADABLE
from coldbelief.tasks import Task

_CASES_A_JOB = 256
_RETRIED_IN = 4


class Job(ABC):
    """Its ``repr`` changes with its inputs. Its outcome has the ``rows`` of the table, and any ``problems``."""

    def __repr__(self) -> str:
        return hashlib.sha256(repr(self.identify()).encode(errors="backslashreplace")).hexdigest()

    @abstractmethod
    def identify(self) -> Any:
        """Return values that change whenever the outcome may."""

    @abstractmethod
    def run(self, model: Predictor, task: Task) -> Outcome: ...

    @property
    def is_portable(self) -> bool:
        """Whether it can be sent to another process."""
        return True


@dataclass(frozen=True, repr=False)
class CasesJob(Job):
    """Predicts some images or slides, with a row for each case."""

    cases: Cases

    def identify(self) -> Any:
        cases = self.cases
        slides = [(slide, file_state(Path(slide.path))) for slide in cases.slides]
        members = cases.members and [each.tolist() for each in cases.members]
        return cases.images.identify(), slides, members, None if cases.covariates is None else cases.covariates.to_csv()

    def run(self, model: Predictor, task: Task) -> Outcome:
        """Around a bad image, the others are tried again in smaller parts, which gives the same numbers."""
        try:
            return {"rows": task.tabulate(model, self.cases).to_dict("records"), "problems": []}
        except InputError as error:
            if len(self.cases) == 1:
                return unreadable(self._explain(error))
        parts = np.array_split(np.arange(len(self.cases)), min(_RETRIED_IN, len(self.cases)))
        outcomes = [CasesJob(self.cases.subset(part)).run(model, task) for part in parts]
        return {name: [each for outcome in outcomes for each in outcome[name]] for name in ("rows", "problems")}

    @property
    def is_portable(self) -> bool:
        return self.cases.images.format is None  # formatted images are in a temporary file of this process

    def _explain(self, error: InputError) -> str:
        if isinstance(error, UnusableImageError) and not self.cases.slides:
            return error.naming(self.cases.images.describe(error.index))
        return str(error)


def unreadable(problem: str) -> Outcome:
    """Return the outcome of one input that could not be read."""
    return {"rows": [{"status": UNREADABLE, "reason": problem}], "problems": [problem]}


def jobs_for(cases: Cases) -> Iterator[CasesJob]:
    """Cut cases into jobs of a few hundred."""
    for start in range(0, len(cases), _CASES_A_JOB):
        yield CasesJob(cases.subset(range(len(cases))[start : start + _CASES_A_JOB]))
