"""Random weights in the shapes of four published models, beside llama.cpp on the same GGUF file.

Experts are in Q4_0, or gpt-oss's in MXFP4, and other matrices are in Q8_0. transformers has the
same shapes in bfloat16. Arguments choose among the parts. `whole` needs Linux, 16 GB of memory and
23 GB of disk.
"""

import contextlib
import gc
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
from common import table
from contenders import llama_peer, ours, speeds_in_turns, transformers_peer
from llama import CACHE
from shapes import PUBLISHED, with_layers

from moe_jax import load
from moe_jax.checkpoints.gguf.architecture import ROPE_FACTORS
from moe_jax.checkpoints.gguf.settings import write_settings
from moe_jax.checkpoints.gguf.writing import add_metadata
from moe_jax.checkpoints.hf_config import from_transformers
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.checkpoints.tables import tensors_in
from moe_jax.model import model_shapes
from moe_jax.offload.loading import load_for_engine
from moe_jax.parameters import named_infos
from moe_jax.trees import named_leaves

TYPES = gguf.GGMLQuantizationType
LAYERS = {"Qwen3.5-35B-A3B": 4, "Gemma 4 26B-A4B": 6, "gpt-oss-20b": 4, "DeepSeek-V2-Lite": 5}
DECODE = (1, 16, 32)  # Sequences, prompt tokens, tokens decoded.
PREFILL = (1, 512, 0)
RNG = np.random.default_rng(0)


def random_blocks(shape, kind):
    """Rows that repeat after a prime number of them, since drawing all would take minutes."""
    rows = shape[-1] ** -0.5 * RNG.standard_normal((1009, shape[-1]), np.float32)
    blocks = gguf.quantize(rows, kind)
    return np.resize(blocks, (*shape[:-1], blocks.shape[1]))


def random_tensor(name, shape, info, expert_type):
    if info.allows_low_precision and not name.endswith("shared_gate"):
        kind = expert_type if info.role == "expert" else TYPES.Q8_0
        return random_blocks(shape, kind), kind
    if info.is_matrix:
        return shape[-1] ** -0.5 * RNG.standard_normal(shape, np.float32), TYPES.F32
    value = -1 if name.endswith("log_rates") else 1 if name.endswith("scale") else 0
    return np.full(shape, value, np.float32), TYPES.F32


@contextlib.contextmanager
def random_file(values):
    family, model, moe = from_transformers(values)
    architecture = family.gguf
    shapes = model_shapes(model, moe)
    infos = named_infos(shapes)
    tensors = architecture.tensor_table(model)
    expert_type = TYPES.MXFP4 if values["model_type"] == "gpt_oss" else TYPES.Q4_0
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "model.gguf"), architecture.name)
        settings = write_settings(architecture, model, moe).items()
        add_metadata(writer, {f"{architecture.name}.{key}": value for key, value in settings})
        writer.add_tokenizer_model("none")
        made = {}  # Layers share their large tensors, which saves memory here.
        for name, leaf in named_leaves(shapes).items():
            info = infos[name]
            tensor = tensors_in(tensors, name)[0]
            stack = leaf.shape[: info.role == "expert"]
            shape = (*stack, *tensor.stored_shape(leaf.shape[len(stack) :]))
            key = (shape, info.role) if math.prod(shape) > 1e7 else name
            made[key] = made.get(key) or random_tensor(name, shape, info, expert_type)
            writer.add_tensor(tensor.name, made[key][0], raw_dtype=made[key][1])
        if (factors := architecture.rope_factors(model)) is not None:
            writer.add_tensor(ROPE_FACTORS, factors)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        del writer, made
        yield path


def in_transformers(values):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(values)))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    for weight in (*model.parameters(), *model.buffers()):
        if weight.ndim == 3 and weight.shape[1] > 1:  # All experts are alike.
            weight.data[:] = torch.randn(weight.shape[1:]) / 50
        else:
            weight.data.uniform_(-0.03, 0.03)
    return transformers_peer(model.eval())


def speed_of(name):
    values = with_layers(name, LAYERS[name])
    text = RNG.integers(values["vocab_size"], size=10_000)
    with random_file(values) as path:
        contenders = {"moe-jax": ours(load(path)), "llama.cpp": llama_peer(path)}
        for count, length, steps in (DECODE, PREFILL):
            list(contenders["moe-jax"](text[: count * length].reshape(count, -1), min(2, steps)))
        prefill = speeds_in_turns(contenders, text, PREFILL, RNG)
        decode = speeds_in_turns(
            contenders | {"transformers": in_transformers(values)}, text, DECODE, RNG
        )
    return [*decode.values(), *prefill.values()]


def in_child(function, *arguments):
    command = [sys.executable, __file__, "child", function.__name__, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def speed():
    peers = ("llama.cpp", "transformers")
    row = table("Tokens a second", "Shape", "Layers", "Decode", *peers, "Prefill", peers[0])
    for name, layers in LAYERS.items():
        row(name, layers, *(f"{own:.1f}" for own in in_child(speed_of, name)))


def long():
    """DeltaNet's layers alone."""
    values = with_layers("Qwen3.5-35B-A3B", 2) | {"num_experts": 16}
    row = table("Tokens a second with DeltaNet", "Prompt", "Prefill", "Decode")
    with random_file(values) as path:
        run = ours(load(path), cache_tokens=32768)
    prompts = [RNG.integers(values["vocab_size"], size=(1, n)) for n in (512, 512, 32256, 512)]
    list(run(prompts[0], 2))
    for prompt in prompts[1:]:
        gc.collect()
        times = [time.perf_counter(), *(time.perf_counter() for _ in run(prompt, 100))]
        prefill, *steps = np.diff(times)
        row(f"{prompt.size:,}", f"{prompt.size / prefill:.0f}", f"{1 / np.median(steps):.1f}")


def peak_of(path, budget):
    loaded = load_for_engine(open_checkpoint(path), expert_memory=budget or None)
    list(ours(*loaded)(RNG.integers(1000, size=(1, 64)), 8))
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def whole():
    row = table("gpt-oss-20b with all its layers", "--expert_memory", "Peak memory, GB")
    with random_file(PUBLISHED["gpt-oss-20b"]) as path:
        os.environ["MOE_JAX_CACHE"] = str(path.parent)  # For the copy of its experts.
        for budget in ("", "2.5GB"):
            row(budget or "None", f"{in_child(peak_of, path, budget) / 1e9:.1f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        for part in sys.argv[1:] or ("speed", "long", "whole"):
            globals()[part]()
