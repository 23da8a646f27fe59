"""Open a saved result of any kind."""

import os

from bagjax import store
from bagjax.results.bagged import BaggedFit

_KINDS = {BaggedFit.KIND: BaggedFit}


def load(path: str | os.PathLike[str]) -> BaggedFit:
    """Open a file written by `save`, or a folder written by `bagjax run`. No code in it is run."""
    kind, content = store.read(path)
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a result of the unknown kind {kind!r}. Upgrade bagjax.")
    return _KINDS[kind].from_stored(content)
