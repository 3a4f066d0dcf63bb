"""The choices that the command line offers about a model, and the estimator that they make."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from coldbelief.errors import InputError
from coldbelief.samplers import Annealer
from coldbelief.samplers.names import SAMPLERS


@dataclass(frozen=True)
class Recipe:
    """Whatever is None is left to the estimator's default.

    With neither ``sampler`` nor ``chip``, layers that fit the simulated chip use it and the rest use PCD.
    ``labelled_groups`` hides all but that many groups' labels in each class.
    """

    sampler: str | None = None
    chip: str | None = None
    chip_seconds: float | None = None
    seed: int = 0
    layers: tuple[int, ...] | None = None
    epochs: int | None = None
    pretrain_updates: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    image_size: int | None = None
    labelled_groups: int | None = None
    positive: str | None = None

    def __post_init__(self) -> None:
        if self.sampler not in (None, "none", *SAMPLERS):
            raise InputError(f"There is no sampler {self.sampler!r}. Choose from: {', '.join(SAMPLERS)}, none.")
        if self.names_chip and self.sampler not in (None, "annealer"):
            raise InputError(f"--chip and --chip-seconds are for the annealer, not for the {self.sampler} sampler.")

    @property
    def names_chip(self) -> bool:
        return self.chip is not None or self.chip_seconds is not None

    @cached_property
    def chosen_sampler(self) -> Any:
        """One object for the whole study, so that its folds share a chip."""
        return (
            Annealer(self.chip or Annealer.chip, chip_seconds=self.chip_seconds)
            if self.names_chip
            else self.sampler or "auto"
        )

    def check_jobs(self, n_jobs: int) -> None:
        if n_jobs > 1 and self.names_chip and self.chosen_sampler.device.budget.seconds < math.inf:
            raise InputError("Separate processes cannot share a budget of chip time. Leave out --jobs.")

    def settings(self, layers_name: str, seed: int) -> dict[str, Any]:
        given: dict[str, Any] = {
            layers_name: self.layers,
            "max_epochs": self.epochs,
            "pretrain_updates": self.pretrain_updates,
        }
        given |= {"learning_rate": self.learning_rate, "weight_decay": self.weight_decay}
        chosen = {name: value for name, value in given.items() if value is not None}
        return {**chosen, "sampler": self.chosen_sampler, "random_state": seed}
