"""What a model costs to train and to serve, from its config alone. Sizes are bytes."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from moe_jax.analysis.fit import Machine, on_machine
from moe_jax.checkpoints.dtypes import (
    DTypes,
    dtype_name,
    held_in,
    is_low_precision,
    main_dtype,
)
from moe_jax.config import Config
from moe_jax.experts.forms import expert_form
from moe_jax.model import Transformer, count_parameters, model_shapes
from moe_jax.model.counts import expert_bytes, flops_per_token, state_values
from moe_jax.offload.loading import dense_shapes
from moe_jax.offload.residency import assign_tiers, count_slots
from moe_jax.parallel.exchange import rooms
from moe_jax.parallel.memory import bytes_per_device
from moe_jax.parallel.mesh import AXES, check_model_fits
from moe_jax.parallel.placement import device_loads, place_layers
from moe_jax.parallel.sharding import as_used, placed
from moe_jax.parameters import named_infos
from moe_jax.schema import Fields
from moe_jax.training.loss import LOGITS_AT_ONCE
from moe_jax.training.program import gradient_shapes, state_shapes
from moe_jax.trees import PyTree, count_bytes, named_leaves


def _device_tokens(config: Config) -> int:
    """How many tokens of a microbatch each device has."""
    rows = config.data.batch_size // (
        config.optimizer.microbatches * config.mesh.data * config.mesh.expert
    )
    return rows * config.data.seq_len


def _activation_bytes(config: Config) -> int:
    """An estimate of what the backward pass needs kept. Compilers differ in what they keep."""
    model = config.model
    moe = config.moe
    split = config.mesh.model
    size = jnp.dtype(model.dtype).itemsize
    heads = (model.num_heads + model.kv_heads) * model.head_size
    products = len(expert_form(moe).inputs)
    routed = moe.top_k * (products * moe.d_expert / split + model.d_model)
    sparse_block = (
        size * (routed + (products + 1) * moe.shared_width / split) + 16 * moe.num_experts
    )
    dense_block = size * (products + 1) * model.d_dense / split
    # The plan may be for another machine, so `auto` counts as fused only where any machine's is.
    is_fused = moe.backend == "cpu" or (model.dtype == "bfloat16" and moe.backend != "xla")
    scores = 0 if is_fused else 4 * config.data.seq_len * model.num_heads / split
    attention = 2 * scores + size * (4 * model.d_model + 2 * heads / split)
    layers = [
        attention + (dense_block if layer in model.dense_layers else sparse_block)
        for layer in range(model.num_layers)
    ]
    kept = size * model.d_model * len(layers) + max(layers) if model.remat else sum(layers)
    tokens = _device_tokens(config)
    logits = min(tokens * model.vocab_size / split, LOGITS_AT_ONCE)
    return round(tokens * (kept + 3 * scores) + 8 * logits)


def _frozen_base(config: Config, served: Transformer, mesh: AbstractMesh) -> Transformer | None:
    """LoRA's. Unless the config names its dtype, it is taken to be held as in serving."""
    tuned = config.finetune
    if not tuned.is_lora:
        return None
    base = served if tuned.base_dtype == "auto" else held_in(served, tuned.base_dtype)
    return placed(base, mesh, config.mesh.shard_over_data)


def _ring(devices: int) -> float:
    """The share of an array that each device sends to gather it. Summing it takes twice that."""
    return (devices - 1) / devices


def _traffic(config: Config, gradients: PyTree, gathers: int) -> dict[str, int]:
    """What each device sends in one training step, under even load."""
    model = config.model
    moe = config.moe
    mesh = config.mesh
    size = jnp.dtype(model.dtype).itemsize
    tokens = _device_tokens(config)
    forwards = 2 if model.remat else 1
    exchange = 0.0
    if mesh.expert > 1 and model.moe_layers:
        rows = (
            mesh.expert
            * rooms(tokens, moe.top_k, mesh.expert, moe.num_experts // mesh.expert)[0].tokens
        )
        # A token, its result and their gradients. With a token go its experts and gates.
        row = (forwards + 3) * size * model.d_model + (2 * forwards + 1) * 4 * moe.top_k
        exchange = len(model.moe_layers) * rows * row * _ring(mesh.expert)
    # Attention, the block and the gradients of the inputs to q, k, v and the block; and both ends.
    partial_sums = ((forwards + 5) * model.num_layers + 2) * tokens * model.d_model * size
    sums = 0.0
    infos = named_infos(gradients)
    for name, leaf in named_leaves(gradients).items():
        sharers = mesh.expert if infos[name].role == "expert" else 1
        copies = mesh.data * mesh.expert // sharers
        sums += 2 * _ring(copies) * 4 * leaf.size / (sharers * mesh.model)
    parts = {
        "expert_exchange": exchange,
        "model_axis": 2 * _ring(mesh.model) * partial_sums,
        "gradient_sums": sums,
        "weight_gathers": forwards * gathers,
    }
    return {name: round(value * config.optimizer.microbatches) for name, value in parts.items()}


def _tiers(config: Config, load: np.ndarray, budget: int, one_expert: int, devices: int) -> Fields:
    layers = config.model.moe_layers
    moe = config.moe
    tiers = assign_tiers(
        load, count_slots(budget, one_expert, len(layers), moe.num_experts, devices)
    )
    return {
        name: {
            "bytes": len(keys) * one_expert,
            "share_of_use": float(load.ravel()[keys].sum() / max(load.sum(), 1)),
            "experts": [
                [layers[key // moe.num_experts], key % moe.num_experts]
                for key in sorted(keys.tolist())
            ],
        }
        for name, keys in tiers._asdict().items()
    }


def _serving_bytes(served: Transformer, mesh: AbstractMesh, slots: int) -> int:
    """On each device in inference, where it holds that many experts."""
    return bytes_per_device(dense_shapes(served, mesh)) + slots * expert_bytes(served)


def _on_serving_mesh(served: Transformer, mesh: AbstractMesh, load: np.ndarray | None) -> Fields:
    """Where `--mesh` puts each expert, and what each device then holds."""
    layers = served.config.moe_layers
    placements = place_layers(len(layers), served.moe.num_experts, mesh.size, load)
    slots = sum(holds.shape[1] for holds in placements)
    by_layer = []
    for number, holds in enumerate(placements):
        own: Fields = {"layer": layers[number], "experts": [r[r >= 0].tolist() for r in holds]}
        if load is not None and load[number].any():
            own["share_of_use"] = (device_loads(holds, load[number]) / load[number].sum()).tolist()
        by_layer.append(own)
    return {
        "serving_bytes_per_device": _serving_bytes(served, mesh, slots),
        "placement": by_layer,
    }


def plan(
    config: Config,
    dtype: str | None,
    *,
    stored: DTypes | None = None,
    machine: Machine | None = None,
    device_memory: int = 80 * 10**9,
    disk_speed: int = 3 * 10**9,
    load: np.ndarray | None = None,
    expert_memory: int | None = None,
    serving_mesh: Mapping[str, int] | None = None,
) -> Fields:
    """The figures of `moe-jax plan --json`.

    Args:
        config: the model, the mesh and the batch.
        dtype: of the weights in serving, or None to keep them as they are `stored`.
        stored: what a quantised checkpoint has each weight in.
        machine: whose CPU might serve it.
        device_memory: of one device.
        disk_speed: bytes a second.
        load: [L, E] from a usage profile.
        expert_memory: a budget to divide the experts by, with that load.
        serving_mesh: the sizes of `expert` and `model` in inference.
    """
    check_model_fits(config)
    mesh = AbstractMesh(config.mesh.shape, AXES)
    model = config.model
    moe = config.moe
    state = state_shapes(config, mesh)
    gradients = gradient_shapes(config, state.model, mesh)
    whole = placed(model_shapes(model, moe), mesh, config.mesh.shard_over_data)
    served = held_in(whole, dtype and dtype_name(dtype), stored)
    if stored or not dtype:  # What is quantised may stay as it is.
        dtype = main_dtype(named_leaves(served).values())
    total, active = count_parameters(whole)
    flops = flops_per_token(whole, config.data.seq_len)
    frozen = _frozen_base(config, served, mesh)
    moments = [leaf for leaf in jax.tree.leaves(state.moments) if leaf.ndim]
    training = {
        "weights": bytes_per_device((state.model, frozen)),
        "gradients": bytes_per_device(gradients),
        "moments": bytes_per_device(moments),
        "activations": _activation_bytes(config),
    }
    kv = state_values(served)
    kv_size = 2 if is_low_precision(dtype) else 4
    experts = [layer.experts for layer in served.moe_layers.values()]
    one_expert = expert_bytes(served)
    figures: Fields = {
        "total_params": total,
        "active_params": active,
        "active_share": active / total,
        "expert_share": moe.top_k / moe.num_experts if experts else None,
        "flops_per_token": flops,
        "training_flops_per_token": (2 if config.finetune.is_lora else 3) * flops,
        "training_bytes_per_device": training | {"total": sum(training.values())},
        "traffic_bytes_per_step": _traffic(
            config,
            gradients,
            bytes_per_device(as_used((state.model, frozen), mesh)) - training["weights"],
        ),
        "dtype": dtype,
        "weight_bytes": count_bytes(served),
        "devices_for_weights": math.ceil(count_bytes(served) / device_memory),
        "serving_bytes_per_device": bytes_per_device(
            placed(served, mesh, config.mesh.shard_over_data)
        ),
        "kv_bytes_per_token": kv_size * kv.paged(1),
        "kv_bytes_per_token_on_cpu": 4 * kv.paged(1),
        "kv_window": kv.window,
        "kv_bytes_per_token_past_window": kv_size * kv.per_token,
        "kv_bytes_per_context": model.context and kv_size * kv.paged(model.context),
        "recurrent_bytes_per_sequence": 4 * kv.per_sequence,
        "bytes_outside_experts": count_bytes(served) - count_bytes(experts),
        "expert_bytes": one_expert,
        "expert_load_seconds": one_expert / disk_speed,
    }
    if machine:
        figures["on_cpu"] = on_machine(served, machine)
    served_on = AbstractMesh(tuple((serving_mesh or {}).get(axis, 1) for axis in AXES), AXES)
    if load is not None and expert_memory is not None:
        figures["tiers"] = _tiers(config, load, expert_memory, one_expert, served_on.size)
        if serving_mesh:
            slots = min(expert_memory // one_expert, math.ceil(load.size / served_on.size))
            figures["serving_bytes_per_device"] = _serving_bytes(served, served_on, slots)
    elif serving_mesh:
        figures |= _on_serving_mesh(served, served_on, load)
    figures["serving_mesh"] = dict((served_on if serving_mesh else mesh).shape)
    return figures
