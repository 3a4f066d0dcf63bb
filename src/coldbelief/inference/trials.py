"""Many small, independent runs: in parallel, each done once however often a command is restarted."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from coldbelief.files import read_sealed, write_sealed
from coldbelief.parallel import spread
from coldbelief.progress import listening, track

Outcome = dict[str, Any]


@dataclass
class TrialRunner:
    """``function`` takes a trial, whose ``repr`` must say all about it, and returns what JSON can hold.

    ``fingerprint`` stands for everything else that the function depends on. An outcome with ``problems`` is not
    kept, since they may have passed by the next run.
    """

    function: Callable[[Any], Outcome]
    fingerprint: str
    folder: Path | None = None
    spreads: bool = True
    _done: dict[str, Outcome] = field(default_factory=dict)

    def run(self, task: str, trials: Sequence[Any]) -> list[Outcome]:
        keys = [
            hashlib.sha256(f"{self.fingerprint}{trial!r}".encode(errors="replace")).hexdigest()[:24] for trial in trials
        ]
        new = {key: trial for key, trial in zip(keys, trials, strict=True) if key not in self._done}
        jobs = [(trial, self.folder and self.folder / f"{key}.json") for key, trial in new.items()]
        work = partial(_once, self.function)
        outcomes = spread(task, work, jobs) if self.spreads else track(task, map(work, jobs), len(jobs))
        self._done.update(zip(new, list(outcomes), strict=True))
        return [self._done[key] for key in keys]


def _once(function: Callable[[Any], Outcome], job: tuple[Any, Path | None]) -> Outcome:
    trial, path = job
    if path and (kept := read_sealed(path)):
        return json.loads(kept)
    with listening(lambda task, done, total: None):
        text = json.dumps(outcome := function(trial))
    if path and not outcome.get("problems"):
        write_sealed(path, text.encode())
    return json.loads(text)
