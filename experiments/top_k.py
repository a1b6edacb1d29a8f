"""What does top-1 cost, and what do experts gain over a dense model of the same FLOPs?"""

from small import get_config


def get_sweep():
    config = get_config()
    every_layer = tuple(range(config.model.num_layers))
    # A dense block as wide as k experts. The router's own product is left out of the count.
    dense = {
        f"dense, as top-{k}": {
            "model.dense_layers": every_layer,
            "model.d_dense": k * config.moe.d_expert,
        }
        for k in (1, 2, 4)
    }
    return {"model": {f"top-{k}": {"moe.top_k": k} for k in (1, 2, 4)} | dense, "seed": [0, 1, 2]}
