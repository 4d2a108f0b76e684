"""One node's part in a fabric run, from its start to its exit code."""

import signal
from contextlib import closing, suppress
from threading import Thread

from preflight.analysis.fabric.attribution import attribute
from preflight.bench.fork_client import ForkServer
from preflight.bench.variables import FOR_GPUS
from preflight.checks.base import Node
from preflight.checks.facts import gather_facts
from preflight.fabric.control_channel import Hub
from preflight.fabric.failover import Contact, LeaderLostError, find_leader
from preflight.fabric.leader import USUAL_BYTES, Leader, new_run
from preflight.fabric.member import Member
from preflight.fabric.messages import Candidate
from preflight.fabric.rank_info import MOST_LEADERS, Place
from preflight.fabric.request import Audience, Request
from preflight.machine import open_machine
from preflight.model.errors import PreflightError
from preflight.model.fabric import Absence
from preflight.model.profile import Profile
from preflight.model.settings import Settings
from preflight.scheduler.factory import scheduler_for

ALONE = "it is the only node, and a link has two ends; run on two or more, as with `srun --nodes=2`"


def take_part(
    place: Place, request: Request, settings: Settings, profile: Profile, audience: Audience
) -> int:
    node = Node(gather_facts(open_machine(None, quick=True), profile), profile)
    name = settings.node or node.facts.identity.name
    if place.count == 1:
        absence = Absence(node=name, reason=ALONE)
        size = request.size or USUAL_BYTES["gloo"]
        run = new_run(place, backend="none", bytes=size, nodes=[name], absences=[absence])
        audience.show(attribute(run, settings.min_loss_pct))
        return 1
    try:
        with ForkServer(settings.bench_python, FOR_GPUS) as workers:
            workers.wait_until_started()
            member = Member(workers, node, name, place, request.timeout)
            code = _serve(workers, member, request, settings, audience)
            # The first task to exit with 1 may get the others terminated, which would hide it.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return code
    except PreflightError as error:  # the output of many nodes may come through one pipe
        raise PreflightError(f"{name}: {error}") from error


def _serve(
    workers: ForkServer, member: Member, request: Request, settings: Settings, audience: Audience
) -> int:
    """Under one leader after another, until one finishes."""
    place, timeout = member.place, request.timeout
    line = place.candidates
    trouble = f"{_described(line[0])} did not answer within {timeout:g} s"
    for _ in range(MOST_LEADERS):
        if not (contact := find_leader(line, place, timeout, scheduler_for(settings))):
            break
        leader = contact.candidate
        try:
            if leader.index != place.index:
                return member.follow(contact)
            with closing(Hub(workers, contact, place, timeout)) as hub:
                if leader.index:
                    audience.say(f"{trouble}, so {leader.name} leads, from the start")
                Thread(target=_follow_ourselves, args=(member, contact), daemon=True).start()
                return Leader(hub, place, request, settings, audience).lead()
        except LeaderLostError as error:
            workers.check()
            trouble = f"{_described(leader)} {error}"
        place = member.place
        line = [candidate for candidate in place.candidates if candidate.index > leader.index]
    fix = "that node" if place.is_by_slurm else "that node, MASTER_ADDR and MASTER_PORT"
    raise PreflightError(
        f"{trouble}, and no other node could take over; check {fix}, or raise --timeout"
    )


def _follow_ourselves(member: Member, contact: Contact) -> None:
    with suppress(LeaderLostError, PreflightError):  # the leader finds out by itself
        member.follow(contact)


def _described(leader: Candidate) -> str:
    return f"the leader ({leader.name}, at {leader.host}:{leader.port})"
