import json
import shutil

import numpy as np
import pytest

import moe_jax
from moe_jax.config import Sampling
from moe_jax.config.sampling import sampling_defaults
from moe_jax.errors import InputError
from moe_jax.inference.device_sampler import draw_on_device
from moe_jax.inference.sampler import Sampler, draw_on_host, sample


def frequencies(logits, draws, backend="cpu", **options):
    rng = np.random.default_rng(0)
    sampling = Sampling(**options)
    if backend == "device":
        sampler = Sampler(sampling, [], rng, None)
        rows = dict.fromkeys(range(draws), (sampler, sampler.adjustments((), len(logits))))
        tokens = list(draw_on_device(np.tile(logits, (draws, 1)), rows).values())
    else:
        tokens = [sample(logits, sampling, rng, backend) for _ in range(draws)]
    return np.bincount(tokens, minlength=len(logits)) / draws


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9, 0]),
        ({"temperature": 1, "top_p": 0.65}, [0, 4, 0, 3, 0]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 4, 2, 3, 0]),
        ({"temperature": 1, "min_p": 0.6}, [0, 4, 0, 3, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("backend", ["cpu", "xla", "device"])
def test_draws_follow_the_distribution(options, weights, backend):
    found = frequencies(np.float32([*np.log([1, 4, 2, 3]), -np.inf]), 4000, backend, **options)
    np.testing.assert_allclose(found, np.divide(weights, sum(weights)), atol=0.025)
    np.testing.assert_array_equal(found > 0, np.array(weights) > 0)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(1500, 0.5, 0.0), (30, 0.8, 0.02), (1500, 0.9, 0.1)]
)
@pytest.mark.parametrize("backend", ["cpu", "device"])
def test_the_cuts_together_are_those_of_transformers(top_k, top_p, min_p, backend):
    torch = pytest.importorskip("torch")
    import transformers

    logits = 2 * np.random.default_rng(1).standard_normal(1500, np.float32)
    scores = torch.tensor(logits)[None]
    for step in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = step(None, scores)
    expected = scores.softmax(1)[0].numpy()
    found = frequencies(
        logits, 6000, backend, temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p
    )
    np.testing.assert_allclose(found, expected, atol=0.02)
    np.testing.assert_array_equal(found > 0, expected > 0)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [0, 0, 0, 0]),
        ({"logit_bias": {2: 2.5}}, [2, 2, 2, 2]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.8}, [0, 0, 1, 0]),
        ({"repetition_penalty": 4.0}, [0, 2, 0, 0]),  # Token 1 is in the prompt.
        ({"min_tokens": 2}, [1, 1, 0, 0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("draw", [draw_on_host, draw_on_device])
def test_biases_and_penalties(options, tokens, draw):
    sampler = Sampler(Sampling(**options), [1], np.random.default_rng(0), None)
    logits = np.float32([3, 2, 1])
    for token in tokens:
        assert draw(logits[None], {0: (sampler, sampler.adjustments({0}, 3))}) == {0: token}
        sampler.accept(token)
    assert logits.tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        ({"eos_token_id": 1, "top_k": None}, {}),
        ({"do_sample": True, "top_k": -1}, {"temperature": 1, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
    ],
)
def test_a_checkpoints_defaults(generation, defaults):
    assert sampling_defaults(generation) == defaults


def test_the_command_takes_the_checkpoints_defaults_and_its_own_flags(
    model_folder, tmp_path, command
):
    plain = moe_jax.Generator(model_folder)
    generation = {"do_sample": True, "temperature": 1.5, "top_k": 5, "repetition_penalty": 1.2}
    file = shutil.copytree(model_folder, tmp_path / "model") / "generation_config.json"
    file.write_text(json.dumps(generation))
    flags = "generate", f"--model={file.parent}", "--prompt=the", "--max_tokens=12", "--json"
    del generation["do_sample"]
    (expected,) = plain.generate(["the"], max_tokens=12, seed=3, **generation)
    assert json.loads(command(*flags, "--seed=3")[1])["tokens"] == expected.tokens
    assert expected.tokens != plain.generate(["the"], max_tokens=12)[0].tokens

    stopped = json.loads(command(*flags, "--logit_bias=7:100", "--stop_token_ids=7,9")[1])
    assert stopped == {"text": "", "tokens": [7], "finish_reason": "stop"}
    eos = plain.tokenizer.separator
    endless = json.loads(command(*flags, f"--logit_bias={eos}:100", "--ignore_eos")[1])
    assert endless["tokens"] == [eos] * 12
    assert "ids of logit_bias must be from 0 to 299" in command(*flags, "--logit_bias=300:1")[2]
    file.write_text('{"top_p": 7}')
    with pytest.raises(InputError, match=r"generation_config\.json, top_p must be between"):
        moe_jax.Generator(file.parent)
