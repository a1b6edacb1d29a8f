"""Writes c2a038b_int8.tar.xz: a server's state in mid-rollout, with experts in int8.

It is for the model in c2a038b.tar.xz, and is run as `write_c2a038b.py` is.
"""

import json
import os
import runpy
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from helpers import ROOT

import moe_jax

HERE = Path(__file__).resolve().parent


def main():
    with tarfile.open(HERE / "c2a038b.tar.xz") as archive:
        archive.extractall(filter="data")
    Path("int8").mkdir()
    operations = runpy.run_path(str(ROOT / "tests/serving/test_operations.py"))
    rig = operations["Rig"](Path("model"), None, "int8", state=Path("int8"), **operations["ADMIN"])
    candidate = moe_jax.load("model")
    candidate.blocks[0].ffn.experts.down[...] *= np.float32([1, 2, 3, 1])[:, None, None]
    rig.start(candidate, Path("candidate").resolve())
    while (rig.ops.rollout.state.done, rig.ops.rollout.state.stage) != (1, 1):
        rig.now += 3600
        scores = rig.scores()
    state = Path("int8/rollout.json")
    state.write_text(state.read_text().replace(str(Path.cwd()), "/models"))
    Path("int8/scores.json").write_text(json.dumps(scores.tolist()))
    with tarfile.open(HERE / "c2a038b_int8.tar.xz", "w:xz") as archive:
        archive.add(
            "int8", filter=lambda own: own.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
