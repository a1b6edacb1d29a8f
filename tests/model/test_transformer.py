import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close

from moe_jax import ModelConfig, MoEConfig, Transformer
from moe_jax.model import count_parameters
from moe_jax.model.mixers.attention import causal_attention
from moe_jax.model.mixers.rope import Rope

TOKENS = np.random.default_rng(0).integers(0, 50, (2, 11))
SIZES = {"vocab_size": 50, "d_model": 24, "num_layers": 2, "num_kv_heads": 2, "d_dense": 10}


def make(backend="auto", **settings):
    config, moe = (
        ModelConfig(**SIZES | settings),
        MoEConfig(d_expert=8, num_experts=4, backend=backend),
    )
    return jax.jit(lambda: Transformer(config, moe, rngs=nnx.Rngs(0)))()


@jax.jit
@jax.value_and_grad
def loss_and_gradient(model):
    logits = model(TOKENS).logits[:, :-1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), TOKENS[:, 1:, None], -1).mean()


def as_mixtral(model):
    """A model, or its gradient, under transformers' tensor names."""
    tensors = {"model.embed_tokens": model.embedding[...], "model.norm": model.norm.scale[...]}
    if model.head is not None:
        tensors["lm_head"] = model.head[...]
    tensors = {f"{name}.weight": value for name, value in tensors.items()}
    for i, block in enumerate(model.blocks):
        attention, (gate, up, down) = block.mixer, block.ffn.experts.params
        layer = {
            "input_layernorm.weight": block.mixer_norm.scale[...],
            "post_attention_layernorm.weight": block.ffn_norm.scale[...],
            "self_attn.q_proj.weight": attention.queries[...],
            "self_attn.k_proj.weight": attention.keys[...],
            "self_attn.v_proj.weight": attention.values[...],
            "self_attn.o_proj.weight": attention.out[...],
            "mlp.gate.weight": block.ffn.router.weight[...].T,
            "mlp.experts.gate_up_proj": np.concatenate([gate, up], 1),
            "mlp.experts.down_proj": down,
        }
        tensors |= {f"model.layers.{i}.{name}": value for name, value in layer.items()}
    return tensors


@pytest.mark.parametrize(("backend", "tied"), [("cpu", False), ("xla", True)])
def test_logits_and_gradients_match_transformers(backend, tied):
    torch = pytest.importorskip("torch")
    from transformers import MixtralConfig, MixtralForCausalLM

    model = make(backend, head_dim=10, rope_theta=50, norm_eps=1e-2, tie_embeddings=tied)
    rng = np.random.default_rng(1)
    model = jax.tree.map(lambda w: w * rng.uniform(0.5, 1.5, w.shape).astype("f"), model)
    peer = MixtralForCausalLM(
        MixtralConfig(
            vocab_size=50,
            hidden_size=24,
            intermediate_size=8,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=10,
            num_local_experts=4,
            rope_parameters={"rope_type": "default", "rope_theta": 50.0},
            rms_norm_eps=1e-2,
            tie_word_embeddings=tied,
            experts_implementation="eager",
        )
    )
    tensors = as_mixtral(model)
    for name, parameter in peer.named_parameters():
        parameter.data = torch.tensor(np.array(tensors.pop(name)))
    assert not tensors
    output = peer(torch.tensor(TOKENS), labels=torch.tensor(TOKENS))
    output.loss.backward()

    loss, gradient = loss_and_gradient(model)
    assert_close((model(TOKENS).logits, loss), (output.logits.detach(), output.loss.detach()))
    assert_close(as_mixtral(gradient), {n: p.grad for n, p in peer.named_parameters()}, 1e-4)


@pytest.mark.usefixtures("nan_in_new_memory")
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1, 2, 9), (2, 70, 4, 2, 6, 99), (1, 450, 3, 3, 80, 450), (1, 270, 2, 1, 16, 37)],
)
def test_the_attention_kernel_matches_float64(shape):
    batch, length, heads, key_heads, size, window = shape
    seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-window, dtype=bool)
    rng = np.random.default_rng(0)
    q, k, v, dy = (
        2 * rng.normal(size=(batch, length, n, size)) for n in (heads, key_heads, key_heads, heads)
    )

    def dense(q, k, v):
        k, v = (jnp.repeat(a, heads // key_heads, axis=2) for a in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / size**0.5
        weights = jax.nn.softmax(scores, where=seen[None, None])
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    def with_gradients(attend):
        y, pullback = jax.vjp(attend, *map(jnp.asarray, (q, k, v)))
        return y, pullback(jnp.asarray(dy))

    with jax.enable_x64():
        expected = jax.device_get(jax.jit(lambda: with_gradients(dense))())
    kernel = functools.partial(causal_attention, backend="cpu", window=window)
    actual = jax.jit(lambda: with_gradients(kernel))()
    assert_close(actual, expected, 2e-5)


def test_remat_and_the_backend_change_no_gradient():
    assert_close(loss_and_gradient(make("cpu", remat=True)), loss_and_gradient(make("xla")))


def test_remat_does_not_choose_experts_again():
    model = jax.eval_shape(lambda: make("xla", num_layers=1, remat=True))
    choices = loss_and_gradient.lower(model).as_text().count("applies stablehlo.minimum")
    assert choices == model.moe.top_k  # Each takes the lowest index among the best.


def test_tokens_may_be_bytes_or_constants_under_jit():
    model, tokens = make(vocab_size=256, num_layers=1), jnp.array([[100, 255]], jnp.uint8)
    assert_close(jax.jit(lambda model: model(tokens).logits)(model), model([[100, 255]]).logits)


def test_bfloat16_stays_near_float32():
    logits = make(dtype="bfloat16")(TOKENS).logits
    chex.assert_type(logits, jnp.float32)
    assert 0 < np.median(np.abs(logits - make()(TOKENS).logits)) < 0.01


def test_padding_and_later_tokens_change_nothing():
    model = make(num_layers=3, dense_layers=(1,))
    whole, short = model(TOKENS, lengths=[4, 0]), model(TOKENS[:1, :4])
    chex.assert_shape(whole.logits, (2, 11, 50))
    chex.assert_shape(whole.routing.experts, (2, 2, 11, 2))
    assert list(model.moe_layers) == [0, 2]
    assert_close(whole.logits[:1, :4], short.logits)
    assert_close(whole.routing[2:], short.routing[2:])


def test_a_dense_model_has_no_routing():
    assert make(dense_layers=(0, 1))(TOKENS).routing is None


def test_rotary_frequencies():
    assert_close(Rope(size=4, theta=1e6).frequencies(), np.array([1, 0.001]))


@pytest.mark.parametrize("tokens", [[[50]], [[-1]], [[0.5]], [1, 2]])
def test_bad_tokens_are_refused(tokens):
    shapes = jax.eval_shape(make)
    with pytest.raises(ValueError, match="tokens must be"):
        shapes(tokens)


def test_parameter_counts():
    attention, norms, router, expert = 2 * 24 * 24 + 2 * 24 * 12, 2 * 24, 24 * 4 + 4, 3 * 24 * 8
    shared = 2 * 50 * 24 + 24 + 2 * (attention + norms + router)
    assert count_parameters(jax.eval_shape(make)) == (shared + 8 * expert, shared + 4 * expert)
