import jax.numpy as jnp
import pytest
from helpers import assert_close, layer_case, reference

import moe_jax
from moe_jax.errors import InputError
from moe_jax.kernels import backends


@pytest.fixture
def wrong_cpu_products(monkeypatch):
    monkeypatch.setattr("moe_jax.kernels.cpu.linear.products", lambda x, w: (x @ w[0].T + 1,))
    backends.kernels_failure.cache_clear()
    yield
    backends.kernels_failure.cache_clear()


def test_auto_is_the_cpu_kernels_where_they_work():
    assert backends.choose_backend("auto", jnp.float32) == "cpu"


@pytest.mark.usefixtures("wrong_cpu_products")
def test_auto_falls_back_to_xla_and_says_so(caplog):
    case = layer_case([[0, 1], [1, 2]], 4, 6, 3)
    assert_close(moe_jax.apply_experts(*case[:4]), reference(*case)[0])
    assert backends.choose_backend("auto", jnp.float32) == "xla"
    assert caplog.text.count("`auto` means `xla`: a test product came out wrong") == 1
    with pytest.raises(InputError, match="cpu backend does not work here"):
        moe_jax.apply_experts(*case[:4], backend="cpu")


def test_the_backend_reaches_every_module_of_a_loaded_model(model_folder):
    model = moe_jax.Generator(model_folder, backend="xla").model
    assert {(b.mixer.backend, b.ffn.config.backend) for b in model.blocks} == {("xla", "xla")}
