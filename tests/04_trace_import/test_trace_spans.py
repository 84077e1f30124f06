"""Spans, in each envelope and convention, and the wrappers that repeat what is inside them."""

import json
import time

import pytest
from support import faults, found

import canary

TOOL = {"gen_ai.operation.name": "execute_tool"}
CHAT = {"gen_ai.operation.name": "chat"}
EPOCH_MS = 1_800_000_000_000


def span(number, attributes, parent=0, start=None, end=None, trace="aa", failed=False):
    """A span that the functions below put in an envelope. Times are in ms."""
    start = number if start is None else start
    times = {"start": EPOCH_MS + start, "end": EPOCH_MS + (end or start + 1)}
    ids = {"id": f"{number:016x}", "parent": f"{parent:016x}" if parent else None, "trace": trace}
    return ids | times | {"attributes": attributes, "failed": failed}


def tool(name, **attributes):
    return TOOL | {"gen_ai.tool.name": name} | attributes


def used(tokens_in, tokens_out=1):
    return {"gen_ai.usage.input_tokens": tokens_in, "gen_ai.usage.output_tokens": tokens_out}


def any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": key_values(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    kinds = {int: "intValue", float: "doubleValue", str: "stringValue"}
    return {kinds[type(value)]: str(value) if isinstance(value, int) else value}


def key_values(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items()]


def as_otlp(spans, outer="resourceSpans", inner="scopeSpans"):
    written = [
        {
            "traceId": each["trace"],
            "spanId": each["id"].upper(),
            "parentSpanId": each["parent"] or "",
            "name": "span",
            "startTimeUnixNano": str(each["start"] * 10**6),
            "endTimeUnixNano": each["end"] * 10**6,
            "attributes": key_values(each["attributes"]),
            "status": {"code": 2, "message": "boom"} if each["failed"] else {},
        }
        for each in spans
    ]
    return json.dumps({outer: [{inner: [{"spans": written}]}]})


def as_tempo(spans):
    return as_otlp(spans, "batches", "instrumentationLibrarySpans")


def as_collector_lines(spans):
    return "".join(as_otlp([each]) + "\n" for each in [*spans, spans[-1]])  # one was sent twice


def as_jaeger(spans):
    def written(each):
        failure = {"error": True, "otel.status_description": "boom"} if each["failed"] else {}
        return {
            "traceID": each["trace"],
            "spanID": each["id"],
            "operationName": "span",
            "references": [{"refType": "CHILD_OF", "spanID": each["parent"]}],
            "startTime": each["start"] * 1000,
            "duration": (each["end"] - each["start"]) * 1000,
            "tags": [
                {"key": key, "value": json.dumps(value) if isinstance(value, dict) else value}
                for key, value in (each["attributes"] | failure).items()
            ],
        }

    return json.dumps({"data": [{"spans": list(map(written, spans))}]}, indent=2)


def as_sdk_prints(spans):
    def written(each):
        times = {
            f"{edge}_time": f"2027-01-15T08:00:00.{each[edge] - EPOCH_MS:03}000Z"
            for edge in ("start", "end")
        }
        return times | {
            "name": "span",
            "context": {"trace_id": f"0x{each['trace']}", "span_id": f"0x{each['id']}"},
            "parent_id": each["parent"] and f"0x{each['parent']}",
            "status": {"status_code": "ERROR" if each["failed"] else "OK", "description": "boom"},
            "attributes": each["attributes"],
        }

    return "".join(json.dumps(written(each), indent=4) + "\n" for each in spans)


@pytest.fixture
def read(tmp_path):
    def read_spans(*spans, envelope=as_otlp):
        (tmp_path / "spans.json").write_text(envelope(spans))
        return canary.read_trace(tmp_path / "spans.json")

    return read_spans


def tools(steps):
    return [step["tool"] for step in steps if step["type"] == "tool_call"]


def tokens(steps):
    return [step["input_tokens"] for step in steps if "input_tokens" in step]


@pytest.mark.parametrize(
    "envelope", [as_otlp, as_tempo, as_collector_lines, as_jaeger, as_sdk_prints]
)
def test_every_envelope_gives_the_same_traces(read, envelope):
    arguments = {"gen_ai.tool.call.arguments": {"ids": [1, 2]}}
    steps = read(
        span(4, tool("pay", **arguments), parent=1, start=40),
        span(3, tool("verify"), parent=1, start=30, failed=True),
        span(2, CHAT | used(100), parent=1),
        span(1, {"gen_ai.operation.name": "invoke_agent"} | used(100), end=901),
        span(5, {"http.route": "/healthz"}, trace="bb"),
        span(6, tool("verify") | used(1), trace="cc"),
        envelope=envelope,
    )
    ended = [(s["tool"], s["args"], s["error"]) for s in steps if s["type"] == "tool_call"]
    assert ended == [("verify", None, ""), ("verify", None, "boom"), ("pay", {"ids": [1, 2]}, "")]
    policy = {"requires": {"pay": "verify"}, "max_total_tokens": 101, "max_duration_ms": 899}
    gated = canary.check_trace(steps, policy)
    assert faults(gated) == [("requires", 3), ("max_duration_ms", 3)]
    verdicts = [(each["case"], each["verdict"]) for each in gated["results"]]
    assert verdicts == [("steps#aa", "block"), ("steps#cc", "pass")]


def test_a_run_that_two_spans_tell_of_is_one_call(read):
    def run_of(call_id):
        return tool("a", **{"gen_ai.tool.call.id": call_id})

    assert tools(read(span(1, run_of("c")), span(2, tool("a"), parent=1))) == ["a"]
    assert tools(read(span(1, run_of("c")), span(2, run_of("d"), parent=1))) == ["a", "a"]
    assert tools(read(span(1, tool("a")), span(2, tool("b"), parent=1))) == ["a", "b"]
    agent = span(2, {"openinference.span.kind": "AGENT"}, parent=1)
    assert tools(read(span(1, tool("a")), agent, span(3, tool("a"), parent=2))) == ["a", "a"]
    outer, inner = (tool("a", **{"gen_ai.tool.call.arguments": {"n": n}}) for n in (1, 2))
    assert tools(read(span(1, outer), span(2, inner, parent=1))) == ["a", "a"]


def test_a_model_span_above_a_subagent_keeps_its_own_tokens(read):
    steps = read(
        span(1, {"gen_ai.operation.name": "invoke_agent"} | used(30)),
        span(2, CHAT | used(10), parent=1),
        span(3, tool("delegate"), parent=2),
        span(4, CHAT | used(20), parent=3),
    )
    assert tokens(steps) == [10, 20]


def test_a_model_call_without_usage_is_unknown_unless_it_failed_or_is_covered(read):
    assert tokens(read(span(1, CHAT | used(10)), span(2, CHAT))) == [10, None]
    assert tokens(read(span(1, CHAT | used(10)), span(2, CHAT, failed=True))) == [10]
    assert tokens(read(span(1, CHAT | used(10)), span(2, CHAT, parent=1))) == [10]


def asking(name, arguments):
    prefix = "llm.output_messages.0.message.tool_calls.0.tool_call.function"
    asked = {f"{prefix}.name": name, f"{prefix}.arguments": json.dumps(arguments)}
    return {"openinference.span.kind": "LLM", "llm.cost.total": 0.5} | asked


@pytest.mark.parametrize(
    "logged", ["c1", "{'id': 'c1'}", '{"args": [], "kwargs": {"id": "c1"}}', '{"id": "c1"}', ""]
)
def test_a_request_and_its_run_are_one_call_with_named_arguments(read, logged):
    run = {"openinference.span.kind": "TOOL", "tool.name": "get", "input.value": logged}
    asked, ran = read(span(1, asking("get", {"id": "c1"})), span(2, run))
    assert (asked["cost_usd"], ran["tool"], ran["args"]) == (0.5, "get", {"id": "c1"})


def test_requests_that_no_span_runs_can_violate_a_policy_but_not_pass_it(read):
    steps = read(span(1, asking("rm", {})))
    assert tools(steps) == []
    (violation,) = canary.check_trace(steps, {"forbidden_tools": ["rm"]})["violations"]
    assert violation["message"] == "forbidden tool 'rm' was asked for"
    (warning,) = found(canary.check_trace(steps, {"max_tool_calls": 0}), "warn")
    assert "step 1 asks for rm, of which the trace has no span" in warning


def test_a_tool_with_no_span_among_those_that_have_one(read):
    ran = [span(1, asking("ls", {})), span(2, tool("ls"))]
    in_the_middle = read(*ran, span(3, asking("rm", {})), span(4, CHAT))
    at_the_end = read(*ran, span(3, asking("rm", {})))
    for steps, verdict in [(in_the_middle, "warn"), (at_the_end, "pass")]:
        assert canary.check_trace(steps, {"allowed_tools": ["ls"]})["verdict"] == verdict
        assert faults(canary.check_trace(steps, {"forbidden_tools": ["rm"]})) == [
            ("forbidden_tools", 3)
        ]


@pytest.mark.parametrize(
    "attributes",
    [
        CHAT | {"gen_ai.response.finish_reasons": ["tool_calls"]},
        {"mlflow.spanType": '"TOOL"'},
        {"ai.operationId": "ai.toolCall"},
    ],
)
def test_other_signs_of_a_tool_do_not_pass(read, attributes):
    steps = read(span(1, CHAT), span(2, attributes))
    assert canary.check_trace(steps, {"forbidden_tools": ["rm"]})["verdict"] == "warn"


@pytest.mark.parametrize(
    ("logged", "args"), [("__REDACTED__", None), ("{'a': {(1, 2): 3}}", "{'a': {(1, 2): 3}}")]
)
def test_arguments_that_are_hidden_or_no_json(read, logged, args):
    assert read(span(1, {"tool.name": "a", "input.value": logged}))[0]["args"] == args


def test_spans_of_no_agent_are_refused(read):
    with pytest.raises(canary.SpecError, match="holds no span of an agent"):
        read(span(1, {"http.route": "/"}))


def test_spans_that_are_their_own_ancestors_are_read(read):
    assert tools(read(span(1, tool("a"), parent=2), span(2, tool("b"), parent=1))) == ["a", "b"]


def test_time_is_in_proportion_to_the_spans():
    def seconds(count):
        spans = [
            {
                "name": f"op{n}",
                "context": {"trace_id": "a", "span_id": f"{n + 1:x}"},
                "attributes": tool("ls", note=f"v{n}"),
            }
            for n in range(count)
        ]
        start = time.process_time()
        assert canary.check_trace(spans, {"forbidden_tools": ["rm"]})["verdict"] == "pass"
        return time.process_time() - start

    assert seconds(4000) < 16 * seconds(500)
