"""Samplers by name, for the command line, for estimators and for the model file."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from coldbelief.errors import InputError
from coldbelief.models import Model
from coldbelief.samplers.annealer import Annealer
from coldbelief.samplers.base import Sampler
from coldbelief.samplers.cd import CD
from coldbelief.samplers.exact import Exact
from coldbelief.samplers.pcd import PCD
from coldbelief.samplers.population import Population
from coldbelief.samplers.tempering import Tempering

SAMPLERS: dict[str, type[Sampler]] = {
    "annealer": Annealer,
    "cd": CD,
    "pcd": PCD,
    "tempering": Tempering,
    "population": Population,
    "exact": Exact,
}


def sampler_for(choice: Sampler | str, model: Model) -> Sampler:
    """The chosen sampler, prepared for the model."""
    if isinstance(choice, str) and choice in SAMPLERS:
        choice = SAMPLERS[choice]()
    if not isinstance(choice, Sampler):
        raise InputError(f"The sampler {choice!r} is not available. Give a Sampler, or one of: {', '.join(SAMPLERS)}.")
    choice.prepare(model)
    return choice


def opened(choice: Sampler | str | None) -> AbstractContextManager:
    """The context that work with this choice runs in. Only a sampler object can hold a connection."""
    return choice if isinstance(choice, Sampler) else nullcontext()


def name_of(sampler: Sampler) -> str:
    return next((name for name, kind in SAMPLERS.items() if type(sampler) is kind), type(sampler).__name__)


def to_json(sampler: Sampler) -> Any:
    """Settings from which `from_json` rebuilds the sampler.

    A sampler or chip of the user's own is recorded by its class name only, and a real chip by a name that
    does not open it: loading a file must neither run its code nor spend anybody's chip time.
    """
    if name_of(sampler) not in SAMPLERS:
        return f"saved {name_of(sampler)}"
    settings = sampler.get_params(deep=False)
    if isinstance(sampler, Annealer):
        from coldbelief.annealing import SimulatedChip
        from coldbelief.annealing.solver import unwrap

        # The budget belongs to one run, and a new one must still match that run's checkpoints.
        del settings["chip_seconds"]
        chip = sampler.chip
        if type(chip) is SimulatedChip:
            settings["chip"] = {name: getattr(chip, name) for name in ("name", "dynamics", "noise", "num_sweeps")}
        elif not isinstance(chip, str):
            settings["chip"] = "saved " + " of ".join(
                each.properties.get("chip_id", type(each).__name__) for each in unwrap(chip)
            )
    return {"name": name_of(sampler), "settings": settings}


def from_json(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    settings = dict(saved["settings"])
    chip = settings.get("chip")
    if isinstance(chip, dict):
        from coldbelief.annealing import SimulatedChip

        settings["chip"] = SimulatedChip(**chip)
    elif isinstance(chip, str) and chip.startswith("dwave"):
        settings["chip"] = f"saved {chip}"
    return SAMPLERS[saved["name"]](**settings)
