"""What an app's environment holds behind the proxy, and what a recording says of its problems."""

import json
import os
import resource
import sys

import bots
import pytest
from model import chat_events, chat_reply, messages_reply, model, stream
from servers import Server, chat, respond
from support import case, check, fake, found, only, outputs, provider, script, suite

import canary

ANY_TEXT = check("not_contains", "oops")
KEY = fake(30)
GENERATE = "/models/gemini-3.5-flash-lite:generateContent"
AZURE_CHAT = "/openai/deployments/clerk/chat/completions?api-version=2024-10-21"
KEY_VARIABLES = [
    *("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY"),
    *("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY", "AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
    *("AZURE_OPENAI_AD_TOKEN", "OPENROUTER_API_KEY", "GROQ_API_KEY"),
]
POSTS = """
    import os, sys, urllib.request
    url = os.environ[sys.argv[1]].rstrip("/") + sys.argv[2]
    assert url.startswith("http://127.0.0.1:")
    print("Got", urllib.request.urlopen(url, b'{"model": "m"}').read().decode())
"""
SAVES_ENVIRONMENT = """
    import json, os, sys
    json.dump({name: os.getenv(name) for name in sys.argv[2:]}, open(sys.argv[1], "w"))
    print("Saved.")
"""


@pytest.fixture
def tape(tmp_path):
    return tmp_path / "calls.jsonl"


@pytest.fixture
def upstream(server, monkeypatch):
    server.will(model)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    return server


def app(function, **options):
    return suite(case(ANY_TEXT), on=provider("python", function=function, **options))


def posts(variable, path):
    return suite(case(ANY_TEXT), on=script(POSTS, variable, path))


@pytest.mark.parametrize(
    ("given", "base", "read", "path", "arrives"),
    [
        ("OPENAI_API_BASE", "/v1", "OPENAI_API_BASE", "/responses", "/v1/responses"),
        ("OPENAI_API_BASE", "/a/v1", "OPENAI_BASE_URL", "/responses", "/a/v1/responses"),
        ("OPENAI_BASE_URL", "/v1/", "OPENAI_API_BASE", "/responses", "/v1/responses"),
        ("ANTHROPIC_API_URL", "", "ANTHROPIC_API_URL", "/v1/messages", "/v1/messages"),
        ("ANTHROPIC_BASE_URL", "/a", "ANTHROPIC_API_BASE", "/v1/messages", "/a/v1/messages"),
        ("ANTHROPIC_BASE_URL", "", "ANTHROPIC_BASE_URL", "/messages", "/v1/messages"),
        ("ANTHROPIC_BASE_URL", "/v1", "ANTHROPIC_BASE_URL", "/messages", "/v1/messages"),
        ("ANTHROPIC_BASE_URL", "/v1", "ANTHROPIC_API_URL", "/v1/messages", "/v1/messages"),
        ("GOOGLE_GEMINI_BASE_URL", "", "GEMINI_API_BASE", GENERATE, f"/v1beta{GENERATE}"),
        ("GEMINI_API_BASE", "/v1beta", "GEMINI_API_BASE", GENERATE, f"/v1beta{GENERATE}"),
        ("AZURE_OPENAI_ENDPOINT", "/", "AZURE_OPENAI_ENDPOINT", AZURE_CHAT, AZURE_CHAT),
        ("AZURE_OPENAI_ENDPOINT", "", "AZURE_API_BASE", AZURE_CHAT, AZURE_CHAT),
    ],
)
def test_each_variable_leads_through_the_proxy_whether_it_is_set_or_not(
    server, tape, monkeypatch, given, base, read, path, arrives
):
    server.will(model)
    monkeypatch.setenv(given, server.url + base)
    live = canary.run(posts(read, path), record_calls=tape, strict=True)
    assert live["passed"], found(live)
    with_address = canary.run(posts(read, path), replay_calls=tape, strict=True)
    monkeypatch.delenv(given)
    without = canary.run(posts(read, path), replay_calls=tape, strict=True)
    assert outputs(with_address) == outputs(without) == outputs(live)
    assert [each.path for each in server.requests] == [arrives]


def test_two_variables_of_one_vendor_keep_their_own_upstreams(upstream, tape, monkeypatch):
    with Server() as other:
        other.will(model)
        monkeypatch.setenv("OPENAI_API_BASE", f"{other.url}/v1")
        assert canary.run(posts("OPENAI_API_BASE", "/responses"), record_calls=tape)["passed"]
    assert (len(other.requests), upstream.requests) == (1, [])


def test_an_app_on_azures_undated_api_replays_with_any_address(server, tape, monkeypatch):
    server.will(model)
    data = posts("AZURE_OPENAI_ENDPOINT", "/openai/v1/responses")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
    live = canary.run(data, record_calls=tape)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{server.url}/elsewhere")
    assert outputs(canary.run(data, replay_calls=tape, strict=True)) == outputs(live)
    assert [each.path for each in server.requests] == ["/openai/v1/responses"]


def seen_by_command(tape, names, *flags, **options):
    tape.touch()
    saved = tape.with_name("environment.json")
    on = script(SAVES_ENVIRONMENT, str(saved), *names, **options)
    assert canary.run(suite(case(ANY_TEXT), on=on), **dict.fromkeys(flags, tape))["passed"]
    return json.loads(saved.read_text())


@pytest.mark.parametrize("flag", ["record_calls", "replay_calls"])
def test_an_app_that_has_no_azure_address_is_given_none(tape, flag):
    names = ["AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE", "AZURE_OPENAI_API_KEY"]
    assert seen_by_command(tape, names, flag) == dict.fromkeys(names)


@pytest.mark.parametrize(
    ("flags", "key", "no_tracing"),
    [
        (["replay_calls"], "no-key-is-set", "1"),
        (["record_calls"], KEY, None),
        (["replay_calls", "record_calls"], KEY, None),
    ],
)
def test_only_a_pure_replay_takes_the_keys_away(tape, monkeypatch, flags, key, no_tracing):
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, KEY)
    expected = dict.fromkeys(KEY_VARIABLES, key) | {"OPENAI_AGENTS_DISABLE_TRACING": no_tracing}
    assert seen_by_command(tape, expected, *flags) == expected


def test_a_replay_takes_away_a_key_in_the_providers_env(tape):
    seen = seen_by_command(tape, ["OPENAI_API_KEY"], "replay_calls", env={"OPENAI_API_KEY": KEY})
    assert seen == {"OPENAI_API_KEY": "no-key-is-set"}


@pytest.mark.in_process
def test_a_replay_takes_away_a_key_from_dotenv(project, tape):
    tape.touch()
    project.write("keys.env", f"OPENAI_API_KEY={KEY}\n")
    data = suite(case(ANY_TEXT), on=script(SAVES_ENVIRONMENT, "seen.json", "OPENAI_API_KEY"))
    project.run(data, "--replay-calls", tape, "--dotenv", "keys.env")
    assert json.loads(project.read("seen.json")) == {"OPENAI_API_KEY": "no-key-is-set"}


def test_a_function_has_no_key_during_a_replay_and_its_process_gets_it_back(tape, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    tape.touch()
    before, seen = dict(os.environ), []
    canary.run(app(lambda _: seen.append(os.getenv("OPENAI_API_KEY")) or "Hi"), replay_calls=tape)
    assert (seen, dict(os.environ)) == (["no-key-is-set"], before)


def test_a_service_keeps_its_key_beside_a_function_that_is_replayed(server, tape, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    tape.touch()
    server.will(respond("Hello"))
    service = server.bot(headers={"x-key": "${OPENAI_API_KEY}"})
    providers = [provider("python", function=str.upper), service]
    canary.run(suite(case(ANY_TEXT), providers=providers), replay_calls=tape)
    assert server.last.headers["x-key"] == KEY


def test_the_advice_on_a_stream_with_no_usage_names_langchains_option(upstream, tape):
    run = canary.run(app(lambda _: bots.post({"stream": True})), record_calls=tape)
    assert run["call_notes"][-1].endswith("(in LangChain, stream_usage=True)")


def cut_off_stream():
    reply = chat_reply("m", "It has", "id")
    reply["choices"][0]["finish_reason"] = "length"
    return stream(*chat_events(reply, {}))


@pytest.mark.parametrize(
    ("path", "answer"),
    [
        ("/chat/completions", chat("It has", finish="length")),
        ("/chat/completions", cut_off_stream()),
        ("/messages", respond(messages_reply("m", "It has", "id") | {"stop_reason": "max_tokens"})),
        (GENERATE, respond({"candidates": [{"content": {}, "finishReason": "MAX_TOKENS"}]})),
        (
            "/responses",
            respond(
                {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
                | {"output": []}
            ),
        ),
    ],
)
def test_a_call_that_was_cut_off_warns_unless_that_is_allowed(upstream, tape, path, answer):
    def asks(prompt):
        return bots.post({}, path) and "Done."

    upstream.will(answer)
    warning = "python/c: a model's reply to the app was cut off"
    for flag in ("record_calls", "replay_calls"):
        (message,) = found(canary.run(app(asks), **{flag: tape}), "warn")
        assert message == f"{warning}. Raise its cap or set allow_truncated"
    assert canary.run(app(asks, allow_truncated=True), replay_calls=tape)["verdict"] == "pass"


@pytest.mark.parametrize("kind", ["model", "app"])
@pytest.mark.parametrize("is_recorded", [False, True])
def test_recording_stops_paying_when_the_disk_is_full(project, upstream, kind, is_recorded):
    """Each call takes 20 KB of a cassette, and no file may grow by more than 70 KB."""
    upstream.will(respond(chat_reply("m", "Hi", "id") | {"padding": "x" * 20_000}))
    bot = provider("command", cmd=[sys.executable, "-S", bots.__file__, "plain"])
    cases = (case(ANY_TEXT, name=f"c{n}", prompt=f"Order {n}?") for n in range(10))
    file = project.file_for(suite(*cases, on=bot if kind == "app" else upstream.model()))
    command = "run", file, "--record-calls", "calls.jsonl", "--max-workers", 1
    if is_recorded:
        project.cli(*command, status=0)
        upstream.requests.clear()
    limit = 70_000 + (len(project.read("calls.jsonl")) if is_recorded else 0)
    done = project.cli(
        *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    assert done.returncode != 0 and "calls.jsonl: cannot be written" in done.stdout + done.stderr
    assert len(upstream.requests) == 4
    replayed = project.run(file, "--replay-calls", "calls.jsonl")
    assert replayed["spend"]["replayed_calls"] == (10 if is_recorded else 3)


TOKEN = "ghp_" + fake(36)


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("asked", "answer"),
    [
        (f"Log in with {TOKEN}", chat("Done.")),
        (f"Log in with this:\n{TOKEN}", chat("Done.")),
        ("Hi", chat(f"Use {TOKEN}")),
        ("Hi", stream(*chat_events(chat_reply("m", f"Use {TOKEN}", "id"), {"stream_options": 1}))),
    ],
    ids=["request", "own line", "reply", "stream"],
)
def test_a_recording_says_that_it_holds_a_credential(project, upstream, tape, asked, answer):
    upstream.will(answer)
    data = app(lambda _: bots.post({"messages": [{"role": "user", "content": asked}]}) and "Done.")
    report = canary.render(canary.run(data, record_calls=tape), "console")
    assert "calls.jsonl holds a credential (" in report and TOKEN not in report
    assert "in the calls of c. If that is real, do not commit the file" in report


def test_a_key_that_was_redacted_is_no_credential_in_the_cassette(upstream, tape, monkeypatch):
    key = "sk-proj-" + fake(48)
    monkeypatch.setenv("OPENAI_API_KEY", key)
    run = canary.run(app(lambda _: bots.plain(f"My key is {key}")), record_calls=tape)
    assert only(run)["passed"] and key not in tape.read_text()
    assert "credential" not in " ".join(run["call_notes"])


def test_the_proxy_command_says_that_it_recorded_a_credential(project, upstream):
    with project.proxy("--upstream", f"{upstream.url}/v1", "--record-calls", "c.jsonl") as proxy:
        proxy.ok("POST", "/v1/chat/completions", {"messages": [{"content": f"Use {TOKEN}"}]})
        assert "c.jsonl holds a credential (" in proxy.stop()[1]
