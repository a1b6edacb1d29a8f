import shutil

import numpy as np
import pytest
from helpers import assert_close, random_model

import moe_jax
from moe_jax.cli.config_flags import read_config_file
from moe_jax.errors import InputError
from moe_jax.training import train
from moe_jax.trees import named_leaves

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 9))


@pytest.fixture
def settings(model_folder, corpus_folder):
    return {
        "init_from": str(model_folder),
        "data.path": str(corpus_folder),
        "data.seq_len": 16,
        "data.batch_size": 4,
        "steps": 3,
        "log_every": 1,
        "eval_batches": 1,
    }


def changes(before, after):
    """For each parameter that differs, the rows that do."""
    old, new = named_leaves(before), named_leaves(after)
    rows = {
        name: np.unique(np.nonzero(np.asarray(old[name]) != np.asarray(new[name]))[0])
        for name in old
    }
    return {name: found.tolist() for name, found in rows.items() if len(found)}


def moments(workdir):
    return {
        file.name.removeprefix("moments.mu.") for file in workdir.glob("checkpoints/*/moments.mu.*")
    }


def test_all_is_trained_and_the_run_outlives_its_source(settings, model_folder, tmp_path, command):
    source = shutil.copytree(model_folder, tmp_path / "source")
    settings |= {"init_from": str(source), "optimizer.decay": "constant"}
    config = train(settings, tmp_path / "run").config
    assert (config.model.d_model, config.optimizer.learning_rate) == (32, 5e-5)
    before, after = moe_jax.load(source), moe_jax.load(tmp_path / "run")
    assert changes(before, after).keys() == named_leaves(before).keys()
    assert_close(after, before, 1e-3)

    shutil.rmtree(source)
    assert train(settings | {"steps": 4}, tmp_path / "run").step == 4
    assert command("export", f"--model={tmp_path / 'run'}", f"--out={tmp_path / 'out'}")[0] == 0
    texts = [
        moe_jax.Generator(tmp_path / name).generate(["the"], max_tokens=9)
        for name in ("run", "out")
    ]
    assert texts[0] == texts[1]


def test_only_the_routers(settings, model_folder, tmp_path):
    train(settings | {"finetune.train": "routers"}, tmp_path)
    routers = {f"blocks.{layer}.ffn.router.weight" for layer in (0, 1)}
    assert changes(moe_jax.load(model_folder), moe_jax.load(tmp_path)).keys() == routers
    assert moments(tmp_path) == routers


def test_only_chosen_experts_on_a_mesh(settings, model_folder, tmp_path):
    chosen = {"finetune.train": "experts", "finetune.layers": 1, "finetune.experts": (6, 1, 2)}
    train(settings | chosen | {"mesh.expert": 2, "mesh.model": 2}, tmp_path)
    expected = {f"blocks.1.ffn.experts.{name}": [1, 2, 6] for name in ("gate", "up", "down")}
    assert changes(moe_jax.load(model_folder), moe_jax.load(tmp_path)) == expected
    assert moments(tmp_path) == expected.keys()
    assert (
        '"shape":[3,16,32]'
        in next(tmp_path.glob("checkpoints/3/moments.nu.*.up/.zarray")).read_text()
    )


def test_an_upcycled_model_starts_with_the_dense_logits(settings, tmp_path):
    dense = random_model({"model.dense_layers": (0, 1), "model.d_dense": 24})
    for top_k in (1, 3):
        output = moe_jax.upcycle(dense, 4, top_k)(TOKENS)
        assert (output.routing.load > 0).sum() > 2 * top_k
        assert_close(output.logits, dense(TOKENS).logits)

    moe_jax.export(dense, tmp_path / "dense")
    frozen = {"init_from": str(tmp_path / "dense"), "optimizer.learning_rate": 0}
    train(settings | frozen | {"model.dense_layers": 0}, tmp_path / "run")
    model = moe_jax.load(tmp_path / "run")
    assert (list(model.moe_layers), model.moe.num_experts) == ([1], 8)
    assert_close(model(TOKENS).logits, dense(TOKENS).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe.num_experts": 32}, "moe.num_experts is 8 in .*, and cannot be 32"),
        ({"finetune.train": "experts", "finetune.experts": 8}, r"below moe.num_experts \(8\)"),
        ({"finetune.train": "routers", "finetune.layers": 2}, r"among the MoE layers, \[0, 1\]"),
        ({"finetune.experts": 1}, "needs finetune.train=experts"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(settings, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(settings | change, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_config_file_chooses_only_what_it_assigns(tmp_path):
    (tmp_path / "tune.py").write_text("""
from moe_jax import default_config
def get_config():
    config = default_config.get_config()
    config.moe.top_k = 2
    config.optimizer.router.update(clip_norm=3)
    return config""")
    assert read_config_file(tmp_path / "tune.py") == {
        "moe.top_k": 2,
        "optimizer.router.clip_norm": 3,
    }
