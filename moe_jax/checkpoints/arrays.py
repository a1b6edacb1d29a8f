"""Orbax checkpoints, one folder per step. A folder gets its name only once it is whole."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from moe_jax.checkpoints.checksums import verify_checksums, write_checksums
from moe_jax.errors import InputError, RunError
from moe_jax.parallel import hosts
from moe_jax.trees import PyTree, named_leaves, with_leaves

if TYPE_CHECKING:
    from orbax.checkpoint import AsyncCheckpointer, PyTreeCheckpointHandler

_SAVE_SECONDS = 24 * 3600  # Orbax's own limit is too short for a large model on a slow disk.

# Parts of our parameters' names, and what they were in checkpoints of format 1.
_FORMAT_1_NAMES = {".mixer.": ".attention.", ".mixer_norm.": ".attention_norm."}


def _renamed(name: str, parts: Iterable[tuple[str, str]]) -> str:
    for old, new in parts:
        name = name.replace(old, new)
    return name


def _handler() -> PyTreeCheckpointHandler:
    import orbax.checkpoint as ocp  # Slow, and a published model does not need it.

    # With OCDBT, Orbax writes an unreadable checkpoint, in silence, under a path like `lr[3]/`.
    return ocp.PyTreeCheckpointHandler(use_ocdbt=False)


def _cause(error: Exception) -> str:
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    text = str(error)
    known = (
        "No space left on device",
        "Disk quota exceeded",
        "File too large",
        "Permission denied",
    )
    return next((cause for cause in known if cause in text), hosts.explain(error))


class Checkpoints:
    has_checksums = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def latest(self) -> int:
        """The newest saved step, or 0."""
        return max(self.steps(), default=0)

    def _is_format_1(self, step: int) -> bool:
        return "model.blocks.0.attention_norm.scale" in self.stored_names(step)

    def stored_names(self, step: int) -> list[str]:
        return [path.name for path in (self.folder / str(step)).glob("*/")]

    def names(self, step: int) -> list[str]:
        """Of the arrays in a checkpoint, as they are called now."""
        parts = _FORMAT_1_NAMES.items() if self._is_format_1(step) else {}.items()
        stored = self.stored_names(step)
        return [_renamed(name, ((old, new) for new, old in parts)) for name in stored]

    def begin_save(self, step: int, tree: PyTree, keep: int) -> Saving:
        """Returns once the arrays have been copied, so that they may then be consumed."""
        return Saving(self, step, tree, keep)

    def save(self, step: int, tree: PyTree, keep: int) -> None:
        """Writes a checkpoint, and only then deletes all but the newest `keep`."""
        self.begin_save(step, tree, keep).finish()

    def restore[Tree](self, step: int, like: Tree) -> Tree:
        """Reads the leaves that `like` has, with its shapes, dtypes and shardings."""
        import orbax.checkpoint as ocp

        wanted = named_leaves(like)
        if self._is_format_1(step):
            wanted = {_renamed(k, _FORMAT_1_NAMES.items()): leaf for k, leaf in wanted.items()}
        options = ocp.checkpoint_utils.construct_restore_args(wanted)
        request = ocp.args.PyTreeRestore(wanted, options, partial_restore=True)
        path = self.folder / str(step)
        try:
            with hosts.together():
                if self.has_checksums:
                    verify_checksums(path, wanted)
            with contextlib.closing(ocp.Checkpointer(_handler())) as reader:
                found = reader.restore(path, request)
            missing = [name for name in wanted if not isinstance(found.get(name), jax.Array)]
            if missing:
                raise ValueError(f"it lacks {missing[0]}")
        except Exception as error:
            has_older = step != self.steps()[0]
            advice = ". If it is damaged, remove it to use the one before" if has_older else ""
            raise InputError(
                f"cannot read the checkpoint {path}: {_cause(error)}{advice}"
            ) from None
        return with_leaves(like, [found[name] for name in wanted])

    def while_unfinished(self, step: int) -> Path:
        return self.folder / f"{step}.unfinished"

    def publish(self, step: int, keep: int) -> None:
        """Gives a whole checkpoint its name, and only then deletes the oldest ones."""
        self.while_unfinished(step).rename(self.folder / str(step))
        for old in self.steps()[:-keep]:
            (self.folder / str(old)).rename(self.folder / f"{old}.deleted")
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        if not hosts.is_leader():
            return
        for pattern in ("*.orbax-checkpoint-tmp*", "*.unfinished", "*.deleted"):
            for path in self.folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)


class Saving:
    """A checkpoint that is being written in the background.

    All processes must make it together, and finish it together.
    """

    def __init__(self, checkpoints: Checkpoints, step: int, tree: PyTree, keep: int) -> None:
        import orbax.checkpoint as ocp

        self._checkpoints = checkpoints
        self._step = step
        self._keep = keep
        self._unfinished = checkpoints.while_unfinished(step)
        with hosts.together():
            checkpoints.remove_unfinished()
        with self._naming_the_cause():
            writer = ocp.AsyncCheckpointer(_handler(), timeout_secs=_SAVE_SECONDS)
            writer.save(self._unfinished, named_leaves(tree))
        thread = ThreadPoolExecutor(1)
        self._written = thread.submit(self._complete, writer)
        thread.shutdown(wait=False)

    def _complete(self, writer: AsyncCheckpointer) -> None:
        with contextlib.closing(writer):
            writer.wait_until_finished()
        if self._checkpoints.has_checksums:
            write_checksums(self._unfinished)
        if jax.process_count() == 1:  # There is no other to wait for.
            self._checkpoints.publish(self._step, self._keep)

    @contextlib.contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports system errors under several types.
            with contextlib.suppress(RunError, InputError):  # A bucket may be out of reach.
                self._checkpoints.remove_unfinished()
            folder = self._checkpoints.folder
            raise RunError(f"cannot save step {self._step} in {folder}: {_cause(error)}") from None

    @property
    def is_writing(self) -> bool:
        return not self._written.done()

    @property
    def has_failed(self) -> bool:
        return self._written.done() and self._written.exception() is not None

    def finish(self) -> None:
        """Waits until the checkpoint is whole."""
        with self._naming_the_cause():
            # If this one has failed, the others may be waiting for it inside Orbax.
            self._written.result()
            if jax.process_count() > 1:
                hosts.meet()
                with hosts.together():
                    if hosts.is_leader():
                        self._checkpoints.publish(self._step, self._keep)
