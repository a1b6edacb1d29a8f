"""Makes an MoE layer of E experts smaller, by merging some and pruning others."""

import copy
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment

from moe_jax.config import MoEConfig
from moe_jax.data.windows import Window
from moe_jax.errors import require
from moe_jax.experts import Expert, ExpertParams
from moe_jax.experts.forms import OUTPUT, bias_name
from moe_jax.inference.engine import Parts
from moe_jax.inference.evaluation import scored, scoring_engine, summarise
from moe_jax.inference.steering import neutral_tables
from moe_jax.model import MoE, Router, Transformer, model_shapes
from moe_jax.offload.loading import Loaded
from moe_jax.routing import Routing
from moe_jax.trees import named_leaves, with_leaves

_SAMPLE_VALUES = 1 << 29
_RIDGE = 2.0
_ENOUGH_ROWS = 2000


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
    tokens = sum(len(window.tokens) for window in windows)
    share = _SAMPLE_VALUES / (len(load) * model.config.d_model * tokens)
    rng = np.random.default_rng(0)
    inputs: list[np.ndarray] = []

    def observe(parts: Parts, records: list[Routing]) -> None:
        count = max(part.stop for part in parts.values())
        for number, record in enumerate(records):
            assert record.computed
            experts, gates, norms = (np.asarray(array)[:count] for array in record.computed)
            used = experts >= 0
            np.add.at(load[number], experts[used], 1)
            np.add.at(importance[number], experts[used], (np.abs(gates) * norms)[used])
        sampled = np.flatnonzero(rng.random(count) < share)
        by_layer = [np.asarray(record.inputs)[sampled] for record in records]
        inputs.append(np.stack(by_layer).astype(jnp.bfloat16))

    engine = scoring_engine(Loaded(model), length, observe, neutral_tables(model))
    summarise(scored(engine, windows))
    return Calibration(load, importance, rng.permutation(np.concatenate(inputs, 1), axis=1))


def choose_stand_ins(
    importance: np.ndarray, similarity: np.ndarray, keep: int, merges_over: float
) -> np.ndarray:
    """[E] for each expert: itself if it stays, the one that it is merged into, or else -1.

    The most similar groups merge first, as long as their least similar members are over the limit.
    """
    stand_ins = np.arange(len(importance))
    importance = importance.copy()
    alike = similarity.copy()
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


def aligned(expert: ExpertParams, onto: ExpertParams) -> ExpertParams:
    """The same function, with its hidden units in the order that best matches another expert's.

    In a gated form, a unit's up and down can also change sign together.
    """
    axes = expert.form.axes
    by_unit = {name: own.index("hidden") for name, own in axes.items() if "hidden" in own}
    form = expert.form
    # A subclass with another activation or with biases inherits the attribute, but not the fact.
    owner = next(kind for kind in type(form).__mro__ if "flippable" in vars(kind))
    holds = type(form).activation is getattr(owner, "activation", None) and not form.has_biases
    flippable = form.flippable if holds else ()

    def units(params: ExpertParams, name: str) -> np.ndarray:
        array = np.moveaxis(np.asarray(params.arrays[name]), by_unit[name], 0)
        return array.reshape(len(array), -1)

    matches = {name: units(onto, name) @ units(expert, name).T for name in by_unit}
    fixed = sum(match for name, match in matches.items() if name not in flippable)
    signed = sum((matches[name] for name in flippable), np.zeros_like(matches[OUTPUT]))
    rows, order = linear_sum_assignment(fixed + np.abs(signed), maximize=True)
    signs = np.where(signed[rows, order] < 0, np.float32(-1), 1)
    arrays = {name: np.take(expert.arrays[name], order, axis) for name, axis in by_unit.items()}
    for name in flippable:
        arrays[name] *= np.expand_dims(signs, 1 - by_unit[name])
    return expert.replace(**arrays)


def _merged(stacks: ExpertParams, leader: int, shares: np.ndarray, aligns: bool) -> ExpertParams:
    def expert(number: int) -> ExpertParams:
        return jax.tree.map(lambda stack: stack[number].astype(np.float32), stacks)

    members = np.flatnonzero(shares).tolist()
    each = [expert(member) for member in members]
    if aligns:
        first = expert(leader)
        each = [
            own if m == leader else aligned(own, first)
            for m, own in zip(members, each, strict=True)
        ]

    def mean(stack: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        return np.tensordot(shares[members], arrays, 1).astype(stack.dtype)

    return jax.tree.map(mean, stacks, *each)


def _merged_router(router: Router, smaller: Router, shares: np.ndarray) -> Router:
    """An axis is one of experts if it is shorter in the `smaller` router. Those are averaged."""
    old = named_leaves(router)
    merged = []
    for name, wanted in named_leaves(smaller).items():
        array = np.asarray(old[name])
        for axis in np.flatnonzero(np.not_equal(array.shape, wanted.shape)):
            is_float = jnp.issubdtype(array.dtype, jnp.floating)
            require(is_float, f"the router's {name} has integers, which cannot be averaged")
            require(
                (wanted.shape[axis], array.shape[axis]) == shares.shape,
                f"the router's {name} has no axis of one value for each expert, so it cannot merge",
            )
            array = np.moveaxis(np.tensordot(shares, array, (1, axis)), 0, axis)
        merged.append(array)
    return with_leaves(smaller, merged)


def compressed(
    model: Transformer, stand_ins: np.ndarray, load: np.ndarray, aligns: bool
) -> Transformer:
    """The model that stand-ins [L, E] give. Experts and their logits are merged by load."""
    keep = len(np.unique(stand_ins[0][stand_ins[0] >= 0]))
    smaller = model_shapes(model.config, smaller_config(model.moe, keep))
    leaves = named_leaves(model)
    for (number, layer), targets, use in zip(
        model.moe_layers.items(), stand_ins, load, strict=True
    ):
        kept = np.unique(targets[targets >= 0])
        shares = (targets == kept[:, None]) * (use + 1)
        shares = (shares / shares.sum(1, keepdims=True)).astype(np.float32)
        stacks = jax.device_get(layer.experts.params)
        experts = [_merged(stacks, *pair, aligns) for pair in zip(kept, shares, strict=True)]
        parts = {
            "experts": jax.tree.map(lambda *arrays: np.stack(arrays), *experts),
            "router": _merged_router(layer.router, smaller.moe_layers[number].router, shares),
        }
        leaves |= named_leaves({"blocks": {number: {"ffn": parts}}})
    return with_leaves(smaller, jax.device_put([leaves[name] for name in named_leaves(smaller)]))


def _hidden(experts: ExpertParams, expert: int, x: np.ndarray) -> np.ndarray:
    """[N, F] one expert's hidden values."""
    form = experts.form
    products = [x @ experts.arrays[name][expert].astype(np.float32).T for name in form.inputs]
    if form.has_biases:
        for product, name in zip(products, form.inputs, strict=True):
            product += experts.arrays[bias_name(name)][expert]
    # Padded to a power of two, or each number of rows would be compiled anew.
    padding = ((0, (1 << len(x).bit_length()) - len(x)), (0, 0))
    return np.asarray(_activation(form, *(np.pad(p, padding) for p in products)))[: len(x)]


@functools.partial(jax.jit, static_argnums=0)
def _activation(form: Expert, *products: jax.Array) -> jax.Array:
    return form.activation(*products)


def _without_output_norm(layer: MoE) -> MoE:
    """So that its output is linear in the experts' down matrices."""
    linear = copy.copy(layer)
    linear.expert_output_norm = None
    return linear


def refit(layer: MoE, original: MoE, x: np.ndarray) -> None:
    """Corrects each expert's down matrix in turn, by ridge regression on its own tokens among
    x [N, D], for what the layer's output still lacks of the original's."""
    y, routing = _without_output_norm(layer).forward(jnp.asarray(x))
    residual = np.array(_without_output_norm(original)(jnp.asarray(x)) - y)
    x = np.asarray(layer.expert_inputs(jnp.asarray(x)))
    experts = np.asarray(routing.experts)
    gates = np.asarray(routing.gates)
    weights = jax.device_get(layer.experts.params)
    down = np.array(weights.down)
    for expert in np.unique(experts[experts >= 0]):
        rows, slots = np.nonzero(experts == expert)
        hidden = _hidden(weights, expert, x[rows]) * gates[rows, slots, None]
        # Few rows would be overfitted, so they move it less.
        ridge = _RIDGE * np.square(hidden).sum(0).mean() * max(1, _ENOUGH_ROWS / len(rows))
        if ridge > 0:
            # NumPy's solver, as SciPy's has threads of its own that would fight with NumPy's.
            gram = hidden.T @ hidden + np.diag(np.full(hidden.shape[1], ridge, np.float32))
            change = (np.linalg.inv(gram) @ (hidden.T @ residual[rows])).T
            residual[rows] -= hidden @ change.T
            down[expert] = down[expert].astype(np.float32) + change
    layer.experts.down.set_value(jnp.asarray(down))
