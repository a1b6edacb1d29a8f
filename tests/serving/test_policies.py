"""QoS, rate limits and the config file, which need no model."""

import types

import pynvml
import pytest
from helpers import tiny_config

from moe_jax.errors import InputError
from moe_jax.operations.qos import QoS
from moe_jax.operations.sensors import default_sensors, gpu_sensors, host_sensors
from moe_jax.operations.settings import QoSSettings, read_settings
from moe_jax.operations.tenants import Tenants


def run_qos(readings, seconds, **settings):
    """k after each second, where `readings(second, k)` is what the sensors say."""
    ks = [8]
    qos = QoS(QoSSettings(**settings), 8, lambda: readings(len(ks), ks[-1]), lambda: len(ks))
    for _ in range(seconds):
        qos.tick(0)
        ks.append(qos.k)
    return ks


@pytest.mark.parametrize("signal", [{"memory": 0.86}, {"temperature": 81}, {"pcie": 0.91}])
def test_k_steps_down_to_the_floor_and_back(signal):
    ks = run_qos(lambda second, _: signal if second <= 20 else {}, 70, min_k=5)
    assert ks[:8] == [8, 7, 7, 6, 6, 5, 5, 5]
    assert [ks[second] for second in (34, 35, 50, 65, 70)] == [5, 6, 7, 8, 8]
    assert set(run_qos(lambda *_: signal, 30)) == {8}


def test_k_does_not_flap():
    around_the_limit = run_qos(lambda second, _: {"temperature": 79 + second % 3}, 600, min_k=6)
    assert around_the_limit == sorted(around_the_limit, reverse=True)
    # Here the lower k is just what ends the overload, so each step up brings it back.
    ks = run_qos(lambda _, k: {"pcie": 1.0 if k > 6 else 0.1}, 1000, min_k=4)
    assert [second for second in range(1, 1000) if ks[second] > ks[second - 1]] == [
        18, 49, 110, 231, 472, 953,
    ]  # fmt: skip


def test_a_request_gets_the_lowest_k_that_applies():
    qos = QoS(QoSSettings(k_by_length={100: 6, 1000: 4}), 8, dict, lambda: 0)
    asked = [(99, None), (100, None), (5000, 7), (5000, 2)]
    assert [qos.k_for(*pair) for pair in asked] == [8, 6, 4, 2]


def test_the_sensors(monkeypatch):
    assert 0 < host_sensors()()["memory"] < 1
    answers = {
        "Init": lambda: None,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetTemperature": lambda handle, _: 70 + handle,
        "DeviceGetMaxPcieLinkGeneration": lambda _: 4,
        "DeviceGetMaxPcieLinkWidth": lambda _: 16,
        "DeviceGetPcieThroughput": lambda *_: 15_750_000,  # Half of 31.5 GB/s.
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    stats = {
        "bytes_in_use": 99,
        "bytes_limit": 100,
    }  # All taken at the start, which is no pressure.
    read = gpu_sensors(types.SimpleNamespace(local_hardware_id=1, memory_stats=lambda: stats))
    assert read() == pytest.approx({"temperature": 75, "pcie": 0.5}, 1e-3)


def tenants_of(tmp_path, text, clock=lambda: 0):
    (tmp_path / "server.toml").write_text(text)
    config = tiny_config()
    return Tenants(
        read_settings(tmp_path / "server.toml"), ["own"], config.model, config.moe, clock
    )


def test_a_rate_allows_a_minutes_worth_at_once(tmp_path):
    times = iter([0, 0, 0, 0, 20, 30, 900, 900, 900])
    tenants = tenants_of(
        tmp_path, "tenants.a = {keys=['s'], requests_per_minute=2}", times.__next__
    )
    waits = [tenants.wait_for_turn(tenants.find("s")) for _ in range(8)]
    assert waits == pytest.approx([0, 0, 30, 10, 0, 0, 0, 30])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[qos]\nmin_kk = 2", "qos.min_kk is no field; did you mean min_k"),
        ("[qos]\nmemory = 85", "qos.memory must be above 0 and at most 1"),
        ("[admin]\ntoken = secret", "as TOML"),
        ("[admin]\ntoken = 'a secret'", "without spaces"),
        ("[admin]\ntoken = 'own'", "must not be an API key too"),
        ("[rollout]\nstages = [0.5]", "end at 1"),
        ("tenants.a.keys = ['secret']\ntenants.b.keys = ['secret']", "a and b share a key"),
        ("tenants.a = {keys=['secret'], reserved=8}", "from 0 to 7"),
        ("tenants.a = {keys=['secret'], reserved={3=1}}", "names layer 3"),
        ("tenants.a = {keys=['secret'], reserved=1, barred=[1]}", "its own expert"),
        ("tenants.a = {keys=['secret'], barred=[0,1,2,3,4,5,6]}", "fewer than k"),
    ],
)
def test_a_bad_config_names_its_cause_and_no_key(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        tenants_of(tmp_path, text)
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


def test_a_gpus_memory_is_pressure_only_once_the_kv_cache_fills(monkeypatch):
    full = {"bytes_in_use": 99, "bytes_limit": 100}
    gpu = types.SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: full)
    monkeypatch.setattr("jax.local_devices", lambda: [gpu])
    idle, busy = (default_sensors(lambda use=use: use) for use in (0, 0.95))
    ks = run_qos(lambda second, _: idle() if second < 20 else busy(), 40, min_k=4)
    assert (ks[19], ks[39]) == (8, 4)
