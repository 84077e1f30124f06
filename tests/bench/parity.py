"""Run a folder of llm-canary suites through both tools, and list where the results differ.

    python tests/bench/parity.py --peer PATH/TO/llm-canary FOLDER

Suites that name anything but `echo` and `fixture` are only validated.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import yaml

CANARY = [sys.executable, Path(__file__).parents[2] / "canary.py"]


def is_offline(path):
    suite = yaml.safe_load(path.read_text(encoding="utf-8"))
    providers = [*suite.get("providers", []), suite.get("judge") or {}]
    return all(provider.get("name", "echo") in ("echo", "fixture") for provider in providers)


def facts(tool, path):
    """What the two tools should agree on, by name."""
    validated = subprocess.run([*tool, "validate", path], capture_output=True)
    found = {"validate's exit": validated.returncode}
    if is_offline(path):
        done = subprocess.run([*tool, "run", path, "--json"], capture_output=True)
        run = json.loads(done.stdout or "{}")
        found |= {"run's exit": done.returncode, "counts": (run.get("ok"), run.get("failed"))}
        for index, result in enumerate(run.get("results", [])):
            checks = [(check["type"], check["passed"]) for check in result["assertions"]]
            keys = ("provider", "case", "passed", "output", "cost_usd")
            found |= {f"results[{index}].{key}": result[key] for key in keys}
            found[f"results[{index}].assertions"] = checks
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the llm-canary 0.4.0 command")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    for path in sorted(arguments.folder.glob("*.yaml")):
        theirs, ours = facts([arguments.peer], path), facts(CANARY, path)
        differing = [name for name in theirs if theirs[name] != ours.get(name)]
        print(f"{path.name}: {len(theirs) - len(differing)} of {len(theirs)} facts agree")
        for name in differing:
            print(f"  {name}: {theirs[name]!r} there, {ours.get(name)!r} here")


if __name__ == "__main__":
    main()
