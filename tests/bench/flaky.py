"""Drives `record` and `check` over apps that are as flaky as real agents, and prints how often each
kind of change blocks.

    python tests/bench/flaky.py DATA [--suites 300] [--replies sentence|label|prose] [--repeat N]

DATA holds flaky.jsonl: on each line an agent, whose `cases` map each task to its results, such as
"11011". A beta distribution is fitted to an agent's tasks, and each task that ever passed gets a
pass rate from its posterior. The app then passes that task's check at that rate.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from drift import average, cli, share, table

# Each kind of app has its replies for a pass, and then for a failure. The check looks for "done".
REPLIES = {
    "sentence": (["The task is done."], ["The task was left open."]),
    "label": (["done"], ["FAILED"]),
    "prose": (
        [
            "All done: 12 files were changed.",
            "It is done, and I changed 12 files.",
            "done (12 files)",
        ],
        ["I could not finish, as 3 tests fail.", "Sorry, the build is broken.", "It timed out."],
    ),
}

APP = """
import json, pathlib, random
settings = json.loads(pathlib.Path(__file__).with_name("app.json").read_text())
generators = [random.Random(f"{settings['seed']} {n}") for n in range(len(settings["rates"]))]
def reply(prompt):
    generator = generators[int(prompt)]
    good, bad = settings["replies"]
    return generator.choice(good if generator.random() < settings["rates"][int(prompt)] else bad)
"""


def fit_beta(results):
    """Return the beta-binomial's parameters that fit the tasks' results best, by a grid search."""

    def log_beta(a, b):
        return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)

    def log_likelihood(prior):
        a, b = prior
        return sum(log_beta(a + r.count("1"), b + r.count("0")) - log_beta(a, b) for r in results)

    grid = [0.02 * 1.25**step for step in range(30)]
    return max(itertools.product(grid, grid), key=log_likelihood)


def agent_rates(agent, generator):
    a, b = agent["prior"]
    results = (each for each in agent["cases"].values() if "1" in each)
    return [generator.betavariate(a + each.count("1"), b + each.count("0")) for each in results]


def measure(task, replies, flags):
    """Record an app, and return the outcome of `check` after each kind of change."""
    seed, rates, changes = task
    generator = random.Random(seed)
    suite = {
        "providers": [{"name": "python", "options": {"function": "app.py:reply"}}],
        "assertions": [{"type": "contains", "value": "done"}],
        "cases": [{"name": str(n), "prompt": str(n)} for n in range(len(rates))],
    }

    def run(command, rates, *flags):
        settings = {"seed": generator.random(), "rates": rates, "replies": REPLIES[replies]}
        Path("app.json").write_text(json.dumps(settings))
        return cli(command, *flags)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("canary.json").write_text(json.dumps(suite))
        Path("app.py").write_text(APP)
        recorded = run("record", rates)["results"]
        changed = {"unchanged": rates, "30% fewer passes": [0.7 * rate for rate in rates]}
        changed["20% fewer passes"] = [0.8 * rate for rate in rates]
        if steady := [n for n, case in enumerate(recorded) if case["pass_rate"] == 1]:
            chosen = generator.choice(steady)
            for change, rate in [("one case broken", 0), ("one case passes half the time", 0.5)]:
                changed[change] = [*rates[:chosen], rate, *rates[chosen + 1 :]]
        runs = {name: run("check", changed[name], *flags) for name in changes if name in changed}
    return {
        name: {"verdict": each["verdict"], "calls": each["spend"]["calls"] / len(rates)}
        for name, each in runs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("data", type=Path, help="the folder of flaky.jsonl")
    parser.add_argument("--suites", type=int, default=300, help="for each row")
    parser.add_argument("--replies", choices=REPLIES, default="sentence")
    parser.add_argument("--repeat", help="draw exactly so many samples, as `--outputs` would have")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    lines = (arguments.data / "flaky.jsonl").read_text(encoding="utf-8").splitlines()
    agents = [each | {"prior": fit_beta(each["cases"].values())} for each in map(json.loads, lines)]
    generator = random.Random(arguments.seed)
    drawn = itertools.islice(itertools.cycle(agents), arguments.suites)
    main_changes = ["unchanged", "one case broken", "30% fewer passes"]
    other_changes = ["20% fewer passes", "one case passes half the time"]
    groups = {
        "Real agents' rates": (
            [agent_rates(each, generator) for each in drawn],
            main_changes + other_changes,
        ),
        "Ten cases at 90%": ([[0.9] * 10] * arguments.suites, main_changes),
        "Ten cases at 98%": ([[0.98] * 10] * arguments.suites, main_changes),
    }
    flags = ["--repeat", arguments.repeat] if arguments.repeat else []
    rows = []
    with ProcessPoolExecutor() as pool:
        for group, (suites, changes) in groups.items():
            tasks = [(generator.random(), rates, changes) for rates in suites]
            measured = list(
                pool.map(partial(measure, replies=arguments.replies, flags=flags), tasks)
            )
            for change in changes:
                outcomes = [each[change] for each in measured if change in each]
                shares = share(outcomes), share(outcomes, "warn")
                rows.append([group, change, *shares, average(outcomes, "calls")])
    table(["Suites", "Change", "Blocked", "Warned", "Calls per case"], rows)


if __name__ == "__main__":
    main()
