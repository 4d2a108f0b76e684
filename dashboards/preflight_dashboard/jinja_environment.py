"""The Jinja environment. It imports no server code, since `preflight report` also uses it."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from preflight.model import hostlist, placement, units
from preflight.model.questions import forecast, projection, selection

templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,  # a misspelt name raises, rather than rendering as nothing
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {
    "avoid_nodes": placement.avoid_nodes,
    "counted": units.format_count,
    "datetime": units.to_datetime,
    "duration": units.format_duration,
    "fold": hostlist.fold,
    "number": units.format_number,
    "precise_duration": forecast.format_precise_duration,
    "require_nodes": placement.require_nodes,
    "size": units.format_size,
    "thousands": "{:,}".format,
}
# These answers are worded as the commands word them.
templates.globals |= {"forecast": forecast, "projection": projection, "selection": selection}
