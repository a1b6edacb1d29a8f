"""Does a cosine router beat the linear one, and at what scale? `docs/tutorial.md` explains it.

Run it with `--plugin=experiments/routers/cosine.py`.
"""

from small import get_config

__all__ = ["get_config", "get_sweep"]


def get_sweep():
    routers = {"linear": {}}
    for scale in (2, 8, 32):
        routers[f"cosine, scale {scale}"] = {"moe.router": "cosine", "moe.router_args.scale": scale}
    return {"router": routers, "seed": [0, 1, 2]}
