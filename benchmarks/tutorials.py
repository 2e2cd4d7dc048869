"""Run the two main tutorials as they are written, in an empty folder, and time each.

ENVIRONMENT/bin/python benchmarks/tutorials.py

It checks an install from a wheel or a git URL, which must also have stable-baselines3. Of the
checkout, it uses only the tutorials' text and a copy of `examples/`.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import wayfold

CHECKOUT = Path(__file__).resolve().parents[1]
FOLDERS = {"rewards-tutorial.md": "examples", "store-tutorial.md": "."}
PROGRAMS = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}


def run_tutorial(page, folder):
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        subprocess.run([*PROGRAMS[language], code], cwd=folder, env=variables, check=True)


if __name__ == "__main__":
    if Path(wayfold.__file__).resolve().parent == CHECKOUT:
        sys.exit("This Python imports wayfold from the checkout. Use one with an install.")
    for name, start in FOLDERS.items():
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(CHECKOUT / "examples", Path(folder, "examples"))
            began = time.perf_counter()
            run_tutorial(CHECKOUT / "docs" / name, Path(folder, start))
        print(f"{name} ran in {time.perf_counter() - began:.0f} s.", flush=True)
