"""One run in its output folder. Nothing there is replaced by other work unasked."""

import hashlib
from pathlib import Path
from typing import Any

import yaml

from bagjax import runtime, store
from bagjax.checkpoint import Checkpoint, locked
from bagjax.config import Config, as_entries
from bagjax.reports import files, views
from bagjax.tasks.calls import call_verb

CONFIG_FILE = "config.yaml"
_CHECKSUM = "# SHA-256 of the"
#: Keys that change no number in the result.
_INCIDENTAL = ("progress", "device")


def run_in(out: Path, config: Config, overwrite: bool, executor: Any) -> views.View:
    record = _record(config)
    with locked(out):
        present = [
            name for name in (store.RESULT_FILE, CONFIG_FILE, *files.NAMES) if (out / name).exists()
        ]
        if present and not (overwrite or _continues(out / CONFIG_FILE, record)):
            raise FileExistsError(
                f"{out} already holds {', '.join(present)} from another config, model or data "
                "file. Choose another --out, or pass --overwrite to replace them."
            )
        result = call_verb(
            config, checkpoint=Checkpoint(out / "checkpoint", overwrite), executor=executor
        )
        # The config says whose the files are, so it goes first, once those of another run are gone.
        if not _continues(out / CONFIG_FILE, record):
            for name in present:
                (out / name).unlink()
        files.write_text(out / CONFIG_FILE, record)
        result.save(out)
        view = views.view_of(result, config.level)
        files.write_all(view, record, out)
        for draft in out.glob(".????????.*"):  # Left by a run that was killed.
            draft.unlink()
    return view


def _record(config: Config) -> str:
    """The config as it will run, with its files' checksums and the versions that ran it."""
    lines = []
    for role, name in config.files:
        with Path(name).open("rb") as file:
            lines.append(f"{_CHECKSUM} {role}: {hashlib.file_digest(file, 'sha256').hexdigest()}\n")
    versions = ", ".join(f"{name} {version}" for name, version in runtime.versions().items())
    entries = yaml.safe_dump(as_entries(config), sort_keys=False, allow_unicode=True)
    return f"{entries}{''.join(lines)}# Run with {versions}\n"


def _continues(path: Path, record: str) -> bool:
    """Whether the new record is the old one's run, with as many replicates or more."""

    def essentials(text: str) -> tuple[Any, int]:
        entries = {k: v for k, v in yaml.safe_load(text).items() if k not in _INCIDENTAL}
        count = int(entries.pop("num_bootstraps"))
        return (entries, [line for line in text.splitlines() if line.startswith(_CHECKSUM)]), count

    try:
        (old, before), (new, now) = essentials(path.read_text("utf-8")), essentials(record)
    except (OSError, ValueError, KeyError, AttributeError, yaml.YAMLError):
        return False
    return bool(old == new and now >= before)
