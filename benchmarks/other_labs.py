"""What a lung model gets right, gets wrong and declines, on changed and foreign images.

Usage: other_labs.py SHARED_DATA RUN [EVERY]

RUN is from ``coldbelief train lc25000/images.csv --test-fold K``. With EVERY, only one in so many of its test images
is changed. A field that is wider than the training images' is a mosaic of test images of one class. Photographs are
scikit-image's and scikit-learn's.
"""

import io
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import skimage.data
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage.color import hed_from_rgb, lab2rgb, rgb2lab, rgb_from_hed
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


def saved_again(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).resize((256, 256), Image.BILINEAR).save(file, "JPEG", quality=70)
    return np.asarray(Image.open(file))


def with_other_amounts(pixels):
    amounts = np.exp(rng.uniform(-0.4, 0.4, 3))
    densities = -np.log((pixels + 1.0) / 256) @ hed_from_rgb * amounts @ rgb_from_hed
    return np.uint8((256 * np.exp(-densities) - 1).clip(0, 255))


def fifth_glass(pixels):
    painted = np.rot90(pixels, rng.integers(4)).copy()
    painted[: len(painted) // 5] = 243
    return painted


def field_of_view(factor, pixels, pool):
    across, side = int(np.ceil(factor)), round(224 * factor)
    if factor < 1:
        start = (224 - side) // 2
        return pixels[start : start + side, start : start + side]
    rows = [np.hstack([pool[index] for index in row]) for row in rng.integers(len(pool), size=(across, across))]
    return np.vstack(rows)[:side, :side]


SHIFTS = {
    "saved again at another size": saved_again,
    "a fifth glass": fifth_glass,
    "a white border of 20 pixels": lambda pixels: np.pad(pixels, [(20, 20), (20, 20), (0, 0)], constant_values=255),
    "other amounts of each stain": with_other_amounts,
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

run, every = Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 1
model = load(run)


def report(name, images, labels=None):
    probabilities, status = model.assess(images)
    is_ok = status == "ok"
    line = f"{name} ({len(images)}): {np.mean(~is_ok):.1%} declined"
    if labels is not None:
        is_right = model.call(probabilities) == np.asarray(labels)
        line += f", {np.mean(is_ok & is_right):.1%} ok and right, {np.mean(is_ok & ~is_right):.1%} ok and wrong"
    print(line, flush=True)


rows = pd.read_csv(run / "predictions.csv").query("split == 'test'")
images, labels = np.array([read_image(data / "lc25000" / path) for path in rows["path"]]), rows["label"].to_numpy()
report("unchanged", images, labels)
for name, shift in SHIFTS.items():
    report(name, [shift(pixels) for pixels in images[::every]], labels[::every])
pools = {label: images[labels == label] for label in set(labels)}
for factor in (1 / 3, 0.5, 0.7, 1.5, 2, 3, 6):
    step = every if factor < 1 else 2 * every
    fields = [field_of_view(factor, *each) for each in zip(images[::step], map(pools.get, labels[::step]), strict=True)]
    report(f"{factor:.2g} times the field of view", fields, labels[::step])
for (source, organ), others in pd.read_csv(data / "other-labs" / "images.csv").groupby(["source", "organ"]):
    foreign = [read_image(data / "other-labs" / path) for path in others["path"]]
    known = others["label"] if organ == "lung" else None
    report(f"{organ}, {source}", foreign, known)
    report(f"{organ}, {source}, saved again", [saved_again(pixels) for pixels in foreign], known)
for name, pictures in ODD.items():
    report(name, pictures[::every])
