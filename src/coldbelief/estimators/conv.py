"""The convolutional deep belief network."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.errors import UnusableImageError
from coldbelief.estimators.stack import StackClassifier, describe_layer
from coldbelief.learning.batches import stream, updates_per_epoch
from coldbelief.learning.calibration import calibrate, calibrated_loss
from coldbelief.learning.checkpoint import Checkpoint, Tensors, nest, unnest
from coldbelief.learning.convnet import ConvNet
from coldbelief.learning.filters import pretrain_filters, random_patches
from coldbelief.learning.finetune import Schedule, Shard, finetune
from coldbelief.learning.images import ImageFormat, ImageStore, as_fractions, random_views
from coldbelief.learning.readout import MAX_ROWS, Readout, pixel_range
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.models import GaussianRBM, Model
from coldbelief.progress import track
from coldbelief.samplers import Sampler

_PRETRAINING_CROPS = 1024
_LABEL_SMOOTHING = 0.05
# Before calibration: the head's logits count half, and the readout's least-squares scores are stretched.
_DEFAULT_BLEND = np.array([0.5, 6.0])


class ConvDBNClassifier(StackClassifier):
    """Filters pre-trained layer by layer as Gaussian RBMs, then fine-tuned to classify images.

    Images may be an array, a tensor, or any sequence that gives one image at a time: grey or RGB, of any and
    mixed sizes. They are resized once into a temporary file, so memory does not grow with their number.

    Parameters
    ----------
    n_filters : tuple of int
        Filters in each layer. On a chip, a layer is a clique with a node for each filter.
    sampler : Sampler or str, optional
        For pre-training. By default, the simulated annealer for layers that fit it and PCD for the rest.
        ``"none"`` starts from random filters.
    image_size : int, optional
        The shorter side that images are resized to. By default, a quarter of the training images' own, but
        from 160 to 256, and never more than their own.
    pretrain_updates : int
        Updates of each layer's RBM, each on 512 patches.
    max_epochs : int
        Passes of fine-tuning, each over one random crop of every image; at least 300 updates in all.
    batch_size, learning_rate, weight_decay
        Of fine-tuning, by AdamW.
    augment : bool
        Whether training crops are rotated and mirrored. Turn it off if orientation carries the label.
    validation_fraction : float
        Share of the groups held out for early stopping and calibration, unless ``fit`` is given ``X_val``.
    random_state : int, RandomState or None

    Attributes
    ----------
    classes_ : ndarray
    image_format_ : ImageFormat
    filters_, pretrained_filters_ : ndarray of shape (filters, height, width, channels)
        The first layer, after and before fine-tuning.
    pretraining_ : list of dict
        For each layer: its sampler, the size of its couplings, and the sampler's diagnostics by update.
    validation_losses_ : list of float
        Nats an image, at each check of fine-tuning.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **StackClassifier._parameter_constraints,
        "n_filters": ["array-like"],
        "image_size": [Interval(Integral, 1, 2048, closed="both"), None],
        "pretrain_updates": [Interval(Integral, 1, None, closed="left")],
        "learning_rate": [Interval(Real, 0, None, closed="neither")],
        "augment": ["boolean"],
    }

    def __init__(
        self,
        n_filters: Sequence[int] = (24, 32, 64, 96),
        *,
        sampler: Any = None,
        image_size: int | None = None,
        pretrain_updates: int = 100,
        max_epochs: int = 28,
        batch_size: int = 32,
        learning_rate: float = 4e-3,
        weight_decay: float = 0.05,
        augment: bool = True,
        validation_fraction: float = 0.125,
        random_state: Any = None,
    ) -> None:
        self.n_filters = n_filters
        self.sampler = sampler
        self.image_size = image_size
        self.pretrain_updates = pretrain_updates
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.augment = augment
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        X_unlabelled: Any = None,
        checkpoint: str | Path | None = None,
    ) -> Self:
        """Pre-train, fine-tune and calibrate.

        ``groups`` keeps each patient's images on one side when validation rows are held out. ``X_unlabelled``
        joins pre-training only. With a ``checkpoint`` folder, the same call resumes an interrupted fit and
        ends with the same model.
        """
        self._validate_params()
        self._forget()
        X = _one_by_one(X)
        labels = self._encode_labels(y, len(X))
        shapes = self._layer_shapes(X)
        self._build(self.image_format_)
        with reproducible_threads(), self._layer_samplers("auto", shapes, self.pretrain_updates) as samplers:
            images, held, unlabelled = (
                ImageStore.of(_one_by_one([] if each is None else each), self.image_format_)
                for each in (X, X_val, X_unlabelled)
            )
            held_labels = labels[:0] if X_val is None else self._encode_validation(y_val, len(held))
            data = (images.digests, labels, self._group_codes(groups), held.digests, held_labels, unlabelled.digests)
            seed, folder = self._seed_and_checkpoint(checkpoint, *data)
            if X_val is None:
                kept, out = self._hold_out(labels, groups, seed)
                images, labels, held, held_labels = (images.subset(kept), labels[kept], images.subset(out), labels[out])
            self._pretrain(images, unlabelled, samplers, seed, folder)
        with reproducible_threads():
            self._finetune(_CropTask(images, labels, held, held_labels, self.network_.crop, self.augment), seed, folder)
            self._fit_readout(images, labels, seed)
            self.blend_ = calibrate(self._scores(held), held_labels, _DEFAULT_BLEND)
        return self

    @property
    def filters_(self) -> np.ndarray:
        return next(self.network_.conv_layers()).filters.detach().permute(0, 2, 3, 1).numpy().copy()

    def _layer_shapes(self, X: Any) -> list[Model]:
        """Settle the format that images take, and give a blank RBM of each layer's size."""
        self._check_sizes("n_filters", 1024)
        keeps_format = isinstance(X, ImageStore) and self.image_size in (None, X.format.size)
        self.image_format_ = X.format if keeps_format else ImageFormat.survey(X, self.image_size)
        layers = ConvNet(self.image_format_, self.n_filters, 1).conv_layers()
        return [GaussianRBM.blank(layer.filters[0].numel(), len(layer.filters)) for layer in layers]

    def _build(self, image_format: ImageFormat) -> None:
        self.image_format_ = image_format
        self.network_ = ConvNet(image_format, self.n_filters, len(self.classes_))
        self.readout_ = Readout(image_format.channels, self.n_filters, len(self.classes_))

    def _pretrain(
        self, images: ImageStore, unlabelled: ImageStore, samplers: list[Sampler], seed: int, folder: Checkpoint
    ) -> None:
        rng = stream(seed, "start")
        n_images = len(images) + len(unlabelled)
        chosen = np.resize(rng.permutation(n_images), min(_PRETRAINING_CROPS, 8 * n_images)).tolist()
        sample = (images[index] if index < len(images) else unlabelled[index - len(images)] for index in chosen)
        views = np.concatenate([random_views([pixels], self.network_.crop, self.augment, rng) for pixels in sample])
        self.network_.initialise(views, rng)
        self.readout_.pixel_range.copy_(torch.tensor(pixel_range(views)))
        layers = pretrain_filters(self.network_, views, samplers, self.pretrain_updates, seed, folder)
        self.pretraining_ = [
            describe_layer(sampler, layer.model, layer.history) for sampler, layer in zip(samplers, layers, strict=True)
        ]
        self.pretrained_filters_ = self.filters_
        self._first_layer = layers[0] if layers else None

    def _first_machine(self, X: Any) -> tuple[Model, Tensor]:
        """The first layer's RBM as it was just pre-trained, and a sample of what it would see of ``X``."""
        assert self._first_layer
        images, rng = ImageStore.of(X, self.image_format_), stream(0, "held-out patches")
        views = random_views(
            [images[row] for row in rng.integers(len(images), size=128).tolist()], self.network_.crop, False, rng
        )
        patches = random_patches(next(self.network_.conv_layers()), self.network_.standardise(views), 4096, rng)
        return self._first_layer.model, self._first_layer.whitening.apply(patches)

    def _finetune(self, task: "_CropTask", seed: int, folder: Checkpoint) -> None:
        n_updates = self.max_epochs * max(updates_per_epoch(task.n_rows, self.batch_size), 11)
        schedule = Schedule(n_updates, self.batch_size, self.learning_rate, self.weight_decay, n_shards=2)
        self.validation_losses_ = finetune(self.network_, task, schedule, seed, folder.within("fine-tuning"))

    def _fit_readout(self, images: ImageStore, labels: np.ndarray, seed: int) -> None:
        order = stream(seed, "readout").permutation(len(labels))
        order = order[np.argsort(labels[order], kind="stable")]
        chosen = order[np.linspace(0, len(order) - 1, min(len(order), MAX_ROWS)).round().astype(int)]
        described = parallel_map(lambda index: self.readout_.describe(self.network_, images[index])[1], chosen)
        statistics = torch.stack(list(track("Fitting the readout", described, len(chosen))))
        self.readout_.fit(statistics, functional.one_hot(torch.from_numpy(labels[chosen]), len(self.classes_)).float())

    def _scores(self, images: Any) -> np.ndarray:
        """The head's and the readout's, of shape (images, 2, classes)."""
        low, high = self.readout_.pixel_range.tolist()
        formatted = isinstance(images, ImageStore) and images.format == self.image_format_

        def score(index: int) -> np.ndarray:
            pixels = images[index] if formatted else self.image_format_.apply(images[index], index)
            brightest = float(as_fractions(pixels.max(keepdims=True)).item())
            if (low, high) == (0, 1) and brightest > 4:
                raise UnusableImageError(index, f"reaches {brightest:.3g} where white was 1 in training; rescale it")
            logits, statistics = self.readout_.describe(self.network_, pixels)
            return np.stack([logits.numpy(), self.readout_(statistics).numpy()])

        scores = list(track("Predicting", parallel_map(score, range(len(images))), len(images)))
        return np.array(scores).reshape(-1, 2, len(self.classes_))

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "blend_")
        with reproducible_threads():
            return (self._scores(_one_by_one(X)) * self.blend_[:, None]).sum(axis=1)

    def _export(self) -> tuple[Tensors, dict[str, Any]]:
        tensors = nest(network=self.network_.state_dict(), readout=self.readout_.state_dict())
        tensors["pretrained_filters"] = torch.from_numpy(self.pretrained_filters_)
        return tensors, {**self._export_shared(), "image_format": asdict(self.image_format_)}

    def _restore(self, tensors: Tensors, fitted: dict[str, Any]) -> None:
        self._restore_shared(fitted)
        self._build(ImageFormat(**fitted["image_format"]))
        self.network_.load_state_dict(unnest(tensors, "network"))
        self.readout_.load_state_dict(unnest(tensors, "readout"))
        self.pretrained_filters_ = tensors["pretrained_filters"].numpy()


def _one_by_one(images: Any) -> Any:
    return list(images) if hasattr(images, "iloc") and images.ndim == 1 else images


@dataclass
class _CropTask:
    images: ImageStore
    labels: np.ndarray
    held: ImageStore
    held_labels: np.ndarray
    crop: int
    augment: bool

    def __post_init__(self) -> None:
        self.n_rows = len(self.labels)

    def loss(self, network: nn.Module, shard: Shard) -> Tensor:
        views = random_views([self.images[row] for row in shard.rows], self.crop, self.augment, shard.rng)
        logits = network(views, training=True, tracks=shard.leads)
        return functional.cross_entropy(
            logits, torch.from_numpy(self.labels[shard.rows]), label_smoothing=_LABEL_SMOOTHING
        )

    def validation_loss(self, network: nn.Module) -> float | None:
        if not len(self.held):
            return None
        logits = parallel_map(
            torch.no_grad()(lambda row: network(as_fractions(self.held[row])[None])), range(len(self.held))
        )
        return calibrated_loss(torch.cat(list(logits)).numpy(), self.held_labels)
