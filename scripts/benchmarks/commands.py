"""Every command from its start to its end, with imports and compiling, small and large."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from common import GRANITE, table

from moe_jax.cli.main import COMMANDS

SWEEP = Path(__file__).resolve().parents[2] / "experiments" / "balance.py"
MOE_JAX = [sys.executable, "-m", "moe_jax"]
RUN = "--model=run"
BIG = f"--model={GRANITE}"
CASES = {
    "train, 1 step": "train --workdir=run --config.steps=1 --config.data.path=text",
    "train, on 1 GB of new text": "train --workdir=big --config.steps=1 --config.data.path=1GB",
    "train, resumed on that text": "train --workdir=big --config.steps=2 --config.data.path=1GB",
    "sweep, 48 cells of 1 step": f"sweep --workdir=sweep --config={SWEEP} --config.steps=1",
    "generate, 128 tokens": f"generate {RUN} --prompt=def",
    "evaluate, 100,000 tokens": f"evaluate {RUN} --data=text --max_tokens=100000",
    "profile, 50,000 tokens": f"profile {RUN} --data=text --out=profile",
    "profile, 500,000 tokens": f"profile {RUN} --data=1GB --out=long --max_tokens=500000",
    "compress": f"compress {RUN} --data=text --keep_experts=16 --out=half",
    "tenants": f"tenants {RUN} --data=text --out=tenants.json",
    "export": f"export {RUN} --out=exported",
    "serve, until it is ready": f"serve {RUN} --port=0",
    "Granite: plan": f"plan {BIG}",
    "Granite: generate, 32 tokens": f"generate {BIG} --prompt=Once --max_tokens=32",
    "Granite: the same in int8": f"generate {BIG} --prompt=Once --max_tokens=32 --dtype=int8",
    "Granite: evaluate, 2,000 tokens": f"evaluate {BIG} --data=text --max_tokens=2000",
    "Granite: export": f"export {BIG} --out=granite",
    "Granite: serve at 600MB, until it is ready": f"serve {BIG} --port=0 --expert_memory=600MB",
}


def write_texts():
    Path("text").mkdir()
    for name, text in topics.items():
        Path("text", f"{name}.txt").write_text(text)
    lines = [line for text in topics.values() for line in text.splitlines(keepends=True)]
    rng = np.random.default_rng(0)
    with Path("1GB").with_suffix(".jsonl").open("w") as file:
        while file.tell() < 1e9:
            text = "".join(lines[i] for i in rng.integers(len(lines), size=rng.integers(1, 200)))
            file.write(json.dumps({"text": text}) + "\n")
    Path("1GB").mkdir()
    shutil.move("1GB.jsonl", "1GB")


def measure(arguments):
    """Seconds, and the peak of resident bytes."""
    start = time.perf_counter()
    said = []
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*MOE_JAX, *arguments], **options) as child:
        for line in child.stderr:
            said.append(line)
            if line.startswith("Ready"):
                child.terminate()
                break
        ready = time.perf_counter()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, "".join(said)
    end = ready if said and said[-1].startswith("Ready") else time.perf_counter()
    return end - start, 1024 * usage.ru_maxrss


def main():
    write_texts()
    row = table("Commands, with the CPU kernels compiled", "Command", "Seconds", "Peak memory")
    row("The slowest `--help`", f"{max(measure([c, '--help'])[0] for c in COMMANDS):.2f}", "")
    for name, line in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            seconds, peak = measure(line.split())
            row(name, f"{seconds:.1f}", f"{peak / 1e9:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["MOE_JAX_CACHE"] = f"{folder}/cache"
        main()
