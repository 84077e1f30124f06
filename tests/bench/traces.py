"""Compare what `read_trace` finds in a folder of real traces with its `expected.json`.

    python tests/bench/traces.py PATH/TO/traces

That file gives, for each trace, `tool_calls` (names in order) and `tokens` (`input`, `output` and,
if they are apart, `cache_read` and `cache_creation`).
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import canary


def tokens_of(steps):
    """The totals that a gate reports, or None where it holds them to be unknown."""
    samples = [
        each["samples"][0] for each in canary.check_trace(steps, {"max_steps": 0})["results"]
    ]
    counts = [[sample[key] for sample in samples] for key in ("input_tokens", "output_tokens")]
    return None if None in counts[0] else tuple(map(sum, counts))


def compare(path, expected):
    try:
        steps = canary.read_trace(path)
    except canary.SpecError:
        return "refused", "refused"
    calls = [step["tool"] for step in steps if step["type"] == "tool_call"]
    of_calls = "same" if calls == expected["tool_calls"] else f"DIFFERENT: {calls}"
    counts, found = dict(expected["tokens"] or {}), tokens_of(steps)
    output = counts.pop("output", None)
    if found is None:
        return of_calls, "unknown" if counts else "none"
    return of_calls, "same" if found == (sum(counts.values()), output) else f"DIFFERENT: {found}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    expected = json.loads((folder / "expected.json").read_text())
    rows = {name: compare(folder / name, each) for name, each in expected.items()}
    for name, (calls, tokens) in rows.items():
        print(f"calls {calls:8} tokens {tokens:8} {name}")
    for column, title in enumerate(["tool calls", "tokens"]):
        outcomes = [row[column].partition(":")[0] for row in rows.values()]
        print(f"{title}: " + ", ".join(f"{outcomes.count(o)} {o}" for o in dict.fromkeys(outcomes)))


if __name__ == "__main__":
    main()
