"""Set up an environment in this folder and run a task in it. It needs nothing but Python 3.11 or later."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# Each task: the extras that it needs, the folder that it runs in, and its arguments for Python.
TASKS = {
    "example": ([], "output", [str(ROOT / "vignettes" / "01_voters.py")]),
    "test": (["test"], ".", ["-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal"]),
    "docs": (["docs"], ".", ["-m", "sphinx", "-W", "-q", "docs", "docs/_build"]),
    "benchmarks": (["benchmarks"], ".", ["benchmarks/run.py"]),
    "install": (["test", "dask", "docs", "lint"], ".", ["-c", ""]),
}
OLDEST = ["statsmodels>=0.14,<0.15", "pandas>=2,<3"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments are passed on to the task.")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--old", action="store_true", help="use statsmodels 0.14 and pandas 2, in .venv-old")
    arguments, passed_on = parser.parse_known_args()
    extras, folder, command = TASKS[arguments.task]

    environment = ROOT / (".venv-old" if arguments.old else ".venv")
    python = str(environment / ("Scripts" if os.name == "nt" else "bin") / "python")
    if not (environment / "pyvenv.cfg").exists():
        venv.create(environment, with_pip=True)
    project = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {project} in {environment.name}", flush=True)
    pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--editable", project]
    if failure := subprocess.run(pip + OLDEST * arguments.old, cwd=ROOT).returncode:
        return failure
    (ROOT / folder).mkdir(exist_ok=True)
    return subprocess.run([python, *command, *passed_on], cwd=ROOT / folder).returncode


if __name__ == "__main__":
    sys.exit(main())
