"""The GPU tests and benchmark. Each job of `gpu_jobs.py` runs in a process of its own, so that
it has its own XLA flags and memory, and so that one that crashes or hangs loses no other."""

import json
import os
import subprocess
import sys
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
BUDGET_SECONDS = 570


def run_job(job, arguments, seconds, flags=""):
    """One result for each list of arguments. A missing one says why, under "failed"."""
    environment = os.environ | {
        "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip(),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    command = [sys.executable, Path(__file__).with_name("gpu_jobs.py"), job, json.dumps(arguments)]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=seconds)
        output, reason = done.stdout, (done.stderr.decode().strip().splitlines() or ["crashed"])[-1]
    except subprocess.TimeoutExpired as error:
        output, reason = error.stdout or b"", "out of time"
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
            forward, both = result["forward"], result["both"]
            rates = teraflops / forward, 2 * teraflops / (both - forward), 3 * teraflops / both
            error = "" if result["error"] is None else f"{result['error']:.1e}"
            row(name, error, *(f"{rate:.0f}" for rate in rates), f"{result['bytes'] / 1e9:.2f} GB")


def main():
    deadline = time.monotonic() + BUDGET_SECONDS
    (device,) = run_job("describe_device", [[]], 60)
    if "failed" in device:
        sys.exit(f"JAX does not start: {device['failed']}")
    if not device["capability"]:
        sys.exit('JAX sees no NVIDIA GPU, so nothing was run. With one, pip install ".[cuda]".')
    print(f"{device['name']}, JAX {device['jax']}")
    backends = ["mosaic", "xla"] if device["capability"] == 9 else ["xla"]

    def layer(name, flags=""):
        return "measure_layer", [[name, shape] for shape in SHAPES], flags

    jobs = {
        **{f"tests {name}": ("check_backend", [[name]], "") for name in backends},
        **{name: layer(name) for name in [*backends, "dense", "PyTorch grouped_mm"]},
        **{f"step {name}": ("measure_step", [[name]], "") for name in backends},
        "ragged_dot, fusion on": layer("ragged_dot", f"{FUSION}=true"),
        "ragged_dot, fusion off": layer("ragged_dot", f"{FUSION}=false"),
    }
    results = {}
    for name, (job, arguments, flags) in jobs.items():
        print(f"Running {name}", file=sys.stderr)
        # Up to twice an even share of what is left, so that the last jobs get their turn.
        left = max(1, deadline - time.monotonic())
        results[name] = run_job(
            job, arguments, min(left, 2 * left / (len(jobs) - len(results))), flags
        )

    row, passed = table("Our backends", "Backend", "Tests", "Whole step, tokens/s"), True
    for name in backends:
        (tests,), (step,) = results.pop(f"tests {name}"), results.pop(f"step {name}")
        speed = step.get("failed") or f"{step['tokens_per_second']:,.0f}"
        row(name, tests.get("failed") or f"{tests['passed']} passed", speed)
        right = all(result.get("error", 1) < 3e-2 for result in results[name])
        passed &= right and "failed" not in tests | step
    print_layer_tables(results)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
