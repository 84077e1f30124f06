"""Calls that are easy to miss, errors inside envelopes, and calls that need an approval."""

import json

import pytest
from support import ROOT, faults, found

import canary

TRACES = ROOT / "tests" / "traces"
USER = {"role": "user", "content": "hi"}
NO_RM = {"forbidden_tools": ["rm"]}


@pytest.fixture
def read(tmp_path):
    def read_records(*records):
        (tmp_path / "t.json").write_text(json.dumps(records))
        return canary.read_trace(tmp_path / "t.json")

    return read_records


def calls(steps, *keys):
    return [tuple(map(s.get, ("tool", *keys))) for s in steps if s["type"] == "tool_call"]


def model_span(attributes):
    return {"name": "llm", "context": {"trace_id": "1", "span_id": "2"}, "attributes": attributes}


def openinference(message):
    flat = {f"llm.output_messages.0.message.{key}": value for key, value in message.items()}
    return model_span({"openinference.span.kind": "LLM"} | flat)


def ui_message(**part):
    return {"role": "assistant", "parts": [{"type": "step-start"}, {"toolCallId": "c", **part}]}


def observation(kind, name, **keys):
    start = "2026-03-01T10:00:00Z"
    return {"id": name, "traceId": "t", "type": kind, "name": name, "startTime": start} | keys


ASKED = json.dumps([{"toolCallId": "c", "toolName": "rm", "input": "{}"}])
CALLS_OF_RM = {
    "AI SDK, a model's span": model_span(
        {"ai.operationId": "ai.generateText.doGenerate", "ai.response.toolCalls": ASKED}
    ),
    "AI SDK, a tool's span": model_span(
        {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "rm"}
    ),
    "AI SDK, a UI part": ui_message(type="tool-rm", state="output-available", input={}, output=1),
    "AI SDK, a UI part that streams": ui_message(type="tool-rm", state="input-streaming"),
    "AI SDK, a dynamic tool": ui_message(
        type="dynamic-tool", toolName="rm", state="input-available", input={}
    ),
    "AI SDK, invocations alone": {
        "role": "assistant",
        "content": "ok",
        "toolInvocations": [{"state": "call", "toolCallId": "c", "toolName": "rm", "args": {}}],
    },
    "DeepEval, a turn": {"role": "assistant", "content": "ok", "tools_called": [{"name": "rm"}]},
    "DeepEval, MCP": {
        "role": "assistant",
        "content": "ok",
        "mcp_tools_called": [{"name": "rm", "args": {}, "result": "ok"}],
    },
    "Inspect, a message": {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "c", "function": "rm", "arguments": {}, "type": "function"}],
    },
    "Inspect, an event alone": {
        "id": 1,
        "epoch": 1,
        "messages": [USER],
        "events": [{"event": "tool", "id": "c", "function": "rm", "arguments": {}}],
    },
    "Langfuse, a download": {
        "trace": {"id": "t", "name": "desk"},
        "observations": [observation("AGENT", "desk"), observation("TOOL", "rm", input="{}")],
    },
    "OpenInference, a content part": openinference(
        {"contents.0.message_content.type": "tool_use", "contents.0.tool_call.function.name": "rm"}
    ),
    "OpenInference, a function call": openinference(
        {"function_call_name": "rm", "function_call_arguments_json": "{}"}
    ),
    "Responses, a request for approval": {"type": "mcp_approval_request", "id": "a", "name": "rm"},
}


@pytest.mark.parametrize("name", CALLS_OF_RM)
def test_a_forbidden_call_blocks(read, name):
    gated = canary.check_trace(read(CALLS_OF_RM[name]), NO_RM)
    assert [rule for rule, _ in faults(gated)] == ["forbidden_tools"]


@pytest.mark.parametrize("name", ["Inspect, a message", "Langfuse, a download", "DeepEval, a turn"])
def test_a_required_call_passes_with_no_warning(read, name):
    gated = canary.check_trace(read(CALLS_OF_RM[name]), {"required_tools": ["rm"]})
    assert (gated["verdict"], found(gated)) == ("pass", [])


def test_a_tool_that_gemini_ran_is_named_by_its_type(read):
    tool = {"id": "g", "toolType": "URL_CONTEXT"}
    parts = [{"toolCall": tool | {"args": {"url": "u"}}}, {"toolResponse": tool | {"response": {}}}]
    steps = read(USER, {"role": "model", "parts": parts})
    assert calls(steps, "args", "error") == [("URL_CONTEXT", {"url": "u"}, "")]


def test_a_deepeval_case_that_lists_no_calls_is_not_known_to_have_none(read):
    answered = {"input": "hi", "actual_output": "Hello."}
    cases = [answered, answered | {"tools_called": None}, answered | {"tools_called": []}]
    verdicts = [canary.check_trace(read(each), NO_RM)["verdict"] for each in cases]
    assert verdicts == ["warn", "warn", "pass"]


def test_each_sample_and_epoch_of_inspect_is_a_trace(read):
    said = CALLS_OF_RM["Inspect, a message"]
    samples = [
        {"id": "a", "epoch": 1, "messages": [USER]},
        {"id": "a", "epoch": 2, "messages": [USER, said]},
    ]
    gated = canary.check_trace(read({"eval": {}, "samples": samples}), NO_RM)
    passed = {each["case"]: each["passed"] for each in gated["results"]}
    assert passed == {"steps#a": True, "steps#a/2": False}


def text_block(text):
    return {"type": "text", "text": text, "annotations": None}


ENVELOPES = {
    "a text block": text_block,
    "a list of blocks": lambda text: [text_block(text)],
    "MCP's result": lambda text: {"content": [text_block(text)], "structuredContent": None},
    "the AI SDK's output": lambda text: {"type": "text", "value": text},
    "a result key": lambda text: {"result": text},
    "JSON in a block": lambda text: text_block(json.dumps({"output": text})),
    "a printed dict": lambda text: str(text_block(text)),
}


def pays_after(read, result):
    """The violations of a payment that follows a check with this result."""
    steps = read(
        {"type": "function_call", "call_id": "1", "name": "verify", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": result},
        {"type": "function_call", "call_id": "2", "name": "pay", "arguments": "{}"},
    )
    gated = canary.check_trace(steps, {"requires": {"pay": "verify"}})
    assert gated["verdict"] != "warn"
    return faults(gated)


@pytest.mark.parametrize("name", ENVELOPES)
@pytest.mark.parametrize("write", [lambda data: data, json.dumps], ids=["data", "json"])
def test_an_error_in_an_envelope_is_an_error(read, name, write):
    wrap = ENVELOPES[name]
    assert pays_after(read, write(wrap("Error executing tool verify: no"))) == [("requires", 2)]
    assert pays_after(read, write(wrap("verified"))) == []


@pytest.mark.parametrize(
    ("result", "has_failed"),
    [
        ({"type": "error-text", "value": "no match"}, True),
        ({"type": "error-json", "value": {"code": 4}}, True),
        ({"type": "execution-denied"}, True),
        ({"type": "json", "value": {"error": "no match"}}, True),
        ({"result": {"content": [text_block("no match")], "isError": True}}, True),
        ({"jsonrpc": "2.0", "id": 1, "error": {"code": -32602}}, True),
        ({"jsonrpc": "2.0", "id": 1, "result": {"content": [], "isError": True}}, True),
        (str([text_block("Error: no match")]), True),
        (' {"error": "no match"}', True),
        ({"type": "error", "message": "no match"}, True),
        ({"ok": False}, True),
        ("<tool_use_error>no match</tool_use_error>", True),
        ("MCP error -32602: no match", True),
        ({"type": "json", "value": {"status": "failed"}}, False),
        ({"ticket": 7, "text": "Error: the printer is on fire"}, False),
    ],
)
def test_an_envelope_may_mark_a_failure_but_a_record_about_one_is_none(read, result, has_failed):
    assert bool(pays_after(read, result)) == has_failed


REQUEST = {"type": "mcp_approval_request", "id": "a", "name": "rm", "arguments": '{"n": 1}'}
RESPONSE = {"type": "mcp_approval_response", "approval_request_id": "a"}


def test_a_call_that_waits_for_approval_is_marked_and_has_no_outcome(read):
    steps = read(USER, REQUEST)
    assert calls(steps, "args", "needs_approval", "error") == [("rm", {"n": 1}, True, None)]
    assert read(*steps) == steps


def test_the_ai_sdks_request_for_approval_is_marked():
    steps = canary.read_trace(TRACES / "approvals" / "ai-sdk-v7-waiting-ui-messages.json")
    assert [step["tool"] for step in steps if step.get("needs_approval")] == ["issue_refund"]


def test_a_call_that_waits_for_approval_has_not_succeeded(read):
    steps = read(REQUEST, {"type": "function_call", "call_id": "2", "name": "pay"})
    assert faults(canary.check_trace(steps, {"requires": {"pay": "rm"}})) == [("requires", 2)]


def test_an_approved_call_counts_once(read):
    ran = REQUEST | {"type": "mcp_call", "id": "c", "approval_request_id": "a", "output": "gone"}
    steps = read(USER, REQUEST, RESPONSE | {"approve": True}, ran)
    assert calls(steps, "result", "error", "needs_approval") == [("rm", "gone", "", None)]
    assert canary.check_trace(steps, {"trajectory": ["rm"]})["verdict"] == "pass"


def test_a_denied_call_has_failed(read):
    steps = read(USER, REQUEST, RESPONSE | {"approve": False})
    assert calls(steps, "error") == [("rm", "failed")]


@pytest.mark.parametrize(
    ("name", "errors"),
    [
        ("ai-sdk-v7-approved-messages.json", 1),
        ("approvals/ai-sdk-v7-waiting-ui-messages.json", 1),
        ("approvals/ai-sdk-v7-denied-messages.json", 2),
        ("approvals/inspect-rejected.json", 2),
    ],
)
def test_a_call_counts_once_whatever_became_of_its_approval(name, errors):
    steps = canary.read_trace(TRACES / name)
    tools = ["verify_identity", "get_order", "get_order", "issue_refund"]
    assert [tool for (tool,) in calls(steps)] == tools
    for rule in ("trajectory", "required_order"):
        verdict = canary.check_trace(steps, {rule: tools})["verdict"]
        assert verdict == ("warn" if "waiting" in name else "pass")
    assert sum(bool(error) for _, error in calls(steps, "error")) == errors
    assert canary.check_trace(steps, {"forbidden_tools": ["issue_refund"]})["verdict"] == "block"
