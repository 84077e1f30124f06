"""How long a replay takes when the model has changed, so that every call is a miss.

python tests/bench/misses.py [--cases 1000 3000]
"""

import argparse
import random
import string
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))
sys.path.append(str(Path(__file__).parents[2]))

from servers import Server
from support import case, check, suite

import canary

SYSTEM_PROMPT = "Today is 2026-03-01. You answer questions about orders, kindly and briefly. " * 5


def questions(count):
    """Of 30 words each, from a vocabulary of 2,000."""
    generator = random.Random(1)
    words = ["".join(generator.choices(string.ascii_lowercase, k=6)) for _ in range(2000)]
    return [" ".join(generator.choices(words, k=30)) for _ in range(count)]


def measure(server, tape, count):
    def asking(model, prefix="case", **keys):
        cases = (
            case(check("contains", "ok"), name=f"{prefix}-{number}", prompt=prompt)
            for number, prompt in enumerate(questions(count))
        )
        return suite(*cases, on=server.model(model=model, system_prompt=SYSTEM_PROMPT), **keys)

    assert canary.run(asking("small"), record_calls=tape)["passed"]
    for name, data, misses in [
        ("no miss", asking("small"), 0),
        ("another model", asking("large"), count),
        ("and renamed cases", asking("large", "renamed"), count),
        ("and replay_ignore", asking("large", "renamed", replay_ignore=[r"\d{4}-\d\d"]), count),
    ]:
        started = time.perf_counter()
        run = canary.run(data, replay_calls=tape)
        yield name, time.perf_counter() - started
        errors = (each["error"] for each in run["results"])
        assert sum(error.endswith("in model: [-small-]{+large+}") for error in errors) == misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=[1000, 3000])
    for count in parser.parse_args().cases:
        with Server() as server, tempfile.TemporaryDirectory() as folder:
            for name, seconds in measure(server, Path(folder) / "calls.jsonl", count):
                print(f"{count:>6,} cases, {name:<18} {seconds:5.1f} s", flush=True)


if __name__ == "__main__":
    main()
