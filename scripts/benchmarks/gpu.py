"""The GPU tests and benchmark. Each job of `gpu_jobs.py` runs in a process of its own, so that
it has its own XLA flags and memory, and so that one that crashes or hangs loses no other."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import table

SHAPES = [  # T, D, F, E, k
    (2048, 512, 512, 32, 2),
    (24576, 1536, 1024, 32, 2),
    (24576, 1536, 256, 128, 8),
    (32768, 4096, 2048, 64, 4),
]
FUSION = "--xla_gpu_experimental_use_ragged_dot_fusion"
TRITON = "jax_ragged_dot_use_gpu_pallas_triton_lowering"
MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"}
BUDGET_SECONDS = 570
RESERVED_SECONDS = 20  # For each job still to come.
DECODE_LAYERS = 48  # 61 GB of weights.


def run_job(job, arguments, seconds, variables=None):
    """One result for each list of arguments. A missing one says why, under "failed"."""
    environment = os.environ | MEMORY | (variables or {})
    command = [sys.executable, Path(__file__).with_name("gpu_jobs.py"), job, json.dumps(arguments)]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=seconds)
        output = done.stdout
        reason = (done.stderr.decode().strip().splitlines() or ["crashed"])[-1]
    except subprocess.TimeoutExpired as error:
        output = error.stdout or b""
        reason = "out of time"
    results = [json.loads(line) for line in output.splitlines() if line.startswith(b'{"')]
    return results + [{"failed": reason[:200]}] * (len(arguments) - len(results))


def print_layer_tables(results):
    for index, shape in enumerate(SHAPES):
        tokens, d_model, width, _, top_k = shape
        teraflops = 6 * tokens * top_k * d_model * width / 1e12
        row = table(
            f"T, D, F, E, k = {shape}, bfloat16",
            *("Contender", "Error", "Forward TFLOP/s", "Backward", "Both", "Peak memory"),
        )
        for name, by_shape in results.items():
            result = by_shape[index]
            if "failed" in result:
                row(name, f"failed: {result['failed']}", *[""] * 4)
                continue
            forward = result["forward"]
            both = result["both"]
            rates = teraflops / forward, 2 * teraflops / (both - forward), 3 * teraflops / both
            error = "" if result["error"] is None else f"{result['error']:.1e}"
            row(name, error, *(f"{rate:.0f}" for rate in rates), f"{result['bytes'] / 1e9:.2f} GB")


def print_generation(results):
    cases = ("prefill 1", "decode 1", "prefill 16", "decode 16", "limit")
    header = ("Prefill", "Decode", "Prefill of 16", "Decode of 16", "Bandwidth limit of decode")
    row = table("Tokens a second in Qwen3-30B-A3B's shape", "Contender", *header)
    for name, result in results.items():
        cells = [f"{result[case]:,.0f}" if case in result else "" for case in cases]
        row(name, f"failed: {result['failed']}" if "failed" in result else cells[0], *cells[1:])


def main():
    deadline = time.monotonic() + BUDGET_SECONDS
    (device,) = run_job("describe_device", [[TRITON]], 60)
    if "failed" in device:
        sys.exit(f"JAX does not start: {device['failed']}")
    if not device["capability"]:
        sys.exit('JAX sees no NVIDIA GPU, so nothing was run. With one, pip install ".[cuda]".')
    print(f"{device['name']}, JAX {device['jax']}")
    backends = ["mosaic", "xla"] if device["capability"] == 9 else ["xla"]

    def layer(name, variables=None):
        return "measure_layer", [[name, shape] for shape in SHAPES], variables or {}

    def fusion(value):
        return {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {FUSION}={value}".strip()}

    jobs = {
        **{f"tests {name}": ("check_backend", [[name]], {}) for name in backends},
        "tests attention": ("check_attention", [[]], {}),
        "tests paged attention": ("check_paged_attention", [[]], {}),
        "moe-jax": ("measure_engine", [[DECODE_LAYERS]], {}),
        "transformers": ("measure_transformers", [[DECODE_LAYERS]], {}),
        **{name: layer(name) for name in [*backends, "dense", "PyTorch grouped_mm"]},
        **{f"step {name}": ("measure_step", [[name]], {}) for name in backends},
        "ragged_dot, fusion on": layer("ragged_dot", fusion("true")),
        "ragged_dot, fusion off": layer("ragged_dot", fusion("false")),
    }
    if device["has_triton"]:
        jobs["ragged_dot, Triton"] = layer("ragged_dot", {TRITON.upper(): "true"})
    results = {}
    with tempfile.TemporaryDirectory() as cache:  # The jobs share their reference's compilation.
        shared = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        for name, (job, arguments, variables) in jobs.items():
            print(f"Running {name}", file=sys.stderr)
            kept_for_later = RESERVED_SECONDS * (len(jobs) - len(results) - 1)
            seconds = max(1, deadline - time.monotonic() - kept_for_later)
            results[name] = run_job(job, arguments, seconds, shared | variables)

    passed = True
    for name in ("attention", "paged attention"):
        (tests,) = results.pop(f"tests {name}")
        print(f"The tests of {name}: {tests.get('failed', 'passed')}")
        passed &= "passed" in tests
    passed &= "failed" not in results["moe-jax"][0]
    print_generation({name: results.pop(name)[0] for name in ("moe-jax", "transformers")})
    row = table("Our backends", "Backend", "Tests", "Whole step, tokens/s")
    for name in backends:
        (tests,) = results.pop(f"tests {name}")
        (step,) = results.pop(f"step {name}")
        speed = step.get("failed") or f"{step['tokens_per_second']:,.0f}"
        row(name, tests.get("failed") or f"{tests['passed']} passed", speed)
        right = all(result.get("error", 1) < 3e-2 for result in results[name])
        passed &= right and "failed" not in tests | step
    print_layer_tables(results)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
