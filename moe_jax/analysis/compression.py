"""Makes an MoE layer of E experts smaller, by merging some and pruning others."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

from moe_jax.checkpoints.pieces import expert_names
from moe_jax.config import MoEConfig
from moe_jax.data.windows import Window
from moe_jax.errors import require
from moe_jax.experts import ExpertParams
from moe_jax.inference.blocks import Routed
from moe_jax.inference.engine import Parts
from moe_jax.inference.evaluation import scored, scoring_engine, summarise
from moe_jax.inference.loading import Loaded
from moe_jax.inference.steering import Tables
from moe_jax.model import MoE, Transformer, model_shapes
from moe_jax.trees import named_leaves, with_leaves

_SAMPLE_VALUES = 1 << 29
_RIDGE, _ENOUGH_ROWS = 2.0, 2000


class Method(NamedTuple):
    merges_over: float  # An output similarity. The rest of the way is pruned.
    aligns: bool = True
    refits: bool = False


METHODS = {
    "auto": Method(0.9, refits=True),
    "prune": Method(np.inf),
    "merge": Method(-np.inf),
    "average": Method(-np.inf, aligns=False),
}


class Calibration(NamedTuple):
    load: np.ndarray  # [L, E] how many tokens each expert got
    importance: np.ndarray  # [L, E] its gate × output norm, summed over them
    inputs: np.ndarray  # [L, N, D] in bfloat16, of a sample of up to 1 GB, in random order


def calibrate(model: Transformer, windows: list[Window], length: int) -> Calibration:
    load, importance = np.zeros((2, len(model.moe_layers), model.moe.num_experts))
    share = _SAMPLE_VALUES / (
        len(load) * model.config.d_model * sum(len(w.tokens) for w in windows)
    )
    rng, inputs = np.random.default_rng(0), []

    def observe(parts: Parts, layers: list[Routed]) -> None:
        count = max(part.stop for part in parts.values())
        for number, layer in enumerate(layers):
            experts, gates, norms = (np.asarray(a)[:count] for a in (*layer[:2], layer.norms))
            np.add.at(load[number], experts, 1)
            np.add.at(importance[number], experts, gates * norms)
        sampled = np.flatnonzero(rng.random(count) < share)
        inputs.append(
            np.stack([np.asarray(layer.inputs)[sampled] for layer in layers]).astype(jnp.bfloat16)
        )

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


def choose_within_groups(
    importance: np.ndarray, similarity: np.ndarray, keep: int, merges_over: float, groups: int
) -> np.ndarray:
    """As `choose_stand_ins`, but each group of neighbouring experts keeps an equal number."""
    stand_ins = []
    for members in np.split(np.arange(len(importance)), groups):
        alike = similarity[np.ix_(members, members)]
        own = choose_stand_ins(importance[members], alike, keep // groups, merges_over)
        stand_ins.append(np.where(own < 0, -1, members[own]))
    return np.concatenate(stand_ins)


def smaller_config(moe: MoEConfig, keep: int) -> MoEConfig:
    """Refuses a number of experts that the router could not choose from."""
    groups = moe.num_groups
    fewest = groups * max(
        -(-moe.top_k // moe.top_groups), moe.scored_per_group if groups > 1 else 1
    )
    least = f"k = {moe.top_k}" if groups == 1 else f"{fewest}, in steps of its {groups} groups,"
    require(
        keep in range(fewest, moe.num_experts, groups),
        f"keep_experts must be from {least} to under the model's {moe.num_experts}",
    )
    return dataclasses.replace(moe, num_experts=keep, learn_noise=False)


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
        for name in (f"blocks.{layer}.ffn.router.{part}" for part in ("weight", "bias")):
            if name in leaves:
                leaves[name] = np.asarray(leaves[name]) @ shares.T
    shapes = model_shapes(model.config, smaller_config(model.moe, len(kept)))
    return with_leaves(shapes, jax.device_put([leaves[name] for name in named_leaves(shapes)]))


def refit(layer: MoE, original: MoE, x: np.ndarray) -> None:
    """Corrects each expert's down matrix in turn, by ridge regression on its own tokens among
    x [N, D], for what the layer's output still lacks of the original's."""
    y, routing = layer.forward(jnp.asarray(x))
    lacking = np.array(original(jnp.asarray(x)) - y)
    experts, gates = np.asarray(routing.experts), np.asarray(routing.gates)
    gate, up, down = map(np.array, layer.experts.params)
    for expert in np.unique(experts):
        rows, slots = np.nonzero(experts == expert)
        before, beside = (x[rows] @ w[expert].astype(np.float32).T for w in (gate, up))
        hidden = before * expit(before) * beside * gates[rows, slots, None]
        # Few rows would be learned by heart, so they move it less.
        ridge = _RIDGE * np.square(hidden).sum(0).mean() * max(1, _ENOUGH_ROWS / len(rows))
        if ridge > 0:
            # NumPy's solver, as SciPy's has threads of its own that would fight with NumPy's.
            gram = hidden.T @ hidden + np.diag(np.full(hidden.shape[1], ridge, np.float32))
            change = (np.linalg.inv(gram) @ (hidden.T @ lacking[rows])).T
            lacking[rows] -= hidden @ change.T
            down[expert] = down[expert].astype(np.float32) + change
    layer.experts.down.set_value(jnp.asarray(down))
