"""What a trained model needs of its inputs. Models state it, and readers of data act on it."""

from dataclasses import dataclass
from typing import NamedTuple

MAX_SIZE = 8192


@dataclass(frozen=True)
class ImageFormat:
    """What a model turns every image into: ``channels`` last, and a shorter side of ``size`` pixels.

    Bytes stay bytes, and other types become float32 with white at 1.

    Attributes
    ----------
    white : float
        White in floats and signed integers: 255 if the training images looked like bytes, and otherwise 1.
    deep_white : float or None
        White in 16-bit images, which often hold only 12 bits. If training had none, each image is judged alone.
    native : int or None
        The shorter side of the training images, in their own pixels. A model of slides has none.
    microns : float or None
        The length of that side, if it is known. An image of known scale is then resampled to the same scale,
        and mirrored out to ``size`` if it is smaller.
    aspect : float
        The most that a training image was longer than wide.
    trims_frames : bool
        Whether an image of unknown scale that is larger than ``native`` loses a white frame before it is resized.
    """

    size: int
    channels: int
    white: float = 1.0
    deep_white: float | None = None
    native: int | None = None
    microns: float | None = None
    aspect: float = 1.0
    trims_frames: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.size <= MAX_SIZE or self.channels not in (1, 3):
            raise ValueError(f"Images cannot be brought to {self.size} pixels and {self.channels} channels.")


class Needs(NamedTuple):
    """A model takes named ``features``, images in an ``image_format``, or bags of tiles with ``tile_width`` features.

    Attributes
    ----------
    covariates : dict or None
        For a survival model, whether each clinical column is a "number" or a "category".
    ct : tuple or None
        For a model that can cut patches from scans, their window, spacing and size.
    pools_images : bool
        Whether the model takes all of a patient's images as one case.
    centred : bool
        Whether each image is a patch with an object at its centre.
    """

    features: list[str] | None = None
    covariates: dict[str, str] | None = None
    ct: tuple[tuple[float, float], float, int] | None = None
    image_format: ImageFormat | None = None
    pools_images: bool = False
    centred: bool = False
    tile_width: int | None = None
