"""The page's three forms, as calls of canary.py's public API.

A browser has no child process, so patterns run in this one. The page ends it at a deadline.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import canary

Span = tuple[int, int]
MOST_ANSWERS = 100
SEPARATOR = re.compile(r"^[ \t]*---[ \t]*$", re.MULTILINE)


def as_file(name: str, text: str) -> str:
    """In Pyodide's memory. Read as a file, bad input is reported with its line."""
    Path(name).write_text(text, encoding="utf-8", errors="replace")
    return name


def as_document(stem: str, text: str) -> str:
    if not text.strip():
        raise canary.SpecError(f"the {stem} is empty")
    is_json = re.match(r'[\ufeff\s]*(\{|\[\s*[{"])', text)
    return as_file(f"{stem}.json" if is_json else f"{stem}.toml", text)


def spans_of(result: Mapping[str, Any], output: str) -> Iterator[Span]:
    """A check gives the place of what it found or, if that is a plain phrase, only its text."""
    evidence, most = result["evidence"], 1 if result["type"] == "starts_with" else None
    for found in [evidence, *evidence.get("found", [])]:
        if isinstance(found, str):
            flags = re.NOFLAG if found in output else re.IGNORECASE
            matches = re.finditer(re.escape(found), output, flags)
            yield from (match.span() for match in itertools.islice(matches, most))
        elif "span" in found:
            yield found["span"][0], found["span"][1]


def marked(output: str, results: list[Any]) -> list[dict[str, Any]]:
    """The output in pieces, each with the results that point at it. It is cut here because spans
    count characters, and JavaScript counts UTF-16 units."""
    finds = [(span, result) for result in results for span in spans_of(result, output)]
    cuts = sorted({0, len(output), *(edge for span, _ in finds for edge in span)})
    pieces = []
    for start, end in itertools.pairwise(cuts):
        own = [result for (first, last), result in finds if first <= start < last]
        names = sorted({result["contract_id"] for result in own})
        is_fault = not all(result["passed"] for result in own)
        pieces.append({"text": output[start:end], "contracts": names, "isFault": is_fault})
    return pieces


def score(output: str, system_prompt: str, context: str, pack: str) -> dict[str, Any]:
    case = {"case_id": "output", "system_prompt": system_prompt, "context": context}
    scored = canary.score_case(case, output, as_document("pack", pack), in_process_patterns=True)
    return {**scored, "pieces": marked(output, scored["results"])}


def run_of(side: str, answers: str) -> Any:
    texts = (text.strip() for text in SEPARATOR.split(answers))
    rows = [{"case_id": "answers", "output": text} for text in texts if text]
    if not 1 <= len(rows) <= MOST_ANSWERS:
        raise canary.SpecError(f"give 1 to {MOST_ANSWERS} {side} answers, not {len(rows)}")
    return canary.run({"cases": [{"name": "answers", "prompt": ""}]}, outputs=rows)


def drift(old: str, new: str) -> dict[str, Any]:
    before, after = run_of("old", old), run_of("new", new)
    counts = [len(run["results"][0]["samples"]) for run in (before, after)]
    gated = canary.gate(after, before)
    explanations = canary.explain(after | gated)
    return {"verdict": gated["verdict"], "explanations": explanations, "counts": counts}


def trace(steps: str, policy: str) -> dict[str, Any]:
    read = canary.read_trace(as_file("trace", steps))
    gated = canary.check_trace(read, as_document("policy", policy), in_process_patterns=True)
    return {**gated, "explanations": canary.explain(gated)}


FORMS: dict[str, Callable[..., dict[str, Any]]] = {"score": score, "drift": drift, "trace": trace}


def answer(request: str) -> str:
    """JSON both ways, so that no object is shared with JavaScript."""
    form, fields = json.loads(request)
    try:
        return json.dumps(FORMS[form](**fields))
    except canary.SpecError as error:
        lacking = r": python -m pip install.*", ", which this page does not have"
        return json.dumps({"problems": [re.sub(*lacking, each) for each in error.problems]})
