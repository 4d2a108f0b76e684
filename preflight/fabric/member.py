"""What every node does, the leader's included: say hello, and carry out orders until released."""

import os
from contextlib import closing
from dataclasses import replace
from ipaddress import ip_address

from preflight.bench.fork_client import ForkServer
from preflight.bench.plan import whole_model
from preflight.checks.base import Node
from preflight.fabric.control_channel import HELLO, Line, open_store
from preflight.fabric.failover import Contact, LeaderLostError
from preflight.fabric.local_nics import Local
from preflight.fabric.messages import Answer, Connect, Hello, Measure, Prepare, Release
from preflight.fabric.rank_info import Place
from preflight.fabric.worker_pool import Crew
from preflight.model.errors import PreflightError


class Member:
    def __init__(self, workers: ForkServer, node: Node, name: str, place: Place, timeout: float):
        self._workers, self._name, self._timeout = workers, name, timeout
        self.place = place  # without Slurm, a leader tells us who comes after it
        # Its own groups meet here, so that the leader's store need not serve every worker.
        store, port = open_store(workers, 0, timeout)
        if port is None:
            raise PreflightError(f"torch cannot open a TCP port: {store.ending or 'it hangs'}")
        self._port, self._problem = port, None
        survey = workers.start("devices.survey")
        if not (found := survey.next(timeout)):
            cause = survey.ending or f"no answer within {timeout:g} s"
            self._problem = f"torch cannot list its GPUs ({cause}); run `preflight check` there"
        survey.kill()
        self._local = Local(node, found["gpus"] if found else [])
        self._is_rocm = bool(found and found["is_rocm"])

    def follow(self, leader: Contact) -> int:
        """The exit code that the leader gives."""
        with closing(Line(self._workers, leader, self.place, self._timeout)) as line:
            line.send(HELLO, self._hello(leader))
            try:
                release = self._obey(line)
            except LeaderLostError:
                # A node that was given up for dead may wake after the run has ended.
                for order in line.unread():
                    if isinstance(order, Release):
                        return order.exit_code
                raise
            line.sign_off()
            return release.exit_code

    def _obey(self, line: Line) -> Release:
        crew = Crew(self._workers, {}, 0, line.check)
        try:
            while not isinstance(order := line.receive(), Release):
                if isinstance(order, Prepare):
                    if not self.place.is_by_slurm:
                        self.place = replace(self.place, candidates=order.heirs, names=order.names)
                    crew.dismiss()
                    local = replace(self._local, interface=order.interface)
                    posts = local.baseline_posts if order.is_baseline else local.rail_posts
                    crew = Crew(
                        self._workers,
                        posts(order.devices),
                        order.bytes,
                        line.check,
                        order.is_baseline,
                    )
                    results = crew.prepare(order.seconds)
                elif isinstance(order, Connect):
                    results = crew.connect(order.seats, order.seconds)
                elif isinstance(order, Measure):
                    results = crew.measure(order.workers, order.seconds)
                else:
                    continue
                line.send(order.serial, Answer(results=results))
        finally:
            crew.dismiss()
        return order

    def _hello(self, leader: Contact) -> Hello:
        local = self._local
        return Hello(
            name=self._name,
            address=ip_address(leader.own_address),
            dialled=ip_address(leader.address),
            port=self._port,
            devices=local.devices(),
            gpus=len(local.visible),
            cpus=len(os.sched_getaffinity(0)),
            is_rocm=self._is_rocm,
            has_gpus=bool(local.gpus),
            gpu_model=whole_model(local.gpus),
            simulated=local.node.facts.identity.simulated,
            problem=self._problem,
        )
