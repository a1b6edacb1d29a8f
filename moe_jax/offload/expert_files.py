"""Files in which experts lie just as they are used, so that a cache can read them straight into
its pool: the checkpoint's own, or a copy."""

import contextlib
import fcntl
import itertools
import logging
import os
import shutil
import weakref
from collections.abc import Iterator

import jax

from moe_jax.checkpoints.pieces import Pieces, as_bytes, one_after_another
from moe_jax.checkpoints.sources import Stored
from moe_jax.derived import cache_root, deriving, name_for, stamps
from moe_jax.errors import InputError, require
from moe_jax.files import replacing
from moe_jax.locks import flock
from moe_jax.units import size_text

log = logging.getLogger(__name__)

COPY_VERSION = 2


class ExpertFiles:
    """The files from which the cache reads experts.

    An expert's *key* is its MoE layer's number · E + its own.

    Attributes:
        places: by key, of each expert's arrays. Call `fill` before reading them.
        likes: one expert of each MoE layer, as shapes.
    """

    def __init__(self, pieces: Pieces) -> None:
        checkpoint = pieces.checkpoint
        self._pieces = pieces
        self.likes = list(pieces.expert_likes.values())
        self._layers = checkpoint.model.moe_layers
        self._experts = range(checkpoint.moe.num_experts)
        self.places = [expert for layer in self._layers for expert in pieces.places(layer)]
        self._is_copy = len(self.places) < len(self._layers) * len(self._experts)
        if self._is_copy:
            self.places = list(self._places_in_copy())

    def _places_in_copy(self) -> Iterator[tuple[Stored, ...]]:
        checkpoint = self._pieces.checkpoint
        assert checkpoint.folder
        likes = self.likes
        dtypes = " ".join(sorted({matrix.dtype.name for like in likes for matrix in like.matrices}))
        folder = name_for(checkpoint.folder.resolve(), dtypes)
        files = stamps(file.resolve() for file in checkpoint.files)
        name = name_for(COPY_VERSION, files, jax.tree.leaves(likes))
        file = cache_root() / "experts" / folder / f"{name}.bin"
        offset = 0
        for like, _ in itertools.product(likes, self._experts):
            places = one_after_another(file, like, offset)
            offset = places[-1].end
            yield places

    def fill(self) -> None:
        """Writes the copy, if one is needed and is not there. It is kept while this object is."""
        if not self._is_copy:
            return
        last = self.places[-1][-1]
        with deriving(last.file.parent, "the copy of the experts"):
            if not last.file.exists() or last.file.stat().st_size != last.end:
                self._write(last)
            held = os.open(last.file, os.O_RDONLY)
            weakref.finalize(self, os.close, held)
            flock(held, fcntl.LOCK_SH)

    def _write(self, last: Stored) -> None:
        folder = last.file.parent
        size = size_text(last.end)
        for outdated in folder.glob("*.bin*"):
            with outdated.open("r+b") as file, contextlib.suppress(BlockingIOError):
                if flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB):  # No process is using it.
                    outdated.unlink()
        require(
            shutil.disk_usage(folder).free > last.end,
            f"{folder} has no room for {size} of experts; MOE_JAX_CACHE moves it",
        )
        log.info("Writing %s of experts to %s", size, folder)
        with replacing(last.file) as file:
            for layer in self._layers:
                file.writelines(map(as_bytes, self._pieces.experts(layer, self._experts)))

    def repair(self, key: int) -> None:
        """Copies one expert again. If the checkpoint is gone, the copy may still be sound."""
        if not self._is_copy:
            return
        layer, expert = divmod(key, len(self._experts))
        first = self.places[key][0]
        with contextlib.suppress(InputError, OSError), first.file.open("r+b") as file:
            (matrices,) = self._pieces.experts(self._layers[layer], [expert])
            file.seek(first.offset)
            file.write(as_bytes(matrices))
