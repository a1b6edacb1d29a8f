"""A kernel is compiled again if its cached copy is damaged or cannot be written."""

import errno

import numba
import pytest

from moe_jax.kernels.cpu.runtime import compile_to_c


def doubled(number):
    return 2 * number


def compiled():
    return compile_to_c.__wrapped__(doubled, numba.int64(numba.int64))


@pytest.fixture(autouse=True)
def cache_in(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_an_emptied_file_is_written_again(tmp_path, suffix):
    compiled()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    assert compiled().ctypes(4) == 8
    assert compiled().cache_hits == 1


def test_a_full_disk_costs_only_the_cache(monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._open_for_write", fail)
    assert compiled().ctypes(4) == 8
    assert "No space left on device" in caplog.text
