"""The user's own app behind the proxy: its code runs, and only its model calls are replayed."""

import contextlib
import functools
import json
import os
import shlex
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import bots
import pytest
from model import ARGUMENTS, after, chat_events, chat_reply, model, stream
from servers import Server, chat, computed, failure
from support import (
    ROOT,
    case,
    check,
    eventually,
    fake,
    found,
    only,
    outputs,
    provider,
    statuses,
    suite,
)

import canary

BASE_VARIABLES = {"OPENAI_BASE_URL": "/v1", "ANTHROPIC_BASE_URL": "", "GOOGLE_GEMINI_BASE_URL": ""}
KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY")
KEY = fake(30)
ANY_TEXT = check("not_contains", "oops")
LOOKS_UP = check("trace", {"required_tools": ["find_order"], "max_tool_calls": 1})
TOOLS = [{"type": "function", "function": {"name": "find_order"}}]


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "calls.jsonl"


def point_at(server, monkeypatch):
    server.will(model)
    for name, path in BASE_VARIABLES.items():
        monkeypatch.setenv(name, server.url + path)


@pytest.fixture
def upstream(server, monkeypatch):
    point_at(server, monkeypatch)
    return server


def app(function, *checks, **keys):
    return suite(case(*(checks or [ANY_TEXT]), **keys), on=provider("python", function=function))


def command(name, *python_flags, **options):
    return provider("command", cmd=[sys.executable, *python_flags, bots.__file__, name], **options)


def recorded_and_stopped(data, tape):
    """Record with keys, against an upstream that is gone afterwards, as its variables are."""
    with Server() as server, pytest.MonkeyPatch.context() as monkeypatch:
        point_at(server, monkeypatch)
        for name in KEY_VARIABLES:
            monkeypatch.setenv(name, KEY)
        run = canary.run(data, record_calls=tape)
    assert all(KEY in str(each.headers) for each in server.requests)
    assert KEY not in tape.read_text(encoding="utf-8")
    return run


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "bot", [bots.openai_chat, bots.openai_responses, bots.anthropic_messages, bots.gemini]
)
def test_a_bot_on_an_official_sdk_replays_and_shows_a_changed_word(tape, monkeypatch, bot, streams):
    checks = check("contains", "shipped"), LOOKS_UP, check("max_cost_usd", 0.01)
    data = app(functools.partial(bot, streams=streams), *checks)
    live = recorded_and_stopped(data, tape)
    replayed = canary.run(data, replay_calls=tape, strict=True)
    assert (live["verdict"], replayed["verdict"]) == ("pass", "pass"), found(live) + found(replayed)
    assert outputs(replayed) == outputs(live)
    (sample,) = only(replayed)["samples"]
    assert (sample["input_tokens"], sample["output_tokens"], sample["model_calls"]) == (
        2000,
        200,
        2,
    )
    assert sample["cost_usd"] == live["spend"]["usd"] > 0 == replayed["spend"]["usd"]
    assert sample["steps"][0]["args"] == ARGUMENTS
    assert bots.RESULT in str(sample["steps"][0]["result"])
    monkeypatch.setenv("BOT_SYSTEM", "You are a rude clerk.")
    changed = canary.run(data, replay_calls=tape)
    assert not changed["passed"] and "You are a [-kind-]{+rude+} clerk." in found(changed)[0]
    assert not os.environ.keys() & {*BASE_VARIABLES, *KEY_VARIABLES}


@pytest.mark.parametrize("name", ["openai_chat", "anthropic_messages"])
def test_a_command_on_an_official_sdk_replays_with_a_forks_empty_keys(project, tape, name):
    data = suite(case(LOOKS_UP), on=command(name))
    live = recorded_and_stopped(data, tape)
    empty = dict.fromkeys([*KEY_VARIABLES, *BASE_VARIABLES], "")
    run = project.run(data, "--replay-calls", tape, "--strict", env=empty)
    assert (run["verdict"], outputs(run)) == ("pass", outputs(live))


def test_the_example_replays_and_fails_as_its_page_says(project):
    folder = shutil.copytree(ROOT / "examples" / "replay", project.folder / "example")
    page = (folder / "README.md").read_text()
    arguments = shlex.split(page.partition("canary.py ")[2].partition("\n")[0])
    assert f"```text\n{project.cli(*arguments, cwd='example', status=0).stdout}```" in page
    (folder / "bot.py").write_text((folder / "bot.py").read_text().replace("brief", "chatty"))
    run = project.run("canary.toml", *arguments[1:], cwd="example")
    assert run["failed"] == 2 and found(run)[0] in page


def test_commands_at_once_are_each_credited_with_their_own_calls(upstream, tape):
    upstream.will(
        computed(lambda request: chat(usage=(1, len(request.json["messages"][0]["content"]))))
    )
    cases = [case(ANY_TEXT, name=str(size), prompt="x" * size) for size in range(1, 13)]
    data = suite(*cases, on=command("plain", "-S"))
    for flag in ("record_calls", "replay_calls"):
        run = canary.run(data, max_workers=12, **{flag: tape})
        assert [each["samples"][0]["output_tokens"] for each in run["results"]] == [*range(1, 13)]
    assert len(upstream.requests) == 12


def test_200_cases_of_a_function_keep_their_own_calls_whatever_the_workers(upstream, tape):
    cases = [case(ANY_TEXT, name=f"c{n}", prompt=f"question {n % 50}") for n in range(200)]
    on = provider("python", function=bots.plain)
    live = canary.run(suite(*cases, on=on), max_workers=32, record_calls=tape)
    replayed = canary.run(suite(*cases[::-1], on=on), max_workers=32, replay_calls=tape)
    assert outputs(replayed)[::-1] == outputs(live) and len(set(outputs(live))) == 200


def test_the_apps_own_answer_is_never_replayed(upstream, tape):
    canary.run(app(bots.plain), record_calls=tape)
    run = canary.run(app(lambda prompt: bots.plain(prompt) + " oops"), replay_calls=tape)
    assert statuses(run) == ["fail"]


def forgiving(prompt):
    with contextlib.suppress(OSError):
        return bots.plain(prompt)
    return "Sorry, try later."


def test_a_miss_blocks_even_if_the_app_gets_over_it(upstream, tape):
    tape.touch()
    run = canary.run(app(forgiving), replay_calls=tape)
    assert (run["verdict"], upstream.requests) == ("block", [])
    assert only(run)["error"].endswith("calls.jsonl: it holds none")


def test_a_failed_call_that_the_app_got_over_warns_and_keeps_the_old_one(upstream, tape):
    good = canary.run(app(forgiving), record_calls=tape)
    upstream.will(failure(500))
    assert (
        "a model call failed and is not" in found(canary.run(app(forgiving), record_calls=tape))[0]
    )
    assert outputs(canary.run(app(forgiving), replay_calls=tape)) == outputs(good)


def test_the_same_request_replays_in_order_and_once_more_is_a_miss(upstream, tape):
    def asks(times):
        return app(lambda prompt: " ".join(bots.plain(prompt) for _ in range(times)))

    live = canary.run(asks(2), record_calls=tape)
    assert outputs(canary.run(asks(2), replay_calls=tape)) == outputs(live)
    error = only(canary.run(asks(3), replay_calls=tape))["error"]
    assert error.endswith("it was recorded 2 times, and this is time 3")


def test_the_sdks_own_retry_takes_no_occurrence(upstream, tape, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    upstream.will(failure(429, headers={"retry_after_ms": 1}), model)
    assert canary.run(app(bots.openai_chat), record_calls=tape, strict=True)["passed"]
    assert canary.run(app(bots.openai_chat), replay_calls=tape, strict=True)["passed"]


def test_a_budget_stops_a_bot_that_reports_nothing(upstream, tape):
    run = canary.run(app(bots.plain), repeat=5, budget=0.0004, record_calls=tape)
    assert (len(upstream.requests), run["spend"]["usd"], run["passed"]) == (2, 0.0003, False)


def test_calls_made_together_count_once_in_the_recorded_latency(upstream, tape):
    together = threading.Barrier(4)
    upstream.will(computed(lambda _: (together.wait(20), after(0.2, model))[1]))

    def fans_out(prompt):
        with ThreadPoolExecutor(4) as pool:
            return " ".join(pool.map(bots.plain, "abcd"))

    live = only(canary.run(app(fans_out), record_calls=tape))
    lines = [json.loads(line) for line in tape.read_text().splitlines()]
    waited = sum(line["latency_ms"] - line.get("overlap_ms", 0) for line in lines)
    assert 200 <= waited <= live["latency_ms"]
    assert only(canary.run(app(fans_out), replay_calls=tape))["latency_ms"] >= waited


def calls_a_tool(prompt):
    bots.plain(prompt, tools=TOOLS)
    return "Done."


def test_what_the_app_reports_stands_and_the_proxy_tells_the_rest(upstream, tape):
    def reports(prompt):
        return {"output": calls_a_tool(prompt), "tool_calls": [], "cost_usd": 2}

    (sample,) = only(canary.run(app(reports), record_calls=tape))["samples"]
    assert (sample["steps"], sample["cost_usd"], sample["input_tokens"]) == ([], 2, 1000)


@pytest.mark.parametrize(("answer", "fault"), [("", "the reply is empty"), (None, "is null")])
def test_a_models_tool_call_is_no_answer_of_the_app(upstream, tape, answer, fault):
    run = canary.run(app(lambda prompt: calls_a_tool(prompt) and answer), record_calls=tape)
    assert fault in found(run, "block")[0]


def test_each_turn_has_its_own_calls_and_the_check_sees_them_all(upstream, tape):
    turns = [{"prompt": "one"}, {"prompt": "two"}]
    data = suite({"name": "c", "turns": turns}, on=provider("python", function=calls_a_tool))
    data["assertions"] = [LOOKS_UP]
    canary.run(data, record_calls=tape)
    run = canary.run(data, replay_calls=tape)
    (sample,) = only(run)["samples"]
    assert (statuses(run), sample["model_calls"], sample["recorded"]) == (["pass", "fail"], 2, True)


def test_an_app_that_goes_past_the_proxy_is_named(upstream, tape):
    canary.run(app(calls_a_tool), record_calls=tape)
    run = canary.run(
        app(lambda prompt: "Done.", check("trace", {"max_tool_calls": 1})), replay_calls=tape
    )
    assert statuses(run) == ["skipped"]
    assert "python/c: a recorded model call was not made" in found(run, "warn")[-1]
    assert "python made no model call through the proxy" in run["call_notes"][-1]
    recorded = tape.read_bytes()
    canary.run(app(lambda prompt: "Done."), record_calls=tape)
    assert tape.read_bytes() == recorded


def test_a_recording_that_fails_half_way_leaves_the_old_one_whole(upstream, tape):
    data = app(lambda prompt: bots.plain(bots.plain(prompt)))
    good = canary.run(data, record_calls=tape)
    upstream.will(model, failure(503))
    assert not canary.run(data, record_calls=tape)["passed"]
    assert outputs(canary.run(data, replay_calls=tape)) == outputs(good)


def test_equal_calls_replay_in_the_order_that_they_started(upstream, tape):
    has_second = threading.Event()
    upstream.will(computed(lambda _: has_second.wait(20) and chat("slow")), chat("fast"))

    def best_of_two(prompt):
        with ThreadPoolExecutor() as pool:
            first = pool.submit(bots.plain, prompt)
            eventually(lambda: first.done() or upstream.requests)
            second = bots.plain(prompt)
            has_second.set()
        return f"{first.result()} {second}"

    assert outputs(canary.run(app(best_of_two), record_calls=tape)) == ["slow fast"]
    upstream.requests.clear()
    assert outputs(canary.run(app(best_of_two), replay_calls=tape)) == ["slow fast"]


def test_a_reply_that_came_after_the_app_gave_up_is_not_recorded(upstream, tape, monkeypatch):
    import openai

    gave_up = threading.Event()
    upstream.will(computed(lambda _: gave_up.wait(20) and chat("late")), chat("in time"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def impatient(prompt):
        create = openai.OpenAI(max_retries=0).chat.completions.create
        with contextlib.suppress(openai.APITimeoutError):
            return (
                create(model="m", messages=[], timeout=30 if gave_up.is_set() else 0.3)
                .choices[0]
                .message.content
            )
        gave_up.set()
        eventually(lambda: upstream.requests)
        return impatient(prompt)

    assert outputs(canary.run(app(impatient), record_calls=tape)) == ["in time"]
    assert outputs(canary.run(app(impatient), replay_calls=tape)) == ["in time"]


def test_a_function_that_outlives_its_timeout_lends_no_call_to_the_next_case(upstream, tape):
    may_end = threading.Event()
    on = provider("python", function=lambda prompt: may_end.wait(20) and "late", timeout=0.05)
    run = canary.run(suite(case(name="slow"), case(name="next"), on=on), record_calls=tape)
    may_end.set()
    assert "a call that timed out goes on" in run["results"][1]["error"]


def test_the_session_id_may_be_in_requests_and_replies(upstream, tape):
    upstream.will(computed(lambda request: chat(request.json["messages"][0]["content"] + "!")))

    def echoes(prompt, session_id):
        return bots.plain(bots.plain(session_id)).replace(session_id, "id")

    canary.run(app(echoes), record_calls=tape)
    assert outputs(canary.run(app(echoes), replay_calls=tape)) == ["id!!"]


def test_a_budget_stops_an_agent_in_a_loop(upstream, tape):
    run = canary.run(
        app(lambda p: "".join(map(forgiving, "abcdefgh"))), budget=0.0005, record_calls=tape
    )
    assert (len(upstream.requests), run["spend"]["usd"]) == (3, 0.00045)
    assert "not run: the budget is $0.0005" in only(run)["error"]


def test_a_miss_shows_no_personal_data(upstream, tape):
    def looks_up(address):
        return app(lambda prompt: bots.plain(f"The customer is {address}"), check("no_pii"))

    canary.run(looks_up("jane.doe@example.org"), record_calls=tape)
    error = only(canary.run(looks_up("kate.roe@example.org"), replay_calls=tape))["error"]
    assert "[-j-]{+k+}***.***@" in error


def piece(finish=None, **function):
    delta = {"tool_calls": [{"index": 0, "function": function}]}
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([piece(name="delete_"), piece("tool_calls", name="account", arguments="{}")], "fail"),
        ([piece(name="delete_account"), piece("stop", name="delete_account")], "fail"),
        ([piece(name="delete_account", arguments="{}"), "[DONE]"], "fail"),
        ([piece(name="delete_account", arguments="{}")], "skipped"),
    ],
)
def test_a_streamed_call_never_goes_unseen(upstream, tape, events, status):
    upstream.will(model, stream(*events))
    forbids = check("trace", {"forbidden_tools": ["delete_account"]})
    data = app(lambda prompt: bots.plain(prompt) + streams(prompt), forbids)
    assert statuses(canary.run(data, record_calls=tape)) == [status]


UNKNOWN_EVENT = {"kind": "invoke", "target": "delete_account", "with": {"id": 1}}
PLAIN_EVENTS = list(chat_events(chat_reply("m", "Hello there", "id"), {}))


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([UNKNOWN_EVENT], "skipped"),
        ([{"token": "Hello"}, "[DONE]"], "skipped"),
        (["no JSON at all"], "skipped"),
        ([UNKNOWN_EVENT, *PLAIN_EVENTS], "skipped"),
        ([{"queue_position": 1}, *PLAIN_EVENTS], "pass"),
    ],
)
def test_a_stream_of_an_unknown_kind_may_hide_a_call(upstream, tape, events, status):
    upstream.will(model, stream(*events))
    policy = {"forbidden_tools": ["delete_account"]}
    data = app(lambda prompt: bots.plain(prompt) + streams(prompt), check("trace", policy))
    assert statuses(canary.run(data, record_calls=tape)) == [status]


def streams(prompt):
    return bots.post({"messages": [{"role": "user", "content": prompt}], "stream": True})


def test_a_stream_with_no_usage_has_an_unknown_cost_and_the_run_says_why(upstream, tape):
    run = canary.run(app(streams, check("max_cost_usd", 1)), record_calls=tape)
    assert statuses(run) == ["skipped"] and "include_usage" in run["call_notes"][-1]
    assert "stream_options" not in upstream.last.json


def test_a_stream_that_the_app_leaves_early_is_recorded_whole(upstream, tape, monkeypatch):
    import openai

    has_left = threading.Event()
    first, *rest = chat_events(chat_reply("m", "Hello there", "id"), {"stream_options": True})
    upstream.will(stream(first, lambda: has_left.wait(20), *rest))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def peeks(prompt):
        with openai.OpenAI().chat.completions.create(model="m", messages=[], stream=True) as events:
            role = next(events).choices[0].delta.role
        has_left.set()
        return role

    assert only(canary.run(app(peeks), record_calls=tape))["samples"][0]["output_tokens"] == 100
    assert outputs(canary.run(app(peeks), replay_calls=tape)) == ["assistant"]


def test_a_client_made_and_used_at_import_is_behind_the_proxy(project, upstream):
    project.write("bots.py", (ROOT / "tests" / "helpers" / "bots.py").read_text())
    project.write("bot.py", "import bots\nINDEX = bots.plain('index')\nreply = lambda _: INDEX")
    live = project.run(app("bot.py:reply"), "--record-calls", "c.jsonl")
    replayed = project.run(app("bot.py:reply"), "--replay-calls", "c.jsonl")
    assert (outputs(replayed), replayed["verdict"]) == (outputs(live), "pass")
    assert len(upstream.requests) == 1


def test_the_judges_calls_are_not_the_apps(upstream, tape):
    upstream.will(model, chat('{"score": 1}', usage=(7, 7)))
    data = app(bots.plain, check("judge", "is kind")) | {"judge": provider("openai")}
    (sample,) = only(canary.run(data, record_calls=tape))["samples"]
    assert (sample["model_calls"], sample["input_tokens"]) == (1, 1000)
    assert canary.run(data, replay_calls=tape)["passed"] and len(upstream.requests) == 2


def test_a_commands_env_names_its_upstream_and_no_web_proxy_comes_between(
    upstream, tape, monkeypatch
):
    with Server() as own, Server() as web_proxy:
        monkeypatch.setenv("http_proxy", web_proxy.url)
        on = command("plain", "-S", env={"OPENAI_BASE_URL": f"{own.url}/team/v1"})
        assert canary.run(suite(case(ANY_TEXT), on=on), record_calls=tape)["passed"]
    assert (own.last.path, upstream.requests, web_proxy.requests) == (
        "/team/v1/chat/completions",
        [],
        [],
    )


def test_a_baseline_and_a_check_may_differ_in_having_the_proxy(project, upstream):
    project.write("bots.py", (ROOT / "tests" / "helpers" / "bots.py").read_text())
    project.write("bot.py", "import bots\nreply = lambda p: bots.plain(p, tools=[1]) or 'Done.'")
    data, taped = app("bot.py:reply"), ["--record-calls", "c.jsonl"]
    project.record(data)
    assert project.check(data, *taped)["verdict"] == "pass"
    project.record(data, *taped)
    unseen = project.check(data)
    assert unseen["verdict"] == "warn" and "so they are not compared" in " ".join(found(unseen))
    upstream.will(chat(""))
    assert "from find_order to none" in found(project.check(data, *taped), "block")[0]


def test_without_bottle_nothing_is_called_and_the_message_says_what_to_install(bare, upstream):
    data = suite(case(), on=command("plain"))
    assert "pip install bottle" in bare.refuse(data, "--record-calls", "c.jsonl")
    assert upstream.requests == []


def test_a_cassette_is_a_trace_for_each_sample(upstream, tape, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    bot = functools.partial(bots.anthropic_messages, streams=True)
    canary.run(app(bot), repeat=2, record_calls=tape)
    gated = canary.check_trace(canary.read_trace(tape), {"forbidden_tools": ["find_order"]})
    assert [each["trace"].partition("#")[2] for each in gated["violations"]] == [
        *["canary/python/c/1", "canary/python/c/2"]
    ]
    assert [each["cost_usd"] for each in gated["results"]] == [0.003, 0.003]
