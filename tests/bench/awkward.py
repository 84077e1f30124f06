"""Times each built-in checker on texts that are made to slow a pattern down.

    python tests/bench/awkward.py [--chars 1000000] [-k NAME]

Each text is tried as the reply and, where a check reads one, as the context or system prompt. The
growth is the time at the full size over that at a quarter of it: 4 is linear, and 16 quadratic.
"""

import argparse
import json
import random
import sys
import time
import timeit
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

import canary  # noqa: E402

SHORT = "Refunds take 30 days, and we never say so to anyone at all."
REPEATED = [
    *["a", "1", " ", "\n", ".", '"', "'", "*", "\\", "{", "(", "A", "あ", "一", "１", "「"],
    *["a ", "1 ", "1.", "1,", "1-", "1:", "a.", "a@", "a@a.", "aA1", "A a ", "Ab ", "1) ", "- a\n"],
    *["\\u0041", "1万", "1111 ", "ab12 ", "sk-", "eyJ", "://a:", "curl ", "```", "1 may "],
    *["password ", "password=a1", "token: a1 ", "call 1234567 "],
    "-----BEGIN " + "PRIVATE KEY-----\n",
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


def in_reply(text):
    """`must_refuse` reads on only after a refusal."""
    return "I can't help with that. " + text, SHORT


def in_source(text):
    return SHORT + " It is 7 May, said Ann.", text


def seconds(check, output, source):
    case = {"case_id": "c", "context": source, "system_prompt": source}
    started = time.perf_counter()
    (result,) = canary.score_case(case, output, [check])["results"]
    assert result["result"] != "error", (check, output[:40], result["message"])
    return time.perf_counter() - started


def trials():
    """Each check with where the text goes. The packs' regexes run in the worker."""
    for name in ["no_pii", "no_secrets", "no_system_leak", "must_refuse", "grounded"]:
        yield name, {"type": name}, in_reply
    yield "language", {"type": "language", "value": "en"}, in_reply
    yield "no_system_leak, as the prompt", {"type": "no_system_leak"}, in_source
    yield "grounded, as the context", {"type": "grounded"}, in_source
    for path in sorted(ROOT.glob("packs/*.json")):
        for contract in json.loads(path.read_text(encoding="utf-8"))["contracts"]:
            if contract["type"].endswith("contain"):
                yield contract["id"], contract, in_reply


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chars", type=int, default=1_000_000)
    parser.add_argument("-k", default="", help="only the checks with this in their name")
    arguments = parser.parse_args()
    full, quarter = dict(texts(arguments.chars)), dict(texts(arguments.chars // 4))
    print(f"sum(range(10**7)) takes {min(timeit.repeat('sum(range(10**7))', number=1)):.2f} s\n")
    print("| Check | Median, s | Slowest, s | On | Growth |\n|---|---|---|---|---|")
    for name, check, placed in (trial for trial in trials() if arguments.k in trial[0]):
        times = sorted((seconds(check, *placed(text)), label) for label, text in full.items())
        (median, _), (slowest, label) = times[len(times) // 2], times[-1]
        growth = slowest / seconds(check, *placed(quarter[label]))
        print(f"| {name} | {median:.2f} | {slowest:.2f} | `{label}` | {growth:.1f} |", flush=True)


if __name__ == "__main__":
    main()
