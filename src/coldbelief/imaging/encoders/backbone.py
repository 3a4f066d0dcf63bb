"""What an encoder needs of a model, whichever library implements it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor, nn

from coldbelief.extras import require

FIRST_TOKEN = "first token"
"""The pooling of model files of format 1: a transformer's first token, whatever that is, or else the mean."""

TOKEN_AND_MEAN = "token and mean"
_DEPTHS = (0.25, 0.5, 0.75, 1.0)


class Backbone(Protocol):
    """Images are resized to a shorter side of ``size``, and the model sees their middle ``crop``."""

    model: nn.Module
    pooling: str
    size: int
    crop: int
    mean: Tensor
    spread: Tensor

    def parts(self, pixels: Tensor) -> list[Tensor]:
        """Return the embedding of normalised images, and then their mean activity at several depths."""


def depths_among(n_layers: int) -> list[int]:
    """Choose the layers, counted from 1, whose activity is kept."""
    return sorted({max(round(share * n_layers), 1) for share in _DEPTHS})


def token_and_mean(tokens: Tensor, n_prefix_tokens: int) -> Tensor:
    """Join the class token with the mean of the patches' tokens. Registers are left out."""
    return torch.cat([tokens[:, 0], tokens[:, n_prefix_tokens:].mean(1)], dim=1)


def check_fit(missing: Iterable[str], unused: Iterable[str]) -> None:
    """Refuse a checkpoint that leaves part of the model random, or part of whose network the model would ignore."""
    problems = {"its checkpoint lacks": sorted(missing), "its architecture has no place for": sorted(unused)}
    for problem, names in problems.items():
        if names:
            more = f" and {len(names) - 3} more" * (len(names) > 3)
            raise ValueError(f"{problem} the weights {', '.join(names[:3])}{more}")


def model_file(name: str, choices: Sequence[str]) -> Path:
    """Return the first of these files that a folder or a repository of the hub has, and download it if need be."""
    if Path(name).is_dir():
        if found := [path for choice in choices if (path := Path(name, choice)).is_file()]:
            return found[0]
    else:
        hub, errors = require("huggingface_hub", "encoders"), require("huggingface_hub.errors", "encoders")
        for choice in choices:
            try:
                return Path(hub.hf_hub_download(name, choice))
            except errors.EntryNotFoundError:
                if choice == choices[-1]:
                    raise
    raise FileNotFoundError(f"it has no {' or '.join(choices)}")
