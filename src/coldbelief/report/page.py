"""Pages from templates. Everything that a user typed is escaped, and nothing is fetched."""

import platform
from functools import cache
from importlib.metadata import version
from typing import Any

import jinja2

from coldbelief import __version__
from coldbelief.report.drawing import picture_uri, svg_uri

_LIBRARIES = ("torch", "numba", "numpy", "scikit-learn", "dimod")


def versions() -> dict[str, str]:
    return {
        "coldbelief": __version__,
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
    }


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(versions=versions(), **values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("coldbelief.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(svg_uri=svg_uri, picture_uri=picture_uri)
    return environment
