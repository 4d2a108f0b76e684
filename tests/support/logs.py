"""Generates logs in the layouts of rccl-tests and perftest."""

RULE = "-" * 87


def collective_log(
    host="n001",
    busbw=320.0,
    ranks=8,
    sizes=(2**20, 2**30),
    program="all_reduce_perf",
    gpu="AMD Instinct MI300X",
    wrong=0,
    hosts=None,
):
    """Return a log whose largest size reaches `busbw` in place, and 1 GB/s less out of place."""
    factor = (2 if program == "all_reduce_perf" else 1) * (ranks - 1) / ranks
    op = "sum" if "reduce" in program else "none"
    hosts = hosts or [host]

    def result(size, rate):
        return f"  {size * factor / rate / 1e3:7.1f}  {rate / factor:6.2f}  {rate:6.2f}  {wrong:5}"

    def row(size):
        rate = busbw if size == max(sizes) else busbw / 4
        cells = result(size, rate - 1) + result(size, rate)
        return f"{size:12}  {size // 4:12}     float  {op:>6}      -1{cells}"

    lines = [
        f"# Collective test starting: {program}",
        f"# nThread 1 nGpus {ranks} minBytes {min(sizes)} maxBytes {max(sizes)} validation: 1",
        "# Using devices",
        *(
            f"#  Rank {rank:2} Group  0 Pid  77 on {hosts[rank * len(hosts) // ranks]:>10} "
            f"device {rank:2} [0000:{rank + 5:02x}:00] {gpu}"
            for rank in range(ranks)
        ),
        "#                  out-of-place        in-place",
        "#  size  count  type  redop  root" + "  time  algbw  busbw  #wrong" * 2,
        *map(row, sizes),
        f"# Out of bounds values : {'1 FAILED' if wrong else '0 OK'}",
        f"# Avg bus bandwidth    : {busbw / 2:g}",
    ]
    return "\n".join(lines) + "\n"


def perftest_log(
    average=392.0,
    unit="Gb/sec",
    device="ionic_0",
    far_end=1,
    psn=1,
    sizes=(65536,),
    messages=750_000,
):
    """Return a log of ib_write_bw. With `far_end=1`, it is a loopback run."""
    cells = f"{messages}     {average and average + 1:.2f}     {average:.2f}\t\t  {average and 0.7}"
    gid = "GID: " + "00:" * 10 + "255:255:192:00:02:{:02}"
    lines = [
        RULE,
        "                    RDMA_Write BW Test",
        f" Dual-port       : OFF\t\tDevice         : {device}",
        " Number of qps   : 2\t\tTransport type : IB",
        RULE,
        f" local address: LID 0000 QPN 0x0001 PSN {psn:#x}",
        " " + gid.format(1),
        f" remote address: LID 0000 QPN 0x0002 PSN {psn + 1:#x}",
        " " + gid.format(far_end),
        RULE,
        f" #bytes     #iterations    BW peak[{unit}]    BW average[{unit}]   MsgRate[Mpps]",
        *(f" {size:<7}    {cells}" for size in sizes),
        RULE,
    ]
    return "\n".join(lines) + "\n"
