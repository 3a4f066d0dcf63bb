"""What the authors of pathology models ask of their users, beyond what the models' own configuration files say."""

from pathlib import Path
from typing import Any, NamedTuple

from coldbelief.imaging.encoders.backbone import TOKEN_AND_MEAN


class Instructions(NamedTuple):
    """``arguments`` go to timm, with SwiGLU layers if ``swiglu``. ``preprocessing`` is in timm's terms too."""

    arguments: dict[str, Any] | None = None
    swiglu: bool = False
    pooling: str | None = None
    preprocessing: dict[str, Any] | None = None


_WHOLE_TILE = {"input_size": (3, 224, 224), "crop_pct": 1.0}
_IMAGENET = _WHOLE_TILE | {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_UNI = {"init_values": 1e-5, "dynamic_img_size": True}
_UNI2 = _UNI | {
    "img_size": 224,
    "patch_size": 14,
    "depth": 24,
    "num_heads": 24,
    "embed_dim": 1536,
    "mlp_ratio": 2.66667 * 2,
    "no_embed_class": True,
    "reg_tokens": 8,
}
_VIRCHOW = Instructions(swiglu=True, pooling=TOKEN_AND_MEAN)
_H_OPTIMUS = Instructions(
    {"img_size": 224, "init_values": 1e-5, "dynamic_img_size": False},
    preprocessing=_WHOLE_TILE | {"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)},
)
_PUBLISHED = {
    "MahmoodLab/UNI": Instructions(_UNI, preprocessing=_IMAGENET),
    "MahmoodLab/UNI2-h": Instructions(_UNI2, swiglu=True, preprocessing=_IMAGENET),
    "paige-ai/Virchow": _VIRCHOW,
    "paige-ai/Virchow2": _VIRCHOW,
    "bioptimus/H-optimus-0": _H_OPTIMUS,
    "bioptimus/H-optimus-1": _H_OPTIMUS,
    "prov-gigapath/prov-gigapath": Instructions(preprocessing=_IMAGENET | {"crop_pct": 224 / 256}),
    "kaiko-ai/midnight": Instructions(pooling=TOKEN_AND_MEAN),
}


def instructions_for(name: str) -> Instructions:
    """Know a model by its name on the hub, by a folder that is named after it, or by its folder in the hub's cache."""
    parts = [part.casefold() for part in Path(name).parts]
    for repository, instructions in _PUBLISHED.items():
        owner, model = repository.casefold().split("/")
        is_named = parts[-1:] == [model] if Path(name).is_dir() else parts == [owner, model]
        if is_named or f"models--{owner}--{model}" in parts:
            return instructions
    return Instructions()
