"""Direct storage, with stand-ins for kvikio and CuPy that keep "GPU memory" in NumPy."""

import contextlib
import importlib.machinery
import logging
import os
import sys
import types
from concurrent.futures import Future

import numpy as np
import pytest
from helpers import random_model

import moe_jax


class DeviceMemory(np.ndarray):
    def get(self):
        return np.array(self)


@pytest.fixture
def kvikio(monkeypatch):
    module = types.ModuleType("kvikio")
    module.__spec__ = importlib.machinery.ModuleSpec("kvikio", None)
    module.reads = 0
    module.spoil = lambda memory: None

    @contextlib.contextmanager
    def open_file(name, flags):
        def pread(buf, size, file_offset):
            module.reads += 1
            future = Future()
            future.set_result(os.preadv(file.fileno(), [buf[:size].data], file_offset))
            module.spoil(buf)
            return types.SimpleNamespace(get=future.result)

        with open(name, f"{flags}b") as file:
            yield types.SimpleNamespace(pread=pread)

    module.CuFile = open_file
    cupy = types.SimpleNamespace(
        empty=lambda size, dtype: np.full(size, 0xFF, dtype).view(DeviceMemory),
        cuda=types.SimpleNamespace(Device=lambda number: contextlib.nullcontext()),
    )
    monkeypatch.setitem(sys.modules, "kvikio", module)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr("moe_jax.offload.direct._is_gpu", lambda device: True)
    return module


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    moe_jax.export(random_model({"moe.d_expert": 96}), folder)
    return folder


def answer(folder, **options):
    return moe_jax.Generator(folder, backend="xla", **options).generate(["the cat"], max_tokens=9)


def flip_last_byte(memory):
    memory[-1] ^= 1


def refuse(memory):
    raise RuntimeError("cuFile error: no driver")


@pytest.mark.skipif(sys.platform != "linux", reason="kvikio is for Linux")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [(None, "straight into GPU"), (flip_last_byte, "came out wrong"), (refuse, "no driver")],
)
def test_reads_are_direct_only_if_the_first_one_is_right(folder, kvikio, caplog, spoil, message):
    kvikio.spoil = spoil or kvikio.spoil
    with caplog.at_level(logging.INFO, "moe_jax"):
        assert answer(folder, expert_memory="450kB") == answer(folder)
    assert message in caplog.text
    assert (kvikio.reads > 9) == (spoil is None)
