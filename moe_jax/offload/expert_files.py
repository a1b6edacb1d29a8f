"""Files in which experts lie just as they are used, so that a cache can read them straight into
its pool: the checkpoint's own, or a copy."""

import contextlib
import fcntl
import logging
import os
import shutil
import weakref

from moe_jax.checkpoints.pieces import Pieces, one_after_another
from moe_jax.checkpoints.tensors import Stored
from moe_jax.derived import cache_root, deriving, name_for, stamps
from moe_jax.errors import InputError, require
from moe_jax.files import replacing
from moe_jax.locks import flock
from moe_jax.trees import count_bytes
from moe_jax.units import size_text

log = logging.getLogger(__name__)

COPY_VERSION = 1


class ExpertFiles:
    """The files from which the cache reads experts.

    An expert's *key* is its MoE layer's number · E + its own.

    Attributes:
        places: by key, of each expert's arrays. Call `fill` before reading them.
    """

    def __init__(self, pieces: Pieces) -> None:
        checkpoint = pieces.checkpoint
        self._pieces = pieces
        self._layers = checkpoint.model.moe_layers
        self._experts = range(checkpoint.moe.num_experts)
        self.places = [expert for layer in self._layers for expert in pieces.places(layer)]
        like = pieces.expert_like
        dtypes = {tuple(stored.dtype for stored in expert) for expert in self.places}
        self._is_copy = dtypes != {tuple(array.dtype for array in like)}
        if self._is_copy:
            assert checkpoint.folder
            folder = name_for(checkpoint.folder.resolve(), pieces.dtype.name)
            name = name_for(COPY_VERSION, stamps(file.resolve() for file in checkpoint.files))
            file = cache_root() / "experts" / folder / f"{name}.bin"
            size = count_bytes(like)
            count = len(self._layers) * len(self._experts)
            self.places = [one_after_another(file, like, key * size) for key in range(count)]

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
        log.info("Writing %s of %s experts to %s", size, self._pieces.dtype, folder)
        with replacing(last.file) as file:
            for layer in self._layers:
                for matrices in self._pieces.experts(layer, self._experts):
                    file.writelines(matrix.tobytes() for matrix in matrices)

    def repair(self, key: int) -> None:
        """Copies one expert again. If the checkpoint is gone, the copy may still be sound."""
        if not self._is_copy:
            return
        layer, expert = divmod(key, len(self._experts))
        first = self.places[key][0]
        with contextlib.suppress(InputError, OSError), first.file.open("r+b") as file:
            (matrices,) = self._pieces.experts(self._layers[layer], [expert])
            file.seek(first.offset)
            file.writelines(matrix.tobytes() for matrix in matrices)
