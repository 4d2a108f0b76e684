"""The Jinja environment. It imports no server code, since `preflight report` also uses it."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from preflight.model import placement, units
from preflight.model.questions import forecast, projection
from preflight.model.questions.selection import describe_selection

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
    "number": units.format_number,
    "merits": describe_selection,
    "require_nodes": placement.require_nodes,
    "size": units.format_size,
    "thousands": "{:,}".format,
    # A forecast is worded as the command words it.
    "precise_duration": forecast.format_precise_duration,
    "allreduce_text": forecast.allreduce_detail,
    "failures_title": forecast.failures_heading,
    "failures_text": forecast.failures_detail,
    "checkpoint_title": forecast.checkpoint_heading,
    "checkpoint_text": forecast.checkpoint_detail,
    "slowest_text": forecast.slowest_part_detail,
}
templates.globals["projection"] = projection  # likewise
