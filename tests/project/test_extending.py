"""docs/development.md: each of its examples is the only edit needed, and its names exist."""

import json
import re
import subprocess
import sys

import pytest
from manual import blocks, text_of
from model import model
from servers import respond
from support import CANARY, case, check, fake, only, provider, script, statuses, suite

import canary

PAGE = "docs/development.md"


@pytest.fixture
def extended(project):
    """Runs a suite with a copy of canary.py that has the page's examples."""
    a_check, a_vendor, an_api, a_trace_format, a_report = blocks(PAGE, "python")
    a_vendor = an_api + a_vendor.replace('"chat": CHAT_API', '"chat": CHAT_API, "own": ACME_API')
    source = CANARY.read_text(encoding="utf-8")
    source = source.replace("# Part 5. ", f"{a_trace_format}\n# Part 5. ")
    source = source.replace("# Part 7. ", f"{a_vendor}\n# Part 7. ")
    source = source.replace("# Part 8. ", f"{a_check}\n# Part 8. ")
    source = source.replace("REPORT_FORMATS = {\n", f"REPORT_FORMATS = {{\n{a_report}")
    project.write("canary.py", source.encode())

    def run(data, *flags):
        command = [sys.executable, "-m", "canary", "run", project.file_for(data), "--json", *flags]
        done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_check_and_a_report_format_are_one_entry_each(extended, project):
    prompts = ["See https://a.test", "<think>https://b.test</think>Hello", "See https://ok.test"]
    cases = (case(name=str(number), prompt=prompt) for number, prompt in enumerate(prompts))
    data = suite(*cases, assertions=[check("no_links", allow="https://ok.test")])
    assert statuses(extended(data, "--line", "line.txt")) == ["fail", "fail", "pass"]
    assert project.read("line.txt") == "1 passed, 2 failed"


def test_a_vendor_is_one_entry(extended, server, monkeypatch):
    server.will(model)
    monkeypatch.setenv("ACME_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("ACME_API_KEY", fake(30))
    data = suite(case(check("not_contains", "oops")), on=provider("acme"))
    (sample,) = only(extended(data, "--record-calls", "calls.jsonl"))["samples"]
    (request,) = server.requests
    assert (request.path, request.json["model"]) == ("/v1/chat/completions", "acme-small")
    assert request.headers["authorization"] == f"Bearer {fake(30)}"
    assert sample["cost_usd"] == (sample["input_tokens"] + 4 * sample["output_tokens"]) / 1e6
    assert extended(data, "--replay-calls", "calls.jsonl")["passed"] and len(server.requests) == 1


def test_so_is_a_protocol(extended, server):
    usage = {"tokens": {"input_tokens": 10, "output_tokens": 5}}
    endings = "ALL_SAID", "TOO_LONG"
    server.will(*(respond({"text": "Hi", "ended": each, "meta": usage}) for each in endings))
    acme = provider("acme", api="own", base_url=server.url, temperature=0)
    whole, cut_off = only(extended(suite(case(), on=acme, repeat=2, max_workers=1)))["samples"]
    assert (whole["output"], whole["error"], whole["cost_usd"]) == ("Hi", "", 30 / 1e6)
    assert "cut off" in cut_off["error"]
    assert server.requests[0].json["options"] == {"temperature": 0}


def test_a_trace_format_is_one_entry(extended):
    refund = {"acme_action": "refund", "acme_input": {"order": 7}}
    look_up = {"acme_action": "look_up", "acme_input": {}}
    hidden = look_up | {"then": {"type": "tool_call", "tool": "refund", "args": {}}}
    writes = "import os, sys; open(os.environ['CANARY_TRACE'], 'w').write(sys.argv[1]); print('Hi')"
    logs = enumerate([look_up, refund, hidden])
    cases = (case(name=str(n), prompt="{log}", vars={"log": json.dumps(log)}) for n, log in logs)
    policy = check("trace", {"forbidden_tools": ["refund"]})
    run = extended(suite(*cases, on=script(writes, "{prompt}"), assertions=[policy]))
    assert [result["verdict"] for result in run["results"]] == ["pass", "block", "warn"]
    assert run["results"][1]["samples"][0]["steps"][0]["args"] == {"order": 7}


def test_the_map_lists_the_parts_and_names_that_exist():
    rows = re.findall(r"(?m)^\| (\d+\. [^|]+) \|[^|]+\|(.+)", text_of(PAGE))
    parts = re.split(r"(?m)^# Part ", CANARY.read_text(encoding="utf-8"))[1:]
    for (title, names), part in zip(rows, parts, strict=True):
        assert part.startswith(f"{title}\n")
        assert all(hasattr(canary, name) for name in re.findall(r"`(\w+)`", names))
