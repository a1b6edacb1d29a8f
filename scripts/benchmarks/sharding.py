"""Memory and traffic per device, read from programs compiled for 32 simulated devices.

Simulated devices share the same cores, so only the 1×1×1 mesh is timed.
"""

import collections
import dataclasses
import functools
import math
import re
import runpy
import time
from pathlib import Path

import jax
import numpy as np
from common import interleaved, table

from moe_jax import Config
from moe_jax.data import Batch
from moe_jax.model import count_parameters
from moe_jax.parallel import exchange, make_mesh
from moe_jax.training.allocator import keep_freed_memory
from moe_jax.training.program import Program
from moe_jax.training.step import init_state, train_step

MESHES = [(8, 1, 1), (1, 8, 1), (1, 2, 4), (2, 2, 2)]
COLLECTIVE = re.compile(
    r"= (.*?) (all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute)\("
)
Collective = collections.namedtuple("Collective", "kind shapes group sent is_later")


def on_mesh(shape, changes):
    axes = dict(zip(("mesh.data", "mesh.expert", "mesh.model"), shape, strict=True))
    return Config.from_dict(axes | changes)


def compile_step(config):
    program = Program(config, make_mesh(*config.mesh.shape))
    return program, program.trace_step().lower().compile()


def group_size(line):
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        return math.prod(int(sizes[axis]) for axis in re.findall(r"'(\w+)'", named[2]))
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    return int(re.search(r"replica_groups=\[\d+,(\d+)\]", line)[1])


def collectives(compiled):
    """Each collective, with the bytes that a device sends."""
    for line in compiled.as_text().splitlines():
        match = COLLECTIVE.search(line)
        if not match:
            continue
        results = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", match[1])
        kind = match[2]
        shapes = [tuple(int(n) for n in dims.split(",") if n) for _, dims in results]
        size = sum(
            int(bits or 8) // 8 * math.prod(s) for (bits, _), s in zip(results, shapes, strict=True)
        )
        is_later = "later_rounds" in line
        if kind == "collective-permute":
            yield Collective(kind, shapes, 2, size, is_later)
        else:  # As a ring would carry it.
            group = group_size(line)
            passes = {"all-reduce": 2, "reduce-scatter": group}.get(kind, 1)
            yield Collective(kind, shapes, group, passes * size * (group - 1) / group, is_later)


def even_load(config):
    """For uniformly random routing: the least bytes that a device must send in a step, and the
    share of layers that need more than one round."""
    moe = config.moe
    shards = config.mesh.expert
    trials = 200
    tokens = config.data.batch_size * config.data.seq_len // (config.mesh.data * shards)
    local = moe.num_experts // shards
    rng = np.random.default_rng(0)
    room = exchange.rooms(tokens, moe.top_k, shards, local)[0]
    rows = overflows = 0
    for _ in range(trials):
        experts = np.argsort(rng.random((shards, tokens, moe.num_experts)))[..., : moe.top_k]
        slots = (experts[..., None] // local == np.arange(shards)).sum(2)  # [from, T, to]
        sent = (slots > 0).sum(1)
        rows += (sent.sum() - sent.trace()) / shards / trials
        overflows += sent.max() > room.tokens or slots.sum(1).max() > room.slots
    # A token goes out and back, and so does its gradient.
    return 4 * rows * moe.d_model * 4 * config.model.num_layers, overflows / trials


def memory():
    row = table(
        "Weights and moments per device, over the ideal share", "Mesh", "Default", "shard_over_data"
    )
    for shape in MESHES:
        cells = []
        for over_data in (False, True):
            program, compiled = compile_step(on_mesh(shape, {"mesh.shard_over_data": over_data}))
            total = 12 * count_parameters(program.shapes.model).total
            ideal = total / math.prod(shape[0 if over_data else 1 :])
            # The state is donated, so it is what the program's outputs share with its inputs.
            cells.append(f"{compiled.memory_analysis().alias_size_in_bytes / ideal:.3f}")
        row("×".join(map(str, shape)), *cells)


def traffic():
    row = table(
        "The exchange under even load",
        *("Mesh", "E, k", "All-to-all bytes over the minimum", "Layers with a second round"),
        "Gathers of expert weights",
    )
    for shape in MESHES[1:]:
        for num_experts, top_k in ((32, 2), (64, 8)):
            changes = {"moe.num_experts": num_experts, "moe.top_k": top_k}
            config = on_mesh(shape, changes | {"moe.d_expert": 192})
            found = list(collectives(compile_step(config)[1]))
            (least, overflows) = even_load(config)
            sent = sum(
                c.sent * (overflows if c.is_later else 1) for c in found if c.kind == "all-to-all"
            )
            gathers = [s for c in found if c.kind == "all-gather" for s in c.shapes]
            of_experts = sum(len(s) == 3 and 192 // shape[2] in s[1:] for s in gathers)
            name = "×".join(map(str, shape))
            row(
                name,
                f"{num_experts}, {top_k}",
                f"{sent / least:.2f}",
                f"{overflows:.0%}",
                of_experts,
            )


def single_device():
    keep_freed_memory()
    config = Config()
    tokens = np.random.default_rng(0).integers(0, 256, (16, 129), np.int32)
    batch = Batch(tokens, np.full(16, 128, np.int32))
    program = Program(config, make_mesh())

    def stepper(step, state):
        def run():
            nonlocal state
            state = jax.block_until_ready(step(state, batch))[0]

        return run

    plain = jax.jit(functools.partial(train_step, config), donate_argnums=0)
    runs = {
        "none": stepper(plain, init_state(config)),
        "mesh": stepper(program.step, program.init()),
    }
    seconds = interleaved(runs, rounds=40)
    row = table("The 1×1×1 mesh against none", "No mesh", "1×1×1", "Ratio")
    row(
        *(f"{s * 1e3:.1f} ms" for s in seconds.values()), f"{seconds['mesh'] / seconds['none']:.3f}"
    )


def reference():
    file = Path(__file__).parents[2] / "experiments" / "reference.py"
    config = Config.from_dict(runpy.run_path(str(file))["get_config"]())
    start = time.perf_counter()
    program, compiled = compile_step(config)
    seconds = time.perf_counter() - start
    usage = compiled.memory_analysis()
    total, active = count_parameters(program.shapes.model)
    row = table("The reference config on 1×8×4, per device", "Measure", "Value")
    row("Parameters", f"{total / 1e9:.1f} billion, {active / 1e9:.1f} active")
    row("Time to trace and compile", f"{seconds:.0f} s")
    ideal = usage.alias_size_in_bytes / (12 * total / 32)
    row(
        "Weights and moments", f"{usage.alias_size_in_bytes / 1e9:.2f} GB, {ideal:.3f} of the ideal"
    )
    row("Gradients and activations", f"{usage.temp_size_in_bytes / 1e9:.1f} GB")
    # Counted on one microbatch, since a loop's body appears once in a program's text.
    parts = config.optimizer.microbatches
    one = dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, batch_size=config.data.batch_size // parts),
        optimizer=dataclasses.replace(config.optimizer, microbatches=1),
    )
    sent = collections.Counter()
    for collective in collectives(compile_step(one)[1]):
        sent[collective.kind, collective.group] += 0 if collective.is_later else collective.sent
    for (kind, group), size in sent.most_common():
        if size > 1e7:
            row(f"Sent per microbatch by {kind} among {group}", f"{size / 1e9:.2f} GB")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    memory()
    traffic()
    single_device()
    reference()
