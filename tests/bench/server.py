"""The team server's pages with a short history and a long one, and how fast it takes runs.

python tests/bench/server.py [--runs 100000]
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "helpers"))
sys.path.append(str(Path(__file__).parents[2]))

from support import Project, case, check, run_of, suite

import canary

FEW, SUITES, ROUNDS = 1000, 10, 60
PAGES = {
    "history": "/",
    "a run": "/runs/{id}",
    "history, filtered": "/?name=suite-3&branch=main",
    "history, an old page": "/?before=500",
    "suites": "/suites",
    "unstable cases": "/cases",
}


def fill(db, count):
    """Runs of ten cases, a tenth of them failed, stored as the server stores them."""
    sample = {"output": "You have 30 days to return it. " * 4, "cost_usd": 0.001, "latency_ms": 800}
    answers = {f"case-{number}": [sample] for number in range(10)}
    good, bad = (run_of(answers, check("contains", days)) for days in ("30 days", "60 days"))
    store, choose = canary.Store(db), random.Random(0)
    history = canary.RunHistory(store)
    with store.open_database() as held:  # so that the log is not folded in after every run
        held.execute("SELECT * FROM history")
        for number in range(count):
            run = (bad if choose.random() < 0.1 else good) | {"suite": f"suite-{number % SUITES}"}
            branch = choose.choice(["main", f"topic-{number // 100}"])
            history.add(run, branch=branch, commit=choose.randbytes(20).hex())


def milliseconds(team, path):
    started = time.perf_counter()
    team.page(path)
    return (time.perf_counter() - started) * 1000


def compare_pages(project, many):
    with contextlib.ExitStack() as stack:
        teams = {}
        for count in (FEW, many):
            fill(db := project.folder / f"{count}.db", count)
            print(f"{count:,} runs take {db.stat().st_size >> 20:,} MB")
            teams[count] = stack.enter_context(project.serve("--db", db))
        choose = random.Random(0)
        for name, path in PAGES.items():
            rounds = [
                [milliseconds(teams[n], path.format(id=choose.randint(1, n))) for n in teams]
                for _ in range(ROUNDS)
            ]
            short, long = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name:22} {short:6.1f} ms {long:6.1f} ms {long / short:5.2f} times")


def post_runs(project):
    body = suite(case(check("contains", "hello")))
    with project.serve() as team, ThreadPoolExecutor(20) as pool:
        started = time.perf_counter()
        ids = set(pool.map(lambda _: team.ok("POST", "/api/runs", body)["id"], range(3000)))
        print(f"20 writers: {len(ids):,} ids in {time.perf_counter() - started:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    many = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        post_runs(Project(Path(folder)))
        compare_pages(Project(Path(folder)), many)


if __name__ == "__main__":
    main()
