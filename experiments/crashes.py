"""Kill the command at twenty random moments, and compare its end with an undisturbed run's."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = Path(__file__).parent.parent / "configs" / "quickstart.yaml"
KILLS, REPLICATES = 20, 8000


def command(out: Path) -> list[str]:
    settings = ["--set", f"num_bootstraps={REPLICATES}", "--set", "progress=false"]
    return [sys.executable, "-m", "bagjax", "run", str(CONFIG), "--out", str(out), *settings]


def batches(out: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in out.glob("checkpoint/s*.batch")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        calm, killed = Path(folder, "calm"), Path(folder, "killed")
        subprocess.run(command(calm), check=True, stdout=subprocess.DEVNULL)
        finished: dict[Path, int] = {}
        for _ in range(KILLS):
            with subprocess.Popen(command(killed), stdout=subprocess.DEVNULL) as process:
                time.sleep(moment := random.uniform(1, 5))
                running = process.poll() is None
                process.kill()
            finished = batches(killed) | finished
            print(
                f"{moment:.1f} s: {'killed' if running else 'had ended'}, {len(finished)} batches"
            )
        subprocess.run(command(killed), check=True, stdout=subprocess.DEVNULL)
        same = (calm / "summary.csv").read_bytes() == (killed / "summary.csv").read_bytes()
        kept = finished.items() <= batches(killed).items()
    print(f"Identical summary: {same}. No finished batch redone: {kept}.")
    sys.exit(not (same and kept))
