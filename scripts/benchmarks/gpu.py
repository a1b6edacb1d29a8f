"""The GPU tests and benchmark. Each job of `gpu_jobs.py` runs in a process of its own, so that
it has its own XLA flags and memory, and so that one that crashes or hangs loses no other."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from common import table

SHAPES = [  # T, D, F, E, k
    (2048, 512, 512, 32, 2),
    (24576, 1536, 1024, 32, 2),
    (24576, 1536, 256, 128, 8),
    (32768, 4096, 2048, 64, 4),
]
FUSION = "--xla_gpu_experimental_use_ragged_dot_fusion"
MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "0.95"}
JOB_SECONDS = 300
SERVING_JOBS = {
    "The server": "check_server",
    "A mesh": "check_mesh",
    "The device pool": "check_device_pool",
    "Direct storage": "check_direct_storage",
}
DECODE_LAYERS = 48  # 61 GB of weights.


def run_job(job, arguments, seconds, variables=None):
    """One result for each list of arguments. A missing one says why, under "failed"."""
    environment = os.environ | MEMORY | (variables or {})
    command = [sys.executable, Path(__file__).with_name("gpu_jobs.py"), job, json.dumps(arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, process_group=0, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
            reason = (errors.decode().strip().splitlines() or ["crashed"])[-1]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(process.pid, signal.SIGKILL)  # With any server that it has started.
            if isinstance(error, KeyboardInterrupt):
                raise
            output, _ = process.communicate()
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
    (device,) = run_job("describe_device", [[]], 60)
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
        **{name: (job, [[]], {}) for name, job in SERVING_JOBS.items()},
        **{name: layer(name) for name in [*backends, "dense", "PyTorch grouped_mm"]},
        **{f"step {name}": ("measure_step", [[name]], {}) for name in backends},
        "ragged_dot, fusion on": layer("ragged_dot", fusion("true")),
        "ragged_dot, fusion off": layer("ragged_dot", fusion("false")),
    }
    results = {}
    with tempfile.TemporaryDirectory() as cache:  # The jobs share their reference's compilation.
        shared = {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        for name, (job, arguments, variables) in jobs.items():
            results[name] = run_job(job, arguments, JOB_SECONDS, shared | variables)
            print(f"{name}: {json.dumps(results[name])}", file=sys.stderr)

    passed = True
    for name in ("attention", "paged attention"):
        (tests,) = results.pop(f"tests {name}")
        print(f"The tests of {name}: {tests.get('failed', 'passed')}")
        passed &= "passed" in tests
    for name in SERVING_JOBS:
        (result,) = results.pop(name)
        problem = result.get("failed") or result.get("skipped")
        print(f"{name}: {problem or f'passed, at {result["tokens_per_second"]:,.0f} tokens/s'}")
        passed &= "failed" not in result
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
