"""One self-contained HTML page from a template and Matplotlib figures."""

import base64
import io
import warnings
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from .options import spell_as_flags


def new_figure(width: float = 9.0, height: float = 3.2) -> Figure:
    """A figure in inches that is unknown to pyplot, so a notebook's state is left alone."""
    return Figure(figsize=(width, height), layout="constrained")


def render(package: str, template: str, context: dict[str, Any]) -> str:
    """Fill a template of `package`, escaping text. `figure | picture` gives an image's source."""
    pages = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        lstrip_blocks=True,
    )
    pages.filters["picture"] = _data_url
    pages.filters["percent"] = "{:.1%}".format
    pages.filters["count"] = "{:,}".format
    pages.filters["metres"] = metres
    pages.filters["time_span"] = time_span
    pages.filters["flags"] = spell_as_flags
    with warnings.catch_warnings():
        # A zone's name may be in a script that the figures' font lacks. The tables still have it.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        return pages.get_template(template).render(context)


def metres(length: float) -> str:
    return f"{length:,.{0 if length >= 100 else 1 if length >= 10 else 2}f}\N{NO-BREAK SPACE}m"


def time_span(seconds: float | None) -> str:
    """Write a length of time to two digits or more, such as "84 min" or "3.5 h". None gives ""."""
    if seconds is None:
        return ""
    units = (3 * 86_400, 86_400, "days"), (4 * 3600, 3600, "h"), (120, 60, "min"), (-1, 1, "s")
    value, unit = next((seconds / size, unit) for least, size, unit in units if seconds >= least)
    return f"{value:,.0f} {unit}" if value >= 10 else f"{round(value, 1):g} {unit}"


def _data_url(figure: Figure) -> str:
    png = io.BytesIO()
    figure.set_dpi(130)
    FigureCanvasAgg(figure).print_png(png, metadata={"Software": None})  # `savefig` draws twice.
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
