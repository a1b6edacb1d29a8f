"""A run's folder: its config, checkpoints and logs, and who may continue it."""

import contextlib
import dataclasses
import fnmatch
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from moe_jax.checkpoints.arrays import Checkpoints
from moe_jax.checkpoints.base_model import BaseModel
from moe_jax.config import Config
from moe_jax.data.sources import DATA_VERSION
from moe_jax.errors import Busy, InputError, first_line, require
from moe_jax.files import RUN_LOCK, replacing, visible_files
from moe_jax.locks import locked
from moe_jax.schema import Fields, flatten

log = logging.getLogger(__name__)

RUN_VERSION = 2
VERSION_KEY = "moe_jax_run_version"
NO_CORPUS = ""  # The corpus digest of a folder that holds a model, but no training to resume.

# Fields that change how a run is carried out or reported, but not what it computes.
_FREE_FIELDS = (
    *("steps", "log_every", "eval_*", "checkpoint_every", "keep_checkpoints"),
    *("mesh.*", "model.remat", "moe.backend", "optimizer.max_skipped_steps"),
)
# Fields that matter only through the tokens they give, so that a corpus may move.
_CORPUS_FIELDS = (
    *("data.path", "data.text_field", "data.exclude", "data.splits"),
    *("data.tokenizer", "data.special_tokens"),
)
# It changes router losses and noise a little, but a run must be able to move to other devices.
_FREE_ON_RESUME = ("optimizer.microbatches",)


def changed_settings(old: Fields, new: Fields, also_free: tuple[str, ...] = ()) -> list[str]:
    """In words, the differences between two sets of fields that change what a run computes."""
    free = _FREE_FIELDS + also_free
    # Most other changes would follow from another init_from.
    names = ["init_from"] if old["init_from"] != new["init_from"] else old | new
    return [
        f"{name}={old.get(name)!r}, not {new.get(name)!r}"
        for name in names
        if old.get(name) != new.get(name) and not any(fnmatch.fnmatch(name, f) for f in free)
    ]


def with_trained_length(config: Config, length: int | None) -> Config:
    return dataclasses.replace(
        config, model=dataclasses.replace(config.model, trained_length=length)
    )


def _from_version_1(stored: Fields) -> Fields:
    config = Config.from_dict(stored["config"])
    # A model that began as a published one knows longer texts than this run showed it.
    is_published = config.init_from and config.model.max_positions
    length = None if is_published else config.data.seq_len
    return stored | {
        VERSION_KEY: 2,
        "data_version": 1,
        "init_commit": None,
        "trained_length": length,
        "changes": [],
        "began_in_memory": False,
        "own_optimizer": False,
    }


class StoredRun(NamedTuple):
    config: Config
    corpus_digest: str
    data_version: int = DATA_VERSION
    init_commit: str | None = None  # Of `init_from`, if that is a hub model.
    changes: Sequence[str] = ()  # In what its model differs from the one that the config builds.
    began_in_memory: bool = False  # Whether `train` was given a model.
    own_optimizer: bool = False  # Whether `train` was given an optimizer.
    base: BaseModel | None = None  # Of a LoRA run.

    def settings(self) -> str:
        """The config, apart from where its text is kept."""
        fields = flatten(self.config.to_dict())
        settings = [value for name, value in fields.items() if name not in _CORPUS_FIELDS]
        return repr((settings, self.init_commit, self.base and self.base.digest))


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.name = str(self.path)
        self.config_file = self.path / "config.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.tokenizer = self.path / "tokenizer"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def __str__(self) -> str:
        return self.name

    def upload(self) -> None:
        """If `path` is a working copy, sends what has changed in it to the run's own place."""

    def refresh(self) -> None:
        """If `path` is a working copy, fetches what another process has uploaded."""

    def read(self) -> StoredRun:
        try:
            stored = json.loads(self.config_file.read_bytes())
            if stored[VERSION_KEY] == 1:
                stored = _from_version_1(stored)
            version = stored[VERSION_KEY]
            if version == RUN_VERSION:
                config = Config.from_dict(stored["config"])
                config = with_trained_length(config, stored["trained_length"])
                base = BaseModel(**stored["base"]) if config.finetune.is_lora else None
                parsed = stored | {"config": config, "base": base}
                return StoredRun._make(parsed[name] for name in StoredRun._fields)
        except FileNotFoundError, NotADirectoryError, KeyError, TypeError:
            raise InputError(f"{self} is not a moe-jax run folder, with its config.json") from None
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.config_file}: {first_line(error)}") from None
        raise InputError(f"{self} has run format {version}, which needs a newer moe-jax")

    def write(self, run: StoredRun) -> None:
        stored = {
            VERSION_KEY: RUN_VERSION,
            **run._asdict(),
            "base": run.base and run.base._asdict(),
            "trained_length": run.config.model.trained_length,
            "config": run.config.to_dict(),
        }
        with replacing(self.config_file) as file:
            file.write(json.dumps(stored, indent=2).encode())

    def begun(self) -> StoredRun | None:
        """The run to resume. One that failed before it logged or saved anything does not count.

        A folder that holds anything else is refused, since corpora leave out all of a run's folder.
        """
        require(not self.path.is_file(), f"{self} is a file, not a folder")
        others = [name for name in visible_files(self.path) if name != "config.json.partial"]
        if not self.is_run():
            if others:
                raise InputError(
                    f"{self} is no run folder but has {others[0]}; choose a new or empty one"
                )
            return None
        has_log = self.metrics_file.exists() and self.metrics_file.stat().st_size
        if not (has_log or self.checkpoints.latest()):
            return None
        run = self.read()
        require(
            run.corpus_digest != NO_CORPUS,
            f"{self} holds a model and no run; give it as init_from, with another --workdir",
        )
        return run

    @contextlib.contextmanager
    def claim(self, run: StoredRun) -> Iterator[None]:
        """Takes the folder for `run`, or refuses and leaves it unchanged."""

        def refuse() -> None:
            raise Busy(f"{self} is in use by another training process")

        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / RUN_LOCK, refuse):
            done = self.checkpoints.latest()
            stored = self.begun()
            if stored:
                self._check_fits(stored, run, done)
            # A finished run keeps the settings that its results came from.
            if not stored or not done == run.config.steps == stored.config.steps:
                self.write(run)
            yield

    def is_run(self) -> bool:
        return self.config_file.is_file() and VERSION_KEY.encode() in self.config_file.read_bytes()

    def _check_fits(self, stored: StoredRun, run: StoredRun, done: int) -> None:
        old = flatten(stored.config.to_dict())
        new = flatten(run.config.to_dict())
        same_text = stored.corpus_digest == run.corpus_digest
        changes = changed_settings(
            old, new, _FREE_ON_RESUME + (_CORPUS_FIELDS if same_text else ())
        )
        if changes:
            raise InputError(
                f"the run in {self} has {'; '.join(changes)}. "
                "Resume with its config, or choose another --workdir"
            )
        if not same_text:
            raise InputError(
                f"the text at data.path has changed since the run in {self} began. "
                "Put it back, or choose another --workdir"
            )
        if new["steps"] < done:
            raise InputError(f"the run in {self} is at step {done}, so steps cannot be lower")
        differing = (name for name in old if old[name] != new[name])
        allowed = [f"{name}={new[name]!r} (was {old[name]!r})" for name in differing]
        if allowed and done < new["steps"]:
            log.info("Going on with %s", ", ".join(allowed))
