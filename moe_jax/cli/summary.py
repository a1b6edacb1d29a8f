"""What a finished run prints: its losses, each layer's expert load, and where the results are."""

import math
import sys
import textwrap

from moe_jax.config import Config
from moe_jax.schema import Fields

_EXPERTS_PER_LINE = 64


def _number(value: float | None) -> str:
    return f"{math.nan if value is None else value:.3f}"


def _bars(load: list[int]) -> list[str]:
    """One bar per expert, as high as its load against the busiest. A dot is an unused expert."""
    levels = "·▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower() == "utf-8" else ".12345678"
    bars = "".join(levels[math.ceil(8 * count / max(*load, 1))] for count in load)
    return textwrap.wrap(bars, _EXPERTS_PER_LINE)


def _load_lines(config: Config, record: Fields) -> list[str]:
    even = math.log2(config.moe.num_experts)
    lines = ["", f"Expert load in the last batch (even load has {even:.2f} bits of entropy):"]
    for i, layer in enumerate(config.model.moe_layers):
        first, *others = _bars(record["load"][i])
        lines.append(
            f"  layer {layer:<3}{first}  {record['entropy'][i]:.2f} bits, "
            f"{record['dead_experts'][i]} unused{', COLLAPSED' if record['collapsed'][i] else ''}"
        )
        lines += [f"{'':<11}{bars}" for bars in others]
    collapsed = sum(record["collapsed"])
    return [*lines, f"  Collapsed layers: {collapsed or 'none'}"]


def summary(config: Config, record: Fields, workdir: str) -> str:
    """`record` is the last line of the run's `metrics.jsonl`."""
    unit = "nats a byte" if config.data.tokenizer == "bytes" else "nats a token"
    if "loss" in record:
        lines = [f"Step {record['step']}: loss {_number(record['loss'])} {unit}"]
    else:
        loss = _number(record["non_causal_loss"])
        lines = [f"Step {record['step']}: non-causal loss {loss}, as the router saw later tokens"]
    if "validation_loss" in record:
        domains = [f"{name} {_number(loss)}" for name, loss in record["domain_loss"].items()]
        detail = f" ({', '.join(domains)})" if 1 < len(domains) <= 8 else ""
        lines.append(f"Held-out loss: {_number(record['validation_loss'])}{detail}")
    if record.get("skipped_steps"):
        lines.append(f"Steps skipped for non-finite gradients: {record['skipped_steps']}")
    counts = record.get("experts_per_token", [])
    if counts and (mean := sum(counts) / len(counts)) < config.moe.top_k - 0.005:
        lines.append(f"Experts for each token: {mean:.2f} on average, of up to {config.moe.top_k}")
    for kind in ("losses", "metrics"):
        own = (
            f"{name} {_number(value)}" for name, value in record.get(f"router_{kind}", {}).items()
        )
        if text := ", ".join(own):
            lines.append(f"The router's {kind}: {text}")
    if "load" in record:
        lines += _load_lines(config, record)
    return "\n".join(
        [
            *lines,
            "",
            f"Results are in {workdir}:",
            "  metrics.jsonl   one line per logged step",
            "  tensorboard/    the same as curves, for `tensorboard --logdir`",
            f"  checkpoints/    the model, for --model={workdir} and moe_jax.load",
        ]
    )
