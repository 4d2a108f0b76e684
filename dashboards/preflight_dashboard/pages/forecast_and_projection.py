"""The Forecast and Projection pages: what a job can expect of some nodes, or of a GPU."""

from preflight.model.questions.forecast import ForecastQuestion, parse_allreduce_size
from preflight.model.questions.projection import ProjectionQuestion, parse_config
from preflight_dashboard.forms import ConvertedInput, add_question_page
from preflight_dashboard.rendering import PageRouter, Tab
from preflight_server.features.forecast import forecast_job
from preflight_server.features.projection import project_job

CHECKPOINT_INPUT = {
    "minutes": ConvertedInput(
        "checkpoint_seconds",
        lambda minutes: round(60 * float(minutes)),
        "enter the minutes that a checkpoint takes, such as 5, up to one day",
        default="5",
    ),
}
FORECAST_INPUTS = CHECKPOINT_INPUT | {
    "size": ConvertedInput(
        "bytes", parse_allreduce_size, "enter at most 1TiB, such as 256MiB", default="1GiB"
    ),
}
PROJECTION_INPUTS = CHECKPOINT_INPUT | {
    "model": ConvertedInput("config", parse_config, "paste the whole of a config.json"),
}

router = PageRouter("Jobs")
add_question_page(
    router, Tab(100, "Forecast", "forecast"), ForecastQuestion, forecast_job, FORECAST_INPUTS
)
add_question_page(
    router, Tab(110, "Projection", "projection"), ProjectionQuestion, project_job, PROJECTION_INPUTS
)
