"""The `bagjax` command. It loads JAX only once there is work to do."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from bagjax import __version__
from bagjax.checks import ConvergenceWarning

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"bagjax {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Bagged Bayesian posteriors, which stay trustworthy when the model is wrong."""


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A YAML file that describes the task.")],
    out: Annotated[Path, typer.Option(help="The folder to write results to.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the config."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the result of a different run in --out.")
    ] = False,
) -> None:
    """Run the task in a config, and write its summary, plot and result to a folder."""
    from bagjax.config import read_config

    try:
        settings = read_config(config, overrides or [])
        from bagjax.tasks import run_task

        # The printed result carries the same account of any failures.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = run_task(settings, out, overwrite)
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
    typer.echo(f"{result!r}\nWrote {out}")
    if result.problems or result.standard.problems:
        raise typer.Exit(3)
