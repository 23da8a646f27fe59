import os
import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import pytest

matplotlib.use("Agg")
os.environ["BAGJAX_CACHE"] = ""
# Test workers share one GPU, if there is one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def skip_outside_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI allows no skips: {reason}")
    pytest.skip(reason)


def need_program(name, what):
    if not shutil.which(name):
        skip_outside_ci(f"install {what}")


@pytest.fixture(scope="session")
def data_folder():
    if "BAGJAX_DATA" not in os.environ:
        skip_outside_ci("set BAGJAX_DATA to the folder of public data sets")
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


@pytest.fixture(scope="session")
def rscript():
    """Runs R code that ends by printing numbers, and returns them."""
    need_program("Rscript", "R, with the packages that .ci/run lists")

    def run(code, *arguments):
        command = ["Rscript", "-e", code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True)
        if "there is no package called" in done.stderr:
            skip_outside_ci(done.stderr)
        assert done.returncode == 0, done.stderr
        return np.array(done.stdout.splitlines()[-1].split(), float)

    return run


@pytest.fixture
def browser(tmp_path):
    from selenium import webdriver

    for program in ("chromium", "chromedriver"):
        need_program(program, "chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ("background-networking", "component-update", "gpu", "quic", "sync")
    for flag in ["--headless", "--no-first-run", *(f"--disable-{each}" for each in quiet)]:
        options.add_argument(flag)
    options.add_argument(f"--user-data-dir={tmp_path / 'profile'}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver
