"""Time a one-case run as a whole process, beside llm-canary.

    python tests/bench/startup.py --peer PATH/TO/llm-canary

Run it with the Python of an environment in which this project is installed with PyYAML. The
commands take turns, so that a busy moment slows them alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CANARY = Path(__file__).parents[2] / "canary.py"
CASE = {"name": "c", "prompt": "hello", "assertions": [{"type": "contains", "value": "hello"}]}


def milliseconds(command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=env)
    return (time.perf_counter() - started) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the llm-canary 0.4.0 command")
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        as_yaml, as_json = Path(folder, "suite.yaml"), Path(folder, "suite.json")
        for path in (as_yaml, as_json):
            path.write_text(json.dumps({"cases": [CASE]}))
        commands = {
            "llm-canary, YAML": [arguments.peer, "run", as_yaml],
            "canary (installed), YAML": [Path(sys.executable).with_name("canary"), "run", as_yaml],
            "python canary.py, YAML": [sys.executable, CANARY, "run", as_yaml],
            "python canary.py, JSON": [sys.executable, CANARY, "run", as_json],
        }
        rounds = [list(map(milliseconds, commands.values())) for _ in range(arguments.rounds + 1)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name:26} {median:5.0f} ms  {medians[0] / median:.2f}x")


if __name__ == "__main__":
    main()
