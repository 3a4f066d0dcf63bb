"""Models that transformers implements."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coldbelief.extras import require
from coldbelief.imaging.encoders.backbone import FIRST_TOKEN, TOKEN_AND_MEAN, check_fit, depths_among, token_and_mean
from coldbelief.imaging.encoders.published import instructions_for

_POOLER, _PROJECTION, _CLASS_TOKEN, _MEAN = "pooler", "projection", "class token", "mean"
# A whole image needs no mask, and the model computes tables of positions for itself.
_NOT_WEIGHTS = ("mask_token", "position_ids", "relative_position_index", "attn_mask", "num_batches_tracked")


class TransformersBackbone:
    """Only safetensors weights and transformers' own code are used. The model sees the whole of each square."""

    def __init__(self, name: str, pooling: str | None) -> None:
        transformers = require("transformers", "encoders")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # The attention is named here, since a model's own configuration could ask for a kernel from the hub.
        whole, loading = transformers.AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            use_safetensors=True,
            attn_implementation="eager",
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        self._tower = getattr(whole, "vision_model", whole)
        self._whole = whole.eval()
        if hasattr(whole.config, "mask_ratio"):
            whole.config.mask_ratio = 0.0

        settings = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
        self.size = self.crop = _side(
            settings.get("crop_size") or settings.get("size") or self._tower.config.image_size
        )
        normalises = settings.get("do_normalize", True)
        self.mean = torch.tensor(settings.get("image_mean", 0.5) if normalises else 0.0)
        self.spread = torch.tensor(settings.get("image_std", 0.5) if normalises else 1.0)

        self.pooling = pooling or instructions_for(name).pooling or self._own_pooling()
        self.model = self._tower
        if self.pooling == _PROJECTION:
            self.model = torch.nn.ModuleList([self._tower, whole.visual_projection])
        # A model of format 1 may have been trained without the weights that its architecture had no place for.
        unused = [] if self.pooling == FIRST_TOKEN else loading["unexpected_keys"]
        missing = [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]
        check_fit(self._of_network(missing), self._of_network(unused))

    def _own_pooling(self) -> str:
        if hasattr(self._whole, "visual_projection"):
            return _PROJECTION
        # ViT's pooler is a dense layer that its training never used.
        is_trained = not hasattr(getattr(self._tower, "pooler", None), "dense")
        with torch.no_grad():
            output = self._output(torch.zeros(1, 3, self.size, self.size))
        if is_trained and output.get("pooler_output") is not None:
            return _POOLER
        has_token = any(name.endswith("cls_token") for name, _ in self._tower.named_parameters())
        return _CLASS_TOKEN if has_token else _MEAN

    def _of_network(self, keys: Iterable[str]) -> list[str]:
        """Keep the names of weights that belong to the image network, and not to a classifier, a decoder or a text."""
        own = {name for name, _ in self._tower.named_children()} | {"visual_projection"}
        own -= set() if self.pooling == _POOLER else {"pooler"}
        names = (key.removeprefix(f"{self._whole.base_model_prefix}.").removeprefix("vision_model.") for key in keys)
        names = (name for name in names if not name.endswith(_NOT_WEIGHTS) and not name.startswith("decoder."))
        return [name for name in names if name.partition(".")[0] in own or ("." not in name and "token" in name)]

    def _output(self, pixels: Tensor) -> Any:
        options = {}
        if hasattr(self._whole.config, "mask_ratio"):
            # A masked autoencoder shuffles its patches by this noise.
            n_patches = self._tower.embeddings.patch_embeddings.num_patches
            options["noise"] = torch.arange(n_patches, device=pixels.device).float().expand(len(pixels), -1)
        return self._tower(pixel_values=pixels, output_hidden_states=True, **options)

    def parts(self, pixels: Tensor) -> list[Tensor]:
        output = self._output(pixels)
        last = output.last_hidden_state
        # Some versions give the hidden states of a tower only through the model that holds it.
        states = output.hidden_states or (last, last)
        means = [_mean(states[depth]) for depth in depths_among(len(states) - 1)]
        # The mean of a convolutional network's last layer would only repeat its embedding.
        return [self._embedding(output), *(means if last.ndim == 3 else means[:-1])]

    def _embedding(self, output: Any) -> Tensor:
        last = output.last_hidden_state
        if self.pooling == _PROJECTION:
            return self._whole.visual_projection(output.pooler_output)
        if self.pooling == _POOLER:
            return output.pooler_output.flatten(1)
        if self.pooling == TOKEN_AND_MEAN:
            return token_and_mean(last, 1 + getattr(self._tower.config, "num_register_tokens", 0))
        return last[:, 0] if self.pooling != _MEAN and last.ndim == 3 else _mean(last)


def _mean(state: Tensor) -> Tensor:
    return state.mean(1) if state.ndim == 3 else state.mean((2, 3))


def _side(size: Any) -> int:
    return int(size.get("height") or size["shortest_edge"]) if isinstance(size, dict) else int(np.min(size))
