import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.metrics import adjusted_rand_score

from coldbelief.data.copies import copies_of, find_copies, finding, fingerprint
from coldbelief.data.generated import write_tissue
from coldbelief.data.images import read_image


def fingerprints(images):
    return np.stack([fingerprint(np.atleast_3d(np.asarray(image))) for image in images])


def read_table(table):
    return [Image.fromarray(read_image(table.parent / path)) for path in pd.read_csv(table)["path"]]


def recompressed(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=60)
    return Image.open(file)


def captioned(image):
    image = image.copy()
    ImageDraw.Draw(image).text((8, 8), "Ward 7, H&E", fill="black", font_size=14)
    return image


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return read_table(write_tissue(tmp_path_factory.mktemp("large"), n_patients=4, per_patient=2, size=128, seed=1))


CHANGES = {
    "none": lambda image: image,
    "recompressed": recompressed,
    "halved": lambda image: image.reduce(2),
    "grey": lambda image: image.convert("L"),
    "another range": lambda image: np.asarray(image, np.float32) * 40 - 1000,
    "rotated": lambda image: image.rotate(37, Image.Resampling.BICUBIC).crop((19, 19, 109, 109)),
    "cropped off centre": lambda image: image.crop((0, 25, 100, 128)),
    "mirrored, cropped and darker": lambda image: (
        ImageEnhance.Brightness(image).enhance(0.85).transpose(Image.Transpose.TRANSPOSE).crop((20, 0, 128, 100))
    ),
    "stretched": lambda image: image.resize((128, 128), box=(4, 28, 124, 100)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_copies_join_their_originals_and_no_other(originals, change):
    clusters = find_copies(fingerprints([*originals, *map(CHANGES[change], originals)]))
    n, copied = len(originals), clusters[len(originals) :]
    assert clusters[:n].tolist() == list(range(n))
    assert ((copied == np.arange(n)) | (copied >= n)).all()
    # One image has only the finest detail, and too few of its spots survive the zoom that comes with a rotation.
    assert (copied >= n).sum() <= (change == "rotated")


@pytest.mark.parametrize(
    "change",
    [captioned, lambda image: image.rotate(30), lambda image: image.crop((0, -32, 128, 160))],
    ids=["caption", "black corners", "black bars"],
)
def test_what_is_added_to_every_image_joins_none(originals, change):
    assert len(set(find_copies(fingerprints(map(change, originals))))) == len(originals)


def test_small_images_stay_apart_and_their_turned_copies_are_found(tissue):
    images = read_table(tissue)
    turned = [image.transpose(number % 7) for number, image in enumerate(images)]
    assert find_copies(fingerprints(images + turned)).tolist() == 2 * list(range(len(images)))


def test_only_copies_of_known_images_are_flagged(originals):
    known, unknown = originals[:12], originals[12:]
    new = [*map(CHANGES["rotated"], known[:4]), known[5], *unknown, *map(recompressed, unknown)]
    new, known = fingerprints(new), fingerprints(known)
    assert copies_of(new, known).tolist() == [True] * 5 + [False] * 24
    assert not copies_of(new, known[:0]).any()
    assert copies_of(new[:0], known).shape == find_copies(new[:0]).shape == (0,)


def test_blank_and_tiny_images_are_copies_only_when_equal(rng):
    images = [np.full((40, 40, 3), level, np.uint8) for level in (0, 255)] + list(rng.random((300, 2, 2, 1), "f"))
    assert find_copies(fingerprints(images + images)).tolist() == 2 * list(range(302))


def test_the_pairs_compared_are_a_fixed_number_for_each_image(rng, monkeypatch):
    compared, line_up = [], finding.spots_line_up
    monkeypatch.setattr(finding, "spots_line_up", lambda a, b: compared.append(len(a)) or line_up(a, b))
    distinct = fingerprints(rng.random((200, 32, 32, 1), "f"))
    clusters = find_copies(np.r_[distinct, distinct[[0] * 3000]])
    assert clusters.tolist() == list(range(200)) + [0] * 3000
    assert 0 < sum(compared) <= 10 * 200


@pytest.mark.filterwarnings("error")
@given(st.data(), st.tuples(st.sampled_from([1, 8, 9, 50, 700]), st.integers(1, 40), st.sampled_from([1, 3])))
def test_any_pixels_give_one_size_of_record_that_matches_itself(data, shape):
    pixels = data.draw(arrays(np.uint8, shape) | arrays(np.float32, shape, elements=st.floats(-1e6, 1e6, width=32)))
    other = np.random.default_rng(0).random((30, 30, 3), "f")
    records = fingerprints([pixels, other, np.asfortranarray(pixels)])
    assert records.dtype == np.uint8 and records.shape[1] < 4096
    assert find_copies(records).tolist() == [0, 1, 0]


def test_the_photographs_of_lc25000_are_recovered(shared_data):
    table = pd.read_csv(shared_data / "lc25000" / "images.csv").query("fold == 0")
    clusters = find_copies(fingerprints(read_image(shared_data / "lc25000" / path) for path in table["path"]))
    assert (table.assign(cluster=clusters).groupby("group")["cluster"].nunique() == 1).mean() > 0.98
    assert adjusted_rand_score(table["group"], clusters) > 0.97
