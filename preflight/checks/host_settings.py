"""Kernel settings and limits that GPU and RDMA jobs depend on."""

from collections import Counter

from preflight.checks.base import Node, NotApplicableError, Outcome, check, fail, ok, warn
from preflight.checks.gpu.vendors import vendors_of
from preflight.checks.host import any_host, gpu_host
from preflight.checks.rails import rails
from preflight.checks.scopes import need_whole_bus
from preflight.probes.host import Host, Limit, single_flags
from preflight.readings import is_absent, need
from preflight.units import GIB, size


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
