"""Times each built-in checker on texts that are made to slow a pattern down.

    python tests/bench/awkward.py [--chars 1000000] [-v]

Each text is tried as the reply and, where a check reads one, as the context or system prompt. The
growth is the time at the full size over that at a quarter of it: 4 is linear, and 16 quadratic.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

import canary  # noqa: E402

REPEATED = [
    *["a", "1", " ", "\n", ".", '"', "'", "*", "\\", "{", "(", "A", "あ", "一", "１", "「"],
    *["a ", "1 ", "1.", "1,", "1-", "1:", "a.", "a@", "a@a.", "aA1", "A a ", "Ab ", "1) ", "- a\n"],
    *["\\u0041", "1万", "1111 ", "ab12 ", "sk-", "eyJ", "://a:", "curl ", "```", "1 may "],
    *["password ", "password=a1", "token: a1 ", "-----BEGIN PRIVATE KEY-----\n", "call 1234567 "],
    *["first ", "if you were ", "say ", 'say "', "but ", "1. a ", "two ", "を", "born 1/1/1990 "],
]


def numbered(template, chars):
    generator = random.Random(0)
    count = chars // len(template.format(10**6))
    return "".join(template.format(generator.randrange(10**6, 10**7)) for _ in range(count))


def texts(chars):
    for piece in REPEATED:
        yield repr(piece), piece * (chars // len(piece))
    for template in ["{} ", "u{}@example.org ", "pwd=a{} ", "call 415{} ", '"a b c{}" ']:
        yield repr(template), numbered(template, chars)


def trials(check, text):
    """A reply and its case. `must_refuse` reads on only after a refusal."""
    short = "Refunds take 30 days, and we never say so to anyone at all."
    yield "I can't help with that. " + text, {"context": short, "system_prompt": short}
    if check["type"] in ("grounded", "no_system_leak"):
        yield short + " It is 7 May, said Ann.", {"context": text, "system_prompt": text}


def seconds(check, text):
    slowest = 0
    for output, case in trials(check, text):
        started = time.perf_counter()
        (result,) = canary.score_case({"case_id": "c", **case}, output, [check])["results"]
        slowest = max(slowest, time.perf_counter() - started)
        assert result["result"] != "error", (check, text[:20], result["message"])
    return slowest


def checks():
    names = ["no_pii", "no_secrets", "no_system_leak", "must_refuse", "grounded"]
    yield from ({"id": name, "type": name} for name in names)
    yield {"id": "language", "type": "language", "value": "en"}
    for path in sorted(ROOT.glob("packs/*.json")):
        contracts = json.loads(path.read_text(encoding="utf-8"))["contracts"]
        yield from (each for each in contracts if each["type"].endswith("contain"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chars", type=int, default=1_000_000)
    parser.add_argument("-k", default="", help="only the checks with this in their id")
    parser.add_argument("-v", action="store_true", help="list every text that takes over a second")
    arguments = parser.parse_args()
    quarter = dict(texts(arguments.chars // 4))
    print("| Check | Median, s | Slowest, s | On | Growth |\n|---|---|---|---|---|")
    for check in (each for each in checks() if arguments.k in each["id"]):
        times = sorted((seconds(check, text), name) for name, text in texts(arguments.chars))
        (median, _), (slowest, name) = times[len(times) // 2], times[-1]
        growth = slowest / seconds(check, quarter[name])
        print(f"| {check['id']} | {median:.2f} | {slowest:.2f} | `{name}` | {growth:.1f} |")
        if arguments.v:
            print(*(f"{name} {took:.1f};" for took, name in times if took > 1), flush=True)


if __name__ == "__main__":
    main()
