"""Timing, tables, inputs and peers that several benchmarks use."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from moe_jax import ExpertParams

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

_SETTLE_SECONDS = 0.03
_TURN_SECONDS = 0.1
_SLOW_SECONDS = 3.0


def interleaved(contenders, rounds=7):
    """Median seconds per call of each named function. They take turns, so drift hits all alike.

    A turn waits for the last contender's threads to stop spinning, makes an untimed call that takes
    back the caches and memory, and then repeats the function for 0.1 s. A function that needs over
    3 s gets three turns and no untimed calls but the first.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            is_slow = min(times[name], default=0) > _SLOW_SECONDS
            if is_slow and len(times[name]) >= 3:
                continue
            time.sleep(_SETTLE_SECONDS)
            if not is_slow:
                run()
            calls = 0
            start = time.perf_counter()
            while not calls or time.perf_counter() - start < _TURN_SECONDS:
                run()
                calls += 1
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def table(title, *header):
    """Starts a Markdown table, and returns the function that prints its rows."""

    def row(*cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"\n{title}\n")
    row(*header)
    row(*["---"] * len(header))
    return row


def layer_inputs(shape, dtype, skew):
    """Random params, x, experts, gates and dy. Experts' log-popularity has spread `skew`."""
    tokens, d_model, width, num_experts, top_k = shape
    keys = iter(jax.random.split(jax.random.key(0), 6))

    def normal(*size, std=1.0):
        return (std * jax.random.normal(next(keys), size)).astype(dtype)

    params = ExpertParams.from_weights(
        normal(num_experts, d_model, width, std=d_model**-0.5),
        normal(num_experts, d_model, width, std=d_model**-0.5),
        normal(num_experts, width, d_model, std=width**-0.5),
    )
    rng = np.random.default_rng(0)
    preference = skew * rng.normal(size=num_experts) + rng.gumbel(size=(tokens, num_experts))
    experts = jnp.asarray(np.argsort(-preference)[:, :top_k], jnp.int32)
    gates = jax.nn.softmax(jax.random.normal(next(keys), (tokens, top_k)))
    return params, normal(tokens, d_model), experts, gates, normal(tokens, d_model)


def with_gradient(function, transpose):
    """A linear function of (array, indices), whose gradient is `transpose` and not a scatter."""
    linear = jax.custom_vjp(function)
    linear.defvjp(
        lambda array, indices: (function(array, indices), indices),
        lambda indices, d: (transpose(d, indices), None),
    )
    return linear


def dispatch(x, indices):
    """Each row's token. `indices` are each row's token [T · K] and each slot's row [T, K]."""
    return x[indices[0]]


def combine(rows, indices):
    return rows[indices[1]].sum(1)


def ragged_dot_layer(weights, x, experts, gates):
    """The expert layer as one writes it well with `jax.lax.ragged_dot`, on [in, out] weights."""
    order = jnp.argsort(experts.ravel())
    indices = order // experts.shape[1], jnp.argsort(order).reshape(experts.shape)
    sizes = jnp.bincount(experts.ravel(), length=len(weights[0]))
    rows = with_gradient(dispatch, combine)(x, indices)
    gate, up = (jax.lax.ragged_dot(rows, w, sizes) for w in weights[:2])
    hidden = jax.nn.silu(gate) * up * gates.ravel()[order, None].astype(x.dtype)
    return with_gradient(combine, dispatch)(jax.lax.ragged_dot(hidden, weights[2], sizes), indices)


def forward_backward(layer):
    """A jitted function of `layer_inputs` that returns the output and all gradients."""

    def run(params, x, experts, gates, dy):
        y, pullback = jax.vjp(lambda p, x, g: layer(p, x, experts, g), params, x, gates)
        return y, pullback(dy)

    return jax.jit(run)


def blocking(function, *args):
    return lambda: jax.block_until_ready(function(*args))


def to_torch(array, device="cpu"):
    import torch

    if jnp.issubdtype(array.dtype, jnp.integer):
        return torch.tensor(np.asarray(array), dtype=torch.int64, device=device)
    dtype = getattr(torch, array.dtype.name)
    return torch.tensor(np.asarray(array, np.float32), device=device).to(dtype)


def questions(count, seed=0):
    """Varied requests for a chat model: prose, code, sums and other languages."""
    subjects = (
        "a refrigerator", "the French Revolution", "hash tables", "photosynthesis", "inflation",
        "a jazz solo", "sourdough", "black holes", "the offside rule", "vaccines", "TCP", "tides",
        "chess openings", "the Silk Road", "a mortgage", "volcanoes", "binary search", "sleep",
    )  # fmt: skip
    forms = (
        "Explain {} to a child.", "Write a Python class that models {}.", "请用中文介绍 {}。",
        "Write a short poem about {}.", "Make up a sum about {}, and solve it step by step.",
        "Erkläre auf Deutsch: {}", "List five facts about {} as JSON.", "Tell a story about {}.",
    )  # fmt: skip
    texts = [form.format(subject) for subject in subjects for form in forms]
    return np.random.default_rng(seed).permutation(texts)[:count].tolist()
