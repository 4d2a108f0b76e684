"""Checks the host's memory, CPUs, clock, kernel settings, limits and file systems."""

from collections import Counter

from preflight.checks.base import Node, Outcome, SkipError, Tested, check, fail, ok, warn
from preflight.checks.facts import Facts
from preflight.checks.gpu.vendors import get_vendors
from preflight.checks.host.probe import Filesystem, Host, Limit, MemoryController, split_boot_flag
from preflight.checks.part_selection import need_full_bus_scan, whole_gpu_node, whole_node
from preflight.checks.rdma.rails import rails
from preflight.machine.missing_readings import Gap, is_absent, known, need, optional
from preflight.model.remedy import Remedy
from preflight.model.units import GIB, MIB, format_size

SAFE_IOMMU = {"iommu=pt", "iommu.passthrough=1", "iommu=off", "amd_iommu=off", "intel_iommu=off"}
LOCAL_DISKS = {"/": "/", "/tmp": "/tmp"}
_ONLY_INSTINCT = "applies only to AMD Instinct GPUs on bare metal"

any_host = whole_node(lambda facts: facts.host)
gpu_host = whole_gpu_node(lambda facts: facts.host)


@check("host.memory", any_host, reads="/proc/meminfo", tested=Tested.LIVE)
def memory(host: Host, node: Node, *, tolerance_pct: float = 2, min_free_pct: float = 2) -> Outcome:
    """Check that the node has as much memory as the profile expects, and that some is available.

    A DIMM that fails its training is left out at boot, and jobs sized for the node then run out of
    memory.
    """
    total, expected = need(host.memory_bytes) / GIB, node.profile.host.memory_gib
    if expected and total < expected * (1 - tolerance_pct / 100):
        return fail(
            f"{total:.0f} GiB of memory, expected {expected:.0f} GiB",
            Remedy("inspect", "Look for a disabled DIMM in the BMC's event log."),
        )
    available = need(host.available_bytes) / GIB
    seen = f"{available:.1f} of {total:.1f} GiB available"
    if available < total * min_free_pct / 100:
        return warn(
            f"{seen}, expected at least {min_free_pct:g}%",
            Remedy(
                "inspect",
                "If no job is running, look for leftover processes and files in /dev/shm.",
            ),
        )
    return ok(seen)


def each_memory_controller(node: Node) -> dict[str, str]:
    """Select each memory controller that counts errors, by its name."""
    controllers = optional(need(node.facts.host).memory_controllers)
    if not controllers:
        raise SkipError("the kernel does not count memory errors on this node")
    return {name: name for name in controllers}


@check("host.ecc", each_memory_controller, reads="/sys/devices/system/edac", tested=Tested.CAPTURES)
def ecc(name: str, node: Node, *, corrected_per_minute: float = 10) -> Outcome:
    """Check that system memory has no uncorrected error, and few corrected ones.

    An uncorrected error kills the process that owns the page. A flood of corrected ones often comes
    first.
    """
    advice = f"find the DIMM under /sys/devices/system/edac/mc/{name}, and replace it."

    def controller(facts: Facts) -> MemoryController:
        return need(need(facts.host).memory_controllers)[name]

    if count := need(controller(node.facts).uncorrected):
        message = f"{count} uncorrected memory errors since boot, expected none"
        remedy = Remedy("reboot", f"Reboot. If it happens again, {advice}")
        return fail(message, remedy, event=count)
    corrected = node.counter_growth(lambda facts: controller(facts).corrected)
    seen = f"{corrected.count} corrected memory errors {corrected.span}"
    if corrected.per_minute > corrected_per_minute:
        remedy = Remedy("inspect", f"If the errors continue, {advice}")
        return warn(f"{seen}, expected at most {corrected_per_minute:g} a minute", remedy)
    return ok(seen)


@check("host.cpus", any_host, reads="/sys/devices/system/cpu/online", tested=Tested.LIVE)
def cpus(host: Host, node: Node) -> Outcome:
    """Check that as many CPUs are online as the profile expects.

    Cores that are offline, or SMT that a BIOS reset turned off, starve the data loaders.
    """
    count, expected = len(need(host.cpus_online)), node.profile.host.cpus
    if expected is None:
        raise SkipError(f"{count} CPUs online, and no profile says how many to expect")
    if count < expected:
        return fail(
            f"{count} CPUs online, expected {expected}",
            Remedy("configure", "Check SMT in the BIOS, and /sys/devices/system/cpu/offline."),
        )
    return ok(f"{count} CPUs online")


@check("host.governor", gpu_host, reads="each CPU's scaling_governor", before_job=False)
def governor(host: Host, node: Node) -> Outcome:
    """Check that every CPU uses the performance governor.

    A CPU that saves power launches GPU kernels late, and every other rank waits for it.
    """
    online = need(host.cpus_online)
    if all(map(is_absent, host.governors.values())):
        raise SkipError("the kernel does not set the CPUs' frequency on this node")
    slow_governors = [name for name in map(need, host.governors.values()) if name != "performance"]
    if slow_governors:
        return warn(
            f"{len(slow_governors)} of {len(online)} CPUs use the {slow_governors[0]} governor, "
            "expected performance",
            Remedy(
                "configure", "Run `cpupower frequency-set -g performance`, now and at every boot."
            ),
        )
    return ok(f"all {len(online)} CPUs use the performance governor")


@check(
    "host.clock",
    gpu_host,
    reads="the kernel's clock error (adjtimex)",
    tested=Tested.LIVE,
    before_job=False,
)
def clock(host: Host, node: Node, *, max_error_seconds: float = 15) -> Outcome:
    """Check that the clock is synchronised.

    On a node whose clock drifts, Slurm's credentials expire and the logs mislead.
    """
    # The kernel's bound grows while nothing synchronises the clock, and stops at 16 s.
    if (error := need(host.clock_error)) > max_error_seconds:
        return warn(
            f"the clock is not synchronised: it may be off by {error:g} s or more, "
            f"expected at most {max_error_seconds:g} s",
            Remedy(
                "configure",
                "Start chrony or another time daemon, and check that it reaches its servers.",
            ),
        )
    return ok(f"the clock is synchronised to within {error:.3f} s")


@check("host.boot_flags", any_host, reads="/proc/cmdline", before_job=False)
def boot_flags(host: Host, node: Node) -> Outcome:
    """Check that the kernel was booted with the flags that the profile or the GPUs need.

    A kernel update can drop a flag, such as the one that keeps the GPUs' large BARs.
    """
    expected = node.profile.host.boot_flags
    if expected is None:
        vendors = get_vendors(need(node.facts.gpus).devices)
        expected = [flag for vendor in vendors for flag in vendor.boot_flags]
        if not expected or host.is_virtual:
            raise SkipError(_ONLY_INSTINCT)
    booted_with = need(host.boot_flags)
    required = [flag for word in expected for flag in split_boot_flag(word)]
    if missing := [flag for flag in required if flag not in booted_with]:
        return warn(
            f"booted without {' '.join(missing)}, expected on the kernel's command line",
            Remedy(
                "configure",
                "Add it in the boot loader and reboot, or set host.boot_flags in a profile.",
            ),
        )
    return ok(f"booted with {' '.join(required)}" if required else "no boot flag is expected")


@check("host.iommu", any_host, reads="each GPU's iommu_group/type; /proc/cmdline", before_job=False)
def iommu(host: Host, node: Node) -> Outcome:
    """Check that the IOMMU is off, or passes GPU traffic through.

    An IOMMU that translates GPU-to-GPU traffic slows RCCL down, or hangs it.
    """
    vendors = get_vendors(need(node.facts.gpus).devices)
    if not any(vendor.needs_iommu_passthrough for vendor in vendors) or host.is_virtual:
        raise SkipError(_ONLY_INSTINCT)
    need_full_bus_scan(node.facts)
    routes = need(node.facts.routes)
    modes = [need(routes[gpu.address]).iommu_mode for gpu in need(node.facts.gpus).devices]
    remedy = Remedy("configure", "Add iommu=pt to the kernel's command line, and reboot.")
    if not all(map(is_absent, modes)):
        translated = Counter(mode for mode in map(need, modes) if mode != "identity")
        if not translated:
            return ok("the IOMMU passes GPU traffic through")
        mode, count = next(iter(translated.items()))
        return warn(f"the IOMMU is in {mode} mode for {count} GPUs, expected identity", remedy)
    # Without IOMMU groups it is off, or the kernel is too old to say. Go by the command line.
    if flags := SAFE_IOMMU.intersection(need(host.boot_flags)):
        return ok(f"booted with {' '.join(sorted(flags))}")
    if host.iommus == []:
        return ok("the IOMMU is off")
    return warn("booted without iommu=pt, expected the IOMMU to pass GPU traffic through", remedy)


@check(
    "host.huge_pages",
    gpu_host,
    reads="/sys/kernel/mm/transparent_hugepage/enabled",
    before_job=False,
)
def huge_pages(host: Host, node: Node) -> Outcome:
    """Check that transparent huge pages are enabled.

    Without them pinning memory is slow, and on the MI300A so is all GPU memory.
    """
    is_apu = any(gpu.spec.is_apu for gpu in need(node.facts.gpus).devices)
    accepted = ["always"] if is_apu else ["always", "madvise"]
    if (mode := need(host.huge_pages)) not in accepted:
        return warn(
            f"transparent huge pages are set to {mode}, expected {' or '.join(accepted)}",
            Remedy("configure", "Add transparent_hugepage=always to the kernel's command line."),
        )
    return ok(f"transparent huge pages are set to {mode}")


def each_memlock(node: Node) -> dict[str, Limit]:
    """Select the locked-memory limit of slurmd, and of the job if we are inside one."""
    if not need(node.facts.rdma).nics:
        raise SkipError("no RDMA device found")
    host = need(node.facts.host)
    limits = {"slurmd": need(host.slurmd_memlock), "job": need(host.job_memlock)}
    if not any(limits.values()):
        raise SkipError("no slurmd is running")
    return {process: limit for process, limit in limits.items() if limit}


@check("host.memlock", each_memlock, reads="/proc/PID/limits of slurmd, and of the job if in one")
def memlock(limit: Limit, node: Node, *, warn_gib: float = 32, fail_gib: float = 1) -> Outcome:
    """Check that jobs may lock enough memory.

    RDMA locks its buffers in memory, and jobs inherit their limit from slurmd.
    """
    seen = f"may lock {format_size(limit.soft)} of memory"
    if limit.soft >= warn_gib * GIB:
        return ok(seen)
    # Only slurmd's hard limit fails: a job can raise a soft one, and a user may lower a job's.
    is_slurmd = limit is need(node.facts.host).slurmd_memlock
    verdict = fail if is_slurmd and limit.hard < fail_gib * GIB and rails(node) else warn
    return verdict(
        f"{seen}, expected at least {warn_gib:g} GiB",
        Remedy(
            "configure",
            "Set LimitMEMLOCK=infinity in slurmd's systemd unit, which ignores limits.conf, and "
            "PropagateResourceLimitsExcept=MEMLOCK in slurm.conf.",
        ),
    )


@check(
    "host.shm", whole_gpu_node(lambda _: "/dev/shm"), reads="statfs of /dev/shm", before_job=False
)
def shared_memory(path: str, node: Node, *, min_free_gib: float = 8) -> Outcome:
    """Check that /dev/shm has enough free space.

    RCCL and PyTorch's data loaders pass buffers through it, and crash when it is full.
    """
    space = need(_need_filesystem(node, path).space)
    seen = f"{path} has {format_size(space.free_bytes)} free of {format_size(space.total_bytes)}"
    if space.free_bytes >= min_free_gib * GIB:
        return ok(seen)
    if space.total_bytes < min_free_gib * GIB:
        remedy = Remedy(
            "configure", "Mount it with a larger size. In a container, raise --shm-size."
        )
    else:
        remedy = Remedy("inspect", "If no job is running, remove what earlier jobs left there.")
    return warn(f"{seen}, expected at least {min_free_gib:g} GiB free", remedy)


@check(
    "host.disk",
    lambda _: LOCAL_DISKS,
    reads="statfs of / and /tmp",
    tested=Tested.LIVE,
    before_job=False,
)
def disk(path: str, node: Node, *, min_free_mib: float = 256) -> Outcome:
    """Check that / and /tmp have free space and inodes.

    Compilers, caches and logs fail in confusing ways on a full disk.
    """
    filesystem = _need_filesystem(node, path)
    space, mount = need(filesystem.space), known(filesystem.mount)
    if path == "/" and mount and mount.read_only:
        raise SkipError("/ is a read-only image")
    seen = f"{format_size(space.free_bytes)} free of {format_size(space.total_bytes)}"
    if space.free_files == 0:
        return warn(
            f"out of inodes, with {seen}",
            Remedy("inspect", "Remove small files, such as old caches."),
        )
    # A tmpfs or ramfs without a limit has no size.
    if space.total_bytes and space.free_bytes < min_free_mib * MIB:
        return warn(
            f"{seen}, expected at least {min_free_mib:g} MiB", Remedy("inspect", "Free some space.")
        )
    return ok(seen)


def each_required_mount(node: Node) -> dict[str, str]:
    """Select each mount point that the profile lists."""
    if not node.profile.host.mounts:
        raise SkipError("no profile lists any mounts")
    return {path: path for path in node.profile.host.mounts}


@check("host.mount", each_required_mount, reads="/proc/mounts; statfs", tested=Tested.LIVE)
def mount(path: str, node: Node) -> Outcome:
    """Check that each mount in the profile is mounted and responds.

    A job hangs on a dead mount, and writes to the local disk where one is missing.
    """
    filesystem = _need_filesystem(node, path)
    remedy = Remedy("inspect", "Check the file server and the network to it, then mount it again.")
    if isinstance(filesystem.space, Gap) and filesystem.space.kind == "hung":
        return fail(f"{filesystem.space}, expected an immediate answer", remedy)
    if (mounted := need(filesystem.mount)) is None:
        return fail("not mounted, expected a mount point", remedy)
    # A server that denies us, as under root squashing, is at least responding.
    if filesystem.error not in (None, "Permission denied"):
        return fail(f"{filesystem.error}, expected a working {mounted.kind} mount", remedy)
    if filesystem.error is None:
        need(filesystem.space)
    return ok(f"{mounted.kind} is mounted and responds")


def _need_filesystem(node: Node, path: str) -> Filesystem:
    return need(need(node.facts.filesystems)[path])
