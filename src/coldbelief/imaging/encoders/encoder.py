"""Loading an encoder by its name, and describing images with it."""

import json
import pickle
import threading
from functools import cached_property, lru_cache

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from coldbelief.devices import device_for
from coldbelief.errors import ColdbeliefError
from coldbelief.imaging.encoders.backbone import FIRST_TOKEN, Backbone, model_file
from coldbelief.imaging.encoders.digests import format_1_digests, weights_digest
from coldbelief.imaging.encoders.from_timm import TimmBackbone
from coldbelief.imaging.encoders.from_transformers import TransformersBackbone

_TOKENS = 200
_LOADING_ERRORS = (
    OSError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ImportError,
    RuntimeError,
    AssertionError,
)
_loading = threading.Lock()


class Encoder:
    """An image's features are the embedding that the model's authors intend, and then its mean activity at four depths.

    Tissue is texture, which the middle of a network keeps better than its end. A saved model names the ``pooling``
    that it was trained with. No code of a model's own is ever run.
    """

    def __init__(self, name: str, pooling: str | None = None) -> None:
        try:
            self._backbone = _backbone_of(name.removeprefix("hf-hub:").removeprefix("hf_hub:"), pooling)
            self.size, self.pooling = self._backbone.size, self._backbone.pooling
            parts = self._parts(np.zeros((1, self.size, self.size, 3), np.float32))
        except (*_LOADING_ERRORS, SafetensorError, pickle.UnpicklingError) as error:
            raise ColdbeliefError(f"The encoder {name} cannot be loaded: {_explain(name, error)}") from error
        self.n_embedding, self.n_features = parts[0].shape[1], sum(part.shape[1] for part in parts)
        model = self._backbone.model
        model.to(device_for(sum(weights.numel() for weights in model.parameters()) * _TOKENS))

    @cached_property
    def digest(self) -> str:
        """A hash of all that the features depend on."""
        return f"{weights_digest(self._backbone.model)} {self._preprocessing} {self._backbone.crop} {self.pooling}"

    def has_digest(self, digest: str) -> bool:
        """Tell whether this is the encoder that a saved model recorded."""
        return digest in self._format_1_digests if self.pooling == FIRST_TOKEN else digest == self.digest

    def describe(self, images: list[np.ndarray]) -> np.ndarray:
        """Compute the features of float images whose shorter side is ``size``.

        A long image gets the mean of the squares that cover it.
        """
        squares = [_squares(floats, self.size) for floats in images]
        features = torch.cat(self._parts(np.concatenate(squares)), dim=1).cpu()
        return torch.stack([own.mean(0) for own in features.split([len(each) for each in squares])]).numpy()

    @property
    def _preprocessing(self) -> str:
        return f"{self.size} {self._backbone.mean.tolist()} {self._backbone.spread.tolist()}"

    @cached_property
    def _format_1_digests(self) -> list[str]:
        return [f"{weights} {self._preprocessing}" for weights in format_1_digests(self._backbone.model)]

    @torch.no_grad()
    def _parts(self, squares: np.ndarray) -> list[Tensor]:
        backbone = self._backbone
        start = round((self.size - backbone.crop) / 2)
        middle = slice(start, start + backbone.crop)
        pixels = (torch.from_numpy(squares[:, middle, middle]) - backbone.mean) / backbone.spread
        return backbone.parts(pixels.permute(0, 3, 1, 2).to(next(backbone.model.parameters()).device))


@lru_cache(maxsize=1)
def _last_encoder(name: str) -> list[Encoder]:
    return []


def load_encoder(name: str, pooling: str | None = None) -> Encoder:
    """Return an encoder, and keep it until one of another name is asked for."""
    with _loading:
        loaded = _last_encoder(name)
        # A new model gets the encoder's own pooling, which is never that of format 1.
        for encoder in loaded:
            if encoder.pooling == pooling or (pooling is None and encoder.pooling != FIRST_TOKEN):
                return encoder
        loaded.append(Encoder(name, pooling))
        return loaded[-1]


def _backbone_of(name: str, pooling: str | None) -> Backbone:
    """Choose the library by the form of the model's configuration."""
    path = model_file(name, ["config.json"])
    configuration = json.loads(path.read_bytes())
    if "architecture" in configuration and configuration.get("model_type") in (None, "timm_wrapper"):
        return TimmBackbone(name, path.parent, pooling)
    return TransformersBackbone(name, pooling)


def _explain(name: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        if type(cause).__name__ == "GatedRepoError":
            return (
                f"it is gated. Ask for access at https://huggingface.co/{name.rpartition(':')[2]}, and once that is "
                "granted, run `hf auth login` or set HF_TOKEN."
            )
        cause = cause.__cause__
    reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    return (
        f"{reason}. An encoder is a folder, or a name on Hugging Face, of an image model that timm knows, or that "
        "transformers knows without remote code and that has safetensors weights."
    )


def _squares(pixels: np.ndarray, side: int) -> np.ndarray:
    tops, lefts = (np.linspace(0, extent - side, -(-extent // side)).astype(int) for extent in pixels.shape[:2])
    return np.stack([pixels[top : top + side, left : left + side] for top in tops for left in lefts])
