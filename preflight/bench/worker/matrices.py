"""The matrix benchmarks, which measure speed and find silent corruption."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from .pipes import send
from .rank import Rank, Step, send_samples, time_samples

FIRST_SEED = 20  # what torch is given for the plan's seed 1
DEPTH = 256  # of the exact product: BF16 holds every integer up to this, and so every such sum
EXACT_SIDE, MAX_ROUNDED_SIDE = 2048, 4096
LARGEST = 255  # of the integers in the product that rounds
MIN_REPEATS = 3
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
UNSUPPORTED = re.compile(r"support|not implemented|not compiled|could not run", re.I)

Product = Callable[[], Any]  # multiplies two matrices that are already on the device


class Matrices(NamedTuple):
    """The integers that one seed gives."""

    rounded: list[Any]
    exact: list[Any]
    exact_answer: Any  # by the CPU


def gemm(rank: Rank, step: Step) -> None:
    """Time a matrix product on all GPUs at once, which also loads the power supply and cooling."""
    side = step["size"]
    torch.manual_seed(FIRST_SEED)
    # Zeros would draw less power, and so run faster than a real job.
    left, right, product = (
        torch.randn(side, side, dtype=torch.bfloat16, device=rank.device) for _ in range(3)
    )
    samples = time_samples(step, lambda: torch.mm(left, right.t(), out=product), rank.synchronise)
    send_samples(step, "gemm.bf16", rank.part, 2 * side**3, samples, side=side)


def fp8(rank: Rank, step: Step) -> None:
    """Time an FP8 matrix product on all GPUs at once, and then checksum others."""
    if not _is_supported(rank, step, "fp8"):
        return
    side = step["size"]
    torch.manual_seed(FIRST_SEED)
    product = _prepare("fp8", *torch.randn(2, side, side, device=rank.device))
    samples = time_samples(step, product, rank.synchronise)
    send_samples(step, "fp8.gemm", rank.part, 2 * side**3, samples, side=side)
    checksum(rank, {**step, "sample_seconds": 0})  # the timing has warmed the GPU up


def checksum(rank: Rank, step: Step) -> None:
    """Repeat two matrix products in each precision and with each seed, and send how that went.

    One product rounds, so it is compared with its own first result, and its hash with other GPUs'.
    The other is exact, so it is compared with the CPU's answer.
    """
    names, seeds = step["detail"]["computations"], step["detail"]["seeds"]
    seconds = step["samples"] * step["sample_seconds"] / len(names) / len(seeds)
    names = [name for name in names if _is_supported(rank, step, name.split()[0])]
    with deterministic():
        for seed in seeds:
            matrices = _draw_matrices(seed, min(step["size"], MAX_ROUNDED_SIDE), rank.device)
            for name in names:
                result = _repeat_products(name.split()[0], matrices, seconds)
                send("computed", step=step["name"], part=rank.part, name=f"{name} {seed}", **result)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Forbid kernels whose results vary from run to run, such as those that add atomically."""
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")


def random_integers(generator: Any, largest: int, *shape: int) -> Any:
    """Draw integers on the CPU. Unlike normal values, they are the same on every model of CPU."""
    return torch.randint(-largest, largest + 1, shape, generator=generator, dtype=torch.int16)


def hash_tensor(tensor: Any) -> str:
    """Return a hash of a tensor's bytes."""
    on_host = tensor.cpu().contiguous()
    data = ctypes.string_at(on_host.data_ptr(), on_host.numel() * on_host.element_size())
    return hashlib.sha256(data).hexdigest()[:32]


def _draw_matrices(seed: int, side: int, device: Any) -> Matrices:
    draw = partial(random_integers, torch.Generator().manual_seed(FIRST_SEED + seed - 1))
    exact_side = min(side, EXACT_SIDE)
    rounded = [draw(LARGEST, side, side) for _ in range(2)]
    exact = [draw(1, exact_side, DEPTH), draw(1, DEPTH, exact_side)]
    answer = torch.mm(*(matrix.float() for matrix in exact))
    rounded, exact = ([matrix.to(device) for matrix in pair] for pair in (rounded, exact))
    return Matrices(rounded, exact, answer.to(device))


def _repeat_products(precision: str, matrices: Matrices, seconds: float) -> dict[str, Any]:
    """Return the hash of the product that rounds, and the counts of repeats that went wrong."""
    # Fractions fill the wider mantissas, and stay within the range of FP16 and FP8.
    divisor = 1 if precision == "bf16" else LARGEST
    rounded = _prepare(precision, *(matrix.double() / divisor for matrix in matrices.rounded))
    exact = _prepare(precision, *(matrix.float() for matrix in matrices.exact))
    first = rounded()
    answer = matrices.exact_answer.to(first.dtype)
    repeats = differing = wrong = 0
    deadline = time.monotonic() + seconds
    # A wrong answer is sent at once, since a GPU that gives one may well crash next.
    while not wrong and (repeats < MIN_REPEATS or time.monotonic() < deadline):
        repeats += 1
        differing += not torch.equal(rounded().view(torch.int16), first.view(torch.int16))
        wrong += not torch.equal(exact(), answer)
    return {
        "digest": hash_tensor(first),
        "repeats": repeats,
        "differing": differing,
        "wrong": wrong,
    }


def _prepare(precision: str, left: Any, right: Any) -> Product:
    """Convert two matrices to a precision, and return a function that multiplies them."""
    if precision != "fp8":
        dtype = getattr(torch, DTYPES[precision])
        return partial(torch.mm, left.to(dtype), right.to(dtype))
    dtype, one = _fp8_dtype(left.device), torch.ones((), device=left.device)
    left, right = left.float().to(dtype), right.float().t().contiguous().to(dtype).t()  # by column

    def multiply() -> Any:
        result = torch._scaled_mm(left, right, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
        return result[0] if isinstance(result, tuple) else result  # an older torch adds its maximum

    return multiply


def _fp8_dtype(device: Any) -> Any:
    """Return the device's FP8 format. The MI300 family has one of its own."""
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    is_mi300 = getattr(properties, "gcnArchName", "").startswith("gfx94")
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def _is_supported(rank: Rank, step: Step, precision: str) -> bool:
    """Try a small product, and send `skipped` if this device or this torch lacks the precision."""
    ones = torch.ones(DEPTH, DEPTH, device=rank.device)
    try:
        _prepare(precision, ones, ones)()
    except (AttributeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        if not (isinstance(error, AttributeError) or UNSUPPORTED.search(cause)):
            raise
        reason = f"torch {torch.__version__} has no {precision.upper()} product here ({cause})"
        send("skipped", step=step["name"], part=rank.part, reason=reason)
        return False
    return True
