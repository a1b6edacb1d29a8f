"""Meshes of accelerators that this machine need not have. Import it before JAX uses a device."""

import math
import os

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from moe_jax.parallel.mesh import AXES

# From NVIDIA's data sheet of the H100 SXM and its table of limits for compute capability 9.0.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 << 30,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": (1 << 31) - 1,
    "block_dim_limit_y": (1 << 16) - 1,
    "block_dim_limit_z": (1 << 16) - 1,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}
AUTO = (AxisType.Auto,) * len(AXES)


def h100_mesh(shape=(1, 1, 1)):
    """Programs on it go through XLA's GPU compiler down to machine code, but cannot run."""
    device = " ".join(f"{name}: {value}" for name, value in H100.items())
    description = (
        f'gpu_device_info {{{device}}} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H100 80GB HBM3" '
        "runtime_version {major: 13} dnn_version_info {major: 9 minor: 12}"
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{math.prod(shape)}"
    )
    return Mesh(np.reshape(topology.devices, shape), AXES, AUTO)


def tpu_mesh(shape=(1, 1, 1)):
    """Programs on it can be lowered, but not compiled."""
    return AbstractMesh(shape, AXES, AUTO, abstract_device=AbstractDevice("TPU v5", 1, "tpu"))


def tracing_for(mesh):
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
