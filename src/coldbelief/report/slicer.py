"""A scan's findings in files that 3D Slicer opens: a label volume and a list of points."""

import json
import tempfile
from pathlib import Path

import numpy as np

from coldbelief.data.ct import itk
from coldbelief.data.ct.candidates import COORDINATES
from coldbelief.data.ct.scan import Grid
from coldbelief.studies.nodules import Findings

MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


def label_volume(findings: Findings, grid: Grid) -> bytes:
    """Make a NRRD file on this grid, in which the voxels of each finding hold its rank."""
    labels = np.zeros(grid.shape, np.min_scalar_type(findings.n_found))
    for rank in range(findings.n_found, 0, -1):
        labels[tuple(findings.outlines[rank - 1].voxels(grid).T)] = rank
    sitk = itk.library()
    image = sitk.GetImageFromArray(labels)
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.spacing)[:, ::-1].ravel().tolist())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "labels.nrrd")
        sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)
        return path.read_bytes()


def markups(findings: Findings, positive: str) -> str:
    """Make a markups file with a point for each finding."""
    points = [
        {
            "id": str(hit["rank"]),
            "label": f"{hit['rank']}: {hit['diameter_mm']:.1f} mm",
            "description": f"probability {hit[f'p_{positive}']:.3f}, volume {hit['volume_mm3']:.0f} mm3",
            "position": [hit[name] for name in COORDINATES],
            "positionStatus": "defined",
            "locked": True,
        }
        for hit in findings.table.head(findings.n_found).to_dict("records")
    ]
    point_list = {
        "type": "Fiducial",
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "controlPoints": points,
        "display": {"pointLabelsVisibility": True},
    }
    return json.dumps({"@schema": MARKUPS_SCHEMA, "markups": [point_list]}, indent=1) + "\n"
