"""Whether a burn-in that was killed still keeps nodes from jobs."""

from collections.abc import Iterator

from preflight.model import hostlist
from preflight.scheduler.factory import reservations_for
from preflight_cli.burn_in.reservations import abandoned
from preflight_cli.doctor.notes import Note, fail
from preflight_cli.doctor.situation import SLURM_SECONDS, Situation, SlurmView


def check_burn_ins(here: Situation) -> Iterator[Note]:
    if not isinstance(here.slurm, SlurmView):
        return  # which the hooks' check has said
    existing = reservations_for(here.settings, SLURM_SECONDS).by_name()
    for owner in abandoned(existing):
        if guard := existing.get(owner.guard):
            nodes = hostlist.fold(guard.nodes)
            fix = (
                f"Run `preflight burn-in '{nodes}'` again; or see that each is drained, and run "
                f"`scontrol delete reservation={guard.name}`."
            )
            yield fail("burn-in", f"one did not finish, and keeps {nodes} reserved", fix)
