"""Makes an MoE layer of E experts smaller, by merging some and pruning others."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from moe_jax.checkpoints.pieces import expert_names
from moe_jax.experts import ExpertParams
from moe_jax.inference.blocks import Routed
from moe_jax.inference.engine import Parts
from moe_jax.inference.evaluation import Window, scored, scoring_engine, summarise
from moe_jax.inference.loading import Loaded
from moe_jax.inference.steering import Tables
from moe_jax.model import Transformer, model_shapes
from moe_jax.trees import named_leaves, with_leaves

# Over what output similarity each method merges two experts. It prunes the rest of the way.
METHODS = {"auto": 0.9, "prune": np.inf, "merge": -np.inf, "average": -np.inf}
_SAMPLE_TOKENS = 2048


class Calibration(NamedTuple):
    load: np.ndarray  # [L, E] how many tokens each expert got
    importance: np.ndarray  # [L, E] its gate × output norm, summed over them
    inputs: np.ndarray  # [L, N, D] of an even sample of tokens, in random order


def calibrate(model: Transformer, windows: list[Window], length: int) -> Calibration:
    load, importance = np.zeros((2, len(model.moe_layers), model.moe.num_experts))
    share = _SAMPLE_TOKENS / sum(len(window.tokens) for window in windows)
    rng, inputs = np.random.default_rng(0), []

    def observe(parts: Parts, layers: list[Routed]) -> None:
        count = max(part.stop for part in parts.values())
        for number, layer in enumerate(layers):
            experts, gates, norms = (np.asarray(a)[:count] for a in (*layer[:2], layer.norms))
            np.add.at(load[number], experts, 1)
            np.add.at(importance[number], experts, gates * norms)
        sampled = np.flatnonzero(rng.random(count) < share)
        inputs.append(np.stack([np.asarray(layer.inputs, "f")[sampled] for layer in layers]))

    summarise(
        scored(scoring_engine(Loaded(model), length, observe, Tables.neutral(model)), windows)
    )
    return Calibration(load, importance, rng.permutation(np.concatenate(inputs, 1), axis=1))


def choose_stand_ins(
    importance: np.ndarray, similarity: np.ndarray, keep: int, merges_over: float
) -> np.ndarray:
    """[E] for each expert: itself if it stays, the one that it is merged into, or else -1.

    The most similar groups merge first, as long as their least similar members are over the limit.
    """
    stand_ins, importance, alike = np.arange(len(importance)), importance.copy(), similarity.copy()
    np.fill_diagonal(alike, -np.inf)
    while len(set(stand_ins)) > keep and alike.max() > merges_over:
        pair = np.unravel_index(alike.argmax(), alike.shape)
        lesser, greater = sorted(pair, key=lambda expert: importance[expert])
        stand_ins[stand_ins == lesser] = greater
        importance[greater] += importance[lesser]
        alike[greater] = alike[:, greater] = np.minimum(alike[greater], alike[lesser])
        alike[lesser] = alike[:, lesser] = -np.inf
    kept = sorted(set(stand_ins), key=lambda expert: -importance[expert])[:keep]
    return np.where(np.isin(stand_ins, kept), stand_ins, -1)


def aligned(expert: Any, onto: Any) -> Any:
    """The same function, with hidden units in the order and signs that best match another's.

    A unit's up and down can change sign together, and its gate cannot.
    """
    gates, rest = onto.gate @ expert.gate.T, onto.up @ expert.up.T + onto.down.T @ expert.down
    rows, order = linear_sum_assignment(gates + np.abs(rest), maximize=True)
    signs = np.where(rest[rows, order] < 0, np.float32(-1), 1)
    return ExpertParams(
        expert.gate[order], expert.up[order] * signs[:, None], expert.down[:, order] * signs
    )


def _merged(stacks: list[np.ndarray], leader: int, shares: np.ndarray, aligns: bool) -> Any:
    def expert(number: int) -> Any:
        return ExpertParams._make(stack[number].astype(np.float32) for stack in stacks)

    total = [shares[leader] * matrix for matrix in expert(leader)]
    for member in set(np.flatnonzero(shares).tolist()) - {leader}:
        matrices = aligned(expert(member), expert(leader)) if aligns else expert(member)
        total = [
            part + shares[member] * matrix for part, matrix in zip(total, matrices, strict=True)
        ]
    return [matrix.astype(stacks[0].dtype) for matrix in total]


def compressed(
    model: Transformer, stand_ins: np.ndarray, load: np.ndarray, aligns: bool
) -> Transformer:
    """The model that stand-ins [L, E] give. Experts and router columns merge by their load."""
    leaves = named_leaves(model)
    for layer, targets, use in zip(model.moe_layers, stand_ins, load, strict=True):
        kept = np.unique(targets[targets >= 0])
        shares = (targets == kept[:, None]) * (use + 1)
        shares = (shares / shares.sum(1, keepdims=True)).astype(np.float32)
        stacks = [np.asarray(leaves[name]) for name in expert_names(layer)]
        experts = [_merged(stacks, *pair, aligns) for pair in zip(kept, shares, strict=True)]
        leaves |= zip(expert_names(layer), map(np.stack, zip(*experts, strict=True)), strict=True)
        router = f"blocks.{layer}.ffn.router.weight"
        leaves[router] = np.asarray(leaves[router]) @ shares.T
    moe = dataclasses.replace(model.moe, num_experts=len(kept), learn_noise=False)
    shapes = model_shapes(model.config, moe)
    return with_leaves(shapes, jax.device_put([leaves[name] for name in named_leaves(shapes)]))
