"""A container's limits, from files laid out as Linux's cgroups of version 1 and 2."""

import jax
import pytest
from corpora import write

from moe_jax import limits
from moe_jax.errors import InputError
from moe_jax.kernels.cpu.team import count_threads
from moe_jax.operations.sensors import host_sensors
from moe_jax.parallel.memory import check_fits

GB = 10**9
CGROUPS = {
    "v2, set on a parent": {
        "self": "0::/job/task\n",
        "job/cpu.max": "150000 100000\n",
        "job/task/cpu.max": "max 100000\n",
        "job/memory.max": f"{9 * GB}\n",
        "job/task/memory.max": "max\n",
        "job/memory.current": f"{9 * GB}\n",
        "job/memory.stat": f"anon 5\nactive_file {GB // 20}\ninactive_file {GB // 20}\n",
    },
    "v1, mounted at the container's own group": {
        "self": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "150000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": f"{9 * GB}\n",
        "memory/memory.usage_in_bytes": f"{9 * GB}\n",
        "memory/memory.stat": f"total_active_file 0\ntotal_inactive_file {GB // 10}\n",
    },
}


@pytest.fixture
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": GB // 10, "SC_PAGE_SIZE": 4096}.get)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)


@pytest.mark.usefixtures("large_host")
@pytest.mark.parametrize("layout", CGROUPS)
def test_threads_the_fit_check_and_qos_follow_the_container(tmp_path, layout):
    device = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    weights = jax.ShapeDtypeStruct((10, GB), "int8", sharding=device)
    assert count_threads() == 64
    check_fits(weights, "for its weights")

    write(tmp_path, CGROUPS[layout])
    assert count_threads() == 2
    with pytest.raises(InputError, match=r"10\.0 GB for its weights"):
        check_fits(weights, "for its weights")
    assert limits.memory_left_in_container() == GB // 10
    assert host_sensors()()["memory"] > 0.95
