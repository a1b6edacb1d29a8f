"""Finds or makes files in which experts lie just as they are used, so that a cache can read them
straight into its pool."""

import hashlib
import logging
import shutil
from pathlib import Path

from moe_jax.checkpoints.pieces import Pieces, one_after_another
from moe_jax.checkpoints.published import Published
from moe_jax.checkpoints.tensors import Stored
from moe_jax.config import require
from moe_jax.errors import RunError, first_line
from moe_jax.files import cache_root, locked, replacing
from moe_jax.units import size_text

log = logging.getLogger(__name__)

COPY_VERSION = 1


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


def _copy_file(pieces: Pieces) -> Path:
    """It has a folder for each checkpoint and dtype, and another name once the checkpoint has
    changed."""
    files = [path.resolve() for path in pieces.checkpoint.files]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    folder = _hash(pieces.checkpoint.folder.resolve(), pieces.dtype.name)
    return cache_root() / "experts" / folder / f"{_hash(COPY_VERSION, stamps)}.bin"


def expert_places(pieces: Pieces) -> list[tuple[Stored, ...]]:
    """Each expert's gate, up and down, layer by layer: in the checkpoint if it has them in the
    planned dtype, and otherwise in the copy that `fill_places` makes."""
    checkpoint, like = pieces.checkpoint, pieces.expert_like
    layers, count = checkpoint.model.moe_layers, checkpoint.moe.num_experts
    if isinstance(checkpoint, Published):
        places = [pieces.places(layer, expert) for layer in layers for expert in range(count)]
        if all(matrix.dtype == pieces.dtype for expert in places for matrix in expert):
            return places
    file = _copy_file(pieces)
    size = one_after_another(file, like)[-1].end
    return [one_after_another(file, like, key * size) for key in range(len(layers) * count)]


def _write(pieces: Pieces, file: Path, size: int) -> None:
    for outdated in file.parent.glob("*.bin*"):
        outdated.unlink()
    require(
        shutil.disk_usage(file.parent).free > size,
        f"{file.parent} has no room for {size_text(size)} of experts; set MOE_JAX_CACHE",
    )
    log.info("Writing %s of %s experts to %s", size_text(size), pieces.dtype, file.parent)
    with replacing(file) as out:
        for layer in pieces.checkpoint.model.moe_layers:
            for matrices in pieces.experts(layer, range(pieces.checkpoint.moe.num_experts)):
                out.writelines(matrix.tobytes() for matrix in matrices)


def fill_places(pieces: Pieces, places: list[tuple[Stored, ...]]) -> None:
    """Writes the copy, if `places` are in one that is not there yet."""
    file, size = places[-1][-1].file, places[-1][-1].end
    if file in pieces.checkpoint.files:
        return
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # The model may be private.
        with locked(file.parent / "lock", lambda: log.info("Waiting for a copy of the experts")):
            if not file.exists() or file.stat().st_size != size:
                _write(pieces, file, size)
    except OSError as error:
        raise RunError(
            f"cannot copy the experts to {file.parent} (MOE_JAX_CACHE): {first_line(error)}"
        ) from None
