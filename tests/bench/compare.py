"""Drives `canary.compare` over real agents' pass rates and GPT-4's recorded verdicts, and prints
how often it is right.

    python tests/bench/compare.py FLAKY JUDGED [--tables winners verdicts] [--suites 1000]

FLAKY holds flaky.jsonl, of which apps are made as in flaky.py. JUDGED holds judged.jsonl: on each
line a `pair` of models, a `question`, `answer_1`, `answer_2`, and the winner when each was shown
first (`shown_1_first`, `shown_2_first`).
"""

import argparse
import itertools
import json
import random
import statistics
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from drift import table
from flaky import agent_rates, fit_beta

import canary

SAMPLES = 3
CHANGES = {"the same app": 1, "30% fewer passes": 0.7, "10% fewer passes": 0.9}


def read_rows(file):
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def run_of(prompts, answers, assertions=()):
    """Return the run of an app that gave these answers, a list for each prompt."""
    suite = {
        "providers": [{"name": "echo"}],
        "assertions": list(assertions),
        "cases": [{"name": str(n), "prompt": prompt} for n, prompt in enumerate(prompts)],
    }
    rows = [{"case_id": n, "output": text} for n, texts in enumerate(answers) for text in texts]
    return canary.run(suite, outputs=rows)


def flaky_run(rates, generator):
    answers = [generator.choices(["done", "failed"], [rate, 1 - rate], k=SAMPLES) for rate in rates]
    return run_of(["Do it."] * len(rates), answers, [{"type": "equals", "value": "done"}])


def measure(rates, factor, generator):
    """Compare an app with one whose rates are `factor` times its own, in either order."""
    sides = [rates, [factor * rate for rate in rates]]
    original = generator.randrange(2)
    if original:
        sides.reverse()
    result = canary.compare(*(flaky_run(side, generator) for side in sides))
    first, second = map(statistics.fmean, sides)
    low, high = result["difference"]["interval"]
    least, most = result["sides"][0]["interval"]
    return Counter(
        original=result["winner"] == result["sides"][original]["label"],
        other=result["winner"] == result["sides"][1 - original]["label"],
        covers_difference=low <= second - first <= high,
        covers_rate=least <= first <= most,
    )


def winners_table(arguments):
    agents = read_rows(arguments.flaky / "flaky.jsonl")
    agents = [each | {"prior": fit_beta(each["cases"].values())} for each in agents]
    generator = random.Random(arguments.seed)
    drawn = itertools.islice(itertools.cycle(agents), arguments.suites)
    whole = [agent_rates(each, generator) for each in drawn]
    sizes = f"{min(map(len, whole))} to {max(map(len, whole))}"
    rows = []
    for cases, suites in {sizes: whole, "10": [generator.sample(s, 10) for s in whole]}.items():
        for change, factor in CHANGES.items():
            counts = sum((measure(rates, factor, generator) for rates in suites), Counter())
            keys = "original", "other", "covers_difference", "covers_rate"
            rows.append([cases, change, *(f"{counts[key] / len(suites):.1%}" for key in keys)])
    header = ["Cases", "The other side", "The original wins", "The other wins"]
    table([*header, "True difference covered", "True pass rate covered"], rows)


def replaying_judge(rows):
    """Return a judge that gives the verdict that was recorded for the order it is shown."""
    verdicts = {}
    for row in rows:
        for a, b in ("12", "21"):
            letters = {f"model_{a}": "A", f"model_{b}": "B", "tie": "tie"}
            shown = row["question"], row[f"answer_{a}"], row[f"answer_{b}"]
            verdicts[shown] = letters[row[f"shown_{a}_first"]]

    def judge(prompt, vars):
        winner = verdicts[vars["prompt"], vars["a"], vars["b"]]
        return json.dumps({"reason": "as recorded", "winner": winner})

    return judge


def always_a(prompt):
    return json.dumps({"reason": "it came first", "winner": "A"})


def recorded_counts(rows):
    """Return the second model's wins, losses and ties, and the verdicts that flipped."""
    both = Counter((row["shown_1_first"], row["shown_2_first"]) for row in rows)
    wins, losses = both["model_2", "model_2"], both["model_1", "model_1"]
    ties = len(rows) - wins - losses
    return [wins, losses, ties, ties - both["tie", "tie"]]


def judged_counts(rows, judge):
    questions = [row["question"] for row in rows]
    runs = (run_of(questions, [[row[key]] for row in rows]) for key in ("answer_1", "answer_2"))
    result = canary.compare(*runs, judge={"name": "python", "options": {"function": judge}})
    found = result["preference"]
    assert not found["errors"], result["findings"]
    return [found["wins"], found["losses"], found["ties"], round(found["flip_rate"] * len(rows))]


def verdicts_table(arguments):
    by_pair = {}
    for row in read_rows(arguments.judged / "judged.jsonl"):
        by_pair.setdefault(str(row["pair"]), []).append(row)
    lines = []
    for pair, rows in by_pair.items():
        judged = (judged_counts(rows, judge) for judge in (replaying_judge(rows), always_a))
        counts = [recorded_counts(rows), *judged]
        lines.append([pair, *(" / ".join(map(str, each)) for each in counts)])
    table(["Wins / losses / ties / flips", "Recorded", "Replayed", 'Always "A"'], lines)


TABLES = {"winners": winners_table, "verdicts": verdicts_table}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("flaky", type=Path, help="the folder of flaky.jsonl")
    parser.add_argument("judged", type=Path, help="the folder of judged.jsonl")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--suites", type=int, default=1000, help="for each row of `winners`")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.tables:
        TABLES[name](arguments)


if __name__ == "__main__":
    main()
