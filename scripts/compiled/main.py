"""Compiles the engine's steps and the training step for an H100, on any Linux machine, and prints
what they cost beside the least that they could. It exits with 1 if a target is missed.

Usage: scripts/gpu --compile [small | engine | families | pool | training | loss | depth | tpu ...]
"""

import collections
import functools
import itertools
import sys
import time

import targets  # isort: skip
import jax
import jax.numpy as jnp
from common import table
from costs import Load, measure
from models import GRANITE, QWEN3, config_of, published_fields, reference_config
from shapes import PUBLISHED
from steps import Step, engine_programs, layer_in_pool, on_each_device

from moe_jax.data import Batch
from moe_jax.inference.pool import pages_for
from moe_jax.inference.runner import STAGE_BLOCKS
from moe_jax.model import model_shapes
from moe_jax.model.counts import flops_per_token, state_values
from moe_jax.parallel.memory import bytes_per_device
from moe_jax.parameters import named_infos
from moe_jax.training.loss import batch_losses
from moe_jax.training.program import Program
from moe_jax.trees import named_leaves

CONTEXT = 2048
# Each of these needs all of the one before it: queries, attention, its output, the router's
# logits, the experts' hidden values and their outputs.
FEWEST_KERNELS = 6
COLUMNS = ("Kernels a layer", "Host waits", "Temporaries, MB", "Moved, GB", "Work, TFLOP")

WITHOUT_REMAT = {"model.remat": False, "data.seq_len": 1024}
ON_16 = {"mesh.expert": 16, "data.batch_size": 16}

missed = []


def expect(name, value, most, least=0):
    if not least <= value <= most:
        missed.append(f"{name} is {value:.3g}, and should be from {least} to {most:.3g}")


def beside(value, least, unit=1):
    return f"{value / unit:,.3f} ({value / least:.2f}×)" if least else f"{value / unit:,.3f}"


def expert_flops(config, load):
    """Of a forward pass through all layers."""
    return 6 * load.rows * config.model.d_model * config.moe.d_expert * config.model.num_layers


def least_bytes(model, layers, step, load, devices):
    """The distinct weights that a step meets, and its sequences' keys and values."""
    infos = named_infos(model)
    total = 0
    for name, leaf in named_leaves(model).items():
        role = infos[name].role
        if role != "embedding" or model.head is None:
            share = load.distinct / load.experts if role == "expert" else 1
            repeats = layers / STAGE_BLOCKS if name.startswith("blocks.") else 1
            total += bytes_per_device(leaf) * share * repeats
    values = state_values(model)
    paged = values.paged(step.context) * jnp.dtype(model.config.dtype).itemsize
    # A recurrent state is read and written.
    state = paged / min(devices, model.config.kv_heads) + 2 * 4 * values.per_sequence
    return total + step.sequences * state * layers / STAGE_BLOCKS


def least_flops(model, layers, step):
    """Of the products with weights. Only each sequence's last token needs logits."""
    head = 2 * model.config.vocab_size * model.config.d_model
    blocks = (flops_per_token(model, 1) - head) * layers / STAGE_BLOCKS
    return step.tokens * blocks + step.sequences * head


def engine_row(row, name, fields, step, shape=(1, 1, 1)):
    config = config_of(fields)
    layers = config.model.num_layers
    mesh = targets.h100_mesh(shape)
    programs = engine_programs(config, step, mesh)
    load = Load(config.moe, step.tokens, mesh.size)
    live_pages = step.sequences * pages_for(step.context)
    stage = measure(programs.stage.lower().compile(), load, live_pages)
    totals = collections.Counter({key: layers / STAGE_BLOCKS * v for key, v in stage.items()})
    for traced in programs.ending:
        totals.update(measure(traced.lower().compile(), load))
    least = least_bytes(programs.model, layers, step, load, mesh.size)
    kernels = stage["kernels"] / STAGE_BLOCKS
    padding = totals["expert_flops"] / expert_flops(config, load)
    is_decode = step.tokens == step.sequences
    is_plain = mesh.size == 1 and fields in (GRANITE, QWEN3)
    row(
        name,
        f"{kernels:.0f} ({kernels / FEWEST_KERNELS:.1f}×)",
        f"{totals['host_waits']:.0f}",
        f"{stage['temporaries'] / 1e6:,.0f}",
        beside(totals["bytes"], least, 1e9),
        beside(totals["flops"], least_flops(programs.model, layers, step) / mesh.size, 1e12),
        f"{padding:.2f}×" if padding and not is_decode else "",
    )
    expect(f"{name}: host waits", totals["host_waits"], 0)
    if step == Step(step.tokens, step.sequences, CONTEXT) and is_decode and is_plain:
        expect(f"{name}: kernels a layer", kernels, 25)
        expect(f"{name}: bytes", totals["bytes"] / least, 1.3 if step.tokens == 1 else 2)
    if step.tokens > CONTEXT:
        expect(f"{name}: expert work", padding, 1.15, least=1)


def engine_table():
    title = f"The engine's steps, at {CONTEXT:,} tokens of context. Factors are over the minimum"
    return functools.partial(engine_row, table(title, "Step", *COLUMNS, "Experts' work"))


def engine():
    add = engine_table()
    for name, fields in (("Granite", GRANITE), ("Qwen3", QWEN3)):
        for count in (1, 16):
            add(f"{name}, decode of {count}", fields, Step(count, count, CONTEXT))
        for tokens in (2048, 8192):
            add(f"{name}, prefill of {tokens:,}", fields, Step(tokens, tokens // CONTEXT, CONTEXT))
    for count in (1, 16):
        step = Step(count, count, CONTEXT)
        add(f"Qwen3, decode of {count}, served", QWEN3, step._replace(is_served=True))
        for dtype in ("int8", "int4"):
            add(f"Qwen3, decode of {count}, {dtype}", QWEN3, step._replace(dtype=dtype))
        add(f"Qwen3, decode of {count}, xla", QWEN3, step._replace(backend="xla"))
    add("Granite, decode of 16, xla", GRANITE, Step(16, 16, CONTEXT, backend="xla"))
    windowed = GRANITE | {"model.sliding_window": 512}
    add("The same in a window of 512", windowed, Step(16, 16, CONTEXT, backend="xla"))
    add("Qwen3, prefill of 2,048, int4", QWEN3, Step(2048, 1, CONTEXT, dtype="int4"))
    add("Qwen3, prefill of 512, served", QWEN3, Step(512, 1, CONTEXT, is_served=True))
    add("Qwen3, decode of 16, on 4 × 2", QWEN3, Step(16, 16, CONTEXT), (1, 4, 2))


def families():
    add = engine_table()
    for name in PUBLISHED:
        fields = published_fields(name)
        add(f"{name}, decode of 1", fields, Step(1, 1, CONTEXT))
        add(f"{name}, prefill of 2,048", fields, Step(2048, 1, CONTEXT))


def training_row(row, name, config):
    program = Program(config, targets.h100_mesh(config.mesh.shape))
    compiled = program.trace_step().lower().compile()
    layers = config.model.num_layers
    microbatches = config.optimizer.microbatches
    tokens = config.data.batch_size * config.data.seq_len
    load = Load(config.moe, tokens // (microbatches * config.mesh.data), config.mesh.expert)
    totals = measure(compiled, load)
    least = 3 * microbatches * expert_flops(config, load) / config.mesh.model
    devices = config.mesh.data * config.mesh.expert * config.mesh.model
    model_flops = 3 * tokens * flops_per_token(program.shapes.model, config.data.seq_len) / devices
    row(
        name,
        f"{totals['kernels'] / (layers * microbatches):.0f}",
        f"{totals['host_waits']:.0f}",
        f"{totals['temporaries'] / 1e6:,.0f}",
        beside(totals["bytes"], 2 * bytes_per_device(program.shapes), 1e9),
        beside(totals["flops"], model_flops, 1e12),
        f"{totals['expert_flops'] / least:.2f}×",
    )
    repeated = 11 / 9 if config.model.remat else 1  # It computes two products of nine again.
    expect(f"{name}: expert work", totals["expert_flops"] / least, 1.15 * repeated, least=1)
    if config.mesh.expert == 1:  # The exchange must ask whether any tokens are left.
        expect(f"{name}: host waits", totals["host_waits"], 0)


def training():
    row = table("A training step, on each device", "Model", *COLUMNS, "Experts' work")
    training_row(row, "Granite, 8 × 1,024", config_of(GRANITE, WITHOUT_REMAT))
    training_row(row, "Qwen3 on 16 devices, 16 × 2,048, with remat", config_of(QWEN3, ON_16))
    training_row(row, "The reference config on 32, with remat", reference_config())


def pool():
    """A cache's pool of 2,000 experts must cost no more than one layer's own 128."""
    config = config_of(QWEN3)
    mesh = targets.h100_mesh()
    print()
    for tokens, backend in itertools.product((16, 2048), ("mosaic", "xla")):
        traced = (layer_in_pool(config, tokens, backend, held, mesh) for held in (128, 2000))
        own, pooled = (t.lower().compile().memory_analysis().temp_size_in_bytes for t in traced)
        name = f"{tokens:,} tokens on {backend}"
        print(f"{name}: {own / 1e6:.0f} MB of temporaries, and {pooled / 1e6:.0f} behind a pool.")
        expect(f"{name}: temporaries behind a pool", pooled, 1.1 * own + 1e6)


def loss():
    config = config_of(QWEN3)
    mesh = targets.h100_mesh()
    ends = model_shapes(config.model, config.moe).without_blocks()
    batch = Batch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(16, 2049), (16,)]))
    gradient = jax.jit(jax.grad(lambda model, batch: batch_losses(model, batch)[0].total))
    with targets.tracing_for(mesh):
        compiled = gradient.trace(*on_each_device((ends, batch), mesh)).lower().compile()
    gigabytes = compiled.memory_analysis().temp_size_in_bytes / 1e9
    print(f"\nThe loss of 16 × 2,048 tokens over Qwen3's vocabulary takes {gigabytes:.1f} GB.")
    expect("the loss's memory in GB", gigabytes, 4)


def depth():
    seconds = {}
    for layers in (3, 48):
        jax.clear_caches()
        start = time.perf_counter()
        config = config_of(GRANITE, {"model.num_layers": layers})
        Program(config, targets.h100_mesh()).trace_step().lower().compile()
        seconds[layers] = time.perf_counter() - start
    ratio = seconds[48] / seconds[3]
    print(f"\nCompiling 48 layers takes {seconds[48]:.0f} s, {ratio:.2f}× the time of 3.")
    expect("compiling 48 layers over 3", ratio, 2)


def tpu():
    config = config_of(GRANITE, {"mesh.expert": 4})
    mesh = targets.tpu_mesh()
    traced = {"training": Program(config, targets.tpu_mesh(config.mesh.shape)).trace_step()}
    for name, step in (("decode", Step(16, 16, CONTEXT)), ("prefill", Step(2048, 1, CONTEXT))):
        traced[name] = engine_programs(config, step, mesh).stage
    print()
    for name, program in traced.items():
        products = program.lower(lowering_platforms=("tpu",)).as_text().count("chlo.ragged_dot")
        print(f"Granite's {name} lowers for a TPU, with {products} grouped products.")
        if not products:
            missed.append(f"{name} on a TPU has no lax.ragged_dot")


def small():
    engine_table()("Granite, decode of 16", GRANITE, Step(16, 16, CONTEXT))
    row = table("A training step", "Model", *COLUMNS, "Experts' work")
    training_row(
        row, "Two of Granite's layers", config_of(GRANITE, WITHOUT_REMAT | {"model.num_layers": 2})
    )
    tpu()


PARTS = {
    part.__name__: part for part in (small, engine, families, pool, training, loss, depth, tpu)
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - PARTS.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or list(PARTS)[1:]:
        PARTS[name]()
    sys.exit("\n".join(f"Missed: {text}" for text in missed) or 0)
