"""The few shapes that a step is padded to, each of which is compiled once."""

from typing import NamedTuple

from moe_jax.inference.pool import pages_for
from moe_jax.inference.programs import SCORED_AT_ONCE
from moe_jax.inference.scheduler import Parts
from moe_jax.kernels.backends import target_platform
from moe_jax.offload.budget import LONG_CHUNK
from moe_jax.offload.cache import ExpertCache

_PREFILL_SIZES = (16, 64, 256, 512, 2048)  # Padding costs time too.
_TABLE_WIDTHS = (16, 64, 256)


class Budget(NamedTuple):
    """How many tokens a step may take."""

    chunk: int
    shared_chunk: int  # Of prefill, while clients are waiting for the tokens of other sequences.


def device_budget(max_batch: int = 0, experts: ExpertCache | None = None) -> Budget:
    """A CPU's step takes longer with every token. An accelerator needs hundreds for each expert
    before its arithmetic takes longer than reading the weights. So does a CPU that reads them from
    disk."""
    if target_platform() == "cpu":
        reads_disk = experts is not None and not experts.holds_all
        return Budget(LONG_CHUNK, 256) if reads_disk else Budget(512, 32)
    return Budget(8192, max(256, 512 - max_batch))  # With the tokens of decode, it fills a shape.


def padded_count(count: int) -> int:
    return 1 if count == 1 else max(4, 1 << (count - 1).bit_length())


class Shapes:
    """Chooses each step's number of tokens, and the width of its page table.

    Args:
        max_batch: how many sequences run at once.
        chunk: the most tokens in a step.
        max_pages: of one sequence.
        trims_table: whether attention's work follows the table's width.

    Attributes:
        counts: numbers of sequences that between them take every shape of decode.
        sizes: all numbers of tokens.
        scoring_sizes: those of a step that scores a prompt.
        widths: all widths of the page table.
    """

    def __init__(self, max_batch: int, chunk: int, max_pages: int, trims_table: bool) -> None:
        self.chunk = max(chunk, 2 * max_batch)
        decode_sizes = {padded_count(count + 1) for count in range(max_batch)}
        self.counts = sorted({min(max_batch, size) for size in decode_sizes})
        self._prefill_sizes = [size for size in _PREFILL_SIZES if size < self.chunk] + [self.chunk]
        self.sizes = sorted({*decode_sizes, *self._prefill_sizes})
        least = min(self.chunk, SCORED_AT_ONCE)
        self.scoring_sizes = [size for size in self._prefill_sizes if size >= least]
        narrower = _TABLE_WIDTHS if trims_table else ()
        self.widths = [width for width in narrower if 2 * width <= max_pages] + [max_pages]

    def size_for(self, parts: Parts) -> int:
        if not any(sequence.is_prefilling for sequence in parts):
            return padded_count(len(parts))
        scores = any(sequence.scores_prompt for sequence in parts)
        sizes = self.scoring_sizes if scores else self._prefill_sizes
        count = max(part.stop for part in parts.values())
        return next(size for size in sizes if size >= count)

    def width_for(self, parts: Parts) -> int:
        longest = max(sequence.cached + part.stop - part.start for sequence, part in parts.items())
        return next(width for width in self.widths if width >= pages_for(longest))
