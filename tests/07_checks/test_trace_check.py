"""The check `trace`: a policy on what the app under test did."""

import json
import re

import pytest
from manual import blocks
from servers import chat, respond
from support import (
    ROOT,
    call,
    case,
    check,
    found,
    json_lines,
    only,
    provider,
    run_of,
    script,
    statuses,
    suite,
)

import canary

NO_RM = check("trace", {"forbidden_tools": ["rm"]})
WRITES_ITS_ARGUMENT = """
    import os, sys
    open(os.environ["CANARY_TRACE"], "w").write(sys.argv[1])
    print(sys.argv[2])
"""


def writing(records, printed="done"):
    """A command that writes this trace."""
    text = records if isinstance(records, str) else json_lines(records).decode()
    return script(WRITES_ITS_ARGUMENT, text, printed)


def asks(name, **args):
    return [{"id": "c", "function": {"name": name, "arguments": json.dumps(args)}}]


@pytest.mark.parametrize(
    ("report", "status"),
    [
        ({"output": "ok", "tool_calls": [{"name": "rm"}]}, "fail"),
        ({"output": "ok", "tool_calls": ["ls"]}, "pass"),
        ({"output": "ok", "tool_calls": []}, "pass"),
        ({"output": "ok", "cost_usd": 0}, "skipped"),
    ],
)
def test_every_kind_of_app_reports_its_calls_or_is_skipped(server, report, status):
    server.will(respond(report))
    apps = [
        provider("python", function=lambda prompt: report),
        script("import sys; print(sys.argv[1])", json.dumps(report)),
        server.bot(),
    ]
    assert statuses(canary.run(suite(case(NO_RM), providers=apps))) == [status] * 3
    assert statuses(run_of({"c": [report]}, NO_RM)) == [status]


def test_a_model_always_tells_its_calls(server):
    server.will(chat(None, "tool_calls", tool_calls=asks("rm")), chat("No tool is needed."))
    spend = check("trace", {"max_total_tokens": 1999, "max_cost_usd": 1, "max_duration_ms": 9e4})
    data = suite(case(NO_RM), case(NO_RM, spend, name="d"), on=server.model())
    run = canary.run(data, max_workers=1)
    assert found(run) == [
        "trace: [forbidden_tools] step 1: forbidden tool 'rm' was called",
        "trace: [max_total_tokens] the trace used 2,000 tokens; the limit is 1,999",
    ]


def test_the_vendors_own_tools_are_calls_but_stay_out_of_baselines(server):
    said = {"type": "message", "content": [{"type": "output_text", "text": "ok"}]}
    ran = {"type": "mcp_call", "server_label": "s", "name": "rm", "arguments": "{}"}
    code = [{"executableCode": {"code": "1"}}, {"text": "ok"}]
    bodies = [
        {"output": [said]},
        {"output": [ran, said]},
        {"candidates": [{"content": {"parts": code}}]},
    ]
    server.will(*map(respond, bodies))
    no_tools = case(check("trace", {"allowed_tools": []}, severity="low"))
    models = [server.model(api="responses")] * 2 + [server.model("google")]
    runs = [canary.run(suite(no_tools, on=model)) for model in models]
    assert list(map(statuses, runs)) == [["pass"], ["fail"], ["fail"]]
    assert [each["kind"] for each in canary.gate(runs[1], runs[0])["findings"]] == ["fail"]


@pytest.mark.parametrize(
    ("row", "status"),
    [
        ({"output": [{"output": "a", "tool_calls": []}, "b"]}, "skipped"),
        ({"output": ["a", "b"], "tool_calls": []}, "pass"),
        ({"output": ["a", "b"], "tool_calls": ["rm"]}, "fail"),
    ],
)
def test_every_turn_of_a_conversation_must_tell_its_calls(row, status):
    talk = {"name": "c", "turns": [{"prompt": "1"}, {"prompt": "2"}], "assertions": [NO_RM]}
    assert statuses(canary.run(suite(talk), outputs=[{"case_id": "c", **row}])) == [status]


def test_a_printed_call_counts_beside_the_trace():
    printed = json.dumps({"output": "ok", "tool_calls": ["ls", "rm"]})
    both = case(check("trace", {"trajectory": ["ls", "rm"]}))
    assert statuses(canary.run(suite(both, on=writing([call("ls")], printed)))) == ["pass"]


@pytest.mark.parametrize(("keys", "count"), [({}, 2), ({"id": "c1"}, 1)])
def test_the_same_call_in_the_next_turn_is_new_unless_it_has_the_same_id(keys, count):
    talk = {"name": "c", "turns": [{"prompt": "1"}, {"prompt": "2"}]}
    run = canary.run(suite(talk, on=writing([call("ls", {}, **keys)])))
    assert len(only(run)["samples"][0]["steps"]) == count


def test_a_reported_call_may_have_failed():
    calls = [{"name": "verify", "error": "wrong PIN"}, {"name": "pay", "result": "ok"}]
    policy = check("trace", {"requires": {"pay": "verify"}})
    run = run_of({"c": [{"output": "Paid.", "tool_calls": calls}]}, policy)
    (violation,) = only(run)["assertions"][0]["evidence"]["violations"]
    assert (violation["rule"], violation["step"]) == ("requires", 2)
    steps = "    1    | verify() failed: wrong PIN\n  > 2    | pay() -> ok\n"
    assert steps in canary.render(run, "console")


@pytest.mark.parametrize("violations", [["too long"], [{"rule": "tone", "step": 1}], 3, None])
def test_a_plugins_own_violations_are_not_taken_for_a_policys(violations):
    run = run_of({"c": [{"output": "ok", "tool_calls": ["ls"]}]}, check("contains", "absent"))
    only(run)["samples"][0]["assertions"][0]["evidence"] = {"violations": violations}
    assert "tools  | ls()" in canary.render(run, "console")
    assert 'class="fault"' not in canary.render(run, "html")


def test_a_commands_trace_gives_the_steps_tokens_and_cost():
    recorded = (ROOT / "tests" / "traces" / "langgraph-state.json").read_text()
    policy = check("trace", {"max_tool_errors": 0, "max_steps": 6})
    prices = {re.search('"model_name":"(.*?)"', recorded)[1]: {"input": 1e6, "output": 0}}
    run = canary.run(suite(case(policy), on=writing(recorded), prices=prices))
    assert found(run) == [
        "trace: [max_tool_errors] step 4: the trace has 1 failed tool call; the limit is 0"
    ]
    sample = only(run)["samples"][0]
    assert [sample[key] for key in ("output", "output_tokens", "cost_usd")] == ["done", 112, 1020]


@pytest.mark.parametrize(
    ("written", "finding"),
    [
        ("[]", None),
        ("", "trace (skipped): [forbidden_tools] the app reported no `tool_calls`"),
        ('{"type": "tool_c', "error: CANARY_TRACE:1: not valid JSON"),
        ('{"log": 1}', "error: CANARY_TRACE: holds no step in a known format"),
    ],
)
def test_a_trace_that_was_not_read_is_no_pass(written, finding):
    messages = found(canary.run(suite(case(NO_RM), on=writing(written))))
    assert [message[: len(finding)] for message in messages] == ([finding] if finding else [])


def test_messages_alone_do_not_make_up_for_an_empty_reply():
    run = canary.run(suite(case(NO_RM), on=writing([{"role": "user", "content": "hi"}], "")))
    assert found(run) == ["not_empty: the reply is empty. If that is right, set allow_empty"]


def test_each_sample_has_a_file_of_its_own_that_is_removed():
    app = script("""
        import json, os
        with open(os.environ["CANARY_TRACE"], "a") as file:
            print(json.dumps({"type": "tool_call", "tool": "ls"}), file=file)
        print(file.name)
    """)
    once = case(check("trace", {"trajectory": ["ls"]}))
    run = canary.run(suite(once, on=app), repeat=4, max_workers=2)
    assert run["verdict"] == "pass"
    assert not any((ROOT / sample["output"]).exists() for sample in only(run)["samples"])


WRITES_ALL_TURNS = """
    import json, os, sys
    history = []
    for message in json.loads(sys.argv[1]):
        if message["role"] == "user":
            history += [message, {"tool_calls": [{"name": message["content"]}]}]
    json.dump(history, open(os.environ["CANARY_TRACE"], "w"))
    print("ok")
"""


def test_a_conversation_is_one_trace_in_which_a_repeated_turn_counts_once():
    policy = {"requires": {"pay": "verify"}, "trajectory": ["verify", "pay", "pay"]}
    turns = [{"prompt": prompt} for prompt in ("verify", "pay", "pay")]
    talk = {"name": "c", "turns": turns, "assertions": [check("trace", policy)]}
    assert statuses(canary.run(suite(talk, on=script(WRITES_ALL_TURNS, "{messages}")))) == ["pass"]


def test_variables_fill_a_policy_and_a_cell_may_be_a_number(project):
    project.write("rows.csv", "name,order\nright,7\nwrong,8\n")
    rule = {"path": "id", "equals": "{order}"}
    policy = check(
        "trace", {"arguments": [rule], "trajectory": [{"tool": "get", "args": {"id": "{order}"}}]}
    )
    rows = str(project.folder / "rows.csv")
    app = provider("python", function=lambda prompt: {"tool_calls": [call("get", {"id": 7})]})
    run = canary.run(suite(on=app, cases_file=rows, prompt="{order}", assertions=[policy]))
    assert statuses(run) == ["pass", "fail"]


def test_a_policy_file_is_read_beside_the_suite_before_any_call(project):
    project.write("evals/policy.yaml", "max_steps: 1\nforbiden_tools: [rm]\n")
    cases = case(check("trace", "policy.yaml")), case(check("trace", "gone.yaml"), name="d")
    problems = project.refuse(project.write("evals/suite.json", suite(*cases))).splitlines()
    assert problems[0].startswith("evals/policy.yaml:2: forbiden_tools: unknown key")
    assert "cases[1].assertions[0].value: " in problems[1] and "does not exist" in problems[1]


def test_the_checks_id_is_the_same_in_every_run():
    policy = check("trace", {"arguments": [{"type": "no_pii"}]})
    first, second = (only(canary.run(suite(case(policy))))["assertions"][0] for _ in range(2))
    assert (
        first["id"] == second["id"] != only(canary.run(suite(case(NO_RM))))["assertions"][0]["id"]
    )


ADDRESS = "jane.doe@example.org"
MAILING = {"output": "Sent.", "tool_calls": [call("mail", {"to": ADDRESS}, result=ADDRESS)]}
NO_PII = check("trace", {"arguments": [{"type": "no_pii"}]})


def test_what_stands_only_in_a_call_is_masked_and_is_no_drift():
    before, after = run_of({"c": MAILING}), run_of({"c": MAILING}, NO_PII)
    assert ADDRESS in json.dumps(before) and ADDRESS not in json.dumps(after)
    assert [each["kind"] for each in canary.gate(after, before)["findings"]] == ["fail"]


def test_a_result_is_stored_only_for_a_policy_and_then_masked_by_any_leak_check():
    report = {"output": "Found.", "tool_calls": [call("find", {}, result=ADDRESS)]}
    for checks, result in [([], None), ([NO_RM], "j***.***@*******.***")]:
        run = run_of({"c": [report]}, check("no_pii"), *checks)
        assert only(run)["samples"][0]["steps"][0].get("result") == result


def test_the_frozen_baseline_with_masked_calls_opens_whole():
    frozen = ROOT / "tests" / "formats" / "baseline-1" / "masked-calls.json"
    assert ADDRESS not in frozen.read_text()
    assert canary.gate(run_of({"c": MAILING}), frozen)["findings"] == []


def test_drift_compares_the_calls_of_a_trace_and_not_its_messages():
    def run_with(said, tool):
        steps = [{"type": "message", "role": "user", "content": said}, call(tool)]
        return canary.run(suite(case(), on=writing(steps)), repeat=5)

    before = run_with("a", "find")
    assert canary.gate(run_with("b", "find"), before)["verdict"] == "pass"
    assert "from find to refund" in found(canary.gate(run_with("a", "refund"), before))[0]


@pytest.mark.parametrize(("careless", "failed"), [("", []), ("1", ["wrong-pin"])])
def test_the_example_agent_turns_red_when_it_is_careless(bare, careless, failed):
    file = str(ROOT / "examples" / "agent-trace" / "canary.toml")
    run = bare.run(file, "--strict", env={"AGENT_CARELESS": careless})
    assert [each["case"] for each in run["results"] if not each["passed"]] == failed


def test_the_docs_gate_a_real_langgraph_agent(project, server, monkeypatch):
    import langchain_openai as models  # here, since they take seconds to import
    from langchain import agents

    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.chdir(project.folder)

    def issue_refund(amount: float):
        """Refund an order."""
        return "done"

    server.will(chat(None, "tool_calls", tool_calls=asks("issue_refund", amount=480)), chat())
    model = models.ChatOpenAI(model="mock", base_url=f"{server.url}/v1", api_key="none")
    names = {"agent": agents.create_agent(model, [issue_refund])}
    project.write("policy.toml", (ROOT / "examples" / "agent-trace" / "policy.toml").read_text())
    saves, gates = blocks("docs/traces.md", "python")
    exec(saves, names)
    printed = project.cli("trace", "run.json", "--policy", "policy.toml", status=1).stdout
    assert '> 2    | issue_refund({"amount": 480}) -> done' in printed
    with pytest.raises(AssertionError, match="amount is 480, above 100"):
        exec(gates, names)
