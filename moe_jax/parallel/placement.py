"""Which devices hold each expert in inference. A *slot* is room for one expert of one layer."""

import math

import numpy as np

SPARE_SHARE = 0.25  # Given a profile, a layer has this many more slots than experts.


def _copies(load: np.ndarray, slots: int, devices: int) -> np.ndarray:
    """[E] Each spare slot goes to the expert whose copies are then the busiest."""
    copies = np.ones(len(load), int)
    for _ in range(slots - len(load)):
        copies[np.where(copies < devices, load / copies, -1).argmax()] += 1
    return copies


def _pack(load: np.ndarray, devices: int, per_device: int) -> np.ndarray:
    """Replicas form a chain around the devices, each expert beginning where the last one ended, so
    that tokens can be shifted from any device to any other. The other experts follow, the busiest
    first, each to the least loaded device that has room."""
    copies = _copies(load, devices * per_device, devices)
    holds = np.full((devices, per_device), -1)
    totals = np.zeros(devices)
    chain_end = 0
    for expert in np.lexsort((-load / copies, copies == 1)):
        used = (holds >= 0).sum(1)
        is_replicated = copies[expert] > 1
        order = np.roll(range(devices), -chain_end) if is_replicated else np.lexsort((used, totals))
        chosen = order[used[order] < per_device][: copies[expert]]
        chain_end = chosen[-1]
        for device in chosen:
            holds[device, used[device]] = expert
            totals[device] += load[expert] / copies[expert]
    return holds


def place_experts(num_experts: int, devices: int, load: np.ndarray | None = None) -> np.ndarray:
    """[devices, slots] the expert in each slot, or -1.

    Given a layer's load [E], hot experts get replicas, and all are spread by load. Otherwise the
    experts are dealt out in turn.
    """
    if load is None:
        holds = np.arange(math.ceil(num_experts / devices) * devices).reshape(-1, devices).T
        return np.where(holds < num_experts, holds, -1)
    per_device = min(num_experts, math.ceil((1 + SPARE_SHARE) * num_experts / devices))
    return _pack(load, devices, per_device)


def place_layers(
    layers: int, num_experts: int, devices: int, load: np.ndarray | None
) -> list[np.ndarray]:
    """`place_experts` for each MoE layer, with a profile's load [L, E] or none."""
    loads = [None] * layers if load is None else load
    return [place_experts(num_experts, devices, own) for own in loads]


def slots_of(holds: np.ndarray, num_experts: int) -> np.ndarray:
    """[E, devices] each expert's slot on each device, numbered across all devices, or -1."""
    devices, _ = holds.shape
    slots = np.full((num_experts, devices), -1, np.int32)
    device, place = np.nonzero(holds >= 0)
    slots[holds[device, place], device] = np.ravel_multi_index((device, place), holds.shape)
    return slots


def device_loads(holds: np.ndarray, load: np.ndarray) -> np.ndarray:
    """[devices] of a layer's load [E], if each expert's replicas share its tokens evenly."""
    is_held = slots_of(holds, len(load)) >= 0
    return (load / is_held.sum(1)) @ is_held
