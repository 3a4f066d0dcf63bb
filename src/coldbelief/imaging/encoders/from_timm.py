"""Models that timm implements."""

import sys
from pathlib import Path

import torch
from torch import Tensor

from coldbelief.extras import require
from coldbelief.imaging.encoders.backbone import TOKEN_AND_MEAN, check_fit, depths_among, model_file, token_and_mean
from coldbelief.imaging.encoders.published import instructions_for

_OWN = "timm"


class TimmBackbone:
    """Its embedding is what the model hands to its classifier, unless its authors say otherwise.

    ``folder`` holds its ``config.json``. A checkpoint that is not safetensors is loaded as weights only.
    """

    def __init__(self, name: str, folder: Path, pooling: str | None) -> None:
        timm = require("timm", "timm")
        instructions = instructions_for(name)
        arguments = {"num_classes": 0, **(instructions.arguments or {})}
        if instructions.swiglu:
            arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
        checkpoint = model_file(name, ["model.safetensors", "pytorch_model.bin"])
        self.model = timm.create_model(f"local-dir:{folder}", pretrained=False, **arguments).eval()
        self._load(timm.models.load_state_dict(str(checkpoint), weights_only=True))
        self.pooling = pooling or instructions.pooling or _OWN

        settings = timm.data.resolve_data_config(instructions.preprocessing, model=self.model)
        self.crop = min(settings["input_size"][1:])
        self.size = max(int(self.crop / settings["crop_pct"]), self.crop)
        self.mean, self.spread = torch.tensor(settings["mean"]), torch.tensor(settings["std"])

    def _load(self, weights: dict[str, Tensor]) -> None:
        """timm's own loading passes over weights that do not fit once the classifier is left out."""
        if renamed := getattr(sys.modules[type(self.model).__module__], "checkpoint_filter_fn", None):
            weights = renamed(weights, self.model)
        missing, unused = self.model.load_state_dict(weights, strict=False)
        classifiers = self.model.pretrained_cfg.get("classifier") or "head"
        classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
        check_fit(missing, [key for key in unused if key.rpartition(".")[0] not in classifiers])

    def parts(self, pixels: Tensor) -> list[Tensor]:
        if hasattr(self.model, "forward_intermediates"):
            last, maps = self.model.forward_intermediates(pixels)
        else:
            last, maps = self.model.forward_features(pixels), []
        means = [maps[depth - 1].mean((2, 3)) for depth in depths_among(len(maps))] if maps else []
        embedding = self.model.forward_head(last, pre_logits=True)
        n_prefix_tokens = getattr(self.model, "num_prefix_tokens", 0)
        if self.pooling == TOKEN_AND_MEAN:
            embedding = token_and_mean(last, n_prefix_tokens)
        elif embedding.ndim == 3:  # the model pools nothing itself
            embedding = embedding[:, 0] if n_prefix_tokens else embedding.mean(1)
        return [embedding, *means]
