"""The router alone, at D = 1,024 with 32 experts: logits, top-2, gates, load and losses."""

import functools

import jax
from common import blocking, interleaved, table

from moe_jax import MoEConfig
from moe_jax.routing import init_router, route


def main():
    row = table("Router, µs a token", "Tokens", "Evaluation", "Training, with noise")
    config = MoEConfig(d_model=1024)
    key = jax.random.key(0)
    params = init_router(config, key)
    run = jax.jit(functools.partial(route, config=config))
    for tokens in (64, 4096, 65536):
        x = jax.random.normal(key, (tokens, config.d_model))
        noisy = functools.partial(run, key=key)
        seconds = interleaved(
            {"plain": blocking(run, params, x), "noisy": blocking(noisy, params, x)}
        )
        row(f"{tokens:,}", *(f"{s / tokens * 1e6:.2f}" for s in seconds.values()))


if __name__ == "__main__":
    main()
