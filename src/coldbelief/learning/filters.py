"""Greedy pre-training of a convolutional network: each layer's filters are a Gaussian RBM on patches."""

from itertools import zip_longest
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coldbelief.learning.batches import derive_seed, stream
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.learning.convnet import ConvLayer, ConvNet
from coldbelief.learning.pretrain import Learner, Rule, pretrain
from coldbelief.learning.threads import parallel_map
from coldbelief.models import GaussianRBM
from coldbelief.samplers import Sampler

X = dict(power=0.5, floor=0.1, spread=1.5, lr=0.1, sparsity=0.1, length=3**-0.5, batch=512, cost=1.0,shift=0.0)
_N_PATCHES = 32_768
_CHUNK = 32


def pretrain_filters(
    network: ConvNet,
    views: np.ndarray,
    samplers: Sequence[Sampler | None],
    n_updates: int,
    seed: int,
    checkpoint: Checkpoint,
) -> list[dict[str, Any]]:
    """Train each layer on patches of the one below, from a sample of crops. Returns a record of each.

    A layer without a sampler keeps its random filters.
    """
    records = []
    chunks = [network.standardise(views[start : start + _CHUNK]) for start in range(0, len(views), _CHUNK)]
    for number, (layer, sampler) in enumerate(zip_longest(network.conv_layers(), samplers), 1):
        if sampler is not None:
            name, layer_seed = f"layer {number}", derive_seed(seed, f"layer {number}")
            rng = stream(layer_seed, "patches")
            patches, whitener = _whiten(torch.cat([_patches(layer, maps, _N_PATCHES // len(chunks), rng) for maps in chunks]))
            start = Learner(GaussianRBM.initial(patches.mean(0), len(layer.filters), rng))
            learner, history = pretrain(
                start, patches, sampler, Rule(X["lr"], sparsity=X["sparsity"], sparsity_cost=X["cost"]), n_updates=n_updates, batch_size=X["batch"],
                seed=layer_seed, layer=name, checkpoint=checkpoint.within(f"layer-{number}"),
            )  # fmt: skip
            filters = (learner.model.parameters[0] @ whitener).view(layer.filters.shape)
            layer.set_filters(filters, X["length"])
            records.append((learner.model, history))
        layer.shift.data.fill_(X['shift'])
        chunks = _advance(layer, chunks)
    return records


def _patches(layer: ConvLayer, maps: Tensor, n_patches: int, rng: np.random.Generator) -> Tensor:
    padded = torch.nn.functional.pad(maps, [layer.padding] * 4)
    windows = padded.unfold(2, layer.side, 1).unfold(3, layer.side, 1)
    image, row, column = (rng.integers(windows.shape[axis], size=n_patches) for axis in (0, 2, 3))
    return windows[image, :, row, column].flatten(1)


def _whiten(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Standardised patches, and the matrix that made them.

    Left correlated, patches would spend every filter on brightness and overall colour.
    """
    centred = patches - patches.mean(0)
    variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
    scales = (variances.clamp(min=0) + X["floor"] * variances.mean() + 1e-12) ** -X["power"]
    scales *= X["spread"] / (variances * scales**2).mean().clamp(min=1e-12).sqrt()
    whitener = ((axes * scales) @ axes.T).float()
    return centred @ whitener, whitener


def _advance(layer: ConvLayer, chunks: list[Tensor]) -> list[Tensor]:
    """Set the layer's normalisation from the sample, and pass the sample through it."""

    @torch.no_grad()
    def moments(maps: Tensor) -> Tensor:
        responses = layer.respond(maps)
        return torch.stack([responses.mean((0, 2, 3)), responses.square().mean((0, 2, 3))])

    mean, square = torch.stack(list(parallel_map(moments, chunks))).mean(0)
    layer.mean.copy_(mean)
    layer.variance.copy_((square - mean**2).clamp(min=0))
    return list(parallel_map(torch.no_grad()(layer.forward), chunks))
