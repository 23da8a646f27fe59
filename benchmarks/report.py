"""The benchmark's results as Markdown. `python -m benchmarks.report FILE` prints a saved run."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any


def report(results: dict[str, Any]) -> str:
    heading = f"B = {results['replicates']} on {results['device']}"
    return "\n\n".join([heading, _ratios(results["models"]), _details(results)])


def _ratios(models: dict[str, Any]) -> str:
    rows, cold = [], []
    for problem, methods in models.items():
        ours = methods["bagjax"]
        peers = [found for name, found in methods.items() if name != "bagjax" and "ess" in found]
        if "failed" in ours or not peers:
            continue
        ratios = [min(p[time] for p in peers) / ours[time] for time in ("further", "cold", "warm")]
        cold.append(ratios[1])
        one_fit = methods.get("default-fit", {}).get("cold")
        rows.append(
            [
                problem,
                *(f"{r:.1f}x" for r in ratios),
                f"{ours['cold'] / one_fit:.2f}" if one_fit else "",
            ]
        )
    if cold:
        rows.append(["geometric mean", "", f"{statistics.geometric_mean(cold):.1f}x", "", ""])
    header = ["Model", "Further replicate", "Whole job, cold", "Whole job, warm", "Default fits"]
    return _table(header, rows)


def _details(results: dict[str, Any]) -> str:
    rows = []
    for problem, methods in results["models"].items():
        for name, found in methods.items():
            effort = "{} + {}".format(*found["effort"]) if "effort" in found else ""
            if "failed" in found:
                rows.append([problem, name, found["failed"], *[""] * 5])
            elif "ess" not in found:
                rows.append(
                    [problem, name, "4 x (1000 + 1000)", "", f"{found['cold']:.1f}", "", "", ""]
                )
            else:
                partial = found.get("timed", results["replicates"]) < results["replicates"]
                rows.append(
                    [
                        problem,
                        name + (f" (timed on {found['timed']})" if partial else ""),
                        effort,
                        f"{found['further'] * 1000:.1f}",
                        f"{found['cold']:.1f}",
                        f"{found['warm']:.1f}",
                        f"{found['ess']:.0f}",
                        f"{found['error']:.2f}",
                    ]
                )
    header = ["Model", "Method", "Warm-up + draws", "Further (ms)", "Cold (s)", "Warm (s)"]
    return _table([*header, "ESS", "Error"], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    print(report(json.loads(Path(sys.argv[1]).read_text())))
