"""The scheduler alone, with a stand-in for the model that only counts tokens."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax.config import Sampling
from moe_jax.inference.block_manager import BlockManager
from moe_jax.inference.pool import pages_for
from moe_jax.inference.recurrent_slots import RecurrentSlots
from moe_jax.inference.scheduler import Scheduler
from moe_jax.inference.sequence import Sequence
from moe_jax.inference.window_pages import WindowPages
from moe_jax.model.mixers import PAGE_SIZE

WINDOW = 100


class Simulation:
    def __init__(self, pages, max_batch, prefix_cache=False, windows=None, slots=None):
        self.pages = pages
        self.blocks = BlockManager(pages, self.copy_page if prefix_cache else None, windows, slots)
        self.in_windows = np.zeros((windows.pool.size if windows else 0, PAGE_SIZE), np.int64)
        self.in_slots = {-1: 0}
        self.scheduler = Scheduler(self.blocks, max_batch, pages * PAGE_SIZE, 256, 32)
        self.computed = 0
        # For each place in each page, a hash of all that its keys and values depend on.
        self.written = np.zeros((pages, PAGE_SIZE), np.int64)

    def copy_page(self, source, target):
        self.written[target] = self.written[source]

    def add(self, prompt, max_tokens, group, **options):
        tokens = [0] * prompt if isinstance(prompt, int) else prompt
        sequence = Sequence(tokens, Sampling(max_tokens=max_tokens), group=group, **options)
        self.scheduler.add(sequence)
        return sequence

    def _compute(self, sequence, pages, count):
        cached = sequence.cached
        expected = []
        for token in sequence.tokens[: cached + count]:
            expected.append(hash((sequence.tenant, expected[-1] if expected else 0, token)))
        found = self.written[pages[: pages_for(cached)]].ravel()[:cached]
        assert found.tolist() == expected[:cached]
        for position in range(cached, cached + count):
            self.written[pages[position // PAGE_SIZE], position % PAGE_SIZE] = expected[position]
        if self.blocks.windows:
            own = self.scheduler.window_table()[self.scheduler.running[sequence].row]
            for position in range(max(0, cached - WINDOW + 1), cached + count):
                place = own[position // PAGE_SIZE], position % PAGE_SIZE
                assert place[0] >= 0
                assert position >= cached or self.in_windows[place] == expected[position]
                self.in_windows[place] = expected[position]
        if self.blocks.slots:
            source, target = self.blocks.slots.of(sequence)
            assert self.in_slots[source] == [0, *expected][cached]
            self.in_slots[target] = expected[-1]

    def step(self):
        parts = self.scheduler.schedule()
        table = self.scheduler.page_table()
        assert parts
        for sequence, part in parts.items():
            pages = table[self.scheduler.running[sequence].row]
            count = part.stop - part.start
            assert -1 not in pages[: pages_for(sequence.cached + count)]
            self._compute(sequence, pages, count)
            self.blocks.advance(sequence, count)
            self.computed += count
            if sequence.cached == len(sequence.tokens):
                sequence.tokens.append(sequence.group if isinstance(sequence.group, int) else 0)
            if len(sequence.tokens) == sequence.prompt_length + sequence.sampling.max_tokens:
                self.scheduler.remove(sequence)

    def finish(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()


REQUESTS = st.tuples(
    st.integers(1, 380), st.integers(1, 380), st.integers(0, 3), st.integers(0, 150)
)


@settings(max_examples=60)
@given(st.lists(REQUESTS, min_size=1, max_size=8), st.integers(6, 12), st.integers(1, 4))
def test_all_finish_on_their_own_pages_without_thrashing(requests, pages, max_batch):
    simulation = Simulation(pages, max_batch)
    sequences = []
    for prompt_length, max_tokens, group, pause in requests:
        sequences.append(simulation.add(prompt_length, max_tokens, group))
        for _ in range(pause):
            if simulation.scheduler.running or simulation.scheduler.waiting:
                simulation.step()
    simulation.finish()
    assert [len(s.generated) for s in sequences] == [request[1] for request in requests]
    assert simulation.blocks.available_pages == pages
    assert simulation.computed < 3 * sum(len(sequence.tokens) for sequence in sequences)


# Each prompt is so many 0s, then so many of one other token; then max_tokens, the tenant, a pause.
SIMILAR_REQUESTS = st.tuples(
    st.sampled_from([1, 100, 127, 128, 129, 256, 300]),
    st.integers(0, 140),
    st.integers(0, 2),
    st.integers(1, 140),
    st.integers(0, 1),
    st.sampled_from([0, 0, 1, 3, 60]),
)


@settings(max_examples=80)
@given(st.lists(SIMILAR_REQUESTS, min_size=2, max_size=8), st.integers(5, 14), st.integers(1, 4))
def test_shared_and_copied_pages_hold_what_a_sequence_would_compute(requests, pages, max_batch):
    simulation = Simulation(pages, max_batch, prefix_cache=True)
    for common, own, token, max_tokens, tenant, pause in requests:
        simulation.add([0] * common + [token] * own, max_tokens, token, tenant=tenant)
        for _ in range(pause):
            if simulation.scheduler.running or simulation.scheduler.waiting:
                simulation.step()
    simulation.finish()
    assert simulation.blocks.available_pages == pages


def test_choices_of_one_prompt_prefill_it_once_and_hold_it_once():
    simulation = Simulation(pages=8 + 8, max_batch=8, prefix_cache=True)
    choices = [simulation.add(1000, 10, "request") for _ in range(8)]
    most = 0
    while simulation.scheduler.running or simulation.scheduler.waiting:
        simulation.step()
        most = max(most, len(simulation.scheduler.running))
    assert (simulation.computed, most) == (999 + 8 * 10, 8)
    assert sorted(choice.reused for choice in choices) == [0] + [999] * 7


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(pages=6, max_batch=1, prefix_cache=True)

    def reused(token, length):
        sequence = simulation.add([token] * length, 1, token)
        simulation.finish()
        return sequence.reused

    assert [reused(1, 380), reused(2, 250), reused(3, 250)] == [0, 0, 0]
    assert reused(1, 257) == 256


def test_a_large_max_tokens_reserves_nothing():
    simulation = Simulation(pages=256, max_batch=4)
    simulation.add(10, 32_000, "endless")
    simulation.step()
    short = simulation.add(10, 1, "short")
    simulation.step()
    assert (len(short.generated), simulation.blocks.available_pages) == (1, 255)


def test_a_batch_full_of_endless_requests_gives_a_newcomer_a_turn():
    simulation = Simulation(pages=256, max_batch=2)
    for client in range(2):
        simulation.add(2000, 10_000, client)
    while simulation.computed < 4100:
        simulation.step()
    simulation.computed = 0
    short = simulation.add(10, 1, "short")
    for _ in range(258):
        simulation.step()
    assert len(short.generated) == 1
    assert simulation.computed < 2 * 258 + 30  # The one that gave way kept its pages.


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 700), st.integers(1, 150), st.integers(0, 2)), max_size=8),
    st.integers(3, 9),
    st.integers(1, 4),
    st.sampled_from(["windows", "slots", "both"]),
)
def test_windows_and_recurrent_states_hold_what_their_tokens_need(requests, pages, max_batch, kind):
    chunk = (pages - 1) * PAGE_SIZE - WINDOW + 1
    windows = WindowPages(pages, WINDOW, chunk) if kind != "slots" else None
    slots = RecurrentSlots(2 * max_batch + pages % 2) if kind != "windows" else None
    simulation = Simulation(12, max_batch, True, windows, slots)
    sequences = []
    for prompt, max_tokens, group in requests:
        sequences.append(simulation.add([0] * prompt + [group] * 9, max_tokens, group))
        simulation.step()
    simulation.finish()
    assert [len(own.generated) for own in sequences] == [request[1] for request in requests]
    assert all(own.pool.available == own.pool.size for own in (windows, slots) if own)
