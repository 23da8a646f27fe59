"""Run the manual's examples: its Python, its configs and its bagjax commands.

Each page's Python goes on from the tutorial's, in a folder that holds a copy of `configs`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import bagjax

ROOT = Path(__file__).resolve().parent.parent
TUTORIAL = ROOT / "docs" / "tutorial.md"


def run(page, names):
    print("==", page.relative_to(ROOT), flush=True)
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            exec(compile(text, str(page), "exec"), names)
        elif language == "yaml":
            Path("configs/example.yaml").write_text(text)
            command("check configs/example.yaml")
        elif language == "sh":
            # The tests start a cluster of their own, in place of the one at --scheduler.
            for line in re.findall(r"^bagjax (?!.*--scheduler)(.*)", text, re.M):
                command(line)
    return names


def command(line):
    subprocess.run([sys.executable, "-m", "bagjax", *shlex.split(line, comments=True)], check=True)


warnings.simplefilter("error", bagjax.ConvergenceWarning)
with tempfile.TemporaryDirectory() as folder:
    os.environ |= {"MPLBACKEND": "Agg", "BAGJAX_CACHE": f"{folder}/cache"}
    os.chdir(folder)
    shutil.copytree(ROOT / "configs", "configs")
    run(ROOT / "README.md", {})
    shared = run(TUTORIAL, {})
    for each in sorted(set(ROOT.glob("docs/**/*.md")) - {TUTORIAL}):
        run(each, dict(shared))
