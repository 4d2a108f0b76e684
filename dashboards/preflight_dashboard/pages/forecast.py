"""What will this set of nodes give a job?"""

from preflight.model.questions.forecast import ForecastQuestion, payload_in
from preflight_dashboard.forms import Input, QuestionPage
from preflight_dashboard.navigation import Entry
from preflight_server.features.forecast import forecast_of

INPUTS = {
    "size": Input("bytes", payload_in, "give up to 1TiB, like 256MiB", default="1GiB"),
    "minutes": Input(
        "checkpoint_seconds",
        lambda minutes: round(60 * float(minutes)),
        "write how long a checkpoint takes, like 5, and at most a day",
        default="5",
    ),
}

NAVIGATION = Entry(70, "Jobs", "Forecast", path="forecast")
router = QuestionPage("forecast", "forecast.html", ForecastQuestion, forecast_of, INPUTS).router()
