"""Encoders that timm implements, as shrunken models with random weights. These tests need the extra ``timm``."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from coldbelief.errors import ColdbeliefError
from coldbelief.imaging.encoders import Encoder

timm = pytest.importorskip("timm")
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
SMALL = {"embed_dim": 48, "depth": 2, "num_heads": 2}
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
H_OPTIMUS = {"mean": [0.707223, 0.578729, 0.703617], "std": [0.211883, 0.230117, 0.177517]}
VIRCHOW = {"img_size": 224, "init_values": 1e-5, "num_classes": 0, "mlp_ratio": 5.3375, "global_pool": ""}


def write_model(folder, architecture, configured, asked, crop_pct=1.0, **preprocessing):
    """``configured`` arguments are in the model's own file, and ``asked`` ones only in its authors' instructions."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, **configured, **asked).eval()
    for weights in model.parameters():
        weights.data += 0.05 * torch.randn_like(weights)
    settings = model.pretrained_cfg | IMAGENET | {"input_size": [3, 224, 224], "crop_pct": crop_pct} | preprocessing
    settings = {name: settings[name] for name in ("mean", "std", "input_size", "crop_pct", "classifier")}
    folder.mkdir()
    config = {"architecture": architecture, "model_args": configured, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return model


def embeddings(folder, mean, std, rng):
    """Return an encoder's embedding of an image, and the pixels that its authors' transform gives for it."""
    encoder = Encoder(str(folder))
    image = rng.integers(256, size=(encoder.size, encoder.size, 3), dtype=np.uint8)
    transform = timm.data.create_transform(224, mean=mean, std=std, crop_pct=224 / (encoder.size + 0.01))
    return encoder.describe([image / np.float32(255)])[:, : encoder.n_embedding], transform(Image.fromarray(image))[
        None
    ]


@pytest.mark.parametrize(
    ("name", "architecture", "configured", "asked", "colours"),
    [
        ("UNI", "vit_large_patch16_224", SMALL, {"init_values": 1e-5}, IMAGENET),
        ("H-optimus-0", "vit_giant_patch14_reg4_dinov2", SMALL, {"img_size": 224, "init_values": 1e-5}, H_OPTIMUS),
        ("prov-gigapath", "vit_giant_patch14_dinov2", SMALL | {"img_size": 224, "patch_size": 16}, {}, IMAGENET),
        ("resnet", "resnet10t", {}, {}, IMAGENET),
        ("convnext", "convnext_atto", {}, {}, IMAGENET),
        ("swin", "swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": [1, 1, 1, 1]}, {}, IMAGENET),
        ("siglip", "vit_base_patch16_siglip_224", SMALL, {}, IMAGENET),
    ],
)
def test_the_embedding_is_what_the_model_gives_its_classifier(
    name, architecture, configured, asked, colours, tmp_path, rng
):
    model = write_model(tmp_path / name, architecture, configured, asked, crop_pct=0.95)
    found, pixels = embeddings(tmp_path / name, rng=rng, **colours)
    expected = model.forward_head(model.forward_features(pixels), pre_logits=True)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-3)
    assert Encoder(str(tmp_path / name)).size == {"UNI": 224, "H-optimus-0": 224, "prov-gigapath": 256}.get(name, 235)


@pytest.mark.parametrize(("name", "n_registers"), [("Virchow", 0), ("Virchow2", 4)])
def test_virchow_joins_its_class_token_with_the_mean_of_its_patches(name, n_registers, tmp_path, rng):
    model = write_model(tmp_path / name, "vit_huge_patch14_224", VIRCHOW | SMALL | {"reg_tokens": n_registers}, SWIGLU)
    found, pixels = embeddings(tmp_path / name, rng=rng, **IMAGENET)
    tokens = model(pixels).detach()
    np.testing.assert_allclose(found, torch.cat([tokens[:, 0], tokens[:, 1 + n_registers :].mean(1)], 1), atol=1e-3)


def test_weights_that_the_architecture_lacks_or_ignores_are_refused(tmp_path):
    weights = write_model(tmp_path / "scaled", "vit_tiny_patch16_224", SMALL, {"init_values": 1e-5}).state_dict()
    with pytest.raises(ColdbeliefError, match=r"no place for the weights blocks.0.ls1.gamma"):
        Encoder(str(tmp_path / "scaled"))
    save_file(
        {name: each for name, each in weights.items() if "blocks.1" not in name}, tmp_path / "scaled/model.safetensors"
    )
    with pytest.raises(ColdbeliefError, match=r"lacks the weights blocks.1"):
        Encoder(str(tmp_path / "scaled"))
