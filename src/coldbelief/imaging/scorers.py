"""A fine-tuned network with all that follows it: a readout, calibration, and the check for unfamiliar images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from coldbelief.errors import UnusableImageError
from coldbelief.imaging.convnet import ConvNet
from coldbelief.imaging.familiarity import Familiarity
from coldbelief.imaging.formatting import as_floats, read_formatted
from coldbelief.imaging.readout import MAX_ROWS
from coldbelief.imaging.slide_reading import TileMap, describe_tiles, open_tiles, statuses, tile_statuses
from coldbelief.imaging.stains import normalise, restain
from coldbelief.imaging.tile_cache import Arrays, cached, digest_of, read_entry
from coldbelief.learning.batches import stream
from coldbelief.learning.calibration import calibrate
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.needs import ImageFormat
from coldbelief.progress import track
from coldbelief.sequences import Images, SlideLike
from coldbelief.tissue import contents_of

# Added to the filters' moments before their logarithm, so that a nearly silent filter does not decide familiarity.
_QUIET = 0.03


class ImageScorer(nn.Module, ABC):
    """Turns images into logits and statuses. If the tissue is ``stained``, its colours are normalised first.

    An image gets one or more sets of scores, which ``blend`` weighs into its logits. It also gets a signature,
    which is the part of its statistics that `Familiarity` judges.
    """

    kind: ClassVar[str]
    """The name of the class in a model file."""

    network: ConvNet

    def __init__(
        self, image_format: ImageFormat, stained: bool, blend: np.ndarray, signature_sizes: Sequence[int]
    ) -> None:
        super().__init__()
        self.format, self.stained, self.blend = image_format, stained, blend
        self._signature_sizes = signature_sizes
        self.familiarity = Familiarity(sum(signature_sizes))

    @abstractmethod
    def describe(self, images: np.ndarray) -> tuple[Tensor, Tensor]:
        """Pass a stack of float images through the network, and return the head's logits and their statistics."""

    @abstractmethod
    def plain_features(self, pixels: np.ndarray) -> np.ndarray:
        """Return the simple features of a float image that the baseline learns from."""

    @property
    @abstractmethod
    def baseline_name(self) -> str: ...

    def fit(
        self, images: Images, labels: np.ndarray, held: Images, held_labels: np.ndarray, seed: int
    ) -> tuple["ImageScorer", np.ndarray]:
        """Fit everything but the network. Return the scorer to use, and the logits of the ``held`` images."""
        sample = _balanced_sample(labels, seed)
        statistics = self._fit_readouts(images.subset(sample), labels[sample], seed)
        scores, held_signatures = self._look_at(held)
        self.familiarity.fit(self._signatures(statistics), held_signatures)
        return self._calibrated(scores, held, held_labels)

    def score_images(self, images: Images) -> tuple[np.ndarray, np.ndarray]:
        """Return logits and statuses. Each image goes through alone, so that no other can change its result."""
        white_is_one = self.network.levels.tolist() == [0, 1]

        def score(index: int) -> Arrays:
            pixels = read_formatted(images, index, self.format)
            if white_is_one and pixels.dtype != np.uint8 and (brightest := pixels.max()) > 4:
                raise UnusableImageError(index, f"reaches {brightest:.3g} where white was 1 in training; rescale it")
            return self._score([pixels])

        with reproducible_threads():
            found = list(track("Predicting", parallel_map(score, range(len(images))), len(images)))
        logits = np.array([each["logits"] for each in found]).reshape(-1, self.n_classes)
        distances = np.ravel([each["distance"] for each in found])
        contents = np.ravel([each["content"] for each in found])
        return logits, statuses(distances, contents)

    def score_slide(self, slide: SlideLike) -> TileMap:
        def score_tiles() -> Arrays:
            tiles = open_tiles(slide, self.format)
            return describe_tiles(tiles, self.format, lambda images: self._score(images, are_tiles=True))

        with reproducible_threads():
            entry = cached(slide.cache_key(), f"{self._digest} {self.format}", score_tiles)
        tiles = read_entry(entry)
        return TileMap(tiles["corners"], tile_statuses(tiles["distance"], tiles["content"]), tiles["logits"])

    @property
    def n_classes(self) -> int:
        return len(self.network.head_bias)

    @cached_property
    def _digest(self) -> str:
        return f"{digest_of(self)} {self.blend.tolist()} {self.kind} {self.extra_repr()}"

    def _fit_readouts(self, images: Images, labels: np.ndarray, seed: int) -> Tensor:
        """Fit any readouts, and return the statistics of the images under other laboratories' stains."""

        def restained(index: int) -> np.ndarray:
            pixels = as_floats(images[index])
            return normalise(restain(pixels[None], stream(seed, "stain", index))[0]) if self.stained else pixels

        return self._statistics_of(restained, len(images))

    def _statistics_of(self, view: Callable[[int], np.ndarray], n_images: int) -> Tensor:
        statistics = parallel_map(lambda index: self.describe(view(index)[None])[1], range(n_images))
        return torch.cat(list(track("Fitting the readout", statistics, n_images)))

    def _calibrated(self, scores: np.ndarray, held: Images, labels: np.ndarray) -> tuple["ImageScorer", np.ndarray]:
        self.blend = calibrate(scores, labels, self.blend)
        return self, self.blend @ scores

    def _look_at(self, images: Images) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and the signatures of stored images."""
        scores = np.empty((len(images), len(self.blend), self.n_classes))
        signatures = np.empty((len(images), sum(self._signature_sizes)))
        looks = parallel_map(lambda index: self._look(as_floats(images[index])[None]), range(len(images)))
        for row, (own_scores, statistics) in enumerate(looks):
            scores[[row]] = own_scores.numpy()
            signatures[[row]] = self._signatures(statistics)
        return scores, signatures

    def _score(self, images: list[np.ndarray], are_tiles: bool = False) -> Arrays:
        floats = as_floats(np.stack(images))
        scores, statistics = self._look(floats, are_tiles)
        return {
            "logits": self.blend @ scores.numpy(),
            "distance": self.familiarity(self._signatures(statistics)),
            "content": contents_of(floats, self.stained),
        }

    def _look(self, images: np.ndarray, are_tiles: bool = False) -> tuple[Tensor, Tensor]:
        """Return scores of shape (images, sets, classes), and the statistics of the normalised images."""
        normalised = np.stack(list(map(normalise, images))) if self.stained else images
        logits, statistics = self.describe(normalised)
        return self._scores(logits, statistics), statistics

    def _scores(self, logits: Tensor, statistics: Tensor) -> Tensor:
        return logits.double()[:, None]

    def _signatures(self, statistics: Tensor) -> np.ndarray:
        """Keep the filters' moments, as logarithms, and the covariance of the first layer if there is one."""
        signatures = statistics[:, : sum(self._signature_sizes)].clone()
        signatures[:, : self._signature_sizes[0]].add_(_QUIET).log_()
        return signatures.numpy()


def _balanced_sample(labels: np.ndarray, seed: int) -> np.ndarray:
    """Choose as many rows as a readout takes, with each class in its own share."""
    order = stream(seed, "readout").permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return order[np.linspace(0, len(order) - 1, min(len(order), MAX_ROWS)).round().astype(int)]
