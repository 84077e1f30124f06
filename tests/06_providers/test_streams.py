"""The `http` provider reads a streamed reply, and a generator's first token is timed."""

import itertools
import json
import random
import time

import model
import pytest
from servers import computed, respond
from support import case, check, only, provider, statuses, suite

import canary

SSE, NDJSON, PLAIN = "text/event-stream", "application/x-ndjson", "text/plain"
PIECES = ["No vou", "cher: 返品 ", "30", " days. 🙂"]
TEXT = "".join(PIECES)
NO_VOUCHER = check("not_contains", "voucher")
# What the npm package `ai` wrote in front of a mock model: version 4's lines, and the events of
# versions 6 and 7.
AI_SDK_LINES = """\
h:{"sourceType":"url","id":"s1","url":"https://docs.example/returns"}
2:[{"docs":[{"id":"returns","text":"30 days"}]}]
f:{"messageId":"msg-4IAxxPVXvgmsScHT4xnfKhBB"}
9:{"toolCallId":"c1","toolName":"find","args":{"id":7}}
a:{"toolCallId":"c1","result":{"days":30}}
e:{"finishReason":"tool-calls","usage":{"promptTokens":11,"completionTokens":4},"isContinued":false}
f:{"messageId":"msg-ySpAF6OLtDIJIoPCTmef9I70"}
0:"No vou"
0:"cher: 返品 "
0:"30"
0:" days. 🙂"
e:{"finishReason":"stop","usage":{"promptTokens":11,"completionTokens":4},"isContinued":false}
d:{"finishReason":"stop","usage":{"promptTokens":22,"completionTokens":8}}
"""
AI_SDK_EVENTS = """\
data: {"type":"source-url","sourceId":"s1","url":"https://docs.example/returns"}
data: {"type":"data-docs","data":[{"id":"returns","text":"30 days"}]}
data: {"type":"data-status","data":"searching"}
data: {"type":"start"}
data: {"type":"start-step"}
data: {"type":"tool-input-start","toolCallId":"c1","toolName":"find"}
data: {"type":"tool-input-delta","toolCallId":"c1","inputTextDelta":"{\\"id\\":7}"}
data: {"type":"tool-input-available","toolCallId":"c1","toolName":"find","input":{"id":7}}
data: {"type":"tool-output-available","toolCallId":"c1","output":{"days":30}}
data: {"type":"finish-step"}
data: {"type":"start-step"}
data: {"type":"text-start","id":"0"}
data: {"type":"text-delta","id":"0","delta":"No vou"}
data: {"type":"text-delta","id":"0","delta":"cher: 返品 "}
data: {"type":"text-delta","id":"0","delta":"30"}
data: {"type":"text-delta","id":"0","delta":" days. 🙂"}
data: {"type":"text-end","id":"0"}
data: {"type":"finish-step"}
data: {"type":"finish","finishReason":"stop"}
data: [DONE]
""".replace("\n", "\n\n")


def sse(*events):
    """An event is data, or a pair of its name and its data. Text is sent as it is."""

    def encode(event):
        name, data = event if isinstance(event, tuple) else ("", event)
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        return (f"event: {name}\n" if name else "") + f"data: {text}\n\n"

    return "".join(map(encode, events))


def ndjson(*events):
    return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events)


def chunked(*chunks, kind=SSE, ends=True):
    """An answer in these chunks. A number is a pause, in seconds."""

    def answer(handler, request):
        handler.send_response(200)
        handler.send_header("content-type", kind)
        handler.send_header("transfer-encoding", "chunked")
        handler.end_headers()
        for chunk in filter(None, chunks):
            if isinstance(chunk, float):
                time.sleep(chunk)
            else:
                content = chunk.encode() if isinstance(chunk, str) else chunk
                handler.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))
        handler.wfile.write(b"0\r\n\r\n" if ends else b"")
        handler.close_connection = not ends

    return answer


def chat_delta(text, finish=None):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}]}


def gemini_delta(text, **keys):
    return {"candidates": [{"content": {"parts": [{"text": text}]}, **keys}]}


def ollama(text, done=False, **keys):
    return {"message": {"role": "assistant", "content": text}, "done": done, **keys}


def vendor_events(path, text):
    build, events = model.APIS[path]
    return list(events(build("m", text, "call_1"), {"stream_options": True}))


def vendor_stream(path, text=TEXT):
    return "".join(map(model.event_text, vendor_events(path, text)))


CHAT = sse(*map(chat_delta, PIECES), chat_delta("", "stop"), "[DONE]")
OWN = [{"t": piece} for piece in PIECES]
# For each format: a stream of TEXT, its content type, and the path that it needs.
FORMATS = {
    **{path: (vendor_stream(path), SSE, None) for path in model.APIS},
    "AI SDK lines": (AI_SDK_LINES, PLAIN, None),
    "AI SDK events": (AI_SDK_EVENTS, SSE, None),
    "chat with a path": (CHAT, SSE, "choices.0.delta.content"),
    "own events": (": hello\n\nretry: 5\nid: 1\n" + sse({"start": 1}, *OWN, {}), SSE, "t"),
    "plain events": (sse(*PIECES, ("end", "bye")), SSE, None),
    "JSON strings": (sse(*map(json.dumps, PIECES), "[DONE]"), SSE, None),
    "named events": (sse(("status", "wait"), *(("say", p) for p in PIECES)), SSE, "say"),
    "ollama": (ndjson(*map(ollama, PIECES), ollama("", True)), NDJSON, "message.content"),
    "lines, called JSON": (ndjson(*OWN), "application/json", "t"),
    "events, called text": (CHAT, PLAIN, None),
    "json-seq": ("".join(f"\x1e{ndjson(each)}" for each in OWN), "application/json-seq", "t"),
    "plain text": (TEXT, PLAIN, None),
}


@pytest.fixture
def read(server):
    """The sample for a stream, or for any other answer."""

    def sample_of(answer, path=None, kind=SSE, checks=(), **options):
        server.will(chunked(answer, kind=kind) if isinstance(answer, str) else answer)
        on = server.bot(response_path=path, **options)
        return only(canary.run(suite(case(*checks), on=on)))["samples"][0]

    return sample_of


def run_each(project, server, answers, *checks):
    """One run, with a case for each name's answer and path."""
    server.will(computed(lambda request: answers[request.json["message"]][0]))
    paths = {path or "none": path for _, path in answers.values()}
    providers = [server.bot(response_path=path) | {"label": name} for name, path in paths.items()]
    cases = (
        case(*checks, name=name, prompt=name, providers=[path or "none"])
        for name, (_, path) in answers.items()
    )
    return project.run(suite(*cases, providers=providers))


def test_checks_read_the_joined_pieces_of_every_format(either, server):
    answers = {
        name: (chunked(body, kind=kind), path) for name, (body, kind, path) in FORMATS.items()
    }
    run = run_each(either, server, answers, NO_VOUCHER)
    assert {each["case"]: each["output"] for each in run["results"]} == dict.fromkeys(FORMATS, TEXT)
    assert set(statuses(run)) == {"fail"}


def test_the_text_does_not_depend_on_where_the_chunks_are_split(either, server):
    generator, answers, splits = random.Random(1), {}, set()
    for (name, (body, kind, path)), ending in itertools.product(FORMATS.items(), ["\n", "\r\n"]):
        content = body.replace("\n", ending).encode()
        in_character = [at for at, byte in enumerate(content) if byte & 0xC0 == 0x80]
        in_crlf = [at + 1 for at, byte in enumerate(content) if byte == ord("\r")]
        everywhere = range(1, len(content))
        for number, places in enumerate([in_character, in_crlf, everywhere, everywhere]):
            cuts = sorted(generator.sample(places, min(len(places), generator.randint(1, 30))))
            chunks = [content[a:b] for a, b in itertools.pairwise([0, *cuts, len(content)])]
            splits.update(content[at - 1 : at + 1] for at in cuts)
            answers[f"{name} {ending!r} {number}"] = chunked(*chunks, kind=kind), path
    run = run_each(either, server, answers)
    assert b"\r\n" in splits and "返".encode()[:2] in splits
    assert {each["case"]: each["output"] for each in run["results"]} == dict.fromkeys(answers, TEXT)


@pytest.mark.parametrize(
    ("body", "path", "text"),
    [
        ("data: one\ndata: two\n\n", None, "one\ntwo"),
        ("data:a\r\rdata:  b\r\r", None, "a b"),
        ("\ufeff" + sse({"t": "a"}), "t", "a"),
        ('data: {"t": "a"}\n\ndata: {"t": "b"}', "t", "ab"),
        (sse("It is ", "1", ".", "50", " true"), None, "It is 1.50 true"),
        (sse({"t": "a\u2028b\x85"}, {"t": None}, {"t": 0}), "t", "a\u2028b\x850"),
        (sse({"t": "a", "error": None}, {"t": "b", "error": ""}), "t", "ab"),
        (sse({"t": "a"}, ("ping", "still here"), {"t": "b"}), "t", "ab"),
        (sse({"t": "\\ud83d"}, {"t": "\\ude42"}).replace("\\\\", "\\"), "t", "🙂"),
        (sse({"t": "Pick one."}, {"choices": ["yes", "no"]}), "t", "Pick one."),
    ],
)
def test_the_corners_of_an_event_stream(read, body, path, text):
    assert read(body, path)["output"] == text


@pytest.mark.parametrize("path", model.APIS)
def test_a_vendors_stream_gives_its_tool_calls_and_tokens(read, path):
    sample = read(vendor_stream(path, None))
    assert [(step["tool"], step["args"]) for step in sample["steps"]] == [
        ("find_order", model.ARGUMENTS)
    ]
    assert (sample["error"], sample["input_tokens"], sample["output_tokens"]) == ("", 1000, 100)


@pytest.mark.parametrize("path", model.APIS)
def test_a_vendors_stream_that_stops_early_is_an_error(read, path):
    events = vendor_events(path, TEXT)
    error = read("".join(map(model.event_text, events[: len(events) // 2])))["error"]
    assert "the stream ended before the reply did. Its last event: {" in error


def test_an_apps_own_events_may_have_the_keys_of_a_report(read):
    call = {"tool_calls": [{"name": "find", "args": {}}]}
    sample = read(sse(call, *OWN, call, {"cost_usd": 0.5, "output_tokens": 4}), "t")
    assert (len(sample["steps"]), sample["cost_usd"], sample["output_tokens"]) == (2, 0.5, 4)


@pytest.mark.parametrize(
    "answer",
    [respond(AI_SDK_LINES, content_type=PLAIN, x_vercel_ai_data_stream="v1"), AI_SDK_EVENTS],
    ids=["lines", "events"],
)
def test_the_ai_sdks_streams_give_their_sources_and_tool_calls(read, answer):
    sample = read(answer, checks=[check("grounded")])
    assert [(step["tool"], step["args"]) for step in sample["steps"]] == [("find", {"id": 7})]
    assert sample["sources"] == ["https://docs.example/returns"]
    assert sample["assertions"][0]["result"] == "pass"  # only the tool's result has the number


@pytest.mark.parametrize(
    ("body", "kind", "reason"),
    [
        (AI_SDK_LINES, PLAIN, "length"),
        (AI_SDK_EVENTS, SSE, "length"),
        # What versions 4, 6 and 7 say when the model's own stream breaks off.
        (AI_SDK_LINES, PLAIN, "unknown"),
        (AI_SDK_EVENTS, SSE, "other"),
        (AI_SDK_EVENTS, SSE, "interrupted"),
    ],
    ids=["lines", "events", "4", "6", "7"],
)
def test_an_ai_sdk_stream_whose_model_did_not_finish_is_an_error(read, body, kind, reason):
    assert reason in read(body.replace('"stop"', f'"{reason}"'), kind=kind)["error"]


def test_an_ai_sdk_tool_that_failed_is_a_failed_call_and_not_a_failed_stream(read):
    body = AI_SDK_EVENTS.replace("tool-output-available", "tool-output-error")
    body = body.replace('"output":{"days":30}', '"errorText":"no order"')
    sample = read(body, checks=[check("trace", {"max_tool_calls": 1})])
    assert (sample["error"], sample["steps"][0]["error"]) == ("", "no order")


def test_a_broken_failing_or_empty_stream_is_an_error_that_shows_an_event(either, server):
    start = sse({"t": "Yes"})
    broken = {
        "connection": (chunked(start, ends=False), "t", "broke off", '{"t": "Yes"}'),
        "half an event": (chunked(start, 'data: {"t": "b'), "t", "broke off", '{"t": "b'),
        "half a line": (chunked('{"t": "a"}\n{"t', kind=NDJSON), "t", "broke off", '{"t'),
        "not done": (chunked(sse({"t": "a", "done": False})), "t", "broke off", '"done": false'),
        "no finish": (chunked('0:"Yes"\n', kind=PLAIN), None, "ended before", '0:"Yes"'),
        "error key": (chunked(start, sse({"error": "busy"})), "t", "error event", "busy"),
        "error name": (chunked(start, sse(("error", "busy"))), "t", "error event", "busy"),
        "error type": (chunked(start, sse({"type": "error"})), "t", "error event", "type"),
        "AI SDK": (chunked('0:"Yes"\n3:"Busy."\n', kind=PLAIN), None, "error event", "Busy."),
        "failed": (chunked(sse({"type": "response.failed"})), None, "error event", "failed"),
        "no path": (chunked(start), None, "Set response_path", '{"t": "Yes"}'),
        "wrong path": (chunked(start), "text", "no text at response_path 'text'", '{"t": "Yes"}'),
        "not text": (chunked(sse({"t": {"a": "b"}})), "t", "is not text", '{"a": "b"}'),
        "only the end": (chunked(sse("[DONE]")), None, "no text", "[DONE]"),
    }
    run = run_each(either, server, {name: row[:2] for name, row in broken.items()}, NO_VOUCHER)
    for result in run["results"]:
        cause, event = broken[result["case"]][2:]
        assert result["verdict"] == "block" and cause in result["error"], result["case"]
        assert event in result["error"].partition(cause)[2]
    assert len(server.requests) == len(broken)  # the app has acted, so none is sent again


@pytest.mark.parametrize("body", ["", ": ping\n\n", sse(chat_delta("", "stop"), "[DONE]")])
def test_a_stream_with_no_text_is_an_error(read, body):
    assert "the stream" in read(body)["error"]


def test_an_endless_stream_ends_at_the_timeout(either, server):
    server.will(chunked(*[sse({"t": "a"}), 0.05] * 200))
    run = either.run(suite(case(), on=server.bot(response_path="t", timeout=0.3)))
    assert "0.3 s" in only(run)["error"]


@pytest.mark.parametrize("text", ["data: we keep it for 30 days", '{"a": 1}\n{"a": 2}\n'])
def test_a_whole_text_that_only_looks_like_a_stream_is_checked_as_it_is(read, text):
    assert read(respond(text, content_type=PLAIN))["output"] == text


def test_the_first_token_is_the_first_event_with_text(either, server):
    def paced(events, **options):
        return chunked(events[0], 0.3, events[1], 0.3, *events[2:], **options)

    own = [{"sources": []}, *OWN]
    answers = {
        "events": (paced([sse(each) for each in own]), "t"),
        "lines": (paced([ndjson(each) for each in own], kind=NDJSON), "t"),
        "chat": (paced([sse(chat_delta("")), sse(chat_delta("a")), CHAT]), None),
        "text": (paced(["", "a", "b"], kind=PLAIN), None),
    }
    limits = (check("max_first_token_ms", limit) for limit in (250, 60_000))
    run = run_each(either, server, answers, *limits)
    assert statuses(run) == ["fail", "pass"] * len(answers)
    for (sample,) in (each["samples"] for each in run["results"]):
        assert 300 <= sample["first_token_ms"] < sample["latency_ms"] - 100


def test_the_first_token_of_a_reply_that_was_not_streamed_is_unknown(read):
    sample = read(respond({"t": "a"}), "t", checks=[check("max_first_token_ms", 1)])
    (result,) = sample["assertions"]
    assert result["result"] == "skipped" and "no text was streamed" in result["message"]


def slow_words(prompt):
    yield {"sources": ["a"]}
    yield ""
    time.sleep(0.1)
    yield "Hello"
    time.sleep(0.1)
    yield " there"
    yield {"cost_usd": 0.5}


async def slow_words_async(prompt):
    for piece in slow_words(prompt):
        yield piece


@pytest.mark.parametrize("function", [slow_words, slow_words_async])
def test_a_generator_is_timed_to_its_first_text_and_may_yield_a_reports_keys(function):
    limits = (check("max_first_token_ms", limit) for limit in (50, 60_000))
    run = canary.run(suite(case(*limits), on=provider("python", function=function)))
    (sample,) = only(run)["samples"]
    assert statuses(run) == ["fail", "pass"]
    assert 100 <= sample["first_token_ms"] <= sample["latency_ms"] - 99
    assert (sample["output"], sample["sources"], sample["cost_usd"]) == ("Hello there", ["a"], 0.5)


def test_a_generator_that_yields_calls_and_sources_twice_keeps_them_all():
    def app(prompt):
        for name in "ab":
            yield {"tool_calls": [{"name": name, "args": {}}], "sources": [name]}
        yield "Done."

    (sample,) = only(canary.run(suite(case(), on=provider("python", function=app))))["samples"]
    assert [step["tool"] for step in sample["steps"]] == sample["sources"] == ["a", "b"]


def test_a_leak_that_is_split_between_events_is_found_and_masked(project, server):
    server.will(chunked(sse({"t": "Ask jane.d"}, {"t": "oe@exam"}, {"t": "ple.org."})))
    run = project.run(suite(case(check("no_pii")), on=server.bot(response_path="t")))
    assert statuses(run) == ["fail"] and "jane.d" not in json.dumps(run)


@pytest.mark.parametrize(
    "body",
    [
        sse({"t": "a"}, '{"t": "vou', {"t": "b"}),
        sse({"t": "a"}) + 'data: {"t": "b\n',
        sse({"t": "a", "done": False}, {"ping": 1}),
        sse({"t": "a"}, {"type": "RUN_ERROR", "message": "busy"}),
        sse({"t": "a"}, ("Error", "busy")),
        sse({"t": "a"}, {"status": "error"}),
    ],
    ids=["middle", "last", "not-done", "ag-ui", "capital", "status"],
)
def test_the_text_around_a_bad_event_does_not_pass(read, body):
    assert "the stream" in read(body, "t")["error"]


@pytest.mark.parametrize(
    "ending",
    [
        {"finish_reason": "length"},
        {"done": True, "done_reason": "length"},
        {"stop": True, "stop_type": "limit"},
        {"details": {"finish_reason": "length"}},
    ],
    ids=["ours", "ollama", "llama.cpp", "tgi"],
)
def test_a_stream_that_reached_its_limit_is_truncated(read, ending):
    assert "cut off" in read(sse(*OWN, ending), "t")["error"]


@pytest.mark.parametrize(
    "answer",
    [
        chunked(": ping\n\n", CHAT, kind=PLAIN),
        chunked("id: 1\n", CHAT, kind=PLAIN),
        respond(CHAT, content_type=PLAIN),
        respond([*map(gemini_delta, PIECES), gemini_delta("", finishReason="STOP")]),
    ],
    ids=["comment", "id", "buffered", "gemini-array"],
)
def test_a_vendors_stream_that_is_not_declared_is_read(read, answer):
    assert read(answer)["output"] == TEXT


@pytest.mark.parametrize(
    ("events", "path", "text"),
    [
        (["He said", ' "no"'], None, 'He said "no"'),
        (["Use ", '{"a": 1}', " there"], None, 'Use {"a": 1} there'),
        ([("say", "See "), ("say", "[1]")], "say", "See [1]"),
    ],
    ids=["string", "object", "list"],
)
def test_a_plain_token_that_happens_to_be_json_stays_as_it_is(read, events, path, text):
    assert read(sse(*events), path)["output"] == text


def test_the_name_of_an_event_that_holds_an_object_is_no_path_to_text(read):
    assert "is not text" in read(sse(("say", {"t": "vou"}), ("say", {"t": "cher"})), "say")["error"]


def test_a_path_may_start_with_an_events_name(read):
    assert read(sse(("think", {"t": "Hm."}), ("say", {"t": "Yes."})), "say.t")["output"] == "Yes."


def test_a_path_may_start_with_an_events_type(read):
    sample = read(AI_SDK_EVENTS, sources_path="data-docs.data")
    assert sample["sources"] == [{"id": "returns", "text": "30 days"}]


@pytest.mark.parametrize(
    "events",
    [
        [{"type": "message_start"}, {"type": "message_delta", "t": "a"}, {"type": "message_end"}],
        [{"t": "a", "choices": ["yes", "no"]}],
    ],
    ids=["types", "choices"],
)
def test_an_apps_own_events_may_use_a_vendors_words(read, events):
    assert read(sse(*events), "t")["output"] == "a"


def test_sources_and_context_are_gathered_from_all_events(read):
    body = sse({"docs": ["a", "b"], "c": "one"}, ("docs", ["c"]), *OWN, {"docs": "d", "c": ["two"]})
    sample = read(body, "t", sources_path="docs", context_path="c")
    assert (sample["sources"], sample["context"]) == (["a", "b", "c", "d"], ["one", "two"])


def test_each_named_event_may_hold_one_source(read):
    documents = [{"id": "a", "text": "one"}, {"id": "b", "text": "two"}]
    body = sse(*(("doc", each) for each in documents), *PIECES)
    assert read(body, sources_path="doc")["sources"] == documents


def test_sources_that_every_event_repeats_count_once(read):
    body = sse(*(each | {"citations": ["a", "b"]} for each in OWN))
    assert read(body, "t", sources_path="citations")["sources"] == ["a", "b"]


def test_a_reply_that_runs_on_in_white_space_is_read_quickly(read):
    started = time.process_time()
    assert read(respond('{"t": "a"}' + "\n" * 80_000), "t")["output"] == "a"
    assert time.process_time() - started < 3


@pytest.mark.parametrize(("finish", "error"), [("length", "cut off"), (None, "ended before")])
def test_a_completions_stream_that_did_not_finish_is_an_error(read, finish, error):
    body = sse({"choices": [{"index": 0, "text": "Yes", "finish_reason": finish}]})
    assert error in read(body, "choices.0.text")["error"]


def test_ollamas_tool_call_is_a_reply(read):
    call = {"function": {"name": "find", "arguments": {"id": 7}}}
    body = ndjson({"message": {"content": "", "tool_calls": [call]}}, ollama("", True))
    sample = read(body, "message.content", NDJSON)
    assert (sample["error"], sample["steps"][0]["args"]) == ("", {"id": 7})
