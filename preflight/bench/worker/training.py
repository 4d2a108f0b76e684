"""The training benchmark: a few seeded steps of a small transformer, which must repeat exactly.

It uses many kernels that a matrix product does not: normalisation, softmax, their gradients and
long reductions. Attention and the optimiser are written out, as torch's fused ones differ between
releases and are not all deterministic.
"""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from .matrices import FIRST_SEED, deterministic, hash_tensor, random_integers
from .pipes import send
from .rank import Rank, Step, send_samples, time_samples

LAYERS, HEADS, STEPS = 2, 8, 3
LEARNING_RATE = 0.1


def train(rank: Rank, step: Step) -> None:
    """Time the same few steps again and again, and hash the weights and gradients that they give.

    `side` is the model's width, the length of a sequence and the size of the vocabulary.
    """
    side = step["size"]
    draw = partial(random_integers, torch.Generator().manual_seed(FIRST_SEED))
    layer = [(side, 3 * side), (side, side), (side, 4 * side), (4 * side, side)]
    shapes = [(side, side), *layer * LAYERS]
    weights = [draw(255, *shape).to(rank.device) / (255 * shape[0] ** 0.5) for shape in shapes]
    sequences = max(side // 64, 1)  # enough to keep a GPU busy, and few for a CPU
    tokens = draw(side, STEPS, sequences, side + 1).to(rank.device).long() % side
    batches = (tokens[..., None] == torch.arange(side, device=rank.device)).bfloat16()
    differs = []  # for each repeat; it stays on the device, so that timing need not wait for it

    with deterministic():
        first = _train(weights, batches)

        def repeat() -> None:
            differs.append((_train(weights, batches) != first).any())

        samples = list(time_samples(step, repeat, rank.synchronise))
    if rank.gpus and len(os.sched_getaffinity(0)) < rank.world_size:
        reason = "no speed, since with fewer CPUs than GPUs it would be that of launching kernels"
        send("skipped", step=step["name"], part=rank.part, reason=reason)
    else:
        send_samples(step, "train.steps", rank.part, STEPS, samples, side=side)
    (name,), (seed,) = step["detail"]["computations"], step["detail"]["seeds"]
    result = {"digest": hash_tensor(first), "repeats": len(differs), "wrong": 0}
    result["differing"] = int(torch.stack(differs).sum())
    send("computed", step=step["name"], part=rank.part, name=f"{name} {seed}", **result)


def _train(weights: list[Any], batches: Any) -> Any:
    """Take a step on each batch, in BF16 with FP32 weights. Return the bits of the final state."""
    for batch in batches:
        weights = [weight.detach().requires_grad_() for weight in weights]
        gradients = torch.autograd.grad(_loss([w.bfloat16() for w in weights], batch), weights)
        with torch.no_grad():
            weights = [w - LEARNING_RATE * g for w, g in zip(weights, gradients)]  # noqa: B905
    return torch.cat([tensor.flatten() for tensor in (*weights, *gradients)]).view(torch.int32)


def _loss(weights: list[Any], batch: Any) -> Any:
    """Return the cross-entropy of predicting each next token. `batch` holds them one-hot."""
    embedding, *layers = weights
    state = batch[:, :-1] @ embedding
    for start in range(0, len(layers), 4):
        query_key_value, attention_out, up, down = layers[start : start + 4]
        state = state + _attend(_normalise(state) @ query_key_value) @ attention_out
        state = state + functional.gelu(_normalise(state) @ up) @ down
    logits = (_normalise(state) @ embedding.t()).float()
    return -(logits.log_softmax(-1) * batch[:, 1:]).sum(-1).mean()


def _attend(query_key_value: Any) -> Any:
    """Apply causal attention with several heads."""
    query, key, value = query_key_value.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    attended = scores.masked_fill(is_future, float("-inf")).softmax(-1) @ value
    return attended.transpose(1, 2).flatten(2)


def _normalise(state: Any) -> Any:
    return functional.layer_norm(state, state.shape[-1:])
