"""Images, slides and scans as scanners and converters write them, and caches as a crash leaves them."""

import nibabel
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scans import chest, write_series

from coldbelief.data import ct
from coldbelief.data.images import find_images, read_image
from coldbelief.data.pyramids import read_header
from coldbelief.data.slides import Slide
from coldbelief.errors import InputError
from coldbelief.imaging.tile_cache import cached, read_entry
from coldbelief.inference.trials import TrialRunner

PIXELS = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)
LAYOUTS = {
    "interleaved": ("YXS", {"photometric": "rgb"}),
    "planes": ("SYX", {"photometric": "rgb", "planarconfig": "separate"}),
    "pages": ("CYX", {"photometric": "minisblack"}),
}


def write_ome(path, layout="interleaved", n_levels=2, sizes=(0.25, 0.25), unit="µm", tile=(64, 64)):
    axes, options = LAYOUTS[layout]
    metadata = {"axes": axes, "PhysicalSizeX": sizes[0], "PhysicalSizeY": sizes[1]}
    metadata |= {"PhysicalSizeXUnit": unit, "PhysicalSizeYUnit": unit}
    with tifffile.TiffWriter(path, ome=True, byteorder=">") as file:
        for level in range(n_levels):
            pixels = PIXELS[:: 2**level, :: 2**level].transpose((0, 1, 2) if axes == "YXS" else (2, 0, 1))
            more = {"subfiletype": 1} if level else {"subifds": n_levels - 1, "metadata": metadata, "tile": tile}
            file.write(pixels, compression="lzw", rowsperstrip=16, **options, **more)
        file.write(PIXELS[:99, :99], photometric="rgb", metadata={"Name": "label"})
    return path


@pytest.fixture(scope="module", params=LAYOUTS)
def pyramid(request, tmp_path_factory):
    return Slide(write_ome(tmp_path_factory.mktemp("ome") / "a.ome.tif", request.param), default_mpp=0.5).open()


@given(st.integers(0, 160), st.integers(0, 110), st.integers(0, 1), st.integers(1, 150), st.integers(1, 150))
def test_any_region_of_an_ome_pyramid_is_its_pixels(pyramid, x, y, level, width, height):
    assert (pyramid.mpp, pyramid.size, pyramid.downsamples) == (0.25, (300, 200), (1, 2))
    padded = np.pad(PIXELS, ((0, 400), (0, 400), (0, 0)), constant_values=255)
    expected = padded[2 * y :: 2**level, 2 * x :: 2**level][:height, :width]
    np.testing.assert_array_equal(pyramid.read(2 * x, 2 * y, level, width, height), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_ome_file_is_a_plain_image_with_its_own_scale(tmp_path, layout):
    path = write_ome(tmp_path / "a.ome.tif", layout, n_levels=1, sizes=(250, 250), unit="nm", tile=None)
    assert read_header(path) == ((300, 200), 0.25, False, True)
    np.testing.assert_array_equal(read_image(path), PIXELS)


@pytest.mark.parametrize(("unit", "count"), [("um", 4), ("micron", 4), ("\\u00B5m", 4), ("mm", 4000)])
def test_imagej_records_its_scale(tmp_path, unit, count):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, imagej=True, resolution=(count, count), metadata={"unit": unit})
    assert Slide(tmp_path / "a.tif", default_mpp=0.5).open().mpp == pytest.approx(0.25)


def test_qupaths_export_is_read(shared_data):
    path = shared_data / "slides" / "OS-1-detail.ome.tif"
    assert read_header(path).mpp == pytest.approx(0.227, abs=1e-3)
    np.testing.assert_array_equal(read_image(path), tifffile.imread(path))


@pytest.mark.parametrize("n_levels", [1, 2])
def test_oblong_pixels_are_made_square(tmp_path, n_levels):
    slide = Slide(write_ome(tmp_path / "a.ome.tif", n_levels=n_levels, sizes=(4, 2))).open()
    assert (slide.mpp, slide.size, slide.stretch) == (2, (600, 200), (2, 1))
    expected = np.asarray(Image.fromarray(PIXELS).resize((600, 200), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(slide.read(100, 50, 0, 80, 80)[:, 2:-2], expected[50:130, 102:178])


def test_a_slide_is_known_by_its_content(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as file:
        for level in range(2):
            scale = {"resolution": (2500 / 2**level, 5000 / 2**level), "resolutionunit": "CENTIMETER"}
            file.write(PIXELS[:: 2**level, :: 2**level], tile=(64, 64), subfiletype=level, metadata=None, **scale)
    scanner = b'<iScan Magnification="20" ScanRes="0.5"/>'
    with tifffile.TiffWriter(tmp_path / "b.tif") as file:
        label = {"description": "Label Image", "extratags": [(700, "B", len(scanner), scanner)]}
        file.write(PIXELS[:40, :40], metadata=None, **label)
        file.write(PIXELS, tile=(64, 64), metadata=None, description="level=0 mag=20 quality=90")
    Image.fromarray(PIXELS).save(tmp_path / "c", "PNG")
    (tmp_path / "notes.bin").write_bytes(bytes(300))
    assert openslide.OpenSlide.detect_format(tmp_path / "b.tif") == "ventana"
    slides = [Slide(path, default_mpp=9).open() for path in find_images(tmp_path)]
    assert [(slide.mpp, slide.size) for slide in slides] == [(2, (600, 200)), (0.5, (300, 200)), (9, (300, 200))]
    np.testing.assert_array_equal(slides[1].read(0, 0, 0, 300, 200), PIXELS)


def test_ome_files_that_cannot_be_one_slide_say_why(tmp_path):
    tifffile.imwrite(tmp_path / "stack.ome.tif", np.zeros((5, 16, 2100), np.uint16), tile=(16, 16))
    with tifffile.TiffWriter(tmp_path / "scenes.ome.tif") as file:
        for _ in range(2):
            file.write(np.zeros((16, 2100, 3), np.uint8), tile=(16, 16))
    whole = write_ome(tmp_path / "holed.ome.tif").read_bytes()
    (tmp_path / "holed.ome.tif").write_bytes(whole[:2000] + bytes(50_000) + whole[52_000:])
    for name, cause in {"stack": "8-bit RGB", "scenes": "several images", "holed": "damaged"}.items():
        with pytest.raises(InputError, match=f"{name}.ome.tif.*{cause}"):
            Slide(tmp_path / f"{name}.ome.tif", 1).open().read(0, 0, 0, 300, 200)


def test_folders_that_link_to_each_other_are_listed_once_under_their_own_names(tmp_path):
    for name, other in ("ab", "ba"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name / f"{name}.png")
        (tmp_path / name / "link").symlink_to(tmp_path / other)
    assert find_images(tmp_path) == [tmp_path / "a/a.png", tmp_path / "b/b.png"]
    assert find_images(tmp_path / "a") == [tmp_path / "a/a.png", tmp_path / "a/link/b.png"]


@pytest.fixture(scope="module")
def scan():
    return chest(shape=(6, 40, 50), spacing=(2.5, 6, 6))


@pytest.mark.parametrize("has_qform", [True, False])
@pytest.mark.parametrize("form", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_a_nifti_keeps_the_shear_of_a_tilted_gantry(tmp_path, scan, form, has_qform):
    tilted = scan.affine.copy()
    tilted[1:3, 1] = 6 * np.cos(np.radians(15)), 6 * np.sin(np.radians(15))
    image = form((scan.hu.T + 2048).astype(np.uint16), np.diag([-1, -1, 1, 1]) @ tilted[:, [2, 1, 0, 3]])
    image.set_sform(image.affine, 1)
    image.set_qform(image.affine, int(has_qform), update_affine=False)
    image.header.set_slope_inter(1, -2048)
    image.to_filename(tmp_path / "a.nii.gz")
    found = ct.find_scans(tmp_path)[0].read()
    np.testing.assert_allclose(found.affine, tilted, atol=1e-3)
    np.testing.assert_array_equal(found.hu, scan.hu)


@pytest.mark.parametrize(("suffix", "spacing"), [(".img", "2.5"), (".dcm", "0"), (".v2", "0.000"), ("", "-2.5")])
def test_dicom_slices_are_known_by_content_and_spaced_by_position(tmp_path, scan, suffix, spacing):
    write_series(tmp_path, scan, suffix=suffix, tags={0x00180088: ("DS", spacing)})
    found = ct.find_scans(tmp_path)[0].read()
    np.testing.assert_allclose(found.affine, scan.affine)
    np.testing.assert_array_equal(found.hu, scan.hu)


DAMAGE = {
    "emptied": lambda content: b"",
    "zeroed": lambda content: content[:-100] + bytes(100),
    "cut": lambda content: content[:-20],
    "one digit": lambda content: content.replace(b"7", b"8", 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_entry_or_progress_file_is_made_again(tmp_path, damage):
    computed = []

    def compute(*trial):
        computed.append(trial)
        return {"values": [ord("7"), 7] * 100}

    def both():
        entry = cached(damage.encode(), "model", lambda: {"values": np.array(compute()["values"])})
        (outcome,) = TrialRunner(compute, "", tmp_path, spreads=False).run("Trying", [1])
        assert read_entry(entry)["values"].tolist() == outcome["values"] == [ord("7"), 7] * 100
        return entry, *tmp_path.iterdir()

    paths = both()
    assert both() == paths and len(computed) == 2
    for path in paths:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    both()
    assert len(computed) == 4
