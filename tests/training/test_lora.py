"""LoRA, against a float64 reference, transformers and PEFT."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import CASES, assert_close, layer_case, logged_losses, read_metrics, reference
from published import MOE_FAMILIES, TOKENS, their_logits, their_model, torch, write

import moe_jax
from moe_jax.checkpoints.adapted_step import as_base
from moe_jax.checkpoints.run_folder import RunFolder, StoredRun
from moe_jax.errors import InputError
from moe_jax.experts import ExpertParams
from moe_jax.experts.low_rank import LowRank
from moe_jax.inference.evaluation import evaluate
from moe_jax.kernels.conversion import converted
from moe_jax.model.adapted_experts import apply_adapted
from moe_jax.parameters import is_trained
from moe_jax.quantization import INT4, INT8
from moe_jax.training import train
from moe_jax.training.lora import with_base
from moe_jax.training.start import settle
from moe_jax.training.step import new_adapters
from moe_jax.trees import named_leaves

peft = pytest.importorskip("peft")

EVERYWHERE = ("attention", "dense", "experts", "routers")


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize(
    ("case", "backend", "dtype", "tolerance"),
    [
        *((case, "cpu", "bfloat16", 2e-5) for case in CASES),
        ("tile edges", "cpu", "float32", 2e-5),
        ("deep products", "cpu", INT8, 1e-2),
        ("deep products", "cpu", INT4, 3e-2),
        ("odd widths", "xla", INT4, 2e-5),
    ],
    ids=str,
)
def test_adapted_experts_match_float64(case, backend, dtype, tolerance):
    params, x, experts, gates, dy = layer_case(*CASES[case])
    base = ExpertParams(*(converted(np.asarray(weight), dtype) for weight in params))
    rng = np.random.default_rng(0)
    adapters = {}
    for name, weight in params.arrays.items():
        count, rows, columns = weight.shape
        a = rng.normal(0, columns**-0.5, (count, 3, columns)).astype("f")
        adapters[name] = LowRank(a, rng.normal(size=(count, rows, 3)).astype("f"), 0.5)

    @jax.jit
    def ours(base, adapters, x, gates):
        layer = lambda own, x, gates: apply_adapted(base, own, x, experts, gates, backend)  # noqa: E731
        y, pullback = jax.vjp(layer, adapters, x, gates)
        return y, pullback(dy)

    merged = [
        converted(base.arrays[name], "float32") + 0.5 * np.float64(own.b) @ own.a
        for name, own in adapters.items()
    ]
    y, (d_weights, dx, d_gates) = reference(merged, x, experts, gates, dy)
    d_adapters = {
        name: LowRank(0.5 * own.b.mT @ d, 0.5 * d @ own.a.mT, 0.5)
        for (name, own), d in zip(adapters.items(), d_weights, strict=True)
    }
    assert_close(ours(base, adapters, x, gates), (y, (d_adapters, dx, d_gates)), tolerance)


@pytest.mark.parametrize("family", [*MOE_FAMILIES, "llama"])
def test_peft_and_a_merged_export_compute_what_was_trained(family, tmp_path):
    base = write(tmp_path / "base", family, {"vocab_size": 256})
    settings = {"finetune.train": "lora", "finetune.rank": 3, "finetune.targets": EVERYWHERE}
    start = settle(settings | {"init_from": str(base), "finetune.alpha": 2})
    model = new_adapters(start.config, 0)
    rng = np.random.default_rng(0)
    factors = nnx.state(model, is_trained)
    nnx.update(model, jax.tree.map(lambda a: rng.normal(0, 0.2, a.shape).astype("f"), factors))
    run = RunFolder(tmp_path / "run")
    run.checkpoints.save(1, {"model": model}, keep=1)
    run.write(StoredRun(start.config, "", base=as_base(start.source)))

    moe_jax.export(run.path, tmp_path / "adapter", adapter=True)
    peer = peft.PeftModel.from_pretrained(their_model(base), tmp_path / "adapter")
    expected = peer(torch.tensor(TOKENS)).logits.detach()
    assert abs(expected - their_logits(base)).max() > 0.1
    moe_jax.export(run.path, tmp_path / "merged")
    assert_close(their_logits(tmp_path / "merged"), expected, 1e-4)
    if family in ("qwen3_next", "gpt_oss", "deepseek_v3"):
        unmerged = with_base(model, named_leaves(moe_jax.load(base)))
        assert_close(unmerged(TOKENS).logits, expected, 1e-4)


@pytest.fixture(scope="module")
def settings(tmp_path_factory, chatml_folder):
    folder = tmp_path_factory.mktemp("lora")
    records = [{"prompt": f"cat {n}", "completion": "the mat " * (n % 3 + 1)} for n in range(44)]
    (folder / "chats").mkdir()
    for split, own in (("train", records[4:]), ("valid", records[:4])):
        (folder / "chats" / f"{split}.jsonl").write_text("\n".join(map(json.dumps, own)))
    size = moe_jax.data.load_tokenizer(str(chatml_folder)).vocab_size
    write(folder / "base", "granitemoe", {"vocab_size": size})
    return {
        **{"init_from": str(folder / "base"), "data.path": str(folder / "chats")},
        **{"data.tokenizer": str(chatml_folder), "data.batch_size": 2, "finetune.train": "lora"},
        **{"steps": 8, "log_every": 1, "optimizer.learning_rate": 0.01, "checkpoint_every": 4},
    }


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(settings, folder)
    return folder


def test_a_run_learns_and_saves_only_adapters(run, settings):
    first, *_, last = read_metrics(run)
    assert last["loss"] < first["loss"] - 1
    saved = [name for name in RunFolder(run).checkpoints.names(8) if name.startswith("model.")]
    assert len(saved) == 2 * 7
    assert all(name.endswith((".a", ".b")) for name in saved)

    held_out = f"{settings['data.path']}/valid.jsonl"
    assert evaluate(run, held_out).overall.loss == pytest.approx(last["validation_loss"], abs=1e-4)


def test_the_loss_of_packed_rows_is_that_of_each_answer_in_transformers(run, settings, tmp_path):
    import transformers

    moe_jax.export(run, tmp_path / "merged")
    peer = their_model(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    losses = []
    for n in range(4):
        asked = [{"role": "user", "content": f"cat {n}"}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode("the mat " * (n % 3 + 1) + "<|im_end|>", add_special_tokens=False)
        logits = peer(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses += (-logits.log_softmax(-1)[range(len(answer)), answer]).tolist()
    assert read_metrics(run)[-1]["validation_loss"] == pytest.approx(np.mean(losses), abs=1e-4)


def test_a_run_resumes_exactly(run, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "8")
    train({}, tmp_path / "run")
    assert logged_losses(tmp_path / "run") == logged_losses(run)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [({"mesh.expert": 2, "mesh.model": 2}, 1e-3), ({"finetune.base_dtype": "int8"}, 0.05)],
    ids=str,
)
def test_a_mesh_or_a_quantised_base_learns_the_same(changes, tolerance, run, settings, tmp_path):
    train(settings | changes, tmp_path)
    assert_close(
        *(np.array([r["loss"] for r in read_metrics(f)]) for f in (tmp_path, run)), tolerance
    )


def test_a_base_that_has_changed_or_gone_is_refused(run, settings, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    file = tmp_path / "run" / "config.json"
    file.write_text(file.read_text().replace(settings["init_from"], str(tmp_path / "base")))
    with pytest.raises(InputError, match="needs its base model"):
        moe_jax.load(tmp_path / "run")
    shutil.copytree(settings["init_from"], tmp_path / "base")
    moe_jax.load(tmp_path / "run")
    with (tmp_path / "base" / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\1\2\3\4")
    for use in (moe_jax.load, lambda folder: train({"steps": 9}, folder)):
        with pytest.raises(InputError, match="has changed since the LoRA run"):
            use(tmp_path / "run")


def test_a_long_conversation_is_profiled_whole(chatml_folder, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "z" * 300, "completion": "the mat"}))
    found = moe_jax.profile(chatml_folder, tmp_path / "a.jsonl", tmp_path / "out", seq_len=400)
    assert found.trace.tokens > 300
    assert found.evaluation.overall.tokens == np.isfinite(found.trace.head(400).loss).sum() < 8


def test_rows_are_shown_with_their_loss_mask(settings, command):
    flags = (f"--config.{name}={value}" for name, value in settings.items())
    shown = command("train", "--show_rows=1", *flags)
    assert "assistant\n⟦the mat " in str(shown).replace("\\n", "\n")
