"""Documents that share a row, and routing that is replayed."""

import jax
import numpy as np
import pytest
from helpers import BLOCKS, assert_close, random_model

from moe_jax.data import Batch, Windows
from moe_jax.training.loss import batch_losses

LENGTHS = (70, 1, 2, 67)  # Across the blocks of attention and the chunks of the delta rule.


@pytest.mark.parametrize(
    ("blocks", "backend"), [*((name, "cpu") for name in BLOCKS), ("sinks", "xla"), ("norms", "xla")]
)
def test_nothing_crosses_between_packed_documents(blocks, backend):
    model = random_model(BLOCKS[blocks] | {"moe.backend": backend, "model.layer_scales": False})
    rng = np.random.default_rng(0)
    documents = [np.append(rng.integers(0, 255, length - 1), 255) for length in LENGTHS]
    tokens = np.concatenate(documents)
    row = Windows(tokens, [(0, len(tokens))], len(tokens) - 1, separator=255)[0]
    packed = jax.tree.map(lambda own: own[None], row._replace(has_loss=row.tokens[:-1] != 255))
    padded = np.stack([np.pad(own, (0, 70 - len(own))) for own in documents])
    apart = Batch(padded, np.array(LENGTHS) - 1)
    loss = jax.jit(jax.value_and_grad(lambda model, batch: batch_losses(model, batch)[0].total))
    assert_close(loss(model, packed), loss(model, apart), 2e-4)


def test_replayed_experts_are_used_with_gates_of_the_present_router():
    model = random_model({"model.num_layers": 3, "model.dense_layers": (1,)})
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 256, (2, 9))
    free = model(tokens)
    own = np.moveaxis(np.asarray(free.routing.experts), 0, 2)
    assert_close(model(tokens, replay=own), free)

    other = (own + np.array([1, 3])[:, None]) % 8
    other[:, 0] = -1
    replayed = model(tokens, replay=other).routing
    np.testing.assert_array_equal(
        np.moveaxis(replayed.experts, 0, 2), np.where(other < 0, own, other)
    )
    block = model.blocks[0]
    x, _ = block.mix(model.embed(tokens))
    logits = np.float64(block.ffn_norm(x)) @ np.float64(block.ffn.router.weight[...])
    scores = np.exp(np.take_along_axis(logits, np.asarray(replayed.experts[0]), -1))
    assert_close(replayed.gates[0], scores / scores.sum(-1, keepdims=True))
    for wrong, cause in ((other[:, :, :1], "must be integers"), (other + 5, "experts below 8")):
        with pytest.raises(ValueError, match=cause):
            model(tokens, replay=wrong)
