"""The paper's MNIST experiments, at a chosen scale."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np
import torch

from coldbelief.data.mnist import read_mnist, reduce_to_6x6
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.learning.batches import stream
from coldbelief.learning.threads import reproducible_threads
from coldbelief.progress import track
from coldbelief.samplers import Exact
from coldbelief.studies.paper.protocol import N_HIDDEN, TABLE_1, Protocol, Rates, Reading, Trial
from coldbelief.studies.search import Axis, search
from coldbelief.studies.trials import Outcome, TrialRunner

SEEDS = (0, 1, 2)
POST = (0, 10, 50, 100, 200)
PAPER_FIGURES = {"early": 0.1, "train": 0.86, "test": 0.81}
# The nearest at the default scale. Readings part only after thousands of iterations, so a short run assumes it.
ASSUMED = Reading("step", "post-training", "random")
UNSAMPLED = "CD-1000, visibles unsampled"
CHIPS = ("simulated dw2x, raw", "simulated dw2x, corrected")


@dataclass(frozen=True)
class Scale:
    """None stands for all of the rows."""

    n_rows: int | None
    n_chains: int | None
    pre: tuple[int, ...]
    longest: int
    exact_units: int
    default_epochs: int
    tunes: bool

    def reductions(self) -> list[str]:
        full = SCALES["full"]
        notes = {
            "n_rows": f"{self.n_rows} training rows, with summed gradients scaled up to all of them",
            "n_chains": f"{self.n_chains} chains or reads for CD-1000 and the chip, not one for each row",
            "pre": f"pre-training lengths of {', '.join(map(str, self.pre))} only",
            "longest": f"{self.longest} post-training iterations in place of 10,000, so the reading is assumed",
            "exact_units": f"{self.exact_units} hidden units in the check against the exact expectation, not 36",
            "default_epochs": f"{self.default_epochs} epochs for this library's defaults",
            "tunes": "no search for our own Table 1",
        }
        return [note for name, note in notes.items() if getattr(self, name) != getattr(full, name)]


SCALES = {
    "quick": Scale(500, 32, (0, 20, 50), 300, 12, 10, tunes=False),
    "default": Scale(2000, 256, (0, 20, 50, 100), 10_000, 20, 50, tunes=True),
    "full": Scale(None, None, (0, 10, 20, 30, 40, 50, 75, 100), 10_000, N_HIDDEN, 50, tunes=True),
}


class Experiments:
    def __init__(self, folder: Path, scale: Scale, n_jobs: int, checkpoint: Path | None) -> None:
        self.scale, self._n_jobs, self._checkpoint = scale, n_jobs, checkpoint
        self._whole = {name: (reduce_to_6x6(images), digits) for name, (images, digits) in read_mnist(folder).items()}
        pixels, digits = self._whole["train"]
        order = stream(0, "rows").permutation(len(digits))
        held, train = order[-(len(order) // 12) :], order[: scale.n_rows]
        sets = {
            "train": (pixels[train], digits[train]),
            "validation": (pixels[held], digits[held]),
            "test": self._whole["test"],
        }
        self._protocol = Protocol(sets, scale.n_chains or len(train), len(digits))
        rest = train[~np.isin(train, held)]
        self._tuning = Protocol({**sets, "train": (pixels[rest], digits[rest])}, self._protocol.n_chains, len(digits))
        content = b"".join(array.tobytes() for arrays in self._whole.values() for array in arrays)
        self._fingerprint = hashlib.sha256(repr(scale).encode() + content).hexdigest()
        self._runner = self._runner_of(self._protocol, "protocol")

    def readings(self) -> list[dict[str, Any]]:
        """Every reading, nearest first to the three accuracies that the paper states for CD-1."""
        options = [get_args(hint) for hint in get_type_hints(Reading).values()]
        readings = [Reading(*choices) for choices in product(*options)]
        early = self._grid(
            "Trying each reading", [self._trial(name, reading, 50, (100,)) for reading in readings for name in TABLE_1]
        )
        late = self._runner.run("Training for long", [self._long(reading) for reading in readings])
        rows = []
        for reading, cd1, cd1000, long in zip(readings, early[::2], early[1::2], late, strict=True):
            found = {
                "early": _scores(cd1).mean(),
                "train": _scores([long], "train").mean(),
                "test": _scores([long]).mean(),
            }
            distance = float(np.mean([abs(found[name] - figure) for name, figure in PAPER_FIGURES.items()]))
            rows.append({"reading": reading, **found, "early_cd1000": _scores(cd1000).mean(), "distance": distance})
        return sorted(rows, key=lambda row: np.nan_to_num(row["distance"], nan=np.inf))

    def curves(self, reading: Reading, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Test accuracies of shape (pre-training lengths, seeds, post-training counts), by sampler."""
        trials = [self._trial(name, reading, pre, POST) for name in names for pre in self.scale.pre]
        scores = [_scores(outcomes, width=len(POST)) for outcomes in self._grid("Drawing Figure 6", trials)]
        return dict(zip(names, np.reshape(scores, (len(names), len(self.scale.pre), len(SEEDS), -1)), strict=True))

    def checks(self, reading: Reading) -> dict[str, np.ndarray]:
        """Accuracies by seed, for the claims that the curves do not cover."""
        last = self.scale.pre[-1]
        cd1000 = self._trial("CD-1000", reading, last, POST)
        trials = {
            "long": self._long(reading),
            "CD-2000": self._trial("CD-2000", reading, last, POST),
            "CD-1000 at CD-1's momentum": cd1000._replace(
                rates=cd1000.rates._replace(pre_momentum=TABLE_1["CD-1"].pre_momentum)
            ),
            "CD-1, 50 and 800": self._trial("CD-1", reading, 50, (800,)),
            "visibles unsampled": self._trial(UNSAMPLED, reading, 20, POST),
        }
        outcomes = dict(zip(trials, self._grid("Checking the claims", list(trials.values())), strict=True))
        scores = {name: _scores(each, width=len(trials[name].post))[:, -1] for name, each in outcomes.items()}
        return {**scores, "long, train": _scores(outcomes["long"], "train")[:, -1]}

    def exactness(self, reading: Reading) -> list[dict[str, Any]]:
        """Each sampler's rms error in the first layer's pair moments, beside that of as many exact samples."""
        rows, pixels, rng = [], torch.tensor(self._protocol.sets["train"][0]), stream(0, "exactness")
        with reproducible_threads():
            for pre in track("Enumerating", self.scale.pre[-3:], 3):
                (model,) = self._protocol.stack(self._trial("CD-1000", reading, pre, POST), (self.scale.exact_units,))
                truth = Exact(max_units=N_HIDDEN).estimate(model, pixels, {}, rng).moments[0]
                errors = {}
                for name in ("CD-1", "CD-1000", UNSAMPLED):
                    sampler = self._protocol.sampler(name).set_params(n_chains=self._protocol.n_chains)
                    draws = (sampler.estimate(model, pixels[rng.permutation(len(pixels))], {}, rng) for _ in range(8))
                    each = torch.stack([draw.moments[0] for draw in draws])
                    errors[name] = {
                        "error": float((each - truth).square().mean().sqrt()),
                        "noise": float(each.var(0).mean().sqrt()),
                    }
                rows.append({"iterations": pre, "errors": errors})
        return rows

    def own_table(self, reading: Reading) -> dict[str, Any]:
        """Rates found by the paper's search, on validation data, at 100 and 200 iterations."""
        axes = [
            Axis("post_rate", 1e-5, (-1, 0, 1, 2)),
            Axis("pre_rate", 0.1, (-1, 0, 1)),
            Axis("post_momentum", 0.9, (-1, 0, 1), is_momentum=True),
            Axis("pre_momentum", 0.5, (-0.7, 0, 0.3), is_momentum=True),
        ]
        runner, table = self._runner_of(self._tuning, "tuning"), {}
        for name in TABLE_1:

            def trial(settings: dict[str, float], seed: int, name: str = name) -> Trial:
                return Trial(name, Rates(**settings), reading, 100, (200,), seed, "validation")

            found = search(axes, trial, runner, refinements=(0.5,))
            tuned = Trial(name, Rates(**found.settings), reading, 100, (200,), 0)
            with_it, without = map(_scores, self._grid("Testing our table", [tuned, tuned._replace(pre=0)]))
            table[name] = {**found._asdict(), "test": with_it[:, 0], "test_without_pretraining": without[:, 0]}
        return table

    def defaults(self) -> list[float]:
        """The same network as this library trains it, on all of the rows."""
        trials = [(seed, self.scale.default_epochs) for seed in SEEDS]
        return [
            each["accuracy"] for each in self._runner_of(_Defaults(self._whole), "defaults").run("Our defaults", trials)
        ]

    def _runner_of(self, function: Any, name: str) -> TrialRunner:
        return TrialRunner(function, name + self._fingerprint, self._checkpoint, self._n_jobs)

    def _trial(self, sampler: str, reading: Reading, pre: int, post: tuple[int, ...]) -> Trial:
        """The samplers that stand for the true gradient all take CD-1000's rates."""
        return Trial(sampler, TABLE_1.get(sampler, TABLE_1["CD-1000"]), reading, pre, post, 0)

    def _long(self, reading: Reading) -> Trial:
        return self._trial("CD-1", reading, 100, (self.scale.longest,))

    def _grid(self, task: str, trials: Sequence[Trial]) -> list[list[Outcome]]:
        outcomes = self._runner.run(task, [trial._replace(seed=seed) for trial in trials for seed in SEEDS])
        return [outcomes[start : start + len(SEEDS)] for start in range(0, len(outcomes), len(SEEDS))]


@dataclass(frozen=True)
class _Defaults:
    sets: dict[str, tuple[np.ndarray, np.ndarray]]

    def __call__(self, trial: tuple[int, int]) -> Outcome:
        seed, n_epochs = trial
        model = DBNClassifier((N_HIDDEN, N_HIDDEN), max_epochs=n_epochs, random_state=seed)
        return {"accuracy": model.fit(*self.sets["train"]).score(*self.sets["test"])}


def _scores(outcomes: Sequence[Outcome], name: str = "scored", width: int = 1) -> np.ndarray:
    """Shape (trials, post-training counts), with NaN for a trial that diverged."""
    return np.array([outcome[name] or [np.nan] * width for outcome in outcomes])
