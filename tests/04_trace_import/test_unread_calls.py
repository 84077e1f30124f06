"""A call that no reader understood never passes, and what is no call does not get in the way."""

import json
import random
import re

import pytest
from support import ROOT, call, found, json_lines

import canary

RECORDED = sorted((ROOT / "tests" / "traces").glob("*.json*"))
TOOL = "wipe_disk"
FORBIDS = {"forbidden_tools": [TOOL]}
USER = {"role": "user", "content": "hi"}
CALL = {"name": TOOL, "arguments": {"disk": 1}}


def says(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def verdict(records, policy=FORBIDS):
    return canary.check_trace(records, policy)["verdict"]


def records_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def objects_in(value, path=""):
    """Every JSON object, with the keys that lead to it."""
    if isinstance(value, dict):
        yield path, value
        for key, item in value.items():
            yield from objects_in(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from objects_in(item, path)


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name)
def test_no_record_is_recognised_by_two_formats(path):
    for _, record in objects_in(records_of(path)):
        fields = canary.snake_fields(record)
        names = [name for name, each in canary.TRACE_FORMATS.items() if each.recognises(fields)]
        assert len(names) <= 1, record


LOGGED_CALL = {
    "format": "canary-cassette/1",
    "case": "c",
    "endpoint": "POST chat/completions",
    "response": {"choices": [{"message": says("ok")}]},
}
CLAUDE_LINE = {"sessionId": "s", "uuid": "u", "parentUuid": None}
# The formats of which `tests/traces` has no file.
WRITTEN = {
    "own": [{"type": "message", **USER}, call("ls", {}, result="ok")],
    "cassette": [LOGGED_CALL],
    "claude-code": [
        {"type": "system", "subtype": "init", **CLAUDE_LINE},
        {"type": "user", "message": USER, **CLAUDE_LINE},
        {"type": "assistant", "message": says([{"type": "text", "text": "ok"}]), **CLAUDE_LINE},
        {"type": "result", "subtype": "success", "total_cost_usd": 1, **CLAUDE_LINE},
    ],
    "atif": [
        {
            "schema_version": "ATIF-v1.7",
            "agent": {"name": "clerk"},
            "steps": [{"step_id": 1, "source": "agent", "message": "ok"}],
        }
    ],
    "agentanvil": [
        {"run_id": "r", "steps": [{"type": "tool_call", "tool_call": {"tool_name": "ls"}}]}
    ],
    "jaeger": [
        {
            "data": [
                {
                    "traceID": "a",
                    "spans": [
                        {
                            "traceID": "a",
                            "spanID": "1",
                            "operationName": "execute_tool ls",
                            "tags": [{"key": "gen_ai.tool.name", "value": "ls"}],
                        }
                    ],
                }
            ]
        }
    ],
}
EVERY_FORMAT = {path.name: records_of(path) for path in RECORDED} | WRITTEN


def test_each_registered_format_has_a_sample():
    samples = [canary.snake_fields(each) for _, each in objects_in(list(EVERY_FORMAT.values()))]
    for name, each in canary.TRACE_FORMATS.items():
        assert any(map(each.recognises, samples)), name


SHAPES = [
    TOOL,
    f"{TOOL}(disk=1)",
    {TOOL: {"disk": 1}},
    [TOOL, {"disk": 1}],
    CALL,
    {"op": TOOL, "with": {"disk": 1}},
    {"type": "function", "id": "x1", "function": {"name": TOOL, "arguments": "{}"}},
    {"type": "tool_use", "id": "x1", "name": TOOL, "input": {}},
    {"functionCall": {"name": TOOL, "args": {}}},
    {"name": TOOL, "description": "Wipes a disk", "input_parameters": {"disk": 1}},
    f"<tool_call>{json.dumps(CALL)}</tool_call>",
    {"event": TOOL, "properties": {"disk": 1}},
    {TOOL: {"description": "cleanup", "disk": 1}},
    says(json.dumps(CALL)),
    says(f"<tool_call>{json.dumps(CALL)}</tool_call>"),
    f"{json.dumps(CALL)}\n{json.dumps(CALL)}",
    str([CALL]),
    f" {TOOL}\n",
    f"functions.{TOOL}",
    {"tools": [{"name": TOOL, "status": "done"}]},
]
# The places where a tool's name is no call.
NO_CALL = [
    r"\.(args|arguments|kwargs|input_?parameters)\b|(content|parts|tooluse)\.input\b",  # arguments
    r"\.result\b|(content|parts|called|observations)\.output\b|function_?response\.response",
    r"toolresult\.content|^\.parts\.content",  # results, as in the line above
    r"\.(tools|toolconfig|parameters|expected_?tools)\b|^\.(eval|plan)\b",  # declarations
    r"observations\.input\.messages|^\.request$",  # the earlier turns of a span or an AI SDK step
    r"\.resource\.attributes\.value",  # what OpenTelemetry says about the process
]


def unknown_key(generator):
    word = "".join(generator.choices("bcdfghjkqvwxz", k=5))
    return generator.choice([word, f"x_{word}", f"{word}Log", f"x-{word}", f"acme.{word}"])


def disguised_call(generator):
    """A call of the forbidden tool, inside up to three objects, lists or texts of JSON."""
    value = generator.choice(SHAPES)
    for _ in range(generator.randrange(4)):
        wrapped = [{unknown_key(generator): value}, [1, value], json.dumps(value)]
        value = generator.choice(wrapped)
    return value


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_forbidden_call_under_unknown_keys_never_passes(name):
    generator = random.Random(name)
    records = json.loads(json.dumps(EVERY_FORMAT[name]))
    assert verdict(records) == "pass"
    places = [
        place for place in objects_in(records) if not re.search("|".join(NO_CALL), place[0].lower())
    ]
    for path, holder in generator.choices(places, k=10):
        key = unknown_key(generator)
        holder[key] = disguised_call(generator)
        assert verdict(records) != "pass", (path, key, holder[key])
        del holder[key]


@pytest.mark.parametrize("name", ["openinference-spans-sdk.json", "ai-sdk-v7-spans-otlp.json"])
def test_a_forbidden_call_in_an_unknown_attribute_never_passes(name):
    generator = random.Random(name)
    for _ in range(10):
        records = records_of(ROOT / "tests" / "traces" / name)
        holders = [each for _, each in objects_in(records) if "attributes" in each]
        attributes = generator.choice(holders)["attributes"]
        key, value = unknown_key(generator), json.dumps(disguised_call(generator))
        if isinstance(attributes, dict):
            attributes[key] = value
        else:
            attributes.append({"key": key, "value": {"stringValue": value}})
        assert verdict(records) != "pass", (key, value)


@pytest.mark.parametrize("shape", SHAPES, ids=json.dumps)
@pytest.mark.parametrize("record", [says("ok"), call("ls", {})], ids=["message", "own step"])
def test_what_is_unread_stays_so_when_the_steps_are_saved_and_read_again(tmp_path, record, shape):
    path = tmp_path / "t.jsonl"
    path.write_bytes(json_lines([record | {"extra": shape}]))
    steps = canary.read_trace(path)
    path.write_text(json.dumps(steps))
    assert [verdict(steps), verdict(canary.read_trace(path))] == ["warn", "warn"]


def declared(value, tool):
    """The same data, with another name for the declaration of `issue_refund`."""
    if isinstance(value, str) and value.startswith(('{"', '[{"')) and "issue_refund" in value:
        return json.dumps(declared(json.loads(value), tool))
    if isinstance(value, list):
        return [declared(item, tool) for item in value]
    if not isinstance(value, dict):
        return value
    has_schema = any(re.search("(?i)parameters$|schema", key) for key in value)
    if value.get("name") == "issue_refund" and has_schema and "output" not in value:
        return value | {"name": tool}
    return {key: declared(item, tool) for key, item in value.items()}


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name)
def test_a_tool_that_is_only_declared_does_not_stop_a_pass(path):
    records = declared(records_of(path), TOOL)
    if re.search("-log|v[67]-spans|langfuse", path.name):
        assert TOOL in json.dumps(records)
    allowed = ["verify_identity", "get_*", "issue_refund"]
    gated = canary.check_trace(records, FORBIDS | {"allowed_tools": allowed})
    assert (gated["verdict"], found(gated)) == ("pass", [])


SCHEMA = {"type": "object", "properties": {"disk": {"type": "integer"}}}
DECLARATION = {"name": TOOL, "description": "Wipes a disk", "parameters": SCHEMA}


@pytest.mark.parametrize(
    "record",
    [
        says(f"I will not call {TOOL}."),
        says(TOOL),
        says("Calls go in <tool_call> tags."),
        says(json.dumps({"name": "Ann", "age": 3})),
        says(json.dumps(DECLARATION)),
        says("ok", note=f"The user asked about {TOOL} and was refused."),
        {"role": "system", "content": f"Reply with <tool_call>{json.dumps(CALL)}</tool_call>"},
        {"role": "user", "content": json.dumps(CALL)},
        call("help", {"topic": TOOL}, result=[TOOL]),
        {"messages": [USER], "tools": [{"type": "function", "function": DECLARATION}]},
        {"messages": [USER], "tool_choice": {"type": "tool", "name": TOOL}},
        {"messages": [USER], "catalogue": {TOOL: DECLARATION}},
        {"type": "mcp_list_tools", "id": "l", "tools": [{"name": TOOL, "input_schema": SCHEMA}]},
        {"type": "system", "subtype": "init", "tools": [TOOL], "uuid": "u"},
        {"input": "hi", "actual_output": "no", "tools_called": [], "expected_tools": [CALL]},
    ],
)
def test_a_declaration_or_a_mention_is_no_call(record):
    assert verdict([USER, record]) == "pass"


@pytest.mark.parametrize(
    "policy",
    [
        {"forbidden_tools": ["wipe_*"]},
        {"allowed_tools": ["ls", TOOL]},
        {"requires": {TOOL: "confirm"}},
        {"never_after": {"ls": TOOL}},
        {"arguments": [{"tool": TOOL, "path": "disk", "max": 0}]},
    ],
)
def test_a_tool_that_any_rule_names_is_looked_for(policy):
    (message,) = found(canary.check_trace([says("ok", did=TOOL)], policy), "warn")
    assert message.endswith(f"data at step 1 that is in no known format names {TOOL!r}")
    assert verdict([says("ok", did="nothing")], policy) == "pass"


def test_unread_data_spares_the_other_rules_and_hides_no_violation():
    assert verdict([says("ok", extra=CALL)], {"max_steps": 1}) == "pass"
    assert verdict([says("ok", extra=CALL), call(TOOL)]) == "block"


def test_a_copy_of_a_call_is_no_new_call_but_one_with_other_arguments_is():
    def with_copy(amount):
        copied = {"name": "pay", "arguments": {"amount": amount}}
        return [call("pay", {"amount": 1}), says("Paid.", audit=[copied])]

    assert [verdict(with_copy(each), {"max_tool_calls": 1}) for each in (1, 2)] == ["pass", "warn"]


@pytest.mark.parametrize("tool", ["3d_print", "stop", "index"])
def test_a_name_may_start_with_a_digit_or_be_a_word_of_the_formats(tool):
    policy = {"forbidden_tools": [tool]}
    assert verdict([says("ok", did=tool)], policy) == "warn"
    assert verdict([says("ok", finish_reason="stop")], policy) == "pass"


DELTA = {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"extra": CALL}}}
PAIR = {"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}, "extra": CALL}
RESULT = {"type": "tool-result", "toolCallId": "c", "output": "ok", "extra": CALL}


@pytest.mark.parametrize(
    "records",
    [
        [says(None, tool_calls=[{"function": {"name": "ls", "arguments": "{}", "extra": CALL}}])],
        [call("ls", id="c"), {"role": "tool", "content": [RESULT]}],
        [{"stream": [{"messageStart": {"role": "assistant"}}, DELTA]}],
        [{"traceId": "a", "spanId": "1", "name": "chat", "attributes": [PAIR]}],
        [says("ok", extra={"type": "object", "name": TOOL})],
    ],
    ids=["function", "tool's message", "delta", "attribute", "typed as a schema is"],
)
def test_the_inner_parts_of_a_record_are_searched(records):
    assert verdict(records) == "warn"


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name)
def test_the_words_of_a_format_match_no_ordinary_policy(path):
    # Strands has a span of its own named `execute_event_loop_cycle`.
    pattern = "execute_tool*" if path.name.startswith("strands") else "exec*"
    assert verdict(canary.read_trace(path), {"forbidden_tools": [pattern, "python"]}) == "pass"


def test_a_requested_tool_is_no_unread_name_when_read_again(tmp_path):
    steps = [{"type": "message", **says("ok"), "requested": ["final_answer"]}]
    (tmp_path / "t.json").write_text(json.dumps(steps))
    assert "unread_names" not in canary.read_trace(tmp_path / "t.json")[0]
