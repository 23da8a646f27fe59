"""Open a saved result of any kind."""

import os
from collections.abc import Callable
from typing import Any

from bagjax import store
from bagjax.results.bagged import BaggedFit

_KINDS = {BaggedFit.KIND: BaggedFit}


def load(
    path: str | os.PathLike[str], model: Callable[..., Any] | None = None, data: Any = None
) -> BaggedFit:
    """Open a file written by `save`, or a folder written by `bagjax run`. No code in it is run.

    To predict or to add replicates, also give the `model` and `data` that it was fitted to.
    """
    if (model is None) != (data is None):
        raise ValueError("Give load both the model and the data that it was fitted to, or neither.")
    kind, content = store.read(path)
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a result of the unknown kind {kind!r}. Upgrade bagjax.")
    fit = _KINDS[kind].from_stored(content)
    return fit if model is None else fit.with_model(model, data)
