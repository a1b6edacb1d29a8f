"""The scheduler alone, with a stand-in for the model that only counts tokens."""

from hypothesis import given, settings
from hypothesis import strategies as st

from moe_jax.config import Sampling
from moe_jax.inference.block_manager import BlockManager, pages_for
from moe_jax.inference.scheduler import Scheduler
from moe_jax.inference.sequence import Sequence
from moe_jax.model.mixers import PAGE_SIZE


class Simulation:
    def __init__(self, pages, max_batch):
        self.pages = pages
        self.blocks = BlockManager(pages)
        self.scheduler = Scheduler(self.blocks, max_batch, pages * PAGE_SIZE, 256, 32)
        self.computed = 0
        self.written = {}  # By page, whose keys and values it holds.

    def add(self, prompt_length, max_tokens, group):
        sequence = Sequence([0] * prompt_length, Sampling(max_tokens=max_tokens), group=group)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        parts = self.scheduler.schedule()
        table = self.scheduler.page_table()
        assert parts
        for sequence, part in parts.items():
            pages = table[self.scheduler.running[sequence].row]
            assert all(self.written[p] is sequence for p in pages[: pages_for(sequence.cached)])
            sequence.cached += part.stop - part.start
            self.computed += part.stop - part.start
            self.written |= dict.fromkeys(pages[: pages_for(sequence.cached)], sequence)
            assert -1 not in self.written
            if sequence.cached == len(sequence.tokens):
                sequence.tokens.append(0)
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
    assert simulation.blocks.free_pages == pages
    assert simulation.computed < 3 * sum(len(sequence.tokens) for sequence in sequences)


def test_a_large_max_tokens_reserves_nothing():
    simulation = Simulation(pages=256, max_batch=4)
    simulation.add(10, 32_000, "endless")
    simulation.step()
    short = simulation.add(10, 1, "short")
    simulation.step()
    assert (len(short.generated), simulation.blocks.free_pages) == (1, 255)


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
