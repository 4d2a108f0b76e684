"""Kernel settings and limits that GPU and RDMA jobs depend on."""

from collections import Counter

from preflight.checks.base import Node, NotApplicableError, Outcome, Tested, check, fail, ok, warn
from preflight.checks.gpu.vendors import vendors_of
from preflight.checks.host.probe import Host, Limit, single_flags
from preflight.checks.host.storage_probe import Filesystem
from preflight.checks.rdma.rails import rails
from preflight.checks.scopes import need_whole_bus, tuning, whole
from preflight.checks.trends import growth
from preflight.machine.readings import Gap, is_absent, known, need, optional
from preflight.model.units import GIB, size

# MERGED: The host's memory, processors and clock.


any_host = whole(lambda facts: facts.host)
gpu_host = tuning(lambda facts: facts.host)


@check("host.memory", any_host, reads="/proc/meminfo", tested=Tested.LIVE)
def memory(host: Host, node: Node, *, tolerance_pct: float = 2, min_free_pct: float = 2) -> Outcome:
    """A DIMM that fails training is left out at boot, and jobs sized for the node run out."""
    total, expected = need(host.memory_bytes) / GIB, node.profile.host.memory_gib
    if expected and total < expected * (1 - tolerance_pct / 100):
        return fail(
            f"{total:.0f} GiB of memory, expected {expected:.0f} GiB",
            "Look for a disabled DIMM in the BMC's event log.",
        )
    available = need(host.available_bytes) / GIB
    seen = f"{available:.1f} of {total:.1f} GiB available"
    if available < total * min_free_pct / 100:
        return warn(
            f"{seen}, expected at least {min_free_pct:g}%",
            "If no job is running, look for leftover processes and files in /dev/shm.",
        )
    return ok(seen)


def each_memory_controller(node: Node) -> dict[str, str]:
    controllers = optional(need(node.facts.host).memory_controllers)
    if not controllers:
        raise NotApplicableError("the kernel does not count memory errors here")
    return {name: name for name in controllers}


@check("host.ecc", each_memory_controller, reads="/sys/devices/system/edac", tested=Tested.CAPTURES)
def ecc(name: str, node: Node, *, corrected_per_minute: float = 10) -> Outcome:
    """An uncorrected memory error kills whatever owned the page; a flood of corrected ones
    comes before it.
    """
    remedy = f"Find the DIMM under /sys/devices/system/edac/mc/{name}, and replace it."
    if count := need(need(need(node.facts.host).memory_controllers)[name].uncorrected):
        return fail(f"{count} uncorrected memory errors since boot, expected none", remedy, count)
    corrected = growth(node, lambda f: need(need(f.host).memory_controllers)[name].corrected)
    seen = f"{corrected.count} corrected memory errors {corrected.span}"
    if corrected.per_minute > corrected_per_minute:
        return warn(f"{seen}, expected at most {corrected_per_minute:g} a minute", remedy)
    return ok(seen)


@check("host.cpus", any_host, reads="/sys/devices/system/cpu/online", tested=Tested.LIVE)
def cpus(host: Host, node: Node) -> Outcome:
    """Cores that are offline, or SMT that a BIOS reset turned off, starve the data loaders."""
    count, expected = len(need(host.cpus_online)), node.profile.host.cpus
    if expected is None:
        raise NotApplicableError(f"{count} CPUs online, and no profile says how many to expect")
    if count < expected:
        return fail(
            f"{count} CPUs online, expected {expected}",
            "Check SMT in the BIOS, and /sys/devices/system/cpu/offline.",
        )
    return ok(f"{count} CPUs online")


@check("host.governor", gpu_host, reads="each CPU's scaling_governor")
def governor(host: Host, node: Node) -> Outcome:
    """A CPU that saves power launches kernels late, and every other rank waits for it."""
    online = need(host.cpus_online)
    if all(map(is_absent, host.governors.values())):
        raise NotApplicableError("the kernel does not set the CPUs' frequency here")
    others = [name for name in map(need, host.governors.values()) if name != "performance"]
    if others:
        return warn(
            f"{len(others)} of {len(online)} CPUs use the {others[0]} governor, "
            "expected performance",
            "Run `cpupower frequency-set -g performance`, also at boot.",
        )
    return ok(f"all {len(online)} CPUs use the performance governor")


@check("host.clock", gpu_host, reads="the kernel's clock error (adjtimex)", tested=Tested.LIVE)
def clock(host: Host, node: Node, *, max_error_seconds: float = 15) -> Outcome:
    """Slurm's credentials expire on a node whose clock drifts, and its logs mislead."""
    # The kernel's bound grows while nothing disciplines the clock, and stops at 16 s.
    if (error := need(host.clock_error)) > max_error_seconds:
        return warn(
            f"the clock is not synchronised: it may be {error:g} s or more out, "
            f"expected at most {max_error_seconds:g} s",
            "Start chrony or another time daemon, and check that it reaches its servers.",
        )
    return ok(f"the clock is synchronised to within {error:.3f} s")


@check("host.boot_flags", any_host, reads="/proc/cmdline")
def boot_flags(host: Host, node: Node) -> Outcome:
    """A kernel update can drop a flag, such as the one that keeps the GPUs' large BARs."""
    expected = node.profile.host.boot_flags
    if expected is None:
        vendors = vendors_of(need(node.facts.gpus).devices)
        expected = [flag for vendor in vendors for flag in vendor.boot_flags]
        if not expected or host.is_virtual:
            raise NotApplicableError("applies to Instinct GPUs on bare metal")
    booted_with = need(host.boot_flags)
    wanted = [flag for word in expected for flag in single_flags(word)]
    if missing := [flag for flag in wanted if flag not in booted_with]:
        return warn(
            f"booted without {' '.join(missing)}, expected on the kernel's command line",
            "Add it in the boot loader and reboot, or list your own host.boot_flags in a profile.",
        )
    return ok(f"booted with {' '.join(wanted)}" if wanted else "no flag is expected")


@check("host.iommu", any_host, reads="each GPU's iommu_group/type; /proc/cmdline")
def iommu(host: Host, node: Node) -> Outcome:
    """An IOMMU that translates GPU-to-GPU traffic slows RCCL down, or hangs it."""
    vendors = vendors_of(need(node.facts.gpus).devices)
    if not any(vendor.needs_iommu_passthrough for vendor in vendors) or host.is_virtual:
        raise NotApplicableError("applies to Instinct GPUs on bare metal")
    need_whole_bus(node)
    routes = need(node.facts.routes)
    modes = [need(routes[gpu.address]).iommu_mode for gpu in need(node.facts.gpus).devices]
    remedy = "Add iommu=pt to the kernel's command line, and reboot."
    if not all(map(is_absent, modes)):
        translated = Counter(mode for mode in map(need, modes) if mode != "identity")
        for mode, count in translated.items():
            return warn(f"the IOMMU is in {mode} mode for {count} GPUs, expected identity", remedy)
        return ok("the IOMMU passes GPU traffic through")
    # No group: it is off, or the kernel is too old to say. Only the command line can tell.
    settled = {"iommu=pt", "iommu.passthrough=1", "iommu=off", "amd_iommu=off", "intel_iommu=off"}
    if flags := settled.intersection(need(host.boot_flags)):
        return ok(f"booted with {' '.join(sorted(flags))}")
    if host.iommus == []:
        return ok("the IOMMU is off")
    return warn("booted without iommu=pt, expected the IOMMU to pass GPU traffic through", remedy)


@check("host.huge_pages", gpu_host, reads="/sys/kernel/mm/transparent_hugepage/enabled")
def huge_pages(host: Host, node: Node) -> Outcome:
    """Without transparent huge pages, pinning memory is slow; on MI300A so is all GPU memory."""
    is_apu = any(gpu.spec.is_apu for gpu in need(node.facts.gpus).devices)
    accepted = ["always"] if is_apu else ["always", "madvise"]
    if (mode := need(host.huge_pages)) not in accepted:
        return warn(
            f"transparent huge pages are set to {mode}, expected {' or '.join(accepted)}",
            "Add transparent_hugepage=always to the kernel's command line.",
        )
    return ok(f"transparent huge pages are set to {mode}")


def each_memlock(node: Node) -> dict[str, Limit]:
    """Our own limit proves nothing, unless we are inside a job."""
    if not need(node.facts.rdma).nics:
        raise NotApplicableError("no RDMA device found")
    host = need(node.facts.host)
    limits = {"slurmd": need(host.slurmd_memlock), "job": need(host.job_memlock)}
    if not any(limits.values()):
        raise NotApplicableError("no slurmd is running")
    return {whose: limit for whose, limit in limits.items() if limit}


@check("host.memlock", each_memlock, reads="/proc/PID/limits of slurmd, and of the job if in one")
def memlock(limit: Limit, node: Node, *, warn_gib: float = 32, fail_gib: float = 1) -> Outcome:
    """RDMA locks its buffers in memory, and jobs inherit their limit from slurmd."""
    seen = f"may lock {size(limit.soft)} of memory"
    if limit.soft >= warn_gib * GIB:
        return ok(seen)
    # A job can raise a soft limit, and a job's own limit may be its user's doing.
    is_ceiling = limit is need(node.facts.host).slurmd_memlock and limit.hard < fail_gib * GIB
    return (fail if is_ceiling and rails(node) else warn)(
        f"{seen}, expected at least {warn_gib:g} GiB",
        "Set LimitMEMLOCK=infinity in slurmd's systemd unit, which ignores limits.conf, and "
        "PropagateResourceLimitsExcept=MEMLOCK in slurm.conf.",
    )


# MERGED: Shared memory, free space and the mounts that jobs need.


def _filesystem(node: Node, path: str) -> Filesystem:
    return need(need(node.facts.filesystems)[path])


@check("host.shm", tuning(lambda _: "/dev/shm"), reads="statfs of /dev/shm")
def shared_memory(path: str, node: Node, *, min_free_gib: float = 8) -> Outcome:
    """RCCL and PyTorch's data loaders pass buffers through it, and die when it is full."""
    space = need(_filesystem(node, path).space)
    seen = f"{path} has {size(space.free_bytes)} free of {size(space.total_bytes)}"
    if space.free_bytes >= min_free_gib * GIB:
        return ok(seen)
    too_small = space.total_bytes < min_free_gib * GIB
    return warn(
        f"{seen}, expected at least {min_free_gib:g} GiB free",
        "Mount it larger; in a container, raise --shm-size."
        if too_small
        else "If no job is running, remove what earlier jobs left there.",
    )


def each_local_disk(_: Node) -> dict[str, str]:
    return {path: path for path in ("/", "/tmp")}


@check("host.disk", each_local_disk, reads="statfs of / and /tmp", tested=Tested.LIVE)
def disk(path: str, node: Node, *, min_free_mib: float = 256) -> Outcome:
    """Compilers, caches and logs fail in confusing ways on a full disk."""
    filesystem = _filesystem(node, path)
    space, mount = need(filesystem.space), known(filesystem.mount)
    if path == "/" and mount and mount.read_only:
        raise NotApplicableError("/ is a read-only image")
    seen = f"{size(space.free_bytes)} free of {size(space.total_bytes)}"
    if space.free_files == 0:
        return warn(f"no inode is free, with {seen}", "Remove small files, such as old caches.")
    # A tmpfs or ramfs without a limit has no size.
    if space.total_bytes and space.free_bytes < min_free_mib * 2**20:
        return warn(f"{seen}, expected at least {min_free_mib:g} MiB", "Free some space.")
    return ok(seen)


def each_required_mount(node: Node) -> dict[str, str]:
    if not node.profile.host.mounts:
        raise NotApplicableError("no profile names any mounts")
    return {path: path for path in node.profile.host.mounts}


@check("host.mount", each_required_mount, reads="/proc/mounts; statfs", tested=Tested.LIVE)
def mount(path: str, node: Node) -> Outcome:
    """A job hangs on a dead mount, and writes to the local disk where one is missing."""
    filesystem = _filesystem(node, path)
    remedy = "Check the file server and the network to it, then mount it again."
    if isinstance(filesystem.space, Gap) and filesystem.space.kind == "hung":
        return fail(f"{filesystem.space}, expected an answer at once", remedy)
    if (mounted := need(filesystem.mount)) is None:
        return fail("not mounted, expected a mount point", remedy)
    # Being denied is about who we are, as under root squashing; it shows a server that answers.
    if filesystem.refusal not in (None, "Permission denied"):
        return fail(f"{filesystem.refusal}, expected a working {mounted.kind} mount", remedy)
    if filesystem.refusal is None:
        need(filesystem.space)
    return ok(f"{mounted.kind} is mounted and answers")
