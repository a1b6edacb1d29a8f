"""One short answer through all of the inference kernels. `scripts/arm` runs it under emulation."""

import numpy as np
import pytest
from helpers import random_model

import moe_jax


@pytest.mark.parametrize(("dtype", "margin"), [("bfloat16", 1e-4), ("int8", 0.1), ("int4", 0.1)])
def test_the_kernels_generate_what_xla_finds_best(dtype, margin):
    """Quantised activations may tip a near tie."""
    model = random_model({"model.num_layers": 1})
    (answer,) = moe_jax.Generator(model, dtype, backend="cpu").generate(["the cat"], max_tokens=6)
    tokens = [*b"the cat", *answer.tokens]
    logits = np.asarray(moe_jax.load(model, dtype, backend="xla")([tokens]).logits[0, -7:-1])
    np.testing.assert_allclose(logits[range(6), answer.tokens], logits.max(1), 0, margin)
