import types

import jax
import numpy as np
import pytest
from helpers import assert_close, random_model

from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.config import Sampling
from moe_jax.errors import InputError, RunError
from moe_jax.inference.engine import Engine
from moe_jax.inference.sequence import Sequence
from moe_jax.model import with_top_k
from moe_jax.offload.loading import load_for_engine
from moe_jax.parallel import make_mesh, parameter_shardings
from moe_jax.routing import Controls

TEXT = np.random.default_rng(0).integers(0, 256, 400).tolist()
VARIED = {
    "model.num_kv_heads": 2,
    "model.head_dim": 16,
    "model.sliding_window": 140,
    "model.full_attention_layers": [1],
    "model.qk_norm": "head",
    "model.rope_scaling.kind": "linear",
    "model.rope_scaling.factor": 2,
}


def engine(model, **options):
    return Engine(model, **{"max_batch": 3, "cache_tokens": 640, "chunk": 48} | options)


def check_against_the_full_pass(model, sequences, running=None):
    seen = {sequence: [] for sequence in sequences}
    for sequence in (running or engine(model)).run(sequences):
        seen[sequence].append(sequence.logits)
    rows = np.array([np.resize(sequence.tokens, 320) for sequence in sequences])
    top_k = np.array([[sequence.sampling.k or 2] for sequence in sequences])
    full = np.asarray(model(rows, controls=Controls(top_k=top_k)).logits)
    for sequence, logits in zip(sequences, full, strict=True):
        first = sequence.prompt_length - 1
        assert len(sequence.generated) == sequence.sampling.max_tokens
        assert_close(np.array(seen[sequence]), logits[first : len(sequence.tokens) - 1], 1e-4)
        expected = jax.nn.log_softmax(logits)[
            np.arange(first), np.int32(sequence.tokens[1 : first + 1])
        ]
        assert_close(np.array(sequence.prompt_log_probs), expected, 1e-4)


def test_the_paths_of_a_gpu_equal_the_full_pass(as_on_gpu, monkeypatch):
    monkeypatch.setattr("moe_jax.inference.shapes._TABLE_WIDTHS", (1,))
    monkeypatch.setattr("moe_jax.inference.programs.SCORED_AT_ONCE", 16)
    model = random_model(VARIED | {"model.d_model": 24})
    sequences = unequal_sequences()[:4]
    sequences[1].records_experts = True
    running = engine(model, records=True)
    check_against_the_full_pass(model, sequences, running)
    expected = model([sequences[1].tokens[:-1]]).routing.experts[:, 0]
    np.testing.assert_array_equal(np.stack(sequences[1].experts, 1), expected)


def unequal_sequences():
    """More than fit at once, so that rows and pages are used again."""
    shapes = [
        (300, 12, None),
        (1, 9, None),
        (125, 8, 1),
        (48, 1, None),
        (250, 10, None),
        (7, 30, 2),
    ]
    return [
        Sequence(TEXT[i : i + length], Sampling(max_tokens=more, temperature=1, seed=i, k=k), True)
        for i, (length, more, k) in enumerate(shapes)
    ]


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_cached_decoding_equals_the_full_forward_pass(backend):
    check_against_the_full_pass(
        random_model(VARIED | {"moe.backend": backend}), unequal_sequences()
    )


def test_on_a_mesh():
    model, mesh = random_model({"model.num_layers": 1}), make_mesh(1, 2, 2)
    with jax.set_mesh(mesh):
        model = jax.device_put(model, parameter_shardings(model, mesh))
        check_against_the_full_pass(model, unequal_sequences()[1:3])


def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch():
    model, together = random_model(VARIED), unequal_sequences()
    list(engine(model).run(together))
    for alone, expected in zip(unequal_sequences(), together, strict=True):
        list(engine(model).run([alone]))
        assert alone.tokens == expected.tokens


def test_a_new_prompt_length_compiles_nothing():
    def generate(length):
        list(running.run([Sequence(TEXT[:length], Sampling(max_tokens=3))]))

    running = engine(random_model(VARIED))
    generate(5)
    with jax.no_tracing():
        for length in (1, 2, 47, 48, 49, 399):
            generate(length)


def test_a_long_prompt_does_not_stall_a_stream():
    running = engine(random_model(VARIED))
    stream = Sequence([1], Sampling())
    running.add(stream)
    running.step()
    running.add(Sequence(TEXT, Sampling()))
    assert all(running.step() == [stream] for _ in range(5))


def test_a_group_takes_room_from_a_flood_whose_answers_stay_the_same():
    def flood():
        sampling = Sampling(max_tokens=20, temperature=1, seed=0)
        return [Sequence(TEXT[:60], sampling, True, repeat=i, group="flood") for i in range(6)]

    running, expected = engine(random_model(VARIED)), flood()
    list(running.run(expected))
    for steps in (3, 9):  # The one that is paused is still reading its prompt, or is past it.
        crowd, guest = flood(), Sequence([1], Sampling(max_tokens=2), group="guest")
        for sequence in crowd:
            running.add(sequence)
        for _ in range(steps):
            running.step()
        running.add(guest)
        assert guest in [sequence for _ in range(3) for sequence in running.step()]
        list(running.run([]))
        assert [s.tokens for s in crowd] == [s.tokens for s in expected]
        assert_close(
            *(np.array([s.prompt_log_probs for s in group]) for group in (crowd, expected))
        )


def test_the_context_ends_a_sequence_and_refuses_a_longer_prompt():
    running = engine(random_model(VARIED | {"model.max_positions": 20}))
    sequence = Sequence(TEXT[:17], Sampling())
    list(running.run([sequence]))
    assert (len(sequence.generated), sequence.finish_reason) == (3, "length")
    with pytest.raises(InputError, match="has 20 tokens, and the context holds 20"):
        running.add(Sequence(TEXT[:20], Sampling()))
    with pytest.raises(InputError, match="token ids must be from 0 to 255"):
        running.add(Sequence([256], Sampling()))


def test_damaged_weights_give_an_error_and_no_text():
    model = random_model(VARIED)
    model.norm.scale[...] *= np.nan
    with pytest.raises(RunError, match="not finite"):
        list(engine(model).run([Sequence([1], Sampling())]))


@pytest.mark.parametrize("backend", ["cpu", "xla"])
@pytest.mark.parametrize("projection", ["queries", "keys", "values"])
def test_one_row_of_nan_in_attention_is_an_error(backend, projection):
    model = random_model({"moe.backend": backend, "model.num_layers": 1})
    weight = getattr(model.blocks[0].mixer, projection)
    weight[...] = weight[...].at[3].set(np.nan)
    with pytest.raises(RunError, match="not finite"):
        list(engine(model).run([Sequence([1, 2], Sampling())]))


def test_sequences_that_outgrow_the_cache_are_evicted_and_give_the_same_tokens():
    def sequences():
        sampling = Sampling(max_tokens=150, temperature=1, seed=0)
        return [Sequence(TEXT[i : i + 120], sampling, True, group=i) for i in range(3)]

    model, crowded = random_model(VARIED), sequences()
    running = engine(model)
    list(running.run(crowded))
    assert running.scheduler.preemptions > 0
    for alone, expected in zip(sequences(), crowded, strict=True):
        list(running.run([alone]))
        assert alone.tokens == expected.tokens
        assert_close(np.array(alone.prompt_log_probs), np.array(expected.prompt_log_probs))


def test_k_means_the_same_for_a_request_and_for_a_model_with_groups():
    model = random_model({"moe.top_k": 4, "moe.num_groups": 2, "moe.num_experts": 16})
    first_two = model([TEXT[:200]]).routing.experts[0, ..., :2]
    lowered = with_top_k(model, 2)([TEXT[:200]])
    np.testing.assert_array_equal(lowered.routing.experts[0], first_two)
    sequence = Sequence(TEXT[:200], Sampling(max_tokens=1, k=2))
    list(engine(model).run([sequence]))
    assert_close(sequence.logits, lowered.logits[0, -1], 1e-4)


def test_on_a_gpu_a_run_trained_in_bfloat16_is_held_in_it(as_on_gpu):
    checkpoint = open_checkpoint(random_model({"model.dtype": "bfloat16"}))
    layer = load_for_engine(checkpoint).model.moe_layers[0]
    assert (layer.experts.up.dtype, layer.router.weight.dtype) == ("bfloat16", "float32")


def test_on_a_gpu_a_kv_cache_that_does_not_fit_is_refused(as_on_gpu, monkeypatch):
    memory = {"bytes_limit": 10**9, "bytes_in_use": 6 * 10**8}
    gpu = types.SimpleNamespace(platform="gpu", memory_stats=lambda: memory)
    monkeypatch.setattr("moe_jax.inference.runner.devices_of", lambda mesh: [gpu])
    with pytest.raises(InputError, match=r"KV cache needs 0\.5 GB .* the weights leave 0\.4 GB"):
        engine(random_model(), cache_tokens=1 << 20)


def test_on_a_gpu_nothing_is_compiled_after_the_warm_up(as_on_gpu, caplog):
    model = random_model({"model.d_model": 40, "model.num_layers": 1})
    running = engine(model, max_batch=2, chunk=32, records=True, prefix_cache=True)
    running.warm_up()
    options = {"temperature": 1, "top_p": 0.5, "min_tokens": 2, "repetition_penalty": 2}
    sequences = [Sequence(TEXT[:n], Sampling(max_tokens=n, **options), n > 9) for n in (3, 40, 5)]
    with jax.log_compiles():
        list(running.run(sequences))
    assert not caplog.text
