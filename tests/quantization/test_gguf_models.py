"""GGUF files in which llama.cpp's types are mixed, against the values that `gguf` gives them."""

import itertools
import os
import shutil
import sys

import gguf
import numpy as np
import pytest
from formats import random_blocks
from helpers import assert_close, random_model, run
from rig import ADMIN, Rig

import moe_jax
from moe_jax.checkpoints.gguf.blocks import BLOCKS
from moe_jax.errors import InputError
from moe_jax.kernels.conversion import converted
from moe_jax.operations.candidates import copy_changed_experts
from moe_jax.trees import map_leaves

TOKENS = [[3, 1, 4, 1, 5]]
SIZES = {"model.d_model": 256, "moe.d_expert": 32, "moe.num_experts": 4, "model.num_kv_heads": 2}
DOWN = "blk.1.ffn_down_exps.weight"


def rewrite(source, target, change=None, keys=None, **options):
    """`change(name, array)` gives a tensor's array and type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        value = (keys or {}).get(key, field.contents())
        if not key.startswith(("GGUF.", "general.architecture")) and value is not None:
            kind = field.types[0] if key not in (keys or {}) else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for key in (keys or {}).keys() - reader.fields.keys():
        writer.add_key_value(key, keys[key], gguf.GGUFValueType.get_type(keys[key]))
    for tensor in reader.tensors:
        changed = change and change(tensor.name, tensor.data)
        array, kind = changed or (tensor.data, tensor.tensor_type.name)
        writer.add_tensor(tensor.name, array, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A model with every type, and one of the same values as floats."""
    folder = tmp_path_factory.mktemp("gguf")
    moe_jax.export(random_model(SIZES), folder / "plain.gguf")
    kinds = itertools.cycle(BLOCKS)
    narrow_kinds = iter(["Q5_0", "Q8_0"])
    values = {}

    def quantised(name, array):
        if array.ndim > 1 and "_inp" not in name:
            kind = next(kinds if array.shape[-1] == 256 else narrow_kinds)
            data, values[name] = random_blocks(kind, array.shape, len(values))
            return data, kind

    mixed = rewrite(folder / "plain.gguf", folder / "mixed.gguf", quantised)
    floats = rewrite(mixed, folder / "floats.gguf", lambda name, a: (values.get(name, a), "F32"))
    return mixed, floats


def test_nothing_is_rounded_again(files):
    model, floats = map(moe_jax.load, files)
    assert_close(map_leaves(lambda weight: converted(weight, "float32"), model), floats, 0)
    assert_close(moe_jax.load(files[0], "float32"), floats, 0)
    assert_close(model(TOKENS).logits, floats(TOKENS).logits, 5e-2)


@pytest.mark.parametrize(
    ("budget", "mesh"), [("200kB", None), (None, "expert=2,model=2"), ("100kB", "expert=2")]
)
def test_layers_may_differ_in_the_cache_and_on_a_mesh(files, budget, mesh):
    expected = Rig(files[1]).scores()
    assert_close(Rig(files[0], budget, mesh=mesh).scores(), expected, 2e-2)


@pytest.mark.parametrize("budget", [None, "200kB"])
def test_another_file_is_rolled_out(files, tmp_path, budget):
    def with_new_expert(name, array):
        if name == DOWN:
            return np.concatenate([array[1:2], array[1:]]), "Q8_0"

    candidate = rewrite(files[0], tmp_path / "new.gguf", with_new_expert)
    rig = Rig(files[0], budget, state=tmp_path, **ADMIN)
    before = rig.scores()
    with pytest.raises(InputError, match="are not quantised to it"):
        copy_changed_experts(rig.store, str(files[1]), tmp_path)
    rig.ops.rollout.start("new", copy_changed_experts(rig.store, str(candidate), tmp_path))
    for _ in range(20):
        rig.now += 1000
        after = rig.scores()
    assert (rig.ops.rollout.state.status, list(rig.store.versions)) == ("finished", [4])
    np.testing.assert_array_equal(after, Rig(candidate).scores())
    assert not np.allclose(after, before)


def test_a_split_model_is_read_from_any_part_and_from_the_hub(files, tmp_path):
    snapshot = tmp_path / "models--owner--model" / "snapshots" / ("a" * 40)
    (snapshot / "Q").mkdir(parents=True)
    rewrite(files[0], snapshot / "Q" / "m.gguf", split_max_tensors=9)
    parts = sorted(snapshot.glob("Q/*"))
    assert_close(moe_jax.load(parts[1]), moe_jax.load(files[0]), 0)
    name = f"owner/model/Q/{parts[0].name}@{snapshot.name}"
    program = f"import moe_jax; print(moe_jax.Generator({name!r}).checkpoint.commit)"
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = run([sys.executable, "-c", program], env=offline)
    assert result.stdout.strip() == snapshot.name, result.stderr
    with pytest.raises(InputError, match="must keep their names"):
        moe_jax.load(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[2].unlink()
    with pytest.raises(InputError, match=r"there is no file .*00003-of-00003"):
        moe_jax.load(parts[0])


def test_a_run_fine_tunes_from_a_file(files, corpus_folder, tmp_path):
    data = {"data.path": corpus_folder, "data.seq_len": 8, "data.batch_size": 2, "eval_batches": 1}
    settings = {"init_from": str(files[0]), "steps": 1, "finetune.train": "routers"}
    moe_jax.train(settings | data, tmp_path)
    assert_close(moe_jax.load(tmp_path).embedding, moe_jax.load(files[1]).embedding, 0)


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("is truncated: it has", lambda data: data[:-40]),
        ("truncated in its header", lambda data: data[:2000]),
        ("is no GGUF file", lambda data: b"PK" + data),
        ("Git LFS pointer", lambda _: b"version https://git-lfs"),
        ("not little-endian GGUF of version", lambda data: data[:4] + b"\0\0\0\3" + data[8:]),
        ("its header is over", lambda data: data[:24] + b"\xff" * 8 + data[32:]),
        ("unknown architecture 'mamba'", lambda data: data.replace(b"llama", b"mamba")),
        ("missing the tensor blk.1.attn_k", lambda data: data.replace(b"1.attn_k", b"1.attn_x")),
    ],
)
def test_a_damaged_file_is_refused_by_name(files, tmp_path, cause, change):
    (tmp_path / "m.gguf").write_bytes(change(files[0].read_bytes()))
    with pytest.raises(InputError, match=cause):
        moe_jax.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("cause", "keys"),
    [
        ("llama.block_count is missing", {"llama.block_count": None}),
        ("rope.dimension_count=8 is not supported", {"llama.rope.dimension_count": 8}),
        ("attention.causal=False is not supported", {"llama.attention.causal": False}),
        (
            "expert_group_used_count=1 is not supported",
            {"llama.expert_group_count": 2, "llama.expert_group_used_count": 1},
        ),
        ("limits are 1,024 layers", {"llama.block_count": 10**9}),
        ("num_kv_heads must be of type int", {"llama.attention.head_count_kv": [2, 1]}),
        ("splitting words, 'new', is not known", {"tokenizer.ggml.pre": "new"}),
    ],
)
def test_a_setting_that_is_not_read_is_refused_by_name(files, tmp_path, cause, keys):
    with pytest.raises(InputError, match=cause):
        moe_jax.Generator(rewrite(files[0], tmp_path / "m.gguf", keys=keys))


def test_another_type_is_refused_by_name(files, tmp_path):
    def in_two_bits(name, _):
        return name == "output.weight" and (np.zeros((256, 84), np.uint8), "Q2_K")

    with pytest.raises(InputError, match=r"output.weight in .* is Q2_K, which is not read"):
        moe_jax.load(rewrite(files[0], tmp_path / "m.gguf", in_two_bits))
