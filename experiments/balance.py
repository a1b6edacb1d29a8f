"""How much balance loss is too much, and how do the other ways of balancing compare?"""

from small import get_config

__all__ = ["get_config", "get_sweep"]


def get_sweep():
    weights = {
        f"λ = {weight}": {"moe.balance_weight": weight}
        for weight in (0, 0.001, 0.01, 0.02, 0.03, 0.1)
    }
    others = {
        "Switch loss, 0.01": {"moe.balance_loss": "switch", "moe.balance_weight": 0.01},
        "loss-free": {"moe.balance_weight": 0, "moe.bias_rate": 0.001},
    }
    return {"balance": weights | others, "seed": range(6)}
