"""What keeps a large run fast: a loss in chunks, a loop over layers, and a host that runs ahead."""

import functools
import threading

import chex
import jax
import numpy as np
import pytest
from helpers import assert_close, logged_losses, random_model, read_metrics, tiny_config

import moe_jax
from moe_jax.checkpoints import arrays
from moe_jax.data import Batch
from moe_jax.errors import InputError
from moe_jax.parallel import make_mesh
from moe_jax.training import loss, step, stepping, train

BATCH = Batch(np.random.default_rng(0).integers(0, 256, (4, 12), np.int32), np.int32([11, 3, 0, 7]))


def gradients(changes):
    config = tiny_config({"model.d_model": 32} | changes)
    traced = jax.jit(functools.partial(step.gradients, config)).trace(
        model := random_model(changes), BATCH, 3
    )
    return traced.lower().compile()(model, BATCH, 3), str(traced.jaxpr)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_loss_in_chunks_equals_the_whole_one(is_tied, monkeypatch):
    changes = {"model.num_layers": 1, "model.tie_embeddings": is_tied, "model.logit_divisor": 2}
    expected, whole = gradients(changes)
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 4 * 256 * (1 if is_tied else 3))
    with jax.sharding.use_abstract_mesh(make_mesh().abstract_mesh):
        found, chunked = gradients(changes)
    assert_close(found, expected)
    assert ("[4,11,256]" in whole, "[4,11,256]" in chunked) == (True, False)

    model = random_model(changes)
    log_probs = jax.nn.log_softmax(model(BATCH.tokens[:, :-1]).logits)
    picked = np.take_along_axis(log_probs, BATCH.tokens[:, 1:, None], 2)[..., 0]
    by_row = [-row[:length].sum() for row, length in zip(picked, BATCH.lengths, strict=True)]
    assert_close(loss.batch_losses(model, BATCH)[0].by_row, np.array(by_row))


def test_a_loop_over_layers_equals_running_them_one_by_one(monkeypatch):
    changes = {
        "model.num_layers": 6,
        "model.dense_layers": [0],
        "model.sliding_window": 4,
        "model.full_attention_layers": [2, 4],
        "model.remat": True,
        "moe.noise_std": 1.0,
    }
    expected, _ = gradients(changes)
    monkeypatch.setattr(step, "target_platform", lambda: "gpu")
    found, jaxpr = gradients(changes)
    assert_close(found, expected, 1e-4)
    assert "f32[2,8,16,32]" in jaxpr  # Layers 1 to 4, as two turns of two.


def test_running_ahead_changes_nothing_and_steps_go_on_while_saving(
    corpus_folder, tmp_path, monkeypatch
):
    settings = {"data.path": str(corpus_folder), "steps": 12, "log_every": 4, "checkpoint_every": 7}
    train(tiny_config(settings), tmp_path / "plain")
    has_gone_on = threading.Event()
    write_checksums = arrays.write_checksums

    def slowly(folder):
        assert has_gone_on.wait(60)
        write_checksums(folder)

    monkeypatch.setattr(arrays, "write_checksums", slowly)
    monkeypatch.setattr(stepping, "_is_on_cpu", lambda: False)
    monkeypatch.setattr(stepping.Progress, "update", lambda _, n, __: n == 10 and has_gone_on.set())
    add = stepping._Counter.add
    was_ahead = []

    def noting(self, *counts):
        was_ahead.append(bool(self._unread))  # The last step has not been waited for.
        add(self, *counts)

    monkeypatch.setattr(stepping._Counter, "add", noting)
    train(tiny_config(settings), tmp_path / "ahead")
    assert [n for n, ahead in enumerate(was_ahead, 1) if ahead] == [3, 4, 6, 7, 10, 11, 12]
    assert logged_losses(tmp_path / "ahead") == logged_losses(tmp_path / "plain")
    assert all(record["tokens_per_second"] > 0 for record in read_metrics(tmp_path / "ahead"))
    chex.assert_trees_all_equal(*(moe_jax.load(run, step=7) for run in tmp_path.iterdir()))


def test_a_batch_whose_activations_do_not_fit_is_refused(corpus_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_jax.parallel.memory.memory_limit", lambda: 10**6)
    config = tiny_config({"data.path": str(corpus_folder), "data.batch_size": 128})
    with pytest.raises(InputError, match=r"to train on this batch .* optimizer\.microbatches"):
        train(config, tmp_path)
