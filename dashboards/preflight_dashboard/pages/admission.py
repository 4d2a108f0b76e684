"""May a job run on these nodes?"""

from collections import defaultdict

from fastapi import Response

from preflight import hostlist
from preflight.errors import PreflightError
from preflight.questions.selection import merits_of
from preflight_dashboard.causes import fold_by_cause
from preflight_dashboard.pages.job_form import JobForm, names_in, question_router
from preflight_dashboard.rendering import render
from preflight_dashboard.session import Viewer
from preflight_server.answers.admission import NOTHING_MORE, verdicts_of
from preflight_server.answers.requirements import unmet_by
from preflight_server.answers.selection import replacements_for

SHOWN_PROBLEMS = 100


class AdmissionForm(JobForm):
    spares: str = ""


def admission_page(viewer: Viewer, form: AdmissionForm) -> Response:
    try:
        names, offered = names_in(form.nodes) or [], names_in(form.spares)
        asked, mistake = form.requirements(), ""
    except PreflightError as error:
        names, offered, asked, mistake = [], None, NOTHING_MORE, str(error)
    verdicts, unmet = verdicts_of(viewer.fleet, names), unmet_by(viewer.fleet, names, asked)
    refused = {name for name, verdict in verdicts.items() if not verdict.admits()} | {*unmet}
    fit, short_of = verdicts.keys() - refused, defaultdict[str, dict[str, str]](dict)
    for name, each in unmet.items():
        short_of[each.why][name] = each.text
    offer = replacements_for(viewer.fleet, names, refused, offered, asked) if refused else None
    return render(
        viewer,
        "admission.html",
        422 if mistake else 200,
        form=form,
        mistake=mistake,
        asked=len(names),
        refused=len(refused),
        exclude=hostlist.fold(refused),
        fit=hostlist.fold(fit),
        problems=fold_by_cause(verdicts)[:SHOWN_PROBLEMS],
        unmet=[(said, hostlist.fold(said)) for said in short_of.values()],
        offer=offer,
        merits=offer and merits_of(offer),
        mended=offer and hostlist.fold([*fit, *offer.nodes]),
    )


router = question_router("admission", AdmissionForm, admission_page)
