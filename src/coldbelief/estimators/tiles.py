"""The model of slides, of patients' sets of images, and of any images through a pretrained encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from coldbelief.errors import InputError
from coldbelief.estimators.conv_stack import MAX_FILTERS, N_FILTERS, layer_shapes, pretrain_stack
from coldbelief.estimators.dense_stack import DenseStack
from coldbelief.estimators.stack import Stack, check_sizes
from coldbelief.labels import background_class
from coldbelief.learning.bags import Bags, sample_of
from coldbelief.learning.batches import stream
from coldbelief.learning.checkpoint import Tensors, nest, unnest
from coldbelief.learning.convnet import ConvNet
from coldbelief.learning.crop_task import Viewer
from coldbelief.learning.encoders import load_encoder
from coldbelief.learning.familiarity import Familiarity
from coldbelief.learning.images import ImageFormat, ImageStore, formatter
from coldbelief.learning.slide_reading import (
    OK,
    TileMap,
    holds_slides,
    is_slide,
    judge_tiles,
    open_tiles,
    overall,
    parts_of,
    statuses,
    tile_statuses,
)
from coldbelief.learning.threads import reproducible_threads
from coldbelief.learning.tile_cache import read_entry
from coldbelief.learning.tile_features import EncoderSource, Extractor, FilterSource, StoredBags, TileReader
from coldbelief.progress import track

TILE_MICRONS, _TILE_PIXELS = 128.0, 128
_SAMPLED_PARTS, _SAMPLED_IMAGES = 64, 512
_CHECKED_TILES = 512


class Prepared(NamedTuple):
    """``inputs`` is what the head takes, for the cases that have any ``tissue``."""

    inputs: Any
    tissue: np.ndarray
    status: np.ndarray


class TileDBN(Stack):
    """Features of every tile, pooled by attention and fed to a dense deep belief network.

    ``X`` is a sequence of cases. A case is a `Slide`, an image, or a list of either that share one label, such as
    a patient's. Features are cached on disk by content and model.

    Parameters
    ----------
    head : DBNClassifier or DBNSurvival
    encoder : str, optional
        A Hugging Face model's name, or a folder. Without it, the features are statistics of convolutional RBMs
        that are pre-trained on the training tiles.
    n_filters, sampler, pretrain_updates
        Of those RBMs, as for `ConvDBNClassifier`.
    tile_microns : float
        The width of a slide's tiles.
    image_size : int, optional
        A tile's or an image's side in pixels. An encoder has its own. Otherwise it is 128 for tiles.
    stain, mpp
        As for `ConvDBNClassifier`. A slide's stains are normalised as a whole.
    random_state : int, RandomState or None

    Attributes
    ----------
    head_ : DBNClassifier or DBNSurvival
    image_format_ : ImageFormat
    pretraining_ : list of dict
        The convolutional layers, if any, and then the head's.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "head": [DenseStack],
        "encoder": [str, Path, None],
        "n_filters": ["array-like"],
        "sampler": Stack._parameter_constraints["sampler"],
        "pretrain_updates": [Interval(Integral, 1, None, closed="left")],
        "tile_microns": [Interval(Real, 1, 10_000, closed="both")],
        "image_size": [Interval(Integral, 1, 2048, closed="both"), None],
        "stain": ["boolean", StrOptions({"auto"})],
        "mpp": [Interval(Real, 0, None, closed="neither"), None],
        "random_state": ["random_state"],
    }

    _LATER_SETTINGS = ("head",)
    _extractor: Extractor

    def __init__(
        self,
        head: Any,
        *,
        encoder: str | Path | None = None,
        n_filters: Sequence[int] = N_FILTERS,
        sampler: Any = None,
        pretrain_updates: int = 100,
        tile_microns: float = TILE_MICRONS,
        image_size: int | None = None,
        stain: bool | str = "auto",
        mpp: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.head = head
        self.encoder = encoder
        self.n_filters = n_filters
        self.sampler = sampler
        self.pretrain_updates = pretrain_updates
        self.tile_microns = tile_microns
        self.image_size = image_size
        self.stain = stain
        self.mpp = mpp
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        groups: Any = None,
        *,
        covariates: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        X_unlabelled: Any = None,
        positive: Any = None,
        checkpoint: str | Path | None = None,
    ) -> Self:
        """``covariates`` is a data frame with a row for each case, for a survival head that names its columns.

        ``positive`` and ``X_unlabelled`` are as for `ConvDBNClassifier`, and the rest as for the head's ``fit``.
        """
        self._validate_params()
        self._forget()
        if not len(X):
            raise InputError("There are no cases to train on.")
        seed, _ = self._seed_and_checkpoint(checkpoint)
        head = clone(self.head)
        head.set_params(random_state=seed if head.random_state is None else head.random_state)
        takes_bags = not is_classifier(head) or isinstance(X[0], list) or is_slide(X[0])
        unlabelled = [] if X_unlabelled is None else X_unlabelled
        with reproducible_threads():
            self._fit_extractor(X, unlabelled, takes_bags, seed, Path(checkpoint, "filters") if checkpoint else None)
        inputs, held = self._training_inputs(X, covariates), X_val is not None and self._training_inputs(X_val, None)
        more: dict[str, Any] = {"checkpoint": checkpoint and Path(checkpoint, "head")}
        if is_classifier(head):
            self.background_ = background_class(np.unique(y).tolist(), positive)
            more |= {"background": self.background_} if self.takes_bags_ else {}
            more |= {} if held is False else {"X_val": held, "y_val": y_val}
            more |= {"X_unlabelled": self._training_inputs(unlabelled, None)} if len(unlabelled) else {}
        head.fit(inputs, y, groups, **more)
        if held is False:
            apart = self._group_codes(np.arange(len(inputs)) if groups is None else groups) % 5 == 4
            inputs, held = inputs[~apart], inputs[apart]
        self.familiarity_ = Familiarity(self._extractor.source.n_features)
        with reproducible_threads():
            self.familiarity_.fit(sample_of(inputs), sample_of(held) if len(held) else np.empty(0))
        self.head_ = head
        return self

    def prepare(self, X: Any, covariates: Any = None) -> Prepared:
        """The head's inputs, for its other methods, and each case's status as in `ConvDBNClassifier.assess`."""
        check_is_fitted(self)
        entries = self._extractor.entries(X)
        samples = (records[:: len(records) // _CHECKED_TILES + 1] for records in map(read_entry, entries))
        status, tissue = np.empty(len(entries), "U10"), np.zeros(len(entries), bool)
        with reproducible_threads():
            for case, records in enumerate(samples):
                status[case], tissue[case] = overall(self._statuses(records)), len(records) > 0
        kept = [entry for entry, has_any in zip(entries, tissue, strict=True) if has_any]
        return Prepared(self._inputs(kept, None if covariates is None else covariates[tissue]), tissue, status)

    def assess(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """For a classifier: as `ConvDBNClassifier.assess`."""
        check_is_fitted(self)
        if not self.takes_bags_ and holds_slides(X):
            return judge_tiles(X, self.map_tiles, self.classes_, self.background_)
        inputs, tissue, status = self.prepare(X)
        probabilities = np.full((len(status), len(self.classes_)), np.nan)
        if tissue.any():
            probabilities[tissue] = self.head_.predict_proba(inputs)
        return probabilities, status

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.assess(X)[0]

    def predict(self, X: Any, covariates: Any = None) -> np.ndarray:
        """Classes or risks. A case without tissue has neither, and is refused; `assess` and `prepare` report it."""
        if is_classifier(self.head):
            probabilities = self.predict_proba(X)
            _require_tissue(~np.isnan(probabilities[:, 0]))
            return self.classes_[probabilities.argmax(axis=1)]
        inputs, tissue, _ = self.prepare(X, covariates)
        _require_tissue(tissue)
        return self.head_.predict(inputs)

    def map_tiles(self, slide: Any) -> TileMap:
        check_is_fitted(self)
        records = read_entry(self._extractor.slide_entry(slide))
        if not len(records):
            return TileMap(np.empty((0, 2), int), np.empty(0, str), np.empty((0, len(getattr(self, "classes_", [0])))))
        # Attention weighs every tile, so none is set aside.
        status = np.full(len(records), OK) if self.takes_bags_ else self._statuses(records)
        return TileMap(records["corners"], status, self.head_.tile_evidence(records["features"]))

    @property
    def classes_(self) -> np.ndarray:
        return self.head_.classes_

    @property
    def takes_bags_(self) -> bool:
        return self._extractor.reader.by_slide

    @property
    def n_embedding_(self) -> int:
        """How many of the features are an encoder's usual embedding; without an encoder, all of them."""
        source = self._extractor.source
        return source.n_embedding if isinstance(source, EncoderSource) else source.n_features

    @property
    def image_format_(self) -> ImageFormat:
        return self._extractor.reader.format

    @image_format_.setter
    def image_format_(self, image_format: ImageFormat) -> None:
        self._extractor = replace(self._extractor, reader=replace(self._extractor.reader, format=image_format))

    @property
    def pretraining_(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [*self._filter_records, *self.head_.pretraining_]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "head_")

    def format_for(self, X: Any) -> ImageFormat:
        """What training on these cases brings their tiles or images to."""
        size = load_encoder(self._encoder_name).size if self.encoder else self.image_size
        if holds_slides(X):
            return ImageFormat(size or _TILE_PIXELS, 3, microns=float(self.tile_microns))
        images = getattr(X, "images", X)
        if isinstance(images, ImageStore) and size in (None, images.format.size):
            return replace(images.format, channels=3) if self.encoder else images.format
        found = ImageFormat.survey(_Firsts(X), size, self.mpp)
        return replace(found, channels=3) if self.encoder else found

    @property
    def _encoder_name(self) -> str:
        folder = Path(str(self.encoder))
        return str(folder.resolve() if folder.is_dir() else self.encoder)

    def _fit_extractor(self, X: Any, unlabelled: Any, takes_bags: bool, seed: int, checkpoint: Path | None) -> None:
        image_format = self.format_for(X)
        owners = [own for cases in (X, unlabelled) for own in self._sample(cases, image_format, seed)]
        images = ImageStore(
            [image for own in owners for image in own], ImageFormat(image_format.size, image_format.channels)
        )
        reader, self._filter_records = TileReader(image_format, images.is_stained(self.stain), takes_bags), []
        if self.encoder:
            encoder = load_encoder(self._encoder_name)
            source = EncoderSource(self._encoder_name, encoder.digest, encoder.n_features, encoder.n_embedding)
            self._extractor = Extractor(reader, source)
            return
        check_sizes("n_filters", self.n_filters, MAX_FILTERS)
        network, normalised = ConvNet(image_format, self.n_filters, 1), []
        for own in owners:
            palette = reader.palette(own) if len(own) > 1 else None
            normalised += [reader.colours(image, palette) for image in own]
        _, folder = self._seed_and_checkpoint(checkpoint, images.digests)
        with self._layer_samplers("auto", layer_shapes(network), self.pretrain_updates) as samplers:
            viewer = Viewer(network.crop, centred=False, turns=True, restains=False)
            stack = pretrain_stack(network, [normalised], viewer, samplers, self.pretrain_updates, seed, folder)
        self._extractor, self._filter_records = Extractor(reader, FilterSource(network)), stack.records

    def _sample(self, X: Any, image_format: ImageFormat, seed: int) -> Iterator[list[np.ndarray]]:
        """Some formatted tiles of each of some slides, or some images, one to a list."""
        rng, are_slides = stream(seed, "sample"), holds_slides(X)
        formatted = formatter(X, image_format)
        chosen = rng.permutation(len(X))[: _SAMPLED_PARTS if are_slides or self.encoder else _SAMPLED_IMAGES].tolist()
        for case in track("Sampling tissue", chosen, len(chosen)):
            part = (parts := parts_of(X[case]))[int(rng.integers(len(parts)))]
            tiles = open_tiles(part, image_format) if are_slides else [part]
            places = rng.permutation(len(tiles))[: 1 if self.encoder else _SAMPLED_IMAGES // len(chosen)]
            if len(places):
                yield [formatted(tiles[place], case) for place in places.tolist()]

    def _training_inputs(self, X: Any, covariates: Any) -> Any:
        entries = self._extractor.entries(X)
        _require_tissue(np.array([len(read_entry(entry)) > 0 for entry in entries]))
        return self._inputs(entries, covariates)

    def _inputs(self, entries: list[Path], covariates: Any) -> Any:
        bags = StoredBags(entries)
        if self.takes_bags_:
            return Bags(bags, covariates)
        rows = [bags[case].mean(axis=0, dtype=np.float32) for case in range(len(bags))]
        return np.reshape(rows, (-1, self._extractor.source.n_features))

    def _statuses(self, records: np.ndarray) -> np.ndarray:
        judge = tile_statuses if len(records) > 1 else statuses
        return judge(self.familiarity_(records["features"]), records["glance"])

    def _export(self) -> tuple[Tensors, dict[str, Any]]:
        (head_tensors, head), source = self.head_._describe(), self._extractor.source
        filters = source.network.state_dict() if isinstance(source, FilterSource) else {}
        return nest(head=head_tensors, filters=filters, familiarity=self.familiarity_.state_dict()), {
            "head": head,
            "reader": asdict(self._extractor.reader),
            "encoder": asdict(source) if isinstance(source, EncoderSource) else None,
            "pretraining": self._filter_records,
            "background": getattr(self, "background_", None),
        }

    def _settings(self) -> dict[str, Any]:
        head = {"estimator": type(self.head).__name__, "settings": self.head._settings()}
        return super()._settings() | {"head": head, "encoder": self.encoder and str(self.encoder)}

    def _restore(self, tensors: Tensors, fitted: dict[str, Any]) -> None:
        reader = TileReader(**fitted["reader"] | {"format": ImageFormat(**fitted["reader"]["format"])})
        if fitted["encoder"]:
            self._extractor = Extractor(reader, EncoderSource(**fitted["encoder"]))
        else:
            check_sizes("n_filters", self.n_filters, MAX_FILTERS)
            network = ConvNet(reader.format, self.n_filters, 1)
            network.load_state_dict(unnest(tensors, "filters"))
            self._extractor = Extractor(reader, FilterSource(network))
        self.familiarity_ = Familiarity(len(tensors["familiarity/mean"]))
        self.familiarity_.load_state_dict(unnest(tensors, "familiarity"))
        self.background_, self._filter_records = fitted["background"], fitted["pretraining"]
        self.head_ = clone(self.head)._revive(unnest(tensors, "head"), fitted["head"])


class _Firsts:
    """The first image of each case."""

    def __init__(self, cases: Any) -> None:
        self._cases = cases

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, index: int) -> Any:
        return parts_of(self._cases[index])[0]


def _require_tissue(has_any: np.ndarray) -> None:
    if not has_any.all():
        raise InputError(f"No tissue was found in case {has_any.argmin()}.")
