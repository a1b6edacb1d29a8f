import dataclasses
import shutil

import jax
import numpy as np
import pytest
from helpers import assert_close, layer_case, random_choices, random_model, reference

import moe_jax
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.checkpoints.pieces import Pieces
from moe_jax.errors import InputError
from moe_jax.experts import ExpertParams
from moe_jax.experts.provider import apply_provided
from moe_jax.kernels.cpu import linear
from moe_jax.model import count_parameters, model_shapes
from moe_jax.offload.expert_files import ExpertFiles
from moe_jax.offload.loading import load_for_engine
from moe_jax.parallel import make_mesh
from moe_jax.quantization.int8 import converted
from moe_jax.trees import named_leaves, with_leaves

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 40))


def rounded(weight):
    """What int8 should make of matrices, in float64."""
    weight = np.asarray(weight, np.float64)
    step = np.abs(weight).max(-1, keepdims=True) / 127
    return np.rint(weight / np.maximum(step, 1e-30)) * step


def rounded_model(model):
    leaves = named_leaves(model)
    is_kept = {name: leaf.ndim == 1 or "router" in name for name, leaf in leaves.items()}
    return with_leaves(
        model, (w if is_kept[n] else np.float32(rounded(w)) for n, w in leaves.items())
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    changes = {"moe.num_shared_experts": 1, "model.dense_layers": 0, "model.num_layers": 3}
    moe_jax.export(random_model(changes), folder := tmp_path_factory.mktemp("floats"))
    return folder


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(1, 64, 7), (3, 96, 301), (2, 45, 9), (270, 1601, 131)]
)
def test_products_match_float64(rows, depth, width):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(rows, depth)) * 10.0 ** rng.integers(-9, 9, (rows, 1))).astype("f")
    weight = (rng.normal(size=(width, depth)) * rng.uniform(0.01, 9, (width, 1))).astype("f")
    narrow = converted(weight, "int8")
    (y,), size = jax.jit(linear.products)(x, (narrow,)), np.abs(x).max(1, keepdims=True)
    assert_close(y / size, x @ np.float64(converted(narrow, "float32")).T / size, 2e-4)
    assert_close(y / size, x @ np.float64(weight).T / size, 2e-2)


@pytest.mark.parametrize("depth", [16384, 65536])
def test_the_largest_sums_do_not_overflow_and_nan_stays_in_its_row(depth):
    x, weight = np.ones((4, depth), "f"), np.ones((3, depth), "f")
    x[1, 5], x[2, 9], weight[1], weight[2, 3] = np.nan, np.inf, 0, np.nan
    (y,) = jax.jit(linear.products)(x, (converted(weight, "int8"),))
    sound, spoiled = [depth, 0, np.nan], [np.nan] * 3
    np.testing.assert_allclose(y, [sound, spoiled, spoiled, sound], 1e-5)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_experts_match_float64(backend):
    params, x, experts, gates, dy = layer_case(random_choices(9, 3, 4), 544, 288, 4)
    narrow = ExpertParams(*(converted(w, "int8") for w in params))
    y, _ = jax.jit(lambda *a: apply_provided(*a, backend, guard=True))(narrow, x, experts, gates)
    assert_close(y, reference(list(map(rounded, params)), x, experts, gates, dy)[0], 1e-3)


def test_plain_jax_gives_the_same_and_lowers_for_cuda(folder):
    narrow = moe_jax.load(folder, "int8")
    shapes = model_shapes(narrow.config, dataclasses.replace(narrow.moe, backend="xla"))
    plain = with_leaves(shapes, jax.tree.leaves(narrow))
    assert_close(plain(TOKENS).logits, narrow(TOKENS).logits, 2e-3)
    traced = jax.jit(lambda model: model(TOKENS).logits).trace(plain)
    assert "xi8>" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_model_is_the_float_one_with_rounded_weights(folder):
    floats, narrow = moe_jax.load(folder), moe_jax.load(folder, "int8")
    assert_close(narrow(TOKENS).logits, rounded_model(floats)(TOKENS).logits, 2e-3)
    assert count_parameters(narrow) == count_parameters(floats)
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(model)) for model in (narrow, floats)]
    assert sizes[0] < 0.35 * sizes[1]


def test_the_cache_reads_a_copy_that_follows_its_checkpoint(tmp_path, monkeypatch):
    def cached_gate():
        load_for_engine(open_checkpoint(tmp_path / "model"), "int8", "100kB")
        (file,) = (tmp_path / "cache").glob("experts/*/*.bin")
        return np.fromfile(file, np.int8, 16 * 36).reshape(16, 36), file.stat().st_mtime_ns

    monkeypatch.setenv("MOE_JAX_CACHE", str(tmp_path / "cache"))
    model = random_model()
    for name in ("first", "second"):
        gate = model.blocks[0].ffn.experts.gate
        gate[...] = -gate[...]
        moe_jax.export(model, tmp_path / "model")
        values, written = cached_gate()
        assert_close(converted(values, "float32"), rounded(gate[0]))
        assert cached_gate()[1] == written
        (tmp_path / "model").rename(tmp_path / name)


def test_a_copy_in_use_is_kept_and_can_be_repaired(folder, tmp_path):
    def opened():
        files = ExpertFiles(Pieces(open_checkpoint(own), "int8"))
        files.fill()
        return files, files.places[0][0].file

    own = shutil.copytree(folder, tmp_path / "model")
    first, file = opened()
    (own / "model.safetensors").touch()
    whole = opened()[1].read_bytes()
    file.write_bytes(bytes(len(whole)))
    assert opened()[1] != file
    for key in range(len(first.places)):
        first.repair(key)
    assert file.read_bytes() == whole


def test_the_commands_give_the_same_with_a_budget(model_folder, corpus_folder, command):
    flags = "evaluate", f"--model={model_folder}", f"--data={corpus_folder}", "--max_tokens=300"
    status, whole, _ = command(*flags, "--json", "--dtype=int8")
    assert (status, whole) == command(*flags, "--json", "--dtype=int8", "--expert_memory=70kB")[:2]
    assert status == 0


def test_what_needs_floats_refuses(folder, tmp_path):
    with pytest.raises(InputError, match="export needs float weights"):
        moe_jax.export(moe_jax.load(folder, "int8"), tmp_path)
    with pytest.raises(InputError, match="compress needs float weights"):
        moe_jax.compress(folder, "text", tmp_path, keep_experts=4, dtype="int8")
    with jax.set_mesh(make_mesh(expert=8)), pytest.raises(InputError, match="needs one device"):
        moe_jax.load(folder, "int8")
