"""Cached decoding against the full pass, for each way in which a mixer keeps its state."""

import jax
import numpy as np
import pytest
from helpers import BLOCKS, assert_close, random_model

from moe_jax.config import Sampling
from moe_jax.inference.engine import Engine
from moe_jax.inference.room import page_bytes, room_for, within_memory
from moe_jax.inference.sequence import Sequence
from moe_jax.model.mixers import PAGE_SIZE

TOKENS = np.random.default_rng(0).integers(0, 256, 1000).tolist()
LONGEST = 448


def check_last_logits(model, sequences):
    padded = [np.resize(sequence.tokens, LONGEST) for sequence in sequences]
    for sequence, row in zip(sequences, padded, strict=True):
        expected = model(row[None]).logits[0, len(sequence.tokens) - 2]
        assert_close(sequence.logits, expected, 1e-4)


def ask(tokens, count=3, **options):
    return Sequence(list(tokens), Sampling(max_tokens=count), **options)


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("kind", BLOCKS)
def test_chunks_pages_windows_preemption_and_prefixes(kind, backend, monkeypatch):
    model = random_model(BLOCKS[kind] | {"moe.backend": backend})
    monkeypatch.setattr("moe_jax.inference.scheduler.TURN_TOKENS", 2)
    monkeypatch.setattr("moe_jax.inference.shapes._PREFILL_SIZES", ())  # Each would be compiled.
    monkeypatch.setattr("moe_jax.inference.shapes.padded_count", lambda _: 4)
    engine = Engine(model, max_batch=2, cache_tokens=2048, chunk=100, prefix_cache=True)
    first = [
        ask(TOKENS[:2], 9, group=0),
        ask(TOKENS[5:130], 6, group=1),
        ask(TOKENS[:380], 7, group=2),
    ]
    list(engine.run(first, trial=lambda runner, batch: runner.run(batch)))
    assert engine.scheduler.preemptions
    later = [ask(TOKENS[:378] + TOKENS[500:540]), ask(first[2].tokens + TOKENS[600:610])]
    list(engine.run(later))
    assert [sequence.reused // PAGE_SIZE for sequence in later] == [2, 3]
    check_last_logits(model, first + later)
    assert engine.blocks.used_pages == (0, 0, 0)


def test_a_recurrent_model_learns_where_prompts_part_ways():
    model = random_model(BLOCKS["delta"])
    engine = Engine(model, max_batch=2, cache_tokens=2048, chunk=100, prefix_cache=True)
    sequences = [ask(TOKENS[:150] + TOKENS[start : start + 280], 1) for start in (200, 300, 400)]
    for sequence in sequences:
        list(engine.run([sequence]))
    assert [sequence.reused for sequence in sequences] == [0, 0, PAGE_SIZE]
    check_last_logits(model, sequences)


def test_nan_in_a_recurrent_state_stays_in_its_sequence():
    model = random_model(BLOCKS["delta"] | {"moe.backend": "xla"})
    model.embedding[...] = model.embedding[...].at[7].set(np.nan)
    engine = Engine(model, max_batch=2, cache_tokens=2048, chunk=100)
    sequences = [ask([1, 7, 2], 1), ask([3, 4, 5], 1)]
    for sequence in sequences:
        engine.add(sequence)
    engine.step()
    assert [sequence.finish_reason for sequence in sequences] == ["error", "length"]
    check_last_logits(model, sequences[1:])


def test_a_sliding_layer_keeps_only_its_window():
    model = random_model(BLOCKS["sinks"])
    full, windowed = page_bytes(model)
    room = within_memory(model, room_for(model, 1000, 2, 100, False), 60 * full + 4 * windowed)
    assert (room.pages + room.window_pages, room.window_pages) == (64, 5)
    engine = Engine(model, max_batch=2, room=room, chunk=100)
    engine.add(sequence := ask(TOKENS * 7, 2))
    used = []
    while engine.busy:
        engine.step()
        used.append(engine.blocks.used_pages.window_pages)
    assert (max(used), sequence.finish_reason) == (2, "length")
    (states,) = engine.runner._states
    assert [len(jax.tree.leaves(state)[0]) for state in states] == [5, 59]
