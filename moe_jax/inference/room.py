"""How many pages and slots an engine has for its sequences' state."""

from typing import NamedTuple

import jax.numpy as jnp

from moe_jax.errors import require
from moe_jax.inference.pool import pages_for
from moe_jax.inference.recurrent_slots import RecurrentSlots
from moe_jax.inference.window_pages import WindowPages, pages_in_step
from moe_jax.model import Transformer
from moe_jax.model.counts import state_values
from moe_jax.model.mixers import PAGE_SIZE, Room
from moe_jax.offload.budget import SLOTS_PER_SEQUENCE


def room_for(model: Transformer, pages: int, max_batch: int, chunk: int, caches: bool) -> Room:
    """With all that so many sequences can use beside those pages. A prefix cache `caches` as many
    windows and recurrent states again as there are sequences."""
    values = state_values(model)
    window_pages = 0
    if values.window:
        windows = max_batch * (2 if caches else 1)
        window_pages = min(pages, windows * pages_in_step(values.window, 1) + pages_for(chunk))
    slots = max_batch * (SLOTS_PER_SEQUENCE if caches else 2) if values.per_sequence else 0
    return Room(pages, window_pages, slots)


class PageBytes(NamedTuple):
    """Of one page in all the layers without a window, and in all those with one."""

    full: int
    windowed: int

    def of(self, room: Room) -> int:
        return room.pages * self.full + room.window_pages * self.windowed


def page_bytes(model: Transformer) -> PageBytes:
    values = state_values(model)
    size = PAGE_SIZE * jnp.dtype(model.config.dtype).itemsize
    return PageBytes(size * values.per_token, size * values.per_token_in_window)


def within_memory(model: Transformer, wanted: Room, kv_bytes: int) -> Room:
    """As many of those pages as fit. If both kinds run short, each gets about half of the bytes."""
    full, windowed = page_bytes(model)
    both = full + windowed
    require(kv_bytes >= both, f"--kv_memory must be at least {both} bytes, for {PAGE_SIZE} tokens")
    window_pages = 0
    if window := state_values(model).window:
        least = pages_in_step(window, PAGE_SIZE + 1)
        share = max(kv_bytes // 2, kv_bytes - wanted.pages * full) // windowed
        window_pages = min(wanted.window_pages, max(least, share), kv_bytes // both)
        if window_pages < min(least, wanted.window_pages):  # No sequence then leaves its window.
            return wanted._replace(pages=window_pages, window_pages=window_pages)
    pages = (kv_bytes - window_pages * windowed) // full if full else wanted.pages
    return wanted._replace(pages=min(wanted.pages, pages), window_pages=window_pages)


def window_pages_in(room: Room, model: Transformer, chunk: int) -> WindowPages | None:
    window = state_values(model).window
    if not window:
        return None
    if room.window_pages < room.pages:  # One sequence's step must fit.
        chunk = min(chunk, (room.window_pages - 1) * PAGE_SIZE - window + 1)
    return WindowPages(room.window_pages, window, chunk)


def slots_in(room: Room) -> RecurrentSlots | None:
    return RecurrentSlots(room.slots) if room.slots else None
