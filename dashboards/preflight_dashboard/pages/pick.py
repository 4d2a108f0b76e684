"""The Pick page: the best nodes for a job."""

from preflight.model.questions.selection import SelectionQuestion
from preflight_dashboard.forms import MAX_AGE_IN_HOURS, QuestionPage
from preflight_dashboard.pages import NavigationEntry
from preflight_server.features.selection import select_nodes

NAVIGATION = NavigationEntry(50, "Jobs", "Pick", path="pick")
router = QuestionPage(
    "pick", "pick.html", SelectionQuestion, select_nodes, {"max_hours": MAX_AGE_IN_HOURS}
).router()
