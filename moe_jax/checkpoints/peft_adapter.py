"""Writes a LoRA run's adapters as a folder that PEFT loads."""

import collections
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_jax.checkpoints.adapted_step import AdaptedStep
from moe_jax.checkpoints.loading import planned
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.tables import Tensor
from moe_jax.errors import InputError, import_extra, require
from moe_jax.hub import split_revision
from moe_jax.parallel.sharding import NO_MESH
from moe_jax.parameters import named_infos
from moe_jax.trees import named_leaves


class _Part(NamedTuple):
    """One of our adapters, as a stack that has one entry unless it is of experts."""

    tensor: Tensor
    a: np.ndarray  # [E, rank, in]
    b: np.ndarray  # [E, out, rank]


def _joined(parts: list[_Part]) -> tuple[np.ndarray, np.ndarray]:
    """PEFT's A [E · rank, in] and B [out, rank · E], for matrices that share a tensor's rows.

    Their ranks add up, and each part of B is zero outside its own rows.
    """
    blocks = []
    for tensor, _, b in parts:
        rows = tensor.own_rows(b.shape[1])
        blocks.append(np.zeros((len(b), rows.total, b.shape[2]), np.float32))
        blocks[-1][:, rows.numbers] = b
    a = np.concatenate([part.a for part in parts], axis=1)
    b = np.concatenate(blocks, axis=2).transpose(1, 2, 0)
    return a.reshape(-1, a.shape[2]).copy(), b.reshape(len(b), -1).copy()


def write_adapter(run: AdaptedStep, folder: Path) -> None:
    base = run.base
    if not isinstance(base, Published):
        raise InputError(
            f"PEFT cannot load {base.name}, which {run.name} adapts; export it without --adapter"
        )
    shapes = planned(run, "float32", NO_MESH)
    infos = named_infos(shapes)
    likes = {name: leaf for name, leaf in named_leaves(shapes).items() if name in run.adapted}
    parts = collections.defaultdict(list)
    bare = set()  # Tensors that are not the weight of a linear module.
    inner = set()  # PEFT wraps a module once for each parameter, the experts' inputs first.
    for name, adapter in run.adapters(likes).items():
        tensor = base.tensor_in_memory(name)
        require(
            not (tensor.conversion or tensor.heads or "{expert}" in tensor.name),
            f"PEFT cannot adapt {tensor.name}; export the run without --adapter",
        )
        a, b = (np.asarray(own).reshape(-1, *own.shape[-2:]) for own in (adapter.a, adapter.b))
        is_router = infos[name].role == "router"
        parts[tensor.name].append(_Part(tensor, b.mT, a.mT) if is_router else _Part(tensor, a, b))
        if is_router or infos[name].role == "expert":
            bare.add(tensor.name)
        if infos[name].role == "expert" and infos[name].axes[-1] == "embed":
            inner.add(tensor.name)

    tensors = {}
    targets = {name: name if name in bare else name.removesuffix(".weight") for name in parts}
    for name, own in parts.items():
        module = name.rpartition(".")[0]
        wrapped = f"{module}.base_layer" if name in inner else module
        for letter, factor in zip("AB", _joined(own), strict=True):
            tensors[f"base_model.model.{wrapped}.lora_{letter}.weight"] = factor
    counts = {re.escape(targets[name]): len(own) for name, own in parts.items() if len(own) > 1}
    assert run.base_model
    base_name, revision = (
        split_revision(run.base_model.name) if base.commit else (run.base_model.name, None)
    )
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": run.finetune.rank,
        "lora_alpha": run.finetune.alpha,
        "target_modules": [targets[name] for name in parts if name not in bare],
        "target_parameters": sorted(bare) or None,
        "rank_pattern": {name: count * run.finetune.rank for name, count in counts.items()},
        "alpha_pattern": {name: count * run.finetune.alpha for name, count in counts.items()},
    }
    content = import_extra("safetensors.numpy", "hf").save(tensors, {"format": "pt"})
    (folder / "adapter_model.safetensors").write_bytes(content)
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2))
