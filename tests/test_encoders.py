import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from slide_files import layout, mosaic, write_slide

from coldbelief.errors import ColdbeliefError
from coldbelief.imaging import encoders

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
    encoders._last_encoder.cache_clear()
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
