"""Which files and folders are scans."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from coldbelief.data.ct import dicom, volumes
from coldbelief.data.ct.scan import Grid, Scan
from coldbelief.data.images import walk
from coldbelief.errors import InputError

# Content decides what a file is. These endings only make a file that nothing reads a failure, and not a stray.
_DICOM_SUFFIXES = frozenset({".dcm", ".dicom", ".ima"})
# Old files have no preamble, and begin with one of the first elements of group 8.
_FIRST_TAGS = tuple(bytes([8, 0, element, 0]) for element in (0x00, 0x05, 0x08, 0x12, 0x16))


@dataclass(frozen=True)
class ScanFile:
    """One scan, not yet read: a volume's file, or the files of a DICOM series."""

    name: str
    files: tuple[Path, ...]

    @property
    def _is_volume(self) -> bool:
        return bool(volumes.suffix_of(self.files[0]))

    def read(self) -> Scan:
        return volumes.read_scan(self.files[0]) if self._is_volume else dicom.read_scan(self.name, self.files)

    def read_grid(self) -> Grid:
        """From headers alone, with the axes as they are stored."""
        return volumes.read_grid(self.files[0]) if self._is_volume else dicom.read_grid(self.name, self.files)

    def read_aliases(self) -> tuple[str, str, str]:
        """List what a table may call it: its whole name, its own (a file's stem or a series UID), and its folder's."""
        file = self.files[0]
        return self.name, self.short_name if self._is_volume else dicom.read_header(file).series, self._folder_name

    @property
    def short_name(self) -> str:
        """A volume's stem, or the name of a DICOM series' folder. A series UID could identify the patient."""
        file = self.files[0]
        return file.name[: -len(volumes.suffix_of(file))] if self._is_volume else self._folder_name

    @property
    def _folder_name(self) -> str:
        return Path(os.path.abspath(self.files[0])).parent.name  # noqa: PTH100 (a link keeps its own name)

    def read_patient(self) -> str:
        """The DICOM patient ID, if there is one. It is for comparing, and never for showing."""
        return "" if self._is_volume else dicom.read_header(self.files[0]).patient


def series_names(scans: Sequence[ScanFile]) -> list[str]:
    """Give each scan a ``seriesuid`` by which a table finds it again: its short name, unless another scan shares it."""
    counts = Counter(scan.short_name for scan in set(scans))
    return [scan.short_name if counts[scan.short_name] == 1 else scan.name for scan in scans]


def is_scan(path: Path) -> bool:
    """Whether a file is a scan, or a folder holds one. It needs no SimpleITK."""
    if path.is_dir():
        return any(is_scan(file) for _, files in walk(path) for file in files)
    return bool(volumes.suffix_of(path)) or _is_dicom(path)


def find_scans(path: Path) -> list[ScanFile]:
    """The scans of a file or a folder tree. Each DICOM series in a folder is one."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        if not is_scan(path):
            raise InputError(f"{path} is not a DICOM, NIfTI or MetaImage file.")
        return [ScanFile(str(path), (path,))]
    scans = []
    for folder, files in walk(path):
        scans += [ScanFile(str(file), (file,)) for file in files if volumes.suffix_of(file)]
        series = dicom.sort_into_series(folder, [file for file in files if _is_dicom(file)])
        scans += [ScanFile(name, tuple(slices)) for name, slices in series.items()]
    if not scans:
        raise InputError(f"{path} holds no CT scan: no DICOM series of CT slices, and no NIfTI or MetaImage file.")
    return scans


def _is_dicom(path: Path) -> bool:
    if path.suffix.lower() in _DICOM_SUFFIXES:
        return True
    if path.name.upper() == "DICOMDIR" or not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        start = file.read(512)
    return start[128:132] == b"DICM" or (start.startswith(_FIRST_TAGS) and b"1.2.840.10008" in start)
