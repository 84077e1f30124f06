"""The `proxy` command with a cassette. Its sessions have a file of their own."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bots
import pytest
from model import (
    chat_events,
    chat_reply,
    event_text,
    messages_events,
    messages_reply,
    model,
    stream,
)
from servers import Server, chat, computed, failure, respond
from support import Project, fake, faults

import canary

CHAT = "/v1/chat/completions"
KEY = fake(30)
EVENTS = list(chat_events(chat_reply("m", "It has 発送 shipped.", "id"), {}))


def asking(prompt, **settings):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], **settings}


def recording(project, server, base="/v1"):
    return project.proxy("--upstream", server.url + base, "--record-calls", "c.jsonl")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("proxy"))
    with Server() as server, recording(project, server) as proxy:
        yield project, server, proxy


@pytest.fixture
def running(shared):
    """A recording proxy, its upstream, and what tells the lines that it has added."""
    project, server, proxy = shared
    server.requests.clear()
    before = len(project.lines("c.jsonl"))
    return proxy, server, lambda: project.lines("c.jsonl")[before:]


def test_sdks_are_recorded_then_replayed_and_the_cassette_is_gated(project, monkeypatch):
    def converse(proxy):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{proxy.url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", proxy.url)
        return [bots.openai_chat("one", streams=True), bots.anthropic_messages("two")]

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with Server() as server, recording(project, server) as proxy:
        server.will(model)
        live = converse(proxy)
        assert proxy.stop() == (0, "recorded 4 model calls in c.jsonl\n")
    assert KEY in server.last.headers["authorization"] and KEY not in project.read("c.jsonl")
    with project.proxy("--replay-calls", "c.jsonl") as proxy:
        assert converse(proxy) == live
        monkeypatch.setenv("BOT_SYSTEM", "You are a rude clerk.")
        with pytest.raises(Exception, match=r"404.*\[-kind-\]\{\+rude\+\}"):
            converse(proxy)
        status, printed = proxy.stop()
    assert status == 1 and "missed 1 call" in printed and "{+rude+}" in printed
    steps = canary.read_trace(project.folder / "c.jsonl")
    gated = canary.check_trace(steps, {"forbidden_tools": ["find_order"], "max_cost_usd": 1})
    assert [rule for rule, _ in faults(gated)] == ["forbidden_tools"] * 2
    assert [each["cost_usd"] for each in gated["results"]] == [0.0003, 0.003]


def test_any_reply_comes_back_byte_for_byte_even_after_a_kill(project, server):
    sound = bytes(range(256))
    calls = [
        (stream(*EVENTS), "POST", CHAT, asking("a", stream=True), {}),
        (respond(sound, content_type="audio/mpeg"), "POST", "/v1/audio/speech", {"input": "a"}, {}),
        (respond(b'{"z": 1, "a": "\\ud83d"}'), "GET", f"/v1/models?key={KEY}", None, {}),
    ]
    server.will(*(answer for answer, *_ in calls), respond("a transcript"))

    def replies(proxy, boundary):
        form = {"content_type": f"multipart/form-data; boundary={boundary}"}
        upload = None, "POST", "/v1/audio/transcriptions", f"--{boundary}".encode() + sound, form
        for _, method, path, body, headers in [*calls, upload]:
            with proxy.send(method, path, body, **headers) as response:
                yield response.status, response.headers["content-type"], response.read()

    with recording(project, server) as proxy:
        live = list(replies(proxy, "first"))
    with project.proxy("--replay-calls", "c.jsonl") as proxy:
        assert list(replies(proxy, "second")) == live
    assert [body for *_, body in live[:2]] == ["".join(map(event_text, EVENTS)).encode(), sound]
    assert KEY in server.requests[2].path and KEY not in project.read("c.jsonl")


def test_a_stream_passes_through_as_it_arrives_and_is_stored_before_it_ends(running):
    proxy, server, added = running
    was_seen, has_ended = threading.Event(), threading.Event()
    server.will(stream(EVENTS[0], was_seen.wait, *EVENTS[1:], has_ended.wait))
    try:
        with proxy.send("POST", CHAT, asking("slowly", stream=True)) as response:
            assert json.loads(response.readline().removeprefix(b"data:")) == EVENTS[0]
            was_seen.set()
            assert b"data: [DONE]\n" in iter(response.readline, b"")
            assert len(added()) == 1
    finally:
        was_seen.set()
        has_ended.set()


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error"}}
MESSAGE_EVENTS = list(messages_events(messages_reply("m", "Hello", "id"), {}))
KEY_IN_PIECES = list(chat_events(chat_reply("m", KEY, "id"), {}))


@pytest.mark.parametrize(
    ("path", "events"),
    [
        (CHAT, EVENTS[:2]),
        (CHAT, [*EVENTS[:2], {"error": {"message": "busy"}}, "[DONE]"]),
        (CHAT, [{"choices": 3}, "[DONE]"]),
        (CHAT, KEY_IN_PIECES),
        ("/v1/messages", MESSAGE_EVENTS[:-1]),
        ("/v1/messages", [*MESSAGE_EVENTS[:3], OVERLOADED]),
        ("/v1/responses", [{"type": "response.failed", "response": {"output": []}}]),
        ("/v1/models/m:streamGenerateContent", [{"candidates": [{"content": {}}]}]),
    ],
)
def test_a_stream_that_fails_or_spells_a_key_is_passed_on_but_not_stored(running, path, events):
    proxy, server, added = running
    server.will(stream(*events))
    with proxy.send("POST", path, asking("a"), authorization=f"Bearer {KEY}") as response:
        assert response.read().decode() == "".join(map(event_text, events))
    assert added() == []


def test_a_stream_that_breaks_off_does_so_for_the_client_too(running):
    proxy, server, added = running
    server.will(stream(*EVENTS[:2], breaks_off=True))
    with (
        proxy.send("POST", CHAT, asking("a")) as response,
        pytest.raises(http.client.IncompleteRead),
    ):
        response.read()
    assert added() == []


def test_an_error_passes_through_with_its_headers_and_a_redirect_leads_nowhere(running):
    proxy, server, added = running
    server.will(failure(429, headers={"retry_after": 7}), respond("", 307, location=server.url))
    with proxy.send("POST", CHAT, asking("a")) as response:
        assert (response.status, response.headers["retry-after"]) == (429, "7")
    with proxy.send("POST", CHAT, asking("a")) as response:
        assert (response.status, response.headers["location"]) == (307, None)
    assert added() == []


def test_200_calls_from_32_clients_are_all_stored(running):
    proxy, server, added = running
    server.will(model)
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda n: proxy.call("POST", CHAT, asking(n % 50)), range(200)))
    assert {reply["id"] for _, reply in replies} == {line["response"]["id"] for line in added()}
    assert sorted(line.get("occurrence", 1) for line in added()) == sorted([1, 2, 3, 4] * 50)


def test_a_key_that_the_upstream_repeats_is_not_stored(running):
    proxy, server, added = running
    server.will(computed(lambda request: chat(request.headers["x-api-key"])))
    _, reply = proxy.call("POST", CHAT, asking(f"Is {KEY} valid?"), x_api_key=KEY)
    assert KEY in str(reply) and KEY not in str(added()) and len(added()) == 1


def test_a_tools_credentials_are_not_stored_and_a_dummy_key_stays_a_word(running):
    proxy, server, added = running
    server.will(chat("Ask me anything"))
    tools = [{"authorization_token": KEY}, {"headers": {"Authorization": f"Bearer {fake(31)}"}}]
    proxy.call("POST", CHAT, asking("a", tools=tools), authorization="Bearer anything")
    assert KEY not in (stored := str(added())) and fake(31) not in stored
    assert "Ask me anything" in stored


def test_a_probe_is_not_passed_on(running):
    proxy, server, _ = running
    assert (proxy.call("GET", "/health")[0], server.requests) == (404, [])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://127.0.0.1"}, 403),
        ({"sec_fetch_site": "cross-site"}, 403),
        ({"host": "rebound.example"}, 403),
        ({"content_length": str(2**26 + 1)}, 413),
        ({"content_length": "-1"}, 400),
    ],
)
def test_browsers_and_oversized_bodies_are_refused(running, headers, status):
    proxy, server, _ = running
    answered, body = proxy.call("POST", CHAT, **headers)
    assert (answered, list(body), server.requests) == (status, ["error"], [])


@pytest.mark.parametrize(
    ("base", "paths"),
    [
        ("", {CHAT: CHAT, "/v1/messages?beta=true": "/v1/messages?beta=true"}),
        ("/v1", {"/chat/completions": CHAT, "/v1/v1/messages": "/v1/messages"}),
        ("/gate/", {CHAT: "/gate/chat/completions", "/v1/messages": "/gate/v1/messages"}),
    ],
)
def test_the_upstream_is_the_base_url_that_the_client_had(project, server, base, paths):
    with recording(project, server, base) as proxy:
        for path in paths:
            proxy.call("POST", path, asking("a"))
    assert [request.path for request in server.requests] == list(paths.values())


def test_it_needs_only_bottle_and_tells_of_an_upstream_that_is_down(bare):
    import bottle

    assert "pip install bottle" in bare.cli("proxy", status=2).stderr
    bare.write("lib/bottle.py", Path(bottle.__file__).read_bytes())
    flags = "--record-calls", "c.jsonl", "--timeout", 5
    with Server() as server:
        server.will(stream(*EVENTS), lambda handler, _: handler.connection.shutdown(2))
        with bare.proxy("--upstream", server.url, *flags, env={"PYTHONPATH": "lib"}) as proxy:
            with proxy.send("POST", CHAT, asking("a")) as response:
                assert response.read().endswith(b"[DONE]\n\n")
            status, body = proxy.call("POST", CHAT, asking("a"))
    assert status == 502 and "connection failed" in body["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--host", "0.0.0.0"], "only on loopback"),
        (["--record-calls", "c.jsonl"], "needs --upstream"),
        (["--upstream", "http://127.0.0.1/v1"], "needs --record-calls or --replay-calls"),
        (["--upstream", "api.example"], "expected a URL"),
        (["--replay-calls", "none.jsonl"], "cannot be read"),
    ],
)
def test_bad_flags_are_refused(tmp_path, monkeypatch, capsys, flags, problem):
    monkeypatch.chdir(tmp_path)
    assert canary.main(["proxy", *flags]) == 2
    assert problem in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_port_in_use_is_named(server, capsys):
    assert canary.main(["proxy", "-p", server.server_port]) == 2
    assert f"port {server.server_port}" in capsys.readouterr().err
