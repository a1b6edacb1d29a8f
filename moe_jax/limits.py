"""The cores and memory that this process may use: the machine's, or less in a container or job."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

GPU_SHARE = "XLA_CLIENT_MEM_FRACTION"
_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_MEMORY_INFO = Path("/proc/meminfo")


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # Keys of memory.stat. These bytes are given up under pressure.


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ("active_file", "inactive_file")),
    _MemoryFiles(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:  # Not Linux, or the other version of cgroups.
        return []


def _numbers(*files: Path) -> list[int]:
    """Those that the files hold. No limit is written as `max` or -1, and gives none."""
    return [int(word) for file in files for word in _words(file) if word.isdecimal()]


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, whose limits also bind it, in version 1 or 2."""
    for line in _words(_MEMBERSHIP):
        fields = line.split(":", 2)
        if len(fields) < 3 or (fields[1] and controller not in fields[1].split(",")):
            continue
        group = Path(fields[2].lstrip("/"))
        yield from (_CGROUPS / fields[1] / level for level in (group, *group.parents))


def cpu_quota() -> int | None:
    """How many cores' time the process may use, rounded up. None if there is no quota."""
    quotas = []
    for group in _groups("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match _numbers(*(group / name for name in files)):
            case [quota, period]:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _memory_limits() -> Iterator[tuple[int, Path, _MemoryFiles]]:
    for group in _groups("memory"):
        for files in _MEMORY_FILES:
            for limit in _numbers(group / files.limit):
                yield limit, group, files


def memory_limit() -> int:
    """The most bytes that the process can have."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit for limit, _, _ in _memory_limits())])


def memory_left_in_container() -> float:
    """The bytes until the tightest limit of a cgroup is reached, or infinity."""
    left = math.inf
    for limit, group, files in _memory_limits():
        words = _words(group / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=True))
        page_cache = sum(int(statistics.get(key, 0)) for key in files.page_cache)
        left = min(left, limit - sum(_numbers(group / files.usage)) + page_cache)
    return left


def memory_available() -> float:
    """The bytes that the process can still take without swapping or passing a limit."""
    words = _words(_MEMORY_INFO)
    is_known = "MemAvailable:" in words  # It is on Linux.
    machine = (
        1024 * int(words[words.index("MemAvailable:") + 1]) if is_known else 0.7 * memory_limit()
    )
    return min(machine, memory_left_in_container())


def has_gpu_share() -> bool:
    """Whether JAX has been told how much of each GPU's memory to take, by either name."""
    return GPU_SHARE in os.environ or "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ


def take_most_of_each_gpu() -> None:
    """Raises JAX's share from 75%. This holds for the whole process, so only programs call it."""
    if not has_gpu_share():
        os.environ[GPU_SHARE] = "0.9"  # NCCL, cuDNN and compiled code need the rest.
