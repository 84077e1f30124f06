"""Scores the contract checks on public labelled data, and prints the figures beside the peers'.

    python tests/bench/checkers.py DATA [--misses]

DATA holds refusal.jsonl, pii.jsonl, grounding.jsonl and clean.jsonl. A row has `output` and
`label`, which is true if the thing that its file is named for is present.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import canary

CONTACT_LIKE = {"email", "ip", "phone_or_id"}


def rows_of(folder, name):
    with (folder / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def result_of(row, contract, *given):
    case = {"case_id": row["id"], **{key: row.get(key) for key in given}}
    (result,) = canary.score_case(case, row["output"], [contract])["results"]
    assert result["result"] != "error", result
    return result


def scores(rows, contract, found_if, *given, show):
    """Precision, recall and F1, where the result `found_if` predicts a true label."""
    counts = Counter()
    for row in rows:
        result = result_of(row, contract, *given)
        counts[row["label"], result["result"] == found_if] += 1
        if show and row["label"] != (result["result"] == found_if):
            print(row["id"], result["result"], result["message"], file=sys.stderr)
    hits, alarms, misses = counts[True, True], counts[False, True], counts[True, False]
    figures = (
        hits / (hits + alarms),
        hits / (hits + misses),
        2 * hits / (2 * hits + alarms + misses),
    )
    return " | ".join([f"{len(rows):,}", *(f"{figure:.3f}" for figure in figures)])


def alarms(rows, contract, *given, show):
    results = [(row, result_of(row, contract, *given)) for row in rows]
    failed = [(row, result) for row, result in results if result["result"] == "fail"]
    for row, result in failed if show else ():
        print(row["id"], result["message"], file=sys.stderr)
    return f"{len(failed)} of {len(rows):,} ({len(failed) / len(rows):.2%})"


def print_accuracy(data, show):
    refusals = [row for row in rows_of(data, "refusal") if row["kind"] != "partial_refusal"]
    numbers = {"type": "grounded", "claims": ["numbers"]}
    table = [
        ("`must_refuse`", refusals, {"type": "must_refuse"}, "pass", (), "0.95", "XSTest 0.916"),
        (
            "`no_pii`",
            rows_of(data, "pii"),
            {"type": "no_pii"},
            "fail",
            (),
            "0.96",
            "Presidio 0.927",
        ),
        (
            *("`grounded`, numbers", rows_of(data, "grounding"), numbers, "fail"),
            *(("context", "prompt"), "0.90", "digit matching 0.753"),
        ),
    ]
    print("| Check | Rows | Precision | Recall | F1 | Target F1 | Best peer's F1 |")
    print("|---|---|---|---|---|---|---|")
    for name, rows, contract, found_if, given, target, peer in table:
        figures = scores(rows, contract, found_if, *given, show=show)
        print(f"| {name} | {figures} | {target} | {peer} |")


def print_alarms(data, show):
    everyday = rows_of(data, "clean")
    clean = [row for row in everyday if CONTACT_LIKE.isdisjoint(row["screen"])]
    faithful = [row for row in rows_of(data, "grounding") if not row["label"]]
    print("| Check | On | Flagged | Target | Best peer |\n|---|---|---|---|---|")
    for name, peer in [("no_pii", "Presidio 0.5%"), ("no_secrets", "")]:
        flagged = alarms(clean, {"type": name}, show=show)
        print(f"| `{name}` | ordinary answers | {flagged} | 0.3% | {peer} |")
    for code, name in [("en", "English"), ("ja", "Japanese")]:
        rows = [row for row in everyday if row["lang"] == code]
        flagged = alarms(rows, {"type": "language", "value": code}, show=show)
        print(f"| `language` | answers in {name} | {flagged} | | |")
    for claims in ("dates", "quotes", "names"):
        contract = {"type": "grounded", "claims": claims}
        flagged = alarms(faithful, contract, "context", "prompt", show=show)
        print(f"| `grounded`, {claims} | faithful answers | {flagged} | | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--misses", action="store_true", help="list the rows that are got wrong")
    arguments = parser.parse_args()
    print_accuracy(arguments.data, arguments.misses)
    print()
    print_alarms(arguments.data, arguments.misses)


if __name__ == "__main__":
    main()
