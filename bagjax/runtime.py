"""How bagjax uses JAX: precision without global settings, and programs compiled once."""

import hashlib
import os
import re
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from bagjax import __version__
from bagjax.program_cache import ProgramCache

#: Held while a model is traced: NumPyro's handler stack is shared by all threads.
TRACING = threading.RLock()


@dataclass
class _Entry:
    lowered: Any
    compiling: Any
    program: Any = None


#: What a single kernel cannot do, or does slowly: library calls, and products of two matrices.
_MATRIX = r"tensor<(1x)*(?!1x)\d+x(1x)*(?!1x)\d+x[^>]*>"
_NEEDS_LIBRARIES = re.compile(
    rf"stablehlo\.(custom_call|sort|fft|convolution|dot_general.*: \({_MATRIX}, {_MATRIX}\))"
)
UNSHARED = "unshared-"
_ONE_KERNEL = "xla_cpu_small_call"
_MOST_PROGRAMS = 160
_programs: OrderedDict[Hashable, _Entry] = OrderedDict()
_disk: ProgramCache | None = None


@contextmanager
def keeping_programs_in(folder: Path | None) -> Iterator[None]:
    global _disk
    before, _disk = _disk, None if folder is None else ProgramCache(folder)
    try:
        yield
    finally:
        _disk = before


@contextmanager
def precision(name: str = "float64") -> Iterator[None]:
    """Set JAX's precision for this thread only. Convert results to NumPy before leaving."""
    # A GPU otherwise multiplies float32 matrices in TF32, which costs whole nats at large N. A CPU
    # never does, and asking for the highest precision there turns off its fastest products.
    rounds = name == "float32" and devices()[0].platform != "cpu"
    with (
        jax.enable_x64(name == "float64"),
        jax.default_matmul_precision("highest" if rounds else None),
    ):
        yield


def devices() -> list[Any]:
    """The devices to work on: all that JAX sees, unless the user has chosen a default."""
    chosen = jax.default_device.value
    if chosen is None:
        return jax.local_devices()
    return jax.local_devices(backend=chosen) if isinstance(chosen, str) else [chosen]


def host_cpu() -> Any:
    """Where one-off programs run: they compile many times faster for a CPU than for a GPU."""
    platforms = jax.config.values["jax_platforms"]
    return devices()[0] if platforms and "cpu" not in platforms else jax.devices("cpu")[0]


_version = cache(metadata.version)


def versions() -> dict[str, str]:
    """What a result was computed with."""
    found = {name: _version(name) for name in ("jax", "numpyro", "numpy")}
    return {"bagjax": __version__} | found | {"device": devices()[0].device_kind}


def num_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def compiled(key: Hashable, lower: Callable[[], Any], device: Any, quick: bool = False) -> Any:
    """The program stored under `key`, compiled from `lower()` the first time.

    `quick` is for programs that run so briefly that optimising them would take longer.
    """
    with TRACING:
        # The entry is made under the lock, but compiled outside it, so that devices overlap.
        key = (key, device)
        if key not in _programs:
            stored = _disk and _disk.load(key[0], device)
            with jax.default_device(device):
                _programs[key] = _Entry(None if stored else lower(), threading.Lock(), stored)
            if len(_programs) > _MOST_PROGRAMS:
                _programs.popitem(last=False)
        _programs.move_to_end(key)
        entry = _programs[key]
    with entry.compiling, jax.default_device(device):
        if entry.program is None:
            entry.program = entry.lowered.compile(_compiler_options(entry.lowered, device, quick))
            entry.lowered = None
            if _disk:
                _disk.save(key[0], device, entry.program)
        return entry.program


def call(
    key: Any,
    function: Callable[..., Any],
    device: Any,
    *arguments: Any,
    small_steps: bool = False,
) -> Any:
    """Run a function in float64, from NumPy to NumPy. `key` must tell it from all others."""
    with precision():
        found = run((key, signature(arguments)), function, device, arguments, small_steps)
    return jax.device_get(found)


def run(
    key: Hashable, function: Callable[..., Any], device: Any, arguments: Any, small_steps: bool
) -> Any:
    """Call the function's program, which is compiled the first time that `key` is seen."""
    if small_steps and device.platform == "cpu":
        return compiled(key, lambda: _lower_as_one_kernel(function, *arguments), device)(
            *arguments
        )[1]
    return compiled(key, lambda: jax.jit(function).lower(*arguments), device)(*arguments)


def _lower_as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """Lower a CPU program of many small steps so that they are not dispatched one by one.

    That makes a small model's sampler up to six times faster. JAX 0.12 does it unasked, and in
    JAX 0.11 it fails for a model that looks up group effects. The program returns a pair, whose
    second is the function's result.
    """
    leaves, structure = jax.tree.flatten(arguments)

    @jax.jit
    def kernel(filled: list[Any]) -> Any:
        given = iter(filled)
        whole = [next(given) if leaf.size else jnp.zeros(leaf.shape, leaf.dtype) for leaf in leaves]
        # XLA aborts if a kernel has an argument that it turns out not to need, so each is read.
        glimpse = jnp.stack([each.ravel()[0].astype(float) for each in filled])
        return glimpse, function(*jax.tree.unflatten(structure, whole))

    def lower(**marks: str) -> Any:
        @wraps(function)
        def marked(*arguments: Any) -> Any:
            glimpse, found = kernel([leaf for leaf in jax.tree.leaves(arguments) if leaf.size])
            return set_xla_metadata(glimpse, **marks), found

        return jax.jit(marked).lower(*arguments)

    if jax.__version_info__ < (0, 11):
        lowered = lower(inlineable="false", **{_ONE_KERNEL: "true"})
        if not _NEEDS_LIBRARIES.search(lowered.as_text()):
            return lowered
    return lower()


def compiled_by_content(function: Callable[..., Any], *arguments: Any, quick: bool = False) -> Any:
    """A program for the host that is shared by all functions which lower to the same code."""
    device = host_cpu()
    with TRACING, jax.default_device(device):
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    return compiled(content_key(lowered), lambda: lowered, device, quick)


def content_key(lowered: Any) -> str:
    """A function's identity would not do as a key: a global that it reads may have changed."""
    text = lowered.as_text() + str((lowered.in_tree, lowered.out_tree))
    # A callback's code is not in the text, so such a program is never shared.
    return (
        UNSHARED + uuid.uuid4().hex
        if "callback" in text
        else hashlib.sha256(text.encode()).hexdigest()
    )


def signature(arguments: Any) -> Hashable:
    """The structure, shapes and types of a program's arguments."""
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def _compiler_options(lowered: Any, device: Any, quick: bool) -> dict[str, Any]:
    if device.platform != "cpu":
        return {}
    options: dict[str, Any] = {"xla_backend_optimization_level": 0} if quick else {}
    if jax.__version_info__ < (0, 11):
        # The older emitters compile a third faster and run as fast. JAX 0.11 removed them.
        options["xla_cpu_use_fusion_emitters"] = False
        if _ONE_KERNEL in lowered.as_text():
            options["xla_cpu_experimental_ynn_fusion_type"] = ""  # These are library calls too.
    return options
