"""Finds the experts in which another checkpoint differs, and copies them to the server's state."""

import hashlib
import re
from pathlib import Path

import jax

from moe_jax.checkpoints.hf_config import effective_settings
from moe_jax.checkpoints.loading import open_checkpoint
from moe_jax.checkpoints.pieces import Pieces, as_bytes
from moe_jax.errors import InputError, require
from moe_jax.experts import ExpertParams
from moe_jax.files import is_gguf, replacing
from moe_jax.kernels.conversion import converted
from moe_jax.offload.store import ExpertStore
from moe_jax.trees import map_leaves

_ORIGINAL = "original-"
EXPERT_FILE = re.compile(rf"expert-({_ORIGINAL})?[0-9a-f]{{32}}\.bin")


def _name(content: bytes, original: bool) -> str:
    digest = hashlib.sha256(content).hexdigest()[:32]
    return f"expert-{_ORIGINAL if original else ''}{digest}.bin"


def write_expert(folder: Path, content: bytes, original: bool) -> str:
    """Returns the file's name."""
    name = _name(content, original)
    with replacing(folder / name) as file:
        file.write(content)
    return name


def as_candidate(store: ExpertStore, expert: ExpertParams) -> ExpertParams:
    """An expert as a layer of one, of the same shapes for all layers so that nothing recompiles."""
    if len(store.pieces.distinct_expert_likes) > 1:
        expert = map_leaves(lambda weight: converted(weight, "float32"), expert)
    return jax.tree.map(lambda array: array[None], expert)


def is_original(name: str) -> bool:
    """Whether a file has what the checkpoint has, and so only undoes an earlier rollout."""
    return _ORIGINAL in name


def is_whole(file: Path) -> bool:
    return file.is_file() and _name(file.read_bytes(), is_original(file.name)) == file.name


def is_in_checkpoint(store: ExpertStore, key: int, file: Path) -> bool:
    """Whether the checkpoint's own expert is the one in a file."""
    return as_bytes(store.read_original(key)) == file.read_bytes()


def _check_the_rest(served: Pieces, new: Pieces) -> None:
    for name in served.dense_names:
        ours, theirs = (as_bytes(pieces.weights([name])) for pieces in (served, new))
        require(
            ours == theirs,
            f"a rollout changes only experts, and {new.checkpoint.name} has another {name}",
        )


def copy_changed_experts(store: ExpertStore, source: str, folder: Path) -> list[tuple[int, str]]:
    """Each one's key and file name. It only reads the store, so it may run beside the engine."""
    is_there = Path(source).is_dir() or (is_gguf(source) and Path(source).is_file())
    require(Path(source).is_absolute() and is_there, f"the server sees no folder {source}")
    candidate = open_checkpoint(source)
    require(candidate.model.moe_layers, f"{source} is a dense model, so it has no experts")
    served = store.pieces
    _, count = store.shape
    ours, theirs = (effective_settings(c.model, c.moe) for c in (served.checkpoint, candidate))
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise InputError(f"{source} has {name}={theirs.get(name)}, not {ours.get(name)}")
    new = Pieces(candidate, like=served.model)
    _check_the_rest(served, new)
    changed = []
    for number, layer in enumerate(store.layers):
        pairs = zip(*(pieces.experts(layer, range(count)) for pieces in (served, new)), strict=True)
        for key, (original, matrices) in enumerate(pairs, number * count):
            content = as_bytes(matrices)
            if content != as_bytes(store.read(key) if key in store.versions else original):
                changed.append((key, write_expert(folder, content, content == as_bytes(original))))
    require(changed, f"{source} has the very experts that are being served")
    return changed
