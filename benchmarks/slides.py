"""Slides assembled from LC25000 images. Usage: slides.py CHECK images.csv FOLDER [RUN]

speed   tiles a second from file to prediction by RUN, against OpenSlide with DINOv2-small
read    finding the tissue and reading its tiles; set PEER_PYTHON to an interpreter that has LazySlide
memory  peak memory of predicting a slide of 50,000 x 50,000 pixels by RUN, with its heat map
ome     the same for an OME-TIFF, whose levels are in sub-IFDs
weak    training on slide labels alone, where 5% of a cancer slide is tumour
"""

import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import openslide
import pandas as pd
import tifffile
from common import command, timed
from PIL import Image
from sklearn.metrics import roc_auc_score

from coldbelief.data.slides import Slide

SIDE, MPP = 224, 0.5
check, table, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
rows, rng = pd.read_csv(table), np.random.default_rng(0)
folder.mkdir(exist_ok=True)
os.environ["COLDBELIEF_CACHE"] = (cache := tempfile.TemporaryDirectory()).name


def write_slide(path, grid):
    """``grid`` holds rows of the table, or -1 for glass. The levels are 1, 4 and 16, in JPEG tiles of 256 pixels."""
    used, places = np.unique(grid, return_inverse=True)
    glass = Image.new("RGB", (SIDE, SIDE), (243, 243, 243))
    images = [glass if row < 0 else Image.open(table.parent / rows["path"][row]) for row in used]

    def encoded(stock, extent):
        for top in range(0, extent, 256):
            for left in range(0, extent, 256):
                side, content = stock.shape[1], io.BytesIO()
                part = places[top // side : (top + 255) // side + 1, left // side : (left + 255) // side + 1]
                block = stock[part].swapaxes(1, 2).reshape(len(part) * side, -1, 3)
                box = left % side, top % side, left % side + 256, top % side + 256
                Image.fromarray(block).crop(box).save(content, "JPEG", quality=85)
                yield content.getvalue()

    is_ome = path.name.endswith(".ome.tif")
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for step in (1, 4, 16):
            stock, extent = np.stack([image.reduce(step) for image in images]), len(grid) * SIDE // step
            layout = {"metadata": None}
            if is_ome and step == 1:
                layout = {"subifds": 2, "metadata": {"PhysicalSizeX": MPP, "PhysicalSizeY": MPP}}
            file.write(
                encoded(stock, extent), shape=(extent, extent, 3), dtype="uint8", tile=(256, 256), compression="jpeg",
                photometric="ycbcr", subsampling=(2, 2), subfiletype=int(step > 1), **layout,
                resolution=(1e4 / MPP / step,) * 2, resolutionunit="CENTIMETER",
            )  # fmt: skip
    return path


def round_section(n_across, share):
    path = folder / f"section-{n_across}{'.ome' if check == 'ome' else ''}.tif"
    down, across = (np.indices((n_across, n_across)) + 0.5) / n_across - 0.5
    inside = np.pi * (down**2 + across**2) < share
    grid = np.where(inside, rng.choice(rows.index[:: len(rows) // 200], inside.shape), -1)
    return path if path.exists() else write_slide(path, grid)


def speed():
    import torch
    from transformers import AutoModel

    from coldbelief import load

    path, model = round_section(64, 0.5), load(sys.argv[4])
    ours, mapped = timed(model.map_tiles, Slide(path))
    dino, slide, corners = AutoModel.from_pretrained("facebook/dinov2-small"), openslide.OpenSlide(path), mapped.corners

    @torch.inference_mode()
    def peer(chosen):
        for batch in chosen.reshape(-1, 8, 2).tolist():
            tiles = np.stack([slide.read_region(corner, 0, (SIDE, SIDE)).convert("RGB") for corner in batch])
            dino(torch.tensor(tiles).permute(0, 3, 1, 2) / 255)

    peer(corners[:8])
    own, theirs = len(corners) / ours, 96 / timed(peer, corners[8:104])[0]
    print(f"{own / theirs:.1f}x: {own:.0f} tiles a second over {len(corners)}, against {theirs:.1f}")


LAZYSLIDE = """
import sys, time, lazyslide, wsidata
for _ in range(2):
    started = time.perf_counter()
    slide = wsidata.open_wsi(sys.argv[1], reader="openslide")
    lazyslide.pp.find_tissues(slide)
    lazyslide.pp.tile_tissues(slide, 256, mpp=0.5)
    count = sum(1 for tile in slide.iter.tile_images("tiles"))
print(count, time.perf_counter() - started)
"""


def read():
    path = round_section(64, 0.5)
    for _ in range(2):
        seconds, count = timed(lambda: sum(1 for _ in Slide(path).tiles(128, 256)))
    peer = subprocess.run([os.environ["PEER_PYTHON"], "-c", LAZYSLIDE, path], stdout=subprocess.PIPE, check=True)
    peer_count, peer_seconds = map(float, peer.stdout.split()[-2:])
    own, theirs = count / seconds, peer_count / peer_seconds
    print(f"{own / theirs:.2f}x LazySlide: {own:.0f} tiles a second over {count}, against {theirs:.0f}")


def memory():
    path = round_section(224, 0.2)
    seconds, peak = command("predict", sys.argv[4], path, "--out", folder / "large.csv", "--heatmaps", folder)
    print(f"{224 * SIDE} pixels a side: {seconds:.0f} s, {peak:.2f} GB")


def weak():
    """Slides for training, validation and testing come from different folds, so no group is on two sides."""
    slides, tumours = [], {}
    for part, folds in {"train": [1, 2, 3], "validation": [4], "test": [0]}.items():
        own = rows[rows["fold"].isin(folds)]
        for number in range({"train": 40, "validation": 10, "test": 30}[part]):
            name, is_cancer = f"{part}{number}", number % 2
            benign = own[own["group"].isin(rng.choice(own["group"][own["label"] == "benign"].unique(), 12))]
            cancer = own[own["group"] == rng.choice(own["group"][own["label"] != "benign"].unique())]
            tumours[name] = rng.permutation(np.arange(100) < 5 * is_cancer).reshape(10, 10)
            grid = np.where(tumours[name], rng.choice(cancer.index, (10, 10)), rng.choice(benign.index, (10, 10)))
            write_slide(folder / f"{name}.tif", np.pad(grid, 1, constant_values=-1))
            slides.append((f"{name}.tif", ["benign", "cancer"][is_cancer], name, part))
    pd.DataFrame(slides, columns=["path", "label", "patient", "split"]).to_csv(folder / "slides.csv", index=False)
    seconds, _ = command("train", folder / "slides.csv", "--out", folder / "run")
    maps = ["--where", "split=test", "--where", "label=cancer", "--heatmaps", folder / "maps"]
    command("predict", folder / "run", folder / "slides.csv", "--out", folder / "test.csv", *maps)
    shares, heats, on_tumour = [], [], []
    for path in sorted((folder / "maps").glob("*.geojson")):
        mask = np.pad(tumours[path.name.split(".")[0]], 1).repeat(SIDE, 0).repeat(SIDE, 1)
        for tile in json.loads(path.read_text())["features"]:
            (left, top), _, (right, bottom), *_ = tile["geometry"]["coordinates"][0]
            shares.append(mask[top:bottom, left:right].mean())
            heats.append(tile["properties"]["measurements"].get("heat", 0))
            on_tumour += [shares[-1] > 0] * (tile["properties"].get("name") == "top1")
    shares, metrics = np.array(shares), json.loads((folder / "run" / "metrics.json").read_text())
    clear = (shares == 0) | (shares > 0.5)
    for name, scores in {"model": metrics["test"], **metrics["baselines"]}.items():
        print(f"{name}: accuracy {scores['accuracy']:.3f}, AUC {scores['auc']:.3f}")
    auc = roc_auc_score(shares[clear] > 0, np.array(heats)[clear])
    print(f"Heat on tiles that are mostly tumour against none: AUC {auc:.3f}")
    print(
        f"The hottest tile holds tumour in {sum(on_tumour)} of {len(on_tumour)} slides. Training took {seconds:.0f} s."
    )


{"speed": speed, "read": read, "memory": memory, "ome": memory, "weak": weak}[check]()
