"""`moe-jax plan`."""

import itertools
import json

from moe_jax.cli.config_flags import parse_settings
from moe_jax.config import Config
from moe_jax.errors import require
from moe_jax.limits import memory_available
from moe_jax.schema import Fields
from moe_jax.units import parse_size, size_text

_SIZES = {"device_memory": "80GB", "disk_speed": "3GB", "expert_memory": None}
_SIZES |= {"memory": None, "memory_speed": None}
_FLAGS = {"model": str, "dtype": str, "profile": str, "mesh": str, "json": bool}
_FLAGS |= dict.fromkeys(_SIZES, str)


def usage() -> str:
    return """Usage: moe-jax plan [--model=M] [--config=FILE] [--config.FIELD=VALUE ...] [--json]

Counts what a model costs to train and to serve, whether it fits this machine, and how fast its CPU
should decode. It reads and downloads no weights.

  --model           A run folder, a hub name, a GGUF file, or a folder with a config.json.
  --config          A config file. It and --config.FIELD flags set the mesh, the batch or any size.
  --dtype           Of the weights in serving. Default: the checkpoint's, or else model.dtype.
  --device_memory   Of one device. Default: 80GB.
  --disk_speed      Bytes read in a second. Default: 3GB.
  --memory          That is free for serving on a CPU. Default: this machine's.
  --memory_speed    Bytes that the CPU reads from memory in a second. Default: measured here.
  --mesh            The devices to serve on, as in expert=4,model=2: which experts each one holds.
  --profile         A folder from `moe-jax profile`. With --mesh, hot experts get replicas.
  --expert_memory   With --profile, a budget such as 600MB: which experts are kept in it.
  --json            Print one JSON object instead."""


def _size_rows(config: Config, figures: Fields) -> dict[str, str]:
    rows = {
        "parameters": "{total_params:,}",
        "active for a token": "{active_params:,} ({active_share:.2%})",
        "FLOPs for a token": "{flops_per_token:.3g}; {training_flops_per_token:.3g} to train",
    }
    if figures["expert_share"]:
        rows["experts for a token"] = (
            f"{config.moe.top_k} of {config.moe.num_experts} ({{expert_share:.2%}})"
        )
    return {name: text.format(**figures) for name, text in rows.items()}


def _serving_rows(config: Config, sizes: dict[str, int], figures: Fields) -> dict[str, str]:
    mesh = "×".join(map(str, figures["serving_mesh"].values()))
    rows = {
        "weights": "{weight_bytes}, on at least {devices} × {device_memory}",
        f"on each device of {mesh}": "{serving_bytes_per_device}",
        "KV cache for a token": "{kv_bytes_per_token}; on CPU {kv_bytes_per_token_on_cpu}",
    }
    if window := figures["kv_window"]:
        rows[f"past the window of {window:,}"] = "{kv_bytes_per_token_past_window}"
    if figures["kv_bytes_per_context"]:
        rows[f"for {config.model.context:,} tokens"] = "{kv_bytes_per_context}"
    if figures["recurrent_bytes_per_sequence"]:
        rows["recurrent state of a sequence"] = "{recurrent_bytes_per_sequence}"
    if figures["expert_bytes"]:
        rows["all but the experts"] = "{bytes_outside_experts}"
        rows["one expert"] = "{expert_bytes}, read in {ms:.3g} ms at {disk_speed}/s"
    texts = {k: size_text(v) for k, v in (figures | sizes).items() if isinstance(v, int)}
    others = {"devices": figures["devices_for_weights"], "ms": 1e3 * figures["expert_load_seconds"]}
    return {name: text.format(**texts, **others) for name, text in rows.items()}


def _cpu_rows(own: Fields) -> dict[str, str]:
    if own["fits"] == "no":
        needed = size_text(own["least_memory"])
        return {"fits": f"no; with a KV cache and activations it needs about {needed}"}
    rows = {"fits": "yes, whole"}
    read = f"{size_text(own['bytes_read_per_token'])} at {size_text(own['memory_speed'])}/s"
    if own["expert_memory"]:
        rows["fits"] = f"with --expert_memory=auto, which keeps {size_text(own['expert_memory'])}"
        read += f", of which about {size_text(own['disk_bytes_per_token'])} from disk"
    speed = f"up to about {own['tokens_per_second']:,.{int(own['tokens_per_second'] < 10)}f}"
    return rows | {"read for a token": read, "decode": f"{speed} tokens a second"}


def _placement_rows(placement: list[Fields]) -> dict[str, str]:
    rows = {}
    for own in placement:
        text = " | ".join(" ".join(map(str, sorted(experts))) for experts in own["experts"])
        if shares := own.get("share_of_use"):
            text += f"  (busiest: {max(shares) * len(shares):.2f} × the mean)"
        rows[f"layer {own['layer']}"] = text
    return rows


def _as_text(config: Config, sizes: dict[str, int], figures: Fields) -> str:
    def in_bytes(key: str) -> dict[str, str]:
        return {name.replace("_", " "): size_text(size) for name, size in figures[key].items()}

    mesh = "×".join(map(str, config.mesh.shape))
    batch = f"{config.data.batch_size} × {config.data.seq_len}"
    sections = {"Size": _size_rows(config, figures)}
    sections[f"Training on each device of {mesh}, at {batch} tokens a step"] = in_bytes(
        "training_bytes_per_device"
    )
    if config.mesh.shape != (1, 1, 1):
        sections["Sent by each device in a step"] = in_bytes("traffic_bytes_per_step")
    sections[f"Serving in {figures['dtype']}"] = _serving_rows(config, sizes, figures)
    on_cpu = figures["on_cpu"]
    sections[f"On a CPU with {size_text(on_cpu['memory'])} free"] = _cpu_rows(on_cpu)
    if figures.get("placement"):
        sections["The experts on each device, with | between devices"] = _placement_rows(
            figures["placement"]
        )
    for name, tier in figures.get("tiers", {}).items():
        title = f"{name.replace('_', ' ').capitalize()}: {len(tier['experts'])} experts"
        sections[f"{title}, {size_text(tier['bytes'])}, {tier['share_of_use']:.0%} of use"] = {
            f"layer {layer}": " ".join(str(expert) for _, expert in pairs)
            for layer, pairs in itertools.groupby(tier["experts"], lambda pair: pair[0])
        }
    return "\n\n".join(
        "\n".join([title, *(f"  {name:<30}{text}" for name, text in rows.items())])
        for title, rows in sections.items()
    )


def main(argv: list[str]) -> int:
    given, fields = parse_settings(argv, _FLAGS)
    require(
        fields or given.keys() & {"model", "config"},
        "--model or --config is required; see moe-jax plan --help",
    )
    require(
        given.get("expert_memory", "").lower() != "auto",
        "plan always shows what --expert_memory=auto would keep; --memory sets the machine's size",
    )
    require("profile" in given or "expert_memory" not in given, "--expert_memory needs --profile")
    require(
        "profile" not in given or given.keys() & {"expert_memory", "mesh"},
        "--profile needs --expert_memory or --mesh",
    )
    texts = {name: given.get(name, default) for name, default in _SIZES.items()}
    sizes = {
        name: parse_size(text, f"--{name}") for name, text in texts.items() if text is not None
    }
    for name in sizes.keys() - {"expert_memory"}:
        require(sizes[name], f"--{name} must be above 0")

    # These are slow, so only once the flags are good.
    from moe_jax.analysis.described import describe
    from moe_jax.analysis.fit import Machine, measure_memory_speed
    from moe_jax.analysis.plan import plan
    from moe_jax.offload.usage import read_usage
    from moe_jax.parallel.mesh import parse_mesh

    config, own_dtype, stored = describe(given.get("model"), fields)
    machine = Machine(
        sizes.pop("memory", 0) or memory_available(),
        sizes.pop("memory_speed", 0) or measure_memory_speed(),
        sizes["disk_speed"],
    )
    load = None
    if "profile" in given:
        load = read_usage(given["profile"], config.model.moe_layers, config.moe.num_experts)
    mesh = parse_mesh(given["mesh"]) if "mesh" in given else None
    dtype = given.get("dtype", None if stored else own_dtype)
    figures = plan(
        config, dtype, stored=stored, machine=machine, load=load, serving_mesh=mesh, **sizes
    )
    print(json.dumps(figures) if given.get("json") else _as_text(config, sizes, figures))
    return 0
