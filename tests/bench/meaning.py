"""Drives `record` and `check` with the judge of examples/local-judge, and prints what blocks and
how often the judge is called.

    python tests/bench/meaning.py MEANING DRIFT [--tables edits unchanged ...] [--cache FILE]

MEANING holds meaning.jsonl: on each line the texts `old` and `new`, and whether the meaning
`changed`. DRIFT holds drift.jsonl, as for drift.py. It needs torch and transformers.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import runpy
import tempfile
from pathlib import Path

from compare import read_rows
from drift import APP, MODES, average, cli, of_kind, share, table

JUDGE_FILE = Path(__file__).absolute().parents[2] / "examples" / "local-judge" / "judge.py"
JAPANESE_SOURCE = "pfgen-bench"


class CountedJudge:
    """The example's judge, with a count of its calls and a file of the verdicts so far."""

    def __init__(self):
        self.example = runpy.run_path(str(JUDGE_FILE))
        self.source = JUDGE_FILE.read_text(encoding="utf-8")
        self.calls = 0
        self.verdicts = {}
        self.file = None

    def keep_in(self, file):
        self.file = file.absolute()
        self.file.touch()
        self.verdicts = dict(map(json.loads, self.file.read_text().splitlines()))

    def ask(self, prompt, texts):
        self.calls += 1
        question = json.dumps([self.source, *sorted(texts.values())])
        key = hashlib.sha256(question.encode()).hexdigest()
        if key not in self.verdicts:
            self.verdicts[key] = self.example["same_meaning"](prompt, texts)
            if self.file:
                with self.file.open("a") as lines:
                    print(json.dumps([key, self.verdicts[key]]), file=lines)
        return self.verdicts[key]


JUDGE = CountedJudge()


def ask(prompt, vars):
    return JUDGE.ask(prompt, vars)


def measure(cases, flags=(), with_judge=True):
    """Record the cases' `baseline`, check their `candidate`, and return the outcome."""
    suite = {
        "providers": [{"name": "python", "options": {"function": "app.py:reply"}}],
        "cases": [{"name": str(n), "prompt": str(n)} for n in range(len(cases))],
    }
    if with_judge:
        options = {"function": "counted.py:ask", "timeout": 600}
        suite["drift_judge"] = {"name": "python", "options": options}
    rows = [{"case_id": n, "output": t} for n, case in enumerate(cases) for t in case["baseline"]]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("canary.json").write_text(json.dumps(suite))
        Path("app.py").write_text(APP)
        Path("counted.py").write_text("from __main__ import ask")
        Path("samples.json").write_text(json.dumps([case["candidate"] for case in cases]))
        Path("baseline.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert cli("record", "--outputs", "baseline.jsonl")["passed"]
        JUDGE.calls = 0
        run = cli("check", *flags)
    blocking = [finding for finding in run["findings"] if finding["verdict"] == "block"]
    assert all(finding["kind"] != "error" for finding in blocking), blocking
    return {
        "verdict": run["verdict"],
        "judge calls": JUDGE.calls / len(cases),
        "app calls": sum(len(case["samples"]) for case in run["results"]) / len(cases),
        "reasons": [f"{finding['key']}: {finding['message']}" for finding in blocking],
    }


def edited_case(edit):
    return {"baseline": [edit["old"]] * 5, "candidate": [edit["new"]] * 5}


def is_steady(suite):
    return all(len({*case["baseline"], *case["candidate"]}) == 1 for case in suite["cases"])


def edits_table(edits, suites, verbose):
    """Each edit as a suite of one case, and then all the synonyms as one reworded suite."""
    synonyms = [edit for edit in edits if not edit["changed"]]
    groups = {
        "One contradiction": [[edited_case(edit)] for edit in edits if edit["changed"]],
        "One synonym": [[edited_case(edit)] for edit in synonyms],
        "A synonym in every case": [list(map(edited_case, synonyms))],
    }
    rows = []
    for name, group in groups.items():
        alone, judged = ([measure(cases, (), on) for cases in group] for on in (False, True))
        rows.append([name, share(alone), share(judged), average(judged, "judge calls")])
        for cases, outcome in zip(group, judged, strict=True) if verbose else []:
            if (outcome["verdict"] == "block") != (name == "One contradiction"):
                print(cases[0]["baseline"][0], cases[0]["candidate"][0], outcome["reasons"])
    table(["Change", "Blocked with no judge", "With the judge", "Judge calls per case"], rows)


def unchanged_table(edits, suites, verbose):
    for mode in ("default", "--repeat 5"):
        groups = {"All": []}
        for suite in of_kind(suites, "null"):
            pair = [measure(suite["cases"], MODES[mode], on) for on in (False, True)]
            groups["All"].append(pair)
            groups.setdefault("steady" if is_steady(suite) else suite["source"], []).append(pair)
            if verbose:
                print(suite["id"], mode, *pair, flush=True)
        rows = []
        for name, pairs in groups.items():
            alone, judged = zip(*pairs, strict=True)
            shares = [share(side, v) for v in ("block", "warn") for side in (alone, judged)]
            calls = [average(side, "app calls") for side in (alone, judged)]
            rows.append([name, *shares, *calls, average(judged, "judge calls")])
        header = ["Blocked", "with the judge", "Warned", "with the judge", "App calls per case"]
        table([f"Unchanged, {mode}", *header, "with the judge", "Judge calls per case"], rows)


def among_noise_table(edits, suites, verbose):
    """Each contradiction as one more case of an unchanged suite whose answers vary."""
    noisy = itertools.cycle(suite for suite in of_kind(suites, "null") if not is_steady(suite))
    groups = {}
    for edit, suite in zip((edit for edit in edits if edit["changed"]), noisy, strict=False):
        outcome = measure([edited_case(edit), *suite["cases"]])
        is_caught = any(reason.startswith("python/0: ") for reason in outcome["reasons"])
        if outcome["verdict"] == "block" and not is_caught:
            outcome["verdict"] = "blocked for another case"
        for name in ("All", suite["source"]):
            groups.setdefault(name, []).append(outcome)
        if verbose:
            print(suite["id"], edit["new"], outcome, flush=True)
    rows = [[name, share(each), share(each, "warn")] for name, each in groups.items()]
    table(["One contradiction among the cases of", "Blocked", "Warned"], rows)


def changed_table(edits, suites, verbose):
    """Suites that should block. The judge can add a block to them, but also take one away."""
    groups = {}
    for suite in (suite for suite in suites if suite["label"]):
        pair = [measure(suite["cases"], (), on) for on in (False, True)]
        for name in (suite["kind"].partition(":")[0], suite["kind"]):
            groups.setdefault(name, []).append(pair)
        if verbose and pair[0]["verdict"] != pair[1]["verdict"]:
            print(suite["id"], suite["kind"], *pair, flush=True)
    rows = [[name, *map(share, zip(*groups[name], strict=True))] for name in sorted(groups)]
    table(["Changed suites", "Blocked with no judge", "With the judge"], rows)


TABLES = {
    "edits": edits_table,
    "unchanged": unchanged_table,
    "among-noise": among_noise_table,
    "changed": changed_table,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("meaning", type=Path, help="the folder of meaning.jsonl")
    parser.add_argument("drift", type=Path, help="the folder of drift.jsonl")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep the judge's verdicts")
    parser.add_argument("-v", "--verbose", action="store_true", help="list single outcomes")
    arguments = parser.parse_args()
    if arguments.cache:
        JUDGE.keep_in(arguments.cache)
    edits = read_rows(arguments.meaning / "meaning.jsonl")
    suites = read_rows(arguments.drift / "drift.jsonl")
    repeated = (suite for suite in suites if len(suite["cases"][0]["baseline"]) > 1)
    english = [suite for suite in repeated if suite["source"] != JAPANESE_SOURCE]
    for name in arguments.tables:
        TABLES[name](edits, english, arguments.verbose)


if __name__ == "__main__":
    main()
