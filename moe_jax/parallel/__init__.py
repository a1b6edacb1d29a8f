"""The data × expert × model mesh, where arrays live on it, and the exchange of tokens."""

from moe_jax.parallel.layer import apply_experts_sharded
from moe_jax.parallel.mesh import make_mesh
from moe_jax.parallel.sharding import gathered, parameter_shardings

__all__ = ["apply_experts_sharded", "gathered", "make_mesh", "parameter_shardings"]
