"""Which nodes should a job have?"""

from preflight.model.questions.selection import SelectionQuestion
from preflight_dashboard.forms import MAX_HOURS, QuestionPage
from preflight_dashboard.navigation import Entry
from preflight_server.features.selection import selection_of

NAVIGATION = Entry(50, "Jobs", "Pick", path="pick")
router = QuestionPage(
    "pick", "pick.html", SelectionQuestion, selection_of, {"max_hours": MAX_HOURS}
).router()
