"""A slide's heat map: an overlay, its most telling tiles, and GeoJSON for QuPath."""

import io
import json

import numpy as np
from PIL import Image, PngImagePlugin

from coldbelief.inference.heat import Heat

N_TELLING = 8
_COLD, _HOT, _UNKNOWN = np.array([0, 114, 178]), np.array([255, 200, 0]), np.array([128, 128, 128])
_FAINTEST, _STRONGEST = 0.25, 0.7


def draw_heatmaps(heat: Heat) -> dict[str, bytes]:
    """Each file's content, by the ending of its name."""
    known = np.flatnonzero(~np.isnan(heat.values))
    telling = known[np.argsort(-heat.values[known], kind="stable")][:N_TELLING].tolist()
    files = {"heatmap.png": _png(_overlay(heat), f"Blue to yellow: {heat.meaning}. Grey: unfamiliar.")}
    for rank, tile in enumerate(telling, 1):
        files[f"top{rank}.png"] = _png(heat.tiles.at(heat.corners[tile]), "Corner: {}, {}".format(*heat.corners[tile]))
    return files | {"heatmap.geojson": _geojson(heat, telling)}


def _overlay(heat: Heat) -> np.ndarray:
    """Each value is placed by its tile's own coordinates, and overlapping tiles are averaged."""
    covering, counted, total = np.zeros((3, *heat.picture.shape[:2]), np.float32)
    boxes = np.rint(np.c_[heat.corners, heat.corners + heat.tiles.side] / heat.downsample).astype(int)
    for (left, top, right, bottom), value in zip(boxes.tolist(), heat.values.tolist(), strict=True):
        covering[top:bottom, left:right] = 1
        if not np.isnan(value):
            counted[top:bottom, left:right] += 1
            total[top:bottom, left:right] += value
    values = (total / counted.clip(1))[:, :, None]
    colours = np.where(counted[:, :, None] > 0, _colour(values).astype(np.float32), np.float32(_UNKNOWN))
    opacity = covering[:, :, None] * (
        _FAINTEST + (_STRONGEST - _FAINTEST) * np.where(counted[:, :, None] > 0, values, 1)
    )
    return np.rint(heat.picture + opacity * (colours - heat.picture)).astype(np.uint8)


def _colour(values: np.ndarray) -> np.ndarray:
    return _COLD + values * (_HOT - _COLD)


def _geojson(heat: Heat, telling: list[int]) -> bytes:
    """Coordinates are the file's own pixels of the finest level, even if those are oblong."""
    features, side = [], heat.tiles.side
    for tile, ((x, y), value) in enumerate(zip(heat.corners.tolist(), heat.values.tolist(), strict=True)):
        measured = {name: round(float(column[tile]), 4) for name, column in heat.measurements.items()}
        properties = {
            "objectType": "tile",
            "classification": {"name": str(heat.names[tile])},
            "color": (_UNKNOWN if np.isnan(value) else np.rint(_colour(np.array(value)))).astype(int).tolist(),
            "measurements": {} if np.isnan(value) else {"heat": round(value, 4), **measured},
            **({"name": f"top{telling.index(tile) + 1}"} if tile in telling else {}),
        }
        ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
        ring = np.rint(np.divide(ring, heat.stretch)).astype(int).tolist()
        features.append(
            {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}
        )
    return json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":")).encode()


def _png(pixels: np.ndarray, description: str) -> bytes:
    content, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_itxt("Description", description.encode(errors="replace").decode())
    Image.fromarray(pixels).save(content, "PNG", pnginfo=notes, compress_level=3)
    return content.getvalue()
