"""Searches for the fastest layouts that fit, and for the fewest GPUs on which one does."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import gcd, isqrt

from preflight.analysis.projection.hardware import Hardware
from preflight.analysis.projection.job import Job
from preflight.analysis.projection.memory import peak_memory
from preflight.analysis.projection.step_time import step_seconds
from preflight.model.questions.projection import Layout, Shard

HEADROOM = 0.05  # of the memory, which a suggested layout leaves free for the projection's error
MAX_PP, MAX_CP, MAX_EP = 64, 64, 256
MIN_CP_TOKENS = 2048  # of a sequence on each GPU; with fewer, attention cannot hide the exchange
VIRTUAL_STAGES = 2, 4, 8
MICRO_BATCHES = 1, 2, 4, 8, 16, 32
MAX_SUGGESTED_GPUS = 16384


def has_headroom(job: Job, hardware: Hardware) -> bool:
    """Return whether the job fits with memory to spare, even without a fused loss."""
    return peak_memory(job, hardware.is_gpu).total <= (1 - HEADROOM) * hardware.memory


def fastest_layouts(job: Job, hardware: Hardware, micro_batch: int | None = None) -> list[Job]:
    """Return the job in the layouts that fit, fastest first: one for each tp, pp and ep."""
    best: dict[object, tuple[float, Job]] = {}
    exhausted = set()  # where more context parallelism has stopped helping
    for smallest in smallest_layouts(job, hardware, micro_batch):
        key = smallest.layout.tp, smallest.layout.pp, smallest.layout.ep
        if key in exhausted or not has_headroom(smallest, hardware):
            continue
        exhausted.add(key)
        for variant in _variants_that_fit(smallest, hardware, micro_batch):
            seconds = step_seconds(variant, hardware)
            if key not in best or seconds < best[key][0]:
                best[key] = seconds, variant
                exhausted.discard(key)
    return [variant for _, variant in sorted(best.values(), key=lambda timed: timed[0])]


def smallest_layouts(job: Job, hardware: Hardware, micro_batch: int | None) -> Iterator[Job]:
    """Yield the job in each parallelism that its GPUs allow, using the least memory it can."""
    for tp, pp, cp in _model_parallelism(job, hardware):
        dp, rest = divmod(job.layout.gpus, tp * pp * cp)
        if not rest:
            layout = Layout(dp=dp, tp=tp, pp=pp, cp=cp, micro_batch=micro_batch or 1)
            yield from _smallest_with_each_ep(job, layout)


def fewest_gpus(job: Job, hardware: Hardware) -> int | None:
    """Return the fewest GPUs above the job's on which it fits, in whole nodes beyond the first."""
    per_node = hardware.network.gpus_per_node
    too_few = max(job.layout.gpus, job.model.parameters * sum(job.state_bytes) / hardware.memory)
    found = MAX_SUGGESTED_GPUS + 1
    for tp, pp, cp in _model_parallelism(job, hardware):
        for dp in reversed(_divisors(job.global_batch)):
            gpus = dp * tp * pp * cp
            if too_few < gpus < found and (gpus < per_node or gpus % per_node == 0):
                smallest = _smallest_with_each_ep(job, Layout(dp=dp, tp=tp, pp=pp, cp=cp))
                if not any(has_headroom(each, hardware) for each in smallest):
                    break  # fewer replicas would need more memory still
                found = gpus
    return found if found <= MAX_SUGGESTED_GPUS else None


def _model_parallelism(job: Job, hardware: Hardware) -> Iterator[tuple[int, int, int]]:
    """Yield each tp, pp and cp worth trying. Tensor parallelism stays within a node."""
    return product(
        _divisors(gcd(hardware.network.gpus_per_node, job.model.attention.kv_heads)),
        range(1, min(len(job.model.layers), MAX_PP) + 1),
        [cp for cp in _divisors(MAX_CP) if cp == 1 or job.seq >= cp * MIN_CP_TOKENS],
    )


def _shards(layout: Layout) -> list[Shard]:
    """Return the kinds of sharding worth trying, the one with the least memory last.

    Sharding the optimizer costs no time, and a pipeline gains nothing by sharding more.
    """
    if layout.dp * layout.cp == 1:
        return ["none"]
    return ["optimizer"] if layout.pp > 1 else ["optimizer", "full"]


def _smallest_with_each_ep(job: Job, layout: Layout) -> Iterator[Job]:
    for ep in _divisors(gcd(job.model.experts or 1, layout.dp * layout.cp, MAX_EP)):
        smallest = layout.with_changes(ep=ep, shard=_shards(layout)[-1], recompute="full")
        if not (candidate := replace(job, layout=smallest)).why_impossible():
            yield candidate


def _variants_that_fit(job: Job, hardware: Hardware, micro_batch: int | None) -> Iterator[Job]:
    """Yield each sharding, interleaving and micro-batch, with the least recomputation that fits."""
    pp, layers = job.layout.pp, len(job.model.layers)
    # Frameworks interleave only equal stages, of which the embedding and the head may be two.
    even = [
        v for v in VIRTUAL_STAGES if pp > 1 and 0 in (layers % (pp * v), (layers + 2) % (pp * v))
    ]
    for shard, virtual in product(_shards(job.layout), [1, *even]):
        layout = job.layout.with_changes(shard=shard, virtual_stages=virtual)
        recomputations = ["none", "selective", "full"]
        for size in [micro_batch] if micro_batch else MICRO_BATCHES:
            while recomputations:
                changed = layout.with_changes(micro_batch=size, recompute=recomputations[0])
                variant = replace(job, layout=changed)
                if variant.why_impossible() or (virtual > 1 and variant.micro_batches % pp):
                    break
                if has_headroom(variant, hardware):
                    yield variant
                    break
                del recomputations[0]  # it would not fit with a larger micro-batch either


@lru_cache(maxsize=1024)
def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
