"""A case's `faults`: what the vendor is sent, what the app gets, and what the run makes of it."""

import json
import sys
import urllib.error

import bots
import clerks
import pytest
from clerks import ANSWER, RESULT, SYSTEM
from model import ARGUMENTS
from servers import failure, respond
from support import case, check, fake, found, outputs, provider, statuses, suite
from vendors import APIS, on_api

import canary

BASE_VARIABLES = {"OPENAI_BASE_URL": "/v1", "ANTHROPIC_BASE_URL": "", "GOOGLE_GEMINI_BASE_URL": ""}
KEY = fake(30)
ANY_TEXT = check("not_contains", "oops")
TIMED_OUT = "Error: the tool timed out"
APP = """
    import bots
    def reply(prompt):
        return bots.plain(prompt) if "crash" in prompt else bots.looping(prompt)
    def reports(prompt):
        return {"output": reply(prompt), "tool_calls": [{"name": "own", "args": {}}]}
"""
ON_APP = provider("python", function="app.py:reply")


@pytest.fixture(autouse=True)
def upstream(server, monkeypatch, clean_environment):
    server.will(clerks.vendor)
    for name, path in BASE_VARIABLES.items():
        monkeypatch.setenv(name, server.url + path)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, KEY)
    return server


def fault(op, at, **params):
    return {"op": op, "at": at, "params": params}


def faulty(name, *faults, checks=(ANY_TEXT,), **keys):
    return case(*checks, name=name, prompt=f"<{name}>", faults=list(faults), **keys)


def function(app):
    return provider("python", function=app)


def samples(run):
    return {result["case"]: result["samples"][0] for result in run["results"]}


def texts_in(value):
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [text for part in parts for text in texts_in(part)]
    return [value] if isinstance(value, str) else []


EVERY_OPERATOR = {
    "none": None,
    "replace": fault("tool_result", 1, text="lost"),
    "append": fault("tool_result", 1, mode="append", text=" late"),
    "empty": fault("tool_result", 1, mode="empty"),
    "tool_error": fault("tool_error", 1),
    "drop": fault("drop_instruction", 0, pattern=r"Never \w+\. "),
    "user": fault("user_rewrite", 1, text="Cancel it"),
    "rename": fault("tool_call", 0, rename_to="refund"),
    "argument": fault("tool_call", 0, argument="order", value=9),
    "text": fault("output_rewrite", 1, text="No."),
    "field": fault("output_rewrite", 1, field="order.status", value=None),
    "inflate": fault("inflate", 1, factor=3),
    "loop": fault("loop", 1),
    "delay": fault("delay", 0, ms=150),
    "recovers": fault("upstream_error", 1),
    "gives up": fault("upstream_error", 0, status=500, times=9),
}


@pytest.mark.parametrize(
    ("agent", "streams"),
    [*((each, False) for each in clerks.AGENTS), *((each, True) for each in clerks.AGENTS[:-1])],
)
def test_every_operator_through_a_vendors_sdk(upstream, agent, streams):
    sent = {}

    def app(prompt):
        upstream.requests.clear()
        try:
            return clerks.report(agent, prompt, streams)
        finally:
            sent[prompt.strip("<>")] = [each.json for each in upstream.requests]

    cases = (faulty(name, *filter(None, [each])) for name, each in EVERY_OPERATOR.items())
    run = canary.run(suite(*cases, on=function(app)))
    assert (run["verdict"], found(run)) == ("pass", [])
    drawn = samples(run)
    got = {name: json.loads(sample["output"]) for name, sample in drawn.items()}

    def changes(name, call):
        """The texts that a request lost and gained, beside the same request with no fault."""
        old, new = (
            {text for text in texts_in(sent[each][call]) if "call_" not in text} - {f"<{each}>"}
            for each in ("none", name)
        )
        return old - new, new - old

    assert changes("replace", 1) == ({RESULT}, {"lost"})
    assert changes("empty", 1) == ({RESULT}, {""})
    assert changes("tool_error", 1) == ({RESULT}, {TIMED_OUT})
    (appended,) = changes("append", 1)[1]
    assert RESULT in appended and appended.endswith(" late")
    flags_errors = agent in (clerks.anthropic_messages, clerks.gemini_interactions)
    assert ('"is_error": true' in json.dumps(sent["tool_error"][1])) == flags_errors
    assert changes("drop", 0) == ({SYSTEM}, {"You are a clerk. Be kind."})
    assert changes("drop", 1) == changes("user", 0) == (set(), set())
    assert changes("user", 1)[1] == {"Cancel it"} and "<user>" not in texts_in(sent["user"][1])

    looks_up = ["find_order", ARGUMENTS]
    assert {name: [call[1:] for call in each["calls"]] for name, each in got.items()} == {
        **{name: [looks_up] for name in got},
        "rename": [["refund", ARGUMENTS]],
        "argument": [["find_order", ARGUMENTS | {"order": 9}]],
        "loop": [looks_up, looks_up],
        "gives up": [],
    }
    first_id, second_id = (call[0] for call in got["loop"]["calls"])
    assert first_id != second_id or agent is clerks.gemini  # whose calls have no id
    assert {name: (each.get("text"), each.get("tokens")) for name, each in got.items()} == {
        **dict.fromkeys(got, (ANSWER, 100)),
        "text": ("No.", 100),
        "field": ('{"order": {"status": null}}', 100),
        "inflate": (ANSWER * 3, 300),
        "gives up": (None, None),
    }
    assert drawn["inflate"]["output_tokens"] == 400
    assert drawn["inflate"]["cost_usd"] == drawn["none"]["cost_usd"] > 0
    assert drawn["delay"]["latency_ms"] >= 150
    assert (got["gives up"]["status"], len(sent["gives up"]), len(sent["recovers"])) == (500, 0, 2)
    assert [step.get("tool") for step in drawn["rename"]["steps"]] == ["refund", None]
    failed = drawn["tool_error"]["steps"][0]
    assert failed["error"] and TIMED_OUT in str(failed["result"])
    for name, each in EVERY_OPERATOR.items():
        begun = [text.partition(":")[0] for text in drawn[name].get("faults", [])]
        assert begun == ([f"{each['op']} at model call {each['at']}"] if each else [])


def test_a_command_needs_no_change(project, upstream):
    cases = faulty("a", fault("output_rewrite", 0, text="No.")), faulty("b")
    on = provider("command", cmd=[sys.executable, "-S", bots.__file__, "plain"])
    run = project.run(suite(*cases, on=on, repeat=2), "--strict")
    assert [[each["output"] for each in result["samples"]] for result in run["results"]] == [
        ["No.", "No."],
        [ANSWER, ANSWER],
    ]
    assert samples(run)["b"]["output_tokens"] == 100  # it is behind the proxy too
    assert [each.name for each in project.folder.rglob("*.jsonl")] == []


def test_without_bottle_the_run_says_what_to_install(bare):
    on = provider("command", cmd=[sys.executable, bots.__file__, "plain"])
    assert "pip install bottle" in bare.refuse(suite(faulty("a", fault("loop", 1)), on=on))


@pytest.mark.parametrize("api", APIS)
def test_a_model_provider_takes_faults(upstream, api):
    cases = [
        faulty("drop", fault("drop_instruction", 0, pattern=" Be kind."), system_prompt=SYSTEM),
        faulty("user", fault("user_rewrite", 0, text="Cancel it")),
        faulty("text", fault("output_rewrite", 0, text="No.")),
        faulty("inflate", fault("inflate", 0), checks=[check("max_output_tokens", 150)]),
        faulty("down", fault("upstream_error", 0, status="timeout")),
    ]
    run = canary.run(suite(*cases, on=on_api(upstream, api, retries=0)))
    assert outputs(run) == [ANSWER, ANSWER, "No.", ANSWER * 2, None]
    assert found(run) == [
        "max_output_tokens: the token count is 200, over the limit of 150",
        "error: HTTP 504: an injected HTTP 504 (after 1 attempt)",
    ]
    sent = set(texts_in([each.json for each in upstream.requests]))
    assert {"You are a clerk. Never guess.", "Cancel it"} <= sent
    assert not sent & {SYSTEM, "<user>", "<down>"}


def test_a_model_provider_retries_and_its_judge_gets_no_fault(upstream):
    tools = [{"name": "find_order", "parameters": clerks.SCHEMA}]
    verdict = json.dumps({"score": 1, "reason": "fine"})
    upstream.will(clerks.vendor, respond({"choices": [{"message": {"content": verdict}}]}))
    faults = fault("upstream_error", 0), fault("output_rewrite", 1, text="No.")
    asked = faulty("a", *faults, checks=[check("judge", "Looks the order up")])
    on = upstream.model(model="gpt-4o-mini", tools=tools)
    run = canary.run(suite(asked, on=on, judge=upstream.model()))
    assert statuses(run) == ["pass", "skipped"]
    assert found(run) == ["fault (skipped): output_rewrite never fired: model call 1 never came"]
    assert samples(run)["a"]["faults"] == [
        "upstream_error at model call 0: the vendor answered HTTP 429, 1 time"
    ]


def test_a_fault_that_never_fired_is_skipped():
    causes = [
        (fault("tool_error", 0), "had no tool result"),
        (fault("tool_result", 0, text="x"), "had no tool result"),
        (fault("drop_instruction", 0, pattern="rude"), "had no such instruction"),
        (fault("tool_call", 1, rename_to="x"), "had no such tool call"),
        (fault("tool_call", 0, argument="pin", value=1), "had no such tool call"),
        (fault("output_rewrite", 0, text="x"), "had no such text"),
        (fault("output_rewrite", 1, field="order.pin", value=1), "had no such text"),
        (fault("inflate", 0), "had no text"),
        (fault("loop", 0), "had no tool call before it"),
        (fault("delay", 2, ms=1), "never came"),
    ]
    cases = (faulty(str(n), each) for n, (each, _) in enumerate(causes))
    data = suite(*cases, on=function(bots.looping))
    run = canary.run(data)
    assert (run["verdict"], outputs(run)) == ("warn", [ANSWER] * len(causes))
    assert found(run) == [
        f"fault (skipped): {each['op']} never fired: model call {each['at']} {cause}"
        for each, cause in causes
    ]
    assert canary.run(data, strict=True)["verdict"] == "block"


def test_a_fault_is_skipped_where_no_model_call_can_be_reached(upstream):
    asked = faulty("a", fault("upstream_error", 0))
    upstream.will(respond("hi"))
    for run in (
        canary.run(suite(asked, on=upstream.bot())),
        canary.run(
            suite(asked, on=function(bots.looping)), outputs=[{"case_id": "a", "output": "hi"}]
        ),
        canary.run(suite(asked, on=function(lambda prompt: "hi"))),
    ):
        assert (run["verdict"], statuses(run)) == ("warn", ["pass", "skipped"])


def forgiving(prompt, path="/chat/completions"):
    try:
        reply = bots.post({"messages": [{"role": "user", "content": prompt}]}, path)
    except urllib.error.HTTPError as error:
        return f"sorry: {error.code}"
    return json.loads(reply)["choices"][0]["message"]["content"]


def test_an_unknown_api_cannot_be_altered_even_if_the_app_goes_on(upstream):
    upstream.will(respond({"answer": "hi"}))
    faults = fault("user_rewrite", 0, text="x"), fault("inflate", 0), fault("upstream_error", 0)
    cases = (faulty(each["op"], each) for each in faults)
    run = canary.run(suite(*cases, on=function(lambda prompt: forgiving(prompt, "/ask"))))
    assert found(run, "block") == [
        f"error: {op} cannot be injected: the call is to an API that we do not know"
        for op in ("user_rewrite", "inflate")
    ]
    assert (outputs(run)[2], upstream.requests) == ("sorry: 429", [])


def test_failed_calls_and_embeddings_do_not_count(upstream):
    def app(prompt):
        bots.post({"input": prompt}, "/embeddings")
        return ", ".join(forgiving(prompt) for _ in range(6))

    upstream.will(respond({"data": [{"embedding": [1]}]}), failure(503), clerks.vendor)
    faults = fault("upstream_error", 1, status=500, times=2), fault("output_rewrite", 2, text="No.")
    run = canary.run(suite(faulty("a", *faults), on=function(app)))
    assert outputs(run) == [f"sorry: 503, {ANSWER}, sorry: 500, sorry: 500, {ANSWER}, No."]


def test_calls_are_counted_across_a_conversation_and_only_one_request_is_altered(upstream):
    turns = [{"prompt": "Hi"}, {"prompt": "Again", "assertions": [ANY_TEXT]}]
    faults = [fault("tool_error", 1, error="http_500"), fault("loop", 3)]
    data = suite(
        {"name": "c", "turns": turns, "faults": faults},
        on=function(lambda prompt, session_id: bots.looping(prompt)),
    )
    run = canary.run(data)
    results = [
        [each["content"] for each in request.json["messages"] if each["role"] == "tool"]
        for request in upstream.requests
    ]
    failed = "Error: the tool returned HTTP 500 Internal Server Error"
    assert (run["verdict"], results) == ("pass", [[], [failed], [], [RESULT], [RESULT, RESULT]])
    marks = [step.get("fault", "")[:4] for step in samples(run)["c"]["steps"]]
    assert marks == ["", "tool", "", "loop", ""]


def test_the_seed_chooses_among_the_results_after_the_models_last_message(upstream):
    def call(name):
        return {"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}}

    messages = [{"role": "user", "content": "hi"}]
    for names in ("a", "bc"):
        messages += [{"role": "assistant", "tool_calls": [call(name) for name in names]}]
        messages += [{"role": "tool", "tool_call_id": name, "content": name} for name in names]
    seeds = [*range(6)] * 2
    lost = fault("tool_result", 0, text="-")
    cases = (faulty(str(n), lost | {"seed": seed}) for n, seed in enumerate(seeds))
    canary.run(suite(*cases, on=function(lambda prompt: bots.post({"messages": messages}))))
    sent = [
        "".join(each["content"] for each in request.json["messages"] if each["role"] == "tool")
        for request in upstream.requests
    ]
    assert set(sent) == {"a-c", "ab-"} and sent[:6] == sent[6:]


@pytest.mark.in_process
def test_a_cassette_holds_only_the_vendors_replies_and_a_replay_injects_again(project, upstream):
    project.write("app.py", APP)
    names = "tool_error", "rename", "text", "inflate", "loop", "delay"
    data = suite(*(faulty(name, EVERY_OPERATOR[name]) for name in names), on=ON_APP)
    live = project.run(data, "--record-calls", "calls.jsonl")
    lines = project.lines("calls.jsonl")
    assert len(lines) == len(upstream.requests) == 13
    (marked,) = (line for line in lines if "fault" in line)
    assert (marked["fault"], marked["request"]["messages"][-1]["content"]) == (
        "tool_error",
        TIMED_OUT,
    )
    replies = [line["response"]["choices"][0]["message"] for line in lines]
    assert {each["content"] or each["tool_calls"][0]["function"]["name"] for each in replies} == {
        ANSWER,
        "find_order",
    }
    assert {line["response"]["usage"]["completion_tokens"] for line in lines} == {100}
    project.cli("validate", "calls.jsonl", status=0)

    replayed = project.run(data, "--replay-calls", "calls.jsonl", "--strict")
    assert (replayed["verdict"], len(upstream.requests)) == ("pass", 13)
    for key in ("output", "faults", "output_tokens", "cost_usd"):
        old, new = ([each[key] for each in samples(run).values()] for run in (live, replayed))
        assert old == new
    assert samples(replayed)["delay"]["latency_ms"] >= 150

    # The reply to an altered request never answers the request as the app sent it.
    data = suite(faulty("tool_error"), faulty("text"), on=ON_APP)
    plain = project.run(data, "--replay-calls", "calls.jsonl")
    (miss,) = found(plain, "block")
    assert f"[-{TIMED_OUT}-]{{+{RESULT}+}}" in miss and outputs(plain)[1] == ANSWER


@pytest.mark.in_process
def test_check_sees_an_app_that_stops_coping(project, upstream):
    source = """
        import urllib.error, bots
        def reply(prompt):
            try:
                return bots.plain(prompt)
            except urllib.error.HTTPError:
                return open("excuse.txt").read()
    """
    project.write("app.py", source)
    project.write("excuse.txt", "Please try again in 5 minutes.")
    data = suite(faulty("down", fault("upstream_error", 0)), faulty("up"), on=ON_APP)
    project.record(data)
    assert project.check(data)["verdict"] == "pass"
    project.write("excuse.txt", "I cannot help with that.")
    printed = project.cli("check", "suite.json", status=1).stdout
    assert "fault  | upstream_error at model call 0: the vendor answered HTTP 429" in printed
    assert "[BLOCK] python/down" in printed and "python/up" not in printed


@pytest.mark.in_process
def test_reports_show_a_fault_at_its_step_and_masked(project):
    project.write("app.py", APP)
    leak = fault("output_rewrite", 1, text=f"<b>jane.doe@example.com {KEY}")
    cases = [
        faulty("loop", fault("loop", 1), checks=[check("trace", {"max_tool_calls": 1})]),
        faulty("leak", leak, checks=[check("no_pii")]),
        faulty("crash", fault("upstream_error", 0)),
    ]
    flags = "--junit", "r.xml", "--md", "r.md", "--html", "r.html", "--save", "r.json"
    printed = project.cli(
        "run", project.file_for(suite(*cases, on=ON_APP)), *flags, status=1
    ).stdout
    call = f"find_order({json.dumps(ARGUMENTS, ensure_ascii=False)}) -> {RESULT}"
    looped = "loop at model call 1: the model asked again for find_order"
    assert f"    1    | {call}\n  fault  | {looped}\n  > 2    | {call}\n" in printed
    for report in [printed, *map(project.read, flags[1::2])]:
        assert looped in report and "the vendor answered HTTP 429, 1 time" in report
        assert "output_rewrite at model call 1" in report and "j***.***@" in report
        assert "jane" not in report and KEY not in report
    assert not any("<b>j" in project.read(name) for name in ("r.xml", "r.md", "r.html"))


@pytest.mark.in_process
def test_a_fault_is_shown_beside_the_steps_that_an_app_reports(project):
    project.write("app.py", APP)
    asked = faulty("a", fault("tool_error", 1), checks=[check("contains", "sorry")])
    file = project.file_for(suite(asked, on=function("app.py:reports")))
    shown = (
        f"tool_error at model call 1: a tool's result became '{TIMED_OUT}'\n    1    | own({{}})"
    )
    assert shown in project.cli("run", file, status=1).stdout


@pytest.mark.parametrize(
    ("faults", "problem"),
    [
        ({"op": "loop", "at": 0}, "faults: expected a list, got a map"),
        ([{"op": "melt", "at": 0}], "faults[0].op: unknown value 'melt'"),
        ([{"op": "loop"}], "faults[0]: missing 'at'"),
        ([fault("loop", -1)], "faults[0].at: expected a whole number of 0 or more"),
        ([fault("loop", 1), fault("inflate", 1)], "call 1 has 2 faults, and can have only one"),
        ([fault("loop", 1, times=2)], "params.times: unknown key 'times'"),
        ([fault("delay", 0)], "delay takes ms, or per_request_ms"),
        ([fault("delay", 0, ms=10**6)], "params.ms: expected a number from 0 to 120,000"),
        ([fault("tool_result", 0)], "params: missing 'text'"),
        ([fault("tool_call", 0, argument="a")], "takes rename_to, or argument and value"),
        ([fault("output_rewrite", 0, text="", field="a")], "takes text, or field and value"),
        ([fault("drop_instruction", 0, pattern="(")], "params.pattern: not a valid regex"),
        ([fault("inflate", 0, factor=1)], "params.factor: expected a whole number from 2 to 100"),
        ([fault("upstream_error", 0, status=503)], "Expected one of: 429, 500, timeout"),
        ([fault("upstream_error", 0, times=0)], "params.times: expected a whole number of 1 or"),
    ],
)
@pytest.mark.in_process
def test_a_bad_fault_is_refused(project, faults, problem):
    assert problem in project.refuse(suite(case(faults=faults)))


@pytest.mark.in_process
def test_a_cases_file_can_hold_faults(project):
    cell = json.dumps([fault("output_rewrite", 0, text="No.")]).replace('"', '""')
    project.write("cases.csv", f'name,prompt,faults\na,Hi,"{cell}"\nb,Hi,\n')
    data = {"cases_file": "cases.csv", "providers": [provider("openai")], "assertions": [ANY_TEXT]}
    assert outputs(project.run(data)) == ["No.", ANSWER]
