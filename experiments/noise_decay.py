"""Does router noise even the load or speed convergence, and how fast should it decay?"""

from small import STEPS, get_config

__all__ = ["get_config", "get_sweep"]


def get_sweep():
    def noise(std, decays, learned=True):
        """Over the run, the scale falls by a factor of e to the power of `decays`."""
        return {"moe.noise_std": std, "moe.noise_decay": decays / STEPS, "moe.learn_noise": learned}

    return {
        "moe.balance_weight": [0.01, 0.0],
        "noise": {
            "no noise": noise(0.0, 0),
            "constant": noise(0.1, 0),
            "slow decay": noise(0.1, 3),
            "fast decay": noise(0.1, 15),
            "constant, frozen": noise(0.1, 0, learned=False),
            "slow decay, frozen": noise(0.1, 3, learned=False),
            "10× as strong, slow decay": noise(1.0, 3),
        },
        "seed": [0, 1, 2],
    }
