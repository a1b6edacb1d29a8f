"""Whether a model fits in one machine's memory, and how fast its CPU should decode."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from moe_jax.model import Transformer
from moe_jax.offload.budget import least_budget, memory_for, room_for_experts, working_bytes
from moe_jax.parameters import named_infos
from moe_jax.schema import Fields
from moe_jax.trees import count_bytes, named_leaves

_PROBED_BYTES = 1 << 28  # Far more than a CPU's caches hold.
# A cache with the share s of the experts has s^0.65 of those that are needed. That fits Granite's
# 40% at a quarter and 70% at a half. With routing that is random it would be 1.
_LOCALITY = 0.65


class Machine(NamedTuple):
    memory: float  # Bytes that are free.
    memory_speed: float  # Bytes a second, as the next is.
    disk_speed: float


def measure_memory_speed() -> float:
    """Of all cores reading at once. It takes a few tenths of a second."""
    cores = os.process_cpu_count() or 1
    parts = np.array_split(np.ones(_PROBED_BYTES // 8, np.uint64), cores)
    seconds = []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return _PROBED_BYTES / min(seconds)


def on_machine(served: Transformer, machine: Machine) -> Fields:
    """For one sequence with a short context, where reading weights is what takes time."""
    infos = named_infos(served)
    sizes = {name: count_bytes(leaf) for name, leaf in named_leaves(served).items()}
    experts = sum(size for name, size in sizes.items() if infos[name].role == "expert")
    dense = sum(sizes.values()) - experts
    budget = room_for_experts(machine.memory, dense, working_bytes(served))
    fits_whole = budget >= experts
    least = min(experts, least_budget(served))
    fits = fits_whole or (experts > 0 and budget >= least)

    used_experts = experts * served.moe.top_k / served.moe.num_experts
    only_looked_up = 0 if served.head is None else sizes["embedding"]
    read = dense - only_looked_up + used_experts
    hit_rate = 1.0 if fits_whole else (max(budget, 0) / max(experts, 1)) ** _LOCALITY
    from_disk = (1 - hit_rate) * used_experts
    seconds = read / machine.memory_speed + from_disk / machine.disk_speed
    return {
        **{name: round(value) for name, value in machine._asdict().items()},
        "fits": "whole" if fits_whole else "with the expert cache" if fits else "no",
        "least_memory": round(memory_for(least, dense, working_bytes(served))),
        "expert_memory": budget if fits and not fits_whole else None,
        "bytes_read_per_token": round(read),
        "disk_bytes_per_token": round(from_disk) if fits else None,
        "tokens_per_second": 1 / seconds if fits else None,
    }
