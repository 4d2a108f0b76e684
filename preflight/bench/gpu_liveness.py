"""The liveness test: a quick check that each GPU can allocate memory and multiply two matrices."""

import re
import time
from collections.abc import Iterator, Sequence
from threading import Event

from preflight.bench.fork_client import ForkServer, Message, WorkerError
from preflight.bench.outcome import REBOOT_AND_RETEST, RUN_DIAGNOSTICS, failed, passed, skipped
from preflight.bench.plan import torch_indices
from preflight.bench.process import TORCH_ENVIRONMENT, describe_exit
from preflight.checks.facts import Facts
from preflight.model.report import Finding

CHECK = "bench.liveness"
TIMEOUT_SECONDS = 90  # from when torch has loaded; the GPUs' own libraries load after that
# Errors that mean a torch build that does not fit this GPU, or memory that another process took.
_NOT_A_GPU_FAULT = re.compile(
    r"^(Import|ModuleNotFound|Attribute|Type|OS|NotImplemented|Assertion)Error|^SIG(KILL|TERM|ILL)"
    r"|no kernel image|invalid device function|NoBinaryForGpu|TensileLibrary|out of memory"
    r"|driver.* (too old|insufficient)|busy or unavailable",
    re.I,
)


def check_gpu_liveness(
    facts: Facts, addresses: Sequence[str], python: Sequence[str], cancel: Event
) -> list[Finding]:
    """Test these GPUs, and return a finding for each (`skip` if untested), or none if cancelled."""
    results: dict[str, Message] = {}
    default: Message = {"kind": "not_run", "reason": "the worker exited with no result"}
    started = None
    with ForkServer(python, TORCH_ENVIRONMENT, cancel) as server:
        try:
            started = server.wait_until_started()
            for address, result in _test_gpus(server, facts, addresses, started["torch"]):
                results.setdefault(address, result)
        except WorkerError as error:
            if error.how == "cancelled":
                return []
            has_hung = started and error.how == "timed out"
            default = {"kind": "hung"} if has_hung else {"kind": "not_run", "reason": str(error)}
    return [_finding(address, results.get(address, default)) for address in addresses]


def _test_gpus(
    server: ForkServer, facts: Facts, addresses: Sequence[str], version: str
) -> Iterator[tuple[str, Message]]:
    """Test all the GPUs at once, each in its own child, and yield each address with its result."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    indices = torch_indices(facts, server.visible_gpus(deadline))
    tested = [address for address in addresses if address in indices]
    for address in set(addresses) - indices.keys():
        yield address, {"kind": "not_run", "reason": f"torch {version} does not see this GPU"}
    calls = [{"index": indices[address]} for address in tested]
    for call_index, message in server.run_all("devices.check_liveness", calls, deadline):
        if message["kind"] in ("alive", "wrong", "raised"):
            yield tested[call_index], message
        elif message["kind"] == "exited" and message["code"]:
            yield tested[call_index], {"kind": "died", "error": describe_exit(message["code"])}


def _finding(address: str, result: Message) -> Finding:
    match result:
        case {"kind": "alive"}:
            return passed(CHECK, "it allocates memory and multiplies matrices", address)
        case {"kind": "not_run", "reason": reason}:
            return skipped(CHECK, reason, address)
        case {"error": error} if _NOT_A_GPU_FAULT.search(error):
            return skipped(CHECK, f"torch cannot use this GPU ({error})", address)
        case {"error": error}:
            seen, remedy = f"ended with {error}", REBOOT_AND_RETEST
        case {"kind": "hung"}:
            seen, remedy = f"hung for {TIMEOUT_SECONDS:g} s", REBOOT_AND_RETEST
        case _:
            seen, remedy = "gave a wrong result", RUN_DIAGNOSTICS
    message = f"a small matrix product {seen}, expected the right result at once"
    return failed(CHECK, message, remedy, address)
