"""Solid nodules of known size, set into a real scan: in open lung, on a vessel, or on the lung's wall."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from coldbelief.data.ct.lungs import TISSUE_HU, find_lungs

# The least share of a nodule's surface that faces the lung.
PLACES = {"free": 0.9, "vessel": 0.65, "wall": 0.45}
NODULE_HU, BLUR_MM, FINER = 30, 0.45, 3


class Sites:
    """Draws places for nodules in one scan, from each cell's depth in the lung."""

    def __init__(self, scan):
        lungs = find_lungs(scan)
        self.scan, self.block = scan, lungs.block
        self.depth = ndimage.distance_transform_edt(np.pad(lungs.cells, 1), lungs.block * scan.grid.spacing)
        self.depth = self.depth[1:-1, 1:-1, 1:-1] - 4.5

    def draw(self, place, radius, rng):
        """Draw a centre. Enough of the surface must face the lung for the nodule to be seen at all."""
        cells = np.argwhere(self.depth > radius)
        while True:
            point = self.scan.grid.to_world((rng.choice(cells) + rng.random(3)) * self.block)
            directions = Rotation.random(200, rng=rng).apply([1, 0, 0])
            centre = self.near(point, directions[0], place, radius, rng)
            if centre is not None and np.mean(self.at(centre + (radius + 1) * directions) < TISSUE_HU) > PLACES[place]:
                return centre

    def near(self, point, direction, place, radius, rng):
        hu = self.at(point + np.arange(0, 60, 0.5)[:, None] * direction)
        if place == "free":
            return point if hu[0] < -750 else None
        if place == "vessel":
            return point + rng.uniform(0, 0.9) * radius * direction if hu[0] > -200 else None
        # The wall is where tissue begins that goes on for 12 mm.
        wall = (ndimage.minimum_filter1d(hu, 24, origin=-12) > TISSUE_HU).argmax() / 2
        return point + (wall - rng.uniform(0.5, 1) * radius) * direction if wall > 2 * radius else None

    def at(self, points):
        return self.scan.hu[tuple(self.scan.grid.nearest(points).T)]


def set_nodule(scan, centre, diameter, rng):
    """Blend an ellipsoid of this equivalent diameter into the scan, as thick slices and a little blur would show it."""
    axes = np.exp(rng.uniform(-0.15, 0.15, 3))
    axes *= diameter / 2 / np.cbrt(axes.prod())
    reach = np.ceil((axes.max() + 2) / scan.grid.spacing).astype(int) + 1
    middle = scan.grid.nearest(centre)
    first, end = np.maximum(middle - reach, 0), np.minimum(middle + reach + 1, scan.hu.shape)
    finer = np.array([2 * FINER, FINER, FINER])
    fine = first - 0.5 + (np.indices((end - first) * finer).reshape(3, -1).T + 0.5) / finer
    offsets = Rotation.random(rng=rng).apply(scan.grid.to_world(fine) - centre)
    inside = (np.square(offsets / axes).sum(axis=1) < 1).reshape(np.c_[end - first, finer].ravel())
    share = ndimage.gaussian_filter(inside.mean(axis=(1, 3, 5)), BLUR_MM / scan.grid.spacing)
    box = scan.hu[tuple(map(slice, first, end))]
    solid = np.maximum(box, NODULE_HU + rng.normal(0, 20, box.shape))
    box[:] = np.rint(box + share * (solid - box))
