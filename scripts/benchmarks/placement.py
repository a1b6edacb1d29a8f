"""How evenly eight devices are loaded by Granite's routing, on other text than the profile's."""

import inspect
import logging
import pydoc_data.topics
import sysconfig
from pathlib import Path

import numpy as np
from common import GRANITE, questions, table

from moe_jax.analysis.recording import Recorder
from moe_jax.checkpoints.loading import open_checkpoint, tokenizer_of
from moe_jax.data.windows import Window
from moe_jax.experts.replicas import choose_slots
from moe_jax.offload.loading import load_for_engine
from moe_jax.parallel.placement import place_experts, slots_of

DEVICES = 8
TOKENS = 2048  # Of each text, which is one step of prefill.
WINDOW = 512


def texts():
    topics = list(pydoc_data.topics.topics.values())
    library = Path(sysconfig.get_path("stdlib"))
    return {
        "profile: prose": "\n".join(topics[:20]),
        "profile: code": (library / "heapq.py").read_text()[6000:],
        "other prose": "\n".join(topics[40:]),
        "other code": inspect.getsource(logging.Logger),
        "requests in three languages": "\n".join(questions(144) + questions(144, seed=1)),
    }


def routing(recorder, tokens):
    """[L, T, K]"""
    windows = (Window("", part, False) for part in np.reshape(tokens[:TOKENS], (-1, WINDOW)))
    return np.concatenate([experts for _, experts, _ in recorder.run(windows)]).swapaxes(0, 1)


def busiest_over_mean(holds, experts, num_experts):
    slots = np.asarray(choose_slots(slots_of(holds, num_experts), experts))
    loads = np.bincount(slots.ravel() // holds.shape[1], minlength=DEVICES)
    return loads.max() / loads.mean()


def main():
    checkpoint = open_checkpoint(GRANITE)
    count = checkpoint.moe.num_experts
    tokenizer = tokenizer_of(checkpoint)
    recorder = Recorder(load_for_engine(checkpoint), WINDOW)
    chosen = {name: routing(recorder, tokenizer.encode_prompt(t)) for name, t in texts().items()}
    profiled = np.concatenate([chosen.pop(f"profile: {name}") for name in ("prose", "code")], 1)
    placements = (
        [place_experts(count, DEVICES) for _ in profiled],
        [place_experts(count, DEVICES, np.bincount(own.ravel(), None, count)) for own in profiled],
    )
    row = table(
        f"The busiest of {DEVICES} devices over their mean, averaged over layers",
        *("Text", "Without a profile", "With the profile and replicas"),
    )
    for name, layers in chosen.items():
        ratios = (
            np.mean([busiest_over_mean(*pair, count) for pair in zip(own, layers, strict=True)])
            for own in placements
        )
        row(name, *(f"{ratio:.3f}" for ratio in ratios))


if __name__ == "__main__":
    main()
