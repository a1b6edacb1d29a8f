"""Sizes in bytes, as people write them."""

import re

from moe_jax.errors import InputError


def parse_size(text: str, name: str) -> int:
    """Such as 600MB or 1.5GiB. An MB is 10⁶ bytes and an MiB 2²⁰."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *(?:([kmgt])(i?))?b?(?:/s)?", text.strip().lower())
    if not match or (text.strip().isdecimal() and int(text) < 10_000):  # 24 may mean 24GB.
        raise InputError(f"{name} must be a size such as 600MB or 2GiB, got {text!r}")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def size_text(size: float) -> str:
    power = min(max(0, (len(str(int(size))) - 1) // 3), 5)
    return f"{size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
