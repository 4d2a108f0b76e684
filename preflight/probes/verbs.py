"""What a program gets from libibverbs. It loads vendors' code, so a child asks."""

import errno
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from preflight.machine import Machine
from preflight.readings import Gap, GapError, Reading, is_absent, need, parsed

COMMAND = "verbs devices"
SECONDS = 12.0
KERNEL_INTERFACE = "/sys/class/infiniband_verbs/abi_version"
# Any other error may be ours: no permission, no locked memory, or a provider that does not fit.
DEVICE_ERRORS = (errno.EIO, errno.ETIMEDOUT, errno.ENODEV, errno.ENXIO, errno.ENETDOWN)

# It lists the devices. Given a name, it makes a completion queue there, which takes firmware.
_CHILD = """
import ctypes, json, sys
try:
    verbs = ctypes.CDLL("libibverbs.so.1", use_errno=True)
except OSError:
    sys.exit(print(json.dumps({"devices": None})))
pointer, count = ctypes.c_void_p, ctypes.c_int(0)
verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
verbs.ibv_get_device_name.restype = ctypes.c_char_p
listed = verbs.ibv_get_device_list(ctypes.byref(count))
devices = [pointer(listed[index]) for index in range(count.value)]
names = [verbs.ibv_get_device_name(device).decode() for device in devices]
answer = {"devices": names}
for name in set(sys.argv[1:]) & set(names):
    print("opening", flush=True)
    verbs.ibv_open_device.restype = verbs.ibv_create_cq.restype = pointer
    context = verbs.ibv_open_device(devices[names.index(name)])
    queue = context and verbs.ibv_create_cq(pointer(context), 1, None, None, 0)
    answer["errno"] = 0 if queue else ctypes.get_errno() or -1
print(json.dumps(answer))
"""
_ASK = (sys.executable, "-I", "-S", "-c", _CHILD)


@dataclass(frozen=True)
class Verbs:
    devices: list[str]
    warnings: list[str]  # the library's own words on why it left a device out
    kernel_offers_it: bool


def probe_verbs(machine: Machine) -> Verbs:
    output = need(machine.run(COMMAND, _ASK, SECONDS))
    if output.hung:
        raise GapError(Gap("hung", "libibverbs", f"within {SECONDS:g} s"))
    if output.code:
        raise GapError(Gap("unreadable", "libibverbs' devices", output.complaint))
    devices = need(parsed(output.stdout, _devices, COMMAND))
    if devices is None:
        fix = "Install rdma-core, or turn this check off if every job brings its own in an image."
        raise GapError(Gap("absent", "libibverbs", "is not installed", fix))
    lines = (line.partition("Warning: ")[2] for line in output.stderr.splitlines())
    warnings = [line for line in lines if line]
    return Verbs(devices, warnings, not is_absent(machine.read_bytes(KERNEL_INTERFACE)))


def try_devices(machine: Machine, names: Sequence[str]) -> dict[str, Reading[str | None]]:
    """Return for each RDMA device None if its firmware answers, or else what went wrong."""
    return machine.memory.watch.each(names, partial(_try_device, machine))


def _try_device(machine: Machine, name: str) -> Reading[str | None]:
    output = need(machine.run(f"verbs {name}", [*_ASK, name], SECONDS))
    if output.hung and "opening" in output.stdout:
        return f"no answer within {SECONDS:g} s"
    number = parsed(
        output.stdout, lambda text: int(json.loads(text.splitlines()[-1])["errno"]), name
    )
    if isinstance(number, Gap):
        return Gap("unreadable", name, "libibverbs does not offer it", "See rdma.verbs.")
    if number and number not in DEVICE_ERRORS:
        return Gap(
            "unreadable", name, os.strerror(number), f"See that `ibv_devinfo -d {name}` works."
        )
    return os.strerror(number) if number else None


def _devices(stdout: str) -> list[str] | None:
    names = json.loads(stdout.splitlines()[-1])["devices"]  # a provider may print too
    return None if names is None else [name.strip() for name in names]
