"""What compiled programs cost, and the least that any program could.

XLA's kernels are read from the HLO. Our own decide at run time which tiles and pages to read, so
they are counted for tokens that choose their experts at random.
"""

import collections
import math

import numpy as np
from hlo import Module

from moe_jax.kernels.gpu.hopper import ROW_TILE
from moe_jax.model.mixers import PAGE_SIZE

SAMPLES = 20


class Load:
    """The mean load of one device's experts in one layer.

    Attributes:
        experts: how many it holds.
        distinct: how many of them are chosen.
        rows: tokens times their choices among them.
        tiles: of ROW_TILE rows, that those take.
    """

    def __init__(self, moe, tokens, devices=1):
        rng = np.random.default_rng(0)
        counts = rng.binomial(tokens, moe.top_k / moe.num_experts, (SAMPLES, moe.num_experts))
        self.experts = moe.num_experts // devices
        self.rows = tokens * moe.top_k / devices
        self.distinct = self.experts * (1 - (1 - moe.top_k / moe.num_experts) ** tokens)
        self.tiles = np.ceil(counts / ROW_TILE).sum(1).mean() / devices
        if tokens <= ROW_TILE:
            self.tiles = self.distinct


def _own_product(kernel, load):
    """The bytes and FLOPs of one of our grouped products."""
    arrays = [array for value in (*kernel.operands, kernel) for array in value.results]
    stacks = [array for array in arrays if len(array.shape) == 3]
    rows = [array for array in arrays if len(array.shape) == 2]
    used = load.tiles * ROW_TILE
    moved = sum(array.bytes * min(1, used / array.shape[0]) for array in rows)
    moved += sum(array.bytes for array in stacks) * load.distinct / load.experts
    return moved, 2 * used * sum(math.prod(array.shape[1:]) for array in stacks)


def _own_quantized_product(kernel, load):
    """Its operands are a table, the rows, the codes and the scales. Its result is [out, R]."""
    _, rows, codes, factors = (value.results[0] for value in kernel.operands[:4])
    out = kernel.results[0]
    used = load.tiles * ROW_TILE
    moved = rows.bytes * min(1, used / rows.shape[0]) + out.bytes * used / out.shape[1]
    moved += sum(array.bytes * load.distinct / array.shape[0] for array in (codes, factors))
    return moved, 2 * used * rows.shape[1] * out.shape[0]


def _own_attention(kernel, live_pages):
    arrays = [array for value in (*kernel.operands, kernel) for array in value.results]
    stores = [array for array in arrays if len(array.shape) == 4 and array.shape[2] == PAGE_SIZE]
    others = sum(array.bytes for array in arrays) - sum(array.bytes for array in stores)
    return others + sum(array.bytes * live_pages / array.shape[0] for array in stores)


def measure(compiled, load, live_pages=0):
    """Totals for one call on one device. Loops of unknown length count only as host waits."""
    module = Module(compiled.as_text())
    totals = collections.Counter(host_waits=module.host_waits)
    for kernel, times in module.kernels:
        totals["kernels"] += times
        if not kernel.is_mosaic:
            totals["bytes"] += times * (
                sum(module.bytes_read(kernel)) + module.bytes_written(kernel)
            )
            totals["flops"] += times * module.flops(kernel)
        elif len(kernel.results[0].shape) == 5:
            totals["bytes"] += times * _own_attention(kernel, live_pages)
        else:
            is_quantized = kernel.results[0].bytes == 4 * math.prod(kernel.results[0].shape)
            moved, flops = (_own_quantized_product if is_quantized else _own_product)(kernel, load)
            totals.update(bytes=times * moved, flops=times * flops, expert_flops=times * flops)
    totals["temporaries"] = compiled.memory_analysis().temp_size_in_bytes
    return totals
