"""A short test that GPUs work at all: bind, allocate, and multiply two small matrices."""

import re
import time
from collections.abc import Iterator, Sequence
from threading import Event

from preflight.bench.fork_client import ForkServer, Message, WorkerError, describe_exit
from preflight.bench.outcome import passed, skipped
from preflight.bench.plan import choose_gpus, driver_order
from preflight.bench.variables import FOR_TORCH
from preflight.checks.facts import Facts
from preflight.model.report import MAX_TEXT, Finding, Status, clip

CHECK = "bench.liveness"
ANSWER_SECONDS = 90  # from when torch has loaded; the GPUs' own libraries load after that
REMEDY = "Look at the kernel log, then reset the GPU or reboot; if it recurs, replace the GPU."
# A torch that does not fit this GPU, or memory that somebody else took.
_NOT_THE_GPU = re.compile(
    r"^(Import|ModuleNotFound|Attribute|Type|OS|NotImplemented|Assertion)Error|^SIG(KILL|TERM|ILL)"
    r"|no kernel image|invalid device function|NoBinaryForGpu|TensileLibrary|out of memory"
    r"|driver.* (too old|insufficient)|busy or unavailable",
    re.I,
)


def try_gpus(
    facts: Facts, addresses: Sequence[str], python: Sequence[str], cancel: Event
) -> list[Finding]:
    """Returns a finding for each GPU, or none if cancelled. A `skip` says why it could not run."""
    results: dict[str, Message] = {}
    otherwise: Message = {"kind": "not_run", "why": "the worker exited with no result"}
    started = None
    with ForkServer(python, FOR_TORCH, cancel) as server:
        try:
            started = server.wait_until_started()
            for address, result in _results(server, facts, addresses, started["torch"]):
                results.setdefault(address, result)
        except WorkerError as error:
            if error.how == "cancelled":
                return []
            has_hung = started and error.how == "timed out"
            otherwise = {"kind": "hung"} if has_hung else {"kind": "not_run", "why": str(error)}
    return [_finding(address, results.get(address, otherwise)) for address in addresses]


def _results(
    server: ForkServer, facts: Facts, addresses: Sequence[str], version: str
) -> Iterator[tuple[str, Message]]:
    """Tests all the GPUs at once, each in a child that waits for no other."""
    deadline = time.monotonic() + ANSWER_SECONDS
    visible, tested, calls = server.visible_gpus(deadline), [], []
    for address in addresses:
        if chosen := choose_gpus([address], visible, driver_order(facts)):
            tested.append(address)
            calls.append({"index": chosen[0]})
        else:
            yield address, {"kind": "not_run", "why": f"torch {version} does not see this GPU"}
    for number, message in server.run_all("liveness.try_gpu", calls, deadline):
        if message["kind"] in ("alive", "wrong", "raised"):
            yield tested[number], message
        elif message["kind"] == "exited" and message["code"]:
            yield tested[number], {"kind": "died", "error": describe_exit(message["code"])}


def _finding(address: str, result: Message) -> Finding:
    match result:
        case {"kind": "alive"}:
            return passed(CHECK, "it allocates memory and multiplies", address)
        case {"kind": "wrong"}:
            return _failed(address, "a small matrix product came out wrong")
        case {"kind": "hung"}:
            return _failed(address, f"a small matrix product hung for {ANSWER_SECONDS:g} s")
        case {"error": error} if _NOT_THE_GPU.search(error):
            return skipped(CHECK, f"torch cannot use this GPU ({error})", address)
        case {"error": error}:
            return _failed(address, f"a small matrix product ended with {error}")
    return skipped(CHECK, result["why"], address)


def _failed(address: str, seen: str) -> Finding:
    message = clip(f"{seen}, expected the right result at once", MAX_TEXT)
    return Finding(
        check=CHECK, status=Status.FAIL, component=address, message=message, remedy=REMEDY
    )
