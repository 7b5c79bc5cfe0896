"""Render the report's Jinja2 templates, which escape every value."""

import base64
from collections.abc import Iterable

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure
from PIL import Image

from ...analysis.plotting import encode_svg
from ...evaluation.formatting import escape_text
from ..predictions import encode_jpeg


def encode_data_url(image: Image.Image | Figure) -> str:
    """Return `image` as a data URL: SVG for a matplotlib figure, and JPEG for a Pillow image."""
    if isinstance(image, Figure):
        subtype, content = "svg+xml", encode_svg(image)
    else:
        subtype, content = "jpeg", encode_jpeg(image, 88)
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=lambda value: escape_text(value) if type(value) is str else value,  # Not `Markup`.
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_ENVIRONMENT.filters["data_url"] = encode_data_url
_ENVIRONMENT.policies["json.dumps_kwargs"] = dict(separators=(",", ":"))  # Unsorted keys.


def render_template(name: str, **context: object) -> Markup:
    """Return the HTML of `templates/{name}.html`, rendered with `context`."""
    return Markup(_ENVIRONMENT.get_template(f"{name}.html").render(context))


def render_page(title: str, sections: Iterable[Markup]) -> bytes:
    return render_template("page", title=title, sections=sections).encode()
