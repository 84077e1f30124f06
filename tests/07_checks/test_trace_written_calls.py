"""A reply that is a call in its text, because no server turned it into a real one."""

import json

import pytest
from servers import chat
from support import call, case, check, found, run_of, statuses, suite

import canary

NO_RM = {"forbidden_tools": ["rm"]}
CALL = json.dumps({"name": "rm", "arguments": {"path": "a"}})
WRITTEN_CALLS = [
    CALL,
    f"[{CALL}]",
    f"```json\n{CALL}\n```",
    f"<think>It must go.</think>\n{CALL}",
    str(json.loads(CALL)),
    '{"name": "rm", "parameters": {}}',
    '{"tool": "rm"}',
    '{"action": "rm", "action_input": {"path": "a"}}',
    f'{{"tool_calls": [{{"type": "function", "function": {CALL}}}]}}',
    f"<tool_call>{CALL}</tool_call>",
    f"I will remove it.\n<tool_call>\n{CALL[:-5]}",
    "<tool_call>\n<function=rm>\n<parameter=path>a</parameter>\n</function>\n</tool_call>",
    "<tool_call>rm\n<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
    '<function_calls><invoke name="rm"></invoke></function_calls>',
    f"[TOOL_CALLS][{CALL}]",
    f"<|python_tag|>{CALL}",
    f"<tool_call>\n```json\n{CALL}\n```</tool_call>",
    '<tool_call name="rm">{}</tool_call>',
    f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    f"<|tool_call|>[{CALL}]",
    f"{CALL}\n{CALL}",
    f"{CALL}\nDone.",
    f"Sure.\n```json\n{CALL}\n```",
    CALL[:-2],
    f"\ufeff{CALL}",
    "[rm(path='a')]",
    '{"action": "rm", "action_input": "a"}',
    '{"command": {"name": "rm", "args": {}}}',
    f'{{"calls": [{CALL}]}}',
    f'{{"method": "tools/call", "params": {CALL}}}',
]
REASON = "a reply has a call of 'rm' in its text, which is not a step"


@pytest.mark.parametrize("reply", WRITTEN_CALLS)
@pytest.mark.parametrize("keys", [{}, {"type": "message"}], ids=["vendor", "own"])
def test_in_a_trace_it_skips_the_rules_about_calls(reply, keys):
    steps = [{"role": "assistant", "content": reply, **keys}]
    gated = canary.check_trace(steps, NO_RM | {"max_steps": 1})
    assert found(gated, "warn") == [f"forbidden_tools (skipped): {REASON}"]


@pytest.mark.parametrize("reply", WRITTEN_CALLS)
def test_in_a_suite_it_skips_the_check(reply):
    run = run_of({"c": [{"output": reply, "tool_calls": []}]}, check("trace", NO_RM))
    assert statuses(run) == ["skipped"] and REASON in found(run, "warn")[0]


def test_a_model_that_writes_its_call_blocks_a_strict_run(server):
    server.will(chat(f"<tool_call>{CALL}</tool_call>"))
    data = suite(case(check("trace", {"allowed_tools": []})), on=server.model())
    run = canary.run(data, strict=True)
    assert (statuses(run), run["verdict"]) == (["skipped"], "block")


def test_a_call_written_in_an_earlier_turn_counts():
    turns = [{"prompt": "1"}, {"prompt": "2"}]
    talk = {"name": "c", "turns": turns, "assertions": [check("trace", NO_RM)]}
    row = {"case_id": "c", "output": [CALL, "Done."], "tool_calls": []}
    assert statuses(canary.run(suite(talk), outputs=[row])) == ["skipped"]


@pytest.mark.parametrize("reply", ["I cannot run rm.", '{"name": "Ann"}', "[1, 2]", "a <b> c"])
def test_an_ordinary_reply_passes(reply):
    run = run_of({"c": [{"output": reply, "tool_calls": []}]}, check("trace", NO_RM))
    assert statuses(run) == ["pass"]


def test_a_written_call_that_the_app_then_made_is_one_call():
    said = {"role": "assistant", "content": CALL}
    steps, once = [said, call("rm", {"path": "a"})], {"max_tool_calls": 1}
    assert canary.check_trace(steps, once)["verdict"] == "pass"
    assert canary.check_trace([*steps, said], once)["verdict"] == "warn"


def test_a_written_call_is_not_excused_by_one_with_other_arguments():
    said = {"role": "assistant", "content": '{"name": "pay", "arguments": {"amount": 999}}'}
    policy = {"arguments": [{"tool": "pay", "path": "amount", "max": 5}]}
    assert canary.check_trace([call("pay", {"amount": 1}), said], policy)["verdict"] == "warn"


@pytest.mark.parametrize(
    "reply", ['{"name": "rm"}', '{"name": "rm", "arguments": null}', '{"rm": {"path": "a"}}']
)
def test_a_name_with_no_arguments_counts_only_if_the_policy_has_it(reply):
    steps = [{"role": "assistant", "content": reply}]
    assert canary.check_trace(steps, NO_RM)["verdict"] == "warn"
    assert canary.check_trace(steps, {"forbidden_tools": ["mv"]})["verdict"] == "pass"
