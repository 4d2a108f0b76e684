"""The templates, apart from the server: the command fills in a report too."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from preflight.model import units
from preflight.model.questions import forecast
from preflight.model.questions.selection import merits_of


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:.4g}"


templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {
    "counted": units.counted,
    "duration": units.duration,
    "figure": figure,
    "merits": merits_of,
    "size": units.size,
    "thousands": "{:,}".format,
}
templates.globals["forecast_words"] = forecast
