import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bagjax
from bagjax.readers.tables import read_table

pytest.importorskip("msgspec")
from typer.testing import CliRunner

from bagjax.cli import app

CONFIGS = Path(__file__).parent.parent / "configs"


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


def test_the_average_example(config):
    result = run(config.with_name("average.yaml"), "--set", "evidence=laplace")
    assert result.exit_code == 0, result.output
    weights = pd.read_csv(config.parent / "out/summary.csv", index_col=0)["weight"]
    assert weights.idxmax() == "geometric"  # Which is what the data were simulated from.
    assert weights["poisson"] < 1e-9
    np.testing.assert_allclose(bagjax.load(config.parent / "out").weights, weights)


def test_clusters_from_a_column_of_text(config):
    path = config.parent / "quickstart" / "visits.csv"
    pd.read_csv(path).assign(ward=list("ABCDEF") * 50).to_csv(path, index=False)
    assert run(config, "--set", "clusters=ward", "--set", "num_bootstraps=3").exit_code == 0
    assert bagjax.load(config.parent / "out").clusters == list("ABCDEF")


def test_another_run_is_not_overwritten_unasked(config):
    assert run(config, "--set", "num_bootstraps=3").exit_code == 0
    refused = run(config, "--set", "num_bootstraps=4")
    assert refused.exit_code == 1
    assert "--overwrite" in refused.output
    assert bagjax.load(config.parent / "out").num_bootstraps == 3
    assert run(config, "--set", "num_bootstraps=4", "--overwrite").exit_code == 0
    assert bagjax.load(config.parent / "out").num_bootstraps == 4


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
        ("num_bootstraps=0", "num_bootstraps must be"),
        ("task=bake", "task"),
        ("level=90", "level must lie"),
        ("data=gone.csv", "no data file"),
        ("model=quickstart/model.py", "file.py:function"),
        ("model=quickstart/model.py:poisson", "no function 'poisson'"),
        ("columns={risk: risks}", "Did you mean 'risk'"),
        ("seed", "KEY=VALUE"),
        ("seed=[", "not valid YAML"),
        ("arguments={a: 1, a: 2}", "more than once"),
    ],
)
def test_bad_configs(config, override, message):
    result = run(config, "--set", override)
    assert result.exit_code == 1
    assert message in result.output


def test_help_does_not_load_jax():
    code = "import sys, bagjax.cli; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=CONFIGS.parent).returncode == 0


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1.5,2\n-0.25,3\n4,5\n",
        "\ufeffx,y\r\n1.5,2\r\n-0.25,3\r\n4,5",
        "x;y\n1,5;2\n-0,25;3\n4;5\n",
        "x\ty\n1.5\t2\n-.25\t3\n4e0\t5\n",
        'X, "Y"\n 1.5 , 2\n\n-0.25, "3"\n,\n4, 5.0\n\n',
        "Results of 2026,\n,\nx,y\n1.5,2\n-0.25,3\n4,5\n",
        "Results, by site\nx;y;\n1,5;2;\n-0,25;3;\n4;5;\n",
        'x,note,y\n1.5,"two\nlines",2\n-0.25,,3\n4,None,5\n',
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    table = read_table(tmp_path / "t.csv")
    assert table.numbers(["x", "y"]).tolist() == [[1.5, 2], [-0.25, 3], [4, 5]]
    assert table.numbers("y").dtype.kind == "i"


def test_a_table_of_one_column(tmp_path):
    (tmp_path / "t.csv").write_text("My data\n\nx\n1.5\n2\n")
    assert read_table(tmp_path / "t.csv").numbers("x").tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x,y\n1,2\nten,3\n", "line 3: column 'x' holds 'ten'"),
        (b"x,y\n1,2\n,3\n4,5\n", "line 3: column 'x' is empty"),
        (b'x,y\n"1,200",2\n3,3\n', "thousands separator"),
        (b"x;y\n1.200;2\n3;3\n", "thousands separator"),
        (b"x,y\n1,2\n1,5,3\n4,5\n", "line 3 has 3 values"),
        (b"x,x\n1,2\n", "2 columns called 'x'"),
        (b"x,y\n", "rows of data"),
        (b"", "rows of data"),
        ("x,y\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_tables_that_are_wrong_or_ambiguous(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "t.csv").numbers("x")
