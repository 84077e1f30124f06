"""`trace` on the command line: its inputs, its reports, and llm-canary's faults."""

import codecs
import json
import tracemalloc
from xml.etree import ElementTree

import pytest
from support import ROOT, call, fake, faults, json_lines

import canary

EXAMPLE = ROOT / "examples" / "agent-trace"
POLICY = {"max_steps": 10, "max_cost_usd": 0.3, "forbidden_tools": ["rm"], "max_tool_repeats": 3}
ORDER = {"required_order": ["verify", "refund"]}
REQUIRES = {"requires": {"refund": ["verify"]}}
LOOKUPS = [call("get", {"id": n}) for n in range(4)]


@pytest.fixture
def trace(project, capsys, monkeypatch):
    """Run `trace` in this process. Gives the exit status, and stdout or else stderr."""
    monkeypatch.chdir(project.folder)

    def run(content, *arguments, policy=POLICY):
        project.write("policy.json", policy)
        if content is not None:
            project.write("t.jsonl", content if isinstance(content, bytes) else json_lines(content))
            arguments = ("t.jsonl", *arguments)
        status = canary.main(["trace", *arguments, "--policy", "policy.json"])
        printed = capsys.readouterr()
        assert bool(printed.out) == (status != 2)
        return status, printed.out or printed.err

    return run


FAULTS_OF_LLM_CANARY = {
    "T01 empty": (b"", POLICY, 2, "t.jsonl: holds no step in a known format"),
    "T02 name": ([{"type": "tool_call", "name": "rm"}], POLICY, 1, "[forbidden_tools] step 1"),
    "T02 tool_use": ([{"type": "tool_use", "tool": "rm"}], POLICY, 1, "[forbidden_tools] step 1"),
    "T03 openai": (
        [{"role": "assistant", "tool_calls": [{"function": {"name": "rm", "arguments": "{}"}}]}],
        *(POLICY, 1, "[forbidden_tools] step 1"),
    ),
    "T04 agentanvil": (
        [{"step_id": "1", "type": "tool_call", "tool_call": {"tool_name": "rm", "success": True}}],
        *(POLICY, 1, "[forbidden_tools] step 1"),
    ),
    "T05 typo": ([call("rm")], {"forbiden_tools": ["rm"]}, 2, "Did you mean 'forbidden_tools'?"),
    "T06 order": (list(map(call, ["refund", "verify", "refund"])), ORDER, 0, "trace OK ("),
    "T06 requires": (list(map(call, ["refund", "verify", "refund"])), REQUIRES, 1, "] step 1:"),
    "T07 order": ([call("verify")], ORDER, 1, "[required_order]"),
    "T07 requires": ([call("verify")], REQUIRES, 0, "trace OK ("),
    "T08 repeats": (LOOKUPS, POLICY, 1, "[max_tool_repeats] step 4"),
    "T08 identical": (LOOKUPS, {"max_identical_calls": 3}, 0, "trace OK ("),
    "T09 floats": ([call("a", cost_usd=0.1), call("b", cost_usd=0.2)], POLICY, 0, "trace OK ("),
    "T10 null": ([call("a", cost_usd=None)], POLICY, 0, "max_cost_usd (skipped)"),
    "T11 nan": (
        [call("a", cost_usd=99), call("b", cost_usd=float("nan"))],
        *(POLICY, 2, "t.jsonl:2: cost_usd: expected a finite number"),
    ),
    "T12 cost": ([call("a", cost=99)], POLICY, 0, "no step carried a cost"),
    "T13 cut": (json_lines([call("rm")]) + b'{"type": "to', POLICY, 2, "t.jsonl:2: not valid JSON"),
    "T14 U+2028": ('{"type": "message", "content": "a\u2028b"}'.encode(), POLICY, 0, "(1 step,"),
    "T15 array": ([[call("rm")]], POLICY, 1, "[forbidden_tools] step 1"),
}


@pytest.mark.parametrize("fault", FAULTS_OF_LLM_CANARY)
def test_a_fault_of_llm_canary(trace, fault):
    content, policy, status, text = FAULTS_OF_LLM_CANARY[fault]
    given, printed = trace(content, policy=policy)
    assert (given, text in printed) == (status, True), printed


STEPS = json_lines([call("a", {"名前": 1}, cost_usd="0.1"), call("rm")])


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + STEPS.replace(b"\n", b"\r\n"),
        STEPS.replace(b"\n", b"\r"),
        b"\n \n" + STEPS.replace(b"\n", b" \t\n\n"),
        STEPS.replace(b"\n", b""),
        STEPS.replace(b"\n", b"\n" + codecs.BOM_UTF8),
        json.dumps(list(map(json.loads, STEPS.splitlines())), indent=2).encode(),
    ],
)
def test_a_file_as_people_save_it(trace, saved):
    assert trace(saved, "-v") == trace(STEPS, "-v")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"type": "tool_call"}', "a tool call has no name"),
        (b'{"type": "tool_call", "tool": "a", "cost_usd": "free"}', "cost_usd: expected a finite"),
        (b'{"type": "tool_call", "tool": "a", "cost_usd": -5}', "cost_usd: expected a finite"),
        (b'{"type": "tool_call",, "tool": "a"}', "not valid JSON"),
        (b'"rm"', "expected a JSON object"),
        (b'{"tool": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_however_far_down(trace, line, message):
    good = json_lines([call("a")]) + b"\n"
    status, printed = trace(good * 2000 + line + b"\n" + good)
    assert (status, printed.startswith(f"t.jsonl:4001: {message}")) == (2, True), printed


def test_text_and_endless_nesting_are_refused(trace):
    assert all("one of: JSON Lines" in trace(text)[1] for text in (b"Thought: rm", b"[1]", b"\xff"))
    assert trace(b"[" * 100_000) == (2, "t.jsonl: nested more than 100 levels deep\n")


def test_json_lines_are_not_held_in_memory(trace):
    content = json_lines(call("a", {"id": n}, cost_usd=0) for n in range(30_000))
    tracemalloc.start()
    _, printed = trace(content, "--json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert json.loads(printed)["steps"] == 30_000
    assert peak < 4_000_000  # the steps together take 15 MB


def test_files_folders_and_patterns(trace, project):
    for name in ["runs/a.jsonl", "runs/deep/b.JSON", "c[1].log"]:
        project.write(name, json_lines([call("a")]))
    project.write("runs/notes.txt", "no trace")

    def cases(*arguments):
        return [
            each["case"] for each in json.loads(trace(None, *arguments, "--json")[1])["results"]
        ]

    assert cases("runs") == ["runs/a.jsonl", "runs/deep/b.JSON"]
    assert cases("**/*.jsonl", "c[1].log", "./runs/a.jsonl") == ["runs/a.jsonl", "c[1].log"]
    assert cases(".", "--save", "out.json") == cases(".", "--save", "out.json") == cases("runs")
    assert trace(None, "runs/*.xml") == (2, "runs/*.xml: no such file\n")
    assert "reads or writes that file" in trace(None, "c[1].log", "--save", "c[1].log")[1]


def test_every_file_that_cannot_be_read_is_named_and_none_passes(trace, project):
    project.write("runs/a.jsonl", json_lines([call("a")]))
    project.write("runs/b.json", "{}")
    project.write("runs/c.json", "")
    status, printed = trace(None, "runs")
    assert (status, [line[:11] for line in printed.splitlines()]) == (
        2,
        ["runs/b.json", "runs/c.json"],
    )


def test_the_bare_file_gates_stdin(bare):
    with (EXAMPLE / "failing.json").open() as stdin:
        flags = ["--policy", EXAMPLE / "policy.toml", "--json"]
        gated = json.loads(bare.cli("trace", "-", *flags, stdin=stdin, status=1).stdout)
    assert (gated["passed"], gated["verdict"], gated["steps"]) == (False, "block", 4)
    assert faults(gated) == [("requires", 3), ("arguments", 3)]
    bare.cli("trace", EXAMPLE / "passing.jsonl", *flags, "--strict", status=0)


def test_the_console_shows_the_steps_around_each_violation(trace):
    steps = [call({4: "rm", 12: "mv"}.get(n, "ls"), {"n": n}) for n in range(1, 14)]
    assert trace(steps, policy={"allowed_tools": "ls", "max_cost_usd": 1}) == (
        1,
        """\
2 policy violations (13 steps, 13 tool calls)

[BLOCK] t.jsonl
  [max_cost_usd] skipped: no step carried a cost (`cost_usd`)
  [allowed_tools] step 4: tool 'rm' is not allowed
  [allowed_tools] step 12: tool 'mv' is not allowed
         | [... 1 step ...]
    2    | ls({"n": 2})
    3    | ls({"n": 3})
  > 4    | rm({"n": 4})
    5    | ls({"n": 5})
    6    | ls({"n": 6})
         | [... 3 steps ...]
    10   | ls({"n": 10})
    11   | ls({"n": 11})
  > 12   | mv({"n": 12})
    13   | ls({"n": 13})
  next   | Fix the agent. If this is allowed, edit the policy

verdict: block (1 warning)
0 passed, 1 failed
""",
    )


REPORT_FLAGS = ["--save", "r.json", "--junit", "r.xml", "--md", "r.md", "--html", "r.html"]


def test_every_report_has_the_violation_and_its_steps_as_text(trace, project, capsys):
    hostile = "<script>x</script>\n::error::\x1b[31m"
    said = {"type": "message", "role": "user", "content": hostile}
    _, console = trace([said, call("rm", {"path": "/etc"})], *REPORT_FLAGS)
    for report in [console, *map(project.read, REPORT_FLAGS[1::2])]:
        assert "forbidden tool" in report and "/etc" in report
        assert "\x1b" not in report and "\n::error" not in report
    assert "<script>x" not in project.read("r.html") + project.read("r.md")
    test = ElementTree.fromstring(project.read("r.xml")).find("testcase")
    assert (test.get("name"), test.find("failure") is not None) == ("t.jsonl", True)
    assert (canary.main(["report", "r.json"]), capsys.readouterr().out) == (1, console)
    assert canary.main(["report", "r.json", "--baseline", "r.json"]) == 2


def test_what_a_policy_looks_for_is_masked_in_every_report(trace, project, monkeypatch):
    address, other, key = "jane.doe@example.org", "john.roe@example.org", fake(30)
    monkeypatch.setenv("SHOP_API_KEY", key)
    steps = [
        call("get", {"key": key}, result={"contact": other, "rest": "x" * 9000}),
        call("mail", {"to": address, "body": "y" * 280 + other + "z" * 9000}),
    ]
    rules = [{"tool": "mail", "type": "no_pii"}, {"tool": "mail", "path": "to", "equals": "me"}]
    _, console = trace(steps, "-v", *REPORT_FLAGS, policy={"arguments": rules})
    for report in [console, *map(project.read, REPORT_FLAGS[1::2])]:
        assert "***@" in report.replace("\\*", "*")
        assert not any(value in report for value in ("jane.", "john.", key))


def test_validate_knows_policies_and_traces(project):
    project.write("typo.yaml", "forbiden_tools: [rm]")
    files = [EXAMPLE / name for name in ("policy.toml", "passing.jsonl", "failing.json")]
    lines = project.cli("validate", *files, "typo.yaml", status=1).stdout.splitlines()
    assert [line.partition(": ")[2] for line in lines] == [
        "OK, a policy of 5 rules",
        "OK, a trace of 6 steps, 4 tool calls",
        "OK, a trace of 4 steps, 2 tool calls",
        "forbiden_tools: unknown key 'forbiden_tools'. Did you mean 'forbidden_tools'?",
    ]


def test_validate_tells_a_trace_from_a_suite_and_from_a_saved_run(project):
    project.write("suite.json", {"cases": [{"name": "c", "prompt": "p"}], "role": "user"})
    project.write("odd.jsonl", json_lines([call("a"), {"event": "on_tool_start"}]))
    files = [ROOT / "tests/formats/run-1-trace.json", ROOT / "tests/traces/adk-session.json"]
    files += [ROOT / "tests/traces/openinference-spans-sdk.json", "odd.jsonl", "suite.json"]
    printed = project.cli("validate", *files, status=1).stdout
    assert (printed.count("OK, a saved run"), printed.count("OK, a trace")) == (1, 3)
    assert "warning: odd.jsonl: step 2 seems" in printed and "unknown key 'role'" in printed


def test_a_value_is_masked_in_part_in_an_id_and_from_deep_in_the_arguments():
    address, password = "jane.doe@example.org", fake(12)
    long = {"a": "x " * 9000, "password": password, "z": "x " * 9000}
    steps = [call("mail", {"to": address}, trace_id=address), call("b", long, trace_id="t")]
    steps.append({"type": "message", "role": "assistant", "content": f"I used {password}"})
    partial = {"tool": "mail", "path": "to", "type": "must_not_contain", "value": "^[a-z.]+@"}
    policy = {"arguments": [partial, {"type": "no_pii"}, {"type": "no_secrets"}]}
    gated = canary.check_trace(steps, policy)
    assert [each["case"] for each in gated["results"]] == ["steps#1", "steps#t"]
    assert "jane" not in json.dumps(gated) and password not in json.dumps(gated)


def test_the_frozen_run_of_traces_opens_whole():
    saved = json.loads((ROOT / "tests" / "formats" / "run-1-trace.json").read_text())
    assert canary.gate(saved)["findings"] == saved["findings"]
    for format in ("console", "junit", "md", "html"):
        assert "wrong PIN" in canary.render(saved, format)
