"""Cached prefixes give the logits of a full forward pass, under whatever steers the model now."""

import numpy as np
import pytest
from helpers import assert_close, random_model
from rig import ADMIN, TEXT, Rig

import moe_jax
from moe_jax.config import Sampling
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.routing import Controls

LONG = np.random.default_rng(1).integers(0, 256, 300).tolist()


def finished(engine, tokens, k=None, max_tokens=1, **options):
    sequence = Sequence(list(tokens), Sampling(max_tokens=max_tokens, k=k), **options)
    list(engine.run([sequence]))
    return sequence


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_hit_at_any_length_gives_the_full_pass(backend):
    model = random_model({"moe.backend": backend})
    engine = Engine(model, max_batch=2, cache_tokens=1024, chunk=64, prefix_cache=True)
    first = finished(engine, LONG, max_tokens=5)
    for tokens, reused in [
        ([*first.tokens, 1, 2], 304),  # A chat's next turn.
        (LONG, 299),
        (LONG[:256], 255),
        (LONG[:257], 256),
        ([*LONG[:130], *LONG[:9]], 130),
        (LONG[1:40], 0),
    ]:
        sequence = finished(engine, tokens)
        assert sequence.reused == reused
        padded = np.pad(tokens, (0, 320 - len(tokens)))[None]
        assert_close(sequence.logits, model(padded).logits[0, len(tokens) - 1], 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_sequences_that_run_together_on_shared_pages_each_give_the_full_pass(backend):
    model = random_model({"moe.backend": backend})
    engine = Engine(model, max_batch=3, cache_tokens=768, chunk=64, prefix_cache=True)
    sequences = [Sequence([*LONG, last], Sampling(max_tokens=4)) for last in (1, 1, 2)]
    list(engine.run(sequences))
    assert engine.scheduler.preemptions == 0
    for sequence in sequences:
        assert_close(sequence.logits, model([sequence.tokens]).logits[0, -2], 1e-4)


def test_nothing_is_shared_across_k_tenants_or_scopes_or_with_those_who_need_every_token():
    model = random_model()
    engine = Engine(model, cache_tokens=2048, chunk=64, prefix_cache=True, records=True)
    finished(engine, TEXT)
    for options in ({"k": 1}, {"tenant": 1}, {"cache_scope": "other"}, {"in_rollout": True}):
        assert [finished(engine, TEXT, **options).reused for _ in range(2)] == [0, 39]
    expected = model([TEXT], controls=Controls(top_k=np.int32(1))).logits[0, -1]
    assert_close(finished(engine, TEXT, k=1).logits, expected, 1e-4)
    assert len(finished(engine, TEXT, scores_prompt=True).prompt_log_probs) == 39
    recorded = finished(engine, TEXT, records_experts=True).experts
    np.testing.assert_array_equal(recorded, model([TEXT]).routing.experts[:, 0].swapaxes(0, 1))


def test_a_sequence_that_was_running_when_the_model_changed_offers_no_pages():
    engine = Engine(random_model(), cache_tokens=2048, chunk=64, prefix_cache=True)
    engine.add(Sequence(list(LONG), Sampling(max_tokens=1)))
    engine.step()
    engine.blocks.forget_prefixes()
    while engine.busy:
        engine.step()
    assert [finished(engine, LONG).reused for _ in range(2)] == [0, 299]


@pytest.mark.parametrize("budget", [None, "120kB"])
def test_a_breaker_a_replaced_expert_and_a_rollout_each_empty_it(model_folder, budget, tmp_path):
    rig = Rig(model_folder, budget, state=tmp_path, **ADMIN)

    def logits():
        """Twice, and the first time must not be a hit."""
        rig.ops.tick(rig.engine, 0)
        first, second = (finished(rig.engine, TEXT) for _ in range(2))
        assert (first.reused, second.reused) == (0, 39)
        assert_close(first.logits, second.logits, 1e-4)
        return first.logits

    before = logits()
    rig.damage(0, 1.5)
    assert not np.allclose(logits(), before, atol=1e-4)
    rig.store.reload(0)
    assert_close(logits(), before, 1e-5)
    candidate = moe_jax.load(model_folder)
    candidate.blocks[0].ffn.experts.down[3] *= 2
    rig.start(candidate, tmp_path / "candidate")
    logits()
    rig.lose(0)
    assert not np.allclose(logits(), before, atol=1e-4)
