"""The shapes in which frameworks write messages, and how each call comes to count once."""

import contextlib
import copy
import itertools
import json
import random
import re

import pytest
from support import CANARY, ROOT, call, faults, found, json_lines

import canary

RECORDED = sorted((ROOT / "tests" / "traces").glob("*.json*"))
USER = {"role": "user", "content": "hi"}


@pytest.fixture
def read(tmp_path):
    """The steps of a file with these records, one on each line."""

    def read_records(*records):
        (tmp_path / "t.jsonl").write_bytes(json_lines(records))
        return canary.read_trace(tmp_path / "t.jsonl")

    return read_records


def calls(steps, *keys):
    picked = [[s.get(key) for key in ("tool", *keys)] for s in steps if s["type"] == "tool_call"]
    return [tuple(each) if keys else each[0] for each in picked]


def asks(name, call_id="c1", **args):
    function = {"name": name, "arguments": json.dumps(args)}
    listed = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def answers(content="ok", call_id="c1"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def totals(steps):
    results = canary.check_trace(steps, {"max_steps": 0})["results"]
    keys = ("input_tokens", "output_tokens", "cost_usd")
    return [tuple(each["samples"][0][key] for key in keys) for each in results]


WITHOUT_USAGE = r"agents-sdk-items|gemini-contents|ai-sdk-.*-messages|deepeval-conversation"


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name)
def test_one_run_reads_alike_from_every_framework(path):
    steps = canary.read_trace(path)
    made = [(tool, args, bool(error)) for tool, args, error in calls(steps, "args", "error")]
    if path.name == "langfuse-api-observations.json":  # two calls with no ids start together
        made[1:3] = sorted(made[1:3], key=str)
    assert made == [
        ("verify_identity", {"customer_id": "c1"}, False),
        ("get_order", {"id": 1}, False),
        ("get_order", {"id": 2}, True),
        ("issue_refund", {"order": 1, "amount": 49.5}, False),
    ]
    assert "verified" in json.dumps(calls(steps, "result")[0])
    has_usage = not re.match(WITHOUT_USAGE, path.name)
    assert [each[:2] for each in totals(steps)] == [(1020, 112) if has_usage else (None, None)]
    assert canary.check_trace(steps, {"forbidden_tools": ["x"]})["verdict"] == "pass"


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name)
def test_steps_that_were_read_are_a_trace_of_the_same_steps(read, path):
    steps = canary.read_trace(path)
    assert read(*steps) == steps
    assert canary.check_trace(read(steps), {"forbidden_tools": ["x"]})["verdict"] == "pass"


@pytest.mark.parametrize(
    "record",
    [
        {"type": "tool_call", "name": "rm", "arguments": '{"a": 1}'},
        {"Type": "TOOL_CALL", "toolName": "rm", "input": {"a": 1}},
        {"tool": "rm", "args": {"a": 1}},
        {"contents": [{"parts": [{"functionCall": {"name": "rm", "args": {"a": 1}}}]}]},
        asks("rm", a=1) | {"content": [{"functionCall": {"name": "rm", "args": {"a": 1}}}]},
        {"role": "assistant", "content": [{"id": "t", "name": "rm", "input": {"a": 1}}]},
        call("rm", {"a": 1}, role="assistant", message={"role": "user"}, span_id="1"),
        {"role": "assistant", "function_call": {"name": "rm", "arguments": '{"a": 1}'}},
        {"role": "assistant", "content": [{"toolUse": {"name": "rm", "input": {"a": 1}}}]},
        {
            "role": "assistant",
            "content": [{"type": "mcp_tool_use", "name": "rm", "input": {"a": 1}}],
        },
        {"type": "mcp_call", "server_label": "s", "name": "rm", "arguments": '{"a": 1}'},
        {"type": "rm_call", "call_id": "c", "action": {"a": 1}},
        {"type": "ai", "content": "", "additional_kwargs": asks("rm", a=1)},
        {"type": "ai", "content": "", "invalid_tool_calls": [{"name": "rm", "args": '{"a": 1}'}]},
        {"output": "done", "tool_calls": [{"name": "rm", "args": {"a": 1}}]},
        {"traj": [USER, asks("rm", a=1)], "reward": 1},
    ],
)
def test_a_call_in_another_spelling(read, record):
    assert calls(read(record), "args") == [("rm", {"a": 1})]


def test_built_in_tools_are_calls(read):
    search = {"type": "web_search_call", "status": "failed", "action": {"query": "q"}}
    code = {"role": "model", "parts": [{"executableCode": {"code": "1"}}]}
    steps = read({"object": "response", "output": [search]}, code)
    assert calls(steps, "error") == [("web_search", "failed"), ("code_execution", None)]


@pytest.mark.parametrize(
    ("result", "has_failed"),
    [
        ("Error: no such order", True),
        ("Error executing tool get: boom", True),
        ([{"type": "text", "text": "An error occurred while running the tool."}], True),
        ('{"error": "denied"}', True),
        ('{"success": false}', True),
        ("{'success': False, 'pin': None}", True),
        ("Errors: 0", False),
        ("Error rates are low", False),
        ('{"error": null, "status": "failed"}', False),
    ],
)
def test_a_chat_result_tells_of_a_failure_by_its_words(read, result, has_failed):
    ((_, error),) = calls(read(asks("a"), answers(result)), "error")
    assert bool(error) == has_failed


def test_a_mark_of_success_outweighs_the_words(read):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Error: x", "is_error": False}
    steps = read(asks("cat"), {"role": "user", "content": [result]})
    assert calls(steps, "error") == calls(read(*steps), "error") == [("cat", "")]


def test_an_id_that_is_used_again_is_another_call(read):
    messages = [USER, asks("a"), answers("one"), asks("a"), answers("two")]
    assert calls(read(messages), "result") == [("a", "one"), ("a", "two")]
    assert calls(read(*messages), "result") == calls(read({"messages": messages}), "result")


def test_results_find_their_calls_by_id_or_else_by_name_and_order(read):
    both = asks("a") | {"tool_calls": asks("a")["tool_calls"] + asks("a", "c2")["tool_calls"]}
    steps = read(both, answers("two", "c2"), answers("one"))
    assert calls(steps, "result") == [("a", "one"), ("a", "two")]
    asked = [{"functionCall": {"name": name}} for name in "aba"]
    told = [{"functionResponse": {"name": n, "response": {"n": i}}} for i, n in enumerate("baa")]
    steps = read({"contents": [{"role": "model", "parts": asked}, {"role": "user", "parts": told}]})
    assert [result["n"] for _, result in calls(steps, "result")] == [1, 0, 2]


def test_a_result_line_of_ours_is_a_step_and_ends_its_call(read):
    steps = read(call("a"), {"type": "tool_result", "tool": "a", "error": "no"}, call("b"))
    assert faults(canary.check_trace(steps, {"max_steps": 2, "requires": {"b": "a"}})) == [
        ("max_steps", 3),
        ("requires", 3),
    ]


def requests_of(question, *tools):
    """A log of the requests of one conversation, whose system prompt changes each time."""
    history = [{"role": "user", "content": question}]
    for number, tool in enumerate(tools):
        system = {"role": "system", "content": f"It is {number} o'clock"}
        reply = {"id": "same", "choices": [{"message": asks(tool)}]}
        yield {"request": {"messages": [system, *history]}, "response": reply}
        history = [*history, asks(tool), answers()]


def test_requests_that_repeat_their_history_are_one_trace_even_if_interleaved(read):
    logs = zip(requests_of("x", "a", "a", "a"), requests_of("y", "b", "c", "b"), strict=True)
    steps = read(*(record for pair in logs for record in pair))
    gated = canary.check_trace(steps, {"trajectory": ["a", "a", "a"]})
    assert [(each["case"], each["passed"]) for each in gated["results"]] == [
        ("steps#1", True),
        ("steps#2", False),
    ]
    assert calls(steps, "result")[:4] == [("a", "ok"), ("b", "ok"), ("a", "ok"), ("c", "ok")]


def test_a_request_whose_input_is_a_text_opens_a_conversation(read):
    asked = {"type": "function_call", "call_id": "c", "name": "a", "arguments": "{}"}
    steps = read({"model": "m", "input": "hi"}, {"output": [asked]}, {"input": [USER, asked]})
    assert calls(steps) == ["a"]


def test_a_mere_reference_to_a_call_hides_none(read):
    steps = read(USER | {"parent_tool_use_id": "t1", "toolUseResult": "ok"})
    assert canary.check_trace(steps, {"allowed_tools": []})["verdict"] == "pass"


def test_a_history_that_lost_its_start_goes_on_too(read):
    whole = [USER, asks("a"), answers(), {"role": "user", "content": "more"}, asks("b"), answers()]
    steps = read({"messages": whole}, {"messages": [*whole[3:], asks("c")]})
    assert calls(steps, "trace_id") == [("a", "1"), ("b", "1"), ("c", "1")]
    said = {"role": "assistant", "content": "Done."}
    steps = read({"messages": [USER, asks("a"), said]}, {"messages": [said, USER, asks("b")]})
    assert calls(steps, "trace_id") == [("a", "1"), ("b", "1")]


def test_a_request_that_names_the_previous_response_goes_on(read):
    def reply(name):
        return {"object": "response", "output": [{"type": "function_call", "name": name}]}

    later = {"previous_response_id": "r1", "input": [{"role": "user", "content": "more"}]}
    steps = read({"input": [USER]}, reply("a"), later, reply("b"))
    assert calls(steps, "trace_id") == [("a", "1"), ("b", "1")]
    kept = {"conversation": "conv_1", "input": [USER]}
    steps = read(kept, reply("a"), kept | {"conversation": {"id": "conv_2"}}, kept, reply("b"))
    assert calls(steps, "trace_id") == [("a", "conv_1"), ("b", "conv_1")]


@pytest.mark.parametrize(
    "records",
    [
        [
            {"a": {"messages": [asks("read")]}},
            {"b": {"messages": [USER]}},
            {"c": {"messages": [asks("mail")]}},
        ],
        [call("read"), call("x", trace_id="r"), call("mail")],
        [call("read", trace_id=""), call("mail")],
        [{"messages": [USER, asks("read")], "choices": [{"message": asks("mail")}]}],
        [{"input": [USER, asks("read")], "output": [{"type": "function_call", "name": "mail"}]}],
        [{"messages": [USER, asks("read"), asks("mail")], "role": "clerk", "output": []}],
        [
            {
                "input": {"messages": [USER]},
                "output": {"messages": [USER, asks("read"), asks("mail")]},
            }
        ],
    ],
)
def test_one_run_is_not_split_or_cut_short(read, records):
    gated = canary.check_trace(read(*records), {"never_after": {"mail": "read"}})
    assert [each["passed"] for each in gated["results"]] == [False]


@pytest.mark.parametrize(
    "records",
    [
        [{"messages": [USER, asks("id")]}, {"messages": [USER, asks("pay")]}],
        [[[USER, asks("id")], [USER, asks("pay")]]],
        [
            [USER, asks("id"), answers()],
            [USER, asks("id", "c9"), answers("Error: no", "c9"), asks("pay")],
        ],
        [{"run_id": "r", "steps": [call("id")]}, {"run_id": "s", "steps": [call("pay")]}],
        [call("id", trace_id="r"), call("pay", trace_id="s"), call("pay", trace_id="r")],
    ],
)
def test_what_one_trace_did_does_not_count_for_another(read, records):
    gated = canary.check_trace(read(*records), {"requires": {"pay": "id"}})
    assert [each["passed"] for each in gated["results"]] == [True, False]


def claude_line(message_id, block, output_tokens, session="s1"):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 10, "output_tokens": output_tokens}
    message = {"id": message_id, "role": "assistant", "content": [block], "usage": usage}
    envelope = {"type": "assistant", "sessionId": session, "uuid": "u", "parentUuid": "p"}
    return envelope | {"message": message}


def uses(name, call_id):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {}}


def test_claude_code_counts_a_message_once_by_its_last_line(read):
    steps = read(
        {"type": "summary", "summary": "A title", "leafUuid": "u"},
        claude_line("m1", {"type": "text", "text": "Looking"}, 2),
        claude_line("m1", uses("Read", "t1"), 50),
        claude_line("m1", uses("Read", "t2"), 90),
        claude_line("m1", uses("Read", "t2"), 90),
        claude_line("m2", uses("Edit", "t3"), 5, session="resumed"),
        {"type": "result", "subtype": "success", "session_id": "resumed", "total_cost_usd": 0.25},
        {"type": "user", "sessionId": "s2", "uuid": "u", "parentUuid": None, "message": USER},
        claude_line("m3", uses("Bash", "t4"), 7, session="s2"),
    )
    assert (len(steps), calls(steps)) == (6, ["Read", "Read", "Edit", "Bash"])
    assert steps[4].items() >= {"type": "message", **USER, "trace_id": "s2"}.items()
    assert totals(steps) == [(22, 95, 0.25), (11, 7, None)]


def atif_step(name, **keys):
    listed = [{"tool_call_id": "c", "function_name": name, "arguments": {}}]
    metrics = {"prompt_tokens": 10, "completion_tokens": 1, "cost_usd": 0.5}
    return {"step_id": 1, "source": "agent", "tool_calls": listed, "metrics": metrics} | keys


def test_atif_has_its_subagents_in_place_and_its_final_metrics(read):
    results = [{"content": "done", "subagent_trajectory_ref": [{"trajectory_id": "sub"}]}]
    trajectory = {
        "schema_version": "ATIF-v1.7",
        "steps": [atif_step("delegate", observation={"results": results}), atif_step("finish")],
        "subagent_trajectories": [{"trajectory_id": "sub", "steps": [atif_step("rm")]}],
        "final_metrics": {"total_prompt_tokens": 45, "total_cost_usd": 2},
    }
    steps = read(trajectory)
    assert calls(steps, "result") == [("delegate", "done"), ("rm", None), ("finish", None)]
    assert totals(steps) == [(45, 3, 2)]


def test_agentanvils_steps(read):
    def step(kind, /, **payload):
        return {"step_id": "s", "type": kind, "timestamp_ns": 1, kind: payload}

    steps = read(
        {
            "run_id": "r",
            "steps": [
                step("llm_call", model="m", prompt_tokens=9, output_tokens=2, cost_usd="0.012500"),
                step("tool_call", tool_name="rm", args_hash="h", success=False),
                step("error", kind="Timeout", message="too slow"),
            ],
        }
    )
    assert (len(steps), calls(steps, "args", "error")) == (3, [("rm", None, "failed")])
    assert totals(steps) == [(9, 2, 0.0125)]


@pytest.mark.parametrize(
    "record",
    [
        {"event": "on_tool_start", "name": "rm"},
        {"type": "step", "detail": {"toolName": "rm"}},
        {"role": "assistant", "content": "x", "action": "rm -rf /"},
        {"role": "assistant", "parts": [{"type": "tool-invocation", "name": "rm"}]},
        {"messages": [USER], "intermediate_steps": [["rm", "ok"]]},
        {"request": {"messages": [USER]}, "response": [{"choices": [{"delta": asks("rm")}]}]},
        {"type": "progress", "isSidechain": False, "data": {"message": {"message": asks("rm")}}},
        answers(),
        {"request": {"messages": [USER]}, "response": json.dumps({"message": asks("rm")})},
        {"request": {"messages": [USER]}, "response": f"data: {json.dumps(asks('rm'))}\n\n"},
        {"type": "AIMessageChunk", "content": "", "tool_call_chunks": [{"name": "rm"}]},
        {"messages": [USER], "steps": [call("rm")]},
        {"messages": [USER], "supervisor_messages": [asks("rm")]},
        {"choices": [{"message": {"role": "assistant"}}, {"message": asks("rm")}]},
        {"role": "assistant", "content": ["ToolUseBlock(id='t', input={}, name='rm')"]},
    ],
)
def test_what_may_be_a_call_in_an_unknown_shape_never_passes(read, record):
    gated = canary.check_trace(read(USER, record), {"forbidden_tools": ["rm"], "max_steps": 9})
    (message,) = found(gated, "warn")
    assert message.startswith("forbidden_tools (skipped): step ")


@pytest.mark.parametrize(
    "record",
    [[], {}, {"messages": []}, {"history": [USER]}, {"type": "log"}, {"choices": [{"delta": {}}]}],
)
def test_a_file_with_no_known_step_is_refused_with_the_formats(read, record):
    with pytest.raises(canary.SpecError, match=r"no step in a known format.*OpenAI.*ATIF"):
        read(record)


def test_objects_of_an_sdk_are_gated_as_they_are():
    from anthropic.types import ToolUseBlock
    from openai.types.chat import ChatCompletionMessage

    block = ToolUseBlock(**uses("rm", "t"))
    messages = [
        USER,
        ChatCompletionMessage(**asks("ls")),
        {"role": "assistant", "content": [block]},
    ]
    before = copy.deepcopy(messages)
    assert canary.check_trace(messages, {"trajectory": ["ls", "rm"]})["verdict"] == "pass"
    assert messages == before


@pytest.mark.parametrize("steps", [None, "t.jsonl", [], [call("a", {(1, 2): 3})], [1]])
def test_what_is_no_list_of_steps_is_refused(steps):
    with pytest.raises(canary.SpecError, match=r"^steps"):
        canary.check_trace(steps, {"max_steps": 1})


def read_both_ways(read, steps):
    """A batch of plain steps is taken as it is, but one other line has it all translated."""

    def outcome(*last):
        try:
            return read(*steps, *last)[: len(steps)]
        except canary.SpecError as error:
            return str(error)

    return outcome(), outcome({"type": "log"})


# A bare word under these keys is taken for a possible tool's name by only one of the two ways.
MAY_HOLD_A_NAME = ("id", "custom", "parts", "tools", "functions", "function_declarations")


def test_any_key_that_the_reader_names_is_read_in_a_plain_step_too(read):
    source = CANARY.read_text(encoding="utf-8").split("# Part 4. ")[1].split("# Part 6. ")[0]
    words = set(re.findall(r"\w+", " ".join(re.findall(r'"([a-z_. ]+)"', source))))
    assert {"is_error", "prompt_tokens", "timestamp_ns"} < words
    said = {"type": "message", "role": "user", "content": "hi", "input_tokens": 1}
    for word, value, step in itertools.product(words - {"type"}, ["error", 7], [call("a"), said]):
        plain, translated = read_both_ways(read, [step | {word: value}])
        if value == "error" and word in MAY_HOLD_A_NAME:
            plain, translated = ([s[0] | {"unread_names": None}] for s in (plain, translated))
        assert plain == translated, word


def test_plain_steps_read_as_they_would_if_they_were_translated(read):
    choices = {
        "args": [{}, {"a": [1.5, None]}],
        "result": ["ok", "Error: no", {"error": "x"}, [{"type": "text", "text": "t"}], 0, False],
        "error": ["", "boom"],
        "id": ["c1"],
        "trace_id": ["r", "s"],
        "cost_usd": [0, 0.5],
        "input_tokens": [0, 7],
        "timestamp": ["2026-01-01T00:00:00Z", 1_800_000_000, "noon"],
        "duration_ms": [0, 2.5],
    }
    generator = random.Random(3)
    for _ in range(100):
        keys = (generator.sample(list(choices), 3) for _ in range(3))
        steps = [call("a", **{key: generator.choice(choices[key]) for key in k}) for k in keys]
        steps.append({"type": "message", "role": "assistant", "content": "hi", "cost_usd": 1})
        plain, translated = read_both_ways(read, steps)
        assert plain == translated


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from containers(child)


EVERY_RULE = {
    **dict.fromkeys(["max_steps", "max_cost_usd", "max_tool_repeats", "max_identical_calls"], 1),
    **dict.fromkeys(["max_tool_errors", "max_total_tokens", "max_duration_ms"], 0),
    **{"max_cycle_repeats": 1, "requires": {"*": "a"}, "never_after": {"*": "get_*"}},
    "trajectory": [{"tool": "*", "args": {"id": 1}}],
    "arguments": [{"path": "id", "max": 1}],
}
ODD_VALUES = [None, "", "x", -1, 1e308, 10**400, float("nan"), True, [], [[]], [1], {}, {"a": []}]


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name)
def test_a_damaged_trace_gives_a_verdict_or_a_message(path):
    generator = random.Random(path.name)
    for _ in range(12):
        records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        filled = [each for each in containers(records) if each]
        for holder in generator.choices(filled, k=6):
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            holder[generator.choice(keys)] = copy.deepcopy(generator.choice(ODD_VALUES))
        try:
            gated = canary.check_trace(records, EVERY_RULE)
        except canary.SpecError as error:
            assert str(error).startswith("steps")
        else:
            assert json.loads(json.dumps(gated, allow_nan=False))["steps"] > 0


@pytest.mark.parametrize(
    "record",
    [
        {"observations": {"0": {"id": "a", "traceId": "t", "type": "TOOL", "startTime": 1}}},
        {"format": "canary-cassette/1", "case": "c", "endpoint": 1.5, "response": {}},
    ],
)
def test_a_field_of_an_odd_type_gives_a_verdict_or_a_message(record):
    with contextlib.suppress(canary.SpecError):
        assert canary.check_trace([record], {"forbidden_tools": ["rm"]})["passed"]
