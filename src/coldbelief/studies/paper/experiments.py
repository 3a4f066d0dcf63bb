"""The paper's MNIST experiments, at a chosen scale."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

import numpy as np

from coldbelief.data.mnist import read_mnist, reduce_to_6x6
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.inference.trials import Outcome, TrialRunner
from coldbelief.learning.batches import stream
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.metrics.intervals import interval
from coldbelief.studies.paper.exactness import Exactness
from coldbelief.studies.paper.protocol import (
    CHIPS,
    EQUATION_1,
    N_HIDDEN,
    TABLE_1,
    UNSAMPLED,
    Protocol,
    Rates,
    Reading,
    Table,
    Trial,
)
from coldbelief.studies.paper.scales import Scale
from coldbelief.studies.search import Axis, Settings, search

SEEDS = (0, 1, 2)
POST = (0, 10, 50, 100, 200)
PAPER_FIGURES = {"early": 0.1, "train": 0.86, "test": 0.81}
# The nearest at the default scale. Readings part only after thousands of iterations, so a short run assumes it.
ASSUMED = Reading("step", "post-training", "random")
CONTROL = "no pre-training"
TUNED_AT = 100, 200
_PRE_AXES = Axis("pre_momentum", 0.9, (0, 1), is_momentum=True), Axis("pre_rate", 0.1)
_POST_AXES = Axis("post_momentum", 0.9, (0, 1), is_momentum=True), Axis("post_rate", 1e-4)


class Measured(NamedTuple):
    """Test accuracies under one table of rates.

    ``curves`` holds figures, each with arrays of shape (pre-training lengths, seeds, post-training counts) by
    sampler. ``checks`` has accuracies by seed, for the claims that the curves do not cover.
    """

    curves: dict[str, dict[str, np.ndarray]]
    checks: dict[str, np.ndarray]


class Experiments:
    def __init__(self, folder: Path, scale: Scale, checkpoint: Path | None) -> None:
        self.scale, self._checkpoint = scale, checkpoint
        self._whole = {name: (reduce_to_6x6(images), digits) for name, (images, digits) in read_mnist(folder).items()}
        content = b"".join(array.tobytes() for arrays in self._whole.values() for array in arrays)
        self._fingerprint = hashlib.sha256(repr(scale).encode() + content).hexdigest()
        pixels, digits = self._whole["train"]
        order = stream(0, "rows").permutation(len(digits))
        held, train = order[-(len(order) // 12) :], order[: scale.n_rows]
        rest = train[~np.isin(train, held)]
        layers = Checkpoint(checkpoint and checkpoint / self._fingerprint)
        shared = scale.n_chains or len(train), len(digits), layers
        self._protocol = Protocol({"train": (pixels[train], digits[train]), "test": self._whole["test"]}, *shared)
        self._tuning = Protocol(
            {"train": (pixels[rest], digits[rest]), "validation": (pixels[held], digits[held])}, *shared
        )
        self._runner = self._runner_of(self._protocol, "protocol")

    def readings(self) -> list[dict[str, Any]]:
        """Every reading, nearest first to the three accuracies that the paper states for CD-1."""
        options = [get_args(hint) for hint in get_type_hints(Reading).values()]
        readings = [Reading(*choices) for choices in product(*options)]
        trials = {(name, each): _trial(name, TABLE_1, each, 50, (0, 100)) for name in TABLE_1 for each in readings}
        early = self._grid("Trying each reading", trials)
        late = self._runner.run("Training for long", [self._long(TABLE_1, reading) for reading in readings])
        rows = []
        for reading, long in zip(readings, late, strict=True):
            (untrained, cd1), (_, cd1000) = (_scores(early[name, reading], width=2).mean(axis=0) for name in TABLE_1)
            found = {"early": cd1, "train": _scores([long], "train").mean(), "test": _scores([long]).mean()}
            distance = float(np.mean([abs(found[name] - figure) for name, figure in PAPER_FIGURES.items()]))
            rows.append(
                {"reading": reading, **found, "untrained": untrained, "early_cd1000": cd1000, "distance": distance}
            )
        return sorted(rows, key=lambda row: np.nan_to_num(row["distance"], nan=np.inf))

    def measure(self, table: Table, reading: Reading) -> Measured:
        curves = {
            "figure6": self._curves("Drawing Figure 6", [*TABLE_1, *CHIPS], table, reading),
            "equation1": self._curves(
                "Training by equation 1", [EQUATION_1, "CD-1000"], table, reading, self.scale.exact_width
            ),
        }
        if self.scale.draws_unsampled:
            curves["unsampled"] = self._curves("Leaving the visibles unsampled", UNSAMPLED, table, reading)
        return Measured(curves, self._checks(table, reading))

    def exactness(self, reading: Reading) -> list[Outcome]:
        """At three points of the first layer's training by CD-1000."""
        trials = [_trial("CD-1000", TABLE_1, reading, pre, (), self.scale.checked_width) for pre in self.scale.pre[-3:]]
        return self._runner_of(Exactness(self._protocol, self.scale.omitted), "exactness").run("Enumerating", trials)

    def own_table(self, reading: Reading) -> dict[str, dict[str, Any]]:
        """Rates found by the paper's search on validation data, for each sampler and for none.

        Each column also has its test accuracy: as tuned, and at the same rates without pre-training.
        """
        runner, table, (pre, post) = self._runner_of(self._tuning, "tuning"), {}, TUNED_AT
        for name in (*TABLE_1, CONTROL):

            def trial(settings: Settings, seed: int, name: str = name) -> Trial:
                if name == CONTROL:
                    return Trial("CD-1", Rates(0, 0, **settings), reading, 0, (post,), seed, "validation")
                return Trial(name, Rates(**settings), reading, pre, (post,), seed, "validation")

            found = search(_POST_AXES if name == CONTROL else _POST_AXES + _PRE_AXES, trial, runner)
            tuned = trial(found.settings, 0)._replace(scored_on="test")
            tests = self._grid("Testing our table", {"test": tuned, "test_without_pretraining": tuned._replace(pre=0)})
            table[name] = {**found.to_json(), **{key: interval(_scores(each)[:, 0]) for key, each in tests.items()}}
        return table

    def defaults(self) -> list[float]:
        """The same network as this library trains it, on all of the rows."""
        trials = [(seed, self.scale.default_epochs) for seed in range(self.scale.default_trials)]
        return [
            each["accuracy"] for each in self._runner_of(_Defaults(self._whole), "defaults").run("Our defaults", trials)
        ]

    def _curves(
        self, task: str, names: Sequence[str], table: Table, reading: Reading, width: int = N_HIDDEN
    ) -> dict[str, np.ndarray]:
        lengths = self.scale.pre
        trials = {(name, pre): _trial(name, table, reading, pre, POST, width) for name in names for pre in lengths}
        outcomes = self._grid(task, trials)
        return {name: np.array([_scores(outcomes[name, pre], width=len(POST)) for pre in lengths]) for name in names}

    def _checks(self, table: Table, reading: Reading) -> dict[str, np.ndarray]:
        cd1000 = _trial("CD-1000", table, reading, self.scale.pre[-1], POST)
        low, high = (cd1000.rates._replace(pre_momentum=TABLE_1[name].pre_momentum) for name in ("CD-1000", "CD-1"))
        trials = {
            "long": self._long(table, reading),
            "CD-2000": cd1000._replace(sampler="CD-2000"),
            "low momentum": cd1000._replace(rates=low),
            "high momentum": cd1000._replace(rates=high),
            "CD-1 unsampled, at CD-1000's rates": cd1000._replace(sampler=UNSAMPLED[0]),
            "CD-1, 50 and 800": _trial("CD-1", table, reading, 50, (800,)),
        }
        outcomes = self._grid("Checking the claims", trials)
        scores = {name: _scores(each, width=len(trials[name].post))[:, -1] for name, each in outcomes.items()}
        return {**scores, "long, train": _scores(outcomes["long"], "train")[:, -1]}

    def _runner_of(self, function: Any, name: str) -> TrialRunner:
        return TrialRunner(function, name + self._fingerprint, self._checkpoint)

    def _long(self, table: Table, reading: Reading) -> Trial:
        return _trial("CD-1", table, reading, 100, (self.scale.longest,))

    def _grid(self, task: str, trials: Mapping[Any, Trial]) -> dict[Any, list[Outcome]]:
        """Each trial's outcomes, by seed."""
        outcomes = self._runner.run(task, [trial._replace(seed=seed) for trial in trials.values() for seed in SEEDS])
        return {key: outcomes[at * len(SEEDS) :][: len(SEEDS)] for at, key in enumerate(trials)}


def as_table(columns: dict[str, dict[str, Any]]) -> Table:
    """The rates in `Experiments.own_table`."""
    return {name: Rates(**columns[name]["settings"]) for name in TABLE_1}


def _trial(
    sampler: str, table: Table, reading: Reading, pre: int, post: tuple[int, ...], width: int = N_HIDDEN
) -> Trial:
    """The samplers that stand for the true gradient all take CD-1000's rates."""
    rates = table.get(sampler.partition(",")[0], table["CD-1000"])
    # Without pre-training the sampler is not used, so those trials are shared.
    return Trial(sampler if pre else "CD-1", rates, reading, pre, post, width=width)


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
