"""A mesh changes where a run is computed, and nothing else."""

import functools
import logging
import re
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import MESHES, assert_close, logged_losses, tiny_config

import moe_jax
from moe_jax import Config
from moe_jax.checkpoints.arrays import Checkpoints
from moe_jax.data import Batch
from moe_jax.errors import InputError
from moe_jax.parallel import make_mesh
from moe_jax.parallel.memory import bytes_per_device
from moe_jax.parallel.mesh import AXES, check_mesh
from moe_jax.parameters import ParamInfo
from moe_jax.training import optimizer, train
from moe_jax.training.program import Program
from moe_jax.training.step import gradients

NOISY = {"moe.noise_std": 0.5, "moe.z_weight": 0.01, "moe.balance_weight": 0.5}
EVERYTHING = NOISY | {
    "model.num_layers": 2,
    "model.dense_layers": (0,),
    "model.num_kv_heads": 2,
    "model.vocab_size": 257,
    "model.tie_embeddings": True,
    "model.remat": True,
    "moe.router": "mlp",
    "moe.estimator": "gumbel",
    "moe.num_shared_experts": 1,
    "moe.capacity_factor": 1.25,
    "moe.balance_loss": "switch_sequence",
    "optimizer.microbatches": 2,
    "mesh.shard_over_data": True,
}


def on(shape):
    return {f"mesh.{axis}": size for axis, size in zip(AXES, shape, strict=True)}


def program_for(config):
    return Program(config, make_mesh(*config.mesh.shape))


def row(number):
    tokens = np.random.default_rng(number).integers(0, 256, 17, np.int32)
    return Batch(tokens, np.int32([16, 16, 5, 16, 0, 16, 16, 9][number]))


@functools.cache
def raw_gradients(shape, backend, everything=False):
    config = tiny_config(
        (EVERYTHING if everything else NOISY) | on(shape) | {"moe.backend": backend}
    )
    program = program_for(config)
    arguments = program.init().model, program.batch(row, 0, 8), 3
    with jax.set_mesh(make_mesh(*shape)):
        return jax.device_get(jax.jit(functools.partial(gradients, config))(*arguments))


@pytest.mark.parametrize("shape", MESHES, ids=str)
@pytest.mark.parametrize("backend", ["xla", "cpu"])
def test_loss_and_every_raw_gradient_equal_one_device(shape, backend):
    assert_close(raw_gradients(shape, backend), raw_gradients((1, 1, 1), "cpu"), 1e-5)


def test_so_they_do_with_every_option_on():
    assert_close(raw_gradients((2, 2, 2), "cpu", True), raw_gradients((1, 1, 1), "cpu", True), 1e-5)


def test_shard_norms_3_and_4_clip_as_5():
    with jax.set_mesh(make_mesh(expert=2)):
        values = jax.device_put(np.float32([3, 4]), jax.P("expert"))
        grads = [nnx.Param(values, info=ParamInfo("expert", ("expert",)))]
        norms = optimizer.group_norms(grads)
        adamw = optimizer.by_group(Config().optimizer)
        _, moments = adamw.update(grads, adamw.init(grads), grads)
    assert norms["experts"] == 5
    assert_close(moments.mu, 0.1 * np.array([0.6, 0.8]))


@pytest.mark.parametrize("shape", MESHES, ids=str)
@pytest.mark.parametrize("over_data", [False, True])
def test_the_default_config_fits_and_each_device_stores_its_share(shape, over_data):
    config = Config.from_dict(on(shape) | {"mesh.shard_over_data": over_data})
    check_mesh(config, devices=8, processes=1)
    program = program_for(config)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(program.shapes))
    assert bytes_per_device(program.shapes) <= 1.01 * total / (
        8 if over_data else shape[1] * shape[2]
    )


def test_no_device_ever_holds_all_the_experts():
    config = tiny_config(on((2, 2, 2)) | {"moe.num_experts": 22, "mesh.shard_over_data": True})
    program = program_for(config)
    step = program.trace_step().lower().compile().as_text()
    for text in (jax.jit(program.init).lower().compile().as_text(), step):
        assert re.search(r"f32\[11,8,8\]", text)
        assert not re.search(r"\[22,(8|16),(8|16)\]", text)
    assert "all-to-all" in step
    # Nor the router's scores of the whole batch, of 8 rows of 16 tokens.
    assert ("f32[2,16,22]" in step, "f32[8,16,22]" in step) == (True, False)


def test_experts_and_their_moments_survive_a_change_of_mesh(tmp_path):
    def numbered(leaf):  # Expert e is filled with e; anything else with its own indices.
        index = jnp.arange(leaf.size, dtype=leaf.dtype).reshape(leaf.shape)
        return index // (leaf.size // len(leaf)) if leaf.ndim == 3 else index

    source = program_for(tiny_config(on((1, 8, 1)))).shapes
    where = jax.tree.map(lambda leaf: leaf.sharding, source)
    state = jax.jit(lambda: jax.tree.map(numbered, source), out_shardings=where)()
    Checkpoints(tmp_path).save(1, state, keep=1)
    for shape in [(2, 2, 2), (1, 1, 1)]:
        like = program_for(tiny_config(on(shape) | {"mesh.shard_over_data": True})).shapes
        restored = Checkpoints(tmp_path).restore(1, like)
        chex.assert_trees_all_equal(jax.device_get(restored), jax.device_get(state))
        moment = restored.moments.nu["blocks"][0]["ffn"]["experts"]["down"]
        assert moment[:, -1, -1].tolist() == list(range(8))
        assert moment.addressable_shards[0].data.size == moment.size // np.prod(shape)


@pytest.mark.long
def test_a_run_goes_on_from_one_mesh_to_another(corpus_folder, tmp_path, caplog):
    settings = NOISY | {"data.path": str(corpus_folder), "checkpoint_every": 3}
    train(tiny_config(settings | on((2, 2, 2))), tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "b" / "checkpoints" / "6")
    with caplog.at_level(logging.INFO, "moe_jax"):
        train(tiny_config(settings | on((1, 4, 1))), tmp_path / "b")
    assert "Resuming from step 3" in caplog.text
    assert "uses 4 of 8 devices" in caplog.text
    assert_close(logged_losses(tmp_path / "b"), logged_losses(tmp_path / "a"))
    assert_close(moe_jax.load(tmp_path / "b"), moe_jax.load(tmp_path / "a"), 1e-4)

    tokens = np.stack([row(n).tokens for n in range(4)])
    expected = moe_jax.load(tmp_path / "a")(tokens, lengths=[17, 3, 0, 9])
    for mesh in (make_mesh(2, 2, 2), jax.make_mesh((2, 2), ("expert", "model"))):
        with jax.set_mesh(mesh):
            model = moe_jax.load(tmp_path / "a")
            chex.assert_shape(model.blocks[0].ffn.experts.up[...].addressable_data(0), (4, 8, 16))
            assert_close(
                model(jax.device_put(tokens, jax.P("expert")), lengths=[17, 3, 0, 9]), expected
            )


@pytest.mark.parametrize(
    ("changes", "processes", "message"),
    [
        (on((2, 8, 1)), 1, "it needs 16 devices and JAX sees 8"),
        (on((1, 3, 1)), 1, "mesh.expert (3) does not divide moe.num_experts (32)"),
        (on((1, 1, 8)), 1, "mesh.model (8) does not divide model.num_heads (4)"),
        (on((1, 1, 4)) | {"model.num_kv_heads": 2}, 1, "model.num_kv_heads (2)"),
        (on((1, 1, 4)) | {"moe.d_expert": 6}, 1, "moe.d_expert (6)"),
        (on((1, 1, 2)) | {"model.dense_layers": 0, "model.d_dense": 7}, 1, "model.d_dense (7)"),
        (on((2, 4, 1)) | {"optimizer.microbatches": 4}, 1, "optimizer.microbatches (4)"),
        (on((1, 1, 1)), 2, "cannot be shared evenly by 2 processes"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_one_that_does(changes, processes, message):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        check_mesh(Config.from_dict(changes), 8, processes)
    advice = {k: int(v) for k, v in re.findall(r"--config\.(mesh\.\w+)=(\d+)", str(error.value))}
    assert len(advice) == 3
    check_mesh(Config.from_dict(changes | advice), 8, processes)


def test_a_process_reads_only_the_rows_of_its_own_devices(monkeypatch):
    def as_second_of_two_hosts(shape, sharding, part):
        indices = sharding.devices_indices_map(shape)
        return [part(indices[device]) for device in jax.devices()[4:]]

    monkeypatch.setattr(jax, "make_array_from_callback", as_second_of_two_hosts)
    read = []
    program_for(tiny_config(on((2, 2, 2)))).batch(lambda n: read.append(n) or row(0), 80, 8)
    assert read == [84, 85, 86, 87]
