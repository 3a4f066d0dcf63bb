"""Accuracy under other stains, and what counts as unfamiliar. Usage: stains.py SHARED_DATA RUN...

Each RUN is from ``coldbelief train lc25000/images.csv --test-fold K``. Training changes stains in optical density;
no shift here does. An image that gets no diagnosis counts as wrong. Photographs are scikit-image's and scikit-learn's.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import skimage.data
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.color import lab2rgb, rgb2lab
from sklearn.datasets import load_sample_images

from coldbelief import load
from coldbelief.data.images import read_image

warnings.filterwarnings("ignore", "Conversion from CIE-LAB")
data, rng = Path(sys.argv[1]), np.random.default_rng(0)
OTHER_LABORATORY = rgb2lab(read_image(data / "image-encodings" / "tcga-lung-rgba.png")).reshape(-1, 3)


def in_hsv(pixels, hue, saturation, value):
    changed = np.asarray(Image.fromarray(pixels).convert("HSV")) * np.float32([1, saturation, value])
    changed[..., 0] = (changed[..., 0] + 255 * hue / 360) % 256
    return np.asarray(Image.frombytes("HSV", pixels.shape[1::-1], np.uint8(changed.clip(0, 255))).convert("RGB"))


def as_elsewhere(pixels):
    lab = rgb2lab(np.float32(pixels / 255))
    standard = (lab - lab.mean((0, 1))) / lab.std((0, 1))
    return np.uint8(255 * lab2rgb(np.float32(standard * OTHER_LABORATORY.std(0) + OTHER_LABORATORY.mean(0))))


def square(pixels, share=1.0):
    side = int(min(pixels.shape[:2]) * share)
    top, left = (rng.integers(extent - side + 1) for extent in pixels.shape[:2])
    return np.asarray(Image.fromarray(pixels[top : top + side, left : left + side]).convert("RGB").resize((224, 224)))


SHIFTS = {
    "unchanged": lambda pixels: pixels,
    "hue +18 degrees, 30% paler": lambda pixels: in_hsv(pixels, 18, 0.7, 1),
    "hue -18 degrees, 30% stronger, darker": lambda pixels: in_hsv(pixels, -18, 1.3, 0.9),
    "colours of a TCGA image, in Lab": as_elsewhere,
}
NAMES = "astronaut brick camera chelsea coffee coins grass gravel hubble_deep_field moon page retina rocket text"
photographs = [getattr(skimage.data, name)() for name in NAMES.split()] + load_sample_images().images
noise = rng.normal(size=(60, 224, 224, 3))
ODD = {
    "photographs": [square(pixels, share) for pixels in photographs for share in (1, 0.8, 0.6, 0.5, 0.4)],
    "CT": [square(patch) for patch in np.load(data / "luna16" / "patches.npz")["images"][::80]],
    "noise": [
        np.uint8(pixels.clip(0, 255))
        for pixels in (
            *rng.uniform(0, 255, (20, 224, 224, 3)),
            *(30 * noise[:20] + [190, 140, 200]),
            *(150 * gaussian_filter(noise[20:40], (0, 1.5, 1.5, 0)) + [190, 140, 200]),
        )
    ],
    "blank": [np.uint8((rng.uniform(225, 250) + 2 * pixels).clip(0, 255)) for pixels in noise[40:]],
}

right, declined = {name: [] for name in SHIFTS}, {name: [] for name in [*SHIFTS, *ODD]}
for run in map(Path, sys.argv[2:]):
    model, rows = load(run), pd.read_csv(run / "predictions.csv").query("split == 'test'")
    images = [read_image(data / "lc25000" / path) for path in rows["path"]]
    for name, shift in SHIFTS.items():
        probabilities, status = model.assess([shift(pixels) for pixels in images])
        right[name] += list((model.classes_[probabilities.argmax(axis=1)] == rows["label"]) & (status == "ok"))
        declined[name] += list(status != "ok")
    for name, pictures in ODD.items():
        declined[name] += list(model.assess(pictures)[1] != "ok")
for name, flags in declined.items():
    accuracy = f"{np.mean(right[name]):.1%} right, " if name in right else ""
    print(f"{name}: {accuracy}{np.mean(flags):.1%} of {len(flags)} without a diagnosis")
