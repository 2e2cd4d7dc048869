"""One self-contained HTML page from a template and Matplotlib figures."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure


def new_figure(width: float = 9.0, height: float = 3.2) -> Figure:
    """A figure in inches that is unknown to pyplot, so a notebook's state is left alone."""
    return Figure(figsize=(width, height), layout="constrained")


def render(template: str, context: dict[str, Any]) -> str:
    """Fill a template. Text is escaped, and `figure | picture` gives an image's source."""
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["picture"] = _data_url
    pages.filters["percent"] = "{:.1%}".format
    pages.filters["count"] = "{:,}".format
    return pages.get_template(template).render(context)


def _data_url(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
