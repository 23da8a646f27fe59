"""Run one of the papers' studies. The same command again goes on from where it stopped."""

import argparse
import sys
import time
from importlib import import_module
from pathlib import Path

import matplotlib
import pandas as pd

from experiments.study import CONFIGS, Study, read_settings


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("name", choices=sorted(path.stem for path in CONFIGS.glob("*.yaml")))
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--quick", action="store_true", help="a small version, to show it runs")
    parser.add_argument("--config", type=Path, help="your own copy of the study's settings")
    options = parser.parse_args(arguments)

    matplotlib.use("Agg")
    start = time.perf_counter()
    try:
        settings = read_settings(options.config or CONFIGS / f"{options.name}.yaml", options.quick)
        with Study.opened(settings, options.out) as study:
            import_module(f"experiments.{options.name.replace('-', '_')}").run(study)
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to go on.")
    claims = pd.DataFrame(study.claims)
    print(claims.to_string(index=False, float_format="{:g}".format))
    print(
        f"{claims['holds'].sum()} of {len(claims)} claims hold. "
        f"Wrote {options.out} in {time.perf_counter() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
