"""A folder of finished batches, from which an interrupted run goes on.

Each batch is one file, written whole or not at all, and marked with the run that it belongs to.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from bagjax import __version__, store
from bagjax.checks import listing

_KIND, _IDENTITY, _SUFFIX = "checkpoint", "run.json", ".batch"


class CheckpointWarning(UserWarning):
    """A batch could not be written. It is kept in memory, and tried again with the next."""


@dataclass(eq=False)
class Checkpoint:
    folder: Path
    #: Whether another run's batches may be thrown away.
    overwrite: bool = False
    _run: str = field(default="", init=False)
    _unwritten: dict[Path, dict[str, Any]] = field(default_factory=dict, init=False)

    @contextmanager
    def claimed(self, identity: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for the run that `identity` describes, each entry of it by name."""
        marks = {name: digest(value) for name, value in identity.items()}
        marks["bagjax version"] = __version__
        self._run = digest(marks)
        with locked(self.folder):
            if (changed := self._differences(marks)) is not None and any(self._files("*")):
                if not self.overwrite:
                    raise ValueError(
                        f"{self.folder} holds the work of another run, which differs in its "
                        f"{listing(changed) or 'record'}. Choose another folder, or delete that "
                        "one; with the command, pass --overwrite."
                    )
                for path in self._files("*"):
                    path.unlink()
            for draft in self.folder.glob(f".*{_SUFFIX}"):  # Left by a run that was killed.
                draft.unlink()
            if changed is not None:
                with store.replacing(self.folder / _IDENTITY) as draft:
                    draft.write_text(json.dumps(marks, indent=1))
            yield

    def batches(self, part: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """The start, stop and content of each sound batch of one part of the run."""
        for path in self._files(f"{part}.*"):
            if (ends := re.search(r"\.(\d+)-(\d+)$", path.stem)) and (found := self._read(path)):
                yield int(ends[1]), int(ends[2]), found

    def write(self, part: str, indices: range, solutions: dict[str, Any]) -> None:
        name = f"{part}.{indices.start:06d}-{indices.stop:06d}{_SUFFIX}"
        self._unwritten[self.folder / name] = {"run": self._run, "solutions": solutions}
        try:
            for path in list(self._unwritten):
                store.write(path, _KIND, self._unwritten[path])
                del self._unwritten[path]
        except OSError as error:
            warnings.warn(
                f"Cannot write to {self.folder}: {error.strerror or error}. What it holds is "
                "sound, and the same run will go on from there once there is room.",
                CheckpointWarning,
                stacklevel=2,
            )

    def _files(self, pattern: str) -> list[Path]:
        return sorted(p for p in self.folder.glob(pattern + _SUFFIX) if not p.name.startswith("."))

    def _read(self, path: Path) -> dict[str, Any] | None:
        try:
            kind, content = store.read(path)
        except ValueError:  # It is damaged, and its replicates will be done again.
            return None
        return content["solutions"] if kind == _KIND and content["run"] == self._run else None

    def _differences(self, marks: dict[str, str]) -> list[str] | None:
        """None if the folder is this run's. If its record is lost, its batches say whose it is."""
        try:
            old = dict(json.loads((self.folder / _IDENTITY).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None if any(map(self._read, self._files("*"))) else []
        return sorted(name for name in old | marks if old.get(name) != marks.get(name)) or None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when a process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(
            f"Another run is using {folder}. Wait for it to end, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def as_checkpoint(given: Any) -> Checkpoint | None:
    if isinstance(given, str | os.PathLike):
        return Checkpoint(Path(given).expanduser())
    if given is None or isinstance(given, Checkpoint):
        return given
    raise ValueError(f"checkpoint must be the path of a folder, not {given!r}.")


def digest(value: Any) -> str:
    """Of nested plain values, arrays and dataclasses. It is the same in every process."""

    def plain(each: Any) -> Any:
        if is_dataclass(each):
            return [type(each).__name__, {f.name: getattr(each, f.name) for f in fields(each)}]
        array = np.ascontiguousarray(each)
        if array.dtype.kind == "O":
            return repr(array.tolist())
        return [array.shape, array.dtype.str, hashlib.sha256(array.view(np.uint8).data).hexdigest()]

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()
