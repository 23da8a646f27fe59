import os
from pathlib import Path

import matplotlib
import pytest

matplotlib.use("Agg")
# Test workers share one GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(scope="session")
def data_folder():
    if "BAGJAX_DATA" not in os.environ:
        if os.environ.get("CI"):
            pytest.fail("CI must set BAGJAX_DATA")
        pytest.skip("set BAGJAX_DATA to the folder of public data sets")
    return Path(os.environ["BAGJAX_DATA"])


@pytest.fixture(scope="session")
def regression_fit():
    from tests.support import bag, regression, regression_data

    return bag(regression, regression_data(), num_bootstraps=40)


@pytest.fixture
def compilations(monkeypatch):
    """The names of the programs that XLA compiles, eager operations included."""
    from jax._src import compiler

    names = []
    original = compiler.compile_or_get_cached

    def counting(backend, computation, *args, **kwargs):
        names.append(str(computation.operation.attributes["sym_name"]).strip('"'))
        return original(backend, computation, *args, **kwargs)

    monkeypatch.setattr(compiler, "compile_or_get_cached", counting)
    return names
