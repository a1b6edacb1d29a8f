"""A run's folder: its config, checkpoints and logs, and who may continue it."""

import contextlib
import fnmatch
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_jax.checkpoints.arrays import Checkpoints
from moe_jax.config import Config
from moe_jax.errors import Busy, InputError, first_line
from moe_jax.files import RUN_LOCK, locked, replacing
from moe_jax.int8 import converted, held_as, is_int8
from moe_jax.model import Transformer
from moe_jax.schema import flatten
from moe_jax.trees import named_leaves, with_leaves

RUN_VERSION = 1
VERSION_KEY = "moe_jax_run_version"

# Fields that change how a run is carried out or reported, but not what it computes.
_FREE_FIELDS = (
    *("steps", "log_every", "eval_every", "eval_batches", "checkpoint_every", "keep_checkpoints"),
    *("mesh.*", "model.remat", "moe.backend", "optimizer.max_skipped_steps"),
)
# Fields that matter only through the tokens they give, so that a corpus may move.
_CORPUS_FIELDS = ("data.path", "data.text_field", "data.exclude", "data.tokenizer")


def changed_settings(old: dict[str, Any], new: dict[str, Any], same_text: bool) -> list[str]:
    """In words, the differences between two sets of fields that change what a run computes."""
    free = _FREE_FIELDS + (_CORPUS_FIELDS if same_text else ())
    # Most other changes would follow from another init_from.
    names = ["init_from"] if old["init_from"] != new["init_from"] else new
    return [
        f"{name}={old[name]!r}, not {new[name]!r}"
        for name in names
        if old[name] != new[name] and not any(fnmatch.fnmatch(name, f) for f in free)
    ]


class StoredRun(NamedTuple):
    config: Config
    corpus_digest: str

    def settings(self) -> str:
        """The config, apart from where its text is kept."""
        fields = flatten(self.config.to_dict())
        return repr([value for name, value in fields.items() if name not in _CORPUS_FIELDS])


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def read(self) -> StoredRun:
        try:
            stored = json.loads(self.config_file.read_bytes())
            version = stored[VERSION_KEY]
            if version == RUN_VERSION:
                return StoredRun(Config.from_dict(stored["config"]), stored["corpus_digest"])
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError):
            raise InputError(
                f"{self.path} is not a moe-jax run folder, with its config.json"
            ) from None
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.config_file}: {first_line(error)}") from None
        raise InputError(f"{self.path} has run format {version}, which needs a newer moe-jax")

    @contextlib.contextmanager
    def claim(self, run: StoredRun) -> Iterator[None]:
        """Takes the folder for `run`, or refuses and leaves it unchanged."""

        def refuse() -> None:
            raise Busy(f"{self.path} is in use by another training process")

        if self.path.is_file():
            raise InputError(f"{self.path} is a file, not a folder")
        ours = (self.metrics_file, self.tensorboard, self.tokenizer, self.checkpoints.folder)
        taken = next((path for path in (self.config_file, *ours) if path.exists()), None)
        if taken and not self._is_run():
            raise InputError(f"{self.path} is no run folder but has {taken.name}; choose another")
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / RUN_LOCK, refuse):
            done = self.checkpoints.latest()
            # A run that failed before it logged or saved anything leaves nothing to protect.
            if done or (self.metrics_file.exists() and self.metrics_file.stat().st_size):
                self._check_fits(self.read(), run, done)
            stored = {VERSION_KEY: RUN_VERSION, "corpus_digest": run.corpus_digest}
            with replacing(self.config_file) as file:
                file.write(json.dumps(stored | {"config": run.config.to_dict()}, indent=2).encode())
            yield

    def _is_run(self) -> bool:
        return self.config_file.is_file() and VERSION_KEY.encode() in self.config_file.read_bytes()

    def _check_fits(self, stored: StoredRun, run: StoredRun, done: int) -> None:
        old, new = flatten(stored.config.to_dict()), flatten(run.config.to_dict())
        same_text = stored.corpus_digest == run.corpus_digest
        changes = changed_settings(old, new, same_text)
        if changes:
            changes += [] if same_text else ["other text"]
            raise InputError(
                f"the run in {self.path} has {'; '.join(changes)}. "
                "Resume with its config, or choose another --workdir"
            )
        if not same_text:
            raise InputError(
                f"the text at data.path has changed since the run in {self.path} began. "
                "Put it back, or choose another --workdir"
            )
        if new["steps"] < done:
            raise InputError(f"the run in {self.path} is at step {done}, so steps cannot be lower")


class SavedStep:
    """The model in one of a run's checkpoints."""

    dtype = "float32"

    def __init__(self, path: Path, step: int | None) -> None:
        self.run = RunFolder(path)
        config, steps = self.run.read().config, self.run.checkpoints.steps()
        if not steps or step not in (None, *steps):
            which = "yet" if step is None else f"of step {step!r}; it has {steps}"
            raise InputError(f"{path} has no checkpoint {which}")
        self.name, self.step = str(path), step or steps[-1]
        self.folder, self.files = path, [self.run.checkpoints.folder / str(self.step)]
        self.model, self.moe = config.model, config.moe
        self.tokenizer_folder = None if config.data.tokenizer == "bytes" else self.run.tokenizer
        self.tokenizer_name = str(self.run.tokenizer)
        # A model that began as another knows longer texts than this run showed it.
        self.trained_length = None if config.model.max_positions else config.data.seq_len

    def read(self, like: Transformer) -> Transformer:
        """The weights, with the dtypes and shardings of `like`."""
        wanted = named_leaves(like)
        if not any(map(is_int8, wanted.values())):
            return self._restore(like)
        # Floats that are to be int8 are read a block at a time, as all of them may not fit.
        leaves = []
        for _, names in itertools.groupby(wanted, lambda name: name.split(".")[:2]):
            floats = {name: held_as(wanted[name], "float32") for name in names}
            read = self._restore(floats)
            leaves += [converted(read[name], wanted[name].dtype) for name in floats]
        return with_leaves(like, leaves)

    def _restore(self, like: Any) -> Any:
        return self.run.checkpoints.restore(self.step, {"model": like})["model"]
