"""One short answer through all of the inference kernels. `scripts/arm` runs it under emulation."""

import pytest
from helpers import random_model

import moe_jax


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_the_kernels_generate_what_xla_does(dtype):
    model = random_model({"model.num_layers": 1})
    generators = (moe_jax.Generator(model, dtype, backend=name) for name in ("cpu", "xla"))
    ours, expected = (own.generate(["the cat"], max_tokens=6) for own in generators)
    assert ours == expected
