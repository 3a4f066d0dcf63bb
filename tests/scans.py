"""Generated chests, and the files that hold them."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from coldbelief.data.ct import Scan
from coldbelief.needs import Needs
from coldbelief.status import Assessment

PATIENT_NAME, PATIENT_ID, DATE, UID = "Doe^Jane", "MRN4471", "19990203", "1.2.826.0.1.3680043.9.77"
FREE, ON_WALL = (-70.0, -20.0, 0.0), (65.0, 68.0, 0.0)


def chest(shape=(12, 180, 240), spacing=(2.5, 1.4, 1.4), nodules=((FREE, 5), (ON_WALL, 12)), lung=-850, noise=20):
    """A body on a hollow table, centred on the world's origin, with two lungs and (centre, radius) nodules."""
    z, y, x = ((np.arange(n) - n // 2) * mm for n, mm in zip(shape, spacing, strict=True))
    y, rng = y[:, None], np.random.default_rng(0)
    plane = np.full(shape[1:], -1000, np.float32)
    plane[(x / 145) ** 2 + (y / 100) ** 2 < 1] = 40
    plane[((abs(x) - 65) / 50) ** 2 + (y / 72) ** 2 < 1] = lung
    plane[(abs(x) < 110) & (abs(y - 111) < 12)] = 200
    plane[(abs(x) < 107) & (abs(y - 111) < 9)] = -920
    hu = np.empty(shape, np.int16)
    for index, height in enumerate(z):
        hu[index] = plane
        for (across, back, up), radius in nodules:
            hu[index, (x - across) ** 2 + (y - back) ** 2 + (height - up) ** 2 < radius**2] = 40
        hu[index] += (noise * rng.standard_normal(shape[1:], np.float32)).astype(np.int16)
    hu[:, x**2 + y**2 > 170**2] = -2048
    dz, dy, dx = spacing
    return Scan(hu, np.array([[0, 0, dx, x[0]], [0, dy, 0, y[0, 0]], [dz, 0, 0, z[0]], [0, 0, 0, 1]]))


class BlobFinder:
    """A classifier of patches whose log odds is the brightness of the middle less that of a wider square."""

    classes_, positive_, needs_ = np.array([0, 1]), 1, Needs(ct=((-1000, 400), 0.7, 50))
    hit_threshold_, reason = 0.75, ""

    def sweep(self, image):
        odds = (ndimage.uniform_filter(image / 25, 10) - ndimage.uniform_filter(image / 25, 50) - 2.2)[25:, 25:]
        odds = odds[: image.shape[0] - 49 : 4, : image.shape[1] - 49 : 4]
        return np.stack([0 * odds, odds], axis=-1), 24.5, 4

    def score_patches(self, patches):
        odds = patches[:, 20:30, 20:30].mean(axis=(1, 2)) / 25 - patches.mean(axis=(1, 2)) / 25 - 2.2
        return np.c_[0 * odds, odds]

    def examine(self, patches):
        return Assessment(np.full((len(patches), 2), 0.5), np.full(len(patches), self.reason, object))


def as_image(scan):
    image = sitk.GetImageFromArray(scan.hu)
    image.SetSpacing(scan.affine[(0, 1, 2), (2, 1, 0)].tolist())
    image.SetOrigin(scan.affine[:3, 3].tolist())
    return image


def write_volume(path, scan, orientation="LPS"):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(as_image(scan), orientation), path)
    return path


def write_slice(path, hu, position, pixel=(0.7, 0.7), orientation=(1, 0, 0, 0, 1, 0), series=1, tags=None):
    """A DICOM file, byte by byte, with an intercept of -1024. ``pixel`` is between rows, then between columns."""

    def element(tag, kind, value):
        if not isinstance(value, bytes):
            value = "\\".join(map(str, np.atleast_1d(value))).encode()
        value += (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
        length = np.array([0, len(value) % 2**16, len(value) >> 16] if kind == "OW" else [len(value)], "<u2")
        return np.array(divmod(tag, 2**16), "<u2").tobytes() + kind.encode() + length.tobytes() + value

    def short(number):
        return "US", np.array(number, "<u2").tobytes()

    ct_image = "UI", "1.2.840.10008.5.1.4.1.1.2"
    instance = "UI", f"{UID}.{series}.{sum(path.name.encode())}"
    meta = {0x00020002: ct_image, 0x00020003: instance, 0x00020010: ("UI", "1.2.840.10008.1.2.1")}
    elements = {
        0x00080008: ("CS", ["ORIGINAL", "PRIMARY", "AXIAL"]),
        0x00080016: ct_image,
        0x00080018: instance,
        0x00080020: ("DA", DATE),
        0x00080060: ("CS", "CT"),
        0x00100010: ("PN", PATIENT_NAME),
        0x00100020: ("LO", PATIENT_ID),
        0x00180050: ("DS", 2.5),
        0x0020000E: ("UI", f"{UID}.{series}"),
        0x00200011: ("IS", series),
        0x00200032: ("DS", np.round(position, 6)),
        0x00200037: ("DS", np.round(orientation, 6)),
        0x00280002: short(1),
        0x00280004: ("CS", "MONOCHROME2"),
        0x00280010: short(hu.shape[0]),
        0x00280011: short(hu.shape[1]),
        0x00280030: ("DS", pixel),
        0x00280100: short(16),
        0x00280101: short(16),
        0x00280102: short(15),
        0x00280103: short(1),
        0x00281052: ("DS", -1024),
        0x00281053: ("DS", 1),
        0x7FE00010: ("OW", (hu + 1024).astype("<i2").tobytes()),
    } | (tags or {})
    head, body = (b"".join(element(tag, *part[tag]) for tag in sorted(part) if part[tag]) for part in (meta, elements))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        bytes(128) + b"DICM" + element(0x00020000, "UL", np.array(len(head), "<u4").tobytes()) + head + body
    )
    return path


def write_series(folder, scan, series=1, suffix=".dcm", tags=None):
    """The files in the order of their slices. Their names are shuffled."""
    pixel = np.linalg.norm(scan.affine[:3, 1:3], axis=0)
    orientation = (scan.affine[:3, 1:3] / pixel).T[::-1].ravel()
    names = np.random.default_rng(series).permutation(len(scan.hu))
    return [
        write_slice(
            folder / f"{series}-{name}{suffix}", hu, (scan.affine @ [z, 0, 0, 1])[:3], pixel, orientation, series, tags
        )
        for z, (name, hu) in enumerate(zip(names, scan.hu, strict=True))
    ]
