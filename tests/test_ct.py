import gzip
import io
import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

sitk = pytest.importorskip("SimpleITK")

from scans import (  # noqa: E402
    DATE,
    FREE,
    ON_WALL,
    PATIENT_ID,
    PATIENT_NAME,
    UID,
    BlobFinder,
    as_image,
    chest,
    write_series,
    write_slice,
    write_volume,
)

from coldbelief import ConvDBNClassifier  # noqa: E402
from coldbelief.data import ct  # noqa: E402
from coldbelief.data.ct import volumes  # noqa: E402
from coldbelief.data.ct.lungs import find_lungs  # noqa: E402
from coldbelief.data.tables.reading import read_table  # noqa: E402
from coldbelief.errors import InputError  # noqa: E402
from coldbelief.needs import Needs  # noqa: E402
from coldbelief.report.nodule_pictures import draw_hit  # noqa: E402
from coldbelief.studies.nodules import find_nodules  # noqa: E402

XYZ = ["coordX", "coordY", "coordZ"]
REAL_NODULE = (56.208, 86.343, -115.868)


@pytest.fixture(scope="module")
def body():
    return chest()


@pytest.fixture
def small(rng):
    affine = np.array([[0, 0, 0.9, -171.699997], [0, 0.7, 0, 33.3], [2.5, 0, 0, -1203.1], [0, 0, 0, 1]])
    return ct.Scan(rng.integers(-1000, 400, (5, 6, 8), np.int16), affine)


def read(path):
    (scan_file,) = ct.find_scans(path)
    return scan_file.read()


def assert_same(scan, expected):
    assert scan.hu.dtype == np.int16
    np.testing.assert_array_equal(scan.hu, expected.hu)
    np.testing.assert_allclose(scan.affine, expected.affine, atol=2e-4)


def assert_anonymous(text):
    assert not [tag for tag in (PATIENT_NAME, PATIENT_ID, DATE, UID) if tag in text]


def test_importing_and_recognising_need_no_library(tmp_path, small):
    write_series(tmp_path, small, suffix="")
    code = (
        "import sys, pathlib; from coldbelief.data import ct; assert ct.is_scan(pathlib.Path(sys.argv[1]));"
        "assert not {'SimpleITK', 'torch', 'scipy.ndimage'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_only_scans_are_scans(tmp_path):
    for name in ("a.png", "README", "._b.dcm", "c.gz"):
        (tmp_path / name).write_bytes(bytes(200))
    assert not ct.is_scan(tmp_path)
    assert all(ct.is_scan(tmp_path / name) for name in ("a.nii", "a.NII.GZ", "a.mhd", "a.mha", "a.dcm"))
    with pytest.raises(InputError, match="holds no CT scan"):
        ct.find_scans(tmp_path)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mhd", ".mha"])
def test_every_orientation_reads_alike(tmp_path, small, suffix):
    for letters in itertools.product("LR", "PA", "SI"):
        for orientation in map("".join, itertools.permutations(letters)):
            assert_same(read(write_volume(tmp_path / f"a{suffix}", small, orientation)), small)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha"])
def test_floats_are_rounded_and_read_in_slabs(tmp_path, small, monkeypatch, suffix):
    monkeypatch.setattr(volumes, "_SLAB_BYTES", 2 * 6 * 8 * 8)
    image = sitk.Cast(as_image(small), sitk.sitkFloat64) - 0.3
    sitk.WriteImage(image, tmp_path / f"a{suffix}", useCompression=True)
    assert_same(read(tmp_path / f"a{suffix}"), small)
    sitk.WriteImage(sitk.JoinSeries([image]), tmp_path / f"b{suffix}")
    assert_same(read(tmp_path / f"b{suffix}"), small)


@pytest.mark.parametrize("n_slices", [1, 3])
@pytest.mark.parametrize("suffix", [".dcm", "", ".840.17"])
def test_one_slice_or_many_have_the_same_geometry(tmp_path, small, n_slices, suffix):
    expected = ct.Scan(small.hu[:n_slices], small.affine)
    write_series(tmp_path, expected, suffix=suffix)
    assert_same(read(tmp_path), expected)


def test_flipped_and_tilted_series_keep_their_places(tmp_path, small):
    flipped = small.affine @ [[1, 0, 0, 0], [0, -1, 0, 5], [0, 0, 1, 0], [0, 0, 0, 1]]
    write_series(tmp_path / "flipped", ct.Scan(small.hu[:, ::-1], flipped))
    assert_same(read(tmp_path / "flipped"), small)
    small.affine[1:3, 1] = 0.7 * np.cos(0.3), 0.7 * np.sin(0.3)
    write_series(tmp_path / "tilted", small)
    assert_same(read(tmp_path / "tilted"), small)


def test_series_are_apart_and_other_objects_are_skipped(tmp_path, small, caplog):
    other, coronal = ct.Scan(small.hu[:3] + 1, small.affine), (1, 0, 0, 0, 0, -1)
    write_series(tmp_path, small, series=2)
    write_series(tmp_path, other, series=10)
    picture = small.hu[0], (0, 0, 0)
    write_slice(tmp_path / "a.dcm", *picture, series=2, tags={0x00080008: ("CS", ["ORIGINAL", "PRIMARY", "LOCALIZER"])})
    write_slice(tmp_path / "b.dcm", *picture, orientation=coronal, series=3)
    write_slice(tmp_path / "dose.dcm", *picture, series=4, tags={0x00200032: None})
    write_slice(tmp_path / "report.dcm", *picture, series=5, tags={0x7FE00010: None})
    write_slice(tmp_path / "mr.dcm", *picture, series=6, tags={0x00080060: ("CS", "MR")})
    found = pickle.loads(pickle.dumps(ct.find_scans(tmp_path)))
    assert [scan.name for scan in found] == [f"{tmp_path}[series 2]", f"{tmp_path}[series 10]"]
    assert_same(found[0].read(), small)
    assert_same(found[1].read(), other)
    assert all(note in caplog.text for note in ("2 files", "localiser", "not CT", "no position", "no image"))
    assert_anonymous(caplog.text + repr(found))
    with pytest.raises(InputError, match="not CT"):
        read(tmp_path / "mr.dcm")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position": (0, 0, 7.5)}, "gap.* 5 mm apart"),
        ({"position": (0, 0, 2.5)}, "duplicate"),
        ({"position": (9, 0, 5)}, "sideways"),
        ({"hu": np.zeros((4, 4))}, "mixed sizes"),
        ({"pixel": (0.8, 0.8)}, "mixed pixel sizes"),
        ({"orientation": (0, 1, 0, 1, 0, 0)}, "mixed orientations"),
    ],
)
def test_an_irregular_series_is_refused(tmp_path, small, changes, message):
    for index, change in enumerate([{}, {}, changes]):
        write_slice(tmp_path / f"{index}.dcm", **{"hu": small.hu[0], "position": (0, 0, 2.5 * index)} | change)
    with pytest.raises(InputError, match=message) as refusal:
        read(tmp_path)
    assert_anonymous(str(refusal.value))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda image: image[:, :, 0], "not a 3-D scan"),
        (lambda image: sitk.JoinSeries([image, image]), "not a 3-D scan"),
        (lambda image: sitk.Compose(image, image, image), "3 values in each voxel"),
        (lambda image: image > 0, "Hounsfield"),
        (lambda image: image + 1024, "Hounsfield"),
        (lambda image: sitk.Normalize(image), "Hounsfield"),
        (lambda image: sitk.Sqrt(sitk.Cast(image, sitk.sitkFloat32)), "NaN"),
    ],
)
def test_what_is_no_ct_is_refused(tmp_path, small, change, message):
    sitk.WriteImage(change(as_image(small)), tmp_path / "a.mha")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.mha")


@pytest.mark.parametrize(("size", "spacing", "message"), [(2000, 0.5, "the limit is"), (100, 700, "does not fit")])
def test_a_wrong_header_is_refused_before_any_voxel_is_read(tmp_path, size, spacing, message):
    (tmp_path / "a.mhd").write_text(
        f"NDims = 3\nDimSize = {size} {size} {size}\nElementSpacing = {spacing} {spacing} {spacing}\n"
        "ElementType = MET_SHORT\nElementDataFile = absent.raw\n"
    )
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.mhd")


def test_files_that_were_cut_short_are_refused(tmp_path, body):
    paths = [write_volume(tmp_path / name, body) for name in ("a.nii", "b.nii.gz", "c.mha", "d.mhd")]
    (tmp_path / "e.nii.gz").write_bytes(gzip.compress(paths[0].read_bytes()[:-100], 1))
    slices = write_series(tmp_path / "series", body)
    for path in [*paths[:3], tmp_path / "d.raw", slices[5]]:
        path.write_bytes(path.read_bytes()[:-5000])
    for path in [*paths, tmp_path / "e.nii.gz", tmp_path / "series"]:
        with pytest.raises(InputError, match=r"damaged|gap"):
            read(path)


@given(st.floats(0.3, 1.5), st.floats(0.3, 1.5), st.floats(0.4, 1.2), st.integers(7, 20))
def test_a_patch_of_a_ramp_has_the_ramp_in_millimetres(height, width, spacing, size):
    y, x = np.indices((121, 121)) - 60
    affine = np.array([[0, 0, width, 5 - 60 * width], [0, height, 0, 7 - 60 * height], [2, 0, 0, 0], [0, 0, 0, 1]])
    scan = ct.Scan(np.rint([0 * y, 30 * y * height - 20 * x * width - 300]).astype(np.int16), affine)
    (patch,) = ct.PatchCut((-1000, 400), spacing, size).patches(scan, [(5.1, 6.9, 1.2)])
    down, across = (np.indices((size, size)) - size // 2) * spacing
    np.testing.assert_allclose(patch, 255 * (30 * down - 20 * across + 700) / 1400, atol=1)


def candidate_table(folder, rows):
    pd.DataFrame([(name, *point, 0) for name, point in rows], columns=["seriesuid", *XYZ, "class"]).to_csv(
        folder / "c.csv", index=False
    )
    return folder / "c.csv", read_table(folder / "c.csv", ["seriesuid"])


def test_candidate_patches_read_each_scan_once(tmp_path, small, monkeypatch):
    scans = {name: ct.Scan(small.hu + 50 * n, small.affine) for n, name in enumerate(["007", "b", f"{UID}.2", "d"])}
    write_volume(tmp_path / "scans/subset/007.nii.gz", scans["007"], "RAS")
    write_series(tmp_path / "scans/b", scans["b"])
    write_series(tmp_path / "scans/c", scans[f"{UID}.2"], series=2)
    write_series(tmp_path / "scans/d", scans["d"], series=3, tags={0x00100020: ("LO", "another")})
    rows = [(name, small.grid.to_world((z, 2, 3))) for z in (4, 0) for name in scans]
    source, table = candidate_table(tmp_path, rows)
    assert ct.is_candidate_table(table) and not ct.is_candidate_table(table.drop(columns="coordZ"))
    reads, cut, original = [], ct.PatchCut(size=4), ct.ScanFile.read
    monkeypatch.setattr(ct.ScanFile, "read", lambda self: reads.append(self) or original(self))
    patches = ct.CandidatePatches(source, table, tmp_path / "scans", cut)
    expected = [cut.patches(scans[name], [point])[0] for name, point in rows]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(patches.read, range(len(rows)))), expected)
    assert len(reads) == 4
    assert patches.groups == ["007", "b", "b", "d"] * 2
    assert patches.describe(1) == f"{source}, line 3"
    assert PATIENT_ID.encode() not in pickle.dumps(patches)
    np.testing.assert_array_equal(list(map(pickle.loads(pickle.dumps(patches)).read, range(len(rows)))), expected)


@pytest.mark.parametrize(
    ("name", "voxel", "message"),
    [("z", 0, "line 3.*no file's stem"), ("a", 5, "line 3.*outside"), ("scans", 0, "line 3.*could be any")],
)
def test_a_candidate_without_a_place_is_refused_by_line(tmp_path, small, name, voxel, message):
    for stem in "ab":
        write_volume(tmp_path / f"scans/{stem}.mha", small)
    rows = [("a", small.grid.to_world((4.4, 0, 0))), (name, small.grid.to_world((voxel, 0, 0)))]
    with pytest.raises(InputError, match=message):
        ct.CandidatePatches(*candidate_table(tmp_path, rows), tmp_path / "scans", ct.PatchCut())


def test_candidates_go_to_their_own_scan(tmp_path, small, caplog):
    (scan,), inside = ct.find_scans(write_volume(tmp_path / "a.nii", small)), small.grid.to_world((1, 1, 1))

    def of(rows, **options):
        return ct.read_candidates(candidate_table(tmp_path, rows)[0]).of(scan, **options)

    found = of([("b", (0, 0, 0)), ("a", inside)])
    assert list(found.index) == [1]
    np.testing.assert_allclose(found, [inside])
    assert len(of([("b", inside)], only_scan=True)) == 1 and "does not name" in caplog.text
    for rows, only_scan in [([("b", inside)], False), ([("b", inside), ("b", (0, 0, 0))], True)]:
        with pytest.raises(InputError, match="no candidates"):
            of(rows, only_scan=only_scan)


def in_lungs(scan, points):
    return find_lungs(scan).contains(scan.grid.to_voxels(points)).tolist()


@pytest.mark.parametrize(("lung", "noise"), [(-850, 20), (-950, 150), (-1000, 0)])
def test_the_mask_has_the_lungs_and_their_nodules_only(lung, noise):
    scan = chest(lung=lung, noise=noise)
    heart, wall, table, room, padding = (0, 0, 0), (132, 0, 0), (0, 111, 0), (0, -115, 0), (-160, -120, 0)
    assert in_lungs(scan, [FREE, ON_WALL, (65, 0, 0), (-65, 60, 10)]) == [True] * 4
    assert in_lungs(scan, [heart, wall, table, room, padding]) == [False] * 5


@pytest.mark.parametrize("padding", [-2048, -1024, -1000])
def test_the_mask_has_lungs_that_the_field_of_view_cuts(padding):
    scan = chest()
    y, x = np.indices(scan.hu.shape[1:])
    scan.hu[:, np.hypot(y - 90, x - 120) * 1.4 > 100] = padding
    assert in_lungs(scan, [FREE, (90, 0, 0), (0, 0, 0), (125, 0, 0)]) == [True, True, False, False]


def test_scanning_finds_each_nodule_once():
    nodules = [(FREE, 4), ((-70, -4, 0), 4), ((60, 10, 2.5), 11)]
    scan = chest(shape=(24, 180, 240), spacing=(1.25, 1.4, 1.4), nodules=nodules)
    table = find_nodules(BlobFinder(), scan, "1").table
    assert list(table.columns) == ["rank", *XYZ, "prediction", "p_0", "p_1", "diameter_mm", "volume_mm3"]
    assert list(table["rank"]) == list(range(1, len(table) + 1)) and table["p_1"].is_monotonic_decreasing
    for centre, radius in nodules:
        distances = np.linalg.norm(table[XYZ].to_numpy() - centre, axis=1)
        assert (distances < radius).sum() == 1 and distances.argmin() < 3
    assert list(table["prediction"][:3]) == ["1"] * 3


def test_hits_score_alike_as_candidates_and_in_every_form(tmp_path, body, few_seeds):
    write_series(tmp_path / "dicom", body)
    found = find_nodules(BlobFinder(), read(tmp_path / "dicom"), "1").table
    for orientation in ("RAS", "IRP"):
        scan = read(write_volume(tmp_path / "a.nii", body, orientation))
        pd.testing.assert_frame_equal(find_nodules(BlobFinder(), scan, "1").table, found, check_exact=True)
    given = find_nodules(BlobFinder(), body, "1", found[XYZ][::-1]).table
    pd.testing.assert_frame_equal(given.sort_values("row")[[*XYZ, "p_1"]].reset_index(drop=True), found[[*XYZ, "p_1"]])
    assert given["row"][0] == 0


@pytest.mark.slow
def test_a_trained_network_finds_a_nodule_in_another_scan(body, rng, few_seeds):
    nodules = np.repeat([FREE, ON_WALL], 20, axis=0) + rng.uniform(-1.5, 1.5, (40, 3))
    others = np.c_[rng.uniform((-120, -80), (120, 80), (120, 2)), np.full(120, -15)]
    patches = ct.PatchCut(spacing=1.4, size=25).patches(body, np.r_[nodules, others])
    model = ConvDBNClassifier((8, 8), sampler="none", window=(-1000, 400), spacing=1.4, random_state=0)
    model.fit(patches, ["nodule"] * 40 + ["other"] * 120)
    scan = chest(shape=(8, 280, 300), spacing=(2.5, 0.9, 1.1), nodules=[((50, -30, 2.5), 5)])
    best = find_nodules(model, scan, "nodule").table.iloc[0]
    assert best["prediction"] == "nodule" and np.linalg.norm(best[XYZ].to_numpy(float) - (50, -30, 2.5)) < 4


def test_a_scan_with_no_lung_has_no_hits():
    findings = find_nodules(BlobFinder(), chest(lung=40), "1")
    assert findings.table.empty and "p_1" in findings.table and not findings.pictures


def test_a_model_without_a_window_refuses_scans(body):
    model = BlobFinder()
    model.needs_ = Needs()
    with pytest.raises(InputError, match=r"--window.*--spacing"):
        find_nodules(model, body, "1")


def test_the_picture_marks_the_hit(body):
    (picture,) = find_nodules(BlobFinder(), body, "1", [FREE]).pictures
    pixels = np.asarray(Image.open(io.BytesIO(draw_hit(picture)))).astype(int)
    marker = np.argwhere(pixels[..., 0] != pixels[..., 2])
    row, column = (marker.min(axis=0) + marker.max(axis=0)) // 2
    assert pixels[256, 256, 0] > 170 > pixels[40, 40, 0]
    assert pixels[row, column, 0] > 170 > pixels[row, column + 20, 0]


def test_the_real_scan_has_its_published_values(shared_data):
    crop, nifti, dicom = (scan.read() for scan in ct.find_scans(shared_data / "ct-scan"))
    assert (dicom.hu.shape, dicom.hu.min(), dicom.hu.max()) == ((16, 512, 512), -2048, 3071)
    assert (dicom.hu.sum(), crop.hu.sum()) == (-3_610_994_899, -93_848_694)
    np.testing.assert_allclose(dicom.grid.spacing, (2.5, 0.703125, 0.703125))
    np.testing.assert_allclose(dicom.affine[:3, 3], (-166, -171.699997, -132.5), atol=1e-4)
    assert np.array_equal(nifti.hu, dicom.hu) and np.array_equal(nifti.affine, dicom.affine)
    assert dicom.grid.nearest(REAL_NODULE).tolist() == [7, 367, 316]
    assert in_lungs(dicom, [REAL_NODULE]) == in_lungs(crop, [REAL_NODULE]) == [True]


def test_patches_match_those_of_luna16(shared_data):
    scan, rows = read(shared_data / "ct-scan/dicom"), pd.read_csv(shared_data / "luna16/patches.csv")
    points = rows[["x_mm", "y_mm", "z_mm"]].to_numpy()
    here = (rows["patient_id"] == "LIDC-IDRI-0001").to_numpy() & scan.grid.contains(points)
    # Those patches were cut at the voxel below each point, not at the nearest one.
    patches = ct.PatchCut().patches(scan, scan.grid.to_world(np.floor(scan.grid.to_voxels(points[here]))))
    errors = abs(patches.astype(int) - np.load(shared_data / "luna16/patches.npz")["images"][here]).mean(axis=(1, 2))
    assert len(errors) == 10 and errors.max() < 2
