"""A fine-tuned network with all that follows it: the readout, calibration, and the check for unfamiliar images."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.errors import UnusableImageError
from coldbelief.learning.batches import stream
from coldbelief.learning.calibration import calibrate
from coldbelief.learning.convnet import ConvNet
from coldbelief.learning.familiarity import Familiarity
from coldbelief.learning.images import ImageFormat, ImageStore, as_fractions, formatter
from coldbelief.learning.readout import MAX_ROWS, Readout, texture_sizes, texture_statistics
from coldbelief.learning.slide_reading import TileMap, describe_tiles, glances, open_tiles, statuses
from coldbelief.learning.stains import normalise, restain
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.learning.tile_cache import Arrays, cached, digest_of, read_entry
from coldbelief.learning.views import centre, symmetries
from coldbelief.progress import log, track

# Before calibration: the head's logits count half, and the readout's least-squares scores are stretched.
_TEXTURE_BLEND = np.array([0.5, 6.0])
_QUIET = 0.03
# Raw colours are used only if that makes this much more of the validation data right.
_COLOUR_GAIN, _COLOUR_GAIN_IMAGES = 0.15, 3


class ImageScorer(nn.Module):
    """A network that keeps position has no readout; with ``turns``, it averages over eight orientations."""

    normalises: Tensor

    def __init__(
        self, image_format: ImageFormat, n_filters: Sequence[int], n_classes: int, keeps_position: bool, turns: bool,
        stained: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.format, self.turns, self.stained = image_format, turns, stained
        self._signature_sizes = texture_sizes(n_filters, n_paired=0 if keeps_position else 1)
        self.network = ConvNet(image_format, n_filters, n_classes, keeps_position)
        self.readout = None if keeps_position else Readout(image_format.channels, n_filters, n_classes)
        self.familiarity = Familiarity(sum(self._signature_sizes))
        self.blend = np.ones(1) if keeps_position else _TEXTURE_BLEND
        self.register_buffer("normalises", torch.tensor(stained))

    def finish(
        self, images: ImageStore, labels: np.ndarray, held: ImageStore, held_labels: np.ndarray, seed: int
    ) -> np.ndarray:
        """Fit all but the network. Returns the calibrated logits of the validation images."""
        order = stream(seed, "readout").permutation(len(labels))
        order = order[np.argsort(labels[order], kind="stable")]
        chosen = order[np.linspace(0, len(order) - 1, min(len(order), MAX_ROWS)).round().astype(int)]
        fit = partial(self._fit, images.subset(chosen), labels[chosen], held, held_labels, seed)
        logits, needed = fit(), max(_COLOUR_GAIN * len(held), _COLOUR_GAIN_IMAGES)
        if self.normalises and (n_wrong := (logits.argmax(axis=1) != held_labels).sum()) >= needed:
            kept = {name: tensor.clone() for name, tensor in self.state_dict().items()}, self.blend
            self.normalises.fill_(False)
            raw = fit()
            if n_wrong - (raw.argmax(axis=1) != held_labels).sum() >= needed:
                log.warning("These classes differ mainly in colour, so stains are not normalised.")
                return raw
            self.load_state_dict(kept[0])
            self.blend = kept[1]
        return logits

    def score_images(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """Logits and statuses. Each image goes through alone, so that no other can change its result."""
        formatted = formatter(images, self.format)
        is_ordinary = self.network.levels.tolist() == [0, 1]

        def score(index: int) -> Arrays:
            pixels = formatted(images[index], index)
            if is_ordinary and pixels.dtype != np.uint8 and (brightest := pixels.max()) > 4:
                raise UnusableImageError(index, f"reaches {brightest:.3g} where white was 1 in training; rescale it")
            return self._score([pixels])

        with reproducible_threads():
            scores = list(track("Predicting", parallel_map(score, range(len(images))), len(images)))
        logits = np.array([each["logits"] for each in scores]).reshape(-1, len(self.network.head_bias))
        return logits, statuses(*(np.ravel([each[name] for each in scores]) for name in ("strangeness", "glance")))

    def score_slide(self, slide: Any) -> TileMap:
        with reproducible_threads():
            entry = cached(
                slide.key, f"{self._digest} {self.format}",
                lambda: describe_tiles(open_tiles(slide, self.format), self.format, self._score),
            )  # fmt: skip
        found = read_entry(entry)
        return TileMap(found["corners"], statuses(found["strangeness"], found["glance"]), found["logits"])

    def sweep(self, image: np.ndarray) -> tuple[np.ndarray, float, float]:
        """Logits on a grid, with its first centre and its stride in the image's own pixels."""
        zoom, crop = self.format.size / (self.format.native or self.format.size), self.network.crop
        fractions = as_fractions(self.format.resized(round(min(image.shape[:2]) * zoom)).apply(image, 0))
        fractions = np.pad(fractions, [*((0, max(crop - side, 0)) for side in fractions.shape[:2]), (0, 0)], "edge")
        logits = self.network.sweep(fractions).cpu().numpy() * self.blend[0]
        return logits, crop / 2 / zoom - 0.5, self.network.stride / zoom

    @cached_property
    def _digest(self) -> str:
        return f"{digest_of(self)} {self.blend.tolist()} {self.turns}"

    def _fit(
        self, images: ImageStore, labels: np.ndarray, held: ImageStore, held_labels: np.ndarray, seed: int
    ) -> np.ndarray:
        def describe_training(index: int) -> Tensor:
            fractions = as_fractions(images[index])[None]
            return self._describe(restain(fractions, stream(seed, "stain", index)) if self.normalises else fractions)[1]

        described = parallel_map(describe_training, range(len(images)))
        statistics = torch.cat(list(track("Fitting the readout", described, len(images))))
        n_classes = len(self.network.head_bias)
        if self.readout:
            self.readout.fit(statistics, functional.one_hot(torch.from_numpy(labels), n_classes).float())
        scores = np.empty((len(held), len(self.blend), n_classes))
        signatures = np.empty((len(held), sum(self._signature_sizes)))
        looks = parallel_map(lambda index: self._look(as_fractions(held[index])[None]), range(len(held)))
        for row, look in enumerate(looks):
            scores[[row]], signatures[[row]] = look
        self.familiarity.fit(self._signatures(statistics), signatures)
        self.blend = calibrate(scores, held_labels, _TEXTURE_BLEND if self.readout else np.ones(1))
        return (scores * self.blend[:, None]).sum(axis=1)

    def _score(self, images: list[np.ndarray]) -> Arrays:
        fractions = as_fractions(np.stack(images))
        scores, signatures = self._look(fractions)
        return {
            "logits": (scores * self.blend[:, None]).sum(axis=1),
            "strangeness": self.familiarity(signatures),
            "glance": glances(fractions, self.stained),
        }

    def _look(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The head's and any readout's scores, of shape (images, 1 or 2, classes), and the signatures."""
        logits, statistics = self._describe(fractions)
        scores = [logits.double(), *([self.readout(statistics)] if self.readout else [])]
        return torch.stack(scores, dim=1).numpy(), self._signatures(statistics)

    def _signatures(self, statistics: Tensor) -> np.ndarray:
        """What tells an unfamiliar image: the filters' moments, as ratios, and how the first layer's co-vary."""
        signatures = statistics[:, : sum(self._signature_sizes)].clone()
        signatures[:, : self._signature_sizes[0]].add_(_QUIET).log_()
        return signatures.numpy()

    @torch.no_grad()
    def _describe(self, fractions: np.ndarray) -> tuple[Tensor, Tensor]:
        network, n_images = self.network, len(fractions)
        if self.normalises:
            fractions = np.stack([normalise(image) for image in fractions])
        if self.readout:
            maps = network.feature_maps(fractions)
            return network.head(maps[-1]).cpu(), self.readout.describe(maps, fractions, network.levels.tolist())
        squares = [centre(image, network.crop) for image in fractions]
        maps = network.feature_maps(
            np.concatenate([symmetries(each) if self.turns else each[None] for each in squares])
        )
        found = network.head(maps[-1]).cpu(), texture_statistics(maps, 0)[0]
        logits, moments = (each.unflatten(0, (n_images, -1)).mean(1) for each in found)
        return logits, moments
