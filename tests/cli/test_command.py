import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import bagjax
from tests.support import ROOT

pytest.importorskip("msgspec")
from typer.testing import CliRunner

from bagjax.cli import app
from bagjax.cli.readers.functions import read_function

CONFIGS = ROOT / "configs"


@pytest.fixture
def config(tmp_path):
    return shutil.copytree(CONFIGS, tmp_path / "configs") / "quickstart.yaml"


def run(config, *options):
    return CliRunner().invoke(
        app, ["run", str(config), "--out", str(config.parent / "out"), *options]
    )


def test_the_quickstart_shows_a_standard_interval_that_is_too_narrow(config):
    result = run(config)
    assert result.exit_code == 0, result.output
    out = config.parent / "out"
    summary = pd.read_csv(out / "summary.csv", index_col=0)
    slope = summary.loc["slope"]
    assert slope["sd"] > 3 * slope["standard_sd"]
    assert slope["lower"] < 0.5 < slope["standard_lower"]
    np.testing.assert_allclose(bagjax.load(out).summary()["mean"], summary["mean"])
    assert (out / "posteriors.png").stat().st_size > 0

    # The resolved config runs from where it lies.
    assert run(out / "config.yaml").exit_code == 0
    pd.testing.assert_frame_equal(pd.read_csv(out / "out/summary.csv", index_col=0), summary)


@pytest.mark.long
def test_the_average_example(config):
    result = run(config.with_name("average.yaml"), "--set", "evidence=laplace")
    assert result.exit_code == 0, result.output
    weights = pd.read_csv(config.parent / "out/summary.csv", index_col=0)["weight"]
    assert weights.idxmax() == "geometric"  # Which is what the data were simulated from.
    assert weights["poisson"] < 1e-9
    np.testing.assert_allclose(bagjax.load(config.parent / "out").weights, weights)


def test_the_trees_example(config):
    result = run(config.with_name("trees.yaml"), "--set", "num_bootstraps=20")
    assert result.exit_code == 0, result.output
    clades = pd.read_csv(config.parent / "out/summary.csv", index_col=0)["probability"]
    assert min(clades["a b"], clades["b c"]) > 0.05
    assert (config.parent / "out/consensus.tre").read_text().count("100/100") == 2


@pytest.mark.long
def test_clusters_from_a_column_of_text(config):
    path = config.parent / "quickstart" / "visits.csv"
    pd.read_csv(path).assign(ward=list("ABCDEF") * 50, day=[1, 2, 3, 4, 5] * 60).to_csv(
        path, index=False
    )
    assert run(config, "--set", "clusters=ward", "--set", "num_bootstraps=3").exit_code == 0
    assert bagjax.load(config.parent / "out").clusters == list("ABCDEF")
    two_way = "--set", "clusters=[ward, day]", "--set", "num_bootstraps=3", "--overwrite"
    assert run(config, *two_way).exit_code == 0
    assert bagjax.load(config.parent / "out").clusters[:2] == [("A", 1), ("A", 2)]


def test_another_run_is_not_overwritten_unasked(config):
    out = config.parent / "out"
    for count in (3, 5):  # More replicates extend a run.
        assert run(config, "--set", f"num_bootstraps={count}").exit_code == 0
    for changed in (["num_bootstraps=4"], ["num_bootstraps=5", "--set", "seed=1"]):
        refused = run(config, "--set", *changed)
        assert (refused.exit_code, "--overwrite" in refused.output) == (1, True)
    assert (bagjax.load(out).num_bootstraps, bagjax.load(out).scheme.seed) == (5, 0)
    assert run(config, "--set", *changed, "--overwrite").exit_code == 0
    assert bagjax.load(out).scheme.seed == 1
    assert "Bagged posterior: 5" in CliRunner().invoke(app, ["show", str(out)]).output


def test_columns_arguments_and_site_names_that_look_like_formulas(tmp_path):
    (tmp_path / "m.py").write_text(
        "import numpyro, numpyro.distributions as d\n"
        "def f(X, sd, y=None):\n"
        "    b = numpyro.sample('=b', d.Normal(0, 100).expand([2]))\n"
        "    numpyro.sample('y', d.Normal(X @ b, sd), obs=y)\n"
    )
    u, v = np.random.default_rng(0).normal(size=(2, 30))
    pd.DataFrame({"u": u, "note": "None", "v é": v, "Y": 2 * u - v}).to_csv(tmp_path / "d.csv")
    config = tmp_path / "c.yaml"
    config.write_text(
        "task: bag\ndata: d.csv\nmodel: m.py:f\nnum_bootstraps: 3\n"
        "columns: {X: [u, v é]}\narguments: {sd: 0.001}\n",
        encoding="utf-8",
    )
    result = run(config)
    assert result.exit_code == 0, result.output
    means = pd.read_csv(tmp_path / "out/summary.csv", index_col=0)["mean"]
    assert means.to_dict() == pytest.approx({"'=b[0]": 2, "'=b[1]": -1}, abs=1e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("num_bootstrap=3", "Did you mean 'num_bootstraps'"),
        ("num_bootstraps=many", "num_bootstraps"),
        ("num_bootstraps=0", "num_bootstraps: Expected `int` >= 1"),
        ("task=bake", "task"),
        ("level=90", "level must lie"),
        ("data=gone.csv", "no data file"),
        ("model=quickstart/model.py", "file.py:function"),
        ("model=quickstart/model.py:poisson", "no function 'poisson'"),
        ("columns={risk: risks}", "Did you mean 'risk'"),
        ("seed", "KEY=VALUE"),
        ("formula=y~x", "either 'formula' or 'model'"),
        ("sweep={seed: 3}", "list of values"),
        ("sweep={seed: [1, -1]}", "{'seed': -1}, seed"),
        ("seed=[", "not valid YAML"),
        ("arguments={a: 1, a: 2}", "more than once"),
    ],
)
def test_bad_configs(config, override, message):
    result = run(config, "--set", override)
    assert result.exit_code == 1
    assert message in result.output


def test_a_gpu_that_is_absent_is_an_error(config):
    result = CliRunner().invoke(app, ["check", str(config), "--set", "device=gpu"])
    found = CliRunner().invoke(app, ["info"]).output
    assert f"jax           {jax.__version__}" in found
    absent = jax.default_backend() == "cpu"
    assert (result.exit_code, "asks for a GPU" in result.output) == (absent, absent)


@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.glob("*.yaml")))
def test_every_shipped_config_passes_its_check_without_sampling(name, compilations):
    options = ["--set", "device=auto", "--set", "sweep={}"]
    result = CliRunner().invoke(app, ["check", str(CONFIGS / name), *options])
    assert result.exit_code == 0, result.output
    assert "jit__advance" not in compilations


@pytest.mark.long
def test_a_sweep_writes_one_table_and_compiles_once(config, compilations):
    grid = "sweep={seed: [1, 2], bootstrap_size: [N, 2N, 0.001N]}"
    result = run(config, "--set", grid, "--set", "num_bootstraps=3")
    assert (result.exit_code, result.output.count("Choose a size")) == (1, 2)
    table = pd.read_csv(config.parent / "out/summary.csv")
    assert list(table)[:4] == ["seed", "bootstrap_size", "folder", "quantity"]
    assert len(table) == 2 * 2 * 2
    row = table.iloc[-1]
    fit = bagjax.load(config.parent / "out" / row["folder"])
    assert (fit.scheme.seed, fit.bootstrap_size) == (2, 600)
    assert fit.summary().loc[row["quantity"], "mean"] == pytest.approx(row["mean"])
    assert compilations.count("jit__advance") <= 2  # One for each size.


@pytest.mark.parametrize("name", ["quickstart.yaml", "trees.yaml"])
@pytest.mark.long
def test_a_second_process_compiles_nothing(name, tmp_path):
    config = CONFIGS / name
    code = (
        "import sys, jax._src.compiler as c, bagjax.cli\n"
        "if sys.argv.pop() == 'second': c.compile_or_get_cached = None\n"
        "bagjax.cli.app()"
    )
    for turn in ("first", "second"):
        command = [sys.executable, "-c", code, "run", config, "--out", tmp_path / turn]
        command += ["--set", "num_bootstraps=4", turn]
        subprocess.run(
            command,
            check=True,
            cwd=CONFIGS.parent,
            env=os.environ | {"BAGJAX_CACHE": str(tmp_path / "cache")},
        )
    assert (
        len({(tmp_path / turn / "summary.csv").read_bytes() for turn in ("first", "second")}) == 1
    )


def test_a_selection_and_its_report_in_a_browser(tmp_path, browser):
    rng, name = np.random.default_rng(0), "=<img src=x onerror=alert(1)> é"
    table = pd.DataFrame(
        {name: rng.normal(size=60), "noise": rng.normal(size=60), "kind": ["None", "b"] * 30}
    )
    table["y"] = 2 * table[name] + rng.normal(size=60)
    table.loc[7, "noise"] = np.nan
    table.to_csv(tmp_path / "d.csv", index=False)
    config = tmp_path / "c.yaml"
    config.write_text("task: select\ndata: d.csv\nformula: y ~ .\nprior: GPrior(g=60)\n")
    assert "row 9: column 'noise' has a missing value" in run(config).output
    result = run(config, "--set", "drop_missing=true")
    assert "Dropped 1 of 60 rows" in result.output
    assert (
        pd.read_csv(tmp_path / "out/summary.csv", index_col=0)["inclusion"].idxmax() == f"'{name}"
    )

    browser.get((tmp_path / "out/report.html").as_uri())
    assert name in browser.find_element("id", "verdict").text
    for table_id in ("summary", "mismatch", "coefficients"):
        assert name in browser.find_element("id", table_id).text
    assert [
        width > 500
        for width in browser.execute_script("return [...document.images].map(i => i.naturalWidth)")
    ] == [True]
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not browser.get_log("browser")


def test_help_does_not_load_jax():
    code = "import sys, bagjax.cli; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=CONFIGS.parent).returncode == 0


def test_models_in_two_folders_each_import_their_own_neighbour(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "neighbour.py").write_text(f"NAME = {name!r}\n")
        (tmp_path / name / "m.py").write_text("import neighbour\ndef f(): return neighbour.NAME\n")
    functions = [read_function(tmp_path / name / "m.py", "f") for name in "aba"]
    assert [function() for function in functions] == list("aba")
