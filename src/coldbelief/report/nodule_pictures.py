"""The picture of a hit in a CT scan."""

import io

from PIL import Image, ImageDraw, ImageOps

from coldbelief.studies.nodules import Picture

_SIDE = 512
_GAP = 8
MARKER = "#ffb000"


def draw_hit(picture: Picture) -> bytes:
    """A PNG of the patch, enlarged, beside its slice, on which a square marks where the patch lies."""
    patch = Image.fromarray(picture.patch).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    whole = ImageOps.contain(Image.fromarray(picture.slice), (2 * _SIDE, _SIDE)).convert("RGB")
    scale, half = whole.width / picture.slice.shape[1], len(picture.patch) / 2
    row, column = picture.position
    square = [scale * edge for edge in (column - half, row - half, column + half, row + half)]
    ImageDraw.Draw(whole).rectangle(square, outline=MARKER, width=2)
    page = Image.new("RGB", (_SIDE + _GAP + whole.width, _SIDE), "white")
    page.paste(patch)
    page.paste(whole, (_SIDE + _GAP, 0))
    content = io.BytesIO()
    page.save(content, "PNG")
    return content.getvalue()
