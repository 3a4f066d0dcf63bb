import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from slide_files import layout, mosaic, write_slide

from coldbelief.errors import ColdbeliefError
from coldbelief.imaging import encoders
from coldbelief.imaging.encoders.backbone import FIRST_TOKEN
from coldbelief.imaging.encoders.digests import weights_digest
from coldbelief.imaging.tile_cache import digest_of

transformers = pytest.importorskip("transformers")
QUICK = ["--layers", 8, "--sampler", "cd", "--pretrain-updates", 5, "--epochs", 4]


def write_encoder(folder, kind="vit", seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    if kind == "vit":
        model = transformers.ViTModel(transformers.ViTConfig(image_size=24, patch_size=4, **sizes))
    else:
        model = transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        )
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 24}, "image_mean": [0.4, 0.5, 0.6]}')
    return folder


def test_an_encoder_feeds_a_stack_and_its_weights_must_stay_the_same(cli, tissue, tmp_path, rng):
    folder, run = write_encoder(tmp_path / "encoder"), tmp_path / "run"
    cli("train", tissue, "--out", run, "--encoder", folder, "--mpp", 4, *QUICK)
    metrics = json.loads((run / "metrics.json").read_text())
    assert [layer["sampler"] for layer in metrics["pretraining"]] == ["cd"]
    assert metrics["test"]["auc"] > 0.6 and list(metrics["baselines"]) == ["linear_probe"]
    cli("predict", run, tissue, "--out", tmp_path / "out.csv")
    trained, again = (pd.read_csv(path) for path in (run / "predictions.csv", tmp_path / "out.csv"))
    known = again["status"] == "ok"
    assert known.mean() > 0.9
    np.testing.assert_allclose(again.filter(like="p_")[known], trained.filter(like="p_")[known], rtol=1e-6)
    slide = write_slide(tmp_path / "a.tif", mosaic(layout(0, rng, 3), rng))
    cli("predict", run, slide, "--out", tmp_path / "out.csv", "--heatmaps", tmp_path)
    assert (tmp_path / "a.heatmap.png").exists()

    write_encoder(folder, seed=1)
    encoders.encoder._last_encoder.cache_clear()
    slide = write_slide(tmp_path / "a.tif", mosaic(layout(0, rng, 3), rng))
    assert "not those that this model" in cli("predict", run, slide, "--out", tmp_path / "out.csv", status=2)


@pytest.mark.parametrize(("kind", "n_features"), [("vit", 48), ("resnet", 24)])
def test_a_long_image_is_the_mean_of_the_squares_that_cover_it(kind, n_features, tmp_path, rng):
    encoder, image = encoders.Encoder(str(write_encoder(tmp_path, kind))), rng.random((24, 48, 3), np.float32)
    whole, left, right = encoder.describe([image, image[:, :24], image[:, 24:]])
    np.testing.assert_allclose(whole, (left + right) / 2, atol=1e-5)
    assert (len(whole), encoder.n_embedding) == (n_features, 16)


def test_neither_a_models_own_code_nor_a_pickle_is_run(tmp_path):
    folder = write_encoder(tmp_path / "code")
    pickled = shutil.copytree(folder, tmp_path / "pickled")
    (pickled / "model.safetensors").unlink()
    torch.save({}, pickled / "pytorch_model.bin")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    for each in (folder, pickled):
        with pytest.raises(ColdbeliefError, match="cannot be loaded"):
            encoders.Encoder(str(each))
    assert not (tmp_path / "ran").exists()


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VISION = SIZES | {"image_size": 24, "patch_size": 4}


def saved(model, folder):
    """Save a model with distinct weights and no normalisation, and return it."""
    torch.manual_seed(0)
    for weights in model.parameters():
        weights.data += 0.05 * torch.randn_like(weights)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 24, "do_normalize": false}')
    return model.eval()


def swin():
    config = transformers.SwinConfig(image_size=24, embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=3)
    return transformers.SwinModel(config)


INTENDED = {
    "swin": (swin, lambda model, pixels: model(pixels).pooler_output),
    "siglip": (
        lambda: transformers.SiglipModel(transformers.SiglipConfig(vision_config=VISION, text_config=SIZES)),
        lambda model, pixels: model.vision_model(pixels).pooler_output,
    ),
    "clip": (
        lambda: transformers.CLIPModel(transformers.CLIPConfig(vision_config=VISION, text_config=SIZES)),
        lambda model, pixels: model.visual_projection(model.vision_model(pixels).pooler_output),
    ),
    "classifier": (
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        lambda model, pixels: model.vit(pixels).last_hidden_state[:, 0],
    ),
    "mae": (
        lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION)),
        lambda model, pixels: model.config.update({"mask_ratio": 0.0}) or model(pixels).last_hidden_state[:, 0],
    ),
    "midnight": (
        lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VISION)),
        lambda model, pixels: torch.cat([(tokens := model(pixels)[0])[:, 0], tokens[:, 1:].mean(1)], 1),
    ),
}


@pytest.mark.parametrize("name", INTENDED)
def test_the_embedding_is_the_one_that_the_authors_intend_on_every_call(name, tmp_path, rng):
    make, embed = INTENDED[name]
    model, image = saved(make(), tmp_path / name), rng.random((24, 24, 3), np.float32)
    encoder = encoders.Encoder(str(tmp_path / name))
    expected = embed(model, torch.from_numpy(image).permute(2, 0, 1)[None]).detach().numpy()
    np.testing.assert_allclose(encoder.describe([image])[:, : encoder.n_embedding], expected, atol=1e-4)
    again = encoders.Encoder(str(tmp_path / name))
    assert again.digest == encoder.digest and (again.describe([image]) == encoder.describe([image])).all()


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    saved(transformers.Dinov2Model(transformers.Dinov2Config(**VISION)), tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for changed, message in [
        ({f"backbone.{name}": tensor for name, tensor in weights.items()}, "lacks the weights"),
        (weights | {"layernorm.weight": torch.ones(3)}, "lacks the weights layernorm.weight"),
        (weights | {"embeddings.register_tokens": torch.ones(1, 4, 16)}, "no place for .*register_tokens"),
    ]:
        save_file({name: each.clone() for name, each in changed.items()}, tmp_path / "model.safetensors")
        with pytest.raises(ColdbeliefError, match=message):
            encoders.Encoder(str(tmp_path))


def test_a_model_of_format_1_keeps_its_hash_and_its_pooling(tmp_path, rng):
    weights = saved(transformers.ViTModel(transformers.ViTConfig(**VISION)), tmp_path / "vit").state_dict()
    # This is the order of transformers 5.0.
    blocks = [name for name in weights if "layer" in name.split(".")[0] + name.split(".")[1] and name.count(".") > 1]
    blocks.sort(key=lambda name: (next(part for part in name.split(".") if part.isdigit()), "layernorm" in name))
    names = [
        *(name for name in weights if name.startswith("embeddings")),
        *blocks,
        "layernorm.weight",
        "layernorm.bias",
    ]
    encoder = encoders.Encoder(str(tmp_path / "vit"), FIRST_TOKEN)
    assert encoder.has_digest(f"{digest_of({name: weights[name] for name in names})} 24 0.0 1.0")
    assert not encoder.has_digest(f"{digest_of({name: weights[name] + 1 for name in names})} 24 0.0 1.0")

    model, image = saved(swin(), tmp_path / "swin"), rng.random((24, 24, 3), np.float32)
    corner = model(torch.from_numpy(image).permute(2, 0, 1)[None]).last_hidden_state[0, 0].detach()
    features = encoders.Encoder(str(tmp_path / "swin"), FIRST_TOKEN).describe([image])[0]
    np.testing.assert_allclose(features[:16], corner, atol=1e-4)


def test_the_hash_ignores_the_names_and_order_of_weights():
    first, second = torch.nn.Linear(2, 3), torch.nn.Linear(3, 2)
    digest = weights_digest(torch.nn.Sequential(first, second))
    assert digest == weights_digest(torch.nn.ModuleDict({"b": second, "a": first})) != weights_digest(first)


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError

    def refuse(*arguments):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(ColdbeliefError, match=r"huggingface.co/MahmoodLab/UNI, .*hf auth login"):
        encoders.Encoder("hf-hub:MahmoodLab/UNI")
