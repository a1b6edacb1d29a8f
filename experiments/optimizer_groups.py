"""Do a clipping norm and a rate for each group prevent blow-ups? Tried at a good rate and at a
far higher one. The groups' settings keep the proportions of reference.py."""

from small import get_config

__all__ = ["get_config", "get_sweep"]


def get_sweep():
    settings = {}
    for rate in (0.008, 0.1):
        one_rate = {"optimizer.learning_rate": rate}
        own_norms = one_rate | {
            "optimizer.router.clip_norm": 1.0,
            "optimizer.experts.clip_norm": 0.1,
        }
        own_rates = {
            "optimizer.router.learning_rate": rate / 3,
            "optimizer.experts.learning_rate": rate / 10,
        }
        settings |= {
            f"rate {rate}: one norm and rate": one_rate | {"optimizer.clip_together": True},
            f"rate {rate}: a norm each": own_norms,
            f"rate {rate}: a norm and rate each": own_norms | own_rates,
        }
    return {"optimizer": settings, "seed": [0, 1, 2]}
