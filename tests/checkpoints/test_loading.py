import json
import shutil
import sys

import chex
import jax
import numpy as np
import pytest
from helpers import assert_close, random_model, run
from safetensors.numpy import load_file, save_file

import moe_jax
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.data import load_tokenizer
from moe_jax.errors import InputError
from moe_jax.parallel import make_mesh

TOKENS = np.random.default_rng(0).integers(0, 256, (4, 9))
UP = "model.layers.1.block_sparse_moe.experts.7.w3.weight"


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "model")


def edit_config(folder, **values):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def edit_bytes(folder, change):
    file = folder / "model.safetensors"
    file.write_bytes(change(file.read_bytes()))


def add_to_header(folder, **entries):
    def change(data):
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.dumps(json.loads(data[8:end]) | entries).encode()
        return len(header).to_bytes(8, "little") + header + data[end:]

    edit_bytes(folder, change)


def point_index_at(folder, name):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))


DAMAGE = {
    "missing the tensor .*7.w3": lambda f: edit_tensors(f, **{UP: None}),
    "unused tensor extra": lambda f: edit_tensors(f, extra=np.zeros(1, "f")),
    r"is \(2, 2\), and its config needs \(16, 32\)": lambda f: edit_tensors(
        f, **{UP: np.eye(2, dtype="f")}
    ),
    "quantised .* is int8": lambda f: edit_tensors(f, **{UP: np.zeros((16, 32), np.int8)}),
    "quantised with awq": lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
    "is truncated: it has": lambda f: edit_bytes(f, lambda data: data[:-1]),
    "truncated, or is no safetensors": lambda f: edit_bytes(f, lambda data: data[:100]),
    "cannot read the header": lambda f: edit_bytes(f, lambda data: data[:8] + b"[" + data[9:]),
    "Git LFS pointer": lambda f: edit_bytes(f, lambda _: b"version https://git-lfs"),
    "has no part-2.safetensors": lambda f: point_index_at(f, "part-2.safetensors"),
    "files in its own folder": lambda f: point_index_at(f, "../model.safetensors"),
    "unknown model_type 'gpt2'": lambda f: edit_config(f, model_type="gpt2"),
    "hidden_act='gelu' is not": lambda f: edit_config(f, hidden_act="gelu"),
    "rope_type='longrope' is not": lambda f: edit_config(f, rope_scaling={"rope_type": "longrope"}),
    "num_experts_per_tok must be": lambda f: edit_config(f, num_experts_per_tok="two"),
    "limits are 1,024 layers": lambda f: edit_config(f, num_hidden_layers=10**9),
    "unused tensor model.layers.1": lambda f: edit_config(f, num_hidden_layers=1),
    "has the empty shape": lambda f: add_to_header(
        f, **{"lm_head.weight": {"dtype": "F32", "shape": [10**15, 0], "data_offsets": [0, 0]}}
    ),
    "offsets of extra are no integers": lambda f: add_to_header(
        f, extra={"dtype": "F32", "shape": [1], "data_offsets": [0, float("inf")]}
    ),
    "RoPE's factor is nan": lambda f: edit_config(
        f, rope_scaling={"rope_type": "yarn", "factor": float("nan")}
    ),
    "cannot read .*config.json": lambda f: (f / "config.json").write_text("{"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_refused_with_its_cause(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(InputError, match=message):
        moe_jax.load(folder)


@pytest.mark.parametrize("source", ["absent", "./owner/model", "tests/absent", ""])
def test_a_mistyped_path_is_not_sent_to_the_hub(source, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests").mkdir()
    with pytest.raises(InputError, match="there is no folder"):
        moe_jax.load(source)


def test_a_config_as_windows_saves_it(folder, model_folder):
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_close(moe_jax.load(folder), moe_jax.load(model_folder), 0)


@pytest.mark.parametrize(
    "changes", [{}, {"model.residual_scale": 0.5}], ids=["one by one", "fused"]
)
def test_each_device_reads_its_own_part(changes, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_jax.checkpoints.export._FILE_BYTES", 20_000)
    monkeypatch.setattr("moe_jax.checkpoints.sources._PIECE_VALUES", 1)
    moe_jax.export(random_model(changes), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    whole = moe_jax.load(tmp_path, "bfloat16")
    expected = whole(TOKENS).logits
    with jax.set_mesh(make_mesh(2, 2, 2)):
        model = moe_jax.load(tmp_path, "bfloat16")
        chex.assert_shape(model.blocks[0].ffn.experts.down[...].addressable_data(0), (4, 32, 8))
        assert_close(model, whole, 0)
        assert_close(model(TOKENS).logits, expected)


def test_loading_needs_neither_pytorch_nor_a_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    program = f"""
import sys, moe_jax
moe_jax.load({str(folder)!r})
assert not {{"torch", "transformers"}} & sys.modules.keys()"""
    assert run([sys.executable, "-c", program]).stderr == ""
    with pytest.raises(InputError, match="has no tokenizer; name one with --tokenizer"):
        moe_jax.Generator(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"moe.scores": "sigmoid"}, "together; the nearest, mixtral, lacks moe.scores=sigmoid$"),
        ({"moe.router": "mlp", "moe.bias_rate": 0.1}, "can express moe.router=mlp$"),
        ({"model.qk_norm": "all_heads", "model.head_dim": 16}, "together; the nearest"),
        ({"moe.num_groups": 2}, "moe.num_groups=2, moe.group_top_k=2$"),
        ({"model.logit_divisor": 2, "model.sliding_window": 4}, "together; the nearest, .* lacks"),
    ],
)
def test_export_names_what_no_family_can_express(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        moe_jax.export(random_model(changes), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_export_overwrites_nothing(folder, command):
    status, _, errors = command("export", f"--model={folder}", f"--out={folder}")
    assert (status, "is not an empty folder" in errors) == (2, True)


def test_bytes_export_as_a_real_tokenizer(tmp_path):
    load_tokenizer("bytes").export(tmp_path)
    theirs, text = load_tokenizer(str(tmp_path)), "".join(map(chr, range(2000))) + "😀  a ."
    assert theirs.encode_prompt(text) == list(text.encode())
    assert (theirs.decode(list(text.encode())), theirs.separator) == (text, 255)


ODD_VALUES = [0, -1, 10**15, 10**400, 1e308, float("nan"), float("inf"), "x", [], {}, [[1]], True]


def test_no_value_in_a_config_gives_a_traceback(folder):
    stored = json.loads((folder / "config.json").read_text())
    stored["rope_scaling"] = {"rope_type": "yarn", "factor": 2.0}
    rope_keys = "factor", "original_max_position_embeddings", "beta_fast", "attention_factor"
    changes = [{key: value} for key in [*stored, "head_dim"] for value in ODD_VALUES]
    changes += [
        {"rope_scaling": stored["rope_scaling"] | {key: value}}
        for key in rope_keys
        for value in ODD_VALUES
    ]
    refused = 0
    for change in changes:
        (folder / "config.json").write_text(json.dumps(stored | change))
        try:
            open_checkpoint(folder)
        except InputError:
            refused += 1
    assert len(changes) / 2 < refused < len(changes)
