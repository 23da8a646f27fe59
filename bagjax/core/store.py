"""The saved form of a result: a ZIP archive of one JSON document and plain NumPy arrays.

Nothing in it is pickled, so loading never runs code. docs/format.md describes the format.
"""

import json
import os
import tokenize
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from bagjax.common import files

FORMAT_VERSION = 7
#: The result's name inside a folder that the command writes.
RESULT_FILE = "result.bagjax"
_MANIFEST = "manifest.json"
#: What the ZIP and array readers raise on bytes that have been changed.
_DAMAGE = (
    zipfile.BadZipFile,
    LookupError,
    TypeError,
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)


def write(path: str | os.PathLike[str], kind: str, content: dict[str, Any]) -> Path:
    """Save nested dictionaries of arrays and JSON values."""
    target = _file(path)
    arrays: list[np.ndarray] = []

    def encode(value: object) -> dict[str, object]:
        if isinstance(value, np.ndarray):
            # Members are numbered, as a site's name may be any text.
            arrays.append(value)
            return {"array": f"arrays/{len(arrays) - 1}.npy"}
        if isinstance(value, dict):
            return {"entries": {key: encode(entry) for key, entry in value.items()}}
        return {"value": value.item() if isinstance(value, np.generic) else value}

    manifest = {"format": "bagjax", "version": FORMAT_VERSION, "kind": kind}
    text = json.dumps(manifest | {"content": encode(content)}, indent=1)
    with files.replacing(target) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_MANIFEST, text)
        for number, array in enumerate(arrays):
            with archive.open(f"arrays/{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return target


def read(path: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    """The kind of result, and its content."""
    source = _file(path)
    if not source.is_file():
        raise FileNotFoundError(
            f"There is no saved result at {source}. Give the path that was passed to save(), or "
            "the folder that was passed to bagjax run --out."
        )

    def decode(node: dict[str, Any]) -> Any:
        if "array" in node:
            with archive.open(node["array"]) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # The checksum is compared only at the end.
            return array
        if "entries" in node:
            return {key: decode(entry) for key, entry in node["entries"].items()}
        return node["value"]

    try:
        with zipfile.ZipFile(source) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] == "bagjax" and manifest["version"] <= FORMAT_VERSION:
                return manifest["kind"], decode(manifest["content"])
            version = manifest["version"]
    except _DAMAGE as error:
        raise ValueError(
            f"{source} is damaged or is not a bagjax result ({error}). Copy or save it again."
        ) from error
    raise ValueError(
        f"{source} has format version {version}, and this bagjax reads up to {FORMAT_VERSION}. "
        "Upgrade bagjax."
    )


def _file(path: str | os.PathLike[str]) -> Path:
    given = Path(path).expanduser()
    return given / RESULT_FILE if given.is_dir() else given
