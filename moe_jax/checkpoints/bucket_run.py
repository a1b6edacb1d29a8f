"""A run whose folder is in a bucket.

Each process writes its part of a checkpoint straight there. The small files are kept in a temporary
folder, and are copied to the bucket whenever they would be synced to a disk.
"""

import contextlib
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from etils import epath

from moe_jax import buckets
from moe_jax.checkpoints.arrays import Checkpoints
from moe_jax.checkpoints.run_folder import RunFolder, StoredRun
from moe_jax.errors import Busy, require
from moe_jax.files import RUN_LOCK, local_path
from moe_jax.parallel import hosts

# A bucket cannot rename a folder, so Orbax instead writes this file last.
_WHOLE = "commit_success.txt"


def _whole_steps(names: list[str]) -> list[int]:
    found = (re.fullmatch(rf"checkpoints/(\d+)/{_WHOLE}", name) for name in names)
    return sorted(int(own[1]) for own in found if own)


class _BucketCheckpoints(Checkpoints):
    """The service has checksums of its own, which are verified as it is read."""

    has_checksums = False

    def __init__(self, url: str, require_owner: Callable[[], None]) -> None:
        self._require_owner = require_owner
        self.folder = epath.Path(url)
        self._url = url

    def _listed(self, within: str = "") -> list[str]:
        with buckets.storage(self._url) as files, contextlib.suppress(FileNotFoundError):
            return [name.rstrip("/").rpartition("/")[2] for name in files.ls(self._url + within)]
        return []

    def _is_whole(self, step: str) -> bool:
        with buckets.storage(self._url) as files:
            return files.exists(f"{self._url}/{step}/{_WHOLE}")

    def _numbered(self) -> list[str]:
        return [name for name in self._listed() if name.isdecimal()]

    def steps(self) -> list[int]:
        return sorted(int(name) for name in self._numbered() if self._is_whole(name))

    def stored_names(self, step: int) -> list[str]:
        return self._listed(f"/{step}")

    def while_unfinished(self, step: int) -> Path:
        return self.folder / str(step)

    def publish(self, step: int, keep: int) -> None:
        self._require_owner()
        with buckets.storage(self._url) as files:
            for old in self.steps()[:-keep]:
                files.rm_file(f"{self._url}/{old}/{_WHOLE}")
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        for name in self._numbered() if hosts.is_leader() else ():
            if not self._is_whole(name):
                self._require_owner()  # Or this may be what the new owner is writing.
                folder = f"{self._url}/{name}"
                with buckets.storage(self._url) as files:
                    for own in buckets.objects_in(folder):
                        files.rm_file(f"{folder}/{own}")


class BucketRun(RunFolder):
    """A bucket has no locks. The process that claimed the run last has it, and any other stops
    before it next writes."""

    def __init__(self, url: str) -> None:
        super().__init__(tempfile.mkdtemp(prefix="moe-jax-run-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        self.name = url.rstrip("/")
        self.checkpoints = _BucketCheckpoints(f"{self.name}/checkpoints", self._require_owner)
        self._owner = secrets.token_hex(16).encode()
        self._uploaded: dict[str, tuple[int, int]] = {}
        names = list(buckets.objects_in(self.name))
        is_run = "config.json" in names and RUN_LOCK in names
        require(
            is_run or names in ([], [RUN_LOCK]),
            f"{self} is no run folder but has {min(names, default='')}; choose a new or empty one",
        )
        self.refresh()

    def _small_files(self) -> list[str]:
        names = buckets.objects_in(self.name)
        return [name for name in names if not name.startswith(("checkpoints/", RUN_LOCK))]

    def _stamps(self) -> dict[str, tuple[int, int]]:
        files = (file for file in self.path.rglob("*") if file.is_file() and file.name != RUN_LOCK)
        return {
            file.relative_to(self.path).as_posix(): (file.stat().st_size, file.stat().st_mtime_ns)
            for file in files
        }

    def refresh(self) -> None:
        buckets.download(self.name, self._small_files(), self.path)
        self._uploaded = self._stamps()

    def _require_owner(self) -> None:
        with buckets.storage(self.name) as files:
            if files.cat_file(f"{self}/{RUN_LOCK}") != self._owner:
                raise Busy(f"another training process has taken over {self}")

    def upload(self) -> None:
        self._require_owner()
        stamps = self._stamps()
        with buckets.storage(self.name) as files:
            # The config comes first, since it is what marks the folder as a run.
            for name in sorted(stamps, key=lambda name: name != "config.json"):
                if stamps[name] != self._uploaded.get(name):
                    files.put_file(str(self.path / name), f"{self}/{name}")
            for name in self._uploaded.keys() - stamps.keys():
                files.rm_file(f"{self}/{name}")
        self._uploaded = stamps

    @contextlib.contextmanager
    def claim(self, run: StoredRun) -> Iterator[None]:
        with super().claim(run):
            with buckets.storage(self.name) as files:
                files.pipe_file(f"{self}/{RUN_LOCK}", self._owner)
            yield


def open_run(workdir: str | Path) -> RunFolder:
    return BucketRun(str(workdir)) if buckets.is_bucket(workdir) else RunFolder(local_path(workdir))


def model_copy(url: str, step: int | None) -> Path:
    """A model's folder on disk. Of a run, that has the weights of just one step."""

    def choose(names: list[str]) -> list[str]:
        steps = _whole_steps(names)
        own = step if step in steps else max(steps, default=None)
        unused = re.compile(rf"tensorboard/|checkpoints/(?!{own}/)|checkpoints/\d+/moments\.")
        return [name for name in names if not unused.match(name)]

    return buckets.local_copy(url, choose)
