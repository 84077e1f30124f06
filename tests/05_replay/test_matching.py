"""Which recorded call answers a request: what is ignored, and whose calls are whose."""

import json
import shutil
import tomllib
import uuid

import bots
import pytest
from model import model
from servers import chat
from support import ROOT, case, check, fake, found, only, outputs, provider, script, suite

import canary

ANY_TEXT = check("not_contains", "oops")
FORMATS = ROOT / "tests" / "formats"
DATE = r"\d{4}-\d\d-\d\d"
CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/messages"
GENERATE = "/models/gemini-3.5-flash-lite:generateContent"


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "calls.jsonl"


@pytest.fixture
def upstream(server, monkeypatch):
    server.will(model)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    return server


def sends(*bodies, path=CHAT, **keys):
    """A suite whose app sends these requests, and answers with the replies."""

    def app(prompt):
        return "Got " + " ".join(bots.post(body, path) for body in bodies)

    return suite(case(ANY_TEXT), on=provider("python", function=app), **keys)


def saying(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def replay_error(tape, old, new, **keys):
    """Record one request and replay another. With no error, the reply is the recorded one."""
    live = canary.run(sends(old, **keys), record_calls=tape)
    run = canary.run(sends(new, **keys), replay_calls=tape)
    assert live["passed"] and (only(run)["error"] or outputs(run) == outputs(live))
    return only(run)["error"]


def schema(*required):
    return {"type": "object", "properties": {"stay": {"type": "object", "required": required}}}


SCHEMA_HOLDERS = {
    "chat": lambda s: {"tools": [{"type": "function", "function": {"name": "f", "parameters": s}}]},
    "responses": lambda s: {"tools": [{"type": "function", "name": "f", "parameters": s}]},
    "messages": lambda s: {"tools": [{"name": "f", "input_schema": s}]},
    "custom": lambda s: {"tools": [{"type": "custom", "name": "f", "input_schema": s}]},
    "gemini": lambda s: {"tools": [{"functionDeclarations": [{"name": "f", "parameters": s}]}]},
    "format": lambda s: {"response_format": {"type": "json_schema", "json_schema": {"schema": s}}},
}


@pytest.mark.parametrize("holder", SCHEMA_HOLDERS.values(), ids=SCHEMA_HOLDERS)
def test_the_order_of_required_has_no_meaning_and_its_names_have(upstream, tape, holder):
    def asking(*required):
        return saying("Book a room.", **holder(schema(*required)))

    old = asking("night", "guest", "city")
    assert replay_error(tape, old, asking("guest", "city", "night")) == ""
    assert "required" in replay_error(tape, old, asking("guest", "city"))


def chat_history(calls, results, args):
    function = {"name": "get_plan", "arguments": json.dumps(args)}
    made = [{"id": each, "type": "function", "function": function} for each in calls]
    told = [{"role": "tool", "tool_call_id": k, "content": v} for k, v in results.items()]
    return {"messages": [{"role": "assistant", "tool_calls": made}, *told]}


def responses_history(calls, results, args):
    call = {"type": "function_call", "name": "get_plan", "arguments": json.dumps(args)}
    told = [{"type": "function_call_output", "call_id": k, "output": v} for k, v in results.items()]
    return {"input": [*(call | {"call_id": each} for each in calls), *told]}


def messages_history(calls, results, args):
    made = [{"type": "tool_use", "id": each, "name": "get_plan", "input": args} for each in calls]
    told = [{"type": "tool_result", "tool_use_id": k, "content": v} for k, v in results.items()]
    return {"messages": [{"role": "assistant", "content": made}, {"role": "user", "content": told}]}


def gemini_history(calls, results, args):
    made = [{"functionCall": {"id": each, "name": "get_plan", "args": args}} for each in calls]
    told = [
        {"functionResponse": {"id": k, "name": "get_plan", "response": {"plan": v}}}
        for k, v in results.items()
    ]
    return {"contents": [{"role": "model", "parts": made}, {"role": "user", "parts": told}]}


@pytest.mark.parametrize(
    ("path", "history"),
    [
        (CHAT, chat_history),
        (RESPONSES, responses_history),
        (MESSAGES, messages_history),
        (GENERATE, gemini_history),
    ],
)
def test_a_calls_id_has_no_meaning_but_its_pairing_and_its_arguments_have(
    upstream, tape, path, history
):
    old = history("ab", {"a": "Basic", "b": "Pro"}, {"id": "7"})

    def error_of(*new):
        return replay_error(tape, old, history(*new), path=path)

    assert error_of("xy", {"x": "Basic", "y": "Pro"}, {"id": "7"}) == ""
    assert "differs in" in error_of("xy", {"y": "Basic", "x": "Pro"}, {"id": "7"})
    assert "[-7-]{+8+}" in error_of("xy", {"x": "Basic", "y": "Pro"}, {"id": "8"})


def test_replay_ignore_needs_no_new_recording_and_hides_nothing_else(upstream, tape):
    live = canary.run(sends(saying("Today is 2026-03-01. Be kind.")), record_calls=tape)
    recorded = tape.read_bytes()
    later = sends(saying("Today is 2026-04-02. Be kind."), replay_ignore=[DATE])
    assert outputs(canary.run(later, replay_calls=tape, strict=True)) == outputs(live)
    assert outputs(canary.run(later, replay_calls=tape, record_calls=tape)) == outputs(live)
    assert (tape.read_bytes(), len(upstream.requests)) == (recorded, 1)
    rude = sends(saying("Today is 2026-04-02. Be rude."), replay_ignore=[DATE])
    assert "[-kind-]{+rude+}" in only(canary.run(rude, replay_calls=tape))["error"]


def test_replay_ignore_covers_a_model_provider(server, tape):
    def on(day):
        asked = case(ANY_TEXT, prompt=f"It is {day}.")
        return suite(asked, on=server.model(), replay_ignore=[DATE])

    canary.run(on("2026-03-01"), record_calls=tape)
    assert outputs(canary.run(on("2026-04-02"), replay_calls=tape)) == ["ok"]
    assert len(server.requests) == 1


def test_requests_that_mean_the_same_replay_in_order_and_once_more_is_a_miss(upstream, tape):
    def on(*days):
        return sends(*(saying(f"2026-03-0{day}") for day in days), replay_ignore=[DATE])

    live = canary.run(on(2, 1), record_calls=tape)
    assert outputs(canary.run(on(3, 4), replay_calls=tape)) == outputs(live)
    error = only(canary.run(on(3, 4, 5), replay_calls=tape))["error"]
    assert "one that means the same was recorded, but less often" in error


def test_cases_that_mean_the_same_keep_their_own_replies(server, tape):
    def on(**days):
        cases = (case(ANY_TEXT, name=name, prompt=day) for name, day in days.items())
        return suite(*cases, on=server.model(), replay_ignore=[DATE])

    server.will(model)
    live = canary.run(on(a="2026-03-01", b="2026-03-02"), record_calls=tape)
    replayed = canary.run(on(a="2026-04-01", b="2026-04-02"), replay_calls=tape)
    assert outputs(replayed) == outputs(live) and len(set(outputs(live))) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Today is 2026-03-01.", "Today is 2026-04-02."),
        ("Today is 01/03/2026.", "Today is 02/04/2026."),
        ("It is Sunday, March 1, 2026.", "It is Thursday, April 2, 2026."),
        ("Now: 2026-03-01T09:15:02.123456", "Now: 2026-03-01T17:40:59.654321"),
        (f"Request {uuid.UUID(int=7**45)}", f"Request {uuid.UUID(int=5**55)}"),
        ("Request req_3f9a0c1d5e7b", "Request req_2a4c6d8e0f12"),
        ("Request 3f9a0c1d", "Request 20481234"),
    ],
)
def test_a_miss_of_a_date_or_an_id_suggests_a_replay_ignore_that_works(upstream, tape, old, new):
    error = replay_error(tape, saying(old), saying(new))
    advice = tomllib.loads(error.partition("give the suite ")[2])
    assert advice["replay_ignore"], error
    assert replay_error(tape, saying(old), saying(new), **advice) == ""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (saying("2026-03-01. Be kind."), saying("2026-04-02. Be rude.")),
        (saying("Refund 30 euros."), saying("Refund 40 euros.")),
        (saying("Hi", seed=1772323200), saying("Hi", seed=1775088000)),
        (saying("Hi", model="gpt-4o-2024-08-06"), saying("Hi", model="gpt-4o-2024-11-20")),
    ],
)
def test_any_other_miss_suggests_nothing(upstream, tape, old, new):
    error = replay_error(tape, old, new)
    assert "differs in" in error and "replay_ignore" not in error


def test_a_pattern_for_dates_does_not_hide_a_change_of_model(upstream, tape):
    old, new = (saying("Hi", model=f"gpt-4o-{day}") for day in ("2024-08-06", "2024-11-20"))
    assert "differs in model" in replay_error(tape, old, new, replay_ignore=[DATE])


@pytest.mark.parametrize(
    ("pattern", "problem"), [("(", "not a valid regex"), ("", "the pattern is empty")]
)
def test_a_bad_pattern_is_refused(pattern, problem):
    with pytest.raises(canary.SpecError, match=rf"replay_ignore\[0\]: {problem}"):
        canary.run(suite(case(), replay_ignore=[pattern]))


def test_after_a_change_of_model_each_renamed_case_is_shown_its_own_request(server, tape):
    def on(name, prefix):
        cases = (case(ANY_TEXT, name=f"{prefix}{n}", prompt=f"Order {n}?") for n in range(60))
        return suite(*cases, on=server.model(model=name))

    canary.run(on("small", "old"), record_calls=tape)
    run = canary.run(on("large", "new"), replay_calls=tape)
    differences = {each["error"].partition("differs in ")[2] for each in run["results"]}
    assert differences == {"model: [-small-]{+large+}"}


def unnamed(project, file, server, *names):
    """A suite's file with no `name`, in which every case sends the same request."""
    cases = (case(ANY_TEXT, name=name) for name in names or "c")
    return project.write(file, suite(*cases, on=server.model()))


@pytest.mark.in_process
def test_two_suites_with_the_default_name_keep_their_own_calls(project, server):
    files = [unnamed(project, f"{name}/suite.json", server) for name in ("billing", "returns")]
    server.will(chat("old"), chat("returns"), chat("billing"))
    for file in [*files, files[0]]:
        project.run(file, "--record-calls", "calls.jsonl")
    assert [each["file"] for each in project.lines("calls.jsonl")] == files
    for name in ("billing", "returns"):
        run = project.run("suite.json", "--replay-calls", "../calls.jsonl", "--strict", cwd=name)
        assert outputs(run) == [name]


@pytest.mark.in_process
def test_two_suites_with_the_default_name_are_two_traces(project, server):
    server.will(model)
    on = server.model(model="m", tools=[{"name": "find_order"}])
    for file in ("a.json", "b.json"):
        asked = case(ANY_TEXT, prompt=file)
        project.run(project.write(file, suite(asked, on=on)), "--record-calls", "calls.jsonl")
    traces = canary.read_trace(project.folder / "calls.jsonl")
    gated = canary.check_trace(traces, {"max_tool_calls": 1})
    assert (len(gated["results"]), gated["violations"]) == (2, [])


@pytest.mark.in_process
@pytest.mark.parametrize("moved", ["suite.json", "calls.jsonl"])
def test_each_case_keeps_its_own_reply_when_a_file_is_moved(project, server, moved):
    server.will(model)
    live = project.run(
        unnamed(project, "suite.json", server, *"ab"), "--record-calls", "calls.jsonl"
    )
    (project.folder / "evals").mkdir()
    shutil.move(project.folder / moved, project.folder / "evals")
    file, tape = (f"evals/{n}" if n == moved else n for n in ("suite.json", "calls.jsonl"))
    assert outputs(project.run(file, "--replay-calls", tape)) == outputs(live)


@pytest.mark.in_process
def test_recording_again_replaces_calls_that_name_no_file(project, server):
    file = unnamed(project, "suite.json", server)
    server.will(chat("old"), chat("new"))
    canary.run(json.loads(project.read(file)), record_calls=project.folder / "calls.jsonl")
    assert "file" not in project.lines("calls.jsonl")[0]
    project.run(file, "--record-calls", "calls.jsonl")
    assert outputs(project.run(file, "--replay-calls", "calls.jsonl")) == ["new"]
    assert len(project.lines("calls.jsonl")) == 1


@pytest.mark.in_process
def test_the_frozen_cassette_of_two_files_replays_and_is_kept_whole(project, tape):
    frozen = FORMATS / "cassette-1-files.jsonl"
    shutil.copy(frozen, tape)
    for name in ("billing", "returns"):
        file = project.write(f"{name}/suite.json", suite(case(ANY_TEXT), on=provider("openai")))
        assert outputs(project.run(file, "--replay-calls", tape, "--strict")) == [name]
    project.run(suite(case(ANY_TEXT)), "--record-calls", tape)
    assert tape.read_bytes() == frozen.read_bytes()


EARLY = FORMATS / "cassette-1-early-requests"
EARLY_LABELS = [
    each["label"] for each in json.loads((EARLY / "suite.json").read_text())["providers"]
]


@pytest.mark.in_process
@pytest.mark.parametrize("label", EARLY_LABELS)
def test_a_request_that_is_now_built_another_way_still_replays(project, label):
    data = json.loads((EARLY / "suite.json").read_text())
    data["providers"] = [each for each in data["providers"] if each["label"] == label]
    run = project.run(data, "--replay-calls", EARLY / "calls.jsonl", "--strict")
    assert run["verdict"] == "pass", found(run)
    assert run["spend"]["replayed_calls"] == 1


def test_a_judge_on_azure_gives_the_app_no_azure_address(server, tape, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", fake(30))
    server.will(chat('{"score": 1}'))
    on = script("import os; print('azure' if os.getenv('AZURE_OPENAI_ENDPOINT') else 'openai')")
    judge = provider("openai", "m", azure_endpoint=server.url, api_version="2024-10-21")
    data = suite(case(check("judge", "is kind")), on=on, judge=judge)
    for flag in ("record_calls", "replay_calls"):
        assert outputs(canary.run(data, **{flag: tape})) == ["openai"]


def test_a_pattern_that_takes_too_long_is_named(upstream, tape):
    old, new = saying("a" * 40 + "b"), saying("a" * 40 + "c")
    assert "replay_ignore" in replay_error(tape, old, new, replay_ignore=["(a+)+$"])


def test_the_proxy_command_has_no_suite_to_advise_on(project, upstream, tape):
    canary.run(sends(saying("2026-03-01")), record_calls=tape)
    with project.proxy("--replay-calls", tape) as proxy:
        asked = saying("2026-03-02", model="gpt-6-luna")
        message = proxy.call("POST", f"/v1{CHAT}", asked)[1]["error"]["message"]
    assert message.endswith("2026-03-[-01-]{+02+}")
