"""The look that all figures share, and their encoding for files and pages."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from PIL import Image

Arguments = ParamSpec("Arguments")

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
GREY = "#8a8f98"
BASELINE_STYLES = (":", "--", "-.")
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLOURS),
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # a label with dollar signs is text
    "svg.fonttype": "none",
    "svg.hashsalt": "coldbelief",
}


def as_svg(draw: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(draw)
    def drawn(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> str:
        text = io.StringIO()
        # The viewer's fonts draw the text, so glyphs that Matplotlib's lack do not matter.
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
            draw(*arguments, **keywords).savefig(text, format="svg", metadata={"Date": None})
        return text.getvalue()

    return drawn


def as_pixels(draw: Callable[[], Figure]) -> np.ndarray:
    """Draw a figure in the shared style, and return its RGB bytes."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        canvas = FigureCanvasAgg(draw())
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[:, :, :3]


def number_log_axis(axes: Axes) -> None:
    """Matplotlib writes a logarithmic axis's ticks as mathematical text, which is turned off here."""
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")


def short(name: str, most: int = 24) -> str:
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return name if len(name) <= most else name[: most - 1] + "…"


def svg_uri(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def picture_uri(floats: np.ndarray) -> str:
    """Pixels of shape (height, width, 1 or 3), from 0 to 1."""
    levels = np.rint(floats * 255).astype(np.uint8)
    image, encoded = Image.fromarray(levels[:, :, 0] if levels.shape[2] == 1 else levels), io.BytesIO()
    image.thumbnail((256, 256))
    image.save(encoded, "PNG")
    return "data:image/png;base64," + base64.b64encode(encoded.getvalue()).decode()
