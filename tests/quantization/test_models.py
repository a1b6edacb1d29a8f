import json
import shutil

import jax
import numpy as np
import pytest
from helpers import assert_close, random_model

import moe_jax
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.checkpoints.pieces import Pieces, as_bytes, read_expert
from moe_jax.errors import InputError
from moe_jax.kernels.conversion import converted
from moe_jax.model import count_parameters
from moe_jax.model.surgery import with_moe_settings
from moe_jax.offload.expert_files import ExpertFiles
from moe_jax.offload.loading import load_for_engine
from moe_jax.parallel import make_mesh
from moe_jax.trees import map_leaves, named_leaves, with_leaves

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


def test_plain_jax_gives_the_same_and_lowers_for_cuda(folder):
    narrow = moe_jax.load(folder, "int8")
    plain = with_moe_settings(narrow, backend="xla")
    assert_close(plain(TOKENS).logits, narrow(TOKENS).logits, 2e-3)
    traced = jax.jit(lambda model: model(TOKENS).logits).trace(plain)
    assert "xi8>" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_model_is_the_float_one_with_rounded_weights(folder):
    floats, narrow = moe_jax.load(folder), moe_jax.load(folder, "int8")
    assert_close(narrow(TOKENS).logits, rounded_model(floats)(TOKENS).logits, 2e-3)
    assert count_parameters(narrow) == count_parameters(floats)
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(model)) for model in (narrow, floats)]
    assert sizes[0] < 0.4 * sizes[1]


def test_the_cache_reads_a_copy_that_follows_its_checkpoint(tmp_path, monkeypatch):
    def cached_gate():
        cache = load_for_engine(open_checkpoint(tmp_path / "model"), "int8", "100kB").cache
        (file,) = (tmp_path / "cache").glob("experts/*/*.bin")
        return read_expert(file, cache.files.likes[0]).gate, file.stat().st_mtime_ns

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
    status, whole, _ = command(*flags, "--json", "--dtype=int4")
    assert (status, whole) == command(*flags, "--json", "--dtype=int4", "--expert_memory=70kB")[:2]
    assert status == 0


def test_what_needs_floats_refuses(folder, tmp_path):
    with pytest.raises(InputError, match="export needs float weights"):
        moe_jax.export(moe_jax.load(folder, "int8"), tmp_path)
    with pytest.raises(InputError, match="compress needs float weights"):
        moe_jax.compress(folder, "text", tmp_path, keep_experts=4, dtype="int8")
    with jax.set_mesh(make_mesh(expert=8)), pytest.raises(InputError, match="needs one device"):
        moe_jax.load(folder, "int8")


def test_int4_is_for_routed_experts_and_the_rest_is_int8(folder):
    model = moe_jax.load(folder, "int4")
    ffn = model.blocks[1].ffn
    weights = ffn.experts.up, ffn.shared.up, model.embedding, ffn.router.weight
    assert [own.dtype.name for own in weights] == ["int4", "int8", "int8", "float32"]
    floats = map_leaves(lambda weight: converted(weight, "float32"), model)
    assert_close(model(TOKENS[:, :8]).logits, floats(TOKENS[:, :8]).logits, 3e-2)


@pytest.mark.parametrize("budget", [None, "70kB"])
def test_a_gpus_layout_gives_the_same(budget, tmp_path, request):
    moe_jax.quantize(random_model({"moe.d_expert": 20}), tmp_path / "m", max_tokens=0)
    options = {"data": "", "max_tokens": 200, "seq_len": 20, "expert_memory": budget}
    expected = moe_jax.evaluate(tmp_path / "m", **options).overall.loss
    request.getfixturevalue("as_on_gpu")
    assert moe_jax.load(tmp_path / "m").embedding.dtype.panel == 1
    assert moe_jax.evaluate(tmp_path / "m", **options).overall.loss == pytest.approx(expected, 1e-2)


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_quantize_writes_what_dtype_loads(dtype, model_folder, corpus_folder, tmp_path, command):
    source = shutil.copytree(model_folder, tmp_path / "original")
    text = {"data": corpus_folder, "seq_len": 16, "max_tokens": 200}
    flags = [f"--{name}={value}" for name, value in text.items()]
    out = tmp_path / "out"
    status, output, errors = command(
        "quantize", f"--model={source}", f"--dtype={dtype}", f"--out={out}", "--json", *flags
    )
    assert status == 0, errors
    shutil.rmtree(source)
    assert as_bytes(moe_jax.load(out)) == as_bytes(moe_jax.load(model_folder, dtype))
    assert moe_jax.Generator(out).tokenizer.chat_template
    assert ExpertFiles(Pieces(open_checkpoint(out))).places[0][0].file == out / "model.safetensors"
    result = json.loads(output)
    assert result["bytes_after"] == (out / "model.safetensors").stat().st_size
    scores = [moe_jax.evaluate(own, **text).overall.perplexity for own in (model_folder, out)]
    assert result["comparison"]["perplexities"] == pytest.approx(scores, 2e-2)


def test_the_kl_is_that_of_the_two_models_logits(folder, tmp_path):
    (tmp_path / "a.txt").write_text(text := "the cat sat on the mat")
    result = moe_jax.quantize(folder, tmp_path / "out", data=tmp_path / "a.txt", seq_len=64)
    tokens = [list(text.encode())[:-1]]
    p, q = (
        jax.nn.log_softmax(moe_jax.load(own)(tokens).logits[0])
        for own in (folder, tmp_path / "out")
    )
    assert result.comparison.tokens == len(text) - 1
    assert result.comparison.kl == pytest.approx(float((np.exp(p) * (p - q)).sum(1).mean()), 2e-2)


def test_a_quantised_folder_is_dequantised_onto_a_mesh(folder, tmp_path):
    from safetensors.numpy import load_file

    moe_jax.quantize(folder, tmp_path, max_tokens=0)
    assert load_file(tmp_path / "model.safetensors")["embedding.codes"].dtype == np.int8
    expected = map_leaves(lambda weight: converted(weight, "float32"), moe_jax.load(tmp_path))
    with jax.set_mesh(make_mesh(expert=2, model=4)):
        assert_close(moe_jax.load(tmp_path, "float32"), expected, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"moe_jax_quantized_version": 2}, "needs a newer moe-jax"),
        ({"matrices": {"embedding": ["int4", 256, 32]}}, "embedding is not int4"),
        ({"matrices": {"embedding": ["int3", 256, 32]}}, "config.json .* is damaged"),
        ({"matrices": {}}, "missing the tensor"),
    ],
)
def test_a_damaged_folder_is_refused(change, cause, folder, tmp_path):
    moe_jax.quantize(folder, tmp_path, max_tokens=0)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        moe_jax.load(tmp_path)


def test_a_damaged_weight_is_named_and_nothing_is_written(tmp_path):
    model = random_model()
    up = model.blocks[1].ffn.experts.up
    up[...] = up[...].at[5, 0, 0].set(np.nan)
    with pytest.raises(InputError, match="expert 5 of layer 1 has weights that are not finite"):
        moe_jax.quantize(model, tmp_path / "out", max_tokens=0)
    assert not list(tmp_path.iterdir())
