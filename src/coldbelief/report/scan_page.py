"""The page of one CT scan, which shows every finding in three planes with its outline."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from coldbelief.data.ct import PatchCut, Scan
from coldbelief.data.ct.outlines import Outline
from coldbelief.data.ct.planes import N_UPRIGHT, PLANES, plane_offsets, sample
from coldbelief.report import page
from coldbelief.report.nodule_pictures import MARKER
from coldbelief.studies.nodules import Findings

N_NEAR_MISSES = 3
_MOST_SHOWN = 100
_SIDE = 260
_SMALLEST_FIELD_MM = 50
_LUNG_WINDOW = PatchCut(window=(-1350, 150))
_BAR_MM = 10
_CAPTIONS = ("Axial", "Coronal", "Sagittal")


class Card(NamedTuple):
    """A row of the table of hits, and its pictures by caption."""

    hit: dict[str, Any]
    pictures: dict[str, str]


def scan_page(name: str, scan: Scan, findings: Findings, positive: str) -> str:
    """Write the page. It also shows the best few hits that fell short of the threshold."""
    hits = findings.table.head(min(findings.n_found + N_NEAR_MISSES, _MOST_SHOWN)).to_dict("records")
    cards = [Card(hit, _pictures(scan, outline)) for hit, outline in zip(hits, findings.outlines, strict=False)]
    return page.render(
        "scan.html", name=name, findings=findings, cards=cards, positive=positive, grid=scan.grid, bar_mm=_BAR_MM
    )


def draw_plane(scan: Scan, outline: Outline, plane: np.ndarray) -> Image.Image:
    """Draw a plane through the centre of an outline, with the outline around it and a scale bar."""
    pixel_mm = max(_SMALLEST_FIELD_MM, 2.5 * outline.diameter) / _SIDE
    points = outline.centroid + pixel_mm * plane_offsets(plane[None], _SIDE)[0]
    picture = _grey_picture(scan, points)
    inside = outline.contains(points.reshape(-1, 3)).reshape(_SIDE, _SIDE)
    picture.paste(MARKER, mask=Image.fromarray(ndimage.binary_dilation(inside, np.ones((3, 3))) & ~inside))
    ImageDraw.Draw(picture).rectangle([8, _SIDE - 11, 8 + _BAR_MM / pixel_mm, _SIDE - 9], "white", "black")
    return picture


def _draw_slice(scan: Scan, outline: Outline) -> Image.Image:
    """Draw the whole axial slice, with a circle around the finding."""
    grid = scan.grid
    pixel_mm = max(grid.spacing[1:] * grid.shape[1:]) / _SIDE
    middle = grid.to_world([grid.to_voxels(outline.centroid)[0], *np.subtract(grid.shape[1:], 1) / 2])
    picture = _grey_picture(scan, middle + pixel_mm * plane_offsets(PLANES[:1], _SIDE)[0])
    position = _SIDE // 2 + (outline.centroid - middle)[:2] / pixel_mm
    ImageDraw.Draw(picture).circle(tuple(position), outline.diameter / 2 / pixel_mm + 6, outline=MARKER, width=2)
    return picture


def _grey_picture(scan: Scan, points: np.ndarray) -> Image.Image:
    """Show world points through the lung window. Whatever lies outside the scan is black."""
    hu = sample(scan, np.moveaxis(scan.grid.to_voxels(points), -1, 0))
    grey = _LUNG_WINDOW.grey_levels(hu) * scan.grid.contains(points)
    return Image.fromarray(grey.astype(np.uint8)).convert("RGB")


def _pictures(scan: Scan, outline: Outline) -> dict[str, str]:
    planes = (draw_plane(scan, outline, plane) for plane in PLANES[:N_UPRIGHT])
    pictures = {"Whole slice": _draw_slice(scan, outline), **dict(zip(_CAPTIONS, planes, strict=True))}
    return {caption: _png_uri(picture) for caption, picture in pictures.items()}


def _png_uri(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "PNG")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()
