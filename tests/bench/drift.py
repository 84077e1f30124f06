"""Drives `record` and `check` over real sampled answers, and prints how often each kind blocks.

    python tests/bench/drift.py DATA [--tables main reshuffled large partial] [--embedder URL]

DATA holds drift.jsonl: on each line a suite, with `kind` (null, real:..., injected:...) and
`cases`, each with `prompt` and the lists `baseline` and `candidate`.
"""

import argparse
import contextlib
import hashlib
import io
import json
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import canary

MODES = {"--repeat 5": ["--repeat", "5"], "default": []}

# Gives a case's samples in turn. Some cases have only four, and then the first comes again.
APP = """
import itertools, json, pathlib
samples = json.loads(pathlib.Path(__file__).with_name("samples.json").read_text())
turns = [itertools.cycle(each) for each in samples]
def reply(prompt):
    return next(turns[int(prompt)])
"""


def cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = canary.main([*arguments, "--json"])
    assert status in (0, 1), arguments
    return json.loads(printed.getvalue())


def measure(suite, embedder=None):
    """For each mode: the verdict, the calls a case, the seconds taken and what blocked."""
    cases = suite["cases"]
    spec = {
        "providers": [{"name": "python", "options": {"function": "app.py:reply"}}],
        "cases": [{"name": str(n), "prompt": str(n)} for n in range(len(cases))],
    }
    if embedder:
        spec["embedder"] = {"name": "openai", "options": {"base_url": embedder, "max_chars": 400}}
    rows = [{"case_id": n, "output": t} for n, case in enumerate(cases) for t in case["baseline"]]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("canary.json").write_text(json.dumps(spec))
        Path("app.py").write_text(APP)
        Path("samples.json").write_text(json.dumps([case["candidate"] for case in cases]))
        Path("baseline.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert cli("record", "--outputs", "baseline.jsonl")["passed"]
        return {mode: check(flags) for mode, flags in MODES.items()}


def check(flags):
    started = time.perf_counter()
    run = cli("check", *flags)
    blocking = [finding for finding in run["findings"] if finding["verdict"] == "block"]
    assert all(finding["kind"] != "error" for finding in blocking), blocking
    return {
        "verdict": run["verdict"],
        "calls": sum(len(case["samples"]) for case in run["results"]) / len(run["results"]),
        "seconds": time.perf_counter() - started,
        "reasons": [f"{finding['key']}: {finding['message']}" for finding in blocking],
    }


def llm_canary(suite):
    """Its rule: one sample a side, words hashed into 256 slots, and a cosine of at least 0.8."""

    def vector(text):
        slots = Counter()
        for word in re.findall(r"\w+", text.lower()):
            digest = hashlib.md5(word.encode()).digest()
            slots[digest[0]] += -1 if digest[4] % 2 else 1
        return slots

    def similarity(case):
        old, new = vector(case["baseline"][0]), vector(case["candidate"][0])
        sizes = math.hypot(*old.values()), math.hypot(*new.values())
        if not all(sizes):
            return not any(sizes)
        return sum(old[slot] * new[slot] for slot in old) / math.prod(sizes)

    drifted = min(map(similarity, suite["cases"])) < 0.8
    return {"verdict": "block" if drifted else "pass", "calls": 1}


def share(outcomes, verdict="block"):
    count = sum(outcome["verdict"] == verdict for outcome in outcomes)
    return f"{count}/{len(outcomes)} ({count / max(1, len(outcomes)):.1%})"


def average(outcomes, key):
    return f"{sum(outcome[key] for outcome in outcomes) / len(outcomes):.2f}"


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def of_kind(suites, prefix):
    return [suite for suite in suites if suite["kind"].startswith(prefix)]


def main_table(suites, measure_all, verbose):
    measured = [
        suite | outcomes | {"llm-canary 0.4.0": llm_canary(suite)}
        for suite, outcomes in zip(suites, measure_all(suites), strict=True)
    ]

    def outcomes(mode, prefix):
        return [suite[mode] for suite in of_kind(measured, prefix)]

    header = ["Mode", "Unchanged blocked", "Injected caught", "Real drift caught", "Calls a case"]
    rows = []
    for mode in [*MODES, "llm-canary 0.4.0"]:
        blocked = [share(outcomes(mode, kind)) for kind in ("null", "injected", "real")]
        unchanged = outcomes(mode, "null")
        rows.append([mode, *blocked, average(unchanged, "calls"), share(unchanged, "warn")])
    table([*header, "Unchanged warned"], rows)
    kinds = sorted({suite["kind"] for suite in suites} - {"null"})
    table(["Kind", *MODES], [[k, *(share(outcomes(mode, k)) for mode in MODES)] for k in kinds])
    for suite in measured if verbose else []:
        for mode in MODES:
            if (suite[mode]["verdict"] == "block") != suite["label"]:
                print(suite["id"], suite["kind"], mode, suite[mode]["reasons"])


def reshuffled_table(suites, measure_all, verbose):
    """Each unchanged suite five more times, with every case's samples dealt anew."""
    generator = random.Random(0)

    def dealt(case):
        samples = case["baseline"] + case["candidate"]
        generator.shuffle(samples)
        return {
            "baseline": samples[: len(case["baseline"])],
            "candidate": samples[len(case["baseline"]) :],
        }

    outcomes = measure_all(
        [{"cases": list(map(dealt, s["cases"]))} for s in of_kind(suites, "null") * 5]
    )
    by_mode = {mode: [outcome[mode] for outcome in outcomes] for mode in MODES}
    rows = [[mode, share(each), average(each, "calls")] for mode, each in by_mode.items()]
    table(["Mode", "Reshuffled blocked", "Calls a case"], rows)
    if verbose:
        print_reasons(by_mode["--repeat 5"])


def print_reasons(outcomes):
    for reason in (reason for outcome in outcomes for reason in outcome["reasons"]):
        print(reason)


def large_table(suites, measure_all, verbose):
    """Suites of cases drawn from the unchanged suites that share no sample, alone and with the
    edited cases of one injected suite among them."""
    pool = [case for s in of_kind(suites, "null") if not s["resplit"] for case in s["cases"]]
    faults = [[s["cases"][index] for index in s["altered"]] for s in of_kind(suites, "injected")]
    generator = random.Random(0)
    rows = []
    for size, count in [(200, 60), (1000, 20)]:
        drawn = [generator.sample(pool, size) for _ in range(count)]
        clean = measure_all([{"cases": cases} for cases in drawn])
        edits = generator.sample(faults, count)
        pairs = zip(edits, drawn, strict=True)
        faulty = measure_all([{"cases": edit + cases[len(edit) :]} for edit, cases in pairs])
        for mode in MODES:
            unchanged, injected = ([each[mode] for each in side] for side in (clean, faulty))
            costs = [average(unchanged, "calls"), average(unchanged, "seconds")]
            rows.append([f"{size:,}", mode, share(unchanged), share(injected), *costs])
            if verbose:
                print_reasons(unchanged)
    table(["Cases", "Mode", "Unchanged blocked", "Injected caught", "Calls a case", "s"], rows)


def partial_table(suites, measure_all, verbose):
    """Injected suites in which only some samples, chosen at random, keep their edit."""
    unedited = {
        (case["prompt"], *case["baseline"]): case["candidate"]
        for suite in of_kind(suites, "null")
        for case in suite["cases"]
    }
    generator = random.Random(0)

    def thinned(suite, kept):
        cases = list(suite["cases"])
        for index in suite["altered"]:
            case = cases[index]
            samples = list(unedited[case["prompt"], *case["baseline"]])
            for place in generator.sample(range(len(case["candidate"])), kept):
                samples[place] = case["candidate"][place]
            cases[index] = case | {"candidate": samples}
        return {"cases": cases}

    def can_be_thinned(suite):
        edited = [suite["cases"][index] for index in suite["altered"]]
        originals = [unedited.get((case["prompt"], *case["baseline"]), []) for case in edited]
        return all(len(each) == 5 for each in originals + [case["candidate"] for case in edited])

    injected = list(filter(can_be_thinned, of_kind(suites, "injected")))
    rows = []
    for kept in (4, 3, 2):
        outcomes = measure_all([thinned(suite, kept) for suite in injected])
        rows.append([f"{kept} of 5", *(share([o[mode] for o in outcomes]) for mode in MODES)])
    table(["Samples with the fault", *MODES], rows)


TABLES = {
    "main": main_table,
    "reshuffled": reshuffled_table,
    "large": large_table,
    "partial": partial_table,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder of drift.jsonl")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--embedder", metavar="URL", help="an OpenAI-compatible base URL")
    parser.add_argument("-v", "--verbose", action="store_true", help="list the wrong verdicts")
    arguments = parser.parse_args()
    with (arguments.data / "drift.jsonl").open(encoding="utf-8") as lines:
        suites = [json.loads(line) for line in lines]
    suites = [suite for suite in suites if len(suite["cases"][0]["baseline"]) > 1]
    with ProcessPoolExecutor() as pool:

        def measure_all(suites):
            return list(pool.map(partial(measure, embedder=arguments.embedder), suites))

        for name in arguments.tables:
            TABLES[name](suites, measure_all, arguments.verbose)


if __name__ == "__main__":
    main()
