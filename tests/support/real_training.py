"""Trains a `transformers` model on this machine, to compare with its projection.

It runs as a script, for one rank, and shares no code with the projection.
"""

import gc
import json
import os
import sys
import time
from itertools import accumulate
from statistics import median

import torch
from torch.profiler import profile
from transformers import AutoConfig, AutoModelForCausalLM

STEPS = 5


def make_step(config, seq, micro_batch, micro_batches, recompute="none"):
    """Return a function that trains the model for one step, with AdamW, all in BF16."""
    torch.manual_seed(0)
    described = AutoConfig.for_model(**config, use_cache=False)
    model = AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).train()
    if recompute == "full":
        model.activation_checkpointing_enable()
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4)
    optimizer = torch.optim.AdamW(
        model.parameters(), fused=next(model.parameters()).is_cuda or None
    )
    tokens = torch.randint(config["vocab_size"], (micro_batch, seq))

    def step():
        for _ in range(micro_batches):
            logits = model(tokens).logits.flatten(0, 1).float()
            loss = torch.nn.functional.cross_entropy(logits, tokens.flatten())
            del logits
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for a GPU

    return step


def peak_tensor_bytes(**job):
    """Return the most that torch's allocator held, from building the model to its second step."""
    with profile(profile_memory=True) as profiler:
        step = make_step(**job)
        step()
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def step_seconds(**job):
    step, times = make_step(**job), []
    for _ in range(2 + STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times[2:])


def seconds_and_bytes_on_gpu(**job):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        return step_seconds(**job), torch.cuda.max_memory_allocated()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    measure = {"memory": peak_tensor_bytes, "time": step_seconds, "gpu": seconds_and_bytes_on_gpu}
    print(json.dumps([measure[sys.argv[1]](**job) for job in json.loads(sys.argv[2])]))
