"""Writes c2a038b.tar.xz: one small file of every stored format, and what that commit made of it.

It runs only on that commit's code:

    git worktree add ../c2a038b c2a038b
    PYTHONPATH=../c2a038b:../c2a038b/tests python tests/released/write_c2a038b.py
"""

import json
import os
import runpy
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from helpers import ROOT, TINY, logged_losses
from moe_jax.inference.history import History
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import moe_jax
from moe_jax.analysis.sweeps import read_sweep
from moe_jax.training import train
from moe_jax.workflows.grid import make_cells
from moe_jax.workflows.sweep import run_sweep
from moe_jax.workflows.tenants import train_tenants

ARCHIVE = Path(__file__).resolve().with_name("c2a038b.tar.xz")
SMALL = TINY | {
    "steps": 12,
    "checkpoint_every": 3,
    "keep_checkpoints": 9,
    "model.d_model": 8,
    "model.num_heads": 2,
    "moe.d_expert": 8,
    "moe.num_experts": 4,
    "data.path": "text",
    "optimizer.learning_rate": 0.02,
}
# Later versions read much of this in another way.
TEXT = {
    "text/tables/rows.csv": "id,text\n" + "".join(f"{i},the cat {i}\n" for i in range(12)),
    "text/tables/array.json": '[\n  {"text": "a mat"},\n  {"text": "a hat"}\n]\n',
    "text/splits/train.jsonl": "".join(f'{{"text": "{i % 7} sat"}}\n' for i in range(20)),
    "text/splits/test.jsonl": '{"text": "the last word"}\n',
    "text/chats/a.txt": "<|im_start|>user\nthe cat<|im_end|>\n" * 4 + "猫坐在垫子上。" * 3,
    "plain/sums/a.txt": "".join(f"{i} + {i} = {2 * i}\n" for i in range(20)),
    "plain/words/a.txt": "".join(f"the cat {i} sat\n" for i in range(20)),
}


def write_tokenizer():
    inner = ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>"]
    inner.train_from_iterator(["the cat sat"] * 9, 266, special_tokens=special, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner._tokenizer, eos_token=special[1])
    tokenizer.save_pretrained("tokenizer")


def cut_back(run):
    """As if it had been killed after step 3. Returns the losses of the whole run."""
    for step in (6, 9, 12):
        shutil.rmtree(f"{run}/checkpoints/{step}")
    return logged_losses(run)


def write_runs():
    train(SMALL, "bytes")
    moe_jax.export("bytes", "model")
    train(SMALL | {"data.tokenizer": "tokenizer", "data.weights": "*=1,chats=2"}, "tokens")
    tuned = {k: v for k, v in SMALL.items() if not k.startswith(("model.", "moe."))}
    tuned |= {"init_from": "model", "finetune.train": "experts", "finetune.experts": (1, 2)}
    train(tuned, "tuned")
    return {run: cut_back(run) for run in ("bytes", "tokens", "tuned")}


def write_sweep():
    base = SMALL | {"data.path": "plain"}
    grid = {"optimizer.learning_rate": [0.02, 0.002], "seed": [0]}
    Path("grid.py").write_text(f"def get_config(): return {base}\ndef get_sweep(): return {grid}")
    cells = make_cells(base, grid)
    run_sweep(cells, "sweep")
    losses = read_sweep("sweep").results.validation_loss.tolist()
    for step in (3, 6, 9):
        shutil.rmtree(f"sweep/cells/{cells[0].name}/checkpoints/{step}")
    cut_back(f"sweep/cells/{cells[1].name}")
    Path("sweep/report.html").unlink()
    return losses


def write_server_state():
    """The first of two experts is through, and the second is in its second stage."""
    Path("state").mkdir()
    operations = runpy.run_path(str(ROOT / "tests/serving/test_operations.py"))
    tenants = {"tenant_embeddings": "tenants.json", "tenants": {"sums": {"keys": ["s"]}}}
    rig = operations["Rig"](Path("model"), state=Path("state"), **operations["ADMIN"], **tenants)
    candidate = moe_jax.load("model")
    candidate.blocks[0].ffn.experts.down[...] *= np.float32([1, 2, 3, 1])[:, None, None]
    rig.start(candidate, Path("candidate").resolve())
    while (rig.ops.rollout.state.done, rig.ops.rollout.state.stage) != (1, 1):
        rig.now += 3600
        scores = rig.scores((0, 1))
    shutil.rmtree("candidate")
    state = Path("state/rollout.json")
    state.write_text(state.read_text().replace(str(Path.cwd()), "/models"))
    History(rig.store.loaded.model, False)._save(Path("state/history.npz"))
    return scores.tolist()


def main():
    for name, text in TEXT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")
    write_tokenizer()
    expected = {"losses": write_runs(), "sweep": write_sweep()}
    profile = moe_jax.profile("model", "plain", "profile", seq_len=16)
    expected["profile_loss"] = profile.evaluation.overall.loss
    Path("profile/report.html").unlink()
    compression = moe_jax.compress("model", "plain", "smaller", keep_experts=3, seq_len=16)
    expected["stand_ins"] = compression.stand_ins.tolist()
    tenants = train_tenants("model", "plain", "tenants.json", seq_len=16, learning_rate=0.1)
    assert tenants["sums"].embedding.any()
    expected["scores"] = write_server_state()
    Path("expected.json").write_text(json.dumps(expected))

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
