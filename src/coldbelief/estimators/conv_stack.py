"""The stack of convolutional RBMs that both image models begin with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from coldbelief.estimators.stack import describe_layer
from coldbelief.imaging.convnet import ConvNet
from coldbelief.imaging.crop_task import Viewer
from coldbelief.imaging.filters import PretrainedLayer, pretrain_filters
from coldbelief.learning.batches import stream
from coldbelief.learning.checkpoint import Checkpoint
from coldbelief.models import GaussianRBM, Model
from coldbelief.samplers import Sampler
from coldbelief.sequences import Images

N_FILTERS = (24, 32, 64, 96)
MAX_FILTERS = 1024
_PRETRAINING_CROPS = 1024


class Pretrained(NamedTuple):
    layers: list[PretrainedLayer]
    records: list[dict[str, Any]]


def layer_shapes(network: ConvNet) -> list[Model]:
    """Return a blank RBM of each layer's size."""
    return [GaussianRBM.blank(layer.filters[0].numel(), len(layer.filters)) for layer in network.conv_layers()]


def pretrain_stack(
    viewer: Viewer,
    collections: Sequence[Images],
    samplers: Sequence[Sampler],
    n_updates: int,
    seed: int,
    checkpoint: Checkpoint,
) -> Pretrained:
    """Initialise the viewer's network, and pre-train it on a sample from some collections of formatted images."""
    network, rng = viewer.network, stream(seed, "start")
    ends = np.cumsum([len(images) for images in collections])
    chosen = np.resize(rng.permutation(ends[-1]), min(_PRETRAINING_CROPS, 8 * ends[-1]))
    owners = np.searchsorted(ends, chosen, side="right")
    sample = (collections[owner][int(index - ends[owner])] for owner, index in zip(owners, chosen, strict=True))
    views = np.concatenate([viewer([pixels], rng) for pixels in sample])
    network.initialise(views, rng)
    layers = pretrain_filters(network, views, samplers, n_updates, seed, checkpoint)
    records = [describe_layer(own, layer.model, layer.history) for own, layer in zip(samplers, layers, strict=True)]
    return Pretrained(layers, records)
