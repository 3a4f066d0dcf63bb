"""Pretrained image models, from Hugging Face or a folder, as fixed sources of features."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coldbelief.devices import device_for
from coldbelief.errors import ColdbeliefError
from coldbelief.extras import require
from coldbelief.imaging.tile_cache import digest_of

_DEPTHS = (0.25, 0.5, 0.75, 1.0)
_TOKENS = 200
_loading = threading.Lock()


class Encoder:
    """An image's features are the model's usual embedding, followed by its mean activity at four depths.

    Tissue is texture, which the middle of a network keeps better than its end. Only safetensors weights and
    transformers' own code are used.
    """

    def __init__(self, name: str) -> None:
        transformers = require("transformers", "encoders")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            # The attention is named here, since a model's own configuration could ask for a kernel from the hub.
            model = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, use_safetensors=True, attn_implementation="eager", dtype=torch.float32
            )
            settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
            self._model = getattr(model, "vision_model", model).eval()
            self.size = _side(settings.get("crop_size") or settings.get("size") or self._model.config.image_size)
            normalises = settings.get("do_normalize", True)
            self._mean, self._spread = (
                torch.tensor(settings.get(key, 0.5) if normalises else neutral)
                for key, neutral in (("image_mean", 0.0), ("image_std", 1.0))
            )
            parts = self._parts(np.zeros((1, self.size, self.size, 3), np.float32))
        except (OSError, ValueError, TypeError, LookupError, AttributeError, ImportError, RuntimeError) as error:
            raise ColdbeliefError(
                f"The encoder {name} cannot be loaded. It must be an image model that transformers knows without "
                f"remote code, with safetensors weights. ({str(error).splitlines()[0][:300]})"
            ) from error
        self.n_embedding, self.n_features = parts[0].shape[1], sum(part.shape[1] for part in parts)
        # A pooler is not used, and is random where the file has none.
        weights = digest_of(self._model.state_dict(), leaving_out=("pooler.",))
        self.digest = f"{weights} {self.size} {self._mean.tolist()} {self._spread.tolist()}"
        self._model.to(device_for(self._model.num_parameters() * _TOKENS))

    def describe(self, images: list[np.ndarray]) -> np.ndarray:
        """Compute the features of float images whose shorter side is ``size``.

        A long image gets the mean of the squares that cover it.
        """
        squares = [_squares(floats, self.size) for floats in images]
        features = torch.cat(self._parts(np.concatenate(squares)), dim=1).cpu()
        return torch.stack([own.mean(0) for own in features.split([len(each) for each in squares])]).numpy()

    @torch.no_grad()
    def _parts(self, squares: np.ndarray) -> list[Tensor]:
        pixels = ((torch.from_numpy(squares) - self._mean) / self._spread).permute(0, 3, 1, 2)
        output = self._model(pixel_values=pixels.to(next(self._model.parameters()).device), output_hidden_states=True)
        last, states = output.last_hidden_state, output.hidden_states
        depths = sorted({max(round(share * (len(states) - 1)), 1) for share in _DEPTHS})
        means = [state.mean(1) if state.ndim == 3 else state.mean((2, 3)) for state in map(states.__getitem__, depths)]
        return [last[:, 0], *means] if last.ndim == 3 else [last.mean((2, 3)), *means[:-1]]


_last_encoder = lru_cache(maxsize=1)(Encoder)


def load_encoder(name: str) -> Encoder:
    with _loading:
        return _last_encoder(name)


def _side(size: Any) -> int:
    return int(size.get("height") or size["shortest_edge"]) if isinstance(size, dict) else int(np.min(size))


def _squares(pixels: np.ndarray, side: int) -> np.ndarray:
    tops, lefts = (np.linspace(0, extent - side, -(-extent // side)).astype(int) for extent in pixels.shape[:2])
    return np.stack([pixels[top : top + side, left : left + side] for top in tops for left in lefts])
