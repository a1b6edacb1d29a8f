"""Exported GGUF files, in transformers and in llama.cpp itself.

For the latter, install llama-cpp-python, or set LLAMA_CPP_PYTHON to a Python that has it.
"""

import importlib.util
import json
import os
import sys

import numpy as np
import pytest
from helpers import assert_close, random_model, run
from published import write
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import moe_jax
from moe_jax.data import load_tokenizer
from moe_jax.errors import InputError

TEXT = "The cat's 1234 hats  sat on\n\nmat 56, naïve 猫 <end> I'LL go."
IN_LLAMA_CPP = """
import json, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=128, logits_all=True, verbose=False, type_k=0, type_v=0)
tokens = model.tokenize(sys.argv[2].encode(), special=True)
model.eval(tokens)
print(json.dumps([tokens, model.scores[: len(tokens)].tolist()]))
"""
GROUPED = {"model.num_kv_heads": 2}
BIASES = {"model.qkv_bias": True, "model.out_bias": True}
LLAMA3 = {
    "model.rope_scaling.kind": "llama3",
    "model.rope_scaling.factor": 8,
    "model.rope_scaling.original_positions": 32,
    "model.rope_scaling.fast_turns": 4,
}
LINEAR = {"model.rope_scaling.kind": "linear", "model.rope_scaling.factor": 3}
DENSE = {"model.dense_layers": (0, 1)}
RAW_GATES = {"moe.normalize_gates": False}
TIED = {"model.tie_embeddings": True}
SCALES = {f"model.{name}_scale": 0.6 for name in ("attention", "embedding", "residual")}
CASES = {
    "granitemoe": GROUPED | BIASES | TIED | SCALES | LINEAR | {"model.logit_divisor": 3},
    "llama": DENSE | GROUPED | BIASES | LLAMA3,
    "mixtral": GROUPED | LLAMA3,
    "olmoe": RAW_GATES | TIED | {"model.qk_norm": "all_heads"},
    "qwen2_moe": RAW_GATES | GROUPED | {"model.qkv_bias": True, "moe.num_shared_experts": 1},
    "qwen3_moe": GROUPED | LINEAR | TIED | {"model.qk_norm": "head", "model.head_dim": 16},
}


@pytest.fixture
def in_llama_cpp():
    python = os.environ.get("LLAMA_CPP_PYTHON")
    if not (python or importlib.util.find_spec("llama_cpp")):
        pytest.skip("this needs llama-cpp-python")

    def tokens_and_logits(file, text):
        result = run([python or sys.executable, "-c", IN_LLAMA_CPP, file, text])
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return tokens_and_logits


@pytest.mark.parametrize("family", CASES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_llama_cpp_computes_the_same_logits(family, dtype, in_llama_cpp, tmp_path):
    model = random_model(CASES[family] | {"moe.top_k": 2 if dtype == "float32" else 8})
    assert moe_jax.export(model, tmp_path / "m.gguf", dtype=dtype) == family
    tokens, logits = in_llama_cpp(tmp_path / "m.gguf", "naïve 12")
    assert tokens == list("naïve 12".encode())
    expected = model([tokens]).logits[0]
    assert_close(np.array(logits), expected, 1e-4 if dtype == "float32" else 0.1)


@pytest.mark.parametrize("family", CASES)
def test_it_is_read_back(family, tmp_path):
    model = random_model(CASES[family] | {"model.rope_scaling.original_positions": 8192})
    moe_jax.export(model, tmp_path / "m.gguf")
    tokens = [list(range(40))]
    assert_close(moe_jax.load(tmp_path / "m.gguf")(tokens).logits, model(tokens).logits)


BYTES = {"vocab_size": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
NEWER = {
    "qwen3_5_moe": {"rope_parameters": YARN, "head_dim": 32},
    "qwen3_next": {},
    "gemma4": {},
    "gpt_oss": {"rope_parameters": YARN},
    "deepseek_v2": {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": {},
    "glm4_moe": {"use_qk_norm": True, "rope_parameters": YARN},
}


@pytest.mark.parametrize("family", NEWER)
def test_newer_families_are_read_back_and_run_in_llama_cpp(family, request, tmp_path):
    folder = write(tmp_path / "in", family, NEWER[family] | BYTES)
    moe_jax.export(folder, file := tmp_path / "m.gguf")
    text = "naïve 12, and longer than a window"
    expected = moe_jax.load(folder)([list(text.encode())]).logits
    moe_jax.export(file, tmp_path / "out")
    assert_close(moe_jax.load(tmp_path / "out"), moe_jax.load(folder))
    assert_close(moe_jax.load(file)([list(text.encode())]).logits, expected, 1e-4)
    _, logits = request.getfixturevalue("in_llama_cpp")(file, text)
    # Its GELU is a table of 16-bit floats.
    assert_close(np.array([logits]), expected, 1e-2 if family == "gemma4" else 2e-4)


def trained_tokenizer(kind, folder):
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    words += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    plain_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    word_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt-2": [word_bytes],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), word_bytes],
        "qwen2": [pre_tokenizers.Split(Regex(words % ""), "isolated"), plain_bytes],
        "llama-bpe": [pre_tokenizers.Split(Regex(words % "{1,3}"), "isolated"), plain_bytes],
        "unknown": [pre_tokenizers.Whitespace(), plain_bytes],
    }
    is_sentencepiece = kind == "sentencepiece"
    inner = Tokenizer(models.BPE(byte_fallback=is_sentencepiece, ignore_merges=kind == "llama-bpe"))
    options = {"special_tokens": ["<end>"], "show_progress": False, "vocab_size": 330}
    if is_sentencepiece:
        inner.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        options["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        inner.pre_tokenizer = pre_tokenizers.Sequence(steps[kind])
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator([TEXT[:30], "a hat 123 45"] * 9, trainers.BpeTrainer(**options))
    definition = json.loads(inner.to_str())
    del definition["added_tokens"][1:]  # The bytes are ordinary tokens.
    inner = Tokenizer.from_str(json.dumps(definition))
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "qwen2", "llama-bpe", "sentencepiece"])
def test_llama_cpp_finds_the_same_tokens(kind, in_llama_cpp, tmp_path):
    tokenizer = trained_tokenizer(kind, tmp_path)
    model = random_model({"model.vocab_size": 340})
    moe_jax.export(model, tmp_path / "m.gguf", tokenizer=tokenizer)
    tokens, _ = in_llama_cpp(tmp_path / "m.gguf", TEXT)
    assert tokens == load_tokenizer(tokenizer).encode_prompt(TEXT)


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "qwen2", "llama-bpe", "sentencepiece"])
def test_its_tokenizer_is_read_back(kind, tmp_path):
    tokenizer = trained_tokenizer(kind, tmp_path)
    moe_jax.export(
        random_model({"model.vocab_size": 340}), tmp_path / "m.gguf", tokenizer=tokenizer
    )
    ours, original = map(load_tokenizer, (str(tmp_path / "m.gguf"), tokenizer))
    assert ours.encode_prompt(TEXT) == original.encode_prompt(TEXT)
    assert ours.decode(ours.encode_prompt("a naïve 猫")) == "a naïve 猫"


def test_the_gguf_library_reads_the_commands_file(model_folder, tmp_path, command):
    import gguf

    file = tmp_path / "new" / "m.GGUF"
    arguments = "export", f"--model={model_folder}", f"--out={file}", "--dtype=bfloat16"
    assert command(*arguments)[0] == 0
    reader = gguf.GGUFReader(file)
    assert reader.fields["tokenizer.chat_template"].contents().endswith("it:")
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    layer = moe_jax.load(model_folder, "bfloat16").moe_layers[1]
    assert_close(tensors["blk.1.ffn_down_exps.weight"], layer.experts.down[...], 0)
    assert_close(tensors["blk.1.ffn_gate_inp.weight"], layer.router.weight[...].T, 0)
    status, _, errors = command(*arguments)
    assert (status, "already exists" in errors) == (2, True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.sliding_window": 5}, "model.sliding_window=5"),
        ({"model.dense_layers": (0,)}, r"model.dense_layers=\[0\]"),
        ({"moe.num_shared_experts": 1}, "nearest"),
        (LLAMA3 | {"model.rope_scaling.kind": "yarn"}, "kind=yarn"),
        ({}, "splits words in its own way"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(changes, cause, tmp_path):
    tokenizer = trained_tokenizer("unknown", tmp_path)
    model = random_model(changes | {"model.vocab_size": 340})
    with pytest.raises(InputError, match=cause):
        moe_jax.export(model, tmp_path / "m.gguf", tokenizer=tokenizer)
    assert not list(tmp_path.glob("m.gguf*"))
