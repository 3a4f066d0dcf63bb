"""A fine-tuned network with all that follows it: the readout, calibration, and the check for unfamiliar images."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from coldbelief.errors import UnusableImageError
from coldbelief.learning.batches import stream
from coldbelief.learning.calibration import calibrate
from coldbelief.learning.checkpoint import Checkpoint, nest, unnest
from coldbelief.learning.convnet import ConvNet
from coldbelief.learning.familiarity import Familiarity
from coldbelief.learning.images import ImageFormat, ImageStore, as_fractions, formatter
from coldbelief.learning.readout import MAX_ROWS, Readout, texture_sizes, texture_statistics
from coldbelief.learning.slide_reading import TileMap, describe_tiles, glances, open_tiles, statuses, tile_statuses
from coldbelief.learning.stains import KnownPalettes, normalise, restain
from coldbelief.learning.threads import parallel_map, reproducible_threads
from coldbelief.learning.tile_cache import Arrays, cached, digest_of, read_entry
from coldbelief.learning.views import centre, symmetries
from coldbelief.progress import log, track

# Before calibration: the head's logits count half, and the readout's least-squares scores are stretched.
_TEXTURE_BLEND = np.array([0.5, 6.0])
_QUIET = 0.03
# Raw colours count for this share where they are like the training images'. They count alone only if that halves
# a validation loss of more than this many nats.
_COLOUR_SHARE = 0.3
_POOR_LOSS = 0.2


class ImageScorer(nn.Module):
    """A network that keeps position has no readout; with ``turns``, it averages over eight orientations.

    Stained images are normalised. Their raw colours get a second look, with a readout of their own.
    """

    colour_share: Tensor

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
        self.colour_readout = Readout(3, n_filters, n_classes) if stained and not keeps_position else None
        self.palettes = KnownPalettes()
        self.register_buffer("colour_share", torch.tensor(_COLOUR_SHARE))

    def finish(
        self, images: ImageStore, labels: np.ndarray, held: ImageStore, held_labels: np.ndarray, seed: int,
        checkpoint: Checkpoint,
    ) -> np.ndarray:  # fmt: skip
        """Fit all but the network. Returns the calibrated logits of the validation images."""
        if saved := checkpoint.load():
            self.load_state_dict(unnest(saved, "scorer"))
            self.blend = saved["blend"].numpy()
            return saved["logits"].numpy()
        order = stream(seed, "readout").permutation(len(labels))
        order = order[np.argsort(labels[order], kind="stable")]
        chosen = order[np.linspace(0, len(order) - 1, min(len(order), MAX_ROWS)).round().astype(int)]
        signatures = self._fit_readouts(images.subset(chosen), labels[chosen], seed)
        scores, held_signatures = self._look_at(held)
        self.familiarity.fit(signatures, held_signatures)
        if self.colour_readout and len(held) and (loss := self._loss(scores, held_labels)) > _POOR_LOSS:
            self.colour_share.fill_(1)
            raw = self._look_at(held)[0]
            if self._loss(raw, held_labels) < loss / 2:
                log.warning("These classes differ mainly in colour, so stains are not normalised.")
                scores = raw
            else:
                self.colour_share.fill_(_COLOUR_SHARE)
        self.blend = calibrate(scores, held_labels, self.blend)
        results = {"blend": torch.tensor(self.blend), "logits": torch.tensor(self.blend @ scores)}
        checkpoint.save(nest(scorer=self.state_dict()) | results)
        return results["logits"].numpy()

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
                slide.key, f"{self.digest} {self.format}",
                lambda: describe_tiles(open_tiles(slide, self.format), self.format, partial(self._score, is_tile=True)),
            )  # fmt: skip
        found = read_entry(entry)
        return TileMap(found["corners"], tile_statuses(found["strangeness"], found["glance"]), found["logits"])

    def sweep(self, image: np.ndarray) -> tuple[np.ndarray, float, float]:
        """Logits on a grid, with its first centre and its stride in the image's own pixels."""
        zoom, crop = self.format.size / (self.format.native or self.format.size), self.network.crop
        fractions = as_fractions(self.format.resized(round(min(image.shape[:2]) * zoom)).apply(image, 0))
        fractions = np.pad(fractions, [*((0, max(crop - side, 0)) for side in fractions.shape[:2]), (0, 0)], "edge")
        logits = self.network.sweep(fractions).cpu().numpy() * self.blend[0]
        return logits, crop / 2 / zoom - 0.5, self.network.stride / zoom

    @cached_property
    def digest(self) -> str:
        return f"{digest_of(self)} {self.blend.tolist()} {self.turns}"

    def _fit_readouts(self, images: ImageStore, labels: np.ndarray, seed: int) -> np.ndarray:
        """Returns the images' signatures."""
        targets = functional.one_hot(torch.from_numpy(labels), len(self.network.head_bias)).float()

        def statistics_of(view: Callable[[int], np.ndarray]) -> Tensor:
            described = parallel_map(lambda index: self._describe(view(index))[1], range(len(images)))
            return torch.cat(list(track("Fitting the readout", described, len(images))))

        def raw(index: int) -> np.ndarray:
            return as_fractions(images[index])[None]

        def restained(index: int) -> np.ndarray:
            return normalise(restain(raw(index), stream(seed, "stain", index))[0])[None]

        if self.colour_readout:
            self.colour_readout.fit(statistics_of(raw), targets)
            self.palettes.fit(raw(index)[0] for index in range(len(images)))
        statistics = statistics_of(restained if self.stained else raw)
        if self.readout:
            self.readout.fit(statistics, targets)
        return self._signatures(statistics)

    def _look_at(self, images: ImageStore) -> tuple[np.ndarray, np.ndarray]:
        scores = np.empty((len(images), len(self.blend), len(self.network.head_bias)))
        signatures = np.empty((len(images), sum(self._signature_sizes)))
        looks = parallel_map(lambda index: self._look(as_fractions(images[index])[None]), range(len(images)))
        for row, look in enumerate(looks):
            scores[[row]], signatures[[row]] = look
        return scores, signatures

    def _loss(self, scores: np.ndarray, labels: np.ndarray) -> float:
        return float(functional.cross_entropy(torch.from_numpy(self.blend @ scores), torch.from_numpy(labels).long()))

    def _score(self, images: list[np.ndarray], is_tile: bool = False) -> Arrays:
        fractions = as_fractions(np.stack(images))
        scores, signatures = self._look(fractions, is_tile)
        return {
            "logits": self.blend @ scores,
            "strangeness": self.familiarity(signatures),
            "glance": glances(fractions, self.stained),
        }

    def _look(self, fractions: np.ndarray, is_tile: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The head's and any readout's scores, of shape (images, 1 or 2, classes), and the signatures.

        A slide's tiles get no second look, which would double their time, and its scanner has other colours anyway.
        """
        logits, statistics = self._describe(np.stack(list(map(normalise, fractions))) if self.stained else fractions)
        scores = torch.stack([logits.double(), *([self.readout(statistics)] if self.readout else [])], dim=1)
        if self.colour_readout and (self.colour_share == 1 or not is_tile):
            shares = self.colour_share * (1.0 if self.colour_share == 1 else self.palettes(fractions))
            if shares.any():
                logits, raw = self._describe(fractions)
                second = torch.stack([logits.double(), self.colour_readout(raw)], dim=1)
                scores = scores.lerp(second, shares.double().view(-1, 1, 1))
        return scores.numpy(), self._signatures(statistics)

    def _signatures(self, statistics: Tensor) -> np.ndarray:
        """What tells an unfamiliar image: the filters' moments, as ratios, and how the first layer's co-vary."""
        signatures = statistics[:, : sum(self._signature_sizes)].clone()
        signatures[:, : self._signature_sizes[0]].add_(_QUIET).log_()
        return signatures.numpy()

    @torch.no_grad()
    def _describe(self, fractions: np.ndarray) -> tuple[Tensor, Tensor]:
        network, n_images = self.network, len(fractions)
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
