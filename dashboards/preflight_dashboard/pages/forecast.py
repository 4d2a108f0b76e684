"""The Forecast page: the speed and reliability to expect from a set of nodes."""

from preflight.model.questions.forecast import ForecastQuestion, parse_allreduce_size
from preflight_dashboard.forms import ConvertedInput, QuestionPage
from preflight_dashboard.pages import NavigationEntry
from preflight_server.features.forecast import forecast_job

INPUTS = {
    "size": ConvertedInput(
        "bytes", parse_allreduce_size, "enter at most 1TiB, such as 256MiB", default="1GiB"
    ),
    "minutes": ConvertedInput(
        "checkpoint_seconds",
        lambda minutes: round(60 * float(minutes)),
        "enter the minutes that a checkpoint takes, such as 5, up to one day",
        default="5",
    ),
}

NAVIGATION = NavigationEntry(70, "Jobs", "Forecast", path="forecast")
router = QuestionPage("forecast", "forecast.html", ForecastQuestion, forecast_job, INPUTS).router()
