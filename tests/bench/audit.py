"""Measure `audit`: its speed, and how well its suggestions and forecasts hold on real answers.

    python tests/bench/audit.py                      # speed
    python tests/bench/audit.py --data PATH/TO/drift # the rest, from drift.jsonl

Run it with the Python of an environment in which this project is installed with its extras.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import canary

COMMAND = Path(sys.executable).with_name("canary")
OOPS = {"type": "not_contains", "value": "oops"}
CASES = 1000
THINGS = ["keyboard", "monitor", "cable", "laptop", "printer", "headset", "camera", "router"]
FORECASTS_A_SUITE = 12


def prose(number, chance):
    thing, days, price = chance.choice(THINGS), chance.randint(7, 60), chance.randint(5, 400)
    return (
        f"Thank you for asking about order {number + 1000}. You can return the {thing} within "
        f"{days} days of delivery, and we will refund ${price}.99 to the card that you paid with. "
        f"Shipping is free, but the {thing} must be in its box. We do not accept returns of "
        "opened software. If anything is unclear, please reply to this message and a member of "
        "our team will help you within 2 working days."
    )


def workloads():
    """Each has its checks for a case's number, and its answer."""
    schema = {"type": "object", "required": ["order", "eligible", "text"]}

    def four_checks(number):
        regex = {"type": "regex", "value": r"ORD-\d{6}"}
        own = {"type": "contains", "value": f"ORD-{number:06}"}
        return [own, OOPS, regex, {"type": "json_schema", "value": schema}]

    def document(number, chance):
        fields = {"order": f"ORD-{number:06}", "eligible": True, "text": prose(number, chance)}
        return json.dumps(fields)

    leak_checks = [{"type": "no_pii"}, {"type": "no_secrets"}, {"type": "language", "value": "en"}]
    return {
        "prose, not_contains alone": (lambda number: [OOPS], prose),
        "prose, leak and language checks": (lambda number: leak_checks, prose),
        "JSON, four checks": (four_checks, document),
    }


def seconds(*arguments, folder):
    """With cached bytecode: compiling would add the same to both, and flatter the ratio."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    subprocess.run(
        [COMMAND, *arguments], check=True, cwd=folder, env=env, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - started


def write_workload(folder, checks, answer):
    chance = random.Random(0)
    cases = [{"name": f"c{n}", "prompt": f"q{n}", "assertions": checks(n)} for n in range(CASES)]
    rows = [{"case_id": f"c{n}", "output": answer(n, chance)} for n in range(CASES)]
    Path(folder, "canary.json").write_text(json.dumps({"cases": cases}, indent=1))
    Path(folder, "outputs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(folder, "five.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * 5))
    seconds("record", "--outputs", "five.jsonl", "--baseline", "base.json", folder=folder)


def measure_speed(rounds):
    flags = ["--outputs", "outputs.jsonl"]
    commands = [["run", *flags], ["audit", *flags]]
    for name, workload in workloads().items():
        with tempfile.TemporaryDirectory() as folder:
            write_workload(folder, *workload)
            times = [[seconds(*each, folder=folder) for each in commands] for _ in range(rounds)]
            run, audit = map(statistics.median, zip(*times, strict=True))
            compared = seconds("audit", *flags, "--baseline", "base.json", folder=folder)
        print(
            f"{name:32} run {run:.2f} s, audit {audit:.2f} s ({audit / run:.1f}x), "
            f"with a baseline {compared:.1f} s ({compared / run:.0f}x)"
        )


def suite_of(row):
    cases = enumerate(row["cases"])
    named = [{"name": f"c{n}", "prompt": "{q}", "vars": {"q": c["prompt"]}} for n, c in cases]
    return {"assertions": [OOPS], "cases": named}


def outputs_of(row, side, count=None):
    """A blank answer fails with any check at all, so it says nothing of the suggestions."""
    answers = enumerate([text for text in case[side] if text.strip()] for case in row["cases"])
    return [{"case_id": f"c{n}", "output": text} for n, own in answers for text in own[:count]]


def with_suggestions(suite, result):
    def added(names):
        return [each["check"] for each in result["suggestions"] if each["cases"] == names]

    cases = [case | {"assertions": added([case["name"]])} for case in suite["cases"]]
    return {"assertions": suite["assertions"] + added([]), "cases": cases}


def suggestion_counts(row, samples):
    """Suggestions come from some of the baseline's samples, and meet the candidate's."""
    suite, outputs = suite_of(row), outputs_of(row, "baseline", samples)
    before = canary.audit(suite, outputs=outputs)
    better = with_suggestions(suite, before)
    after = canary.audit(better, outputs=outputs, seed=1)
    seen, unseen = (
        canary.run(better, outputs=each)["results"]
        for each in (outputs, outputs_of(row, "candidate"))
    )
    return Counter(
        before=before["score"],
        after=after["score"],
        seen=statistics.mean(case["pass_rate"] for case in seen),
        unseen=statistics.mean(case["pass_rate"] for case in unseen),
        suites=1,
    )


def forecast_counts(row):
    """Each forecast, from one new sample a case, against a comparison that has all five."""
    suite = suite_of(row)
    baseline = canary.run(suite, outputs=outputs_of(row, "baseline"))
    result = canary.audit(suite, outputs=outputs_of(row, "candidate", 1), baseline=baseline)
    whole = [each for each in result["survivors"] if "[..." not in each["output"]]
    real = [each for each in whole if each["mutation"] != "credential"]  # which is not shown
    counts = Counter()
    for mutant in random.Random(row["id"]).sample(real, FORECASTS_A_SUITE):
        outputs = [
            each | {"output": mutant["output"]} if each["case_id"] == mutant["case"] else each
            for each in outputs_of(row, "candidate")
        ]
        findings = canary.gate(canary.run(suite, outputs=outputs), baseline)["findings"]
        blocks = any(finding["verdict"] == "block" for finding in findings)
        counts[bool(mutant["drift"]), blocks] += 1
    return counts


def measure_accuracy(folder, step):
    rows = map(json.loads, (folder / "drift.jsonl").read_text(encoding="utf-8").splitlines())
    rows = [row for row in rows if row["kind"] == "null" and not row["resplit"]][::step]
    for source in sorted({row["source"] for row in rows}):
        for samples in (1, 5):
            own = (suggestion_counts(row, samples) for row in rows if row["source"] == source)
            sums = sum(own, Counter())
            shares = {key: f"{sums[key] / sums['suites']:.0%}" for key in sums}
            print(
                f"{source:14} {sums['suites']:2} suites, {samples} samples: score "
                "{before} to {after}; answers that pass: {seen} of those seen, "
                "{unseen} of others".format(**shares)
            )
    counts = sum(map(forecast_counts, rows), Counter())
    for said in (True, False):
        told = counts[said, True] + counts[said, False]
        print(f"forecast {'caught' if said else 'missed'}: {told}, blocked: {counts[said, True]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of drift.jsonl")
    parser.add_argument("--step", type=int, default=1, help="take one suite in so many")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.data:
        measure_accuracy(arguments.data, arguments.step)
    else:
        measure_speed(arguments.rounds)


if __name__ == "__main__":
    main()
