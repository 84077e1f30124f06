"""The sessions of `proxy`. Seeds, orders and hashes are worked out here, by AgentAnvil's rules."""

import hashlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from model import ARGUMENTS, chat_events, chat_reply, model, stream
from servers import Server, chat, chat_body, failure, reset, respond
from support import ROOT, Project, fake, json_lines

FROZEN = ROOT / "tests" / "formats" / "proxy-log-1.jsonl"
SESSIONS = "/_anvil/sessions"
NAMES = (f"s-{number}" for number in itertools.count())
TOOLS = [{"type": "function", "function": {"name": name}} for name in ["find_order", *"bcd"]]


def derive(*parts):
    digest = hashlib.sha256(":".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "big") & 0x7FFFFFFF


def shuffled(items, seed):
    order = sorted(range(len(items)), key=lambda n: hashlib.sha256(f"{seed}:{n}".encode()).digest())
    return [items[n] for n in order]


def hashed(value):
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def asking(text="hi", *later, **keys):
    return {"model": "m", "messages": [{"role": "user", "content": text}, *later], **keys}


def result(call_id, text="shipped"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def calling(*ids, arguments="{}", **keys):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}, **keys}
    return {"role": "assistant", "tool_calls": [call | {"id": each} for each in ids]}


def refusal(answer):
    status, body = answer
    assert body.get("error", {}).get("type") == "agentanvil_proxy_error", answer
    assert body["error"]["message"]
    return status


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("sessions"))


@pytest.fixture(scope="module")
def proxy(home):
    with home.proxy("--log-dir", "logs") as started:
        yield started
        started.stop()


@pytest.fixture(scope="module")
def shared_server():
    with Server() as started:
        yield started


@pytest.fixture
def server(shared_server):
    shared_server.requests.clear()
    shared_server.will(model)
    return shared_server


class Session:
    def __init__(self, home, proxy, config):
        self.home, self.proxy, self.config, self.id = home, proxy, config, config["session_id"]
        self.log = f"logs/{self.id}.jsonl"
        self.opened = proxy.call("POST", SESSIONS, config)

    def path(self, role="agent"):
        return f"/s/{self.id}/{role}/v1/chat/completions"

    def call(self, body, role="agent", **headers):
        return self.proxy.call("POST", self.path(role), body, **headers)

    def ask(self, body, role="agent", **headers):
        status, reply = self.call(body, role, **headers)
        assert status == 200, reply
        return reply

    def stream(self, body):
        with self.proxy.send("POST", self.path(), body | {"stream": True}) as response:
            assert response.getheader("content-type").startswith("text/event-stream")
            *events, last = [line[6:] for line in response if line.startswith(b"data: ")]
        assert last.strip() == b"[DONE]"
        return [choice["delta"] for event in events for choice in json.loads(event)["choices"]]

    def close(self):
        status, closed = self.proxy.call("DELETE", f"{SESSIONS}/{self.id}")
        assert status == 200, closed
        return closed

    def logged(self, key, kind="crossing"):
        return [line[key] for line in self.home.lines(self.log) if line["kind"] == kind]


@pytest.fixture
def session(home, proxy, server):
    """Open a session with a seed for each role, or see it refused with this status."""

    def start(seeds=None, status=201, **keys):
        upstream = {"upstream": f"{server.url}/v1"}
        roles = {role: upstream | {"seed": n} for role, n in (seeds or {"agent": None}).items()}
        new = Session(home, proxy, {"session_id": next(NAMES), "roles": roles} | keys)
        assert (new.opened[0] if status == 201 else refusal(new.opened)) == status, new.opened
        return new

    return start


@pytest.fixture
def recorded(session):
    """A closed session in which these requests were made."""

    def record(*requests, **keys):
        done = session(**keys)
        done.replies = [done.ask(request) for request in requests]
        done.close()
        return done

    return record


def look_up_an_order(session):
    first = session.ask(asking("Where is A-7?", tools=TOOLS))
    message = first["choices"][0]["message"]
    later = asking("Where is A-7?", message, result(message["tool_calls"][0]["id"]), tools=TOOLS)
    return [first, session.ask(later)]


def gated(home, log, **policy):
    done = home.cli("trace", log, "--policy", home.write("policy.json", policy), "--json")
    (trace,) = json.loads(done.stdout)["results"]
    return done.returncode, trace["samples"][0]["trace"]


def test_a_session_is_recorded_line_by_line_without_its_key(home, session, server):
    live, key, request, reply = session(), fake(30), asking("返品\u2028", seed=5), chat_body("はい")
    server.will(respond(reply))
    assert live.ask(request, authorization=f"Bearer {key}") == reply
    assert (server.last.path, server.last.json) == ("/v1/chat/completions", request)
    assert server.last.headers["authorization"] == f"Bearer {key}"
    assert live.opened[1] == {"session_id": live.id, "log": live.log}
    assert live.close() == {"session_id": live.id, "log": live.log, "missing": {}}
    first, crossing, last = lines = home.lines(live.log)
    assert all(list(line) == sorted(line) for line in lines) and key not in home.read(live.log)
    assert first.pop("config").items() >= live.config.items()
    assert first == {"kind": "session", "format": "canary-proxy-log/1"}
    assert crossing.pop("latency_ms") >= 0 and crossing.pop("seed") in (None, 5)
    assert crossing == {
        **{"kind": "crossing", "session_id": live.id, "role": "agent", "k": 0, "index": 0},
        **{"source": "live", "tools_order": None, "divergence": []},
        **{"request": request, "request_hash": hashed(asking("返品\u2028")), "response": reply},
        "response_hash": hashed({"choices": reply["choices"], "model": None}),
    }
    assert last.pop("crossings") == {"agent": 1}
    assert last == {"kind": "close", "session_id": live.id, "missing": {}}


def test_a_comparison_goes_live_and_labels_each_divergence(session, recorded, server):
    server.will(chat("same"))
    again = session(reference=recorded(*map(asking, "abcd")).log)
    server.will(chat("same"), chat("same"), chat("other"))
    replies = [again.ask(asking(text)) for text in "aXcXe"]
    assert replies[2] == chat_body("other") and again.logged("source") == ["live"] * 5
    labels = [[], ["request"], ["response"], ["request", "response"], ["extra"]]
    assert again.logged("divergence") == labels


@pytest.mark.parametrize("until", [1, 2, 99])
def test_the_first_calls_are_replayed_and_the_rest_go_live(session, recorded, server, until):
    old, count = recorded(asking("a"), asking("b")), min(until, 2)
    new = session({"agent": 1}, reference=old.log, replay_until=until, permute_seed=7)
    replies = [new.ask(asking(text, tools=TOOLS)) for text in "abc"]
    assert replies[:count] == old.replies[:count] and replies[count] not in old.replies
    assert new.logged("source") == ["replay"] * count + ["live"] * (3 - count)
    assert [sent.json["seed"] for sent in server.requests[2:]] == [
        derive(1, "agent", k) for k in range(count, 3)
    ]
    replayed = [new.logged(key)[0] for key in ("seed", "tools_order", "latency_ms", "divergence")]
    assert replayed == [None, None, 0, ["request"]]


def test_roles_are_paired_apart_and_replayed_by_the_references_index(session):
    seeds = {"agent": None, "user": None, "judge": None}
    old = session(seeds)
    replies = [old.ask(asking(role), role) for role in ["agent", "user", "agent", "agent", "judge"]]
    old.close()
    assert (old.logged("k"), old.logged("index")) == ([0, 0, 1, 2, 0], [0, 1, 2, 3, 4])
    new = session(seeds, reference=old.log, replay_until=2)
    again = [new.ask(asking(role), role) for role in ["judge", "agent", "user"]]
    assert (again[1:], new.logged("source")) == (replies[:2], ["live", "replay", "replay"])
    assert [new.close()["missing"]] == new.logged("missing", "close") == [{"agent": 2}]


@pytest.mark.parametrize(
    ("label", "until", "texts"), [("request", 9, "X"), ("response", 0, "a"), ("extra", 9, "ab")]
)
def test_an_abort_refuses_all_from_the_first_divergence(
    session, recorded, server, label, until, texts
):
    new = session(reference=recorded(asking("a")).log, replay_until=until, on_divergence="abort")
    for text in texts[:-1]:
        new.ask(asking(text))
    assert refusal(new.call(asking(texts[-1]))) == refusal(new.call(asking("a"))) == 409
    assert len(server.requests) == 1 + (label == "response")
    logged = [new.logged(key, "failure")[0] for key in ("reason", "status", "divergence")]
    assert logged == ["divergence", 409, [label]]


def test_each_call_is_sent_with_a_seed_of_its_own(session, server):
    live = session({"agent": 1234, "user": 0})
    for role in ["agent", "user", "agent"]:
        live.ask(asking(seed=5), role)
    seeds = [657172232, derive(0, "user", 0), derive(1234, "agent", 1)]
    assert [sent.json["seed"] for sent in server.requests] == live.logged("seed") == seeds
    assert live.logged("request") == [asking(seed=5)] * 3


@pytest.mark.parametrize(
    ("keys", "role"), [({}, "agent"), ({"permute_roles": ["user"], "permute_seed": 0}, "user")]
)
def test_tools_and_runs_of_results_are_permuted_for_the_named_roles(session, server, keys, role):
    live = session({"agent": None, "user": None}, **{"permute_seed": 7} | keys)
    seed, ids = live.config["permute_seed"], [f"call_{n}" for n in range(9)]
    results = list(map(result, ids))
    later = [calling(*ids[:4]), *results[:4], calling(*ids[4:]), *results[4:]]
    request = asking("hi", *later, tools=TOOLS)
    live.ask(request, role)
    live.ask(request, "agent" if keys else "user")
    order = shuffled(range(4), derive(seed, role, "tools")) if keys else [3, 1, 2, 0]
    later[1:5] = shuffled(results[:4], derive(derive(seed, role, "results"), 2))
    later[6:] = shuffled(results[4:], derive(derive(seed, role, "results"), 7))
    permuted = asking("hi", *later, tools=[TOOLS[n] for n in order])
    assert [sent.json for sent in server.requests] == [permuted, request]
    assert (live.logged("tools_order"), live.logged("request")) == ([order, None], [request] * 2)
    assert live.logged("request_hash") == [hashed(request)] * 2


UNHASHED = {"seed": 1, "stream": False, "stream_options": {}, "num_retries": 2, "timeout": 3}
NOISY = " at 2026-01-02T03:04:05Z\n\t123e4567-e89b-12d3-a456-426614174000 on 2026-01-02 "
SIGNED = {"audio": {"id": "a"}, "reasoning_details": [{"id": 1, "signature": 2, "data": 3, "t": 4}]}
NORMAL_FORMS = {
    "dropped keys": ({}, asking(**UNHASHED, user="u", metadata={}, top_p=1), asking(top_p=1)),
    "ids": (
        {},
        asking("hi", calling("z", "call_0"), result("call_0"), result("z")),
        asking("hi", calling("call_0", "call_1"), result("call_1"), result("call_0")),
    ),
    "ids kept": ({"tool_call_ids": False}, *[asking("hi", calling("z"), result("z"))] * 2),
    "arguments": (
        {},
        asking("hi", calling("z", arguments='{"b": "\\u8fd4", "a": 1}')),
        asking("hi", calling("call_0", arguments='{"a":1,"b":"返"}')),
    ),
    "broken arguments": ({}, *[asking("hi", calling("call_0", arguments='{"b":  '))] * 2),
    "signatures": (
        {},
        asking("hi", calling("z", extra_content=1) | SIGNED),
        asking("hi", calling("call_0") | {"audio": {}, "reasoning_details": [{"t": 4}]}),
    ),
    "text kept": ({}, asking(NOISY), asking(NOISY)),
    "timestamps": ({"timestamps": True}, asking(NOISY), asking(f" at <timestamp>{NOISY[24:]}")),
    "uuids": ({"uuids": True}, asking(NOISY), asking(f"{NOISY[:26]}<uuid> on 2026-01-02 ")),
    "whitespace": ({"whitespace": True}, asking(NOISY), asking(" ".join(NOISY.split()))),
    "parts": (
        {"whitespace": True},
        *(asking([{"type": "text", "text": text}]) for text in (" a  b", "a b")),
    ),
    "paths": (
        {"ignore_request": ["messages[].content", "a.b", "no[].such"]},
        asking(a={"b": 1, "c": 2}),
        {"model": "m", "messages": [{"role": "user"}], "a": {"c": 2}},
    ),
}


@pytest.mark.parametrize("form", NORMAL_FORMS)
def test_a_request_is_hashed_in_its_normal_form_and_sent_as_it_is(recorded, server, form):
    normalizer, request, normal = NORMAL_FORMS[form]
    done = recorded(request, normalizer=normalizer)
    assert done.logged("request_hash") == [hashed(normal)]
    assert done.logged("request") == [server.last.json] == [request]


def test_a_reply_is_hashed_without_what_differs_between_runs(recorded, server):
    top = """id created system_fingerprint usage service_tier timings __verbose metrics sglext
        kv_transfer_params ec_transfer_params metadata stats model_info runtime x_groq provider
        usage_breakdown time_info perf_metrics openrouter_metadata"""
    inner = """meta_info speculative_decoding avg_decoded_tokens_per_iter disaggregated_params
        mm_embedding_handle seed debug"""
    message = calling("z", extra_content=1) | {"audio": {"id": "a", "expires_at": 1}}
    choice = dict.fromkeys(inner.split(), 1) | {"message": message}
    reply = dict.fromkeys(top.split(), 1) | {"model": "m", "choices": [choice]}
    server.will(respond(reply))
    done = recorded(asking(), normalizer={"ignore_response": ["choices[].debug"]})
    normal = {"model": "m", "choices": [{"message": calling("call_0") | {"audio": {}}}]}
    assert (done.replies, done.logged("response_hash")) == ([reply], [hashed(normal)])


def test_a_reference_is_hashed_again_with_the_new_normaliser(session, recorded, server):
    server.will(chat("x  y"), chat(" x y"))
    new = session(reference=recorded(asking("a  b")).log, normalizer={"whitespace": True})
    new.ask(asking("a b "))
    assert new.logged("divergence") == [[]]


@pytest.mark.parametrize(
    ("answer", "status"),
    [(failure(429), 429), (failure(500), 500), (respond([]), 502), (respond("<p>"), 502)],
)
def test_an_upstream_error_is_logged_and_does_not_count(home, session, server, answer, status):
    live = session({"agent": 1234})
    server.will(answer, chat())
    given, body = live.call(asking())
    assert given == status and (status == 502 or body == {"error": {"message": "it went wrong"}})
    live.ask(asking())
    assert [sent.json["seed"] for sent in server.requests] == [657172232] * 2
    _, failed, crossing = home.lines(live.log)
    assert (crossing["k"], crossing["index"]) == (0, 0)
    assert failed.pop("response")["error"]["message"] == body["error"]["message"]
    assert failed == {
        **{"kind": "failure", "reason": "upstream", "session_id": live.id, "role": "agent", "k": 0},
        **{"status": status, "request_hash": hashed(asking()), "divergence": []},
    }
    live.close()
    assert session(reference=live.log, replay_until=1).ask(asking()) == chat_body()


def test_an_upstream_that_hangs_up_is_a_bad_gateway(session, server):
    server.will(reset)
    assert refusal(session().call(asking())) == 502


def test_a_key_that_the_upstream_repeats_is_not_logged(home, session, server):
    live, key = session(), fake(31)
    server.will(failure(401, f"Incorrect API key provided: {key}"))
    assert live.call(asking(), authorization=f"Bearer {key}")[0] == 401
    assert key not in home.read(live.log)


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        *((body, {}, 400) for body in (b"", b"{", b"[]", b"\xff")),
        *((None, {"content_length": length}, 400) for length in ("many", "-1")),
        (None, {"content_length": str(64 * 2**20 + 1)}, 413),
        (asking(), {"origin": "http://localhost"}, 403),
        (asking(), {"host": "elsewhere.invalid"}, 403),
    ],
)
def test_a_bad_request_is_refused_on_both_routes(proxy, session, server, body, headers, status):
    for path in (SESSIONS, session().path()):
        assert refusal(proxy.call("POST", path, body, **headers)) == status
    assert server.requests == []


def test_what_is_unknown_or_closed_is_not_found(proxy, session, recorded, server):
    live, closed = session(), recorded()
    other = live.path().replace("chat/completions", "embeddings")
    for path in ("/", other, live.path("user"), closed.path(), "/s/no/agent/v1/chat/completions"):
        assert refusal(proxy.call("POST", path, asking())) == 404
    for name in ("no", closed.id):
        assert refusal(proxy.call("DELETE", f"{SESSIONS}/{name}")) == 404
    assert server.requests == []


def test_a_name_is_used_once(home, session, recorded):
    live, closed = session(session_id="A_-9" * 16), recorded(asking())
    for taken in (live, closed):
        before = home.read(taken.log)
        session(session_id=taken.id, status=409)
        assert home.read(taken.log) == before
    live.ask(asking())


@pytest.mark.parametrize(
    "keys",
    [
        *({"session_id": name} for name in (None, "", "x" * 65, "../x", "a\n", "é", 7)),
        *({"roles": roles} for roles in (None, {}, [], {"agent": {}}, {"agent": "x"})),
        *({"roles": {"agent": {"upstream": url}}} for url in ("file:x", "http://", 7)),
        *({"seeds": seeds} for seeds in ({"a/b": 1}, {"agent": "x"})),
        *({"replay_until": until} for until in (1, -1, "x")),
        *({"normalizer": bad} for bad in ([], {"uuid": True}, {"ignore_request": "a"})),
        *({"permute_seed": "x"}, {"permute_roles": "agent"}, {"on_divergence": "stop"}),
        {"reference": 7},
    ],
    ids=str,
)
def test_a_bad_session_is_refused_and_leaves_no_log(home, session, keys):
    before = set(home.folder.rglob("*"))
    session(status=422, **keys)
    assert set(home.folder.rglob("*.jsonl")) <= before


def test_an_unknown_fault_is_refused_by_name(session):
    refused = session(perturb=[{"op": "melt", "role": "agent", "at": 0}], status=422)
    assert "'melt'" in refused.opened[1]["error"]["message"]
    session(perturb=[])


DAMAGE = {
    "empty": lambda lines: b"",
    "not closed": lambda lines: json_lines(lines[:-1]),
    "a gap": lambda lines: json_lines([lines[0], *lines[2:]]),
    "a repeat": lambda lines: json_lines([*lines[:2], *lines[1:]]),
    "a broken line": lambda lines: json_lines(lines[:2]) + b'{"kind\n' + json_lines(lines[2:]),
    "no object": lambda lines: json_lines([lines[0], [], *lines[1:]]),
    "a bare crossing": lambda lines: json_lines([lines[0], {"kind": "crossing"}, *lines[2:]]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_reference_is_refused(home, session, damage):
    log = home.write("logs/damaged.jsonl", DAMAGE[damage](home.lines(FROZEN)))
    refused = session(reference=log, status=409)
    session(session_id=refused.id)


def test_a_reference_must_be_a_file_inside_the_log_folder(home, session):
    inside = home.folder / home.write("logs/deep/in.jsonl", FROZEN.read_bytes())
    outside = home.folder / home.write("logs-2/out.jsonl", FROZEN.read_bytes())
    (home.folder / "logs/link.jsonl").symlink_to(outside)
    (home.folder / "logs/door").symlink_to(outside.parent)
    session(reference=str(inside))
    escapes = [str(outside), "logs/../logs-2/out.jsonl", "logs/link.jsonl", "logs/door/out.jsonl"]
    for path in [*escapes, "logs/none.jsonl", "logs/deep"]:
        session(reference=path, status=409)


def test_a_log_is_not_written_through_a_link(home, session):
    home.write("logs/.keep", "")
    (home.folder / "logs/linked.jsonl").symlink_to(home.folder / "target")
    session(session_id="linked", status=409)
    assert not (home.folder / "target").exists()


def test_the_proxy_listens_on_loopback_only(home, server):
    """The port is taken, so nothing could listen even without the guard."""
    done = home.cli("proxy", "--host", "0.0.0.0", "--port", server.server_port, status=2)
    assert "loopback" in done.stderr


def test_calls_at_once_take_turns(session, server):
    live = session({"agent": 3})
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: live.ask(asking(str(n))), range(16)))
    assert live.logged("k") == live.logged("index") == list(range(16))
    assert [sent.json["seed"] for sent in server.requests] == [
        derive(3, "agent", k) for k in range(16)
    ]
    texts = [request["messages"][0]["content"] for request in live.logged("request")]
    assert live.logged("response") == [replies[int(text)] for text in texts]


def test_a_stream_passes_as_it_arrives_and_holds_up_no_other_session(proxy, session, server):
    live, seen, reply = session(), threading.Event(), chat_reply("m", "It has shipped.", "id")
    first, *rest = chat_events(reply, {"stream_options": {"include_usage": True}})
    server.will(stream(first, lambda: seen.wait(60), *rest), chat())
    with proxy.send("POST", live.path(), asking(stream=True)) as response:
        assert json.loads(response.readline().removeprefix(b"data: ")) == first
        session().ask(asking())
        seen.set()
        assert response.read().endswith(b"data: [DONE]\n\n")
    live.close()
    assert live.logged("response") == [reply]


@pytest.mark.parametrize("streamed", [True, False])
def test_a_reply_replays_whole_or_as_a_stream_however_it_was_recorded(session, server, streamed):
    old, requests = session(), [asking(tools=TOOLS), asking()]
    replies = [chat_reply("m", text, "id") for text in (None, "It has shipped.")]
    server.will(*(stream(*chat_events(r, {})) if streamed else respond(r) for r in replies))
    for request in requests:
        (old.stream if streamed else old.ask)(request)
    old.close()
    strict = {"reference": old.log, "replay_until": 2, "on_divergence": "abort"}
    whole, new = session(**strict), session(**strict)
    assert [whole.ask(each)["choices"] for each in requests] == [r["choices"] for r in replies]
    calls = [call for delta in new.stream(requests[0]) for call in delta.get("tool_calls", [])]
    assert (calls[0]["index"], calls[0]["function"]["name"]) == (0, "find_order")
    assert json.loads("".join(call["function"]["arguments"] for call in calls)) == ARGUMENTS
    said = "".join(delta.get("content") or "" for delta in new.stream(requests[1]))
    assert (said, len(server.requests)) == ("It has shipped.", 2)


@pytest.mark.parametrize("breaks_off", [True, False])
def test_a_stream_that_stops_short_is_a_failure(proxy, session, server, breaks_off):
    live, events = session(), list(chat_events(chat_reply("m", "It has shipped.", "id"), {}))
    server.will(stream(*events[:2], breaks_off=breaks_off))
    with proxy.send("POST", live.path(), asking(stream=True)) as response:
        assert b"[DONE]" not in b"".join(response)
    live.close()
    assert (live.logged("k"), live.logged("reason", "failure")) == ([], ["upstream"])


def test_a_log_is_one_trace_with_each_call_once(home, session):
    live = session()
    look_up_an_order(live)
    live.ask(asking("And B-8?", tools=TOOLS))
    live.close()
    status, trace = gated(home, live.log, forbidden_tools=["find_order"])
    assert (status, trace["tool_calls"]) == (1, 2), trace
    calls = [step["text"] for step in trace["excerpt"] if step["text"].startswith("find_order(")]
    assert calls[0].endswith("-> shipped")


def test_a_log_of_the_first_format_is_still_a_reference_and_a_trace(home, session, server):
    log = home.write("logs/frozen.jsonl", FROZEN.read_bytes())
    new, old = session(reference=log, replay_until=2, on_divergence="abort"), home.lines(log)[1:-1]
    assert look_up_an_order(new) == [line["response"] for line in old]
    assert (new.close()["missing"], server.requests) == ({}, [])
    assert new.logged("request_hash") == [line["request_hash"] for line in old]
    status, trace = gated(home, log, required_tools=["find_order"], max_tool_calls=1)
    assert (status, trace["tool_calls"]) == (0, 1)


def test_a_config_with_very_many_faults_is_still_the_clients_error(project):
    with project.proxy() as proxy:
        config = {f"key{number}": 1 for number in range(150)}
        assert proxy.call("POST", "/_anvil/sessions", config)[0] == 422


def perturbing(op, at, role="agent", **params):
    return {"op": op, "role": role, "at": at, "params": params}


def test_a_fault_in_a_request_is_logged_as_the_client_and_the_upstream_saw_it(session, server):
    new = session({"agent": None, "user": None}, perturb=[perturbing("tool_error", 0)])
    request = asking("hi", calling("call_0"), result("call_0"))
    altered = asking("hi", calling("call_0"), result("call_0", "Error: the tool timed out"))
    new.ask(request, role="user")
    reply = new.ask(request)
    new.ask(request)
    assert [each.json for each in server.requests] == [request, altered, request]
    _, other_role, faulted, later = new.home.lines(new.log)
    assert faulted["perturbation"] == {
        "op": "tool_error",
        "params": {},
        "site": "request",
        "before_hash": hashed(request),
        "after_hash": hashed(altered),
    }
    assert (faulted["request"], faulted["upstream_request"]) == (request, altered)
    assert faulted["response"] == faulted["upstream_response"] == reply
    assert "perturbation" not in other_role | later


def test_a_fault_in_a_reply_is_logged_beside_the_upstreams_own(session):
    faults = [perturbing("loop", 1), perturbing("output_rewrite", 2, text="No.")]
    new = session(perturb=[*faults, perturbing("delay", 3, ms=100)])
    first, again = (
        new.ask(request)["choices"][0]["message"]["tool_calls"][0]
        for request in (asking(tools=TOOLS), asking())
    )
    assert first["function"] == again["function"] and first["id"] != again["id"]
    assert "".join(each.get("content", "") for each in new.stream(asking())) == "No."
    new.ask(asking())
    *_, rewritten, late = new.home.lines(new.log)
    got, sent = (
        rewritten[key]["choices"][0]["message"]["content"]
        for key in ("response", "upstream_response")
    )
    assert (got, sent[:15]) == ("No.", "It has shipped.")
    change = rewritten["perturbation"]
    assert change["site"] == "response"
    assert change["before_hash"] != change["after_hash"] == rewritten["response_hash"]
    assert (late["perturbation"]["site"], late["latency_ms"] >= 100) == ("transport", True)


@pytest.mark.parametrize(("given", "status"), [(429, 429), (500, 500), ("timeout", 504)])
def test_an_injected_error_calls_no_upstream_and_is_not_counted(session, server, given, status):
    fault = perturbing("upstream_error", 0, status=given, times=2)
    new = session(perturb=[fault])
    assert [new.call(asking())[0] for _ in range(3)] == [status, status, 200]
    assert (len(server.requests), new.logged("k"), new.logged("k", "failure")) == (1, [0], [0, 0])
    assert new.logged("reason", "failure") == ["upstream"] * 2
    assert new.logged("status", "failure") == [status] * 2
    assert [each["op"] for each in new.logged("fault", "failure")] == ["upstream_error"] * 2


def test_a_fault_with_nothing_to_act_on_is_logged_as_a_miss(session, server):
    new = session(perturb=[perturbing("tool_error", 0)])
    new.ask(asking())
    assert (server.last.json, new.logged("reason", "failure")) == (asking(), ["perturbation_miss"])
    assert "perturbation" not in new.home.lines(new.log)[-1] and new.logged("k") == [0]


def test_a_delay_can_grow_with_the_other_calls_in_progress(session, server):
    arrived, may_end = threading.Event(), threading.Event()

    def held(handler, request):
        arrived.set()
        may_end.wait(20)
        model(handler, request)

    server.will(held, model)
    busy, new = session(), session(perturb=[perturbing("delay", 0, ms=50, per_request_ms=200)])
    with ThreadPoolExecutor() as pool:
        pool.submit(busy.ask, asking())
        arrived.wait(20)
        new.ask(asking())
        may_end.set()
    assert new.logged("latency_ms")[0] >= 250


def test_a_fault_can_follow_a_replayed_prefix_but_not_be_in_it(session):
    old = session()
    old.ask(asking(tools=TOOLS))
    old.ask(asking())
    old.close()
    keys = {"reference": old.log, "perturb": [perturbing("loop", 1)]}
    session(**keys, replay_until=2, status=409)
    session(**keys, on_divergence="abort", status=422)
    new = session(**keys, replay_until=1)
    new.ask(asking(tools=TOOLS))
    assert new.ask(asking())["choices"][0]["finish_reason"] == "tool_calls"
    assert new.logged("divergence") == [[], ["response"]]


@pytest.mark.parametrize(
    "faults",
    [
        {"op": "loop"},
        [{"op": "loop", "at": 1}],
        [perturbing("loop", 1, role="judge")],
        [perturbing("loop", 1), perturbing("inflate", 1)],
        [perturbing("inflate", 0, factor=101)],
    ],
    ids=["no list", "no role", "unknown role", "two in a call", "bad parameter"],
)
def test_a_bad_fault_is_refused(session, faults):
    assert session(perturb=faults, status=422).opened[1]["error"]["message"].startswith("perturb")
