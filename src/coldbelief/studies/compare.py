"""Did the annealer help? The same model, data and seeds under each sampler, with two controls."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from coldbelief.annealing.layout import Layout
from coldbelief.annealing.topology import WorkingGraph
from coldbelief.data.dataset import Dataset
from coldbelief.data.splits import Split, sample_with_every_class, train_split
from coldbelief.errors import InputError
from coldbelief.estimators.conv import ConvDBNClassifier
from coldbelief.estimators.dbn import DBNClassifier
from coldbelief.estimators.tiles.bag_dbn import BagDBN
from coldbelief.learning.bags import CaseBags
from coldbelief.learning.batches import stream
from coldbelief.learning.threads import reproducible_threads
from coldbelief.metrics.intervals import interval
from coldbelief.models import Model
from coldbelief.parallel import spread
from coldbelief.progress import listening
from coldbelief.samplers import Annealer, Exact, Population, Sampler, partition
from coldbelief.samplers.annealer import announce
from coldbelief.samplers.audit import USELESS_HEAD_START
from coldbelief.samplers.base import State
from coldbelief.samplers.names import opened, sampler_for
from coldbelief.sequences import Cases
from coldbelief.studies.fitting import sides_of
from coldbelief.studies.study import Study
from coldbelief.tasks.recipe import Recipe

CONTROLS = ("population", "none")
MEASURES = ("accuracy", "log_likelihood", "gradient_error")
# Small enough for the first layer's gradient to be exact, and for dozens of fits.
_DEFAULTS: dict[str, Any] = {"layers": (16, 32), "epochs": 10, "pretrain_updates": 180}
_MOST_ROWS = {"image": 600, "slide": 1000, "row": 10_000}
_MOST_EXACT_UNITS = 20
_SETTLING, _PROBES = 4, 8


@dataclass(frozen=True)
class Comparison:
    """``trials`` has a row for each sampler, seed and length of pre-training."""

    metrics: dict[str, Any]
    trials: pd.DataFrame
    graph: WorkingGraph | None
    layout: Layout


def compare(
    data: Dataset, recipe: Recipe, samplers: Sequence[str], n_seeds: int, checkpoint: Path | None = None
) -> Comparison:
    if n_seeds < 2:
        raise InputError("A comparison needs at least two seeds, for its intervals.")
    recipe = replace(recipe, **{name: value for name, value in _DEFAULTS.items() if getattr(recipe, name) is None})
    recipe = replace(recipe, sampler="annealer", chip=recipe.chip or Annealer.chip)
    assert recipe.pretrain_updates
    names = [Recipe(name).sampler or "" for name in dict.fromkeys(["annealer", *samplers, *CONTROLS])]
    whole, annealer = Study.of(data, recipe), recipe.chosen_sampler
    data, inputs = whole.data, whole.inputs
    _classifier(whole, 0)
    split = train_split(data, None, recipe.seed)
    split = replace(split, part=sides_of(whole, split))
    study = _Trials(whole, split, checkpoint)
    lengths = sorted({max(recipe.pretrain_updates // share, 1) for share in (9, 3, 1)})
    plan = [
        (name, recipe.seed + trial, n_updates)
        for trial in range(n_seeds)
        for name in names
        for n_updates in ([0] if name == "none" else lengths)
    ]
    with opened(annealer):
        shapes = study.layer_shapes()
        for name in names:
            for shape in shapes if name != "none" else ():
                sampler_for(annealer if name == "annealer" else name, shape)
        probes = [(annealer, shapes[0], _SETTLING + _PROBES)] * len(lengths)
        announce(([(annealer, shape, length) for shape in shapes for length in lengths] + probes) * n_seeds)
        rows = [
            dict(zip(("sampler", "seed", "updates"), trial, strict=True)) | outcome
            for trial, outcome in zip(plan, spread("Comparing", study.run, plan), strict=True)
        ]
        solver, layout = annealer.device.solver, annealer.device.layout(shapes[0].ising())

    trials = pd.DataFrame(rows)
    final = trials[trials["updates"].isin([0, lengths[-1]])].set_index(["sampler", "seed"]).drop(columns="updates")
    gaps = {
        control: {name: interval(final[name]["annealer"] - final[name][control]) for name in MEASURES}
        for control in CONTROLS
    }
    metrics = {
        "verdict": verdict_on(solver.name, gaps["population"]["accuracy"], final["head_start"]["annealer"].mean()),
        "chip": solver.name,
        "samplers": {name: {column: interval(final[column][name]) for column in final} for name in names},
        "annealer_minus": gaps,
        "exact": shapes[0].n_core <= _MOST_EXACT_UNITS,
        "data": data.source.resolve().name,
        "split": {"description": split.description, "grouped_by": data.grouped_by, "row": inputs.unit},
        "where": list(data.where),
        "rows": {part: len(rows) for part, rows in study.rows.items()},
        "settings": {name: getattr(recipe, name) for name in _DEFAULTS},
        "seeds": [recipe.seed + trial for trial in range(n_seeds)],
    }
    return Comparison(metrics, trials, solver.graph, layout)


def _classifier(study: Study, seed: int, **changes: Any) -> ConvDBNClassifier | DBNClassifier:
    """Make the study's model, or refuse a study whose first layer cannot be judged."""
    model = study.estimator(seed, **changes)
    model = model.head if isinstance(model, BagDBN) else model
    if not isinstance(model, ConvDBNClassifier | DBNClassifier):
        raise InputError(
            "A comparison takes classes of plain images, features or tile features: no slides, encoder or survival."
        )
    return model


def verdict_on(chip: str, gap: Any, head_start: float) -> str:
    """Judge the chip by its gap in accuracy alone, since the best of three measures would find false effects."""
    against = "the same bridge from random bits"
    points = {name: f"{100 * value:+.1f}" for name, value in gap.items()}
    figures = "{mean} points of test accuracy, 95% interval {low} to {high}".format_map(points)
    if head_start <= USELESS_HEAD_START:
        reason = "its reads were rejected or were no better than random bits"
        return f"The chip ({chip}) made no measurable difference: it contributed nothing, as {reason}."
    finding = "helped" if gap["low"] > 0 else "hurt" if gap["high"] < 0 else "made no measurable difference"
    return f"The chip ({chip}) {finding}, against {against} ({figures})."


class _Trials:
    def __init__(self, study: Study, split: Split, checkpoint: Path | None) -> None:
        self._study, self._labels, self._checkpoint = study, study.data.rows["label"].to_numpy(str), checkpoint
        most = _MOST_ROWS[study.inputs.unit]
        self.rows = {
            part: sample_with_every_class(split.rows(part), self._labels, limit, stream(study.recipe.seed, part))
            for part, limit in (("train", most), ("validation", most // 4), ("test", most))
        }

    def layer_shapes(self) -> Sequence[Model]:
        return _classifier(self._study, 0).layer_shapes(self._take(self.rows["train"]))

    def _take(self, rows: np.ndarray) -> Any:
        """Return some inputs as the classifier takes them. Each file of tile features is a bag."""
        inputs = self._study.inputs.take(rows)
        return CaseBags(Cases.of(inputs)) if self._study.data.holds_bags else inputs

    def run(self, trial: tuple[str, int, int]) -> dict[str, float]:
        """A finished trial is kept whole, so that resuming repeats neither its work nor its chip time."""
        (name, seed, n_updates), inputs = trial, self._study.inputs
        sampler = self._study.recipe.chosen_sampler if name == "annealer" else name
        folder = self._checkpoint and self._checkpoint / f"{name}-{seed}-{n_updates}"
        train, held, test = map(self._take, self.rows.values())
        train_labels, held_labels, test_labels = (self._labels[rows] for rows in self.rows.values())
        model = _classifier(self._study, seed, sampler=sampler, pretrain_updates=max(n_updates, 1))
        rows = np.concatenate(list(self.rows.values()))
        checkpoints = model.checkpoint_for(folder, inputs.digests[rows], self._labels[rows])
        kept = checkpoints.within(f"trial-{model.learning_rate}-{model.weight_decay}")
        if saved := kept.load():
            return {column: float(value) for column, value in saved.items()}

        ticks: dict[str, list[float]] = {}
        with listening(lambda task, done, total: ticks.setdefault(task, []).append(time.perf_counter())):
            model.fit(train, train_labels, X_val=held, y_val=held_labels, checkpoint=folder and folder / "fit")
        result = {"accuracy": model.score(test, test_labels)}
        if model.pretraining_:
            # The median leaves out compilation, and holds for a run that resumed part-way.
            steps = [
                float(np.median(np.diff(times)))
                for task, times in ticks.items()
                if task.startswith("Pre-") and len(times) > 1
            ]
            histories = [layer["history"] for layer in model.pretraining_]
            machine, held_out = model.first_machine(test)
            result |= _judge_layer(machine, held_out, sampler, seed)
            result["wall_seconds"] = n_updates * float(np.mean(steps or [np.nan])) * len(histories)
            if isinstance(sampler, Annealer):
                result["chip_seconds"] = sum(sum(history["chip_seconds"]) for history in histories)
                for column in ("rejected", "head_start"):
                    result[column] = float(np.mean([history[column] for history in histories]))
        kept.save({column: torch.tensor(value, dtype=torch.float64) for column, value in result.items()})
        return result


def _judge_layer(model: Model, rows: Tensor, choice: Sampler | str, seed: int) -> dict[str, float]:
    """Held-out log-likelihood, and the sampler's root-mean-square error in the gradient of the weights."""
    rng, sampler = stream(seed, "judge"), sampler_for(choice, model)
    reference = Exact() if model.n_core <= _MOST_EXACT_UNITS else Population(16_384, 500)
    with reproducible_threads():
        log_likelihood = float(-model.free_energy(rows).mean()) - partition.log_partition(model, rng).value
        truth, errors = reference.estimate(model, rows, {}, rng).moments[0], []
        state: State = {}
        for _ in range(_SETTLING + _PROBES):
            moments, state, *_ = sampler.estimate(model, rows[rng.integers(len(rows), size=512)], state, rng)
            errors.append(float((moments[0] - truth).square().mean()))
    return {"log_likelihood": log_likelihood, "gradient_error": float(np.sqrt(np.mean(errors[_SETTLING:])))}
